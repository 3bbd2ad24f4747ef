"""Between torch's tensors and NumPy's arrays, without copying. Nothing here loads torch.

NumPy's bfloat16 and float8 come from `ml_dtypes`, which torch does not know, so their bits cross as
integers. Both libraries give each dtype the same name.
"""

import sys
from typing import Any

from featstore.errors import UnsupportedError
from featstore.format.dtypes import DType, dtype_named, is_ml_dtype
from featstore.format.layout import Array


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def numpy_dtype(torch_dtype: object) -> DType | None:
    """None for one that cannot be stored."""
    return dtype_named(str(torch_dtype).removeprefix("torch."))


def to_array(tensor: Any) -> Array:
    """For a dense tensor. It is copied only from another device, or to resolve a lazy sign."""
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
    """For callers that have loaded torch."""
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
