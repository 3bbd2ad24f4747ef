"""One rank's epoch of single frames: what it reads, and which frames each batch gets.

The epoch is cut into *windows*, each of which fits in the buffer and makes some whole batches.
A window depends on no other, so a resumed epoch reads just its own again.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from featstore.arguments import as_integer
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.loading.frame_order import RunOrder, Runs, choose_cuts
from featstore.loading.lengths import blocks, common_length
from featstore.loading.rng import random_bits
from featstore.loading.shares import DefaultWorldSize
from featstore.once import cached_property

DEFAULT_BUFFER_BYTES = 2**29
_READ_BYTES, _READ_RUNS = 2**23, 2**13  # at most, so that a read's values stay in the cache
_ORDER_BYTES = 64  # Shuffling takes nearly so much for a frame, which limits how many are held.
_FREE_FRAMES = 2**17  # but not below so many
_LEAST_ARRAYS = 8  # for a batch, even if none would fit in the buffer
_PLACE_BITS = 24  # for a frame's place in the sort that shuffles it

Columns = dict[str, Array]


class Frames(Protocol):
    """What an epoch of frames needs of a store."""

    @property
    def lengths(self) -> Array: ...

    @property
    def frame_bytes(self) -> int:
        """Of all fields, as they are stored."""

    @property
    def chunk_frames(self) -> int: ...

    @property
    def dtypes(self) -> Mapping[str, DType]:
        """Those of the batches."""

    def as_batch(self, columns: Columns) -> Any:
        """Returns the columns in the form that the loop gets."""

    def read(self, runs: Runs) -> Columns:
        """The runs end to end, each column in its dtype or in one that casts to it safely."""


@dataclass(frozen=True)
class FrameOptions:
    batch_size: int
    seed: int = 0
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    start_batch: int = 0
    buffer_bytes: int = DEFAULT_BUFFER_BYTES

    def __post_init__(self) -> None:
        """Takes each option as a user gives it."""
        least = {"batch_size": 1, "seed": -(2**64), "world_size": 1, "buffer_bytes": 1}
        for name, value in vars(self).items():
            if not isinstance(value, DefaultWorldSize):
                vars(self)[name] = as_integer(name, value, least.get(name, 0))
        as_integer("rank", self.rank, 0, self.world_size - 1)


class Window(NamedTuple):
    first: int  # the number of its first batch
    frames: int
    runs: Runs


class FramePlan:
    def __init__(self, frames: Frames, options: FrameOptions) -> None:
        self.frames, self.options = frames, options
        length = common_length(lengths := frames.lengths)
        self._total = int(lengths.sum()) if length is None else length * len(lengths)
        self._own = self._total // options.world_size
        self.batch_size = max(min(options.batch_size, self._own), 1)
        self._full, self._rest = divmod(self._own, self.batch_size)

    def __len__(self) -> int:
        return max(self._full + bool(self._rest) - self.options.start_batch, 0)

    @property
    def capacity(self) -> int:
        """The frames of the largest window, which is the last."""
        return self._frames_in(self._windows - 1)

    def windows(self) -> Iterator[Window]:
        """From the one that holds `start_batch` on."""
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
        ends, start = np.cumsum(window.runs.lengths), 0
        while start < len(ends):
            stop = int(ends.searchsorted((ends[start - 1] if start else 0) + size, "right"))
            stop = min(max(stop, start + 1), start + _READ_RUNS)
            yield window.runs.part(slice(start, stop))
            start = stop

    def deal(self, window: Window, cards: Array) -> Iterator[Array]:
        """For each of the window's batches, its `cards`, of which each frame that is read has one.

        Each array's frames are shuffled, and then all are dealt like cards, so that every batch
        gets its share of every array.
        """
        positions, _, lengths = window.runs
        owners = np.cumsum(np.diff(positions, prepend=positions[0]) > 0)
        deck = cards.take(self._shuffled_within(owners.repeat(lengths), f"window {window.first}"))
        full, rest = divmod(window.frames, self.batch_size)
        for_short = np.arange(rest) * window.frames // max(rest, 1)
        short, deck = deck[for_short], np.delete(deck, for_short) if rest else deck
        # One order serves all full batches, each cut at a place of its own.
        order = np.argsort(self._bits(f"order {window.first}", self.batch_size))
        bits = self._bits(f"hands {window.first}", full)
        for hand in np.argsort(bits).tolist():
            yield np.roll(deck[hand::full], int(bits[hand]) % self.batch_size).take(order)
        if rest:
            yield short[order[order < rest]]

    def _shuffled_within(self, groups: Array, purpose: str) -> Array:
        """The places in an order that keeps each group together, the same under any sort."""
        group_bits = max(int(groups[-1]).bit_length(), 1)
        place_bits = np.uint64(len(groups).bit_length())
        keys = self._bits(purpose, len(groups))
        keys >>= np.uint64(group_bits) + place_bits
        keys <<= place_bits
        keys |= np.arange(len(groups), dtype=np.uint64)
        groups <<= 64 - group_bits
        keys |= groups.view(np.uint64)
        keys.sort()
        keys &= (np.uint64(1) << place_bits) - np.uint64(1)
        return keys.view(np.int64)

    def _bits(self, purpose: str, count: int) -> Array:
        options = self.options
        purpose = f"{purpose} of rank {options.rank}"
        return random_bits(purpose, options.seed, options.epoch, np.arange(count))

    @cached_property
    def _windows(self) -> int:
        """They are about equal, so that the last batches are mixed as well as any."""
        size = self.options.buffer_bytes
        by_order = min(max(size // _ORDER_BYTES, _FREE_FRAMES), 2**_PLACE_BITS)
        frames = min(size // self.frames.frame_bytes, by_order)
        return -(-self._full // max((frames - self._rest) // self.batch_size, 1))

    @cached_property
    def _order(self) -> RunOrder:
        lengths, options = self.frames.lengths, self.options
        is_even = common_length(lengths) is not None
        arrays = len(lengths) if is_even else int(sum(map(np.count_nonzero, blocks(lengths))))
        fitting = options.buffer_bytes * arrays // (self._total * self.frames.frame_bytes)
        wanted = min(max(fitting, _LEAST_ARRAYS), -(-self.batch_size // 4))
        shares = self._frames_in(0) / self._total, self.batch_size / self._total
        cuts = choose_cuts(lengths, self.frames.chunk_frames, *shares, wanted)
        return RunOrder(lengths, cuts, options.seed, options.epoch)

    def _first_batch(self, window: int) -> int:
        return window * self._full // self._windows

    def _frames_in(self, window: int) -> int:
        batches = self._first_batch(window + 1) - self._first_batch(window)
        return batches * self.batch_size + self._rest * (window == self._windows - 1)
