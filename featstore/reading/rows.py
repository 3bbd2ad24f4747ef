"""Where packed rows lie, and a fetch of their bytes with nothing in Python for each."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from featstore.codecs.rows.coding import RowDecoder
from featstore.codecs.rows.slots import SLACK
from featstore.errors import CorruptError, storage_error
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.layout import Array, Layout
from featstore.native import kernel
from featstore.once import cached_property
from featstore.storage.source import Source

_GAP_BITS = 3  # Bytes between two rows are read too if they are under an eighth of a row.


class Column:
    """How the rows of one column are coded, in one pack or in many."""

    def __init__(self, layout: Layout, parameters: bytes) -> None:
        self.layout, self.parameters = layout, parameters

    @cached_property
    def decoder(self) -> RowDecoder | None:
        """None if the parameters are malformed."""
        try:
            return RowDecoder(self.layout, self.parameters)
        except CorruptError:
            return None


class Rows(NamedTuple):
    """int64 columns with an entry for each item of a read. A record's entries mean nothing."""

    order: Array  # the items that are rows, by file and then by offset
    file_of: Array
    bounds: Array  # (items, slots + 1): each slot's offset in its file, and then the row's end
    seals: Array
    columns: list[
        tuple[list[Column], Array]
    ]  # by slot: those that occur, and each item's place there


class RowFetch:
    """Fetches some slots of each row into one buffer. Neighbours are one read."""

    def __init__(self, rows: Rows, files: int, slots: Collection[int]) -> None:
        self._rows, order = rows, rows.order
        firsts = sorted(slot for slot in slots if slot - 1 not in slots)
        lasts = sorted(slot + 1 for slot in slots if slot + 1 not in slots)
        self._run_of = {slot: int(np.searchsorted(firsts, slot, "right")) - 1 for slot in slots}
        bounds = rows.bounds.take(order, axis=0)
        starts, stops = (bounds.take(ends, axis=1).reshape(-1) for ends in (firsts, lasts))
        file_of = rows.file_of[order].repeat(len(firsts))

        steps, gaps = stops - starts, starts[1:] - stops[:-1]
        is_new = np.ones(len(starts), bool)
        is_new[1:] = (gaps < 0) | (gaps > steps[1:] >> _GAP_BITS) | (file_of[1:] != file_of[:-1])
        steps[:-1] += gaps * ~is_new[1:]
        ends = np.cumsum(steps) + SLACK
        places, reads = ends - steps, np.flatnonzero(is_new)
        self._offsets, self._places = starts[reads], places[reads]
        self._sizes = np.append(self._places[1:], ends[-1:]) - self._places
        self._received = np.zeros(len(reads), np.int64)
        self._reads_of = file_of[reads].searchsorted(np.arange(files + 1)).tolist()
        self._shifts = np.zeros((len(rows.seals), len(firsts)), np.int64)
        self._shifts[order] = (places - starts).reshape(len(order), len(firsts))
        self._asked: set[int] = set()  # the files that have had a turn
        self.buffer = kernel.new_batch((int(ends[-1:].sum()) + 2 * SLACK,), np.dtype(np.uint8))

    def slots(self, slot: int) -> tuple[Array, Array, Array]:
        """For each item: where its content starts in the buffer, its size, and its file offset."""
        offsets, stops = self._rows.bounds[:, slot].copy(), self._rows.bounds[:, slot + 1]
        return (
            offsets + self._shifts[:, self._run_of[slot]],
            stops - offsets - CHECKSUM_SIZE,
            offsets,
        )

    def has_arrived(self, stop: int) -> bool:
        """Whether the file had the byte before this place in the buffer."""
        read = self._places.searchsorted(stop) - 1
        return bool(stop <= self._places[read] + self._received[read])

    def begin(self, file: int) -> None:
        self._received[self._own(file)] = 0
        self._asked.discard(file)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        own = self._own(file)
        ranges = self._offsets[own], self._sizes[own], self._places[own]
        must_wait = must_wait or file in self._asked or len(self._offsets) == 1
        self._asked.add(file)
        is_waiting, error = kernel.native.read_ranges(
            source.fd, *ranges, self.buffer, self._received[own], must_wait
        )
        if error:
            raise storage_error(str(source.location), "read it", OSError(error, os.strerror(error)))
        if not is_waiting:
            self._clear_missing(own)
        return is_waiting

    def wanted(self, file: int) -> list[tuple[int, int]]:
        own = slice(0) if file in self._asked else self._own(file)
        return list(zip(self._offsets[own].tolist(), self._sizes[own].tolist(), strict=True))

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        if file in self._asked:
            return
        self._asked.add(file)
        own, buffer = self._own(file), self.buffer.data
        for place, answer in zip(self._places[own].tolist(), answers, strict=True):
            buffer[place : place + len(answer)] = answer
        self._received[own] = list(map(len, answers))
        self._clear_missing(own)

    def _own(self, file: int) -> slice:
        return slice(*self._reads_of[file : file + 2])

    def _clear_missing(self, own: slice) -> None:
        """The buffer is reused, so what lies past a file's end could pass for an earlier read."""
        places, received, sizes = self._places[own], self._received[own], self._sizes[own]
        for read in np.flatnonzero(received < sizes).tolist():
            self.buffer[places[read] + received[read] : places[read] + sizes[read]] = 0
