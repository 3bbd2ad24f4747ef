"""A store's `featstore.json`, with its attributes and its job's settings, and the store's lock."""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from featstore.errors import (
    CorruptError,
    MissingFileError,
    UsageError,
    placed,
    quoted,
    storage_error,
)
from featstore.format.limits import MAX_ATTRS_BYTES
from featstore.format.text import decode_attrs, encode_attrs
from featstore.storage.access import open_source, real_path, whole_file
from featstore.storage.durability import LockedFile, make_folder, wait_for_lock
from featstore.storage.location import Location

SETTINGS_NAME = "featstore.json"
INDEX_NAME = "featstore.index"
CACHE = "cache"  # the part of the settings that only a `FeatureCache` has
CACHE_TABLE = re.compile(r"\b[0-9a-f]{8}-[0-9a-f]{8}\.table$")  # the name of one of its tables
_INDENTED_BYTES = 2**16  # Indenting can make a text 130 times as long.
_holders: set[tuple[int, int, str]] = set()  # the process, thread and folder of each store lock


def read_settings(root: Location) -> dict[str, Any]:
    """Returns the contents of the store's `featstore.json`, or an empty dict if it has none."""
    location = root.join(SETTINGS_NAME)
    try:
        with closing(open_source(location)) as source:
            text = source.read(0, MAX_ATTRS_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
        settings = decode_attrs(text or b"null")
        if not all(
            isinstance(settings.get(name, {}), dict) for name in ("attrs", "sources", CACHE)
        ):
            raise CorruptError("its attrs are not a JSON object.")
    except MissingFileError:
        return {}
    except CorruptError as error:
        raise CorruptError(f"{location}: {error} Repair the file, or delete it.") from None
    return settings


def refuse_cache(root: Location, settings: Mapping[str, Any]) -> None:
    """Raises if these are the settings of a cache, which no job may change."""
    if CACHE in settings:
        raise UsageError(
            f"{root}: this is a cache, which only `FeatureCache` and `compact` change. To make a "
            "store of it, convert it to another folder."
        )


def pack_settings(root: Location, settings: dict[str, Any]) -> bytes:
    """Encodes the settings. The limits on attributes apply to the whole file, as on reading."""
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


def changes_in(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describes the differences, or returns "". A missing attribute counts as None."""
    changed = list(_differences(before, now))
    if len(changed) > 3:
        changed[3:] = [f"and {len(changed) - 3} more"]
    return "; ".join(changed)


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in {**before, **now}:
        old, new = before.get(name), now.get(name)
        if old == new or encode_attrs({"": old}) == encode_attrs({"": new}):
            continue
        inner = []
        if isinstance(old, dict) and isinstance(new, dict):
            inner = [f"{name}.{difference}" for difference in _differences(old, new)]
        yield from inner or [f"{name} was {quoted(old)} and is now {quoted(new)}"]


@contextmanager
def store_lock(store: Location) -> Iterator[None]:
    """Lets one job or writer at a time change a local store's settings or index.

    A thread that holds the lock may take it again.
    """
    holder = os.getpid(), threading.get_ident(), real_path(store)
    if holder in _holders or not store.is_local:
        yield
        return
    with closing(wait_for_lock(lambda: lock_in(store, ".store.lock", ""))):
        _holders.add(holder)
        try:
            yield
        finally:
            _holders.discard(holder)


def lock_in(store: Location, name: str, busy: str) -> LockedFile:
    """Takes the lock file with this name in the store's folder, without waiting."""
    try:
        make_folder(store.path)
        return LockedFile(store.join(name), os.O_CREAT, busy)
    except OSError as error:
        raise storage_error(str(store), "write a store there", error) from None
