"""Turns arrays into tensors where they are read, and sends a worker's tensors to the loop.

A DataLoader's worker moves tensors to shared memory on a background thread. If that fails, the
thread drops the batch, and the training loop waits for it for ever. So we pickle them ourselves,
and send each in a reusable block, in new shared memory, or through the pipe.
"""

import atexit
import io
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from featstore.format.dtypes import code_of, numpy_dtype, to_array, to_tensor
from featstore.format.layout import Array
from featstore.native.kernel import Memory
from featstore.store.batches import Batch, map_arrays
from featstore.system import SHARED_MEMORY, at_fork, fits_in_shared_memory, is_running

_SMALL_BYTES = 2**17  # Up to this size, a pipe is quicker than passing a descriptor.
_SENDER_SECONDS = 1.0  # A worker waits this long at exit. torch kills it after five.
_HEADER = 64  # It starts with the number of loans that have come back.
_MAX_AGE = 64  # in requests. It bounds the blocks, however many batches the loop keeps.
_MAX_KEPT = 2**26  # A larger block's descriptor costs little beside its batch.


def tensor_over(array: Array) -> Any:
    """Returns a tensor whose storage keeps the array alive, even after torch has moved its values.

    A queue, or `share_memory_`, copies the values to shared memory and releases the old memory.
    NumPy views of the tensor still point there, and only keep the storage alive.
    """
    tensor = to_tensor(array)
    tensor.untyped_storage().featstore_array = array
    return tensor


def as_tensors(value: Any) -> Any:
    """Converts arrays to tensors that share their memory, including bfloat16 and float8.

    It looks inside dicts, lists, tuples and batches, and returns any other value as it is.
    """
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


@dataclass
class _Block:
    memory: torch.Tensor
    number: int
    given: "weakref.ref[Array] | None" = None  # the worker's own view
    loans: int = 0
    taken_at: int = 0
    sender: int = 0  # the thread, and so the queue, whose receiver keeps it

    @property
    def size(self) -> int:
        return len(self.memory) - _HEADER

    @property
    def is_free(self) -> bool:
        is_viewed = self.given is not None and self.given() is not None
        return not is_viewed and _returns(self.memory)[0] == self.loans


