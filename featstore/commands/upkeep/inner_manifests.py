"""Points the Lhotse manifests inside a store away from archives that are about to be deleted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache

from featstore.archive.listing import list_archive
from featstore.archive.packs import fetch_listed
from featstore.conversion.manifests import lhotse_reads
from featstore.errors import FeatstoreError, UnknownIdError
from featstore.external.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Stored,
    name_of,
    stored_arrays,
)
from featstore.external.signatures import guess_kind
from featstore.format.fields import Field
from featstore.format.pack import format_row_key, is_run_key
from featstore.format.row_ids import texts_of
from featstore.format.sample import parse_sample_key
from featstore.jobs.report import Failure
from featstore.reading.arrays import fetch_slice
from featstore.storage.access import open_source
from featstore.storage.folders import walk, whole_file
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME
from featstore.storage.source import run_plan
from featstore.store.members import SUFFIX
from featstore.store.store import open as open_store
from featstore.store.store import view_of

_Names = dict[str, tuple[str, Field | None]]  # the id and the field, by key


def manifests_in(root: Location) -> list[Location]:
    found = []
    for name in walk(root):
        if not name.endswith((SUFFIX, SETTINGS_NAME)):
            with suppress(FeatstoreError), closing(open_source(root.join(name))) as source:
                if guess_kind(source) == "manifest" and any(
                    map(stored_arrays, Manifest(source.location).entries())
                ):
                    found.append(root.join(name))
    return found


def repoint(manifest: Location, root: Location, archives: Sequence[str]) -> list[Failure] | None:
    """Gives the entries that it dropped, or None if it names none of the archives."""
    source, moving = Manifest(manifest), _Moving(root, archives)
    arrays = (stored for entry in source.entries() for stored in stored_arrays(entry))
    if not any(map(moving.archive_of, arrays)):
        return None
    dropped: list[Failure] = []

    def kept() -> Iterator[ManifestEntry]:
        for entry in source.entries():
            if cause := next(filter(None, map(moving.move, stored_arrays(entry))), None):
                dropped.append(Failure(name_of(entry), f"{manifest}: {cause}."))
            else:
                yield entry

    with whole_file(manifest) as file:
        source.write(file, source.serialise(kept()))
    return dropped


class _Moving:
    def __init__(self, root: Location, archives: Sequence[str]) -> None:
        self._root, self._archives = root, archives
        self._view = view_of(open_store(root.path))
        self._names = lru_cache(8)(self._names_in)
        self._archive_at = lru_cache(4096)(self._find_archive)

    def archive_of(self, stored: Stored) -> str | None:
        return self._archive_at(str(stored.fields["storage_path"]))

    def move(self, stored: Stored) -> str | None:
        """Changes its storage fields, or says why there is nothing for them to name."""
        if (archive := self.archive_of(stored)) is None:
            return None
        fields = stored.fields
        try:
            id, field = self._names(archive)[str(fields["storage_key"])]
            ((location, record),) = self._view.of_field(field).describe_all([id])
        except (KeyError, UnknownIdError):
            return "its array was removed"
        layout = record.locator.layout
        if (layout.shape if "shape" in fields else layout.shape[:2]) != stored.shape:
            was = None
            with suppress(FeatstoreError):  # Lhotse lets a manifest be a frame off.
                old = fetch_slice(self._root.join(archive), str(fields["storage_key"]), None, 0, 0)
                was = old.layout.shape
            if layout.shape != was:
                return f"its array was replaced by one of the shape {layout.shape}"
        folder = str(fields["storage_path"]).removesuffix(archive)
        fields["storage_path"] = folder + os.path.relpath(location.path, self._root.path)
        fields["storage_key"] = record.key
        if not lhotse_reads(layout):
            fields["storage_type"] = "featstore"
        return None

    def _find_archive(self, path: str) -> str | None:
        """A relative path may start from another folder than ours, so its end decides."""
        for name in self._archives:
            if f"/{path}".endswith(f"/{name}") and (
                not os.path.exists(path) or os.path.samefile(path, self._root.join(name).path)
            ):
                return name
        return None

    def _names_in(self, archive: str) -> _Names:
        names: _Names = {}
        with closing(open_source(self._root.join(archive))) as source:
            listing = list_archive(source)
            slots: dict[int, Field | None] = {field.slot: field for field in listing.fields}
            slots = slots or {0: None}
            for entry in (*listing.entries(), *listing.hidden):
                if is_run_key(entry.key):
                    pack, rows = listed = run_plan(fetch_listed(entry), source.read)
                    for row, id in zip(rows, texts_of(listed.ids), strict=True):
                        names |= {
                            format_row_key(pack.payload, row, n): (id, slots[n]) for n in slots
                        }
                elif listing.fields:
                    own = (slot for slot in parse_sample_key(entry.key).slots if not slot.is_cell)
                    names |= {slot.key: (entry.id, slots[slot.number]) for slot in own}
                else:
                    names[entry.key] = entry.id, None
        return names
