"""Turns what a caller hands to a writer into a layout and chunks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.lilcom.codec import LILCOM
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.errors import UnsupportedError, UsageError
from featstore.format import limits
from featstore.format.layout import DTYPES, FLOAT32, Array, Codec, Layout

CODEC_NAMES = ("auto", "lilcom", "lossless")
DEFAULT_TICK_POWER = -5
LHOTSE_CHUNK_FRAMES = 500
_VECTOR_CHUNK_FRAMES = 65_536
_TARGET_CHUNK_BYTES = 8 * 2**20 - 1


class Encoded(NamedTuple):
    layout: Layout
    chunks: Sequence[bytes]


@dataclass(frozen=True)
class Encoding:
    """A writer's choices."""

    codec: str = "auto"
    tick_power: int = DEFAULT_TICK_POWER
    chunk_frames: int | None = None

    def __post_init__(self) -> None:
        if self.codec not in CODEC_NAMES:
            raise UsageError(f"codec is one of {CODEC_NAMES}, not {self.codec!r}.")
        most = limits.MAX_TICK_POWER
        object.__setattr__(
            self, "tick_power", as_integer("tick_power", self.tick_power, -most, most)
        )
        if self.chunk_frames is not None:
            frames = as_integer("chunk_frames", self.chunk_frames, 1, 2**32 - 1)
            object.__setattr__(self, "chunk_frames", frames)

    def layouts(self, array: Array, time_axis: int) -> list[Layout]:
        """The layouts to try for this array, the preferred one first."""
        layouts = []
        fits_lilcom = array.dtype.kind == "f" and array.size and 1 <= array.ndim <= 15
        if self.codec == "lilcom" and not fits_lilcom:
            raise UsageError(
                f"lilcom keeps floats of rank 1 to 15 with at least one value, not {array.dtype} "
                f"of shape {array.shape}. Use codec='lossless' or 'auto'."
            )
        if self.codec != "lossless" and fits_lilcom:
            layouts.append(self._layout(array, time_axis, FLOAT32, LILCOM))
        dtype = array.dtype.newbyteorder("=")
        if self.codec != "lilcom" and dtype in DTYPES:
            layouts.append(self._layout(array, time_axis, dtype, ZSTD_PLANES))
        if not layouts:
            raise UnsupportedError(f"{dtype} differs between machines. Convert it to 64 bits.")
        return layouts

    def encode(self, array: Array, time_axis: int) -> Encoded:
        frames = time_first(array, time_axis)
        for layout in self.layouts(array, time_axis):
            check_layout(layout)
            chunks = []
            for values in cut(frames, layout):
                if (chunk := layout.codec.encode(values, layout)) is None:
                    break
                chunks.append(chunk)
            else:
                return Encoded(layout, chunks)
        raise self.refusal(array)

    def refusal(self, values: Array) -> UsageError:
        """Why lilcom cannot keep these values."""
        if np.isfinite(values).all():
            cause = (
                f"it holds {np.abs(values).max():g}, and at tick_power={self.tick_power} lilcom "
                f"keeps only values below {2.0 ** (23 + self.tick_power):g}"
            )
        else:
            cause = (
                f"it holds {'NaN' if np.isnan(values).any() else 'inf'}, which lilcom cannot keep"
            )
        return UsageError(f"{cause}. Use codec='lossless' or 'auto'.")

    def _layout(self, array: Array, time_axis: int, dtype: np.dtype[Any], codec: Codec) -> Layout:
        frame_size = math.prod(array.shape[:time_axis] + array.shape[time_axis + 1 :])
        usual = _VECTOR_CHUNK_FRAMES if array.ndim == 1 else LHOTSE_CHUNK_FRAMES
        fitting = max(1, _TARGET_CHUNK_BYTES // max(1, frame_size * dtype.itemsize))
        frames = self.chunk_frames or min(usual, fitting)
        tick_power = self.tick_power if codec.has_step else 0
        return Layout(array.shape, dtype, time_axis, frames, codec, tick_power)


def as_array(value: Any) -> Array:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise UnsupportedError("a masked array would lose its mask. Store array.filled(...).")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(f"NumPy cannot take it as an array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise UnsupportedError(
            f"its dtype is {array.dtype}, and only bool, integer, float and complex arrays can be "
            "stored. Put text and objects in attrs."
        )
    return array


def as_time_axis(time_axis: int, array: Array) -> int:
    rank = max(array.ndim, 1)
    return as_integer("time_axis", time_axis, -rank, rank - 1) % rank


def check_layout(layout: Layout) -> None:
    if rule := layout.broken_rule():
        raise UsageError(f"{rule}. Change its shape, time_axis or chunk_frames.")


def time_first(array: Array, time_axis: int) -> Array:
    return np.moveaxis(array, time_axis, 0) if time_axis else np.atleast_1d(array)


def cut(frames: Array, layout: Layout) -> Iterator[Array]:
    if frames.size == 0:
        yield frames
        return
    for start in range(0, len(frames), layout.chunk_frames):
        yield frames[start : start + layout.chunk_frames]
