"""Changes the storage fields in JSON lines as text, which spares parsing them and writing them."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from featstore.sources.lhotse.manifests import Stored

_NAMES = ("type", "path", "key")
_FIELD = re.compile(r'("storage_)(type|path|key)("\s*:\s*"?)([^"\\]*)')
_STRIDE = _FIELD.groups + 1
_ESCAPED_LETTER = re.compile(r"\\u00[5-7]")  # It could hide a field's name.


def storage_hash(found: Sequence[Stored]) -> int:
    """Returns a hash of all these storage fields, in order. It is valid in this process only."""
    fields = (f"storage_{name}" for name in _NAMES)
    return hash(tuple(tuple([str(stored.fields[f]) for stored in found]) for f in fields))


class Splice:
    """JSON lines whose storage fields are replaced as text, which is faster than parsing them.

    The pattern may match something that is no array's field, or only a part of a value. So use a
    splice only if it `agrees` with the parser.
    """

    def __init__(self, text: str) -> None:
        self._has_escapes = _ESCAPED_LETTER.search(text) is not None
        self._parts = _FIELD.split(text)
        positions: dict[str, list[int]] = {name: [] for name in _NAMES}
        for at in range(2, len(self._parts), _STRIDE):
            positions[self._parts[at]].append(at + 2)
        self._types, self._paths, self._keys = positions.values()

    def agrees(self, parsed_hash: int) -> bool:
        """Returns whether the pattern found exactly the fields that have this `storage_hash`."""
        columns = self._types, self._paths, self._keys
        values = tuple(tuple(map(self._parts.__getitem__, positions)) for positions in columns)
        return not self._has_escapes and hash(values) == parsed_hash

    def put(self, number: int, kind: str, path: str, key: str) -> None:
        """Replaces the storage fields of one array. The type and the key need no escapes."""
        parts = self._parts
        parts[self._types[number]], parts[self._keys[number]] = kind, key
        parts[self._paths[number]] = _escaped(path)

    def text(self) -> str:
        return "".join(self._parts)


@lru_cache(1024)
def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
