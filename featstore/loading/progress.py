"""Where a loop over the data stands: its epoch, its rank's share, and the batches delivered."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from featstore.arguments import as_integer
from featstore.cores import process_group_size
from featstore.errors import UsageError, warn


class Omitted(int):
    """An argument's default, which can be told from the same number given explicitly."""


OMITTED_0, OMITTED_1 = Omitted(0), Omitted(1)
NO_FULL_BATCH = "the epoch is empty: no batch is full, and drop_last is on. Use smaller batches."


class Share(NamedTuple):
    """Which of an epoch's batches a rank gets. They are dealt in rounds, one to each rank."""

    rank: int | None = 0  # None for the batches of all ranks, if the caller divides them
    ranks: int = 1
    is_equal: bool = True  # All ranks should get equally many batches.
    # For that, the last batches are cut smaller. Otherwise a short last round is left out.
    cuts_tail: bool = False

    def numbers(self, first: int, count: int) -> range:
        """Returns this rank's numbers among the batches from `first` to `count`."""
        stop = count
        if self.is_equal and not self.cuts_tail:
            stop -= (count - first) % self.ranks
        if self.rank is None:
            return range(first, stop)
        return range(first + self.rank, stop, self.ranks)


def refuse_in_process_group(maker: str) -> None:
    """Refuses shuffled batches that all ranks would share. `maker` is what takes `world_size`."""
    if (ranks := process_group_size()) > 1:
        raise UsageError(
            f"this process is one of {ranks} ranks, and all of them would get the same batches. "
            f"Give {maker} rank=torch.distributed.get_rank() and world_size={ranks}. If the ranks "
            "should get the same batches, give world_size=1."
        )


class OpenPass:
    """Held by a pass's iterator, so that it lives until the loop ends or is left."""


