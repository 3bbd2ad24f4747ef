"""What makes up a store: its archives, the shards of its job, and the stores that it combines."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from featstore.archive.listing import check_is_archive
from featstore.errors import AccessError, FeatstoreError, MissingFileError, UsageError, quoted
from featstore.format.archive_index import TRAILER_SIZE, parse_trailer
from featstore.format.blocks import is_unstarted
from featstore.storage.access import (
    backend_of,
    exists,
    is_folder,
    matches,
    may_list,
    open_source,
    remove_file,
    remove_folder,
    statuses,
    walk,
    whole_file,
)
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import INDEX_NAME, SETTINGS_NAME, read_settings
from featstore.storage.source import Source
from featstore.store.index.format import Member
from featstore.store.index.reader import StoreIndex, open_remote_index, try_index

SUFFIX = ".lca"

SHARDS_FOLDER = ".shards"
_SHARD_RECORD = re.compile(r"(\d+)/(\d+)\.(started|finished|due)(?:\.(\w+))?")
_ARCHIVE = re.compile(r"part-(\d+)of(\d+)-")

# Arrays that differ in one of these cannot be trained on together. Lhotse's names are here too.
_FEATURE_ATTRS = {
    "features", "bins", "coefficients", "sample_rate", "frame_length", "frame_shift", "window",
    "preemphasis", "lifter", "low_hz", "high_hz", "layer", "layers", "sampling_rate",
    "num_features", "num_mel_bins", "checkpoint", "revision", "encoder", "tokenizer", "vae",
}  # fmt: skip


class Scope(NamedTuple):
    """The archives that make up a store: all those in a folder, or a list of files."""

    root: Location
    files: Mapping[str, Location] | None = None  # None for every archive under the root
    folders: tuple[Location, ...] = ()  # the folders that the user named, whose files are included

    @property
    def named_folders(self) -> tuple[Location, ...]:
        return self.folders if self.files else (self.root,)

    def locate(self, name: str) -> Location:
        return self.files[name] if self.files else self.root.join(name)

    def members(self) -> list[Member]:
        """Lists the archives as they are now, in the store's order."""
        backend = backend_of(self.root)
        if self.files is not None:
            found = dict(zip(self.files, statuses(list(self.files.values())), strict=True))
        elif backend.may_list(self.root):
            found = backend.list_files(self.root, SUFFIX)
        else:
            raise MissingFileError(
                f"{self.root}: there is no sound featstore.index here (404 Not Found, or damaged), "
                "and this server does not let us list archives. Check the URL, or run `featstore "
                "index` on the folder that it serves."
            )
        return [Member(name, found[name].size, found[name].mtime_ns) for name in sorted(found)]

    def is_unchanged(self, listed: Member, now: Member) -> bool:
        """Compares two listings of an archive. It opens the file only if just the time differs."""
        if (listed.name, listed.size) != (now.name, now.size):
            return False
        if listed.mtime_ns == now.mtime_ns != 0:
            return True
        try:
            with closing(open_source(self.locate(now.name))) as source:
                return has_listed_end(source, listed)
        except FeatstoreError:
            return False

    def closed_and_unchanged(self, listed: list[Member], now: list[Member]) -> dict[str, Member]:
        """Returns, by name, the listed archives that were closed and have not changed since."""
        closed = {member.name: member for member in listed if member.checksum is not None}
        pairs = ((closed[member.name], member) for member in now if member.name in closed)
        return {old.name: old for old, new in pairs if self.is_unchanged(old, new)}


def has_listed_end(archive: Source, listed: Member) -> bool:
    """Returns whether the index block that ended the archive when it was listed is still there.

    If so, the archive is unchanged or has only grown.
    """
    trailer = archive.read(max(listed.size - TRAILER_SIZE, 0), TRAILER_SIZE)
    return len(trailer) == TRAILER_SIZE and parse_trailer(trailer).checksum == listed.checksum


def find_scope(source: PathLike | Iterable[PathLike], options: Options) -> Scope:
    """Resolves a folder, an archive, a glob pattern, a URL, or a list of those."""
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        named = [Location(source, options)]
        if _names_a_folder(named[0]):
            return Scope(named[0])
    else:
        named = [Location(path, options) for path in source]
    folders: list[Location] = []
    files = [file for location in named for file in _expand(location, folders)]
    return _scope_of(files)._replace(folders=tuple(folders))


