"""Local files that must last: locks, synced folders, and drafts in them."""

import errno
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from featstore.errors import BusyError, FeatstoreWarning
from featstore.storage import posix
from featstore.storage.drafts import Draft, sweep
from featstore.storage.location import Location
from featstore.storage.posix import sync_folder

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05  # seconds
_ENOTSUPP = 524  # Linux's own, which Lustre, GPFS and NFS let out
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP)


class LockedFile:
    """A file opened for writing by one holder. The lock ends with the holder's process."""

    def __init__(self, location: Location, flags: int, busy: str, patience: float = 0) -> None:
        """`busy` is the message for when another holds the lock for over `patience` seconds."""
        self._file = posix.open_owned(location.path, os.O_RDWR | flags)
        self.fd = self._file.fileno()
        _held.add(self)
        try:
            wait_for_lock(partial(posix.lock, self.fd), patience)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                self._drop()
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise BusyError(f"{location}: {busy}") from None
                raise
            warnings.warn(
                f"{location}: this file system has no locks, so a second writer cannot be kept "
                "out. Make sure that there is only one.",
                FeatstoreWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        if self.fd >= 0:
            # Closing alone would not unlock while a child is between its fork and its exec.
            with suppress(OSError):
                posix.unlock(self.fd)
            self._drop()

    def _drop(self) -> None:
        self.fd = -1
        self._file.close()


def wait_for_lock(take: Callable[[], T], patience: float = math.inf) -> T:
    """Calls `take` until it no longer finds its lock held, and returns its result.

    After `patience` seconds, its `BusyError` or `BlockingIOError` is passed on.
    """
    started = time.monotonic()
    while (waited := time.monotonic() - started) < patience:
        with suppress(BusyError, BlockingIOError):
            return take()
        time.sleep(min(max(waited / 10, _FIRST_PAUSE), _LONGEST_PAUSE))
    return take()


def is_locked(location: Location) -> bool:
    """Whether a writer has the file open. Asking holds the lock for an instant."""
    with suppress(OSError), open(location.path, "rb") as file:
        try:
            posix.share_lock(file.fileno())
        except BlockingIOError:
            return True
        posix.unlock(file.fileno())  # A child that was forked meanwhile would keep it.
    return False


def make_folder(path: str) -> None:
    """Makes a folder and its parents so that they survive a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path.rstrip("/"))
        make_folder(parent)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a folder") from None
        sync_folder(parent)


def start_draft(folder: str) -> Draft:
    """Makes the folder too, and clears it of drafts that killed writers left."""
    make_folder(folder)
    sweep(folder)
    return Draft(folder)


def _drop_inherited() -> None:
    # A child that kept its copies would keep the locks after its parent died.
    for file in list(_held):
        file._drop()


_held: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()
posix.at_fork(after_in_child=_drop_inherited)
