"""Padded batches: which items fit together, in what dtype, and which may be left out."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import CorruptError, FeatstoreError, UsageError
from featstore.format.dtypes import FLOAT32, FLOAT64, DType, common_dtype
from featstore.format.layout import Array
from featstore.native import kernel
from featstore.reading.arrays import read_descriptors, too_large
from featstore.reading.casts import cast, promote, refusal
from featstore.reading.destination import as_out, as_padding, check_out, check_out_dtype
from featstore.reading.fetching import Fetching
from featstore.reading.pipeline import Fetched, Measures
from featstore.reading.requests import Form, Requests
from featstore.reading.routing import new_pipeline
from featstore.storage.changes import ChangedError
from featstore.storage.handles import HandleCache


class MisfitError(UsageError):
    """An array is sound, but cannot share a batch with the others."""


class Padded(NamedTuple):
    values: Array  # with time on axis 1
    lengths: Array
    skipped: dict[int, str]  # the items that were left out, and why


class BatchOptions(NamedTuple):
    pad_value: Any = 0.0
    out: Any = None  # an array or a tensor
    threads: int = 1
    memory: kernel.Memory | None = None  # for the batch
    skips: bool = False  # damaged and misfit items
    frames_if_empty: int = 0  # on axis 1, so that a model's step still runs
    dtype: DType | None = None
    floats: DType | None = None  # With no `dtype`, float32 and float64 arrays both get this.


def read_padded(requests: Requests, handles: HandleCache, options: BatchOptions) -> Padded:
    make = partial(new_pipeline, threads=as_integer("threads", options.threads, 1))
    try:
        fetching = Fetching(requests, handles, make)
        while (padded := assemble(fetching, handles, options)) is None:
            pass
    except MemoryError:
        raise too_large(requests) from None
    return padded


def assemble(fetching: Fetched, handles: HandleCache, options: BatchOptions) -> Padded | None:
    """None if items failed on the way. The next try leaves them out, and fetches nothing."""
    requests, errors = fetching.requests, fetching.errors
    measures = fetching.pipeline.measure()
    lengths, forms, form_of = measures
    items = intact_items(fetching, len(lengths), options.skips)
    lengths = np.array(lengths, np.int64)
    if errors:
        lengths = lengths[list(items)]
    if len(forms) > 1 or errors:
        forms = [forms[number] for number in np.unique(np.asarray(form_of)[list(items)]).tolist()]
    if len(forms) > 1 and len({form.frame_shape for form in forms}) > 1:
        errors |= _misfits(requests, measures, items, options.skips)
        return None

    if items:
        common = forms[0].dtype if len(forms) == 1 else _common_dtype(forms)
        dtype = _batch_dtype(common, options)
        batch = _batch_for((len(items), int(lengths.max()), *forms[0].frame_shape), dtype, options)
        apart = _decode(fetching, measures, items, batch, as_padding(options.pad_value, dtype))
        if fetching.settle():
            return None
        if apart and not _cast_rows(fetching, apart, items, batch, common, options):
            return None
        batch = batch if options.out is None else options.out
    elif options.out is not None:
        if options.dtype is not None:
            check_out_dtype(as_out(options.out), options.dtype)
        batch = options.out[:0]
    else:
        form = _form_if_empty(requests, handles)
        dtype = _batch_dtype(form.dtype, options)
        batch = np.empty((0, options.frames_if_empty, *form.frame_shape), dtype)
    skipped = {item: str(errors[item]) for item in sorted(errors)}
    return Padded(batch, lengths, skipped)


def _batch_dtype(common: DType, options: BatchOptions) -> DType:
    if options.dtype is not None:
        return options.dtype
    return options.floats if options.floats is not None and common in (FLOAT32, FLOAT64) else common


def intact_items(fetching: Fetched, count: int, skips: bool) -> Sequence[int]:
    """Raises the first failure that may not be skipped."""
    if not (errors := fetching.errors):
        return range(count)
    fetching.raise_first([item for item in errors if not (skips and _is_own(fetching, item))])
    return [item for item in range(count) if item not in errors]


def _is_own(fetching: Fetched, item: int) -> bool:
    """Whether a failure is the item's own. An outage, or a newer or other file, is not."""
    error, origin = fetching.errors[item], fetching.requests.origin
    if isinstance(error, CorruptError) and not isinstance(error, ChangedError):
        return not (origin and origin.was_replaced(item))
    return isinstance(error, MisfitError)


