"""Reads a store index from its file, so that all processes share the page cache's one copy.

It is not mapped: a mapped file that someone copies over kills its readers.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.format.checksum import crc32c, hash_id
from featstore.format.layout import Array
from featstore.native import kernel
from featstore.storage.posix import OwnedFile, read_at
from featstore.store.index.format import (
    BLOCK_BITS,
    HEADER_SIZE,
    ROW,
    ROW_DTYPE,
    StaleIndexError,
    parse_header,
    parse_members,
)
from featstore.store.index.tables import IndexBytes, PythonTables

T = TypeVar("T")
_ROWS_AT_ONCE = 2**15
_KERNEL_ERRORS = (kernel.native.StaleIndex,) if kernel.available else ()


class IndexEntries(NamedTuple):
    """Where some arrays lie."""

    archives: list[int]  # each once, as a place among the store's members
    file_of: list[int]  # for each array, a place in `archives`
    keys: list[str]
    fingerprints: bytes


class StoreIndex:
    """Threads may share one. Every method raises `StaleIndexError` rather than trust a bad byte.

    Call `check_file` after each use, since a block is tested only the first time.
    """

    def __init__(self, fd: int) -> None:
        """Takes over the descriptor."""
        self.fd, self._owner = fd, OwnedFile(fd)
        self._version = self._file_version()
        header = parse_header(read_at(fd, 0, HEADER_SIZE), self._version[0])
        self._data, at = IndexBytes(fd, header), header.sections()
        self.contents, self.count = header.contents, header.arrays
        self.members = parse_members(self._data.read(at.members, header.members_size))
        if sum(member.arrays for member in self.members) != self.count:
            raise StaleIndexError("its list of archives is malformed.")
        self.fields = next((member.fields for member in self.members if member.arrays), ())
        self._tables: PythonTables | kernel.native.IndexTables
        if kernel.available:
            sizes = self.count, len(self.members), header.bucket_bits, BLOCK_BITS
            sections = at.rows, at.order, at.buckets, at.table
            self._tables = _call(kernel.native.IndexTables, fd, *sizes, sections, self._data.table)
        else:
            self._tables = PythonTables(self._data, header, len(self.members))

    def check_file(self) -> None:
        if self._file_version() != self._version:
            raise StaleIndexError("it was changed in place.")

    def find(self, ids: Iterable[object]) -> list[int]:
        """Each id's position, or -1."""
        encoded = [id.encode(errors="surrogatepass") if isinstance(id, str) else b"" for id in ids]
        return _call(self._tables.find, encoded, list(map(hash_id, encoded)))

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        return _call(self._tables.ids, positions)

    def entries_at(self, positions: Sequence[int]) -> IndexEntries:
        return IndexEntries(*_call(self._tables.entries, positions))

    def lengths(self) -> Array:
        """A read-only copy."""
        return np.frombuffer(self._data.read(self._data.at.lengths, 8 * self.count), "<i8")

    def frames_in_slot(self, slot: int) -> Array:
        """The lengths of one field of all samples."""
        frames = np.empty(self.count, np.int64)
        _call(self._tables.frames_in_slot, slot, frames)
        return frames

    def length_at(self, position: int) -> int:
        return int.from_bytes(self._data.read(self._data.at.lengths + 8 * position, 8), "little")

    def ids_checksum(self, positions: Array | None) -> int:
        """Equal for the same ids in the same order, whichever archives hold them."""
        hashes = np.empty(self.count, "<u8")
        for start in range(0, self.count, _ROWS_AT_ONCE):
            part = hashes[start : start + _ROWS_AT_ONCE]
            rows = self._data.read(self._data.at.rows + ROW.size * start, ROW.size * len(part))
            part[:] = np.frombuffer(rows, ROW_DTYPE)["id_hash"]
        return crc32c((hashes if positions is None else hashes[positions]).tobytes())

    def check_all(self) -> None:
        self._data.test(HEADER_SIZE, self._data.at.table - HEADER_SIZE)

    def _file_version(self) -> tuple[int, int]:
        try:
            status = os.fstat(self.fd)
        except OSError:  # On NFS, a replaced file's descriptors go stale.
            raise StaleIndexError("it was replaced.") from None
        return status.st_size, status.st_mtime_ns


def try_index(path: str) -> StoreIndex | None:
    with suppress(OSError, StaleIndexError):
        if os.path.isfile(path):
            return StoreIndex(os.open(path, os.O_RDONLY))
    return None


def _call(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except _KERNEL_ERRORS as error:
        raise StaleIndexError(str(error)) from None
