"""Turns a sampler's batches into requests, pass after pass, and follows what was delivered."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.errors import UsageError
from featstore.format.layout import Array
from featstore.loading.batch import BatchRequest, Loaded, LoadOptions
from featstore.loading.progress import Progress
from featstore.loading.rng import entropy_of, random_bits
from featstore.loading.sampler import BatchSampler
from featstore.loading.shares import Share
from featstore.native.kernel import Memory

Sampler = BatchSampler | Iterable[Sequence[int] | Array]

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

    def check(self, options: LoadOptions) -> None:
        """Refuses options that do not suit the store."""

    def measure(self, positions: Array, options: LoadOptions) -> tuple[int, Array | None]:
        """The batch's frames, and with a crop, at how many places each item's can start."""

    def load(self, request: BatchRequest, options: LoadOptions, memory: Memory | None) -> Loaded:
        """`memory` is asked for each array of the batch."""


def load_batch(
    arrays: Arrays, request: BatchRequest, options: LoadOptions, memory: Memory | None = None
) -> Loaded:
    loaded = arrays.load(request, options, memory)
    if options.transform is None:
        return loaded
    if (batch := options.transform(loaded.batch, np.random.default_rng(request.entropy))) is None:
        raise UsageError("transform returned None. It must return the batch.")
    return loaded._replace(batch=batch)


class EpochPlan:
    """Each `for` loop is one pass. A crop depends on the seed, the epoch and the position alone.

    A `share` is what a training framework wants of the sampler's batches.
    """

    def __init__(self, arrays: Arrays, sampler: Sampler, options: LoadOptions) -> None:
        arrays.check(options)
        self.arrays, self.options = arrays, options
        self.sampler: Any = sampler
        self._epoch: int | None = None  # once it has been set

    def __len__(self) -> int:
        return self.length(None)

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.requests(None)

    def length(self, share: Share | None) -> int:
        if isinstance(self.sampler, BatchSampler):
            return self.sampler._length(self.sampler._share(share))
        count = len(self.sampler)
        return len(share.numbers(0, count)) if share and self.world_size() == 1 else count

    def world_size(self) -> int:
        """Among how many ranks the sampler itself divides the epoch."""
        names = "world_size", "num_replicas"
        return max(getattr(one, name, None) or 1 for one in self._samplers() for name in names)

    def requests(self, share: Share | None) -> Iterator[BatchRequest]:
        sampler = self.sampler
        contents, lengths = self.arrays.contents, self.arrays.lengths
        seed = getattr(sampler, "seed", 0) if self.options.seed is None else self.options.seed
        batches, epoch = self._begin(share)
        has_repeats = isinstance(sampler, BatchSampler) and sampler._mixture.weights is not None
        for number, batch in batches:
            positions = np.asarray(batch)
            if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
                raise UsageError("a sampler yields lists of positions in the store.")
            wrapped = as_positions(positions, len(lengths))
            longest, choices = self.arrays.measure(wrapped, self.options)
            starts = None
            if choices is not None:
                # Each of an array's repeats gets a crop of its own.
                places = (number << 32) + np.arange(len(positions)) if has_repeats else positions
                bits = random_bits("crops", seed, epoch, places)
                starts = (bits % np.maximum(choices, 1).astype(np.uint64)).astype(np.int64)
                starts[choices == 0] = -1
            entropy = entropy_of(seed, epoch, wrapped) if self.options.transform else 0
            yield BatchRequest(wrapped, starts, longest, contents, entropy, number)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Tells the sampler, or the one that torch's batch sampler wraps, if it cares."""
        self._epoch = as_integer("epoch", epoch, 0)
        setters = (getattr(sampler, "set_epoch", None) for sampler in self._samplers())
        setter = next(filter(None, setters), None)
        if setter:
            setter(epoch) if start_batch is None else setter(epoch, start_batch)
        elif start_batch:
            raise UsageError("this sampler cannot skip batches. Use featstore.BatchSampler.")

    def follow(self, epoch: int, share: Share | None) -> None:
        """`set_epoch`, as called by a framework."""
        if isinstance(self.sampler, BatchSampler):
            self.sampler._follow(epoch, self.sampler._share(share))
        else:
            self.set_epoch(epoch)

    def progress(self) -> Progress | None:
        return self.sampler._progress if isinstance(self.sampler, BatchSampler) else None

    def note_delivery(
        self, skipped: dict[str, str], share: Share | None = None, number: int | None = None
    ) -> int:
        """Moves the sampler's state past the batch, and logs and counts what it lacks."""
        if isinstance(self.sampler, BatchSampler):
            self.sampler._advance(self.sampler._share(share), number)
        if skipped:
            import logging

            for cause in skipped.values():
                logging.getLogger("featstore").warning("Skipped: %s", cause)
        return len(skipped)

    def _begin(self, share: Share | None) -> tuple[Iterator[tuple[int, Any]], int]:
        """The numbered batches, and their epoch."""
        sampler = self.sampler
        if isinstance(sampler, BatchSampler):
            if len(sampler._lengths) != (count := len(self.arrays.lengths)):
                raise UsageError(
                    f"the sampler is for {len(sampler._lengths):,} arrays, and the store has "
                    f"{count:,}. Make it from this store's `lengths`."
                )
            return sampler._begin(sampler._share(share), self.arrays.ids_checksum), sampler.epoch
        epoch = self._begin_epoch()
        if share and share.ranks > 1 and self.world_size() == 1:
            own = share.numbers(0, len(sampler))
            return islice(enumerate(sampler), own.start, own.stop, own.step), epoch
        return enumerate(sampler), epoch

    def _samplers(self) -> list[Any]:
        if isinstance(self.sampler, BatchSampler):
            return [self.sampler]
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
