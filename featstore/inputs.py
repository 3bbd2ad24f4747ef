"""Makes a group of what a caller gives to a writer, or a function returns to `extract`.

Each value is kept as it is, or refused. Nothing is converted in a way that would change it.
"""

from array import ArrayType
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from featstore.codecs.arrays import unportable
from featstore.columns import FieldValue, column_of
from featstore.errors import FeatstoreError, UnsupportedError, UsageError, placed
from featstore.format.dtypes import (
    ML_DTYPE_NAMES,
    code_of,
    common_dtype,
    is_ml_dtype,
    is_tensor,
    native_order,
    to_array,
)
from featstore.format.fields import (
    PLAIN,
    PLAIN_FIELDS,
    FieldKind,
    Fields,
    field_label,
    make_fields,
    noun_of,
)
from featstore.format.layout import Array
from featstore.format.limits import MAX_RANK
from featstore.format.row_ids import RowIds, Strings, count_of
from featstore.format.text import encode_attrs
from featstore.groups import Group

Attrs = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None  # for all rows, or for each

_USE_A_DICT = "To keep several arrays under one id, give a dict, such as {'x': x, 'y': y}."
_SCALARS = int, float, complex, str, bytes, np.generic
_ARRAYS_AND_NUMBERS = np.ndarray, int, float, np.number
_TYPED_SEQUENCES = str, bytes, bytearray, memoryview, ArrayType, range
_EXACT_INTEGERS = 2**53  # A float64 holds every integer up to this.


def is_sample(value: object) -> bool:
    return type(value) is dict or (type(value) is not np.ndarray and isinstance(value, Mapping))


def noun_of_value(value: object) -> str:
    """Returns what messages call a value, even one that is refused before it has fields."""
    return noun_of(() if is_sample(value) else PLAIN_FIELDS)


def iterators_in(value: Any) -> list[Iterator[Any]]:
    """Returns the iterators of pieces that a value is, or has in its fields."""
    parts = value.values() if is_sample(value) else [value]
    return [part for part in parts if isinstance(part, Iterator)]


def split_value(value: Any) -> tuple[Fields, list[FieldValue]]:
    """Returns the fields of one array or sample, and the value of each."""
    if type(value) is np.ndarray or not is_sample(value):
        return PLAIN_FIELDS, [as_array(value)]
    kinds, values = [], []
    for name, given in value.items():
        try:
            kind, kept = _field_value(given)
        except UsageError as error:
            raise in_field(error, name) from None
        kinds.append((name, kind))
        values.append(kept)
    return _fields_of(tuple(kinds)), values


def split_pieces(pieces: Iterable[Any]) -> tuple[Fields, list[FieldValue]]:
    """The same for one array that arrives in pieces."""
    if is_sample(pieces):
        raise UsageError("these are a sample's fields. Use `write`, which takes iterators in it.")
    return PLAIN_FIELDS, [iter(pieces)]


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


def stacking_advice(value: object) -> str | None:
    """Returns a warning for a tuple like `features, labels`, which is seldom meant as one array."""
    if isinstance(value, tuple) and len(value) > 1 and all(map(_is_array, value)):
        return (
            f"a tuple of {len(value)} arrays was stacked into one. {_USE_A_DICT} To stack them "
            "without this warning, use a list."
        )
    return None


def as_array(value: Any) -> Array:
    """Returns the one array that a value stands for."""
    array = value if type(value) is np.ndarray else _converted(value)
    if code_of(array.dtype):
        return array
    if array.dtype.type.__module__ == "ml_dtypes" and not is_ml_dtype(array.dtype):
        raise UnsupportedError(
            f"its dtype is {array.dtype}, and of ml_dtypes only {', '.join(ML_DTYPE_NAMES)} can be "
            "stored. Convert it with `astype`, or take its bytes with `view('uint8')`."
        )
    if array.dtype.kind not in "biufc" and not is_ml_dtype(array.dtype):
        raise UnsupportedError(
            f"its dtype is {array.dtype}, and only bool, integer, float and complex arrays can be "
            "stored. Put text and objects in attrs, or one text in each field of a sample."
        )
    return array


