"""Which batches a sampler yields in each pass, for a `BatchSampler` and for any other.

A loader calls `begin_pass` at `iter`, takes batches from `start` ahead of its loop, and calls
`progress.advance` as the loop receives them. A `Share` that it passes in divides the batches among
ranks, for a sampler that does not do so itself.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from featstore.errors import UsageError, warn
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.loading.batch_order import Batching, BatchOrder, cut_list_for_ranks
from featstore.loading.following import FollowedProgress
from featstore.loading.lengths import checksum_of, common_length, repeated
from featstore.loading.progress import (
    NO_FULL_BATCH,
    OpenPass,
    Progress,
    Share,
    refuse_in_process_group,
)

Sampler = Iterable[Sequence[int] | Array]
NumberedBatches = Iterator[tuple[int, Any]]  # each batch's number in its epoch, and its positions

# A state leaves these out while they have their defaults, so that older states still match.
_LATER_SETTINGS = {
    "drop_last": False,
    "padded": True,
    "groups_checksum": None,
    "weights_checksum": None,
}

# The epochs of each sampler that counts none itself, since a new loader may be made for every pass.
_progress: "weakref.WeakKeyDictionary[Any, Progress]" = weakref.WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class Schedule(Batching):
    """The checked settings and the state of a `featstore.BatchSampler`, which documents them."""

    seed: int
    world_size: int
    has_world_size: bool  # It was given, and is not just the default.
    rank: int
    equal_ranks: bool

    def __post_init__(self) -> None:
        self.check_sizes()
        self.progress = FollowedProgress(self.world_size, self.shuffle)
        self._order: tuple[object, BatchOrder] | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_order": None}
        if (length := common_length(self.lengths)) is not None:
            state["lengths"] = length, len(self.lengths)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["lengths"], tuple):
            self.lengths = repeated(*state["lengths"])

    def __repr__(self) -> str:
        return (
            f"<BatchSampler of {len(self.lengths):,} arrays: max_frames={self.max_frames}, "
            f"batch_size={self.batch_size}, seed={self.seed}, epoch {self.progress.epoch}, "
            f"rank {self.rank} of {self.world_size}>"
        )

    def variant(self, **changes: bool) -> "Schedule":
        """Returns a schedule of the same arrays with other settings, which has made no pass."""
        variant = copy.copy(self)
        vars(variant).update(changes)
        variant.progress = FollowedProgress(self.world_size, variant.shuffle)
        if self.progress.is_chosen:
            variant.progress.move(self.progress.epoch)
            variant.progress.is_chosen = True
        return variant

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        self.progress.set_epoch(epoch, start_batch)

    def follow(self, epoch: int, given: Share | None, may_be_late: bool = False) -> None:
        """`set_epoch`, as called by a framework."""
        share = self.share(given)
        self.progress.follow(epoch, lambda: self._is_at_end(share), may_be_late)
        if self.progress.wants_count:
            self.progress.count = len(self._order_of(0))

    def state_dict(self) -> dict[str, Any]:
        state = {"seed": self.seed, **self.progress.state(self.world_size)}
        for name, value in self._settings().items():
            if name not in _LATER_SETTINGS or value != _LATER_SETTINGS[name]:
                state[name] = value
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            was = state.get(name, _LATER_SETTINGS.get(name))
            if name != "world_size" and was != value:
                raise UsageError(
                    f"the state is from a sampler whose {name} was {was!r}, not {value!r}, so its "
                    "batches were others. Use set_epoch to start an epoch."
                )
        self.seed, progress = state["seed"], self.progress
        chosen = progress.epoch if progress.is_chosen and progress.is_manual else None
        progress.load(state)
        # StatefulDataLoader loads its state late, when the epoch has already been given.
        if chosen == progress.epoch + 1 and self._is_at_end(self.share(None)):
            progress.set_epoch(chosen)
        if progress.followed is not None:
            self.follow(progress.followed, None)

    def share(self, given: Share | None) -> Share:
        """Returns the share that a pass gets. A sampler with a rank of its own ignores `given`."""
        if given is None or self.world_size > 1:
            if given and given.ranks not in (1, self.world_size):
                raise UsageError(
                    f"the sampler has world_size={self.world_size}, and the framework runs "
                    f"{given.ranks} ranks. Make the sampler without rank= and world_size=."
                )
            given = Share(self.rank, self.world_size)
        is_equal = given.is_equal and self.equal_ranks
        cuts_tail = is_equal and not (self.shuffle or self.drop_last)
        return Share(given.rank, given.ranks, is_equal, cuts_tail)

    def length(self, given: Share | None) -> int:
        """Returns the number of batches in the pass that is under way, or else in the next one."""
        share, progress = self.share(given), self.progress
        if progress.has_resumed_uncounted:
            progress.count = len(self._order_of(0))
        upcoming = progress.upcoming_epoch
        progress.note_length(len(self._order_of(upcoming)))
        # Whoever has fixed the count wants the length of the whole epoch, even on a resume.
        first = progress.first if progress.count is None and upcoming is None else 0
        return len(share.numbers(first, len(self._order_for(share, first, upcoming))))

    def begin_pass(self, given: Share | None) -> OpenPass:
        share, progress = self.share(given), self.progress
        if self.shuffle and not (given or self.has_world_size or self.world_size > 1):
            refuse_in_process_group("the BatchSampler")
        opened = progress.begin_pass()
        progress.is_empty |= not progress.is_manual and self._is_at_end(share)
        return opened

    def start(self, given: Share | None, ids_checksum: int | None) -> tuple[NumberedBatches, int]:
        """Returns the batches of the pass that has begun, and their epoch."""
        share, progress = self.share(given), self.progress
        # Under Lightning, a DataLoader's workers start before the next epoch has been given.
        if progress.was_loaded and progress.count is not None and self._is_at_end(share):
            progress.move(progress.epoch + 1)
        order = self._order_for(share, progress.pass_first)
        if share.cuts_tail:
            if max(len(order) - progress.pass_first, 0) % share.ranks:
                progress.warn_of_unequal_ranks(share.ranks)
        elif share.is_equal and 0 < len(order) < share.ranks:
            cause = f"its {len(order)} batches are too few for {share.ranks} ranks"
            warn(f"the epoch is empty: {cause}. Use smaller batches.")
        elif self.drop_last and len(self.lengths) and not order:
            warn(NO_FULL_BATCH)
        numbers = progress.start(share, len(order), ids_checksum)
        progress.tail_cuts = order.tail_cuts
        return zip(numbers, order.batches(numbers), strict=True), progress.epoch

    def _is_at_end(self, share: Share) -> bool:
        """Whether the next pass would start after its epoch's last round."""
        if not (first := self.progress.first):
            return False
        return not share._replace(rank=None).numbers(first, len(self._order_for(share, first)))

    def _order_of(self, epoch: int | None) -> BatchOrder:
        """Returns the batches of an epoch, or for None of the current one."""
        key = self.seed, self.progress.epoch if epoch is None else epoch, self.progress.count
        if self._order is None or self._order[0] != key:
            self._order = None  # Frees the old one first.
            self._order = key, BatchOrder(self, *key)
        return self._order[1]

    def _order_for(self, share: Share, first: int, upcoming: int | None = None) -> BatchOrder:
        """Returns the current or the `upcoming` epoch, cut for a pass that starts at `first`."""
        earlier_cuts = self.progress.tail_cuts if upcoming is None else ()
        if not self.progress.is_from_state:
            first %= share.ranks  # A `start_batch` counts in the batches of a whole pass.
        ranks = share.ranks if share.cuts_tail else 1
        return self._order_of(upcoming).evened_out(earlier_cuts, first, ranks)

    def _settings(self) -> dict[str, Any]:
        names = ("max_frames", "batch_size", "world_size", "shuffle", "bucketing", "drop_last")
        return {name: getattr(self, name) for name in (*names, "padded")} | self._checksums

    @cached_property
    def _checksums(self) -> dict[str, int | None]:
        arrays = {"lengths": self.lengths, "groups": self.groups, "weights": self.weights}
        return {
            f"{name}_checksum": None if values is None else checksum_of(values)
            for name, values in arrays.items()
        }


