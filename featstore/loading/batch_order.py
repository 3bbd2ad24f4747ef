"""One epoch of a `BatchSampler`: the order of the arrays, its cuts, and the batches' order."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from featstore.format.layout import Array
from featstore.loading.lengths import common_length
from featstore.loading.rng import random_bits
from featstore.loading.sorted_positions import SortedPositions
from featstore.once import cached_property

_JITTER = 0.1  # Arrays whose lengths are within this share of each other can swap places.
_PAGE = 4096  # batches that are looked up at once

Order = Array | SortedPositions | range


class BatchOrder:
    """The batches of all ranks. Equal batches are counted without any shuffling."""

    def __init__(
        self,
        lengths: Array,
        max_frames: int | None,
        batch_size: int | None,
        seed_and_epoch: tuple[int, int] | None,
        bucketing: bool,
    ) -> None:
        """Without a seed and an epoch, nothing is shuffled."""
        self._lengths, self._chance, self._bucketing = lengths, seed_and_epoch, bucketing
        self._length = common_length(lengths)
        most = batch_size or max(len(lengths), 1)
        self._starts: Array | range
        if max_frames is None:
            self._starts = range(0, len(lengths) + most, most)
        elif self._length is not None:
            most = min(most, max(max_frames // max(self._length, 1), 1))
            self._starts = range(0, len(lengths) + most, most)
        else:
            self._starts = self._cut(max_frames, most)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def batches(self, numbers: range) -> Iterator[Array]:
        for first in range(0, len(numbers), _PAGE):
            page = numbers[first : first + _PAGE]
            for batch in _part(self._batches, page.start, page.stop)[:: page.step].tolist():
                yield _part(self._arrays, self._starts[batch], self._starts[batch + 1])

    @cached_property
    def _batches(self) -> Order:
        return self._shuffled("batches", len(self))

    @cached_property
    def _arrays(self) -> Order:
        count = len(self._lengths)
        if not self._bucketing or (self._length is not None and not self._chance):
            return self._shuffled("arrays", count)
        if not self._chance:
            return np.argsort(self._lengths, kind="stable")
        if self._length is None:
            keys = _jittered(*self._chance, np.maximum(self._lengths, 1), np.arange(count))
            return np.argsort(keys, kind="stable")
        length = max(self._length, 1)
        keys_of = partial(_jittered, *self._chance, length)
        return SortedPositions(count, keys_of, length, length * (1 + _JITTER))

    def _shuffled(self, purpose: str, count: int) -> Order:
        if not self._chance:
            return range(count)
        return SortedPositions(count, partial(random_bits, purpose, *self._chance), 0, 2.0**64)

    def _cut(self, max_frames: int, most: int) -> Array:
        """Each batch ends as late as the limits allow."""
        starts, window = [0], 64
        while (at := starts[-1]) < len(self._lengths):
            lengths = np.maximum(self._lengths[_part(self._arrays, at, at + min(window, most))], 1)
            padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
            size = max(int(padded.searchsorted(max_frames, "right")), 1)
            if size < window:
                starts.append(at + size)
            window = 2 * size + 1
        return np.array(starts, np.int64)


def _jittered(seed: int, epoch: int, lengths: Array | int, positions: Array) -> Array:
    keys = random_bits("arrays", seed, epoch, positions) * (_JITTER / 2**64)
    keys += 1
    keys *= lengths
    return keys


def _part(order: Order, start: int, stop: int) -> Array:
    part = order[start:stop]
    return np.arange(part.start, part.stop) if isinstance(part, range) else part
