"""Turns the matrix or the columns that a caller hands to `write_many` into packs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.arrays import Encoding
from featstore.codecs.blocks import EncodedPack as EncodedPack
from featstore.codecs.inputs import as_array
from featstore.codecs.precision import Loss
from featstore.codecs.rows import RowEncoder, RowError, encode_strings
from featstore.codecs.samples import SampleEncoding, check_is_for_samples, is_sample, naming_field
from featstore.encoding.measuring import checked_row_errors
from featstore.errors import UnsupportedError, UsageError, placed, quoted
from featstore.format.dtypes import is_tensor
from featstore.format.fields import FieldKind, Fields
from featstore.format.layout import Array
from featstore.format.limits import MAX_PACK_SLOTS, MAX_ROW_VALUES
from featstore.format.row_ids import RowIds, Strings, count_of, id_at, part_of
from featstore.format.text import encode_attrs

Attrs = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Column = Array | Strings

# Damage to a descriptor costs its pack, and a pack's parameters should be a small share of it.
_USUAL_ROWS, _MOST_ROWS, _LEAST_BYTES, _MOST_BYTES = 1024, 16_384, 2**18, 2**26
_LABEL_BYTES, _STRING_BYTES = 2**22, 2**20


class Table(NamedTuple):
    """Rows whose columns have been checked."""

    ids: RowIds
    attrs: bytes | Strings
    fields: Fields  # empty for a matrix
    columns: list[Column]  # by slot


class UnpackableError(UsageError):
    """The rows are sound, but are large or differ in shape, so each needs a record."""


class TableEncoding:
    """A writer's choices for packs. Threads may not share one."""

    def __init__(self, samples: SampleEncoding) -> None:
        self._samples = samples
        self._encoders: dict[tuple[str | None, Encoding], RowEncoder] = {}

    def table(self, ids: RowIds, values: Any, attrs: Attrs, whole: Encoding) -> Table:
        count = count_of(ids)
        packed_attrs = as_row_attrs(attrs, count)
        if not is_sample(values):
            self._samples.check_plain()
            check_lengths(values, count)
            return Table(ids, packed_attrs, (), [_as_matrix(values)])
        check_is_for_samples(whole)
        check_lengths(values, count)
        taken = {}
        for name, given in values.items():
            with naming_field(name):
                taken[name] = _as_column(given)
                if self._samples.for_field(name, whole).time_axis:
                    raise UnpackableError
        fields = self._samples.fields_of([(name, kind) for name, (kind, _) in taken.items()])
        in_slots = sorted(fields, key=lambda field: field.slot)
        return Table(ids, packed_attrs, fields, [taken[field.name][1] for field in in_slots])

    def packs(
        self,
        table: Table,
        whole: Encoding,
        watch: Callable[[str, str | None, Loss | None], None] | None = None,
    ) -> Iterator[EncodedPack]:
        """`watch` gets each pack's first id, with each field's name and loss."""
        names: list[Any] = [
            field.name for field in sorted(table.fields, key=lambda field: field.slot)
        ]
        for start, stop in _spans(table):
            ids, columns = part_of(table.ids, start, stop), []
            for name, column in zip(names or [None], table.columns, strict=True):
                naming: AbstractContextManager[None] = naming_field(name) if name else nullcontext()
                with naming:
                    if isinstance(column, Strings):
                        columns.append(encode_strings(column.part(start, stop)))
                        continue
                    try:
                        columns.append(self._encoder(name, whole).encode(column[start:stop]))
                    except RowError as error:
                        place = f"row {start + error.row:,}, {quoted(id_at(ids, error.row))}"
                        raise UsageError(f"{place}: {error}") from None
                if watch and columns[-1].loss:
                    watch(id_at(ids, 0), name, columns[-1].loss)
            attrs = table.attrs if isinstance(table.attrs, bytes) else table.attrs.part(start, stop)
            yield EncodedPack(ids, attrs, columns)

    def _encoder(self, name: str | None, whole: Encoding) -> RowEncoder:
        encoding = whole if name is None else self._samples.for_field(name, whole).encoding
        if encoding.codec == "lilcom":
            raise UsageError(
                "lilcom cannot pack rows. Use codec='grid', which gives the same values."
            )
        if (name, encoding) not in self._encoders:
            self._encoders[name, encoding] = RowEncoder(encoding)
        return self._encoders[name, encoding]


def rounding_errors(table: Table, packs: Iterable[EncodedPack]) -> list[tuple[str, float, float]]:
    """Decodes a table's packs, and raises if a row is not what its codec promises.

    Returns, for each column of each pack: the id of the row with the largest relative error, the
    largest error of a value, and that relative error.
    """
    errors, start = [], 0
    for pack in packs:
        stop = start + count_of(pack.ids)
        for coded, column in zip(pack.columns, table.columns, strict=True):
            if not isinstance(column, Strings):
                largest, relative, row = checked_row_errors(coded, column[start:stop])
                errors.append((id_at(pack.ids, row), largest, relative))
        start = stop
    return errors


