"""The backend that reads through the disk cache, and fetches from the origin what that lacks."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from featstore.errors import CorruptError, FeatstoreError, detached
from featstore.format.blocks import MAGIC
from featstore.storage.backend import Backend, Wanted
from featstore.storage.cache_folder import BLOCK, Fill, Mirror, folder_for, mirror_name, split
from featstore.storage.location import CachedLocation
from featstore.storage.source import START_SIZE, UNKNOWN_SIZE, ByteRange, Source

Replies = list[list[bytes] | FeatstoreError]
# A key does not identify a version, so a read by key asks the origin again after this long.
_TRUSTED_SECONDS = 5
_MAX_KNOWN = 2**16


class _Version(NamedTuple):
    size: int
    version_tag: str
    start: bytes
    mirror: Mirror | None  # None if the file is not to be cached


_known: dict[str, _Version] = {}  # by location, for reads by id, which check fingerprints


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
            self.adopt(known)

    def adopt(self, found: _Version) -> None:
        self.size, self.version_tag, start, self.mirror = found
        self.start, self.version = self.start or start, (found.size, found.version_tag)
        self.checked_at = time.monotonic()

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

    def is_current(self) -> bool:
        return True

    def close(self) -> None:
        pass


class _Miss(NamedTuple):
    """A range that is not wholly cached, with those of its blocks that are."""

    number: int  # among the ranges of its file
    first: int
    blocks: list[bytes | None]

    @property
    def lacking(self) -> range:
        after = self.blocks[::-1].index(None)
        return range(self.first + self.blocks.index(None), self.first + len(self.blocks) - after)


class CachingBackend:
    """Wraps the origin's backend, and passes on every operation except reading."""

    has_descriptors = False

    def __init__(self, origin: Backend, read_each: Callable[[Wanted], Replies]) -> None:
        self._origin, self._read_origins = origin, read_each

    def __getattr__(self, name: str) -> Any:
        return getattr(self._origin, name)

    def open(self, location: CachedLocation) -> CachedSource:
        source = CachedSource(self, location, b"")
        source.read(0, 0)
        return source

    def refer(self, location: CachedLocation, start: bytes = b"") -> CachedSource:
        return CachedSource(self, location, start)

    def read_each(
        self, wanted: Sequence[tuple[Any, Sequence[ByteRange]]], checks_all: bool = False
    ) -> Replies:
        """Reads many ranges.

        An archive has checksums, so ours are tested only with `checks_all`.
        """
        errors = self._refresh_versions([source for source, _ in wanted])
        replies: Replies = []
        misses: dict[int, list[_Miss]] = {}
        for number, (source, parts) in enumerate(wanted):
            if source in errors:
                replies.append(errors[source])
                continue
            answers, missed = _look_up(
                source, parts, checks_all or not source.start.startswith(MAGIC)
            )
            replies.append(answers)
            if missed:
                misses[number] = missed
        if misses:
            self._fetch(wanted, misses, replies)
        return replies

    def _refresh_versions(self, sources: list[CachedSource]) -> dict[CachedSource, FeatstoreError]:
        now = time.monotonic()
        is_local = self._origin.is_local
        unsure = [
            source
            for source in sources
            if source.version is None
            or (
                not source.is_checked_by_caller
                and (is_local or now > source.checked_at + _TRUSTED_SECONDS)
            )
        ]
        errors = {}
        for source, (origin, reply) in zip(
            unsure,
            self._read_from_origins(unsure, [[ByteRange(0, START_SIZE)]] * len(unsure)),
            strict=True,
        ):
            if isinstance(reply, FeatstoreError):
                errors[source] = reply
            elif source.version is not None:
                source.checked_at = now
            elif origin:
                location, mirror = source.location, None
                # Without a version, only a fingerprint could show that a file has changed.
                if origin.version_tag or source.is_checked_by_caller:
                    path = os.path.join(folder_for(location.cache).path, mirror_name(location))
                    mirror = Mirror(path, origin.size, origin.version_tag)
                if len(_known) >= _MAX_KNOWN:
                    _known.clear()
                _known[location.key] = _Version(origin.size, origin.version_tag, reply[0], mirror)
                source.adopt(_Version(origin.size, origin.version_tag, reply[0], mirror))
        return errors

    def _fetch(
        self,
        wanted: Sequence[tuple[Any, Sequence[ByteRange]]],
        misses: dict[int, list[_Miss]],
        replies: Replies,
    ) -> None:
        sources: list[CachedSource] = [wanted[number][0] for number in misses]
        spans = [[_span(miss.lacking) for miss in missed] for missed in misses.values()]
        fills: dict[Any, list[Fill]] = {}
        for number, source, (_, reply) in zip(
            misses, sources, self._read_from_origins(sources, spans), strict=True
        ):
            answers = replies[number]
            if isinstance(answers, FeatstoreError) or isinstance(reply, FeatstoreError):
                replies[number] = reply
                continue
            for miss, data in zip(misses[number], reply, strict=True):
                lacking, blocks = miss.lacking, list(miss.blocks)
                blocks[lacking.start - miss.first : lacking.stop - miss.first] = split(
                    data, len(lacking)
                )
                answers[miss.number] = _cut(blocks, miss.first, wanted[number][1][miss.number])
                if source.mirror and len(data) == source.mirror.span_of(lacking).size:
                    fills.setdefault(source.location.cache, []).append(
                        (source.mirror, lacking.start, data)
                    )
        for options, own in fills.items():
            folder_for(options).fill(own)

    def _read_from_origins(
        self, sources: list[CachedSource], ranges: Sequence[Sequence[ByteRange]]
    ) -> list[tuple[Source | None, list[bytes] | FeatstoreError]]:
        """Reads from the origins. A file whose version has changed gets an error as its result."""
        found: list[tuple[Source | None, list[bytes] | FeatstoreError]] = []
        step = 1 if self._origin.is_local else len(sources)  # Each local file takes a descriptor.
        for start in range(0, len(sources), max(step, 1)):
            group = sources[start : start + step]
            try:
                with ExitStack() as stack:
                    origins = [
                        stack.enter_context(closing(self._origin.refer(s.location.origin)))
                        for s in group
                    ]
                    replies = self._read_origins(list(zip(origins, ranges[start:], strict=False)))
            except FeatstoreError as error:
                found += [(None, detached(error))] * len(group)
                continue
            for source, origin, reply in zip(group, origins, replies, strict=True):
                if not isinstance(reply, FeatstoreError) and _has_changed(source, origin):
                    _known.pop(source.location.key, None)
                    reply = CorruptError(
                        f"{source.location}: it was replaced during the read. Try again."
                    )
                found.append((origin, reply))
        return found


def _has_changed(source: CachedSource, origin: Source) -> bool:
    if source.version is None:
        return False
    return origin.version_tag not in ("", source.version_tag) or origin.size not in (
        UNKNOWN_SIZE,
        source.size,
    )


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
                    if (
                        not checks
                        and offset
                        and (data := mirror.read_unchecked(file.fileno(), offset, size))
                    ):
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
