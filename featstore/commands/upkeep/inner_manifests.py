"""Points the Lhotse manifests inside a store away from archives that are about to be deleted."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from featstore.archive.listing import list_archive
from featstore.archive.packs import fetch_listed
from featstore.conversion.manifests import lhotse_reads
from featstore.errors import FeatstoreError, UnknownIdError, UsageError, placed
from featstore.external.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Stored,
    name_of,
    stored_arrays,
)
from featstore.external.signatures import guess_kind
from featstore.external.text import read_lines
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


def manifests_naming(root: Location, archives: Sequence[str]) -> list[tuple[Location, set[str]]]:
    """Each manifest that names any of the archives, and which ones.

    Raises if one may name them but cannot be rewritten, since its keys would be lost.
    """
    found, archive_at = [], _finder(root, archives)
    for file in map(root.join, walk(root)):
        if file.name.endswith((SUFFIX, SETTINGS_NAME)) or not _may_be_manifest(file):
            continue
        try:
            arrays = (one for entry in Manifest(file).entries() for one in stored_arrays(entry))
            paths = (str(one.fields["storage_path"]) for one in arrays)
            if named := set(filter(None, map(archive_at, paths))):
                if os.path.islink(file.path):
                    raise UsageError("it is a link, and its target would keep the old keys.")
                found.append((file, named))
        except FeatstoreError as error:
            advice = "Mend it, or move it out of the store. Nothing was compacted."
            raise placed(error, str(file), advice) from None
    return found


def _may_be_manifest(file: Location) -> bool:
    with suppress(FeatstoreError), closing(open_source(file)) as source:
        if guess_kind(source) == "manifest":
            return any("storage_path" in line for _, line in read_lines(file))
    return False


def _finder(root: Location, archives: Sequence[str]) -> Callable[[str], str | None]:
    """Tells which of the archives a manifest's path names."""
    # A relative path may start from another folder than ours: most likely, one above the store.
    starts = [Path(), Path(root.path), *Path(root.path).parents]

    @lru_cache(4096)
    def archive_at(path: str) -> str | None:
        names = [name for name in archives if f"/{path}".endswith(f"/{name}")]
        files = [start / path for start in starts if names and os.path.exists(start / path)]
        if names and not files:
            raise UsageError(
                f"{Location(path)} is no local file, so it may or may not be this store's "
                f"{names[0]}. If the store has moved, run `featstore relocate`."
            )
        own = (n for n in names for file in files if file.samefile(root.join(n).path))
        return next(own, None)

    return archive_at


def repoint(manifest: Location, root: Location, archives: Sequence[str]) -> list[Failure]:
    """Gives the entries that it dropped."""
    source, moving = Manifest(manifest), _Moving(root, archives)
    dropped: list[Failure] = []

    def kept() -> Iterator[ManifestEntry]:
        for entry in source.entries():
            if cause := next(filter(None, map(moving.move, stored_arrays(entry))), None):
                dropped.append(Failure(name_of(entry), f"{manifest}: {cause}."))
            else:
                yield entry

    with whole_file(manifest) as file:
        os.fchmod(file.fileno(), stat.S_IMODE(os.stat(manifest.path).st_mode))
        source.write(file, source.serialise(kept()))
    return dropped


class _Moving:
    def __init__(self, root: Location, archives: Sequence[str]) -> None:
        self._root = root
        self._view = view_of(open_store(root.path))
        self._names = lru_cache(8)(self._names_in)
        self._archive_at = _finder(root, archives)

    def move(self, stored: Stored) -> str | None:
        """Changes its storage fields, or says why there is nothing for them to name."""
        fields = stored.fields
        if (archive := self._archive_at(str(fields["storage_path"]))) is None:
            return None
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
