"""Where a sampler stands. A place counts the batches of all ranks, so any number can resume it."""

from collections.abc import Callable, Mapping
from typing import Any

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.loading.epoch_counter import EpochCounter, OpenPass
from featstore.loading.shares import Share


class Progress(EpochCounter):
    due = 0  # the batch after the last round that was delivered
    ranks = 1  # of the latest pass
    ids_checksum: int | None = None  # of the store that the place was counted in
    # Lightning and Hugging Face ask for the length once, and lose the end of any longer epoch. For
    # them, every epoch is cut into as many batches as they were told, and this is that number.
    count: int | None = None
    # Where an unshuffled epoch's last batches were cut for the ranks. The place counts the pieces.
    tail_cuts: tuple[int, ...] = ()

    is_chosen = False  # The program has named the epoch or loaded it, and no pass has begun.
    was_loaded = False  # The same, and it has not named the epoch since it loaded it.
    was_loaded_by_loader = False
    is_from_state = False  # the place, which so counts in that state's batches
    followed: int | None = None  # what a framework has named, until a pass begins
    has_started = False  # An epoch has been run, or named by a framework.
    _was_measured = False  # The length was asked for before that.
    told_count = 0  # of all ranks' batches, when the length was last asked for
    _told_before_pass = 0
    _held_count: int | None = None  # becomes `count` when an epoch is next named
    _shift = 0  # from a framework's numbers to epochs
    _end = 0  # the batch after the latest pass's last round

    def state(self, world_size: int) -> dict[str, Any]:
        if self.is_finished and (epoch := self.upcoming_epoch) is not None:
            state: dict[str, Any] = {"epoch": epoch, "batch": 0, "ids_checksum": None}
            later: dict[str, Any] = {}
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
        self.is_chosen = self.was_loaded = self.is_from_state = True

    def choose(self, epoch: int, skipped: int | None) -> None:
        """The program's own `set_epoch`."""
        if not (skipped is None and self.was_loaded and epoch == self.epoch):
            self.move(epoch, (skipped or 0) * self.ranks)
        self.is_manual, self.is_chosen, self.was_loaded = True, True, False

    def follow(self, number: int, is_at_end: Callable[[], bool]) -> None:
        """A framework's `set_epoch`.

        The trainers name the true epoch. Fabric and Accelerate count this process's passes, from 0
        again after a resume. So an epoch that the program has chosen stands unless the framework is
        further on, and the framework's numbers count on from it.
        """
        self.has_started, self.followed = True, number
        self.count = self._held_count or self.count
        if not self.is_chosen:
            self.move(number + self._shift, 0)
        elif number > self.epoch:
            self.move(number, 0)
            self._shift = 0
        else:
            is_counter = number < self.epoch or (number == 0 and self.was_loaded_by_loader)
            if self.was_loaded and is_counter and is_at_end():
                self.move(self.epoch + 1, 0)
            self._shift = self.epoch - number

    @property
    def is_ahead_of_framework(self) -> bool:
        """Whether a pass has begun a later epoch by itself, before a framework has named any.

        Lightning begins its first pass that early, so it happens if the program has looked at a
        batch before training.
        """
        return self.has_advanced and self.is_open and not (self.is_manual or self.is_chosen)

    def hold_told_count(self, number: int) -> None:
        """Lightning keeps the smaller of the lengths from before and after it began the pass."""
        self._held_count = min(self._told_before_pass, self.told_count) or None
        if self.due and number < self.epoch:  # Workers have begun this epoch, so it stands.
            self._shift = self.epoch - number

    def is_under_way(self, number: int) -> bool:
        """Whether a DataLoader's workers have begun the epoch that a framework names."""
        return not self.is_chosen and self.due > 0 and number + self._shift == self.epoch

    @property
    def wants_count(self) -> bool:
        is_pinned = self.is_from_state and self.first > 0
        return self._was_measured and self.count is None and not (is_pinned or self._held_count)

    @property
    def has_resumed_uncounted(self) -> bool:
        """Whether a pass has begun within epoch 0, from a state that had no `count`."""
        is_resumed = self.is_from_state and self.has_started and not self.is_chosen
        return is_resumed and self._was_measured and self.count is None and self.epoch == 0

    def measured_from(self) -> int:
        """The batch from which a length counts. The trainers want that of the whole epoch."""
        self._was_measured = self._was_measured or not self.has_started
        return self.first if self.count is None and self.upcoming_epoch is None else 0

    def begin_pass(self) -> OpenPass:
        self._told_before_pass = self.told_count
        return super().begin_pass()

    def start(self, share: Share, count: int, ids_checksum: int | None) -> range:
        """The numbers of a pass's batches, once the first is asked for."""
        first = self.pass_first
        numbers = share.numbers(first, count)
        # Lengths alone cannot tell two orders of equally long arrays apart.
        is_other_store = ids_checksum is not None and self.ids_checksum not in (None, ids_checksum)
        if is_other_store and first and numbers:
            raise UsageError(
                "the sampler's place is from a store with other ids, or with the same in another "
                "order, so it would repeat and skip arrays. Use set_epoch to start an epoch."
            )
        self.warn_of_drift(share.ranks)
        self.due, self.ranks, self.ids_checksum = first, share.ranks, ids_checksum
        self.is_chosen = self.was_loaded = False
        self.followed, self.has_started, self._end = None, True, numbers.stop
        if not numbers:
            self.note_delivery(self.epoch, is_last=True)
        return numbers

    def advance(self, epoch: int, number: int) -> None:
        """Past the round that holds this batch."""
        if epoch == self.epoch:
            rounds = (number - self.due) // self.ranks + 1
            self.due = min(self.due + rounds * self.ranks, self._end)
            self.note_delivery(epoch, is_last=number + self.ranks >= self._end)

    def move(self, epoch: int, first: int) -> None:
        super().move(epoch, first)
        self.due, self.ids_checksum, self.tail_cuts = first, None, ()
        self.was_loaded = self.was_loaded_by_loader = self.is_from_state = False
