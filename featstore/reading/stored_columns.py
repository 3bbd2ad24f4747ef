"""The columns of a scanned store: one for records and cells, and one for packed rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.codecs.rows import EncodedRows, is_as_is
from featstore.errors import FeatstoreError, raise_if_out_of_resources
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import Field, origin_of
from featstore.format.layout import Array, Layout
from featstore.format.listed import Listed
from featstore.format.pack import RowRun, format_row_key
from featstore.format.row_ids import RowIds, Strings, chosen_ids, id_at
from featstore.groups import Column
from featstore.native import kernel
from featstore.reading.assembly import as_values
from featstore.reading.chained import Fetched
from featstore.reading.fetching import Failures, raise_first
from featstore.reading.pipeline import ItemsFailed, Pipeline
from featstore.reading.read import fetch_each, read, without_errors
from featstore.reading.requests import FieldRead, Requests, RowCoding, Rows
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location

T = TypeVar("T")
# Rows up to this size are read whole, once for all their fields: a read of each would cost more.
_WHOLE_ROW_BYTES = 2**12


@dataclass(frozen=True)
class RecordColumn(Column):
    """One field of the records or samples of one archive."""

    location: Location
    handles: HandleCache
    field: Field
    items: Sequence[Listed]
    layouts: Sequence[Layout]
    cells: Sequence[Array | None]  # numbers and short texts, which were read with the layouts

    def __len__(self) -> int:
        return len(self.items)

    def layout(self, item: int) -> Layout:
        return self.layouts[item]

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        if (cell := self.cells[item]) is not None:
            origin = origin_of(self.location, (self.field,), self.items[item].id, self.field)
            return _slice_of(origin, self.layouts[item], cell, start, stop)
        requests = self._requests([self.items[item]], start, stop)
        return without_errors(fetch_each(requests, self.handles))[0]

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        records = self._records()
        fetched = iter(fetch_each(self._requests(records), self.handles) if records else ())
        return [
            next(fetched) if cell is None else self.fetch(n) for n, cell in enumerate(self.cells)
        ]

    def decoded(self, start: int | None = None, stop: int | None = None) -> list[Array]:
        arrays: list[Array] = []
        if records := self._records():
            requests = self._requests(records, start, stop)
            ends = FieldRead(self.field, requests.starts, requests.stops)
            assemble = _as_one if len(records) == 1 else as_values
            (arrays,), _ = read(requests, [ends], self.handles, assemble)
        rest = iter(arrays)
        return [
            next(rest) if cell is None else cell[start:stop] if cell.ndim else cell
            for cell in self.cells
        ]

    def select(self, items: Array) -> "RecordColumn":
        chosen = items.tolist()
        return replace(
            self,
            items=[self.items[item] for item in chosen],
            layouts=[self.layouts[item] for item in chosen],
            cells=[self.cells[item] for item in chosen],
        )

    def key(self, item: int) -> str | None:
        if self.cells[item] is not None:
            return None
        return self.items[item].key_of(self.field.slot, self.layouts[item])

    def file(self, item: int) -> Location:
        return self.location

    def stored_sizes(self) -> Array:
        return np.array([item.stored_size(self.field.slot) for item in self.items], np.int64)

    def _records(self) -> list[Listed]:
        return [item for item, cell in zip(self.items, self.cells, strict=True) if cell is None]

    def _requests(
        self, records: Sequence[Listed], start: int | None = None, stop: int | None = None
    ) -> Requests:
        count = len(records)
        requests = listed_requests([self.location] * count, records)
        return requests.for_field(self.field, [start] * count, [stop] * count)


def _as_one(fetched: Fetched, read: FieldRead) -> list[Array]:
    """Decodes one record into pooled memory, as `as_values` does only for several."""
    raise_first(fetched.errors)
    (frames,), (form,), _ = fetched.measure()
    if form.time_axis or form.is_scalar:
        return as_values(fetched, read)
    values = kernel.new_batch((int(frames), *form.frame_shape), form.dtype)
    fetched.decode_joined(values)
    fetched.confirm()
    return [values]


def listed_requests(locations: Sequence[Location], items: Sequence[Listed]) -> Requests:
    def origin(field: Field, item: int) -> str:
        return origin_of(locations[item], (field,), items[item].id, field)

    keys, fingerprints = [item.key for item in items], [item.fingerprint for item in items]
    return Requests.in_files(locations, keys, None, None, b"".join(fingerprints), None, origin)


def _slice_of(
    origin: str, layout: Layout, value: Array, start: int | None, stop: int | None
) -> Slice:
    start, stop = layout.clip(start, stop)
    frames = value if value.ndim else value.reshape(1)
    return Slice(origin, layout, start, stop, values=frames[start:stop])


class Pack(NamedTuple):
    location: Location
    run: RowRun  # where its descriptor and its rows start
    seal: int
    codings: tuple[RowCoding, ...]  # by slot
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
        self._whole_rows: Pipeline | None = None
        self._last_selection: tuple[Array, PackedRows] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.pack_of.astype(np.uint32), self.numbers.astype(np.uint32), self.bounds
        return PackedRows, (self.ids, self.packs, *rows, self.handles)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def sizes(self) -> Array:
        return np.subtract(self.bounds[:, -1], self.bounds[:, 0])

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

    def origin(self, field: Field, row: int) -> str:
        location = self.packs[self.pack_of[row]].location
        return origin_of(location, (field,), id_at(self.ids, row), field)

    def codings(self, field: Field) -> list[RowCoding]:
        """Returns a field's codings, without repeats."""
        return list(dict.fromkeys(pack.codings[field.slot] for pack in self.packs))

    def read(self, field: Field, take: Callable[[Pipeline, Array], T]) -> tuple[T, Failures]:
        """Reads one field of every row. `take` makes the result from the rows that are intact."""
        slots = range(self.bounds.shape[1] - 1)
        if not self._whole_rows and self.sizes.mean() > _WHOLE_ROW_BYTES:
            slots = slots[field.slot : field.slot + 1]
        reads = (FieldRead(field._replace(slot=number)) for number in range(len(slots)))
        fetched = self._whole_rows or Pipeline(self._requests(slots), [*reads], self.handles)
        fetched.number, self._whole_rows = slots.index(field.slot), None
        while True:
            with suppress(ItemsFailed):  # Decode again, without the rows that failed.
                result = take(fetched, np.delete(np.arange(len(self)), list(fetched.errors)))
                fetched.confirm()
                break
        for error in fetched.errors.values():
            raise_if_out_of_resources(error)
        if len(slots) > 1 and not fetched.errors:
            self._whole_rows = fetched
        return result, fetched.errors

    def _requests(self, slots: range) -> Requests:
        """Returns requests for rows that have only these slots."""
        by_pack = Requests.in_files([pack.location for pack in self.packs], [])
        file_of = np.array(by_pack.file_of)[self.pack_of].tolist()
        seals = np.array([pack.seal for pack in self.packs], np.int64)[self.pack_of]
        codings, numbers = numbered(pack.codings[slot] for pack in self.packs for slot in slots)
        bounds = self.bounds[:, slots.start : slots.stop + 1]
        coding_of = numbers.reshape(len(self.packs), -1)[self.pack_of]
        no_runs = np.zeros((len(self), 2), np.int64)
        table = np.column_stack([seals, no_runs, bounds, coding_of])
        rows = Rows(np.ascontiguousarray(table, np.int64), codings)
        describe = replace(self).origin  # A copy, so that there is no cycle.
        return Requests(by_pack.files, file_of, [""] * len(self), describe=describe, rows=rows)


