"""Turns a sampler's batches into requests, and reads them ahead of the training loop."""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.cores import core_share, process_group_size
from featstore.errors import UsageError
from featstore.format.layout import Array
from featstore.loading.progress import OpenPass, Share
from featstore.loading.schedule import ForeignSchedule, Schedule
from featstore.loading.shuffling import entropy_of, random_bits
from featstore.native.kernel import POOLED_BYTES, Memory, new_batch

DEFAULT_PREFETCH_BYTES = 2**27
LARGE_BYTES = 2**22  # A smaller read is much Python, and threads would only fight for the GIL.
THREAD_NAME = "featstore-prefetch"
_SPARE_BATCHES = 2  # beyond those that decode; more would only take memory
_MOST_CORES = 8  # These decode faster than any loop trains, and it needs cores too.
_REMOTE_THREADS = 4  # Some fetch while others decode.
_ABOVE_POSITIONS = 2**62

Pass = Generator[Any, None, None]
T_co = TypeVar("T_co", covariant=True)
P = TypeVar("P", bound="Passes[Any]")


class BatchRequest(NamedTuple):
    """One batch to read. It is complete, so a worker needs neither the sampler nor the epoch."""

    positions: Array
    starts: Array | None  # of the crops, or -1 for an item that has no possible crop
    longest: int  # in frames, after cropping
    entropy: int = 0  # seeds the transform's generator
    number: int = 0  # among the epoch's batches
    epoch: int = 0

    @property
    def frames(self) -> int:
        return len(self.positions) * self.longest


class Loaded(NamedTuple):
    """A batch on its way to the training loop."""

    batch: Any
    skipped: dict[str, str]  # the ids that were left out, and why
    frame_bytes: int | None  # the batch's size for each frame of the request, if it has any
    array_frame_bytes: tuple[int, ...]  # the same for each padded array, to reserve its memory
    entropy: int  # This, the number and the epoch are the request's.
    number: int
    epoch: int


class BatchSource(Protocol):
    """Reads batches by position. This is all that loading knows of a store."""

    seed: int | None  # for crops and transforms, if it is not the sampler's
    has_transform: bool
    is_local: bool

    def __len__(self) -> int: ...

    @property
    def ids_checksum(self) -> int:
        """A checksum of the ids, in their order."""

    def measure(self, positions: Array) -> tuple[int, Array | None]:
        """Returns the batch's length in frames, and how many starts each item's crop can have."""

    def load(self, request: BatchRequest, memory: Memory | None, threads: int = 1) -> Loaded:
        """Reads a batch, on that many of the kernel's threads. `memory` is asked for each array."""

    def transformed(self, loaded: Loaded) -> Loaded:
        """Applies the user's transform, if there is one."""


def batch_requests(
    source: BatchSource, schedule: Schedule | ForeignSchedule, share: Share | None = None
) -> Iterator[BatchRequest]:
    """Yields the requests of the pass that has begun. It starts when the first is asked for.

    A crop's random start depends on the seed, the epoch and a key, which is normally the array's
    position. An array that may come again within a pass has its turn in the epoch as its key.
    """
    count, weights, is_shared = len(source), None, False
    seed = schedule.seed if source.seed is None else source.seed
    if isinstance(schedule, Schedule):
        if len(schedule.lengths) != count:
            raise UsageError(
                f"the sampler is for {len(schedule.lengths):,} arrays, and the store has "
                f"{count:,}. Make it from this store's `lengths`."
            )
        (batches, epoch), weights = schedule.start(share, source.ids_checksum), schedule.weights
    else:
        batches, epoch = schedule.start(share)
        # Any of its arrays may also come on another rank.
        is_shared = any(schedule.attributes("replacement")) and process_group_size() > 1
    seen: Array | None = None  # the arrays that another program's sampler has given so far
    for number, batch in batches:
        given = np.asarray(batch)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise UsageError("a sampler yields lists of positions in the store.")
        positions = as_positions(given, count)
        longest, choices = source.measure(positions)
        if choices is None and not source.has_transform:
            yield BatchRequest(positions, None, longest, 0, number, epoch)
            continue
        keys, is_repeated, starts, entropy = given.astype(np.int64), False, None, 0
        if weights is not None:  # This remembers nothing, so the keys are the same after a resume.
            is_repeated = (keys == keys[0]).all() and weights[keys[0]] > 1
            keys = (number << 32) + np.arange(len(keys))
        elif isinstance(schedule, ForeignSchedule):
            came = np.full(len(keys), is_shared) if seen is None else seen[keys] | is_shared
            is_repeated, keys = bool(came.all()), _keys_of_repeats(number, keys, came)
        if choices is not None:
            bits = random_bits("crops", seed, epoch, keys)
            starts = (bits % np.maximum(choices, 1).astype(np.uint64)).astype(np.int64)
            starts[choices == 0] = -1
        if source.has_transform:
            named = np.append(positions, number) if is_repeated else positions
            entropy = entropy_of(seed, epoch, named)
        yield BatchRequest(positions, starts, longest, entropy, number, epoch)
        if isinstance(schedule, ForeignSchedule):
            seen = np.zeros(count, bool) if seen is None else seen
            seen[positions] = True


