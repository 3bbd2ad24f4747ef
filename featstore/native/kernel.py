"""Loads the native kernel. `FEATSTORE_KERNEL` may be `off`, or name an instruction set."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from featstore.errors import FeatstoreWarning
from featstore.format.layout import Array

Memory = Callable[[int], Array | None]  # from a size to at least so many bytes

_SETTING = os.environ.get("FEATSTORE_KERNEL", "").lower()
POOLED_BYTES = 2**20

available = _SETTING != "off"
_why_not = "FEATSTORE_KERNEL=off"
if available:
    try:
        from featstore.native import _kernel as native
    except ImportError:
        available, _why_not = False, "the kernel is not built"
    else:
        if _SETTING and not native.use_instruction_set(_SETTING):
            warnings.warn(
                f"FEATSTORE_KERNEL={_SETTING} is ignored: here it can be off, or one of "
                f"{', '.join(native.instruction_sets())}.",
                FeatstoreWarning,
                stacklevel=1,
            )

__all__ = ["POOLED_BYTES", "Memory", "available", "describe", "native", "new_batch"]


def describe() -> str:
    if available:
        return f"native kernel, {native.instruction_set()}"
    return f"Python as fallback: {_why_not}"


def new_batch(shape: tuple[int, ...], dtype: np.dtype[Any], memory: Memory | None = None) -> Array:
    """As `np.empty`, but a large one reuses a dropped batch's memory, to spare its page faults.

    It lies in the bytes that `memory` gives, if it gives any.
    """
    size = math.prod(shape) * dtype.itemsize
    if size >= 2**62:
        raise MemoryError
    if memory and (given := memory(size)) is not None:
        return np.ndarray(shape, dtype, given)
    if not available or size < POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, buffer=cast(Any, native.Buffer(size)))
