"""The bounds of packed rows' slots, which every read of a row needs."""

from collections.abc import Callable

import numpy as np

from featstore.format.layout import Array
from featstore.lazy import cached_property

Gather = Callable[[Array, Array], Array]  # from offsets and sizes to their bytes, end to end

# A scattered row costs a system call for its bounds, which is as much as for its values. So a
# process that reads many at a time keeps the bounds in memory, if all of them fit in this.
MAX_KEPT_BYTES = 2**26
_MANY_ROWS = 256


class PackBounds:
    """Threads may share one: two that load a run write the same numbers."""

    def __init__(self, gather: Gather, offsets: Array, rows: Array, slots: int) -> None:
        """`offsets` and `rows` have each run's place in the file, and its count."""
        self._gather, self._offsets, self._slots = gather, offsets, slots
        self._counts = rows * slots + 1
        self._starts = np.concatenate([[0], np.cumsum(self._counts)])

    def of(self, runs: Array, rows: Array) -> Array:
        """(rows, slots + 1) offsets from the start of each row's payload."""
        each = self._slots + 1
        if len(runs) < _MANY_ROWS or 4 * self._starts[-1] > MAX_KEPT_BYTES:
            offsets = self._offsets[runs] + 4 * self._slots * rows
            found = self._gather(offsets, np.full(len(runs), 4 * each)).view("<u4")
            return found.reshape(-1, each).astype(np.int64)
        kept, is_loaded = self._kept
        for run in np.unique(runs[~is_loaded[runs]]).tolist():
            one = slice(run, run + 1)
            numbers = self._gather(self._offsets[one], 4 * self._counts[one]).view("<u4")
            kept[self._starts[run] : self._starts[run + 1]] = numbers
            is_loaded[run] = True
        firsts = self._starts[runs] + self._slots * rows
        by_slot: Array = kept.take(firsts + np.arange(each)[:, None])
        return by_slot.astype(np.int64).T

    @cached_property
    def _kept(self) -> tuple[Array, Array]:
        return np.empty(self._starts[-1], np.uint32), np.zeros(len(self._offsets), bool)
