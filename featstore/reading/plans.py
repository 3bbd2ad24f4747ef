"""Fetches what the kernel does not plan. Each item has a generator, which yields byte ranges."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from featstore.errors import FeatstoreError, detached
from featstore.reading.files import OpenFile
from featstore.reading.pipeline import Failures
from featstore.reading.requests import Requests
from featstore.storage.source import ByteRange, Plan, Source

T = TypeVar("T")


class Plans(Generic[T]):
    """A `Fetcher` of whatever the planner's generators give."""

    def __init__(
        self, requests: Requests, planner: Callable[[OpenFile, Requests, int], Plan[T]]
    ) -> None:
        self.results: dict[int, T] = {}
        self._requests, self._planner = requests, planner
        self._items = requests.items_by_file()
        self._waiting: dict[int, dict[int, tuple[Plan[T], Sequence[ByteRange]]]] = {}
        self._failures: Failures = {}

    def begin(self, file: int, opened: OpenFile) -> None:
        self._waiting[file] = {}
        for item in self._items[file]:
            self.results.pop(item, None)
            self._failures.pop(item, None)
            self._step(file, item, self._planner(opened, self._requests, item), None)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        waiting = self._waiting[file]
        for item in list(waiting):
            while item in waiting:
                plan, ranges = waiting.pop(item)
                try:
                    self._step(file, item, plan, [source.read(*part) for part in ranges])
                except FeatstoreError as error:
                    self._failures[item] = detached(error)
        return False

    def wanted(self, file: int) -> list[ByteRange]:
        return [part for _, ranges in self._waiting[file].values() for part in ranges]

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        waiting, self._waiting[file], each = self._waiting[file], {}, iter(answers)
        for item, (plan, ranges) in waiting.items():
            self._step(file, item, plan, list(islice(each, len(ranges))))

    def take_failures(self) -> Failures:
        failures, self._failures = self._failures, {}
        return failures

    def _step(self, file: int, item: int, plan: Plan[T], answers: Sequence[bytes] | None) -> None:
        try:
            self._waiting[file][item] = plan, next(plan) if answers is None else plan.send(answers)
        except StopIteration as done:
            self.results[item] = done.value
        except FeatstoreError as error:
            self._failures[item] = detached(error)