def _scope_of(files: list[Location]) -> Scope:
    if not files:
        raise UsageError("a store needs at least one archive, and none was given.")
    if len(files) == 1:
        with closing(open_source(files[0])) as file:
            if not is_unstarted(file.start):
                check_is_archive(file)
        return Scope(files[0].parent, {files[0].basename: files[0]})
    if len({file.is_local for file in files}) > 1:
        raise UsageError("a store's archives must be all local or all remote.")
    if not files[0].is_local:  # Each URL may have a signature of its own.
        return Scope(files[0].parent, {file.name.replace("://", "/"): file for file in files})
    paths = {os.path.abspath(file.path): file for file in files}
    try:
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
    except ValueError:  # They are on several drives, so their names must start with those.
        root = ""
    names = (os.path.relpath(path, root) if root else re.sub("[:?]", "", path) for path in paths)
    slashed = (name.replace(os.sep, "/").lstrip("/") for name in names)
    named = dict(zip(slashed, paths.values(), strict=True))
    return Scope(Location(root) if root else files[0].parent, named)


def _names_a_folder(location: Location) -> bool:
    backend = backend_of(location)
    if backend.is_local:
        return is_folder(location)
    is_pattern = backend.can_list and set("*?[") & set(location.path)
    return not is_pattern and not location.basename.endswith(SUFFIX)


def _expand(location: Location, folders: list[Location]) -> Iterator[Location]:
    """Yields archives, and adds the folders that it meets to `folders`."""
    if _names_a_folder(location):
        folders.append(location)
        yield from map(location.join, archives_in(location))
    elif (found := matches(location)) != [location]:
        for match in found:
            if match.basename.endswith(SUFFIX) or is_folder(match):
                yield from _expand(match, folders)
    elif not location.is_local or exists(location):
        yield location
    elif exists(location.with_suffix(SUFFIX)):  # A writer adds the suffix to its path.
        yield location.with_suffix(SUFFIX)
    else:
        raise MissingFileError(f"{location}: there is no such store or archive. Check the path.")


def archives_in(folder: Location) -> list[str]:
    """Returns the names of a folder's archives. On a web server they come from its index."""
    index = None if may_list(folder) else stored_index(folder)
    return [member.name for member in (index.members if index else Scope(folder).members())]


def stores_inside(folder: Location, names: tuple[str, ...] = (INDEX_NAME,)) -> list[Location]:
    """Returns the folders below this one that have a file with one of these names."""
    paths = (name.rpartition("/") for name in walk(folder, names))
    return list(map(folder.join, sorted({at for at, _, name in paths if at and name in names})))


def is_store(location: Location) -> bool:
    """Returns whether the location is a folder. On a web server, only an index shows that."""
    if may_list(location):
        return is_folder(location)
    with suppress(AccessError):
        return not location.basename.endswith(SUFFIX) and exists(location.join(INDEX_NAME))
    return location.name.endswith(("/", os.sep))


def stored_index(root: Location, is_suspect: bool = False) -> StoreIndex | None:
    """Opens a store's index, if it is valid. `is_suspect` downloads a remote one again."""
    if root.is_local:
        return try_index(root.join(INDEX_NAME).path)
    return open_remote_index(root.join(INDEX_NAME), is_suspect)


class ShardRecord(NamedTuple):
    """An empty file about one shard. They are separate since remote shards share no lock."""

    total: int
    number: int
    event: str  # "started", "finished" or "due"
    job: str = ""  # a checksum of the ids of all the job's items

    def file(self, root: Location) -> Location:
        name = f"{self.number}.{self.event}.{self.job}".rstrip(".")
        return root.join(f"{SHARDS_FOLDER}/{self.total}/{name}")


FinishedShards = Callable[[], set[ShardRecord]]  # calls `finished_shards`, only if that is needed


class ShardRun:
    """Records the progress of one shard. A job that is split differently replaces the records.

    A shard that has finished becomes due again when any shard finds new items for it.
    """

    def __init__(self, root: Location, number: int, total: int) -> None:
        self._root, self._number, self._total = root, number, total
        records = _shard_records(root)
        for other in {record.total for record in records} - {total}:
            remove_folder(root.join(f"{SHARDS_FOLDER}/{other}"))
        self._earlier = {one for one in records if (one.total, one.event) == (total, "finished")}
        self._finished = {record.number for record in self._earlier}
        self._lacking: set[int] = set()  # the finished shards that have an item not in the store
        self._sum_of_hashes = 0
        self._write(number, "started")

    def note_item(self, number: int, id_hash: int, is_stored: Callable[[], bool]) -> None:
        """Notes one of the job's items. `number` is the shard that the item belongs to."""
        self._sum_of_hashes += id_hash
        if number in self._finished and number not in self._lacking and not is_stored():
            self._lacking.add(number)
            if number == self._number:
                self._write(number, "due")

    def note_finished(self) -> None:
        job = f"{self._sum_of_hashes % 2**64:016x}"
        self._write(self._number, "finished", job)
        records = _shard_records(self._root)
        # A shard that has finished these very items lacks only those that failed or were removed.
        settled = {
            one.number
            for one in records
            if one.event == "finished" and (one.job == job or one not in self._earlier)
        }
        for number in self._lacking - settled:
            if ShardRecord(self._total, number, "due", job) not in records:
                self._write(number, "due", job)
        for record in records:
            if record[:3] == (self._total, self._number, "due"):
                remove_file(record.file(self._root))

    def _write(self, number: int, event: str, job: str = "") -> None:
        with whole_file(ShardRecord(self._total, number, event, job).file(self._root)):
            pass


