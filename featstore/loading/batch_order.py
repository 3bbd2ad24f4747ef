"""One epoch of a `BatchSampler`: its arrays, their order, and their cuts into batches."""

import copy
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from featstore.errors import UsageError, warn
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.loading.lengths import blocks, common_length
from featstore.loading.shuffling import SortedPositions, random_bits
from featstore.runs import PAGE_IDS

_JITTER = 0.1  # Arrays whose lengths are within this share of each other can swap places.
_MAX_DRAWS = 2**31
# How many of the next arrays are searched for one that fills a batch's last gap.
_LOOKAHEAD, _FAR_LOOKAHEAD = 256, 4096
_RESHUFFLES = 8
_ROUNDING = 1 + 1e-6  # A sum of weights may fall short by rounding.
_WEIGHTS_ADVICE = (
    "A weight is how many times its array comes in an epoch, such as 0.5 or 3. For relative "
    "weights, give `weights * len(weights) / weights.sum()`."
)

Order = Array | SortedPositions | range


@dataclass(eq=False, repr=False)
class Batching:
    """The settings of a `BatchSampler` that decide an epoch's batches, besides the seed."""

    lengths: Array
    max_frames: int | None
    batch_size: int | None
    shuffle: bool
    bucketing: bool
    drop_last: bool
    padded: bool  # whether `max_frames` counts each array as long as the batch's longest
    groups: Array | None  # int64, numbered from 0 in the order of their first arrays
    weights: Array | None  # float64

    def check_sizes(self) -> None:
        """Refuses weights that give less than a batch, and warns of arrays that fit no batch."""
        lengths, most_frames = self.lengths, self.max_frames or np.inf
        if self.weights is not None:
            arrays = self.weights.sum() * _ROUNDING
            frames = self.weights @ np.maximum(lengths, 1) * _ROUNDING
            if arrays < min(self.batch_size or np.inf, len(lengths)) and frames < most_frames:
                raise UsageError(
                    f"the weights add up to {arrays:.3g}, so an epoch of these {len(lengths):,} "
                    f"arrays would be less than one batch. {_WEIGHTS_ADVICE}"
                )
        if self.drop_last and (count := self._count_in_small_groups()):
            warn(
                f"{count:,} arrays are in groups that are too small to fill a batch, so drop_last "
                "leaves them out of every epoch. Turn drop_last off, or use smaller batches."
            )
        longest = self.max_frames and (common_length(lengths) or lengths.max(initial=0))
        if longest and longest > most_frames:
            count = sum(int(np.count_nonzero(block > most_frames)) for block in blocks(lengths))
            warn(
                f"{count:,} arrays are longer than max_frames={most_frames:,} (the longest has "
                f"{longest:,} frames). Each gets a batch of its own."
            )

    def _count_in_small_groups(self) -> int:
        lengths, groups = self.lengths, self.groups
        if groups is None or not len(lengths):
            return 0
        times = np.ones(len(lengths)) if self.weights is None else np.ceil(self.weights)
        sizes = np.bincount(groups, times)
        is_small = sizes < (self.batch_size or np.inf)
        if self.max_frames:
            longest = np.ones(len(sizes), np.int64)
            np.maximum.at(longest, groups, lengths * (times > 0))
            real = np.bincount(groups, times * np.maximum(lengths, 1))
            is_small &= (sizes * longest if self.padded else real) + longest <= self.max_frames
        return int(np.count_nonzero(is_small[groups] & (times > 0)))


class Cuts(NamedTuple):
    """Batch n is `order[starts[n] : stops[n]]`."""

    order: Array
    starts: Array
    stops: Array


def cut(order: Array, lengths: Array, edges: Array, limits: Batching, lookahead: int = 0) -> Cuts:
    """Cuts an order into batches that are as full as their limits and groups allow.

    `edges` are the bounds of the groups. With a `lookahead`, a batch without padding also takes
    later arrays that fit, which changes `order` in place.
    """
    if limits.max_frames is None:
        size = limits.batch_size or 1
        counts = np.diff(edges) // size if limits.drop_last else -(-np.diff(edges) // size)
        groups = np.arange(len(counts)).repeat(counts)
        within = np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
        firsts = edges[groups] + size * within
        return Cuts(order, firsts, np.minimum(firsts + size, edges[groups + 1]))
    most, lengths = limits.batch_size or len(order) + 1, np.maximum(lengths[order], 1)
    starts, stops, window = [], [], 64
    for at, end in pairwise(edges.tolist()):
        while at < end:
            own = lengths[at : min(at + min(window, most), end)]
            if limits.padded:
                totals = np.maximum.accumulate(own) * np.arange(1, len(own) + 1)
            else:
                totals = own.cumsum()
            size = max(int(totals.searchsorted(limits.max_frames, "right")), 1)
            if size < window:
                stop, gap = at + size, limits.max_frames - int(totals[size - 1])
                while lookahead and gap > 0 and stop < min(end, at + most):
                    ahead = slice(stop, min(stop + lookahead, end))
                    if not (taken := _bring_forward(order[ahead], lengths[ahead], gap)):
                        break
                    stop, gap = stop + 1, gap - taken
                may_be_dropped = limits.drop_last and stop == end and stop - at < most
                if not (may_be_dropped and lengths[at:stop].max() <= gap):
                    starts.append(at)
                    stops.append(stop)
                at = stop
            window = 2 * size + 1
    return Cuts(order, np.array(starts, np.int64), np.array(stops, np.int64))


