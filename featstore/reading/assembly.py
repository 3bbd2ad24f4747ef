"""Decodes one fetched field into its result: separate values, a padded batch, or joined frames.

Each public function here is a step for `read.read`. When items fail in a step, it raises
`ItemsFailed`, and `read` runs it again. It then raises their error, or leaves them out.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from featstore.codecs.rows import can_cast
from featstore.errors import CorruptError, UsageError, quoted
from featstore.format.dtypes import FLOAT32, FLOAT64, DType, common_dtype, is_tensor, to_array
from featstore.format.fields import LENGTHS_SUFFIX, FieldKind
from featstore.format.layout import Array
from featstore.native import kernel
from featstore.reading.casts import as_padding, cast, promote, refusal
from featstore.reading.chained import Fetched
from featstore.reading.fetching import Failures, raise_first
from featstore.reading.requests import FieldRead, Form, Measures
from featstore.storage.changes import ChangedError
from featstore.types import Padding

MASK_SUFFIX, OFFSETS_SUFFIX = "_mask", "_offsets"
_MAX_OFFSET = 2**31 - 1
_ARRAY, _NUMBER, _TEXT = FieldKind.ARRAY, FieldKind.NUMBER, FieldKind.TEXT  # quicker to look up
_PYTHON_NUMBERS = frozenset(map(np.dtype, (bool, np.int64, np.float64, np.complex128)))


class MisfitError(UsageError):
    """An array is intact, but cannot share a batch with the others."""


class Padded(NamedTuple):
    """One field of a batch."""

    values: Any  # an array with time on axis 1, an array of numbers, or a list of text or bytes
    lengths: Array | None  # for a field of arrays

    def extras(self, read: FieldRead) -> dict[str, Array]:
        """Returns what a batch has beside the values, by the suffix of its name."""
        if self.lengths is None:
            return {}
        extras = {LENGTHS_SUFFIX: self.lengths}
        if read.padding == "none":
            extras[OFFSETS_SUFFIX] = offsets_of(self.lengths)
        elif read.has_mask:
            extras[MASK_SUFFIX] = mask_of(self.lengths, self.values.shape[1], read.padding)
        return extras

    def as_tuple(self, read: FieldRead) -> tuple[Array, ...]:
        return self.values, *self.extras(read).values()


def mask_of(lengths: Array, width: int, padding: Padding) -> Array:
    """Returns which frames of a padded batch are real."""
    frames = np.arange(width, 0, -1) if padding == "left" else np.arange(1, width + 1)
    mask: Array = frames <= lengths[:, None]
    return mask


def offsets_of(lengths: Array) -> Array:
    """Returns where each item starts among frames that lie end to end, and then their end."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    offsets[1:] = ends = np.add.accumulate(lengths)
    if len(ends) and ends[-1] > _MAX_OFFSET:
        raise UsageError(
            f"the batch has {ends[-1]:,} frames, and its int32 offsets can count "
            f"{_MAX_OFFSET:,}. Use smaller batches."
        )
    return offsets


# Separate values


def as_values(fetched: Fetched, read: FieldRead) -> list[Any]:
    """Returns each item's value as it was written. Arrays may differ in every way."""
    if fetched.errors:
        raise_first(fetched.errors)
    kind, dtype = read.kind, read.dtype
    if kind is not _ARRAY and kind is not _NUMBER:
        return _strings(fetched, read, None)
    arrays = fetched.values(None, dtype, False, read.is_pooled)
    if dtype is None and kind is _ARRAY:
        return arrays
    for item, values in enumerate(arrays):
        if dtype is not None and values.dtype != dtype:
            arrays[item] = np.empty(values.shape, dtype)
            if cause := cast(values, arrays[item]):
                raise refusal(fetched.requests.origin(item, read.field), cause)
        if kind is _NUMBER:
            if values.ndim:
                reject_wrong_kind(fetched, read, [item])
            arrays[item] = as_number(arrays[item], dtype)
    return arrays


def as_number(array: Array, asked: DType | None) -> Any:
    """Returns a Python number if that says as much as a NumPy scalar would."""
    return array.item() if asked is None and array.dtype in _PYTHON_NUMBERS else array[()]


def _strings(fetched: Fetched, read: FieldRead, items: Sequence[int] | None) -> list[Any]:
    strings, is_text, wrong = fetched.values(items, None, True, False), read.kind is _TEXT, []
    for number, string in enumerate(strings):
        try:
            if isinstance(string, bytes):
                strings[number] = string.decode() if is_text else string
                continue
        except UnicodeDecodeError:
            pass
        wrong.append(number if items is None else items[number])
    if wrong:
        reject_wrong_kind(fetched, read, wrong)
    return strings


