"""Chooses the pipeline for a read. One that mixes records and packed rows gets one for each."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.pack import parse_row_key
from featstore.reading.files import OpenFile
from featstore.reading.kernel_pipeline import KernelPipeline, RowKeyPipeline
from featstore.reading.pipeline import Failures, Measures, Pipeline
from featstore.reading.requests import Requests
from featstore.reading.row_pipeline import RowPipeline
from featstore.reading.rows import RowFetch
from featstore.storage.source import Source


def record_pipeline(requests: Requests) -> KernelPipeline:
    """For reads by key that need the chunks themselves."""
    return (
        KernelPipeline(requests, 1)
        if _row_keys(requests.keys) is None
        else RowKeyPipeline(requests)
    )


def new_pipeline(requests: Requests, threads: int = 1) -> Pipeline:
    if requests.rows:
        return new_pipelines([requests], threads)[0]
    if requests.origin or (is_row := _row_keys(requests.keys)) is None:
        return KernelPipeline(requests, threads)
    if is_row.all():
        return RowKeyPipeline(requests)
    records = KernelPipeline(_only(requests, ~is_row), threads)
    return _Split(records, RowKeyPipeline(_only(requests, is_row)), is_row)


def new_pipelines(fields: Sequence[Requests], threads: int) -> list[Pipeline]:
    """For several fields of the same items. A row's slots that touch are one read."""
    if (rows := fields[0].rows) is None:
        return [KernelPipeline(requests, threads) for requests in fields]
    slots = {requests.field.slot if requests.field else 0 for requests in fields}
    fetch = RowFetch(rows, len(fields[0].files), slots)
    pipelines: list[Pipeline] = [RowPipeline(one, fetch, not n) for n, one in enumerate(fields)]
    if len(rows.order) == len(rows.seals):
        return pipelines
    is_row = np.zeros(len(rows.seals), bool)
    is_row[rows.order] = True
    return [
        _Split(KernelPipeline(_only(requests, ~is_row), threads), pipeline, is_row)
        for requests, pipeline in zip(fields, pipelines, strict=True)
    ]


class SideBySide:
    """Several pipelines that fetch as one."""

    def __init__(self, each: Sequence[Pipeline]) -> None:
        self.each = each

    def begin(self, file: int, opened: OpenFile) -> None:
        for pipeline in self.each:
            pipeline.begin(file, opened)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        return any([pipeline.read(file, source, must_wait) for pipeline in self.each])  # noqa: C419

    def wanted(self, file: int) -> list[tuple[int, int]]:
        return [part for pipeline in self.each for part in pipeline.wanted(file)]

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        each = iter(answers)
        for pipeline in self.each:
            pipeline.feed(file, list(islice(each, len(pipeline.wanted(file)))))

    def take_failures(self) -> Failures:
        failures: Failures = {}
        for pipeline in reversed(self.each):
            failures |= pipeline.take_failures()
        return failures


class _Split(SideBySide):
    """Both pipelines number the items alike, and each ignores the other's."""

    def __init__(self, records: Pipeline, rows: Pipeline, is_row: Array) -> None:
        super().__init__([records, rows])
        self._is_row = is_row

    def can_cast(self, dtype: DType, to: DType) -> bool:
        return all(pipeline.can_cast(dtype, to) for pipeline in self.each)

    def measure(self) -> Measures:
        records, rows = (pipeline.measure() for pipeline in self.each)
        forms = list(dict.fromkeys([*records.forms, *rows.forms]))
        numbers = np.array([*map(forms.index, rows.forms), -1])
        lengths = np.where(self._is_row, rows.lengths, records.lengths)
        form_of = np.where(self._is_row, numbers[rows.form_of], records.form_of)
        return Measures(lengths.tolist(), forms, form_of.tolist())

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        lengths = np.array(self.measure().lengths)[list(items)]
        is_row = self._is_row[list(items)]
        for pipeline, is_own in zip(self.each, (~is_row, is_row), strict=True):
            own = np.empty((lengths[is_own].sum(), *joined.shape[1:]), joined.dtype)
            pipeline.decode_joined(own, np.array(items, np.int64)[is_own].tolist())
            joined[is_own.repeat(lengths)] = own

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        items = np.array(rows, np.int64)
        for pipeline, is_own in zip(self.each, (~self._is_row, self._is_row), strict=True):
            own = {item: out for item, out in apart.items() if is_own[item]}
            pipeline.decode(
                batch, np.where(is_own[items], items, -1).tolist(), padding, own, cast_to
            )


def _only(requests: Requests, is_kept: Array) -> Requests:
    """The other items are put in a file that is never read."""
    spare = len(requests.files)
    file_of = np.where(is_kept, requests.file_of, spare).tolist()
    return requests._replace(files=[*requests.files, requests.files[0]], file_of=file_of, rows=None)


def _row_keys(keys: list[Any]) -> Array | None:
    """Which are the keys of rows, if any is."""
    with suppress(TypeError):  # Its pipeline refuses a key that is not text.
        if ",0" not in "".join(keys):
            return None
    is_row = np.array([parse_row_key(key) is not None for key in keys])
    return is_row if is_row.any() else None
