"""Compares a run's sources with the store: which are new or changed, and which ids have none."""

import math
import os
import pickle
import struct
import tempfile
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any

import numpy as np

from featstore import system
from featstore.errors import MissingFileError, storage_error
from featstore.jobs.history import History, hash_of, read_whole
from featstore.jobs.report import Failure, Report
from featstore.jobs.worker import Item, Unread, Work
from featstore.runs import PAGE_BYTES
from featstore.storage.access import remove_file, walk, whole_file
from featstore.storage.durability import LockedFile, is_locked, make_folder
from featstore.storage.location import Location
from featstore.storage.settings import store_lock

CHANGED = (
    "its source has changed since it was stored, and the old value was kept. To compute it again, "
    "pass sync=True (--sync)."
)
_NAMED_ORPHANS = 5
_HEAD = struct.Struct("<QQ")  # the marker plus the number of digests, and the source's hash
_MARKER = 0xF5_56_45_52_53_4E_0A_00
_MOST_FILES = 8  # More are merged, unless a job is writing one.
_UPLOAD_SECONDS = 30


class VersionLog:
    """A store's log of the version that each source had when it was computed (spec/cache.md).

    A job's parent process writes a file of its own, and notes each source before a worker gets it.
    So a stored value always has its version, and that of a source without a value means nothing.
    Sources are known by the hash of their ids. `get` sees the log as it was when it was opened.
    """

    def __init__(self, store: Location) -> None:
        self._store, self._folder = store, store.join(".versions")
        self._file: LockedFile | None = None
        self._size, self._unsent, self._sent_at = 0, bytearray(), time.monotonic()
        with store_lock(store):
            files = self._files()
            self._data = b"".join(read_whole(file, multiple_of=8) for file in files)
            words = np.frombuffer(self._data, "<u8")
            starts = np.flatnonzero(words[:-1] >> np.uint64(8) == np.uint64(_MARKER >> 8))
            starts = starts[np.argsort(words[starts + 1], kind="stable")]
            sources = words[starts + 1]  # ascending, and the latest of each last
            self._sources, self._starts = sources.data.cast("B").cast("Q"), (8 * starts).data
            if len(files) > _MOST_FILES and store.is_local and not any(map(is_locked, files)):
                self.add_all((one, self.get(one) or b"") for one in map(int, np.unique(sources)))
                for file in files:
                    remove_file(file)

    def get(self, source: int) -> bytes | None:
        at = bisect_right(self._sources, source) - 1
        if at < 0 or self._sources[at] != source:
            return None
        start = self._starts[at]
        return self._data[start + _HEAD.size : start + _HEAD.size + 8 * self._data[start]]

    def add(self, source: int, version: bytes) -> None:
        self._unsent += _pack(source, version)
        if len(self._unsent) > PAGE_BYTES:
            self.flush()

    def add_all(self, versions: Iterable[tuple[int, bytes]]) -> None:
        """Records all these versions or none, and syncs them."""
        if data := b"".join(_pack(*one) for one in versions):
            self._write_whole(data)

    def flush(self) -> None:
        """In a local store, makes what was added survive a kill."""
        if self._unsent and self._store.is_local:
            data, self._unsent = bytes(self._unsent), bytearray()
            try:
                if self._file is None:
                    make_folder(self._folder.path)
                    with store_lock(self._store):  # It must be locked before a merge sees it.
                        self._file = LockedFile(self._new_file(), os.O_CREAT | os.O_EXCL, "")
                self._size = system.write_at(self._file.fd, self._size, data)
            except OSError as error:
                raise storage_error(str(self._folder), "write to it", error) from None
        elif self._unsent and time.monotonic() > self._sent_at + _UPLOAD_SECONDS:
            self._write_whole(bytes(self._unsent))
            self._unsent, self._sent_at = bytearray(), time.monotonic()

    def close(self) -> None:
        """Syncs or uploads what was added."""
        self._sent_at = -math.inf
        try:
            self.flush()
        finally:
            if self._file:
                with closing(self._file), suppress(OSError):  # The archives report a failing disk.
                    system.sync_file(self._file.fd)

    def _write_whole(self, data: bytes) -> None:
        with store_lock(self._store), whole_file(self._new_file()) as file:
            file.write(data)

    def _files(self) -> list[Location]:
        """Returns the log's files, oldest first."""
        with suppress(MissingFileError):
            return [self._folder.join(n) for n in sorted(walk(self._folder)) if n[:8].isdecimal()]
        return []

    def _new_file(self) -> Location:
        number = max((int(file.basename[:8]) for file in self._files()), default=0) + 1
        return self._folder.join(f"{number:08d}-{os.urandom(4).hex()}")


def _pack(source: int, version: bytes) -> bytes:
    return _HEAD.pack(_MARKER + len(version) // 8, source) + version


class Sources:
    """The sources that one run of an extraction has met."""

    def __init__(self, work: Work, history: History, log: VersionLog) -> None:
        self._work, self.history, self.log = work, history, log
        self.hashes = array("Q")  # of their ids
        self.has_unlisted = False  # whether an item had no usable id
        self._stored = 0  # the number of them that the store had

    def to_compute(self, id: str, source: Any) -> Item | Failure | None:
        """Returns the item for a worker, or None if the store has its value.

        If the store has the value of another version, the result is a failure with `CHANGED`.
        """
        self.hashes.append(id_hash := hash_of(id))
        is_finished = self.history.is_finished(id)
        self._stored += is_finished
        is_stored = is_finished or self.history.has_some_of(id_hash)
        recorded = self.log.get(id_hash) if is_stored else None
        if recorded is not None or not is_stored:
            try:
                version = self._work.version_of(source)
                now = version.unread() if recorded is None else version.compare(recorded)
            except Exception as error:
                return Failure.of(id, error)
            if now is None:
                return Failure(id, CHANGED)
            if now != recorded:
                self.log.add(id_hash, now)
            if version.has_files and not is_stored:
                source = Unread(source, version)
        return None if is_finished else (id, source)

    def orphans(self, history: History) -> Iterator[str]:
        """Yields the stored ids that none of these sources gave."""
        return history.orphans(np.unique(np.frombuffer(self.hashes, np.uint64)))

    def report_orphans(self, report: Report, now: History | None = None) -> None:
        """Counts the orphans of the store as it was, or as it is `now` after a replacement."""
        history = now or self.history
        is_counted = not (now or history.has_journals)
        count = history.count - self._stored
        if count or not is_counted:
            orphans = self.orphans(history)
            report.orphaned_ids = named = list(islice(orphans, _NAMED_ORPHANS))
            report.orphaned = count if is_counted else len(named) + sum(1 for _ in orphans)


class ChangedItems:
    """The items that wait to be computed again.

    An iterator may make each source as it goes, so those wait in a temporary file if they can.
    """

    def __init__(self, may_spill: bool) -> None:
        self._may_spill = may_spill
        self._items: list[Item | None] = []  # None stands for the next one in the file.
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._items)

    def append(self, item: Item) -> None:
        data = b""
        with suppress(Exception):
            data = pickle.dumps(item) if self._may_spill else b""
        self._items.append(None if data else item)
        try:
            if data:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(data)
        except OSError as error:
            raise storage_error(item[0], "keep it in a temporary file", error) from None

    def __iter__(self) -> Iterator[Item]:
        if self._file:
            self._file.seek(0)
        for item in self._items:
            yield item or pickle.load(self._file)  # type: ignore[arg-type]

    def close(self) -> None:
        if self._file:
            self._file.close()
