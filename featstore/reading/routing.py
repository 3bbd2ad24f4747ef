"""The interface of the two read engines, and the choice between them.

Records go to the kernel's pipeline, and packed rows to the rows' pipeline. A read that has both
gets one of each, behind the same interface.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.pack import parse_row_key
from featstore.reading.fetching import Fetcher, SideBySide
from featstore.reading.kernel_pipeline import KernelPipeline, RowKeyPipeline, kernel_pipelines
from featstore.reading.requests import Measures, Requests, Rows
from featstore.reading.row_pipeline import row_pipelines


class Pipeline(Fetcher, Protocol):
    """Fetches, checks and decodes one field of some items."""

    requests: Requests

    def can_cast(self, dtype: DType, to: DType) -> bool:
        """Whether decoding can cast items of the first dtype to the second."""

    def measure(self) -> Measures: ...

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        """Decodes the items end to end. `joined` has their dtype, or one that `can_cast` allows."""

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        """Decodes and pads item `rows[n]` into row n of `batch`. For -1, the row is left alone.

        Each item in `apart` is decoded into its array there, which has the item's shape and dtype.
        Without a batch, these may all have the dtype `cast_to` instead, if `can_cast` allows it.
        """


def new_pipelines(fields: Sequence[Requests], threads: int) -> Sequence[Pipeline]:
    """Returns a pipeline for each of some fields of the same items."""
    first = fields[0]
    records: Sequence[Pipeline]
    rows: Sequence[Pipeline]
    if first.rows:
        rows = row_pipelines(fields, first.rows)
        if len(first.rows.order) == len(first.keys):
            return rows
        is_row = _is_row(first.rows)
    elif first.lookup or (has_row_key := _row_keys(first.keys)) is None:
        return kernel_pipelines(fields, threads)
    else:
        is_row = has_row_key
        if is_row.all():
            return [RowKeyPipeline(first)]
        rows = [RowKeyPipeline(_only(first, is_row))]
    records = kernel_pipelines([_only(requests, ~is_row) for requests in fields], threads)
    return [_Split(fields[n], records[n], rows[n], is_row) for n in range(len(fields))]


def record_pipelines(fields: Sequence[Requests], threads: int) -> Sequence[KernelPipeline]:
    """Returns pipelines for only those items of a store that are records."""
    if rows := fields[0].rows:
        fields = [_only(requests, ~_is_row(rows)) for requests in fields]
    return kernel_pipelines(fields, threads)


def chunk_pipelines(fields: Sequence[Requests], threads: int) -> Sequence[KernelPipeline]:
    """Returns pipelines that can also return chunks undecoded. Every item must have a key."""
    if _row_keys(fields[0].keys) is None:
        return kernel_pipelines(fields, threads)
    return [RowKeyPipeline(requests) for requests in fields]


class _Split(SideBySide[Pipeline]):
    """The `Pipeline` of records and rows together. Each engine ignores the other's items."""

    def __init__(
        self, requests: Requests, records: Pipeline, rows: Pipeline, is_row: Array
    ) -> None:
        super().__init__([records, rows])
        self.requests, self._is_row = requests, is_row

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


def _is_row(rows: Rows) -> Array:
    is_row = np.zeros(len(rows.seals), bool)
    is_row[rows.order] = True
    return is_row


def _only(requests: Requests, is_kept: Array) -> Requests:
    """Hides the other items, by assigning them to a file that is never read."""
    spare = len(requests.files)
    file_of = np.where(is_kept, requests.file_of, spare).tolist()
    return requests._replace(files=[*requests.files, requests.files[0]], file_of=file_of, rows=None)


def _row_keys(keys: list[Any]) -> Array | None:
    """Returns a mask of the keys that are those of packed rows, or None if none is."""
    with suppress(TypeError):  # The pipeline refuses a key that is not text.
        if ",0" not in "".join(keys):
            return None
    is_row = np.array([parse_row_key(key) is not None for key in keys])
    return is_row if is_row.any() else None
