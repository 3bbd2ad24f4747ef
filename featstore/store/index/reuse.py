"""What a stored index still says truly about a store's archives, which spares opening them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from featstore.format.layout import Array
from featstore.storage.posix import read_at
from featstore.store.index.format import (
    HEADER_SIZE,
    ROW,
    ROW_DTYPE,
    Member,
    StaleIndexError,
    parse_header,
)
from featstore.store.index.reader import StoreIndex
from featstore.store.members import Scope

_STEP_ROWS = 2**16
_STEP_BYTES = 2**22


@dataclass(frozen=True)
class RecordRun:
    """Consecutive arrays of a store index. The rows' offsets count from the start of `text`."""

    text: bytes
    rows: Array
    frames: Array

    def __len__(self) -> int:
        return len(self.rows)


class EarlierIndex:
    def __init__(self, scope: Scope, index: StoreIndex) -> None:
        self._scope, self._index = scope, index
        self.members = index.members
        self._numbers = {member.name: number for number, member in enumerate(index.members)}

    def number_of(self, archive: Member) -> int | None:
        """Its place among `members`, if it was closed then and has not changed since."""
        number = self._numbers.get(archive.name)
        if number is None or self.members[number].checksum is None:
            return None
        return number if self._scope.is_unchanged(self.members[number], archive) else None

    def check(self) -> None:
        self._index.check_file()
        self._index.check_all()

    def parts(self, start: int, stop: int) -> Iterator[RecordRun]:
        """The arrays at these positions. Raises `StaleIndexError` rather than give a bad byte."""
        self.check()
        size = os.fstat(self._index.fd).st_size
        at = parse_header(self._read(0, HEADER_SIZE), size).sections()
        while start < stop:
            count = min(stop - start, _STEP_ROWS)
            data = self._read(at.rows + ROW.size * start, ROW.size * count)
            rows = np.frombuffer(data, ROW_DTYPE)
            sizes = rows["key_size"].astype(np.int64) + rows["id_size"]
            ends = np.cumsum(sizes)
            count = max(int(np.searchsorted(ends, _STEP_BYTES)), 1)
            rows, first = rows[:count].copy(), int(rows["text"][0])
            rows["text"] -= np.uint64(first)
            if first + int(ends[count - 1]) > at.rows or not np.array_equal(
                rows["text"], (ends - sizes)[:count]
            ):
                raise StaleIndexError("its text is not in the order of its rows.")
            frames = np.frombuffer(self._read(at.lengths + 8 * start, 8 * count), "<u8")
            yield RecordRun(self._read(first, int(ends[count - 1])), rows, frames)
            start += count
        self.check()

    def _read(self, offset: int, size: int) -> bytes:
        data = read_at(self._index.fd, offset, size)
        if len(data) < size:
            raise StaleIndexError("it was cut short.")
        return data
