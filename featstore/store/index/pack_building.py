"""Builds the section of a store index that lists packed rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import IO, NamedTuple

import numpy as np

from featstore.archive.packs import ListedRows, fetch_listed
from featstore.codecs.table import find_codec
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
from featstore.format.row_ids import RowIds, count_of
from featstore.runs import bounded_runs
from featstore.storage.access import backend_of, read_each
from featstore.storage.source import ByteRange, Source, run_plan
from featstore.store.index.pack_format import (
    COLUMN_DTYPE,
    NAME_DTYPE,
    NUMBERED,
    RUN_DTYPE,
    VARIED,
    PackTrailer,
    buckets_of,
    pack_trailer,
    tags_of,
)
from featstore.store.index.packed_reader import PackedIndex
from featstore.store.index.reader import StoreIndex

_STEP = 2**20
_AT_ONCE, _BYTES_AT_ONCE = 256, 2**24  # descriptors that are fetched together
_POSITION = np.uint64(2**32 - 1)


class IndexedRows(NamedTuple):
    """All that a store index says of a run of rows, which is enough to read them."""

    run: RowRun
    seal: int
    ids: RowIds
    columns: list[tuple[Layout, bytes]]  # each with its coding parameters
    bounds: Array  # of the rows' slots, from the start of the payload
    has_attrs: bool

    @classmethod
    def of(cls, listed: ListedRows) -> "IndexedRows":
        pack, rows = listed
        layouts = parse_layouts(pack.head.layouts, find_codec)
        return cls(
            RowRun(pack.offset, pack.payload, rows.start),
            pack.seal,
            listed.ids,
            list(zip(layouts, parse_parameters(pack.head.parameters), strict=True)),
            pack.head.bounds()[rows.start * len(layouts) : rows.stop * len(layouts) + 1],
            bool(pack.attrs or pack.row_attrs),
        )

    @property
    def rows(self) -> range:
        return range(self.run.first, self.run.first + count_of(self.ids))


class PackSection:
    """It keeps 8 bytes in memory for each row whose id is text, and the rest in a file."""

    def __init__(self) -> None:
        self.rows = 0
        self._data: IO[bytes] | None = None
        self._runs, self._columns_of, self._names = bytearray(), bytearray(), bytearray()
        self._columns: list[tuple[int, int, int, int]] = []
        self._numbers: dict[bytes, int] = {}  # of the columns, by a digest
        self._slots = 0
        self.suspects: Array = np.empty(0, np.uint64)

    def close(self) -> None:
        if self._data:
            self._data.close()

    def add(self, position: int, archive: int, listed: IndexedRows) -> Array:
        """Gives what stands for each row's id in the checksum of all ids."""
        rows, ids, self._slots = listed.rows, listed.ids, len(listed.columns)
        for layout, parameters in listed.columns:
            number = self._column(pack_layout(layout), parameters, layout.frames)
            self._columns_of += number.to_bytes(4, "little")
        bounds = self._put(listed.bounds.astype("<u4"))
        if isinstance(ids, range):
            id_size, at, hashes = NUMBERED, ids.start, np.arange(ids.start, ids.stop, dtype="<u8")
        else:
            sizes, hashes = ids.sizes, ids.hashes()
            id_size = int(sizes[0]) if sizes.min() == sizes.max() else VARIED
            at = self._put(ids.bounds.astype("<u4").tobytes() * (id_size == VARIED) + ids.data)
            positions = np.arange(position, position + len(rows), dtype=np.uint64)
            self._names += (hashes & ~_POSITION | positions).tobytes()
        run = position, len(rows), rows.start, archive, listed.seal, id_size, listed.has_attrs
        places = listed.run.payload - listed.run.offset, listed.run.payload, bounds, at
        self._runs += np.array((*run, *places), RUN_DTYPE).tobytes()
        self.rows += len(rows)
        return hashes

    def size(self) -> int:
        return (
            sum(self._trailer(0).sizes()) + len(pack_trailer(self._trailer(0))) if self.rows else 0
        )

    def write(self, file: IO[bytes], ids_checksum: int) -> None:
        """Leaves in `suspects` the names that share their hash with a neighbour."""
        if self._data is None:
            return
        import shutil

        trailer = self._trailer(ids_checksum)
        self._data.seek(0)
        shutil.copyfileobj(self._data, file, _STEP)
        file.write(self._runs + self._columns_of + np.array(self._columns, COLUMN_DTYPE).tobytes())
        names = np.frombuffer(self._names, np.uint64)
        names.sort()
        counts, suspects = np.zeros(2**trailer.bucket_bits + 1, "<u4"), [self.suspects]
        for start in range(0, len(names), _STEP):
            buckets = buckets_of(names[start : start + _STEP], trailer.bucket_bits)
            found = np.bincount(buckets - buckets[0]).astype("<u4")
            counts[buckets[0] + 1 : buckets[-1] + 2] += found
            part = names[start : start + _STEP + 1]
            twins = np.flatnonzero(part[1:] ^ part[:-1] <= _POSITION)
            suspects += [part[twins], part[twins + 1]]
        file.write(np.cumsum(counts, dtype="<u4").data)
        for start in range(0, len(names), _STEP):
            part = names[start : start + _STEP]
            entries = np.empty(len(part), NAME_DTYPE)
            entries["tag"], entries["position"] = tags_of(part), part & _POSITION
            file.write(entries.tobytes())
        file.write(pack_trailer(trailer))
        self.suspects = np.unique(np.concatenate(suspects))

    def _trailer(self, ids_checksum: int) -> PackTrailer:
        counts = len(self._runs) // RUN_DTYPE.itemsize, len(self._columns), len(self._names) // 8
        return PackTrailer(self._put(b""), *counts, self._slots, ids_checksum)

    def _column(self, layout: bytes, parameters: bytes, frames: int) -> int:
        digest = blake2b(layout + parameters, digest_size=16).digest()
        if (number := self._numbers.get(digest)) is None:
            number = self._numbers[digest] = len(self._columns)
            self._columns.append(
                (self._put(layout + parameters), len(layout), len(parameters), frames)
            )
        return number

    def _put(self, data: bytes | Array) -> int:
        import tempfile

        self._data = self._data or tempfile.TemporaryFile()  # noqa: SIM115
        offset = self._data.tell()
        self._data.write(data if isinstance(data, bytes) else data.data)
        return offset


