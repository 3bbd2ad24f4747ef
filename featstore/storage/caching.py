"""The backend that reads through the disk cache, and fetches from the origin what that lacks."""

import math
import os
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from featstore.errors import CorruptError, FeatstoreError, detached
from featstore.format.blocks import MAGIC
from featstore.storage.backend import Backend, Replies
from featstore.storage.cache_folder import BLOCK, Fill, Mirror, folder_for, mirror_name, split
from featstore.storage.location import CachedLocation, CacheOptions
from featstore.storage.source import START_SIZE, UNKNOWN_SIZE, ByteRange, Source

# A key with a check gives its own array or an error, so its file's version is trusted this long.
_TRUSTED_SECONDS = 5
_MAX_KNOWN = 2**16


class _Version(NamedTuple):
    size: int
    version_tag: str
    start: bytes
    mirror: Mirror | None  # None if the file is not to be cached


# The latest version of each location. Reads by id trust it, since they check fingerprints.
_known: dict[str, _Version] = {}


class CachedSource:
    """A `Source` that reads through the cache. It keeps no file open."""

    fd = -1

    def __init__(self, backend: "CachingBackend", location: CachedLocation, start: bytes) -> None:
        """A caller that passes `start` checks fingerprints, so a known version is trusted."""
        self.backend, self.location, self.start = backend, location, start
        self.size, self.version_tag = UNKNOWN_SIZE, ""
        self.version: Hashable = None
        self.mirror: Mirror | None = None
        self.served: list[ByteRange] = []  # the latest ranges, which may prove to be damaged
        self.is_checked_by_caller, self.checked_at = bool(start), 0.0
        if start and (known := _known.get(location.key)):
            self._adopt(known)

    def _adopt(self, found: _Version) -> None:
        self.size, self.version_tag, start, self.mirror = found
        self.start, self.version = self.start or start, (found.size, found.version_tag)

    def is_in_doubt(self) -> bool:
        """Returns whether the origin must be asked for the file's version before the next read."""
        if self.version is None or self.is_checked_by_caller:
            return self.version is None
        return self.backend.is_local or time.monotonic() > self.checked_at + _TRUSTED_SECONDS

    def learn_version(self, origin: Source, start: bytes) -> None:
        """Takes the version of an origin that was just read, and shares it with later sources."""
        self.checked_at, mirror = time.monotonic(), None
        if self.version is not None:  # A different version would have failed the read.
            return
        # Without a version, only a fingerprint could show that a file has changed.
        if origin.version_tag or self.is_checked_by_caller:
            path = os.path.join(folder_for(self.location.cache).path, mirror_name(self.location))
            mirror = Mirror(path, origin.size, origin.version_tag)
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[self.location.key] = found = _Version(origin.size, origin.version_tag, start, mirror)
        self._adopt(found)

    def read(self, offset: int, size: int) -> bytes:
        (reply,) = self.backend.read_each([(self, [ByteRange(offset, size)])], checks_all=True)
        if isinstance(reply, FeatstoreError):
            raise reply
        return reply[0]

    def distrust(self) -> None:
        """Drops the latest ranges from the cache, so that they are fetched again."""
        _known.pop(self.location.key, None)
        if self.mirror:
            self.mirror.drop(self.served)

    def doubt_version(self) -> None:
        """Makes the next read ask the origin first, and fail if the file has changed."""
        self.checked_at = -math.inf

    def is_current(self) -> bool:
        self.doubt_version()
        return not isinstance(self.backend.read_each([(self, [])])[0], FeatstoreError)

    def close(self) -> None:
        pass


_Wanted = Sequence[tuple[CachedSource, Sequence[ByteRange]]]


class _Miss(NamedTuple):
    """A range that is not wholly cached, with those of its blocks that are."""

    number: int  # the range's position among the wanted ranges of its file
    first: int  # the number of the first block
    blocks: list[bytes | None]

    @property
    def lacking(self) -> range:
        after = self.blocks[::-1].index(None)
        return range(self.first + self.blocks.index(None), self.first + len(self.blocks) - after)


