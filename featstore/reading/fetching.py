"""Fetches the bytes of a read from its files. This is the one place where a fetch is retried."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from featstore.archive.listing import check_is_archive
from featstore.errors import CorruptError, FeatstoreError, MissingFileError, StorageError, detached
from featstore.format.blocks import HEADER_SIZE, pack_header
from featstore.format.record import split_check
from featstore.reading.files import Kind, OpenFile, kind_of
from featstore.reading.requests import Requests
from featstore.storage.access import open_source, refer_to
from featstore.storage.caching import CachedSource
from featstore.storage.handles import (
    HandleCache,
    borrow_handle,
    discard_handle,
    holds_handle,
    recall_handle,
    remember_handle,
)
from featstore.storage.source import START_SIZE, ByteRange, FilePlan, Plan, run_plan, run_together

Failures = dict[int, FeatstoreError]  # by item
_MAX_RENEWALS = 16  # `compact` may delete the next archive while a batch is looked up again.
_NEAR_HEADER = 2**12  # A record that starts within this comes in one request with the header.


def raise_first(errors: Failures, items: Iterable[int] | None = None) -> None:
    """Raises the error of the first of these failed items, or by default of all."""
    if (first := min(errors if items is None else items, default=None)) is not None:
        # A copy, since an error that its own frames can reach would keep their batch alive.
        raise _copy_of(errors[first])


def _copy_of(error: FeatstoreError) -> FeatstoreError:
    copy = type(error)(*error.args)
    if isinstance(error, OSError) and isinstance(copy, OSError):
        copy.errno = error.errno
    return copy


class Fetching:
    """One fetch of some requests. A subclass has a plan for each item, and keeps its result.

    Files and items are numbered as in the requests. All fields come from one version of each file,
    and an item that fails in any has failed in all. It then has an entry in `errors`.

    Damage is not read twice. A failed item is read again only if its file has changed since it was
    opened, or was read through the disk cache. All of that file's items are then read once more, so
    that none comes from the older version.
    """

    handles: HandleCache
    # Most fetches never change these.
    _renewals = 0
    _retried_files: frozenset[int] = frozenset()
    _items_by_file: list[list[int]] | None = None

    def plan_item(self, opened: OpenFile, item: int) -> Plan[None]:
        raise NotImplementedError

    def read(self, file: int, opened: OpenFile, begins: bool, must_wait: bool) -> bool:
        """Reads a file's items one by one. An override returns True to be called again.

        It `begins` anew unless the last call had the same version of the file.
        """
        for item in self._items_in(file):
            self.failures.pop(item, None)
            try:
                run_plan(self.plan_item(opened, item), opened.source.read)
            except FeatstoreError as error:
                self.failures[item] = detached(error)
        return False

    def plan_file(self, file: int, opened: OpenFile) -> Plan[None]:
        """Reads a remote file's items side by side."""
        plans = {item: self.plan_item(opened, item) for item in self._items_in(file)}
        answers: dict[int, Any] = dict.fromkeys(plans)
        while answers:
            wanted = {}
            for item, own in answers.items():
                try:
                    wanted[item] = _advance(plans[item], own)
                except FeatstoreError as error:
                    self.failures[item] = detached(error)
            rest = iter((yield [part for ranges in wanted.values() for part in ranges]))
            answers = {item: [*islice(rest, len(own))] for item, own in wanted.items() if own}

    def collect_failures(self) -> None:
        """Adds any failures that a subclass has kept elsewhere to `failures`."""

    def start(self, requests: Requests) -> None:
        """Fetches the requests, and forgets any earlier ones. Call `settle` if any have failed."""
        self.requests = requests
        self.failures: Failures = {}  # new ones, which may yet be retried
        self.errors: Failures = {}
        self.opened: dict[int, OpenFile] = {}  # by file
        self._fetch(range(len(requests.files)))

    def settle(self) -> None:
        """Records the failures as errors, and retries until no new ones appear."""
        while failures := self.failures:
            self.failures = {}
            self.errors |= failures
            self._refetch_stale_files(failures)
            self._follow_moved_items()

    def _fetch(self, numbers: Iterable[int]) -> None:
        """The first turn asks the disk for locators, the second for chunks, and the third waits."""
        files = self.requests.files
        waiting: list[int] = []
        remote: list[int] = []
        for file in numbers:
            if not files[file].is_direct:
                remote.append(file)
            elif self._read(file, False):
                waiting.append(file)
        if remote:
            waiting += self._fetch_remote(remote)
        if waiting:
            for file in [file for file in waiting if self._read(file, False)]:
                self._read(file, True)
        self.collect_failures()

    def _read(self, file: int, must_wait: bool) -> bool:
        try:
            loan = borrow_handle(self.handles, self.requests.files[file], OpenFile.open)
            try:
                opened, before = loan.handle, self.opened.get(file)
                self.opened[file] = opened
                begins = before is None or before.source.version != opened.source.version
                return self.read(file, opened, begins, must_wait)
            finally:
                loan.end()
        except FeatstoreError as error:
            self.failures |= dict.fromkeys(self._items_in(file), detached(error))
            return False

    def _items_in(self, file: int) -> list[int]:
        if self._items_by_file is None:
            self._items_by_file = [[] for _ in self.requests.files]
            for item, number in enumerate(self.requests.file_of):
                self._items_by_file[number].append(item)
        return self._items_by_file[file]

    # Remote and cached files

    def _fetch_remote(self, files: list[int]) -> list[int]:
        """Fetches in one or two round trips. Returns the HDF5 files, which it only opens."""
        plans = [self._plan_remote(file) for file in files]
        hdf5_files = []
        for file, result in zip(files, run_together(plans), strict=True):
            if isinstance(result, FeatstoreError):
                self.failures |= dict.fromkeys(self._items_in(file), result)
            elif file not in self.opened:
                hdf5_files.append(file)
        return hdf5_files

    def _plan_remote(self, file: int) -> FilePlan[None]:
        location, lookup = self.requests.files[file], self.requests.lookup
        if lookup:  # Fingerprints identify the records, so no request waits for the file's header.
            opened: OpenFile | None = OpenFile(refer_to(location, pack_header()))
        else:
            opened = yield from self._open_by_key(file)
        if opened is None:
            return
        self.opened[file], source, plan = opened, opened.source, self.plan_file(file, opened)
        ranges = _advance(plan, None)
        if ranges and lookup and location.key not in lookup.known_headers:
            first = min(ranges).offset
            size = first if HEADER_SIZE < first < _NEAR_HEADER else HEADER_SIZE
            *answers, start = yield source, [*ranges, ByteRange(0, size)]
            source.start = start[:START_SIZE]
            check_is_archive(source)
            lookup.known_headers.add(location.key)
            ranges = _advance(plan, answers)
        while ranges:
            ranges = _advance(plan, (yield source, ranges))

    def _open_by_key(self, file: int) -> FilePlan[OpenFile | None]:
        """Returns None for an HDF5 file, which takes a place in the handle cache."""
        location, keys = self.requests.files[file], self.requests.keys
        opened: OpenFile | None = recall_handle(self.handles, location)
        if opened and isinstance(opened.source, CachedSource):
            # A key without a check would not show that cached bytes are from an older version.
            if any(split_check(keys[item])[1] is None for item in self._items_in(file)):
                opened.source.doubt_version()
        elif not (opened or holds_handle(self.handles, location)):
            source = refer_to(location)
            (source.start,) = yield source, [ByteRange(0, START_SIZE)]
            if kind_of(source) is Kind.HDF5:
                borrow_handle(self.handles, location, lambda _: OpenFile(source)).end()
            else:
                remember_handle(self.handles, location, opened := OpenFile(source))
        return opened

    # Retrying

    def _refetch_stale_files(self, failures: Failures) -> None:
        file_of = self.requests.file_of
        causes = {file_of[item]: error for item, error in failures.items()}
        if stale := {file for file, error in causes.items() if self._is_stale(file, error)}:
            self._retried_files |= stale
            self.errors = {n: error for n, error in self.errors.items() if file_of[n] not in stale}
            for file in stale:
                del self.opened[file]
                discard_handle(self.handles, self.requests.files[file])
            self._fetch(stale)

    def _is_stale(self, file: int, error: FeatstoreError) -> bool:
        if file not in self.opened or file in self._retried_files:
            return False
        source = self.opened[file].source
        if isinstance(error, StorageError):  # as on NFS
            return source.location.is_local
        if not isinstance(error, CorruptError) or source.version is None:
            return False
        if isinstance(source, CachedSource):
            source.drop_latest()
            return True
        with suppress(FeatstoreError), closing(open_source(source.location)) as now:
            return now.version != source.version
        return True

    def _follow_moved_items(self) -> None:
        store = self.requests.lookup
        if store and self._renewals < _MAX_RENEWALS:
            kinds = CorruptError, MissingFileError
            lost = [item for item, error in self.errors.items() if isinstance(error, kinds)]
            if lost and (renewed := store.renewed(self.requests, lost)):
                self._renewals += 1
                self._retried_files, self._items_by_file = frozenset(), None
                self.start(renewed)


def _advance(plan: Plan[None], answers: Any) -> Sequence[ByteRange]:
    """Sends a plan its bytes, and returns the ranges that it needs next, or none at its end."""
    with suppress(StopIteration):
        return plan.send(answers)
    return ()
