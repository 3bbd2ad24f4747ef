"""Lhotse manifests as sources: each array once, and then the manifests with new storage fields."""

import hashlib
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from featstore.codecs.encoding import LHOTSE_CHUNK_FRAMES
from featstore.codecs.lilcom import fallback
from featstore.codecs.lilcom.codec import LILCOM
from featstore.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.errors import FeatstoreError, UnknownIdError, UsageError, quoted
from featstore.external.foreign import cannot_read
from featstore.external.items import LeftOut, SourceItem
from featstore.external.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Stored,
    named_data,
    stored_arrays,
)
from featstore.external.references import References
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Arithmetic, Layout
from featstore.jobs.report import log
from featstore.runs import bounded_runs
from featstore.storage.access import backend_of
from featstore.storage.changes import FileVersion, blaming_changes, versions_now
from featstore.storage.folders import whole_file
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME
from featstore.store.store import Store, view_of

_PAGE, _PAGE_BYTES = 256, 2**20
_MAX_NAME = 1000


class Migration:
    def __init__(self, manifests: Sequence[Location], dest: Location, files: References) -> None:
        _check_names(manifests, dest)
        self._dest, self._arrays = dest, LhotseArrays(files)
        self._database = self._arrays.database
        self._database.executescript("""
            CREATE TABLE arrays (identity PRIMARY KEY, id) WITHOUT ROWID;
            CREATE TABLE names (id PRIMARY KEY, uses) WITHOUT ROWID;
            CREATE TABLE needy (identity PRIMARY KEY) WITHOUT ROWID;
        """)
        self._causes: set[str] = set()
        self._real_path = lru_cache(4096)(lambda path: _real_path(files.locate(path or ".")))

    def items(self, manifest: Location) -> Iterator[SourceItem | LeftOut]:
        """The arrays that no earlier entry named. One missing file is reported once."""
        waiting: list[tuple[SourceItem, Location]] = []  # for the versions of their URLs
        try:
            for item, unseen in self._listed(manifest):
                if isinstance(item, SourceItem) and unseen:
                    waiting.append((item, unseen))
                if not unseen or len(waiting) == _PAGE:
                    yield from self._with_versions(waiting)
                if not unseen:
                    yield item
        except FeatstoreError:
            yield from self._with_versions(waiting)
            raise
        yield from self._with_versions(waiting)

    def rewrite(self, manifest: FileVersion, store: Store) -> Location | None:
        """Writes the new manifest, unless the store lacks one of its arrays."""
        target = self._dest.join(manifest.location.basename)
        with suppress(UnknownIdError), blaming_changes([manifest]):
            source = Manifest(manifest.location)
            with whole_file(target) as file:
                source.write(file, self._rewritten(source.entries(), store))
                manifest.check()
            return target
        return None

    def count_needing_featstore(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM needy").fetchone()[0])

    def close(self) -> None:
        self._arrays.close()

    def _once(self, note: LeftOut) -> Iterator[LeftOut]:
        if note.reason not in self._causes:
            self._causes.add(note.reason)
            yield note

    def _listed(self, manifest: Location) -> Iterator[tuple[SourceItem | LeftOut, Location | None]]:
        has_entries = has_arrays = has_shar = False
        for entry in Manifest(manifest).entries():
            has_entries = True
            for stored in named_data(entry):
                kind, note = stored.fields["storage_type"], None
                has_shar |= kind == "shar"
                if not stored.is_array_in_a_file:  # It goes into the new manifest as it is.
                    continue
                has_arrays = True
                if kind not in KNOWN_TYPES:
                    cause = f"arrays of the storage type {quoted(kind)}, which stay where they are"
                    note = LeftOut(str(manifest), cause)
                elif id := self._name(stored):
                    try:
                        yield self._item(id, f"{manifest}: {quoted(stored.name)}", stored)
                    except FeatstoreError as error:
                        note = LeftOut(id, str(error), is_failure=True)
                if note:
                    yield from ((new, None) for new in self._once(note))
        if not has_entries:
            log.warning("%s is empty: it lists no array.", manifest)
        elif has_shar and not has_arrays:
            cause = cannot_read(
                manifest, "a manifest of Lhotse Shar, whose arrays are in tar files"
            )
            yield LeftOut(str(manifest), cause, is_failure=True), None
        elif not has_arrays:
            yield LeftOut(str(manifest), "a manifest that names no array in a file"), None

    def _item(self, id: str, place: str, stored: Stored) -> tuple[SourceItem, Location | None]:
        is_sound = all(isinstance(size, int) and size >= 0 for size in stored.shape)
        shape, time_axis = stored.shape if is_sound else None, stored.time_axis or None
        fetch, versions, unseen = self._arrays.origin(stored)
        item = SourceItem(
            id, place, fetch, shape, FLOAT32, None, time_axis, LHOTSE_CHUNK_FRAMES, None, versions
        )
        return item, unseen

    def _with_versions(
        self, waiting: list[tuple[SourceItem, Location]]
    ) -> Iterator[SourceItem | LeftOut]:
        """Empties the list."""
        for (item, _), now in zip(waiting, versions_now([at for _, at in waiting]), strict=True):
            if isinstance(now, FeatstoreError):
                yield LeftOut(item.id, str(now), is_failure=True)
            else:
                yield item._replace(versions=(now,))
        waiting.clear()

    def _identity(self, stored: Stored) -> bytes:
        """Two spellings of one path name one array."""
        kind, path, key = (str(stored.fields[f"storage_{n}"]) for n in ("type", "path", "key"))
        text = ascii((kind, self._real_path(path), key, stored.time_axis))
        return hashlib.blake2b(text.encode(), digest_size=16).digest()

    def _name(self, stored: Stored) -> str | None:
        """A new array's id: its name, with a suffix if that is taken. None for one seen before."""
        identity, execute = self._identity(stored), self._database.execute
        if execute("SELECT 1 FROM arrays WHERE identity = ?", (identity,)).fetchone():
            return None
        id = name = stored.name[:_MAX_NAME].encode(errors="backslashreplace").decode()
        while not execute("INSERT OR IGNORE INTO names VALUES (?, 1)", (id,)).rowcount:
            execute("UPDATE names SET uses = uses + 1 WHERE id = ?", (name,))
            id = f"{name}#{execute('SELECT uses FROM names WHERE id = ?', (name,)).fetchone()[0]}"
        execute("INSERT INTO arrays VALUES (?, ?)", (identity, id))
        return id

    def _rewritten(self, entries: Iterator[ManifestEntry], store: Store) -> Iterator[ManifestEntry]:
        execute = self._database.execute
        # An entry may carry audio or arrays inline.
        for page in bounded_runs(entries, lambda e: len(pickle.dumps(e)), _PAGE, _PAGE_BYTES):
            found = (stored for entry in page for stored in stored_arrays(entry))
            known = [s for s in found if s.fields["storage_type"] in KNOWN_TYPES]
            identities = list(map(self._identity, known))
            query = "SELECT id FROM arrays WHERE identity = ?"
            # YAML can share one mapping between entries, which an earlier page then rewrote.
            rows = [execute(query, (identity,)).fetchone() for identity in identities]
            todo = [
                (s, i, row[0]) for s, i, row in zip(known, identities, rows, strict=True) if row
            ]
            records = view_of(store).describe_all([id for _, _, id in todo])
            for (stored, identity, _), (path, record) in zip(todo, records, strict=True):
                is_stock = backend_of(self._dest).has_paths and lhotse_reads(record.locator.layout)
                if not is_stock:
                    execute("INSERT OR IGNORE INTO needy VALUES (?)", (identity,))
                stored.fields["storage_type"] = "lilcom_chunky" if is_stock else "featstore"
                stored.fields["storage_path"], stored.fields["storage_key"] = str(path), record.key
            yield from page


def lhotse_reads(layout: Layout) -> bool:
    """Whether Lhotse's own reader, on this kind of processor, is right for every slice."""
    return (
        layout.codec == LILCOM
        and layout.time_axis == 0
        and layout.frames_in(0) == min(layout.frames, LHOTSE_CHUNK_FRAMES)
        and layout.arithmetic in (Arithmetic.EXACT, fallback.arithmetic())
    )


def _real_path(location: Location) -> str:
    return os.path.realpath(location.path) if backend_of(location).has_paths else location.name


def _check_names(manifests: Sequence[Location], dest: Location) -> None:
    taken = {SETTINGS_NAME: "the store's settings"}
    for manifest in manifests:
        if manifest.basename in taken:
            raise UsageError(
                f"{manifest} and {taken[manifest.basename]} would have one name in {dest}. "
                "Rename one, or convert them to separate stores."
            )
        taken[manifest.basename] = str(manifest)
        if _real_path(dest.join(manifest.basename)) == _real_path(manifest):
            raise UsageError(f"{manifest} would be overwritten. Choose another destination.")
