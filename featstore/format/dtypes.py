"""The dtypes of spec/format.md, and conversions between torch's tensors and NumPy's arrays.

Nothing here imports torch, and `ml_dtypes` is imported only when one of its dtypes is needed, since
both are slow to load. torch does not know the bfloat16 and float8 of `ml_dtypes`, so their bits are
passed as integers. Both libraries give each dtype the same name.
"""

import sys
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from featstore.errors import UnsupportedError
from featstore.format.layout import Array
from featstore.lazy import load

DType = np.dtype[Any]

# A dtype's code is its position in these two tuples joined, counted from 1.
NUMPY_DTYPES: tuple[DType, ...] = tuple(
    np.dtype(name)
    for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
)
ML_DTYPE_NAMES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_NUMPY_CODES = {dtype: code for code, dtype in enumerate(NUMPY_DTYPES, 1)}
_NAMES = (*(dtype.name for dtype in NUMPY_DTYPES), *ML_DTYPE_NAMES)


@cache
def dtype_of(code: int) -> DType | None:
    """Returns the dtype with this code, or None if the code is unknown."""
    if 1 <= code <= len(NUMPY_DTYPES):
        return NUMPY_DTYPES[code - 1]
    if not 1 <= code - len(NUMPY_DTYPES) <= len(ML_DTYPE_NAMES):
        return None
    ml_dtypes = load("ml_dtypes")
    dtype: DType = np.dtype(getattr(ml_dtypes, ML_DTYPE_NAMES[code - len(NUMPY_DTYPES) - 1]))
    return dtype


def dtype_named(name: str) -> DType | None:
    """Returns the storable dtype with this full name, or None.

    NumPy itself knows names such as "bfloat16" only once `ml_dtypes` is loaded.
    """
    return dtype_of(_NAMES.index(name) + 1) if name in _NAMES else None


def code_of(dtype: DType) -> int:
    """Returns a dtype's code, or 0 if it cannot be stored or is not in native byte order."""
    if (code := _NUMPY_CODES.get(dtype, 0)) or not (is_ml_dtype(dtype) and dtype.isnative):
        return code
    return len(NUMPY_DTYPES) + 1 + ML_DTYPE_NAMES.index(dtype.type.__name__)


def is_ml_dtype(dtype: DType) -> bool:
    return dtype.type.__name__ in ML_DTYPE_NAMES


def is_float(dtype: DType) -> bool:
    """Whether a dtype is a real float. Most of `ml_dtypes` have the `kind` of raw bytes."""
    return dtype.kind == "f" or is_ml_dtype(dtype)


def common_dtype(dtypes: Collection[DType]) -> DType:
    """Returns `np.result_type`, but counts bfloat16 and float8 as float32 beside other dtypes.

    For those, NumPy raises an error or picks a dtype that loses values: float8 for float8 and int8,
    for example.
    """
    if len(set(dtypes)) > 1:
        dtypes = [FLOAT32 if is_ml_dtype(dtype) else dtype for dtype in dtypes]
    return np.result_type(*dtypes)


def native_order(dtype: DType) -> DType:
    """Returns the dtype in this machine's byte order. A caller's arrays may have the other."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def numpy_dtype(torch_dtype: object) -> DType | None:
    """Returns the NumPy dtype for a torch dtype, or None if it cannot be stored."""
    return dtype_named(str(torch_dtype).removeprefix("torch."))


def to_array(tensor: Any) -> Array:
    """Returns a dense tensor as an array that shares its memory.

    It is copied only if it is on another device, or if torch has deferred its negation or
    conjugation.
    """
    if (dtype := numpy_dtype(tensor.dtype)) is None:
        raise UnsupportedError(
            f"{tensor.dtype} is not a dtype that can be stored. Convert the tensor with `to`, or "
            "take its bytes with `view(torch.uint8)`."
        )
    if is_ml_dtype(dtype):
        bits = getattr(sys.modules["torch"], _bits_of(dtype))
        tensor = tensor.detach().resolve_neg().view(bits)
    array: Array = tensor.numpy(force=True).view(dtype)
    return array


def to_tensor(array: Array) -> Any:
    """Returns a tensor that shares the array's memory. The caller must have imported torch."""
    torch = sys.modules["torch"]
    if not is_ml_dtype(array.dtype):
        return torch.from_numpy(array)
    if (dtype := getattr(torch, array.dtype.name, None)) is None:
        raise UnsupportedError(
            f"torch {torch.__version__} has no {array.dtype}. Upgrade it, or give dtype='float32'."
        )
    return torch.from_numpy(array.view(_bits_of(array.dtype))).view(dtype)


def _bits_of(dtype: DType) -> str:
    return f"int{8 * dtype.itemsize}"
