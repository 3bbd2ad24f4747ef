"""Turns a sampler's batches into requests, pass after pass, and follows what was delivered."""

import copy
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol, cast

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.errors import FeatstoreWarning, UsageError
from featstore.format.layout import Array
from featstore.loading.batch import BatchRequest, Loaded, LoadOptions
from featstore.loading.batch_cuts import cut_list_for_ranks
from featstore.loading.epoch_counter import EpochCounter, OpenPass
from featstore.loading.progress import Progress
from featstore.loading.repeats import ObservedRepeats, WeightedRepeats
from featstore.loading.rng import entropy_of, random_bits
from featstore.loading.sampler import BatchSampler
from featstore.loading.shares import Share, process_group_size, too_few_arrays_message
from featstore.native.kernel import Memory

Sampler = BatchSampler | Iterable[Sequence[int] | Array]

# The epochs of each sampler that knows none, since a new loader may be made for every pass.
_counters: "weakref.WeakKeyDictionary[Any, EpochCounter]" = weakref.WeakKeyDictionary()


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
    loaded = loaded._replace(number=request.number, epoch=request.epoch)
    if options.transform is None:
        return loaded
    if (batch := options.transform(loaded.batch, np.random.default_rng(request.entropy))) is None:
        raise UsageError("transform returned None. It must return the batch.")
    return loaded._replace(batch=batch)


