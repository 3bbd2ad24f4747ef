"""Operations on files and folders, wherever they are. Only this module chooses a backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import IO, TypeVar, cast

from featstore.errors import storage_error
from featstore.lazy import load
from featstore.storage.backend import Backend, FileStatus, Replies, Suffixes, Wanted
from featstore.storage.caching import CachedSource, CachingBackend
from featstore.storage.local import LocalBackend
from featstore.storage.location import CachedLocation, Location
from featstore.storage.source import BlockCache, Source

A = TypeVar("A")
R = TypeVar("R")
_LOCAL: Backend = LocalBackend()


def backend_of(location: Location) -> Backend:
    """Returns the backend that handles a location, without any I/O."""
    if isinstance(location, CachedLocation):
        return _caching(location.scheme if location.is_remote else None)
    return _remote_backend(location.scheme) if location.is_remote else _LOCAL


def open_source(location: Location) -> Source:
    return backend_of(location).open(location)


def with_block_cache(source: Source, block_size: int = 2**16) -> Source:
    """Prepares a source for many small reads. A local file needs no cache."""
    return source if backend_of(source.location).is_local else BlockCache(source, block_size, 8)


def read_each(wanted: Wanted) -> Replies:
    """Reads many ranges of files on any backends. See `Backend.read_each`."""
    return _call_in_batches(wanted, [backend_of(source.location).read_each for source, _ in wanted])


def statuses(locations: Sequence[Location]) -> list[FileStatus]:
    """Returns the status of files on any backends. See `Backend.statuses`."""
    return _call_in_batches(locations, [backend_of(location).statuses for location in locations])


def _call_in_batches(
    items: Sequence[A], calls: Sequence[Callable[[Sequence[A]], list[R]]]
) -> list[R]:
    """Calls each distinct function once with all its items, and returns the results in order."""
    groups: dict[Callable[[Sequence[A]], list[R]], list[int]] = {}
    for number, call in enumerate(calls):
        groups.setdefault(call, []).append(number)
    results: dict[int, R] = {}
    for call, numbers in groups.items():
        results.update(zip(numbers, call([items[number] for number in numbers]), strict=True))
    return [results[number] for number in range(len(items))]


def distrust(source: Source) -> bool:
    """Drops the cached bytes of a read that found damage. Returns whether a retry may help."""
    if isinstance(source, CachedSource):
        source.distrust()
    return isinstance(source, CachedSource)


def doubt_version(source: Source) -> None:
    """Makes sure that the next read gives no cached bytes of a file that has been replaced."""
    if isinstance(source, CachedSource):
        source.doubt_version()


@cache
def _caching(scheme: str | None) -> Backend:
    return cast("Backend", CachingBackend(_LOCAL if scheme is None else _remote_backend(scheme)))


@cache
def _remote_backend(scheme: str) -> Backend:
    return cast("Backend", load("featstore.storage.remote.backends").backend_for(scheme))


def walk(folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
    """Yields the relative names of a folder's files, except hidden ones. It follows links."""
    return backend_of(folder).walk(folder, suffixes)


def exists(location: Location) -> bool:
    return backend_of(location).exists(location)


def is_folder(location: Location) -> bool:
    return backend_of(location).is_folder(location)


def may_list(folder: Location) -> bool:
    return backend_of(folder).may_list(folder)


def real_path(location: Location) -> str:
    """Returns a path that is the same for every link to the file. It may hold secrets."""
    return backend_of(location).real_path(location)


def matches(pattern: Location) -> list[Location]:
    """Expands a glob pattern, in order. A path that exists or matches nothing is returned as is."""
    found = backend_of(pattern).glob(pattern) if set("*?[") & set(pattern.name) else []
    return found or [pattern]


def check_writable(location: Location) -> None:
    backend_of(location).check_writable(location)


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
    backend_of(file).remove_file(file)


def remove_folder(folder: Location) -> None:
    backend_of(folder).remove_folder(folder)
