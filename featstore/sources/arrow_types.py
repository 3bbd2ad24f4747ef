"""Decides which field each Arrow column becomes, and converts Arrow's values to ours.

An extension type arrives as a class if its library has been imported, and otherwise as a note in
its field's metadata. Both are read by name, through one table, so imports change no result.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from featstore.errors import UsageError, WrongKindError, quoted
from featstore.format.dtypes import dtype_named
from featstore.format.fields import FieldKind
from featstore.format.layout import Array
from featstore.format.limits import MAX_ATTRS_BYTES
from featstore.format.row_ids import Strings
from featstore.format.text import encode_attrs
from featstore.lazy import require

# A column's values: a matrix with a row for each, or a list with None for what no field can hold.
Cells = Array | list[Any]


class _Numbers(NamedTuple):
    """How the values of an Arrow type become an array."""

    inner: "_Numbers | None" = None  # for a list, how its items do
    shape: tuple[int | None, ...] | None = None  # None for a first axis stands for any length
    has_own_shapes: bool = False  # whether each value is a struct of `data` and `shape`
    axes: tuple[int, ...] = ()  # the order in which the stored axes are shown
    dtype: str = ""  # if the stored type stands for another


def _tensor(metadata: Any, has_own_shapes: bool = False) -> _Numbers:
    shape = None if has_own_shapes else tuple(metadata["shape"])
    return _Numbers(None, shape, has_own_shapes, tuple(metadata.get("permutation") or ()))


_HUGGING_FACE = [f"datasets.features.features.Array{rank}DExtensionType" for rank in range(2, 6)]
# The extension types of numbers that we know. Each function is given the type's metadata.
_EXTENSIONS: dict[str, Callable[[Any], _Numbers]] = {
    "arrow.bool8": lambda _: _Numbers(dtype="bool"),
    "arrow.fixed_shape_tensor": _tensor,
    "arrow.variable_shape_tensor": lambda metadata: _tensor(metadata, has_own_shapes=True),
    "lance.arrow.fixed_shape_image_tensor": _tensor,
    "lance.bfloat16": lambda _: _Numbers(dtype="bfloat16"),
    "ray.data.arrow_tensor": lambda shape: _Numbers(shape=tuple(shape)),
    "ray.data.arrow_tensor_v2": lambda shape: _Numbers(shape=tuple(shape)),
    "ray.data.arrow_variable_shaped_tensor": lambda _: _Numbers(has_own_shapes=True),
    **dict.fromkeys(_HUGGING_FACE, lambda pair: _Numbers(shape=tuple(pair[0]))),
}
_UUID = "arrow.uuid"
_PICKLES = ("ray.data.arrow_pickled_object", "arrow.py_extension_type")
_SCALARS = {str, int, float, bool, type(None)}


class Part(NamedTuple):
    """A column, or a part of a struct column, that becomes one field."""

    name: str  # such as `audio.path`
    kind: FieldKind
    column: str
    path: tuple[int, ...]  # through the structs
    numbers: _Numbers | None

    def cells(self, table: Any) -> tuple[Cells, Array]:
        """Returns the cells, with text as UTF-8, and a mask of the nulls that were replaced."""
        chunks = table[self.column]
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        for position in self.path:
            array = _stored(array).flatten()[position]
        array = array if getattr(array.type, "extension_name", "") == _UUID else _stored(array)
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        if self.numbers is None:
            values = column_values(array)
            if self.kind is FieldKind.BYTES:
                return [value or b"" for value in values], is_null
            return [v.encode() if isinstance(v, str) else _as_utf8(v) for v in values], is_null
        if _types().is_floating(array.type):
            return array.to_numpy(zero_copy_only=False), is_null
        if (whole := _stacked(array, self.numbers)) is not None:
            return whole, is_null
        each = (_stacked(array.slice(row, 1), self.numbers) for row in range(len(array)))
        rows = [None if one is None else one[0, ...] for one in each]
        return _with_common_width(rows), np.zeros_like(is_null)


def parts_of(origin: str, field: Any) -> Iterator[Part]:
    """Yields the fields that a column becomes. Raises an error if it would lose its meaning.

    Anything but a number, an array of numbers or bytes becomes text, as JSON if it is nested.
    """

    def walk(own: Any, name: str, path: tuple[int, ...]) -> Iterator[Part]:
        stored, at = _stored_type(own.type), f"{origin}: column {quoted(name)}"
        if numbers := _numbers_of(at, own):
            kind = FieldKind.ARRAY if numbers.inner else FieldKind.NUMBER
            yield Part(name, kind, field.name, path, numbers)
        elif _types().is_struct(stored) and stored.num_fields:
            for position, child in enumerate(stored):
                yield from walk(child, f"{name}.{child.name}", (*path, position))
        elif holds_arrays(own):
            raise _refusal(at, f"its arrays lie inside {stored}, which no field can hold")
        else:
            check_plain(at, own)
            is_bytes = "binary" in str(stored).partition("<")[0] and _extension(own) != _UUID
            kind = FieldKind.BYTES if is_bytes else FieldKind.TEXT
            yield Part(name, kind, field.name, path, None)

    return walk(field, field.name, ())


def check_plain(origin: str, field: Any) -> None:
    """Raises an error unless Python's own values can stand for those of a column."""
    for own in _nested(field):
        name = _extension(own)
        if name in _PICKLES:
            raise _refusal(origin, "it holds pickles, which are never loaded")
        if name and name != _UUID and any(map(_is_number, _nested(own))):
            raise _refusal(origin, f"it holds numbers of the extension type {quoted(name)}")


