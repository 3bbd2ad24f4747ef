"""Takes what a caller hands to a writer as a NumPy array."""

from typing import Any

import numpy as np

from featstore.errors import UnsupportedError
from featstore.format.dtypes import ML_DTYPE_NAMES, common_dtype, is_ml_dtype
from featstore.format.layout import Array
from featstore.format.tensors import is_tensor, to_array

_USE_A_DICT = "To keep several arrays under one id, give a dict, such as {'x': x, 'y': y}."


def stacking_advice(value: object) -> str | None:
    """A function that returns `features, labels` seldom means them to become one array."""
    if isinstance(value, tuple) and len(value) > 1 and all(map(_is_array, value)):
        return (
            f"a tuple of {len(value)} arrays was stacked into one. {_USE_A_DICT} To stack them "
            "without this warning, use a list."
        )
    return None


def as_array(value: Any) -> Array:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise UnsupportedError("a masked array would lose its mask. Store array.filled(...).")
    if isinstance(value, dict):
        raise UnsupportedError("it is a dict, and one array is needed here. `write` takes samples.")
    if is_tensor(value):
        return _from_tensor(value)
    dtype = None
    if isinstance(value, list | tuple) and value and all(map(_is_array, value)):
        value = list(map(as_array, value))
        dtype = common_dtype({row.dtype for row in value})
    try:
        array = np.asarray(value, dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        advice = f" {_USE_A_DICT}" if dtype is not None else ""
        raise UnsupportedError(f"NumPy cannot take it as an array: {error}{advice}") from None
    if array.dtype.type.__module__ == "ml_dtypes" and not is_ml_dtype(array.dtype):
        raise UnsupportedError(
            f"its dtype is {array.dtype}, and of ml_dtypes only {', '.join(ML_DTYPE_NAMES)} can be "
            "stored. Convert it with `astype`, or take its bytes with `view('uint8')`."
        )
    if array.dtype.kind not in "biufc" and not is_ml_dtype(array.dtype):
        raise UnsupportedError(
            f"its dtype is {array.dtype}, and only bool, integer, float and complex arrays can be "
            "stored. Put text and objects in attrs, or one text in each field of a sample."
        )
    return array


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _from_tensor(tensor: Any) -> Array:
    """The values that it stands for, however torch keeps them."""
    if tensor.is_meta:
        raise UnsupportedError("a tensor on the meta device has no values.")
    if tensor.is_nested:
        raise UnsupportedError("a nested tensor is several arrays. Write each of tensor.unbind().")
    try:
        tensor = tensor.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # NumPy has no complex32.
        return to_array(tensor.cfloat() if str(tensor.dtype) == "torch.complex32" else tensor)
    except UnsupportedError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(f"torch cannot give the tensor's values: {error}") from None
