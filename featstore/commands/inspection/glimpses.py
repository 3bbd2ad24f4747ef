"""What `featstore ls` shows of a sample's field: an array's shape, or the start of a value."""

import math
from typing import Any

from featstore.commands.stored_samples import StoredField
from featstore.errors import quoted
from featstore.format.fields import FieldKind

_JSON_BYTES = 512
_SHOWN_CHARACTERS = 40
_SHOWN_BYTES = 16


def as_json(stored: StoredField) -> dict[str, Any]:
    layout, kind = stored.layout, stored.field.kind
    entry: dict[str, Any] = {"kind": kind.value}
    if kind is FieldKind.ARRAY:
        return entry | {"shape": layout.shape, "dtype": layout.dtype.name, "key": stored.key}
    if kind is FieldKind.NUMBER:
        value = stored.read().item()
        # JSON has no NaN, inf or complex numbers.
        fits = not isinstance(value, complex) and math.isfinite(value)
        return entry | {"dtype": layout.dtype.name, "value": value if fits else str(value)}
    start = _start(stored)
    return entry | {
        "bytes": layout.frames,
        "value": start if isinstance(start, str) else start.hex(),
        "shortened": layout.frames > _JSON_BYTES,
    }


def as_text(stored: StoredField) -> str:
    if stored.field.is_array:
        return f"{stored.layout.shape} {stored.layout.dtype.name}"
    if not stored.field.is_string:
        return str(stored.read())
    if isinstance(start := _start(stored), str):
        return quoted(start, _SHOWN_CHARACTERS)
    return repr(start[:_SHOWN_BYTES] + b"..." * (len(start) > _SHOWN_BYTES))


def _start(stored: StoredField) -> str | bytes:
    data = stored.read(0, _JSON_BYTES).tobytes()
    # The cut may fall inside a character.
    return data.decode(errors="ignore") if stored.field.kind is FieldKind.TEXT else data
