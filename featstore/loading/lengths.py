"""Works on the lengths of a store's arrays in blocks, since there may be too many to copy."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from featstore.errors import UsageError
from featstore.format.blocks import crc32c
from featstore.format.layout import Array

BLOCK = 2**16


def common_length(lengths: Array) -> int | None:
    """Returns the length that all have, or None if they differ."""
    if not len(lengths):
        return None
    is_common = lengths.strides == (0,) or all((b == lengths[0]).all() for b in blocks(lengths))
    return int(lengths[0]) if is_common else None


def repeated(length: int, count: int) -> Array:
    """Returns `count` equal lengths, in no memory."""
    return np.broadcast_to(np.int64(length), (count,))


def blocks(values: Array) -> Iterator[Array]:
    return (values[start : start + BLOCK] for start in range(0, len(values), BLOCK))


def checksum_of(values: Array) -> int:
    """Returns the CRC32C of 64-bit numbers, in little-endian order."""
    checksum = 0
    for block in blocks(values):
        checksum = crc32c(block.astype(f"<{values.dtype.kind}8").tobytes(), checksum)
    return checksum


def as_lengths(lengths: ArrayLike) -> Array:
    array = np.asarray(lengths)
    is_list = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    length = common_length(array) if is_list else None
    if not is_list or (array.size and (array.min() if length is None else length) < 0):
        raise UsageError("lengths is a list of whole numbers, such as `store.lengths`.")
    if length is not None:
        return repeated(length, len(array))
    return array.astype(np.int64, copy=array.flags.writeable)
