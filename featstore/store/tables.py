"""Reads a whole store by position: as a sequence of values, one column, or Arrow batches."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from featstore.arguments import as_position, as_positions
from featstore.errors import FeatstoreError, UnsupportedError, quoted
from featstore.format.dtypes import FLOAT32, DType, common_dtype, is_ml_dtype
from featstore.format.fields import PLAIN, FieldKind, field_label
from featstore.format.layout import Array
from featstore.lazy import require
from featstore.reading.assembly import as_stacked, as_values
from featstore.reading.casts import promote
from featstore.reading.read import Assemble
from featstore.reading.requests import FieldRead
from featstore.runs import PAGE_BYTES, PAGE_RECORDS, PAGE_ROWS
from featstore.store.samples import Samples
from featstore.store.survey import survey

T = TypeVar("T")
_SURVEYED_ITEMS = 256
_WATCHED_FIELDS = 4  # whose lengths size a page. Each field's lengths cost a pass over the index.
Values = Array | list[Any]  # one field of some items, as `as_stacked` returns it


def read_pages(
    samples: Samples, fields: Mapping[str, FieldRead], assemble: Assemble[T], most: int = PAGE_ROWS
) -> Iterator[tuple[range, dict[str, T]]]:
    """Reads some fields of every item, about `PAGE_BYTES` at a time and at `most` so many items.

    An item's error is raised only once all the items before it have been yielded.
    """
    count, start, size = len(samples), 0, 1
    arrays = [name for name, read in fields.items() if read.field.is_array]
    lengths = samples.lengths_of
    sized = [name for name, read in fields.items() if read.field.kind is not FieldKind.NUMBER]
    frame_bytes: dict[str, float] = {}
    while start < count:
        page = range(start, min(start + size, count))
        if sized:
            # Stored sizes predict most values. Lengths predict arrays that compress very well.
            sizes = sum(lengths(name)[start : page.stop] * n for name, n in frame_bytes.items())
            sizes = np.maximum(sizes, samples.stored_sizes(page, sized))
            page = page[: max(int(np.searchsorted(np.cumsum(sizes), PAGE_BYTES)), 1)]
        try:
            found = samples.read(samples.by_position(page), fields, assemble)[0]
        except FeatstoreError:
            if len(page) == 1:
                raise
            size = 1
            continue
        used = {name: _size(values) for name, values in found.items()}
        frame_bytes = {
            name: used[name] / max(lengths(name)[start : page.stop].sum(), 1)
            for name in heapq.nlargest(_WATCHED_FIELDS, arrays, key=used.__getitem__)
        }
        yield page, found
        room = PAGE_BYTES * len(page) // max(sum(used.values()), 1)
        start, size = page.stop, max(min(room, 16 * len(page), most), 1)


def _size(values: Any) -> int:
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values[0], str | bytes):
        return sum(map(len, values))
    return sum(getattr(value, "nbytes", 8) for value in values)


class StoreSequence(Sequence[Any]):
    """Arrays, or dicts of the chosen fields. It pickles small, and threads may share one."""

    def __init__(self, samples: Samples, fields: Mapping[str, FieldRead]) -> None:
        self._samples, self._fields, self._count = samples, fields, len(samples)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.__getitems__(range(self._count)[position])
        return self.read([as_position(position, self._count)], is_single=True)[0]

    def __getitems__(self, positions: Sequence[int] | Array) -> list[Any]:
        """Reads several values at once. Loaders look for a method of this name."""
        return self.read(as_positions(positions, self._count).tolist(), is_single=False)

    _getitems = __getitems__  # Grain's name for it

    def __iter__(self) -> Iterator[Any]:
        # A value that the caller keeps must not keep its whole page in memory.
        fields = {name: read._replace(is_pooled=False) for name, read in self._fields.items()}
        for _, columns in read_pages(self._samples, fields, as_values, PAGE_RECORDS):
            yield from _as_items(columns)

    def __repr__(self) -> str:
        """Grain compares this when it resumes, so it is the same in every process."""
        checksum = self._samples.first.ids_checksum
        return f"<Sequence of {self._count:,} items {list(self._fields)}, ids {checksum:08x}>"

    def read(self, positions: list[int], is_single: bool) -> list[Any]:
        """Returns the values at positions that have been checked."""
        locate = self._samples.by_position(positions)
        return _as_items(self._samples.read(locate, self._fields, as_values, 1, is_single)[0])


def _as_items(columns: dict[str, list[Any]]) -> list[Any]:
    if PLAIN.name in columns:
        return columns[PLAIN.name]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def read_column(samples: Samples, name: str) -> Values:
    """Returns one field of every item: as one array if that holds them all, or else as a list."""
    read = samples.fields[name]
    pages = (found[name] for _, found in read_pages(samples, {name: read}, as_stacked))
    column, filled = np.empty(0), 0
    for values in pages:
        if not filled and isinstance(values, np.ndarray):
            column = np.empty((len(samples), *values.shape[1:]), values.dtype)
        if (wider := _with_more(column, filled, values)) is None:
            return [*column[:filled], *values, *chain.from_iterable(pages)]
        column, filled = wider, filled + len(values)
    return [] if read.field.is_string else column


def _with_more(column: Array, filled: int, values: Values) -> Array | None:
    """Adds rows, widening the column's dtype if need be. Returns None if they do not fit."""
    if not isinstance(values, np.ndarray) or values.shape[1:] != column.shape[1:]:
        return None
    if (dtype := common_dtype([column.dtype, values.dtype])) != column.dtype:
        narrow, column = column, np.empty(column.shape, dtype)
        if not promote(narrow[:filled], column[:filled]):
            return None
    return column if promote(values, column[filled : filled + len(values)]) else None


