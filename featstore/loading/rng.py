"""Random numbers that depend on nothing but their arguments, NumPy's version included."""

import numpy as np

from featstore.format.checksum import hash_id
from featstore.format.layout import Array


def random_bits(purpose: str, seed: int, epoch: int, positions: Array) -> Array:
    """A different uint64 for each position, from the SplitMix64 generator."""
    bits = positions.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(hash_id(f"{purpose} {seed} {epoch}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits


def entropy_of(seed: int, epoch: int, positions: Array) -> int:
    """Names a batch by what it holds, which is the same however a run came to it."""
    return hash_id(f"transform {seed} {epoch} ".encode() + positions.astype("<i8").tobytes())


def permutation(purpose: str, seed: int, epoch: int, count: int) -> Array:
    return np.argsort(random_bits(purpose, seed, epoch, np.arange(count)))
