"""Slices end to end in one array, with no padding."""

from collections.abc import Mapping, Sequence

import numpy as np

from featstore.errors import UsageError
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.native import kernel
from featstore.reading.casts import cast, is_narrowed_well, refusal
from featstore.reading.padded import BatchOptions
from featstore.reading.pipeline import Fetched
from featstore.reading.requests import Form, Requests
from featstore.reading.samples import FieldRead, _read
from featstore.storage.handles import HandleCache


def read_joined(
    requests: Requests, reads: Sequence[FieldRead], usual: Mapping[str, Form], handles: HandleCache
) -> list[Array]:
    """For each field, the items' frames, with time first.

    Without a `dtype` in its options, a field has its `usual` one, which must hold every value. A
    safe cast to a wider dtype is left to the caller, who may keep the frames for long.
    """
    return _read(
        requests, reads, handles, lambda f, read: _joined(f, usual[read.name], read.options)
    )[0]


def read_forms(requests: Requests, read: FieldRead, handles: HandleCache) -> list[Form]:
    """Those that the items have in this field, each once."""
    return _read(requests, [read], handles, lambda f, _: list(_forms(f)[0].values()))[0][0]


def _forms(fetched: Fetched) -> tuple[dict[int, Form], Array, Array]:
    """The forms in use by number, each item's number, and its length."""
    fetched.raise_first()
    lengths, forms, numbers = fetched.pipeline.measure()
    form_of = np.asarray(numbers)
    used = {number: forms[number] for number in np.flatnonzero(np.bincount(form_of)).tolist()}
    return used, form_of, np.asarray(lengths)


def _joined(fetched: Fetched, usual: Form, options: BatchOptions) -> Array | None:
    """None if items failed on the way. The next try raises, unless they were fetched again."""
    pipeline, place, dtype = fetched.pipeline, fetched.requests.place, options.dtype
    used, form_of, lengths = _forms(fetched)
    for number, form in used.items():
        if form.frame_shape != usual.frame_shape:
            raise UsageError(
                f"{place(int((form_of == number).argmax()))} has frames of shape "
                f"{form.frame_shape}, but others have {usual.frame_shape}. Frames of one shape "
                "make a batch: choose those with `store.select`."
            )
    own = {form.dtype for form in used.values()}
    is_left = dtype is None or (own == {usual.dtype} and _is_wider(dtype, usual.dtype))
    target = usual.dtype if dtype is None or is_left else dtype
    joined = kernel.new_batch((int(lengths.sum()), *usual.frame_shape), target)
    if own == {target} or (dtype is not None and all(pipeline.can_cast(o, target) for o in own)):
        pipeline.decode_joined(joined, range(len(lengths)))
        return None if fetched.settle() else joined

    for number, form in used.items():
        items = np.flatnonzero(is_own := form_of == number)
        values = np.empty((lengths[items].sum(), *form.frame_shape), form.dtype)
        pipeline.decode_joined(values, items.tolist())
        if fetched.settle():
            return None
        out = np.empty(values.shape, target)
        if _refused(values, out, options):
            ends = np.cumsum(lengths[items]).tolist()
            for item, start, stop in zip(items.tolist(), [0, *ends], ends, strict=False):
                if cause := _refused(values[start:stop], out[start:stop], options):
                    raise refusal(place(item), cause)
        joined[is_own.repeat(lengths)] = out
    return joined


def _is_wider(dtype: DType, than: DType) -> bool:
    # NumPy calls some casts of ml_dtypes safe that are not.
    return dtype.itemsize > than.itemsize and dtype.kind in "fi" and np.can_cast(than, dtype)


def _refused(values: Array, out: Array, options: BatchOptions) -> str | None:
    """Fills `out`, or says why not."""
    if (cause := cast(values, out)) or options.dtype is not None or values.dtype == out.dtype:
        return cause
    if options.floats is not None and is_narrowed_well(values, out):
        return None
    back = np.empty_like(values)
    is_real = out.dtype.kind == "c" and values.dtype.kind != "c"
    is_back = not cast(out.real if is_real else out, back)
    with np.errstate(invalid="ignore"):
        if is_back and ((back == values) | ((back != back) & (values != values))).all():
            return None
    return f"has {values.dtype} values that would change as {out.dtype}, the other arrays' dtype"
