"""The lilcom codec, on the kernel where there is one."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from featstore.codecs.lilcom import fallback
from featstore.codecs.lilcom.header import ChunkHeader, read_header
from featstore.errors import CorruptError, VersionError
from featstore.format import limits
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Arithmetic, Array, ChunkTask, Codec, Layout
from featstore.native import kernel


class Outcome(IntEnum):
    DECODED = 0
    MALFORMED = 1
    DIVERGED = 2  # The values grew past anything that lilcom stores.


class Task(NamedTuple):
    """Frames `first` to `last` of a chunk go to `out`, which is C-contiguous float32."""

    chunk: bytes
    header: ChunkHeader
    first: int
    last: int
    arithmetic: Arithmetic
    out: Array


def encode(values: Array, tick_power: int) -> bytes | None:
    """One chunk of floats, or None if one is NaN, infinite, or 2**23 steps or more from zero."""
    values = as_float32(values, tick_power)
    return (kernel.native.encode if kernel.available else fallback.encode)(values, tick_power)


def as_float32(values: Array, tick_power: int) -> Array:
    """Contiguous and aligned, and rounding to the same ticks."""
    if values.dtype.itemsize > 4:
        # Narrowing first would round twice.
        with np.errstate(over="ignore", invalid="ignore"):
            values = on_grid(values, tick_power)
    values = np.ascontiguousarray(values, np.float32)
    return values if values.flags.aligned else values.copy()


def on_grid(values: Array, tick_power: int) -> Array:
    """What lilcom gives back for these values."""
    wide = values.astype(values.dtype if values.itemsize > 4 else np.float32, copy=False)
    step = wide.dtype.type(2.0**tick_power)
    return np.asarray(np.rint(wide / step) * step, np.float32)


def decode(tasks: Sequence[Task]) -> list[Outcome]:
    if not kernel.available:
        return [_decode_with_fallback(task) for task in tasks]
    plain = [(t.chunk, t.first, t.last, t.arithmetic == Arithmetic.FUSED, t.out) for t in tasks]
    return [Outcome(outcome) for outcome in kernel.native.decode(plain)]


def decode_whole(chunk: bytes, header: ChunkHeader, arithmetic: Arithmetic) -> Array | None:
    """All of a chunk's values, even if they diverge. None if the chunk is malformed."""
    out = np.empty(header.shape, np.float32)
    (outcome,) = decode([Task(chunk, header, 0, header.shape[0], arithmetic, out)])
    return None if outcome == Outcome.MALFORMED else out


def has_diverged(values: Array, tick_power: int) -> bool:
    return not abs(values.flat[-1]) < 2.0 ** (tick_power + 40)


def _decode_with_fallback(task: Task) -> Outcome:
    is_foreign = task.arithmetic not in (Arithmetic.EXACT, fallback.arithmetic())
    if is_foreign and np.count_nonzero(task.header.coefficients) > 1:
        raise other_processor_error()
    values = fallback.decode(task.chunk, task.header.shape)
    if values is None:
        return Outcome.MALFORMED
    task.out[...] = values[task.first : task.last]
    return Outcome.DIVERGED if has_diverged(task.out, task.header.tick_power) else Outcome.DECODED


def other_processor_error() -> VersionError:
    return VersionError(
        "its lilcom chunks need the arithmetic of another kind of processor (x86 or Arm), which "
        "only featstore's native kernel has. Install featstore with a C++ compiler, and unset "
        "FEATSTORE_KERNEL."
    )


def _holds(layout: Layout) -> bool:
    return (
        layout.dtype == FLOAT32
        and 1 <= len(layout.shape) <= limits.MAX_LILCOM_RANK
        and 0 not in layout.shape
        and abs(layout.tick_power) <= limits.MAX_TICK_POWER
    )


def _encode_chunk(values: Array, layout: Layout) -> bytes | None:
    return encode(values, layout.tick_power)


def _decode_chunk(task: ChunkTask) -> None:
    layout, header = task.layout, read_header(task.chunk)
    expected = (task.frames, *layout.frame_shape), layout.tick_power
    if (header.shape, header.tick_power) != expected:
        raise CorruptError(
            f"a chunk has shape {header.shape} and tick_power {header.tick_power}, not "
            f"{expected[0]} and {expected[1]}."
        )
    (outcome,) = decode(
        [Task(task.chunk, header, task.first, task.last, layout.arithmetic, task.out)]
    )
    if outcome == Outcome.MALFORMED:
        raise CorruptError("a lilcom chunk is malformed.")
    if outcome == Outcome.DIVERGED:
        raise CorruptError(
            "a lilcom chunk's values grow without bound: it is damaged, or was written on "
            "another kind of processor than the rest of its file."
        )


LILCOM = Codec(1, "lilcom", True, _holds, _encode_chunk, _decode_chunk)
