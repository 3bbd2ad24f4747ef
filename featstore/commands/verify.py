"""`verify`: checks stores, archives, manifests and files of other formats."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from featstore.archive.findings import Expected, Finding, Findings
from featstore.archive.listing import chosen_entries, count_ids, list_archive
from featstore.archive.packs import ids_of
from featstore.archive.survey import Survey
from featstore.archive.watch import Watch
from featstore.commands.verify_formats import verify_bare, verify_hdf5, verify_manifest
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StaleIndexError,
    StorageError,
    VersionError,
    collecting_warnings,
    raise_if_out_of_resources,
)
from featstore.format.archive_index import Entry
from featstore.format.blocks import is_bare, resembles_header
from featstore.format.fields import Fields, difference
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.progress_bars import Advance, progress_bar
from featstore.sources.files import close_all
from featstore.sources.formats import source_kind
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.references import References
from featstore.storage.access import matches, may_list, open_source
from featstore.storage.changes import ChangedError
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import CACHE, INDEX_NAME, read_settings
from featstore.storage.source import Source
from featstore.store.catalog import Catalog
from featstore.store.index.expected import IndexedArchive
from featstore.store.index.format import spans_of
from featstore.store.index.reader import StoreIndex
from featstore.store.losses import find_losses
from featstore.store.members import Scope, archives_in, is_store, stored_index


def verify(
    paths: PathLike | Iterable[PathLike],
    *,
    map_prefix: Mapping[str, str] | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Findings:
    """Checks archives, stores, legacy files and manifests. Damage is reported, not raised.

    A file that cannot be read counts as damaged, and so does one that changes meanwhile. A lack
    of open files or of temporary space is raised instead.
    """
    each: Any = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    locations = [Location(path, storage_options) for path in each]
    findings, watch, files = Findings(), Watch(), References(map_prefix, storage_options)
    with progress_bar("B", is_shown=progress) as bar:
        for location in (match for path in locations for match in matches(path)):
            if is_store(location):
                findings.add(_verify_store(location, bar.update, watch))
            elif _is_manifest(location):
                findings.add(_verify_manifest(location, bar.update, files))
            else:
                findings.add(_verify_file(location, bar.update, watch, Expected())[0])
    findings.damaged += _changed(watch)  # A file may have changed after it was checked.
    close_all()
    return findings


def _changed(watch: Watch, only: Location | None = None) -> list[Finding]:
    return [Finding.of(file, error) for file, error in watch.changes(only)]


def _is_manifest(location: Location) -> bool:
    with suppress(FeatstoreError), closing(open_source(location)) as source:
        return source_kind(source) == "manifest"
    return False


def _verify_manifest(location: Location, advance: Advance, files: References) -> Findings:
    findings, watch = Findings(files=1), Watch()
    watch.add([location])
    try:
        verify_manifest(location, findings, advance, files, watch)
    except ChangedError as error:
        return Findings(files=1, damaged=[Finding.of(location, error)])
    except FeatstoreError as error:
        findings.damaged.append(Finding.of(location, error))
    return Findings(files=1, damaged=changed) if (changed := _changed(watch)) else findings


def _verify_file(
    location: Location, advance: Advance, watch: Watch, expected: Expected
) -> tuple[Findings, Fields | None]:
    """Checks one file, and also returns its fields if it is an archive with intact items.

    If the file changes meanwhile, the change is the only finding.
    """
    findings, fields, settled = Findings(), None, None
    watch.has_grown = False
    try:
        with closing(open_source(location)) as source:
            findings.files, settled = 1, watch.add_open(source)
            if is_bare(source.start):
                verify_bare(source, findings, advance)
            elif not resembles_header(source.start) and is_hdf5(source):
                verify_hdf5(location, findings, watch)
            else:
                fields = _verify_archive(source, findings, advance, expected)
    except FeatstoreError as error:
        findings.damaged.append(Finding.of(location, error))
        if isinstance(error, MissingFileError):
            findings.damaged += expected.missing(str(location))
    if changed := _changed(watch, location):
        return Findings(files=1, damaged=changed), None
    if watch.has_grown and settled is not None:
        # The writer may have written over a torn tail while we read it.
        findings.damaged = [f for f in findings.damaged if (f.offset or 0) < max(settled, 1)]
        findings.torn.clear()
        findings.notes = [f"{location}: a writer is adding to it. What it added was not checked."]
    return findings, fields


def _verify_archive(
    source: Source, findings: Findings, advance: Advance, expected: Expected
) -> Fields | None:
    survey = Survey(source, findings, expected)
    for block, _ in survey.intact():
        raise_if_interrupted()
        advance(block.end - block.offset)
    findings.damaged += survey.mislisted()
    fields = survey.fields if findings.intact and not survey.has_lost_names else None
    if survey.has_lost_names:
        cause = "its fields' names are lost. `featstore recover` makes up new ones."
        findings.damaged.append(Finding.of(source.location, cause))
    if survey.removals():
        _discount_removed(source, findings)
    return fields


def _discount_removed(source: Source, findings: Findings) -> None:
    """Turns damage in removed items into notes, since no read by id can meet it."""
    listing, damaged = list_archive(source), {finding.id for finding in findings.damaged}

    def damaged_among(entries: Iterable[Entry]) -> set[str]:
        hit = chosen_entries(source, entries, lambda ids: [id in damaged for id in ids])
        return set(ids_of(source, hit)) if damaged else set()

    gone = damaged_among(listing.hidden) - damaged_among(listing.entries())
    findings.notes += [f"{one} It was removed." for one in findings.damaged if one.id in gone]
    findings.damaged = [finding for finding in findings.damaged if finding.id not in gone]
    findings.discount(count_ids(listing.hidden) - len(gone))


def _verify_store(root: Location, advance: Advance, watch: Watch) -> Findings:
    findings, index_file = Findings(), root.join(INDEX_NAME)
    index = _sound_index(root, findings)
    before = len(findings.damaged)
    try:
        is_cache, settings_error = CACHE in read_settings(root), []
    except FeatstoreError as error:
        is_cache, settings_error = False, [Finding.of(root, error)]
    try:
        all_losses = [one for one in find_losses(Scope(root)) if one.place.key != index_file.key]
    except (CorruptError, VersionError) as error:  # The archives can still be checked.
        findings.damaged.append(Finding.of(root, error))
        all_losses = []
    findings.notes += [loss.message for loss in all_losses if not loss.is_damage]
    losses = {
        one.place.key: Finding.of(one.place, one.message) for one in all_losses if one.is_damage
    }
    names = set(archives_in(root))
    if not (names or index or is_cache):
        findings.damaged.append(Finding.of(root, "there are no archives here."))
    spans = spans_of(index.members) if index else {}
    fields: dict[str, Fields] = {}
    for name in sorted({*names, *spans}):
        archive = root.join(name)
        loss, span = losses.pop(archive.key, None), spans.get(name, range(0))
        expected = IndexedArchive(index, span, loss is not None) if index else Expected()
        if name in names:
            found, own_fields = _verify_file(archive, advance, watch, expected)
            if own_fields is not None:
                fields[name] = own_fields
            if loss and found.damaged:  # The findings name its ids, and the loss adds the advice.
                found.notes.append(loss.cause)
            elif loss:
                found.damaged.append(loss)
            findings.add(found)
        elif loss:
            findings.damaged += [loss, *expected.missing(str(archive))]
    fatal = _misfits(root, fields) + settings_error
    findings.damaged += [*losses.values(), *fatal]
    if not fatal:  # Opening the store would only name the first of those again.
        _verify_by_opening(root, findings, is_cache, has_damage=len(findings.damaged) > before)
    return findings


def _verify_by_opening(root: Location, found: Findings, is_cache: bool, has_damage: bool) -> None:
    """Finds what only the store as a whole shows, such as an id that is stored twice."""
    try:
        with collecting_warnings():  # They are about damage that has already been reported.
            count = Catalog(Scope(root), is_live=may_list(root)).index().count
    except FeatstoreError as error:
        raise_if_out_of_resources(error)
        if not (has_damage and isinstance(error, CorruptError | StorageError | VersionError)):
            found.damaged.append(Finding.of(root, error))
        return
    if is_cache and (superseded := found.intact - count) > 0:
        found.discount(superseded)
        found.notes.append(f"{root}: `featstore compact` would drop {superseded:,} old entries.")


def _misfits(root: Location, fields: dict[str, Fields]) -> list[Finding]:
    """Returns a finding for each archive whose fields differ from those of most archives."""
    counts = Counter(map(frozenset, fields.values()))
    usual = max(fields, key=lambda name: counts[frozenset(fields[name])], default="")
    advice = "All archives of a store have the same fields: move it out."
    return [
        Finding.of(root.join(name), f"it {problem}. {advice}")
        for name, own in fields.items()
        if (problem := difference(own, fields[usual], usual))
    ]


def _sound_index(root: Location, findings: Findings) -> StoreIndex | None:
    """Returns the store's index if it has an intact one. A damaged one is a finding."""
    location, index = root.join(INDEX_NAME), stored_index(root, is_suspect=True)
    try:
        if index:
            index.check_all()
            return index
        open_source(location).close()
    except MissingFileError:
        return None
    except StaleIndexError:
        pass
    cause = (
        "the store index is damaged, so a lost archive may go unnoticed. Restore it, or check that "
        "all archives are here and run `featstore index`."
    )
    findings.damaged.append(Finding.of(location, cause))
    return None
