"""`BatchSampler`: a global shuffle into batches, the same on every rank."""

import copy
import warnings
import weakref
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from featstore.arguments import as_integer
from featstore.errors import FeatstoreWarning, UsageError
from featstore.format.blocks import crc32c
from featstore.format.layout import Array
from featstore.loading.batch_cuts import Limits
from featstore.loading.batch_order import BatchOrder
from featstore.loading.epoch_counter import OpenPass
from featstore.loading.lengths import blocks, common_length, repeated
from featstore.loading.mixture import Mixture
from featstore.loading.progress import Progress
from featstore.loading.shares import (
    DEFAULT_WORLD_SIZE,
    DefaultWorldSize,
    Share,
    accelerates_share,
    is_lightning_loaded,
    refuse_in_process_group,
    too_few_arrays_message,
)
from featstore.once import cached_property

# A state leaves these out while they have their defaults, as release 1's do.
_LATER_SETTINGS = {"drop_last": False, "groups_checksum": None, "weights_checksum": None}

_hidden_by_accelerate: "weakref.WeakSet[BatchSampler]" = weakref.WeakSet()


class BatchSampler:
    """Yields lists of positions in `lengths`. The batches depend only on the seed and the epoch.

    Each pass starts the next epoch. Once `set_epoch` has been called, only it changes the epoch.

    A batch holds at most `batch_size` arrays, and at most `max_frames` frames, padding counted.
    `bucketing` puts arrays of similar length together; it is on by default with `max_frames`.
    With `shuffle=False`, arrays come in order.

    Every rank gets the same number of batches, unless `equal_ranks` is False. For that, up to
    `world_size - 1` batches are left out of a shuffled epoch, and the last batches of an unshuffled
    one are cut smaller. In a `torch.distributed` group, a shuffled sampler needs a `world_size`.

    `groups` has a label or a row for each array, and a batch never mixes two. `weights` says how
    many times each is expected in an epoch. `drop_last` leaves out batches that are not full.
    """

    drop_last, equal_ranks = False, True
    _accelerated: Share | None = None  # once Accelerate has rebuilt a DataLoader around this
    _before_choice: Progress | None = None

    def __init__(
        self,
        lengths: ArrayLike,
        max_frames: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = DEFAULT_WORLD_SIZE,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        bucketing: bool | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        drop_last: bool = False,
        equal_ranks: bool = True,
    ) -> None:
        self._lengths = _as_lengths(lengths)
        if max_frames is None and batch_size is None:
            raise UsageError("give max_frames, batch_size or both.")
        self.max_frames = None if max_frames is None else as_integer("max_frames", max_frames, 1)
        self.batch_size = None if batch_size is None else as_integer("batch_size", batch_size, 1)
        self.seed = as_integer("seed", seed, -(2**64))
        self.world_size = as_integer("world_size", world_size, 1)
        self._has_world_size = not isinstance(world_size, DefaultWorldSize)
        self.rank = as_integer("rank", rank, 0, self.world_size - 1)
        self.shuffle = bool(shuffle)
        is_default = self.shuffle and max_frames is not None
        self.bucketing = is_default if bucketing is None else bool(bucketing)
        self.drop_last, self.equal_ranks = bool(drop_last), bool(equal_ranks)
        self._mixture = Mixture.of(groups, weights, len(self._lengths))
        self._mixture.check_fills_a_batch(self._lengths, self._limits())
        self._restart()
        if drop_last and (
            count := self._mixture.count_in_small_groups(self._lengths, self._limits())
        ):
            warnings.warn(
                f"{count:,} arrays are in groups that are too small to fill a batch, so drop_last "
                "leaves them out of every epoch. Turn drop_last off, or use smaller batches.",
                FeatstoreWarning,
                stacklevel=2,
            )
        if self.max_frames and (count := _count_longer(self._lengths, self.max_frames)):
            warnings.warn(
                f"{count:,} arrays are longer than max_frames={self.max_frames:,} (the longest has "
                f"{self._lengths.max():,} frames). Each gets a batch of its own.",
                FeatstoreWarning,
                stacklevel=2,
            )

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._progress.epoch, self._progress.is_manual = epoch, True

    @property
    def sampler(self) -> "_ForFrameworks":
        """Training frameworks look here for `set_epoch`, in a DataLoader's `batch_sampler`."""
        # Accelerate does so as it rebuilds the DataLoader, which is our only sign of that.
        if share := accelerates_share(self.world_size):
            is_uneven = self.max_frames or (self._mixture.groups is not None and not self.drop_last)
            if share.ranks > 1 and self.batch_size and is_uneven:
                raise UsageError(
                    "Accelerate drops batches that are smaller than a sampler's batch_size. Use "
                    "featstore.torch.loader, or give max_frames alone, or batch_size with "
                    "drop_last=True."
                )
            if self.batch_size and not (self.shuffle or self.drop_last):
                # Accelerate drops a round of short batches, and fills the last round by itself.
                share = share._replace(is_equal=False)
            if self._accelerated is None:
                self._forget_passes()
            self._accelerated = self._share(share)
            self._progress.ranks = max(share.ranks, self.world_size)
            if share.ranks > 1:
                _hidden_by_accelerate.add(self)
        return _ForFrameworks(self)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Chooses the epoch, and how many of this rank's batches to skip: by default none.

        From now on, passes no longer advance the epoch.

        The batches are skipped until a pass has reached the epoch's end. Straight after
        `load_state_dict`, naming the loaded epoch again keeps the loaded place.
        """
        skipped = None if start_batch is None else as_integer("start_batch", start_batch, 0)
        if self._accelerated and self._accelerated.ranks == 1:
            self._before_choice = copy.copy(self._progress)
        self._progress.choose(as_integer("epoch", epoch, 0), skipped)

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands, as plain JSON values. It is the same on every rank.

        Under `store.batches` and `featstore.torch.loader` it counts the batches that the loop has
        received, not those read ahead.
        """
        return {"seed": self.seed, **self._progress.state(self.world_size), **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on with the batches that had not been delivered, on any number of ranks."""
        for name, value in (_LATER_SETTINGS | self._settings()).items():
            if (
                name != "world_size"
                and (was := state.get(name, _LATER_SETTINGS.get(name))) != value
            ):
                raise UsageError(
                    f"the state is from a sampler whose {name} was {was!r}, not {value!r}, so its "
                    "batches were others. Use set_epoch to start an epoch."
                )
        chosen = self.epoch if self._progress.is_chosen and self._progress.is_manual else None
        self.seed = state["seed"]
        self._progress.load(state)
        # StatefulDataLoader loads its state late, when the epoch has already been named.
        if chosen == self.epoch + 1 and self._is_at_end(self._share()):
            self.set_epoch(chosen)
        if self._progress.followed is not None:
            self._progress.was_loaded_by_loader = True
            self._follow(self._progress.followed, self._share())

    def __len__(self) -> int:
        """The number of batches in the pass that is under way, or else in the next one."""
        return self._length(self._accelerated or self._share())

    def __iter__(self) -> Iterator[list[int]]:
        share = self._accelerated or self._share()
        return self._run(share, self._begin_pass(share))

    def _run(self, share: Share, opened: OpenPass) -> Iterator[list[int]]:
        batches, epoch = self._start(share), self.epoch
        while one_round := list(islice(batches, share.ranks if share.rank is None else 1)):
            self._progress.advance(epoch, one_round[0][0])
            lists = [positions.tolist() for _, positions in one_round]
            # Accelerate drops a whole round if the last rank's batch is short.
            yield from sorted(lists, key=len) if self.shuffle or share.is_equal else lists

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
        vars(self).update(state)
        if isinstance(state["_lengths"], tuple):
            self._lengths = repeated(*state["_lengths"])

    def _restart(self) -> None:
        self._progress = Progress(is_shuffled=self.shuffle)
        self._progress.ranks = self.world_size
        self._plan: tuple[object, BatchOrder] | None = None
        self._has_warned_of_ranks = False

    def _forget_passes(self) -> None:
        """A look at the batches before a framework takes over does not count as an epoch."""
        progress = self._progress
        if progress.has_started and not (progress.is_manual or progress.is_from_state):
            self._restart()

    def _variant(self, **changes: bool) -> "BatchSampler":
        """A sampler of the same arrays with other settings, which has made no pass."""
        variant = copy.copy(self)
        vars(variant).update(changes)
        variant._restart()
        if self._progress.is_chosen:
            variant._progress.move(self.epoch, 0)
            variant._progress.is_chosen = True
        return variant

    # A loader calls `_begin_pass` at `iter`, takes batches from `_start` ahead of its loop, and
    # advances the progress as it delivers them.

    def _share(self, given: Share | None = None) -> Share:
        """A framework may give one, which a sampler that has a rank of its own does not need."""
        if given is None or self.world_size > 1:
            if given and given.ranks not in (1, self.world_size):
                raise UsageError(
                    f"the sampler has world_size={self.world_size}, and the framework runs "
                    f"{given.ranks} ranks. Make the sampler without rank= and world_size=."
                )
            is_default = self.world_size == 1 and not self._has_world_size
            given = Share(self.rank, self.world_size, is_default=is_default)
        is_equal = given.is_equal and self.equal_ranks
        cuts_tail = is_equal and not (self.shuffle or self.drop_last)
        return Share(given.rank, given.ranks, is_equal, cuts_tail, given.is_default)

    def _length(self, share: Share) -> int:
        progress = self._progress
        # Lightning's first pass starts its workers before it names the epoch, so the states of
        # their first batches lack the count. On a resume, it asks for the length just after that.
        if progress.has_resumed_uncounted and is_lightning_loaded():
            progress.count = len(self._batches())
        first, upcoming = progress.measured_from(), progress.upcoming_epoch
        progress.told_count = len(self._batches(upcoming))
        return len(share.numbers(first, len(self._batches_for(share, first, upcoming))))

    def _follow(self, epoch: int, share: Share, may_be_late: bool = False) -> None:
        """`set_epoch`, as called by a framework."""
        progress, epoch = self._progress, as_integer("epoch", epoch, 0)
        if progress.is_ahead_of_framework and (may_be_late or not progress.due):
            progress.hold_told_count(epoch)
        progress.is_manual = True
        if not (may_be_late and progress.is_under_way(epoch)):
            progress.follow(epoch, lambda: self._is_at_end(share))
        if progress.wants_count:
            progress.count = len(self._batches(0))

    def _begin_pass(self, share: Share) -> OpenPass:
        if self.shuffle and share.is_default:
            refuse_in_process_group("the BatchSampler")
        progress = self._progress
        opened = progress.begin_pass()
        if not progress.is_manual and self._is_at_end(share):
            progress.note_empty_pass()
        return opened

    def _start(self, share: Share, ids_checksum: int | None = None) -> Iterator[tuple[int, Array]]:
        """Each batch with its number in the epoch."""
        progress, self._before_choice = self._progress, None
        # Under Lightning, a DataLoader's workers start before the next epoch has been named.
        if progress.was_loaded and progress.count is not None and self._is_at_end(share):
            progress.move(self.epoch + 1, 0)
        order = self._batches_for(share, progress.pass_first)
        self._warn_of_shortage(share, len(order))
        numbers = progress.start(share, len(order), ids_checksum)
        progress.tail_cuts = order.tail_cuts
        return zip(numbers, order.batches(numbers), strict=True)

    def _warn_of_shortage(self, share: Share, count: int) -> None:
        if share.cuts_tail:
            left = max(count - self._progress.pass_first, 0)
            if not left % share.ranks or self._has_warned_of_ranks:
                return
            self._has_warned_of_ranks = True
            message = too_few_arrays_message(share.ranks)
        elif share.is_equal and 0 < count < share.ranks:
            cause = f"its {count} batches are too few for {share.ranks} ranks"
            message = f"the epoch is empty: {cause}. Use smaller batches."
        elif self.drop_last and len(self._lengths) and not count:
            message = (
                "the epoch is empty: no batch is full, and drop_last is on. Use smaller batches."
            )
        else:
            return
        warnings.warn(message, FeatstoreWarning, stacklevel=4)

    def _is_at_end(self, share: Share) -> bool:
        if not (first := self._progress.first):
            return False
        return not share._replace(rank=None).numbers(first, len(self._batches_for(share, first)))

    def _limits(self) -> Limits:
        return Limits(self.max_frames, self.batch_size, self.drop_last)

    def _settings(self) -> dict[str, Any]:
        names = ("max_frames", "batch_size", "world_size", "shuffle", "bucketing", "drop_last")
        settings = {name: getattr(self, name) for name in names} | self._checksums
        return {
            name: value
            for name, value in settings.items()
            if name not in _LATER_SETTINGS or value != _LATER_SETTINGS[name]
        }

    @cached_property
    def _checksums(self) -> dict[str, int | None]:
        checksum = 0
        for block in blocks(self._lengths):
            checksum = crc32c(block.astype("<i8").tobytes(), checksum)
        return {"lengths_checksum": checksum, **self._mixture.checksums()}

    def _batches_for(self, share: Share, first: int, upcoming: int | None = None) -> BatchOrder:
        """The current or the `upcoming` epoch, as it is cut for a pass that starts at `first`."""
        progress = self._progress
        earlier_cuts = progress.tail_cuts if upcoming is None else ()
        if not progress.is_from_state:
            first %= share.ranks  # A `start_batch` counts in the batches of a whole pass.
        ranks = share.ranks if share.cuts_tail else 1
        return self._batches(upcoming).evened_out(earlier_cuts, first, ranks)

    def _batches(self, epoch: int | None = None) -> BatchOrder:
        chance = self.seed, self.epoch if epoch is None else epoch
        count = self._progress.count
        if self._plan is None or self._plan[0] != (chance, count):
            self._plan = None  # Frees the old one first.
            order = BatchOrder(
                self._lengths,
                self._limits(),
                self._mixture,
                chance,
                shuffle=self.shuffle,
                bucketing=self.bucketing,
                count=count,
            )
            self._plan = (chance, count), order
        return self._plan[1]


class _ForFrameworks:
    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        sampler = self._sampler
        # In one process, Accelerate has just called the sampler's own set_epoch, which is undone.
        if sampler._before_choice and sampler.epoch == epoch:
            sampler._progress, sampler._before_choice = sampler._before_choice, None
        sampler._follow(epoch, sampler._accelerated or sampler._share(), may_be_late=True)


def follow_accelerate(count: int, epoch: int) -> None:
    """Names the epoch to the samplers of `count` arrays that Accelerate has divided among ranks.

    After `skip_first_batches` it cannot find them itself, and tells only the dataset.
    """
    for sampler in list(_hidden_by_accelerate):
        if len(sampler._lengths) == count:
            _ForFrameworks(sampler).set_epoch(epoch)


def _as_lengths(lengths: ArrayLike) -> Array:
    if any(kind.__name__ == "Sampler" for kind in type(lengths).__mro__):
        raise UsageError(
            "Lightning tried to rebuild the BatchSampler around a sampler of its own. Use "
            "featstore.torch.loader. Or pass use_distributed_sampler=False to Lightning, and give "
            "the sampler rank= and world_size=. That is not enough for predict or overfit_batches."
        )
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