def reject_wrong_kind(fetched: Fetched, read: FieldRead, items: list[int]) -> NoReturn:
    """Fails items whose bytes are intact, but are not the kind of value that their field holds."""
    cause = f"its value is not {read.field.kind.phrase}. Run `featstore verify`."
    origin = fetched.requests.origin
    fetched.reject({item: CorruptError(f"{origin(item, read.field)}: {cause}") for item in items})


def _measure(fetched: Fetched, read: FieldRead) -> Measures:
    """Returns the items' lengths and forms, after checking that numbers are numbers."""
    _, forms, form_of = measures = fetched.measure()
    if read.kind is _NUMBER and not all(form.is_scalar for form in forms):
        intact = (item for item in range(len(form_of)) if item not in fetched.errors)
        if wrong := [item for item in intact if not forms[form_of[item]].is_scalar]:
            reject_wrong_kind(fetched, read, wrong)
    return measures


def as_stacked(fetched: Fetched, read: FieldRead) -> Array | list[Any]:
    """Returns the values as the rows of one array, or as a list if they cannot share one."""
    if read.kind in (_ARRAY, _NUMBER) and not fetched.errors:
        lengths, forms, _ = _measure(fetched, read)
        if len(forms) == 1 and lengths.min() == lengths.max():
            dtype, frame_shape, time_axis, is_scalar, _ = forms[0]
            stacked = np.empty((len(lengths), lengths[0], *frame_shape), dtype)
            fetched.decode_joined(stacked.reshape(len(lengths) * lengths[0], *frame_shape))
            fetched.confirm()
            return stacked[:, 0] if is_scalar else np.moveaxis(stacked, 1, time_axis + 1)
    return as_values(fetched, read)


# Padded batches


def as_padded(fetched: Fetched, read: FieldRead) -> Padded:
    """Returns the items as a batch, without the failed ones if the read `skips` those."""
    if read.kind is not _ARRAY and read.kind is not _NUMBER:
        return Padded(_strings(fetched, read, _intact_items(fetched, read.skips)), None)
    lengths, forms, form_of = measures = _measure(fetched, read)
    items = _intact_items(fetched, read.skips)
    if fetched.errors:
        lengths = lengths[list(items)]
        forms = [forms[number] for number in sorted(set(form_of[list(items)].tolist()))]
    if items:
        if len(forms) > 1 and len({form.frame_shape for form in forms}) > 1:
            fetched.reject(_misfits(fetched, read, measures, items))
        common = forms[0].dtype if len(forms) == 1 else _common_dtype(forms)
        if read.padding == "none":
            shape = int(lengths.sum()), *forms[0].frame_shape
        else:
            shape = len(items), read.padded_length(int(lengths.max())), *forms[0].frame_shape
        batch = _batch_for(shape, _batch_dtype(common, read), read)
        if places := _decode_rows(fetched, read, measures, items, batch):
            _cast_rows(fetched, read, measures, places, common)
        batch = batch if read.out is None else read.out
    else:
        batch = _empty_batch(fetched, read)
    return Padded(batch.reshape(-1), None) if read.kind is _NUMBER else Padded(batch, lengths)


def _intact_items(fetched: Fetched, skips: bool) -> Sequence[int]:
    """Returns the items that have not failed. Raises the first failure that may not be skipped."""
    count = len(fetched.requests.keys)
    if not (errors := fetched.errors):
        return range(count)
    raise_first(errors, [item for item in errors if not (skips and _is_skippable(fetched, item))])
    return [item for item in range(count) if item not in errors]


def _is_skippable(fetched: Fetched, item: int) -> bool:
    """Whether the fault lies in the item itself, and not in an outage or a replaced file."""
    error = fetched.errors[item]
    if isinstance(error, CorruptError) and not isinstance(error, ChangedError):
        return not fetched.requests.was_replaced(item)
    return isinstance(error, MisfitError)


