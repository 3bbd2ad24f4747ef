"""A cache's folder: who may use it, how much it holds, and what makes room.

A full cache keeps what it has of the store that is being read. Under a shuffle an array is next
needed about an epoch later, so evicting the least recently used would drop most before their turn.
"""

import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache

from featstore.errors import BusyError
from featstore.storage import posix
from featstore.storage.disk_cache.mirror import BLOCK, Mirror
from featstore.storage.disk_cache.options import CacheOptions
from featstore.storage.files import LockedFile
from featstore.storage.location import Location

_MIRROR = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}")
_USAGE = "usage"
_OVERHEAD = 4 * BLOCK  # that a write may take beside its data: a header, checksums and an extent
_PAUSE_SECONDS = 30  # without filling, after the cache was found full or failed
_OWN_IDLE_SECONDS = 7 * 86_400
_LOCK_SECONDS = 1.0
_FREE_SHARE = 0.1  # of the disk, which a cache with no limit leaves

Fill = tuple[Mirror, int, bytes]  # with the number of the first block


class CacheFolder:
    """Processes take turns to write, and keep the count of its bytes in a file."""

    def __init__(self, options: CacheOptions) -> None:
        self._options, self.since = options, options.since
        self.path = os.path.join(options.folder, f"featstore-{posix.user()}")
        self._paused_until, self._has_warned, self._has_measured = 0.0, False, False
        self.is_usable = False
        with self._going_on():
            os.makedirs(options.folder, 0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            status = os.lstat(self.path)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != posix.user():
                raise PermissionError(0, "it is not this user's own folder")
            self.is_usable = True

    def fill(self, fills: Sequence[Fill]) -> None:
        """With as many as fit. It never raises: the cache only makes reads quicker."""
        if not (fills and self.is_usable) or time.monotonic() < self._paused_until:
            return
        with self._going_on(), closing(self._locked()) as lock:
            usage = lock.fd
            counted = posix.read_at(usage, 0, 16)
            used = int.from_bytes(counted[:8], "little")
            wanted = sum(len(data) + _OVERHEAD for _, _, data in fills)
            limit = self._limit(used)
            if not self._has_measured or counted != _counter(used) or used + wanted > limit:
                used, self._has_measured = self._make_room(fills[0][0], limit, wanted), True
            posix.write_at(
                usage, 0, _counter(min(used + wanted, max(limit, used)))
            )  # in case of a kill
            for mirror, first, data in fills:
                if used + len(data) + len(data) // 512 + _OVERHEAD > limit:
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
                else:
                    used += _write(mirror, first, data)
            posix.write_at(usage, 0, _counter(max(used, 0)))

    def _limit(self, used: int) -> int:
        if self._options.limit is not None:
            return self._options.limit
        disk = shutil.disk_usage(self.path)
        return used + max(disk.free - int(_FREE_SHARE * disk.total), 0)

    def _make_room(self, own: Mirror, limit: int, wanted: int) -> int:
        """Evicts what no one has read since this reader began. Gives the bytes that are left."""
        store, now = os.path.basename(own.path).partition("-")[0], time.time()
        with os.scandir(self.path) as entries:
            files = [(entry.stat(), entry) for entry in entries if _MIRROR.fullmatch(entry.name)]
        used = BLOCK + os.stat(self.path).st_size + sum(_on_disk(status) for status, _ in files)
        # First other stores' files, and of those the oldest.
        files.sort(key=lambda pair: (pair[1].name.startswith(store), pair[0].st_mtime))
        for status, entry in files:
            idle_since = now - _OWN_IDLE_SECONDS if entry.name.startswith(store) else self.since
            is_over = self._options.limit is not None and used > limit
            if is_over or (used + wanted > limit and status.st_mtime < idle_since):
                os.unlink(entry.path)
                used -= _on_disk(status)
        return used

    def _locked(self) -> LockedFile:
        os.makedirs(self.path, 0o700, exist_ok=True)  # It is safe to delete at any time.
        usage, busy = Location(os.path.join(self.path, _USAGE)), "another process keeps its lock"
        try:
            return LockedFile(usage, os.O_CREAT | posix.NO_LINKS, busy, _LOCK_SECONDS)
        except BusyError:
            raise BlockingIOError(0, busy) from None

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if self._has_warned:
                return
            self._has_warned = True
            logging.getLogger("featstore").warning(
                "Cannot add to the cache in %s: %s. Reads go on without it.",
                self.path,
                error.strerror,
            )


@lru_cache(64)
def folder_for(options: CacheOptions) -> CacheFolder:
    return CacheFolder(options)


def _write(mirror: Mirror, first: int, data: bytes) -> int:
    """Gives the bytes that the folder has gained."""
    flags = os.O_RDWR | os.O_CREAT | posix.NO_LINKS
    with posix.OwnedFile(os.open(mirror.path, flags, 0o600)) as file:
        if mirror.is_in(file.fileno()):
            before = _on_disk(os.fstat(file.fileno()))
            mirror.write_blocks(file.fileno(), first, data)
            return _on_disk(os.fstat(file.fileno())) - before
        freed = _on_disk(os.fstat(file.fileno()))
    os.unlink(mirror.path)  # Whoever still reads the other version keeps its file.
    with posix.OwnedFile(os.open(mirror.path, flags | os.O_EXCL, 0o600)) as file:
        posix.write_at(file.fileno(), 0, mirror.header)
        mirror.write_blocks(file.fileno(), first, data)
        return _on_disk(os.fstat(file.fileno())) - freed


def _on_disk(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _counter(used: int) -> bytes:
    """Twice, so that damage shows."""
    return used.to_bytes(8, "little") * 2
