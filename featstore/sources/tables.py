"""Parquet and Arrow tables, and the numbered `.npy` files that embedding dumps keep beside them.

A table's rows become samples, and a matrix with the same number becomes one more field. With
`--id-column` and one matrix for each table, the table only gives ids and attributes to its rows.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featstore import errors
from featstore.codecs.decoding import Slice
from featstore.columns import MatrixColumn, plain_layout, slice_of_array
from featstore.errors import CorruptError, FeatstoreError, MissingExtraError, UsageError, quoted
from featstore.format.fields import PLAIN, PLAIN_FIELDS, FieldKind, Fields, listed, make_fields
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_ROW_NUMBER
from featstore.format.row_ids import Strings
from featstore.format.text import encode_attrs
from featstore.groups import Column, LeftOut
from featstore.runs import PAGE_BYTES
from featstore.sources import arrow_types, npy
from featstore.sources.arrow import Partition, TableFile, block_rows
from featstore.sources.arrow_types import Cells, Part, column_values, id_text
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Dense, RowColumn, scan_named_arrays
from featstore.sources.files import borrow_whole, failure
from featstore.sources.foreign import refused
from featstore.sources.references import References
from featstore.sources.table_folders import Datasets, Pairing
from featstore.sources.values import FileScan, row_groups, with_versions
from featstore.storage.changes import blaming_changes
from featstore.storage.location import Location

NULLS_ATTR = "nulls"
_ALONE_ADVICE = "Convert the table to a store of its own, with no --rows"
_NULLS_NOTE = (
    "nulls, which are stored as NaN, or as empty text or bytes. Each such sample names the column "
    f"in its attribute {NULLS_ATTR!r}."
)


def scan_npy(file: SourceFile, context: Context) -> FileScan:
    """Scans a `.npy` file, which may belong to a parquet file."""
    pairing = context.shared(Pairing)
    if pairing.fields or not context.takes(file):
        return
    found = npy.read_npy(file.location)
    if isinstance(found, LeftOut) or not context.choices.id_column:
        yield from scan_named_arrays(file, context, [("", found)])
        return
    table = pairing.table_of(file)
    assert table.version
    pairing.gave_ids.add(table.location.key)
    with blaming_changes([table.version]):
        yield from with_versions(_scan_embeddings(found, table.location, context), table.version)


def scan_table(file: SourceFile, context: Context) -> FileScan:
    """Scans a parquet or Arrow file. All `.npy` files must have been scanned before it."""
    location, choices, pairing = file.location, context.choices, context.shared(Pairing)
    partners, gave_ids = pairing.fields.get(location.key, {}), location.key in pairing.gave_ids
    is_alone = not context.array_files and not choices.rows
    if not partners and not gave_ids and (refusal := context.shared(Datasets).refusal(file)):
        yield refusal
    elif partners or (is_alone and (file.kind == "arrow" or choices.columns)):
        matrices = {name: npy.read_matrix(one.location) for name, one in partners.items()}
        versions = [one.version for one in partners.values() if one.version]
        with blaming_changes(versions):
            yield from with_versions(_scan_samples(file, matrices, context), *versions)
    elif file.kind == "arrow":
        yield refused(location, "an Arrow file beside other arrays", _ALONE_ADVICE)
    else:
        yield from _scan_parquet(file, context, is_alone, gave_ids)


def _scan_parquet(file: SourceFile, context: Context, is_alone: bool, gave_ids: bool) -> FileScan:
    """Scans a parquet file that may be only metadata. Any arrays in it are read or reported."""
    location = file.location
    try:
        lists = _array_columns(location)
    except MissingExtraError as error:
        yield refused(location, "a parquet file, which was not opened", str(error).rstrip("."))
        return
    if is_alone and lists:
        yield from _scan_samples(file, {}, context)
    elif is_alone and (lacking := context.shared(_all_array_columns) & {*column_names(location)}):
        yield failure(
            location,
            f"its column {quoted(min(lacking))} has no arrays, unlike that of the other tables. If "
            "its lists are all empty or null, write it with the schema of the others.",
        )
    elif lists or gave_ids:
        advice = "Keep it with --attr-column, or choose the fields of samples with --columns"
        for name in lists:
            origin = f"{location}: column {quoted(name)}"
            if not gave_ids:
                yield refused(origin, "a parquet list column beside other arrays", _ALONE_ADVICE)
            elif name not in context.choices.attr_columns:
                yield LeftOut(origin, "a parquet list column", advice=advice, holds_numbers=True)
    else:
        reason = "a parquet file that gives no .npy file its ids; see --id-column"
        yield LeftOut(str(location), reason)


def needs_id_column(files: Sequence[SourceFile], choices: Choices) -> bool:
    """Returns whether there are parquet and `.npy` files that do not pair up by themselves."""
    pairing = Pairing(Context(files, choices, References()))
    return bool(pairing.matrices) and not (pairing.fields or choices.id_column or choices.rows)


def column_names(location: Location) -> list[str]:
    with closing(TableFile(location, ())) as file:
        return list(file.schema.names)


def _array_columns(location: Location) -> list[str]:
    with closing(TableFile(location, ())) as file:
        return [column.name for column in file.schema if arrow_types.holds_arrays(column)]


def _all_array_columns(context: Context) -> set[str]:
    names: set[str] = set()
    for file in context.files:
        with suppress(FeatstoreError):  # The file's own scan reports it.
            names.update(_array_columns(file.location) if file.kind == "parquet" else ())
    return names


def _check_columns(location: Location, known: list[str], wanted: Sequence[str]) -> None:
    counts = Counter(known)
    for name in wanted:
        if not counts[name]:
            raise UsageError(f"{location}: it has no column {quoted(name)}, only {listed(known)}.")
        if counts[name] > 1:
            raise CorruptError(f"{location}: it has the column {quoted(name)} twice.")


def _check_plain(location: Location, schema: list[Any], names: Sequence[str]) -> None:
    for field in (field for field in schema if field.name in names):
        arrow_types.check_plain(f"{location}: column {quoted(field.name)}", field)


def _fitted(dense: Dense, table: Location, count: int, choices: Choices) -> Dense:
    """Returns a matrix after any `--transpose`. Refuses it unless it has the table's rows."""
    dense = dense.transposed() if choices.transpose else dense
    if dense.shape[:1] != (count,):
        raise CorruptError(
            f"{dense.origin} has shape {dense.shape}, but {table} has {count:,} rows. They must "
            "have one row for each vector."
        )
    return dense


