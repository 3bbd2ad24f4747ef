"""Points a manifest's entry at the place where its array is now.

A key leads to an id, through its archive's index or the record of moves, and the store says where
that id is. `relocate` does this for any manifest, and upkeep for those inside the store.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from featstore.archive.listing import list_archive
from featstore.archive.moves import key_owners, store_of, was_compacted
from featstore.errors import CorruptError, UnknownIdError, UsageError, quoted
from featstore.format.blocks import resembles_header
from featstore.format.record import split_check, with_check
from featstore.sources.lhotse.manifests import ManifestEntry, Stored, stored_arrays
from featstore.sources.lhotse.storage import ARCHIVE_TYPES, lhotse_reads
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME
from featstore.store.store import open as open_store
from featstore.store.store import view_of


class ArrayGoneError(Exception):
    """The array was removed, or no longer fits its entry, so the entry must be dropped."""


def places_of(path: str, manifest: Location) -> Iterator[Path]:
    """The real paths of the files, present or compacted, that a manifest's path may mean.

    Lhotse starts a relative path from the working directory. When the manifest was written, that
    may have been another folder: most likely one above the manifest.
    """
    if not backend_of(location := Location(path or ".")).has_paths:
        return
    starts = Path(manifest.path).parents if backend_of(manifest).has_paths else ()
    for start in (Path(), *starts):
        file = Path(os.path.realpath(start / location.name))
        if os.path.exists(file) or was_compacted(Location(file)):
            yield file


class KeyMender:
    """Mends the entries of one manifest. With `store`, it leaves other stores' keys alone."""

    def __init__(self, manifest: Location, store: Location | None = None) -> None:
        self._manifest = manifest
        self._store = Path(os.path.realpath(store.path)) if store else None
        self._changed_archive = lru_cache(4096)(self._find_changed_archive)
        self._respelled = lru_cache(4096)(_respelled)
        self._view = lru_cache(64)(lambda root: view_of(open_store(root)))
        self._numbers: dict[Path, int] = {}  # of the archives whose keys are in the database
        self._database = sqlite3.connect("")  # a temporary file, which keeps memory flat
        self._database.executescript("""
            CREATE TABLE keys (archive, key, id, field, shape);
            CREATE INDEX by_key ON keys (archive, key);
        """)

    def close(self) -> None:
        self._database.close()

    def mend_entry(self, entry: ManifestEntry) -> int:
        """Returns the number of its arrays that have a new place."""
        return sum(map(self.mend, stored_arrays(entry)))

    def mend(self, stored: Stored) -> bool:
        """Updates the storage fields, and returns whether they changed."""
        fields = stored.fields
        path, key = str(fields["storage_path"]), str(fields["storage_key"])
        if fields["storage_type"] not in ARCHIVE_TYPES:
            return False
        if (changed := self._changed_archive(path)) is None:
            return False
        archive, root = changed
        id, name, old_shape = self._owner(archive, key)
        view = self._view(root)
        field = next((field for field in view.fields if field.name == (name or "")), None)
        if field is None:
            raise ArrayGoneError("its array was removed")
        try:
            ((location, record),) = view.describe_all([id], field)
        except UnknownIdError:
            raise ArrayGoneError("its array was removed") from None
        if location.path == str(archive) and split_check(record.key)[0] == split_check(key)[0]:
            return False
        layout = record.locator.layout
        # Lhotse lets a manifest be inexact, so an array of the old shape always fits its entry.
        if (
            stored.comparable(layout.shape) != stored.shape
            and json.dumps(layout.shape) != old_shape
        ):
            raise ArrayGoneError(f"its array was replaced by one of the shape {layout.shape}")
        fields["storage_path"] = self._respelled(path, archive, location.path, self._manifest)
        if fields["storage_type"] == "lilcom_chunky" and lhotse_reads(layout):
            fields["storage_key"] = record.place
        else:
            fields["storage_type"], fields["storage_key"] = "featstore", record.checked_key
        return True

    def _find_changed_archive(self, path: str) -> tuple[Path, Path] | None:
        """The archive and its store, if upkeep has made any of the archive's keys stale."""
        for archive in places_of(path, self._manifest):
            if self._store is None or archive.is_relative_to(self._store):
                if was_compacted(location := Location(archive)) or _has_removals(location):
                    return archive, self._store or _store_of(archive)
                return None
        return None

    def _owner(self, archive: Path, key: str) -> tuple[str, str | None, str]:
        if archive not in self._numbers:
            number = len(self._numbers)
            with self._database:  # A damaged record must leave none of its keys behind.
                self._database.executemany(
                    f"INSERT INTO keys VALUES ({number}, ?, ?, ?, ?)",
                    key_owners(Location(archive)),
                )
            self._numbers[archive] = number
        query = """
            SELECT id, field, shape FROM keys WHERE archive = ? AND key BETWEEN ? AND ?
            ORDER BY rowid
        """
        # A key without a check may have any. If several archives had it, the newest counts.
        place, check = split_check(key if key.isascii() else "")
        checks = (0, 2**32 - 1) if check is None else (check, check)
        wanted = self._numbers[archive], *(with_check(place, one) for one in checks)
        found = self._database.execute(query, wanted).fetchone()
        if found is None:
            raise CorruptError(
                f"{archive}: the key {quoted(key, 80)} matches none of its arrays. The archive was "
                "probably written again after the manifest."
            )
        return found  # type: ignore[no-any-return]


def _has_removals(file: Location) -> bool:
    if not os.path.isfile(file.path):
        return False
    with closing(open_source(file)) as source:
        return resembles_header(source.start) and list_archive(source).has_removals


def _store_of(archive: Path) -> Path:
    if store := store_of(archive):
        return store
    raise UsageError(
        f"{archive}: no folder above it has a {INDEX_NAME}, so its store is unknown. Run "
        "`featstore index` on the store."
    )


def _respelled(path: str, archive: Path, new: str, manifest: Location) -> str:
    """The new archive's path, spelled as the manifest spelled the old one."""
    folder = os.path.dirname(path)
    for real in places_of(folder, manifest):
        if Path(os.path.realpath(real / os.path.basename(path))) == archive:
            spelled = os.path.join(folder, os.path.relpath(new, real))
            # Removing `..` changes the meaning of a path that goes through a link.
            short = os.path.normpath(spelled)
            return short if Path(new) in places_of(short, manifest) else spelled
    return new
