"""Migrates Lhotse manifests: stores each array that they name, and then writes new manifests.

The first pass over a manifest gives each array an id, and yields the arrays as groups. The second
pass, after the job, puts the new storage fields into the manifest. Whatever one pass tells the
other is kept in a temporary SQLite database, so that memory does not grow with the manifest.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from featstore import system
from featstore.errors import FeatstoreError, UnknownIdError, UsageError, quoted
from featstore.format.layout import Layout
from featstore.format.record import FINGERPRINT, with_check
from featstore.groups import LeftOut, Scan
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays, scan_arrays
from featstore.jobs.report import ConversionReport, log, report_failure
from featstore.reading.read import fetch_slices
from featstore.sources.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Splice,
    Stored,
    named_data,
    storage_hash,
    storage_of,
)
from featstore.sources.lhotse.shar import MEMBER_TYPE, SharCuts, SharFolders
from featstore.sources.references import References
from featstore.storage.changes import ChangedError, FileVersion, blaming_changes
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME
from featstore.store.store import Store, view_of
from featstore.store.store import open as open_store

_MAX_NAME = 1000  # characters of a cut's id that go into an array's id
_MAX_KEY_BYTES = 64  # A longer storage key is hashed.
_Storages = dict[int, tuple[str, str, str]]  # the type, path and key, by position in a page


class Migration:
    """The state that a conversion's manifests share, so that each array is stored only once."""

    def __init__(self, manifests: Sequence[FileVersion], dest: Location, files: References) -> None:
        """`manifests` are those that will be written to `dest`. Any manifest may be scanned."""
        _check_names([manifest.location for manifest in manifests], dest)
        self._manifests = manifests
        self._dest, self._arrays = dest, LhotseArrays(files)
        self._database = self._arrays.database.cursor()
        self._database.executescript("""
            CREATE TABLE pages (file, number, hash, positions, ids, PRIMARY KEY (file, number));
            CREATE TABLE arrays (identity PRIMARY KEY, id) WITHOUT ROWID;
            CREATE TABLE names (id PRIMARY KEY, uses) WITHOUT ROWID;
            CREATE TABLE need_featstore (id PRIMARY KEY) WITHOUT ROWID;
        """)
        self._real_path = lru_cache(4096)(lambda path: _real_path(files.locate(path or ".")))
        self._file_hash = lru_cache(4096)(self._hash_file)
        self._reported_reasons: set[str] = set()
        self._shar = SharFolders()

    def scan(self, manifest: Location) -> Scan:
        """Yields the arrays that no earlier entry has named."""
        has_entries = has_arrays = has_shar = False
        source = self._shar.manifest(manifest)
        for number, entries in enumerate(source.pages()):
            page = list(chain.from_iterable(map(named_data, entries)))
            has_entries = True
            has_shar |= any(stored.fields["storage_type"] == "shar" for stored in page)
            has_arrays = has_arrays or any(stored.is_array_in_a_file for stored in page)
            for found in self._scan_page(manifest, number, page):
                if isinstance(found, LeftOut):
                    # Give each reason once, since one missing file may hold a million arrays.
                    if found.reason in self._reported_reasons:
                        continue
                    self._reported_reasons.add(found.reason)
                yield found
        if isinstance(source, SharCuts):
            yield from source.left_out.values()
        if not has_entries:
            log.warning("%s is empty: it lists no array.", manifest)
        elif has_shar and (isinstance(source, SharCuts) or not has_arrays):
            cause = (
                f"{manifest}: it has arrays of Lhotse Shar whose tar file is not beside it. Keep "
                "the names that Lhotse gave, as in cuts.000000.jsonl.gz and features.000000.tar."
            )
            yield LeftOut(str(manifest), cause, is_failure=True)
        elif not has_arrays:
            yield LeftOut(str(manifest), "a manifest that names no array in a file")

    def write_manifests(self, report: ConversionReport) -> None:
        """Writes the new version of each manifest whose arrays are all in the store."""
        unread = {failure.id for failure in report.failed}
        with open_store(self._dest.given, storage_options=self._dest.options) as store:
            for manifest in self._manifests:
                name = str(manifest.location)
                if name in unread:
                    continue
                try:
                    report.manifests.append(str(self._write_manifest(manifest, store)))
                except ChangedError as error:
                    report_failure(report, name, str(error))
                except UnknownIdError:
                    cause = f"{name} was not written: some of its arrays failed."
                    report_failure(report, name, cause)
        query = "SELECT count(*) FROM need_featstore"
        (report.need_featstore,) = self._database.execute(query).fetchone()

    def close(self) -> None:
        self._arrays.close()

    def _scan_page(self, manifest: Location, number: int, page: list[Stored]) -> Scan:
        """Yields the page's new arrays, and records the ids of all."""
        positions, ids = [], []
        new: dict[str, Stored] = {}
        for position, stored in enumerate(page):
            if not stored.is_array_in_a_file:
                continue  # Anything else, such as an image, goes into the new manifest as it is.
            if (kind := stored.fields["storage_type"]) in KNOWN_TYPES:
                positions.append(position)
                ids.append(self._id_of(stored, new))
            else:
                cause = f"arrays of the storage type {quoted(kind)}, which stay where they are"
                yield LeftOut(str(manifest), cause)
        row = ascii(manifest.name), number, storage_hash(page), *map(json.dumps, (positions, ids))
        self._database.execute("REPLACE INTO pages VALUES (?, ?, ?, ?, ?)", row)
        yield from scan_arrays(manifest.name, new, self._arrays)

    def _id_of(self, stored: Stored, new: dict[str, Stored]) -> str:
        """Returns an array's one id, however many entries name it. Adds a new array to `new`.

        An array is recognised by its storage type, real path, time axis and key. Its id is the
        name of the first cut that has it, with a suffix if another array has taken that.
        """
        fields, execute = stored.fields, self._database.execute
        kind, path = str(fields["storage_type"]), str(fields["storage_path"])
        key = str(fields["storage_key"]).encode(errors="surrogatepass")
        # The file comes first, so that neighbours share the database's pages.
        identity = self._file_hash(kind, path, stored.time_axis)
        identity += b"=" + key if len(key) <= _MAX_KEY_BYTES else b"#" + _hash(key)
        if row := execute("SELECT id FROM arrays WHERE identity = ?", (identity,)).fetchone():
            return str(row[0])
        name = stored.name[:_MAX_NAME].encode(errors="backslashreplace").decode() or "array"
        if not (stored.is_all_of_cut or kind == MEMBER_TYPE):  # Shar stores each cut's own frames.
            name += "#whole"
        id = name
        while not execute("INSERT OR IGNORE INTO names VALUES (?, 1)", (id,)).rowcount:
            execute("UPDATE names SET uses = uses + 1 WHERE id = ?", (name,))
            (uses,) = execute("SELECT uses FROM names WHERE id = ?", (name,)).fetchone()
            id = f"{name}#{uses}"
        execute("INSERT INTO arrays VALUES (?, ?)", (identity, id))
        new[id] = stored
        return id

    def _hash_file(self, kind: str, path: str, time_axis: int) -> bytes:
        return _hash(ascii((kind, self._real_path(path), time_axis)).encode())

    def _write_manifest(self, manifest: FileVersion, store: Store) -> Location:
        target = self._dest.join(manifest.location.basename)

        def pieces(source: Manifest) -> Iterator[str]:
            yield from self._rewritten_text(source, store)
            manifest.check()

        with blaming_changes([manifest]):
            source = self._shar.manifest(manifest.location)
            source.save(target, pieces(source))
        return target

    def _rewritten_text(self, source: Manifest, store: Store) -> Iterator[str]:
        """Yields the new manifest. JSON lines are edited as text wherever that is safe."""
        if not source.has_lines:
            pages = (
                _rewritten(entries, self._storages(source, number, store)[1])
                for number, entries in enumerate(source.pages())
            )
            yield from source.serialise(chain.from_iterable(pages))
            return
        for number, lines in enumerate(source.line_pages()):
            parsed_hash, storages = self._storages(source, number, store)
            splice = Splice("\n".join([*lines, ""]))
            if splice.agrees(parsed_hash):
                for position, storage in storages.items():
                    splice.put(position, *storage)
                yield splice.text()
            else:
                yield from source.serialise(_rewritten(list(map(json.loads, lines)), storages))

    def _storages(self, source: Manifest, number: int, store: Store) -> tuple[int, _Storages]:
        """Returns the `storage_hash` that a page had, and where its arrays are now."""
        query = "SELECT hash, positions, ids FROM pages WHERE file = ? AND number = ?"
        row = self._database.execute(query, (ascii(source.location.name), number)).fetchone()
        if row is None:
            raise UnknownIdError("The scan ended before this page.")
        positions, ids = map(json.loads, row[1:])
        storages = [storage_of(*record) for record in _find_records(store, ids)]
        needy = ((id,) for id, one in zip(ids, storages, strict=True) if one[0] == "featstore")
        self._database.executemany("INSERT OR IGNORE INTO need_featstore VALUES (?)", needy)
        return row[0], dict(zip(positions, storages, strict=True))


