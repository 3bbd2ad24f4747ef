"""Loads the native kernel. `FEATSTORE_KERNEL` may be `off` or `scalar`."""

import ctypes
import math
import os
from typing import Any, cast

import numpy as np

from featstore.format.layout import Array

_SETTING = os.environ.get("FEATSTORE_KERNEL", "").lower()
_POOLED_BYTES = 2**20

available = _SETTING != "off"
_why_not = "FEATSTORE_KERNEL=off"
if available:
    try:
        from featstore.native import _kernel as native
    except ImportError:
        available, _why_not = False, "the kernel is not built"
    else:
        native.use_scalar(_SETTING == "scalar")

__all__ = ["available", "describe", "native", "new_batch", "reads_batches"]


def _lend_checksum() -> bool:
    """Lets the kernel call the checksum library without the GIL, where its build exports that."""
    try:
        from google_crc32c import _crc32c  # type: ignore[attr-defined,unused-ignore]

        address = ctypes.cast(ctypes.CDLL(_crc32c.__file__).crc32c_extend, ctypes.c_void_p).value
    except (ImportError, OSError, AttributeError):
        return False
    native.use_checksum(address or 0)
    return bool(address)


reads_batches = available and _lend_checksum()


def describe() -> str:
    if available:
        return f"native kernel, {native.instruction_set()}"
    return f"lilcom package as fallback: {_why_not}"


def new_batch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, but a large one reuses a dropped batch's memory, to spare its page faults."""
    size = math.prod(shape) * dtype.itemsize
    if size >= 2**62:
        raise MemoryError
    if not available or size < _POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, buffer=cast(Any, native.Buffer(size)))
