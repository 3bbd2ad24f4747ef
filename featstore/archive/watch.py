"""Watches the files that a command reads. An archive may grow, as it does under a live writer."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from featstore.archive.listing import Listing, list_archive
from featstore.errors import FeatstoreError
from featstore.format.archive_index import Link
from featstore.format.blocks import crc32c, is_unstarted, resembles_header
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import (
    ChangedError,
    FileVersion,
    changes,
    raise_if_changed,
    versions_now,
)
from featstore.storage.location import Location
from featstore.storage.source import Source

_WRITE_SECONDS = 0.1
_MAX_SHORT_LIVED = 4096


class _Records(NamedTuple):
    """A summary of the ids, keys and checksums of the records in an archive's first `end` bytes."""

    end: int
    link: Link
    unindexed: int  # a checksum of the entries that no index block lists

    @classmethod
    def of(cls, listing: Listing) -> "_Records":
        checksum = 0
        for entry in listing.unindexed:
            checksum = crc32c(ascii(entry).encode(), checksum)
        return cls(listing.end, listing.link, checksum)

    @property
    def is_empty(self) -> bool:
        return self.link == Link() and not self.unindexed


class _Seen(NamedTuple):
    version: FileVersion
    records: _Records | None = None  # only for a local archive, since nothing else is appended to


class Watch:
    """A set of files to check for changes, on top of `storage.changes`.

    Add each file before reading it, and check before keeping what was read. As a context manager it
    checks on exit, even after an error, since a file that changes looks damaged.
    """

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._short_lived: list[str] = []
        self.has_grown = False  # whether a check found an archive appended to

    def add(self, locations: Iterable[Location]) -> None:
        """Starts watching files. One that cannot be opened is skipped, since a read will fail."""
        new = [location for location in locations if location.key not in self._seen]
        for version in versions_now([at for at in new if not backend_of(at).is_local]):
            if isinstance(version, FileVersion):
                self._seen[version.location.key] = _Seen(version)
        for location in (at for at in new if backend_of(at).is_local):
            with suppress(FeatstoreError), closing(open_source(location)) as source:
                self.add_open(source)

    def add_open(self, source: Source) -> int | None:
        """Starts watching an open file. For a local archive, returns how much of it is settled.

        That is the part that no writer will change: everything except a torn tail.
        """
        version, records = FileVersion.of(source), None
        is_archive = resembles_header(source.start) or is_unstarted(source.start)
        if is_archive and source.location.is_local:
            with suppress(FeatstoreError):
                records = _Records.of(listing := list_archive(source))
                records = None if records.is_empty and listing.damage else records
        self._seen[source.location.key] = _Seen(version, records)
        return records.end if records else None

    def add_versions(self, versions: Iterable[FileVersion]) -> None:
        """Starts watching the files of the array that is read next.

        Each array may have a file of its own, so earlier files are regularly checked and forgotten.
        """
        if len(self._short_lived) >= _MAX_SHORT_LIVED:
            for _, error in self._changes(self._short_lived):
                raise error
            for key in self._short_lived:
                self._seen.pop(key, None)
            self._short_lived.clear()
        for version in versions:
            location = version.location
            if location.key in self._seen:
                continue
            if location.basename.endswith(".lca") and backend_of(location).is_local:
                self.add([location])
            seen = self._seen.get(location.key)
            if seen is None or seen.records is None:
                self._seen[location.key] = _Seen(version)
                self._short_lived.append(location.key)

    def changes(self, only: Location | None = None) -> Iterator[tuple[Location, FeatstoreError]]:
        """Yields each changed file once. An archive that only grew is watched at its new size."""
        return self._changes([only.key] if only else list(self._seen))

    def _changes(self, keys: list[str]) -> Iterator[tuple[Location, FeatstoreError]]:
        versions = [self._seen[key].version for key in keys if key in self._seen]
        for version, error in changes(versions):
            seen = self._seen.pop(version.location.key)
            if isinstance(error, ChangedError) and self._was_appended_to(seen):
                self.has_grown = True
            else:
                yield version.location, error

    def check(self) -> None:
        for _, error in self.changes():
            raise error

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.check()
        elif isinstance(error, Exception):
            raise_if_changed(error, self.changes())

    def _was_appended_to(self, seen: _Seen) -> bool:
        if seen.records is None:
            return False
        # A write sets the file's time first, and its size only when it ends.
        for pause in (0, _WRITE_SECONDS):
            time.sleep(pause)
            try:
                with closing(open_source(seen.version.location)) as source:
                    if source.size != seen.version.size:
                        kept = _Records.of(list_archive(source, seen.records.end))
                        if is_longer := seen.records.is_empty or kept == seen.records:
                            self.add_open(source)
                        return is_longer
            except FeatstoreError:
                break
        return seen.records.is_empty  # A job deletes an archive that it has put nothing in.
