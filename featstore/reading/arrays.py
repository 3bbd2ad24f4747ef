"""Arrays that come each on its own, and what a job needs of a record short of its values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import FeatstoreError, TooLargeError
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.record import FINGERPRINT, Descriptor, RecordFingerprint
from featstore.native import kernel
from featstore.reading.casts import cast, refusal
from featstore.reading.fetching import Fetching
from featstore.reading.files import OpenFile
from featstore.reading.pipeline import Fetched, Pipeline
from featstore.reading.plans import Plans
from featstore.reading.requests import Form, Requests
from featstore.reading.routing import new_pipeline, record_pipeline
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Location
from featstore.storage.source import Plan

T = TypeVar("T")
_NOWHERE = Location("/")


def read_arrays(
    requests: Requests, handles: HandleCache, dtype: DType | None = None
) -> list[Array]:
    """With their axes as they were written. They may differ in every way."""
    try:
        fetching = Fetching(requests, handles, new_pipeline)
        while (arrays := decode_arrays(fetching, dtype)) is None:
            pass
    except MemoryError:
        raise too_large(requests) from None
    return arrays


def decode_arrays(fetching: Fetched, dtype: DType | None) -> list[Array] | None:
    """None if items failed on the way. The next try raises, unless they were fetched again."""
    fetching.raise_first()
    frames, forms = _decode_each(fetching.pipeline, True, dtype)
    if fetching.settle():
        return None
    if dtype is not None:
        _cast_the_rest(frames, dtype, fetching.requests)
    return list(map(_restored, frames, forms))


def fetch_slice(
    location: Location,
    key: str,
    expected: RecordFingerprint | None,
    start: int | None,
    stop: int | None,
) -> Slice:
    """One array's checked chunks, for copying."""
    fingerprints = expected and FINGERPRINT.pack(*expected)
    requests = Requests([location], [0], [key], [start], [stop], fingerprints)
    fetching = Fetching(requests, default_cache(), record_pipeline)
    while True:
        fetching.raise_first()
        fetching.pipeline.check()
        if not fetching.settle():
            return fetching.pipeline.slice_of(0)


def decode_apart(slices: Sequence[Slice], pooled: bool = False) -> list[Array]:
    """Each slice as a new array, with its axes as they were written.

    Arrays that are dropped together can be `pooled`: they share memory that the next call reuses.
    """
    pipeline = record_pipeline(Requests([_NOWHERE], [0] * len(slices), [""] * len(slices)))
    for item, piece in enumerate(slices):
        pipeline.adopt(item, piece)
    frames, forms = _decode_each(pipeline, pooled)
    if errors := [error for _, error in sorted(pipeline.take_failures().items())]:
        raise errors.pop(0)
    return list(map(_restored, frames, forms))


def decode_slice(piece: Slice) -> Array:
    return decode_apart([piece])[0]


def read_descriptors(
    requests: Requests, handles: HandleCache
) -> list[tuple[Location, Descriptor] | FeatstoreError]:
    """Each item's archive and descriptor, or what keeps us from them."""
    return run_plans(requests, handles, OpenFile.describe)


def run_plans(
    requests: Requests, handles: HandleCache, planner: Callable[[OpenFile, Requests, int], Plan[T]]
) -> list[tuple[Location, T] | FeatstoreError]:
    fetching = Fetching(requests, handles, partial(Plans[T], planner=planner))
    found, locate = fetching.pipeline.results, fetching.requests.location
    return [fetching.errors.get(n) or (locate(n), found[n]) for n in range(len(requests.keys))]


def too_large(requests: Requests) -> TooLargeError:
    return TooLargeError(
        f"{requests.place(0)}: the result does not fit in memory. Read a slice or a smaller "
        "batch; if the array should be small, run `featstore verify`."
    )


def _decode_each(
    pipeline: Pipeline, pooled: bool, dtype: DType | None = None
) -> tuple[list[Array], list[Form]]:
    """As `dtype` where the pipeline can cast to it, and otherwise each in its own."""
    lengths, known, form_of = pipeline.measure()
    lengths, forms = list(map(int, lengths)), [known[number] for number in form_of]
    kinds = [((n, *form.frame_shape), form.dtype) for n, form in zip(lengths, forms, strict=True)]
    cast_items = []
    if dtype is not None:
        casts = [pipeline.can_cast(form.dtype, dtype) for form in known]
        cast_items = [item for item, number in enumerate(form_of) if casts[number]]
        for item in cast_items:
            kinds[item] = kinds[item][0], dtype
    outs = _side_by_side(kinds) if pooled and len(kinds) > 1 else [np.empty(*k) for k in kinds]
    own = dict(enumerate(outs))
    if cast_items:
        pipeline.decode(None, (), None, {item: own.pop(item) for item in cast_items}, dtype)
    if own:
        pipeline.decode(None, (), None, own)
    return outs, forms


def _cast_the_rest(arrays: list[Array], dtype: DType, requests: Requests) -> None:
    for item, values in enumerate(arrays):
        if values.dtype != dtype:
            arrays[item] = np.empty(values.shape, dtype)
            if cause := cast(values, arrays[item]):
                raise refusal(requests.place(item), cause)


def _side_by_side(kinds: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> list[Array]:
    sizes = (-(-math.prod(shape) * dtype.itemsize // 64) * 64 for shape, dtype in kinds)
    *offsets, end = accumulate(sizes, initial=0)
    memory = kernel.new_batch((end,), np.dtype(np.uint8))
    return [np.ndarray(*kind, memory, at) for kind, at in zip(kinds, offsets, strict=True)]


def _restored(frames: Array, form: Form) -> Array:
    if form.time_axis:
        return np.ascontiguousarray(np.moveaxis(frames, 0, form.time_axis))
    return frames.reshape(()) if form.is_scalar else frames
