"""Makes a sample of each row of a parquet or Arrow table, and of any matrices that go with it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from featstore.errors import CorruptError, UsageError, placed, quoted
from featstore.extras import require
from featstore.format.fields import FieldKind, Fields, listed, make_fields
from featstore.format.layout import Array, Layout
from featstore.sources.bundles import sample_of
from featstore.sources.choices import Choices
from featstore.sources.handles import borrow_whole
from featstore.sources.items import Attrs, Found, LeftOut, SourceRows, SourceSample, plain_layout
from featstore.sources.parquet.columns import Column, as_column, flattened, kind_of_column
from featstore.sources.parquet.files import TableFile, block_rows
from featstore.sources.parquet.values import column_values, holds_numbers_in_lists, id_text
from featstore.sources.parts import Dense, DenseRows, valid_ids
from featstore.storage.location import Location

NULLS_ATTR = "nulls"


class TableRows(NamedTuple):
    columns: dict[str, Column]
    stand_ins: dict[str, Array]  # a mask for each column that has any in place of nulls

    def refusal(self, row: int) -> str | None:
        for name, column in self.columns.items():
            if isinstance(column, list) and column[row] is None:
                return (
                    f"its column {quoted(name)} has a null, or lists of unequal length. To keep "
                    "the row, choose the other columns with --columns."
                )
        return None

    def attrs(self, row: int) -> dict[str, list[str]]:
        nulls = [name for name, mask in self.stand_ins.items() if mask[row]]
        return {NULLS_ATTR: nulls} if nulls else {}


@dataclass(frozen=True, eq=False)
class ArrowRows:
    location: Location
    chosen: tuple[str, ...]  # of its columns
    matrices: Mapping[str, Dense]
    fields: Fields
    layouts: tuple[Layout, ...] = ()  # of the first row
    time_axis: int | None = None

    def origin(self, id: str, number: int) -> str:
        return f"{self.location}, row {number}"

    def item(self, id: str, number: int, attrs: Attrs) -> SourceSample:
        return self.sample(id, number, self.read(np.array([number])), 0)

    def sample(self, id: str, number: int, rows: TableRows, row: int) -> SourceSample:
        if cause := rows.refusal(row):
            raise CorruptError(f"{self.origin(id, number)}: {cause}")
        values = {
            n: c[row] if isinstance(c, list) else c[row, ...] for n, c in rows.columns.items()
        }
        return sample_of(id, self.origin(id, number), values, rows.attrs(row), self.fields)

    def read(self, numbers: Array) -> TableRows:
        columns: dict[str, Column] = {
            name: DenseRows(dense, None).read(numbers) for name, dense in self.matrices.items()
        }
        rows, first = TableRows(columns, {}), int(numbers[0])
        if not self.chosen:
            return rows
        with borrow_whole(self.location, TableFile) as file:
            table = file.rows(self.chosen, first, int(numbers[-1]) + 1)
        table = flattened(table if len(table) == len(numbers) else table.take(numbers - first))
        for field in self.fields:
            if field.name not in columns:
                columns[field.name], is_null = as_column(table[field.name], field.kind)
                rows.stand_ins.update({field.name: is_null} if is_null.any() else {})
        return rows


def has_arrays(location: Location) -> bool:
    with borrow_whole(location, TableFile) as file:
        return any(map(holds_numbers_in_lists, file.schema.types))


def table_items(
    location: Location, stem: str, matrices: Mapping[str, Dense], choices: Choices
) -> Found:
    choices.allow_only(
        "a table", "columns", "id_column", *["datasets", "transpose"] * bool(matrices)
    )
    with borrow_whole(location, TableFile) as file:
        schema, count, row_bytes = file.schema, file.count, file.row_bytes
    known = [*matrices, *schema.names]
    for name in (*choices.columns, *filter(None, [choices.id_column])):
        if name not in known:
            raise UsageError(f"{location}: it has no column {quoted(name)}, only {listed(known)}.")
    wanted = choices.columns or [name for name in known if name != choices.id_column]
    matrices = {name: dense for name, dense in matrices.items() if name in wanted}
    for dense in matrices.values():
        if dense.shape[:1] != (count,):
            raise CorruptError(
                f"{dense.origin} has shape {dense.shape}, but {location} has {count:,} rows. They "
                "must have one row for each vector."
            )
        row_bytes += plain_layout(dense.shape[1:], dense.dtype).nbytes
        yield from filter(None, [dense.rest])
    chosen = tuple(name for name in dict.fromkeys(wanted) if name not in matrices)
    kinds = [
        (n, FieldKind.ARRAY if len(d.shape) > 1 else FieldKind.NUMBER) for n, d in matrices.items()
    ]
    if repeated := [n for n, times in Counter(known).items() if times > 1 and n in wanted]:
        raise CorruptError(f"{location}: it has the column {quoted(repeated[0])} twice.")
    empty = flattened(require("pyarrow", "parquet").Table.from_batches([], schema).select(chosen))
    kinds += [(column.name, kind_of_column(column.type)) for column in empty.schema]
    if repeated := [n for n, times in Counter(n for n, _ in kinds).items() if times > 1]:
        raise UsageError(
            f"{location}: two of its columns give the field {quoted(repeated[0])}. Choose one "
            "with --columns."
        )
    try:
        table = ArrowRows(location, chosen, matrices, make_fields(dict(kinds)))
    except UsageError as error:
        raise placed(error, str(location), "Choose the columns with --columns.") from None
    if not count:
        yield LeftOut(str(location), "a table with no rows")
        return
    table, step = replace(table, layouts=_layouts(table)), block_rows(row_bytes)
    for start in range(0, count, step):
        yield from _block(table, range(start, min(start + step, count)), stem, choices.id_column)


def _layouts(table: ArrowRows) -> tuple[Layout, ...]:
    columns = table.read(np.array([0])).columns
    firsts = (columns[field.name][0] for field in sorted(table.fields, key=lambda f: f.slot))
    arrays = (one if isinstance(one, np.ndarray) else np.empty(0) for one in firsts)
    return tuple(plain_layout(array.shape, array.dtype) for array in arrays)


def _block(table: ArrowRows, rows: range, stem: str, id_column: str | None) -> Found:
    if id_column is None:
        names = [f"{stem}/{row}" for row in rows]
    else:
        with borrow_whole(table.location, TableFile) as file:
            values = column_values(file.rows([id_column], rows.start, rows.stop)[id_column])
        names = [id_text(value) or "" for value in values]
    ids, places = valid_ids(names)
    if len(places):
        yield SourceRows(table, ids, rows.start + places)
    for row in np.setdiff1d(np.arange(len(names)), places).tolist():
        place = table.origin("", rows[row])
        yield LeftOut(place, f"{place}: its id is null, empty or too long.", is_failure=True)
