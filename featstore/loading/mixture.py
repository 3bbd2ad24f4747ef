"""A sampler's `groups` and `weights`: which arrays an epoch holds, and which may share a batch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from featstore.errors import UsageError
from featstore.format.blocks import crc32c
from featstore.format.layout import Array
from featstore.loading.batch_cuts import Limits
from featstore.loading.rng import random_bits

_MAX_DRAWS = 2**31
_ROUNDING = 1 + 1e-6  # A sum of weights may fall short by rounding.
_WEIGHTS_ADVICE = (
    "A weight is how many times its array comes in an epoch, such as 0.5 or 3. For relative "
    "weights, give `weights * len(weights) / weights.sum()`."
)


class Mixture(NamedTuple):
    groups: Array | None = None  # int64, numbered from 0 in the order of their first arrays
    weights: Array | None = None  # float64

    @classmethod
    def of(cls, groups: ArrayLike | None, weights: ArrayLike | None, count: int) -> "Mixture":
        return cls(
            None if groups is None else _as_groups(groups, count),
            None if weights is None else _as_weights(weights, count),
        )

    def checksums(self) -> dict[str, int | None]:
        return {
            f"{name}_checksum": None if values is None else crc32c(values.tobytes())
            for name, values in self._asdict().items()
        }

    def check_fills_a_batch(self, lengths: Array, limits: Limits) -> None:
        """Refuses weights that shrink an epoch to less than one batch, as probabilities do."""
        if self.weights is None:
            return
        arrays = self.weights.sum() * _ROUNDING
        frames = self.weights @ np.maximum(lengths, 1) * _ROUNDING
        is_short = arrays < (limits.batch_size or np.inf) and frames < (limits.max_frames or np.inf)
        if is_short and arrays < len(lengths):
            raise UsageError(
                f"the weights add up to {arrays:.3g}, so an epoch of these {len(lengths):,} arrays "
                f"would be less than one batch. {_WEIGHTS_ADVICE}"
            )

    def count_in_small_groups(self, lengths: Array, limits: Limits) -> int:
        """The number of arrays whose group can never fill a batch."""
        if self.groups is None or not len(lengths):
            return 0
        times = np.ones(len(lengths)) if self.weights is None else self.weights
        sizes = np.bincount(self.groups, np.ceil(times))
        is_small = sizes < (limits.batch_size or np.inf)
        if limits.max_frames:
            longest = np.ones(len(sizes), np.int64)
            np.maximum.at(longest, self.groups, lengths * (times > 0))
            is_small &= (sizes + 1) * longest <= limits.max_frames
        return int(np.count_nonzero(is_small[self.groups] & (times > 0)))


def draw(weights: Array, seed: int, epoch: int) -> Array:
    """The positions of an epoch, ascending. Each comes its weight's times, rounded down or up.

    The fractions are laid end to end in a random order, and a comb with one tooth in each unit
    picks among them. So the epoch's size is the sum of the weights, to within one.
    """
    times = weights.astype(np.int64)
    partial = np.flatnonzero(weights != times)
    partial = partial[np.argsort(random_bits("weights", seed, epoch, partial))]
    phase = random_bits("comb", seed, epoch, np.zeros(1))[0] / 2**64
    teeth = np.floor(np.cumsum(weights[partial] - times[partial]) + phase)
    times[partial] += np.diff(teeth, prepend=0) > 0
    return np.arange(len(weights)).repeat(times)


def by_group(
    order: Array, groups: Array | None, turns: bool, seed: int, epoch: int
) -> tuple[Array, Array]:
    """The order with each group's arrays together, and the groups' edges in it.

    If it `turns`, each group starts at a random one of its arrays, and wraps around.
    """
    sizes = np.array([len(order)])
    if groups is not None:
        order, sizes = order[np.argsort(groups[order], kind="stable")], np.bincount(groups)
    sizes = sizes[sizes > 0]
    edges = np.concatenate([[0], np.cumsum(sizes)])
    if turns:
        bits = random_bits("turns", seed, epoch, np.arange(len(sizes)))
        turn = (bits % sizes.astype(np.uint64)).astype(np.int64).repeat(sizes)
        firsts = edges[:-1].repeat(sizes)
        order = order[firsts + (np.arange(len(order)) - firsts + turn) % sizes.repeat(sizes)]
    return order, edges


def _as_groups(given: ArrayLike, count: int) -> Array:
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


def _as_weights(given: ArrayLike, count: int) -> Array:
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