def _misfits(fetched: Fetched, read: FieldRead, found: Measures, items: Sequence[int]) -> Failures:
    """Returns an error for each item whose frames have another shape than the batch keeps."""
    origin = partial(fetched.requests.origin, field=read.field)
    shapes = {item: found.forms[found.form_of[item]].frame_shape for item in items}
    kept = shapes[items[0]]
    if read.skips:
        usual, counts = fetched.requests.usual_form(read.field), Counter(shapes.values())
        kept = counts.most_common(1)[0][0]
        if usual and usual.frame_shape in counts:
            kept = usual.frame_shape
    example = origin(next(item for item in items if shapes[item] == kept))
    return {
        item: MisfitError(
            f"{example} has frames of shape {kept}, but {origin(item)} has {shape}. The arrays of "
            "a batch may differ only on their time axis. If time is not axis 0, write them with "
            "time_axis=. To batch by shape, pass groups=store.shapes."
        )
        for item, shape in shapes.items()
        if shape != kept
    }


def _common_dtype(forms: Sequence[Form]) -> DType:
    """Arrays without values do not count, since `[]` is float64 by accident."""
    dtypes = [form.dtype for form in forms if form.has_values] or [form.dtype for form in forms]
    return common_dtype(dtypes)


def _batch_dtype(common: DType, read: FieldRead) -> DType:
    if read.dtype is not None:
        return read.dtype
    if read.float_dtype is not None and common in (FLOAT32, FLOAT64):
        return read.float_dtype
    return common


def _batch_for(shape: tuple[int, ...], dtype: DType, read: FieldRead) -> Array:
    if read.out is None:
        return kernel.new_batch(shape, dtype, read.memory)
    out = _memory_of(read.out, dtype)
    if out.ndim < 2 or out.shape[1] < shape[1] or (len(out), shape[1], *out.shape[2:]) != shape:
        raise UsageError(
            f"out has shape {out.shape}; the batch needs {shape}, or longer on axis 1."
        )
    return out


def _memory_of(out: Any, dtype: DType) -> Array:
    """Returns the memory of an array or a tensor, which is about to be overwritten."""
    array: Array = _tensor_memory(out) if is_tensor(out) else out
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable):
        raise UsageError("out must be a writable, C-contiguous NumPy array, or a CPU tensor.")
    if array.dtype != dtype:
        raise UsageError(
            f"out has dtype {array.dtype}, and the batch needs {dtype}. To cast the batch, give "
            f"dtype='{array.dtype}'."
        )
    return array


