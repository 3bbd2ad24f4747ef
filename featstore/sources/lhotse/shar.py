"""Lhotse Shar: shards of cuts, with a tar file or JSON lines beside each for every other field."""

import io
import json
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from featstore.codecs.decoding import Slice
from featstore.errors import CorruptError, FeatstoreError, WrongKindError, quoted
from featstore.groups import LeftOut
from featstore.sources import npy
from featstore.sources.lhotse.manifests import Manifest, ManifestEntry
from featstore.storage.access import exists, may_list, open_source, walk, with_block_cache
from featstore.storage.location import Location
from featstore.storage.source import Cursor

MEMBER_TYPE = "tar_member"  # a storage type that lives only between reading and rewriting
_NAME = re.compile(r"(?P<field>[^/]+?)(?P<shard>\.\d{6}|)\.(?:(?P<tar>tar)|jsonl(?:\.gz)?)")
_KEY = re.compile(r"(\d+),(\d+),(llc|npy)")
_MAX_DESCRIPTION = 2**24
_INDEX_SUFFIXES = (".idx", ".gzidx")  # Lhotse 2 writes these beside a shard's files, for seeking.


class SharName(NamedTuple):
    field: str
    shard: str  # such as ".000000", or empty if it was written without shards
    is_tar: bool

    @property
    def is_cuts(self) -> bool:
        return self.field == "cuts" and not self.is_tar


def shar_name(location: Location) -> SharName | None:
    match = _NAME.fullmatch(location.basename)
    return match and SharName(match["field"], match["shard"], bool(match["tar"]))


def _is_shar(cuts: Location, others: Iterable[Location]) -> bool:
    """Returns whether cuts and the other files of their shard are Shar.

    Without a shard's number the names are ordinary ones, so a tar file must start with the first
    cut too.
    """
    for other in others:
        name = shar_name(other)
        with suppress(FeatstoreError, StopIteration):
            if name and name.is_tar and (name.shard or _starts_alike(cuts, other)):
                return True
    return False


def _starts_alike(cuts: Location, tar: Location) -> bool:
    member, _ = next(_pairs(tar))
    return bool(member.name.rpartition(".")[0] == next(Manifest(cuts).entries()).get("id"))


class SharFolders:
    """Opens manifests that may be Shar shards. It lists each folder only once."""

    def __init__(self) -> None:
        self._shards: dict[str, dict[str, list[Location]]] = {}

    def manifest(self, location: Location) -> Manifest:
        """Returns an ordinary manifest, unless it is a shard of cuts with a tar file beside it."""
        name = shar_name(location)
        try:
            others = self._beside(location, name.shard) if name and name.is_cuts else []
        except FeatstoreError:
            if name and name.shard:
                raise
            others = []  # An ordinary manifest's folder need not be open to us.
        return SharCuts(location, others) if _is_shar(location, others) else Manifest(location)

    def _beside(self, cuts: Location, shard: str) -> list[Location]:
        folder = cuts.parent
        if not may_list(folder):
            return list(filter(exists, [folder.join(f"features{shard}.tar")]))
        if folder.key not in self._shards:
            shards = self._shards[folder.key] = {}
            for file in map(folder.join, sorted(_own_files(folder))):
                if (name := shar_name(file)) and not name.is_cuts:
                    shards.setdefault(name.shard, []).append(file)
        return self._shards[folder.key].get(shard, [])


def _own_files(folder: Location) -> list[str]:
    """Returns the names of the files in a folder, without entering local subfolders."""
    if not folder.is_local:
        return [name for name in walk(folder) if "/" not in name]
    _, _, names = next(os.walk(folder.path or "."), ("", [], []))
    return [name for name in names if not name.startswith(".")]


