"""What the loaders share: arrays become tensors where they are read, so nothing is collated."""

from typing import Any

import numpy as np

from featstore.format.dtypes import code_of, to_tensor
from featstore.format.layout import Array
from featstore.store.batches import Batch, map_arrays

TAKEN_OPTIONS = {"batch_sampler", "batch_size", "collate_fn", "drop_last", "shuffle"}


def tensor_over(array: Array) -> Any:
    """A tensor whose storage keeps the array alive, even after torch has moved its values.

    A queue, or `share_memory_`, copies the values to shared memory and releases the old memory.
    NumPy views of the tensor still point there, and only keep the storage alive.
    """
    tensor = to_tensor(array)
    tensor.untyped_storage().featstore_array = array
    return tensor


def as_tensors(value: Any) -> Any:
    """Also within the containers that a transform is likely to return."""
    if isinstance(value, np.ndarray | np.generic) and code_of(value.dtype):
        return tensor_over(np.require(value, requirements=["C", "W"]))
    if isinstance(value, Batch):
        return map_arrays(value, as_tensors)
    if type(value) is dict:
        return {name: as_tensors(one) for name, one in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(as_tensors, value))
    if type(value) is list and value and not isinstance(value[-1], str | bytes):
        return list(map(as_tensors, value))
    return value


def unchanged(batch: Any) -> Any:
    return batch