def id_column_of(fields: Sequence[str]) -> str:
    return "featstore_id" if "id" in fields else "id"


def arrow_column(values: Values) -> Any:
    """Converts text, bytes, or arrays of one dtype and rank. Each axis becomes a list."""
    arrow = require("pyarrow", "parquet")
    if isinstance(values, np.ndarray):
        flat, shapes = values.reshape(-1), np.tile(values.shape[1:], (len(values), 1))
    elif isinstance(values[0], str | bytes):
        return arrow.array(values, "large_string" if isinstance(values[0], str) else "large_binary")
    else:
        flat = np.concatenate([array.reshape(-1) for array in values])
        shapes = np.array([array.shape for array in values], np.int64)
    column = arrow.array(flat.astype(FLOAT32) if is_ml_dtype(flat.dtype) else flat)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = arrow.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), column)
    return column


def arrow_reader(samples: Samples, fields: Mapping[str, FieldRead]) -> Any:
    """Returns a `RecordBatchReader`. Items from all over the store decide the columns' types."""
    arrow = require("pyarrow", "parquet")
    count = min(len(samples), _SURVEYED_ITEMS)
    surveys = survey(samples, fields, np.linspace(0, len(samples) - 1, count).astype(np.int64))
    types = {id_column_of(list(fields)): arrow.large_string()}
    forms = {}  # the dtype and the rank of each field of arrays or numbers
    for name, read in fields.items():
        example: Values = [""] if read.kind is FieldKind.TEXT else [b""]
        if found := surveys.get(name):
            if found.dtype.kind == "c":
                label = field_label(name, after=": ")
                raise UnsupportedError(f"{label}Arrow has no complex numbers. Choose other fields.")
            rank = max((len(layout.shape) for layout in found.layouts), default=0)
            forms[name], example = (found.dtype, rank), np.empty((0,) * (rank + 1), found.dtype)
        types[name or "array"] = arrow_column(example).type
    schema = arrow.schema(types)

    def batches() -> Iterator[Any]:
        for page, found in read_pages(samples, fields, as_stacked):
            ids = samples.first.ids_at(page)
            for name, form in forms.items():
                found[name] = _in_form(found[name], form, name, ids)
            yield arrow.record_batch(list(map(arrow_column, [ids, *found.values()])), schema=schema)

    return arrow.RecordBatchReader.from_batches(schema, batches())


def _in_form(values: Values, form: tuple[DType, int], name: str, ids: list[str]) -> Values:
    """Casts values to their column's dtype, or raises an error that names one that would change."""
    dtype, rank = form
    if isinstance(values, np.ndarray) and (values.dtype, values.ndim - 1) == form:
        return values
    cast = []
    for id, value in zip(ids, map(np.asarray, values), strict=True):
        cast.append(value if value.dtype == dtype else np.empty(value.shape, dtype))
        is_safe = not value.size or common_dtype([value.dtype, dtype]) == dtype
        if value.ndim != rank or not (is_safe and (cast[-1] is value or promote(value, cast[-1]))):
            raise UnsupportedError(
                f"{quoted(id)}{field_label(name, ', ')} has {value.dtype} with {value.ndim} axes, "
                f"and its column holds {dtype} with {rank}. Select items of one type."
            )
    return cast
