"""Attributes as HDF5 can hold them, with no value changed."""

import json
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import numpy as np

from featstore.commands.export.names import MAX_HDF5_NAME
from featstore.errors import UnsupportedError

_MAX_RANK = 32
_DTYPES = {bool: ("?",), int: ("i8", "u8"), float: ("f8",)}


def hdf5_attrs(
    attrs: Mapping[str, Any], reserved: Container[str] = ()
) -> tuple[dict[str, Any], set[str]]:
    """Gives them under names that are not `reserved`, and says in which ways any were altered."""
    kept: dict[str, Any] = {}
    altered = set()
    for name, value in attrs.items():
        if not name or not _is_text(name) or name in reserved:
            altered.add("renamed_attrs")
            escaped = quote(name, errors="surrogatepass")
            name = "%" + name if escaped == name else escaped
            while name in attrs or name in kept:
                name = "%" + name
        if len(name.encode()) > MAX_HDF5_NAME:
            raise UnsupportedError("an attribute's name is too long for HDF5.")
        kept[name] = _native(value)
        if kept[name] is None:
            altered.add("json_attrs")
            kept[name] = json.dumps(value)
    return kept, altered


def _native(value: Any) -> Any:
    """None if HDF5 has no type for it. NumPy, left to choose, makes floats of `[2**63, 5]`."""
    kinds = set(map(type, _leaves(value)))
    if isinstance(value, list) and not kinds and value:
        kinds = {float}  # It holds empty lists only, which have a shape but no type.
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind is str:
        cells = np.array(value, object)
        is_regular = cells.ndim <= _MAX_RANK and set(map(type, cells.flat)) == {str}
        return value if is_regular and all(map(_is_text, _leaves(value))) else None
    for dtype in _DTYPES.get(kind, ()):
        # Older releases of NumPy would wrap a negative number around.
        if dtype != "u8" or min(_leaves(value)) >= 0:
            with suppress(OverflowError, ValueError):  # too large, or ragged
                array = np.array(value, dtype)
                return array if array.ndim <= _MAX_RANK else None
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if not isinstance(value, list):
        yield value
    elif list in map(type, value):
        for item in value:
            yield from _leaves(item)
    else:
        yield from value


def _is_text(text: str) -> bool:
    """HDF5's text is UTF-8, and ends at a NUL."""
    return "\0" not in text and text.encode(errors="replace").decode() == text
