"""`BatchSampler`: the public face of a `Schedule`."""

import weakref
from collections.abc import Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any, Generic, TypeVar, cast

from numpy.typing import ArrayLike

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.loading.batch_order import as_groups, as_weights
from featstore.loading.following import is_set_by_accelerate, share_under_accelerate
from featstore.loading.lengths import as_lengths
from featstore.loading.progress import OMITTED_1, Omitted, OpenPass, Share
from featstore.loading.schedule import ForeignSchedule, Sampler, Schedule

T = TypeVar("T")

# After `skip_first_batches`, Accelerate can no longer find the samplers that it has divided.
_divided_by_accelerate: "weakref.WeakSet[BatchSampler]" = weakref.WeakSet()


class _Setting(Generic[T]):
    """An attribute of a sampler that is kept in its schedule."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sampler: "BatchSampler | None", owner: type) -> T:
        return cast(T, self if sampler is None else getattr(sampler._schedule, self._name))

    def __set__(self, sampler: "BatchSampler", value: T) -> None:
        setattr(sampler._schedule, self._name, value)


class BatchSampler:
    """Yields lists of positions in `lengths`. The batches depend only on the seed and the epoch.

    Each pass starts the next epoch. Once `set_epoch` has been called, only it changes the epoch.

    A batch holds at most `batch_size` arrays, and at most `max_frames` frames, padding counted.
    `bucketing` puts arrays of similar length together; it is on by default with `max_frames`.
    With `shuffle=False`, arrays come in order. `padded=False` is for batches without padding: it
    counts only real frames, and fills each shuffled batch with arrays that fit its last gap.

    Every rank gets the same number of batches, unless `equal_ranks` is False. For that, up to
    `world_size - 1` batches are left out of a shuffled epoch, and the last batches of an unshuffled
    one are cut smaller. In a `torch.distributed` group, a shuffled sampler needs a `world_size`.

    `groups` has a label or a row for each array, and a batch never mixes two. `weights` says how
    many times each is expected in an epoch. `drop_last` leaves out batches that are not full.
    """

    _share: Share | None = None  # of all ranks, once Accelerate has rebuilt the DataLoader
    max_frames = _Setting[int | None]()
    batch_size = _Setting[int | None]()
    seed = _Setting[int]()
    rank = _Setting[int]()
    world_size = _Setting[int]()
    shuffle = _Setting[bool]()
    bucketing = _Setting[bool]()
    drop_last = _Setting[bool]()
    equal_ranks = _Setting[bool]()
    padded = _Setting[bool]()

    def __init__(
        self,
        lengths: ArrayLike,
        max_frames: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = OMITTED_1,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        bucketing: bool | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        drop_last: bool = False,
        equal_ranks: bool = True,
        padded: bool = True,
    ) -> None:
        if any(kind.__name__ == "Sampler" for kind in type(lengths).__mro__):
            raise UsageError(
                "Lightning tried to rebuild the BatchSampler around a sampler of its own. Use "
                "featstore.torch.loader. Or pass use_distributed_sampler=False to Lightning, and "
                "give the sampler rank= and world_size=. That is not enough for predict or "
                "overfit_batches."
            )
        lengths = as_lengths(lengths)
        if max_frames is None and batch_size is None:
            raise UsageError("give max_frames, batch_size or both.")
        self._schedule = Schedule(
            lengths=lengths,
            max_frames=None if max_frames is None else as_integer("max_frames", max_frames, 1),
            batch_size=None if batch_size is None else as_integer("batch_size", batch_size, 1),
            seed=as_integer("seed", seed, -(2**64)),
            world_size=as_integer("world_size", world_size, 1),
            has_world_size=not isinstance(world_size, Omitted),
            rank=as_integer("rank", rank, 0, int(world_size) - 1),
            shuffle=bool(shuffle),
            bucketing=bool(shuffle and max_frames and padded if bucketing is None else bucketing),
            drop_last=bool(drop_last),
            equal_ranks=bool(equal_ranks),
            padded=bool(padded),
            groups=None if groups is None else as_groups(groups, len(lengths)),
            weights=None if weights is None else as_weights(weights, len(lengths)),
        )

    @property
    def epoch(self) -> int:
        return self._schedule.progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._schedule.progress.epoch, self._schedule.progress.is_manual = epoch, True

    @property
    def sampler(self) -> SimpleNamespace:
        """Training frameworks look here for `set_epoch`, in a DataLoader's `batch_sampler`."""
        # Accelerate does so as it rebuilds the DataLoader, which is our only sign of that.
        if share := share_under_accelerate(self.world_size):
            self._meet_accelerate(share)
        return SimpleNamespace(set_epoch=self._follow)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Chooses the epoch, and how many of this rank's batches to skip: by default none.

        From now on, passes no longer advance the epoch.

        The batches are skipped until a pass has reached the epoch's end. Straight after
        `load_state_dict`, naming the loaded epoch again keeps the loaded position.
        """
        if is_set_by_accelerate():
            self._follow(epoch)
        else:
            self._schedule.set_epoch(epoch, start_batch)

    def state_dict(self) -> dict[str, Any]:
        """Returns where the epoch stands, as plain JSON values. It is the same on every rank.

        Under `store.batches` and `featstore.torch.loader` it counts the batches that the loop has
        received, not those read ahead.
        """
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes with the batches that had not been delivered, on any number of ranks."""
        self._schedule.load_state_dict(state)

    def __len__(self) -> int:
        """The number of batches in the pass that is under way, or else in the next one."""
        return self._schedule.length(self._share)

    def __iter__(self) -> Iterator[list[int]]:
        return self._run(self._schedule.share(self._share), self._schedule.begin_pass(self._share))

    def __repr__(self) -> str:
        return repr(self._schedule)

    def _run(self, share: Share, opened: OpenPass) -> Iterator[list[int]]:
        batches, epoch = self._schedule.start(share, None)
        # Accelerate takes the batches of all ranks, a round at a time, and keeps one.
        while one_round := list(islice(batches, share.ranks if share.rank is None else 1)):
            self._schedule.progress.advance(epoch, one_round[0][0])
            lists = [positions.tolist() for _, positions in one_round]
            # Accelerate drops a whole round if the last rank's batch is short.
            yield from sorted(lists, key=len) if self.shuffle or share.is_equal else lists

    def _follow(self, epoch: int) -> None:
        self._schedule.follow(epoch, self._share, may_be_late=True)

    def _meet_accelerate(self, share: Share) -> None:
        """From now on, yields the batches of all Accelerate's ranks."""
        schedule = self._schedule
        is_uneven = self.max_frames or (schedule.groups is not None and not self.drop_last)
        if share.ranks > 1 and self.batch_size and is_uneven:
            raise UsageError(
                "Accelerate drops batches that are smaller than a sampler's batch_size. Use "
                "featstore.torch.loader, or give max_frames alone, or batch_size with "
                "drop_last=True."
            )
        if self.batch_size and not (self.shuffle or self.drop_last):
            # Accelerate drops a round of short batches, and fills the last round by itself.
            share = share._replace(is_equal=False)
        if self._share is None:
            schedule.progress.forget_passes()
        self._share, schedule.progress.ranks = share, max(share.ranks, self.world_size)
        if share.ranks > 1:
            _divided_by_accelerate.add(self)


def follow_accelerate(count: int, epoch: int) -> None:
    """Gives the epoch to the samplers of `count` arrays that Accelerate has divided among ranks."""
    for sampler in list(_divided_by_accelerate):
        if len(sampler._schedule.lengths) == count:
            sampler._follow(epoch)


def schedule_of(sampler: Sampler, is_unshuffled: bool = False) -> Schedule | ForeignSchedule:
    if isinstance(sampler, BatchSampler):
        return sampler._schedule
    return ForeignSchedule(sampler, is_unshuffled)