# Rows as samples


@dataclass(frozen=True)
class _Block:
    """A range of a table's rows. Its columns are read together, and the open file keeps them."""

    location: Location
    rows: range
    partition: Partition
    parts: tuple[Part, ...]

    def cells(self, name: str) -> Cells:
        with borrow_whole(self.location, TableFile) as file:
            if file.latest_block[0] != self:
                file.latest_block = None, None  # Free it before the next one is read.
                try:
                    file.latest_block = self, self._read(file)
                except CorruptError as error:  # Otherwise each row would try again.
                    file.latest_block = self, str(error)
            found: str | dict[str, Cells] = file.latest_block[1]
        if isinstance(found, str):
            raise CorruptError(found)
        return found[name]

    def _read(self, file: TableFile) -> dict[str, Cells]:
        columns = list(dict.fromkeys(part.column for part in self.parts))
        table = file.table(columns, self.rows, self.partition)
        with file.errors():
            return {part.name: part.cells(table)[0] for part in self.parts}


@dataclass(frozen=True, eq=False)
class _TableColumn(Column):
    """One field of some of a block's rows."""

    block: _Block
    part: Part
    positions: Array  # within the block, ascending

    def __len__(self) -> int:
        return len(self.positions)

    def layout(self, item: int) -> Layout | None:
        return None

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        return self._slice(self.block.cells(self.part.name), int(self.positions[item]), start, stop)

    def select(self, items: Array) -> Column:
        return replace(self, positions=self.positions[items])

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        try:
            cells = self.block.cells(self.part.name)
            return [self._slice(cells, at, None, None) for at in self.positions.tolist()]
        except FeatstoreError:
            return super().fetch_all()

    def matrix(self) -> Array | Strings | None:
        cells = self.block.cells(self.part.name)
        if not isinstance(cells, list):
            return MatrixColumn(cells).select(self.positions).matrix()
        values = [cells[position] for position in self.positions.tolist()]
        if any(value is None for value in values):
            return None  # Fetching them one by one names the rows.
        if self.part.numbers is None:
            return Strings.of(values)
        return np.stack(values) if len({value.shape for value in values}) == 1 else None

    def _slice(self, cells: Cells, position: int, start: int | None, stop: int | None) -> Slice:
        origin = f"{self.block.location}, row {self.block.rows[position]}"
        value = cells[position] if isinstance(cells, list) else cells[position, ...]
        if value is None:
            raise CorruptError(f"{origin}: {_why_unstorable(self.part)}")
        array = value if self.part.numbers else np.frombuffer(value, np.uint8)
        return slice_of_array(origin, array, start, stop)


