"""Fetches from files with no descriptor side by side, so a batch costs one round trip or two."""

from collections.abc import Sequence

from featstore.archive.listing import check_is_archive
from featstore.errors import FeatstoreError, detached
from featstore.format.blocks import HEADER_SIZE, pack_header
from featstore.reading.files import Kind, OpenFile, kind_of
from featstore.reading.pipeline import Failures, Fetcher
from featstore.reading.requests import Requests
from featstore.storage.access import backend_of, read_each
from featstore.storage.handles import (
    HandleCache,
    borrow_handle,
    holds_handle,
    recall_handle,
    remember_handle,
)
from featstore.storage.source import START_SIZE, ByteRange, Source

_NEAR = 2**12  # A header comes in one request with a record that is this close to it.


class RemoteFetch:
    def __init__(self, requests: Requests, handles: HandleCache, pipeline: Fetcher) -> None:
        self.sources: dict[int, Source] = {}  # by file, as are the errors
        self.errors: Failures = {}
        self._requests, self._handles, self._pipeline = requests, handles, pipeline
        self._unchecked: set[int] = set()  # whose header comes with the first round

    def run(self, numbers: Sequence[int]) -> list[int]:
        """Gives those that are HDF5 files. They are in the cache, to be read one by one."""
        self._open_by_id(numbers) if self._requests.origin else self._open_by_key(numbers)
        while self._fetch_round():
            pass
        return [n for n in numbers if n not in self.sources and n not in self.errors]

    def _open_by_id(self, numbers: Sequence[int]) -> None:
        """Fingerprints vouch for the records, so nothing waits for a header."""
        files, origin = self._requests.files, self._requests.origin
        assert origin
        self._unchecked = {n for n in numbers if files[n].key not in origin.known_headers}
        for number in numbers:
            location = files[number]
            self._begin(number, OpenFile(backend_of(location).refer(location, pack_header())))

    def _open_by_key(self, numbers: Sequence[int]) -> None:
        unknown = {}
        for number in numbers:
            location = self._requests.files[number]
            if file := recall_handle(self._handles, location):
                self._begin(number, file)
            elif not holds_handle(self._handles, location):
                unknown[number] = backend_of(location).refer(location)
        starts = read_each([(source, [ByteRange(0, START_SIZE)]) for source in unknown.values()])
        for (number, source), start in zip(unknown.items(), starts, strict=True):
            if isinstance(start, FeatstoreError):
                self.errors[number] = start
                continue
            source.start = start[0]
            try:
                self._keep(number, source)
            except FeatstoreError as error:
                self.errors[number] = detached(error)

    def _keep(self, number: int, source: Source) -> None:
        if kind_of(source) == Kind.HDF5:
            with borrow_handle(self._handles, source.location, lambda _: OpenFile(source)):
                return
        remember_handle(self._handles, source.location, file := OpenFile(source))
        self._begin(number, file)

    def _begin(self, number: int, file: OpenFile) -> None:
        self.sources[number] = file.source
        self._pipeline.begin(number, file)

    def _fetch_round(self) -> bool:
        """Fetches what every unfinished item needs next."""
        wanted = {}
        for number in self.sources:
            if number not in self.errors and (ranges := self._pipeline.wanted(number)):
                wanted[number] = list(map(ByteRange._make, ranges))
                if number in self._unchecked:
                    first = min(ranges)[0]
                    wanted[number].append(ByteRange(0, max(first * (first < _NEAR), HEADER_SIZE)))
        replies = read_each([(self.sources[number], ranges) for number, ranges in wanted.items()])
        for number, answers in zip(wanted, replies, strict=True):
            if isinstance(answers, FeatstoreError):
                self.errors[number] = answers
                continue
            try:
                if number in self._unchecked:
                    self._check_header(number, answers.pop())
                self._pipeline.feed(number, answers)
            except FeatstoreError as error:
                self.errors[number] = detached(error)
        return bool(wanted)

    def _check_header(self, number: int, start: bytes) -> None:
        source, origin = self.sources[number], self._requests.origin
        assert origin
        source.start = start[:START_SIZE]
        check_is_archive(source)
        self._unchecked.remove(number)
        origin.known_headers.add(source.location.key)