def each_row(values: Any, attrs: Attrs) -> Iterator[tuple[Any, Mapping[str, Any] | None]]:
    """For rows that cannot be packed."""
    if is_sample(values):
        names = list(values)
        values = (dict(zip(names, row, strict=True)) for row in zip(*values.values(), strict=True))
    each = repeat(attrs) if attrs is None or isinstance(attrs, Mapping) else attrs
    return zip(values, each, strict=False)


def check_lengths(values: Any, count: int) -> None:
    """Checks that a matrix, or each column in a dict, has so many rows."""
    if not is_sample(values):
        return _check_length(values, count)
    if not values:
        raise UsageError("the dict has no columns, and a sample needs at least one field.")
    for name, column in values.items():
        with naming_field(name):
            _check_length(column, count)


def _check_length(column: Any, count: int) -> None:
    if (
        isinstance(column, str | bytes)
        or not hasattr(column, "__len__")
        or getattr(column, "shape", 1) == ()
    ):
        raise UnsupportedError(f"it needs a row for each id, and is one {type(column).__name__}.")
    if len(column) != count:
        raise UsageError(
            f"it has {len(column):,} rows for {count:,} ids, so row {min(len(column), count):,} "
            "is incomplete."
        )


def as_row_attrs(attrs: Attrs, count: int) -> bytes | Strings:
    if attrs is None or isinstance(attrs, Mapping):
        return encode_attrs(attrs)
    try:
        _check_length(attrs, count)
    except UsageError as error:
        raise placed(error, "attrs") from None
    each = []
    for row, own in enumerate(attrs):
        try:
            each.append(encode_attrs(own))
        except UsageError as error:
            raise placed(error, f"row {row:,}") from None
    return each[0] if len(set(each)) == 1 else Strings.of(each)


def _as_matrix(values: Any) -> Array:
    if isinstance(values, list | tuple):
        try:  # Each row gets the dtype that it would have alone.
            values = [as_array(row) if isinstance(row, list | tuple) else row for row in values]
        except UsageError:
            raise UnpackableError from None  # Writing the rows one by one names the bad one.
        if len(set(map(_form, values))) > 1:
            raise UnpackableError
    if getattr(values, "dtype", None) == object:  # noqa: E721
        return _as_matrix(list(values))
    matrix = as_array(values)
    if math.prod(size or 1 for size in matrix.shape[1:]) > MAX_ROW_VALUES:
        raise UnpackableError
    return matrix


def _form(row: Any) -> object:
    """Rows that differ in this would change by sharing one array."""
    if isinstance(row, np.ndarray | np.generic) or is_tensor(row):
        return row.shape, row.dtype
    if isinstance(row, int):
        return type(row), row >= 2**63
    return type(row)


def _as_column(given: Any) -> tuple[FieldKind, Column]:
    if getattr(getattr(given, "dtype", None), "kind", "") in ("U", "S", "O", "T"):
        given = given.tolist()
    if isinstance(given, list | tuple) and given and isinstance(given[0], str | bytes):
        is_text = isinstance(given[0], str)
        try:
            column = Strings.of(list(map(str.encode, given)) if is_text else given)
        except (TypeError, UnicodeEncodeError):
            raise UnpackableError from None  # Writing the rows one by one names the bad one.
        if column.sizes.max() > _STRING_BYTES or column.bounds[-1] != len(column.data):
            raise UnpackableError
        return FieldKind.TEXT if is_text else FieldKind.BYTES, column
    matrix = _as_matrix(given)
    return FieldKind.ARRAY if matrix.ndim > 1 else FieldKind.NUMBER, matrix


def _spans(table: Table) -> Iterator[tuple[int, int]]:
    count = count_of(table.ids)
    fixed = sum(column[:1].nbytes for column in table.columns if not isinstance(column, Strings))
    most = min(max(_USUAL_ROWS, _LEAST_BYTES // max(fixed, 1)), _MOST_ROWS)
    most = max(min(most, _MOST_BYTES // max(fixed, 1), MAX_PACK_SLOTS // len(table.columns)), 1)
    most = -(-count // -(-count // most)) if count else most  # No pack is left with a few.
    strings = [column for column in table.columns if isinstance(column, Strings)]
    limited = [(column, _MOST_BYTES // len(strings)) for column in strings]
    limited += [(one, _LABEL_BYTES) for one in (table.ids, table.attrs) if isinstance(one, Strings)]
    start = 0
    while start < count:
        stop = min(start + most, count)
        for column, limit in limited:
            fitting = int(column.bounds.searchsorted(column.bounds[start] + limit, "right")) - 1
            stop = min(stop, max(fitting, start + 1))
        yield start, stop
        start = stop
