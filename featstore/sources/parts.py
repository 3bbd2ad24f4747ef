"""Arrays that are a dense dataset, one of its rows, or a range of its rows, read piece by piece."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from featstore.codecs.arrays import time_first
from featstore.codecs.decoding import Slice
from featstore.errors import UsageError
from featstore.format.fields import Fields
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, as_row_ids, is_run
from featstore.format.text import encode_id
from featstore.sources.choices import Choices
from featstore.sources.dense import Dense as Dense
from featstore.sources.items import (
    Attrs,
    Fetch,
    Found,
    LeftOut,
    SourceItem,
    SourceRows,
    plain_layout,
)

_BLOCK_ROWS, _BLOCK_BYTES = 4096, 2**24


@dataclass(slots=True)
class DensePart:
    dense: Dense
    rows: int | tuple[int, int] | None  # one row, a range of rows, or everything
    time_axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.rows, tuple):
            return self.rows[1] - self.rows[0], *self.dense.shape[1:]
        return self.dense.shape[self.rows is not None :]

    @property
    def layout(self) -> Layout:
        shape, rank = self.shape, max(len(self.shape), 1)
        if not -rank <= self.time_axis < rank:
            raise UsageError(f"{self.dense.origin}: shape {shape} has no axis {self.time_axis}.")
        return plain_layout(shape, self.dense.dtype, self.time_axis % rank)

    def __call__(self, start: int | None, stop: int | None) -> Slice:
        layout = self.layout
        shape = layout.shape
        start, stop = layout.clip(start, stop)
        box = [slice(0, size) for size in shape]
        if shape:
            box[layout.time_axis] = slice(start, stop)
        if isinstance(self.rows, tuple):
            box[0] = slice(self.rows[0] + box[0].start, self.rows[0] + box[0].stop)
        if isinstance(self.rows, int):
            values = self.dense.box((slice(self.rows, self.rows + 1), *box))[0]
        else:
            values = self.dense.box(tuple(box))
        frames = time_first(values, layout.time_axis)
        return Slice(self.dense.origin, layout, start, stop, values=frames)


@dataclass(frozen=True)
class DenseRows:
    """A dataset as a table."""

    dense: Dense
    time_axis: int | None
    fields: Fields = ()

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return (plain_layout(self.dense.shape[1:], self.dense.dtype),)

    @property
    def block_rows(self) -> int:
        return min(max(_BLOCK_BYTES // max(self.layouts[0].nbytes, 1), 1), _BLOCK_ROWS)

    def origin(self, id: str, number: int) -> str:
        return f"{self.dense.origin}, row {number}"

    def item(self, id: str, number: int, attrs: Attrs) -> SourceItem:
        dense, part = self.dense, DensePart(self.dense, number, self.time_axis or 0)
        return SourceItem(id, self.origin(id, number), part, dense.shape[1:], dense.dtype, attrs)

    def read(self, numbers: Array) -> Array:
        """In one read, with the rows between them."""
        first, whole = int(numbers[0]), (slice(0, size) for size in self.dense.shape[1:])
        rows = self.dense.box((slice(first, int(numbers[-1]) + 1), *whole))
        return rows if is_run(numbers) else rows[numbers - first]


def neighbourhood(fetch: Fetch, position: int) -> Hashable:
    """Equal along a list of fetches for as long as each is the row after the one before."""
    if isinstance(fetch, DensePart) and isinstance(fetch.rows, int):
        return id(fetch.dense), fetch.rows - position, fetch.time_axis
    return position


def fetch_neighbours(first: Fetch, rows: int) -> list[Slice]:
    """The whole of `first`, and of the rows after it, in one read."""
    if rows == 1:
        return [first(None, None)]
    assert isinstance(first, DensePart) and isinstance(first.rows, int)
    layout, place = first.layout, first.dense.origin
    box = slice(first.rows, first.rows + rows), *(slice(0, size) for size in layout.shape)
    return [
        Slice(place, layout, 0, layout.frames, values=time_first(row, layout.time_axis))
        for row in first.dense.box(box)
    ]


def part_item(
    id: str,
    dense: Dense,
    choices: Choices,
    rows: int | tuple[int, int] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> SourceItem:
    part = DensePart(dense, rows, choices.time_axis or 0)
    first = rows[0] if isinstance(rows, tuple) else rows
    origin = dense.origin if first is None else f"{dense.origin}, row {first}"
    return SourceItem(id, origin, part, part.shape, dense.dtype, attrs)


def whole_or_rows(id: str, dense: Dense, choices: Choices) -> Found:
    dense = dense.transposed() if choices.transpose else dense
    if not (choices.rows and dense.shape):
        yield part_item(id, dense, choices)
    elif dense.shape[0]:
        yield from row_blocks(dense, choices, numbered_ids(id), {})
    else:
        yield LeftOut(dense.origin, "an array with no rows")
    if dense.rest:
        yield dense.rest


def numbered_ids(id: str) -> Iterator[str]:
    return map(f"{id}/".__add__, map(str, count()))


def row_blocks(dense: Dense, choices: Choices, ids: Iterator[str], attrs: dict[str, Any]) -> Found:
    """A row whose id is not valid comes alone, for the job to report."""
    table, total = DenseRows(dense, choices.time_axis), dense.shape[0]
    for start in range(0, total, table.block_rows):
        names = list(islice(ids, min(table.block_rows, total - start)))
        valid, rows = valid_ids(names)
        if len(rows):
            yield SourceRows(table, valid, start + rows, attrs)
        if len(rows) < len(names):
            for row in np.setdiff1d(np.arange(len(names)), rows).tolist():
                yield table.item(names[row], start + row, attrs)


def valid_ids(names: Sequence[str]) -> tuple[RowIds, Array]:
    """With their places among the names."""
    try:
        return as_row_ids(names), np.arange(len(names))
    except UsageError:
        rows = np.flatnonzero(list(map(_is_id, names)))
        return as_row_ids([names[row] for row in rows.tolist()]), rows


def _is_id(name: str) -> bool:
    try:
        return bool(encode_id(name))
    except UsageError:
        return False


def row_ranges(place: str, table: Array, total: int, choices: Choices) -> Array:
    """Start and stop rows from a table of lengths, pairs or ends. They must cover the matrix."""
    if table.dtype.kind not in "iuf" or (table != np.floor(table)).any():
        raise UsageError(f"{place}: {choices.ranges} does not hold whole numbers.")
    table = table.astype(np.int64)
    if choices.lengths and table.ndim == 2 and choices.length_column is not None:
        if not 0 <= choices.length_column < table.shape[1]:
            raise UsageError(f"{place}: {choices.lengths} has only {table.shape[1]} columns.")
        table = table[:, choices.length_column]
    if not choices.bounds and table.ndim == 2 and 1 in table.shape:
        table = table.reshape(-1)
    if (table.ndim, table.shape[1:]) != ((2, (2,)) if choices.bounds else (1, ())):
        advice = " Choose one with --length-column." if choices.lengths else ""
        columns = "two columns" if choices.bounds else "one column"
        raise UsageError(
            f"{place}: {choices.ranges} has shape {table.shape}, not {columns}.{advice}"
        )

    if choices.bounds:
        starts, stops = table[:, 0], table[:, 1] + choices.inclusive_ends
    else:
        stops = np.cumsum(table) if choices.lengths else table + choices.inclusive_ends
        starts = np.concatenate([[0], stops])[:-1]
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(np.concatenate([[0], stops[order]]))
    if (
        reach[-1] != total
        or (starts < 0).any()
        or (stops < starts).any()
        or ((starts[order] > reach[:-1]).any())
    ):
        is_inclusive = not choices.lengths and reach[-1] == total - 1
        raise UsageError(
            f"{place}: the ranges in {choices.ranges} do not cover its {total:,} rows: they reach "
            f"row {reach[-1]:,}, or have gaps. "
            + ("Its ends look inclusive: add --inclusive-ends." * bool(is_inclusive))
        )
    return np.stack([starts, stops], axis=1)
