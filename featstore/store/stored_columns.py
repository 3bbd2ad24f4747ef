"""The columns of a scanned store: one for records and cells, and one for packed rows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.decoding import Slice
from featstore.codecs.rows import (
    EncodedRows,
    RowDecoder,
    damaged_slots,
    decode_rows,
    decode_string,
    is_as_is,
)
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    WrongKindError,
    quoted,
    raise_if_out_of_resources,
)
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import PLAIN, Field
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_CELL_BYTES
from featstore.format.pack import RowRun, format_row_key
from featstore.format.row_ids import RowIds, Strings, chosen_ids, gathered, id_at
from featstore.groups import Column
from featstore.reading.fetching import Failures, Fetching
from featstore.reading.files import Kind, OpenFile
from featstore.reading.read import fetch_each, without_errors
from featstore.reading.requests import Requests, Rows
from featstore.reading.row_pipeline import RowFetch
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.storage.source import Source

# Rows up to this size are read whole, once for all their fields: a read of each would cost more.
_WHOLE_ROW_BYTES = 2**12


def describe_item(path: str, noun: str, id: str) -> str:
    """Returns where an array or a sample is, for messages."""
    return f"{path}: {noun} {quoted(id)}"


def describe_value(path: str, field: Field, id: str) -> str:
    """Returns where one field of an item is, for messages."""
    if field == PLAIN:
        return describe_item(path, "array", id)
    return f"{describe_item(path, 'sample', id)}, field {quoted(field.name)}"


class StoredValue(NamedTuple):
    """A plain array or one field of a sample, as its descriptor gives it."""

    id: str
    layout: Layout
    size: int  # in the archive
    key: str = ""  # of a record
    fingerprint: bytes = b""
    cell: Array | None = None  # a number or a short text, which was read with the descriptor

    @classmethod
    def of_cell(cls, id: str, cell: Array, size: int) -> "StoredValue":
        return cls(
            id, Layout(cell.shape, cell.dtype, 0, MAX_CELL_BYTES, ZSTD_PLANES), size, cell=cell
        )


@dataclass(frozen=True)
class RecordColumn(Column):
    """One field of the records or samples of one archive."""

    location: Location
    handles: HandleCache
    field: Field
    values: Sequence[StoredValue]

    def __len__(self) -> int:
        return len(self.values)

    def layout(self, item: int) -> Layout:
        return self.values[item].layout

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        value = self.values[item]
        if value.cell is not None:
            return _slice_of(self._origin(value), value.layout, value.cell, start, stop)
        return without_errors(self._fetch_records([value], start, stop))[0]

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        records = [value for value in self.values if value.cell is None]
        fetched = iter(self._fetch_records(records, None, None) if records else ())
        return [
            next(fetched) if value.cell is None else self.fetch(item)
            for item, value in enumerate(self.values)
        ]

    def select(self, items: Array) -> "RecordColumn":
        return replace(self, values=[self.values[item] for item in items.tolist()])

    def key(self, item: int) -> str | None:
        return self.values[item].key or None

    def stored_sizes(self) -> Array:
        return np.array([value.size for value in self.values], np.int64)

    def _fetch_records(
        self, records: Sequence[StoredValue], start: int | None, stop: int | None
    ) -> list[Slice | FeatstoreError]:
        count = len(records)
        requests = Requests(
            [self.location],
            [0] * count,
            [record.key for record in records],
            [start] * count,
            [stop] * count,
            b"".join(record.fingerprint for record in records),
            ids=[record.id for record in records],
        )
        fetched = fetch_each(requests, self.handles)
        if self.field == PLAIN:
            return fetched
        # A read by key takes each field for a plain array, and names it as one.
        return [
            _with_origin(one, requests.origin(n), self._origin(records[n]))
            for n, one in enumerate(fetched)
        ]

    def _origin(self, value: StoredValue) -> str:
        return describe_value(str(self.location), self.field, value.id)


def _with_origin(fetched: Slice | FeatstoreError, old: str, new: str) -> Slice | FeatstoreError:
    if isinstance(fetched, Slice):
        return fetched._replace(place=new)
    if str(fetched).startswith(old):
        fetched.args = (new + str(fetched).removeprefix(old),)
    return fetched


def _slice_of(
    origin: str, layout: Layout, value: Array, start: int | None, stop: int | None
) -> Slice:
    start, stop = layout.clip(start, stop)
    frames = value if value.ndim else value.reshape(1)
    return Slice(origin, layout, start, stop, values=frames[start:stop])


class Coding(NamedTuple):
    """How one column of a pack is coded."""

    layout: Layout
    parameters: bytes


class Pack(NamedTuple):
    location: Location
    run: RowRun  # where its descriptor and its rows start
    seal: int
    codings: tuple[Coding, ...]  # by slot
    has_attrs: bool


@dataclass(eq=False)
class PackedRows:
    """Where some packed rows are, in any order. The columns of a group share one."""

    ids: RowIds
    packs: Sequence[Pack]  # each holds at least one of the rows
    pack_of: Array  # for each row, a position in `packs`
    numbers: Array  # for each row, its number in its pack
    bounds: Array  # (rows, slots + 1): the offset of each slot, and then the end of the row
    handles: HandleCache

    def __post_init__(self) -> None:
        self._whole_rows: RowFetch | None = None
        self._last_selection: tuple[Array, PackedRows] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.pack_of.astype(np.uint32), self.numbers.astype(np.uint32), self.bounds
        return PackedRows, (self.ids, self.packs, *rows, self.handles)

    def __len__(self) -> int:
        return len(self.numbers)

    def select(self, items: Array) -> "PackedRows":
        """Returns the rows at these ascending positions.

        A group passes the same array to each of its columns, and they get one result to share.
        """
        if len(items) == len(self):
            return self
        if self._last_selection is None or self._last_selection[0] is not items:
            used, pack_of = np.unique(self.pack_of[items], return_inverse=True)
            chosen = replace(
                self,
                ids=chosen_ids(self.ids, items),
                packs=[self.packs[number] for number in used.tolist()],
                pack_of=pack_of,
                numbers=self.numbers[items],
                bounds=self.bounds[items],
            )
            self._last_selection = items, chosen
        return self._last_selection[1]

    def seals(self) -> Array:
        return np.array([pack.seal for pack in self.packs], np.int64)[self.pack_of]

    def origin(self, row: int, field: Field) -> str:
        path = str(self.packs[self.pack_of[row]].location)
        return describe_value(path, field, id_at(self.ids, row))

    def error(self, row: int, field: Field, cause: str) -> CorruptError:
        offset = self.bounds[row, field.slot]
        return CorruptError(
            f"{self.origin(row, field)}: its row at byte {offset:,} {cause}. {RECOVER}"
        )

    def fetch(self, field: Field) -> tuple[RowFetch, Failures]:
        """Reads and checks one field of every row. Returns the bytes, and the rows that failed."""
        if (known := self._whole_rows) and not damaged_slots(
            known.buffer, *known.slots(field.slot), self.seals()
        ):
            return known, {}
        files = {pack.location.key: pack.location for pack in self.packs}
        numbers = {key: number for number, key in enumerate(files)}
        file_of = np.array([numbers[pack.location.key] for pack in self.packs])[self.pack_of]
        is_small = (self.bounds[:, -1] - self.bounds[:, 0]).mean() <= _WHOLE_ROW_BYTES
        slots = range(self.bounds.shape[1] - 1) if is_small else [field.slot]
        requests = Requests(list(files.values()), file_of.tolist(), [""] * len(self))
        make = partial(_FieldFetcher, self, field, slots, file_of)
        fetching = Fetching(requests, self.handles, lambda found: [make(found)])
        for error in fetching.errors.values():
            raise_if_out_of_resources(error)
        if len(slots) > 1 and not fetching.errors:
            self._whole_rows = fetching.fetchers[0].fetch
        return fetching.fetchers[0].fetch, fetching.errors


class _FieldFetcher:
    """The `Fetcher` that reads some slots of packed rows, and checks those of one field."""

    def __init__(
        self,
        rows: PackedRows,
        field: Field,
        slots: Collection[int],
        file_of: Array,
        requests: Requests,
    ) -> None:
        self._rows, self._field, self._file_of = rows, field, file_of
        order = np.lexsort((rows.bounds[:, 0], file_of))
        located = Rows(order, file_of, rows.bounds, rows.seals(), [])
        self.fetch = RowFetch(located, len(requests.files), slots)
        self._unchecked_files: list[int] = []

    def begin(self, file: int, opened: OpenFile) -> None:
        if opened.kind is not Kind.ARCHIVE:
            raise WrongKindError(
                f"{opened.source.location}: the archive was replaced by a {opened.kind.value}."
            )
        self._unchecked_files.append(file)
        self.fetch.begin(file)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        return self.fetch.read(file, source, must_wait)

    def wanted(self, file: int) -> list[tuple[int, int]]:
        return self.fetch.wanted(file)

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        self.fetch.feed(file, answers)

    def take_failures(self) -> Failures:
        items = np.flatnonzero(np.isin(self._file_of, self._unchecked_files))
        self._unchecked_files = []
        starts, sizes, offsets = (one[items] for one in self.fetch.slots(self._field.slot))
        seals, failures = self._rows.seals()[items], Failures()
        for at in damaged_slots(self.fetch.buffer, starts, sizes, offsets, seals):
            is_whole = self.fetch.has_arrived(starts[at] + sizes[at] + CHECKSUM_SIZE)
            cause = "is damaged" if is_whole else "is past the end of the file"
            failures[int(items[at])] = self._rows.error(items[at], self._field, cause)
        return failures


class RowColumn(Column):
    """One field of packed rows, all of one layout. The first read of a value reads them all."""

    def __init__(self, rows: PackedRows, field: Field) -> None:
        self._rows, self._field = rows, field
        self._layout = rows.packs[0].codings[field.slot].layout if len(rows) else None
        self._decoded: tuple[Array | Strings, Failures] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowColumn, (self._rows, self._field)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def common_layout(self) -> Layout | None:
        return None if self._field.is_string else self._layout

    def layout(self, item: int) -> Layout | None:
        if not self._field.is_string:
            return self._layout
        pack = self._rows.packs[self._rows.pack_of[item]]
        if not is_as_is(pack.codings[self._field.slot].parameters):
            return None
        start, stop = self._rows.bounds[item, self._field.slot : self._field.slot + 2].tolist()
        return self._string_layout(stop - start - CHECKSUM_SIZE)

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        values, failures = self._decoded = self._decoded or self._decode()
        if error := failures.get(item):
            raise type(error)(*error.args)
        assert self._layout
        if isinstance(values, Strings):
            first, end = values.bounds[item : item + 2].tolist()
            value = np.frombuffer(values.data, np.uint8)[first:end]
            layout = self._string_layout(len(value))
        else:
            value, layout = values[item, ...], self._layout
        return _slice_of(self._rows.origin(item, self._field), layout, value, start, stop)

    def select(self, items: Array) -> "RowColumn":
        return RowColumn(self._rows.select(items), self._field)

    def matrix(self) -> Array | Strings:
        values, failures = self._decoded or self._decode()
        _raise_first(failures)
        return values

    def encoded_rows(self) -> EncodedRows | None:
        codings, _ = self._codings()
        if len(codings) != 1:
            return None
        fetch, failures = self._rows.fetch(self._field)
        _raise_first(failures)
        starts, sizes, _ = fetch.slots(self._field.slot)
        data = gathered(fetch.buffer.tobytes(), starts, sizes).data
        return EncodedRows(*codings[0], np.frombuffer(data, np.uint8), sizes)

    def key(self, item: int) -> str | None:
        if not self._field.is_array:
            return None
        pack, number = self._rows.packs[self._rows.pack_of[item]], int(self._rows.numbers[item])
        return format_row_key(pack.run.payload, number, self._field.slot, pack.seal)

    def stored_sizes(self) -> Array:
        bounds, slot = self._rows.bounds, self._field.slot
        sizes: Array = bounds[:, slot + 1] - bounds[:, slot]
        return sizes

    def string_sizes(self) -> Array | None:
        if not self._field.is_string:
            return None
        if all(is_as_is(coding.parameters) for coding in self._codings()[0]):
            return self.stored_sizes() - CHECKSUM_SIZE
        strings = self.matrix()
        assert isinstance(strings, Strings)
        return strings.sizes

    def _string_layout(self, size: int) -> Layout:
        assert self._layout
        return self._layout._replace(shape=(size,), chunk_frames=max(size, 1))

    def _codings(self) -> tuple[list[Coding], Array]:
        """Returns the distinct codings of the rows, and the position of each row's among them."""
        numbers: dict[Coding, int] = {}
        of_pack = [
            numbers.setdefault(pack.codings[self._field.slot], len(numbers))
            for pack in self._rows.packs
        ]
        return list(numbers), np.array(of_pack, np.int64)[self._rows.pack_of]

    def _decode(self) -> tuple[Array | Strings, Failures]:
        """Returns every value, and the rows that failed. The values of those mean nothing."""
        fetch, failures = self._rows.fetch(self._field)
        if self._field.is_string:
            return self._decode_strings(fetch, failures), failures
        return self._decode_arrays(fetch, failures), failures

    def _decode_strings(self, fetch: RowFetch, failures: Failures) -> Strings:
        starts, sizes, _ = fetch.slots(self._field.slot)
        stored = gathered(fetch.buffer.tobytes(), starts, sizes)
        codings, coding_of = self._codings()
        if all(is_as_is(coding.parameters) for coding in codings):
            return stored
        strings = stored.each()
        for row, number in enumerate(coding_of.tolist()):
            try:
                if row not in failures:
                    strings[row] = decode_string(codings[number].parameters, strings[row])
            except CorruptError:
                failures[row] = self._rows.error(row, self._field, "is malformed")
        return Strings.of(strings)

    def _decode_arrays(self, fetch: RowFetch, failures: Failures) -> Array:
        assert self._layout
        values = np.empty((len(self), *self._layout.shape), self._layout.dtype)
        codings, coding_of = self._codings()
        decoders: list[RowDecoder] = []
        decoder_of = np.zeros(len(codings), np.int64)
        for number, coding in enumerate(codings):
            try:
                decoder_of[number] = len(decoders)
                decoders.append(RowDecoder(*coding))
            except CorruptError:
                for row in np.flatnonzero(coding_of == number).tolist():
                    error = self._rows.error(row, self._field, "is in a malformed pack")
                    failures.setdefault(row, error)
        rows = np.delete(np.arange(len(self)), list(failures))
        starts, sizes, _ = (one[rows] for one in fetch.slots(self._field.slot))
        offsets = rows * math.prod(self._layout.shape)
        used = decoder_of[coding_of[rows]]
        for at in decode_rows(decoders, used, fetch.buffer, starts, sizes, values, offsets):
            failures[int(rows[at])] = self._rows.error(rows[at], self._field, "is malformed")
        return values


def _raise_first(failures: Failures) -> None:
    if failures:
        error = failures[min(failures)]
        raise type(error)(*error.args)
