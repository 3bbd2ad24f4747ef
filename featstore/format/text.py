"""Encodes and decodes ids and JSON attributes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from featstore.errors import CorruptError, UnsupportedError, UsageError, quoted
from featstore.format.limits import MAX_ATTRS_BYTES, MAX_ATTRS_DEPTH, MAX_ID_BYTES

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_COMPACT = json.JSONEncoder(separators=(",", ":"))


def encode_id(id: str) -> bytes:
    if not isinstance(id, str):
        raise UnsupportedError(f"an id is text, not {type(id).__name__}. Use str(id).")
    try:
        encoded = id.encode()
    except UnicodeEncodeError:
        raise UsageError(f"the id {quoted(id)} is not valid Unicode. Choose another.") from None
    if not 1 <= len(encoded) <= MAX_ID_BYTES:
        raise UsageError(f"an id takes 1 to {MAX_ID_BYTES:,} bytes, not {len(encoded):,}.")
    return encoded


def decode_id(encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise CorruptError("an id is not UTF-8.") from None


def encode_attrs(attrs: Mapping[str, Any] | None) -> bytes:
    """Returns compact JSON, or no bytes if there are no attributes."""
    if attrs is None:
        return b""
    if not isinstance(attrs, Mapping):
        raise UnsupportedError(f"attrs is a dict, not {type(attrs).__name__}.")
    encoded = _COMPACT.encode(_plain(attrs, 1)).encode() if attrs else b""
    if len(encoded) > MAX_ATTRS_BYTES:
        raise UsageError(
            f"attrs take {len(encoded):,} bytes, over the limit of {MAX_ATTRS_BYTES:,}. "
            "Store large values as arrays."
        )
    return encoded


def decode_attrs(encoded: bytes) -> dict[str, Any]:
    if not encoded:
        return {}
    if len(encoded) > MAX_ATTRS_BYTES or _is_too_deep(encoded):
        raise CorruptError("the attributes are over the limit on size or nesting.")
    try:
        attrs = json.loads(encoded.decode())
    except ValueError:
        attrs = None
    if not isinstance(attrs, dict):
        raise CorruptError("the attributes are not a JSON object.")
    return attrs


def _plain(value: Any, depth: int) -> Any:
    """Converts a value to JSON's own types, and refuses one that JSON would change."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > MAX_ATTRS_DEPTH:
        raise UsageError(f"attrs nest deeper than the limit of {MAX_ATTRS_DEPTH}.")
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        raise UnsupportedError(f"attrs hold a {type(value).__name__}, which JSON cannot keep.")
    if not all(isinstance(name, str) for name in value):
        raise UnsupportedError("names in attrs must be text, since JSON has no other kind.")
    return {name: _plain(item, depth + 1) for name, item in value.items()}


def _is_too_deep(text: bytes) -> bool:
    """Whether JSON nests beyond the limit. This runs first, since the parser is recursive."""
    if text.count(b"[") + text.count(b"{") <= MAX_ATTRS_DEPTH:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", text).split(b'"')[::2])
    folded = np.frombuffer(outside_strings, np.uint8) | 0x20  # [ and ] become { and }
    steps = (folded == ord("{")).astype(np.int8) - (folded == ord("}"))
    return bool(np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_ATTRS_DEPTH)
