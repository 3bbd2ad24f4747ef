"""Arrow's values as ids and attributes. Dates, times, decimals and bytes become text."""

import json
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from featstore.extras import require
from featstore.format.limits import MAX_ATTRS_BYTES
from featstore.format.row_ids import Strings

_SCALARS = {str, int, float, bool, type(None)}


def column_values(column: Any) -> list[Any]:
    """Returns a column's values for Python. One that Python cannot hold becomes its error."""
    if "[ns" not in str(column.type):
        try:
            return list(column.to_pylist())
        except (ValueError, OverflowError):
            pass
    values = []
    for scalar in column:
        try:
            values.append(_value(scalar))
        except (ValueError, OverflowError, NotImplementedError) as error:
            values.append(error)
    return values


def json_value(value: Any) -> Any:
    """Returns a value in JSON's types. Dates, times, decimals and bytes become text."""
    if isinstance(value, dict):
        return {str(name): json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def id_text(value: Any) -> str | None:
    """Returns a value as an id, or None. Bytes that are not printable text become hexadecimal."""
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() else value.hex()
    return str(value) if isinstance(value, str | int | UUID) else None


def scalar_attrs(columns: Mapping[str, list[Any]]) -> bytes | Strings | None:
    """Encodes each row's attributes as `encode_attrs` would, but a whole column at a time.

    Returns None unless all the values are JSON's own scalars.
    """
    if not columns:
        return b""
    if any(set(map(type, values)) - _SCALARS for values in columns.values()):
        return None
    # JSON escapes a line end within text, so one call encodes a whole column.
    cells = [json.dumps(one, separators=("\n", ":"))[1:-1].split("\n") for one in columns.values()]
    form = "{" + ",".join(json.dumps(name).replace("%", "%%") + ":%s" for name in columns) + "}"
    attrs = Strings.of(list(map(str.encode, map(form.__mod__, zip(*cells, strict=True)))))
    return attrs if attrs.sizes.max() <= MAX_ATTRS_BYTES else None


def holds_numbers_in_lists(kind: Any) -> bool:
    """Returns whether a column of this type holds arrays, rather than metadata."""
    types = require("pyarrow", "parquet").types
    kind = getattr(kind, "storage_type", kind)  # as of a tensor
    if types.is_struct(kind):
        return any(holds_numbers_in_lists(field.type) for field in kind)
    if not hasattr(kind, "value_field"):
        return False
    inner = kind.value_type
    return types.is_integer(inner) or types.is_floating(inner) or holds_numbers_in_lists(inner)


def _value(scalar: Any) -> Any:
    """Converts one value. Arrow formats the times that are too fine or too late for Python."""
    arrow, kind = require("pyarrow", "parquet"), scalar.type
    if not scalar.is_valid:
        return None
    if arrow.types.is_struct(kind):
        return {name: _value(scalar[name]) for name in scalar}
    if arrow.types.is_map(kind):
        return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
    if hasattr(kind, "value_field"):
        return list(map(_value, scalar.values))
    if not arrow.types.is_temporal(kind):
        return scalar.as_py()
    if not (getattr(kind, "unit", None) == "ns" and scalar.value % 1000):
        try:
            return scalar.as_py()
        except (ValueError, OverflowError):
            pass
    text = scalar.cast(arrow.string()).as_py()
    return f"{text} {kind.unit}" if arrow.types.is_duration(kind) else text