def _keys_of_repeats(number: int, positions: Array, is_repeat: Array) -> Array:
    """Gives new keys to the arrays that came in an earlier batch, or earlier in this one."""
    if len(set(positions.tolist())) < len(positions):
        firsts = np.unique(positions, return_index=True)[1]
        is_repeat[np.delete(np.arange(len(positions)), firsts)] = True
    if not is_repeat.any():
        return positions
    turns = _ABOVE_POSITIONS + (number << 32) + np.arange(len(positions))
    return np.where(is_repeat, turns, positions)


def log_skipped(skipped: dict[str, str]) -> None:
    for cause in skipped.values():
        logging.getLogger("featstore").warning("Skipped: %s", cause)


class Epochs(Protocol):
    """A schedule, or the epochs of frame batches."""

    def set_epoch(self, epoch: int, start_batch: int | None) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Passes(Generic[T_co]):
    """An iterable whose passes run on threads. `next` also works on it, and begins a pass."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._current: Pass | None = None

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Chooses the epoch of the next pass, and how many of its batches to skip.

        Without `start_batch`, naming the epoch of a state that was just loaded keeps its position.
        """
        self._epochs.set_epoch(epoch, start_batch)
        self._current = None

    def state_dict(self) -> dict[str, Any]:
        """Returns how far the loop has come, as plain JSON values that suit every rank."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from a state."""
        self._epochs.load_state_dict(state)
        self._current = None

    def __iter__(self) -> Iterator[T_co]:
        batches, self._current = self._current or self._begin(), None
        return batches

    def __next__(self) -> T_co:
        self._current = self._current or self._begin()
        batch: T_co = next(self._current)
        return batch

    def close(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self) -> Pass:
        self._passes.add(batches := self._new_pass())
        return batches

    def _new_pass(self) -> Pass:
        raise NotImplementedError


class Batches(Passes[T_co]):
    """The batches of `store.batches`. Each `for` loop over it is one pass over the sampler.

    Its threads stop when the loop ends or is left. One thread at a time may take batches from it.
    """

    _epochs: Schedule | ForeignSchedule

    def __init__(self, prefetcher: "Prefetcher", schedule: Schedule | ForeignSchedule) -> None:
        super().__init__(schedule)
        # A pass does not refer to this object, so dropping it ends a pass that `next` began.
        self._prefetcher = prefetcher

    @property
    def skipped(self) -> int:
        """How many arrays have been left out so far, with on_error="skip"."""
        return self._prefetcher.skipped

    def __len__(self) -> int:
        return self._epochs.length(None)

    def __repr__(self) -> str:
        return f"<Batches of {self._epochs!r:.200}>"

    def _new_pass(self) -> Pass:
        return self._prefetcher.batches(self._epochs, self._epochs.begin_pass(None))


def reading_cores() -> int:
    return min(core_share(), _MOST_CORES)


def reading_threads(is_local: bool) -> int:
    """Returns how many large reads at once keep both the storage and the cores busy."""
    return max(reading_cores() + 1, 1 if is_local else _REMOTE_THREADS)


