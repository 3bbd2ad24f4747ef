"""The slots of a pack: each is a row's content in one column, and its checksum."""

from collections.abc import Sequence

import numpy as np

from featstore.codecs.rows.coding import EncodedRows
from featstore.format.layout import Array
from featstore.native import kernel

SLACK = 64  # spare bytes at each end of a buffer of slots, for the decoders' wide loads


def join_slots(columns: Sequence[EncodedRows], offset: int, seal: int) -> bytes:
    """A pack's payload, which starts at `offset`."""
    sizes = [np.ascontiguousarray(column.sizes, np.int64) for column in columns]
    return kernel.native.join_slots([column.data for column in columns], sizes, offset, seal)


def damaged_slots(
    buffer: Array, starts: Array, sizes: Array, offsets: Array, seals: Array
) -> list[int]:
    """Slot n has `sizes[n]` bytes of content at `buffer[starts[n]]`. All four are int64."""
    return kernel.native.damaged_slots(buffer, starts, sizes, offsets, seals)
