"""Random orders that depend only on their arguments, and not even on NumPy's version."""

from collections.abc import Callable, Iterator

import numpy as np

from featstore.format.blocks import hash_id
from featstore.format.layout import Array

_FEISTEL_ROUNDS = 4
# A bucket's number and an index within a block make 32 bits, which sort fastest.
_BUCKET_BITS, _BLOCK_BITS = 16, 16
_BUCKET_SIZE = 2**13


def random_bits(purpose: str, seed: int, epoch: int, positions: Array) -> Array:
    """Returns a different uint64 for each position, from the SplitMix64 generator."""
    bits = positions.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(hash_id(f"{purpose} {seed} {epoch}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def entropy_of(seed: int, epoch: int, positions: Array) -> int:
    """Returns a seed for a batch's transform, which depends on its items and not its number."""
    return hash_id(f"transform {seed} {epoch} ".encode() + positions.astype("<i8").tobytes())


def shuffled(purpose: str, seed: int, epoch: int, indices: Array, count: int) -> Array:
    """Returns these entries of a random permutation of `range(count)`, which is never stored.

    A Feistel network permutes a power of two. What lands past the end goes through it again.
    """
    width = max((count - 1).bit_length(), 2)
    low, high = width // 2, width - width // 2
    values = indices.astype(np.uint64)
    for turn in range(_FEISTEL_ROUNDS):
        right = values & np.uint64(2**low - 1)
        values >>= np.uint64(low)
        values ^= random_bits(f"{purpose} {turn}", seed, epoch, right) >> np.uint64(64 - high)
        values |= right << np.uint64(high)
    found = values.view(np.int64)
    if len(outside := np.flatnonzero(found >= count)):
        found[outside] = shuffled(purpose, seed, epoch, found[outside], count)
    return found


class SortedPositions:
    """Slices of `np.argsort(keys_of(np.arange(count)), kind="stable")`.

    It keeps no keys, and only four bytes for each position. The keys must be spread evenly from
    `low` to `high`. Positions are first dealt to buckets by their keys, and a bucket is sorted when
    a slice first reaches it.
    """

    def __init__(
        self, count: int, keys_of: Callable[[Array], Array], low: float, high: float
    ) -> None:
        self._count, self._keys_of, self._low = count, keys_of, low
        self._buckets = min(count // _BUCKET_SIZE + 1, 2**_BUCKET_BITS)
        self._scale = self._buckets / (high - low)
        sizes = np.zeros(self._buckets, np.int64)
        for _, buckets in self._blocks():
            sizes += np.bincount(buckets, minlength=self._buckets)
        self._edges = np.concatenate([[0], np.cumsum(sizes)])
        self._is_sorted = np.zeros(self._buckets, bool)
        self._positions = np.empty(count, np.uint32 if count <= 2**32 else np.int64)
        self._deal()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(self._count)
        first, last = self._edges.searchsorted((start, stop - 1), "right").tolist()
        for bucket in range(first - 1, last):
            if start < stop and not self._is_sorted[bucket]:
                positions = self._positions[self._edges[bucket] : self._edges[bucket + 1]]
                positions[:] = _sorted_by(positions, self._keys_of(positions))
                self._is_sorted[bucket] = True
        return self._positions[span].astype(np.int64)

    def _blocks(self) -> Iterator[tuple[int, Array]]:
        """Yields each block's start and its buckets. Rounding never reverses two keys."""
        for start in range(0, self._count, 2**_BLOCK_BITS):
            keys = self._keys_of(np.arange(start, min(start + 2**_BLOCK_BITS, self._count)))
            if keys.dtype == np.uint64:  # A signed integer becomes a float much faster.
                scaled = (keys >> np.uint64(1)).view(np.int64) * (2 * self._scale)
            else:
                scaled = (keys - self._low) * self._scale
            yield start, np.minimum(scaled.astype(np.int32), self._buckets - 1)

    def _deal(self) -> None:
        ends = self._edges[:-1].copy()
        for start, buckets in self._blocks():
            indices = np.arange(len(buckets), dtype=np.uint32)
            pairs = np.sort(buckets.view(np.uint32) << _BLOCK_BITS | indices)
            sizes = np.bincount(buckets, minlength=self._buckets)
            ends += sizes
            targets = (ends - np.cumsum(sizes)).take(pairs >> _BLOCK_BITS) + indices
            chosen = (pairs & 2**_BLOCK_BITS - 1).astype(self._positions.dtype, copy=False)
            self._positions[targets] = chosen + self._positions.dtype.type(start)


def _sorted_by(positions: Array, keys: Array) -> Array:
    order = np.argsort(keys)
    if not np.diff(keys[order]).all():  # Ties are rare, and a stable sort is slow.
        order = np.lexsort((positions, keys))
    return positions.take(order)