def as_batch(batch: Any) -> Any:
    """Prepares the values of many items for splitting: a column, or a dict of columns.

    A table becomes a dict of its columns. The result's columns give their rows when iterated.
    """
    if (names := _column_names(batch)) is not None:
        if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise UnsupportedError(
                "a table's columns become fields, so each needs a name of its own. To store its "
                "rows as vectors, convert it to a NumPy matrix."
            )
        batch = {name: batch[name] for name in names}
    if not isinstance(batch, Mapping):
        return _as_rows(batch)
    columns = {}
    for name, column in batch.items():
        with naming_field(name):
            columns[name] = _as_rows(column)
    return columns


def as_columns(samples: Any) -> Any:
    """Turns a list of samples with the same fields into a dict of columns. Anything else stays."""
    if not (isinstance(samples, list | tuple) and samples and all(map(is_sample, samples))):
        return samples
    for row, sample in enumerate(samples):
        if differing := sample.keys() ^ samples[0].keys():
            raise UsageError(
                f"only one of rows 0 and {row:,} has the {field_label(differing.pop())}."
            )
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def holds_text_or_objects(column: object) -> bool:
    return getattr(getattr(column, "dtype", None), "kind", "") in ("U", "S", "O", "T")


def in_field(error: FeatstoreError, name: object) -> FeatstoreError:
    """Returns the error with the field's name in it. A plain array's field has none to add."""
    origin = field_label(name)
    return error if origin in str(error) else placed(error, origin)


