"""A run's archives: where they go, how a worker fills them, and saving those of a dead worker."""

import os
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from featstore import system
from featstore.archive.appender import Appender, Written
from featstore.archive.moves import ids_in
from featstore.codecs.blocks import Block
from featstore.columns import FieldValue
from featstore.encoding.encoder import Encoder
from featstore.encoding.packing import LEAST_ROWS
from featstore.encoding.read_back import read_back
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool
from featstore.errors import FeatstoreError, PrecisionWarning, UsageError, storage_error, warn
from featstore.format.fields import Fields
from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.jobs.history import (
    JOURNALED_SUFFIX,
    Attempt,
    Journal,
    has_journal,
    hash_of,
    move_archive,
    read_journal,
)
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, Report
from featstore.runs import retry_in_parts, singles
from featstore.storage.access import open_source
from featstore.storage.changes import ChangedError, blaming_changes, changes
from featstore.storage.location import Location
from featstore.storage.source import Source

ITEM_ERRORS = Exception, SystemExit  # These cost an item, and do not end the job.
DEFAULT_ARCHIVE_BYTES = 2**30
_ARCHIVE_ARRAYS = 100_000  # A writer keeps an index entry for each until it closes.
_ENTRY_BYTES = 64  # roughly, for each entry in an index


@dataclass(frozen=True)
class Destination:
    """Where a run's workers write their archives."""

    folder: Location  # local; for a remote store, archives wait here until they are whole
    store: Location
    prefix: str  # of this run's archive names
    archive_bytes: int
    continued: Location | None = None  # a small archive of an earlier run, for worker 0 to add to

    def publish(self, archive: Location) -> None:
        """Uploads a finished archive, if the store is remote."""
        if not self.store.is_local:
            move_archive(archive, self.store.join(archive.basename))

    def salvage(
        self, worker: int, ids: Collection[str], registry: Registry
    ) -> tuple[set[str], Report]:
        """Closes a dead worker's archives. Returns the sources that it finished, and a report."""
        start = f"{self.prefix}-{worker:03d}-"
        names = sorted(name for name in os.listdir(self.folder.path) if name.startswith(start))
        continued = [self.continued] if self.continued and worker == 0 else []
        sources, finished, report = {hash_of(id): id for id in ids}, set(), Report()
        for archive in filter(close_abandoned, [*continued, *map(self.folder.join, names)]):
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


def close_abandoned(archive: Location) -> bool:
    """Drops a torn tail and appends the index. Returns False if it deleted an empty archive.

    An empty archive with a journal stays, since the journal may list sources that gave nothing.
    """
    with closing(Appender(archive, "a")) as appender:
        if appender.is_empty and not has_journal(archive.basename):
            system.unlink(archive.path)
            appender.abandon()
            return False
        return True


class DestinationError(BaseException):
    """Carries a failure to write past the handlers of single items, since it ends the job."""


@dataclass
class _EndingTheJob:
    """Turns an `OSError` in a `with` block into a `DestinationError`.

    It is a class because `contextmanager` would take a good part of a tiny item's time.
    """

    folder: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError):
            raise DestinationError(storage_error(self.folder, "write to it", error)) from None


