"""Detects that a file has changed since a job or a command first looked at it."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from featstore import system
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    WrongKindError,
)
from featstore.storage.access import open_source, statuses
from featstore.storage.location import Location
from featstore.storage.source import LocalSource, Source

_TICK_NS = system.TICK_NS
_NEW_NS = 60 * 10**9
_REQUESTS_AT_ONCE = 64


class ChangedError(CorruptError):
    """A file changed while it was read, so what was read may mix two versions."""


class _Inode(NamedTuple):
    """Tells a local file from a replacement with the same size and time, as `cp -p` makes."""

    machine: str  # Another machine may have its own copy, or another inode number.
    number: int
    ctime_ns: int
    access: tuple[int, ...]  # Changing these also changes the ctime, but not the contents.

    @classmethod
    def of(cls, file: int | str, status: os.stat_result) -> "_Inode":
        """Waits out the clock tick of the last write, in which a second would leave no trace."""
        changed = system.change_time(file, status)
        if 0 <= (age := time.time_ns() - changed) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)
        access = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(system.MACHINE, status.st_ino, changed, access)

    def is_other_than(self, now: "_Inode") -> bool:
        if self.machine != now.machine:
            return False
        if self.ctime_ns != now.ctime_ns:
            return self.number != now.number or self.access == now.access
        # Two files may be created in one tick, so compare the numbers too. Do so only for a new
        # file, since some mounts renumber files that have been idle.
        return self.number != now.number and time.time_ns() - self.ctime_ns < _NEW_NS


class FileVersion(NamedTuple):
    """A file's version at one moment. It pickles, and can be checked on another machine."""

    location: Location
    size: int
    version_tag: str
    inode: _Inode | None = None

    @classmethod
    def of(cls, source: Source) -> "FileVersion":
        inode = None
        if isinstance(source, LocalSource):
            with suppress(OSError):
                file = source.fd if source.fd >= 0 else source.location.path
                inode = _Inode.of(file, os.stat(file))
        return cls(source.location, source.size, source.version_tag, inode)

    @classmethod
    def of_status(cls, location: Location, status: os.stat_result) -> "FileVersion":
        inode = _Inode.of(location.path, status)
        return cls(location, status.st_size, str(status.st_mtime_ns), inode)

    @classmethod
    def now(cls, location: Location) -> "FileVersion":
        if location.is_local:
            with suppress(OSError):  # Opening the file below reports the cause.
                return cls.of_status(location, os.stat(location.path))
        with closing(open_source(location)) as source:
            return cls.of(source)

    def check(self) -> None:
        """Raises if the file has changed. Call it after reading, and before keeping the result."""
        for _, error in changes([self]):
            raise error

    def has_same_tag(self, other: "FileVersion") -> bool:
        """Returns whether the sizes and times agree, which is all that a later job can compare."""
        return (self.size, self.version_tag) == (other.size, other.version_tag)

    def _error(self, now: "FileVersion | FeatstoreError") -> FeatstoreError | None:
        if isinstance(now, MissingFileError | WrongKindError):
            event = "was deleted"
        elif isinstance(now, FeatstoreError):
            return now
        elif not self.has_same_tag(now) or (
            self.inode and now.inode and self.inode.is_other_than(now.inode)
        ):
            event = "changed"
        else:
            return None
        return ChangedError(
            f"{self.location}: the file {event} while it was being read. Wait until nothing "
            "writes to it, then try again."
        )


def changes(versions: Iterable[FileVersion]) -> Iterator[tuple[FileVersion, FeatstoreError]]:
    """Yields each changed file with a `ChangedError`, and each unreachable one with its error."""
    listed = list(versions)
    for version, now in zip(listed, versions_now([v.location for v in listed]), strict=True):
        if error := version._error(now):
            yield version, error


def versions_now(locations: Sequence[Location]) -> Iterator[FileVersion | FeatstoreError]:
    """Yields each file's current version or its error. Remote files are asked in parallel."""
    for start in range(0, len(locations), _REQUESTS_AT_ONCE):
        page = locations[start : start + _REQUESTS_AT_ONCE]
        known: dict[str, FileVersion | FeatstoreError] = {}
        if slow := [at for at in page if not at.is_local]:
            try:
                for at, status in zip(slow, statuses(slow), strict=True):
                    known[at.key] = FileVersion(at, status.size, status.version_tag)
            except FeatstoreError as error:
                # An outage has been retried already. Any other error concerns only one of the
                # files, so each is then asked separately.
                if len(slow) == 1 or type(error) is StorageError:
                    known = {location.key: error for location in slow}
        for location in page:
            try:
                yield known.get(location.key) or FileVersion.now(location)
            except FeatstoreError as error:
                yield error


@contextmanager
def blaming_changes(versions: Iterable[FileVersion]) -> Iterator[None]:
    """If the block fails and one of these files has changed, raises `ChangedError` instead."""
    try:
        yield
    except Exception as error:
        raise_if_changed(error, changes(versions))
        raise


def raise_if_changed(error: Exception, found: Iterator[tuple[object, FeatstoreError]]) -> None:
    """Raises the first change as the true cause of an error, since a changing file looks damaged.

    After an outage it looks at no file, because each request would go through all its retries.
    """
    if type(error) in (StorageError, ChangedError):
        return
    for _, cause in found:
        if isinstance(cause, ChangedError):
            raise cause from None
