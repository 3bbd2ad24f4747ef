"""Looks up packed rows in a store index, without any Python code for each row."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from featstore.codecs.chunks import find_codec
from featstore.errors import CorruptError
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.layout import Array, Layout
from featstore.format.pack import RowRun, parse_layouts
from featstore.format.row_ids import RowIds, Strings
from featstore.lazy import cached_property
from featstore.reading.requests import RowCoding, Rows
from featstore.store.index.format import (
    COLUMN_DTYPE,
    NAME_DTYPE,
    NUMBERED,
    RUN_DTYPE,
    TRAILER_SIZE,
    VARIED,
    StaleIndexError,
    buckets_of,
    parse_trailer,
    tags_of,
)

Gather = Callable[[Array, Array], Array]  # reads ranges, given their offsets and sizes

# Reading a scattered row's bounds takes a system call, just as reading its values does. So a
# process that reads many rows at a time keeps the bounds in memory, if they all fit in this.
MAX_KEPT_BYTES = 2**26
_MANY_ROWS = 256

_CACHED_BYTES = 2**23  # of coding parameters. Their decoders take a few times as much.


class PackBounds:
    """The offsets of packed rows' slots, which every read of a row needs.

    Threads may share one: two that load the same run write the same numbers.
    """

    def __init__(self, gather: Gather, offsets: Array, rows: Array, slots: int) -> None:
        """`offsets` has the offset of each run's bounds, and `rows` its number of rows."""
        self._gather, self._offsets, self._slots = gather, offsets, slots
        self._counts = rows * slots + 1
        self._starts = np.concatenate([[0], np.cumsum(self._counts)])

    def of(self, runs: Array, rows: Array) -> Array:
        """Returns offsets within each row's payload, in the shape (rows, slots + 1)."""
        each = self._slots + 1
        if len(runs) < _MANY_ROWS or 4 * self._starts[-1] > MAX_KEPT_BYTES:
            offsets = self._offsets[runs] + 4 * self._slots * rows
            found = self._gather(offsets, np.full(len(runs), 4 * each)).view("<u4")
            return found.reshape(-1, each).astype(np.int64)
        kept, is_loaded = self._kept
        for run in set(runs[~is_loaded[runs]].tolist()):
            one = slice(run, run + 1)
            numbers = self._gather(self._offsets[one], 4 * self._counts[one]).view("<u4")
            kept[self._starts[run] : self._starts[run + 1]] = numbers
            is_loaded[run] = True
        firsts = self._starts[runs] + self._slots * rows
        by_slot: Array = kept.take(firsts + np.arange(each)[:, None])
        return by_slot.astype(np.int64).T

    @cached_property
    def _kept(self) -> tuple[Array, Array]:
        return np.empty(self._starts[-1], np.uint32), np.zeros(len(self._offsets), bool)


class Found(NamedTuple):
    """Which record or packed row is at each of some positions."""

    is_row: Array
    runs: Array  # each row's run, or for a record the run before it
    rows: Array  # within the run
    records: Array  # the numbers of those that are records, among all records


