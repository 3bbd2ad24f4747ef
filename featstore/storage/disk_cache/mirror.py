"""A sparse local copy of one version of one file.

It holds a header, a checksum for each block, and the blocks. A checksum is written after its block,
and is 0 until then, so a kill leaves nothing half there.
"""

import hashlib
import os
import re
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from featstore.format.blocks import crc32c
from featstore.storage import posix
from featstore.storage.disk_cache.options import CachedLocation
from featstore.storage.location import Location
from featstore.storage.source import ByteRange

BLOCK = 4096
_HEADER_BYTES = 32
_ABSENT = bytes(4)
_TOUCH_SECONDS = 60
# The parameters of a signed URL, which change while the file stays the same. They count as such
# only beside a signature: elsewhere they may say which file is meant.
_SIGNATURE = re.compile(r"(?i)(x-amz-|x-goog-)?signature|sig")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog)-[\w-]+|signature|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|sig|s[eptvr]|spr|sk(oid|tid|[tesv])"
)
_TOKENS = ("token", "access_token")  # Likewise, only where the path names the file.
_FILE_SUFFIXES = (".lca", ".h5", ".hdf5")


def mirror_name(location: CachedLocation) -> str:
    """The store's digest, and the file's. Neither depends on a credential."""
    file = location.origin
    return f"{_digest(location.store, [])[:16]}-{_digest(file, _naming_parameters(file))[:32]}"


class Mirror:
    def __init__(self, path: str, size: int, stamp: str) -> None:
        self.path, self._size = path, size
        self.header = hashlib.sha256(ascii(("featstore", 1, size, stamp)).encode()).digest()
        self._data = -(-(_HEADER_BYTES + 4 * -(-size // BLOCK)) // BLOCK) * BLOCK

    def open(self, since: float) -> posix.OwnedFile | None:
        """For reading, if the file is there and is of this version. It marks it as in use."""
        with suppress(OSError):
            file = posix.open_owned(self.path, os.O_RDONLY | posix.NO_LINKS | posix.NO_WAIT)
            if self.is_in(file.fileno()):
                with suppress(OSError):  # The disk may be read-only.
                    if os.fstat(file.fileno()).st_mtime < max(since, time.time() - _TOUCH_SECONDS):
                        os.utime(file.fileno(), (time.time(), time.time()))
                return file
            file.close()
        return None

    def is_in(self, fd: int) -> bool:
        return posix.read_at(fd, 0, _HEADER_BYTES) == self.header

    def read_unchecked(self, fd: int, offset: int, size: int) -> bytes | None:
        """For bytes that have checksums of their own. None unless all are here."""
        first, count = offset // BLOCK, (offset + size - 1) // BLOCK - offset // BLOCK + 1
        sums = posix.read_at(fd, _HEADER_BYTES + 4 * first, 4 * count)
        if len(sums) < 4 * count or 0 in sums[3::4]:
            return None
        data = posix.read_at(fd, self._data + offset, size)
        return data if len(data) == size else None

    def read_blocks(self, fd: int | None, blocks: range) -> list[bytes | None]:
        """None for each that is absent or damaged."""
        sums = b"" if fd is None else _checksums(fd, blocks)
        if fd is None or not any(sums):
            return [None] * len(blocks)
        span = self.span_of(blocks)
        parts = split(posix.read_at(fd, self._data + span.offset, span.size), len(blocks))
        return [
            part if sums[4 * n : 4 * n + 4] == _checksum(part, blocks.start + n) else None
            for n, part in enumerate(parts)
        ]

    def write_blocks(self, fd: int, first: int, data: bytes) -> None:
        parts = split(data, -(-len(data) // BLOCK))
        posix.write_at(fd, self._data + first * BLOCK, data)
        sums = b"".join(_checksum(part, first + n) for n, part in enumerate(parts))
        posix.write_at(fd, _HEADER_BYTES + 4 * first, sums)

    def drop(self, ranges: Iterable[ByteRange]) -> None:
        with suppress(OSError), posix.open_owned(self.path, os.O_RDWR | posix.NO_LINKS) as file:
            for blocks in map(self.blocks_of, ranges):
                if any(_checksums(file.fileno(), blocks)):
                    posix.write_at(
                        file.fileno(), _HEADER_BYTES + 4 * blocks.start, _ABSENT * len(blocks)
                    )

    def blocks_of(self, part: ByteRange) -> range:
        return range(part.offset // BLOCK, -(-min(part.offset + part.size, self._size) // BLOCK))

    def span_of(self, blocks: range) -> ByteRange:
        start = blocks.start * BLOCK
        return ByteRange(start, min(blocks.stop * BLOCK, self._size) - start)


def split(data: bytes, count: int) -> list[bytes]:
    return [data[at : at + BLOCK] for at in range(0, count * BLOCK, BLOCK)]


def _checksums(fd: int, blocks: range) -> bytes:
    return posix.read_at(fd, _HEADER_BYTES + 4 * blocks.start, 4 * len(blocks))


def _checksum(block: bytes, number: int) -> bytes:
    """Its last byte is never 0."""
    return struct.pack("<I", crc32c(block, number & 0xFFFFFFFF) | 2**31)


def _naming_parameters(file: Location) -> list[tuple[str, str]]:
    url = urlsplit(file.path if file.is_http else "")
    query = parse_qsl(url.query, keep_blank_values=True, encoding="latin-1")
    if any(_SIGNATURE.fullmatch(name) for name, _ in query):
        query = [pair for pair in query if not _SIGNING.fullmatch(pair[0])]
    if url.path.lower().endswith(_FILE_SUFFIXES):
        query = [pair for pair in query if pair[0] not in _TOKENS]
    return query


def _digest(location: Location, query: list[tuple[str, str]]) -> str:
    options = location.options
    endpoint = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")
    place = location.name if location.is_remote else location.path
    return hashlib.sha256(ascii((place, query, endpoint)).encode()).hexdigest()