def holds_arrays(field: Any) -> bool:
    """Returns whether a column has lists of numbers anywhere in it, rather than only metadata."""
    kinds = (_stored_type(own.type) for own in _nested(field))
    return any(hasattr(kind, "value_field") and _is_number(kind.value_field) for kind in kinds)


def _types() -> Any:
    return require("pyarrow", "parquet").types


def _refusal(origin: str, cause: str) -> WrongKindError:
    return WrongKindError(
        f"{origin}: featstore cannot convert it: {cause}. Choose the other columns, as with "
        "--columns, or load it yourself and store it with featstore.Writer."
    )


def _stored_type(kind: Any) -> Any:
    """Returns the type of the values behind an extension type, a dictionary or run lengths."""
    if _types().is_dictionary(kind) or _types().is_run_end_encoded(kind):
        return _stored_type(kind.value_type)
    return _stored_type(kind.storage_type) if hasattr(kind, "storage_type") else kind


def _stored(array: Any) -> Any:
    """Returns an array's values in the type that `_stored_type` returns."""
    if hasattr(array, "dictionary"):
        if "_view" in str(array.type):  # Arrow cannot look values up among views.
            values = [*array.dictionary.to_pylist(), None]
            rows = [values[at] for at in array.indices.cast("int64").fill_null(-1).to_pylist()]
            return require("pyarrow", "parquet").array(rows, array.type.value_type)
        return _stored(array.dictionary_decode())
    if hasattr(array, "run_ends"):
        return _stored(require("pyarrow.compute", "parquet").run_end_decode(array))
    return _stored(array.storage) if hasattr(array, "storage") else array


def _nested(field: Any) -> Iterator[Any]:
    """Yields an Arrow field, and all the fields inside it."""
    yield field
    kind = _stored_type(field.type)
    for position in range(kind.num_fields):
        yield from _nested(kind.field(position))


def _is_number(field: Any) -> bool:
    """Returns whether a field holds single numbers, which an extension may keep as raw bytes."""
    types, kind = _types(), _stored_type(field.type)
    if types.is_fixed_size_binary(kind):
        return _extension(field) not in ("", _UUID)
    return _is_numpy_number(kind) or types.is_decimal(kind)


def _is_numpy_number(kind: Any) -> bool:
    types = _types()
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _extension(field: Any) -> str:
    noted = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return str(getattr(field.type, "extension_name", "") or noted.decode(errors="replace"))


def _extension_metadata(field: Any) -> Any:
    if hasattr(field.type, "__arrow_ext_serialize__"):
        text = field.type.__arrow_ext_serialize__()
    elif hasattr(field.type, "extension_name"):  # Some of Arrow's own show them only as text.
        pairs = re.findall(r", (shape|permutation)=(\[[\d,]*\])", str(field.type))
        return {name: json.loads(value) for name, value in pairs}
    else:
        text = field.metadata.get(b"ARROW:extension:metadata")
    return json.loads(text or "{}")


def _numbers_of(origin: str, field: Any) -> _Numbers | None:
    """Returns None unless a field holds numbers, or lists or tensors of them."""
    name, kind = _extension(field), _stored_type(field.type)
    if name not in _EXTENSIONS:
        if name:
            check_plain(origin, field)
        if not hasattr(kind, "value_field"):
            return _Numbers() if _is_numpy_number(kind) else None
        inner = _numbers_of(origin, kind.value_field)
        return inner and _Numbers(inner)
    try:
        numbers = _EXTENSIONS[name](_extension_metadata(field))
        if numbers.dtype and kind.bit_width == (8 if numbers.dtype == "bool" else 16):
            return numbers
        items = (kind["data"].type if numbers.has_own_shapes else kind).value_field
        first, *sizes = numbers.shape or (None,)
        is_valid = all(type(size) is int and size >= 0 for size in [first or 0, *sizes])
        is_valid &= sorted(numbers.axes) == list(range(len(numbers.axes)))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        is_valid = False  # Ray 2.49 to 2.54 pickled the metadata, for example.
    if not is_valid or (inner := _numbers_of(origin, items)) is None:
        raise _refusal(origin, f"its type {quoted(name)} has no plain shape, or holds no numbers")
    # pyarrow writes the inverse of the order that Arrow specifies, so the two must be the same.
    if any(numbers.axes[axis] != at for at, axis in enumerate(numbers.axes)):
        raise _refusal(origin, f"writers disagree on the permutation {list(numbers.axes)}")
    return numbers._replace(inner=inner)


