"""Measures what rounding changes in records and rows, and checks it against the codec's bound."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from featstore.codecs.arrays import Encoded, time_first
from featstore.codecs.lilcom import on_grid
from featstore.codecs.rows import EncodedRows, decode_column
from featstore.errors import CorruptError
from featstore.format.dtypes import is_float
from featstore.format.layout import Array, Layout
from featstore.reading.read import decode_slice
from featstore.runs import PAGE_BYTES

_BLOCK_VALUES = 2**16  # so that each step finds the last one's result in the processor's cache
_SAFE_SQUARES = 1e-30, 1e30  # Sums of squares between these neither underflow nor overflow.


def largest_error(values: Array, record: Encoded, known: float = 0.0) -> float:
    """Returns the most that the record changes a value by, or `known` if that is more."""
    layout = record.layout
    if layout.codec.has_step:
        return _largest_step_error(values, layout.tick_power, known)
    # The grid codec rounds a 0-d array, and then stores the result losslessly.
    is_scalar = not values.ndim and is_float(values.dtype) and np.isfinite(values)
    if not (layout.is_rounded or is_scalar):
        return known
    return max(known, float(np.abs(decode_slice(record.slice("")) - values).max()))


def _largest_step_error(values: Array, tick_power: int, known: float) -> float:
    blocks: Iterable[Any] = [values]
    if values.size > _BLOCK_VALUES:
        blocks = np.nditer(values, ["external_loop", "buffered"], buffersize=_BLOCK_VALUES)
    for block in blocks:
        if known >= 2.0 ** (tick_power - 1):  # No error is over half a step.
            break
        part = np.asarray(block)
        known = max(known, float(np.abs(on_grid(part, tick_power) - part).max()))
    return known


def mismatch_error(origin: str) -> CorruptError:
    return CorruptError(
        f"{origin}: what was written does not read back the same. Check that the source is not "
        "changing, then the memory and the disk."
    )


class Comparison:
    """Compares what a record decodes to with the values that it was made from, piece by piece."""

    def __init__(self, layout: Layout) -> None:
        self.largest_error = 0.0
        self._layout, self._holds = layout, True
        self._lost = self._energy = 0.0  # the sums of squares of the errors and of the values
        # A 1-D array has a bound for each chunk, and a piece may end inside one.
        is_by_chunk = layout.relative_error and len(layout.shape) == 1
        self._excess = np.zeros(layout.chunk_count if is_by_chunk else 0)

    @property
    def holds(self) -> bool:
        """Whether the codec has kept its promise. It is known only after the last piece."""
        return self._holds and bool((self._excess <= 0).all())

    def checked_errors(self, origin: str) -> tuple[float, float]:
        """Returns the largest error and the relative error, or raises if the promise is broken."""
        if not self.holds:
            raise mismatch_error(origin)
        return self.largest_error, (self._lost / self._energy) ** 0.5 if self._energy else 0.0

    def add(self, got: Array, values: Array, start: int = 0) -> None:
        """Compares two pieces that begin at frame `start`, and have their axes as written."""
        layout = self._layout
        if got.shape != values.shape or not layout.is_rounded:
            self._holds &= got.shape == values.shape and _has_same_bits(got, values)
            return
        errors = got - values
        self.largest_error = max(self.largest_error, float(np.abs(errors).max()))
        lost, energy = self._frame_squares(errors), self._frame_squares(values)
        self._lost += float(lost.sum())
        self._energy += float(energy.sum())
        if layout.codec.has_step:
            self._holds &= np.array_equal(got, on_grid(values, layout.tick_power))
            return
        excess = lost - layout.relative_error**2 * energy
        if len(self._excess):
            chunks = np.arange(start, start + len(excess)) // layout.chunk_frames
            self._excess[chunks[0] : chunks[-1] + 1] += np.bincount(chunks - chunks[0], excess)
        else:
            self._holds &= bool((excess <= 0).all())

    def _frame_squares(self, values: Array) -> Array:
        """Returns the sum of squares of each frame."""
        frames = time_first(values, self._layout.time_axis)
        return _squares(frames.astype(np.float64, order="C").reshape(len(frames), -1))


def _has_same_bits(got: Array, values: Array) -> bool:
    if got.nbytes < PAGE_BYTES or got.itemsize != values.itemsize or got.itemsize > 8:
        return got.tobytes() == values.tobytes()
    bits = np.dtype(f"u{got.itemsize}")  # Copying a large array would take longer than comparing.
    return np.array_equal(got.view(bits), values.view(bits))


def checked_row_errors(coded: EncodedRows, rows: Array) -> tuple[float, float, int]:
    """Returns the largest error of a value, the largest relative error of a row, and that row.

    Raises if the column does not decode to what its codec promises for these rows.
    """
    layout, got = coded.layout, decode_column(coded)
    step = max(_BLOCK_VALUES // max(math.prod(layout.shape), 1), 1)
    relative = np.zeros(len(got))
    parts = (slice(at, at + step) for at in range(0, len(got), step))
    errors = [_largest_in_rows(layout, got[part], rows[part], relative[part]) for part in parts]
    if got.shape != rows.shape or math.inf in errors:
        raise CorruptError("its row does not decode to the values that it was made from.")
    return max(errors), math.sqrt(relative.max()), int(relative.argmax())


def _largest_in_rows(layout: Layout, got: Array, rows: Array, relative: Array) -> float:
    """Returns the largest error, or infinity if a row is neither exact nor rounded as promised.

    It fills `relative` with the square of each row's relative error.
    """
    if not layout.is_rounded:
        return 0.0 if got.tobytes() == rows.astype(got.dtype, copy=False).tobytes() else math.inf
    got = got.reshape(len(got), -1)
    rows = _widened(rows).reshape(len(got), -1)
    with np.errstate(all="ignore"):
        errors = got - rows
        if layout.codec.has_step:
            holds = (got == on_grid(rows, layout.tick_power)).all(axis=1)
        else:
            frames = len(got) * (layout.frames if len(layout.shape) > 1 else 1)
            within = _are_within(errors.reshape(frames, -1), rows.reshape(frames, -1), layout)
            holds = within.reshape(len(got), -1).all(axis=1)
    if len(others := np.flatnonzero(~holds)):
        if not np.array_equal(got[others], rows[others], equal_nan=True):
            return math.inf
        errors[others] = 0
    with np.errstate(all="ignore"):
        relative[:] = np.nan_to_num(_squares(errors) / _squares(rows), posinf=0)
    return max(float(np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0)), 0.0)


def _widened(rows: Array) -> Array:
    if rows.dtype == np.float16:  # NumPy's own cast takes twice as long.
        return _every_float16().take(rows.view(np.uint16), mode="clip")
    return rows.astype(np.float32 if rows.itemsize <= 4 else np.float64, copy=False)


@cache
def _every_float16() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _are_within(errors: Array, frames: Array, layout: Layout) -> Array:
    """Returns which frames are within the relative error. Only close calls use float64."""
    lost, allowed = _squares(errors), layout.relative_error**2 * _squares(frames)
    least, most = _SAFE_SQUARES
    margin = 1 - (frames.shape[1] + 4) * 2.0**-22  # wider than the rounding of both sums
    within: Array = (lost < margin * allowed) & (least < allowed) & (allowed < most)
    if len(near := np.flatnonzero(~within)):
        lost, whole = (_squares(one[near].astype(np.float64)) for one in (errors, frames))
        within[near] = lost <= layout.relative_error**2 * whole
    return within


def _squares(frames: Array) -> Array:
    sums: Array = np.einsum("ij,ij->i", frames, frames)
    return sums