class SharCuts(Manifest):
    """A shard's cuts as Lhotse's reader joins them, with each array's offset in its tar file."""

    def __init__(self, location: Location, others: list[Location]) -> None:
        super().__init__(location)
        self.others = others
        self.left_out: dict[str, LeftOut] = {}  # by file, once the entries have been read

    @property
    def has_lines(self) -> bool:
        return False

    def part_paths(self) -> list[str]:
        """Returns the paths of the shard's other files, and of the indexes that it may have."""
        others = [other.path for other in self.others]
        indexed = [self.location.path, *others]
        return others + [path + suffix for path in indexed for suffix in _INDEX_SUFFIXES]

    def _read(self) -> Iterator[tuple[str, ManifestEntry, int]]:
        with ExitStack() as stack:
            fields = [(at, stack.enter_context(closing(self._values(at)))) for at in self.others]
            for origin, cut, size in super()._read():
                for file, values in fields:
                    id, field, value, key = next(values, (None, None, None, None))
                    if id != cut.get("id") or field is None:
                        raise self._out_of_step(file, id, cut.get("id"))
                    if key:
                        _point_at_member(value, cut, file, key)
                    if value is not None and field == "features":
                        cut[field] = value
                    elif value is not None:
                        cut["custom"] = (cut.get("custom") or {}) | {field: value}
                yield origin, cut, size
            for file, values in fields:
                for id, *_ in values:
                    raise self._out_of_step(file, id, None)

    def _out_of_step(self, file: Location, found: Any, wanted: Any) -> CorruptError:
        has, needs = ("nothing more" if id is None else quoted(id) for id in (found, wanted))
        return CorruptError(
            f"{file}: it has {has} where {self.location} has {needs}. The two must list the same "
            "cuts in the same order. Check that the copy finished."
        )

    def _values(self, file: Location) -> Any:
        """Yields each cut's id, the file's field, its value and, for an array, the member's key."""
        name = shar_name(file)
        assert name
        if not name.is_tar:
            for line in Manifest(file).entries():
                yield line.get("cut_id"), name.field, line.get(name.field), None
            return
        for data, description in _pairs(file):
            id, _, suffix = data.name.rpartition(".")
            if suffix in ("llc", "npy"):
                yield id, name.field, description, f"{data.offset_data},{data.size},{suffix}"
                continue
            if suffix != "nodata":
                cause = "audio or other data that is no array, which the new cuts cannot load"
                self.left_out[str(file)] = LeftOut(str(file), cause)
            yield id, name.field, None, None


def fetch_member(tar: Location, key: str, start: int | None, stop: int | None) -> Slice:
    if not (match := _KEY.fullmatch(key)):
        raise WrongKindError(f"{tar}: {quoted(key)} names no member of it.")
    span = range(int(match[1]), int(match[1]) + int(match[2]))
    if match[3] == "llc":
        return npy.fetch_llc(tar, start, stop, span)
    return npy.read_matrix(tar, span).fetch(start, stop)


def _pairs(file: Location) -> Iterator[tuple[tarfile.TarInfo, Any]]:
    """Yields each member of a tar file that has data, with the JSON of the member after it."""
    with closing(open_source(file)) as source:
        stream = io.BufferedReader(Cursor(with_block_cache(source)), 2**12)
        try:
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                members = (member for member in iter(tar.next, None) if member.isfile())
                for data, after in zip(members, members, strict=True):
                    if after.size > _MAX_DESCRIPTION:
                        raise ValueError(f"{quoted(after.name)} describes nothing")
                    tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                    text = source.read(after.offset_data, after.size)
                    yield data, json.loads(text or b"null")
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise CorruptError(
                f"{file}: this is truncated, or is no tar file of Lhotse Shar: {error}."
            ) from None


def _point_at_member(found: Any, cut: ManifestEntry, tar: Location, key: str) -> None:
    """Fills in the storage fields of an array's description."""
    try:
        array = found.get("array", found)
        array.update(storage_type=MEMBER_TYPE, storage_path=tar.name, storage_key=key)
        # For a part of a longer cut, Lhotse leaves the shape of the whole in the description.
        if "frame_shift" in found:
            shape = array.get("shape") or [array["num_frames"]]
            frames = shape[found.get("temporal_dim", 0)]
            if abs(frames - cut["duration"] / found["frame_shift"]) > 0.6:
                shape = list(fetch_member(tar, key, 0, 0).layout.shape)
                array |= {"shape": shape} if "shape" in array else {"num_frames": shape[0]}
    except (AttributeError, KeyError, TypeError, IndexError, ZeroDivisionError):
        raise CorruptError(
            f"{tar}: the description of {quoted(cut.get('id'))} is not that of an array."
        ) from None
