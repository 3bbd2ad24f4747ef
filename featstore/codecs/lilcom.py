"""The lilcom codec: the headers of its chunks (spec/lilcom.md), and the calls to the kernel."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from featstore.errors import CorruptError
from featstore.format import limits
from featstore.format.blocks import BARE_MAGIC
from featstore.format.dtypes import FLOAT32, FLOAT64, code_of
from featstore.format.layout import Arithmetic, Array, Codec, Layout
from featstore.lazy import load
from featstore.native import kernel
from featstore.native.kernel import for_kernel

MAX_HEADER_BYTES = 160

# Shape (4, 4), coefficients (255, 177). Its last value tells the two arithmetics apart.
_PROBE = bytes.fromhex("4c0066e2c408f98f9058083572af52983ebc480aee3ea7aac300")
_LAST_IF_FUSED = -0.7325806617736816


class ChunkHeader(NamedTuple):
    shape: tuple[int, ...]
    tick_power: int
    coefficients: tuple[int, ...]

    @property
    def is_unstable(self) -> bool:
        """Whether a rounding difference can grow from value to value."""
        return sum(map(abs, self.coefficients)) > 256


def read_header(chunk: bytes) -> ChunkHeader:
    if fields := kernel.native.header(chunk):
        return ChunkHeader(*fields)
    if not chunk.startswith(BARE_MAGIC):
        raise CorruptError("the bytes are not a lilcom chunk.")
    raise CorruptError(
        "a lilcom chunk's header is malformed, or gives a shape over the limit of 1 GiB decoded."
    )


class Outcome(IntEnum):
    DECODED = 0
    MALFORMED = 1
    DIVERGED = 2  # The values grew past anything that lilcom stores.


def widened(values: Array) -> Array:
    """Returns floats as contiguous float32, or as float64 if they are wider."""
    return as_float32(values, 0) if values.itemsize <= 4 else for_kernel(values, FLOAT64)


def as_float32(values: Array, tick_power: int) -> Array:
    """Returns contiguous, aligned float32 values that round to the same multiples of the step."""
    if values.itemsize == 2:  # NumPy's casts would take as long as all the encoding.
        values, wide = for_kernel(values), np.empty(values.shape, FLOAT32)
        kernel.native.widen(values, code_of(values.dtype), wide)
        return wide
    if values.itemsize > 4:
        # Narrowing first would round twice.
        with np.errstate(over="ignore", invalid="ignore"):
            values = on_grid(values, tick_power)
    return for_kernel(values, FLOAT32)


def on_grid(values: Array, tick_power: int) -> Array:
    """Rounds to multiples of the step, which is what lilcom and the grid codec decode to."""
    wide = values.astype(values.dtype if values.itemsize > 4 else np.float32, copy=False)
    step = wide.dtype.type(2.0**tick_power)
    return np.asarray(np.rint(wide / step) * step, np.float32)


def decode_whole(chunk: bytes, header: ChunkHeader, arithmetic: Arithmetic) -> Array | None:
    """Returns all of a chunk's values, even if they diverge, or None if it is malformed."""
    out = np.empty(header.shape, np.float32)
    task = chunk, 0, header.shape[0], arithmetic == Arithmetic.FUSED, out
    (outcome,) = kernel.native.decode([task])
    return None if outcome == Outcome.MALFORMED else out


def has_diverged(values: Array, tick_power: int) -> bool:
    return not abs(values.flat[-1]) < 2.0 ** (tick_power + 40)


@cache
def local_arithmetic() -> Arithmetic:
    """Returns the arithmetic that the `lilcom` package, and so Lhotse, uses on this machine."""
    lilcom = load("lilcom")  # Only legacy files need it.
    is_fused = lilcom.decompress(_PROBE)[-1, -1] == _LAST_IF_FUSED
    return Arithmetic.FUSED if is_fused else Arithmetic.SEPARATE


def _holds(layout: Layout) -> bool:
    return (
        layout.dtype == FLOAT32
        and 1 <= len(layout.shape) <= limits.MAX_LILCOM_RANK
        and 0 not in layout.shape
        and abs(layout.tick_power) <= limits.MAX_TICK_POWER
    )


def _encode_chunk(values: Array, layout: Layout) -> bytes | None:
    """Returns None if a value is NaN, infinite, or 2**23 steps or more."""
    return kernel.native.encode(as_float32(values, layout.tick_power), layout.tick_power)


LILCOM = Codec(1, "lilcom", True, _holds, _encode_chunk)
