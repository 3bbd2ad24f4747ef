"""The forward scan, which finds every intact block in time proportional to the file."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from featstore.archive.packs import damaged_rows, entry_of_rows
from featstore.codecs.chunks import find_codec
from featstore.errors import CorruptError, VersionError, placed, quoted
from featstore.format import blocks, record, sample
from featstore.format.archive_index import Entry, check_index, fields_of_index
from featstore.format.blocks import HEADER_SIZE, LEAD_SIZE, Lead, hash_id, parse_lead
from featstore.format.fields import Fields
from featstore.format.layout import Array
from featstore.format.limits import MAX_INDEX_BYTES
from featstore.format.pack import PackDescriptor, check_columns, parse_pack_descriptor
from featstore.format.record import Descriptor, Locator
from featstore.format.sample import SampleDescriptor, Slot
from featstore.native import kernel
from featstore.runs import PAGE_BYTES
from featstore.storage.access import backend_of
from featstore.storage.source import Source

Item = Descriptor | SampleDescriptor | PackDescriptor


class Block(NamedTuple):
    """An intact block, with its descriptor if it is a record, a sample or a pack."""

    offset: int
    end: int
    kind: bytes
    item: Item | None

    @property
    def single(self) -> Descriptor | SampleDescriptor | None:
        """The descriptor, unless it is a pack's."""
        return None if isinstance(self.item, PackDescriptor) else self.item


class Gap(NamedTuple):
    """Bytes that are not an intact block."""

    offset: int
    end: int
    cause: str
    id: str | None  # of the item that it starts with, if that can be read
    item: Item | None = None  # that item's descriptor, if it is intact
    is_torn: bool = False  # the start of a block whose write was cut off


def entry_of(item: Item, fields: Fields = ()) -> Entry:
    """Returns the entry that an index should have for the item."""
    if isinstance(item, Descriptor):
        return Entry(item.id, item.unchecked_key, item.locator.layout.frames, item.locator.checksum)
    if isinstance(item, SampleDescriptor):
        frames = next((item.slots[field.slot].frames for field in fields if field.is_array), 1)
        return Entry(item.id, item.key, frames, item.seal)
    return entry_of_rows(item, range(item.rows))


