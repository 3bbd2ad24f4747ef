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
from featstore.loading.batch_order import BatchOrder
from featstore.loading.lengths import blocks, common_length, repeated
from featstore.once import cached_property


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
        self._plan: tuple[tuple[int, int], BatchOrder] | None = None
        if self.max_frames and (count := _count_longer(self._lengths, self.max_frames)):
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
        return max(self._count() - self._start, 0)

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

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_plan": None}
        if (length := common_length(self._lengths)) is not None:
            state["_lengths"] = length, len(self._lengths)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _plan=None)  # Release 1's pickles hold a plan of another form.
        if isinstance(state["_lengths"], tuple):
            self._lengths = repeated(*state["_lengths"])

    # A loader that reads ahead takes batches from `_begin`, and calls `_advance` on delivery.

    def _begin(self, ids_checksum: int | None = None) -> Iterator[Array]:
        order = self._batches()
        rest = range(self.rank, self._count() * self.world_size, self.world_size)[self._start :]
        # Lengths alone cannot tell two orders of equally long arrays apart.
        is_other_store = ids_checksum is not None and self._ids_checksum not in (None, ids_checksum)
        if is_other_store and self._start and len(rest):
            raise UsageError(
                "the sampler's place is from a store with other ids, or with the same in another "
                "order, so it would repeat and skip arrays. Use set_epoch to start an epoch."
            )
        self._next, self._was_loaded, self._ids_checksum = self._start, False, ids_checksum
        self._start = self._start if len(rest) else 0
        return order.batches(rest)

    def _advance(self) -> None:
        self._next += 1
        if self._next == self._count():
            self._start = 0

    def _settings(self) -> dict[str, Any]:
        names = ("max_frames", "batch_size", "world_size", "shuffle", "bucketing")
        settings = {name: getattr(self, name) for name in names}
        return settings | {"lengths_checksum": self._lengths_checksum}

    @cached_property
    def _lengths_checksum(self) -> int:
        checksum = 0
        for block in blocks(self._lengths):
            checksum = crc32c(block.astype("<i8").tobytes(), checksum)
        return checksum

    def _count(self) -> int:
        """Each rank's batches in a whole epoch."""
        return len(self._batches()) // self.world_size

    def _batches(self) -> BatchOrder:
        if self._plan is None or self._plan[0] != (self.seed, self.epoch):
            self._plan = None  # Frees the old one first.
            order = BatchOrder(
                self._lengths,
                self.max_frames,
                self.batch_size,
                (self.seed, self.epoch) if self.shuffle else None,
                self.bucketing,
            )
            if 0 < len(order) < self.world_size:
                warnings.warn(
                    f"the epoch is empty: its {len(order)} batches are too few for "
                    f"{self.world_size} ranks. Use smaller batches.",
                    FeatstoreWarning,
                    stacklevel=2,
                )
            self._plan = (self.seed, self.epoch), order
        return self._plan[1]


def _as_lengths(lengths: ArrayLike) -> Array:
    array = np.asarray(lengths)
    is_list = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    length = common_length(array) if is_list else None
    if not is_list or (array.size and (array.min() if length is None else length) < 0):
        raise UsageError("lengths is a list of whole numbers, such as `store.lengths`.")
    if length is not None:
        return repeated(length, len(array))
    return array.astype(np.int64, copy=array.flags.writeable)


def _count_longer(lengths: Array, limit: int) -> int:
    if (length := common_length(lengths)) is not None:
        return len(lengths) * (length > limit)
    return int(np.count_nonzero(lengths > limit))