def _decode(
    fetching: Fetched,
    measures: Measures,
    items: Sequence[int],
    batch: Array,
    padding: Array,
) -> dict[int, Array]:
    """Gives the items that the pipeline cannot put in the batch. Their rows are only padded."""
    lengths, forms, form_of = measures
    pipeline, dtype = fetching.pipeline, batch.dtype
    fits = [
        batch.flags.aligned and (form.dtype == dtype or pipeline.can_cast(form.dtype, dtype))
        for form in forms
    ]
    rows, apart = items, {}
    if not all(fits):
        for row, item in enumerate(items):
            if not fits[form_of[item]]:
                form = forms[form_of[item]]
                apart[item] = np.empty((lengths[item], *form.frame_shape), form.dtype)
                batch[row, lengths[item] :] = padding
        rows = [-1 if item in apart else item for item in items]
    pipeline.decode(batch, rows, padding, apart)
    return apart


def _cast_rows(
    fetching: Fetched,
    apart: dict[int, Array],
    items: Sequence[int],
    batch: Array,
    common: DType,
    options: BatchOptions,
) -> bool:
    """False if some do not fit. A refused `dtype` is no fault of an item, so none is skipped."""
    place, misfits = fetching.requests.place, {}
    for row, item in enumerate(items):
        if (values := apart.pop(item, None)) is None:
            continue
        out = batch[row, : len(values)]
        if options.dtype is not None:
            if cause := cast(values, out, common):
                raise refusal(place(item), cause)
        elif not promote(values, out):
            misfits[item] = MisfitError(
                f"{place(item)} has {values.dtype} values that would change as {batch.dtype}, the "
                "batch's common dtype. Read it separately, or give a dtype."
            )
    fetching.errors.update(misfits)
    return not misfits


def _common_dtype(forms: Sequence[Form]) -> DType:
    """An array with no values has no say, since `[]` is float64 by accident."""
    dtypes = [form.dtype for form in forms if form.has_values] or [form.dtype for form in forms]
    return common_dtype(dtypes)


def _misfits(
    requests: Requests, measures: Measures, items: Sequence[int], skips: bool
) -> dict[int, FeatstoreError]:
    shapes = {item: measures.forms[measures.form_of[item]].frame_shape for item in items}
    kept = shapes[items[0]]
    if skips:
        usual = requests.origin and requests.origin.usual_form(requests.field)
        counts = Counter(shapes.values())
        kept = (
            usual.frame_shape
            if usual and usual.frame_shape in counts
            else counts.most_common(1)[0][0]
        )
    example = requests.place(next(item for item in items if shapes[item] == kept))
    return {
        item: MisfitError(
            f"{example} has frames of shape {kept}, but {requests.place(item)} has {shape}. The "
            "arrays of a batch may differ only in length: read these separately."
        )
        for item, shape in shapes.items()
        if shape != kept
    }


def _form_if_empty(requests: Requests, handles: HandleCache) -> Form:
    """That of the arrays that were skipped, if their descriptors are intact."""
    if not requests.origin:
        return Form(FLOAT32, ())
    if requests.rows:
        columns, column_of = requests.rows.columns[requests.field.slot if requests.field else 0]
        return Form.of(columns[column_of[0]].layout)
    for found in read_descriptors(requests, handles):
        if not isinstance(found, FeatstoreError):
            return Form.of(found[1].locator.layout)
    return requests.origin.usual_form(requests.field) or Form(FLOAT32, ())


def _batch_for(shape: tuple[int, ...], dtype: DType, options: BatchOptions) -> Array:
    if options.out is None:
        return kernel.new_batch(shape, dtype, options.memory)
    out = as_out(options.out)
    check_out(out, shape, dtype)
    return out
