"""An archive that grows in place."""

import os
from collections.abc import Iterable

from featstore.errors import BusyError, ExistsError, storage_error
from featstore.storage import posix
from featstore.storage.files import LockedFile, make_folder
from featstore.storage.location import Location
from featstore.storage.posix import sync_file, sync_folder

_TAIL_BYTES = 64
_PATIENCE = 0.05  # seconds, for a reader that is asking whether the archive has a writer


class LocalSink:
    """A local file under its writer's lock. Nothing is buffered, so a kill loses no written byte.

    Opening never truncates. For one thread at a time.
    """

    def __init__(self, location: Location, exclusive: bool) -> None:
        self.location = location
        self.spool_folder: str | None = os.path.dirname(location.path)
        taken = ExistsError(
            f"{location}: the file exists. Use mode='a' to add to it, or mode='w' to replace it."
        )
        busy = "another writer has this archive open. Give each writer an archive of its own."
        try:
            make_folder(os.path.dirname(location.path))
            flags = os.O_CREAT | (os.O_EXCL if exclusive else 0)
            self._file = LockedFile(location, flags, busy, _PATIENCE)
            # By its path, since some network file systems number an open file differently.
            self._opened = os.stat(location.path)
            status = os.fstat(self._file.fd)
            self._size, self._time = status.st_size, status.st_mtime_ns
            self._tail = self._read_tail(min(self._size, _TAIL_BYTES))
        except FileExistsError:
            raise taken from None
        except OSError as error:
            raise storage_error(str(location), "open it for writing", error) from None
        self._has_failed = False
        self.has_moved = False
        if exclusive and self._size:  # Another writer came and went between create and lock.
            self.close()
            raise taken

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        fd = self._file.fd
        try:
            status = os.fstat(fd)
            self._check_sole_writer(status)
            is_unsure, self._has_failed = self._has_failed, True
            if status.st_size != offset or is_unsure:
                os.ftruncate(fd, offset)
                self._size = offset
                self._tail = self._read_tail(min(offset, _TAIL_BYTES))
            for part in parts:
                self._tail = part[-_TAIL_BYTES:]
                offset = posix.write_at(fd, offset, part)
            self._size = offset
            self._look_at_path()
            self._has_failed = False
        except OSError as error:
            raise storage_error(str(self.location), "write to it", error) from None

    def sync(self) -> None:
        try:
            sync_file(self._file.fd)
            if not self.has_moved:
                sync_folder(os.path.dirname(self.location.path))
        except OSError as error:
            raise storage_error(str(self.location), "sync it", error) from None

    def commit(self) -> None:
        self.sync()

    def close(self) -> None:
        self._file.close()

    def _look_at_path(self) -> None:
        try:
            status = os.stat(self.location.path)
        except (FileNotFoundError, NotADirectoryError):
            self.has_moved = True
        else:
            self.has_moved = not os.path.samestat(status, self._opened)
            self._time = status.st_mtime_ns

    def _read_tail(self, size: int) -> bytes:
        return posix.read_at(self._file.fd, self._size - size, size)

    def _is_as_left(self, status: os.stat_result) -> bool:
        """A new time alone proves nothing: `touch` sets one, and so does an NFS server."""
        return status.st_size == self._size and (
            status.st_mtime_ns == self._time or self._read_tail(len(self._tail)) == self._tail
        )

    def _check_sole_writer(self, status: os.stat_result) -> None:
        """Locks are advisory, and some file systems have none."""
        if status.st_nlink == 0 or not (self._has_failed or self._is_as_left(status)):
            raise BusyError(
                f"{self.location}: another program changed or deleted the file while it was being "
                "written. Run `featstore verify` on it, and write to another archive."
            )
