"""A pack: many small arrays or samples, its *rows*, under one descriptor.

After the lead and the label come a head, which gives the codec of each column and the size of each
slot, and a locator, which finds the head. The payload has one slot for each row and column. The
*seal* is a checksum of the whole pack, and each slot's checksum includes it.
"""

import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import CorruptError, VersionError
from featstore.format import limits, zstd
from featstore.format.blocks import CHECKSUM_SIZE, PACK, crc32c, crc32c_at
from featstore.format.dtypes import code_of, dtype_of
from featstore.format.fields import PLAIN_FIELDS, FieldKind, Fields, as_stored
from featstore.format.layout import Array, FindCodec, Layout
from featstore.format.record import (
    ATTRS_TAG,
    damaged_descriptor,
    error_bits,
    error_of,
    parse_label,
    split_check,
    with_check,
)
from featstore.format.row_ids import (
    RowIds,
    Strings,
    count_of,
    from_planes,
    id_at,
    pack_row_ids,
    pack_strings,
    parse_row_ids,
    parse_strings,
    to_planes,
)
from featstore.format.text import decode_attrs

STRING_CODEC = 2  # A column of text or bytes has this codec's number, and no shape of its own.
_ROW_CODECS = (STRING_CODEC, 3, 4, 5)
_IDS_TAG, _ROW_ATTRS_TAG = 3, 4
_HEAD = struct.Struct("<III")  # the rows, and the sizes of the layouts and of the parameters
_LAYOUT = struct.Struct("<BBbBI")  # codec, dtype, tick_power, rank, error

# Older readers take this for a record's locator with an unknown codec, and ask for an upgrade.
_LOCATOR = struct.Struct("<IIBQI10sI")
_LOCATOR_END = bytes([1, 0, 0, 0, 6, 6, 0, 0, 0, 1])
LOCATOR_SIZE = _LOCATOR.size

_ROW_KEY = re.compile(r"([0-9]{1,15}),0([1-9][0-9]{0,8}),([1-9][0-9]{0,3})")
_RUN_KEY = re.compile(r"#([0-9]{1,15}),([0-9]{1,15}),([0-9]{1,9})")


class PackHead(NamedTuple):
    """The layout and codec parameters of each column, and the size of each slot."""

    layouts: bytes  # for `parse_layouts`
    parameters: bytes  # for `parse_parameters`
    sizes: Array  # the size of each slot's content, in the shape (rows, columns)

    @property
    def payload_size(self) -> int:
        return int(self.sizes.sum()) + CHECKSUM_SIZE * self.sizes.size

    def columns(self, find_codec: FindCodec) -> list[tuple[Layout, bytes]]:
        layouts = parse_layouts(self.layouts, find_codec)
        return list(zip(layouts, parse_parameters(self.parameters), strict=True))

    def bounds(self) -> Array:
        """Returns the offset of each slot in the payload, followed by the end of the last."""
        return Strings.sized(b"", self.sizes.reshape(-1) + CHECKSUM_SIZE).bounds


class PackLocator(NamedTuple):
    head_size: int
    head_checksum: int
    seal: int
    descriptor_size: int


class PackDescriptor(NamedTuple):
    ids: RowIds
    attrs: bytes  # shared by all rows, unless there are `row_attrs`
    row_attrs: Strings | None
    head: PackHead
    seal: int
    offset: int  # where the block starts
    payload: int  # the offset of the first slot

    @property
    def id(self) -> str:
        """The id of the first row."""
        return id_at(self.ids, 0)

    @property
    def rows(self) -> int:
        return len(self.head.sizes)

    def attrs_of(self, row: int) -> dict[str, Any]:
        return decode_attrs(
            self.row_attrs.part(row, row + 1).data if self.row_attrs else self.attrs
        )


class RowRun(NamedTuple):
    """Consecutive rows of a pack. An archive's index holds its `key` in place of a record's."""

    offset: int  # where the block starts
    payload: int
    first: int = 0

    @property
    def key(self) -> str:
        return f"#{self.offset},{self.payload},{self.first}"


def parse_run_key(key: str) -> RowRun:
    if match := _RUN_KEY.fullmatch(key):
        run = RowRun(*map(int, match.groups()))
        if LOCATOR_SIZE < run.payload - run.offset <= limits.MAX_DESCRIPTOR_BYTES:
            return run
    raise CorruptError("an index entry does not give the place of a pack.")


