"""Codes one column of a pack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featstore.codecs.encoding import Encoding
from featstore.codecs.rice.codec import LOSSLESS
from featstore.errors import UsageError
from featstore.format.dtypes import DType, native_order
from featstore.format.layout import Array, Layout


class RowError(UsageError):
    """One row cannot be kept as the settings ask."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause)
        self.row = row


class EncodedRows(NamedTuple):
    layout: Layout  # of one row
    parameters: bytes
    data: Array  # uint8: the rows, end to end
    sizes: Array  # int64


class RowEncoder:
    """Threads may not share one."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    def encode(self, rows: Array) -> EncodedRows:
        rows = np.ascontiguousarray(rows, native_order(rows.dtype))
        layout = Layout(rows.shape[1:], rows.dtype, 0, max(rows.shape[1:2] or (1,)) or 1, LOSSLESS)
        sizes = np.full(len(rows), layout.nbytes, np.int64)
        return EncodedRows(layout, b"", rows.reshape(-1).view(np.uint8), sizes)


class RowDecoder:
    """Threads may share one."""

    def __init__(self, layout: Layout, parameters: bytes) -> None:
        self.layout, self.nbytes = layout, len(parameters)


def can_cast(dtype: DType, to: DType) -> bool:
    return False


def decode_rows(
    decoders: Sequence[RowDecoder],
    decoder_of: Array,
    buffer: Array,
    starts: Array,
    sizes: Array,
    out: Array,
    places: Array,
) -> list[int]:
    """Row n is `sizes[n]` bytes from `buffer[starts[n]]`. Its values go to `out.flat[places[n]:]`.

    Gives the rows that are malformed. The four columns are contiguous int64 arrays. `buffer` has
    64 spare bytes at each end. `out` is contiguous and aligned, and has the dtype of every decoder
    that is used, or one that `can_cast` allows.
    """
    flat, failed = out.reshape(-1), []
    for row, (start, size, place) in enumerate(zip(starts, sizes, places, strict=True)):
        layout = decoders[decoder_of[row]].layout
        if size == layout.nbytes:
            flat[place : place + math.prod(layout.shape)] = buffer[start : start + size].view(
                layout.dtype
            )
        else:
            failed.append(row)
    return failed
