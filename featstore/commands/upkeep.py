"""What changes a store or its manifests: `index`, `remove`, `compact` and `relocate`."""

import fnmatch
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, count
from typing import Any

import numpy as np

from featstore.archive.index_chain import among, check_changeable, hide
from featstore.archive.listing import list_archive
from featstore.archive.moves import record_moves
from featstore.archive.packs import readable_ids
from featstore.archive.replacements import noting
from featstore.errors import (
    BusyError,
    CorruptError,
    DuplicateIdError,
    MissingFileError,
    UsageError,
    quoted,
)
from featstore.feature_cache.compaction import compact_cache
from featstore.format.blocks import is_bare
from featstore.format.fields import PLAIN_FIELDS
from featstore.idset import IdSet
from featstore.jobs.changing import (
    STAGING,
    archives_holding,
    archives_to_change,
    changing,
    check_store,
    commit_index,
    index_anew,
    swap,
)
from featstore.jobs.claim import LAST_RUN, next_run
from featstore.jobs.conversion.converting import convert
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.jobs.history import JOURNALED_SUFFIX, copy_journal, has_journal, journal_of
from featstore.jobs.manifest_repair import (
    KeyMender,
    RelocateReport,
    check_inner_manifests,
    files_meant_by,
    mend_manifest,
)
from featstore.jobs.report import Failure, Report, log
from featstore.progress_bars import Advance, check_progress, progress_bar
from featstore.sources.choices import as_texts, check_text
from featstore.sources.files import close_all
from featstore.sources.lhotse.manifests import ARCHIVE_TYPES, ManifestEntry, Stored, stored_arrays
from featstore.sources.references import References
from featstore.storage.access import (
    check_writable,
    exists,
    is_folder,
    open_source,
    remove_file,
    remove_folder,
    statuses,
    walk,
)
from featstore.storage.durability import is_locked
from featstore.storage.handles import default_cache
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import CACHE, read_settings, store_lock, write_settings
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member
from featstore.store.members import SUFFIX, Scope
from featstore.store.store import Store
from featstore.types import Keep

_OPEN_ARCHIVES = 8

_ENDING = re.compile(r"(\.c\d+(_\d+)?)?(-outputs)?\.lca$", re.IGNORECASE)


@dataclass
class IndexReport:
    store: str
    arrays: int


@dataclass
class SampleIndexReport:
    store: str
    samples: int


def index(
    store: PathLike, *, accept_loss: bool = False, storage_options: Options = None
) -> IndexReport | SampleIndexReport:
    """Writes the store index, so that the store opens at once.

    A store that has lost arrays is refused, unless `accept_loss` says to go on without them.
    """
    check_writable(root := Location(store, storage_options))
    _check_is_folder(root)
    count = index_anew(root, accept_loss)
    has_fields = count and Catalog(Scope(root)).index().fields != PLAIN_FIELDS
    return SampleIndexReport(str(root), count) if has_fields else IndexReport(str(root), count)


@dataclass
class RemoveReport:
    """What `remove` did, or would do."""

    store: str
    removed: int = 0
    remaining: int = 0
    # ids that the store lacks, perhaps after an earlier run
    unknown: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)  # those that a dry run would remove


def remove(
    store: PathLike,
    ids: Iterable[str] | None = None,
    *,
    select: str | None = None,
    dry_run: bool = False,
) -> RemoveReport:
    """Hides these ids, or those that match the pattern `select`. `compact` frees their space.

    A `dry_run` changes nothing, and lists the ids in its report.
    """
    check_text("select", select)
    if (ids is None) == (select is None):
        raise UsageError("say what to remove, with either `ids` or a pattern for `select`.")
    wanted = list(dict.fromkeys(as_texts("ids", ids))) if ids is not None else []
    _check_is_folder(root := Location(store))
    if dry_run:
        check_store(root)
    with nullcontext() if dry_run else changing(root):
        catalog = Catalog(Scope(root))
        index = catalog.index()
        if select is not None:
            matches = re.compile(fnmatch.translate(select)).match
            wanted = list(filter(matches, Store(catalog, default_cache())))
        holders, is_chosen = archives_holding(catalog, wanted), among(set(wanted))
        unknown = [wanted[number] for number in np.flatnonzero(holders < 0)]
        archives = archives_to_change(catalog, holders, is_chosen)
        if dry_run:
            found = [wanted[number] for number in np.flatnonzero(holders >= 0)]
            return RemoveReport(str(root), 0, index.count, unknown, found)
        removed = sum(hide(archive, is_chosen) for archive in archives)
    return RemoveReport(str(root), removed, index.count - removed, unknown)


