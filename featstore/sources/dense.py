"""Arrays that a file holds as plain values: whole, as rows, or as ranges of rows.

A format describes such an array as a `Dense`. This module applies the user's choices to it, and
does the slicing that lets a large array be read in pieces.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.arrays import time_first
from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout
from featstore.errors import FeatstoreError, UsageError
from featstore.format.fields import PLAIN, PLAIN_FIELDS
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import is_run
from featstore.format.text import encode_attrs
from featstore.groups import Column, LeftOut
from featstore.runs import PAGE_BYTES, PAGE_IDS
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.files import failure, read_exactly
from featstore.sources.values import Attrs, FileScan, Value, array_item, row_groups, sample_item
from featstore.storage.location import Location

Box = tuple[slice, ...]  # a start and a stop for each axis
_BLOCK_BYTES = 2**24  # of the rows in one group


class Dense(NamedTuple):
    """An n-dimensional array in a file. It is pickled for a worker."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Box], Array] | Location  # or the file that has the values in C order,
    offset: int = 0  # from this byte on
    is_transposed: bool = False  # whether `shape` is the reverse of the shape that `read` has
    rest: LeftOut | None = None  # what else is in a file that should hold only this array
    time_axis: int = 0

    def fetch(self, start: int | None, stop: int | None) -> Slice:
        layout = _layout(self.shape, self.dtype, self.time_axis)
        if layout is None:
            raise UsageError(f"{self.origin}: shape {self.shape} has no axis {self.time_axis}.")
        start, stop = layout.clip(start, stop)
        box = [*map(slice, repeat(0), self.shape)]
        if box:
            box[layout.time_axis] = slice(start, stop)
        values = time_first(self.box(tuple(box)), layout.time_axis)
        return Slice(self.origin, layout, start, stop, (), values)

    def transposed(self) -> "Dense":
        return self._replace(shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def box(self, box: Box) -> Array:
        origin, shape, dtype, read, offset = self[:5]
        if self.is_transposed:
            shape, box = shape[::-1], box[::-1]
        if isinstance(read, Location):
            values = read_raw(partial(read_exactly, origin, read), offset, shape, dtype, box)
        else:
            values = read(box)
        return values.T if self.is_transposed else values

    def window(self, corner: Sequence[int], shape: Sequence[int]) -> "Dense":
        """Returns the part of this shape whose first value is at `corner`."""
        read = partial(_read_shifted, self, corner)
        return Dense(self.origin, tuple(shape), self.dtype, read, rest=self.rest)

    @property
    def block_rows(self) -> int:
        """How many rows go into one group."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return min(max(_BLOCK_BYTES // max(row_bytes, 1), 1), PAGE_IDS)


# The arrays of a file by name. The name is "" for a lone array, and for bytes outside all arrays.
NamedArrays = Iterable[tuple[str, Dense | LeftOut]]


def dense_value(dense: Dense, time_axis: int | None, key: str | None = None) -> Value:
    if time_axis:
        dense = dense._replace(time_axis=time_axis)
    return Value(dense.fetch, _layout(dense.shape, dense.dtype, dense.time_axis), key)


@lru_cache(4096)  # Arrays that share a layout also share its pickle.
def _layout(shape: tuple[int, ...], dtype: np.dtype[Any], time_axis: int) -> Layout | None:
    """Returns None if there is no such time axis, which fetching the array reports."""
    rank = max(len(shape), 1)
    return plain_layout(shape, dtype, time_axis % rank) if -rank <= time_axis < rank else None


def _read_shifted(dense: Dense, corner: Sequence[int], box: Box) -> Array:
    pairs = zip(box, corner, strict=True)
    return dense.box(tuple(slice(part.start + by, part.stop + by) for part, by in pairs))


def _read_row(dense: Dense, number: int, box: Box) -> Array:
    return dense.box((slice(number, number + 1), *box))[0, ...]


@dataclass(frozen=True, eq=False)
class RowColumn(Column):
    """A column whose values are rows of a dense array."""

    dense: Dense
    numbers: Array  # of the rows, ascending
    time_axis: int = 0

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def common_layout(self) -> Layout | None:
        return _layout(self.dense.shape[1:], self.dense.dtype, self.time_axis)

    def layout(self, item: int) -> Layout | None:
        return self.common_layout

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        dense, read = self.dense, partial(_read_row, self.dense, int(self.numbers[item]))
        row = Dense(dense.origin, dense.shape[1:], dense.dtype, read, time_axis=self.time_axis)
        return row.fetch(start, stop)

    def select(self, items: Array) -> Column:
        return replace(self, numbers=self.numbers[items])

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        origin, layout = self.dense.origin, self.common_layout
        if layout is None or not len(self):
            return super().fetch_all()
        try:
            rows = self._read()
        except FeatstoreError:
            return super().fetch_all()  # Some of the rows may still be readable.
        return [
            Slice(origin, layout, 0, layout.frames, values=time_first(row, layout.time_axis))
            for row in rows
        ]

    def matrix(self) -> Array | None:
        layout = self.common_layout
        if layout is None or layout.time_axis != 0 or not len(self):
            return None
        return self._read().astype(layout.dtype, copy=False)

    def _read(self) -> Array:
        """Reads the rows at once, together with any others that lie between them."""
        first, last = int(self.numbers[0]), int(self.numbers[-1])
        other_axes = (slice(0, size) for size in self.dense.shape[1:])
        rows = self.dense.box((slice(first, last + 1), *other_axes))
        return rows if is_run(self.numbers) else rows[self.numbers - first]


def read_raw(
    read: Callable[[int, int], bytes],
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    box: Box,
) -> Array:
    """Reads a box from C-ordered values that start at `offset`, using little extra memory."""
    if not shape:
        return np.frombuffer(read(offset, dtype.itemsize), dtype).reshape(())
    extents = [part.stop - part.start for part in box]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if math.prod(extents) * dtype.itemsize == extents[0] * row_bytes > 0:  # It has whole rows.
        data = read(offset + box[0].start * row_bytes, extents[0] * row_bytes)
        return np.ndarray(extents, dtype, data)
    values = np.empty(extents, dtype)
    step = max(PAGE_BYTES // max(row_bytes, 1), 1)
    for at in range(0, len(values) if values.size else 0, step):
        start, taken = offset + (box[0].start + at) * row_bytes, min(step, len(values) - at)
        if row_bytes > PAGE_BYTES:
            values[at] = read_raw(read, start, shape[1:], dtype, box[1:])
        else:
            rows = np.frombuffer(read(start, taken * row_bytes), dtype).reshape(-1, *shape[1:])
            values[at : at + taken] = rows[(slice(None), *box[1:])]
    return values


def scan_dense(id: str, dense: Dense, choices: Choices, attrs: Attrs = None) -> FileScan:
    """Yields the array as one item or, with `--rows`, each of its rows."""
    dense = dense.transposed() if choices.transpose else dense
    if not (choices.rows and dense.shape):
        yield array_item(id, dense.origin, dense_value(dense, choices.time_axis), attrs)
    elif dense.shape[0]:
        yield from scan_rows(numbered_ids(id), dense, choices.time_axis, attrs)
    else:
        yield LeftOut(dense.origin, "an array with no rows")
    if dense.rest:
        yield dense.rest


def numbered_ids(id: str) -> Iterator[str]:
    return map(f"{id}/".__add__, map(str, count()))


def scan_rows(ids: Iterator[str], dense: Dense, time_axis: int | None, attrs: Attrs) -> FileScan:
    """Yields each row of the array as an item, in blocks. All rows have the same attributes."""
    try:
        encoded_attrs = encode_attrs(attrs)
    except UsageError as error:
        yield failure(dense.origin, error)
        return
    for start in range(0, dense.shape[0], dense.block_rows):
        numbers = np.arange(start, min(start + dense.block_rows, dense.shape[0]))
        columns = {PLAIN.name: RowColumn(dense, numbers, time_axis or 0)}
        own_ids = list(islice(ids, len(numbers)))
        yield from row_groups(dense.origin, numbers, own_ids, PLAIN_FIELDS, columns, encoded_attrs)


def scan_named_arrays(
    file: SourceFile, context: Context, arrays: NamedArrays, metadata: Attrs = None
) -> FileScan:
    """Scans a file that holds arrays by name: as separate items, or as one sample of them all.

    `metadata` holds the file's own numbers and text.
    """
    choices, stem = context.choices, context.stem(file)
    chosen = ((name, found) for name, found in arrays if not name or choices.takes(name))
    if choices.samples == "/":
        choices.allow_only("--samples", "samples", "datasets", "id_from", "time_axis", "transpose")
        scan = _scan_as_sample(stem, str(file.location), chosen, metadata or {}, choices)
    else:
        kinds = "NumPy, Kaldi, safetensors and PyTorch files"
        choices.allow_only(kinds, "datasets", "id_from", "rows", "time_axis", "transpose")
        id_rule = "path" if file.is_named or file.kind == "ark" else "stem/path"
        scan = _scan_as_arrays(stem, id_rule, chosen, metadata, choices)
    return context.explain_if_empty(scan, file)


def _scan_as_arrays(
    stem: str, id_rule: str, arrays: NamedArrays, attrs: Attrs, choices: Choices
) -> FileScan:
    for name, found in arrays:
        id = choices.id_of(stem, name, id_rule)
        if isinstance(found, LeftOut):
            yield found._replace(id=id) if found.holds_numbers else found
        else:
            yield from scan_dense(id, found, choices, attrs)


def _scan_as_sample(
    id: str, origin: str, arrays: NamedArrays, metadata: Mapping[str, Any], choices: Choices
) -> FileScan:
    values: dict[str, Any] = {}
    for name, found in arrays:
        if isinstance(found, LeftOut):
            yield found._replace(id=id) if found.holds_numbers else found
            if found.is_failure:
                return
        else:
            dense = found.transposed() if choices.transpose else found
            values[name or "value"] = dense_value(dense, 0) if dense.shape else dense.box(())
            if dense.rest:
                yield dense.rest
    if not values:
        return
    attrs = {name: one for name, one in metadata.items() if name in values or not _is_scalar(one)}
    for name in sorted(metadata.keys() - attrs.keys()):
        value = metadata[name]
        values[name] = value if isinstance(value, str) else np.array(value)
    yield sample_item(id, origin, values, attrs)


def _is_scalar(value: Any) -> bool:
    """Returns whether a field of text or numbers can hold it."""
    return isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63)