@contextmanager
def naming_field(name: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise in_field(error, name) from None


def _check_length(column: Any, count: int) -> None:
    is_single = isinstance(column, str | bytes) or getattr(column, "shape", 1) == ()
    if is_single or not hasattr(column, "__len__"):
        raise UnsupportedError(f"it needs a row for each id, and is one {type(column).__name__}.")
    if len(column) != count:
        raise UsageError(
            f"it has {len(column):,} rows for {count:,} ids, so row {min(len(column), count):,} "
            "is incomplete."
        )


@lru_cache(16)
def _fields_of(kinds: tuple[tuple[str, FieldKind], ...]) -> Fields:
    return make_fields(dict(kinds))


def _field_value(value: Any) -> tuple[FieldKind, FieldValue]:
    """Returns the kind of one field of one sample, and the value that is kept."""
    if isinstance(value, str):
        try:
            return FieldKind.TEXT, value.encode()
        except UnicodeEncodeError:
            raise UsageError("its text is not valid Unicode. Store it as bytes.") from None
    if not isinstance(value, _ARRAYS_AND_NUMBERS):
        if isinstance(value, bytes | bytearray):
            return FieldKind.BYTES, bytes(value)
        if isinstance(value, Iterator):
            return FieldKind.ARRAY, value
        if value is None or is_sample(value):
            advice = "Give each of its entries a field of its own." if value else "Give it a value."
            raise UnsupportedError(
                f"it is {type(value).__name__ if value is not None else None}, and a field is an "
                f"array, a tensor, a number, text or bytes. {advice}"
            )
    array = as_array(np.asarray(value) if type(value) in (int, float) else value)
    if array.ndim:
        return FieldKind.ARRAY, array
    if not (code_of(array.dtype) or code_of(native_order(array.dtype))):
        raise unportable(array.dtype)
    return FieldKind.NUMBER, array


def _field_matrix(given: Any) -> tuple[FieldKind, Array | Strings | None]:
    """Returns the kind of one field of many samples, and all its values if they are uniform."""
    if holds_text_or_objects(given):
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


def _as_rows(column: Any) -> Any:
    is_of_arrays = isinstance(column, tuple) and all(map(_is_array, column))
    if is_of_arrays and {tuple(one.shape[:1]) for one in column} == {(len(column),)}:
        raise UsageError(
            f"it is a tuple of {len(column)} arrays that each have {len(column)} rows, so it may "
            "hold a model's layers rather than one array for each item. Stack layers on axis 1, "
            "or give a list if these are the items' own arrays."
        )
    if _is_array(column) or not (hasattr(column, "__array__") or _is_sparse(column)):
        return column
    return _converted(column)


def _converted(value: Any) -> Array:
    """Converts with NumPy, and refuses what that conversion would change silently."""
    if isinstance(value, _SCALARS):
        return _by_numpy(value)
    if is_tensor(value):
        return _from_tensor(value)
    if _is_sequence(value):
        return _from_sequence(value)
    if isinstance(value, dict):
        raise UnsupportedError("it is a dict, and one array is needed here. `write` takes samples.")
    if _column_names(value) is not None:
        raise UnsupportedError(
            "a table would lose the names and types of its columns. Give a dict of its columns, "
            "or convert it to a NumPy matrix. `write_many` stores a sample for each of its rows."
        )
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise UnsupportedError("a masked array would lose its mask. Store array.filled(...).")
    if name := getattr(getattr(value, "type", None), "extension_name", None):
        raise UnsupportedError(f"NumPy would flatten the Arrow type {name}. Convert it yourself.")
    if _has_nulls(value):
        raise UnsupportedError("it has nulls, which an array cannot hold. Fill or drop them.")
    return _by_numpy(value)


def _from_sequence(given: Sequence[Any], depth: int = 0) -> Array:
    values, dtype = list(given), None
    if not all(issubclass(kind, _SCALARS) for kind in set(map(type, values))):
        if depth > MAX_RANK:
            raise UsageError(f"its lists are nested over the limit of {MAX_RANK} axes.")
        values = [
            _from_sequence(one, depth + 1) if _is_sequence(one) else as_array(one) for one in values
        ]
        if all(row.dtype.kind not in "OSU" for row in values):
            dtype = common_dtype({row.dtype for row in values})
    array = _by_numpy(values, dtype)
    if array.dtype.kind in "fc" and array.itemsize >= 8:
        is_large = np.abs(array.real) >= _EXACT_INTEGERS
        if is_large.any():
            given, held = np.array(values, object)[is_large], array.real[is_large].tolist()
            for number, rounded in zip(given, held, strict=True):
                if isinstance(number, int | np.integer) and int(number) != rounded:
                    raise UsageError(
                        f"its numbers fit no one dtype: {number} would change as {array.dtype}. "
                        "Put the integers in a field of their own, or convert them yourself."
                    )
    return array


def _by_numpy(value: Any, dtype: Any = None) -> Array:
    try:
        return np.asarray(value.toarray() if _is_sparse(value) else value, dtype)
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        advice = f" {_USE_A_DICT}" if dtype is not None else ""
        raise UnsupportedError(f"NumPy cannot take it as an array: {error}{advice}") from None


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _is_sequence(value: object) -> bool:
    """Whether it holds Python objects, for which NumPy would have to choose one dtype."""
    return isinstance(value, Sequence) and not isinstance(value, _TYPED_SEQUENCES)


def _is_sparse(value: object) -> bool:
    """Whether it is one of SciPy's sparse arrays or matrices."""
    return hasattr(type(value), "toarray")


def _column_names(value: Any) -> list[Any] | None:
    """Returns the column names of an Arrow table or a DataFrame, and None for any other value."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(value), attribute):
            return list(getattr(value, attribute))
    return None


def _has_nulls(column: Any) -> bool:
    """NumPy would turn the nulls of such a column into NaN, and its integers into floats."""
    if type(column).__module__.startswith("polars"):
        if not column.dtype.is_nested():
            return bool(column.null_count())
        column = column.to_arrow()
    if hasattr(column, "to_pylist"):  # Arrow, where lists may hold nulls too
        import pyarrow.compute

        while not column.null_count and hasattr(column.type, "value_field"):
            column = pyarrow.compute.list_flatten(column)
        return bool(column.null_count)
    # In pandas, only the nullable dtypes tell a null from NaN.
    return hasattr(getattr(column, "dtype", None), "na_value") and bool(column.isna().any())


def _from_tensor(tensor: Any) -> Array:
    """Returns a tensor's values, whatever its device, layout or quantization."""
    if tensor.is_meta:
        raise UnsupportedError("a tensor on the meta device has no values.")
    if tensor.is_nested:
        raise UnsupportedError("a nested tensor is several arrays. Write each of tensor.unbind().")
    try:
        tensor = tensor.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # NumPy has no complex32.
        return to_array(tensor.cfloat() if str(tensor.dtype) == "torch.complex32" else tensor)
    except UnsupportedError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(f"torch cannot give the tensor's values: {error}") from None
