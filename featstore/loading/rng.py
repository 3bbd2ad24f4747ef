"""Random numbers that depend on nothing but their arguments, NumPy's version included."""

import numpy as np

from featstore.format.blocks import hash_id
from featstore.format.layout import Array

_FEISTEL_ROUNDS = 4


def random_bits(purpose: str, seed: int, epoch: int, positions: Array) -> Array:
    """A different uint64 for each position, from the SplitMix64 generator."""
    bits = positions.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(hash_id(f"{purpose} {seed} {epoch}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def entropy_of(seed: int, epoch: int, positions: Array) -> int:
    """Names a batch by what it holds, which is the same however a run came to it."""
    return hash_id(f"transform {seed} {epoch} ".encode() + positions.astype("<i8").tobytes())


def shuffled(purpose: str, seed: int, epoch: int, places: Array, count: int) -> Array:
    """What stands at these places in a random order of `range(count)`, which is never stored.

    A Feistel network permutes a power of two. What lands past the end goes through it again.
    """
    width = max((count - 1).bit_length(), 2)
    low, high = width // 2, width - width // 2
    values = places.astype(np.uint64)
    for turn in range(_FEISTEL_ROUNDS):
        right = values & np.uint64(2**low - 1)
        values >>= np.uint64(low)
        values ^= random_bits(f"{purpose} {turn}", seed, epoch, right) >> np.uint64(64 - high)
        values |= right << np.uint64(high)
    found = values.view(np.int64)
    if len(outside := np.flatnonzero(found >= count)):
        found[outside] = shuffled(purpose, seed, epoch, found[outside], count)
    return found
