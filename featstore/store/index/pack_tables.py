"""Checks and reads the section of a store index that lists packed rows.

The kernel looks rows up in it: see native/pack_index.h.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from featstore.codecs.chunks import find_codec
from featstore.errors import StaleIndexError
from featstore.format.archive_index import Entry
from featstore.format.layout import Array, Layout
from featstore.format.pack import RowRun, parse_layouts, parse_run_key
from featstore.format.row_ids import RowIds, Strings
from featstore.native import kernel
from featstore.reading.requests import RowCoding, Rows
from featstore.store.index.format import (
    COLUMN_DTYPE,
    MAX_ARRAYS,
    NUMBERED,
    PACK_TRAILER,
    RUN_DTYPE,
    Header,
    Member,
    PackTrailer,
)

# Reading a scattered row's bounds takes a system call, just as reading its values does. So a
# process that reads many rows at a time keeps the bounds in memory, if they all fit in this.
MAX_KEPT_BYTES = 2**26

_CACHED_BYTES = 2**23  # of coding parameters. Their decoders take a few times as much.


class Found(NamedTuple):
    """Which record or packed row is at each of some positions."""

    is_row: Array
    runs: Array  # each row's run, or for a record the run before it
    rows: Array  # within the run
    records: Array  # the numbers of those that are records, among all records


class PackTables:
    """The section of a store index that lists packed rows. Threads may share one."""

    def __init__(
        self, tables: kernel.native.IndexTables, header: Header, members: list[Member], slots: int
    ) -> None:
        start, end = header.sections().packs, header.packs_size - PACK_TRAILER.size
        self._tables, self._start = tables, start
        trailer = PackTrailer(*PACK_TRAILER.unpack(self._read(end, PACK_TRAILER.size)))
        if sum(sizes := trailer.sizes()) != end or not trailer.runs or trailer.slots != slots:
            raise _malformed()
        _, *at, buckets, names, _ = accumulate(sizes, initial=0)
        runs, numbers, columns = map(self._read, at, sizes[1:])
        table = np.frombuffer(runs, RUN_DTYPE)
        self._runs = {name: table[name].astype(np.int64) for name in RUN_DTYPE.names or ()}
        self._column_of = np.frombuffer(numbers, "<u4").reshape(trailer.runs, -1).T.astype(np.int64)
        self._columns = np.frombuffer(columns, COLUMN_DTYPE)
        self._firsts, self._counts = self._runs["position"], self._runs["rows"]
        self._rows_before = np.concatenate([[0], np.cumsum(self._counts)])
        self._records_before = self._firsts - self._rows_before[:-1]
        self.rows, self.ids_checksum = int(self._rows_before[-1]), trailer.ids_checksum
        if (
            (np.diff(self._records_before, prepend=0, append=header.arrays) < 0).any()
            or self._runs["archive"].max() >= len(members)
            or self._column_of.max() >= trailer.columns
        ):
            raise _malformed()
        # The bytes that each run may span, to check sizes against before allocating them.
        archives = np.array([min(member.size, 2**62) for member in members], np.int64)
        payloads = self._runs["payload"]
        room = np.maximum(archives[self._runs["archive"]] - np.maximum(payloads, 0), 0)
        room[payloads < 0] = 0
        shape = start, buckets, names, trailer.names, trailer.bucket_bits, slots, MAX_KEPT_BYTES
        tables.add_packs(shape, runs, numbers, room)
        self._cache: dict[int, RowCoding] = {}
        self._cached_bytes = 0

    def at(self, positions: Array) -> Found:
        runs = self._firsts.searchsorted(positions, "right") - 1
        rows = positions - self._firsts[runs]
        is_row = (runs >= 0) & (rows < self._counts[runs])
        others = np.flatnonzero(~is_row)
        return Found(is_row, runs, rows, positions[others] - self._rows_before[runs[others] + 1])

    def positions_of_records(self, numbers: Array) -> Array:
        """Converts numbers among the records to positions in the store. -1 stays -1."""
        before = self._rows_before[self._records_before.searchsorted(numbers, "right")]
        positions: Array = numbers + before
        return positions

    def run(self, number: int) -> tuple[RowRun, bool]:
        """Returns where a run is, and whether its pack has attributes."""
        names = "payload", "descriptor_size", "first", "has_attrs"
        payload, size, first, has_attrs = (int(self._runs[name][number]) for name in names)
        return RowRun(payload - size, payload, first), bool(has_attrs)

    def positions_of(self, run: int) -> Array:
        return np.arange(self._firsts[run], self._firsts[run] + self._counts[run])

    def entry(self, run: int) -> Entry:
        (id,) = self._tables.ids([int(self._firsts[run])])
        return Entry(id, self.run(run)[0].key, int(self._counts[run]), int(self._runs["seal"][run]))

    def runs_in(self, span: range) -> range:
        """Returns the runs of the archive that has these positions."""
        return range(*self._firsts.searchsorted([span.start, span.stop]).tolist())

    def runs_of(self, entry: Entry, span: range) -> list[int]:
        """Returns the runs into which removals have cut an entry of the archive at `span`."""
        run, own = parse_run_key(entry.key), self.runs_in(span)
        payloads = self._runs["payload"][own.start : own.stop]  # ascending within an archive
        runs = own.start + np.arange(*payloads.searchsorted([run.payload, run.payload + 1]))
        rows = self._runs["first"][runs] - run.first
        is_own = (self._runs["seal"][runs] == entry.checksum) & (rows >= 0) & (rows < entry.frames)
        return [*runs[is_own].tolist()]

    def contents_of(self, run: int) -> tuple[RowIds, list[tuple[Layout, bytes]], Array]:
        """Returns a run's ids, each column's layout and parameters, and its slots' bounds."""
        positions = self.positions_of(run)
        found = self._tables.entries_at(positions, MAX_ARRAYS)[-1]
        assert found
        rows = Rows(found[0], list(map(self.coding, found[1])))
        bounds = np.append(rows.bounds[:, :-1], rows.bounds[-1, -1]) - self._runs["payload"][run]
        columns = [(coding.layout, coding.parameters) for coding in rows.codings_of(0)]
        return self.row_ids(positions), columns, bounds

    def row_ids(self, positions: Array) -> RowIds:
        """Returns the ids of rows, with no object for each."""
        _, runs, rows, _ = self.at(positions)
        numbers = self._runs["ids"][runs] + rows
        if (self._runs["id_size"][runs] == NUMBERED).all() and (np.diff(numbers) == 1).all():
            return range(int(numbers[0]), int(numbers[-1]) + 1)
        sizes = np.empty(len(positions), np.int64)
        return Strings.sized(self._tables.joined_ids(positions, sizes), sizes)

    def overlaps(self) -> Array:
        """Returns the positions of two rows with the same number, wherever two runs overlap."""
        runs = np.flatnonzero(self._runs["id_size"] == NUMBERED)
        runs = runs[np.argsort(self._runs["ids"][runs], kind="stable")]
        gaps = np.diff(self._runs["ids"][runs])
        at = np.flatnonzero(gaps < self._counts[runs[:-1]])
        return np.concatenate([self._firsts[runs[at]] + gaps[at], self._firsts[runs[at + 1]]])

    def named_beside_numbered(self) -> Iterator[Array]:
        """Yields the positions of each run whose ids are text, if other runs are numbered."""
        is_named = self._runs["id_size"] != NUMBERED
        return map(self.positions_of, () if is_named.all() else np.flatnonzero(is_named).tolist())

    def lengths(self, slot: int, of_records: Array) -> Array:
        """Returns one slot's length in every item. If all are equal, the array takes no memory."""
        frames = self._columns["frames"][self._column_of[slot]].astype(np.int64)
        count = self.rows + len(of_records)
        if (frames == frames[0]).all() and (of_records == frames[0]).all():
            return np.broadcast_to(frames[0], (count,))
        values = np.insert(of_records, self._records_before, frames)
        return values.repeat(
            np.insert(np.ones(len(of_records), np.int64), self._records_before, self._counts)
        )

    def have_equal_frames(self, slots: Sequence[int]) -> bool:
        frames = self._columns["frames"][self._column_of[list(slots)]]
        return bool((frames == frames[0]).all())

    def coding(self, number: int) -> RowCoding:
        if (column := self._cache.get(number)) is None:
            offset, layout_size, size, _ = self._columns[number].item()
            data = self._read(offset, layout_size + size)
            try:
                (layout,) = parse_layouts(data[:layout_size], find_codec)
            except ValueError:
                raise _malformed() from None
            if self._cached_bytes > _CACHED_BYTES:
                self._cache, self._cached_bytes = {}, 0
            column = self._cache[number] = RowCoding(layout, data[layout_size:])
            self._cached_bytes += size + 256
        return column

    def _read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset < 2**62:
            raise _malformed()
        return self._tables.read(self._start + offset, size)


def _malformed() -> StaleIndexError:
    return StaleIndexError("its list of packs is malformed.")
