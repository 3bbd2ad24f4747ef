"""The strict scan of `verify` and `recover`, which also decodes rows and checks fields' kinds."""

import codecs
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from featstore.archive.fetch import fetch_record
from featstore.archive.listing import entry_of
from featstore.archive.scan import Block, Gap, Scanner
from featstore.codecs.blocks import STRING_CHUNK_BYTES
from featstore.codecs.chunks import find_codec
from featstore.codecs.decoding import try_decoding
from featstore.codecs.rows import (
    SLACK,
    RowDecoder,
    damaged_slots,
    decode_rows,
    decode_string,
    is_as_is,
)
from featstore.errors import CorruptError, VersionError
from featstore.format.archive_index import Entry, parse_index
from featstore.format.blocks import (
    CHECKSUM_SIZE,
    HEADER_SIZE,
    LEAD_SIZE,
    PACK,
    RECORD,
    SAMPLE,
    Lead,
    crc32c,
    hash_id,
    parse_lead,
)
from featstore.format.fields import Field, FieldKind, Fields, difference, make_fields, pack_fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import (
    STRING_CODEC,
    PackDescriptor,
    check_columns,
    parse_layouts,
    parse_pack_descriptor,
    parse_parameters,
    seal_of,
)
from featstore.format.record import Locator
from featstore.format.row_ids import id_at
from featstore.format.sample import (
    SampleDescriptor,
    SampleKey,
    Slot,
    mark,
    pack_cell,
    parse_cell,
    parse_sample_descriptor,
)
from featstore.storage.source import Source, run_plan

Read = Callable[[int, int], bytes]
Kinds = set[FieldKind]

# `recover` cannot take a row out of a pack, so it marks the row by XORing its checksums with this.
LEFT_OUT = int.from_bytes(b"lost", "little")
SOUND, DAMAGED, MALFORMED, GARBLED, MISSING = range(5)
_CAUSES = "", "is damaged", "does not decode", "is not valid UTF-8", "is past the end of the file"
_STEP_VALUES = 2**18

_MAX_MISSING_BYTES = 2**28  # of a pack that was cut short. No writer makes one this large.


def kinds_of_cell(read: Read, slot: Slot, seal: int) -> Kinds:
    """Returns the kinds of field that a cell's bytes could be."""
    value = parse_cell(slot.offset, read(slot.offset, slot.end - slot.offset), seal)
    return _kinds_of_string([value.tobytes()]) if value.ndim else {FieldKind.NUMBER}


def kinds_of_record(read: Read, slot: Slot, layout: Layout, named: FieldKind | None) -> Kinds:
    """Returns the kinds of field that a record could be. Only possible text is decoded.

    If the field's kind is not `named`, the size of the record's chunks tells whether it may be
    text.
    """
    kinds = {FieldKind.ARRAY} if layout.shape else set()
    if len(layout.shape) != 1 or layout.dtype != np.uint8:
        return kinds
    if named is FieldKind.TEXT or (named is None and layout.chunk_frames == STRING_CHUNK_BYTES):
        return kinds | _kinds_of_string(_decoded(read, slot, layout))
    return kinds | {FieldKind.BYTES} if named else kinds


def made_up_fields(possible: Sequence[Kinds]) -> Fields:
    """Invents fields for slots of these possible kinds, or returns () if none fit."""
    kinds, is_array = {}, False
    for slot, options in enumerate(possible):
        is_array = is_array or options == {FieldKind.ARRAY}  # Arrays come after all the rest.
        order = [FieldKind.NUMBER, FieldKind.TEXT, FieldKind.BYTES]
        fitting = [kind for kind in ([FieldKind.ARRAY] if is_array else order) if kind in options]
        if not fitting:
            return ()
        kinds[f"field_{slot:0{len(str(len(possible) - 1))}}"] = fitting[0]
    return make_fields(kinds) if kinds else ()


def _kinds_of_string(pieces: Iterable[bytes]) -> Kinds:
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return {FieldKind.BYTES}
    return {FieldKind.BYTES, FieldKind.TEXT}


