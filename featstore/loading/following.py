"""Follows the epoch numbers that Accelerate, Lightning, Fabric and Hugging Face's Trainer give.

None of them announces itself, and each calls `set_epoch` and `len` in its own way. This cannot be
in torch/, because they also meet a `BatchSampler` in a user's own DataLoader, and `import
featstore` does not import torch. torch/frameworks.py handles how they rebuild our loader.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.loading.progress import OpenPass, Progress, Share

_COUNTING_MODULES = (
    "accelerate.data_loader",
    "lightning.fabric.wrappers",
    "lightning_fabric.wrappers",
)


class FollowedProgress(Progress):
    """A `Progress` that a framework may drive.

    The trainers give the true epoch. The loaders of Fabric and Accelerate only count their own
    passes, from 0 again after a resume or when they are made anew.

    The trainers also ask for the length only once, and lose the end of any longer epoch. So if the
    length was asked for before a framework gives an epoch, `count` is fixed.
    """

    followed: int | None = None  # the number that a framework has given, until a pass starts
    _is_counted = False  # That number was only a count of passes.
    _shift = 0  # from a framework's numbers to epochs
    _unused = 0  # the first epoch that no counted pass has had, also of an earlier loader
    _has_started = False  # An epoch has been run, or given by a framework.
    _was_measured = False  # The length was asked for before that.
    _told_count = 0  # of all ranks' batches, when the length was last asked for
    _told_before_pass = 0
    _held_count: int | None = None  # becomes `count` when an epoch is next given

    def continue_from(self, earlier: "FollowedProgress") -> None:
        """Starts with the epoch after that of an earlier loader with the same settings."""
        self.move(earlier.epoch + earlier.has_delivered)
        self.has_advanced = self.epoch > 0
        # Under a framework only its own passes count, since one rank may have looked at a batch.
        self._unused = earlier.epoch + 1 if earlier._is_counted else earlier._unused

    def forget_passes(self) -> None:
        """Forgets a look at the batches before a framework took over, which was no epoch."""
        if not (self.is_manual or self.is_from_state):
            self.move(0)
            self.has_advanced = self._has_started = False

    def begin_pass(self) -> OpenPass:
        self._told_before_pass = self._told_count
        return super().begin_pass()

    def start(self, share: Share, count: int, ids_checksum: int | None) -> range:
        numbers = super().start(share, count, ids_checksum)
        self.followed, self._has_started = None, True
        return numbers

    def note_length(self, count: int) -> None:
        """Records that the length was asked for, when the epoch had `count` batches in all."""
        self._was_measured = self._was_measured or not self._has_started
        self._told_count = count

    def follow(self, number: int, is_at_end: Callable[[], bool], may_be_late: bool = False) -> None:
        """Moves to the epoch that a framework means by this number.

        It `may_be_late` in a user's own DataLoader, whose workers may have begun the epoch already.
        """
        number = as_integer("epoch", number, 0)
        # Lightning begins its first pass before it gives the epoch. If the program has looked at a
        # batch, that pass is a later epoch, and Lightning keeps the smaller of the two lengths.
        is_ahead = self.has_advanced and self.is_open and not (self.is_manual or self.is_chosen)
        if is_ahead and (may_be_late or not self.due):
            self._held_count = min(self._told_before_pass, self._told_count) or None
            if self.due and number < self.epoch:  # Workers have begun this epoch, so it stands.
                self._shift = self.epoch - number
        self.is_manual = True
        if may_be_late and self.due and not self.is_chosen and number + self._shift == self.epoch:
            return
        if self._is_counted and self.due > self.ranks:  # After one step, it may be a zipped loader.
            self._unused = self.epoch + 1
        self._has_started, self.followed, self._is_counted = True, number, is_counting_passes()
        self.count = self._held_count or self.count
        if not (self._is_counted and self.is_shuffled) or self.is_chosen or may_be_late:
            self._unused = 0
        if not self.is_chosen:
            if number + self._shift < self._unused:  # The loader is new, or its loop was left.
                self._shift = self._unused - number
                self.warn_of_drift(self.ranks)
            self.move(number + self._shift)
        elif number > self.epoch:
            self.move(number)
            self._shift = 0
        else:  # The program's choice stands, and the framework's numbers count on from it.
            is_behind = number < self.epoch or (number == 0 and self._is_counted)
            if self.was_loaded and is_behind and is_at_end():
                self.move(self.epoch + 1)
            self._shift = self.epoch - number

    @property
    def wants_count(self) -> bool:
        """Whether `count` should be fixed now. A state from mid-epoch has its own batches."""
        is_pinned = self.is_from_state and self.first > 0
        return self._was_measured and self.count is None and not (is_pinned or self._held_count)

    @property
    def has_resumed_uncounted(self) -> bool:
        """Whether Lightning has begun a pass within epoch 0, from a state that had no `count`.

        Its first pass starts the workers before it gives the epoch, so the first states lack it.
        """
        is_resumed = self.is_from_state and self._has_started and not self.is_chosen
        is_uncounted = self._was_measured and self.count is None and self.epoch == 0
        is_lightning = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
        return is_resumed and is_uncounted and is_lightning


def _frameworks_loader(method: str) -> Any:
    """Returns the loader of Accelerate or Fabric from whose method of this name we are called."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _COUNTING_MODULES:
            return frame.f_locals.get("self")
    return None


def is_set_by_accelerate() -> bool:
    return _frameworks_loader("set_epoch") is not None


def is_counting_passes() -> bool:
    """Whether `set_epoch` is being called by a framework's loader, with its count of passes.

    Only the call stack tells that from a program's own call, which must be obeyed. So must a loader
    that is about to skip the batches from before a checkpoint.
    """
    if (loader := _frameworks_loader("__iter__")) is None:
        return False
    skips = hasattr(getattr(loader, "batch_sampler", None), "skip_batches")
    return not (skips or getattr(loader, "next_iter_state", None))


def share_under_accelerate(world_size: int) -> Share | None:
    """Returns the share of all Accelerate's ranks, if it runs. `world_size` is the sampler's."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    running = state.AcceleratorState()
    ranks = running.num_processes
    if parallelism := getattr(running, "parallelism_config", None):
        ranks //= parallelism.tp_size * parallelism.cp_size  # These split a model, not the batches.
    if ranks > 1 and world_size > 1:
        raise UsageError(
            f"the sampler has world_size={world_size}, and Accelerate would divide its batches "
            "among the ranks again, so most would never be seen. Make the sampler without rank= "
            "and world_size=, or do not pass this loader to `accelerator.prepare`."
        )
    return Share(None, ranks)
