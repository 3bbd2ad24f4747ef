"""The backend for local disks and mounts, where an archive grows in place."""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, NamedTuple

from featstore import system
from featstore.errors import BusyError, ExistsError, MissingFileError, storage_error
from featstore.storage.durability import LockedFile, make_folder, start_draft
from featstore.storage.location import Location
from featstore.storage.source import Cursor, LocalSource, Source
from featstore.system import sync_file, sync_folder

_TAIL_BYTES = 64
_WRITE_BACK_BYTES = 2**23  # The disk gets this much at a time, while more is encoded.
_PATIENCE = 0.05  # seconds to wait for the lock, which `is_locked` holds for an instant

Suffixes = str | tuple[str, ...]


class FileStatus(NamedTuple):
    """What a listing of a folder tells about a file."""

    size: int
    version_tag: str  # see `Source.version_tag`
    mtime_ns: int  # A server's file has a hash of its version here, or 0 if it has no version.


class LocalSink:
    """A local archive under its writer's lock. Nothing is buffered, so a kill loses no byte.

    Opening it never truncates the file. Only one thread may use it at a time.
    """

    def __init__(self, location: Location, exclusive: bool) -> None:
        self.location = location  # where the bytes written so far can be read
        self.spool_folder = os.path.dirname(location.path)  # for bytes that wait to be appended
        taken = ExistsError(
            f"{location}: the file exists. Use mode='a' to add to it, or mode='w' to replace it."
        )
        busy = "another writer has this archive open. Give each writer an archive of its own."
        try:
            make_folder(os.path.dirname(location.path))
            flags = os.O_CREAT | (os.O_EXCL if exclusive else 0)
            self._file = LockedFile(location, flags, busy, _PATIENCE)
            # Stat the path, since some network file systems give an open file another inode number.
            self._opened = os.stat(location.path)
            status = os.fstat(self._file.fd)
            self._size, self._time = status.st_size, status.st_mtime_ns
            self._written_back = self._size
            self._tail = self._read_tail(min(self._size, _TAIL_BYTES))
        except FileExistsError:
            raise taken from None
        except OSError as error:
            raise storage_error(str(location), "open it for writing", error) from None
        self._has_failed = False
        self.has_moved = False  # whether the file was renamed or deleted, as of the latest write
        if exclusive and self._size:  # Another writer used the file before we locked it.
            self.close()
            raise taken

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        """Writes `parts` at `offset`, and drops whatever the file held from there on."""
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
                offset = system.write_at(fd, offset, part)
            self._size = offset
            if offset - self._written_back >= _WRITE_BACK_BYTES:
                system.start_writeback(fd, self._written_back)
                self._written_back = offset
            self._notice_move()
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

    commit = sync  # The file already has its final name.

    def close(self) -> None:
        self._file.close()

    def _notice_move(self) -> None:
        try:
            status = os.stat(self.location.path)
        except (FileNotFoundError, NotADirectoryError):
            self.has_moved = True
        else:
            self.has_moved = not os.path.samestat(status, self._opened)
            self._time = status.st_mtime_ns

    def _read_tail(self, size: int) -> bytes:
        return system.read_at(self._file.fd, self._size - size, size)

    def _is_unchanged(self, status: os.stat_result) -> bool:
        """Compares the size and last bytes, since `touch` and NFS also change the time."""
        return status.st_size == self._size and (
            status.st_mtime_ns == self._time or self._read_tail(len(self._tail)) == self._tail
        )

    def _check_sole_writer(self, status: os.stat_result) -> None:
        """Raises if another program changed the file. Locks are advisory, and may be missing."""
        if status.st_nlink == 0 or not (self._has_failed or self._is_unchanged(status)):
            raise BusyError(
                f"{self.location}: another program changed or deleted the file while it was being "
                "written. Run `featstore verify` on it, and write to another archive."
            )


class LocalBackend:
    """The operations on paths. `Server` in remote/backends.py has the same ones for URLs."""

    is_local: bool = True
    can_list = True  # whether it can list folders, and so expand glob patterns
    is_shared = True  # whether other processes see the files that this process writes
    requests_at_once = 1  # how many requests are worth making in parallel
    read_ahead = 2**12  # the size of one request, for a file that is read in order
    search_bytes = 2**26  # how much to read when searching for something that may be absent

    def refer(self, location: Location, start: bytes = b"") -> Source:
        return LocalSource(location)

    open = refer

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        """Copies a whole file. Returns False if it has over `limit` bytes."""
        with closing(LocalSource(location)) as source:
            if limit is not None and source.size > limit:
                return False
            file.truncate(file.seek(0))
            shutil.copyfileobj(Cursor(source), file)
        file.flush()
        return True

    def exists(self, location: Location) -> bool:
        return os.path.lexists(location.path)

    def is_folder(self, location: Location) -> bool:
        return os.path.isdir(location.path)

    def may_list(self, folder: Location) -> bool:
        return True

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        """Follows links, but enters each folder only once."""
        pending, seen = [""], set()
        while pending:
            prefix = pending.pop()
            path = system.absolute(os.path.join(folder.path, prefix))
            try:
                status = os.stat(path)
                if (status.st_dev, status.st_ino) in seen:
                    continue
                seen.add((status.st_dev, status.st_ino))
                with os.scandir(path) as scan:
                    entries = [entry for entry in scan if not entry.name.startswith(".")]
            except OSError as error:
                raise storage_error(str(folder.join(prefix)), "list it", error) from None
            for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
                if entry.is_dir():
                    if entry.name != "lost+found":
                        pending.append(f"{prefix}{entry.name}/")
                elif entry.name.lower().endswith(suffixes):
                    yield prefix + entry.name

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        """Returns the same files as `walk`, each with its status."""
        while True:
            found = {}
            for name in sorted(self.walk(folder, suffixes)):
                try:
                    found[name] = local_status(folder.join(name))
                except MissingFileError:
                    if os.path.lexists(folder.join(name).path):
                        raise  # It is a broken link.
                    break  # The file was just deleted, so list again to find its replacement.
            else:
                return found

    def glob(self, pattern: Location) -> list[Location]:
        found = [] if self.exists(pattern) else glob.glob(pattern.name, recursive=True)
        return [Location(pattern.in_own_style(path)) for path in sorted(found)]

    def open_sink(self, location: Location, mode: str) -> LocalSink:
        return LocalSink(location, mode == "x")

    @contextmanager
    def whole_file(self, location: Location, replace: bool) -> Iterator[IO[bytes]]:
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

    def move(self, source: Location, target: Location) -> None:
        system.replace(source.path, target.path)
        sync_folder(target.parent.path)

    def remove_file(self, file: Location) -> None:
        try:
            with suppress(FileNotFoundError):
                system.unlink(file.path)
        except OSError as error:
            raise storage_error(str(file), "delete it", error) from None

    def remove_folder(self, folder: Location) -> None:
        system.remove_tree(folder.path)


def local_status(location: Location) -> FileStatus:
    try:
        status = os.stat(location.path)
    except OSError as error:
        raise storage_error(str(location), "open it", error) from None
    return FileStatus(status.st_size, str(status.st_mtime_ns), status.st_mtime_ns)
