"""The order in which an epoch of single frames reads its runs.

A *run* is a stretch of one array's frames. The arrays are shuffled, and their runs numbered. The
epoch steps through those numbers by the golden ratio, so any part of it takes evenly spaced ones.
It thus meets about as many different arrays as it can.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featstore.format.layout import Array
from featstore.loading.lengths import BLOCK, blocks, common_length
from featstore.loading.rng import random_bits, shuffled

_PARTS = 16  # A count of runs is kept in these parts of one, so that only some arrays are cut.
_SAMPLE = 2**14  # lengths that stand for all
_MOST_RUNS = 8  # of one array in a window. More would only decode its chunks more often.
# With so many of an array's runs expected in a window, it has at least this chance of one.
_EXPECTED, _CHANCE = (0, 0.44, 1, 2), (0, 0.44, 0.85, 1)


class Runs(NamedTuple):
    positions: Array
    starts: Array
    lengths: Array

    def part(self, chosen: Array | slice) -> "Runs":
        return Runs(*(column[chosen] for column in self))


class Cuts(NamedTuple):
    """Arrays are cut at their chunks, or where those are too few, into runs of about `frames`."""

    chunk_frames: int
    frames: int
    most_runs: int = 0  # of an array, unless it has more chunks

    def parts(self, lengths: Array) -> Array:
        """Each array's number of runs, in `_PARTS`."""
        finer = np.minimum(lengths * _PARTS // self.frames, self.most_runs * _PARTS)
        parts: Array = np.maximum(-(-lengths // self.chunk_frames) * _PARTS, finer)
        return parts

    def start(self, lengths: Array, counts: Array, numbers: Array) -> Array:
        """Where each array's run of that number starts."""
        starts: Array = np.minimum(numbers * self.chunk_frames, lengths)
        if not self.most_runs:
            return starts
        chunks = -(-lengths // self.chunk_frames)
        even = numbers * (lengths // counts) + np.minimum(numbers, lengths % counts)
        return np.where(counts == chunks, starts, even).astype(np.int64, copy=False)


def choose_cuts(
    lengths: Array, chunk_frames: int, window_share: float, batch_share: float, arrays: int
) -> Cuts:
    """The longest runs with which a batch draws on so many `arrays`, or on as many as it can.

    The shares are those that a window and a batch have of all frames.
    """
    cuts = Cuts(chunk_frames, chunk_frames)
    if window_share >= 1:
        return cuts
    size = min(len(lengths), _SAMPLE)
    sample = lengths[shuffled("lengths", 0, 0, np.arange(size), len(lengths))]

    def drawn_on(cuts: Cuts) -> float:
        in_window = np.interp(cuts.parts(sample) * (window_share / _PARTS), _EXPECTED, _CHANCE)
        return float(np.minimum(in_window, sample * batch_share).mean()) * len(lengths)

    finest = Cuts(chunk_frames, 1, math.ceil(_MOST_RUNS / window_share))
    # Windows differ by chance, by about the square root.
    wanted = min(arrays + 4 * math.sqrt(arrays), drawn_on(finest) * (1 - 1e-9))
    while drawn_on(cuts) < wanted:
        cuts = finest._replace(frames=cuts.frames * 15 // 16)
    return cuts


class RunOrder:
    """It keeps nothing for each array, but for 8 bytes if they differ in length and are cut."""

    def __init__(self, lengths: Array, cuts: Cuts, seed: int, epoch: int) -> None:
        self._lengths, self._cuts, self._chance = lengths, cuts, (seed, epoch)
        self._length = common_length(lengths)
        longest = np.array([lengths.max() if self._length is None else self._length])
        self._most_parts = int(cuts.parts(longest)[0])
        self._firsts: Array | None = None  # the number of each shuffled array's first run
        if self._length is None and self._most_parts > _PARTS:
            self._firsts = self._count_runs()

    def windows(self, first: int, sizes: Iterator[int]) -> Iterator[Runs]:
        """From the epoch's frame `first` on, the runs of so many frames, in the store's order."""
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
        place, first = divmod(first, self._length) if self._length else (0, first)
        whole = (
            Runs(positions, np.zeros_like(positions), self._lengths[positions])
            for positions in self._shuffled_from(place)
        )
        return _skipping(whole, first)

    def _runs(self, first: int) -> Iterator[Runs]:
        count = int(self._first_runs(np.array([len(self._lengths)]))[0])
        offset = int(random_bits("runs", *self._chance, np.arange(1))[0])
        return _skipping(map(self._numbered, _golden_order(count, offset)), first)

    def _numbered(self, numbers: Array) -> Runs:
        if self._firsts is None:
            places = (numbers * _PARTS + _PARTS - 1) // self._most_parts
        else:
            places = self._firsts.searchsorted(numbers, "right") - 1
        firsts = self._first_runs(places)
        counts, numbers = self._first_runs(places + 1) - firsts, numbers - firsts
        positions = self._shuffled(places)
        lengths = self._lengths[positions]
        starts = self._cuts.start(lengths, counts, numbers)
        return Runs(positions, starts, self._cuts.start(lengths, counts, numbers + 1) - starts)

    def _first_runs(self, places: Array) -> Array:
        return places * self._most_parts // _PARTS if self._firsts is None else self._firsts[places]

    def _count_runs(self) -> Array:
        firsts = np.zeros(len(self._lengths) + 1, np.int64)
        for block, positions in zip(blocks(firsts[1:]), self._shuffled_from(0), strict=True):
            block[:] = self._cuts.parts(self._lengths[positions])
        np.cumsum(firsts, out=firsts)
        firsts //= _PARTS
        return firsts

    def _shuffled_from(self, place: int) -> Iterator[Array]:
        count = len(self._lengths)
        for start in range(place, count, BLOCK):
            yield self._shuffled(np.arange(start, min(start + BLOCK, count)))

    def _shuffled(self, places: Array) -> Array:
        return shuffled("frames", *self._chance, places, len(self._lengths))


def _golden_order(count: int, offset: int) -> Iterator[Array]:
    """Each number below `count` once. Neighbouring Fibonacci numbers share no factor."""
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
