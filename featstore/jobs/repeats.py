"""Takes out the repeated ids of jobs that could not see each other's: Ray's tasks, and others."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing

from featstore.archive.hiding import hide
from featstore.archive.listing import list_archive
from featstore.archive.packs import ids_of
from featstore.errors import DuplicateIdError
from featstore.idset import IdSet
from featstore.jobs.journal import Attempt, has_journal, hash_of, read_journal
from featstore.jobs.registry import Registry, taken_error
from featstore.jobs.report import Failure, Report
from featstore.storage.access import backend_of, open_source, whole_file
from featstore.storage.location import Location


def ids_in(archive: Location) -> Iterator[str]:
    with closing(open_source(archive)) as source:
        yield from ids_of(source, list_archive(source).entries())


def check_drafts(
    archives: Iterable[Location], sources: Iterable[str], registry: Registry, report: Report
) -> None:
    """For the archives of a Ray task, before they enter the store. Corrects the task's report."""
    names = {hash_of(id): id for id in sources}
    failed = {failure.id for failure in report.failed}
    for archive in archives:
        given_by = read_journal(archive).sources_by_id() if has_journal(archive.basename) else {}
        dropped = set()
        for id in ids_in(archive):
            source = names[given_by.get(id_hash := hash_of(id), id_hash)]
            try:
                if registry.take(id, Attempt.at(source)):
                    continue
                report.skipped += 1
            except DuplicateIdError as error:
                report.failed += [Failure.of(source, error)] * (source not in failed)
                failed.add(source)
            dropped.add(id)
        if dropped:
            report.written -= len(dropped)
            report.packed = min(report.packed, report.written)
            _drop(archive, dropped)


def give_way(own: Iterable[Location], others: Iterable[Location]) -> list[Failure]:
    """Drops from a shard's own archives the ids that other archives have."""
    seen, failed = IdSet(), []
    for archive in others:
        for id in ids_in(archive):
            seen.add(id)
    for archive in own:
        if repeated := [id for id in ids_in(archive) if not seen.add(id)]:
            _drop(archive, set(repeated))
            failed += [Failure.of(id, taken_error(id)) for id in repeated]
    return failed


def _drop(archive: Location, ids: Collection[str]) -> None:
    if (backend := backend_of(archive)).can_append:
        hide(archive, lambda page: [id in ids for id in page])
        return
    with tempfile.NamedTemporaryFile() as copy, whole_file(archive) as file:
        backend.download(archive, copy)
        _drop(Location(copy.name), ids)
        copy.seek(0)
        shutil.copyfileobj(copy, file)
