"""`BatchSampler`: a global shuffle into batches, the same on every rank."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from featstore.arguments import as_integer
from featstore.errors import FeatstoreWarning, UsageError
from featstore.format.checksum import crc32c
from featstore.format.layout import Array
from featstore.loading.rng import permutation, random_bits

_JITTER = 0.1  # Arrays whose lengths are within this share of each other can swap places.


class BatchSampler:
    """Yields lists of positions in `lengths`. The batches depend only on the seed and the epoch.

    A batch holds at most `batch_size` arrays, and at most `max_frames` frames, padding counted.
    `bucketing` puts arrays of similar length together; it is on by default with `max_frames`.
    With `shuffle=False`, arrays come in order. Every rank gets the same number of batches, so up
    to `world_size - 1` are left out of an epoch.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_frames: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        bucketing: bool | None = None,
    ) -> None:
        self._lengths = _as_lengths(lengths)
        if max_frames is None and batch_size is None:
            raise UsageError("give max_frames, batch_size or both.")
        self.max_frames = None if max_frames is None else as_integer("max_frames", max_frames, 1)
        self.batch_size = None if batch_size is None else as_integer("batch_size", batch_size, 1)
        self.seed = as_integer("seed", seed, -(2**64))
        self.world_size = as_integer("world_size", world_size, 1)
        self.rank = as_integer("rank", rank, 0, self.world_size - 1)
        self.shuffle = bool(shuffle)
        is_default = self.shuffle and max_frames is not None
        self.bucketing = is_default if bucketing is None else bool(bucketing)
        self.epoch = 0
        self._start = self._next = 0  # the batch that a pass starts at, and the one due next
        self._was_loaded = False
        self._ids_checksum: int | None = None  # of the store that the place was counted in
        self._plan: tuple[tuple[int, int], Array, Array] | None = None
        if self.max_frames and (count := np.count_nonzero(self._lengths > self.max_frames)):
            warnings.warn(
                f"{count:,} arrays are longer than max_frames={self.max_frames:,} (the longest has "
                f"{self._lengths.max():,} frames). Each gets a batch of its own.",
                FeatstoreWarning,
                stacklevel=2,
            )

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Chooses the epoch, and how many of this rank's batches to skip: by default none.

        They are skipped until a pass has reached the epoch's end. Straight after
        `load_state_dict`, naming the loaded epoch again keeps the loaded place.
        """
        epoch = as_integer("epoch", epoch, 0)
        keeps_place = start_batch is None and self._was_loaded and epoch == self.epoch
        if not keeps_place:
            start = 0 if start_batch is None else as_integer("start_batch", start_batch, 0)
            self._start = self._next = start
            self._ids_checksum = None
        self.epoch, self._was_loaded = epoch, False

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands, as plain JSON values. It is the same on every rank.

        Under `store.batches` and `featstore.torch.loader` it counts the batches that the loop has
        received, not those read ahead.
        """
        place = {"epoch": self.epoch, "batch": self._next, "ids_checksum": self._ids_checksum}
        return {"seed": self.seed, **place, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise UsageError(
                    f"the state is from a sampler whose {name} was {state.get(name)!r}, not "
                    f"{value!r}, so its batches were others. Use set_epoch to start an epoch."
                )
        self.set_epoch(state["epoch"], state["batch"])
        self.seed, self._was_loaded = state["seed"], True
        self._ids_checksum = state.get("ids_checksum")

    def __len__(self) -> int:
        """The number of batches that a pass gives."""
        return max(len(self._batches()[1]) - self._start, 0)

    def __iter__(self) -> Iterator[list[int]]:
        for positions in self._begin():
            self._advance()
            yield positions.tolist()

    def __repr__(self) -> str:
        limits = (f"{name}={getattr(self, name)}" for name in ("max_frames", "batch_size"))
        return (
            f"<BatchSampler of {len(self._lengths):,} arrays: {', '.join(limits)}, "
            f"seed={self.seed}, epoch {self.epoch}, rank {self.rank} of {self.world_size}>"
        )

    # A loader that reads ahead takes batches from `_begin`, and calls `_advance` on delivery.

    def _begin(self, ids_checksum: int | None = None) -> Iterator[Array]:
        order, spans = self._batches()
        rest = spans[self._start :]
        # Lengths alone cannot tell two orders of equally long arrays apart.
        is_other_store = ids_checksum is not None and self._ids_checksum not in (None, ids_checksum)
        if is_other_store and self._start and len(rest):
            raise UsageError(
                "the sampler's place is from a store with other ids, or with the same in another "
                "order, so it would repeat and skip arrays. Use set_epoch to start an epoch."
            )
        self._next, self._was_loaded, self._ids_checksum = self._start, False, ids_checksum
        self._start = self._start if len(rest) else 0
        return (order[start:stop] for start, stop in rest)

    def _advance(self) -> None:
        self._next += 1
        if self._next == len(self._batches()[1]):
            self._start = 0

    def _settings(self) -> dict[str, Any]:
        names = ("max_frames", "batch_size", "world_size", "shuffle", "bucketing")
        checksum = crc32c(self._lengths.astype("<i8", copy=False).tobytes())
        return {name: getattr(self, name) for name in names} | {"lengths_checksum": checksum}

    def _batches(self) -> tuple[Array, Array]:
        """The epoch's order of positions, and where in it this rank's batches start and stop."""
        if self._plan is None or self._plan[0] != (self.seed, self.epoch):
            self._plan = None  # Frees the old one first.
            order = self._order()
            ends = self._cut(order)
            spans = np.stack([np.concatenate([[0], ends])[:-1], ends], axis=1)
            if self.shuffle:
                spans = spans[permutation("batches", self.seed, self.epoch, len(spans))]
            usable = len(spans) - len(spans) % self.world_size
            if len(spans) and not usable:
                warnings.warn(
                    f"the epoch is empty: its {len(spans)} batches are too few for "
                    f"{self.world_size} ranks. Use smaller batches.",
                    FeatstoreWarning,
                    stacklevel=2,
                )
            self._plan = (self.seed, self.epoch), order, spans[self.rank : usable : self.world_size]
        return self._plan[1:]

    def _order(self) -> Array:
        count = len(self._lengths)
        if not self.shuffle:
            return np.argsort(self._lengths, kind="stable") if self.bucketing else np.arange(count)
        if not self.bucketing:
            return permutation("arrays", self.seed, self.epoch, count)
        keys = random_bits("arrays", self.seed, self.epoch, np.arange(count)) * (_JITTER / 2**64)
        keys += 1
        keys *= np.maximum(self._lengths, 1)
        return np.argsort(keys, kind="stable")

    def _cut(self, order: Array) -> Array:
        """Where each batch ends: as late as the limits allow."""
        count, most = len(order), self.batch_size or len(order)
        if self.max_frames is None:
            return np.minimum(np.arange(most, count + most, most), count)
        ends, at, window = [], 0, 64
        while at < count:
            lengths = np.maximum(self._lengths[order[at : at + min(window, most)]], 1)
            padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
            size = max(int(padded.searchsorted(self.max_frames, "right")), 1)
            if size < window:
                at += size
                ends.append(at)
            window = 2 * size + 1
        return np.array(ends, np.int64)


def _as_lengths(lengths: ArrayLike) -> Array:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise UsageError("lengths is a list of whole numbers, such as `store.lengths`.")
    return array.astype(np.int64, copy=array.flags.writeable)
