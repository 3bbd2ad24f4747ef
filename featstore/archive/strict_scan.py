"""The strict scan of `verify` and `recover`, which also decodes rows and checks fields' kinds."""

import codecs
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from featstore.archive.fetch import fetch_record, fits_kind, layout_of_cell
from featstore.archive.packs import damaged_rows
from featstore.archive.scan import Gap, Item, Scanner
from featstore.codecs import rows as row_codecs
from featstore.codecs.blocks import STRING_CHUNK_BYTES
from featstore.codecs.chunks import find_codec
from featstore.codecs.decoding import try_decoding
from featstore.errors import CorruptError, VersionError
from featstore.format import blocks
from featstore.format.fields import Field, FieldKind, Fields, difference, make_fields, pack_fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import PackDescriptor, kind_of_column, seal_of
from featstore.format.sample import SampleDescriptor, Slot, pack_cell
from featstore.storage.source import Source, run_plan

# `recover` cannot take a row out of a pack, so it marks the row by XORing its checksums with this.
_LEFT_OUT = int.from_bytes(b"lost", "little")
_SOUND, _DAMAGED, _MALFORMED, _NOT_TEXT, _MISSING = range(5)
_CAUSES = "", "is damaged", "does not decode", "is not valid UTF-8", "is past the end of the file"
_STEP_VALUES = 2**18  # Rows are decoded this many values at a time.
_MAX_MISSING_BYTES = 2**28  # of a pack that was cut short. No writer makes one this large.


