"""`Batches`: reads ahead on threads, within a bound in bytes, and delivers in order."""

import weakref
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

import numpy as np

from featstore.format.layout import Array
from featstore.loading.epoch_counter import OpenPass
from featstore.loading.epochs import BatchRequest, EpochPlan, Loaded
from featstore.native import kernel

DEFAULT_PREFETCH_BYTES = 2**27
_SPARE_BATCHES = 2  # beyond one for each thread; more would only take memory

Pass = Generator[Any, None, None]


class Batches:
    """Made by `store.batches`. Each `for` loop over it is one pass over the sampler.

    Its threads stop when the loop ends or is left. One thread at a time may take batches from it.
    """

    def __init__(self, plan: EpochPlan, threads: int, prefetch_bytes: int) -> None:
        # A pass refers to this and not to us, so dropping us ends a pass that `next` began.
        self._reader = _Reader(plan, threads, prefetch_bytes)
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._current: Pass | None = None

    @property
    def skipped(self) -> int:
        """How many arrays have been left out so far, with on_error="skip"."""
        return self._reader.skipped

    def __iter__(self) -> Iterator[Any]:
        batches, self._current = self._current or self._begin(), None
        return batches

    def __next__(self) -> Any:
        self._current = self._current or self._begin()
        return next(self._current)

    def __len__(self) -> int:
        return len(self._reader.plan)

    def close(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Batches of {self._reader.plan.sampler!r:.200}>"

    def _begin(self) -> Pass:
        self._passes.add(batches := self._reader.run(self._reader.plan.begin_pass()))
        return batches


class _Reader:
    """No local variable here holds a batch or its future, so the loop's reference is the last."""

    def __init__(self, plan: EpochPlan, threads: int, prefetch_bytes: int) -> None:
        self.plan = plan
        self._threads, self._bound = threads, prefetch_bytes
        self._frame_bytes: int | None = None  # unknown until a batch has been read
        self._array_frame_bytes: list[int] = []
        self.skipped = 0

    def run(self, opened: OpenPass) -> Pass:
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="featstore-prefetch")
        ahead: deque[tuple[Future[Loaded], int]] = deque()
        ready: list[Loaded] = []
        try:
            requests = self.plan.requests()
            request = next(requests, None)
            while request or ahead or ready:
                while request and self._has_room(ahead, request):
                    frames = len(request.positions) * request.longest
                    work = self.plan.source.load, request
                    ahead.append((pool.submit(*work, self._memory_for(frames)), frames))
                    request = next(requests, None)
                if ready:
                    self.skipped += self.plan.note_delivery(
                        ready[0].skipped, ready[0].epoch, ready[0].number
                    )
                    yield ready.pop().batch
                else:
                    ready.append(ahead.popleft()[0].result())
                    self._learn(ready[0])
        finally:
            pool.shutdown(cancel_futures=True)
            ahead.clear()

    def _has_room(self, ahead: deque[tuple[Any, int]], request: BatchRequest) -> bool:
        if not ahead:
            return True  # A batch that is larger than the bound is still read, alone.
        if self._frame_bytes is None or len(ahead) >= self._threads + _SPARE_BATCHES:
            return False
        frames = sum(frames for _, frames in ahead) + len(request.positions) * request.longest
        return frames * self._frame_bytes <= self._bound

    def _memory_for(self, frames: int) -> kernel.Memory | None:
        """Taken when a batch is queued, so the total does not depend on who is faster."""
        sizes = sorted(frames * size for size in self._array_frame_bytes)
        if sum(sizes) > self._bound:
            return None
        large = [size for size in sizes if size >= kernel.POOLED_BYTES]
        blocks = [kernel.new_batch((size,), np.dtype(np.uint8)) for size in large]

        def take(needed: int) -> Array | None:
            """A small array gets none, since one label that is kept would keep the whole block."""
            for number, block in enumerate(blocks):
                if kernel.POOLED_BYTES <= needed <= len(block):
                    return blocks.pop(number)
            return None

        return take

    def _learn(self, loaded: Loaded) -> None:
        pairs = zip_longest(self._array_frame_bytes, loaded.array_frame_bytes, fillvalue=0)
        self._array_frame_bytes = list(map(max, pairs))
        if loaded.frame_bytes is not None:
            self._frame_bytes = max(self._frame_bytes or 0, loaded.frame_bytes)