class PackTables:
    """The section of a store index that lists packed rows. Threads may share one."""

    def __init__(
        self, gather: Gather, start: int, size: int, records: int, archives: Array
    ) -> None:
        """`archives` has the size of each archive, in bytes."""
        self._gather, self._start = gather, start
        self._trailer = trailer = parse_trailer(self._read(size - TRAILER_SIZE, TRAILER_SIZE))
        if sum(sizes := trailer.sizes()) + TRAILER_SIZE != size or not trailer.runs * trailer.slots:
            raise _malformed()
        _, *at, self._buckets, self._names, _ = accumulate(sizes, initial=0)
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
            (np.diff(self._records_before, prepend=0, append=records) < 0).any()
            or self._runs["archive"].max() >= len(archives)
            or self._column_of.max() >= trailer.columns
        ):
            raise _malformed()
        # The bytes that each run may span, to check sizes against before allocating them.
        self._room = archives[self._runs["archive"]] - np.maximum(self._runs["payload"], 0)
        self._room[self._runs["payload"] < 0] = 0
        self._is_uniform = (self._column_of == self._column_of[:, :1]).all(axis=1).tolist()
        self._bounds = PackBounds(gather, start + self._runs["bounds"], self._counts, trailer.slots)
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

    def archives(self, found: Found) -> Array:
        return self._runs["archive"][found.runs]

    def run(self, number: int) -> tuple[RowRun, bool]:
        """Returns where a run is, and whether its pack has attributes."""
        names = "payload", "descriptor_size", "first", "has_attrs"
        payload, size, first, has_attrs = (int(self._runs[name][number]) for name in names)
        return RowRun(payload - size, payload, first), bool(has_attrs)

    def runs_of_pack(self, archive: int, payload: int, seal: int) -> list[int]:
        runs = self._runs
        is_own = (
            (runs["archive"] == archive) & (runs["payload"] == payload) & (runs["seal"] == seal)
        )
        numbers: list[int] = np.flatnonzero(is_own).tolist()
        return numbers

    def contents_of(self, run: int) -> tuple[RowIds, list[tuple[Layout, bytes]], Array]:
        """Returns a run's ids, each column's layout and parameters, and its slots' bounds."""
        rows, first = np.arange(self._counts[run]), int(self._runs["ids"][run])
        runs = np.full(len(rows), run)
        is_numbered = self._runs["id_size"][run] == NUMBERED
        ids = range(first, first + len(rows)) if is_numbered else self._texts(runs, rows)
        columns = map(self._column, self._column_of[:, run].tolist())
        bounds = self._bounds.of(runs, rows)
        flat = np.append(bounds[:, :-1], bounds[-1, -1])
        return ids, [(column.layout, column.parameters) for column in columns], flat

    def rows_at(self, positions: Array, found: Found, file_of: Array) -> Rows:
        is_sorted = (positions[1:] >= positions[:-1]).all()
        order = np.arange(len(positions)) if is_sorted else np.argsort(positions)
        runs = found.runs
        if len(found.records):
            order = order[found.is_row[order]]
            runs = np.where(found.is_row, runs, runs[order[0]])
        slots, own = self._trailer.slots, runs[order]
        stored = self._bounds.of(own, found.rows[order])
        if (np.diff(stored, axis=1) < CHECKSUM_SIZE).any() or (
            stored[:, -1] > self._room[own]
        ).any():
            raise _malformed()
        bounds = np.zeros((len(positions), slots + 1), np.int64)
        bounds[order] = stored + self._runs["payload"][own, None]
        columns = [self._columns_in(slot, runs) for slot in range(slots)]

        def place_of(item: int) -> tuple[RowRun, bool]:
            run, has_attrs = self.run(int(runs[item]))
            return run._replace(first=run.first + int(found.rows[item])), has_attrs

        return Rows(order, file_of, bounds, self._runs["seal"][runs], columns, place_of)

    def ids(self, runs: Array, rows: Array) -> list[str]:
        is_numbered = self._runs["id_size"][runs] == NUMBERED
        numbers = list(map(str, (self._runs["ids"][runs] + rows)[is_numbered].tolist()))
        if len(numbers) == len(runs):
            return numbers
        try:
            texts = self._texts(runs[~is_numbered], rows[~is_numbered]).texts()
        except CorruptError:
            raise _malformed() from None
        return merged(is_numbered, numbers, texts)

    def row_ids(self, runs: Array, rows: Array) -> RowIds:
        """Returns the same ids as `ids`, with no object for each if they are all of one kind."""
        is_numbered = self._runs["id_size"][runs] == NUMBERED
        if not is_numbered.any():
            return self._texts(runs, rows)
        numbers = self._runs["ids"][runs] + rows
        if is_numbered.all() and (np.diff(numbers) == 1).all():
            return range(int(numbers[0]), int(numbers[-1]) + 1)
        return Strings.of(list(map(str.encode, self.ids(runs, rows))))

    def find_numbered(self, ids: Strings) -> Array:
        """Returns the position of each id that is a numbered row's, and otherwise -1."""
        starts, runs = self._numbered
        if not len(runs):
            return np.full(len(ids.sizes), -1)
        numbers = ids.numbers()
        before = starts.searchsorted(numbers, "right") - 1
        rows, runs = numbers - starts[before], runs[before]
        return np.where((before >= 0) & (rows < self._counts[runs]), self._firsts[runs] + rows, -1)

    def find(self, ids: Strings) -> Array:
        """Returns the position of each id that is a row's, and otherwise -1. No id may be empty."""
        positions = self.find_numbered(ids)
        if not self._trailer.names:
            return positions
        hashes = ids.hashes()
        spans = self._numbers(self._buckets + 4 * buckets_of(hashes, self._trailer.bucket_bits), 2)
        counts, size = spans[:, 1] - spans[:, 0], NAME_DTYPE.itemsize
        if (counts < 0).any() or (spans > self._trailer.names).any():
            raise _malformed()
        names = self._gather(self._start + self._names + size * spans[:, 0], size * counts).view(
            NAME_DTYPE
        )
        asked = np.arange(len(counts)).repeat(counts)
        is_likely = names["tag"] == tags_of(hashes)[asked]
        asked, likely = asked[is_likely], names["position"][is_likely].astype(np.int64)
        found = self.at(likely)
        if len(found.records) or (self._runs["id_size"][found.runs] == NUMBERED).any():
            raise _malformed()
        wanted = map(ids.each().__getitem__, asked.tolist())
        same = map(operator.eq, self._texts(found.runs, found.rows).each(), wanted)
        is_same = np.fromiter(same, bool, len(asked))
        positions[asked[is_same]] = likely[is_same]
        return positions

    def overlaps(self) -> Iterator[tuple[int, int]]:
        """Yields the positions of two rows with the same number, wherever two runs overlap."""
        starts, runs = self._numbered
        for at in np.flatnonzero(np.diff(starts) < self._counts[runs[:-1]]):
            first = self._firsts[runs[at]] + starts[at + 1] - starts[at]
            yield int(first), int(self._firsts[runs[at + 1]])

    def named_beside_numbered(self) -> list[range]:
        """Returns the positions of the rows whose ids are text, if other rows are numbered."""
        is_named = (self._runs["id_size"] != NUMBERED) & bool(len(self._numbered[1]))
        firsts = self._firsts[is_named]
        return list(map(range, firsts.tolist(), (firsts + self._counts[is_named]).tolist()))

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

    @cached_property
    def _numbered(self) -> tuple[Array, Array]:
        """The first number of each numbered run in ascending order, and the runs in that order."""
        runs = np.flatnonzero(self._runs["id_size"] == NUMBERED)
        runs = runs[np.argsort(self._runs["ids"][runs], kind="stable")]
        return self._runs["ids"][runs], runs

    def _texts(self, runs: Array, rows: Array) -> Strings:
        sizes, starts = self._runs["id_size"][runs], self._runs["ids"][runs]
        varied = np.flatnonzero(sizes == VARIED)
        spans = self._numbers(starts[varied] + 4 * rows[varied], 2)
        offsets = starts + sizes * rows
        offsets[varied] = starts[varied] + 4 * (self._counts[runs[varied]] + 1) + spans[:, 0]
        sizes[varied] = spans[:, 1] - spans[:, 0]
        if ((sizes < 1) | (sizes >= VARIED)).any():
            raise _malformed()
        return Strings.sized(self._gather(self._start + offsets, sizes).tobytes(), sizes)

    def _columns_in(self, slot: int, runs: Array) -> tuple[list[RowCoding], Array]:
        if self._is_uniform[slot]:
            return [self._column(int(self._column_of[slot, 0]))], np.zeros(len(runs), np.int64)
        used, places = distinct(self._column_of[slot][runs], len(self._columns))
        return list(map(self._column, used)), places

    def _column(self, number: int) -> RowCoding:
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

    def _numbers(self, offsets: Array, each: int) -> Array:
        data = self._gather(self._start + offsets, np.full(len(offsets), 4 * each))
        return data.view("<u4").reshape(len(offsets), each).astype(np.int64)

    def _read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset < 2**62:
            raise _malformed()
        return self._gather(np.array([self._start + offset]), np.array([size])).tobytes()


def distinct(numbers: Array, limit: int) -> tuple[list[int], Array]:
    """Returns the distinct numbers, all below `limit`, and each number's position among them."""
    if limit > 8 * len(numbers):
        used, places = np.unique(numbers, return_inverse=True)
        return used.tolist(), places
    occurs = np.zeros(limit, bool)
    occurs[numbers] = True
    return np.flatnonzero(occurs).tolist(), (np.cumsum(occurs) - 1)[numbers]


def merged(is_first: Array, firsts: Sequence[str], seconds: list[str]) -> list[str]:
    if not firsts:
        return seconds
    both = np.empty(len(is_first), object)
    both[is_first], both[~is_first] = firsts, seconds
    texts: list[str] = both.tolist()
    return texts


def _malformed() -> StaleIndexError:
    return StaleIndexError("its list of packs is malformed.")
