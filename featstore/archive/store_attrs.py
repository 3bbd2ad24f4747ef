"""Sets the attributes of the store that a writer's archive belongs to."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

from featstore.archive.appender import Appender
from featstore.archive.listing import list_archive
from featstore.errors import (
    BusyError,
    CorruptError,
    ExistsError,
    MissingFileError,
    UsageError,
    placed,
)
from featstore.format.text import decode_attrs, encode_attrs
from featstore.storage.access import (
    backend_of,
    check_writable,
    open_source,
    remove_folder,
    walk,
    whole_file,
)
from featstore.storage.durability import wait_for_lock
from featstore.storage.location import Location
from featstore.storage.settings import (
    SETTINGS_NAME,
    changes_in,
    pack_settings,
    read_settings,
    store_lock,
    write_settings,
)

_LEASE_SECONDS = 60.0  # A remote lock that is seen for this long is a dead writer's.
_threads: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)  # by process


class StoreAttrs:
    """A writer's `store_attrs`, which are added to the attributes that its store already has."""

    def __init__(self, archive: Location, attrs: Mapping[str, Any]) -> None:
        self._archive, self._root = archive, archive.parent
        try:
            self._attrs = decode_attrs(encode_attrs(attrs))
        except UsageError as error:
            raise placed(error, f"{archive}: store_attrs") from None
        pack_settings(self._root, {"attrs": self._attrs})  # It refuses what cannot be stored.
        self._is_postponed = False

    def open_archive(self, mode: str) -> Appender:
        """Opens the archive and sets the attributes. If either is refused, neither changes."""
        check_writable(self._root)
        if not self._attrs:
            return Appender(self._archive, mode)
        is_local = backend_of(self._root).is_local
        # Locally the lock is held until the archive exists, for the next writer to see.
        if not is_local and self._merged(mode == "w") is None:
            return Appender(self._archive, mode)
        with self._lock():
            merged = self._merged(mode == "w")
            archive = Appender(self._archive, mode)
            # A remote archive that is being replaced stays until the close, as do its attributes.
            self._is_postponed = not is_local and bool(self._changes(read_settings(self._root)))
            try:
                if merged and not self._is_postponed:
                    write_settings(self._root, merged)
            except BaseException:
                archive.close(is_clean=False)
                raise
        return archive

    def note_closed(self) -> None:
        """Writes attributes that had to wait until the archive was closed without an error."""
        if self._is_postponed:
            self._is_postponed = False
            with self._lock():
                if merged := self._merged(is_replacing=True):
                    write_settings(self._root, merged)

    def _merged(self, is_replacing: bool) -> dict[str, Any] | None:
        """Returns the settings to write, or None if the store has the attributes already."""
        settings = read_settings(self._root)
        before = settings.get("attrs", {})
        if changes := self._changes(settings):
            if self._may_describe_arrays(is_replacing):
                raise UsageError(
                    f"{self._root}: store_attrs contradict the attributes of the arrays in this "
                    f"folder: {changes}. Repeat those, or write to another folder. If they "
                    f"describe nothing, delete {SETTINGS_NAME}."
                )
        elif self._attrs.keys() <= before.keys():
            return None
        merged = settings | {"attrs": before | self._attrs}
        pack_settings(self._root, merged)
        return merged

    def _changes(self, settings: dict[str, Any]) -> str:
        before = settings.get("attrs", {})
        shared = [name for name in self._attrs if name in before]
        return changes_in({n: before[n] for n in shared}, {n: self._attrs[n] for n in shared})

    def _may_describe_arrays(self, is_replacing: bool) -> bool:
        names, own = list(walk(self._root, ".lca")), self._archive.basename
        if not backend_of(self._root).is_local:  # There, an open writer's archive is not seen.
            return not (is_replacing and names == [own])
        others = (name for name in names if not (is_replacing and name == own))
        return not all(_has_ended_empty(self._root.join(name)) for name in others)

    def _lock(self) -> AbstractContextManager[None]:
        return store_lock(self._root) if backend_of(self._root).is_local else _lease(self._root)


def _has_ended_empty(archive: Location) -> bool:
    with suppress(CorruptError), closing(open_source(archive)) as source:
        listing = list_archive(source)
        return listing.is_closed and next(listing.entries(), None) is None
    return False


@contextmanager
def _lease(root: Location) -> Iterator[None]:
    """Locks a remote store with an object that only one writer can create."""
    folder, token = root.join(".attrs-lock"), os.urandom(16)
    file = folder.join("holder")
    first_seen: dict[bytes, float] = {}

    def take() -> None:
        if _holder_of(file) is None:
            with suppress(ExistsError), whole_file(file, replace=False) as new:
                new.write(token)
        holder = _holder_of(file)
        if holder == token:
            return
        if holder is not None:
            now = time.monotonic()
            if now - first_seen.setdefault(holder, now) > _LEASE_SECONDS:
                remove_folder(folder)  # Its holder has died.
        raise BusyError(f"{root}: another writer is changing the attributes.")

    with _threads[os.getpid()]:  # Not every file system can create an object atomically.
        wait_for_lock(take)
        try:
            yield
        finally:
            remove_folder(folder)


def _holder_of(file: Location) -> bytes | None:
    with suppress(MissingFileError), closing(open_source(file)) as source:
        return source.read(0, source.size)
    return None
