"""How much rounding changes an array."""

import numpy as np

from featstore.codecs.arrays import time_first
from featstore.codecs.lilcom import on_grid
from featstore.format.layout import Array, Layout

_BLOCK_VALUES = 2**16


def largest_error(values: Array, tick_power: int, known: float = 0.0) -> float:
    """The most that a step changes one of these values by, or `known` if that is more."""
    for block in np.nditer(values, ["external_loop", "buffered"], buffersize=_BLOCK_VALUES):
        if known >= 2.0 ** (tick_power - 1):  # Half a step is the most there can be.
            break
        part = np.asarray(block)
        known = max(known, float(np.abs(on_grid(part, tick_power) - part).max()))
    return known


class Comparison:
    """Holds what a record decodes to against what its codec promises, piece by piece."""

    def __init__(self, layout: Layout) -> None:
        self.largest_error = 0.0
        self._layout, self._holds = layout, True
        self._lost = self._energy = 0.0
        # A 1-D array has a bound for each chunk, and a piece may end inside one.
        is_by_chunk = layout.relative_error and len(layout.shape) == 1
        self._excess = np.zeros(layout.chunk_count if is_by_chunk else 0)

    @property
    def holds(self) -> bool:
        """Ask after the last piece."""
        return self._holds and bool((self._excess <= 0).all())

    @property
    def errors(self) -> tuple[float, float]:
        """The largest, and the norm of all over that of the values."""
        return self.largest_error, (self._lost / self._energy) ** 0.5 if self._energy else 0.0

    def add(self, got: Array, values: Array, start: int = 0) -> None:
        """Both have their axes as they were written, and begin at frame `start`."""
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
        """Their sum in each frame."""
        frames = time_first(values, self._layout.time_axis)
        rows = frames.astype(np.float64, order="C").reshape(len(frames), -1)
        sums: Array = np.einsum("ij,ij->i", rows, rows)
        return sums
