"""The forward scan, which finds every intact block in time proportional to the file."""

from collections.abc import Iterator
from typing import NamedTuple

from featstore.codecs.table import find_codec
from featstore.errors import CorruptError, VersionError, placed
from featstore.format import blocks
from featstore.format.archive_index import check_index
from featstore.format.blocks import LEAD_PATTERN, LEAD_SIZE, Lead, parse_lead
from featstore.format.checksum import crc32c
from featstore.format.descriptor import (
    PREFIX_SIZE,
    Descriptor,
    descriptor_size,
    guess_id,
    parse_descriptor,
)
from featstore.format.header import HEADER_SIZE
from featstore.format.limits import MAX_INDEX_BYTES
from featstore.storage.access import backend_of
from featstore.storage.source import Source

_STEP = 2**20


class Block(NamedTuple):
    offset: int
    end: int
    kind: bytes
    descriptor: Descriptor | None  # of a record


class Gap(NamedTuple):
    """Bytes that are not an intact block."""

    offset: int
    end: int
    cause: str
    id: str | None = None  # of the record that it starts with, where that can be told
    is_torn: bool = False  # the start of a block whose write was cut off


class Scanner:
    """Scans a file up to `end`. With `deep`, a record is intact only if its chunks are too."""

    def __init__(
        self, source: Source, end: int | None = None, deep: bool = False, start: int = HEADER_SIZE
    ) -> None:
        self._start = start
        self._source = source
        self._end = source.size if end is None else min(end, source.size)
        self._deep = deep
        self._read_ahead = backend_of(source.location).read_ahead
        self._window, self._window_offset = b"", 0

    def __iter__(self) -> Iterator[Block | Gap]:
        at, doubted = self._start, 0
        while at < self._end:
            lead = parse_lead(at, self._read(at, LEAD_SIZE))
            if lead is None:
                found: Block | Gap = self._gap_without_lead(at)
            else:
                found = self._examine(at, lead, is_doubted=at < doubted)
                if isinstance(found, Gap):
                    doubted = max(doubted, at + lead.size)
            yield found
            at = found.end

    def end_of_last_index(self) -> int:
        """Hops from lead to lead, checking nothing else. Zero if there is no index."""
        at, found = self._start, 0
        while at < self._end:
            lead = parse_lead(at, self._read(at, LEAD_SIZE))
            at = at + lead.size if lead else self._next_lead(at + LEAD_SIZE, self._end)
            if lead and lead.kind == blocks.INDEX and at <= self._end:
                found = at
        return found

    def _check_chunks(self, descriptor: Descriptor) -> None:
        at, locator = descriptor.offset, descriptor.locator
        for number, size in enumerate(locator.sizes):
            checksum = 0
            for part in range(at, at + size, _STEP):
                checksum = crc32c(self._read(part, min(_STEP, at + size - part)), checksum)
            if checksum != locator.checksums[number]:
                if locator.layout.has_table:  # One checksum then covers many chunks.
                    span = f"bytes {at:,} to {at + size - 1:,}"
                    raise CorruptError(f"the part of its payload in {span} fails its checksum.")
                raise CorruptError(f"chunk {number} at byte {at:,} fails its checksum.")
            at += size

    def _gap_without_lead(self, at: int) -> Gap:
        if self._end - at < LEAD_SIZE:
            return Gap(at, self._end, "the file ends inside a block.", is_torn=True)
        end = self._next_lead(at + LEAD_SIZE, self._end)
        return Gap(at, end, f"no intact block starts at byte {at:,}.", self._guess_id(at, end))

    def _examine(self, at: int, lead: Lead, is_doubted: bool) -> Block | Gap:
        end = min(at + lead.size, self._end)
        is_cut = end < at + lead.size
        # Inside a block that failed, look for a later lead first: otherwise leads that overlap
        # could have the same bytes checksummed again and again.
        if is_cut or is_doubted:
            if (inner := self._next_lead(at + LEAD_SIZE, end)) < end:
                cause = f"the block at byte {at:,} is cut off by another."
                return Gap(at, inner, cause, self._guess_id(at, inner))
            if is_cut:
                return Gap(at, end, "the file ends inside a block.", self._guess_id(at, end), True)
        descriptor = None
        try:
            if lead.kind == blocks.RECORD:
                size = descriptor_size(at, self._read(at, PREFIX_SIZE), lead.size)
                descriptor = parse_descriptor(at, self._read(at, size), find_codec)
                if self._deep:
                    self._check_chunks(descriptor)
            elif lead.kind == blocks.INDEX:
                check_index(at, self._read(at, lead.size) if lead.size <= MAX_INDEX_BYTES else b"")
            elif lead.kind != blocks.PADDING and not lead.is_optional:
                raise VersionError(f"the block at byte {at:,} is too new: upgrade featstore.")
        except VersionError as error:
            raise placed(error, str(self._source.location)) from None
        except CorruptError as error:
            end = self._next_lead(at + LEAD_SIZE, end)
            return Gap(
                at, end, str(error), descriptor.id if descriptor else self._guess_id(at, end)
            )
        return Block(at, end, lead.kind, descriptor)

    def _next_lead(self, at: int, end: int) -> int:
        """The offset of the first intact lead from `at` on, or `end`."""
        step = 64  # It doubles, so that a search costs no more than the distance that it covers.
        while at < end:
            data = self._read(at, min(step, end - at) + LEAD_SIZE - 1)
            for match in LEAD_PATTERN.finditer(data):
                found = match.start()
                if parse_lead(at + found, data[found : found + LEAD_SIZE]):
                    return at + found
            at, step = at + step, min(2 * step, _STEP)
        return end

    def _guess_id(self, at: int, end: int) -> str | None:
        return guess_id(self._read(at, min(end - at, _STEP)))

    def _read(self, offset: int, size: int) -> bytes:
        size = min(size, self._end - offset)
        start = offset - self._window_offset
        if start < 0 or start + size > len(self._window):
            ahead = min(max(size, self._read_ahead), self._end - offset)
            self._window, self._window_offset, start = self._source.read(offset, ahead), offset, 0
        return self._window[start : start + size]
