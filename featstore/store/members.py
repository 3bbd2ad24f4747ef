"""Which archives make up a store."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from featstore.archive.listing import check_is_archive
from featstore.errors import FeatstoreError, MissingFileError, UsageError, storage_error
from featstore.format.archive_index import TRAILER_SIZE, parse_trailer
from featstore.format.header import is_unstarted
from featstore.storage.folders import matches, walk
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.source import open_source
from featstore.store.index_format import Member

SUFFIX = ".lca"


class Scope(NamedTuple):
    root: Location
    names: Sequence[str] | None  # None for every archive under the root, now or later

    def members(self) -> list[Member]:
        """The archives as they are now, in the store's order."""
        names = walk(self.root, SUFFIX) if self.names is None else self.names
        return [_stat(self.root, name) for name in sorted(names)]


def find_scope(source: PathLike | Iterable[PathLike], options: Options) -> Scope:
    """From a folder, an archive, a glob pattern, or a list of those."""
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        location = Location(source, options)
        if os.path.isdir(location.path):
            return Scope(location, None)
        files = list(_expand(location))
    else:
        files = [file for path in source for file in _expand(Location(path, options))]
    if not files:
        raise UsageError("a store needs at least one archive, and none was given.")
    if len(files) == 1:
        with closing(open_source(files[0])) as file:
            if not is_unstarted(file.start):
                check_is_archive(file)
        return Scope(files[0].parent, [files[0].basename])
    paths = {os.path.abspath(file.path) for file in files}
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return Scope(Location(root), [os.path.relpath(path, root) for path in paths])


def is_unchanged(root: Location, listed: Member, now: Member) -> bool:
    """Only an archive whose time has changed, as in a copy, is opened to tell."""
    if (listed.name, listed.size) != (now.name, now.size):
        return False
    if listed.mtime_ns == now.mtime_ns:
        return True
    try:
        with closing(open_source(root.join(now.name))) as source:
            trailer = source.read(max(now.size - TRAILER_SIZE, 0), TRAILER_SIZE)
    except FeatstoreError:
        return False
    return len(trailer) == TRAILER_SIZE and parse_trailer(trailer).checksum == listed.checksum


def _expand(location: Location) -> Iterator[Location]:
    if os.path.isdir(location.path):
        yield from map(location.join, walk(location, SUFFIX))
    elif os.path.exists(location.path):
        yield location
    elif os.path.exists(location.with_suffix(SUFFIX).path):  # as a writer names it
        yield location.with_suffix(SUFFIX)
    elif (found := matches(location)) != [location]:
        for match in found:
            if os.path.isdir(match.path) or match.name.endswith(SUFFIX):
                yield from _expand(match)
    else:
        raise MissingFileError(f"{location}: there is no such store or archive. Check the path.")


def _stat(root: Location, name: str) -> Member:
    try:
        status = os.stat(os.path.join(root.path, name))
    except OSError as error:
        raise storage_error(str(root.join(name)), "open it", error) from None
    return Member(name, status.st_size, status.st_mtime_ns)