def listed_rows(
    source: Source, entries: Sequence[Entry], fields: Fields
) -> Iterator[ListedRows | CorruptError]:
    """For entries with the keys of runs. A remote archive's descriptors come many at a time."""
    for page in bounded_runs(entries, lambda entry: _range(entry).size, _AT_ONCE, _BYTES_AT_ONCE):
        ranges = [part for part in map(_range, page) if part.size]
        if backend_of(source.location).has_descriptors:
            answers = [source.read(*part) for part in ranges]
        else:
            (answers,) = read_each([(source, ranges)])  # type: ignore[assignment]
            if isinstance(answers, FeatstoreError):
                raise answers
        fetched = dict(zip(ranges, answers, strict=True))
        for entry in page:
            try:
                listed = run_plan(fetch_listed(entry), lambda *part, own=fetched: own[part])
                check_columns(listed.pack, fields, find_codec)
                yield listed
            except CorruptError as error:
                yield error
            except FeatstoreError as error:
                raise placed(error, str(source.location)) from None


def rows_in_index(index: StoreIndex | None, archive: str, entry: Entry) -> list[IndexedRows]:
    """The rows of an archive's entry, as an index that was built before its pack was damaged."""
    numbers = [
        n for n, member in enumerate(index.members if index else ()) if member.name == archive
    ]
    if not (isinstance(index, PackedIndex) and numbers):
        return []
    with suppress(CorruptError):
        run = parse_run_key(entry.key)
        return [
            IndexedRows(own, entry.checksum, *index.packs.contents_of(number), has_attrs)
            for number in index.packs.runs_of_pack(numbers[0], run.payload, entry.checksum)
            for own, has_attrs in [index.packs.run(number)]
            if run.first <= own.first < run.first + entry.frames
        ]
    return []


def _range(entry: Entry) -> ByteRange:
    try:
        run = parse_run_key(entry.key)
    except CorruptError:
        return ByteRange(0, 0)
    return ByteRange(run.offset, run.payload - run.offset)
