"""Reads a store index through a memory map, so that all processes share one copy of it."""

import mmap
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from featstore.archive.fetch import Seal
from featstore.format.checksum import crc32c, hash_id
from featstore.format.layout import Array
from featstore.store.index_format import (
    BLOCK_BITS,
    HEADER_SIZE,
    ROW,
    ROW_DTYPE,
    StaleIndexError,
    parse_header,
    parse_members,
)

_U32 = struct.Struct("<I")
_RANGE = struct.Struct("<II")

# An array's position in the store, its archive's number, its key, and what its record must match.
Found = tuple[int, int, str, Seal]


class StoreIndex:
    """Threads may share one. Every method raises `StaleIndexError` rather than trust a bad byte.

    Call `check_file` before each use: reading a mapped file that was cut short kills the process.
    """

    fd = -1

    def __init__(self, fd: int) -> None:
        """Takes over the descriptor."""
        self.fd = fd
        self._version = self._file_version()
        self._header = parse_header(os.pread(fd, HEADER_SIZE, 0), self._version[0])
        self._at = self._header.sections()
        self._map = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
        self._table = self._map[self._at.table :]
        if crc32c(self._table) != self._header.table_checksum:
            raise StaleIndexError("its table of checksums is damaged.")
        self._is_checked = bytearray(len(self._table) // 4)
        self._unchecked = True
        self.contents = self._header.contents
        self.count = self._header.arrays
        self.members = parse_members(self._bytes(self._at.members, self._header.members_size))
        if sum(member.arrays for member in self.members) != self.count:
            raise StaleIndexError("its list of archives is malformed.")

    def check_file(self) -> None:
        if self._file_version() != self._version:
            raise StaleIndexError("it was changed in place.")

    def find(self, ids: Iterable[object]) -> list[Found | None]:
        data, at, shift = self._map, self._at, 64 - self._header.bucket_bits
        # Once every block has passed, a lookup is only four reads of the map.
        check = self._check if self._unchecked else None
        results: list[Found | None] = []
        try:
            for id in ids:
                found = None
                encoded = id.encode(errors="surrogatepass") if isinstance(id, str) else b""
                wanted = hash_id(encoded)
                bucket = at.buckets + 4 * (wanted >> shift)
                if check:
                    check(bucket, 8)
                for slot in range(*_RANGE.unpack_from(data, bucket)):
                    if check:
                        check(at.order + 4 * slot, 4)
                    (position,) = _U32.unpack_from(data, at.order + 4 * slot)
                    row = at.rows + ROW.size * position
                    if check:
                        check(row, ROW.size)
                    text, id_hash, key_size, checksum, archive, size = ROW.unpack_from(data, row)
                    if id_hash != wanted:
                        continue
                    if check:
                        check(text, size + key_size)
                    if data[text : text + size] == encoded and archive < len(self.members):
                        key = data[text + size : text + size + key_size].decode("latin-1")
                        found = position, archive, key, (id_hash, checksum)
                        break
                results.append(found)
        except (struct.error, IndexError, OverflowError):
            raise StaleIndexError("it points outside itself.") from None
        return results

    def ids_at(self, positions: Iterable[int]) -> list[str]:
        ids, data, check = [], self._map, self._check
        try:
            for position in positions:
                row = self._at.rows + ROW.size * position
                if self._unchecked:
                    check(row, ROW.size)
                text, _, _, _, _, size = ROW.unpack_from(data, row)
                if self._unchecked:
                    check(text, size)
                ids.append(data[text : text + size].decode())
        except UnicodeDecodeError:
            raise StaleIndexError("an id is not UTF-8.") from None
        return ids

    def lengths(self) -> Array:
        """A read-only copy, which no later change to the file can reach."""
        return np.frombuffer(self._bytes(self._at.lengths, 8 * self.count), "<i8")

    def ids_checksum(self, positions: Array | None) -> int:
        """Equal for the same ids in the same order, whichever archives hold them."""
        self._check(self._at.rows, ROW.size * self.count)
        hashes = np.frombuffer(self._map, ROW_DTYPE, self.count, self._at.rows)["id_hash"]
        return crc32c((hashes if positions is None else hashes[positions]).tobytes())

    def check_all(self) -> None:
        self._check(HEADER_SIZE, self._at.table - HEADER_SIZE)

    def _bytes(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        return self._map[offset : offset + size]

    def _check(self, offset: int, size: int) -> None:
        first, last = offset >> BLOCK_BITS, (offset + size - 1) >> BLOCK_BITS
        if size < 0 or offset + size > self._at.table:
            raise StaleIndexError("it points outside itself.")
        if first == last and self._is_checked[first]:
            return
        for number in range(first, last + 1):
            if not self._is_checked[number]:
                (expected,) = _U32.unpack_from(self._table, 4 * number)
                if crc32c(self._map[self._at.block(number)]) != expected:
                    raise StaleIndexError(f"its block {number} is damaged.")
                self._is_checked[number] = 1
                self._unchecked = self._is_checked.find(0) >= 0

    def _file_version(self) -> tuple[int, int]:
        try:
            status = os.fstat(self.fd)
        except OSError:  # On NFS, a replaced file's descriptors go stale.
            raise StaleIndexError("it was replaced.") from None
        return status.st_size, status.st_mtime_ns

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


def try_index(path: str) -> StoreIndex | None:
    with suppress(OSError, StaleIndexError):
        if os.path.isfile(path):
            return StoreIndex(os.open(path, os.O_RDONLY))
    return None
