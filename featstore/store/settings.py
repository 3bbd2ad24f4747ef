"""`featstore.json`: a store's attributes, and what the job that fills it must not change."""

import json
from contextlib import closing
from typing import Any

from featstore.errors import CorruptError, MissingFileError
from featstore.format.limits import MAX_ATTRS_BYTES
from featstore.format.text import decode_attrs
from featstore.storage.files import whole_file
from featstore.storage.location import Location
from featstore.storage.source import open_source

SETTINGS_NAME = "featstore.json"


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


def write_settings(root: Location, settings: dict[str, Any]) -> None:
    with whole_file(root.join(SETTINGS_NAME)) as file:
        file.write(json.dumps(settings, indent=2).encode() + b"\n")
