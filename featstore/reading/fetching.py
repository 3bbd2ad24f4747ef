"""Fetches the bytes of a read from its files. This is the one place where a fetch is retried."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from featstore.archive.fetch import RECOVER
from featstore.archive.listing import check_is_archive
from featstore.codecs.decoding import decoding_error, hand_to_kernel
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    UsageError,
    detached,
    storage_error,
)
from featstore.format.blocks import HEADER_SIZE, pack_header
from featstore.format.pack import parse_row_key
from featstore.format.record import split_check
from featstore.native import kernel
from featstore.reading.files import Kind, OpenFile, kind_of
from featstore.reading.requests import FieldRead, Requests
from featstore.sources.lhotse.bare import arithmetic_of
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

T = TypeVar("T")
Failures = dict[int, FeatstoreError]  # by item
Planner = Callable[[OpenFile, Requests, int], Plan[T]]  # makes the plan for one item

_MAX_RENEWALS = 16  # `compact` may delete the next archive while a batch is looked up again.
_NEAR_HEADER = 2**12  # A record that starts within this comes in one request with the header.
_ROW_FAULTS = {
    "damaged": "is damaged",
    "cut": "is past the end of the file",
    "malformed": "is malformed",
}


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
    """One fetch of some fields of the requested items, which is made when the object is.

    Files and items are numbered as in the requests. All fields come from one version of each file,
    and an item that fails in any has failed in all. It then has an entry in `errors`.

    Damage is not read twice. A failed item is read again only if its file has changed since it was
    opened, or was read through the disk cache. All of that file's items are then read once more, so
    that none comes from the older version.
    """

    failures: Failures  # new ones, which may yet be retried
    errors: Failures
    # Most fetches never change these.
    plans_in_python = False  # The kernel otherwise plans the reads of archives.
    _renewals = 0
    _retried_files: frozenset[int] = frozenset()
    _items_by_file: list[list[int]] | None = None

    def __init__(
        self,
        requests: Requests,
        fields: Sequence[FieldRead],
        handles: HandleCache,
        threads: int = 1,
        planner: Planner[Any] | None = None,
    ) -> None:
        """A `planner` fetches something else for each item, such as its descriptor."""
        self._fields, self._handles = fields, handles
        self._threads, self._planner = threads, planner
        if planner or (requests.fingerprints is None and _has_row_key(requests.keys)):
            self.plans_in_python = True  # The kernel cannot parse the key of a packed row.
        self._start(requests)
        if self.failures:
            self.settle()

    def collect_failures(self) -> None:
        """An item that has failed in several fields gets the error of the first."""
        for number, item, error_number, evidence in self._kernel.take_failures():
            if item not in self.failures:
                self.failures[item] = self._explain(number, item, error_number, evidence)

    def settle(self) -> None:
        """Records the failures as errors, and retries until no new ones appear."""
        while failures := self.failures:
            self.failures = {}
            self.errors |= failures
            self._refetch_stale_files(failures)
            self._follow_moved_items()

    def _start(self, items: Requests) -> None:
        self.requests, self.failures, self.errors = items, {}, {}
        self.results: dict[int, Any] = {}  # of Python's plans: the planner's, or each field's slice
        self._opened: dict[int, OpenFile] = {}  # by file
        rows = None if self._planner else items.rows
        self._kernel = kernel.native.Fetch(
            items.file_of, items.keys, items.fingerprints, rows, self._fields, self._threads
        )
        self._fetch(range(len(items.files)))

    def _fetch(self, files: Iterable[int]) -> None:
        """The first turn asks the disk for locators, the second for chunks, and the third waits."""
        locations = self.requests.files
        waiting: list[int] = []
        remote: list[int] = []
        for file in files:
            if not locations[file].is_direct:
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
        """Reads from a file in the handle cache. Returns True if it must be called again."""
        try:
            loan = borrow_handle(self._handles, self.requests.files[file], OpenFile.open)
            try:
                opened, before = loan.handle, self._opened.get(file)
                self._opened[file], source = opened, opened.source
                # Given a size, the kernel forgets what it has of the file, and starts over.
                size = None if before and before.source.version == source.version else source.size
                if opened.is_archive and not self.plans_in_python:
                    return self._kernel.read(file, source.fd, must_wait, size, False)
                if not self._is_for_kernel(opened):
                    self._run_items(file, opened)
                elif self._kernel.read(file, source.fd, must_wait, size, True):
                    return True
                else:
                    self._choose_arithmetic(file, opened)
            finally:
                loan.end()
        except FeatstoreError as error:
            self.failures |= dict.fromkeys(self._items_in(file), detached(error))
        return False

    def _is_for_kernel(self, opened: OpenFile) -> bool:
        is_bare = opened.kind is Kind.BARE and not self.requests.rows
        return (opened.is_archive or is_bare) and not self.plans_in_python

    def _choose_arithmetic(self, file: int, opened: OpenFile) -> None:
        """A bare archive does not record which floating-point arithmetic encoded it."""
        chunks = partial(self._kernel.unstable_chunks, file)
        self._kernel.set_arithmetic(file, arithmetic_of(opened.source, chunks))

    def _run_items(self, file: int, opened: OpenFile) -> None:
        for item in self._items_in(file):
            self.failures.pop(item, None)
            try:
                run_plan(self._plan_item(opened, item), opened.source.read)
            except FeatstoreError as error:
                self.failures[item] = detached(error)

    def _plan_item(self, opened: OpenFile, item: int) -> Plan[None]:
        if self._planner:
            self.results[item] = yield from self._planner(opened, self.requests, item)
            return
        slices = []
        for number, field in enumerate(self._fields):
            slices.append((yield from opened.fetch(self.requests.for_field(*field[:3]), item)))
            hand_to_kernel(self._kernel, number, item, slices[number])
        self.results[item] = slices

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
            elif file not in self._opened:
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
        self._opened[file], source, plan = opened, opened.source, self._plan_file(file, opened)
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

    def _plan_file(self, file: int, opened: OpenFile) -> Plan[None]:
        """Reads a file's items side by side."""
        if self._is_for_kernel(opened):
            self._kernel.begin(file, opened.source.size, not opened.is_archive)
            while ranges := self._kernel.wanted(file):
                self._kernel.feed(file, (yield list(map(ByteRange._make, ranges))))
            if not opened.is_archive:
                self._choose_arithmetic(file, opened)
            return
        plans = {item: self._plan_item(opened, item) for item in self._items_in(file)}
        answers: dict[int, Any] = dict.fromkeys(plans)
        while answers:
            wanted = {}
            for item, own in answers.items():
                try:
                    wanted[item] = _advance(plans[item], own)
                except FeatstoreError as error:
                    self.failures[item] = detached(error)
            rest = iter((yield [part for parts in wanted.values() for part in parts]))
            answers = {item: [*islice(rest, len(own))] for item, own in wanted.items() if own}

    def _open_by_key(self, file: int) -> FilePlan[OpenFile | None]:
        """Returns None for an HDF5 file, which takes a place in the handle cache."""
        location, keys = self.requests.files[file], self.requests.keys
        opened: OpenFile | None = recall_handle(self._handles, location)
        if opened and isinstance(opened.source, CachedSource):
            # A key without a check would not show that cached bytes are from an older version.
            if any(split_check(keys[item])[1] is None for item in self._items_in(file)):
                opened.source.doubt_version()
        elif not (opened or holds_handle(self._handles, location)):
            source = refer_to(location)
            (source.start,) = yield source, [ByteRange(0, START_SIZE)]
            if kind_of(source) is Kind.HDF5:
                borrow_handle(self._handles, location, lambda _: OpenFile(source)).end()
            else:
                remember_handle(self._handles, location, opened := OpenFile(source))
        return opened

    # Failures

    def _explain(
        self, number: int, item: int, error_number: int, evidence: str | list[tuple[int, bytes]]
    ) -> FeatstoreError:
        """Makes a failure's error. For a record, it checks the bytes that the kernel read again."""
        requests = self.requests.for_field(*self._fields[number][:3])
        if error_number:
            cause = OSError(error_number, os.strerror(error_number))
            return storage_error(requests.origin(item), "read it", cause)
        if isinstance(evidence, str):
            return _row_error(requests, item, evidence)

        def recall(offset: int, size: int) -> bytes:
            covering = (data[offset - at :][:size] for at, data in evidence if at <= offset)
            return max(covering, key=len, default=b"")

        try:
            if item in self.results:
                return decoding_error(self.results[item][number])
            opened = self._opened[requests.file_of[item]]
            return decoding_error(run_plan(opened.fetch(requests, item), recall))
        except FeatstoreError as error:
            return detached(error)

    def _refetch_stale_files(self, failures: Failures) -> None:
        file_of = self.requests.file_of
        causes = {file_of[item]: error for item, error in failures.items()}
        if stale := {file for file, error in causes.items() if self._is_stale(file, error)}:
            self._retried_files |= stale
            self.errors = {n: error for n, error in self.errors.items() if file_of[n] not in stale}
            for file in stale:
                del self._opened[file]
                discard_handle(self._handles, self.requests.files[file])
            self._fetch(stale)

    def _is_stale(self, file: int, error: FeatstoreError) -> bool:
        if file not in self._opened or file in self._retried_files:
            return False
        source = self._opened[file].source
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
                self._start(renewed)


def _has_row_key(keys: list[Any]) -> bool:
    try:
        if ",0" not in "".join(keys):
            return False
    except TypeError:
        pass  # The planners refuse a key that is not text.
    return any(parse_row_key(key) is not None for key in keys)


def _row_error(requests: Requests, item: int, fault: str) -> FeatstoreError:
    assert requests.rows
    origin, offset = requests.origin(item), requests.rows.bounds[item, requests.field.slot]
    if fault == "scalar":
        return UsageError(f"{origin}: a 0-d array has no time axis to slice.")
    return CorruptError(f"{origin}: its row at byte {offset:,} {_ROW_FAULTS[fault]}. {RECOVER}")


def _advance(plan: Plan[None], answers: Any) -> Sequence[ByteRange]:
    """Sends a plan its bytes, and returns the ranges that it needs next, or none at its end."""
    with suppress(StopIteration):
        return plan.send(answers)
    return ()