class JobWriter:
    """One worker's output. It starts a new archive whenever the current one is full.

    Work whose ids are not known ahead claims each id before it adds the item: with `admit_own`,
    or else with `admit` between a source's `begin` and `end`. From the first `begin` on, the
    archives have journals.
    """

    def __init__(self, destination: Destination, registry: Registry, worker: int) -> None:
        self.registry = registry
        self.spool_folder = destination.folder.path
        self.encoder = Encoder(is_job=True)
        self.report = Report()
        self.unpublished: list[Location] = []  # closed archives that wait for their upload
        self._destination, self._worker = destination, worker
        self._writing = _EndingTheJob(self.spool_folder)
        self._archive: Appender | None = None
        self._source: Source | None = None  # the same file, for reading back
        self._continued = destination.continued if worker == 0 else None
        self._opened = 0
        self._needs_journal = False
        self._journal: Journal | None = None  # of the current archive
        self._attempt, self._admitted = Attempt(0, 0), 0

    def admit_own(self, ids: Iterable[str]) -> bool:
        """Claims sources' own ids. Returns False if each needs `admit`, as among `Output`s."""
        with self._writing:
            return not self._needs_journal and self.registry.log_own(map(hash_of, ids))

    def begin(self, source_id: str) -> None:
        """Notes that a source with `Output`s is started."""
        self._attempt, self._admitted, self._needs_journal = Attempt.at(source_id), 0, True

    def admit(self, id: str) -> bool:
        """Claims an id. Returns False if an earlier attempt at this source has stored it."""
        with self._writing:
            is_new = self.registry.take(id, self._attempt)
            self._admitted += 1
            if not is_new:
                self._current_journal().note_id(self._attempt, id)
                self.report.skipped += 1
        return is_new

    def end(self) -> None:
        """Notes that the source is finished."""
        with self._writing:
            self._current_journal().note_end(self._attempt, self._admitted)
        self.report.no_output += not self._admitted

    def agree_on_fields(self, id: str, fields: Fields) -> Fields:
        """Returns the store's fields, in its order. The first that a job offers become those."""
        with self._writing:
            return self.registry.check_fields(id, fields)

    def add_item(
        self, id: str, attrs: bytes, fields: Fields, values: list[FieldValue], settings: Settings
    ) -> None:
        """Encodes and stores one new item, and counts it in the report. Raises if that fails."""
        with Spool(self.spool_folder) as spool:
            item = self.encoder.encode_item(id, attrs, fields, values, settings, spool)
            blocks = self._accepted([item])
            self._append(self._archive_for(item.least_size()), False, blocks)

    def add(self, group: Group, settings: Settings, least_rows: int = LEAST_ROWS) -> None:
        """Encodes and stores a group's items, and counts them in the report.

        An item that fails goes into the report, and costs no other. A conversion's blocks are read
        back before they count as stored. Fewer than `least_rows` items do not become a new pack.
        """

        def encode(part: Group) -> list[Block] | FeatstoreError:
            """Returns the blocks, or an error that all the items share, which no retry can fix."""
            least = least_rows if part is group else LEAST_ROWS
            try:
                with blaming_changes(part.versions):
                    blocks = list(self.encoder.encode(part, settings, spool, least))
                failure = next((error for _, error in changes(part.versions)), None)
            except ChangedError as error:
                failure = error
            if failure and part.item_versions:
                raise failure  # Only the items of the changed file are to fail.
            try:
                return failure or self._accepted(blocks)
            except UsageError as error:
                return error

        with Spool(self.spool_folder) as spool:
            for part, outcome in retry_in_parts(encode, group, catch=ITEM_ERRORS):
                if isinstance(outcome, BaseException):
                    self.fail(texts_of(part.ids), outcome)
                else:
                    self._store(deque(outcome), settings.is_conversion)

    def fail(self, ids: Iterable[str], error: BaseException) -> None:
        self.report.failed += [Failure.of(id, error) for id in ids]

    def publish(self) -> None:
        with self._writing:
            while self.unpublished:
                self._destination.publish(self.unpublished.pop(0))

    def close(self) -> None:
        with self._writing:
            self._finish_archive()
        self.publish()

    def abandon(self) -> None:
        self._close_companions()
        if self._archive is not None:
            self._archive.abandon()

    def _accepted(self, blocks: list[Block]) -> list[Block]:
        """Refuses blocks with other fields than the store's, and warns of what rounding took."""
        fields = self.agree_on_fields(blocks[0].first_id, blocks[0].fields)
        for block in blocks:
            for message in self.encoder.new_warnings(block):
                warn(message, PrecisionWarning)
        if fields != blocks[0].fields:  # The store lists the same fields in another order.
            return [block._replace(fields=fields) for block in blocks]
        return blocks

    def _store(self, blocks: deque[Block], verifies: bool) -> None:
        """Appends as many blocks as fit with each write. If that fails, it tries each alone."""
        while blocks:
            archive = self._archive_for(blocks[0].least_size())
            first, *rest = blocks.popleft().cut(self._room(archive))
            blocks.extendleft(rest)
            run: list[Block] = [first]
            if blocks and not first.packed_rows():  # A pack is a write's worth by itself.
                room = self._room(archive) - first.most_size()
                for _ in range(min(len(blocks), _ARCHIVE_ARRAYS - archive.entry_count - 1)):
                    if (room := room - blocks[0].most_size() - _ENTRY_BYTES) < 0:
                        break
                    run.append(blocks.popleft())
            append = partial(self._append, archive, verifies)
            for tried, error in retry_in_parts(append, run, singles):
                if error is not None:
                    self.fail(tried[0].all_ids(), error)

    def _append(self, archive: Appender, verifies: bool, blocks: list[Block]) -> None:
        def check(written: list[Written]) -> None:
            self._source = self._source or open_source(archive.location)
            self._source.size = archive.size
            read_back(self._source, written)

        before = archive.size
        with self._writing:
            if self._journal:
                for block in blocks:
                    self._journal.note_id(self._attempt, block.first_id)
            archive.append(blocks, check=check if verifies else None)
        self.report.stored_bytes += archive.size - before
        for block in blocks:
            rows = block.packed_rows()
            self.report.written += rows or 1
            self.report.packed += rows
            self.report.values += block.value_count()
            for error in block.errors:
                self.report.note_error(*error)

    def _current_journal(self) -> Journal:
        if self._journal is None:
            self._archive_for(0)
        assert self._journal is not None
        return self._journal

    def _archive_for(self, size: int) -> Appender:
        """Returns the archive for a block of about this size, which may be a new one."""
        with self._writing:
            if self._needs_journal and self._journal is None:
                self._continued = None
                self._finish_archive()
            if self._continued:
                location, self._continued = self._continued, None
                with suppress(FeatstoreError):  # A new archive will do instead.
                    self._archive = Appender(location, "a")
            archive = self._archive
            if archive is not None and not archive.is_empty and size > self._room(archive):
                self._finish_archive()
            if self._archive is None:
                name = f"{self._destination.prefix}-{self._worker:03d}-{self._opened:05d}"
                suffix = JOURNALED_SUFFIX if self._needs_journal else ".lca"
                location = self._destination.folder.join(name + suffix)
                self._journal = Journal(location) if self._needs_journal else None
                self._archive = Appender(location, "x")
                self._opened += 1
            return self._archive

    def _room(self, archive: Appender) -> int:
        """Returns the bytes that are left for one more block, after those of the index."""
        if archive.entry_count >= _ARCHIVE_ARRAYS:
            return -1
        index_bytes = _ENTRY_BYTES * (archive.entry_count + 2)
        return self._destination.archive_bytes - archive.size - index_bytes

    def _close_companions(self) -> None:
        for file in self._source, self._journal:
            if file:
                file.close()
        self._source = self._journal = None

    def _finish_archive(self) -> None:
        if self._journal:
            self._journal.sync()
        self._close_companions()
        if self._archive is not None:
            self._archive.close()
            self._archive.check_in_place()
            if not self._destination.store.is_local:
                self.unpublished.append(self._archive.location)
            self._archive = None