class CheckedPack:
    """A pack, and the result of checking and decoding each of its slots."""

    def __init__(self, pack: PackDescriptor, data: bytes, fields: Fields) -> None:
        """`data` is as much of the payload as the file has."""
        self.pack, self._sizes, bounds = pack, pack.head.sizes, pack.head.bounds()
        self._buffer = np.zeros(bounds[-1] + 2 * row_codecs.SLACK, np.uint8)
        self.payload = self._buffer[row_codecs.SLACK : -row_codecs.SLACK]
        self.payload[: len(data)] = np.frombuffer(data, np.uint8)
        self._starts = bounds[:-1].reshape(self._sizes.shape)
        self.faults = np.where(damaged_rows(pack, self.payload, pack.seal), _DAMAGED, _SOUND)
        self.is_left_out = np.asarray(self.faults.all(axis=1))  # by an earlier `recover`
        if self.is_left_out.any():
            self.is_left_out &= ~damaged_rows(pack, self.payload, pack.seal ^ _LEFT_OUT).any(axis=1)
        self.faults[bounds[1:].reshape(self._sizes.shape) > len(data)] = _MISSING
        texts = {field.slot for field in fields if field.kind is FieldKind.TEXT}
        for slot, (layout, parameters) in enumerate(pack.head.columns(find_codec)):
            rows = np.flatnonzero(self.faults[:, slot] == _SOUND)
            if kind_of_column(layout) is FieldKind.TEXT:
                self._check_strings(rows, slot, parameters, slot in texts)
            else:
                self._check_numbers(rows, slot, row_codecs.RowDecoder(layout, parameters))
        self.faults[self.is_left_out] = _SOUND
        self.is_intact: Array = ~(self.faults.any(axis=1) | self.is_left_out)

    def content(self, rows: Array, slot: int) -> bytes:
        """Returns the bytes of one slot in these rows, end to end."""
        starts, sizes = self._starts[rows, slot], self._sizes[rows, slot]
        edges = np.stack([starts, starts + sizes], axis=1).ravel()
        is_content = np.tile([False, True], len(starts)).repeat(np.diff(edges, prepend=0))
        return bytes(self.payload[: len(is_content)][is_content].data)

    def offset_of(self, row: int, slot: int) -> int:
        return self.pack.payload + int(self._starts[row, slot])

    def cause(self, row: int, slot: int) -> str:
        return f"its row at byte {self.offset_of(row, slot):,} {_CAUSES[self.faults[row, slot]]}."

    def leave_out_faulty(self) -> None:
        """Marks the faulty rows in `payload`, so that they are neither read nor reported."""
        rows = self.faults.any(axis=1)
        starts, sizes = self._starts[rows].ravel(), self._sizes[rows].ravel()
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            slot = pack_cell(self.pack.payload + start, bytes(size), self.pack.seal ^ _LEFT_OUT)
            self.payload.data[start : start + len(slot)] = slot

    def _check_numbers(self, rows: Array, slot: int, decoder: row_codecs.RowDecoder) -> None:
        count = math.prod(decoder.layout.shape)
        step = max(min(_STEP_VALUES // max(count, 1), len(rows)), 1)
        out = np.empty(step * count, decoder.layout.dtype)
        for first in range(0, len(rows), step):
            own = rows[first : first + step]
            starts, sizes = self._starts[own, slot] + row_codecs.SLACK, self._sizes[own, slot]
            columns = np.zeros_like(own), self._buffer, starts, sizes
            failed = row_codecs.decode_rows([decoder], *columns, out, np.arange(len(own)) * count)
            self.faults[own[failed], slot] = _MALFORMED

    def _check_strings(self, rows: Array, slot: int, parameters: bytes, is_text: bool) -> None:
        starts, sizes = self._starts[rows, slot], self._sizes[rows, slot]
        if row_codecs.is_as_is(parameters):
            if not is_text:
                return
            # Strings are all UTF-8 if their concatenation is, and none starts inside a character.
            with suppress(UnicodeDecodeError):
                self.content(rows, slot).decode()
                if not (self.payload[starts[sizes > 0]] >> 6 == 0b10).any():
                    return
        for row, start, size in zip(rows.tolist(), starts.tolist(), sizes.tolist(), strict=True):
            try:
                value = row_codecs.decode_string(parameters, self.payload[start:][:size].tobytes())
                if is_text:
                    value.decode()
            except CorruptError:
                self.faults[row, slot] = _MALFORMED
            except UnicodeDecodeError:
                self.faults[row, slot] = _NOT_TEXT


class StrictScanner(Scanner):
    """A deep scan that also tests what no checksum shows: that values fit the archive's fields.

    It tests each value while the scan has its bytes in memory, so a remote file is fetched once.
    A pack counts as intact if its descriptor is, and `checked` then tells which of its rows are.
    """

    checked: CheckedPack

    def __init__(self, source: Source, fields: Fields = ()) -> None:
        super().__init__(source, deep=True, fields=fields)
        self.has_items = False
        self.has_lost_names = False  # If so, `fields` are invented.
        self._by_slot: dict[int, Field] = {}
        self._not_text: set[int] = set()  # slots of text in which some value is not UTF-8

    def field_at(self, slot: Slot) -> Field | None:
        self._by_slot = self._by_slot or {field.slot: field for field in self.fields}
        return self._by_slot.get(slot.number)

    def cut_pack(self, tail: Gap) -> CheckedPack | None:
        """Returns the pack that a torn tail begins, if it fits the archive."""
        lead = blocks.parse_lead(tail.offset, self.read(tail.offset, blocks.LEAD_SIZE))
        if lead and tail.offset + lead.size - tail.end <= _MAX_MISSING_BYTES:
            with suppress(CorruptError, VersionError):
                if isinstance(pack := self.describe(tail.offset, lead), PackDescriptor):
                    self._check_item(tail.offset, pack)
                    return self.checked
        return None

    def check_slot(self, slot: Slot, id_hash: int, seal: int) -> None:
        layout, pieces = self._value_in(slot, id_hash, seal)
        if (field := self.field_at(slot)) is None:
            return
        # A number is always a cell, and an array never is.
        if not fits_kind(field, layout) or not (field.is_string or field.is_array != slot.is_cell):
            raise CorruptError(f"its value at byte {slot.offset:,} is not {field.kind.phrase}.")
        try:
            if field.kind is FieldKind.TEXT:
                deque(codecs.iterdecode(pieces, "utf-8"), 0)
        except UnicodeDecodeError:
            self._not_text.add(slot.number)
            raise CorruptError(f"its value at byte {slot.offset:,} is not valid UTF-8.") from None

    def _value_in(self, slot: Slot, id_hash: int, seal: int) -> tuple[Layout, Iterable[bytes]]:
        """Checks a slot, and returns its layout and its bytes, which are decoded only if taken."""
        if slot.is_cell:
            value = self._checked_cell(slot, seal)
            return layout_of_cell(value), [value.tobytes()]
        layout = self._checked_locator(slot, id_hash, seal).layout
        return layout, self._decoded(slot, layout)

    def _decoded(self, slot: Slot, layout: Layout) -> Iterator[bytes]:
        step = layout.chunk_frames * -(-STRING_CHUNK_BYTES // layout.chunk_frames)
        for start in range(0, layout.frames, step):
            values = None
            with suppress(CorruptError):
                plan = fetch_record("", slot.end, slot.bounds, start, start + step, None)
                values = try_decoding(run_plan(plan, self.read))
            if values is None:
                raise CorruptError(f"its value at byte {slot.offset:,} does not decode.")
            yield values.tobytes()

    def _check_item(self, at: int, item: Item) -> None:
        super()._check_item(at, item)
        if isinstance(item, SampleDescriptor) and not self.fields:
            raise CorruptError(f"the block at byte {at:,} is a sample among plain arrays.")
        self.has_items = True

    def _check_rows(self, pack: PackDescriptor) -> None:
        data = self.read(pack.payload, pack.head.payload_size)
        self.checked = CheckedPack(pack, data, self.fields)
        self._not_text.update(np.flatnonzero((self.checked.faults == _NOT_TEXT).any(0)).tolist())

    def _fields_of_index(self, at: int, lead: blocks.Lead) -> Fields:
        fields = super()._fields_of_index(at, lead)
        is_settled = self.fields or self.has_items
        if is_settled and (problem := difference(fields, self.fields, "the archive")):
            raise CorruptError(f"the archive index at byte {at:,} {problem}.")
        return fields

    def _find_fields(self, at: int, item: SampleDescriptor | PackDescriptor) -> None:
        """If no block names the fields, invents some that fit the first intact item."""
        super()._find_fields(at, item)
        if self.fields or self.has_items or not (kinds := self._kinds_in(item)):
            return
        # Strings are text unless any of them is not UTF-8, which only a trial scan can tell.
        trial = StrictScanner(self._source, _invented_fields(kinds))
        deque(trial if FieldKind.TEXT in kinds else (), 0)
        for slot in trial._not_text:
            kinds[slot] = FieldKind.BYTES
        self.fields, self.has_lost_names = _invented_fields(kinds), True

    def _kinds_in(self, item: SampleDescriptor | PackDescriptor) -> list[FieldKind]:
        """Returns the kind that each slot seems to have, or none for a pack of plain arrays."""
        if isinstance(item, PackDescriptor):
            kinds = [kind_of_column(layout) for layout, _ in item.head.columns(find_codec)]
            may_be_plain = len(kinds) == 1 and kinds != [FieldKind.TEXT]
            return [] if may_be_plain and self._is_plain(item) else kinds
        kinds = []
        for slot in item.slots:
            layout, _ = self._value_in(slot, blocks.hash_id(item.id.encode()), item.seal)
            if slot.is_cell:
                kinds.append(FieldKind.TEXT if layout.shape else FieldKind.NUMBER)
            elif layout.chunk_frames == STRING_CHUNK_BYTES and layout.dtype == np.uint8:
                kinds.append(FieldKind.TEXT if len(layout.shape) == 1 else FieldKind.ARRAY)
            else:
                kinds.append(FieldKind.ARRAY)
        return kinds

    def _is_plain(self, pack: PackDescriptor) -> bool:
        """Tells whether a pack was written without field names, since its seal covers them."""
        if pack.offset == blocks.HEADER_SIZE:
            return True
        self._check_rows(pack)
        content = self.checked.content(np.arange(pack.rows), 0)
        descriptor = self.read(pack.offset, pack.payload - pack.offset)
        seal = seal_of(pack.offset, descriptor, blocks.crc32c(pack_fields(()) + content))
        return seal == pack.seal or not self.checked.is_intact.all()


def _invented_fields(kinds: list[FieldKind]) -> Fields:
    """Returns a field for each slot. Arrays come after all other kinds, as slots require."""
    arrays = kinds.index(FieldKind.ARRAY) if FieldKind.ARRAY in kinds else len(kinds)
    kinds = kinds[:arrays] + [FieldKind.ARRAY] * (len(kinds) - arrays)
    digits = len(str(len(kinds) - 1))
    return make_fields({f"field_{slot:0{digits}}": kind for slot, kind in enumerate(kinds)})
