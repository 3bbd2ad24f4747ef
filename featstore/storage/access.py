"""Finds a location's backend, and reads through it. No other place chooses one."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

from featstore.errors import FeatstoreError
from featstore.extras import load
from featstore.storage.backend import Backend, FileStatus, Wanted
from featstore.storage.disk_cache.options import CachedLocation
from featstore.storage.local import LocalBackend
from featstore.storage.location import Location
from featstore.storage.source import BlockCache, Source

A = TypeVar("A")
R = TypeVar("R")
_LOCAL: Backend = LocalBackend()


def backend_of(location: Location) -> Backend:
    """It costs no I/O."""
    if isinstance(location, CachedLocation):
        return _caching(location.scheme if location.is_remote else None)
    return _remote_backend(location.scheme) if location.is_remote else _LOCAL


def open_source(location: Location) -> Source:
    return backend_of(location).open(location)


def with_block_cache(source: Source, block_size: int = 2**16) -> Source:
    """For many small reads."""
    is_cheap = backend_of(source.location).has_cheap_requests
    return source if is_cheap else BlockCache(source, block_size, 8)


def read_each(wanted: Wanted) -> list[list[bytes] | FeatstoreError]:
    """As a backend's, for sources of any backends."""
    return _together(wanted, [backend_of(source.location).read_each for source, _ in wanted])


def statuses(locations: Sequence[Location]) -> list[FileStatus]:
    """As a backend's, for locations of any backends."""
    return _together(locations, [backend_of(location).statuses for location in locations])


def _together(items: Sequence[A], calls: Sequence[Callable[[Sequence[A]], list[R]]]) -> list[R]:
    """Each item's result from its own call. Backends that share a function share one call of it."""
    groups: dict[Callable[[Sequence[A]], list[R]], list[int]] = {}
    for number, call in enumerate(calls):
        groups.setdefault(call, []).append(number)
    results: dict[int, R] = {}
    for call, numbers in groups.items():
        results.update(zip(numbers, call([items[number] for number in numbers]), strict=True))
    return [results[number] for number in range(len(items))]


def distrust(source: Source) -> bool:
    """After a read found damage. Whether another would now get its bytes from somewhere else."""
    if isinstance(source.location, CachedLocation):
        cast("Any", source).distrust()
    return isinstance(source.location, CachedLocation)


@cache
def _caching(scheme: str | None) -> Backend:
    origin = _LOCAL if scheme is None else _remote_backend(scheme)
    return cast(
        "Backend", load("featstore.storage.disk_cache.reading").CachingBackend(origin, read_each)
    )


@cache
def _remote_backend(scheme: str) -> Backend:
    return cast("Backend", load("featstore.storage.remote.schemes").backend_for(scheme))
