"""Exports to a parquet table."""

from typing import Any

from featstore.commands.export.targets import Export, Item, Table
from featstore.errors import UnsupportedError, quoted
from featstore.format.dtypes import FLOAT32, DType, is_ml_dtype
from featstore.format.fields import FieldKind
from featstore.format.row_ids import Strings
from featstore.lazy import require
from featstore.store.tables import Values, arrow_column, id_column_of

_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 2**25, 2**15


def write_parquet(export: Export) -> None:
    """Writes a row for each id, with arrays as nested lists. The first row decides the types."""
    rows = _Rows(export)
    export.write_all(rows.add, rows.add_table)
    rows.flush().close()


class _Rows:
    """Gathers items and tables into the file's row groups."""

    def __init__(self, export: Export) -> None:
        self._arrow = require("pyarrow", "parquet")
        self._parquet = require("pyarrow.parquet", "parquet")
        self._export, self._file = export, export.open(export.dest)
        self._names = [id_column_of(export.store.fields)]
        self._names += [field.name or "array" for field in export.fields]
        self._writer: Any = None
        self._forms: dict[str, tuple[DType, int]] = {}  # the dtype and rank in each numeric column
        # The next row group is these tables, and then these rows.
        self._tables: list[Any] = []
        self._rows: list[list[Any]] = []
        self._row_count = self._bytes = 0

    def add(self, item: Item) -> str:
        row, forms = list[Any]([item.id]), {}
        for name, value in zip(self._names[1:], item.values, strict=True):
            if value.field.kind is FieldKind.TEXT:
                row.append(value.text())
            elif value.field.kind is FieldKind.BYTES:
                row.append(value.whole().tobytes())
            else:
                row.append(item.widened(value).whole())
                forms[name] = row[-1].dtype, row[-1].ndim
        self._check_forms(forms)
        self._rows.append(row)
        self._count(1, sum(len(one) if isinstance(one, str | bytes) else one.nbytes for one in row))
        return item.id

    def add_table(self, table: Table) -> bool:
        columns, forms = list[Values]([table.ids]), {}
        for name, (field, matrix) in zip(self._names[1:], table.columns.items(), strict=True):
            if isinstance(matrix, Strings):
                is_text = field.kind is FieldKind.TEXT
                columns.append(list(map(bytes.decode if is_text else bytes, matrix.each())))
                continue
            if is_ml_dtype(matrix.dtype):
                matrix = matrix.astype(FLOAT32)
                table.altered.add("other_dtype")
            columns.append(matrix)
            forms[name] = matrix.dtype, matrix.ndim - 1
        self._check_forms(forms)
        self._gather_rows()
        self._tables.append(self._table(columns))
        self._count(len(table.ids), self._tables[-1].nbytes)
        return True

    def flush(self) -> Any:
        """Writes a row group, and returns pyarrow's writer."""
        self._gather_rows()
        if self._writer is None:
            empty = self._arrow.schema({self._names[0]: "string"})
            schema = self._tables[0].schema if self._tables else empty
            schema = schema.with_metadata(self._export.store_attrs_as_texts())
            self._writer = self._parquet.ParquetWriter(self._file, schema, compression="zstd")
            self._export.callback(self._writer.close)
        if self._tables:
            self._writer.write_table(self._arrow.concat_tables(self._tables))
        self._tables, self._row_count, self._bytes = [], 0, 0
        return self._writer

    def _check_forms(self, forms: dict[str, tuple[DType, int]]) -> None:
        for name, form in forms.items():
            if form[0].kind == "c" or self._forms.get(name, form) != form:
                held = (
                    "{} with {} axes".format(*self._forms[name]) if self._forms else "real numbers"
                )
                raise UnsupportedError(
                    f"it has {form[0]} with {form[1]} axes, and the column {quoted(name)} holds "
                    f"{held}. Export it to hdf5."
                )
        self._forms = forms

    def _count(self, rows: int, size: int) -> None:
        self._row_count, self._bytes = self._row_count + rows, self._bytes + size
        if self._bytes >= _ROW_GROUP_BYTES or self._row_count >= _ROW_GROUP_ROWS:
            self.flush()

    def _gather_rows(self) -> None:
        if self._rows:
            self._tables.append(self._table(list(map(list, zip(*self._rows, strict=True)))))
            self._rows = []

    def _table(self, columns: list[Values]) -> Any:
        arrays = [
            arrow_column(values) if name in self._forms else self._arrow.array(values)
            for name, values in zip(self._names, columns, strict=True)
        ]
        return self._arrow.table(arrays, self._names)
