"""The buffer that turns runs of frames into shuffled batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from featstore.format.layout import Array
from featstore.loading.frame_plan import Columns, FramePlan
from featstore.native import kernel


def mix(plan: FramePlan, reads: Iterator[Columns]) -> Iterator[Any]:
    """The plan's batches from the results of its reads, and None after each read that it takes.

    The next window's frames go to the slots that each batch frees. So one buffer serves, and
    reading goes on at an even pace.
    """
    if not len(plan):
        return
    buffer = _Buffer(plan, reads)
    for window in plan.windows():
        yield from buffer.fill(window.frames)
        slots = buffer.begin_window(window.frames)
        for number, chosen in enumerate(plan.deal(window, slots), window.first):
            if number >= plan.options.start_batch:
                yield buffer.take(chosen)
            buffer.release(chosen)
            yield from buffer.fill(0)


class _Buffer:
    def __init__(self, plan: FramePlan, reads: Iterator[Columns]) -> None:
        self._frames, self._reads, self._capacity = plan.frames, reads, plan.capacity
        self._columns: Columns = {}
        self._waiting: Columns | None = None  # a read for which there is no room yet
        # The slots in the order of their use. Those before `_filled` hold the frames to come.
        self._queue = np.arange(self._capacity)
        self._filled, self._freed = 0, self._capacity

    def fill(self, least: int) -> Iterator[None]:
        """To at least so many frames to come, or with none, as far as there is room."""
        while self._filled < (least or self._freed):
            if (read := self._waiting or next(self._reads, None)) is None:
                return
            stop = self._filled + len(next(iter(read.values())))
            self._waiting = read if stop > self._freed else None
            if self._waiting:
                return
            for name, values in read.items():
                _put(self._column(name, values), self._queue[self._filled : stop], values)
            self._filled = stop
            yield None

    def begin_window(self, frames: int) -> Array:
        """The slots of the next so many frames."""
        assert frames <= self._filled
        slots = self._queue[:frames].copy()
        self._filled, self._freed = self._filled - frames, self._freed - frames
        self._queue[: self._freed] = self._queue[frames : frames + self._freed]
        return slots

    def take(self, slots: Array) -> Any:
        batch = {
            name: _taken(column, slots).astype(self._frames.dtypes[name], copy=False)
            for name, column in self._columns.items()
        }
        return self._frames.as_batch(batch)

    def release(self, slots: Array) -> None:
        self._queue[self._freed : self._freed + len(slots)] = slots
        self._freed += len(slots)

    def _column(self, name: str, values: Array) -> Array:
        """It has the narrower dtype in which the reads come, until one comes in another."""
        if name not in self._columns:
            self._columns[name] = kernel.new_batch(
                (self._capacity, *values.shape[1:]), values.dtype
            )
        elif values.dtype != self._columns[name].dtype:
            with np.errstate(invalid="ignore"):  # Free slots hold anything.
                wider = self._columns[name].astype(self._frames.dtypes[name], copy=False)
            self._columns[name] = wider
        return self._columns[name]


def _put(column: Array, slots: Array, values: Array) -> None:
    kernel.native.put_frames(column, slots, values.astype(column.dtype, copy=False))


def _taken(column: Array, slots: Array) -> Array:
    batch = kernel.new_batch((len(slots), *column.shape[1:]), column.dtype)
    kernel.native.take_frames(column, slots, batch)
    return batch
