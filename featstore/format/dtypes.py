"""The dtypes of spec/format.md. `ml_dtypes` is slow to load, so it waits until one is needed."""

from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]

# A dtype's code is its position in these two, counted from 1.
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
    """None for an unknown code."""
    if 1 <= code <= len(NUMPY_DTYPES):
        return NUMPY_DTYPES[code - 1]
    if not 1 <= code - len(NUMPY_DTYPES) <= len(ML_DTYPE_NAMES):
        return None
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, ML_DTYPE_NAMES[code - len(NUMPY_DTYPES) - 1]))
    return dtype


def dtype_named(name: str) -> DType | None:
    """By its full name. NumPy itself knows "bfloat16" only once `ml_dtypes` is loaded."""
    return dtype_of(_NAMES.index(name) + 1) if name in _NAMES else None


def code_of(dtype: DType) -> int:
    """0 for a dtype that cannot be stored, or that is not in this machine's byte order."""
    if (code := _NUMPY_CODES.get(dtype, 0)) or not (is_ml_dtype(dtype) and dtype.isnative):
        return code
    return len(NUMPY_DTYPES) + 1 + ML_DTYPE_NAMES.index(dtype.type.__name__)


def is_ml_dtype(dtype: DType) -> bool:
    return dtype.type.__name__ in ML_DTYPE_NAMES


def is_float(dtype: DType) -> bool:
    """A real one. Most of those from `ml_dtypes` have the kind of raw bytes."""
    return dtype.kind == "f" or is_ml_dtype(dtype)


def common_dtype(dtypes: Collection[DType]) -> DType:
    """As `np.result_type`, but beside another dtype, bfloat16 and float8 count as float32.

    NumPy's own answer for them is an error or loses values, as float8 does for float8 and int8.
    """
    if len(set(dtypes)) > 1:
        dtypes = [FLOAT32 if is_ml_dtype(dtype) else dtype for dtype in dtypes]
    return np.result_type(*dtypes)


def native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
