"""Measures what rounding changes in an array, and checks it against what the codec promises."""

import numpy as np

from featstore.codecs.arrays import Encoded, time_first
from featstore.codecs.lilcom import on_grid
from featstore.errors import CorruptError
from featstore.format.dtypes import is_float
from featstore.format.layout import Array, Layout
from featstore.reading.read import decode_slice

_BLOCK_VALUES = 2**16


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
    for block in np.nditer(values, ["external_loop", "buffered"], buffersize=_BLOCK_VALUES):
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
        self._lost = self._energy = 0.0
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
            self._holds &= got.shape == values.shape and got.tobytes() == values.tobytes()
            return
        errors = got - values
        self.largest_error = max(self.largest_error, float(np.abs(errors).max()))
        lost, energy = self._squares(errors), self._squares(values)
        self._lost, self._energy = (
            self._lost + float(lost.sum()),
            self._energy + float(energy.sum()),
        )
        if layout.codec.has_step:
            self._holds &= np.array_equal(got, on_grid(values, layout.tick_power))
            return
        excess = lost - layout.relative_error**2 * energy
        if len(self._excess):
            chunks = np.arange(start, start + len(excess)) // layout.chunk_frames
            self._excess[chunks[0] : chunks[-1] + 1] += np.bincount(chunks - chunks[0], excess)
        else:
            self._holds &= bool((excess <= 0).all())

    def _squares(self, values: Array) -> Array:
        """Returns the sum of squares of each frame."""
        frames = time_first(values, self._layout.time_axis)
        rows = frames.astype(np.float64, order="C").reshape(len(frames), -1)
        sums: Array = np.einsum("ij,ij->i", rows, rows)
        return sums
