"""Lhotse manifests as sources: each array once, and then the manifests with new storage fields."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain

from featstore.codecs.arrays import LHOTSE_CHUNK_FRAMES
from featstore.errors import FeatstoreError, UnknownIdError, UsageError, quoted
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Layout
from featstore.format.record import FINGERPRINT, split_check, with_check
from featstore.jobs.conversion.array_names import ArrayNames, public_path
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.jobs.report import log
from featstore.reading.read import fetch_slices
from featstore.sources.items import LeftOut, SourceItem
from featstore.sources.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Stored,
    named_data,
    stored_arrays,
)
from featstore.sources.lhotse.shar import SharCuts, SharFolders
from featstore.sources.lhotse.splicing import Splice, storage_hash
from featstore.sources.lhotse.storage import lhotse_reads
from featstore.sources.references import References
from featstore.storage.access import backend_of
from featstore.storage.changes import FileVersion, blaming_changes, versions_now
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME
from featstore.store.store import Store, view_of

_PAGE = 256


class Migration:
    def __init__(self, manifests: Sequence[Location], dest: Location, files: References) -> None:
        _check_names(manifests, dest)
        self._dest, self._arrays = dest, LhotseArrays(files)
        self._database = self._arrays.database
        self._database.executescript("""
            CREATE TABLE pages (file, number, hash, places, ids, PRIMARY KEY (file, number));
            CREATE TABLE needy (id PRIMARY KEY) WITHOUT ROWID;
        """)
        self._is_stock = lru_cache(1024)(lhotse_reads)
        self._names = ArrayNames(self._database, files)
        self._causes: set[str] = set()
        self._shar = SharFolders()

    def items(self, manifest: Location) -> Iterator[SourceItem | LeftOut]:
        """The arrays that no earlier entry named. One missing file is reported once."""
        waiting: list[tuple[SourceItem, Location]] = []  # for the versions of their URLs
        try:
            for item, unseen in self._listed(manifest):
                if isinstance(item, SourceItem) and unseen:
                    waiting.append((item, unseen))
                if waiting and (not unseen or len(waiting) == _PAGE):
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

        def pieces(source: Manifest) -> Iterator[str]:
            yield from self._rewritten(source, store)
            manifest.check()

        with suppress(UnknownIdError), blaming_changes([manifest]):
            source = self._shar.manifest(manifest.location)
            source.save(target, pieces(source))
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
        source = self._shar.manifest(manifest)
        for number, entries in enumerate(source.pages()):
            has_entries, places = True, []
            found = list(chain.from_iterable(map(named_data, entries)))
            for place, stored in enumerate(found):
                kind = stored.fields["storage_type"]
                has_shar |= kind == "shar"
                if not stored.is_array_in_a_file:  # It goes into the new manifest as it is.
                    continue
                has_arrays = True
                if kind in KNOWN_TYPES:
                    places.append(place)
                else:
                    cause = f"arrays of the storage type {quoted(kind)}, which stay where they are"
                    yield from ((new, None) for new in self._once(LeftOut(str(manifest), cause)))
            ids, named = self._names.name([found[place] for place in places])
            row = ascii(manifest.name), number, storage_hash(found), *map(json.dumps, (places, ids))
            self._database.execute("REPLACE INTO pages VALUES (?, ?, ?, ?, ?)", row)
            for id, stored in named:
                try:
                    yield self._item(id, f"{manifest.name}: {quoted(stored.name)}", stored)
                except FeatstoreError as error:
                    note = LeftOut(id, str(error), is_failure=True)
                    yield from ((new, None) for new in self._once(note))
        if isinstance(source, SharCuts):
            yield from ((note, None) for note in source.left_out.values())
        if not has_entries:
            log.warning("%s is empty: it lists no array.", manifest)
        elif has_shar and (isinstance(source, SharCuts) or not has_arrays):
            cause = (
                f"{manifest}: it has arrays of Lhotse Shar whose tar file is not beside it. Keep "
                "the names that Lhotse gave, as in cuts.000000.jsonl.gz and features.000000.tar."
            )
            yield LeftOut(str(manifest), cause, is_failure=True), None
        elif not has_arrays:
            yield LeftOut(str(manifest), "a manifest that names no array in a file"), None

    def _item(self, id: str, place: str, stored: Stored) -> tuple[SourceItem, Location | None]:
        promised, time_axis = stored.shape, stored.time_axis or None
        shape = promised if all(isinstance(size, int) and size >= 0 for size in promised) else None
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

    def _rewritten(self, source: Manifest, store: Store) -> Iterator[str]:
        if not source.has_lines:
            pages = (self._changed(page, store) for page in source.pages())
            yield from source.serialise(chain.from_iterable(pages))
            return
        query = "SELECT hash, places, ids FROM pages WHERE file = ? AND number = ?"
        for number, lines in enumerate(source.line_pages()):
            listed = self._database.execute(query, (ascii(source.location.name), number)).fetchone()
            splice = Splice("\n".join([*lines, ""]))
            if listed and splice.agrees(listed[0]):
                places, ids = map(json.loads, listed[1:])
                for place, storage in zip(places, self._storage(ids, store), strict=True):
                    splice.put(place, *storage)
                yield splice.text()
            else:
                yield from source.serialise(self._changed(list(map(json.loads, lines)), store))

    def _changed(self, page: list[ManifestEntry], store: Store) -> list[ManifestEntry]:
        found = chain.from_iterable(map(stored_arrays, page))
        known = [s for s in found if s.fields["storage_type"] in KNOWN_TYPES]
        identities = list(map(self._names.identity, known))
        ids = self._names.ids_of(identities)
        # YAML can share one mapping between entries, which an earlier page then rewrote.
        todo = [(s.fields, ids[i]) for s, i in zip(known, identities, strict=True) if i in ids]
        for (fields, _), new in zip(
            todo, self._storage([id for _, id in todo], store), strict=True
        ):
            fields["storage_type"], fields["storage_path"], fields["storage_key"] = new
        return page

    def _storage(self, ids: list[str], store: Store) -> list[tuple[str, str, str]]:
        """Each array's new type, path and key."""
        has_paths, storage, needy = backend_of(self._dest).has_paths, [], []
        for id, (path, key, layout) in zip(ids, _records(store, ids), strict=True):
            is_stock = has_paths and self._is_stock(layout)
            if is_stock:
                storage.append(("lilcom_chunky", path.name, split_check(key)[0]))
            else:
                storage.append(("featstore", path.name, key))
                needy.append(id)
        self._database.executemany("INSERT OR IGNORE INTO needy VALUES (?)", zip(needy))
        return storage