def _bring_forward(order: Array, lengths: Array, gap: int) -> int:
    """Moves the longest array that fits the gap to the front. Returns its length, or 0 for none."""
    fitting = lengths * (lengths <= gap)
    best = int(fitting.argmax())
    if length := int(fitting[best]):
        for values in (order, lengths):
            values[1 : best + 1], values[0] = values[:best], values[best]
    return length


def fit(cuts: Cuts, lengths: Array, edges: Array, limits: Batching, count: int) -> Cuts:
    """Cuts the same arrays into `count` batches, within the same limits.

    Sorting neighbours saves padding, and so batches. The wholly sorted order has the fewest, so it
    fits the count of any other epoch of the same arrays. That can fail only if `weights` or
    `drop_last` change the arrays between epochs, and then the smallest batches are dropped.
    """
    order, indices = cuts.order, np.arange(len(cuts.order))
    group_of, window = np.arange(len(edges) - 1).repeat(np.diff(edges)), 0
    while len(cuts.starts) > count and limits.max_frames and limits.padded and window < len(order):
        window = 4 * window or 2 * len(order) // len(cuts.starts) + 1
        tighter = order[np.lexsort((lengths[order], indices // window, group_of))]
        cuts = cut(tighter, lengths, edges, limits)
    if len(cuts.starts) > count:
        kept = np.sort(np.argsort(cuts.starts - cuts.stops, kind="stable")[:count])
        return Cuts(cuts.order, cuts.starts[kept], cuts.stops[kept])
    return cuts if limits.drop_last and not limits.max_frames else _split(cuts, count)


def cuts_for_ranks(starts: Array, stops: Array, ranks: int) -> list[int]:
    """Returns where to cut the last batches, so that the ranks can get equally many.

    It cuts within the last round if that has enough arrays, and otherwise reaches back no further
    than it must. It returns no cuts if all the batches together have too few.
    """
    count = len(starts)
    missing = -count % ranks
    spare = np.cumsum((stops - starts - 1)[::-1])
    reach = max(int(spare.searchsorted(missing)) + 1, count % ranks)
    if not missing or reach > count:
        return []
    tail = Cuts(np.empty(0, np.int64), starts[-reach:], stops[-reach:])
    return sorted(set(_split(tail, reach + missing).starts.tolist()) - set(tail.starts.tolist()))


def cut_list_for_ranks(batches: Sequence[Any], ranks: int) -> list[Any]:
    """Applies `cuts_for_ranks` to batches that are lists of positions."""
    sizes = np.array([len(batch) for batch in batches if len(batch)], np.int64)
    stops = np.cumsum(sizes)
    if len(sizes) < len(batches) or not (cuts := cuts_for_ranks(stops - sizes, stops, ranks)):
        return list(batches)
    return np.split(np.concatenate(batches), np.union1d(stops[:-1], cuts))


def _split(cuts: Cuts, count: int) -> Cuts:
    """Halves the batches that hold the most arrays, until there are `count`."""
    heap = list(zip((cuts.starts - cuts.stops).tolist(), cuts.starts.tolist(), strict=True))
    heapq.heapify(heap)
    while 0 < len(heap) < count and heap[0][0] < -1:
        negative_size, start = heapq.heappop(heap)
        half = -negative_size // 2
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative_size + half, start + half))
    negative_sizes, starts = np.array(heap, np.int64).reshape(-1, 2).T
    in_order = np.argsort(starts)
    return Cuts(cuts.order, starts[in_order], (starts - negative_sizes)[in_order])


def draw(weights: Array, seed: int, epoch: int) -> Array:
    """Returns an epoch's positions, ascending. A weight is rounded up or down to a count.

    The fractional parts are rounded by systematic sampling, in a random order. So the epoch's size
    is the sum of the weights, to within one.
    """
    times = weights.astype(np.int64)
    fractional = np.flatnonzero(weights != times)
    fractional = fractional[np.argsort(random_bits("weights", seed, epoch, fractional))]
    phase = random_bits("comb", seed, epoch, np.zeros(1))[0] / 2**64
    picks = np.floor(np.cumsum(weights[fractional] - times[fractional]) + phase)
    times[fractional] += np.diff(picks, prepend=0) > 0
    return np.arange(len(weights)).repeat(times)


def by_group(
    order: Array, groups: Array | None, rotates: bool, seed: int, epoch: int
) -> tuple[Array, Array]:
    """Returns the order with each group's arrays together, and the groups' edges in it.

    With `rotates`, each group starts at a random one of its arrays, and wraps around.
    """
    sizes = np.array([len(order)])
    if groups is not None:
        order, sizes = order[np.argsort(groups[order], kind="stable")], np.bincount(groups)
    sizes = sizes[sizes > 0]
    edges = np.concatenate([[0], np.cumsum(sizes)])
    if rotates:
        bits = random_bits("turns", seed, epoch, np.arange(len(sizes)))
        turn = (bits % sizes.astype(np.uint64)).astype(np.int64).repeat(sizes)
        firsts = edges[:-1].repeat(sizes)
        order = order[firsts + (np.arange(len(order)) - firsts + turn) % sizes.repeat(sizes)]
    return order, edges


def as_groups(given: ArrayLike, count: int) -> Array:
    try:
        labels = np.asarray(given)
    except ValueError:
        raise UsageError("the rows of groups differ in length. Give each array as many.") from None
    _check_count("groups", labels, count)
    if labels.dtype.kind == "O":
        numbers: dict[object, int] = {}
        rows = map(tuple, labels.reshape(count, -1).tolist()) if count else ()
        return np.array([numbers.setdefault(row, len(numbers)) for row in rows], "<i8")
    groups = np.zeros(count, np.int64)
    for column in labels.reshape(count, -1).T if count else ():
        distinct, own = np.unique(column, return_inverse=True)
        pairs = groups * len(distinct) + own
        _, firsts, groups = np.unique(pairs, return_index=True, return_inverse=True)
        groups = np.argsort(np.argsort(firsts))[groups]
    return groups.astype("<i8", copy=False)


def as_weights(given: ArrayLike, count: int) -> Array:
    try:
        weights = np.array(given, "<f8")
    except (TypeError, ValueError):
        raise UsageError("weights is a list of numbers, one for each array.") from None
    _check_count("weights", weights, count)
    if weights.ndim > 1:
        raise UsageError(f"weights has the shape {weights.shape}. Give one number for each array.")
    if len(bad := np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))):
        raise UsageError(
            f"the weight at position {bad[0]:,} is {weights[bad[0]]}. A weight is how many times "
            "its array comes in an epoch: 0 or more."
        )
    if count and not 1 - 1e-6 <= (total := weights.sum()) <= _MAX_DRAWS:
        raise UsageError(
            f"the weights add up to {total:.3g}, and an epoch holds from 1 to {_MAX_DRAWS:,} "
            f"arrays. {_WEIGHTS_ADVICE}"
        )
    return weights


