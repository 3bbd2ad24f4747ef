"""The archives that one worker writes."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from featstore.archive.appender import Appender
from featstore.archive.fetch import fetch_record
from featstore.archive.listing import list_archive
from featstore.codecs.decoding import Slice
from featstore.codecs.encoding import Encoded
from featstore.codecs.precision_watch import PrecisionWatch
from featstore.codecs.samples import EncodedSample
from featstore.codecs.spool import Spool
from featstore.errors import FeatstoreError, PrecisionWarning, StorageError, quoted
from featstore.format.keys import parse_key
from featstore.format.layout import Array
from featstore.jobs.report import Report
from featstore.storage.access import backend_of, open_source
from featstore.storage.folders import move_file
from featstore.storage.location import Location
from featstore.storage.source import Source, run_plan

DEFAULT_ARCHIVE_BYTES = 2**30
_ARCHIVE_ARRAYS = 100_000  # A writer keeps an index entry for each until it closes.


class DestinationError(BaseException):
    """Carries a failure to write past the handlers of single items, since it ends the job."""


@dataclass(frozen=True)
class Destination:
    folder: Location  # local; for a remote store, archives wait here until they are whole
    store: Location
    prefix: str  # of this run's archive names
    archive_bytes: int
    continued: Location | None = None  # a small archive of an earlier run, for worker 0 to add to

    def archives(self, worker: int) -> list[Location]:
        start = f"{self.prefix}-{worker:03d}-"
        names = sorted(name for name in os.listdir(self.folder.path) if name.startswith(start))
        continued = [self.continued] if self.continued and worker == 0 else []
        return [*continued, *map(self.folder.join, names)]

    def publish(self, archive: Location) -> None:
        if not backend_of(self.store).can_append:
            move_file(archive, self.store.join(archive.basename))

    def salvage(self, worker: int, ids: Collection[str]) -> set[str]:
        """Closes a dead worker's archives, and tells which of `ids` it had written."""
        found = set()
        for archive in self.archives(worker):
            if close_abandoned(archive):
                with closing(open_source(archive)) as source:
                    found |= {e.id for e in list_archive(source).entries() if e.id in ids}
                self.publish(archive)
        return found


def close_abandoned(archive: Location) -> bool:
    """Drops a torn tail and appends the index. An archive with no record is deleted: False."""
    with closing(Appender(archive, "a")) as appender:
        if appender.is_empty:
            os.unlink(archive.path)
            appender.abandon()
        return not appender.is_empty


class JobWriter:
    """Starts a new archive whenever a record would take the current one past its size."""

    def __init__(self, destination: Destination, worker: int) -> None:
        self.spool_folder = destination.folder.path
        self.report = Report()
        self.finished: list[Location] = []  # closed, but not yet published
        self._destination, self._worker = destination, worker
        self._archive: Appender | None = None
        self._source: Source | None = None  # the same file, for reading back
        self._continued = destination.continued if worker == 0 else None
        self._opened = 0
        self._precision = PrecisionWatch()

    def add(
        self,
        id: str,
        attrs: bytes,
        record: Encoded | Spool,
        check: Callable[[str], None] | None = None,
    ) -> None:
        """`check` gets the key. Its `StorageError` ends the job; others cost only this array."""
        with self._adding(len(attrs) + 2 * len(id), [record]) as archive:
            archive.append(id, attrs, record, check)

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
        with self._adding(cells + len(attrs) + 2 * len(id), records) as archive:
            archive.append_sample(id, attrs, sample, check)

    def fetch(self, key: str, start: int | None = None, stop: int | None = None) -> Slice:
        """Reads from the archive that is being written."""
        assert self._archive is not None
        source = self._source = self._source or open_source(self._archive.location)
        source.size = self._archive.size
        plan = fetch_record(str(source.location), source.size, parse_key(key), start, stop, None)
        return run_plan(plan, source.read)

    def watch_precision(
        self, id: str, values: Array, record: Encoded | Spool, by_column: bool = True
    ) -> None:
        if advice := self._precision.advice(values, record, by_column):
            warnings.warn(f"array {quoted(id)}: {advice}", PrecisionWarning, stacklevel=2)

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def publish(self) -> None:
        with _ending_the_job():
            while self.finished:
                self._destination.publish(self.finished.pop(0))

    def close(self) -> None:
        with _ending_the_job():
            self._finish_archive()
        self.publish()

    def abandon(self) -> None:
        self._close_source()
        if self._archive is not None:
            self._archive.abandon()

    @contextmanager
    def _adding(self, size: int, records: list[Encoded | Spool]) -> Iterator[Appender]:
        """`size` is roughly what the item takes besides its records."""
        for record in records:
            size += sum(record.sizes if isinstance(record, Spool) else map(len, record.chunks))
        with _ending_the_job():
            archive = self._archive_for(size)
            before = archive.size
            yield archive
        self.report.written += 1
        self.report.values += sum(math.prod(record.layout.shape) for record in records)
        self.report.stored_bytes += archive.size - before

    def _archive_for(self, size: int) -> Appender:
        if self._continued:
            location, self._continued = self._continued, None
            with suppress(FeatstoreError):  # A new archive serves as well.
                self._archive = Appender(location, "a")
        archive = self._archive
        if archive is not None and not archive.is_empty:
            projected = archive.size + size + 64 * (len(archive) + 2)  # with the index
            if projected > self._destination.archive_bytes or len(archive) >= _ARCHIVE_ARRAYS:
                self._finish_archive()
        if self._archive is None:
            name = f"{self._destination.prefix}-{self._worker:03d}-{self._opened:05d}.lca"
            self._archive = Appender(self._destination.folder.join(name), "x")
            self._opened += 1
        return self._archive

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()

    def _finish_archive(self) -> None:
        self._close_source()
        if self._archive is not None:
            self._archive.close()
            self._archive.check_in_place()
            if not backend_of(self._destination.store).can_append:
                self.finished.append(self._archive.location)
            self._archive = None


@contextmanager
def _ending_the_job() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise DestinationError(error) from None
