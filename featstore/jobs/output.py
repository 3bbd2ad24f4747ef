"""The archives that one worker writes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial

from featstore.archive.appender import Appender, NewRecord
from featstore.archive.fetch import fetch_record
from featstore.codecs.decoding import Slice
from featstore.codecs.encoding import Encoded
from featstore.codecs.precision import Loss, PrecisionWarnings
from featstore.codecs.samples import EncodedSample
from featstore.codecs.spool import Spool
from featstore.codecs.tables import EncodedPack
from featstore.errors import FeatstoreError, PrecisionWarning, StorageError
from featstore.format.fields import Fields
from featstore.format.record import parse_key
from featstore.format.row_ids import count_of, id_at, texts_of
from featstore.jobs.destination import Destination
from featstore.jobs.journal import JOURNALED_SUFFIX, Attempt, Journal, hash_of
from featstore.jobs.packs import array_values, check_written, part_of_pack, running_sizes
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, Report
from featstore.reading.read import fetch_just_written
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location
from featstore.storage.source import Source, run_plan

DEFAULT_ARCHIVE_BYTES = 2**30
_ARCHIVE_ARRAYS = 100_000  # A writer keeps an index entry for each until it closes.
_LEAST_CUT_ROWS = 256  # A pack is not cut for an archive that has room for fewer.
_ENTRY_BYTES = 64  # in an index
_OVERHEAD, _CHUNK_OVERHEAD = 256, 32  # more than describing a record, and each chunk, takes


class DestinationError(BaseException):
    """Carries a failure to write past the handlers of single items, since it ends the job."""


class JobWriter:
    """Starts a new archive whenever a record would take the current one past its size.

    Work whose ids are not known ahead brackets each source with `begin` and `end`, and calls
    `admit` before it adds an id. From the first source that needs it, archives have journals.
    """

    def __init__(self, destination: Destination, registry: Registry, worker: int) -> None:
        self.registry = registry
        self.spool_folder = destination.folder.path
        self.report = Report()
        self.finished: list[Location] = []  # closed, but not yet published
        self._destination, self._worker = destination, worker
        self._archive: Appender | None = None
        self._source: Source | None = None  # the same file, for reading back
        self._continued = destination.continued if worker == 0 else None
        self._opened = 0
        self._precision = PrecisionWarnings()
        self._needs_journal = False
        self._journal: Journal | None = None  # of the current archive
        self._attempt, self._admitted = Attempt(0, 0), 0

    def begin(self, source_id: str, is_plain: bool) -> None:
        """A plain source gives one value, under its own id."""
        self._attempt, self._admitted = Attempt.at(source_id), 0
        self._needs_journal |= not is_plain

    def admit(self, id: str, is_output: bool) -> bool:
        """False if an earlier attempt at this source has stored the id."""
        with _EndingTheJob():
            if is_output:
                self.registry.note_outputs()
                is_new = self.registry.take(id, self._attempt)
            else:
                is_new = self.registry.take_own(id, self._attempt)
            self._admitted += 1
            if not is_new:
                self._needs_journal = True
                self._current_journal().note_id(self._attempt, id)
                self.report.skipped += 1
        return is_new

    def admit_rows(self, ids: Sequence[str]) -> bool:
        """For plain sources. False if each must be admitted alone, as it must among `Output`s."""
        with _EndingTheJob():
            return not self._needs_journal and self.registry.log_own(map(hash_of, ids))

    def agree_on_fields(self, id: str, fields: Fields) -> None:
        """Ahead of writing, since the first result decides the store's."""
        with _EndingTheJob():
            self.registry.check_fields(id, fields)

    def end(self) -> None:
        """Notes that the source is finished."""
        if self._needs_journal:
            with _EndingTheJob():
                self._current_journal().note_end(self._attempt, self._admitted)
        self.report.no_output += not self._admitted

    def add(
        self,
        id: str,
        attrs: bytes,
        record: Encoded | Spool,
        check: Callable[[str], None] | None = None,
    ) -> None:
        """`check` gets the key. Its `StorageError` ends the job; others cost only this array."""
        with self._adding(id, (), len(attrs), [record]) as (archive, _):
            archive.append(id, attrs, record, check)

    def add_many(self, records: Sequence[NewRecord], check: Callable[[list[Slice]], None]) -> bool:
        """In one write and one read, whose result goes to `check`. For work with no journal.

        False if they may not all fit in the current archive. Then, as after an error, none is kept.
        """
        sizes = [
            2 * len(id) + len(attrs) + sum(map(len, chunks)) + _CHUNK_OVERHEAD * len(chunks)
            for id, attrs, (_, chunks, _) in records
        ]
        with _EndingTheJob():
            self.registry.check_fields(records[0].id, ())
            archive = self._archive_for(sum(map(len, records[0].record.chunks)))
            if not self._has_room(archive, sum(sizes) + _OVERHEAD * len(sizes), len(sizes)):
                return False
            before = archive.size
            archive.append_many(
                records, lambda keys: check(fetch_just_written(archive.location, keys))
            )
        self.report.written += len(records)
        self.report.values += sum(math.prod(new.record.layout.shape) for new in records)
        self.report.stored_bytes += archive.size - before
        return True

    def add_sample(
        self,
        id: str,
        attrs: bytes,
        sample: EncodedSample,
        check: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        """As `add`. `check` gets the key of each array field."""
        cells = sum(len(slot) for slot in sample.slots if isinstance(slot, bytes))
        records = [slot for slot in sample.slots if not isinstance(slot, bytes)]
        with self._adding(id, sample.fields, cells + len(attrs), records) as (archive, fields):
            archive.append_sample(id, attrs, sample._replace(fields=fields), check)

    def add_pack(self, fields: Fields, pack: EncodedPack, is_read_back: bool = False) -> None:
        """For work with no journal. It is cut where an archive is full. Failures are reported."""
        while count := count_of(pack.ids):
            sizes = running_sizes(pack)
            with _EndingTheJob():
                archive = self._archive_for(int(sizes[:_LEAST_CUT_ROWS][-1]))
            index = _ENTRY_BYTES * (archive.entry_count + 2)
            room = self._destination.archive_bytes - archive.size - index
            fitting = max(int(sizes.searchsorted(room, "right")), 1)
            part = pack if fitting == count else part_of_pack(pack, 0, fitting)
            try:
                self._append_pack(archive, fields, part, is_read_back)
            except FeatstoreError as error:
                self.report.failed += [Failure.of(id, error) for id in texts_of(part.ids)]
            pack = part_of_pack(pack, fitting, count)

    def fetch(self, key: str, start: int | None = None, stop: int | None = None) -> Slice:
        """Reads from the archive that is being written."""
        assert self._archive is not None
        source = self._source_of(self._archive)
        source.size = self._archive.size
        plan = fetch_record(str(source.location), source.size, parse_key(key), start, stop, None)
        return run_plan(plan, source.read)

    def warn_of_loss(self, id: str, field: str | None, loss: Loss | None) -> None:
        if message := self._precision.message(id, field, loss):
            warnings.warn(message, PrecisionWarning, stacklevel=2)

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def publish(self) -> None:
        with _EndingTheJob():
            while self.finished:
                self._destination.publish(self.finished.pop(0))

    def close(self) -> None:
        with _EndingTheJob():
            self._finish_archive()
        self.publish()

    def abandon(self) -> None:
        self._close_source()
        if self._archive is not None:
            self._archive.abandon()
        if self._journal:
            self._journal.close()

    @contextmanager
    def _adding(
        self, id: str, fields: Fields, size: int, records: list[Encoded | Spool]
    ) -> Iterator[tuple[Appender, Fields]]:
        """Gives the archive, and the fields in the store's order.

        `size` is roughly what the item takes besides its id and its records.
        """
        for record in records:
            size += sum(record.sizes if isinstance(record, Spool) else map(len, record.chunks))
        with _EndingTheJob():
            fields = self.registry.check_fields(id, fields)
            archive = self._archive_for(size + 2 * len(id))
            if self._journal:
                self._journal.note_id(self._attempt, id)
            before = archive.size
            yield archive, fields
        self.report.written += 1
        self.report.values += sum(math.prod(record.layout.shape) for record in records)
        self.report.stored_bytes += archive.size - before

    def _append_pack(
        self, archive: Appender, fields: Fields, pack: EncodedPack, is_read_back: bool
    ) -> None:
        before, count = archive.size, count_of(pack.ids)
        with _EndingTheJob():
            fields = self.registry.check_fields(id_at(pack.ids, 0), fields)
            check = partial(check_written, self._source_of(archive)) if is_read_back else None
            archive.append_packs(pack.ids, fields, [pack], check, are_new=True)
        self.report.written += count
        self.report.packed += count
        self.report.values += count * array_values(fields, [one.layout for one in pack.columns])
        self.report.stored_bytes += archive.size - before

    def _source_of(self, archive: Appender) -> Source:
        self._source = self._source or open_source(archive.location)
        return self._source

    def _current_journal(self) -> Journal:
        if self._journal is None:
            self._archive_for(0)
        assert self._journal is not None
        return self._journal

    def _archive_for(self, size: int) -> Appender:
        if self._needs_journal and self._journal is None:
            self._continued = None
            self._finish_archive()
        if self._continued:
            location, self._continued = self._continued, None
            with suppress(FeatstoreError):  # A new archive serves as well.
                self._archive = Appender(location, "a")
        archive = self._archive
        if archive is not None and not archive.is_empty and not self._has_room(archive, size, 1):
            self._finish_archive()
        if self._archive is None:
            name = f"{self._destination.prefix}-{self._worker:03d}-{self._opened:05d}"
            suffix = JOURNALED_SUFFIX if self._needs_journal else ".lca"
            location = self._destination.folder.join(name + suffix)
            self._journal = Journal(location) if self._needs_journal else None
            self._archive = Appender(location, "x")
            self._opened += 1
        return self._archive

    def _has_room(self, archive: Appender, size: int, records: int) -> bool:
        count = archive.entry_count + records
        projected = archive.size + size + _ENTRY_BYTES * (count + 1)  # with the index
        return projected <= self._destination.archive_bytes and count <= _ARCHIVE_ARRAYS

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()

    def _finish_archive(self) -> None:
        self._close_source()
        if self._journal:
            with closing(self._journal):
                self._journal.sync()
            self._journal = None
        if self._archive is not None:
            self._archive.close()
            self._archive.check_in_place()
            if not backend_of(self._destination.store).can_append:
                self.finished.append(self._archive.location)
            self._archive = None


class _EndingTheJob:
    """A class, since a generator's set-up would be a good part of a tiny item's time."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, StorageError):
            raise DestinationError(error) from None
