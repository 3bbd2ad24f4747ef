"""Converts blocks of rows to packs. Rows that cannot be packed go the way of single items."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.codecs.arrays import Encoding
from featstore.codecs.rows import EncodedRows, RowEncoder, checked_error, decode_column
from featstore.codecs.samples import SampleEncoding
from featstore.codecs.tables import EncodedPack, Table, TableEncoding
from featstore.errors import FeatstoreError
from featstore.format.layout import Array
from featstore.format.pack import STRING_CODEC
from featstore.format.row_ids import count_of, id_at, texts_of
from featstore.jobs import worker
from featstore.jobs.conversion.archive_rows import StoredPack
from featstore.jobs.conversion.copying import Conversion
from featstore.jobs.conversion.field_recoding import FieldRecoding
from featstore.jobs.conversion.recoding import Recoding
from featstore.jobs.conversion.sample_copying import SampleConversion
from featstore.jobs.conversion.table_copying import TableConversion
from featstore.jobs.output import JobWriter
from featstore.jobs.packs import LEAST_ROWS, is_small
from featstore.jobs.report import Failure
from featstore.sources.items import LeftOut, SourceRows
from featstore.sources.parquet.tables import ArrowRows
from featstore.sources.parts import DenseRows
from featstore.storage.changes import changes

_KEPT_BYTES = 2**25
_Packed = list[tuple[EncodedPack, list[tuple[float, float, int]]]]  # each with its columns' errors


@dataclass
class RowConversion(worker.Work):
    """Takes blocks for which `packs` holds, and passes other items on to `singles`."""

    singles: Conversion | SampleConversion
    recoding: Recoding
    by_field: FieldRecoding
    uses_thread_pools = False
    _tables: TableEncoding = field(default_factory=lambda: TableEncoding(SampleEncoding()))
    _encoders: dict[tuple[int, Encoding], RowEncoder] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._of_tables = TableConversion(self.by_field)

    def packs(self, block: SourceRows, recoding: Recoding | None = None) -> bool:
        """`recoding` asks whether they would be packed under that."""
        table = block.table
        if isinstance(table, ArrowRows):  # Only its values tell, so it is taken in any case.
            return True
        if isinstance(table, StoredPack):
            axes = [table.time_axis, *(self.by_field.time_axis(f.name) for f in table.fields)]
            return not any(axes) and all(
                layout.codec.number == STRING_CODEC or own.for_rows(layout, is_packed=True)
                for layout, (_, own) in zip(table.layouts, self._slots(table), strict=True)
            )
        (layout,) = table.layouts
        return (
            len(block) >= LEAST_ROWS
            and is_small(layout.shape, layout.dtype)
            and table.time_axis in (None, 0, -max(len(layout.shape), 1))
            and (recoding or self.recoding).for_rows(layout) is not None
        )

    def tasks(self, items: Iterator[worker.Item]) -> Iterator[worker.Task]:
        for is_block, group in groupby(items, lambda item: isinstance(item[1], SourceRows)):
            yield from (_one_each if is_block else self.singles.tasks)(group)

    def run(self, task: worker.Task, output: JobWriter) -> None:
        if task and isinstance(block := task[0][1], SourceRows):
            _keep_freed_memory()
            if isinstance(block.table, ArrowRows):
                self._of_tables.convert(block, block.table, output)
            else:
                self._convert(block, output)
        else:
            self.singles.run(task, output)

    def _convert(self, block: SourceRows, output: JobWriter, values: Array | None = None) -> None:
        """What fails is tried again in halves, so that a bad row costs only itself."""
        table, packed = block.table, None
        try:
            if isinstance(table, StoredPack):
                columns, is_intact = table.read(block.numbers)
                packed = self._recoded(table, block.where(is_intact), columns, output)
            else:
                assert isinstance(table, DenseRows)
                values = table.read(block.numbers) if values is None else values
                packed = self._encoded(block, values, output)
        except Exception:  # A single item's own attempt will name the cause.
            packed = None
        for _, error in changes(block.versions):
            output.report.failed += [Failure.of(id, error) for id in texts_of(block.ids)]
            return
        if packed is not None:
            if isinstance(table, StoredPack):
                _report_damaged(block.where(~is_intact), output)
            for pack, errors in packed:
                output.add_pack(table.fields, pack, is_read_back=True)
                for largest, relative, row in errors:
                    output.report.note_error(id_at(pack.ids, row), largest, relative)
        elif len(block) >= (2 if isinstance(table, StoredPack) else 2 * LEAST_ROWS):
            first, second = block.halves()
            self._convert(first, output, None if values is None else values[: len(first)])
            self._convert(second, output, None if values is None else values[len(first) :])
        else:
            self._singly(block, output)

    def _singly(self, block: SourceRows, output: JobWriter) -> None:
        task = []
        for item in block.each():
            if isinstance(item, LeftOut):
                output.report.failed.append(Failure(item.origin, item.reason))
            else:
                task.append((item.id, item))
        self.singles.run(task, output)

    def _encoded(self, block: SourceRows, values: Array, output: JobWriter) -> _Packed:
        encoding = self.recoding.for_rows(block.table.layouts[0])
        assert encoding
        table, packed, start = Table(block.ids, block.packed_attrs(), (), [values]), [], 0
        for pack in self._tables.packs(table, encoding, output.warn_of_loss):
            rows = values[start : (start := start + count_of(pack.ids))]
            packed.append((pack, [checked_error(pack.columns[0], rows)]))
        return packed

    def _recoded(
        self, table: StoredPack, block: SourceRows, columns: list[EncodedRows], output: JobWriter
    ) -> _Packed:
        if not block:
            return []
        errors = []
        for slot, (name, recoding) in enumerate(self._slots(table)):
            layout = columns[slot].layout
            if layout.codec.number == STRING_CODEC:
                continue
            rows = decode_column(columns[slot])  # A copy, too, is known to decode.
            if math.prod(layout.shape) and not recoding.copies_rows(layout):
                encoding = recoding.for_rows(layout, is_packed=True)
                assert encoding
                encoder = self._encoders.setdefault((slot, encoding), RowEncoder(encoding))
                columns[slot] = encoder.encode(rows)
                errors.append(checked_error(columns[slot], rows))
                output.warn_of_loss(block.id, name, columns[slot].loss)
        return [(EncodedPack(block.ids, block.packed_attrs(), columns), errors)]

    def _slots(self, table: StoredPack) -> list[tuple[str | None, Recoding]]:
        in_slots = sorted(table.fields, key=lambda one: one.slot)
        return [(one.name, self.by_field.of(one)) for one in in_slots] or [(None, self.recoding)]


@cache
def _keep_freed_memory() -> None:
    """Or each block's memory is returned to the system, and a fifth of the time is page faults.

    glibc keeps up to twice the largest allocation that was freed. This one is never touched.
    """
    np.empty(_KEPT_BYTES // 2, np.uint8)


def _one_each(blocks: Iterator[worker.Item]) -> Iterator[worker.Task]:
    return ([block] for block in blocks)


def _report_damaged(block: SourceRows, output: JobWriter) -> None:
    for row in range(len(block)):
        error = FeatstoreError(f"{block.origin_of(row)}: its row is damaged. {RECOVER}")
        output.report.failed.append(Failure.of(id_at(block.ids, row), error))
