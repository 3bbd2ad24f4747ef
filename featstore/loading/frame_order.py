"""The order of an epoch of single frames.

A *run* is a stretch of one array's frames, and is read at once. The epoch's runs are cut into
*windows*, each of which fits in the buffer and makes some whole batches. A window depends on no
other, so a resumed epoch reads only its own again.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.limits import MAX_VALUES
from featstore.lazy import cached_property
from featstore.loading.lengths import BLOCK, blocks, common_length, repeated
from featstore.loading.shuffling import random_bits, shuffled
from featstore.loading.transforms import Transform, as_transform

DEFAULT_BUFFER_BYTES = 2**29
_READ_BYTES, _READ_RUNS = 2**23, 2**13  # at most, so that a read's values stay in the cache
_ORDER_BYTES = 64  # Shuffling takes nearly this much for a frame, which limits a window's size.
_FREE_FRAMES = 2**17  # That limit is never below this many frames.
_LEAST_ARRAYS = 8  # for a batch, even if none would fit in the buffer
_INDEX_BITS = 24  # for a frame's index in the sort that shuffles it
_PARTS = 16  # Runs are counted in sixteenths, so that only some arrays need be cut.
_SAMPLE = 2**14  # lengths that stand for all
_MOST_RUNS = 8  # of one array in a window. More would only decode its chunks more often.
# With this many of an array's runs expected in a window, it has at least this chance of one.
_EXPECTED, _CHANCE = (0, 0.44, 1, 2), (0, 0.44, 0.85, 1)

Columns = dict[str, Array]


class Runs(NamedTuple):
    """Stretches of frames, each within one array."""

    positions: Array
    starts: Array
    lengths: Array

    def part(self, chosen: Array | slice) -> "Runs":
        return Runs(*(column[chosen] for column in self))


class Cuts(NamedTuple):
    """Arrays are cut at their chunks, or into runs of about `frames` if they have too few."""

    chunk_frames: int
    frames: int
    most_runs: int = 0  # of an array, unless it has more chunks
    lead: int = 0  # the frames of an array's first chunk that come before its first run

    def parts(self, lengths: Array) -> Array:
        """Returns each array's number of runs, in `_PARTS`."""
        finer = np.minimum(lengths * _PARTS // self.frames, self.most_runs * _PARTS)
        parts: Array = np.maximum(self._chunks(lengths) * _PARTS, finer)
        return parts

    def start(self, lengths: Array, counts: Array, numbers: Array) -> Array:
        """Returns where each array's run of that number starts."""
        starts: Array = np.clip(numbers * self.chunk_frames - self.lead, 0, lengths)
        if not self.most_runs:
            return starts
        even = numbers * (lengths // counts) + np.minimum(numbers, lengths % counts)
        return np.where(counts == self._chunks(lengths), starts, even).astype(np.int64, copy=False)

    def _chunks(self, lengths: Array) -> Array:
        return np.where(lengths > 0, -(-(lengths + self.lead) // self.chunk_frames), 0)


def choose_cuts(
    lengths: Array, cuts: Cuts, window_share: float, batch_share: float, arrays: int
) -> Cuts:
    """Chooses the longest runs with which a batch draws on this many `arrays`, if it can.

    `cuts` are those at the chunks. `window_share` and `batch_share` are the fractions of all frames
    in a window and in a batch.
    """
    if window_share >= 1:
        return cuts
    size = min(len(lengths), _SAMPLE)
    sample = lengths[shuffled("lengths", 0, 0, np.arange(size), len(lengths))]

    def drawn_on(cuts: Cuts) -> float:
        in_window = np.interp(cuts.parts(sample) * (window_share / _PARTS), _EXPECTED, _CHANCE)
        return float(np.minimum(in_window, sample * batch_share).mean()) * len(lengths)

    finest = cuts._replace(frames=1, most_runs=math.ceil(_MOST_RUNS / window_share))
    # Windows differ by chance, by about the square root.
    wanted = min(arrays + 4 * math.sqrt(arrays), drawn_on(finest) * (1 - 1e-9))
    while drawn_on(cuts) < wanted:
        cuts = finest._replace(frames=cuts.frames * 15 // 16)
    return cuts


class RunOrder:
    """The order in which an epoch reads its runs.

    The arrays are shuffled, and their runs numbered. The epoch steps through those numbers by the
    golden ratio, so any part of it takes evenly spaced runs, from about as many arrays as it can.

    It keeps 8 bytes for each array if they differ in length and are cut, and otherwise nothing.
    """

    def __init__(self, lengths: Array, cuts: Cuts, seed: int, epoch: int) -> None:
        self._lengths, self._cuts, self._seeds = lengths, cuts, (seed, epoch)
        self._length = common_length(lengths)
        longest = np.array([lengths.max() if self._length is None else self._length])
        self._most_parts = int(cuts.parts(longest)[0])
        self._firsts: Array | None = None  # the number of each shuffled array's first run
        if self._length is None and self._most_parts > _PARTS:
            self._firsts = self._count_runs()

    def windows(self, first: int, sizes: Iterator[int]) -> Iterator[Runs]:
        """Yields the runs of each window in the store's order, from the epoch's frame `first`."""
        source = self._whole_arrays(first) if self._most_parts <= _PARTS else self._runs(first)
        rest = Runs(*np.empty((3, 0), np.int64))
        for size in sizes:
            taken, frames = [rest], int(rest.lengths.sum())
            while frames < size:
                taken.append(next(source))
                frames += int(taken[-1].lengths.sum())
            runs = Runs(*map(np.concatenate, zip(*taken, strict=True)))
            runs, rest = _before(runs, size), _after(runs, size)
            yield runs.part(np.lexsort((runs.starts, runs.positions)))

    def _whole_arrays(self, first: int) -> Iterator[Runs]:
        index, first = divmod(first, self._length) if self._length else (0, first)
        whole = (
            Runs(positions, np.zeros_like(positions), self._lengths[positions])
            for positions in self._shuffled_from(index)
        )
        return _skipping(whole, first)

    def _runs(self, first: int) -> Iterator[Runs]:
        count = int(self._first_runs(np.array([len(self._lengths)]))[0])
        offset = int(random_bits("runs", *self._seeds, np.arange(1))[0])
        return _skipping(map(self._numbered, _golden_order(count, offset)), first)

    def _numbered(self, numbers: Array) -> Runs:
        if self._firsts is None:
            indices = (numbers * _PARTS + _PARTS - 1) // self._most_parts
        else:
            indices = self._firsts.searchsorted(numbers, "right") - 1
        firsts = self._first_runs(indices)
        counts, numbers = self._first_runs(indices + 1) - firsts, numbers - firsts
        positions = self._shuffled(indices)
        lengths = self._lengths[positions]
        starts = self._cuts.start(lengths, counts, numbers)
        return Runs(positions, starts, self._cuts.start(lengths, counts, numbers + 1) - starts)

    def _first_runs(self, indices: Array) -> Array:
        firsts = self._firsts
        return indices * self._most_parts // _PARTS if firsts is None else firsts[indices]

    def _count_runs(self) -> Array:
        firsts = np.zeros(len(self._lengths) + 1, np.int64)
        for block, positions in zip(blocks(firsts[1:]), self._shuffled_from(0), strict=True):
            block[:] = self._cuts.parts(self._lengths[positions])
        np.cumsum(firsts, out=firsts)
        firsts //= _PARTS
        return firsts

    def _shuffled_from(self, index: int) -> Iterator[Array]:
        count = len(self._lengths)
        for start in range(index, count, BLOCK):
            yield self._shuffled(np.arange(start, min(start + BLOCK, count)))

    def _shuffled(self, indices: Array) -> Array:
        return shuffled("frames", *self._seeds, indices, len(self._lengths))


def _golden_order(count: int, offset: int) -> Iterator[Array]:
    """Yields each number below `count` once. Neighbouring Fibonacci numbers share no factor."""
    step, size = 1, 2
    while size < count:
        step, size = size, step + size
    for start in range(0, size, BLOCK):
        numbers = np.arange(min(BLOCK, size - start)) * step + (offset + start * step) % size
        numbers %= size
        yield numbers[numbers < count]


def _skipping(source: Iterator[Runs], frames: int) -> Iterator[Runs]:
    for runs in source:
        if frames < (size := int(runs.lengths.sum())):
            yield _after(runs, frames)
        frames = max(frames - size, 0)


def _before(runs: Runs, frames: int) -> Runs:
    lengths = np.minimum(frames - (np.cumsum(runs.lengths) - runs.lengths), runs.lengths)
    return runs._replace(lengths=lengths).part(lengths > 0)


def _after(runs: Runs, frames: int) -> Runs:
    lengths = np.minimum(np.cumsum(runs.lengths) - frames, runs.lengths)
    return Runs(runs.positions, runs.starts + runs.lengths - lengths, lengths).part(lengths > 0)


class Frames(Protocol):
    """Reads runs of frames by position. This is all that an epoch of frames knows of a store."""

    is_local: bool

    @property
    def lengths(self) -> Array: ...
    @property
    def frame_bytes(self) -> int: ...  # of one frame of all the fields, as they are stored
    @property
    def chunk_frames(self) -> int: ...
    @property
    def dtypes(self) -> Mapping[str, DType]: ...  # of the batches
    @property
    def ids_checksum(self) -> int: ...

    def as_batch(self, columns: Columns) -> Any:
        """Returns the columns in the form that the loop gets."""

    def read(self, runs: Runs) -> Columns:
        """Returns the runs end to end, each column in its dtype or one that casts to it safely."""


@dataclass(frozen=True)
class FrameOptions:
    batch_size: int
    seed: int = 0
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    start_batch: int = 0
    buffer_bytes: int = DEFAULT_BUFFER_BYTES
    skip: int = 0
    drop_last: bool = False
    transform: Transform | None = None
    has_world_size: bool = True  # It was given, and is not just the default.

    def __post_init__(self) -> None:
        """Checks the options, which come from a user."""
        least = {"batch_size": 1, "seed": -(2**64), "world_size": 1, "buffer_bytes": 1}
        for name, value in vars(self).items():
            if name not in ("drop_last", "transform", "has_world_size"):
                vars(self)[name] = as_integer(name, value, least.get(name, 0))
        vars(self)["drop_last"] = bool(self.drop_last)
        as_transform(self.transform)
        as_integer("rank", self.rank, 0, self.world_size - 1)


class Window(NamedTuple):
    first: int  # the number of its first batch
    frames: int
    runs: Runs


class FramePlan:
    """One rank's epoch: what it reads, and which frames each batch gets."""

    def __init__(self, frames: Frames, options: FrameOptions) -> None:
        self.frames, self.options = frames, options
        # Up to `reads`, a plan knows only the frames that are not skipped.
        self._lengths, skip = frames.lengths, min(options.skip, MAX_VALUES)
        if (length := common_length(self._lengths)) is not None:
            self._total = max(length - skip, 0) * len(self._lengths)
            self._lengths = repeated(max(length - skip, 0), len(self._lengths))
        else:
            self._lengths = np.maximum(self._lengths - skip, 0) if skip else self._lengths
            self._total = int(self._lengths.sum())
        if skip and not self._total and frames.lengths.any():
            raise UsageError(f"skip={options.skip:,} leaves no frames, since no array has more.")
        self._own = self._total // options.world_size
        if options.drop_last:
            self._own -= self._own % options.batch_size
        self.batch_size = max(min(options.batch_size, self._own), 1)
        self._full, self._rest = divmod(self._own, self.batch_size)

    def __len__(self) -> int:
        return max(self._full + bool(self._rest) - self.options.start_batch, 0)

    @property
    def capacity(self) -> int:
        """The frames of the largest window, which is the last."""
        return self._frames_in(self._windows - 1)

    def windows(self) -> Iterator[Window]:
        """Yields the windows, starting with the one that holds `start_batch`."""
        if not len(self):
            return
        start = min(self.options.start_batch, self._full - 1)
        numbers = range(((start + 1) * self._windows - 1) // self._full, self._windows)
        first = self.options.rank * self._own + self._first_batch(numbers[0]) * self.batch_size
        each = self._order.windows(first, map(self._frames_in, numbers))
        for number, runs in zip(numbers, each, strict=True):
            yield Window(self._first_batch(number), self._frames_in(number), runs)

    def reads(self, window: Window) -> Iterator[Runs]:
        size = min(_READ_BYTES, self.options.buffer_bytes // 8) // self.frames.frame_bytes
        runs = window.runs._replace(starts=window.runs.starts + self.options.skip)
        ends, start = np.cumsum(runs.lengths), 0
        while start < len(ends):
            stop = int(ends.searchsorted((ends[start - 1] if start else 0) + size, "right"))
            stop = min(max(stop, start + 1), start + _READ_RUNS)
            yield runs.part(slice(start, stop))
            start = stop

    def deal(self, window: Window, slots: Array) -> Iterator[Array]:
        """Yields the buffer slots of each batch. `slots` has one for each frame, in reading order.

        Each array's frames are shuffled, and then all go to the batches round-robin, so that every
        batch gets its share of every array.
        """
        positions, _, lengths = window.runs
        owners = np.cumsum(np.diff(positions, prepend=positions[0]) > 0)
        mixed = slots.take(self._shuffled_within(owners.repeat(lengths), f"window {window.first}"))
        full, rest = divmod(window.frames, self.batch_size)
        for_short = np.arange(rest) * window.frames // max(rest, 1)
        short, mixed = mixed[for_short], np.delete(mixed, for_short) if rest else mixed
        # One order serves all full batches, each rotated by an amount of its own.
        order = np.argsort(self._bits(f"order {window.first}", self.batch_size))
        bits = self._bits(f"hands {window.first}", full)
        for batch in np.argsort(bits).tolist():
            yield np.roll(mixed[batch::full], int(bits[batch]) % self.batch_size).take(order)
        if rest:
            yield short[order[order < rest]]

    def entropy(self, number: int) -> int:
        """Returns a seed for the transform of a batch."""
        return int(self._bits(f"transform {number}", 1)[0])

    def _shuffled_within(self, groups: Array, purpose: str) -> Array:
        """Returns a random order that keeps each group together, the same under any sort."""
        group_bits = max(int(groups[-1]).bit_length(), 1)
        index_bits = np.uint64(len(groups).bit_length())
        keys = self._bits(purpose, len(groups))
        keys >>= np.uint64(group_bits) + index_bits
        keys <<= index_bits
        keys |= np.arange(len(groups), dtype=np.uint64)
        groups <<= 64 - group_bits
        keys |= groups.view(np.uint64)
        keys.sort()
        keys &= (np.uint64(1) << index_bits) - np.uint64(1)
        return keys.view(np.int64)

    def _bits(self, purpose: str, count: int) -> Array:
        options = self.options
        purpose = f"{purpose} of rank {options.rank}"
        return random_bits(purpose, options.seed, options.epoch, np.arange(count))

    @cached_property
    def _windows(self) -> int:
        """The number of windows. They are about equal, so the last batches are mixed as well."""
        size = self.options.buffer_bytes
        by_order = min(max(size // _ORDER_BYTES, _FREE_FRAMES), 2**_INDEX_BITS)
        frames = min(size // self.frames.frame_bytes, by_order)
        return -(-self._full // max((frames - self._rest) // self.batch_size, 1))

    @cached_property
    def _order(self) -> RunOrder:
        lengths, options, chunk = self._lengths, self.options, self.frames.chunk_frames
        is_even = common_length(lengths) is not None
        arrays = len(lengths) if is_even else int(sum(map(np.count_nonzero, blocks(lengths))))
        fitting = options.buffer_bytes * arrays // (self._total * self.frames.frame_bytes)
        wanted = min(max(fitting, _LEAST_ARRAYS), -(-self.batch_size // 4))
        shares = self._frames_in(0) / self._total, self.batch_size / self._total
        cuts = choose_cuts(lengths, Cuts(chunk, chunk, lead=options.skip % chunk), *shares, wanted)
        return RunOrder(lengths, cuts, options.seed, options.epoch)

    def _first_batch(self, window: int) -> int:
        return window * self._full // self._windows

    def _frames_in(self, window: int) -> int:
        batches = self._first_batch(window + 1) - self._first_batch(window)
        return batches * self.batch_size + (self._rest if window == self._windows - 1 else 0)
