"""The forms that a result of `extract`'s function may take, and how results are stored."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from featstore import inputs
from featstore.columns import column_of
from featstore.encoding.packing import LEAST_ROWS
from featstore.encoding.settings import Settings
from featstore.errors import UsageError, quoted, warn
from featstore.format.dtypes import is_tensor
from featstore.format.fields import PLAIN_FIELDS
from featstore.format.layout import Array
from featstore.format.row_ids import Strings, as_row_ids, joined
from featstore.format.text import encode_attrs, encode_id
from featstore.groups import Group
from featstore.jobs.output import ITEM_ERRORS, JobWriter
from featstore.jobs.report import Failure
from featstore.runs import singles

_MAX_POSTPONED = 256  # The parent keeps their sources meanwhile.
# A kill loses what is gathered, so results are written as soon as any of these is reached.
_ENOUGH_ROWS, _ENOUGH_BYTES, _ENOUGH_SECONDS = 1024, 2**24, 10.0
_ROW_TYPES = np.ndarray, np.generic, int, float, complex, str, bytes


@dataclass(frozen=True, eq=False)
class Output:
    """What `extract`'s function returns or yields to give a source several ids, or attributes.

    `value` is an array, an iterator of an array's pieces, or a dict of fields.
    """

    id: str
    value: Any
    attrs: Mapping[str, Any] | None = None


class Results:
    """Stores one worker's results in their order. Two kinds are held back for a while.

    Small results of one shape are gathered, to be packed together. An empty result means no
    `Output`s unless the other results are plain arrays, so it is postponed until that is known.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._postponed: dict[str, Any] = {}
        self._gathered: list[str] = []
        self._batches: list[list[Array | Strings]] = []  # each with a column for each field
        self._form: tuple[Any, ...] = ()  # the fields, shapes and dtypes of the latest rows
        self._packed_form: tuple[Any, ...] = ()
        self._bytes, self._since = 0, 0.0

    def held(self) -> list[str]:
        return self._gathered or list(self._postponed)

    def store(self, id: str, result: Any, output: JobWriter) -> None:
        """Stores what the function gave for one source, or reports its failure."""
        self.write_gathered(output)
        try:
            first, result = _peek(result)
            if _is_empty(first):
                self._postponed[id] = result
                return
            has_outputs = _has_outputs(first)
            if self._postponed:
                is_array = not (has_outputs or inputs.is_sample(result))
                so_far = output.registry.fields_of_results()
                self._store_postponed(is_array and so_far in (None, PLAIN_FIELDS), output)
            if has_outputs:
                given = result if isinstance(result, Iterator) else [result]
                self._store_outputs(id, _flattened(given), output)
            else:
                self._store_own(id, result, output)
        except ITEM_ERRORS as error:
            output.fail([id], error)

    def gather(self, ids: list[str], batch: Any, output: JobWriter) -> bool:
        """Returns False if the batch cannot be packed. Storing its rows singly names any fault."""
        if self._postponed or (values := _as_columns(batch)) is None:
            return False
        try:
            if (group := inputs.group_of_rows(range(len(ids)), values)) is None:
                return False
            columns: list[Any] = [group.column(field).matrix() for field in group.fields]
            form = group.fields, *map(_form_of, columns)
            if form != self._form and not output.encoder.packer.packs(group, self._settings):
                return False
            output.agree_on_fields(ids[0], group.fields)
        except UsageError:
            return False
        if form != self._form:
            self.write_gathered(output)
        if not self._gathered:
            self._form, self._since = form, time.monotonic()
        self._gathered += ids
        # The function may reuse a column's memory in its next call.
        self._batches.append([one if isinstance(one, Strings) else one.copy() for one in columns])
        self._bytes += sum(len(c.data) if isinstance(c, Strings) else c.nbytes for c in columns)
        return True

    def write_what_is_due(self, output: JobWriter, is_last: bool = False) -> None:
        if self._gathered and (
            len(self._gathered) >= _ENOUGH_ROWS
            or self._bytes >= _ENOUGH_BYTES
            or time.monotonic() - self._since >= _ENOUGH_SECONDS
        ):
            self.write_gathered(output)
        if not self._postponed:
            return
        if (so_far := output.registry.fields_of_results()) is not None:
            self._store_postponed(so_far == PLAIN_FIELDS, output)
        elif is_last or len(self._postponed) >= _MAX_POSTPONED:
            if output.registry.fields_file:  # A rerun will see what the other jobs gave.
                output.report.no_output += len(self._postponed)
                self._postponed = {}
            self._store_postponed(False, output)

    def write_gathered(self, output: JobWriter) -> None:
        if not self._gathered:
            return
        ids, fields = self._gathered, self._form[0]
        by_field = zip(fields, zip(*self._batches, strict=True), strict=True)
        columns = {field.name: column_of(_joined(parts)) for field, parts in by_field}
        self._gathered, self._batches, self._bytes = [], [], 0
        group = Group(as_row_ids(ids), fields, columns)
        if not output.admit_own(ids):
            for id, row in zip(ids, singles(group), strict=True):
                self.store(id, row, output)
        elif len(ids) >= LEAST_ROWS or self._form == self._packed_form:
            self._packed_form = self._form
            output.add(group, self._settings, least_rows=0)
        else:
            output.add(group, self._settings)

    def _store_postponed(self, as_arrays: bool, output: JobWriter) -> None:
        postponed, self._postponed = self._postponed, {}
        for id, value in postponed.items():
            try:
                if as_arrays:
                    self._store_own(id, value, output)
                else:
                    self._store_outputs(id, (), output)
            except ITEM_ERRORS as error:
                output.fail([id], error)

    def _store_own(self, id: str, value: Any, output: JobWriter) -> None:
        """Stores a source's one value. Where others give `Output`s, it counts as one too."""
        if output.admit_own([id]):
            store_value(id, value, self._settings, output)
        else:
            self._store_outputs(id, [Output(id, value)], output)

    def _store_outputs(self, id: str, outputs: Iterable[Output], output: JobWriter) -> None:
        """Stores a source's outputs. A bad one fails alone, but leaves the source unfinished."""
        output.begin(id)
        cause, failures = "", 0
        for given in outputs:
            try:
                encode_id(given.id)
                if output.admit(given.id):
                    attrs = encode_attrs(given.attrs)
                    store_value(given.id, given.value, self._settings, output, attrs)
                else:  # The next output may share the stream of this one's pieces.
                    deque(chain.from_iterable(inputs.iterators_in(given.value)), 0)
            except Exception as error:
                cause = cause or f"output {quoted(given.id)}: {Failure.of(id, error).cause}"
                failures += 1
        if failures > 1:
            cause += f" {failures - 1:,} more of its outputs failed."
        if failures:
            raise UsageError(cause)
        output.end()