def _why_unstorable(part: Part) -> str:
    return (
        f"its column {quoted(part.name)} has a null, or lists of unequal length or of another "
        "shape than its type's. To keep the row, choose the other columns with --columns."
    )


def _scan_samples(source: SourceFile, matrices: Mapping[str, Dense], context: Context) -> FileScan:
    location, stem, choices = source.location, context.stem(source), context.choices
    allowed = ["columns", "id_column"] + (["datasets", "transpose"] if matrices else [])
    choices.allow_only("a table", *allowed)
    partition = context.shared(Datasets).partitions.get(location.key, {})
    id_columns = [choices.id_column] if choices.id_column else []
    # The scan has a file of its own, so that reading the groups does not move its position.
    with closing(TableFile(location)) as file:
        schema = file.fields(partition)
        known = [*matrices, *(field.name for field in schema)]
        wanted = dict.fromkeys(choices.columns or (n for n in known if n not in id_columns))
        _check_columns(location, known, [*wanted, *id_columns])
        _check_plain(location, schema, id_columns)
        chosen = ((name, dense) for name, dense in matrices.items() if name in wanted)
        matrices = {name: _fitted(dense, location, file.count, choices) for name, dense in chosen}
        yield from (dense.rest for dense in matrices.values() if dense.rest)
        by_name = {field.name: field for field in schema}
        columns = [by_name[name] for name in wanted if name not in matrices]
        parts = tuple(part for one in columns for part in arrow_types.parts_of(str(location), one))
        fields = _fields_of(location, parts, matrices)
        if not file.count:
            yield LeftOut(str(location), "a table with no rows")
        if not choices.columns:
            yield from _pandas_ranges(location, file.schema)
        may_be_null = file.nullable | {name for name in partition if not partition[name].is_valid}
        nullable = [part for part in parts if part.column in may_be_null]
        # The workers read the other columns.
        needed = list(dict.fromkeys([*(part.column for part in nullable), *id_columns]))
        sizes = (plain_layout(dense.shape[1:], dense.dtype).nbytes for dense in matrices.values())
        step, with_nulls = block_rows(file.row_bytes + sum(sizes)), set[str]()
        for start in range(0, file.count, step):
            rows = range(start, min(start + step, file.count))
            table = file.table(needed, rows, partition)
            with file.errors():
                replaced, bad_rows = _nulls(table, nullable)
            for name in (name for name in replaced if name not in with_nulls):
                yield LeftOut(f"{location}: column {quoted(name)}", _NULLS_NOTE)
            with_nulls.update(replaced)
            if choices.id_column:
                ids = list(map(id_text, column_values(table[choices.id_column])))
            else:
                ids = [f"{stem}/{row}" for row in rows]
            for at, part in sorted(bad_rows.items()):
                yield failure(f"{location}, row {rows[at]}", _why_unstorable(part), ids[at])
            block, positions = _Block(location, rows, partition, parts), np.arange(len(rows))
            numbers, attrs = start + positions, _nulls_as_attrs(replaced, len(rows))
            own: dict[str, Column] = {n: RowColumn(d, numbers) for n, d in matrices.items()}
            own |= {part.name: _TableColumn(block, part, positions) for part in parts}
            for found in row_groups(str(location), numbers, ids, fields, own, attrs, bad_rows):
                yield found if isinstance(found, LeftOut) else replace(found, is_ordered=True)


