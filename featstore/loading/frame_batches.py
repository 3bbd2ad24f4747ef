"""`FrameBatches`: an epoch of shuffled single frames, made ahead of the loop on a thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from threading import Event
from typing import Any

import numpy as np

from featstore.errors import UsageError, warn
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.loading.following import FollowedProgress
from featstore.loading.frame_order import Columns, FrameOptions, FramePlan, Frames, Runs
from featstore.loading.lengths import checksum_of
from featstore.loading.prefetch import LARGE_BYTES, THREAD_NAME, Pass, Passes, T_co, reading_threads
from featstore.loading.progress import NO_FULL_BATCH, OpenPass, Share, refuse_in_process_group
from featstore.loading.transforms import transformed
from featstore.native import kernel

_BATCHES_AHEAD = 2
_READS_AHEAD = 4  # The one thread that shuffles could not keep up with more.


class FrameEpochs:
    """Plans each pass of frame batches, for `FrameBatches` and for the torch loader."""

    def __init__(self, frames: Frames, options: FrameOptions, progress: FollowedProgress) -> None:
        self.frames, self.options = frames, options
        self.progress = progress  # It counts only this rank's batches.
        self.count = len(FramePlan(frames, replace(options, start_batch=0)))
        if options.drop_last and not self.count:
            warn(NO_FULL_BATCH)

    def __len__(self) -> int:
        first = self.progress.first if self.progress.upcoming_epoch is None else 0
        return max(self.count - first, 0)

    def set_epoch(self, epoch: int, start_batch: int | None) -> None:
        self.progress.set_epoch(epoch, start_batch)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.options.seed} | self.progress.state(1) | self._settings

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not {"seed", "epoch", "batch", *self._settings} <= state.keys():
            raise UsageError("this is not a state of frame batches. Save their own state_dict().")
        # Between two epochs there is nothing that other settings could repeat or leave out.
        epoch, batch = state["epoch"], state["batch"]
        if batch >= state["epoch_batches"]:
            batch = self.count
        elif batch:
            self._check_settings(state)
        self.options = replace(self.options, seed=state["seed"])
        self.progress.load({"epoch": epoch, "batch": batch, "world_size": 1})

    def begin_pass(self, maker: str) -> OpenPass:
        if not self.options.has_world_size:
            refuse_in_process_group(maker)
        opened = self.progress.begin_pass()
        self.progress.is_empty |= self.is_at_end()
        return opened

    def is_at_end(self) -> bool:
        return self.progress.first >= self.count

    def plan(self) -> FramePlan:
        """Plans the pass that has begun."""
        progress = self.progress
        if progress.has_advanced and not progress.is_manual:
            progress.warn_of_drift(self.options.world_size)
        options = replace(self.options, epoch=progress.epoch, start_batch=progress.pass_first)
        return FramePlan(self.frames, options)

    def run(self, plan: FramePlan, reads: Generator[Columns, None, None], opened: OpenPass) -> Pass:
        """Yields the batches. No local variable holds one, so the loop's reference is the last."""
        steps, is_left = _mix(plan, reads), Event()
        numbers, epoch = range(plan.options.start_batch, self.count), plan.options.epoch
        if epoch == self.progress.epoch:
            self.progress.start(Share(), self.count, None)

        def make(number: int) -> Any:
            batch = next((step for step in steps if step is not None or is_left.is_set()), None)
            if batch is None or self.options.transform is None:
                return batch
            return transformed(self.options.transform, batch, plan.entropy(number))

        pool = ThreadPoolExecutor(1, THREAD_NAME)
        ahead: deque[Future[Any]] = deque()
        with closing(reads):
            try:
                ahead.extend(pool.submit(make, number) for number in numbers[:_BATCHES_AHEAD])
                for number in numbers:
                    if number + _BATCHES_AHEAD in numbers:
                        ahead.append(pool.submit(make, number + _BATCHES_AHEAD))
                    ahead[0].result()  # A batch that fails has not been delivered.
                    self.progress.advance(epoch, number)
                    yield ahead.popleft().result()
            finally:
                is_left.set()
                pool.shutdown(cancel_futures=True)
                ahead.clear()  # An error that its own frames can reach would keep the buffer.

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """Everything but the seed and the epoch that decides which frames a batch has."""
        names = "batch_size", "world_size", "buffer_bytes", "skip", "drop_last"
        frames = self.frames
        return {
            **{name: int(getattr(self.options, name)) for name in names},
            "ids_checksum": frames.ids_checksum,
            "lengths_checksum": checksum_of(frames.lengths),
            "frame_bytes": self.count and frames.frame_bytes,
            "chunk_frames": self.count and frames.chunk_frames,
            "epoch_batches": self.count,
        }

    def _check_settings(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings.items():
            if state[name] != value:
                cause = "of another store or of other fields"
                if hasattr(self.options, name):
                    cause = f"whose {name} was {state[name]!r}, not {value!r}"
                raise UsageError(
                    f"the state is from the middle of an epoch of frame batches {cause}, so it "
                    "would repeat and skip frames. Use set_epoch to start an epoch."
                )


class FrameBatches(Passes[T_co]):
    """The batches of `store.frame_batches`. Each `for` loop over it is the next epoch.

    Once `set_epoch` has been called, only it changes the epoch.
    Its threads stop when the loop ends or is left. One thread at a time may take batches from it.
    """

    _epochs: FrameEpochs

    def __init__(self, frames: Frames, options: FrameOptions, progress: FollowedProgress) -> None:
        super().__init__(FrameEpochs(frames, options, progress))

    def __len__(self) -> int:
        return len(self._epochs)

    def __repr__(self) -> str:
        options, epoch = self._epochs.options, self._epochs.progress.epoch
        return (
            f"<FrameBatches: {len(self):,} of {options.batch_size:,} frames, seed={options.seed}, "
            f"epoch {epoch}, rank {options.rank} of {options.world_size}>"
        )

    def _new_pass(self) -> Pass:
        opened, plan = self._epochs.begin_pass("frame_batches"), self._epochs.plan()
        return self._epochs.run(plan, read_all(plan), opened)


def reads_of(plan: FramePlan) -> Iterator[Runs]:
    return chain.from_iterable(map(plan.reads, plan.windows()))


def read_all(plan: FramePlan) -> Generator[Columns, None, None]:
    """Yields the results of the plan's reads. Large or remote ones are made ahead, on threads."""
    frames = plan.frames
    threads = min(reading_threads(frames.is_local), _READS_AHEAD)
    pool = ThreadPoolExecutor(threads, THREAD_NAME)

    def start(runs: Runs) -> Callable[[], Columns]:
        if not frames.is_local or runs.lengths.sum() * frames.frame_bytes >= LARGE_BYTES:
            return pool.submit(frames.read, runs).result
        return partial(frames.read, runs)

    reads = map(start, reads_of(plan))
    try:
        ahead = deque(islice(reads, threads))
        while ahead:
            ahead.extend(islice(reads, 1))
            yield ahead.popleft()()
    finally:
        pool.shutdown(cancel_futures=True)


def _mix(plan: FramePlan, reads: Iterator[Columns]) -> Iterator[Any]:
    """Yields the plan's batches from the results of its reads, and None after each read.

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
    """Holds the frames of a window, each in a slot, until a batch takes them."""

    def __init__(self, plan: FramePlan, reads: Iterator[Columns]) -> None:
        self._frames, self._reads, self._capacity = plan.frames, reads, plan.capacity
        self._columns: Columns = {}
        self._waiting: Columns | None = None  # a read for which there is no room yet
        # The slots in the order of their use. Those before `_filled` hold the frames to come.
        self._queue = np.arange(self._capacity)
        self._filled, self._freed = 0, self._capacity

    def fill(self, least: int) -> Iterator[None]:
        """Reads until `least` frames are waiting, or for 0, until there is no room."""
        while self._filled < (least or self._freed):
            if (read := self._waiting or next(self._reads, None)) is None:
                return
            stop = self._filled + len(next(iter(read.values())))
            self._waiting = read if stop > self._freed else None
            if self._waiting:
                return
            for name, values in read.items():
                column, slots = self._column(name, values), self._queue[self._filled : stop]
                kernel.native.put_frames(column, slots, values.astype(column.dtype, copy=False))
            self._filled = stop
            yield None

    def begin_window(self, frames: int) -> Array:
        """Returns the slots of the next `frames` frames."""
        assert frames <= self._filled
        slots = self._queue[:frames].copy()
        self._filled, self._freed = self._filled - frames, self._freed - frames
        self._queue[: self._freed] = self._queue[frames : frames + self._freed]
        return slots

    def take(self, slots: Array) -> Any:
        batch = {}
        for name, column in self._columns.items():
            taken = kernel.new_batch((len(slots), *column.shape[1:]), column.dtype)
            kernel.native.take_frames(column, slots, taken)
            batch[name] = taken.astype(self._frames.dtypes[name], copy=False)
        return self._frames.as_batch(batch)

    def release(self, slots: Array) -> None:
        self._queue[self._freed : self._freed + len(slots)] = slots
        self._freed += len(slots)

    def _column(self, name: str, values: Array) -> Array:
        """Returns a field's buffer. It has the reads' narrower dtype, until a read has another."""
        if name not in self._columns:
            shape = self._capacity, *values.shape[1:]
            self._columns[name] = kernel.new_batch(shape, values.dtype)
        elif values.dtype != self._columns[name].dtype:
            with np.errstate(invalid="ignore"):  # Free slots hold anything.
                wider = self._columns[name].astype(self._frames.dtypes[name], copy=False)
            self._columns[name] = wider
        return self._columns[name]