def format_row_key(payload: int, row: int, column: int, seal: int) -> str:
    """Returns the storage key of one column of one row.

    It looks like a record's key, so that older readers go on to ask for an upgrade. The leading
    zero of the second number tells the two apart.
    """
    return with_check(f"{payload},0{row + 1},{column + 1}", seal)


def parse_row_key(key: str) -> tuple[int, int, int] | None:
    """Returns the payload's offset, the row and the column, or None if it is not a row's key."""
    if not (match := isinstance(key, str) and _ROW_KEY.fullmatch(split_check(key)[0])):
        return None
    return int(match[1]), int(match[2]) - 1, int(match[3]) - 1


def pack_descriptor(
    offset: int,
    ids: RowIds,
    attrs: bytes | Strings,
    described: PackHead,
    checksum: int,
    pack_label: Callable[..., bytes],
) -> tuple[bytes, int]:
    """Returns the descriptor of a pack at `offset`, and the pack's seal.

    `checksum` covers the names of the fields and the contents of the slots. `pack_label` is the
    kernel's.
    """
    layouts, parameters, sizes = described
    head = _HEAD.pack(len(sizes), len(layouts), len(parameters)) + layouts + parameters
    head += zstd.compress(to_planes(sizes.T))
    tagged = {_IDS_TAG: pack_row_ids(ids)}
    tagged |= (
        {ATTRS_TAG: attrs} if isinstance(attrs, bytes) else {_ROW_ATTRS_TAG: pack_strings(attrs)}
    )
    seal, rest = crc32c(tagged[_IDS_TAG], crc32c(head, checksum)), len(head) + LOCATOR_SIZE
    label = pack_label(
        offset, PACK, id_at(ids, 0).encode(), [*tagged.items()], rest, described.payload_size
    )
    size = len(label) + rest
    locator = _LOCATOR.pack(len(head), crc32c(head), 1, seal, size, _LOCATOR_END, 0)[:-4]
    return label + head + locator + crc32c_at(offset + size, locator).to_bytes(4, "little"), seal


def seal_of(offset: int, descriptor: bytes, checksum: int) -> int:
    """Returns the seal that `pack_descriptor` would give this descriptor with that `checksum`."""
    locator = parse_pack_locator(offset + len(descriptor), descriptor[-LOCATOR_SIZE:])
    label_end = len(descriptor) - LOCATOR_SIZE - locator.head_size
    ids = parse_label(offset, descriptor, label_end).tagged[_IDS_TAG]
    return crc32c(ids, crc32c(descriptor[label_end:-LOCATOR_SIZE], checksum))


def parse_pack_locator(payload: int, data: bytes) -> PackLocator:
    """Parses the LOCATOR_SIZE bytes before the payload, whose offset is `payload`."""
    if len(data) == LOCATOR_SIZE:
        head_size, head_checksum, one, seal, size, end, checksum = _LOCATOR.unpack(data)
        if (one, end, checksum) == (1, _LOCATOR_END, crc32c_at(payload, data[:-4])) and (
            seal < 2**32
            and head_size + LOCATOR_SIZE < size <= min(payload, limits.MAX_DESCRIPTOR_BYTES)
        ):
            return PackLocator(head_size, head_checksum, seal, size)
    raise CorruptError(f"no intact descriptor of a pack ends at byte {payload:,}.")


def parse_head(payload: int, data: bytes, locator: PackLocator, find_codec: FindCodec) -> PackHead:
    problem = CorruptError(f"the descriptor that ends at byte {payload:,} is damaged.")
    if len(data) < _HEAD.size or crc32c(data) != locator.head_checksum:
        raise problem
    rows, layouts_size, parameters_size = _HEAD.unpack_from(data)
    middle, end = _HEAD.size + layouts_size, _HEAD.size + layouts_size + parameters_size
    layouts, parameters = data[_HEAD.size : middle], data[middle:end]
    columns = len(parse_layouts(layouts, find_codec))
    if (
        not 1 <= rows * columns <= limits.MAX_PACK_SLOTS
        or len(parse_parameters(parameters)) != columns
    ):
        raise problem
    sizes = from_planes(zstd.decompress(data[end:], 4 * rows * columns, 4 * rows * columns))
    if sizes.sum() + CHECKSUM_SIZE * len(sizes) > limits.MAX_CHUNK_BYTES:
        raise problem
    return PackHead(layouts, parameters, sizes.reshape(columns, rows).T)