def numbered(values: Iterable[T]) -> tuple[list[T], Array]:
    """Returns the distinct values, and the position of each value among them."""
    numbers: dict[T, int] = {}
    positions = [numbers.setdefault(value, len(numbers)) for value in values]
    return list(numbers), np.array(positions, np.int64)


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
        values, failures = self._decoded = self._decoded or self._rows.read(
            self._field, self._values
        )
        if item in failures:
            raise_first(failures, [item])
        assert self._layout
        if isinstance(values, Strings):
            first, end = values.bounds[item : item + 2].tolist()
            value = np.frombuffer(values.data, np.uint8)[first:end]
            layout = self._string_layout(len(value))
        else:
            value, layout = values[item, ...], self._layout
        return _slice_of(self._rows.origin(self._field, item), layout, value, start, stop)

    def select(self, items: Array) -> "RowColumn":
        return RowColumn(self._rows.select(items), self._field)

    def matrix(self) -> Array | Strings:
        values, failures = self._decoded or self._rows.read(self._field, self._values)
        raise_first(failures)
        return values

    def encoded_rows(self) -> EncodedRows | None:
        codings = self._rows.codings(self._field)
        if len(codings) != 1:
            return None
        stored, failures = self._rows.read(
            self._field, lambda fetched, _: b"" if fetched.errors else fetched.stored_rows()
        )
        raise_first(failures)
        contents, sizes = np.frombuffer(stored, np.uint8), self.stored_sizes() - CHECKSUM_SIZE
        return EncodedRows(codings[0].layout, codings[0].parameters, contents, sizes)

    def key(self, item: int) -> str | None:
        if not self._field.is_array:
            return None
        pack, number = self._rows.packs[self._rows.pack_of[item]], int(self._rows.numbers[item])
        return format_row_key(pack.run.payload, number, self._field.slot, pack.seal)

    def file(self, item: int) -> Location:
        return self._rows.packs[int(self._rows.pack_of[item])].location

    def stored_sizes(self) -> Array:
        bounds, slot = self._rows.bounds, self._field.slot
        sizes: Array = bounds[:, slot + 1] - bounds[:, slot]
        return sizes

    def string_sizes(self) -> Array | None:
        if not self._field.is_string:
            return None
        if all(is_as_is(coding.parameters) for coding in self._rows.codings(self._field)):
            return self.stored_sizes() - CHECKSUM_SIZE
        strings = self.matrix()
        assert isinstance(strings, Strings)
        return strings.sizes

    def _string_layout(self, size: int) -> Layout:
        assert self._layout
        return self._layout._replace(shape=(size,), chunk_frames=max(size, 1))

    def _values(self, fetched: Pipeline, intact: Array) -> Array | Strings:
        """Returns every value. Those of rows that are not intact mean nothing."""
        layout = self._layout
        assert layout
        if self._field.is_string:
            sizes = np.zeros(len(self), np.int64)
            sizes[intact] = fetched.measure().lengths[intact]
            fetched.decode_joined(joined := np.empty(sizes.sum(), np.uint8), intact)
            return Strings.sized(joined.tobytes(), sizes)
        values, rows = np.empty((len(self), *layout.shape), layout.dtype), np.full(len(self), -1)
        rows[intact] = intact
        fetched.decode_padded(values, rows, np.zeros((), layout.dtype), pads_left=False)
        return values