def _check_is_folder(root: Location) -> None:
    if not is_folder(root):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")


def _drop_duplicates(root: Location, keep: str | None) -> int:
    """Hides all copies but one of each repeated id, and returns the number of such ids.

    `keep` chooses, by the store's order, among copies that differ or are in different folders. A
    damaged copy is never chosen over one that can be read. If any id is refused, nothing changes.
    """

    @lru_cache(_OPEN_ARCHIVES)
    def opened(name: str) -> Store:
        return Store(Catalog(Scope(root, {name: root.join(name)})), default_cache())

    holders, losers = _holders(root), defaultdict[str, set[str]](set)
    for id, names in sorted(holders.items(), key=lambda item: item[1]):
        if keep is None:
            _check_is_in_one_folder(root, id, names)
        kept, kept_value = None, None
        for name in reversed(names) if keep == "last" else names:
            with suppress(CorruptError):
                value = _comparable(opened(name)[id])
                if kept is None:
                    kept, kept_value = name, value
                elif value != kept_value and keep is None:
                    raise DuplicateIdError(
                        f"the id {quoted(id)} has different values in {root.join(kept)} and "
                        f"{root.join(name)}. Run `featstore compact {root}` with --keep first or "
                        "--keep last, which go by the order of the archives' names."
                    )
        for name in set(names) - {kept or names[0]}:
            losers[name].add(id)
    for name in losers:
        check_changeable(root.join(name))
    for name, ids in losers.items():
        hide(root.join(name), among(ids))
    return len(holders)


def _check_is_in_one_folder(root: Location, id: str, names: list[str]) -> None:
    """Each folder may be a store of its own, even if it has no index or settings to show that."""
    first, *others = dict.fromkeys(str(root.join(name).parent) for name in names)
    if others:
        raise DuplicateIdError(
            f"the id {quoted(id)} is in both {first} and {others[0]}, which may be separate "
            "stores, so nothing was changed. Run the command on each folder. If they are one "
            "store, --keep first or --keep last deletes each such id from all folders but one."
        )


def _holders(root: Location) -> dict[str, list[str]]:
    """Returns the archives of each repeated id, in the store's order."""
    names, seen = [member.name for member in Scope(root).members()], IdSet()
    holders: dict[str, list[str]] = {
        id: [] for name in names for id in _ids_in(root.join(name)) if not seen.add(id)
    }
    for name in names:
        for id in filter(holders.__contains__, _ids_in(root.join(name))):
            holders[id].append(name)
    return {id: names for id, names in holders.items() if len(names) > 1}


def _ids_in(archive: Location) -> Iterator[str]:
    """Yields an archive's ids, except those with a pending removal, which are no duplicates."""
    with closing(open_source(archive)) as source:
        if not is_bare(source.start):
            listing = list_archive(source)
            listing.hide(source, listing.pending)
            yield from chain.from_iterable(readable_ids(source, listing.entries()))


def _comparable(value: Any) -> object:
    """Converts a value to a form that compares by its bytes, so that NaN equals NaN."""
    if isinstance(value, dict):
        return {name: _comparable(field) for name, field in value.items()}
    if isinstance(value, str | bytes):
        return value
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


@dataclass
class CompactReport:
    """What `compact` did."""

    store: str
    # the deleted archives, whose keys no longer work
    archives: list[str] = field(default_factory=list)
    freed_bytes: int = 0
    manifests: list[str] = field(default_factory=list)  # the manifests that were rewritten
    # the entries of those manifests whose arrays are gone
    dropped: list[Failure] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    duplicates: int = 0  # ids that several archives held