def forget_shards(root: Location) -> None:
    for total in {record.total for record in _shard_records(root)}:
        remove_folder(root.join(f"{SHARDS_FOLDER}/{total}"))


def finished_shards(roots: Iterable[Location]) -> set[ShardRecord]:
    """Returns the records of the shards that have finished in any of these folders."""
    records = (record for root in filter(may_list, roots) for record in _shard_records(root))
    return {record for record in records if record.event == "finished"}


def unfinished_shards(
    root: Location, archives: list[str], elsewhere: FinishedShards = set
) -> list[str]:
    """Returns each unfinished shard as "K/N".

    A shard with no record here has finished if it has archives, as an older release leaves them,
    or if it has finished the same jobs in one of the folders that are opened with this one.
    """
    records = _shard_records(root)
    stored = {(int(name[2]), int(name[1])) for name in map(_ARCHIVE.match, archives) if name}
    known = {record[:2] for record in records}
    finished = {record[:2] for record in records if record.event == "finished"}
    jobs = {record.job for record in records if record.event == "finished"}
    due = {
        record[:2]
        for record in records
        if record.event == "due" and record._replace(event="finished") not in records
    }

    def is_finished(total: int, number: int) -> bool:
        if (total, number) in known:
            return (total, number) in finished and (total, number) not in due
        needed = {ShardRecord(total, number, "finished", job) for job in jobs}
        return (total, number) in stored or (bool(needed) and needed <= elsewhere())

    return [
        f"{number}/{total}"
        for total in sorted({record.total for record in records})
        for number in range(total)
        if not is_finished(total, number)
    ]


def _shard_records(root: Location) -> set[ShardRecord]:
    with suppress(MissingFileError):
        names = filter(None, map(_SHARD_RECORD.fullmatch, walk(root.join(SHARDS_FOLDER))))
        return {ShardRecord(int(name[1]), int(name[2]), name[3], name[4] or "") for name in names}
    return set()


def shadowing_warning(folder: Location) -> str | None:
    """Returns a warning if a local folder's name also stands for an archive beside it."""
    archive = folder.path + SUFFIX
    # Every `open` asks this, and `access` is the quickest way to learn that there is no such file.
    if not (folder.is_local and os.access(archive, os.F_OK)) or os.path.isdir(archive):
        return None
    with suppress(FeatstoreError, OSError):  # as after `featstore convert NAME.lca -o NAME`
        is_newer = os.path.getmtime(folder.join(SETTINGS_NAME).path) >= os.path.getmtime(archive)
        if is_newer and "conversion" in read_settings(folder).get("attrs", {}):
            return None
    return (
        f"there is both a folder {folder} and an archive {folder}{SUFFIX}, and only the folder is "
        f"opened. Say which you mean with '{folder}/' or '{folder}{SUFFIX}'."
    )


def describes_features(attribute: str) -> bool:
    return attribute in _FEATURE_ATTRS or "model" in attribute.split("_")


def disagreement(name: str, values: dict[str, Any]) -> str | None:
    """Describes the first difference among the values, which are given by store."""
    pairs = iter(values.items())
    for first, value in pairs:
        for second, other in pairs:
            if other != value and quoted(other) != "nan":
                return f"{name} is {quoted(value)} in {first} and {quoted(other)} in {second}"
    return None


def mixture_warning(scope: Scope, archives: Iterable[str]) -> str | None:
    """Returns a warning if the scope combines stores that hold different features."""
    folders = {str(folder): folder for folder in scope.folders}
    if scope.files is None or scope.root.is_local:
        one_in_each = {name.rpartition("/")[0]: name for name in archives}
        folders |= {str(at.parent): at.parent for at in map(scope.locate, one_in_each.values())}
    attrs = {}
    for place, folder in folders.items() if len(folders) > 1 else ():
        with suppress(FeatstoreError):  # Reading arrays does not need the settings.
            attrs[place] = read_settings(folder).get("attrs", {})
    if causes := differing_features(attrs):
        return (
            f"{scope.root}: these stores hold different features, and are opened as one: "
            f"{causes}. If that is not meant, open them separately."
        )
    return None


def differing_features(attrs: Mapping[str, Mapping[str, Any]]) -> str:
    """Says in which attributes of their features some stores differ. `attrs` is by store."""
    values: dict[str, dict[str, Any]] = {}
    for place, own in attrs.items():
        for name in filter(describes_features, own):
            values.setdefault(name, {})[place] = own[name]
    return "; ".join(list(filter(None, map(disagreement, values, values.values())))[:3])