def _pandas_ranges(location: Location, schema: Any) -> Iterator[LeftOut]:
    """Reports a named index of evenly spaced numbers, for which pandas writes no column."""
    with suppress(ValueError, LookupError, TypeError):  # Other programs leave odd notes.
        for index in schema.pandas_metadata["index_columns"]:
            name = isinstance(index, dict) and index["name"]
            if name and (index["start"], index["step"]) != (0, 1):  # The ids keep row numbers.
                origin = f"{location}: index {quoted(name)}"
                advice = "Save it with reset_index(), or leave it out with --columns"
                yield refused(origin, "a pandas range, not a column", advice)


def _fields_of(location: Location, parts: Sequence[Part], matrices: Mapping[str, Dense]) -> Fields:
    kinds = {n: FieldKind.ARRAY if d.shape[1:] else FieldKind.NUMBER for n, d in matrices.items()}
    try:
        for part in parts:
            if part.name in kinds:
                raise UsageError(f"two of its columns give the field {quoted(part.name)}.")
            kinds[part.name] = part.kind
        return make_fields(kinds)
    except UsageError as error:
        raise errors.placed(error, str(location), "Choose the columns with --columns.") from None


def _nulls(table: Any, parts: list[Part]) -> tuple[dict[str, Array], dict[int, Part]]:
    """Returns masks of the nulls that get a substitute, and a part at fault in each bad row."""
    replaced: dict[str, Array] = {}
    bad_rows: dict[int, Part] = {}
    for part in parts:
        cells, is_replaced = part.cells(table)
        if is_replaced.any():
            replaced[part.name] = is_replaced
        if isinstance(cells, list):
            bad_rows |= {at: part for at, cell in enumerate(cells) if cell is None}
    return replaced, bad_rows


def _nulls_as_attrs(replaced: Mapping[str, Array], count: int) -> bytes | Strings:
    if not replaced:
        return b""
    names = ([name for name, nulls in replaced.items() if nulls[at]] for at in range(count))
    return Strings.of([encode_attrs({NULLS_ATTR: own} if own else None) for own in names])


# Tables that give ids and attributes to the rows of a matrix


def _scan_embeddings(dense: Dense, location: Location, context: Context) -> FileScan:
    choices, id_column = context.choices, str(context.choices.id_column)
    partition = context.shared(Datasets).partitions.get(location.key, {})
    columns = list(dict.fromkeys([id_column, *choices.attr_columns]))
    with closing(TableFile(location, columns)) as file:
        schema = file.fields(partition)
        _check_columns(location, [field.name for field in schema], columns)
        _check_plain(location, schema, columns)
        dense = _fitted(dense, location, file.count, choices)
        step = min(dense.block_rows, block_rows(file.row_bytes))
        for first in range(0, file.count, step):
            rows = range(first, min(first + step, file.count))
            table = file.table(columns, rows, partition)
            for numbers, page in _pages(np.arange(first, rows.stop), table):
                values = {name: column_values(page[name]) for name in columns}
                ids = _row_ids(values[id_column])
                attrs, causes = arrow_types.row_attrs({n: values[n] for n in choices.attr_columns})
                if isinstance(ids, list) and not all(ids):
                    causes |= {
                        at: "its id is null, empty or not text."
                        for at, id in enumerate(ids)
                        if not id
                    }
                for at, cause in sorted(causes.items()):
                    yield failure(f"{location}, row {numbers[at]}", cause, str(ids[at]))
                own = {PLAIN.name: RowColumn(dense, numbers, choices.time_axis or 0)}
                yield from row_groups(dense.origin, numbers, ids, PLAIN_FIELDS, own, attrs, causes)
    if dense.rest:
        yield dense.rest


def _row_ids(values: list[Any]) -> list[str] | range:
    """Returns a column's values as ids. A range of numbers takes no room in a store."""
    types = set(map(type, values))
    is_numbers = types == {int} and 0 <= values[0] <= values[-1] <= MAX_ROW_NUMBER
    if is_numbers and values == list(numbers := range(values[0], values[0] + len(values))):
        return numbers
    return values if types == {str} else list(map(str if types == {int} else id_text, values))


def _pages(numbers: Array, table: Any) -> Iterator[tuple[Array, Any]]:
    """Cuts numbered rows into parts that are small enough to turn into Python objects."""
    if (half := len(table) // 2) and table.nbytes > PAGE_BYTES:
        yield from _pages(numbers[:half], table.slice(0, half))
        yield from _pages(numbers[half:], table.slice(half))
    else:
        yield numbers, table