class Prefetcher:
    """Reads ahead on threads, within a bound in bytes, and delivers the batches in order.

    Unless `threads` is given, it chooses them by the size of the batches that it has seen. No local
    variable here holds a batch or its future, so the loop's reference is the last.
    """

    def __init__(
        self, source: BatchSource, threads: int | None = None, bound: int = DEFAULT_PREFETCH_BYTES
    ) -> None:
        self.source, self.skipped = source, 0
        self._threads = None if threads is None else as_integer("threads", threads, 1)
        self._bound = as_integer("prefetch_bytes", bound, 0)
        self._frame_bytes: int | None = None  # unknown until a batch has been read
        self._array_frame_bytes: list[int] = []

    def batches(self, schedule: Schedule | ForeignSchedule, opened: OpenPass) -> Pass:
        """Yields the batches of the pass that has begun, transformed."""
        requests = batch_requests(self.source, schedule)
        with closing(self.read_ahead(requests, transforms=True)) as futures:
            yield from map(partial(self.deliver, schedule), map(Future.result, futures))

    def deliver(self, schedule: Schedule | ForeignSchedule, loaded: Loaded) -> Any:
        """Returns the batch for the loop, and moves the sampler's state past it."""
        schedule.progress.advance(loaded.epoch, loaded.number)
        log_skipped(loaded.skipped)
        self.skipped += len(loaded.skipped)
        return loaded.batch

    def read_now(self, request: BatchRequest, memory: Memory | None) -> Loaded:
        """Reads a batch on this thread. The kernel's threads help with a large one."""
        threads = reading_cores() if self._is_large(request) else 1
        return self._learn(self.source.load(request, memory, threads))

    def is_worth_threads(self, request: BatchRequest) -> bool:
        return self._is_large(request) or not self.source.is_local

    def read_ahead(
        self, requests: Iterator[BatchRequest], *, transforms: bool
    ) -> Generator[Future[Loaded], None, None]:
        """Yields each request's future when it is done.

        The `main` pool reads small batches, and runs the transforms. By default it has one thread
        for a local store, so a transform need not be safe under threads. `readers` reads large
        batches side by side, so that some decode while others wait for the disk.
        """
        source, cores = self.source, reading_cores()
        threads = self._threads or (1 if source.is_local else _REMOTE_THREADS)
        main = ThreadPoolExecutor(threads, THREAD_NAME)
        readers = ThreadPoolExecutor(reading_threads(source.is_local), THREAD_NAME)
        ahead: deque[tuple[Future[Loaded], int]] = deque()
        ready: list[Future[Loaded]] = []

        def start(request: BatchRequest, is_large: bool) -> Future[Loaded]:
            work: Callable[..., Loaded]
            work = partial(source.load, request, self._memory_for(request.frames))
            if is_large:
                # If the bound leaves too few batches for the cores, the kernel divides each.
                at_once = max(self._bound // self._bytes_of(request.frames), 1)
                future = readers.submit(work, -(-cores // at_once))
                if not (transforms and source.has_transform):
                    return future
                work = future.result
            return main.submit(lambda: source.transformed(work()) if transforms else work())

        try:
            request = next(requests, None)
            while request or ahead or ready:
                is_large = bool(request and not self._threads and self._is_large(request))
                depth = max(threads, cores if is_large else 1) + _SPARE_BATCHES
                if request and len(ahead) < depth and self._has_room(ahead, request):
                    ahead.append((start(request, is_large), request.frames))
                    request = next(requests, None)
                elif ready:
                    yield ready.pop()
                else:
                    ready.append(ahead.popleft()[0])
                    if ready[0].exception() is None:
                        self._learn(ready[0].result())
        finally:
            readers.shutdown(cancel_futures=True)
            main.shutdown(cancel_futures=True)
            ahead.clear()

    def _bytes_of(self, frames: int) -> int:
        return frames * (self._frame_bytes or 0)

    def _is_large(self, request: BatchRequest) -> bool:
        return self._bytes_of(request.frames) >= LARGE_BYTES

    def _has_room(self, ahead: deque[tuple[Any, int]], request: BatchRequest) -> bool:
        if not ahead:
            return True  # A batch that is larger than the bound is still read, alone.
        frames = sum(frames for _, frames in ahead) + request.frames
        return self._frame_bytes is not None and self._bytes_of(frames) <= self._bound

    def _memory_for(self, frames: int) -> Memory | None:
        """Reserves a batch's memory as it is queued, so the total does not depend on timing."""
        sizes = sorted(frames * size for size in self._array_frame_bytes)
        if sum(sizes) > self._bound:
            return None
        large = [size for size in sizes if size >= POOLED_BYTES]
        blocks = [new_batch((size,), np.dtype(np.uint8)) for size in large]

        def take(needed: int) -> Array | None:
            """A small array gets none, since one label that is kept would keep the whole block."""
            for number, block in enumerate(blocks):
                if POOLED_BYTES <= needed <= len(block):
                    return blocks.pop(number)
            return None

        return take

    def _learn(self, loaded: Loaded) -> Loaded:
        pairs = zip_longest(self._array_frame_bytes, loaded.array_frame_bytes, fillvalue=0)
        self._array_frame_bytes = list(map(max, pairs))
        if loaded.frame_bytes is not None:
            self._frame_bytes = max(self._frame_bytes or 0, loaded.frame_bytes)
        return loaded
