"""Works on the lengths of a store's arrays in blocks, since there may be too many to copy."""

from collections.abc import Iterator

import numpy as np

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
