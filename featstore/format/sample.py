"""A sample's block: a descriptor, then a slot for each field.

A slot is either a locator and its payload, or a *cell*: a number or a short string, with one byte
of type and four of checksum. The *seal* is a CRC32C of the whole sample. Every slot includes it, so
a read of one field can tell that it has found the sample that the index listed.
"""

import re
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import CorruptError, VersionError, quoted
from featstore.format.blocks import CHECKSUM_SIZE, SAMPLE, crc32c_at, hash_id
from featstore.format.dtypes import code_of, dtype_of, native_order
from featstore.format.layout import Array, FindCodec
from featstore.format.limits import MAX_CELL_BYTES, MAX_CHUNK_BYTES, MAX_FIELDS, MAX_VALUES
from featstore.format.record import (
    ATTRS_TAG,
    Locator,
    damaged_descriptor,
    format_key,
    locator_reach,
    parse_key,
    parse_label,
    parse_locator,
)
from featstore.format.text import decode_attrs, decode_id

_STRING, _INT64 = 0, code_of(np.dtype(np.int64))


def number_content(value: Array) -> bytes:
    """Returns the content of the cell for a 0-d array, whose dtype must be storable."""
    if not value.dtype.isnative:
        value = value.astype(native_order(value.dtype))
    if (code := code_of(value.dtype)) == _INT64:
        number = int(value)
        size = max(number, ~number).bit_length() // 8 + 1
        return bytes([code]) + number.to_bytes(size, "little", signed=True)
    return bytes([code]) + value.tobytes()


def string_content(value: bytes) -> bytes:
    return bytes([_STRING]) + value


def pack_cell(offset: int, content: bytes, seal: int) -> bytes:
    return content + (crc32c_at(offset, content) ^ seal).to_bytes(CHECKSUM_SIZE, "little")


def parse_cell(offset: int, data: bytes, seal: int) -> Array:
    """Returns a cell's value: a number as a 0-d array, and text or bytes as an array of uint8."""
    content = data[:-CHECKSUM_SIZE]
    if not content or pack_cell(offset, content, seal) != data:
        raise CorruptError(f"its value at byte {offset:,} is damaged.")
    code, value = content[0], content[1:]
    if code == _STRING:
        return np.frombuffer(value, np.uint8)
    if (dtype := dtype_of(code)) is None:
        raise VersionError(f"the value at byte {offset:,} has dtype {code}: upgrade featstore.")
    if code == _INT64 and 1 <= len(value) <= dtype.itemsize:
        return np.array(int.from_bytes(value, "little", signed=True), dtype)
    if len(value) != dtype.itemsize:
        raise CorruptError(f"its value at byte {offset:,} has the wrong size for {dtype}.")
    return np.frombuffer(value, dtype).reshape(())


_SLOTS_TAG = 2
_KEY = re.compile(r"[0-9]{1,15},[0-9]{1,15};[0-9]{1,15}(?:[,;][0-9]{1,15})*")


class Slot(NamedTuple):
    """Where one field of a sample is in the file."""

    number: int
    offset: int
    bounds: list[int]  # as `parse_key` returns them. For a cell, its start and its end.
    frames: int  # 1 for a cell

    @property
    def is_cell(self) -> bool:
        return self.offset == self.bounds[0]

    @property
    def head_size(self) -> int:
        """The size of a cell, or else of the locator."""
        return self.bounds[0] - self.offset or self.bounds[1] - self.offset

    @property
    def end(self) -> int:
        return self.bounds[-1]

    @property
    def key(self) -> str:
        """The storage key without its check. A cell has no key."""
        return format_key(self.bounds[0], map(int.__sub__, self.bounds[1:], self.bounds))


class SampleKey(NamedTuple):
    """The offsets of a sample and its slots. An index holds this in place of a storage key."""

    offset: int  # where the block starts
    slots: list[Slot]


class SampleDescriptor(NamedTuple):
    id: str
    attrs: dict[str, Any]
    seal: int
    key: str  # the text of a `SampleKey`
    slots: list[Slot]


def mark(id_hash: int, seal: int) -> int:
    """Returns the spec's *mark*, which a field's locator holds in place of the id's hash."""
    return id_hash ^ seal


def check_of_fields(id: str, seal: int) -> int:
    """Returns the check that ends the key of each of a sample's fields."""
    return mark(hash_id(id.encode()), seal) % 2**32


def is_sample_key(key: str) -> bool:
    return ";" in key


def slots_of(key: str) -> list[Slot]:
    """Returns the slots of the item that an index lists under this key.

    A record is one slot, which starts at its payload and whose `frames` the key does not tell.
    """
    return parse_sample_key(key).slots if is_sample_key(key) else [Slot(0, 0, parse_key(key), 0)]


def keys_of_slots(key: str) -> list[str]:
    """Returns the `key` of each of `slots_of(key)`."""
    return [slot.key for slot in parse_sample_key(key).slots] if is_sample_key(key) else [key]


@lru_cache(1)  # A key is parsed again to check the descriptor that it leads to.
def parse_sample_key(key: str) -> SampleKey:
    if key.count(";") > MAX_FIELDS or not _KEY.fullmatch(key):
        raise _malformed(key)
    head, *sections = key.split(";")
    offset, size = map(int, head.split(","))
    slots, at = [], offset + size
    for number, section in enumerate(sections):
        first, *sizes = map(int, section.split(","))
        if not sizes and CHECKSUM_SIZE < first <= MAX_CELL_BYTES:
            bounds, frames = [at, at + first], 1
        elif (
            len(sizes) > 1
            and first <= MAX_VALUES
            and 1 <= min(sizes) <= max(sizes) <= MAX_CHUNK_BYTES
            and sizes[0] <= locator_reach(len(sizes) - 1)
        ):
            bounds, frames = list(accumulate(sizes, initial=at))[1:], first
        else:
            raise _malformed(key)
        slots.append(Slot(number, at, bounds, frames))
        at = bounds[-1]
    return SampleKey(offset, slots)


def parse_sample_descriptor(offset: int, data: bytes) -> SampleDescriptor:
    """Parses `data`, which must be exactly the descriptor of the sample at `offset`."""
    label = parse_label(offset, data, len(data))
    listed = label.tagged.get(_SLOTS_TAG, b"")
    key = f"{offset},{len(data)};{listed[4:].decode('latin-1')}"
    try:
        slots = parse_sample_key(key).slots
    except CorruptError:
        raise damaged_descriptor(offset) from None
    if label.lead != (SAMPLE, slots[-1].end - offset):
        raise damaged_descriptor(offset)
    attrs, seal = decode_attrs(label.tagged.get(ATTRS_TAG, b"")), listed[:4]
    return SampleDescriptor(decode_id(label.id), attrs, int.from_bytes(seal, "little"), key, slots)


def parse_slot_locator(slot: Slot, data: bytes, expected: int, find_codec: FindCodec) -> Locator:
    """Parses the bytes of a slot before its payload. `expected` is the sample's mark."""
    locator = parse_locator(slot.bounds[0], data, find_codec)
    bounds = list(accumulate(locator.sizes, initial=slot.bounds[0]))
    if (bounds, locator.layout.frames, locator.id_hash) != (slot.bounds, slot.frames, expected):
        raise CorruptError(f"the locator at byte {slot.offset:,} is that of another array.")
    return locator


def _malformed(key: str) -> CorruptError:
    return CorruptError(f"{quoted(key, 80)} does not give the places of a sample's fields.")