class ForeignSchedule:
    """The same methods for any other iterable of batches, such as a list or torch's sampler."""

    def __init__(self, sampler: Sampler, is_unshuffled: bool = False) -> None:
        """A sampler that `is_unshuffled` loses no batch when it is divided among ranks."""
        self.sampler: Any = sampler
        self._is_unshuffled = is_unshuffled
        self.progress = Progress(is_shuffled=False)  # A list is a fixed plan.
        with suppress(TypeError):
            self.progress = _progress.setdefault(sampler, Progress())

    def __repr__(self) -> str:
        return repr(self.sampler)

    @property
    def seed(self) -> int:
        return getattr(self.sampler, "seed", 0)

    @property
    def world_size(self) -> int:
        """The number of ranks among which the sampler itself divides the epoch."""
        return max([1, *self.attributes("world_size"), *self.attributes("num_replicas")])

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        self.progress = Progress()  # Other loaders of the sampler keep counting passes.
        self.progress.set_epoch(epoch)
        setters = self.attributes("set_epoch")
        if setters and start_batch is None:
            setters[0](epoch)
        elif setters:
            setters[0](epoch, start_batch)
        elif start_batch:
            raise UsageError("this sampler cannot skip batches. Use featstore.BatchSampler.")

    def state_dict(self) -> dict[str, Any]:
        raise UsageError("only a featstore.BatchSampler keeps its position in an epoch.")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state_dict()

    def length(self, given: Share | None) -> int:
        divided = self._divided(given)
        return len(divided[1] if divided else self.sampler)

    def begin_pass(self, given: Share | None) -> OpenPass:
        return self.progress.begin_pass()

    def start(self, given: Share | None) -> tuple[NumberedBatches, int]:
        epoch = int(next(iter(self.attributes("epoch")), self.progress.epoch))
        if not (given and (divided := self._divided(given))):
            return enumerate(self.sampler), epoch
        batches, own = divided
        if self._is_unshuffled and given.is_equal and len(batches) % given.ranks:
            self.progress.warn_of_unequal_ranks(given.ranks)
        return islice(enumerate(batches), own.start, own.stop, own.step), epoch

    def attributes(self, name: str) -> list[Any]:
        """Returns an attribute of the sampler, and of the one that torch's batch sampler wraps."""
        samplers = self.sampler, getattr(self.sampler, "sampler", None)
        return [value for one in samplers if (value := getattr(one, name, None)) is not None]

    def _divided(self, share: Share | None) -> tuple[Any, range] | None:
        """Returns all the batches and the numbers of the share's, unless nothing is to divide."""
        if not share or share.ranks == 1 or self.world_size > 1:
            return None
        batches = self.sampler
        if self._is_unshuffled and share.is_equal:
            share = share._replace(cuts_tail=True)
            if len(batches) % share.ranks:
                batches = cut_list_for_ranks(list(batches), share.ranks)
        return batches, share.numbers(0, len(batches))
