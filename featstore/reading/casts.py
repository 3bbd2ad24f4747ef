"""`dtype=`: what it takes, and the casts that the kernel leaves to NumPy."""

from typing import Any

import numpy as np

from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.errors import UnsupportedError, UsageError
from featstore.format.dtypes import (
    FLOAT32,
    FLOAT64,
    ML_DTYPE_NAMES,
    DType,
    code_of,
    dtype_named,
    dtype_of,
    is_torch_dtype,
    numpy_dtype,
)
from featstore.format.layout import Array

DTypeLike = Any  # a name, or a dtype of NumPy, ml_dtypes or torch
_HALF_STEP = 2.0 ** (SPEECH_TICK_POWER - 1)


def as_dtype(given: DTypeLike) -> DType | None:
    if given is None:
        return None
    if is_torch_dtype(given):
        dtype = numpy_dtype(given)
    elif not isinstance(given, str) or (dtype := dtype_named(given)) is None:
        try:
            dtype = np.dtype(given)
        except (TypeError, ValueError, SyntaxError):
            dtype = None
    if dtype is None or not code_of(dtype):
        raise UnsupportedError(
            f"dtype is a bool, integer, float or complex type in this machine's byte order, such "
            f"as 'float32' or 'int64', or one of {', '.join(ML_DTYPE_NAMES)}; not {given!r:.80}."
        )
    return dtype_of(code_of(dtype))  # not an alias, such as ulonglong, which torch may not know


def cast(values: Array, out: Array, via: DType | None = None) -> str | None:
    """Fills `out` with `values.astype(via).astype(out.dtype)`, or says why that is refused.

    Some casts round twice inside, so the dtype that they start from can change the last bit.
    """
    if not values.size:
        return None
    if values.dtype.kind == "c" and out.dtype.kind != "c":
        return f"has {values.dtype} values, and {out.dtype} has no imaginary part"
    is_exact = out.dtype.kind in "biu"
    if via is not None and via != values.dtype and not is_exact:
        # Real values stay real, so that only a complex array is refused.
        is_real = via.kind == "c" and values.dtype.kind != "c"
        wider = np.empty(values.shape, np.finfo(via).dtype if is_real else via)
        values = wider if promote(values, wider) else values
    if not np.can_cast(values.dtype, out.dtype, "unsafe"):  # Older ml_dtypes lack a few pairs.
        values = values.astype(np.float32)
    with np.errstate(all="ignore"):  # as quiet as the kernel
        out[...] = values
        if is_exact and (changed := _first_changed(values, out)) is not None:
            return f"has the {values.dtype} value {changed}, which {out.dtype} cannot hold"
    return None


def refusal(place: str, cause: str) -> UsageError:
    return UsageError(f"{place} {cause}. Ask for another dtype, or convert the result yourself.")


def promote(values: Array, out: Array) -> bool:
    """To a common dtype. False if a value changes, as a 64-bit integer can in the widest float."""
    if not values.size:
        return True
    with np.errstate(invalid="ignore", over="ignore"):  # a signalling NaN
        out[...] = values
    if out.itemsize < values.itemsize:
        return is_narrowed_well(values, out)
    if values.dtype.kind not in "iu" or values.itemsize < 8 or out.dtype.kind in "iu":
        return True
    if out.real.max() >= 2.0 ** (64 - (values.dtype.kind == "i")):
        return False
    return np.array_equal(out.real.astype(values.dtype), values)


def is_narrowed_well(values: Array, out: Array) -> bool:
    """Whether a loader may give these float64 frames as `out`, beside arrays that were rounded.

    It may unless a value overflows, or most of a column moves by more than the default step would
    move it, as times since 1970 do.
    """
    if (values.dtype, out.dtype) != (FLOAT64, FLOAT32):
        return False
    with np.errstate(invalid="ignore"):
        errors = np.abs(out - values)
    return not (np.isinf(errors).any() or ((errors > _HALF_STEP).mean(0) > 0.5).any())


def _first_changed(values: Array, out: Array) -> int | float | None:
    """`out` holds integers. Past its range a cast gives anything, so the range is tested first."""
    if values.dtype.kind in "biu" and np.can_cast(values.dtype, out.dtype):
        return None
    is_integer = values.dtype.kind in "iu"
    if not is_integer and values.itemsize < 4:
        values = values.astype(np.float32)
    low, high = (0, 1) if out.dtype == bool else (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    ends: list[int | float] = [values.min().item(), values.max().item()]
    if outside := [end for end in ends if not low <= end <= high]:  # Python compares exactly.
        return outside[0]
    if is_integer or not (is_changed := np.trunc(values) != values).any():
        return None
    return float(values.flat[is_changed.argmax()])
