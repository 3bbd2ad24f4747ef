"""Turns what a caller hands to a writer into NumPy arrays. A value is kept as it is, or refused."""

from array import ArrayType
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from featstore.errors import FeatstoreError, UnsupportedError, UsageError, placed, quoted
from featstore.format.dtypes import ML_DTYPE_NAMES, common_dtype, is_ml_dtype, is_tensor, to_array
from featstore.format.layout import Array
from featstore.format.limits import MAX_RANK

_USE_A_DICT = "To keep several arrays under one id, give a dict, such as {'x': x, 'y': y}."
_SCALARS = int, float, complex, str, bytes, np.generic
_TYPED_SEQUENCES = str, bytes, bytearray, memoryview, ArrayType, range
_EXACT_INTEGERS = 2**53  # A float64 holds every integer up to this.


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


def in_field(error: FeatstoreError, name: object) -> FeatstoreError:
    """Returns the error with the field's name in it. A plain array's field has none to add."""
    origin = f"field {quoted(name)}"
    return error if name == "" or origin in str(error) else placed(error, origin)


@contextmanager
def naming_field(name: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise in_field(error, name) from None


def _as_rows(column: Any) -> Any:
    if isinstance(column, tuple) and column and all(_has_rows(one, len(column)) for one in column):
        raise UsageError(
            f"it is a tuple of {len(column)} arrays that each have {len(column)} rows, so it may "
            "hold a model's layers rather than one array for each item. Stack layers on axis 1, "
            "or give a list if these are the items' own arrays."
        )
    if _is_array(column) or not (hasattr(column, "__array__") or _is_sparse(column)):
        return column
    return _converted(column)


def _has_rows(value: Any, count: int) -> bool:
    return _is_array(value) and tuple(value.shape[:1]) == (count,)


def _converted(value: Any) -> Array:
    """Converts with NumPy, and refuses what that conversion would change silently."""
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
