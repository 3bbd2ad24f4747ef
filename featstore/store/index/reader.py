"""Reads a store index from its file, so that all processes share the page cache's one copy.

It is not mapped: a mapped file that someone copies over kills its readers.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.format.blocks import crc32c, hash_id
from featstore.format.layout import Array
from featstore.format.sample import parse_sample_key
from featstore.native import kernel
from featstore.reading.requests import Rows
from featstore.storage.posix import OwnedFile, read_at
from featstore.store.index.checked_bytes import IndexBytes
from featstore.store.index.format import (
    BLOCK_BITS,
    HEADER_SIZE,
    ROW,
    ROW_DTYPE,
    Header,
    StaleIndexError,
    parse_header,
    parse_members,
)

T = TypeVar("T")
Positions = Sequence[int] | Array
_ROWS_AT_ONCE = 2**15


class IndexEntries(NamedTuple):
    """Where some arrays lie."""

    archives: list[int]  # each once, as a place among the store's members
    file_of: list[int]  # for each array, a place in `archives`
    keys: list[str]
    fingerprints: bytes | None  # if any is a record
    rows: Rows | None = None


class StoreIndex:
    """Threads may share one. Every method raises `StaleIndexError` rather than trust a bad byte.

    Call `check_file` after each use, since a block is tested only the first time.
    """

    def __init__(self, fd: int) -> None:
        """Takes over the descriptor."""
        self.fd, self._owner = fd, OwnedFile(fd)
        self._version = self._file_version()
        self.header = read_at(fd, 0, HEADER_SIZE)
        header = parse_header(self.header, self._version[0])
        self.flags = header.flags
        self._data, at = IndexBytes(fd, header), header.sections()
        self.contents, self.records = header.contents, header.arrays
        self.members = parse_members(self._data.read(at.members, header.members_size))
        self.fields = next((member.fields for member in self.members if member.arrays), ())
        sizes = self.records, len(self.members), header.bucket_bits, BLOCK_BITS
        sections = at.rows, at.order, at.buckets, at.table
        self._tables = _call(kernel.native.IndexTables, fd, *sizes, sections, self._data.table)
        # Not a method: its holders would form a cycle with the index, and keep the file open.
        self.gather = partial(_gather, self._tables, at.table)
        self.count = self.records + self._count_rows(header)
        if sum(member.arrays for member in self.members) != self.count:
            raise StaleIndexError("its list of archives is malformed.")

    def _count_rows(self, header: Header) -> int:
        return 0

    def check_file(self) -> None:
        if self._file_version() != self._version:
            raise StaleIndexError("it was changed in place.")

    def find(self, ids: Iterable[object]) -> list[int]:
        """Each id's position, or -1."""
        encoded = [id.encode(errors="surrogatepass") if isinstance(id, str) else b"" for id in ids]
        return _call(self._tables.find, encoded, list(map(hash_id, encoded)))

    def ids_at(self, positions: Positions) -> list[str]:
        return _call(self._tables.ids, _listed(positions))

    def entries_at(self, positions: Positions) -> IndexEntries:
        return IndexEntries(*_call(self._tables.entries, _listed(positions)))

    def lengths(self) -> Array:
        """A read-only copy."""
        return np.frombuffer(self._data.read(self._data.at.lengths, 8 * self.records), "<i8")

    def frames_in_slot(self, slot: int) -> Array:
        """The lengths of one field of all samples."""
        frames = np.empty(self.records, np.int64)
        _call(self._tables.frames_in_slot, slot, frames)
        return frames

    def have_equal_frames(self, slots: Sequence[int]) -> bool:
        """Whether these fields are equally long in every sample."""
        return _call(self._tables.have_equal_frames, slots, self.records)

    def lengths_at(self, position: int) -> list[int]:
        """That of the array, or of each array field by slot."""
        if not self.fields:
            return [
                int.from_bytes(self._data.read(self._data.at.lengths + 8 * position, 8), "little")
            ]
        (key,) = _call(self._tables.entries, [position])[2]
        slots = parse_sample_key(key).slots
        return [slots[n].frames for n in sorted(f.slot for f in self.fields if f.is_array)]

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


def _gather(tables: "kernel.native.IndexTables", limit: int, offsets: Array, sizes: Array) -> Array:
    """Returns the bytes of these ranges of the file, end to end."""
    if len(sizes) and not 0 <= sizes.min() <= sizes.max() <= limit:
        raise StaleIndexError("it points outside itself.")
    joined = np.empty(int(sizes.sum()), np.uint8)
    _call(tables.gather, offsets, sizes, joined)
    return joined


def _listed(positions: Positions) -> Sequence[int]:
    listed: Sequence[int] = positions.tolist() if isinstance(positions, np.ndarray) else positions
    return listed


def _call(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except kernel.native.StaleIndex as error:
        raise StaleIndexError(str(error)) from None
