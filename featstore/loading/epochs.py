"""Turns a sampler's batches into requests, pass after pass, and follows what was delivered."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.errors import UsageError
from featstore.format.layout import Array
from featstore.loading.batch import Batch, BatchRequest, LoadOptions
from featstore.loading.rng import random_bits
from featstore.loading.sampler import BatchSampler

Sampler = BatchSampler | Iterable[Sequence[int]]

# The next epoch of each sampler that knows none, since a new loader may be made for every pass.
_next_epochs: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Arrays(Protocol):
    """What loading needs of a store."""

    @property
    def lengths(self) -> Array: ...

    @property
    def ids_checksum(self) -> int:
        """Of the ids, in their order."""

    @property
    def contents(self) -> int: ...

    def load(
        self, request: BatchRequest, options: LoadOptions, memory: Array | None = None
    ) -> Batch[Array]:
        """Into the bytes of `memory`, if they suffice."""


class EpochPlan:
    """Each `for` loop is one pass. A crop depends on the seed, the epoch and the position alone."""

    def __init__(self, arrays: Arrays, sampler: Sampler, options: LoadOptions) -> None:
        self.arrays, self.options = arrays, options
        self.sampler: Any = sampler
        self._epoch: int | None = None  # once it has been set

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        sampler, crop = self.sampler, self.options.crop
        contents, lengths = self.arrays.contents, self.arrays.lengths
        seed = getattr(sampler, "seed", 0) if self.options.seed is None else self.options.seed
        epoch = self._begin_epoch()
        if isinstance(sampler, BatchSampler):
            if len(sampler._lengths) != len(lengths):
                raise UsageError(
                    f"the sampler is for {len(sampler._lengths):,} arrays, and the store has "
                    f"{len(lengths):,}. Make it from this store's `lengths`."
                )
            sampler = sampler._begin(self.arrays.ids_checksum)
        for batch in sampler:
            positions = np.asarray(batch)
            if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
                raise UsageError("a sampler yields lists of positions in the store.")
            wrapped = as_positions(positions, len(lengths))
            frames = lengths[wrapped]
            longest, starts = int(frames.max(initial=0)), None
            if crop is not None:
                choices = np.maximum(frames - crop, 0).astype(np.uint64) + np.uint64(1)
                starts = (random_bits("crops", seed, epoch, positions) % choices).astype(np.int64)
            yield BatchRequest(wrapped, starts, min(longest, crop or longest), contents)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Tells the sampler, or the one that torch's batch sampler wraps, if it cares."""
        self._epoch = as_integer("epoch", epoch, 0)
        setters = (getattr(sampler, "set_epoch", None) for sampler in self._samplers())
        setter = next(filter(None, setters), None)
        if setter:
            setter(epoch) if start_batch is None else setter(epoch, start_batch)
        elif start_batch:
            raise UsageError("this sampler cannot skip batches. Use featstore.BatchSampler.")

    def note_delivery(self, batch: Batch[Any]) -> int:
        """Moves the sampler's state past the batch, and logs and counts what it lacks."""
        if isinstance(self.sampler, BatchSampler):
            self.sampler._advance()
        if batch.skipped:
            import logging

            for cause in batch.skipped.values():
                logging.getLogger("featstore").warning("Skipped: %s", cause)
        return len(batch.skipped)

    def _samplers(self) -> list[Any]:
        return [self.sampler, getattr(self.sampler, "sampler", None)]

    def _begin_epoch(self) -> int:
        for sampler in self._samplers():
            if (epoch := getattr(sampler, "epoch", None)) is not None:
                return int(epoch)
        if self._epoch is not None:
            return self._epoch
        epoch = 0
        with suppress(TypeError):  # A list is a fixed plan, and stays in epoch 0.
            epoch = _next_epochs.get(self.sampler, 0)
            _next_epochs[self.sampler] = epoch + 1
        return epoch
