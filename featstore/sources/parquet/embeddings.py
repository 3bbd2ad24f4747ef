"""Embedding dumps: numbered `.npy` files beside `.parquet` files with a row for each vector."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from featstore.errors import CorruptError, FeatstoreError, MissingExtraError, UsageError, quoted
from featstore.extras import require
from featstore.format.limits import MAX_ROW_NUMBER
from featstore.format.row_ids import RowIds, Strings, as_row_ids
from featstore.format.text import encode_attrs, encode_id
from featstore.runs import bounded_runs
from featstore.sources.choices import Choices
from featstore.sources.foreign import cannot_read
from featstore.sources.items import Found, LeftOut, SourceRows
from featstore.sources.parquet.values import (
    column_values,
    holds_numbers_in_lists,
    id_text,
    json_value,
    scalar_attrs,
)
from featstore.sources.parts import Dense, DenseRows
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor

_BYTES_AT_ONCE = 2**20  # that become Python objects
_GROUPS_AT_ONCE = 256


def number_in(stem: str) -> int | None:
    """What pairs `img_emb_0007` with `metadata_7`. In `part-3-of-9`, it is the 3."""
    numbers = re.findall(r"\d+", re.sub(r"[-_]of[-_]\d+", "", stem.rpartition("/")[2]))
    return int(numbers[-1]) if numbers else None


def column_names(metadata: Location) -> list[str]:
    with _parquet(metadata) as file:
        return list(file.schema_arrow.names)


def embedding_items(dense: Dense, metadata: Location, choices: Choices) -> Found:
    columns = list(dict.fromkeys([choices.id_column, *choices.attr_columns]))
    dense = dense.transposed() if choices.transpose else dense
    with _parquet(metadata) as file:
        if unknown := [name for name in columns if name not in file.schema_arrow.names]:
            raise UsageError(
                f"{metadata}: it has no column {quoted(unknown[0])}, only "
                f"{', '.join(file.schema_arrow.names)}."
            )
        if dense.shape[:1] != (file.metadata.num_rows,):
            raise CorruptError(
                f"{dense.origin} has shape {dense.shape}, but {metadata} has "
                f"{file.metadata.num_rows:,} rows. They must have one row for each vector."
            )
        table, start = DenseRows(dense, choices.time_axis), 0
        for page in _pages(file, columns, table.block_rows):
            values = dict(zip(page.column_names, map(column_values, page.columns), strict=True))
            own = {name: values[name] for name in choices.attr_columns}
            ids, attrs = _plain_ids(values[choices.id_column]), scalar_attrs(own)
            if ids is None or attrs is None:
                yield from _row_by_row(table, metadata, start, values, choices)
            else:
                yield SourceRows(table, ids, np.arange(start, start + len(page)), attrs)
            start += len(page)
    if dense.rest:
        yield dense.rest


def unused(table: Location, choices: Choices, gave_ids: bool) -> Iterator[LeftOut]:
    """Arrays in a parquet file's own columns are not read, and must not pass for metadata."""
    try:
        with _parquet(table) as file:
            lists = [f.name for f in file.schema_arrow if holds_numbers_in_lists(f.type)]
    except MissingExtraError as error:
        yield LeftOut(str(table), f"a parquet file, which was not opened: {error}")
        return
    for name in lists:
        place = f"{table}: column {quoted(name)}"
        if not gave_ids:
            yield LeftOut(
                place,
                cannot_read(
                    place,
                    "a parquet list column beside other arrays",
                    "Convert the table to a store of its own, with no --rows",
                ),
                is_failure=True,
            )
        elif name not in choices.attr_columns:
            yield LeftOut(place, "a parquet list column, which --attr-column keeps")
    if not gave_ids and not lists:
        yield LeftOut(str(table), "a parquet file that gives no .npy file its ids; see --id-column")


def _plain_ids(values: list[Any]) -> RowIds | None:
    """None unless every one is a valid id. Consecutive numbers need not be stored."""
    if set(map(type, values)) == {int}:
        numbers = range(values[0], values[0] + len(values))
        is_run = 0 <= values[0] <= values[-1] <= MAX_ROW_NUMBER and values == list(numbers)
        return numbers if is_run else as_row_ids(map(str, values))
    try:
        return as_row_ids(values)
    except UsageError:
        return None


def _row_by_row(
    table: DenseRows, metadata: Location, start: int, values: dict[Any, list[Any]], choices: Choices
) -> Found:
    """For a page with a bad row, or with attributes that are not plain values."""
    numbers, ids, packed = [], [], []
    for number, cells in enumerate(zip(*values.values(), strict=True), start):
        row = dict(zip(values, cells, strict=True))
        id = id_text(row[choices.id_column])
        if error := next((cell for cell in cells if isinstance(cell, Exception)), None):
            cause = f"a value cannot be read: {error}"
        elif not id:
            cause = f"{quoted(row[choices.id_column])} is not an id"
        else:
            attrs = {name: json_value(row[name]) for name in choices.attr_columns}
            try:
                encode_id(id)
                packed.append(encode_attrs(attrs))
            except UsageError:
                yield table.item(id, number, attrs)  # The job reports it.
            else:
                numbers.append(number)
                ids.append(id)
            continue
        place = f"{metadata}, row {number}"
        yield LeftOut(place, f"{place}: {cause}.", is_failure=True)
    if ids:
        each = Strings.of(packed) if choices.attr_columns else b""
        yield SourceRows(table, as_row_ids(ids), np.array(numbers), each)


def _pages(file: Any, columns: list[str | None], most_rows: int) -> Iterator[Any]:
    """By whole row groups: a reader that is asked for other pieces keeps far more in memory.

    Small groups are read together, or their rows would make small packs.
    """

    def weight(number: int) -> int:
        group = file.metadata.row_group(number)
        return int(max(group.num_rows, group.total_byte_size * most_rows // (4 * _BYTES_AT_ONCE)))

    for groups in bounded_runs(range(file.num_row_groups), weight, _GROUPS_AT_ONCE, most_rows // 2):
        yield from _cut(file.read_row_groups(groups, columns, use_threads=False), most_rows)


def _cut(table: Any, most_rows: int) -> Iterator[Any]:
    if len(table) > most_rows or (len(table) > 1 and table.nbytes > _BYTES_AT_ONCE):
        yield from _cut(table.slice(0, len(table) // 2), most_rows)
        yield from _cut(table.slice(len(table) // 2), most_rows)
    elif len(table):
        yield table


@contextmanager
def _parquet(location: Location) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with closing(open_source(location)) as source:
        try:
            yield parquet.ParquetFile(io.BufferedReader(Cursor(source)), pre_buffer=False)
        except FeatstoreError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise CorruptError(f"{location}: the parquet file is damaged: {error}") from None
        finally:
            arrow.default_memory_pool().release_unused()
