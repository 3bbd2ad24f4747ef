"""Files that must last: locks, synced folders, and files that appear whole."""

import errno
import fcntl
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from featstore.errors import BusyError, FeatstoreWarning, storage_error
from featstore.storage.drafts import Draft, sweep
from featstore.storage.location import Location

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class LockedFile:
    """A file opened for writing by one holder. The lock ends with the holder's process."""

    fd = -1

    def __init__(self, location: Location, flags: int, busy: str) -> None:
        """`busy` is the message for when another holds the lock."""
        self.fd = os.open(location.path, os.O_RDWR | flags, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
                fcntl.flock(self.fd, fcntl.LOCK_UN)
            self._drop()

    def _drop(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = _drop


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


def sync_file(fd: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync stops at the drive.
        with suppress(OSError):
            fcntl.fcntl(fd, full_sync)
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        # Some file systems cannot sync a folder, and a drop box cannot be opened.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES):
            raise


def start_draft(folder: str) -> Draft:
    """Makes the folder too, and clears it of drafts that killed writers left."""
    make_folder(folder)
    sweep(folder)
    return Draft(folder)


@contextmanager
def whole_file(location: Location, replace: bool = True) -> Iterator[IO[bytes]]:
    """A file that becomes `location` when the block ends cleanly, and otherwise never appears."""
    if location.is_remote:
        import tempfile

        from featstore.storage.remote.objects import upload

        sweep(tempfile.gettempdir())
        with Draft(tempfile.gettempdir(), 0o600) as spool:
            yield spool.file
            spool.file.flush()
            upload(spool.path, location, exclusive=not replace)
        return
    folder = os.path.dirname(location.path)
    try:
        with start_draft(folder) as draft:
            yield draft.file
            draft.file.flush()
            sync_file(draft.file.fileno())
            draft.publish(location.path, replace)
        sync_folder(folder)
    except OSError as error:
        raise storage_error(str(location), "write it", error) from None


def _drop_inherited() -> None:
    # A child that kept its copies would keep the locks after its parent died.
    for file in list(_held):
        file._drop()


_held: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited)
