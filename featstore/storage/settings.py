"""`featstore.json`: a store's attributes, and what the job that fills it must not change."""

import json
from contextlib import closing
from typing import Any

from featstore.errors import CorruptError, MissingFileError, UsageError, placed
from featstore.format.limits import MAX_ATTRS_BYTES
from featstore.format.text import decode_attrs, encode_attrs
from featstore.storage.access import open_source
from featstore.storage.folders import whole_file
from featstore.storage.location import Location

SETTINGS_NAME = "featstore.json"
_INDENTED_BYTES = 2**16  # Indenting can make a text 130 times as long.


def read_settings(root: Location) -> dict[str, Any]:
    location = root.join(SETTINGS_NAME)
    try:
        with closing(open_source(location)) as source:
            text = source.read(0, MAX_ATTRS_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
        settings = decode_attrs(text or b"null")
        if not all(isinstance(settings.get(name, {}), dict) for name in ("attrs", "sources")):
            raise CorruptError("its attrs are not a JSON object.")
    except MissingFileError:
        return {}
    except CorruptError as error:
        raise CorruptError(f"{location}: {error} Repair the file, or delete it.") from None
    return settings


def pack_settings(root: Location, settings: dict[str, Any]) -> bytes:
    """Refuses what `read_settings` would: the limits of attributes hold for the file as a whole."""
    try:
        text = encode_attrs(settings)
    except UsageError as error:
        raise placed(
            error,
            f"{root}: {SETTINGS_NAME} cannot hold these settings",
            "The job's own settings count too, and add one level.",
        ) from None
    if len(text) > _INDENTED_BYTES:
        return text
    return json.dumps(decode_attrs(text), indent=2).encode() + b"\n"


def write_settings(root: Location, settings: dict[str, Any]) -> None:
    text = pack_settings(root, settings)
    with whole_file(root.join(SETTINGS_NAME)) as file:
        file.write(text)
