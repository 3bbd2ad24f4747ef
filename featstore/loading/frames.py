"""`FrameBatches`: an epoch of shuffled single frames, made ahead of the loop on a thread."""

import weakref
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from threading import Event
from typing import Any

from featstore.arguments import as_integer
from featstore.loading.epoch_counter import EpochCounter, OpenPass
from featstore.loading.frame_buffer import mix
from featstore.loading.frame_order import Runs
from featstore.loading.frame_plan import Columns, FrameOptions, FramePlan, Frames
from featstore.loading.shares import DefaultWorldSize, refuse_in_process_group

_BATCHES_AHEAD = 2

Pass = Generator[Any, None, None]


class FrameEpochs:
    """Plans each pass of frame batches, for `FrameBatches` and for the torch loader."""

    def __init__(self, frames: Frames, options: FrameOptions) -> None:
        self.frames, self.options = frames, options
        self.counter = EpochCounter(options.epoch, options.start_batch)
        self._count = len(FramePlan(frames, replace(options, start_batch=0)))

    def __len__(self) -> int:
        first = self.counter.first if self.counter.upcoming_epoch is None else 0
        return max(self._count - first, 0)

    def set_epoch(self, epoch: int, start_batch: int) -> None:
        self.counter.set_epoch(
            as_integer("epoch", epoch, 0), as_integer("start_batch", start_batch, 0)
        )

    def begin_pass(self, maker: str) -> OpenPass:
        if isinstance(self.options.world_size, DefaultWorldSize):
            refuse_in_process_group(maker)
        opened = self.counter.begin_pass()
        if self.counter.first >= self._count:
            self.counter.note_empty_pass()
        return opened

    def plan(self) -> FramePlan:
        """For the pass that has begun."""
        counter = self.counter
        counter.warn_of_drift(self.options.world_size)
        options = replace(self.options, epoch=counter.epoch, start_batch=counter.pass_first)
        return FramePlan(self.frames, options)

    def run(self, plan: FramePlan, reads: Generator[Columns, None, None], opened: OpenPass) -> Pass:
        """No local variable here holds a batch, so the loop's reference is the last."""
        steps, is_left = mix(plan, reads), Event()
        count, epoch = len(plan), plan.options.epoch

        def next_batch() -> Any:
            return next((step for step in steps if step is not None or is_left.is_set()), None)

        if not count:
            self.counter.note_delivery(epoch, is_last=True)
        pool = ThreadPoolExecutor(1, thread_name_prefix="featstore-prefetch")
        with closing(reads):
            try:
                ahead = deque(pool.submit(next_batch) for _ in range(min(_BATCHES_AHEAD, count)))
                for number in range(count):
                    if number + _BATCHES_AHEAD < count:
                        ahead.append(pool.submit(next_batch))
                    ahead[0].result()  # A batch that fails has not been delivered.
                    self.counter.note_delivery(epoch, is_last=number == count - 1)
                    yield ahead.popleft().result()
            finally:
                is_left.set()
                pool.shutdown(cancel_futures=True)


class FrameBatches:
    """Made by `store.frame_batches`. Each `for` loop over it is the next epoch.

    Once `set_epoch` has been called, only it changes the epoch.
    Its threads stop when the loop ends or is left. One thread at a time may take batches from it.
    """

    def __init__(self, frames: Frames, options: FrameOptions, threads: int) -> None:
        self._epochs, self._threads = FrameEpochs(frames, options), threads
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._current: Pass | None = None

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """Chooses the epoch of the next pass, and how many of its batches to skip."""
        self._epochs.set_epoch(epoch, start_batch)
        self._current = None

    def __iter__(self) -> Iterator[Any]:
        batches, self._current = self._current or self._begin(), None
        return batches

    def __next__(self) -> Any:
        self._current = self._current or self._begin()
        return next(self._current)

    def __len__(self) -> int:
        return len(self._epochs)

    def close(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> "FrameBatches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options, epoch = self._epochs.options, self._epochs.counter.epoch
        return (
            f"<FrameBatches: {len(self):,} of {options.batch_size:,} frames, seed={options.seed}, "
            f"epoch {epoch}, rank {options.rank} of {options.world_size}>"
        )

    def _begin(self) -> Pass:
        opened, plan = self._epochs.begin_pass("frame_batches"), self._epochs.plan()
        self._passes.add(batches := self._epochs.run(plan, read_all(plan, self._threads), opened))
        return batches


def reads_of(plan: FramePlan) -> Iterator[Runs]:
    return chain.from_iterable(map(plan.reads, plan.windows()))


def read_all(plan: FramePlan, threads: int) -> Generator[Columns, None, None]:
    """With one thread it is the caller's, whose cache then holds the values."""
    reads = reads_of(plan)
    if threads == 1:
        yield from map(plan.frames.read, reads)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="featstore-prefetch")
    try:
        ahead = deque(pool.submit(plan.frames.read, runs) for runs in islice(reads, threads))
        while ahead:
            ahead.extend(pool.submit(plan.frames.read, runs) for runs in islice(reads, 1))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
