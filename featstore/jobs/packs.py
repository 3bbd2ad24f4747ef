"""Which rows a job packs, and how it cuts a pack to fit an archive."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from featstore.archive.packs import fetch_pack
from featstore.codecs.rows.coding import EncodedRows
from featstore.codecs.rows.slots import join_slots
from featstore.codecs.tables import EncodedPack
from featstore.errors import CorruptError
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.dtypes import DType, code_of, is_float, native_order
from featstore.format.fields import Fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import PackDescriptor, RowRun
from featstore.format.row_ids import Strings, count_of, part_of
from featstore.storage.source import Source, run_plan

LEAST_ROWS = 16  # Fewer do not repay a pack's parameters.
# A longer array is most likely a signal, which a record predicts along time and lets one slice.
_SMALL_VALUES, _VECTOR_VALUES = 2**11, 2**15
_OVERHEAD, _COLUMN_OVERHEAD, _SIZE_BYTES = 512, 160, 5  # more than describing each takes


def is_small(shape: tuple[int, ...], dtype: DType) -> bool:
    most = _VECTOR_VALUES if len(shape) == 1 and is_float(dtype) else _SMALL_VALUES
    return 0 < math.prod(shape) <= most and bool(code_of(native_order(dtype)))


def array_values(fields: Fields, layouts: Sequence[Layout]) -> int:
    """In one row, as a report counts them."""
    slots = [field.slot for field in fields if field.is_array] if fields else [0]
    return sum(math.prod(layouts[slot].shape) for slot in slots)


def running_sizes(pack: EncodedPack) -> Array:
    """At least what a pack of the first row takes, one of the first two, and so on."""
    sizes = np.zeros(count_of(pack.ids), np.int64)
    for column in pack.columns:
        sizes += column.sizes + CHECKSUM_SIZE + _SIZE_BYTES
    shared = _OVERHEAD + sum(len(one.parameters) + _COLUMN_OVERHEAD for one in pack.columns)
    for label in (pack.ids, pack.attrs):
        if isinstance(label, Strings):
            sizes += label.sizes + _SIZE_BYTES
            shared += 2 * int(label.sizes[0])  # The first id also names the pack.
        elif isinstance(label, bytes):
            shared += len(label)
    return shared + np.cumsum(sizes)


def part_of_pack(pack: EncodedPack, start: int, stop: int) -> EncodedPack:
    def part(column: EncodedRows) -> EncodedRows:
        first, sizes = int(column.sizes[:start].sum()), column.sizes[start:stop]
        return column._replace(data=column.data[first : first + int(sizes.sum())], sizes=sizes)

    attrs = pack.attrs if isinstance(pack.attrs, bytes) else pack.attrs.part(start, stop)
    return EncodedPack(part_of(pack.ids, start, stop), attrs, list(map(part, pack.columns)))


def check_written(source: Source, at: PackDescriptor, pack: EncodedPack) -> None:
    payload = join_slots(pack.columns, at.payload, at.seal)
    source.size = at.payload + len(payload)
    with suppress(CorruptError):
        found = run_plan(fetch_pack(RowRun(at.offset, at.payload, 0), at.seal), source.read)
        if _contents(found) == _contents(at) and source.read(at.payload, len(payload)) == payload:
            return
    raise CorruptError(
        f"{source.location}: what was written does not read back the same. Check the memory and "
        "the disk."
    )


def _contents(pack: PackDescriptor) -> list[object]:
    """In a form that compares as a whole."""
    layouts, parameters, sizes = pack.head
    labels = [
        (one.data, one.bounds.tobytes()) if isinstance(one, Strings) else one
        for one in (pack.ids, pack.attrs, pack.row_attrs)
    ]
    return [*labels, layouts, parameters, sizes.astype(np.int64).tobytes()]
