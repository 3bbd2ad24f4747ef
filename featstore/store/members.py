"""Which archives make up a store."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from featstore.archive.listing import check_is_archive
from featstore.errors import (
    AccessError,
    FeatstoreError,
    MissingFileError,
    UsageError,
)
from featstore.format.archive_index import TRAILER_SIZE, parse_trailer
from featstore.format.blocks import is_unstarted
from featstore.storage.access import (
    backend_of,
    exists,
    is_folder,
    matches,
    may_list,
    open_source,
    statuses,
    walk,
)
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import INDEX_NAME
from featstore.storage.source import Source
from featstore.store.index.format import Member
from featstore.store.index.opening import try_index
from featstore.store.index.reader import StoreIndex

SUFFIX = ".lca"


class Scope(NamedTuple):
    root: Location
    files: Mapping[str, Location] | None = None  # None for every archive under the root
    folders: tuple[Location, ...] = ()  # those that were named, and gave some of the files

    def locate(self, name: str) -> Location:
        return self.files[name] if self.files else self.root.join(name)

    def members(self) -> list[Member]:
        """The archives as they are now, in the store's order."""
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
        """Only an archive whose time has changed, as in a copy, is opened to tell."""
        if (listed.name, listed.size) != (now.name, now.size):
            return False
        if listed.mtime_ns == now.mtime_ns != 0:
            return True
        try:
            with closing(open_source(self.locate(now.name))) as source:
                return has_listed_end(source, listed)
        except FeatstoreError:
            return False


def has_listed_end(archive: Source, listed: Member) -> bool:
    """Whether the index block that ended the archive when it was listed is still in its place.

    If so, the archive is unchanged or has only grown.
    """
    trailer = archive.read(max(listed.size - TRAILER_SIZE, 0), TRAILER_SIZE)
    return len(trailer) == TRAILER_SIZE and parse_trailer(trailer).checksum == listed.checksum


def find_scope(source: PathLike | Iterable[PathLike], options: Options) -> Scope:
    """From a folder, an archive, a glob pattern, a URL, or a list of those."""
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
    if len({backend_of(file).has_paths for file in files}) > 1:
        raise UsageError("a store's archives must be all local or all remote.")
    if not backend_of(files[0]).has_paths:  # Each URL may have a signature of its own.
        return Scope(files[0].parent, {file.name.replace("://", "/"): file for file in files})
    paths = {os.path.abspath(file.path): file for file in files}
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return Scope(Location(root), {os.path.relpath(path, root): at for path, at in paths.items()})


def _names_a_folder(location: Location) -> bool:
    backend = backend_of(location)
    if backend.has_cheap_requests:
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
    elif not backend_of(location).has_cheap_requests or exists(location):
        yield location
    elif exists(location.with_suffix(SUFFIX)):  # as a writer names it
        yield location.with_suffix(SUFFIX)
    else:
        raise MissingFileError(f"{location}: there is no such store or archive. Check the path.")


def archives_in(folder: Location) -> list[str]:
    """On a web server, those that its index lists."""
    index = None if may_list(folder) else stored_index(folder)
    return [member.name for member in (index.members if index else Scope(folder).members())]


def stores_inside(folder: Location, marks: tuple[str, ...] = (INDEX_NAME,)) -> list[Location]:
    """The folders below this one that have one of these files."""
    paths = (name.rpartition("/") for name in walk(folder, marks))
    return list(map(folder.join, sorted({at for at, _, name in paths if at and name in marks})))


def is_store(location: Location) -> bool:
    """Whether it is a folder. On a web server, only an index shows that."""
    if may_list(location):
        return is_folder(location)
    with suppress(AccessError):
        return not location.basename.endswith(SUFFIX) and exists(location.join(INDEX_NAME))
    return location.name.endswith("/")


def stored_index(root: Location, is_suspect: bool = False) -> StoreIndex | None:
    """`is_suspect` distrusts the local copy of a remote one."""
    if backend_of(root).has_paths:
        return try_index(root.join(INDEX_NAME).path)
    from featstore.store.index.local_copy import copy_of

    return copy_of(root.join(INDEX_NAME), is_suspect)