def store_value(
    id: str, value: Any, settings: Settings, output: JobWriter, attrs: bytes = b""
) -> None:
    """Stores an array, an iterator of its pieces, a sample or a gathered row, under a valid id."""
    if isinstance(value, Group):
        return output.add(value, settings)
    split = inputs.split_pieces if isinstance(value, Iterator) else inputs.split_value
    fields, values = split(value)
    output.add_item(id, attrs, fields, values, settings)
    if advice := inputs.stacking_advice(value):
        warn(f"array {quoted(id)}: {advice}")


def _peek(result: Any) -> tuple[Any, Any]:
    """Returns a result twice. For an iterator, returns its first value that is not empty instead.

    That starts the iterator, so an equal one is returned in its place.
    """
    if not isinstance(result, Iterator):
        return result, result
    empty: list[Any] = []
    for first in result:
        if isinstance(first, Mapping):
            raise UsageError(
                "fn yielded a dict. Return one dict for a source, or give each an id of its own "
                "with featstore.Output(id, sample)."
            )
        if not _is_empty(first):
            return first, chain(empty, [first], result)
        empty = [first]
    return [], iter(empty)


def rows_of(batch: Any, count: int) -> list[Any]:
    """Splits a batched function's result into one for each of its sources."""
    if isinstance(batch, Mapping):
        columns = {name: _column(name, column, count) for name, column in batch.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    rows = [batch] if isinstance(batch, Output) else list(batch)
    if len(rows) == count:
        return rows
    if any(isinstance(row, Output) for row in rows):
        raise UsageError(
            f"fn gave {len(rows)} Outputs for {count} sources. Give one list of Outputs for each "
            "source, so that a rerun can tell which sources are finished."
        )
    raise UsageError(f"fn gave {len(rows)} arrays for {count} sources.")


def _column(name: object, column: Any, count: int) -> list[Any]:
    has_rows = isinstance(column, Sized | Iterator) and getattr(column, "ndim", 1) > 0
    if not has_rows or isinstance(column, str | bytes | bytearray | Mapping | set | frozenset):
        found = f"a single {type(column).__name__}"
    elif len(rows := list(column)) != count:
        found = f"{len(rows)} rows"
    else:
        return rows
    raise UsageError(
        f"fn gave {found} in the field {quoted(name)} for {count} sources. With batch_size, each "
        "field of a dict has one row for each source."
    )


def _has_outputs(value: Any) -> bool:
    """Looks only at the ends of a list, since it may be a long list of numbers."""
    if isinstance(value, list | tuple):
        return any(map(_has_outputs, value[:1] + value[-1:]))  # type: ignore[operator]
    return isinstance(value, Output)


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple) and not value


def _flattened(values: Iterable[Any]) -> Iterator[Output]:
    for value in values:
        if isinstance(value, Output):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flattened(value)
        else:
            raise UsageError(
                f"fn gave a {type(value).__name__} among its Outputs. Give it an id too, with "
                "featstore.Output(id, value)."
            )


def _as_columns(batch: Any) -> Any:
    """Returns a matrix or a dict of columns, or None if the rows might change by sharing one."""
    if isinstance(batch, list | tuple) and batch and all(map(inputs.is_sample, batch)):
        if len(set(map(tuple, batch))) > 1:
            return None
        batch = {name: [sample[name] for sample in batch] for name in batch[0]}
    columns = batch.values() if isinstance(batch, Mapping) else [batch]
    return batch if all(map(_is_column, columns)) else None


def _is_column(given: Any) -> bool:
    if isinstance(given, list | tuple):
        is_uniform = len(set(map(type, given))) == 1
        return is_uniform and (isinstance(given[0], _ROW_TYPES) or is_tensor(given[0]))
    if isinstance(given, np.ndarray):
        return not given.dtype.hasobject and not isinstance(given, np.matrix)
    return is_tensor(given)


def _form_of(column: Array | Strings) -> object:
    return None if isinstance(column, Strings) else (column.shape[1:], column.dtype)


def _joined(parts: tuple[Any, ...]) -> Array | Strings:
    return joined(parts) if isinstance(parts[0], Strings) else np.concatenate(parts)
