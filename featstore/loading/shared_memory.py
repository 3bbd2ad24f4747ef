"""Gets a worker's tensors to the training process when shared memory has no room for them.

A DataLoader's worker moves tensors to shared memory on a background thread. If that fails, the
thread drops the batch, and the training loop waits for it for ever.
"""

import io
import logging
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from featstore.storage.posix import SHARED_MEMORY, fits_in_shared_memory


def fall_back_to_pipe() -> None:
    """In a worker, makes every tensor that does not fit go through the pipe. Elsewhere, nothing.

    It holds for the whole worker, and so for whatever a `collate_fn` makes of our tensors.
    """
    if get_worker_info() is not None:
        ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or _share(tensor):
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call,unused-ignore]
    _tell_once()
    saved = io.BytesIO()
    torch.save(tensor, saved)
    return _load, (saved.getvalue(),)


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
