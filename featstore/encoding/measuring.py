"""Measures what rounding changes in records and rows, and checks it against the codec's bound."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from featstore.codecs.arrays import Encoded, time_first
from featstore.codecs.chunks import bounded_parts
from featstore.codecs.lilcom import on_grid, widened
from featstore.codecs.precision import blocks_of
from featstore.codecs.rows import EncodedRows, decode_column
from featstore.errors import CorruptError
from featstore.format.dtypes import is_float
from featstore.format.layout import Array, Layout
from featstore.reading.read import decode_slice

_BLOCK_VALUES = 2**16  # so that each step finds the last one's result in the processor's cache
_FEW_VALUES = 2**13
_SAFE_SQUARES = 1e-30, 1e30  # Sums of squares between these neither underflow nor overflow.


def largest_error(values: Array, record: Encoded, known: float = 0.0) -> float:
    """Returns the most that the record changes a value by, or `known` if that is more."""
    layout = record.layout
    if layout.codec.has_step:
        for block in blocks_of(time_first(values, layout.time_axis)):
            if known >= 2.0 ** (layout.tick_power - 1):  # No error is over half a step.
                break
            known = max(known, float(np.abs(on_grid(block, layout.tick_power) - block).max()))
        return known
    # The grid codec rounds a 0-d array, and then stores the result losslessly.
    is_scalar = not values.ndim and is_float(values.dtype) and np.isfinite(values)
    if not (layout.is_rounded or is_scalar):
        return known
    return max(known, float(np.abs(decode_slice(record.slice("")) - values).max()))


def mismatch_error(origin: str) -> CorruptError:
    return CorruptError(
        f"{origin}: what was written does not read back the same. Check that the source is not "
        "changing, then the memory and the disk."
    )


def record_errors(
    layout: Layout, pairs: Iterable[tuple[Array, Array]], origin: str
) -> tuple[float, float]:
    """Returns the largest error and the relative error, or raises if the codec broke its promise.

    Each pair is some frames with time first: as they decode, and as they were given. Under a
    relative error, they must be whole chunks.
    """
    largest = lost = energy = 0.0
    for got, given in pairs:
        if got.shape != given.shape or not (layout.is_rounded or _has_same_bits(got, given)):
            raise mismatch_error(origin)
        if layout.is_rounded:
            parts = bounded_parts(got, layout), bounded_parts(given, layout)
            if not (errors := _errors(layout, *parts)):
                raise mismatch_error(origin)
            largest = max(largest, errors.largest)
            lost, energy = lost + float(errors.lost.sum()), energy + float(errors.energy.sum())
    return largest, math.sqrt(lost / energy) if energy else 0.0


def row_errors(coded: EncodedRows, rows: Array) -> tuple[float, float, int]:
    """Returns the largest error of a value, the largest relative error of a row, and that row.

    Raises if the column does not decode to what its codec promises for these rows.
    """
    layout, got = coded.layout, decode_column(coded)
    mismatch = CorruptError("its row does not decode to the values that it was made from.")
    if not layout.is_rounded:
        if got.shape != rows.shape or not _has_same_bits(got, rows.astype(got.dtype, copy=False)):
            raise mismatch
        return 0.0, 0.0, 0
    frames, values = layout.frames if len(layout.shape) > 1 else 1, math.prod(layout.shape)
    step, width = max(_BLOCK_VALUES // values, 1), values // frames
    largest, blocks = 0.0, []
    for start in range(0, len(rows), step):
        pair = (one[start : start + step].reshape(-1, width) for one in (got, rows))
        if not (errors := _errors(layout, *pair)):
            raise mismatch
        largest = max(largest, errors.largest)
        blocks.append((errors.lost, errors.energy))
    lost, energy = np.concatenate(blocks, axis=1).reshape(2, -1, frames).sum(axis=2)
    with np.errstate(all="ignore"):
        relative = np.nan_to_num(lost / energy, posinf=0)
    return largest, math.sqrt(relative.max()), int(relative.argmax())


class _Errors(NamedTuple):
    largest: float
    lost: Array  # for each frame, the sum of the squares of its errors
    energy: Array  # and of its values


def _errors(layout: Layout, got: Array, frames: Array) -> _Errors | None:
    """Compares two matrices. Returns None if a frame is neither exact nor rounded as promised."""
    frames = widened(frames) if frames.itemsize < 8 else frames
    with np.errstate(all="ignore"):
        errors = got - frames
        lost, energy = _sums_of_squares(errors, frames, layout.relative_error or 1.0)
        if layout.codec.has_step:
            holds = (got == on_grid(frames, layout.tick_power)).all(axis=1)
        else:
            holds = lost <= layout.relative_error**2 * energy
        if not holds.all() and not np.array_equal(got[~holds], frames[~holds], equal_nan=True):
            return None
    largest = np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0)  # It skips NaN.
    return _Errors(float(largest), lost, energy) if largest < math.inf else None


def _sums_of_squares(errors: Array, frames: Array, bound: float) -> tuple[Array, Array]:
    """Sums in float32, which is faster, unless a frame is near the bound or the type's limits."""
    if errors.size <= _FEW_VALUES:
        return _squares(errors.astype(np.float64)), _squares(frames.astype(np.float64))
    lost, energy = _squares(errors).astype(np.float64), _squares(frames).astype(np.float64)
    allowed, (least, most) = bound**2 * energy, _SAFE_SQUARES
    margin = 1 - (frames.shape[1] + 4) * 2.0**-22  # wider than the rounding of both sums
    is_sure = (lost < margin * allowed) & (least < allowed) & (energy < most)
    if len(unsure := np.flatnonzero(~is_sure)):
        lost[unsure] = _squares(errors[unsure].astype(np.float64))
        energy[unsure] = _squares(frames[unsure].astype(np.float64))
    return lost, energy


def _has_same_bits(got: Array, values: Array) -> bool:
    if got.size <= _FEW_VALUES or got.itemsize != values.itemsize or got.itemsize > 8:
        return got.tobytes() == values.tobytes()
    bits = np.dtype(f"u{got.itemsize}")  # Copying a large array would take longer than comparing.
    return np.array_equal(got.view(bits), values.view(bits))


def _squares(frames: Array) -> Array:
    sums: Array = np.einsum("ij,ij->i", frames, frames)
    return sums