def _check_count(name: str, values: Array, count: int) -> None:
    if not values.ndim or len(values) != count:
        entries = f"{len(values):,} entries" if values.ndim else "a single value"
        raise UsageError(f"{name} has {entries}, and lengths has {count:,}. Give one for each.")


class BatchOrder:
    """One epoch's batches, for all ranks. If they have one size, counting them shuffles nothing."""

    _starts: Array | range
    _stops: Array | range
    tail_cuts: tuple[int, ...] = ()  # where `evened_out` has cut, as indices into the arrays' order

    def __init__(self, limits: Batching, seed: int, epoch: int, count: int | None) -> None:
        """`count` is how many batches there should be."""
        self._seed, self._epoch = seed, epoch
        self._shuffle, self._bucketing = limits.shuffle, limits.bucketing
        lengths, groups = limits.lengths, limits.groups
        self._drawn = None if limits.weights is None else draw(limits.weights, seed, epoch)
        if self._drawn is not None:
            lengths, groups = lengths[self._drawn], None if groups is None else groups[self._drawn]
        self._lengths, self._length = lengths, common_length(lengths)
        # The last batch of a sorted order would drop the longest arrays from every epoch.
        rotates = limits.drop_last and limits.shuffle and limits.bucketing and self._length is None
        has_one_size = limits.max_frames is None or self._length is not None
        if has_one_size and groups is None and not rotates:
            size = limits.batch_size or len(lengths) + 1
            if limits.max_frames:
                size = min(size, max(limits.max_frames // (self._length or 1), 1))
            stop = len(lengths) - (len(lengths) % size if limits.drop_last else 0)
            self._starts, self._stops = range(0, stop, size), range(size, stop + size, size)
            if count in (None, len(self)):
                return
        fills = limits.shuffle and limits.max_frames and not limits.padded
        for tried, lookahead in _attempts(epoch) if fills else [(epoch, 0)]:
            arrays = _part(self._arrays_in(tried), 0, len(lengths))
            order, edges = by_group(arrays, groups, rotates, seed, tried)
            cuts = cut(order, lengths, edges, limits, lookahead)
            is_last = lookahead == _FAR_LOOKAHEAD and self._drawn is not None
            if count is None or len(cuts.starts) <= count or is_last:
                break
        self._arrays, self._starts, self._stops = (
            cuts if count is None else fit(cuts, lengths, edges, limits, count)
        )

    def __len__(self) -> int:
        return len(self._starts)

    def evened_out(self, earlier_cuts: Sequence[int], first: int, ranks: int) -> "BatchOrder":
        """Returns this unshuffled order, cut so that the batches from `first` make whole rounds."""
        order = self._with_cuts(earlier_cuts)
        if (len(order) - first) % ranks == 0:
            return order
        starts, stops = order._bounds()
        return order._with_cuts(cuts_for_ranks(starts[first:], stops[first:], ranks))

    def _with_cuts(self, indices: Sequence[int]) -> "BatchOrder":
        if not indices:
            return self
        order = copy.copy(self)
        vars(order).pop("_batches", None)
        order._starts, order._stops = (np.union1d(ends, indices) for ends in self._bounds())
        order.tail_cuts = (*self.tail_cuts, *indices)
        return order

    def _bounds(self) -> tuple[Array, Array]:
        stops = np.minimum(_part(self._stops, 0, len(self)), len(self._lengths))
        return _part(self._starts, 0, len(self)), stops

    def batches(self, numbers: range) -> Iterator[Array]:
        for first in range(0, len(numbers), PAGE_IDS):
            page = numbers[first : first + PAGE_IDS]
            for batch in _part(self._batches, page.start, page.stop)[:: page.step].tolist():
                items = _part(self._arrays, self._starts[batch], self._stops[batch])
                yield items if self._drawn is None else self._drawn[items]

    @cached_property
    def _batches(self) -> Order:
        return self._shuffled("batches", len(self), self._epoch)

    @cached_property
    def _arrays(self) -> Order:
        return self._arrays_in(self._epoch)

    def _arrays_in(self, epoch: int) -> Order:
        count = len(self._lengths)
        if not self._bucketing or (self._length is not None and not self._shuffle):
            return self._shuffled("arrays", count, epoch)
        if not self._shuffle:
            return np.argsort(self._lengths, kind="stable")
        if self._length is None:
            keys = _jittered(self._seed, epoch, np.maximum(self._lengths, 1), np.arange(count))
            return np.argsort(keys, kind="stable")
        length = max(self._length, 1)
        keys_of = partial(_jittered, self._seed, epoch, length)
        return SortedPositions(count, keys_of, length, length * (1 + _JITTER))

    def _shuffled(self, purpose: str, count: int, epoch: int) -> Order:
        if not self._shuffle:
            return range(count)
        return SortedPositions(count, partial(random_bits, purpose, self._seed, epoch), 0, 2.0**64)


def _attempts(epoch: int) -> Iterator[tuple[int, int]]:
    """Yields shuffles and lookaheads to try, until batches without padding are few enough.

    A framework fixes their count by measuring some earlier epoch, so the last attempts repeat those
    epochs. Only `weights` can defeat that, since they choose other arrays for each epoch.
    """
    yield epoch, _LOOKAHEAD
    yield from ((epoch + (turn << 32), _FAR_LOOKAHEAD) for turn in range(_RESHUFFLES))
    yield from ((earlier, _LOOKAHEAD) for earlier in range(epoch + 2))


def _jittered(seed: int, epoch: int, lengths: Array | int, positions: Array) -> Array:
    keys = random_bits("arrays", seed, epoch, positions) * (_JITTER / 2**64)
    keys += 1
    keys *= lengths
    return keys


def _part(order: Order, start: int, stop: int) -> Array:
    part = order[start:stop]
    return np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
