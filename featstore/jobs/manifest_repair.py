"""Updates Lhotse manifests after the arrays that they name were moved, replaced or removed.

A key leads to an id through its archive's index or the record of moves, and the store tells where
that id is now. `relocate` does this for any manifest, and other commands for those in the store.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from featstore import system
from featstore.archive.listing import list_archive
from featstore.archive.moves import key_owners, store_of, was_compacted
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    UnknownIdError,
    UsageError,
    placed,
    quoted,
)
from featstore.format.blocks import resembles_header
from featstore.format.record import split_check, with_check
from featstore.jobs.report import Failure, log
from featstore.sources.files import read_lines
from featstore.sources.formats import guess_kind
from featstore.sources.lhotse.manifests import (
    ARCHIVE_TYPES,
    Manifest,
    ManifestEntry,
    Stored,
    lhotse_reads,
    name_of,
    stored_arrays,
)
from featstore.storage.access import open_source, walk
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, SETTINGS_NAME
from featstore.store.members import SUFFIX
from featstore.store.store import open as open_store
from featstore.store.store import view_of

_MAX_FAILURES = 100


class ArrayGoneError(Exception):
    """The array was removed, or no longer fits its entry, so the entry must be dropped."""


def files_meant_by(path: str, manifest: Location) -> Iterator[Path]:
    """Yields the real paths of the files, present or compacted, that a manifest's path may mean.

    Lhotse resolves a relative path from the working directory. That may have been another folder
    when the manifest was written, most likely one above the manifest.
    """
    if not (location := Location(path or ".")).is_local:
        return
    starts = Path(manifest.path).parents if manifest.is_local else ()
    for start in (Path(), *starts):
        file = Path(system.real_path(start / location.name))
        if os.path.exists(file) or was_compacted(Location(file)):
            yield file


class KeyMender:
    """Repairs the entries of one manifest. With `store`, it leaves other stores' keys alone."""

    def __init__(self, manifest: Location, store: Location | None = None) -> None:
        self._manifest = manifest
        self._store = Path(system.real_path(store.path)) if store else None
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
        """Repairs an entry, and returns the number of its arrays that have moved."""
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
        field = next((field for field in view.fields if field.name == name), None)
        if field is None:
            raise ArrayGoneError("its array was removed")
        try:
            ((location, record),) = view.describe([id], field)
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
            fields["storage_key"] = record.unchecked_key
        else:
            fields["storage_type"], fields["storage_key"] = "featstore", record.checked_key
        return True

    def _find_changed_archive(self, path: str) -> tuple[Path, Path] | None:
        """Returns the archive and its store, if any of the archive's keys is out of date."""
        for archive in files_meant_by(path, self._manifest):
            if self._store is None or archive.is_relative_to(self._store):
                if not (was_compacted(location := Location(archive)) or _has_removals(location)):
                    return None
                if store := self._store or store_of(archive):
                    return archive, store
                raise UsageError(
                    f"{archive}: no folder above it has a {INDEX_NAME}, so its store is unknown. "
                    "Run `featstore index` on the store."
                )
        return None

    def _owner(self, archive: Path, key: str) -> tuple[str, str, str]:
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
        # A key without a checksum matches any. If several archives had the key, the newest counts.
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


def _respelled(path: str, archive: Path, new: str, manifest: Location) -> str:
    """Returns the new archive's path, spelled as the manifest spelled the old one."""
    folder = os.path.dirname(path)
    for real in files_meant_by(folder, manifest):
        if Path(system.real_path(real / os.path.basename(path))) == archive:
            spelled = os.path.join(folder, os.path.relpath(new, real))
            # Removing `..` changes the meaning of a path that goes through a link.
            short = os.path.normpath(spelled)
            is_same = Path(new) in files_meant_by(short, manifest)
            return system.with_slashes(short if is_same else spelled)
    return system.with_slashes(new)


@dataclass
class RelocateReport:
    """What `relocate` changed in a manifest."""

    manifest: str
    changed: int = 0  # arrays and audio files that have a new path or key; none if any failed
    failed: list[Failure] = field(default_factory=list)  # the first hundred
    dropped: list[Failure] = field(default_factory=list)  # entries whose arrays are gone


