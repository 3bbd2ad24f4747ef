"""Decides which epoch a pass over the data belongs to, for samplers and frame batches alike."""

import warnings
import weakref
from typing import Any

from featstore.errors import FeatstoreWarning


class OpenPass:
    """Held by a pass's iterator, so that it lives until the loop ends or is left."""


class EpochCounter:
    """Each pass starts the next epoch, until `set_epoch` is first called.

    A pass begins at `iter`. If the pass before it has not delivered a batch yet, both share an
    epoch, which keeps zipped loaders aligned. Unshuffled data stays in its epoch, and only starts
    again from the first batch.
    """

    def __init__(self, epoch: int = 0, first: int = 0, *, is_shuffled: bool = True) -> None:
        self.is_manual = False  # Only `set_epoch` changes the epoch.
        self.has_advanced = False  # A pass has started an epoch by itself.
        self._step, self._has_warned = int(is_shuffled), False
        self._open: weakref.ref[OpenPass] | None = None
        self.move(epoch, first)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    def move(self, epoch: int, first: int) -> None:
        """Sets where the next pass starts. It keeps skipping until a pass reaches the end."""
        self.epoch, self.first = epoch, first
        self.pass_first = first  # of the passes that have begun, which may still have to start
        self.is_finished = self.has_delivered = self._is_empty = False

    def set_epoch(self, epoch: int, first: int = 0) -> None:
        self.is_manual = True
        self.move(epoch, first)

    @property
    def is_open(self) -> bool:
        """Whether a loop is still under way."""
        return self._open is not None and self._open() is not None

    @property
    def upcoming_epoch(self) -> int | None:
        """The epoch that the next pass will start by itself, if no loop is under way."""
        return self.epoch + self._step if self._is_used_up and not self.is_open else None

    def begin_pass(self) -> OpenPass:
        shared = self._open() if self._open else None
        if self._is_used_up:
            self.move(self.epoch + self._step, 0)
            self.has_advanced, shared = self._step > 0, None
        self.pass_first, self.is_finished = self.first, False
        opened = shared or OpenPass()
        self._open = weakref.ref(opened)
        return opened

    def note_empty_pass(self) -> None:
        """A pass that resumes at the end uses up its epoch, even if `zip` never asks it."""
        self._is_empty = True

    def note_delivery(self, epoch: int, is_last: bool = False) -> None:
        """A loop that is still in an earlier epoch does not count."""
        if epoch == self.epoch:
            self.has_delivered = True
            if is_last:
                self.first, self.is_finished = 0, True

    def warn_of_drift(self, ranks: int) -> None:
        if ranks > 1 and self.has_advanced and not (self.is_manual or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"each of the {ranks} ranks counts its own passes as epochs. If one rank makes an "
                "extra pass, even of one batch, the ranks repeat and skip items from then on. Call "
                "set_epoch(epoch) before each pass.",
                FeatstoreWarning,
                stacklevel=4,
            )

    @property
    def _is_used_up(self) -> bool:
        is_used = self.has_delivered or (self._is_empty and not self.is_open)
        return is_used and not self.is_manual
