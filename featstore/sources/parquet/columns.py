"""Arrow's columns as the fields of samples."""

import json
from typing import Any

import numpy as np

from featstore.extras import require
from featstore.format.fields import FieldKind
from featstore.format.layout import Array
from featstore.sources.parquet.values import column_values, json_value

# A column's values: a matrix with a row for each, or a list with None for what no field can hold.
Column = Array | list[Any]


def kind_of_column(kind: Any) -> FieldKind:
    """Returns the kind of field for an Arrow type.

    Anything but a number, an array of numbers or bytes becomes text, as JSON if it is nested.
    """
    types = require("pyarrow", "parquet").types
    if getattr(kind, "extension_name", "") == "arrow.uuid":
        return FieldKind.TEXT
    kind = getattr(kind, "storage_type", kind)
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if hasattr(kind, "value_field"):
        is_numeric = kind_of_column(kind.value_type) in (FieldKind.NUMBER, FieldKind.ARRAY)
        return FieldKind.ARRAY if is_numeric else FieldKind.TEXT
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return FieldKind.NUMBER
    return FieldKind.BYTES if "binary" in str(kind).partition("<")[0] else FieldKind.TEXT


def flattened(table: Any) -> Any:
    """Returns a table with a column for each part of a struct, named as in `audio.path`."""
    types = require("pyarrow", "parquet").types
    while any(types.is_struct(kind) and kind.num_fields for kind in table.schema.types):
        table = table.flatten()
    return table


def as_column(chunks: Any, kind: FieldKind) -> tuple[Column, Array]:
    """Returns a column's cells, and a mask of the nulls that became NaN or empty text or bytes."""
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    array = array.dictionary_decode() if hasattr(array, "dictionary") else array
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    if kind in (FieldKind.TEXT, FieldKind.BYTES):
        values = column_values(array)
        if kind is FieldKind.BYTES:
            return [value or b"" for value in values], is_null
        return [value if isinstance(value, str) else _as_text(value) for value in values], is_null
    if require("pyarrow", "parquet").types.is_floating(array.type):
        return array.to_numpy(zero_copy_only=False), is_null
    if (whole := _stacked(array)) is not None:
        return whole, is_null
    each = (_stacked(array.slice(row, 1)) for row in range(len(array)))
    return [None if one is None else one[0, ...] for one in each], np.zeros_like(is_null)


def _stacked(array: Any) -> Array | None:
    """Returns an Arrow array as one NumPy array, or None if it has nulls or is ragged."""
    if array.null_count:
        return None
    if hasattr(array, "to_numpy_ndarray"):  # A tensor knows its shape and the order of its axes.
        return None if array.storage.flatten().null_count else np.asarray(array.to_numpy_ndarray())
    array = getattr(array, "storage", array)
    if not hasattr(array.type, "value_field"):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    lengths = require("pyarrow.compute", "parquet").list_value_length(array).to_numpy()
    length = int(lengths[0]) if len(lengths) else getattr(array.type, "list_size", 0)
    if (lengths != length).any() or (inner := _stacked(array.flatten())) is None:
        return None
    return inner.reshape(len(array), length, *inner.shape[1:])


def _as_text(value: Any) -> str | None:
    if isinstance(value, Exception):
        return None
    plain = "" if value is None else json_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
