"""Shared memory that a worker decodes into, lends to the training process, and uses again.

New shared memory costs more in page faults than decoding a batch does. A block is used again only
when neither process has any view of it left. Passing a descriptor takes a millisecond, so the
training process keeps a block mapped, and later loans only give its number.
"""

import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from featstore.format.layout import Array
from featstore.storage.posix import at_fork, fits_in_shared_memory, is_running
from featstore.torch.tensors import tensor_over

SMALL_BYTES = 2**17  # Up to this size, a pipe is quicker than passing a descriptor.
_HEADER = 64  # It starts with the number of loans that have come back.
_MAX_AGE = 64  # in requests. It bounds the blocks, however many batches the loop keeps.
_MAX_KEPT = 2**26  # A larger block's descriptor costs little beside its batch.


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
        return not (self.given and self.given() is not None) and (
            _returns(self.memory)[0] == self.loans
        )


class Blocks:
    """One worker's. Its main thread takes them, and the thread that pickles lends them."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._requests, self._lock = 0, threading.Lock()

    def take(self, size: int) -> Array | None:
        """At least `size` bytes, or None where ordinary memory must do."""
        if size <= SMALL_BYTES:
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
        """How to pickle a tensor that lies in a block. None for any other."""
        with self._lock:
            for block in self._blocks:
                start = tensor.untyped_storage().data_ptr() - block.memory.data_ptr()
                if _HEADER <= start < len(block.memory):
                    block.loans += 1
                    stop = start + tensor.untyped_storage().nbytes()
                    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
                    return _borrow, (self._naming(block), start, stop, tensor.dtype, *view)
        return None

    def _naming(self, block: _Block) -> "_Named":
        thread = threading.get_ident()
        memory = None if block.sender == thread else block.memory
        if block.size <= _MAX_KEPT:
            block.sender = block.sender or thread
        kept = [b.number for b in self._blocks if b.sender == thread]
        return _Named(os.getpid(), block.number, memory, kept)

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


class _Named(NamedTuple):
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


def _memory_of(named: _Named) -> torch.Tensor:
    if named.worker not in _mapped:
        forget_ended_workers()
    known = _mapped.get(named.worker, {})
    memory = known[named.number] if named.memory is None else named.memory
    known[named.number] = memory
    _mapped[named.worker] = {number: known[number] for number in named.kept if number in known}
    return memory


def _borrow(named: _Named, start: int, stop: int, dtype: torch.dtype, *view: Any) -> torch.Tensor:
    memory = _memory_of(named)
    loan = memory[start:stop].numpy()
    weakref.finalize(loan, _give_back, _returns(memory), _forks).atexit = False
    return torch.empty(0, dtype=dtype).set_(tensor_over(loan).untyped_storage(), *view)


def _give_back(returns: Array, forks: int) -> None:
    """After a fork, another process may still have the tensor, so its block never goes back."""
    if forks == _forks:
        returns[0] += 1


def _returns(memory: torch.Tensor) -> Array:
    return np.ndarray(1, np.int64, memory.numpy())
