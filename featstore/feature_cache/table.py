"""A hash table in a file, which one process writes at a time while others read without a lock.

The file is a binary trie of pages. Page 1 is the root, and the children of page `n` are `2n` and
`2n + 1`, chosen by the next bit of a key. A page that overflows is frozen, and its entries are
copied to a child when a key first needs that child. So the deepest page on a key's path has its
value, every change is one write of one page, and the table is never rebuilt to grow. The
search is in native/python/cache_table.h.
"""

import os
import struct
import time

from featstore import system
from featstore.errors import CorruptError, storage_error
from featstore.format.blocks import crc32c
from featstore.native import kernel
from featstore.storage.access import whole_file
from featstore.storage.location import Location

_PAGE = 4096
_HEAD = struct.Struct("<IH")  # the checksum and the size of the body
_ROOM = _PAGE - _HEAD.size
_MAGIC = b"\x89FSC\r\n\x1a\n\x01"
_OPEN, _FROZEN = b"\0", b"\1"  # A body is one of these bytes, and then the entries.
_VALUE = 14  # An entry is a key of 12 bytes, the size of its value in 2, and the value.
_PAUSES = 0.001, 0.01, 0.1  # seconds

# An id's key has two hashes, which makes a clash too unlikely to matter.
key_of = kernel.native.cache_key


class BadTableError(CorruptError):
    """A table is damaged, or has been dropped. Its entries can be found again in the archives."""

    table: Location


class Table:
    """Maps the keys that `key_of` returns to short values.

    Threads may share one for reading. It closes its file when it is garbage collected.
    """

    def __init__(self, location: Location, is_writable: bool = False) -> None:
        self.location = location
        try:
            self._file = system.open_owned(location.path, os.O_RDWR if is_writable else os.O_RDONLY)
            self._fd = self._file.fileno()
            pages = os.fstat(self._fd).st_size // _PAGE
            self.is_valid = system.read_at(self._fd, 0, len(_MAGIC)) == _MAGIC
        except OSError as error:
            raise storage_error(str(location), "open it", error) from None
        # The depth at which the last key was found. Leaves differ by a level or two.
        self._depth = min(max(pages.bit_length() - 2, 0), 30)

    @classmethod
    def create(cls, location: Location) -> "Table":
        with whole_file(location) as file:
            file.write(_MAGIC.ljust(_PAGE, b"\0") + _pack_page(1, _OPEN))
        return cls(location, is_writable=True)

    def get(self, key: bytes) -> bytes | None:
        found = kernel.native.find_in_cache_table(self._fd, key, self._depth) or self._retry(key)
        self._depth, body, start, end = found
        return body[start + _VALUE : end] or None

    def put(self, key: bytes, value: bytes) -> None:
        """The caller holds the lock that keeps other writers out."""
        found = kernel.native.find_in_cache_table(self._fd, key, self._depth)
        depth, before, start, end = found or self._retry(key)
        self._depth, page = depth, (2**32 | int.from_bytes(key[:4], "big")) >> (32 - depth)
        body = before[:start] + before[end:] + key + len(value).to_bytes(2, "little") + value
        while len(body) > _ROOM or body.startswith(_FROZEN):
            if before.startswith(_OPEN):
                self._write(page, _FROZEN + before[1:])
            page = 2 * page + _bit(key, depth)
            body = _half_of(body, depth, page & 1)
            before = _half_of(before, depth, page & 1) if len(body) > _ROOM else b""
            depth += 1
        self._write(page, body)

    def _retry(self, key: bytes) -> tuple[int, bytes, int, int]:
        """A page that fails its checksum may only be half written."""
        for pause in _PAUSES:
            time.sleep(pause)
            if found := kernel.native.find_in_cache_table(self._fd, key, self._depth):
                return found
        error = BadTableError(f"{self.location}: the table is damaged, or has been dropped.")
        error.table = self.location
        raise error

    def _write(self, page: int, body: bytes) -> None:
        try:
            system.write_at(self._fd, page * _PAGE, _pack_page(page, body))
        except OSError as error:
            raise storage_error(str(self.location), "write to it", error) from None


def _pack_page(page: int, body: bytes) -> bytes:
    return (_HEAD.pack(crc32c(body, page), len(body)) + body).ljust(_PAGE, b"\0")


def _bit(key: bytes, depth: int) -> int:
    """Returns the bit that chooses among the children of the key's page at this depth."""
    return key[depth // 8] >> (7 - depth % 8) & 1


def _half_of(body: bytes, depth: int, bit: int) -> bytes:
    """Returns the body of a new page, with those of its parent's entries that have this bit."""
    entries, at = [_OPEN], 1
    while at < len(body):
        end = at + _VALUE + body[at + _VALUE - 2] + (body[at + _VALUE - 1] << 8)
        entry, at = body[at:end], end
        if _bit(entry, depth) == bit:
            entries.append(entry)
    return b"".join(entries)