class _KeepTheOldError(Exception):
    """Abandons the new manifest before it replaces the old one."""


def mend_manifest(
    location: Location,
    mend: Callable[[ManifestEntry], int],
    report: RelocateReport,
    is_all_or_none: bool,
) -> None:
    """Rewrites a manifest with `mend`, which edits one entry and returns its number of changes.

    If `mend` fails for an entry, that entry stays as it is, or with `is_all_or_none` the whole
    manifest.
    """
    with closing(open_source(location)) as source:
        version = FileVersion.of(source)
    manifest = Manifest(location)

    def mended() -> Iterator[ManifestEntry]:
        for entry in manifest.entries():
            try:
                report.changed += mend(entry)
            except ArrayGoneError as error:
                report.dropped.append(Failure(name_of(entry), f"{location}: {error}."))
                continue
            except FeatstoreError as error:
                if len(report.failed) < _MAX_FAILURES:
                    report.failed.append(Failure.of(name_of(entry), error))
                elif is_all_or_none:
                    break
            yield entry
        version.check()
        if report.failed and is_all_or_none:
            report.changed, report.dropped = 0, []
        if not (report.changed or report.dropped):
            raise _KeepTheOldError

    with suppress(_KeepTheOldError), blaming_changes([version]):
        manifest.save(location, manifest.serialise(mended()))


def mend_inner_manifests(store: Location) -> list[RelocateReport]:
    """Repairs the manifests in a locked store, and returns a report for each that changed."""
    reports = []
    for manifest in _manifests_in(store):
        report = RelocateReport(str(manifest))
        try:
            _check_is_inside(manifest, store)
            with closing(KeyMender(manifest, store)) as mender:
                mend_manifest(manifest, mender.mend_entry, report, is_all_or_none=False)
            problem = report.failed[0].cause if report.failed else None
        except FeatstoreError as error:
            problem, report = str(error), RelocateReport(str(manifest))
        if problem:
            advice = "Mend it with `featstore relocate`."
            log.warning("Warning: %s may still name old arrays: %s %s", manifest, problem, advice)
        if count := len(report.dropped):
            cause = "their arrays were removed or changed shape"
            log.warning("Dropped %s entries from %s, since %s.", f"{count:,}", manifest, cause)
        if report.changed or report.dropped:
            reports.append(report)
    return reports


def check_inner_manifests(store: Location, archives: list[str]) -> None:
    """Raises if a manifest may name these archives of the store, and cannot be mended."""
    for manifest in _manifests_in(store):

        @lru_cache(4096)
        def check(path: str, manifest: Location = manifest) -> None:
            if name := next((name for name in archives if f"/{path}".endswith(f"/{name}")), None):
                _check_is_inside(manifest, store)
                if not any(files_meant_by(path, manifest)):
                    raise UsageError(
                        f"{Location(path)} is no local file, so it may or may not be this store's "
                        f"{name}. If the store has moved, run `featstore relocate`."
                    )

        try:
            for entry in Manifest(manifest).entries():
                for stored in stored_arrays(entry):
                    check(str(stored.fields["storage_path"]))
        except FeatstoreError as error:
            advice = "Mend it, or move it out of the store. Nothing was compacted."
            raise placed(error, str(manifest), advice) from None


def _check_is_inside(manifest: Location, store: Location) -> None:
    if not Path(system.real_path(manifest.path)).is_relative_to(system.real_path(store.path)):
        raise UsageError("it is a link to a file outside the store, which upkeep does not change.")


def _manifests_in(store: Location) -> Iterator[Location]:
    names = (name for name in walk(store) if not name.endswith((SUFFIX, SETTINGS_NAME)))
    return filter(_may_be_manifest, map(store.join, names))


def _may_be_manifest(file: Location) -> bool:
    with suppress(FeatstoreError), closing(open_source(file)) as source:
        if guess_kind(source) == "manifest":
            return any("storage_path" in line for _, line in read_lines(file))
    return False
