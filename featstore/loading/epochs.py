"""Turns a sampler's batches into requests, pass after pass, and follows what was delivered."""

import copy
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.errors import FeatstoreWarning, UsageError
from featstore.format.layout import Array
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


class BatchRequest(NamedTuple):
    """One batch to read. It is complete, so a worker needs neither the sampler nor the epoch."""

    positions: Array
    starts: Array | None  # of the crops, or -1 for an item that has no possible crop
    longest: int  # in frames, after cropping
    contents: int  # of the source in which the positions count
    entropy: int = 0  # seeds the transform's generator
    number: int = 0  # among the epoch's batches
    epoch: int = 0


class Loaded(NamedTuple):
    """A batch on its way to the training loop."""

    batch: Any
    skipped: dict[str, str]  # the ids that were left out, and why
    frame_bytes: int | None  # the batch's size for each frame of the request, if it has any
    array_frame_bytes: tuple[int, ...]  # the same for each padded array, to reserve its memory
    number: int  # This and the epoch are the request's.
    epoch: int


class BatchSource(Protocol):
    """Reads batches by position. This is all that loading knows of a store."""

    seed: int | None  # for crops and transforms, if it is not the sampler's
    has_crops: bool
    has_transform: bool

    def __len__(self) -> int: ...

    @property
    def ids_checksum(self) -> int:
        """A checksum of the ids, in their order."""

    @property
    def contents(self) -> int:
        """A checksum that changes when a position comes to mean another item."""

    def measure(self, positions: Array) -> tuple[int, Array | None]:
        """Returns the batch's length in frames, and how many starts each item's crop can have."""

    def load(self, request: BatchRequest, memory: Memory | None) -> Loaded:
        """Reads a batch. `memory` is asked for each of its arrays."""


class EpochPlan:
    """Each `for` loop is one pass. A crop depends on the seed, the epoch and the position.

    For an array that comes several times in an epoch, it depends on its place in the epoch instead.
    A `share` is what a training framework wants of the sampler's batches.
    """

    def __init__(self, source: BatchSource, sampler: Sampler, is_unshuffled: bool = False) -> None:
        """A sampler of another kind that `is_unshuffled` loses no batch to a framework's ranks."""
        self.source = source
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
        sampler, source = self.sampler, self.source
        contents, count = self.source.contents, len(self.source)
        seed = getattr(sampler, "seed", 0) if source.seed is None else source.seed
        batches, epoch = self._start(share)
        repeats = self._repeats()
        for number, batch in batches:
            positions = np.asarray(batch)
            if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
                raise UsageError("a sampler yields lists of positions in the store.")
            wrapped = as_positions(positions, count)
            longest, choices = source.measure(wrapped)
            starts, entropy = None, 0
            if choices is not None or source.has_transform:
                keys = repeats.keys(number, positions)
                if choices is not None:
                    bits = random_bits("crops", seed, epoch, keys.crops)
                    starts = (bits % np.maximum(choices, 1).astype(np.uint64)).astype(np.int64)
                    starts[choices == 0] = -1
                if source.has_transform:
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
            if len(sampler._lengths) != (count := len(self.source)):
                raise UsageError(
                    f"the sampler is for {len(sampler._lengths):,} arrays, and the store has "
                    f"{count:,}. Make it from this store's `lengths`."
                )
            return sampler._start(sampler._share(share), self.source.ids_checksum), sampler.epoch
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
            len(self.source),
            has_crops=self.source.has_crops,
            may_come_elsewhere=has_replacement and process_group_size() > 1,
        )

    def _samplers(self) -> list[Any]:
        if isinstance(self.sampler, BatchSampler):
            return [self.sampler]
        return [self.sampler, getattr(self.sampler, "sampler", None)]