def _rewritten(entries: list[ManifestEntry], storages: _Storages) -> list[ManifestEntry]:
    """Changes a page's entries in place, and returns them."""
    page = list(chain.from_iterable(map(named_data, entries)))
    for position, storage in storages.items():
        fields = page[position].fields
        fields["storage_type"], fields["storage_path"], fields["storage_key"] = storage
    return entries


def _find_records(store: Store, ids: list[str]) -> list[tuple[Location, str, Layout]]:
    """Returns each array's archive, its key with the check at the end, and its layout."""
    view = view_of(store)
    # Empty slices are quickest: they check each locator against the index, and read no chunk.
    requests = replace(view.by_id(ids), starts=[0] * len(ids), stops=[0] * len(ids), lookup=None)
    with suppress(FeatstoreError):
        pieces = fetch_slices(requests)
        checks = (check for _, check in FINGERPRINT.iter_unpack(requests.fingerprints or b""))
        found = zip(requests.file_of, map(with_check, requests.keys, checks), pieces, strict=True)
        return [(requests.files[file], key, piece.layout) for file, key, piece in found]
    # Descriptors also work for 0-d arrays and for arrays that have moved, and name what failed.
    described = view.describe(ids)
    return [(path, record.checked_key, record.locator.layout) for path, record in described]


def _check_names(manifests: Sequence[Location], dest: Location) -> None:
    """Refuses manifests whose new versions would overwrite each other, or anything else."""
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


def _real_path(location: Location) -> str:
    return system.real_path(location.path) if location.is_local else location.name


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
