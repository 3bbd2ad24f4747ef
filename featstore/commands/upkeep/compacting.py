"""The work behind `featstore compact`."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from featstore.archive.index_chain import check_changeable
from featstore.archive.moves import record_moves
from featstore.archive.replacements import noting
from featstore.commands.upkeep.duplicates import drop_duplicates
from featstore.commands.upkeep.removing import existing_folder
from featstore.errors import BusyError, MissingFileError, UsageError, quoted
from featstore.jobs.changing import STAGING, changing, commit_index, swap
from featstore.jobs.claim import LAST_RUN, next_run
from featstore.jobs.conversion.converting import convert
from featstore.jobs.history import JOURNALED_SUFFIX, copy_journal, has_journal, journal_of
from featstore.jobs.manifest_repair import RelocateReport, check_inner_manifests
from featstore.jobs.report import Failure, log
from featstore.storage.access import exists, remove_file, remove_folder, statuses, walk
from featstore.storage.durability import is_locked
from featstore.storage.location import Location, PathLike
from featstore.storage.settings import read_settings, store_lock, write_settings
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member
from featstore.store.members import SUFFIX, Scope

_ENDING = re.compile(r"(\.c\d+(_\d+)?)?(-outputs)?\.lca$", re.IGNORECASE)


@dataclass
class CompactReport:
    """What `compact` did."""

    store: str
    # the deleted archives, whose keys no longer work
    archives: list[str] = field(default_factory=list)
    freed_bytes: int = 0
    manifests: list[str] = field(default_factory=list)  # those rewritten
    dropped: list[Failure] = field(default_factory=list)  # their entries whose arrays are gone
    failed: list[Failure] = field(default_factory=list)
    duplicates: int = 0  # ids that several archives held


def compact(store: PathLike, *, keep: str | None = None) -> CompactReport:
    """Copies what is left of each archive with removed arrays to a new one, and deletes it.

    Of an id that several archives hold, one copy is kept. If their values or their folders differ,
    `keep` must say which: "first" or "last", in the store's order.
    """
    if keep not in (None, "first", "last"):
        raise UsageError(f"keep is 'first' or 'last', not {quoted(keep)}.")
    root = existing_folder(store)
    report = CompactReport(str(root))
    mended: list[RelocateReport] = []

    def on_duplicates() -> None:
        report.duplicates = drop_duplicates(root, keep)

    with changing(root, mended, on_duplicates=on_duplicates):
        members = Catalog(Scope(root)).members()
        try:
            if old := [member for member in members if member.has_removals]:
                _compact(root, old, report)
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


def _compact(root: Location, members: list[Member], report: CompactReport) -> None:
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
        elif not _move_out(root, member, run, report):
            continue
        _delete(root, member.name, report)


def _move_out(root: Location, member: Member, run: int, report: CompactReport) -> bool:
    """Copies an archive's remaining arrays to new archives. Returns False if any copy failed."""
    name = member.name
    old, staging = root.join(name), root.join(STAGING)
    remove_folder(staging)
    if failed := convert(old.path, staging.path, jobs=0, archive_bytes=2**62).failed:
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
