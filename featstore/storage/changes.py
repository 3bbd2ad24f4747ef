"""Notices that a file has changed since a job first looked at it."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    WrongKindError,
)
from featstore.storage import posix
from featstore.storage.access import backend_of, open_source, statuses
from featstore.storage.location import Location
from featstore.storage.source import LocalSource, Source

_TICK_NS = 10**7  # File times advance in steps of up to this.
_NEW_NS = 60 * 10**9
_AT_ONCE = 64  # requests


class ChangedError(CorruptError):
    """What was read may belong to two versions of a file, so none of it can be kept."""


class _Inode(NamedTuple):
    """What tells a local file from another of its size and time, as `cp -p` or `rsync` leaves."""

    machine: str  # Another may have a copy of its own, or number the same file differently.
    number: int
    ctime_ns: int
    access: tuple[int, ...]  # These change the ctime too, but no byte.

    @classmethod
    def of(cls, status: os.stat_result) -> "_Inode":
        access = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(posix.MACHINE, status.st_ino, status.st_ctime_ns, access)

    def is_other_than(self, now: "_Inode") -> bool:
        if self.machine != now.machine:
            return False
        if self.ctime_ns != now.ctime_ns:
            return self.number != now.number or self.access == now.access
        # Two files may be made in one tick. But some mounts renumber a file that has lain unused.
        return self.number != now.number and time.time_ns() - self.ctime_ns < _NEW_NS


class FileVersion(NamedTuple):
    """A file as it was. It pickles, and means the same on every machine that has the file."""

    location: Location
    size: int
    stamp: str
    inode: _Inode | None = None

    @classmethod
    def of(cls, source: Source) -> "FileVersion":
        inode = None
        if isinstance(source, LocalSource):
            with suppress(OSError):
                inode = _settled(os.stat(source.fd if source.fd >= 0 else source.location.path))
        return cls(source.location, source.size, source.stamp, inode)

    @classmethod
    def of_status(cls, location: Location, status: os.stat_result) -> "FileVersion":
        return cls(location, status.st_size, str(status.st_mtime_ns), _settled(status))

    @classmethod
    def now(cls, location: Location) -> "FileVersion":
        if backend_of(location).has_paths:
            with suppress(OSError):  # Opening it names the cause.
                return cls.of_status(location, os.stat(location.path))
        with closing(open_source(location)) as source:
            return cls.of(source)

    def check(self) -> None:
        """Call it after reading, and before keeping what was read."""
        for _, error in changes([self]):
            raise error

    def has_same_stamp(self, other: "FileVersion") -> bool:
        """Whether the two look alike to a later job, which knows only sizes and times."""
        return (self.size, self.stamp) == (other.size, other.stamp)

    def _error(self, now: "FileVersion | FeatstoreError") -> FeatstoreError | None:
        if isinstance(now, MissingFileError | WrongKindError):
            event = "was deleted"
        elif isinstance(now, FeatstoreError):
            return now
        elif not self.has_same_stamp(now) or (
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
    """Those that no longer hold, with a `ChangedError`, or the error that kept us from telling."""
    listed = list(versions)
    for version, now in zip(listed, versions_now([v.location for v in listed]), strict=True):
        if error := version._error(now):
            yield version, error


def versions_now(locations: Sequence[Location]) -> Iterator[FileVersion | FeatstoreError]:
    """In order. Where requests are slow, many are made at a time."""
    for start in range(0, len(locations), _AT_ONCE):
        page = locations[start : start + _AT_ONCE]
        known: dict[str, FileVersion | FeatstoreError] = {}
        if slow := [at for at in page if not backend_of(at).has_cheap_requests]:
            try:
                for at, status in zip(slow, statuses(slow), strict=True):
                    known[at.key] = FileVersion(at, status.size, status.stamp)
            except FeatstoreError as error:
                # An outage has had its retries. Any other error belongs to one of the files.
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


def _settled(status: os.stat_result) -> _Inode:
    """A second write in the tick of the first would leave no trace, so that tick is waited out."""
    if 0 <= (age := time.time_ns() - status.st_ctime_ns) < _TICK_NS:
        time.sleep((_TICK_NS - age) / 1e9)
    return _Inode.of(status)
