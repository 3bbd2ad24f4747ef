"""The layout of an array: its shape and dtype, how it is cut into chunks, and their codec."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.format import limits

Array = NDArray[Any]


class Codec(NamedTuple):
    """A codec, as listed in featstore/codecs/. The kernel finds its decoder by `number`."""

    number: int
    name: str  # as users know it
    has_step: bool  # It rounds to multiples of 2**tick_power.
    holds: Callable[["Layout"], bool]  # whether it can store this dtype, shape and step
    encode: Callable[[Array, "Layout"], bytes | None]  # None if it cannot keep a value
    parameters: int = 0  # how many numbers follow the shape. If any, records have a chunk table.


FindCodec = Callable[[int], Codec | None]  # looks up a codec by its number


class Arithmetic(IntEnum):
    """How a lilcom prediction is rounded. featstore's own chunks decode the same either way."""

    EXACT = 0
    SEPARATE = 1  # lilcom's x86 build
    FUSED = 2  # lilcom's Arm build


class Layout(NamedTuple):
    """All that is needed, besides its chunks, to decode an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # of the values as they read back, whatever the codec stores
    time_axis: int
    chunk_frames: int
    codec: Codec
    tick_power: int = 0
    arithmetic: Arithmetic = Arithmetic.EXACT
    relative_error: float = 0.0  # a float32, as its shortest decimal

    @property
    def is_rounded(self) -> bool:
        return self.codec.has_step or self.relative_error > 0

    @property
    def has_table(self) -> bool:
        """Whether the record's payload begins with a table of its chunks."""
        return self.codec.parameters > 0 and self.chunk_count > 1

    @property
    def frames(self) -> int:
        """The length of the time axis. A 0-d array counts as one frame."""
        return self.shape[self.time_axis] if self.shape else 1

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[: self.time_axis] + self.shape[self.time_axis + 1 :]

    @property
    def nbytes(self) -> int:
        """The size of the whole array, decoded."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_count(self) -> int:
        return 1 if 0 in self.shape else -(-self.frames // self.chunk_frames)

    def frames_in(self, chunk: int) -> int:
        if 0 in self.shape:
            return self.frames
        return min(self.chunk_frames, self.frames - chunk * self.chunk_frames)

    def clip(self, start: int | None, stop: int | None) -> tuple[int, int]:
        """Returns the ends of a slice of the time axis by NumPy's rules, with `start <= stop`."""
        start, stop, _ = slice(start, stop).indices(self.frames)
        return start, max(start, stop)

    def chunks_of(self, start: int, stop: int) -> range:
        """Returns the chunks that hold frames `start` to `stop`, which must already be clipped."""
        if start == stop or 0 in self.shape:
            return range(0)
        return range(start // self.chunk_frames, (stop - 1) // self.chunk_frames + 1)

    def broken_rule(self) -> str | None:
        """Describes the first rule or limit of the format that this layout breaks, if any."""
        rank = len(self.shape)
        if rank > limits.MAX_RANK:
            return f"its rank of {rank} is over the limit of {limits.MAX_RANK}"
        if self.time_axis >= max(rank, 1) or not 1 <= self.chunk_frames < 2**32:
            return "its time axis or its frames per chunk are out of range"
        if math.prod(size or 1 for size in self.shape) > limits.MAX_VALUES:
            return f"its shape {self.shape} is over the limit of 2**48 values"
        if self.chunk_count > limits.MAX_CHUNKS:
            return f"its {self.chunk_count:,} chunks are over the limit of {limits.MAX_CHUNKS:,}"
        decoded = self.frames_in(0) * math.prod(self.frame_shape) * self.dtype.itemsize
        if decoded > limits.MAX_DECODED_CHUNK_BYTES:
            return f"one chunk takes {decoded:,} bytes decoded, over the limit of 1 GiB"
        if not self.codec.holds(self):
            return f"{self.codec.name} cannot hold its dtype, shape or step"
        return None
