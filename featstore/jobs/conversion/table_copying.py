"""Converts a block of a table's rows to samples: in packs if it can, and else one by one."""

from dataclasses import dataclass, field

import numpy as np

from featstore.codecs.arrays import Encoding
from featstore.codecs.samples import SampleEncoding
from featstore.codecs.tables import EncodedPack, TableEncoding, rounding_errors
from featstore.errors import FeatstoreError, quoted
from featstore.format.row_ids import id_at, texts_of
from featstore.jobs import worker
from featstore.jobs.conversion.field_recoding import FieldRecoding
from featstore.jobs.conversion.sample_copying import SampleConversion
from featstore.jobs.output import JobWriter
from featstore.jobs.packs import LEAST_ROWS, is_small
from featstore.jobs.report import Failure, Report
from featstore.sources.items import SourceRows, plain_layout
from featstore.sources.parquet.columns import Column
from featstore.sources.parquet.tables import NULLS_ATTR, ArrowRows, TableRows
from featstore.storage.changes import blaming_changes


@dataclass
class TableConversion:
    by_field: FieldRecoding
    _encodings: dict[tuple[tuple[str, Encoding], ...], TableEncoding] = field(default_factory=dict)
    _told: set[tuple[str, str]] = field(default_factory=set)  # files and columns with nulls

    def convert(self, block: SourceRows, table: ArrowRows, output: JobWriter) -> None:
        try:
            with blaming_changes(block.versions):
                rows = table.read(block.numbers)
                refusals = (
                    [rows.refusal(row) for row in range(len(block))] if _has_gaps(rows) else []
                )
            for version in block.versions:
                version.check()
        except FeatstoreError as error:
            output.report.failed += [Failure.of(id, error) for id in texts_of(block.ids)]
            return
        if any(refusals):
            for row in np.flatnonzero(list(map(bool, refusals))).tolist():
                cause = f"{block.origin_of(row)}: {refusals[row]}"
                output.report.failed.append(Failure(id_at(block.ids, row), cause))
            is_kept = [refusal is None for refusal in refusals]
            block, rows = block.where(is_kept), _where(rows, np.flatnonzero(is_kept).tolist())
        self._tell_of_nulls(table, rows, output.report)
        if len(block) >= LEAST_ROWS and (packs := self._packed(block, rows, output)):
            for pack in packs:
                output.add_pack(table.fields, pack, is_read_back=True)
            return
        numbered = enumerate(zip(texts_of(block.ids), block.numbers.tolist(), strict=True))
        task: worker.Task = [
            (id, table.sample(id, number, rows, row)) for row, (id, number) in numbered
        ]
        SampleConversion(self.by_field).run(task, output)

    def _packed(
        self, block: SourceRows, rows: TableRows, output: JobWriter
    ) -> list[EncodedPack] | None:
        fields, chosen = block.table.fields, {}
        for one in (one for one in fields if one.is_array):
            matrix = rows.columns[one.name]
            if isinstance(matrix, list) or not is_small(matrix.shape[1:], matrix.dtype):
                return None
            encoding = self.by_field.of(one).for_rows(plain_layout(matrix.shape[1:], matrix.dtype))
            if encoding is None or self.by_field.time_axis(one.name):
                return None
            chosen[one.name] = encoding
        if (key := tuple(chosen.items())) not in self._encodings:
            self._encodings[key] = TableEncoding(SampleEncoding.of(chosen))
        attrs = list(map(rows.attrs, range(len(block)))) if rows.stand_ins else None
        values = {one.name: rows.columns[one.name] for one in fields}
        try:
            checked = self._encodings[key].table(block.ids, values, attrs, Encoding())
            packs = list(self._encodings[key].packs(checked, Encoding(), output.warn_of_loss))
            errors = rounding_errors(checked, packs)
        except FeatstoreError:  # Each row's own attempt will name the cause, if it still fails.
            return None
        for error in errors:
            output.report.note_error(*error)
        return packs

    def _tell_of_nulls(self, table: ArrowRows, rows: TableRows, report: Report) -> None:
        for name, mask in rows.stand_ins.items():
            if mask.any() and (key := (table.location.key, name)) not in self._told:
                self._told.add(key)
                cause = (
                    "nulls, which are stored as NaN, or as empty text or bytes. Each such sample "
                    f"names the column in its attribute {NULLS_ATTR!r}."
                )
                report.left_out.append(Failure(f"{table.location}: column {quoted(name)}", cause))


def _has_gaps(rows: TableRows) -> bool:
    lists = (column for column in rows.columns.values() if isinstance(column, list))
    return any(value is None for column in lists for value in column)


def _where(rows: TableRows, kept: list[int]) -> TableRows:
    columns: dict[str, Column] = {}
    for name, column in rows.columns.items():
        if not isinstance(column, list):
            columns[name] = column[kept]
            continue
        values = [column[row] for row in kept]
        shapes = {getattr(value, "shape", None) for value in values}
        columns[name] = np.stack(values) if len(shapes) == 1 and None not in shapes else values
    return TableRows(columns, {name: mask[kept] for name, mask in rows.stand_ins.items()})
