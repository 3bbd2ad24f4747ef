"""The disk cache's files: a sparse mirror of each cached file, in a folder of limited size.

A full cache keeps what it has of the store that is being read. Under a shuffle an array is next
needed about an epoch later, so evicting the least recently used would drop most before their turn.
"""

import hashlib
import logging
import os
import re
import shutil
import stat
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from featstore import system
from featstore.errors import BusyError
from featstore.format.blocks import crc32c
from featstore.storage.durability import LockedFile
from featstore.storage.location import CachedLocation, CacheOptions, Location
from featstore.storage.source import ByteRange

BLOCK = 4096
_VERSION_BYTES, _COUNTER_BYTES = 32, 16
_HEADER_BYTES = _VERSION_BYTES + _COUNTER_BYTES
_TOUCH_SECONDS = 60
# The parameters of a signed URL change while the file stays the same. They are ignored only if the
# URL has a signature, since otherwise they may select the file.
_SIGNATURE = re.compile(r"(?i)(x-amz-|x-goog-)?signature|sig")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-[\w-]+|signature|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|sig|s[eptvr]|spr|sk(oid|tid|[tesv])"
)
_TOKENS = ("token", "access_token")  # These are ignored too, if the path names the file.
_FILE_SUFFIXES = (".lca", ".h5", ".hdf5")


def mirror_name(location: CachedLocation) -> str:
    """Returns a mirror's file name: hashes of the store and of the file, without credentials."""
    file = location.origin
    return f"{_hash_of(location.store, [])[:16]}-{_hash_of(file, _naming_parameters(file))[:32]}"


class Miss(NamedTuple):
    """A range that is not wholly cached, as three runs of whole blocks."""

    number: int  # the range's position among those that were asked for
    head: bytes
    lacking: ByteRange
    tail: bytes


def cut(blocks: bytes, part: ByteRange) -> bytes:
    """Returns a range, given the blocks that it touches."""
    return blocks[part.offset % BLOCK :][: part.size]


