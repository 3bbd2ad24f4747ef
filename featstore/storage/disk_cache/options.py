"""Which cache a location is read through."""

import os
import time
from typing import NamedTuple

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.storage.location import Location, PathLike


class CacheOptions(NamedTuple):
    folder: str
    limit: int | None  # in bytes
    since: float  # What has been read since this time is in use, and is not evicted.

    @classmethod
    def of(cls, cache: PathLike | None, cache_bytes: int | None) -> "CacheOptions | None":
        if cache is None:
            if cache_bytes is not None:
                raise UsageError("cache_bytes goes with cache=, the folder to keep the cache in.")
            return None
        if (folder := Location(cache)).is_remote:
            raise UsageError(f"{folder}: a cache is a folder on this machine.")
        limit = None if cache_bytes is None else as_integer("cache_bytes", cache_bytes, 0)
        return cls(os.path.normpath(folder.path), limit, time.time())


class CachedLocation(Location):
    """One file. Locations that are made from it, such as its parent, have no cache."""

    __slots__ = ("cache", "origin", "store")

    def __init__(self, origin: Location, cache: CacheOptions, store: Location) -> None:
        """The files of one `store` do not evict each other."""
        for name in Location.__slots__:
            setattr(self, name, getattr(origin, name))
        self.key = f"{origin.key}\0{cache}"
        self.origin, self.cache, self.store = origin, cache, store


def through(cache: CacheOptions | None, file: Location, store: Location | None = None) -> Location:
    return file if cache is None else CachedLocation(file, cache, store or file.parent)
