"""The slots of a pack: each is a row's content in one column, and its checksum."""

from collections.abc import Sequence

import numpy as np

from featstore.codecs.rows.coding import EncodedRows
from featstore.format.cells import CHECKSUM_SIZE, pack_cell
from featstore.format.layout import Array
from featstore.format.row_ids import Strings
from featstore.native import kernel

SLACK = 64  # spare bytes at each end of a buffer of slots, for the decoders' wide loads


def join_slots(columns: Sequence[EncodedRows], offset: int, seal: int) -> bytes:
    """A pack's payload, which starts at `offset`."""
    if kernel.available:
        sizes = [np.ascontiguousarray(column.sizes, np.int64) for column in columns]
        return kernel.native.join_slots([column.data for column in columns], sizes, offset, seal)
    slots = []
    each = (Strings.sized(column.data.tobytes(), column.sizes).each() for column in columns)
    for row in zip(*each, strict=True):
        for content in row:
            slots.append(pack_cell(offset, content, seal))
            offset += len(slots[-1])
    return b"".join(slots)


def damaged_slots(
    buffer: Array, starts: Array, sizes: Array, offsets: Array, seals: Array
) -> list[int]:
    """Slot n has `sizes[n]` bytes of content at `buffer[starts[n]]`. All four are int64."""
    if kernel.available:
        return kernel.native.damaged_slots(buffer, starts, sizes, offsets, seals)
    damaged = []
    columns = (column.tolist() for column in (starts, sizes, offsets, seals))
    for slot, (start, size, offset, seal) in enumerate(zip(*columns, strict=True)):
        data = buffer[start : start + size + CHECKSUM_SIZE].tobytes()
        if pack_cell(offset, data[:size], seal) != data:
            damaged.append(slot)
    return damaged