class Scanner:
    """Scans a file up to `end`. With `deep`, an item is intact only if its values are too."""

    def __init__(
        self,
        source: Source,
        end: int | None = None,
        deep: bool = False,
        start: int = HEADER_SIZE,
        fields: Fields = (),
    ) -> None:
        """Pass the archive's `fields` if the scan starts after the blocks that name them."""
        self.fields, self._has_sought_fields = fields, False
        self._source, self._start, self._deep = source, start, deep
        self._end = source.size if end is None else min(end, source.size)
        self._read_ahead = backend_of(source.location).read_ahead
        self._window, self._window_offset = b"", 0

    def __iter__(self) -> Iterator[Block | Gap]:
        at, damage_end = self._start, 0
        while at < self._end:
            found: Block | Gap
            if lead := parse_lead(at, self.read(at, LEAD_SIZE)):
                found = self._examine(at, lead, is_inside_damage=at < damage_end)
                if isinstance(found, Gap):
                    damage_end = max(damage_end, at + lead.size)
            else:
                end = self._next_lead(at, self._end)
                cause = f"no intact block starts at byte {at:,}."
                found = self._gap(at, end, cause, is_torn=end - at < LEAD_SIZE)
            yield found
            at = found.end

    def leads(self, at: int) -> Iterator[tuple[int, Lead]]:
        """Yields the offset and lead of each whole block, without checking anything else."""
        while at < self._end:
            if (lead := parse_lead(at, self.read(at, LEAD_SIZE))) and at + lead.size <= self._end:
                yield at, lead
            at = at + lead.size if lead else self._next_lead(at, self._end)

    def read(self, offset: int, size: int) -> bytes:
        size, start = min(size, self._end - offset), offset - self._window_offset
        if start < 0 or start + size > len(self._window):
            ahead = min(max(size, self._read_ahead), self._end - offset)
            self._window, self._window_offset, start = self._source.read(offset, ahead), offset, 0
        return self._window[start : start + size]

    def describe(self, at: int, lead: Lead) -> Item | None:
        """Returns the descriptor of a block, or None if its kind has none."""
        if lead.kind not in (blocks.RECORD, blocks.SAMPLE, blocks.PACK):
            return None
        data = self.read(
            at, record.descriptor_size(at, self.read(at, record.PREFIX_SIZE), lead.size)
        )
        if lead.kind == blocks.RECORD:
            return record.parse_descriptor(at, data, find_codec)
        if lead.kind == blocks.SAMPLE:
            return sample.parse_sample_descriptor(at, data)
        return parse_pack_descriptor(at, data, find_codec)

    def check_slot(self, slot: Slot, id_hash: int, seal: int) -> None:
        """Checks one field of a sample."""
        if not slot.is_cell:
            self._checked_locator(slot, id_hash, seal)
        elif self._deep:
            self._checked_cell(slot, seal)

    def _checked_cell(self, slot: Slot, seal: int) -> Array:
        return sample.parse_cell(slot.offset, self.read(slot.offset, slot.head_size), seal)

    def _checked_locator(self, slot: Slot, id_hash: int, seal: int) -> Locator:
        data = self.read(slot.offset, slot.head_size)
        locator = sample.parse_slot_locator(slot, data, sample.mark(id_hash, seal), find_codec)
        if self._deep:
            self._check_chunks(slot.bounds[0], locator)
        return locator

    def _examine(self, at: int, lead: Lead, is_inside_damage: bool) -> Block | Gap:
        end, item = at + lead.size, None
        # Inside a block that failed, look for a later lead first: otherwise leads that overlap
        # could have the same bytes checksummed again and again.
        if end > self._end or is_inside_damage:
            if (inner := self._next_lead(at, end)) < min(end, self._end):
                return self._gap(at, inner, f"the block at byte {at:,} is cut off by another.")
            if end > self._end:
                return self._gap(at, self._end, "the file ends inside a block.", is_torn=True)
        try:
            if item := self.describe(at, lead):
                self._check_item(at, item)
            elif lead.kind in blocks.INDEXES:
                self.fields = self._fields_of_index(at, lead) or self.fields
            elif lead.kind != blocks.PADDING and not lead.is_optional:
                raise VersionError(f"the block at byte {at:,} is too new: upgrade featstore.")
        except VersionError as error:
            raise placed(error, str(self._source.location)) from None
        except CorruptError as error:
            end = self._next_lead(at, end)
            return (
                Gap(at, end, str(error), item.id, item) if item else self._gap(at, end, str(error))
            )
        return Block(at, end, lead.kind, item)

    def _check_item(self, at: int, item: Item) -> None:
        if isinstance(item, Descriptor):
            if self.fields:
                raise CorruptError(f"the record at byte {at:,} is a plain array among samples.")
            if self._deep:
                self._check_chunks(item.offset, item.locator)
            return
        if not self.fields:
            self._find_fields(at, item)
        if isinstance(item, PackDescriptor):
            check_columns(item, self.fields, find_codec)
            self._check_rows(item)
            return
        if self.fields and len(self.fields) != len(item.slots):
            raise CorruptError(f"the sample at byte {at:,} has other fields.")
        id_hash = hash_id(item.id.encode())
        for slot in item.slots:
            try:
                self.check_slot(slot, id_hash, item.seal)
            except CorruptError as error:
                name = next((f.name for f in self.fields if f.slot == slot.number), slot.number)
                raise CorruptError(f"field {quoted(name)}: {error}") from None

    def _check_rows(self, pack: PackDescriptor) -> None:
        if self._deep:
            payload = np.frombuffer(self.read(pack.payload, pack.head.payload_size), np.uint8)
            if damaged_rows(pack, payload, pack.seal).any():
                raise CorruptError(f"rows of the pack at byte {pack.offset:,} are damaged.")

    def _check_chunks(self, at: int, locator: Locator) -> None:
        for number, size in enumerate(locator.sizes):
            checksum = 0
            for part in range(at, at + size, PAGE_BYTES):
                data = self.read(part, min(PAGE_BYTES, at + size - part))
                checksum = kernel.native.crc32c(data, checksum)
            if checksum != locator.checksums[number]:
                if locator.layout.has_table:  # One checksum then covers many chunks.
                    span = f"bytes {at:,} to {at + size - 1:,}"
                    raise CorruptError(f"the part of its payload in {span} fails its checksum.")
                raise CorruptError(f"chunk {number} at byte {at:,} fails its checksum.")
            at += size

    def _fields_of_index(self, at: int, lead: Lead) -> Fields:
        block = self.read(at, lead.size) if lead.size <= MAX_INDEX_BYTES else b""
        check_index(at, block)
        return fields_of_index(block)

    def _find_fields(self, at: int, item: SampleDescriptor | PackDescriptor) -> None:
        """Looks once for the fields in a later index block, in case the archive's start is lost."""
        if self._has_sought_fields or at == HEADER_SIZE:  # Fields would have come before it.
            return
        self._has_sought_fields = True
        for offset, lead in self.leads(at):
            with suppress(CorruptError):
                if lead.kind in blocks.INDEXES and lead.kind != blocks.INDEX:
                    self.fields = self._fields_of_index(offset, lead)
                    return

    def _next_lead(self, failed: int, end: int) -> int:
        """Returns the offset of the first intact lead after the one that `failed`, or the end."""
        at, end = failed + LEAD_SIZE, min(end, self._end)
        step = 64  # It doubles, so that a search costs no more than the distance that it covers.
        while at < end:
            data = self.read(at, min(step, end - at) + LEAD_SIZE - 1)
            for match in blocks.LEAD_PATTERN.finditer(data):
                found = match.start()
                if parse_lead(at + found, data[found : found + LEAD_SIZE]):
                    return at + found
            at, step = at + step, min(2 * step, PAGE_BYTES)
        return end

    def _gap(self, at: int, end: int, cause: str, is_torn: bool = False) -> Gap:
        id = record.guess_id(self.read(at, min(end - at, PAGE_BYTES)))
        return Gap(at, end, cause, id, None, is_torn)