def compact(
    store: PathLike, *, keep: Keep | None = None, progress: bool | None = None
) -> CompactReport:
    """Copies what is left of each archive with removed arrays to a new one, and deletes it.

    Of an id that several archives hold, one copy is kept. If their values or their folders differ,
    `keep` must say which: "first" or "last", in the store's order. In a `FeatureCache`'s folder, it
    drops the entries that others have superseded.
    """
    if keep not in (None, "first", "last"):
        raise UsageError(f"keep is 'first' or 'last', not {quoted(keep)}.")
    check_progress(progress)
    _check_is_folder(root := Location(store))
    report = CompactReport(str(root))
    if CACHE in read_settings(root):
        size = sum(member.size for member in Scope(root).members())
        report.archives = compact_cache(root)
        report.freed_bytes = size - sum(member.size for member in Scope(root).members())
        return report
    mended: list[RelocateReport] = []

    def on_duplicates() -> None:
        report.duplicates = _drop_duplicates(root, keep)

    with changing(root, mended, on_duplicates=on_duplicates):
        members = Catalog(Scope(root)).members()
        try:
            if old := [member for member in members if member.has_removals]:
                with progress_bar(" items", sum(one.arrays for one in old), progress) as bar:
                    _compact(root, old, report, bar.update)
        finally:
            remove_folder(root.join(STAGING))
    report.freed_bytes = sum(m.size for m in members) - sum(m.size for m in Scope(root).members())
    report.manifests = [one.manifest for one in mended]
    report.dropped = [entry for one in mended for entry in one.dropped]
    if report.archives:
        log.warning(
            "Warning: keys into %s archive(s) no longer work. Manifests outside %s were not "
            "changed: mend each with `featstore relocate MANIFEST`.",
            f"{len(report.archives):,}",
            root,
        )
    return report


def _compact(
    root: Location, members: list[Member], report: CompactReport, advance: Advance
) -> None:
    for member in members:
        check_changeable(root.join(member.name))
    check_inner_manifests(root, [member.name for member in members])
    with store_lock(root):  # No later archive may get the name of one that is deleted here.
        run = next_run(root, list(walk(root, SUFFIX)))
        write_settings(root, read_settings(root) | {LAST_RUN: run})
        # Once the index lists no removed id, it finds all its ids after each move: nothing is lost.
        commit_index(root)
    for member in members:
        if not member.arrays:
            _check_has_no_writer(root, member)
            record_moves(root.join(member.name), [])
        elif not _move_out(root, member, run, report, advance):
            continue
        _delete(root, member.name, report)


def _move_out(
    root: Location, member: Member, run: int, report: CompactReport, advance: Advance
) -> bool:
    """Copies an archive's remaining arrays to new archives. Returns False if any copy failed."""
    name = member.name
    old, staging = root.join(name), root.join(STAGING)
    remove_folder(staging)
    copied = 0

    def note(so_far: Report) -> None:
        nonlocal copied
        advance(so_far.written - copied)
        copied = so_far.written

    if failed := convert(old.path, staging.path, 0, archive_bytes=2**62, progress=note).failed:
        report.failed += failed
        return False
    _check_has_no_writer(root, member)
    stem, moves = _ENDING.sub("", name), {}
    ending = JOURNALED_SUFFIX if has_journal(name) else SUFFIX
    # These sort where the old name did. Another archive with this stem may have taken the first.
    names = (root.join(f"{stem}.c{run}_{number:03d}{ending}") for number in count())
    for part in sorted(walk(staging, SUFFIX)):
        moves[staging.join(part)] = new = next(one for one in names if not exists(one))
        shutil.copymode(old.path, staging.join(part).path)
        with suppress(MissingFileError):
            if has_journal(name):
                copy_journal(old, new)
    record_moves(old, list(moves.values()))
    swap([old], lambda ids: [True] * len(ids), moves)
    return True


def _check_has_no_writer(root: Location, member: Member) -> None:
    """Raises if a writer is adding to the archive, since its arrays would be deleted too."""
    archive = root.join(member.name)
    if is_locked(archive) or statuses([archive])[0].size != member.size:
        raise BusyError(f"{archive}: a writer is adding to it. Compact once that has closed.")


