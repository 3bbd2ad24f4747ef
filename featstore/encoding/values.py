"""Makes a group of the values that a caller gives to a writer, or that a function returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from featstore.codecs.inputs import as_array, in_field, naming_field
from featstore.columns import ListColumn, column_of
from featstore.errors import UnsupportedError, UsageError, placed
from featstore.format.dtypes import code_of, is_tensor, native_order
from featstore.format.fields import (
    PLAIN,
    PLAIN_FIELDS,
    FieldKind,
    Fields,
    make_fields,
)
from featstore.format.layout import Array
from featstore.format.row_ids import RowIds, Strings, count_of
from featstore.format.text import encode_attrs, encode_id
from featstore.groups import Column, Group

Attrs = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None  # for all rows, or for each


def is_sample(value: object) -> bool:
    return type(value) is not np.ndarray and isinstance(value, Mapping)


def has_pieces(value: Any) -> bool:
    """Returns whether the value is a sample with a field that is an iterator of pieces."""
    return is_sample(value) and any(isinstance(part, Iterator) for part in value.values())


def group_of_value(id: str, value: Any, attrs: bytes = b"") -> Group:
    """Returns the group of one array, or of one sample. A field may be an iterator of pieces."""
    if not is_sample(value):
        return Group(_one_id(id), PLAIN_FIELDS, {PLAIN.name: ListColumn([as_array(value)])}, attrs)
    kinds, columns = {}, {}
    for name, given in value.items():
        try:
            kinds[name], columns[name] = _field_column(given)
        except UsageError as error:
            raise in_field(error, name) from None
    return Group(_one_id(id), _fields_of(tuple(kinds.items())), columns, attrs)


def group_of_pieces(id: str, pieces: Iterable[Any], attrs: bytes = b"") -> Group:
    """Returns the group of one array that arrives in pieces."""
    if is_sample(pieces):
        raise UsageError("these are a sample's fields. Use `write`, which takes iterators in it.")
    return Group(_one_id(id), PLAIN_FIELDS, {PLAIN.name: ListColumn([iter(pieces)])}, attrs)


def group_of_rows(ids: RowIds, batch: Any, attrs: Attrs = None) -> Group | None:
    """Returns the group of a matrix's rows, or of the rows of a dict of columns.

    Returns None if a column's values differ in shape or type, or if one of them is bad. Such rows
    must be taken one at a time, which also names the bad one.
    """
    encoded_attrs = _row_attrs(attrs, count_of(ids))
    check_lengths(batch, count_of(ids))
    if not is_sample(batch):
        if (matrix := _matrix(batch)) is None:
            return None
        return Group(ids, PLAIN_FIELDS, {PLAIN.name: column_of(matrix)}, encoded_attrs)
    kinds, columns = {}, {}
    for name, given in batch.items():
        with naming_field(name):
            kinds[name], values = _field_matrix(given)
        if values is None:
            return None
        columns[name] = column_of(values)
    return Group(ids, _fields_of(tuple(kinds.items())), columns, encoded_attrs)


def each_row(batch: Any, attrs: Attrs) -> Iterator[tuple[Any, Mapping[str, Any] | None]]:
    """Yields the value and the attributes of each row of a matrix or of a dict of columns."""
    if is_sample(batch):
        names = list(batch)
        batch = (dict(zip(names, row, strict=True)) for row in zip(*batch.values(), strict=True))
    each = repeat(attrs) if attrs is None or isinstance(attrs, Mapping) else attrs
    return zip(batch, each, strict=False)


def check_lengths(batch: Any, count: int) -> None:
    """Checks that a matrix, or each column in a dict, has this many rows."""
    if not is_sample(batch):
        return _check_length(batch, count)
    if not batch:
        raise UsageError("the dict has no columns, and a sample needs at least one field.")
    for name, column in batch.items():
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


def _one_id(id: str) -> Strings:
    encoded = encode_id(id)
    return Strings(encoded, np.array([0, len(encoded)], np.int64))


@lru_cache(16)
def _fields_of(kinds: tuple[tuple[str, FieldKind], ...]) -> Fields:
    return make_fields(dict(kinds))


def _field_column(value: Any) -> tuple[FieldKind, Column]:
    """Returns the kind of one field of one sample, and its column."""
    if isinstance(value, str):
        try:
            return FieldKind.TEXT, ListColumn([value.encode()])
        except UnicodeEncodeError:
            raise UsageError("its text is not valid Unicode. Store it as bytes.") from None
    if isinstance(value, bytes | bytearray):
        return FieldKind.BYTES, ListColumn([bytes(value)])
    if isinstance(value, Iterator):
        return FieldKind.ARRAY, ListColumn([value])
    if value is None or is_sample(value):
        advice = "Give each of its entries a field of its own." if value else "Give it a value."
        raise UnsupportedError(
            f"it is {type(value).__name__ if value is not None else None}, and a field is an "
            f"array, a tensor, a number, text or bytes. {advice}"
        )
    array = as_array(value)
    if array.ndim:
        return FieldKind.ARRAY, ListColumn([array])
    if not code_of(native_order(array.dtype)):
        raise UnsupportedError(f"{array.dtype} differs between machines. Convert it to 64 bits.")
    return FieldKind.NUMBER, ListColumn([array])


def _field_matrix(given: Any) -> tuple[FieldKind, Array | Strings | None]:
    """Returns the kind of one field of many samples, and all its values if they are uniform."""
    if getattr(getattr(given, "dtype", None), "kind", "") in ("U", "S", "O", "T"):
        given = given.tolist()
    if isinstance(given, list | tuple) and given and isinstance(given[0], str | bytes):
        kind = FieldKind.TEXT if isinstance(given[0], str) else FieldKind.BYTES
        try:
            strings = Strings.of(list(map(str.encode, given)) if kind is FieldKind.TEXT else given)
        except (TypeError, UnicodeEncodeError):
            return kind, None
        # An array among bytes is joined too, but its length is not its size.
        return kind, strings if strings.bounds[-1] == len(strings.data) else None
    matrix = _matrix(given)
    return FieldKind.NUMBER if matrix is not None and matrix.ndim == 1 else FieldKind.ARRAY, matrix


def _matrix(rows: Any) -> Array | None:
    if isinstance(rows, list | tuple):
        try:  # Each row gets the dtype that it would have alone.
            rows = [as_array(row) if isinstance(row, list | tuple) else row for row in rows]
        except UsageError:
            return None
        if len(set(map(_form, rows))) > 1:
            return None
    if getattr(rows, "dtype", None) == object:  # noqa: E721
        return _matrix(list(rows))
    return as_array(rows)


def _form(row: Any) -> object:
    """Returns what rows must have in common, or they would change by sharing one array."""
    if isinstance(row, np.ndarray | np.generic) or is_tensor(row):
        return row.shape, row.dtype
    if isinstance(row, int):
        return type(row), row >= 2**63
    return type(row)


def _row_attrs(attrs: Attrs, count: int) -> bytes | Strings:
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