class Progress:
    """The epoch of a pass over the data, and its position in that epoch.

    Each pass starts the next epoch, until `set_epoch` is first called. A pass begins at `iter`. If
    the pass before it has not delivered a batch yet, both share an epoch, which keeps zipped
    loaders aligned. Unshuffled data stays in its epoch, and only starts again from the first batch.

    Positions count the batches of all ranks, so any number of ranks can resume an epoch.
    """

    count: int | None = None  # If it is set, every epoch is cut into this many batches.
    is_manual = False  # Only `set_epoch` changes the epoch.
    is_chosen = False  # The program has set or loaded the epoch, and no pass has started it.
    has_advanced = False  # A pass has started an epoch by itself.
    _end = 0  # the batch after the latest pass's last round
    _open: "weakref.ref[OpenPass] | None" = None

    def __init__(self, ranks: int = 1, is_shuffled: bool = True) -> None:
        self.ranks, self.is_shuffled = ranks, is_shuffled
        self._warnings: set[str] = set()
        self.move(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    def move(self, epoch: int, first: int = 0) -> None:
        """Sets the next pass's epoch and first batch, which holds until a pass reaches the end."""
        self.epoch, self.first = epoch, first
        self.pass_first = first  # `first`, as it was when the latest pass began
        self.due = first  # the batch after the last round that was delivered
        self.ids_checksum: int | None = None  # of the store in which the batches were counted
        # Where an unshuffled epoch's last batches were cut for the ranks. `due` counts the pieces.
        self.tail_cuts: tuple[int, ...] = ()
        self.was_loaded = False  # A state was loaded, and since then no epoch was set or started.
        self.is_from_state = False  # `first` comes from a state, and counts that state's batches.
        self.has_delivered = self._is_finished = False
        self.is_empty = False  # A pass resumed at the end. That uses up the epoch, even in `zip`.

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """Chooses the epoch. Choosing the one that was just loaded keeps the loaded position."""
        skipped = 0 if start_batch is None else as_integer("start_batch", start_batch, 0)
        epoch = as_integer("epoch", epoch, 0)
        if not (start_batch is None and self.was_loaded and epoch == self.epoch):
            self.move(epoch, skipped * self.ranks)
        self.is_manual, self.is_chosen, self.was_loaded = True, True, False

    def state(self, world_size: int) -> dict[str, Any]:
        later: dict[str, Any] = {}  # Older states lack these, so they are left out while empty.
        if self._is_finished and (epoch := self.upcoming_epoch) is not None:
            state: dict[str, Any] = {"epoch": epoch, "batch": 0, "ids_checksum": None}
        else:
            batch, extra = divmod(self.due, world_size)
            state = {"epoch": self.epoch, "batch": batch, "ids_checksum": self.ids_checksum}
            later = {"extra_batches": extra, "tail_cuts": self.due and list(self.tail_cuts)}
        later["epoch_batches"] = self.count
        return state | {name: value for name, value in later.items() if value}

    def load(self, state: Mapping[str, Any]) -> None:
        rounds = as_integer("batch", state["batch"], 0)
        first = rounds * state["world_size"] + state.get("extra_batches", 0)
        self.move(as_integer("epoch", state["epoch"], 0), first)
        self.ids_checksum, self.count = state.get("ids_checksum"), state.get("epoch_batches")
        self.tail_cuts = tuple(state.get("tail_cuts", ()))
        self.was_loaded = self.is_from_state = self.is_chosen = True

    @property
    def is_open(self) -> bool:
        """Whether a loop is still under way."""
        return self._open is not None and self._open() is not None

    @property
    def upcoming_epoch(self) -> int | None:
        """The epoch that the next pass will start by itself, if no loop is under way."""
        return self.epoch + self.is_shuffled if self._is_used_up and not self.is_open else None

    @property
    def _is_used_up(self) -> bool:
        return (self.has_delivered or (self.is_empty and not self.is_open)) and not self.is_manual

    def begin_pass(self) -> OpenPass:
        shared = self._open() if self._open else None
        if self._is_used_up:
            self.move(self.epoch + self.is_shuffled)
            self.has_advanced, shared = self.is_shuffled, None
        self.pass_first, self._is_finished = self.first, False
        opened = shared or OpenPass()
        self._open = weakref.ref(opened)
        return opened

    def start(self, share: Share, count: int, ids_checksum: int | None) -> range:
        """Returns the numbers of a pass's batches. It is called when the first is asked for."""
        first = self.pass_first
        numbers = share.numbers(first, count)
        # Lengths alone cannot tell two orders of equally long arrays apart.
        is_other_store = ids_checksum is not None and self.ids_checksum not in (None, ids_checksum)
        if is_other_store and first and numbers:
            raise UsageError(
                "the sampler's state is from a store with other ids, or with the same in another "
                "order, so it would repeat and skip arrays. Use set_epoch to start an epoch."
            )
        if self.has_advanced and not self.is_manual:
            self.warn_of_drift(share.ranks)
        self.due, self._end, self.ranks = first, numbers.stop, share.ranks
        self.ids_checksum, self.was_loaded, self.is_chosen = ids_checksum, False, False
        if not numbers:
            self.first, self.has_delivered, self._is_finished = 0, True, True
        return numbers

    def advance(self, epoch: int, number: int) -> None:
        """Moves past the round of a delivered batch, unless its loop is in an earlier epoch."""
        if epoch == self.epoch:
            rounds = (number - self.due) // self.ranks + 1
            self.due, self.has_delivered = min(self.due + rounds * self.ranks, self._end), True
            if number + self.ranks >= self._end:
                self.first, self._is_finished = 0, True

    def warn_of_drift(self, ranks: int) -> None:
        """Warns, when an epoch has started without `set_epoch`, that ranks may disagree on it."""
        if ranks > 1:
            self._warn_once(
                f"each of the {ranks} ranks counts its own passes as epochs. If one rank makes an "
                "extra pass, even of one batch, the ranks repeat and skip items from then on. Call "
                "set_epoch(epoch) before each pass."
            )

    def warn_of_unequal_ranks(self, ranks: int) -> None:
        self._warn_once(
            f"there are too few arrays to give {ranks} ranks equally many batches, so some get one "
            "batch fewer. A loop that waits for all ranks at each step would hang. Use larger "
            "batches or fewer ranks."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)
