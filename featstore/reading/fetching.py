"""Takes a batch's items through their files. This is the one place where a read is tried again."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Generic, TypeVar

from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    detached,
)
from featstore.reading.files import OpenFile
from featstore.reading.pipeline import Failures, Fetcher
from featstore.reading.remote import RemoteFetch
from featstore.reading.requests import Requests
from featstore.storage.access import backend_of, distrust, open_source
from featstore.storage.handles import HandleCache, borrow_handle, discard_handle
from featstore.storage.source import Source

F = TypeVar("F", bound=Fetcher)
_TURNS = 3  # The first asks the disk for locators, the second for chunks, and the last waits.
_MAX_RENEWALS = 16  # `compact` may delete the next archive while a batch is looked up anew.


class Fetching(Generic[F]):
    """Damage is not read twice. A failed item is read again only if its file is no longer the one
    that was open or came from the disk cache, and then once, with all of that file's items, so
    that none is of the older one.
    """

    def __init__(
        self, requests: Requests, handles: HandleCache, make: Callable[[Requests], F]
    ) -> None:
        self.errors: Failures = {}
        self._handles, self._make = handles, make
        self._renewals = 0
        self._start(requests)
        self.settle()

    def settle(self) -> bool:
        """Call it after each step. True if items failed: they were then fetched again, or are in
        `errors`, and the step's result is void.
        """
        has_failed = False
        while failures := self._take_failures():
            has_failed = True
            self.errors |= failures
            self._retry(failures)
        return has_failed

    def raise_first(self, items: Iterable[int] | None = None) -> None:
        """If any of these, or by default any at all, has failed."""
        if (first := min(self.errors if items is None else items, default=None)) is not None:
            # An error that its own frames can reach would keep them, and their batch, alive.
            errors = [self.errors[first]]
            self.errors.clear()
            raise errors.pop()

    def _start(self, requests: Requests) -> None:
        self.requests, self.pipeline = requests, self._make(requests)
        self.errors = {}
        self._sources: dict[int, Source] = {}  # by file, as are these:
        self._broken: Failures = {}
        self._retried: set[int] = set()
        self._fetch(range(len(requests.files)))

    def _fetch(self, numbers: Iterable[int]) -> None:
        files = self.requests.files
        waiting: list[int] = []
        in_rounds: list[int] = []
        for number in numbers:
            (waiting if backend_of(files[number]).has_descriptors else in_rounds).append(number)
        if in_rounds:
            fetch = RemoteFetch(self.requests, self._handles, self.pipeline)
            waiting += fetch.run(in_rounds)
            self._sources |= fetch.sources
            self._broken |= fetch.errors
        for turn in range(1, _TURNS + 1):
            waiting = [number for number in waiting if self._read(number, turn == _TURNS)]

    def _read(self, number: int, must_wait: bool) -> bool:
        try:
            with borrow_handle(self._handles, self.requests.files[number], OpenFile.open) as file:
                source, before = file.source, self._sources.get(number)
                self._sources[number] = source
                if before is None or before.version != source.version:
                    self.pipeline.begin(number, file)
                return self.pipeline.read(number, source, must_wait)
        except FeatstoreError as error:
            self._broken[number] = detached(error)
            return False

    def _take_failures(self) -> Failures:
        failures = self.pipeline.take_failures()
        if self._broken:
            for item, file in enumerate(self.requests.file_of):
                if file in self._broken:
                    failures[item] = self._broken[file]
            self._broken = {}
        return failures

    def _retry(self, failures: Failures) -> None:
        requests = self.requests
        causes = {requests.file_of[item]: error for item, error in failures.items()}
        if stale := {file for file, error in causes.items() if self._is_stale(file, error)}:
            self._retried |= stale
            self.errors = {i: e for i, e in self.errors.items() if requests.file_of[i] not in stale}
            for file in stale:
                del self._sources[file]
                discard_handle(self._handles, requests.files[file])
            self._fetch(stale)
        if requests.origin and self._renewals < _MAX_RENEWALS:
            kinds = CorruptError, MissingFileError
            lost = [item for item, error in self.errors.items() if isinstance(error, kinds)]
            if lost and (renewed := requests.origin.renewed(requests, lost)):
                self._renewals += 1
                self._start(renewed)

    def _is_stale(self, file: int, error: FeatstoreError) -> bool:
        source = self._sources.get(file)
        if source is None or file in self._retried:
            return False
        if isinstance(error, StorageError):  # as on NFS
            return not backend_of(source.location).retries
        if not isinstance(error, CorruptError) or source.version is None:
            return False
        if distrust(source):
            return True
        with suppress(FeatstoreError), closing(open_source(source.location)) as now:
            return now.version != source.version
        return True