def parse_pack_descriptor(offset: int, data: bytes, find_codec: FindCodec) -> PackDescriptor:
    """Parses `data`, which must be exactly the descriptor of the pack at `offset`."""
    payload = offset + len(data)
    locator = parse_pack_locator(payload, data[-LOCATOR_SIZE:])
    label_end = len(data) - LOCATOR_SIZE - locator.head_size
    if locator.descriptor_size != len(data):
        raise damaged_descriptor(offset)
    label = parse_label(offset, data, label_end)
    head = parse_head(payload, data[label_end:-LOCATOR_SIZE], locator, find_codec)
    ids = parse_row_ids(label.tagged.get(_IDS_TAG, b""), len(head.sizes))
    size = len(data) + head.payload_size
    if label.lead != (PACK, size) or label.id != id_at(ids, 0).encode():
        raise damaged_descriptor(offset)
    own = label.tagged.get(_ROW_ATTRS_TAG)
    row_attrs = parse_strings(own, count_of(ids)) if own else None
    attrs = label.tagged.get(ATTRS_TAG, b"")
    return PackDescriptor(ids, attrs, row_attrs, head, locator.seal, offset, payload)


def kind_of_column(layout: Layout) -> FieldKind:
    """Returns the kind of field that a column holds, taking bytes for text."""
    if layout.codec.number == STRING_CODEC:
        return FieldKind.TEXT
    return FieldKind.ARRAY if layout.shape else FieldKind.NUMBER


def check_columns(pack: PackDescriptor, fields: Fields, find_codec: FindCodec) -> None:
    """Raises `CorruptError` unless the pack's columns match its archive's fields."""
    kinds = dict(enumerate(map(kind_of_column, parse_layouts(pack.head.layouts, find_codec))))
    named = {f.slot: FieldKind.TEXT if f.is_string else f.kind for f in fields or PLAIN_FIELDS}
    is_plain_number = not as_stored(fields) and kinds == {0: FieldKind.NUMBER}
    if kinds != named and not is_plain_number:
        raise CorruptError(f"the pack at byte {pack.offset:,} has other fields than its archive.")


@lru_cache(64)
def parse_layouts(data: bytes, find_codec: FindCodec) -> tuple[Layout, ...]:
    """Returns the layout of each column. A row is one chunk, with time on axis 0."""
    layouts: list[Layout] = []
    at = 0
    with suppress(struct.error):
        while len(layouts) < limits.MAX_FIELDS:
            number, code, tick_power, rank, error = _LAYOUT.unpack_from(data, at)
            shape = struct.unpack_from(f"<{rank}I", data, at + _LAYOUT.size)
            codec, dtype = find_codec(number), dtype_of(code)
            if number not in _ROW_CODECS or codec is None or dtype is None:
                raise VersionError(f"a pack has codec {number}, dtype {code}: upgrade featstore.")
            layout = Layout(shape, dtype, 0, max(shape[:1] or (1,)) or 1, codec, tick_power)
            layouts.append(layout._replace(relative_error=error_of(error)))
            if not _is_valid(layouts[-1]):
                break
            if (at := at + _LAYOUT.size + 4 * rank) == len(data):
                return tuple(layouts)
    raise CorruptError("the columns of a pack are malformed.")


def parse_parameters(data: bytes) -> list[bytes]:
    """Returns the codec parameters of each column."""
    parameters: list[bytes] = []
    at = 0
    while at < len(data) and len(parameters) < limits.MAX_FIELDS:
        size = int.from_bytes(data[at : at + 4], "little")
        parameters.append(data[at + 4 : (at := at + 4 + size)])
    if at != len(data):
        raise CorruptError("the columns of a pack are malformed.")
    return parameters


def pack_layout(layout: Layout) -> bytes:
    coding = layout.codec.number, code_of(layout.dtype), layout.tick_power
    rank, error = len(layout.shape), error_bits(layout.relative_error)
    return _LAYOUT.pack(*coding, rank, error) + struct.pack(f"<{rank}I", *layout.shape)


def _is_valid(layout: Layout) -> bool:
    number, error = layout.codec.number, layout.relative_error
    max_tick_power = limits.MAX_TICK_POWER if layout.codec.has_step else 0
    return (
        len(layout.shape) <= limits.MAX_RANK
        and math.prod(size or 1 for size in layout.shape) <= limits.MAX_ROW_VALUES
        and abs(layout.tick_power) <= max_tick_power
        and (0 < error < 1 if number == 4 else error == 0)
        and (not layout.is_rounded or layout.dtype == np.float32)
        and (number != STRING_CODEC or (layout.shape, layout.dtype) == ((0,), np.dtype(np.uint8)))
    )
