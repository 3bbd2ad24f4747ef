"""Gets a worker's tensors to the training process: in a block, in new shared memory or by pipe.

A DataLoader's worker moves tensors to shared memory on a background thread. If that fails, the
thread drops the batch, and the training loop waits for it for ever. So we pickle them ourselves.
"""

import io
import logging
import os
from contextlib import suppress
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from featstore.format.dtypes import numpy_dtype, to_array
from featstore.format.layout import Array
from featstore.native.kernel import Memory
from featstore.storage.posix import SHARED_MEMORY, fits_in_shared_memory
from featstore.torch.shared_blocks import SMALL_BYTES, Blocks
from featstore.torch.tensors import tensor_over


def prepare_worker() -> Memory | None:
    """In a worker, takes over the sending of tensors, and gives memory that is sent without a copy.

    That holds for the whole worker, and so for whatever a `collate_fn` makes of our tensors.
    """
    return None if get_worker_info() is None else _blocks_of(os.getpid()).take


@cache
def _blocks_of(process: int) -> Blocks:
    blocks = Blocks()
    ForkingPickler.register(torch.Tensor, partial(_reduce, blocks))
    return blocks


def _reduce(blocks: Blocks, tensor: torch.Tensor) -> Any:
    is_dense = tensor.device.type == "cpu" and tensor.layout == torch.strided
    if is_dense and _is_plain(tensor):
        if tensor.untyped_storage().nbytes() <= SMALL_BYTES and tensor.is_contiguous():
            return _from_array, (to_array(tensor),)
        if loan := blocks.lend(tensor):
            return loan
    if not is_dense or _share(tensor):
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call,unused-ignore]
    _tell_once()
    if _is_plain(tensor):
        return _from_array, (to_array(tensor),)
    saved = io.BytesIO()
    torch.save(tensor, saved)
    return _load, (saved.getvalue(),)


def _is_plain(tensor: Any) -> bool:
    """Whether its values are all there is to it."""
    is_special = tensor.is_nested or tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return not (is_special or tensor.is_shared()) and numpy_dtype(tensor.dtype) is not None


def _from_array(array: Array) -> Any:
    return tensor_over(np.require(array, requirements=["W"]))


def _share(tensor: Any) -> bool:
    # A failed attempt leaks a descriptor, and older releases of torch die of SIGBUS. So ask first.
    if not tensor.is_shared() and fits_in_shared_memory(tensor.untyped_storage().nbytes()):
        with suppress(RuntimeError):  # Another worker took the room.
            tensor.share_memory_()
    return bool(tensor.is_shared()) or not tensor.untyped_storage().nbytes()


def _load(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), weights_only=True)


@cache
def _tell_once() -> None:
    # Not a warning: a filter could turn that into an error, which would drop the batch.
    logging.getLogger("featstore").warning(
        "A batch does not fit in shared memory, so it goes through a pipe, which is slower. "
        "Give %s more room, as with `docker run --shm-size`.",
        SHARED_MEMORY,
    )
