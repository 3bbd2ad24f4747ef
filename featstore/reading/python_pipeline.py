"""The pipeline in Python: a generator for each item, which yields the ranges that it needs."""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice, pairwise
from typing import Generic, TypeVar

from featstore.codecs.decoding import Slice, decode_slice_into
from featstore.errors import FeatstoreError, detached
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.reading.files import OpenFile
from featstore.reading.pipeline import Failures, Measures
from featstore.reading.requests import Form, Requests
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


class PythonPipeline(Plans[Slice]):
    def __init__(self, requests: Requests) -> None:
        super().__init__(requests, OpenFile.fetch)

    def adopt(self, item: int, piece: Slice) -> None:
        self.results[item] = piece

    def can_cast(self, dtype: DType, to: DType) -> bool:
        return False

    def check(self) -> None:
        """Each plan has tested its chunks as they came."""

    def slice_of(self, item: int) -> Slice:
        return self.results[item]

    def measure(self) -> Measures:
        count = len(self._requests.keys)
        return add_measures(Measures([0] * count, [], [-1] * count), self.results)

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        ends = accumulate((self.results[n].stop - self.results[n].start for n in items), initial=0)
        outs = (joined[start:stop] for start, stop in pairwise(ends))
        self.decode(None, (), None, dict(zip(items, outs, strict=True)))

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        for item, out in (apart | place_in_rows(self.results, batch, rows, padding)).items():
            try:
                decode_slice_into(self.results[item], out)
            except FeatstoreError as error:
                self._failures[item] = detached(error)


def add_measures(measures: Measures, slices: dict[int, Slice]) -> Measures:
    numbers = {form: number for number, form in enumerate(measures.forms)}
    for item, piece in slices.items():
        measures.lengths[item] = piece.stop - piece.start
        measures.form_of[item] = numbers.setdefault(Form.of(piece.layout), len(numbers))
    return measures._replace(forms=list(numbers))


def place_in_rows(
    slices: dict[int, Slice], batch: Array | None, rows: Sequence[int], padding: Array | None
) -> dict[int, Array]:
    """Pads the rows of these slices, and gives the parts that are left for their values."""
    outs = {}
    for number, item in enumerate(rows):
        if batch is not None and (piece := slices.get(item)):
            outs[item] = batch[number, : piece.stop - piece.start]
            batch[number, piece.stop - piece.start :] = padding
    return outs
