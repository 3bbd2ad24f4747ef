"""Gives new random numbers to an array or a batch that comes again within a pass.

A crop's random key is normally its array's position, and a transform's is the batch's positions.
For a repeat, the place in the epoch is used too.
"""

from typing import NamedTuple

import numpy as np

from featstore.format.layout import Array

_ABOVE_POSITIONS = 2**62


class RandomKeys(NamedTuple):
    crops: Array
    is_repeated_batch: bool


class WeightedRepeats:
    """For a `BatchSampler`, which repeats arrays only by their weights.

    It remembers nothing, so the keys are the same after a resume.
    """

    def __init__(self, weights: Array | None) -> None:
        self._weights = weights

    def keys(self, number: int, positions: Array) -> RandomKeys:
        if self._weights is None:
            return RandomKeys(positions, False)
        is_one_array = (positions == positions[0]).all()
        may_recur = bool(is_one_array and self._weights[positions[0]] > 1)
        return RandomKeys(_places(number, positions), may_recur)


class ObservedRepeats:
    """For any other sampler. It keeps a byte for each array, from a pass's second batch on."""

    def __init__(self, count: int, *, has_crops: bool, may_come_elsewhere: bool) -> None:
        """Arrays that `may_come_elsewhere`, on other ranks, all count as repeats."""
        self._count, self._has_crops = count, has_crops
        self._may_come_elsewhere = may_come_elsewhere
        self._seen: Array | None = None
        self._latest: Array | None = None

    def keys(self, number: int, positions: Array) -> RandomKeys:
        positions = positions.astype(np.int64)
        is_repeat = self._came_earlier(positions) | self._may_come_elsewhere
        is_repeated_batch = bool(is_repeat.all())
        if self._has_crops and len(set(positions.tolist())) < len(positions):
            firsts = np.unique(positions, return_index=True)[1]
            is_repeat[np.delete(np.arange(len(positions)), firsts)] = True
        if is_repeat.any():
            places = _ABOVE_POSITIONS + _places(number, positions)
            positions = np.where(is_repeat, places, positions)
        return RandomKeys(positions, is_repeated_batch)

    def _came_earlier(self, positions: Array) -> Array:
        latest, self._latest = self._latest, positions
        if latest is None:
            return np.zeros(len(positions), bool)
        if self._seen is None:
            self._seen = np.zeros(self._count, bool)
        self._seen[latest] = True
        came: Array = self._seen[positions]
        return came


def _places(number: int, positions: Array) -> Array:
    return (number << 32) + np.arange(len(positions))