class CachingBackend:
    """Wraps the origin's backend, and passes on every operation except reading."""

    has_descriptors = False

    def __init__(self, origin: Backend) -> None:
        self._origin = origin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._origin, name)

    def open(self, location: CachedLocation) -> CachedSource:
        source = CachedSource(self, location, b"")
        source.read(0, 0)
        return source

    def refer(self, location: CachedLocation, start: bytes = b"") -> CachedSource:
        return CachedSource(self, location, start)

    def read_each(self, wanted: _Wanted, checks_all: bool = False) -> Replies:
        """Reads many ranges. An archive has checksums, so the cache's own need `checks_all`."""
        unsure = [source for source, _ in wanted if source.is_in_doubt()]
        starts = self._read_origins([(source, [ByteRange(0, START_SIZE)]) for source in unsure])
        errors = dict(zip(unsure, starts, strict=True))
        replies: Replies = []
        misses: dict[int, list[_Miss]] = {}
        for number, (source, parts) in enumerate(wanted):
            if isinstance(error := errors.get(source), FeatstoreError):
                replies.append(error)
                continue
            checks = checks_all or not source.start.startswith(MAGIC)
            answers, missed = _look_up(source, parts, checks)
            replies.append(answers)
            if missed:
                misses[number] = missed
        if misses:
            self._fetch(wanted, misses, replies)
        return replies

    def _fetch(self, wanted: _Wanted, misses: dict[int, list[_Miss]], replies: Replies) -> None:
        """Completes the replies with the blocks that the cache lacks, and adds those to it."""
        spans = [(wanted[n][0], [_span(miss.lacking) for miss in misses[n]]) for n in misses]
        fills: dict[CacheOptions, list[Fill]] = {}
        for number, reply in zip(misses, self._read_origins(spans), strict=True):
            (source, parts), answers = wanted[number], replies[number]
            if isinstance(answers, FeatstoreError) or isinstance(reply, FeatstoreError):
                replies[number] = reply
                continue
            for miss, data in zip(misses[number], reply, strict=True):
                lacking, blocks = miss.lacking, list(miss.blocks)
                at = lacking.start - miss.first
                blocks[at : at + len(lacking)] = split(data, len(lacking))
                answers[miss.number] = _cut(blocks, miss.first, parts[miss.number])
                if source.mirror and len(data) == source.mirror.span_of(lacking).size:
                    fill = source.mirror, lacking.start, data
                    fills.setdefault(source.location.cache, []).append(fill)
        for options, own in fills.items():
            folder_for(options).fill(own)

    def _read_origins(self, wanted: _Wanted) -> Replies:
        """Reads from the origins. A file whose version has changed gets an error as its result.

        For a source with no version yet, the only range must be the start of the file.
        """
        if self._origin.is_local and len(wanted) > 1:  # Each local file takes a descriptor.
            return [self._read_origins([one])[0] for one in wanted]
        try:
            with ExitStack() as stack:
                origins = [
                    (stack.enter_context(closing(self._origin.refer(at.location.origin))), parts)
                    for at, parts in wanted
                ]
                replies = self._origin.read_each(origins)
        except FeatstoreError as error:
            return [detached(error)] * len(wanted)
        for number, ((source, _), (origin, _)) in enumerate(zip(wanted, origins, strict=True)):
            if isinstance(reply := replies[number], FeatstoreError):
                continue
            if _has_changed(source, origin):
                _known.pop(source.location.key, None)
                message = f"{source.location}: it was replaced during the read. Try again."
                replies[number] = CorruptError(message)
            else:
                source.learn_version(origin, reply[0])
        return replies


def _has_changed(source: CachedSource, origin: Source) -> bool:
    is_same = origin.version_tag in ("", source.version_tag)
    is_same = is_same and origin.size in (UNKNOWN_SIZE, source.size)
    return source.version is not None and not is_same


def _look_up(
    source: CachedSource, parts: Sequence[ByteRange], checks: bool
) -> tuple[list[bytes], list[_Miss]]:
    """Returns the cached bytes of each range, which are empty for a miss, and the misses."""
    mirror, folder = source.mirror, folder_for(source.location.cache)
    file = mirror.open(folder.since) if mirror and folder.is_usable else None
    answers, misses = [b""] * len(parts), []
    source.served = [*source.served[-2 * len(parts) :], *parts]  # A read has up to three rounds.
    try:
        for number, (offset, size) in enumerate(parts):
            if (size := min(size, source.size - offset)) <= 0:
                continue
            blocks = range(offset // BLOCK, (offset + size - 1) // BLOCK + 1)
            found: list[bytes | None] = [None] * len(blocks)
            if mirror and file:
                with suppress(OSError):
                    is_trusted = offset and not checks
                    if is_trusted and (data := mirror.read_unchecked(file.fileno(), offset, size)):
                        answers[number] = data
                        continue
                    found = mirror.read_blocks(file.fileno(), blocks)
            if None in found:
                misses.append(_Miss(number, blocks.start, found))
            else:
                answers[number] = _cut(found, blocks.start, parts[number])
    finally:
        if file:
            file.close()
    return answers, misses


def _span(blocks: range) -> ByteRange:
    return ByteRange(blocks.start * BLOCK, len(blocks) * BLOCK)


def _cut(blocks: list[Any], first: int, part: ByteRange) -> bytes:
    start = part.offset - first * BLOCK
    return b"".join(blocks)[start : start + part.size]
