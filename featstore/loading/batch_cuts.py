"""Cuts an order of arrays into batches, and into a given number of them."""

import heapq
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.format.layout import Array


class Limits(NamedTuple):
    max_frames: int | None
    batch_size: int | None
    drop_last: bool

    def common_size(self, length: int | None, count: int) -> int | None:
        """That of every full batch, if they have one. `length` is the one that all arrays have."""
        most = self.batch_size or count + 1
        if self.max_frames is None:
            return most
        return None if length is None else min(most, max(self.max_frames // max(length, 1), 1))


class Cuts(NamedTuple):
    """Batch n is `order[starts[n] : stops[n]]`."""

    order: Array
    starts: Array
    stops: Array


def cut(lengths: Array, edges: Array, limits: Limits) -> tuple[Array, Array]:
    """Each batch ends as late as the limits and its group allow. `edges` bound the groups."""
    if limits.max_frames is None:
        size = limits.batch_size or 1
        counts = (np.diff(edges) + (size - 1) * (not limits.drop_last)) // size
        groups = np.arange(len(counts)).repeat(counts)
        within = np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
        firsts = edges[groups] + size * within
        return firsts, np.minimum(firsts + size, edges[groups + 1])
    most = limits.batch_size or len(lengths) + 1
    starts, stops, window = [], [], 64
    for at, end in pairwise(edges.tolist()):
        while at < end:
            own = np.maximum(lengths[at : min(at + min(window, most), end)], 1)
            longest = np.maximum.accumulate(own)
            padded = longest * np.arange(1, len(own) + 1)
            size = max(int(padded.searchsorted(limits.max_frames, "right")), 1)
            if size < window:
                has_room = size < most and (size + 1) * longest[size - 1] <= limits.max_frames
                if not (limits.drop_last and at + size == end and has_room):
                    starts.append(at)
                    stops.append(at + size)
                at += size
            window = 2 * size + 1
    return np.array(starts, np.int64), np.array(stops, np.int64)


def fit(cuts: Cuts, lengths: Array, edges: Array, limits: Limits, count: int) -> Cuts:
    """The same arrays in `count` batches, within the same limits.

    Sorting neighbours saves padding, and so batches. The wholly sorted order has the fewest, so it
    fits the count of any other epoch of the same arrays. Only where `weights` or `drop_last`
    change the arrays between epochs can that fail, and then the smallest batches go.
    """
    order, places = cuts.order, np.arange(len(cuts.order))
    group_of, window = np.arange(len(edges) - 1).repeat(np.diff(edges)), 0
    while len(cuts.starts) > count and limits.max_frames and window < len(order):
        window = 4 * window or 2 * len(order) // len(cuts.starts) + 1
        tighter = order[np.lexsort((lengths[order], places // window, group_of))]
        cuts = Cuts(tighter, *cut(lengths[tighter], edges, limits))
    if len(cuts.starts) > count:
        kept = np.sort(np.argsort(cuts.starts - cuts.stops, kind="stable")[:count])
        return Cuts(cuts.order, cuts.starts[kept], cuts.stops[kept])
    return cuts if limits.drop_last and not limits.max_frames else _split(cuts, count)


def cuts_for_ranks(starts: Array, stops: Array, ranks: int) -> list[int]:
    """Where to cut the last batches, so that the ranks can get equally many.

    It cuts within the last round if that has enough arrays, and otherwise reaches back no further
    than it must. It gives no cuts if all the batches together have too few.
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
    """The batches, given as lists of positions, with the last ones cut by `cuts_for_ranks`."""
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
