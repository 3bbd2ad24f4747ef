"""Checks `dtype=`, `out=` and `pad_value=`, and makes the casts that the kernel leaves to NumPy."""

import sys
from typing import Any

import numpy as np

from featstore.errors import UnsupportedError, UsageError
from featstore.format.dtypes import (
    FLOAT32,
    FLOAT64,
    ML_DTYPE_NAMES,
    DType,
    code_of,
    dtype_named,
    dtype_of,
    is_ml_dtype,
    is_tensor,
    is_torch_dtype,
    numpy_dtype,
    to_array,
)
from featstore.format.layout import Array

DTypeLike = Any  # a name, or a dtype of NumPy, ml_dtypes or torch


class PaddingError(UsageError):
    """The pad value does not suit the batch."""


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
    if out.itemsize < values.itemsize:
        return is_narrowed_well(values, out)
    if values.dtype.kind not in "iu" or values.itemsize < 8 or out.dtype.kind in "iu":
        return True
    if out.real.max() >= 2.0 ** (64 - (values.dtype.kind == "i")):
        return False
    return np.array_equal(out.real.astype(values.dtype), values)


def is_narrowed_well(values: Array, out: Array) -> bool:
    """Whether a loader may return these float64 frames as `out`, beside rounded arrays.

    It may unless a value overflows, or a column loses its changes from frame to frame, as a column
    of times does. That is so if most of its changes are under four times their rounding error.
    """
    if (values.dtype, out.dtype) != (FLOAT64, FLOAT32):
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        errors, changes = np.abs(out - values), np.abs(np.diff(values, axis=0))
    if np.isinf(errors).any():
        return False
    is_change = changes > 0
    is_lost = is_change & (changes < 4 * np.maximum(errors[:-1], errors[1:]))
    return not (2 * is_lost.sum(0) > is_change.sum(0)).any()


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


def as_out(out: Any) -> Array:
    """Returns the memory of an array or a tensor, which is about to be overwritten."""
    if is_tensor(out):
        return _memory_of(out)
    if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
        raise UsageError("out must be a writable, C-contiguous NumPy array, or a CPU tensor.")
    return out


def check_out(out: Array, shape: tuple[int, ...], dtype: DType) -> None:
    if (
        out.ndim < 2
        or (len(out), *out.shape[2:]) != (shape[0], *shape[2:])
        or out.shape[1] < shape[1]
    ):
        raise UsageError(
            f"out has shape {out.shape}; the batch needs {shape}, or longer on axis 1."
        )
    check_out_dtype(out, dtype)


def check_out_dtype(out: Array, dtype: DType) -> None:
    if out.dtype != dtype:
        raise UsageError(
            f"out has dtype {out.dtype}, and the batch needs {dtype}. To cast the batch, give "
            f"dtype='{out.dtype}'."
        )


def as_padding(pad_value: Any, dtype: DType) -> Array:
    """Returns the pad value in the batch's dtype. A float is rounded, and any other is exact."""
    if type(pad_value) in (int, float) and pad_value == 0 and str(pad_value) != "-0.0":
        return np.zeros((), dtype)  # The checks below cost as much as a small field does.
    try:
        value = pad_value.tolist() if is_tensor(pad_value) else pad_value
        with np.errstate(over="ignore", invalid="raise"):
            padding = np.array(value, np.float64 if is_ml_dtype(dtype) else dtype)
        if padding.ndim == 0 and value is not None:
            if is_ml_dtype(dtype):
                return _as_small_float(float(padding), dtype)
            if dtype.kind in "fc" or padding == value:
                return padding
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise PaddingError(f"pad_value {pad_value!r} is not a value of the batch's dtype, {dtype}.")


def _as_small_float(value: float, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        padding = np.array(value, dtype)
        if np.isnan(value) or not np.isnan(padding):
            return padding
    if value == 0:  # float8_e8m0fnu has no zero. This is its nearest value, 2**-127.
        return np.zeros((), dtype)
    raise ValueError  # Most float8 types have no inf, and give NaN past their range.


def _memory_of(tensor: Any) -> Array:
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