def _delete(root: Location, name: str, report: CompactReport) -> None:
    with noting(archive := root.join(name), "dropped", inside=root):
        remove_file(archive)
    if has_journal(name):
        remove_file(journal_of(archive))
    report.archives.append(str(archive))


def relocate(
    manifest: PathLike,
    map_prefix: Mapping[str, str] | None = None,
    *,
    storage_options: Options = None,
) -> RelocateReport:
    """Points a Lhotse manifest at the places where its arrays are now.

    It follows arrays that were replaced or compacted, and drops the entries whose arrays were
    removed. `map_prefix` says where folders of arrays and audio have moved. If any array cannot be
    found, the manifest stays as it is.
    """
    location = Location(manifest, storage_options)
    report = RelocateReport(str(location))
    with closing(_Mover(location, map_prefix, storage_options)) as mover:
        mend_manifest(location, mover.mend_entry, report, is_all_or_none=True)
    if map_prefix and not (report.changed or report.dropped or report.failed):
        log.warning("Warning: %s has no path that starts with such a prefix.", location)
    return report


class _Mover:
    """Updates and checks the paths and keys in a manifest's entries."""

    def __init__(
        self, manifest: Location, prefixes: Mapping[str, str] | None, options: Options
    ) -> None:
        self._manifest, self._keys = manifest, KeyMender(manifest)
        self._mapped, self._plain = References(prefixes, options), References(None, options)
        self._checks_all = not prefixes  # With a prefix, other paths may be meant for a later run.
        self._arrays = LhotseArrays(self._plain)
        self._exists = lru_cache(4096)(lambda path: exists(self._plain.locate(path)))
        self._found = lru_cache(4096)(self._find)

    def close(self) -> None:
        self._keys.close()
        self._arrays.close()
        close_all()

    def mend_entry(self, entry: ManifestEntry) -> int:
        changes = 0
        for stored in stored_arrays(entry):
            is_mapped = self._map(stored.fields, "storage_path")
            is_mended = self._keys.mend(stored)
            if is_mapped and not is_mended:
                self._check_shape(stored)
            elif self._checks_all and not is_mended:
                self._check_key(stored)
            changes += is_mapped or is_mended
        for source in _audio_sources(entry):
            if self._map(source, "source"):
                self._check_exists(source["source"])
                changes += 1
        return changes

    def _map(self, fields: dict[str, Any], name: str) -> bool:
        new = self._mapped.mapped(old := str(fields[name]))
        if new != old:
            fields[name] = new
        return new != old

    def _check_exists(self, path: str) -> None:
        if not self._exists(path):
            raise MissingFileError(f"{self._plain.locate(path)}: it is not there.")

    def _check_shape(self, stored: Stored) -> None:
        """Checks the stored shape, so that another file with the same name does not pass."""
        path = stored.fields["storage_path"]
        if stored.fields["storage_type"] not in KNOWN_TYPES:
            self._check_exists(path)
            return
        shape = self._arrays.find(stored).fetch(0, 0).layout.shape if stored.shape else ()
        if stored.comparable(shape) != stored.shape:
            raise CorruptError(f"{path}: its array has the shape {shape}, not {stored.shape}.")

    def _check_key(self, stored: Stored) -> None:
        """Raises for a key into a local archive that no longer leads to its array."""
        fields = stored.fields
        if fields["storage_type"] not in ARCHIVE_TYPES or not stored.shape:
            return
        if path := self._found(str(fields["storage_path"])):
            moved = stored._replace(fields=fields | {"storage_path": path})
            self._arrays.find(moved).fetch(0, 0)

    def _find(self, path: str) -> str | None:
        """Returns the local file that a manifest's path means, or None for a URL."""
        if not self._plain.locate(path).is_local:
            return None
        return str(next(files_meant_by(path, self._manifest), path))


def _audio_sources(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("type") in ("file", "url") and "source" in node:
        yield node
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _audio_sources(inner)
