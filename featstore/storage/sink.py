"""Where an archive's bytes go."""

import os
from collections.abc import Iterable

from featstore.errors import BusyError, ExistsError, storage_error
from featstore.storage.files import LockedFile, make_folder, sync_file, sync_folder
from featstore.storage.location import Location


class Sink:
    """A local file under its writer's lock. Nothing is buffered, so a kill loses no written byte.

    Opening never truncates. For one thread at a time.
    """

    def __init__(self, location: Location, exclusive: bool) -> None:
        self.location = location
        self.spool_folder: str | None = os.path.dirname(location.path)
        exists = ExistsError(
            f"{location}: the file exists. Use mode='a' to add to it, or mode='w' to replace it."
        )
        busy = "another writer has this archive open. Give each writer an archive of its own."
        try:
            make_folder(os.path.dirname(location.path))
            self._file = LockedFile(location, os.O_CREAT | (os.O_EXCL if exclusive else 0), busy)
            self._size = os.fstat(self._file.fd).st_size
        except FileExistsError:
            raise exists from None
        except OSError as error:
            raise storage_error(str(location), "open it for writing", error) from None
        self._has_failed = False
        if exclusive and self._size:  # Another writer came and went between create and lock.
            self.close()
            raise exists

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        """Makes the file end with `parts` at `offset`, dropping whatever lay beyond."""
        fd = self._file.fd
        try:
            self._check_sole_writer()
            self._has_failed = True
            if os.fstat(fd).st_size != offset:
                os.ftruncate(fd, offset)
            for part in parts:
                left = memoryview(part)
                while left:
                    written = os.pwrite(fd, left, offset)
                    left, offset = left[written:], offset + written
            self._size, self._has_failed = offset, False
        except OSError as error:
            raise storage_error(str(self.location), "write to it", error) from None

    def sync(self) -> None:
        try:
            sync_file(self._file.fd)
            sync_folder(os.path.dirname(self.location.path))
        except OSError as error:
            raise storage_error(str(self.location), "sync it", error) from None

    def commit(self) -> None:
        self.sync()

    def close(self) -> None:
        self._file.close()

    def _check_sole_writer(self) -> None:
        """Locks are advisory, and some file systems have none."""
        status = os.fstat(self._file.fd)
        if status.st_nlink == 0 or (status.st_size != self._size and not self._has_failed):
            raise BusyError(
                f"{self.location}: another program changed or deleted the file while it was being "
                "written. Run `featstore verify` on it, and write to another archive."
            )


def open_sink(location: Location, mode: str) -> Sink:
    return Sink(location, exclusive=mode == "x")
