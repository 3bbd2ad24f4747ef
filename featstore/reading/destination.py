"""Where a batch goes, and what pads it: the checks of `out=` and `pad_value=`."""

import sys
from typing import Any

import numpy as np

from featstore.errors import UsageError
from featstore.format.dtypes import DType, is_ml_dtype, is_tensor, to_array
from featstore.format.layout import Array


class PaddingError(UsageError):
    """The pad value does not suit the batch."""


def as_out(out: Any) -> Array:
    """The memory of an array or a tensor, which is about to be overwritten."""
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
    """A float is rounded, and anything else must be exact."""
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