class EpochPlan:
    """Each `for` loop is one pass. A crop depends on the seed, the epoch and the position.

    For an array that comes several times in an epoch, it depends on its place in the epoch instead.
    A `share` is what a training framework wants of the sampler's batches.
    """

    def __init__(
        self, arrays: Arrays, sampler: Sampler, options: LoadOptions, is_unshuffled: bool = False
    ) -> None:
        """A sampler of another kind that `is_unshuffled` loses no batch to a framework's ranks."""
        arrays.check(options)
        self.arrays, self.options = arrays, options
        self.sampler: Any = sampler
        self._is_unshuffled, self._has_warned_of_ranks = is_unshuffled, False
        self._counter = EpochCounter(is_shuffled=False)  # A list is a fixed plan.
        if not isinstance(sampler, BatchSampler):
            with suppress(TypeError):
                self._counter = _counters.setdefault(sampler, EpochCounter())

    def __len__(self) -> int:
        return self.length(None)

    def begin_pass(self, share: Share | None = None) -> OpenPass:
        """Called at `iter`. The pass's `requests` may start later."""
        if isinstance(self.sampler, BatchSampler):
            return self.sampler._begin_pass(self.sampler._share(share))
        return self._counter.begin_pass()

    def length(self, share: Share | None) -> int:
        if isinstance(self.sampler, BatchSampler):
            return self.sampler._length(self.sampler._share(share))
        return len(self._divided(share)[1] if share and self._is_divided(share) else self.sampler)

    def world_size(self) -> int:
        """Among how many ranks the sampler itself divides the epoch."""
        names = "world_size", "num_replicas"
        return max(getattr(one, name, None) or 1 for one in self._samplers() for name in names)

    def requests(self, share: Share | None = None) -> Iterator[BatchRequest]:
        sampler, options = self.sampler, self.options
        contents, count = self.arrays.contents, len(self.arrays.lengths)
        seed = getattr(sampler, "seed", 0) if options.seed is None else options.seed
        batches, epoch = self._start(share)
        repeats = self._repeats()
        for number, batch in batches:
            positions = np.asarray(batch)
            if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
                raise UsageError("a sampler yields lists of positions in the store.")
            wrapped = as_positions(positions, count)
            longest, choices = self.arrays.measure(wrapped, options)
            starts, entropy = None, 0
            if choices is not None or options.transform:
                keys = repeats.keys(number, positions)
                if choices is not None:
                    bits = random_bits("crops", seed, epoch, keys.crops)
                    starts = (bits % np.maximum(choices, 1).astype(np.uint64)).astype(np.int64)
                    starts[choices == 0] = -1
                if options.transform:
                    named = np.append(wrapped, number) if keys.is_repeated_batch else wrapped
                    entropy = entropy_of(seed, epoch, named)
            yield BatchRequest(wrapped, starts, longest, contents, entropy, number, epoch)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Tells the sampler, or the one that torch's batch sampler wraps, if it cares."""
        self._counter = EpochCounter()  # Other loaders of the sampler keep counting passes.
        self._counter.set_epoch(as_integer("epoch", epoch, 0))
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

    def forget_passes(self) -> None:
        if isinstance(self.sampler, BatchSampler):
            self.sampler._forget_passes()

    def fixed_sampler(self) -> Sampler:
        """A copy of the sampler that gives the same batches in every pass."""
        if isinstance(self.sampler, BatchSampler):
            return self.sampler._variant(shuffle=False, bucketing=False)
        return list(self.sampler)

    def complete_sampler(self) -> Sampler:
        """A copy of the sampler that leaves out no short batch, and no short last round."""
        if isinstance(self.sampler, BatchSampler):
            return self.sampler._variant(drop_last=False, equal_ranks=False)
        sampler: Any = self.sampler
        if getattr(sampler, "drop_last", False):
            sampler = copy.copy(sampler)
            sampler.drop_last = False
        return cast(Sampler, sampler)

    def progress(self) -> Progress | None:
        return self.sampler._progress if isinstance(self.sampler, BatchSampler) else None

    def note_delivery(self, skipped: dict[str, str], epoch: int, number: int) -> int:
        """Moves the sampler's state past the batch, and logs and counts what it lacks."""
        if isinstance(self.sampler, BatchSampler):
            self.sampler._progress.advance(epoch, number)
        else:
            self._counter.note_delivery(epoch)
        if skipped:
            import logging

            for cause in skipped.values():
                logging.getLogger("featstore").warning("Skipped: %s", cause)
        return len(skipped)

    def _start(self, share: Share | None) -> tuple[Iterator[tuple[int, Any]], int]:
        """The numbered batches, and their epoch."""
        sampler = self.sampler
        if isinstance(sampler, BatchSampler):
            if len(sampler._lengths) != (count := len(self.arrays.lengths)):
                raise UsageError(
                    f"the sampler is for {len(sampler._lengths):,} arrays, and the store has "
                    f"{count:,}. Make it from this store's `lengths`."
                )
            return sampler._start(sampler._share(share), self.arrays.ids_checksum), sampler.epoch
        own_epochs = (getattr(one, "epoch", None) for one in self._samplers())
        epoch = next((int(own) for own in own_epochs if own is not None), self._counter.epoch)
        if not (share and self._is_divided(share)):
            return enumerate(sampler), epoch
        batches, own = self._divided(share)
        is_uneven = self._is_unshuffled and share.is_equal and len(batches) % share.ranks
        if is_uneven and not self._has_warned_of_ranks:
            self._has_warned_of_ranks = True
            warnings.warn(too_few_arrays_message(share.ranks), FeatstoreWarning, stacklevel=2)
        return islice(enumerate(batches), own.start, own.stop, own.step), epoch

    def _is_divided(self, share: Share) -> bool:
        return share.ranks > 1 and self.world_size() == 1

    def _divided(self, share: Share) -> tuple[Any, range]:
        """All batches of a sampler of another kind, and the numbers of those in the share."""
        batches = self.sampler
        if self._is_unshuffled and share.is_equal:
            share = share._replace(cuts_tail=True)
            if len(batches) % share.ranks:
                batches = cut_list_for_ranks(list(batches), share.ranks)
        return batches, share.numbers(0, len(batches))

    def _repeats(self) -> WeightedRepeats | ObservedRepeats:
        if isinstance(self.sampler, BatchSampler):
            return WeightedRepeats(self.sampler._mixture.weights)
        has_replacement = any(getattr(one, "replacement", False) for one in self._samplers())
        return ObservedRepeats(
            len(self.arrays.lengths),
            has_crops=self.options.crop is not None,
            may_come_elsewhere=has_replacement and process_group_size() > 1,
        )

    def _samplers(self) -> list[Any]:
        if isinstance(self.sampler, BatchSampler):
            return [self.sampler]
        return [self.sampler, getattr(self.sampler, "sampler", None)]