def _stacked(array: Any, numbers: _Numbers) -> Array | None:
    """Returns an Arrow array as one NumPy array, or None if it has nulls or is ragged."""
    array, shape = _stored(array), numbers.shape
    if array.null_count:
        return None
    if numbers.inner is None:
        if numbers.dtype == "bfloat16":
            data = array.buffers()[1] or b""
            return np.frombuffer(data, dtype_named("bfloat16"), len(array), 2 * array.offset)
        return np.asarray(array.to_numpy(zero_copy_only=False), numbers.dtype or None)
    if numbers.has_own_shapes:
        shapes = _stacked(array.field("shape"), _Numbers(_Numbers()))
        array = array.field("data")
        if shapes is None or array.null_count or (shapes != shapes[:1]).any():
            return None
        shape = tuple(shapes[0].tolist()) if len(shapes) else (0,) * shapes.shape[1]
    lengths = require("pyarrow.compute", "parquet").list_value_length(array).to_numpy()
    length = int(lengths[0]) if len(lengths) else getattr(array.type, "list_size", 0)
    if (lengths != length).any() or (inner := _stacked(array.flatten(), numbers.inner)) is None:
        return None
    if shape is None:
        return inner.reshape(len(array), length, *inner.shape[1:])
    sizes = [len(array), *(length if size is None else size for size in shape)]
    if min(sizes) < 0 or math.prod(sizes) != inner.size or len(numbers.axes) not in (0, len(shape)):
        return None
    values = inner.reshape(sizes)
    return values.transpose(0, *(axis + 1 for axis in numbers.axes)) if numbers.axes else values


def _with_common_width(rows: list[Any]) -> list[Any]:
    """Gives empty lists of lists, which have no width of their own, that of all the other rows."""
    widths = {row.shape[1:] for row in rows if row is not None and row.size}
    if len(widths) != 1 or not (width := widths.pop()):
        return rows
    unknown = (0,) * (1 + len(width))
    return [r.reshape(0, *width) if r is not None and r.shape == unknown else r for r in rows]


def _as_utf8(value: Any) -> bytes | None:
    if isinstance(value, Exception):
        return None
    plain = "" if value is None else _json_value(value)
    return (plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)).encode()


def column_values(column: Any) -> list[Any]:
    """Returns a column's values for Python. One that Python cannot hold becomes its error."""
    if "[ns" not in str(column.type):
        with suppress(ValueError, OverflowError):
            return list(column.to_pylist())
    values = []
    for scalar in column:
        try:
            values.append(_value(scalar))
        except (ValueError, OverflowError, NotImplementedError) as error:
            values.append(error)
    return values


def _json_value(value: Any) -> Any:
    """Returns a value in JSON's types. Dates, times, decimals and bytes become text."""
    if isinstance(value, dict):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Exception):
        raise UsageError(f"a value cannot be read: {value}.")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def id_text(value: Any) -> str:
    """Returns a value as an id, or "". Bytes that are not printable text become hexadecimal."""
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() else value.hex()
    return str(value) if isinstance(value, str | int | UUID) else ""


def row_attrs(columns: Mapping[str, list[Any]]) -> tuple[bytes | Strings, dict[int, str]]:
    """Returns each row's encoded attributes, and why any row has none, by its position."""
    if not columns:
        return b"", {}
    if all(set(map(type, values)) <= _SCALARS for values in columns.values()):
        # JSON escapes a line end within text, so one call encodes a whole column.
        cells = [json.dumps(v, separators=("\n", ":"))[1:-1].split("\n") for v in columns.values()]
        form = "{" + ",".join(json.dumps(name).replace("%", "%%") + ":%s" for name in columns) + "}"
        attrs = Strings.of(list(map(str.encode, map(form.__mod__, zip(*cells, strict=True)))))
        if attrs.sizes.max() <= MAX_ATTRS_BYTES:
            return attrs, {}
    encoded, causes = [], {}
    for position, row in enumerate(zip(*columns.values(), strict=True)):
        try:
            encoded.append(encode_attrs(_json_value(dict(zip(columns, row, strict=True)))))
        except UsageError as error:
            encoded.append(b"")
            causes[position] = str(error)
    return Strings.of(encoded), causes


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
        with suppress(ValueError, OverflowError):
            return scalar.as_py()
    text = scalar.cast(arrow.string()).as_py()
    return f"{text} {kind.unit}" if arrow.types.is_duration(kind) else text