class _Blocks:
    """One worker's blocks of shared memory. It decodes into them, and lends them to the loop.

    New shared memory costs more in page faults than decoding a batch does, so a block is used again
    once neither process has any view of it left. Passing a descriptor takes a millisecond, so the
    training process keeps a block mapped, and later loans send only its number.

    The worker's main thread takes blocks, and the thread that pickles lends them.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._requests, self._lock = 0, threading.Lock()

    def take(self, size: int) -> Array | None:
        """Returns at least `size` bytes, or None where ordinary memory must do."""
        if size <= _SMALL_BYTES:
            return None
        with self._lock:
            self._requests += 1
            self._blocks = [b for b in self._blocks if self._requests - b.taken_at < _MAX_AGE]
            fitting = (b for b in self._blocks if size <= b.size <= 4 * size and b.is_free)
            block = max(fitting, key=lambda b: b.taken_at, default=None) or self._add(size)
            if block is None:
                return None
            view: Array = block.memory[_HEADER:].numpy()
            block.given, block.taken_at = weakref.ref(view), self._requests
            return view

    def lend(self, tensor: torch.Tensor) -> Any:
        """Returns how to pickle a tensor that lies in a block, or None for any other."""
        with self._lock:
            for block in self._blocks:
                start = tensor.untyped_storage().data_ptr() - block.memory.data_ptr()
                if _HEADER <= start < len(block.memory):
                    block.loans += 1
                    stop = start + tensor.untyped_storage().nbytes()
                    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
                    return _borrow, (self._name_of(block), start, stop, tensor.dtype, *view)
        return None

    def _name_of(self, block: _Block) -> "_BlockName":
        thread = threading.get_ident()
        memory = None if block.sender == thread else block.memory
        if block.size <= _MAX_KEPT:
            block.sender = block.sender or thread
        kept = [b.number for b in self._blocks if b.sender == thread]
        return _BlockName(os.getpid(), block.number, memory, kept)

    def _add(self, size: int) -> _Block | None:
        self._blocks = [b for b in self._blocks if not (size / 2 < b.size < size and b.is_free)]
        size += size // 4 + _HEADER  # The next batches may be a little longer.
        if fits_in_shared_memory(size):
            with suppress(RuntimeError):  # Another worker took the room.
                memory = torch.empty(size, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call,unused-ignore]
                _returns(memory)[0] = 0
                self._blocks.append(_Block(memory, self._requests))
                return self._blocks[-1]
        return None


class _BlockName(NamedTuple):
    """Tells the training process which block a loan is in."""

    worker: int  # its process id
    number: int
    memory: torch.Tensor | None  # None if the receiver has it
    kept: list[int]  # the numbers of all blocks that it should keep


_mapped: dict[int, dict[int, torch.Tensor]] = {}  # by worker and number
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


at_fork(before=_count_fork, after_in_child=_mapped.clear)


def forget_ended_workers() -> None:
    for worker in list(_mapped):
        if not is_running(worker):
            _mapped.pop(worker, None)


def _memory_of(name: _BlockName) -> torch.Tensor:
    if name.worker not in _mapped:
        forget_ended_workers()
    known = _mapped.get(name.worker, {})
    memory = known[name.number] if name.memory is None else name.memory
    known[name.number] = memory
    _mapped[name.worker] = {number: known[number] for number in name.kept if number in known}
    return memory


def _borrow(
    name: _BlockName, start: int, stop: int, dtype: torch.dtype, *view: Any
) -> torch.Tensor:
    memory = _memory_of(name)
    loan = memory[start:stop].numpy()
    weakref.finalize(loan, _give_back, _returns(memory), _forks).atexit = False
    return torch.empty(0, dtype=dtype).set_(tensor_over(loan).untyped_storage(), *view)


def _give_back(returns: Array, forks: int) -> None:
    """After a fork, another process may still have the tensor, so its block never goes back."""
    if forks == _forks:
        returns[0] += 1


def _returns(memory: torch.Tensor) -> Array:
    return np.ndarray(1, np.int64, memory.numpy())


def prepare_worker() -> Memory | None:
    """In a worker, takes over the sending of tensors, and returns memory that needs no copy.

    That holds for the whole worker, and so for whatever a `collate_fn` makes of our tensors.
    """
    return None if get_worker_info() is None else _blocks_of(os.getpid()).take


@cache
def _blocks_of(process: int) -> _Blocks:
    blocks = _Blocks()
    ForkingPickler.register(torch.Tensor, partial(_reduce, blocks))
    atexit.register(_wait_for_sender)
    return blocks


def _wait_for_sender() -> None:
    """Lets a spawned worker's queue finish pickling before Python shuts down.

    torch does not wait for that thread when a loop is left early. If Python stops the thread while
    it frees a tensor over a NumPy array, the worker aborts. A thread that outlasts the wait is
    normally blocked on a full pipe, where stopping it is harmless.
    """
    deadline = time.monotonic() + _SENDER_SECONDS
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(max(deadline - time.monotonic(), 0))


def _reduce(blocks: _Blocks, tensor: torch.Tensor) -> Any:
    is_dense = tensor.device.type == "cpu" and tensor.layout == torch.strided
    if is_dense and _has_only_values(tensor):
        if tensor.untyped_storage().nbytes() <= _SMALL_BYTES and tensor.is_contiguous():
            return _from_array, (to_array(tensor),)
        if loan := blocks.lend(tensor):
            return loan
    if not is_dense or _share(tensor):
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call,unused-ignore]
    _log_fallback_once()
    if _has_only_values(tensor):
        return _from_array, (to_array(tensor),)
    saved = io.BytesIO()
    torch.save(tensor, saved)
    return _load, (saved.getvalue(),)


def _has_only_values(tensor: Any) -> bool:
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
def _log_fallback_once() -> None:
    # Not a warning: a filter could turn that into an error, which would drop the batch.
    logging.getLogger("featstore").warning(
        "A batch does not fit in shared memory, so it goes through a pipe, which is slower. "
        "Give %s more room, as with `docker run --shm-size`.",
        SHARED_MEMORY,
    )
