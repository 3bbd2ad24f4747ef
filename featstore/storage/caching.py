"""The source that reads through the disk cache, and fetches from the origin what that lacks."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from featstore.errors import CorruptError, FeatstoreError
from featstore.format.blocks import MAGIC
from featstore.storage.cache_folder import CacheFolder, Fill, Mirror, cut, folder_for, mirror_name
from featstore.storage.location import CachedLocation, Location
from featstore.storage.source import (
    START_SIZE,
    ByteRange,
    FilePlan,
    LazySource,
    Replies,
    Source,
    run_together,
    without_errors,
)

# A key with a check gives its own array or an error, so its file's version is trusted this long.
_TRUSTED_SECONDS = 5
_MAX_KNOWN = 2**16
# The size, version tag and mirror that each location had when it was last asked. Reads by id
# trust these, since they check fingerprints.
_known: dict[str, tuple[int, str, Mirror | None]] = {}
_Fills = dict[CacheFolder, list[Fill]]


class CachedSource(LazySource):
    """A `Source` that reads through the cache."""

    def __init__(
        self, location: CachedLocation, start: bytes, refer: Callable[[Location], Source]
    ) -> None:
        """`refer` makes a source for the origin."""
        super().__init__(location, start)
        self._cached, self._refer, self._folder = location, refer, folder_for(location.cache)
        self._mirror: Mirror | None = None  # None if the file is not to be cached
        self._served: list[ByteRange] = []  # the latest ranges, which may prove to be damaged
        self._checked_at = -math.inf
        if start and (known := _known.get(location.key)):
            size, version_tag, self._mirror = known
            self.note_version(size, version_tag)

    @staticmethod
    def read_each(
        wanted: Sequence[tuple["CachedSource", Sequence[ByteRange]]], checks_all: bool = False
    ) -> Replies:
        """An archive has checksums, so the cache's own are verified only with `checks_all`."""
        fills: _Fills = {}
        replies = run_together([source._plan(parts, checks_all, fills) for source, parts in wanted])
        for folder, own in fills.items():
            folder.fill(own)
        return replies

    def read(self, offset: int, size: int) -> bytes:
        return without_errors(self.read_each([(self, [ByteRange(offset, size)])], True))[0][0]

    def drop_latest(self) -> None:
        """Drops the latest ranges from the cache, so that they are fetched again."""
        _known.pop(self.location.key, None)
        if self._mirror:
            self._mirror.drop(self._served)

    def doubt_version(self) -> None:
        """Makes the next read ask the origin first, and fail if the file has changed."""
        self._checked_at = -math.inf

    def is_current(self) -> bool:
        self.doubt_version()
        return not isinstance(self.read_each([(self, [])])[0], FeatstoreError)

    def _plan(
        self, parts: Sequence[ByteRange], checks_all: bool, fills: _Fills
    ) -> FilePlan[list[bytes]]:
        is_due = self.location.is_local or time.monotonic() > self._checked_at + _TRUSTED_SECONDS
        if self.version is None or (is_due and not self.is_checked):
            yield from self._read_origin([ByteRange(0, START_SIZE)])
        self._served = [*self._served[-2 * len(parts) :], *parts]  # A read has up to three rounds.
        mirror = self._mirror
        if mirror is None or not self._folder.is_usable:
            return list((yield from self._read_origin(parts))) if parts else []

        checks = checks_all or not self.start.startswith(MAGIC)
        answers, misses = mirror.read(parts, checks, self._folder.since)
        if misses:
            fetched = yield from self._read_origin([miss.lacking for miss in misses])
            for (number, head, (offset, size), tail), data in zip(misses, fetched, strict=True):
                answers[number] = cut(head + data + tail, parts[number])
                if len(data) == min(size, self.size - offset):
                    fills.setdefault(self._folder, []).append((mirror, offset, data))
        return answers

    def _read_origin(self, parts: Sequence[ByteRange]) -> FilePlan[Sequence[bytes]]:
        """Raises if the file has changed. The first call must ask for the start of the file."""
        with closing(self._refer(self._cached.origin)) as origin:
            if self.location.is_local:  # It has a descriptor, so it must not wait for a round.
                answers: Sequence[bytes] = [origin.read(*part) for part in parts]
            else:
                answers = yield origin, parts
        if self.version is None:
            self._choose_mirror(origin, answers[0])
        try:
            self.note_version(origin.size, origin.version_tag)
        except CorruptError:
            _known.pop(self.location.key, None)
            raise
        self._checked_at = time.monotonic()
        return answers

    def _choose_mirror(self, origin: Source, start: bytes) -> None:
        # Without a version, only a fingerprint could show that a file has changed.
        if origin.version_tag or self.is_checked:
            path = os.path.join(self._folder.path, mirror_name(self._cached))
            self._mirror = Mirror(path, origin.size, origin.version_tag)
        self.start = self.start or start
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[self.location.key] = origin.size, origin.version_tag, self._mirror
