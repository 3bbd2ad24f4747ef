"""`FrameBatches`: an epoch of shuffled single frames, made ahead of the loop on a thread."""

import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from threading import Event
from typing import Any

from featstore.loading.frame_buffer import mix
from featstore.loading.frame_order import Runs
from featstore.loading.frame_plan import Columns, FrameOptions, FramePlan, Frames

_BATCHES_AHEAD = 2

Pass = Generator[Any, None, None]


class FrameBatches:
    """Made by `store.frame_batches`. Each `for` loop over it is one pass over the epoch.

    Its threads stop when the loop ends or is left. One thread at a time may take batches from it.
    """

    def __init__(self, frames: Frames, options: FrameOptions, threads: int) -> None:
        self._plan, self._threads = FramePlan(frames, options), threads
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._current: Pass | None = None

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """Chooses the epoch of the next pass, and how many of its batches to skip."""
        self._plan, self._current = for_epoch(self._plan, epoch, start_batch), None

    def __iter__(self) -> Iterator[Any]:
        batches, self._current = self._current or self._begin(), None
        return batches

    def __next__(self) -> Any:
        self._current = self._current or self._begin()
        return next(self._current)

    def __len__(self) -> int:
        return len(self._plan)

    def close(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> "FrameBatches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = self._plan.options
        return (
            f"<FrameBatches: {len(self):,} of {options.batch_size:,} frames, seed={options.seed}, "
            f"epoch {options.epoch}, rank {options.rank} of {options.world_size}>"
        )

    def _begin(self) -> Pass:
        self._passes.add(batches := mixed_ahead(self._plan, read_all(self._plan, self._threads)))
        return batches


def for_epoch(plan: FramePlan, epoch: int, start_batch: int) -> FramePlan:
    return FramePlan(plan.frames, replace(plan.options, epoch=epoch, start_batch=start_batch))


def reads_of(plan: FramePlan) -> Iterator[Runs]:
    return chain.from_iterable(map(plan.reads, plan.windows()))


def read_all(plan: FramePlan, threads: int) -> Generator[Columns, None, None]:
    """With one thread it is the caller's, whose cache then holds the values."""
    from concurrent.futures import ThreadPoolExecutor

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


def mixed_ahead(plan: FramePlan, reads: Generator[Columns, None, None]) -> Pass:
    """No local variable here holds a batch, so the loop's reference is the last."""
    from concurrent.futures import ThreadPoolExecutor

    steps, is_left = mix(plan, reads), Event()

    def next_batch() -> Any:
        return next((step for step in steps if step is not None or is_left.is_set()), None)

    pool = ThreadPoolExecutor(1, thread_name_prefix="featstore-prefetch")
    with closing(reads):
        try:
            ahead = deque(pool.submit(next_batch) for _ in range(min(_BATCHES_AHEAD, len(plan))))
            for number in range(len(plan)):
                if number + _BATCHES_AHEAD < len(plan):
                    ahead.append(pool.submit(next_batch))
                yield ahead.popleft().result()
        finally:
            is_left.set()
            pool.shutdown(cancel_futures=True)
