"""Where a sampler stands. A place counts the batches of all ranks, so any number can resume it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.loading.shares import Share


@dataclass
class Progress:
    epoch: int = 0
    first: int = 0  # the batch that a pass starts at
    due: int = 0  # the batch after the last round that was delivered
    ranks: int = 1  # of the latest pass
    ids_checksum: int | None = None  # of the store that the place was counted in
    # Lightning and Hugging Face ask for the length once, and lose the end of any longer epoch. For
    # them, every epoch is cut into as many batches as epoch 0, and this is that number.
    count: int | None = None

    is_chosen: bool = False  # The program has named the epoch or loaded it, and no pass has begun.
    was_loaded: bool = False  # The same, and it has not named the epoch since it loaded it.
    was_loaded_by_loader: bool = False
    followed: int | None = None  # what a framework has named, until a pass begins
    _is_from_state: bool = False  # the place, which so counts in that state's batches
    _was_measured: bool = False  # The length was asked for before any epoch was named or run.
    _has_started: bool = False
    _shift: int = 0  # from a framework's numbers to epochs

    def state(self, world_size: int) -> dict[str, Any]:
        batch, extra = divmod(self.due, world_size)
        state = {"epoch": self.epoch, "batch": batch, "ids_checksum": self.ids_checksum}
        later = {"extra_batches": extra, "epoch_batches": self.count}
        return state | {name: value for name, value in later.items() if value}

    def load(self, state: Mapping[str, Any]) -> None:
        rounds = as_integer("batch", state["batch"], 0)
        first = rounds * state["world_size"] + state.get("extra_batches", 0)
        self._move(as_integer("epoch", state["epoch"], 0), first)
        self.ids_checksum, self.count = state.get("ids_checksum"), state.get("epoch_batches")
        self.is_chosen = self.was_loaded = self._is_from_state = True

    def choose(self, epoch: int, skipped: int | None) -> None:
        """The program's own `set_epoch`."""
        if not (skipped is None and self.was_loaded and epoch == self.epoch):
            self._move(epoch, (skipped or 0) * self.ranks)
        self.is_chosen, self.was_loaded = True, False

    def follow(self, number: int, is_at_end: Callable[[], bool]) -> None:
        """A framework's `set_epoch`.

        The trainers name the true epoch. Fabric and Accelerate count this process's passes, from 0
        again after a resume. So an epoch that the program has chosen stands unless the framework is
        further on, and the framework's numbers count on from it.
        """
        self._has_started, self.followed = True, number
        if not self.is_chosen:
            self._move(number + self._shift, 0)
        elif number > self.epoch:
            self._move(number, 0)
            self._shift = 0
        else:
            is_counter = number < self.epoch or (number == 0 and self.was_loaded_by_loader)
            if self.was_loaded and is_counter and is_at_end():
                self._move(self.epoch + 1, 0)
            self._shift = self.epoch - number

    def is_under_way(self, number: int) -> bool:
        """Whether a DataLoader's workers have begun the epoch that a framework names."""
        return not self.is_chosen and self.due > 0 and number + self._shift == self.epoch

    @property
    def wants_count(self) -> bool:
        is_pinned = self._is_from_state and self.first > 0
        return self._was_measured and self.count is None and not is_pinned

    @property
    def has_resumed_uncounted(self) -> bool:
        """Whether a pass has begun within epoch 0, from a state that had no `count`."""
        is_resumed = self._is_from_state and self._has_started and not self.is_chosen
        return is_resumed and self._was_measured and self.count is None and self.epoch == 0

    def measured_from(self) -> int:
        """The batch from which a length counts. The trainers want that of the whole epoch."""
        self._was_measured = self._was_measured or not self._has_started
        return self.first if self.count is None else 0

    def begin(self, share: Share, count: int, ids_checksum: int | None) -> range:
        numbers = share.numbers(self.first, count)
        # Lengths alone cannot tell two orders of equally long arrays apart.
        is_other_store = ids_checksum is not None and self.ids_checksum not in (None, ids_checksum)
        if is_other_store and self.first and numbers:
            raise UsageError(
                "the sampler's place is from a store with other ids, or with the same in another "
                "order, so it would repeat and skip arrays. Use set_epoch to start an epoch."
            )
        self.due, self.ranks, self.ids_checksum = self.first, share.ranks, ids_checksum
        self.is_chosen = self.was_loaded = False
        self.followed = None
        self.first, self._has_started = self.first if numbers else 0, True
        return numbers

    def advance(self, share: Share, count: int, number: int | None) -> None:
        """Past the next round, or past the one that holds the batch with this number."""
        rounds = 1 if number is None else (number - self.due) // share.ranks + 1
        self.due = min(self.due + rounds * share.ranks, count)
        if not share.numbers(self.due, count):
            self.first = 0

    def _move(self, epoch: int, first: int) -> None:
        self.epoch, self.first, self.due, self.ids_checksum = epoch, first, first, None
        self.was_loaded = self.was_loaded_by_loader = self._is_from_state = False
