"""Operations on files and folders, wherever they are. Only this module chooses a backend."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import IO, TYPE_CHECKING, cast

from featstore import system
from featstore.errors import storage_error
from featstore.lazy import load
from featstore.storage.caching import CachedSource
from featstore.storage.local import FileStatus, LocalBackend, Suffixes, local_status
from featstore.storage.location import CachedLocation, Location
from featstore.storage.source import BlockCache, Source
from featstore.storage.source import read_each as read_each

if TYPE_CHECKING:
    from featstore.storage.remote.backends import Server

_LOCAL = LocalBackend()


def backend_of(location: Location) -> "LocalBackend | Server":
    """Returns the backend that handles a location, without any I/O. It ignores a disk cache."""
    return _LOCAL if location.is_local else _server(location.scheme)


@cache
def _server(scheme: str) -> "Server":
    return cast("Server", load("featstore.storage.remote.backends").backend_for(scheme))


def open_source(location: Location) -> Source:
    if not isinstance(location, CachedLocation):
        return backend_of(location).open(location)
    source = refer_to(location)
    source.read(0, 0)
    return source


def refer_to(location: Location, start: bytes = b"") -> Source:
    """Returns a source that may delay its first request, and trusts `start` meanwhile."""
    refer = backend_of(location).refer
    if isinstance(location, CachedLocation):
        return CachedSource(location, start, refer)
    return refer(location, start)


def with_block_cache(source: Source, block_size: int = 2**16) -> Source:
    """Prepares a source for many small reads. A local file needs no cache."""
    return source if source.location.is_local else BlockCache(source, block_size)


def statuses(locations: Sequence[Location]) -> list[FileStatus]:
    """Returns each file's status, or raises the first failure. Servers are asked in parallel."""
    remote = [location for location in locations if not location.is_local]
    found = iter(_server(remote[0].scheme).statuses(remote) if remote else ())
    return [local_status(at) if at.is_local else next(found) for at in locations]


def walk(folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
    """Yields the relative names of a folder's files, except hidden ones. It follows links."""
    return backend_of(folder).walk(folder, suffixes)


def exists(location: Location) -> bool:
    return backend_of(location).exists(location)


def is_folder(location: Location) -> bool:
    return backend_of(location).is_folder(location)


def may_list(folder: Location) -> bool:
    """Returns whether the backend can list folders, and this user may list this one."""
    return backend_of(folder).may_list(folder)


def real_path(location: Location) -> str:
    """Returns a path that is the same for every link to the file. It may hold secrets."""
    path = location.path
    return system.with_slashes(system.real_path(path)) if location.is_local else path


def matches(pattern: Location) -> list[Location]:
    """Expands a glob pattern, in order. A path that exists or matches nothing is returned as is."""
    found = backend_of(pattern).glob(pattern) if set("*?[") & set(pattern.name) else []
    return found or [pattern]


def check_writable(location: Location) -> None:
    """Raises, without any I/O, for a kind of location that can never be written."""
    if not location.is_local:
        _server(location.scheme).check_writable(location)


def whole_file(location: Location, replace: bool = True) -> AbstractContextManager[IO[bytes]]:
    """Opens a file that appears at `location` only if the `with` block ends without an error."""
    return backend_of(location).whole_file(location, replace)


def move_file(source: Location, target: Location) -> None:
    """Moves a file, which appears whole or not at all. A local file may go to any backend."""
    try:
        backend_of(target).move(source, target)
    except OSError as error:
        raise storage_error(str(target), "move a file to it", error) from None


def remove_file(file: Location) -> None:
    """Deletes a file, if there is one."""
    backend_of(file).remove_file(file)


def remove_folder(folder: Location) -> None:
    backend_of(folder).remove_folder(folder)
