"""Padded batches: which items fit together, in what dtype, and which may be left out."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import CorruptError, FeatstoreError, UsageError
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Array
from featstore.native import kernel
from featstore.reading.arrays import new_pipeline, read_descriptors, too_large
from featstore.reading.fetching import Fetching
from featstore.reading.pipeline import Measures, Pipeline
from featstore.reading.requests import Form, Requests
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
    out: Array | None = None
    threads: int = 1
    memory: Array | None = None  # bytes in which the batch lies, if it fits
    skips: bool = False  # damaged and misfit items
    frames_if_empty: int = 0  # on axis 1, so that a model's step still runs


def read_padded(requests: Requests, handles: HandleCache, options: BatchOptions) -> Padded:
    make = partial(new_pipeline, threads=as_integer("threads", options.threads, 1))
    try:
        fetching = Fetching(requests, handles, make)
        while (padded := _assemble(fetching, handles, options)) is None:
            pass
    except MemoryError:
        raise too_large(requests) from None
    return padded


def _assemble(
    fetching: Fetching[Pipeline], handles: HandleCache, options: BatchOptions
) -> Padded | None:
    """None if items failed on the way. The next try leaves them out, and fetches nothing."""
    requests, errors = fetching.requests, fetching.errors
    measures = fetching.pipeline.measure()
    lengths, forms, form_of = measures
    items: Sequence[int] = range(len(lengths))
    if errors:
        fetching.raise_first([n for n in errors if not (options.skips and _is_own(fetching, n))])
        items = [item for item in items if item not in errors]
        lengths = [lengths[item] for item in items]
    if len(forms) > 1 or errors:
        forms = [forms[number] for number in {form_of[item] for item in items}]
    if len(forms) > 1 and len({form.frame_shape for form in forms}) > 1:
        errors |= _misfits(requests, measures, items, options.skips)
        return None

    if items:
        dtype = forms[0].dtype if len(forms) == 1 else _common_dtype(forms)
        batch = _batch_for((len(items), max(lengths), *forms[0].frame_shape), dtype, options)
        if not _decode(fetching, measures, items, batch, _as_padding(options.pad_value, dtype)):
            return None
    elif options.out is not None:
        batch = options.out[:0]
    else:
        form = _form_if_empty(requests, handles)
        batch = np.empty((0, options.frames_if_empty, *form.frame_shape), form.dtype)
    skipped = {item: str(errors[item]) for item in sorted(errors)}
    return Padded(batch, np.array(lengths, np.int64), skipped)


def _is_own(fetching: Fetching[Pipeline], item: int) -> bool:
    """Whether a failure is the item's own. An outage, or a newer or other file, is not."""
    error, origin = fetching.errors[item], fetching.requests.origin
    if isinstance(error, CorruptError) and not isinstance(error, ChangedError):
        return not (origin and origin.was_replaced(item))
    return isinstance(error, MisfitError)


def _decode(
    fetching: Fetching[Pipeline],
    measures: Measures,
    items: Sequence[int],
    batch: Array,
    padding: Array,
) -> bool:
    lengths, forms, form_of = measures
    rows, apart = items, {}
    if not batch.flags.aligned or any(form.dtype != batch.dtype for form in forms):
        for item in items:
            form = forms[form_of[item]]
            if form.dtype != batch.dtype or not batch.flags.aligned:
                apart[item] = np.empty((lengths[item], *form.frame_shape), form.dtype)
        rows = [-1 if item in apart else item for item in items]
    fetching.pipeline.decode(batch, rows, padding, apart)
    if fetching.settle():
        return False
    for row, item in enumerate(items if apart else ()):
        if item in apart:
            batch[row, lengths[item] :] = padding
            if not _cast(apart.pop(item), batch[row, : lengths[item]]):
                fetching.errors[item] = MisfitError(
                    f"{fetching.requests.place(item)} has {forms[form_of[item]].dtype} values that "
                    f"would change as {batch.dtype}, the batch's common dtype. Read it separately."
                )
                return False
    return True


def _cast(values: Array, out: Array) -> bool:
    """False if a value has changed, as a 64-bit integer can in the widest float."""
    if not values.size:
        return True
    out[...] = values
    if values.dtype.kind not in "iu" or values.itemsize < 8 or out.dtype.kind in "iu":
        return True
    if out.real.max() >= 2.0 ** (64 - (values.dtype.kind == "i")):
        return False
    return np.array_equal(out.real.astype(values.dtype), values)


def _common_dtype(forms: Sequence[Form]) -> np.dtype[Any]:
    """An array with no values has no say, since `[]` is float64 by accident."""
    dtypes = [form.dtype for form in forms if form.has_values] or [form.dtype for form in forms]
    return np.result_type(*dtypes)


def _misfits(
    requests: Requests, measures: Measures, items: Sequence[int], skips: bool
) -> dict[int, FeatstoreError]:
    shapes = {item: measures.forms[measures.form_of[item]].frame_shape for item in items}
    kept = shapes[items[0]]
    if skips:
        usual = requests.origin and requests.origin.usual_form()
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
    for found in read_descriptors(requests, handles):
        if not isinstance(found, FeatstoreError):
            return Form.of(found[1].locator.layout)
    return requests.origin.usual_form() or Form(FLOAT32, ())


def _batch_for(shape: tuple[int, ...], dtype: np.dtype[Any], options: BatchOptions) -> Array:
    if (out := options.out) is None:
        return kernel.new_batch(shape, dtype, options.memory)
    if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
        raise UsageError("out must be a writable, C-contiguous NumPy array.")
    if (
        out.ndim < 2
        or (len(out), *out.shape[2:]) != (shape[0], *shape[2:])
        or out.shape[1] < shape[1]
    ):
        raise UsageError(
            f"out has shape {out.shape}; the batch needs {shape}, or longer on axis 1."
        )
    if out.dtype != dtype:
        raise UsageError(f"out has dtype {out.dtype}, and the batch needs {dtype}.")
    return out


def _as_padding(pad_value: Any, dtype: np.dtype[Any]) -> Array:
    try:
        with np.errstate(over="ignore", invalid="raise"):
            padding = np.array(pad_value, dtype)
        if (
            padding.ndim == 0
            and pad_value is not None
            and (dtype.kind in "fc" or padding == pad_value)
        ):
            return padding
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise UsageError(f"pad_value {pad_value!r} is not a value of the batch's dtype, {dtype}.")
