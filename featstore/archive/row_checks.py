"""Checks and decodes all rows of a pack, and says which are at fault."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featstore.archive.slot_kinds import Kinds
from featstore.codecs.chunks import find_codec
from featstore.codecs.rows import (
    SLACK,
    RowDecoder,
    damaged_slots,
    decode_rows,
    decode_string,
    is_as_is,
)
from featstore.errors import CorruptError
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import FieldKind, Fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import STRING_CODEC, PackDescriptor, parse_layouts, parse_parameters
from featstore.format.sample import pack_cell

# `recover` cannot take a row out of a pack, so it marks the row by XORing its checksums with this.
LEFT_OUT = int.from_bytes(b"lost", "little")
SOUND, DAMAGED, MALFORMED, GARBLED, MISSING = range(5)
_CAUSES = "", "is damaged", "does not decode", "is not valid UTF-8", "is past the end of the file"
_STEP_VALUES = 2**18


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
