"""Where a run's archives go, and what becomes of those of a worker that died."""

import os
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

from featstore.archive.appender import Appender
from featstore.jobs.history import History
from featstore.jobs.journal import copy_journal, has_journal, hash_of, read_journal
from featstore.jobs.registry import Registry
from featstore.jobs.repeats import ids_in
from featstore.jobs.report import Report
from featstore.storage.access import backend_of, move_file
from featstore.storage.location import Location


@dataclass(frozen=True)
class Destination:
    folder: Location  # local; for a remote store, archives wait here until they are whole
    store: Location
    prefix: str  # of this run's archive names
    archive_bytes: int
    history: History
    continued: Location | None = None  # a small archive of an earlier run, for worker 0 to add to
    fields_file: Location | None = None  # as a registry's

    def archives(self, worker: int) -> list[Location]:
        start = f"{self.prefix}-{worker:03d}-"
        names = sorted(name for name in os.listdir(self.folder.path) if name.startswith(start))
        continued = [self.continued] if self.continued and worker == 0 else []
        return [*continued, *map(self.folder.join, names)]

    def publish(self, archive: Location) -> None:
        if not backend_of(self.store).can_append:
            move_archive(archive, self.store.join(archive.basename))

    def salvage(
        self, worker: int, ids: Collection[str], registry: Registry
    ) -> tuple[set[str], Report]:
        """Closes a dead worker's archives. Gives which of its sources it finished, and a count."""
        sources, finished, report = {hash_of(id): id for id in ids}, set(), Report()
        for archive in filter(close_abandoned, self.archives(worker)):
            if has_journal(archive.basename):
                journal = read_journal(archive)
                given_by = journal.sources_by_id()
                for id_hash in map(hash_of, ids_in(archive)):
                    if given_by.get(id_hash) in sources:
                        registry.note_written(id_hash, given_by[id_hash])
                        report.written += 1
                for source, count in journal.finished[["source", "value"]].tolist():
                    if source in sources:
                        finished.add(sources[source])
                        report.no_output += count == 0
            else:
                written = [id for id in ids_in(archive) if id in ids]
                finished.update(written)
                report.written += len(written)
            self.publish(archive)
        return finished, report


def move_archive(archive: Location, target: Location) -> None:
    if has_journal(archive.basename):
        copy_journal(archive, target)
    move_file(archive, target)


def close_abandoned(archive: Location) -> bool:
    """Drops a torn tail and appends the index. An archive with no record is deleted: False.

    One with a journal stays, since that may list sources that gave nothing.
    """
    with closing(Appender(archive, "a")) as appender:
        if appender.is_empty and not has_journal(archive.basename):
            os.unlink(archive.path)
            appender.abandon()
            return False
        return True
