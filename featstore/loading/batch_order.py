"""One epoch of a `BatchSampler`: the order of the arrays, its cuts, and the batches' order."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from featstore.format.layout import Array
from featstore.loading.batch_cuts import Cuts, Limits, cut, cuts_for_ranks, fit
from featstore.loading.lengths import common_length
from featstore.loading.mixture import Mixture, by_group, draw
from featstore.loading.rng import random_bits
from featstore.loading.sorted_positions import SortedPositions
from featstore.once import cached_property

_JITTER = 0.1  # Arrays whose lengths are within this share of each other can swap places.
_PAGE = 4096  # batches that are looked up at once

Order = Array | SortedPositions | range


class BatchOrder:
    """The batches of all ranks. Equal batches are counted without any shuffling."""

    tail_cuts: tuple[int, ...] = ()  # places in the order of the arrays

    def __init__(
        self,
        lengths: Array,
        limits: Limits,
        mixture: Mixture,
        chance: tuple[int, int],
        *,
        shuffle: bool,
        bucketing: bool,
        count: int | None = None,
    ) -> None:
        """`chance` is the seed and the epoch. `count` is how many batches there should be."""
        self._chance, self._shuffle, self._bucketing = chance, shuffle, bucketing
        groups = mixture.groups
        self._drawn = None if mixture.weights is None else draw(mixture.weights, *chance)
        if self._drawn is not None:
            lengths, groups = lengths[self._drawn], None if groups is None else groups[self._drawn]
        self._lengths, self._length = lengths, common_length(lengths)
        size = limits.common_size(self._length, len(lengths))
        # The last batch of a sorted order would drop the longest arrays from every epoch.
        turns = limits.drop_last and shuffle and bucketing and self._length is None
        self._starts: Array | range
        self._stops: Array | range
        if size and groups is None and not turns:
            stop = len(lengths) - len(lengths) % size * limits.drop_last
            self._starts, self._stops = range(0, stop, size), range(size, stop + size, size)
            if count in (None, len(self)):
                return
        order, edges = by_group(_part(self._arrays, 0, len(lengths)), groups, turns, *chance)
        cuts = Cuts(order, *cut(lengths[order], edges, limits))
        self._arrays, self._starts, self._stops = (
            cuts if count is None else fit(cuts, lengths, edges, limits, count)
        )

    def __len__(self) -> int:
        return len(self._starts)

    def evened_out(self, earlier_cuts: Sequence[int], first: int, ranks: int) -> "BatchOrder":
        """This unshuffled order, cut so that the batches from `first` on make whole rounds."""
        order = self._with_cuts(earlier_cuts)
        if (len(order) - first) % ranks == 0:
            return order
        starts, stops = order._bounds()
        return order._with_cuts(cuts_for_ranks(starts[first:], stops[first:], ranks))

    def _with_cuts(self, places: Sequence[int]) -> "BatchOrder":
        if not places:
            return self
        order = copy.copy(self)
        vars(order).pop("_batches", None)
        order._starts, order._stops = (np.union1d(ends, places) for ends in self._bounds())
        order.tail_cuts = (*self.tail_cuts, *places)
        return order

    def _bounds(self) -> tuple[Array, Array]:
        stops = np.minimum(_part(self._stops, 0, len(self)), len(self._lengths))
        return _part(self._starts, 0, len(self)), stops

    def batches(self, numbers: range) -> Iterator[Array]:
        for first in range(0, len(numbers), _PAGE):
            page = numbers[first : first + _PAGE]
            for batch in _part(self._batches, page.start, page.stop)[:: page.step].tolist():
                items = _part(self._arrays, self._starts[batch], self._stops[batch])
                yield items if self._drawn is None else self._drawn[items]

    @cached_property
    def _batches(self) -> Order:
        return self._shuffled("batches", len(self))

    @cached_property
    def _arrays(self) -> Order:
        count = len(self._lengths)
        if not self._bucketing or (self._length is not None and not self._shuffle):
            return self._shuffled("arrays", count)
        if not self._shuffle:
            return np.argsort(self._lengths, kind="stable")
        if self._length is None:
            keys = _jittered(*self._chance, np.maximum(self._lengths, 1), np.arange(count))
            return np.argsort(keys, kind="stable")
        length = max(self._length, 1)
        keys_of = partial(_jittered, *self._chance, length)
        return SortedPositions(count, keys_of, length, length * (1 + _JITTER))

    def _shuffled(self, purpose: str, count: int) -> Order:
        if not self._shuffle:
            return range(count)
        return SortedPositions(count, partial(random_bits, purpose, *self._chance), 0, 2.0**64)


def _jittered(seed: int, epoch: int, lengths: Array | int, positions: Array) -> Array:
    keys = random_bits("arrays", seed, epoch, positions) * (_JITTER / 2**64)
    keys += 1
    keys *= lengths
    return keys


def _part(order: Order, start: int, stop: int) -> Array:
    part = order[start:stop]
    return np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
