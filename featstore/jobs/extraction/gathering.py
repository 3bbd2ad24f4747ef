"""Gathers the small, equally shaped results of a batched function, and writes them as packs."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from featstore.codecs.lilcom.codec import LILCOM
from featstore.codecs.samples import is_sample
from featstore.codecs.tables import Column, Table, TableEncoding, rounding_errors
from featstore.errors import FeatstoreError, UsageError
from featstore.format.dtypes import is_float, is_tensor
from featstore.format.fields import FieldKind, Fields
from featstore.format.row_ids import Strings, as_row_ids, joined
from featstore.jobs.extraction.storing import Storing
from featstore.jobs.output import JobWriter
from featstore.jobs.packs import LEAST_ROWS, is_small
from featstore.jobs.worker import costing_only

# A kill loses what is gathered, so it waits neither long nor for much.
_ENOUGH_ROWS, _ENOUGH_BYTES, _ENOUGH_SECONDS = 1024, 2**24, 10.0
_CELLS = np.ndarray, np.generic, int, float, complex, str, bytes


class Gathering:
    def __init__(self, storing: Storing, store_one: Callable[[str, Any, JobWriter], None]) -> None:
        """`store_one` takes the rows that turn out to need a record each."""
        self.ids: list[str] = []
        self._storing, self._store_one = storing, store_one
        self._tables = TableEncoding(storing.samples)
        self._batches: list[list[Column]] = []
        self._fields: Fields = ()
        self._form: Hashable = None  # of the rows that are gathered, or were last
        self._packed_form: Hashable = None
        self._bytes, self._since = 0, 0.0

    @property
    def is_due(self) -> bool:
        return bool(self.ids) and (
            len(self.ids) >= _ENOUGH_ROWS
            or self._bytes >= _ENOUGH_BYTES
            or time.monotonic() - self._since >= _ENOUGH_SECONDS
        )

    def take(self, ids: list[str], batch: Any, output: JobWriter) -> bool:
        """False if the batch is not for a pack. Storing its rows singly names any fault."""
        if self._storing.time_axis or (values := _as_columns(batch)) is None:
            return False
        try:
            table = self._tables.table(range(len(ids)), values, None, self._storing.encoding)
            form = table.fields, *(_form_of(column) for column in table.columns)
            if form != self._form and not self._can_pack(table):
                return False
            output.agree_on_fields(ids[0], table.fields)
        except UsageError:
            return False
        if form != self._form:
            self.flush(output)
        if not self.ids:
            self._form, self._fields, self._since = form, table.fields, time.monotonic()
        self.ids += ids
        # The function may use its memory again.
        self._batches.append([c if isinstance(c, Strings) else c.copy() for c in table.columns])
        self._bytes += sum(
            len(c.data) if isinstance(c, Strings) else c.nbytes for c in table.columns
        )
        return True

    def flush(self, output: JobWriter) -> None:
        if not self.ids:
            return
        ids, columns = self.ids, list(map(_joined, zip(*self._batches, strict=True)))
        self.ids, self._batches, self._bytes = [], [], 0
        is_worth_it = len(ids) >= LEAST_ROWS or self._form == self._packed_form
        if is_worth_it and output.admit_rows(ids):
            self._packed_form = self._form
            self._pack(ids, columns, output)
        else:
            self._singly(ids, columns, output)

    def _can_pack(self, table: Table) -> bool:
        names = {field.slot: field.name for field in table.fields}
        for slot, column in enumerate(table.columns):
            if isinstance(column, Strings):
                continue
            encoding = self._storing.encoding
            if names:
                encoding = self._storing.samples.for_field(names[slot], encoding).encoding
            rounds = encoding.codec == "grid" or encoding.relative_error
            if (
                not is_small(column.shape[1:], column.dtype)
                or encoding.chunk_frames
                or encoding.layouts(column[0, ...], 0)[0].codec == LILCOM
                or (rounds and column.ndim == 1 and is_float(column.dtype))
            ):
                return False
        return True

    def _pack(self, ids: list[str], columns: list[Column], output: JobWriter) -> None:
        """What fails is tried again in halves, so that a bad row costs only itself."""
        try:
            table = Table(as_row_ids(ids), b"", self._fields, columns)
            packs = list(self._tables.packs(table, self._storing.encoding, output.warn_of_loss))
            errors = rounding_errors(table, packs)
        except FeatstoreError:
            if len(ids) < 2 * LEAST_ROWS:
                return self._singly(ids, columns, output)
            for start, stop in ((0, len(ids) // 2), (len(ids) // 2, len(ids))):
                self._pack(ids[start:stop], [_part(c, start, stop) for c in columns], output)
            return
        for pack in packs:
            output.add_pack(self._fields, pack)
        for id, largest, _ in errors:
            output.report.note_error(id, largest, None)

    def _singly(self, ids: list[str], columns: list[Column], output: JobWriter) -> None:
        cells = [one.each() if isinstance(one, Strings) else one for one in columns]
        for row, id in enumerate(ids):
            sample = {
                name: bytes(cells[slot][row]).decode()
                if kind is FieldKind.TEXT
                else cells[slot][row]
                for name, kind, slot in self._fields
            }
            with costing_only(id, output):
                self._store_one(id, sample or cells[0][row], output)


def _as_columns(batch: Any) -> Any:
    """A matrix or a dict of columns, or None if its rows might change by sharing one."""
    if isinstance(batch, list | tuple) and batch and all(map(is_sample, batch)):
        if len(set(map(tuple, batch))) > 1:
            return None
        batch = {name: [sample[name] for sample in batch] for name in batch[0]}
    columns = batch.values() if isinstance(batch, Mapping) else [batch]
    return batch if all(map(_is_column, columns)) else None


def _is_column(given: Any) -> bool:
    if isinstance(given, list | tuple):
        is_uniform = len(set(map(type, given))) == 1
        return is_uniform and (isinstance(given[0], _CELLS) or is_tensor(given[0]))
    if isinstance(given, np.ndarray):
        return not given.dtype.hasobject and not isinstance(given, np.matrix)
    return is_tensor(given)


def _form_of(column: Column) -> Hashable:
    return None if isinstance(column, Strings) else (column.shape[1:], column.dtype)


def _joined(parts: tuple[Any, ...]) -> Column:
    return joined(parts) if isinstance(parts[0], Strings) else np.concatenate(parts)


def _part(column: Column, start: int, stop: int) -> Column:
    return column.part(start, stop) if isinstance(column, Strings) else column[start:stop]
