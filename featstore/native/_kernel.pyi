"""The native kernel; its sources are in native/. Long calls release the GIL."""

from collections.abc import Sequence

from featstore.format.layout import Array

def instruction_set() -> str: ...
def use_scalar(scalar: bool, /) -> None:
    """Chooses between the baseline and the best instruction set that the processor has."""

def use_checksum(address: int, /) -> None:
    """Gives the address of the CRC32C library's `crc32c_extend`, which `Batch` needs."""

def encode(values: Array, tick_power: int, /) -> bytes | None:
    """One chunk of C-contiguous float32 values, or None if lilcom cannot keep one of them."""

def header(chunk: bytes, /) -> tuple[tuple[int, ...], int, tuple[int, ...]] | None:
    """A chunk's shape, tick_power and coefficients, or None if it is malformed or too large."""

def decode(tasks: Sequence[tuple[bytes, int, int, bool, Array]], /) -> list[int]:
    """Runs (chunk, first frame, last frame, fused, out) tasks, and gives each one's outcome."""

class Buffer:
    """Uninitialised memory that goes back to a small pool when its last user drops it."""

    def __init__(self, size: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Batch:
    """See native/batch.h. One thread at a time may use it."""

    def __init__(
        self,
        keys: Sequence[str],
        starts: Sequence[int | None] | None,
        stops: Sequence[int | None] | None,
        seals: Sequence[tuple[int, int]] | None,
        threads: int,
        /,
    ) -> None: ...
    def fetch(self, fd: int, size: int, kind: int, positions: Sequence[int], /) -> int: ...
    def measure(self) -> tuple[list[int], tuple[int, ...], int] | None:
        """The lengths, the shape of a frame and the largest time axis."""

    def decode(self, out: Array, pad_value: float, /) -> bool: ...