def _tensor_memory(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise UsageError(f"out is on the device {tensor.device}. Give a CPU tensor, and move that.")
    if tensor.requires_grad:
        raise UsageError("out requires a gradient, so it cannot be overwritten. Give out.detach().")
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (is_dense and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        raise UsageError(
            "out must be a dense, contiguous tensor, and no conjugate or negative view."
        )
    array = to_array(tensor)
    # A backward pass that needs the old values then fails, rather than use the new ones.
    if not tensor.is_inference() and hasattr(torch.autograd.graph, "increment_version"):
        torch.autograd.graph.increment_version(tensor)
    return array


def _decode_rows(
    fetched: Fetched, read: FieldRead, measures: Measures, items: Sequence[int], batch: Array
) -> dict[int, Array]:
    """Fills the batch, except for items that the kernel cannot cast. Returns their places in it."""
    lengths, forms, form_of = measures
    dtype, pads_left = batch.dtype, read.padding == "left"
    fits = [
        batch.flags.aligned and (form.dtype == dtype or can_cast(form.dtype, dtype))
        for form in forms
    ]
    places: dict[int, Array] = {}
    if read.padding != "none":
        padding, rows = as_padding(read.pad_value, dtype), items
        if padding is None:
            cause = f"pad_value {read.pad_value!r} is not a value of the batch's dtype, {dtype}."
            of_field = f"field {quoted(read.name)}: {cause} Give each field its own, in a dict."
            raise UsageError(of_field if read.name else cause)
        if not all(fits):
            for row, item in zip(batch, items, strict=True):
                if not fits[form_of[item]]:
                    start = len(row) - lengths[item] if pads_left else 0
                    row[:start] = row[start + lengths[item] :] = padding
                    places[item] = row[start : start + lengths[item]]
            rows = [-1 if item in places else item for item in items]
        fetched.decode_padded(batch, rows, padding, pads_left)
    elif all(fits):
        fetched.decode_joined(batch, items)
    else:
        ends = accumulate((lengths[item] for item in items), initial=0)
        places = {item: batch[a:b] for item, (a, b) in zip(items, pairwise(ends), strict=True)}
    fetched.confirm()
    return places


def _cast_rows(
    fetched: Fetched, read: FieldRead, measures: Measures, places: dict[int, Array], common: DType
) -> None:
    """Casts items into their places, and rejects those whose values would change.

    A `dtype` that cannot hold a value is the caller's fault, so that is raised and never skipped.
    """
    origin, misfits = partial(fetched.requests.origin, field=read.field), Failures()
    arrays = fetched.values(list(places), None, False, True)
    for (item, out), array in zip(places.items(), arrays, strict=True):
        time_axis = measures.forms[measures.form_of[item]].time_axis
        values = np.moveaxis(np.atleast_1d(array), time_axis, 0)
        if read.dtype is not None:
            if cause := cast(values, out, common):
                raise refusal(origin(item), cause)
        elif not promote(values, out):
            misfits[item] = MisfitError(
                f"{origin(item)} has {values.dtype} values that would change as {out.dtype}, the "
                "batch's common dtype. Read it separately, or give a dtype."
            )
    if misfits:
        fetched.reject(misfits)


def _empty_batch(fetched: Fetched, read: FieldRead) -> Any:
    if read.out is not None:
        if read.dtype is not None:
            _memory_of(read.out, read.dtype)
        return read.out[:0]
    form = fetched.requests.usual_form(read.field) or Form(FLOAT32, ())
    axes = (0,) if read.padding == "none" else (0, read.padded_length(read.frames_if_empty))
    return np.empty((*axes, *form.frame_shape), _batch_dtype(form.dtype, read))


# Frames end to end


def as_forms(fetched: Fetched, read: FieldRead) -> list[Form]:
    """Returns the forms that the items have, without repeats. It decodes nothing."""
    raise_first(fetched.errors)
    return _measure(fetched, read).forms


def as_joined(fetched: Fetched, read: FieldRead) -> Array:
    """Returns the items' frames in one array, with time first and no padding.

    Without a `dtype`, it has that of the `usual_form`, which must hold every value. A safe cast to
    a wider dtype is left to the caller, who may keep the frames in memory for a long time.
    """
    raise_first(fetched.errors)
    lengths, forms, form_of = _measure(fetched, read)
    usual, dtype, origin = read.usual_form, read.dtype, fetched.requests.origin
    assert usual
    for number, form in enumerate(forms):
        if form.frame_shape != usual.frame_shape:
            raise UsageError(
                f"{origin(int((form_of == number).argmax()), read.field)} has frames of shape "
                f"{form.frame_shape}, but others have {usual.frame_shape}. Frames of one shape "
                "make a batch: choose those with `store.select`."
            )
    own = {form.dtype for form in forms}
    keeps_dtype = dtype is None or (own == {usual.dtype} and _is_wider(dtype, usual.dtype))
    target = usual.dtype if dtype is None or keeps_dtype else dtype
    joined = kernel.new_batch((int(lengths.sum()), *usual.frame_shape), target)
    if own == {target} or (dtype is not None and all(can_cast(o, target) for o in own)):
        fetched.decode_joined(joined)
        fetched.confirm()
        return joined

    for number, form in enumerate(forms):
        items = np.flatnonzero(is_own := form_of == number)
        values = np.empty((lengths[items].sum(), *form.frame_shape), form.dtype)
        fetched.decode_joined(values, items)
        fetched.confirm()
        out = np.empty(values.shape, target)
        if _cast_frames(values, out, read):  # Find the item, to name it.
            ends = np.cumsum(lengths[items]).tolist()
            for item, start, stop in zip(items.tolist(), [0, *ends], ends, strict=False):
                if cause := _cast_frames(values[start:stop], out[start:stop], read):
                    raise refusal(origin(item, read.field), cause)
        joined[is_own.repeat(lengths)] = out
    return joined


def _is_wider(dtype: DType, than: DType) -> bool:
    # NumPy calls some casts of ml_dtypes safe that are not.
    return dtype.itemsize > than.itemsize and dtype.kind in "fi" and np.can_cast(than, dtype)


def _cast_frames(values: Array, out: Array, read: FieldRead) -> str | None:
    """Casts the values into `out`, or returns why that is refused."""
    if (cause := cast(values, out)) or read.dtype is not None or values.dtype == out.dtype:
        return cause
    back = np.empty_like(values)
    is_real = out.dtype.kind == "c" and values.dtype.kind != "c"
    is_back = not cast(out.real if is_real else out, back)
    with np.errstate(invalid="ignore"):
        if is_back and ((back == values) | ((back != back) & (values != values))).all():
            return None
    return f"has {values.dtype} values that would change as {out.dtype}, the other arrays' dtype"