def _decoded(read: Read, slot: Slot, layout: Layout) -> Iterator[bytes]:
    step = layout.chunk_frames * -(-STRING_CHUNK_BYTES // layout.chunk_frames)
    for start in range(0, layout.frames, step):
        try:
            plan = fetch_record("", slot.end, slot.bounds, start, start + step, None)
            values = try_decoding(run_plan(plan, read))
        except CorruptError:
            values = None
        if values is None:
            raise CorruptError(f"its value at byte {slot.offset:,} does not decode.")
        yield values.tobytes()


class CheckedPack(NamedTuple):
    """A pack with the result of checking and decoding each of its slots."""

    pack: PackDescriptor
    payload: Array  # zeros where the file has ended
    starts: Array  # of the slots, in the payload: (rows, columns)
    faults: Array  # of each slot. A row that was left out has none.
    is_left_out: Array  # for each row
    kinds: list[Kinds]  # the kinds of field that each column could be

    @property
    def is_intact(self) -> Array:
        intact: Array = ~(self.faults.any(axis=1) | self.is_left_out)
        return intact

    def content(self, slot: int) -> bytes:
        return _joined(self.payload, self.starts[:, slot], self.pack.head.sizes[:, slot])

    def offset_of(self, row: int, slot: int) -> int:
        return self.pack.payload + int(self.starts[row, slot])

    def cause(self, row: int, slot: int) -> str:
        return f"its row at byte {self.offset_of(row, slot):,} {_CAUSES[self.faults[row, slot]]}."

    def leave_out_faulty(self) -> None:
        """Marks the faulty rows in `payload`, so that they are neither read nor reported."""
        rows, seal = self.faults.any(axis=1), self.pack.seal ^ LEFT_OUT
        starts, sizes = self.starts[rows].ravel(), self.pack.head.sizes[rows].ravel()
        payload = self.payload.data
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            slot = pack_cell(self.pack.payload + start, bytes(size), seal)
            payload[start : start + len(slot)] = slot


def check_pack(pack: PackDescriptor, data: bytes, fields: Fields) -> CheckedPack:
    """Checks and decodes all rows of a pack. `data` is as much of its payload as the file has."""
    sizes, bounds = np.ascontiguousarray(pack.head.sizes), pack.head.bounds()
    buffer = np.zeros(bounds[-1] + 2 * SLACK, np.uint8)
    buffer[SLACK : SLACK + len(data)] = np.frombuffer(data, np.uint8)
    payload, starts = buffer[SLACK:-SLACK], bounds[:-1].reshape(sizes.shape)

    def failing(rows: Array | slice, seal: int) -> Array:
        own, found = starts[rows].ravel(), np.zeros(starts[rows].shape, np.uint8)
        seals = np.full(len(own), seal)
        slots = damaged_slots(payload, own, sizes[rows].ravel(), own + pack.payload, seals)
        found.flat[slots] = DAMAGED
        return found

    faults = failing(slice(None), pack.seal)
    is_left_out = np.asarray(faults.all(axis=1))
    is_left_out[is_left_out] = ~failing(is_left_out, pack.seal ^ LEFT_OUT).any(axis=1)
    faults[starts + sizes + CHECKSUM_SIZE > len(data)] = MISSING
    texts = {field.slot for field in fields if field.kind is FieldKind.TEXT}
    kinds: list[Kinds] = []
    columns = parse_layouts(pack.head.layouts, find_codec), parse_parameters(pack.head.parameters)
    for slot, (layout, parameters) in enumerate(zip(*columns, strict=True)):
        rows = np.flatnonzero(faults[:, slot] == SOUND)
        spans = starts[rows, slot] + SLACK, sizes[rows, slot]
        if layout.codec.number != STRING_CODEC:
            faults[rows[list(_malformed(layout, parameters, buffer, *spans))], slot] = MALFORMED
            kinds.append({FieldKind.ARRAY if layout.shape else FieldKind.NUMBER})
            continue
        found = _string_faults(parameters, buffer, *spans, slot in texts or not fields)
        kinds.append({FieldKind.BYTES} if GARBLED in found else {FieldKind.BYTES, FieldKind.TEXT})
        faults[rows, slot] = found if fields else np.where(found == GARBLED, SOUND, found)
    faults[is_left_out] = SOUND
    return CheckedPack(pack, payload, starts, faults, is_left_out, kinds)


def _malformed(
    layout: Layout, parameters: bytes, buffer: Array, starts: Array, sizes: Array
) -> Iterator[int]:
    try:
        decoder = RowDecoder(layout, parameters)
    except CorruptError:
        yield from range(len(starts))
        return
    count = math.prod(layout.shape)
    step = max(min(_STEP_VALUES // max(count, 1), len(starts)), 1)
    out, places = np.empty(step * count, layout.dtype), np.arange(step) * count
    for first in range(0, len(starts), step):
        own = starts[first : first + step]
        columns = np.zeros_like(own), buffer, own, sizes[first : first + step]
        for row in decode_rows([decoder], *columns, out, places[: len(own)]):
            yield first + row


def _string_faults(
    parameters: bytes, buffer: Array, starts: Array, sizes: Array, may_be_text: bool
) -> Array:
    faults = np.zeros(len(starts), np.uint8)
    if is_as_is(parameters) and (not may_be_text or _are_all_text(buffer, starts, sizes)):
        return faults
    for row, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        try:
            value = decode_string(parameters, buffer[start : start + size].tobytes())
        except CorruptError:
            faults[row] = MALFORMED
        else:
            faults[row] = GARBLED if may_be_text and not _is_text(value) else SOUND
    return faults


def _are_all_text(buffer: Array, starts: Array, sizes: Array) -> bool:
    """Strings are all UTF-8 if their concatenation is, and none starts inside a character."""
    is_cut = (buffer[starts[sizes > 0]] >> 6 == 0b10).any()
    return not is_cut and _is_text(_joined(buffer, starts, sizes))


def _joined(buffer: Array, starts: Array, sizes: Array) -> bytes:
    edges = np.stack([starts, starts + sizes], axis=1).ravel()
    is_content = np.tile([False, True], len(starts)).repeat(np.diff(edges, prepend=0))
    return bytes(buffer[: len(is_content)][is_content].data)


def _is_text(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return True


class StrictScanner(Scanner):
    """A deep scan that also tests what no checksum shows: that blocks fit the archive's fields.

    It tests each slot while the scan has its bytes in memory, so a remote file is fetched only
    once.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source, deep=True)
        self.holds: bytes | None = None  # RECORD or SAMPLE, once an intact one is found
        self.damaged_samples: list[Entry] = []  # those whose descriptors are intact
        self.checked: CheckedPack | None = None  # the last pack. Its rows may be damaged.
        self._by_slot: dict[int, Field] = {}
        # If the field names are lost: the kinds that each slot could be in all samples so far, and
        # in the current one.
        self._possible: list[Kinds] = []
        self._kinds: list[Kinds] = []

    @property
    def made_up(self) -> Fields:
        """Invented fields that fit the intact samples, if no block names the real ones."""
        return () if self.fields else made_up_fields(self._possible)

    @property
    def has_samples(self) -> bool:
        return bool(self.fields or self.damaged_samples) or self.holds == SAMPLE

    def entries_of(self, index: Block) -> Iterator[Entry]:
        return parse_index(self._read(index.offset, index.end - index.offset)).each()

    def pack_at(self, at: int) -> PackDescriptor:
        return parse_pack_descriptor(at, self._descriptor(at, self._end - at), find_codec)

    def cut_pack(self, tail: Gap) -> CheckedPack | None:
        """Returns the pack that a torn tail begins, if it fits the archive."""
        lead = parse_lead(tail.offset, self._read(tail.offset, LEAD_SIZE))
        if lead and lead.kind == PACK and tail.offset + lead.size - tail.end <= _MAX_MISSING_BYTES:
            with suppress(CorruptError, VersionError):
                if isinstance(self._examine_pack(tail.offset, lead), Block):
                    return self.checked
        return None

    def field_at(self, slot: Slot) -> Field | None:
        if self.fields and not self._by_slot:
            self._by_slot = {field.slot: field for field in self.fields}
        return self._by_slot.get(slot.number)

    def faults(self, entry: Entry, key: SampleKey) -> Iterator[tuple[Slot | None, str]]:
        """Yields each damaged slot of a sample with the cause, and None for its descriptor."""
        try:
            if (lead := parse_lead(key.offset, self._read(key.offset, LEAD_SIZE))) is None:
                raise CorruptError(f"no intact block starts at byte {key.offset:,}.")
            self._descriptor_at(key.offset, lead)
        except CorruptError as error:
            yield None, str(error)
        for slot in key.slots:
            try:
                self._check_slot(
                    slot, entry.checksum, mark(hash_id(entry.id.encode()), entry.checksum)
                )
            except CorruptError as error:
                yield slot, str(error)

    def _examine(self, at: int, lead: Lead, is_inside_damage: bool) -> Block | Gap:
        found = super()._examine(at, lead, is_inside_damage)
        if isinstance(found, Block) and found.kind in (RECORD, SAMPLE):
            self.holds = self.holds or found.kind
            if found.kind != self.holds and (own := found.descriptor or found.sample):
                cause = f"the block at byte {at:,} mixes plain arrays and samples in one archive."
                return Gap(at, found.end, cause, own.id)
        return found

    def _examine_sample(self, at: int, lead: Lead) -> Block | Gap:
        self._kinds = []
        found = super()._examine_sample(at, lead)
        if isinstance(found, Gap):
            self.damaged_samples.append(entry_of(self._descriptor_at(at, lead)))
        elif found.sample and not (
            self.fields or self.holds == RECORD or self._narrow(self._kinds)
        ):
            return Gap(
                at, found.end, f"the sample at byte {at:,} has other fields.", found.sample.id
            )
        return found

    def _check_pack(self, pack: PackDescriptor, end: int) -> Block | Gap:
        at = pack.offset
        if self.fields or self.holds == RECORD:
            check_columns(pack, self.fields, find_codec)
        self.checked = check_pack(pack, self._read(pack.payload, end - pack.payload), self.fields)
        kinds = self.checked.kinds
        if self.fields:
            self.holds = SAMPLE
        elif self.holds == RECORD or (self.holds is None and self._is_plain(self.checked)):
            self.holds = RECORD
        elif self._narrow(kinds):
            self.holds = SAMPLE
        else:
            return Gap(at, end, f"the pack at byte {at:,} has other fields.", id_at(pack.ids, 0))
        return Block(at, end, PACK, None, None, pack)

    def _is_plain(self, checked: CheckedPack) -> bool:
        """Tells whether a first pack has no field names, from its checksum, which covers them."""
        pack, kinds = checked.pack, checked.kinds
        if len(kinds) > 1 or FieldKind.BYTES in kinds[0]:
            return False
        if pack.offset == HEADER_SIZE or not checked.is_intact.all():
            return True
        descriptor = self._read(pack.offset, pack.payload - pack.offset)
        checksum = crc32c(checked.content(0), crc32c(pack_fields(())))
        return seal_of(pack.offset, descriptor, checksum) == pack.seal

    def _narrow(self, kinds: list[Kinds]) -> bool:
        """Narrows the possible kinds by these slots. Returns False if no fields fit them all."""
        before = self._possible or kinds
        possible = list(map(set.intersection, before, kinds))
        if len(before) != len(kinds) or not (
            possible == self._possible or made_up_fields(possible)
        ):
            return False
        self._possible = possible
        return True

    def _check_slot(self, slot: Slot, seal: int, expected: int) -> Locator | None:
        named = field.kind if (field := self.field_at(slot)) else None
        if locator := None if slot.is_cell else super()._check_slot(slot, seal, expected):
            kinds = kinds_of_record(self._read, slot, locator.layout, named)
        else:
            kinds = kinds_of_cell(self._read, slot, seal)
        if named is None:
            self._kinds.append(kinds)
        elif named not in kinds:
            is_garbled = named is FieldKind.TEXT and FieldKind.BYTES in kinds
            wanted = "valid UTF-8" if is_garbled else named.phrase
            raise CorruptError(f"its value at byte {slot.offset:,} is not {wanted}.")
        return locator

    def _fields_at(self, at: int, lead: Lead) -> Fields:
        fields = super()._fields_at(at, lead)
        is_settled = self.fields or self.holds
        if is_settled and (problem := difference(fields, self.fields, "the archive")):
            raise CorruptError(f"the archive index at byte {at:,} {problem}.")
        return fields

    def _descriptor_at(self, at: int, lead: Lead) -> SampleDescriptor:
        return parse_sample_descriptor(at, self._descriptor(at, lead.size))
