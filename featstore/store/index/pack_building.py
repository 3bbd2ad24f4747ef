"""Builds the section of a store index that lists packed rows."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import IO

import numpy as np

from featstore.archive.packs import ListedPack, read_listed, runs_in
from featstore.codecs.chunks import find_codec
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.archive_index import Entry
from featstore.format.fields import Fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import (
    RowRun,
    check_columns,
    pack_layout,
    parse_layouts,
    parse_parameters,
    parse_run_key,
)
from featstore.format.row_ids import RowIds, count_of, part_of
from featstore.runs import PAGE_ROWS, bounded_runs
from featstore.storage.access import read_each
from featstore.storage.source import ByteRange, Source
from featstore.store.index.format import (
    COLUMN_DTYPE,
    NAME_DTYPE,
    NUMBERED,
    PACK_TRAILER,
    RUN_DTYPE,
    VARIED,
    PackTrailer,
    spans_of,
)
from featstore.store.index.reader import StoreIndex

_AT_ONCE, _BYTES_AT_ONCE = 256, 2**24  # limits on the descriptors that are fetched together
_POSITION = np.uint64(2**32 - 1)


@dataclass(frozen=True)
class IndexedRows:
    """All that a store index says of consecutive rows of a pack, which is enough to read them."""

    run: RowRun
    seal: int
    ids: RowIds
    columns: list[tuple[Layout, bytes]]  # each with its coding parameters
    bounds: Array  # the offsets of the rows' slots within the payload
    has_attrs: bool
    is_listed: Array  # which of these rows the store has

    @classmethod
    def of(cls, listed: ListedPack) -> "IndexedRows":
        pack = listed.pack
        layouts = parse_layouts(pack.head.layouts, find_codec)
        return cls(
            RowRun(pack.offset, pack.payload, 0),
            pack.seal,
            pack.ids,
            list(zip(layouts, parse_parameters(pack.head.parameters), strict=True)),
            pack.head.bounds(),
            bool(pack.attrs or pack.row_attrs),
            listed.is_listed,
        )

    def __len__(self) -> int:
        return int(np.count_nonzero(self.is_listed))

    def checksums(self) -> Array:
        """Returns what stands for these rows in the index's checksum of the store's contents."""
        first, runs = self.run.first, runs_in(self.is_listed)
        return np.array([(self.seal, first + run.start, first + run.stop) for run in runs], "<u4")


class PackSection:
    """Builds the section, keeping 8 bytes in memory for each text id and the rest in a file."""

    def __init__(self) -> None:
        self.rows = 0
        self._data: IO[bytes] | None = None
        self._runs, self._columns_of, self._names = bytearray(), bytearray(), bytearray()
        self._columns: list[tuple[int, int, int, int]] = []
        self._numbers: dict[bytes, int] = {}  # each column's number, by a hash of its bytes
        self._slots = 0

    def close(self) -> None:
        if self._data:
            self._data.close()

    def add(self, position: int, archive: int, listed: IndexedRows) -> Array:
        """Adds a pack's listed rows. Returns what stands for each id in the checksum of all ids."""
        self._slots = slots = len(listed.columns)
        columns = [
            self._column(pack_layout(layout), parameters, layout.frames)
            for layout, parameters in listed.columns
        ]
        ids, pack, all_bounds = listed.ids, listed.run, listed.bounds.astype("<u4")
        if isinstance(ids, range):
            hashes = np.arange(ids.start, ids.stop, dtype="<u8")[listed.is_listed]
        else:
            hashes = ids.hashes()[listed.is_listed]
            # The upper half of an id's hash is joined to its position, so that one sort does both.
            positions = np.arange(position, position + len(hashes), dtype=np.uint64)
            self._names += (hashes & ~_POSITION | positions).tobytes()
        runs = []
        for rows in runs_in(listed.is_listed):
            bounds = self._put(all_bounds[rows.start * slots : rows.stop * slots + 1])
            id_size, ids_at = self._put_ids(part_of(ids, rows.start, rows.stop))
            run = position, len(rows), pack.first + rows.start, archive, listed.seal, id_size
            offsets = pack.payload - pack.offset, pack.payload, bounds, ids_at
            runs.append((*run, listed.has_attrs, *offsets))
            position += len(rows)
        self._runs += np.array(runs, RUN_DTYPE).tobytes()
        self._columns_of += np.array(columns, "<u4").tobytes() * len(runs)
        self.rows += len(hashes)
        return hashes

    def size(self) -> int:
        return sum(self._trailer(0).sizes()) + PACK_TRAILER.size if self.rows else 0

    def write(self, file: IO[bytes], ids_checksum: int) -> Array:
        """Writes the section, and returns the positions of the rows that share a hash."""
        suspects = [np.empty(0, np.uint64)]
        if self._data is None:
            return np.empty(0, np.int64)
        trailer = self._trailer(ids_checksum)
        self._data.seek(0)
        shutil.copyfileobj(self._data, file)
        file.write(self._runs + self._columns_of + np.array(self._columns, COLUMN_DTYPE).tobytes())
        names = np.frombuffer(self._names, np.uint64)
        names.sort()
        counts = np.zeros(2**trailer.bucket_bits + 1, "<u4")
        for start in range(0, len(names), PAGE_ROWS):
            tops = (names[start : start + PAGE_ROWS] >> np.uint64(32)).astype(np.int64)
            buckets = tops >> (32 - trailer.bucket_bits)
            found = np.bincount(buckets - buckets[0]).astype("<u4")
            counts[buckets[0] + 1 : buckets[-1] + 2] += found
            part = names[start : start + PAGE_ROWS + 1]
            twins = np.flatnonzero(part[1:] ^ part[:-1] <= _POSITION)
            suspects += [part[twins], part[twins + 1]]
        file.write(np.cumsum(counts, dtype="<u4").data)
        for start in range(0, len(names), PAGE_ROWS):
            part = names[start : start + PAGE_ROWS]
            entries = np.empty(len(part), NAME_DTYPE)
            entries["tag"], entries["position"] = (
                (part >> np.uint64(32)).astype("u1"),
                part & _POSITION,
            )
            file.write(entries.tobytes())
        file.write(PACK_TRAILER.pack(*trailer))
        return (np.concatenate(suspects) & _POSITION).astype(np.int64)

    def _trailer(self, ids_checksum: int) -> PackTrailer:
        counts = len(self._runs) // RUN_DTYPE.itemsize, len(self._columns), len(self._names) // 8
        return PackTrailer(self._put(b""), *counts, self._slots, ids_checksum)

    def _column(self, layout: bytes, parameters: bytes, frames: int) -> int:
        key = blake2b(layout + parameters, digest_size=16).digest()
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._columns)
            self._columns.append(
                (self._put(layout + parameters), len(layout), len(parameters), frames)
            )
        return number

    def _put_ids(self, ids: RowIds) -> tuple[int, int]:
        """Returns a run's `id_size` and `ids` fields."""
        if isinstance(ids, range):
            return NUMBERED, ids.start
        sizes = ids.sizes
        if sizes.min() == sizes.max():
            return int(sizes[0]), self._put(ids.data)
        return VARIED, self._put(ids.bounds.astype("<u4").tobytes() + ids.data)

    def _put(self, data: bytes | Array) -> int:
        self._data = self._data or tempfile.TemporaryFile()  # noqa: SIM115
        offset = self._data.tell()
        self._data.write(data if isinstance(data, bytes) else data.data)
        return offset


