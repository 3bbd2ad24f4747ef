"""The casts that the kernel leaves to NumPy, also of pad values. None changes a value unasked."""

from typing import Any

import numpy as np

from featstore.errors import UsageError
from featstore.format.dtypes import DType, is_ml_dtype, is_tensor
from featstore.format.layout import Array


def cast(values: Array, out: Array, via: DType | None = None) -> str | None:
    """Fills `out` with `values.astype(via).astype(out.dtype)`, or returns why that is refused.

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


def refusal(origin: str, cause: str) -> UsageError:
    return UsageError(f"{origin} {cause}. Ask for another dtype, or convert the result yourself.")


def promote(values: Array, out: Array) -> bool:
    """Copies the values to a batch's common dtype, and returns False if that changes any.

    That can happen, since not even the widest float holds every 64-bit integer.
    """
    if not values.size:
        return True
    with np.errstate(invalid="ignore", over="ignore"):  # a signalling NaN
        out[...] = values
    if values.dtype.kind not in "iu" or values.itemsize < 8 or out.dtype.kind in "iu":
        return True
    if out.real.max() >= 2.0 ** (64 - (values.dtype.kind == "i")):
        return False
    return np.array_equal(out.real.astype(values.dtype), values)


def as_padding(pad_value: Any, dtype: DType) -> Array | None:
    """Returns the pad value in a dtype, or None. A float is rounded, and any other is exact."""
    if type(pad_value) in (int, float) and pad_value == 0 and str(pad_value) != "-0.0":
        return np.zeros((), dtype)  # The checks below cost as much as a small field does.
    try:
        value = pad_value.tolist() if is_tensor(pad_value) else pad_value
        with np.errstate(over="ignore", invalid="raise"):
            padding = np.array(value, np.float64 if is_ml_dtype(dtype) else dtype)
        if padding.ndim or value is None:
            return None
        if not is_ml_dtype(dtype):
            return padding if dtype.kind in "fc" or padding == value else None
    except (TypeError, ValueError, ArithmeticError):
        return None
    with np.errstate(all="ignore"):
        small = np.array(float(padding), dtype)
        if np.isnan(padding) or not np.isnan(small):
            return small
    # Most float8 types give NaN past their range. float8_e8m0fnu does for zero too, which gets its
    # nearest value, 2**-127.
    return np.zeros((), dtype) if padding == 0 else None


def _first_changed(values: Array, out: Array) -> int | float | None:
    """Returns a value that the integers in `out` cannot hold, if there is one.

    The range is tested first, since a cast of a value outside it is undefined.
    """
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
