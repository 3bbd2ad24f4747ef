"""Files that get their name only once they are whole, and leave nothing if their writer dies."""

import errno
import os
import re
import time
import zlib
from contextlib import suppress
from typing import IO

from featstore.storage import posix

_MACHINE = f"{zlib.crc32(os.fsencode(posix.MACHINE)):08x}"
_DRAFT_NAME = re.compile(r"\.[0-9a-f]{16}\.draft")
_STALE_SECONDS = 24 * 3600
_CROWD = 10_000  # entries, over which a process sweeps a folder only once
_crowded: set[str] = set()


class Draft:
    """A file being written in `folder`. Unless it was published, closing it deletes it.

    It has no name where the file system allows that. Elsewhere, as on NFS, it has a hidden one and
    is locked, so that `sweep` can tell whether its writer lives.
    """

    def __init__(self, folder: str, mode: int = 0o666) -> None:
        self._folder, self._mode = folder, mode
        self._name: str | None = None
        fd = posix.open_unnamed(folder, mode)  # If the folder is at fault, a named draft will tell.
        self.file: IO[bytes] = open(self._open_named() if fd is None else fd, "w+b")  # noqa: SIM115

    @property
    def path(self) -> str:
        """What this process can open it by."""
        return self._name or posix.path_of(self.file.fileno())

    def publish(self, path: str, replace: bool = True) -> None:
        """Gives it its name, on the same file system. It syncs nothing."""
        self.file.flush()
        if self._name is None:
            if not replace and posix.give_name(self.file.fileno(), path):
                return
            self._give_hidden_name()  # A link cannot replace a file.
        if not replace and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        os.replace(self.path, path)
        self._name = None

    def close(self) -> None:
        if self._name:
            with suppress(OSError):
                os.unlink(self._name)
        # What matters was flushed by `publish`. A full disk would only repeat its error here.
        with suppress(OSError):
            self.file.close()

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_named(self) -> int:
        while True:
            self._name = self._new_name()
            fd = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._mode)
            _lock(fd, wait=True)
            if os.path.lexists(self._name):  # A sweep may have come before the lock.
                return fd
            os.close(fd)

    def _give_hidden_name(self) -> None:
        _lock(self.file.fileno(), wait=True)
        if posix.give_name(self.file.fileno(), name := self._new_name()):
            self._name = name
            return
        import shutil

        with self.file as unnamed:
            self.file = open(self._open_named(), "w+b")  # noqa: SIM115
            unnamed.seek(0)
            shutil.copyfileobj(unnamed, self.file)
        self.file.flush()
        posix.sync_file(self.file.fileno())

    def _new_name(self) -> str:
        return os.path.join(self._folder, f".{_MACHINE}{os.urandom(4).hex()}.draft")


def temporary_draft() -> Draft:
    """In the temporary folder, and private to the user."""
    import tempfile

    sweep(tempfile.gettempdir())
    return Draft(tempfile.gettempdir(), 0o600)


def sweep(folder: str) -> None:
    """Deletes the drafts of dead writers.

    Some file systems lock within one machine only, so the drafts of other machines get a day.
    """
    if folder in _crowded:
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for number, entry in enumerate(entries):
            if number == _CROWD:
                _crowded.add(folder)
            if _DRAFT_NAME.fullmatch(entry.name):
                with suppress(OSError):
                    _delete_if_dead(entry)


def _delete_if_dead(entry: "os.DirEntry[str]") -> None:
    fd = os.open(entry.path, os.O_RDWR | posix.NO_LINKS | posix.NO_WAIT)
    try:
        is_unlocked = _lock(fd, wait=False)
        is_stale = time.time() - os.fstat(fd).st_mtime > _STALE_SECONDS
        if is_stale or (is_unlocked and entry.name[1:].startswith(_MACHINE)):
            os.unlink(entry.path)
    finally:
        os.close(fd)


def _lock(fd: int, wait: bool) -> bool:
    """False where there are no locks. Raises `BlockingIOError` if another holds it."""
    try:
        posix.lock(fd, wait)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