def read_packs(
    source: Source, packs: Sequence[list[Entry]], fields: Fields
) -> Iterator[ListedPack | CorruptError]:
    """Reads each pack's descriptor, given its runs. A remote archive's come many at a time."""
    for page in bounded_runs(packs, lambda runs: _range(runs[0]).size, _AT_ONCE, _BYTES_AT_ONCE):
        ranges = [part for runs in page if (part := _range(runs[0])).size]
        (answers,) = read_each([(source, ranges)])
        if isinstance(answers, FeatstoreError):
            raise answers
        fetched = dict(zip(ranges, answers, strict=True))
        for runs in page:
            try:
                listed = read_listed(runs, lambda *part, own=fetched: own[part])
                check_columns(listed.pack, fields, find_codec)
                yield listed
            except CorruptError as error:
                yield error
            except FeatstoreError as error:
                raise placed(error, str(source.location)) from None


def rows_in_index(index: StoreIndex | None, archive: str, entry: Entry) -> list[IndexedRows]:
    """Returns an entry's rows from an index that was built before their pack was damaged."""
    if not (index and index.packs):
        return []
    kept = []
    with suppress(CorruptError):
        for number in index.packs.runs_of(entry, spans_of(index.members).get(archive, range(0))):
            run, has_attrs = index.packs.run(number)
            ids, columns, bounds = index.packs.contents_of(number)
            every = np.ones(count_of(ids), bool)
            kept.append(IndexedRows(run, entry.checksum, ids, columns, bounds, has_attrs, every))
        return kept
    return []


def _range(entry: Entry) -> ByteRange:
    try:
        run = parse_run_key(entry.key)
    except CorruptError:
        return ByteRange(0, 0)
    return ByteRange(run.offset, run.payload - run.offset)