class Mirror:
    """A sparse local copy of one version of one file.

    It holds a hash of the version, a count of the bytes that it takes on the disk, a checksum for
    each block, and the blocks. A checksum is zero until its block has been written, so a kill
    cannot leave a partial block that looks valid.
    """

    def __init__(self, path: str, size: int, version_tag: str) -> None:
        self.path, self._size = path, size
        self._header = hashlib.sha256(ascii(("featstore", 2, size, version_tag)).encode()).digest()
        self._data = -(-(_HEADER_BYTES + 4 * -(-size // BLOCK)) // BLOCK) * BLOCK

    def read(
        self, parts: Sequence[ByteRange], checks: bool, since: float
    ) -> tuple[list[bytes], list[Miss]]:
        """Returns the bytes of each range, which are empty for a miss, and the misses.

        Without `checks`, it verifies only a range that includes the file's header.
        """
        answers, misses = [b""] * len(parts), []
        with self._open(since) or nullcontext() as file:
            for number, part in enumerate(parts):
                blocks = self._blocks_of(part)
                found: list[Any] = [None] * len(blocks)
                if file and blocks:
                    with suppress(OSError):
                        if part.offset and not checks and (data := self._peek(file.fileno(), part)):
                            answers[number] = data
                            continue
                        found = self._read_blocks(file.fileno(), blocks)
                if None not in found:
                    answers[number] = cut(b"".join(found), part)
                    continue
                first, stop = found.index(None), len(found) - found[::-1].index(None)
                lacking = ByteRange(blocks[first] * BLOCK, (stop - first) * BLOCK)
                misses.append(
                    Miss(number, b"".join(found[:first]), lacking, b"".join(found[stop:]))
                )
        return answers, misses

    def write(self, offset: int, data: bytes) -> int:
        """Writes blocks, and returns by how many bytes the folder grew."""
        flags = os.O_RDWR | os.O_CREAT | system.NO_LINKS
        with system.OwnedFile(system.open_descriptor(self.path, flags, 0o600)) as file:
            if self._is_in(file.fileno()):
                return self._write_blocks(file.fileno(), offset, data)
            freed = _read_count(file.fileno(), _VERSION_BYTES) or 0
        system.unlink(self.path)  # A process that is reading the old version keeps its open file.
        with system.OwnedFile(system.open_descriptor(self.path, flags | os.O_EXCL, 0o600)) as file:
            system.make_sparse(file.fileno())
            system.write_at(file.fileno(), 0, self._header)
            return self._write_blocks(file.fileno(), offset, data) - freed

    def drop(self, ranges: Iterable[ByteRange]) -> None:
        with suppress(OSError), system.open_owned(self.path, os.O_RDWR | system.NO_LINKS) as file:
            for blocks in map(self._blocks_of, ranges):
                if any(sums := _checksums(file.fileno(), blocks)):
                    at = _HEADER_BYTES + 4 * blocks.start
                    system.write_at(file.fileno(), at, bytes(len(sums)))

    def _open(self, since: float) -> system.OwnedFile | None:
        """Opens the mirror and marks it as in use, if it exists and has this version."""
        with suppress(OSError):
            file = system.open_owned(self.path, os.O_RDONLY | system.NO_LINKS | system.NO_WAIT)
            if self._is_in(file.fileno()):
                with suppress(OSError):  # The disk may be read-only.
                    if os.fstat(file.fileno()).st_mtime < max(since, time.time() - _TOUCH_SECONDS):
                        os.utime(self.path, (time.time(), time.time()))
                return file
            file.close()
        return None

    def _is_in(self, fd: int) -> bool:
        return system.read_at(fd, 0, _VERSION_BYTES) == self._header

    def _blocks_of(self, part: ByteRange) -> range:
        stop = min(part.offset + part.size, self._size)
        return range(part.offset // BLOCK, -(-stop // BLOCK) if stop > part.offset else 0)

    def _peek(self, fd: int, part: ByteRange) -> bytes | None:
        """Reads a range without verifying it. Returns None unless all of it is cached."""
        blocks, size = self._blocks_of(part), min(part.size, self._size - part.offset)
        sums = _checksums(fd, blocks)
        if len(sums) < 4 * len(blocks) or 0 in sums[3::4]:
            return None
        data = system.read_at(fd, self._data + part.offset, size)
        return data if len(data) == size else None

    def _read_blocks(self, fd: int, blocks: range) -> list[bytes | None]:
        """Reads and verifies blocks. Returns None for each that is absent or damaged."""
        if not any(sums := _checksums(fd, blocks)):
            return [None] * len(blocks)
        data = system.read_at(fd, self._data + blocks.start * BLOCK, len(blocks) * BLOCK)
        parts = (data[n * BLOCK : (n + 1) * BLOCK] for n in range(len(blocks)))
        return [
            part if sums[4 * n : 4 * n + 4] == _checksum(part, blocks[n]) else None
            for n, part in enumerate(parts)
        ]

    def _write_blocks(self, fd: int, offset: int, data: bytes) -> int:
        blocks = self._blocks_of(ByteRange(offset, len(data)))
        present = sum(map(bool, _checksums(fd, blocks)[3::4]))
        before = _read_count(fd, _VERSION_BYTES) or 0
        system.write_at(fd, self._data + offset, data)
        sums = (_checksum(data[n * BLOCK : (n + 1) * BLOCK], at) for n, at in enumerate(blocks))
        system.write_at(fd, _HEADER_BYTES + 4 * blocks.start, b"".join(sums))
        # We count too, because some file systems, such as ZFS, report new blocks seconds late.
        after = max(before + BLOCK * (len(blocks) - present), system.bytes_on_disk(fd))
        _write_count(fd, _VERSION_BYTES, after)
        return after - before


def _checksums(fd: int, blocks: range) -> bytes:
    return system.read_at(fd, _HEADER_BYTES + 4 * blocks.start, 4 * len(blocks))


def _checksum(block: bytes, number: int) -> bytes:
    """Returns a block's checksum, whose last byte is never 0."""
    return struct.pack("<I", crc32c(block, number & 0xFFFFFFFF) | 2**31)


def _naming_parameters(file: Location) -> list[tuple[str, str]]:
    url = urlsplit(file.path if file.is_http else "")
    query = parse_qsl(url.query, keep_blank_values=True, encoding="latin-1")
    if any(_SIGNATURE.fullmatch(name) for name, _ in query):
        query = [pair for pair in query if not _SIGNING.fullmatch(pair[0])]
    if url.path.lower().endswith(_FILE_SUFFIXES):
        query = [pair for pair in query if pair[0] not in _TOKENS]
    return query


def _hash_of(location: Location, query: list[tuple[str, str]]) -> str:
    options = location.options
    endpoint = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")
    place = location.path if location.is_local else location.name
    return hashlib.sha256(ascii((place, query, endpoint)).encode()).hexdigest()


_MIRROR = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}")
_USAGE = "usage"
_OVERHEAD = 4 * BLOCK  # bytes that a write may add: a header, checksums and an extent
_PAUSE_SECONDS = 30  # Nothing is added for this long after the cache was full or failed.
_OWN_IDLE_SECONDS = 7 * 86_400
_LOCK_SECONDS = 1.0
_FREE_SHARE = 0.1  # the share of the disk that a cache with no limit leaves free

Fill = tuple[Mirror, int, bytes]  # a mirror, the offset of a block, and data from there on


class CacheFolder:
    """The folder of mirrors. Processes take turns to write, and count its bytes in a file."""

    def __init__(self, options: CacheOptions) -> None:
        self._options, self.since = options, options.since
        self.path = os.path.join(options.folder, f"featstore-{system.user()}")
        self._paused_until, self._has_warned, self._has_measured = 0.0, False, False
        self.is_usable = False
        with self._pausing_on_errors():
            os.makedirs(options.folder, 0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            status = os.lstat(self.path)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != system.user():
                raise PermissionError(0, "it is not this user's own folder")
            self.is_usable = True

    def fill(self, fills: Sequence[Fill]) -> None:
        """Adds as much of the data as fits. It never raises, since reads work without it."""
        if not (fills and self.is_usable) or time.monotonic() < self._paused_until:
            return
        with self._pausing_on_errors(), closing(self._locked()) as lock:
            counted = _read_count(lock.fd, 0)
            used = counted or 0
            wanted = sum(len(data) + _OVERHEAD for _, _, data in fills)
            limit = self._limit(used)
            if not self._has_measured or counted is None or used + wanted > limit:
                used, self._has_measured = self._make_room(fills[0][0], limit, wanted), True
            # The bytes are counted before they are written, in case this process is killed.
            _write_count(lock.fd, 0, min(used + wanted, max(limit, used)))
            for mirror, offset, data in fills:
                if used + len(data) + len(data) // 512 + _OVERHEAD > limit:
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
                else:
                    used += mirror.write(offset, data)
            _write_count(lock.fd, 0, max(used, 0))

    def _limit(self, used: int) -> int:
        if self._options.limit is not None:
            return self._options.limit
        disk = shutil.disk_usage(self.path)
        return used + max(disk.free - int(_FREE_SHARE * disk.total), 0)

    def _make_room(self, own: Mirror, limit: int, wanted: int) -> int:
        """Evicts mirrors that were not read since this reader began. Returns the bytes in use."""
        store, now = os.path.basename(own.path).partition("-")[0], time.time()
        with os.scandir(self.path) as entries:
            files = [(entry.stat(), entry) for entry in entries if _MIRROR.fullmatch(entry.name)]
        sizes = {entry.name: _on_disk(entry.path, status) for status, entry in files}
        used = BLOCK + os.stat(self.path).st_size + sum(sizes.values())
        # Evict other stores' files first, and the oldest of those first.
        files.sort(key=lambda pair: (pair[1].name.startswith(store), pair[0].st_mtime))
        for status, entry in files:
            idle_since = now - _OWN_IDLE_SECONDS if entry.name.startswith(store) else self.since
            is_over = self._options.limit is not None and used > limit
            if is_over or (used + wanted > limit and status.st_mtime < idle_since):
                system.unlink(entry.path)
                used -= sizes[entry.name]
        return used

    def _locked(self) -> LockedFile:
        os.makedirs(self.path, 0o700, exist_ok=True)  # Users may delete the folder at any time.
        usage, busy = Location(os.path.join(self.path, _USAGE)), "another process keeps its lock"
        try:
            return LockedFile(usage, os.O_CREAT | system.NO_LINKS, busy, _LOCK_SECONDS)
        except BusyError:
            raise BlockingIOError(0, busy) from None

    @contextmanager
    def _pausing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if not self._has_warned:
                self._has_warned = True
                message = "Cannot add to the cache in %s: %s. Reads go on without it."
                logging.getLogger("featstore").warning(message, self.path, error.strerror)


@lru_cache(64)
def folder_for(options: CacheOptions) -> CacheFolder:
    return CacheFolder(options)


def _on_disk(path: str, status: os.stat_result) -> int:
    """Returns the bytes that a mirror takes, by the larger of its own count and the system's."""
    with suppress(OSError), system.open_owned(path, os.O_RDONLY | system.NO_WAIT) as file:
        return max(_read_count(fd := file.fileno(), _VERSION_BYTES) or 0, system.bytes_on_disk(fd))
    return status.st_size


def _read_count(fd: int, offset: int) -> int | None:
    """Returns a count of bytes, or None if it is missing or damaged."""
    data = system.read_at(fd, offset, _COUNTER_BYTES)
    is_intact = len(data) == _COUNTER_BYTES and data[:8] == data[8:]
    return int.from_bytes(data[:8], "little") if is_intact else None


def _write_count(fd: int, offset: int, count: int) -> None:
    """Writes the count twice, so that damage can be detected."""
    system.write_at(fd, offset, count.to_bytes(8, "little") * 2)
