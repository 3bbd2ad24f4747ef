"""Reads several fields of the same samples together: a pipeline for each, through one fetch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.errors import CorruptError, placed, quoted
from featstore.format.dtypes import DType
from featstore.format.fields import Field, FieldKind
from featstore.format.layout import Array
from featstore.reading.arrays import decode_arrays, too_large
from featstore.reading.destination import PaddingError
from featstore.reading.fetching import Fetching
from featstore.reading.kernel_pipeline import KernelPipeline
from featstore.reading.padded import BatchOptions, Padded, assemble, intact_items
from featstore.reading.pipeline import Failures, Pipeline
from featstore.reading.requests import Ends, Requests
from featstore.reading.routing import SideBySide, new_pipelines
from featstore.storage.handles import HandleCache
from featstore.storage.source import Source

T = TypeVar("T")
_PYTHON_NUMBERS = frozenset(map(np.dtype, (bool, np.int64, np.float64, np.complex128)))


class FieldRead(NamedTuple):
    name: str
    field: Field | None  # None for plain arrays, which a join has given a name
    options: BatchOptions
    starts: Ends = None
    stops: Ends = None


class FieldBatch(NamedTuple):
    values: Any  # an array, or a list of text or bytes
    lengths: Array | None  # of an array field


def read_fields_padded(
    requests: Requests, reads: Sequence[FieldRead], handles: HandleCache
) -> tuple[list[FieldBatch], dict[int, str]]:
    """Also gives the items that were left out of every field, and why."""
    batches, errors = _read(requests, reads, handles, partial(_batch, handles=handles))
    return batches, {item: str(errors[item]) for item in sorted(errors)}


def read_fields(
    requests: Requests, reads: Sequence[FieldRead], handles: HandleCache
) -> list[list[Any]]:
    """For each field, each sample's value as it was written."""
    return _read(requests, reads, handles, _values)[0]


class _Pipelines(SideBySide):
    """One `Fetcher` for all fields, so that they come from one version of a file."""

    def __init__(self, reads: Sequence[FieldRead], requests: Requests) -> None:
        self.requests = [
            requests._replace(field=read.field, starts=read.starts, stops=read.stops)
            for read in reads
        ]
        super().__init__(new_pipelines(self.requests, reads[0].options.threads))
        self._on_kernel = [one for one in self.each if isinstance(one, KernelPipeline)]

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        if len(self._on_kernel) > 1:
            KernelPipeline.read_together(self._on_kernel, file, source)
        return super().read(file, source, must_wait)


class _OneField:
    """What decoding sees of the fetch. A sample that fails in any field has failed in all."""

    def __init__(self, fetching: Fetching[_Pipelines], number: int) -> None:
        self._fetching, self._number = fetching, number
        self.settle, self.raise_first = fetching.settle, fetching.raise_first

    @property
    def requests(self) -> Requests:
        return self._fetching.pipeline.requests[self._number]

    @property
    def pipeline(self) -> Pipeline:
        return self._fetching.pipeline.each[self._number]

    @property
    def errors(self) -> Failures:
        return self._fetching.errors


def _read(
    requests: Requests,
    reads: Sequence[FieldRead],
    handles: HandleCache,
    decode: Callable[[_OneField, FieldRead], T | None],
) -> tuple[list[T], Failures]:
    results: list[T] = []
    try:
        fetching = Fetching(requests, handles, partial(_Pipelines, reads))
        while (number := len(results)) < len(reads):
            one = _OneField(fetching, number)
            result = None if _has_other_kinds(one, reads[number]) else decode(one, reads[number])
            results = [] if result is None else [*results, result]
    except MemoryError:
        raise too_large(requests) from None
    return results, fetching.errors


def _has_other_kinds(fetched: _OneField, read: FieldRead) -> bool:
    """Notes the items whose sound bytes are not what the field is said to hold."""
    if (field := read.field) is None or field.is_array:
        return False
    _, forms, form_of = fetched.pipeline.measure()
    if field.is_string:
        fits = [f.dtype == np.uint8 and not (f.frame_shape or f.is_scalar) for f in forms]
    else:
        fits = [form.is_scalar for form in forms]
    if all(fits):
        return False
    others = [n for n, form in enumerate(form_of) if n not in fetched.errors and not fits[form]]
    fetched.errors.update({item: _other_kind(fetched, item, field) for item in others})
    return bool(others)


def _batch(fetched: _OneField, read: FieldRead, handles: HandleCache) -> FieldBatch | None:
    if read.field and read.field.is_string:
        strings = _strings(fetched, read.field, read.options.skips)
        return None if strings is None else FieldBatch(strings, None)
    try:
        padded: Padded | None = assemble(fetched, handles, read.options)
    except PaddingError as error:
        advice = "Give each field its own, in a dict."
        raise placed(error, f"field {quoted(read.name)}", advice) from None
    if padded is None:
        return None
    if read.field and not read.field.is_array:
        return FieldBatch(padded.values.reshape(-1), None)
    return FieldBatch(padded.values, padded.lengths)


def _values(fetched: _OneField, read: FieldRead) -> list[Any] | None:
    if read.field and read.field.is_string:
        return _strings(fetched, read.field, False)
    arrays = decode_arrays(fetched, read.options.dtype)
    if arrays is None or read.field is None or read.field.is_array:
        return arrays
    return [_number(array, read.options.dtype) for array in arrays]


def _number(array: Array, asked: DType | None) -> Any:
    """Python's own type, where that says as much as NumPy's."""
    return array.item() if asked is None and array.dtype in _PYTHON_NUMBERS else array[()]


def _strings(fetched: _OneField, field: Field, skips: bool) -> list[Any] | None:
    lengths = list(map(int, fetched.pipeline.measure().lengths))
    items = intact_items(fetched, len(lengths), skips)
    ends = list(accumulate(map(lengths.__getitem__, items), initial=0))
    joined = np.empty(ends[-1], np.uint8)
    fetched.pipeline.decode_joined(joined, items)
    if fetched.settle():
        return None
    data = joined.tobytes()
    strings = [data[start:stop] for start, stop in pairwise(ends)]
    if field.kind is FieldKind.BYTES:
        return strings
    try:
        return list(map(bytes.decode, strings))
    except UnicodeDecodeError as error:
        item = items[strings.index(error.object)]
        fetched.errors[item] = _other_kind(fetched, item, field)
    return None


def _other_kind(fetched: _OneField, item: int, field: Field) -> CorruptError:
    return CorruptError(
        f"{fetched.requests.place(item)}: its value is not {field.kind.phrase}. "
        "Run `featstore verify`."
    )