def _records(store: Store, ids: list[str]) -> list[tuple[Location, str, Layout]]:
    """Each key has its check. An empty slice tests a locator against the index, and no chunk."""
    view = view_of(store)
    requests = view.by_id(ids)._replace(starts=[0] * len(ids), stops=[0] * len(ids), lookup=None)
    # A 0-d array has no slice. Descriptors also follow arrays that moved, and name what failed.
    with suppress(FeatstoreError):
        pieces = fetch_slices(requests)
        checks = (check for _, check in FINGERPRINT.iter_unpack(requests.fingerprints or b""))
        found = zip(requests.file_of, map(with_check, requests.keys, checks), pieces, strict=True)
        return [(requests.files[file], key, piece.layout) for file, key, piece in found]
    return [(path, one.checked_key, one.locator.layout) for path, one in view.describe_all(ids)]


def _check_names(manifests: Sequence[Location], dest: Location) -> None:
    taken = {SETTINGS_NAME: "the store's settings"}
    for manifest in manifests:
        if manifest.basename in taken:
            raise UsageError(
                f"{manifest} and {taken[manifest.basename]} would have one name in {dest}. "
                "Rename one, or convert them to separate stores."
            )
        taken[manifest.basename] = str(manifest)
        if public_path(dest.join(manifest.basename)) == public_path(manifest):
            raise UsageError(f"{manifest} would be overwritten. Choose another destination.")
