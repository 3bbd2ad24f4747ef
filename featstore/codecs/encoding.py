"""Turns what a caller hands to a writer into a layout and chunks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.decoding import Slice
from featstore.codecs.lilcom.codec import LILCOM, on_grid
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.codecs.precision import (
    SPEECH_TICK_POWER,
    Blocks,
    Loss,
    blocks_of,
    finest_tick_power,
    loss_of,
    safe_tick_power,
)
from featstore.codecs.rice.codec import GRID, LOSSLESS, RELATIVE, ZSTD_BYTE
from featstore.errors import UnsupportedError, UsageError
from featstore.format import limits
from featstore.format.blocks import crc32c
from featstore.format.dtypes import FLOAT32, DType, code_of, is_float, is_ml_dtype, native_order
from featstore.format.layout import Array, Codec, Layout
from featstore.format.record import error_bits, error_of, has_room_for_shape

CODEC_NAMES = ("auto", "lilcom", "grid", "lossless")
LHOTSE_CHUNK_FRAMES = 500
EXACT_ADVICE = "Use codec='lossless' or 'auto'."
_LEAST_ROUNDED_WIDTH = 8  # Narrower matrices are boxes, joints or times more often than spectra.
_VECTOR_CHUNK_FRAMES = 65_536
_TARGET_CHUNK_BYTES = 8 * 2**20 - 1
_IMAGE_VALUES = 2**12  # Frames of video are read a few at a time, and each fills a chunk well.
_ROUNDED_CHUNK_VALUES, _EXACT_CHUNK_VALUES = 15_360, 40_960  # at least; zstd gains from more


class StoredChunks(ABC):
    """Chunks that are not in memory, with the size and checksum that each had when it was made."""

    sizes: list[int]
    checksums: list[int]

    def __len__(self) -> int:
        return len(self.sizes)

    @abstractmethod
    def __getitem__(self, number: int) -> bytes: ...

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


class Encoded(NamedTuple):
    """An array as a record: its layout and its chunks."""

    layout: Layout
    chunks: Sequence[bytes] | StoredChunks
    loss: Loss | None = None

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.chunks, StoredChunks)

    def sizes(self) -> list[int]:
        return (
            self.chunks.sizes
            if isinstance(self.chunks, StoredChunks)
            else list(map(len, self.chunks))
        )

    def checksums(self) -> list[int]:
        if isinstance(self.chunks, StoredChunks):
            return self.chunks.checksums
        return list(map(crc32c, self.chunks))

    def slice(self, origin: str, start: int | None = None, stop: int | None = None) -> Slice:
        """Returns what fetching these frames of the stored record should return."""
        start, stop = self.layout.clip(start, stop)
        chunks = [self.chunks[number] for number in self.layout.chunks_of(start, stop)]
        return Slice(origin, self.layout, start, stop, chunks)


class Plan(NamedTuple):
    """How to encode one array."""

    layouts: list[Layout]  # to try in turn
    loss: Loss | None = None  # under the first of them, which is the only one that can round

    def loss_under(self, layout: Layout) -> Loss | None:
        return self.loss if layout.is_rounded else None


@dataclass(frozen=True)
class Choice:
    """A writer's choices. With no `tick_power` and no `relative_error`, each array gets a step."""

    codec: str = "auto"
    tick_power: int | None = None
    chunk_frames: int | None = None
    relative_error: float | None = None
    is_lenient: bool = False  # What a codec would refuse is then lossless, as a 0-d array is.
    tests_step: bool = True  # whether to test that the given step or error suits each array

    def __post_init__(self) -> None:
        if self.codec not in CODEC_NAMES:
            raise UsageError(f"codec is one of {CODEC_NAMES}, not {self.codec!r}.")
        if self.tick_power is not None:
            most = limits.MAX_TICK_POWER
            power = as_integer("tick_power", self.tick_power, -most, most)
            object.__setattr__(self, "tick_power", power)
        if self.chunk_frames is not None:
            frames = as_integer("chunk_frames", self.chunk_frames, 1, 2**32 - 1)
            object.__setattr__(self, "chunk_frames", frames)
        if self.relative_error is not None:
            object.__setattr__(self, "relative_error", _as_error(self.relative_error, self.codec))
            if self.tick_power is not None:
                raise UsageError(
                    "relative_error chooses each frame's step, so leave out tick_power."
                )

    def changed(self, **given: Any) -> "Choice":
        """For one array. None changes nothing, and a choice sets aside those that it rules out."""
        changes = {name: value for name, value in given.items() if value is not None}
        if "relative_error" in changes:
            changes = {"codec": "grid", "tick_power": None} | changes
        if changes.get("codec") in ("lilcom", "lossless") or "tick_power" in changes:
            changes.setdefault("relative_error", None)
        return replace(self, **changes) if changes else self

    def settings(self) -> dict[str, Any]:
        """As a store records them."""
        settings = {name: getattr(self, name) for name in ("codec", "tick_power", "chunk_frames")}
        if self.relative_error:
            settings |= {"codec": "grid", "relative_error": self.relative_error}
        return settings

    @property
    def is_default(self) -> bool:
        return self.codec == "auto" and self.tick_power is None and self.relative_error is None

    def rounding_codec(self, array: Array) -> Codec | None:
        """The codec that may round an array of this shape and dtype, or None if it is exact."""
        if self.codec == "lossless" or not (array.ndim and array.size and is_float(array.dtype)):
            return None
        if self.uses_grid:
            return GRID if self.relative_error is None else RELATIVE
        is_rounded = self.codec == "lilcom" or not is_ml_dtype(array.dtype)
        return LILCOM if is_rounded and array.ndim <= limits.MAX_LILCOM_RANK else None

    def layouts(self, array: Array, time_axis: int) -> list[Layout]:
        """The layouts that the array may get, by its shape and dtype. The preferred one is first.

        Where the step is still to be chosen, they have the coarsest.
        """
        dtype, layouts = native_order(array.dtype), []
        codec = self.rounding_codec(array)
        if codec and (not self.is_default or _is_feature_matrix(array, time_axis)):
            layouts.append(self._layout(array, time_axis, FLOAT32, codec))
        if self._is_strict and not layouts:
            ranks = " of rank 1 to 15 with at least one value" if self.codec == "lilcom" else ""
            raise UsageError(
                f"{self.codec} keeps floats{ranks}, not {array.dtype} of shape {array.shape}. "
                f"{EXACT_ADVICE}"
            )
        if not self._must_round and code_of(dtype):
            layouts.append(self._layout(array, time_axis, dtype, LOSSLESS))
            if not (LOSSLESS.holds(layouts[-1]) and has_room_for_shape(layouts[-1])):
                layouts[-1] = layouts[-1]._replace(codec=ZSTD_PLANES)
        if not layouts:
            raise _unportable(dtype)
        return layouts

    def reads_twice(self, layouts: list[Layout]) -> bool:
        """Whether planning and encoding may take more than one pass over the values."""
        is_surveyed = self.tests_step or self.tick_power is None
        return len(layouts) > 1 or (layouts[0].is_rounded and is_surveyed)

    def plan(self, layouts: list[Layout], blocks: Blocks) -> Plan:
        """Looks at an array's values, to choose its step or to test the one that was given."""
        preferred, *exact = layouts
        if not preferred.is_rounded:
            return Plan(layouts)
        if self.tick_power is not None or self.relative_error:
            return Plan(layouts, loss_of(blocks, preferred) if self.tests_step else None)
        power, loss = safe_tick_power(blocks), None
        if power is None and self.codec != "lilcom":
            if not exact:
                raise _unportable(next(iter(blocks())).dtype)
            return Plan(exact)
        if power is None:
            power, loss = finest_tick_power(blocks)
        if power != preferred.tick_power:
            layouts = [preferred._replace(tick_power=power), *exact]
        return Plan(layouts, loss)

    def encode(self, array: Array, time_axis: int) -> Encoded:
        is_frameless = not (array.ndim and array.size) and is_float(array.dtype)
        if is_frameless and self.uses_grid and not self.is_lenient:
            return Choice("lossless").encode(self._as_on_grid(array), time_axis)
        frames = time_first(array, time_axis)
        layouts = self.layouts(array, time_axis)
        check_layout(layouts[0])
        plan = self.plan(layouts, partial(blocks_of, frames))
        for layout in plan.layouts:
            if layout is not layouts[0]:
                check_layout(layout)
            chunks = []
            for values in cut(frames, layout):
                if (chunk := layout.codec.encode(values, layout)) is None:
                    break
                chunks.append(chunk)
            else:
                return Encoded(plainest(layout, chunks[0]), chunks, plan.loss_under(layout))
        raise self.refusal(array, layout)

    def refusal(self, values: Array, layout: Layout) -> UsageError:
        """Why the last layout that was tried cannot keep these values."""
        if not self._must_round:  # Only a dtype that cannot be lossless runs out of layouts.
            return _unportable(values.dtype)
        name = self.codec
        if np.isfinite(values).all():
            cause = (
                f"it holds {float(np.abs(values).max()):g}, and at tick_power={layout.tick_power} "
                f"{name} keeps only values below {2.0 ** (23 + layout.tick_power):g}"
            )
        else:
            cause = (
                f"it holds {'NaN' if np.isnan(values).any() else 'inf'}, which {name} cannot keep"
            )
        return UsageError(f"{cause}. {EXACT_ADVICE}")

    @property
    def uses_grid(self) -> bool:
        return self.codec == "grid" or self.relative_error is not None

    @property
    def _is_strict(self) -> bool:
        """Whether an array is refused if the codec does not take its dtype or shape."""
        return self.codec in ("lilcom", "grid") and not (self.relative_error or self.is_lenient)

    @property
    def _must_round(self) -> bool:
        """Whether an array is refused if the codec cannot hold its values."""
        return self._is_strict and (self.codec == "lilcom" or self.tick_power is not None)

    def _as_on_grid(self, array: Array) -> Array:
        """What the grid codec would give for an array that has no frames to cut."""
        if not array.size:
            return array.astype(FLOAT32)
        # A step of its own would cost one value its precision, and save nothing.
        if self.tick_power is None and not self.relative_error:
            return array
        if not self.encode(array.reshape(1), 0).layout.is_rounded:
            return array
        if self.tick_power is None:
            return array.astype(FLOAT32)
        return np.asarray(on_grid(array, self.tick_power) + np.float32(0))  # Zero has no sign.

    def _layout(self, array: Array, time_axis: int, dtype: DType, codec: Codec) -> Layout:
        width = max(math.prod(array.shape[:time_axis] + array.shape[time_axis + 1 :]), 1)
        if self.chunk_frames or array.ndim <= 1:
            frames = self.chunk_frames or _VECTOR_CHUNK_FRAMES
        elif codec == LILCOM:
            frames = min(LHOTSE_CHUNK_FRAMES, max(_TARGET_CHUNK_BYTES // (4 * width), 1))
        elif (
            dtype.itemsize == 1 and dtype.kind in "iu" and array.ndim > 2 and width >= _IMAGE_VALUES
        ):
            frames = max(_EXACT_CHUNK_VALUES // width, 1)
        else:
            frames = _frames_by_size(width, dtype.itemsize, codec == LOSSLESS)
        tick_power = SPEECH_TICK_POWER if self.tick_power is None else self.tick_power
        error = error_of(error_bits(self.relative_error or 0)) if codec == RELATIVE else 0.0
        return Layout(
            array.shape,
            dtype,
            time_axis,
            frames,
            codec,
            tick_power if codec.has_step else 0,
            relative_error=error,
        )


def _is_feature_matrix(array: Array, time_axis: int) -> bool:
    """Whether an array is of the one kind that is rounded when the user has asked for nothing."""
    is_wide = array.ndim == 2 and array.shape[1 - time_axis] >= _LEAST_ROUNDED_WIDTH
    return is_wide and array.dtype.type in (np.float32, np.float64)


def _unportable(dtype: DType) -> UnsupportedError:
    return UnsupportedError(f"{dtype} differs between machines. Convert it to 64 bits.")


def _frames_by_size(width: int, value_size: int, is_exact: bool) -> int:
    """A slice pays for whole chunks, and a chunk pays for the parameters of its columns."""
    frames = max(
        (_EXACT_CHUNK_VALUES if is_exact else _ROUNDED_CHUNK_VALUES) // width,
        min(256 if is_exact else 192, 2**17 // width),
        min(64, _TARGET_CHUNK_BYTES // (width * value_size)),
        1,
    )
    return frames - frames % 16 or frames  # The runs of a block are then equally long.


def _as_error(error: Any, codec: str) -> float:
    if isinstance(error, bool) or not isinstance(error, Real):
        raise UnsupportedError(f"relative_error is a number such as 0.025, not {error!r}.")
    if not 2.0**-100 < float(error) < 1 - 2**-24:
        raise UsageError(f"relative_error must be above 0 and below 1, not {error}.")
    if codec in ("lilcom", "lossless"):
        raise UsageError(f"relative_error needs the grid codec, so leave out codec={codec!r}.")
    return float(error)


def plainest(layout: Layout, first_chunk: bytes) -> Layout:
    """A record of one zstd chunk needs no parameters, and then every release reads it."""
    is_plain = layout.codec == LOSSLESS and not layout.has_table and first_chunk[0] == ZSTD_BYTE
    return layout._replace(codec=ZSTD_PLANES) if is_plain else layout


def as_time_axis(time_axis: int, array: Array) -> int:
    rank = max(array.ndim, 1)
    return as_integer("time_axis", time_axis, -rank, rank - 1) % rank


def check_layout(layout: Layout) -> None:
    is_too_long = layout.codec.parameters and not has_room_for_shape(layout)
    if rule := layout.broken_rule() or (is_too_long and "its shape is too long for this codec"):
        raise UsageError(f"{rule}. Change its shape, time_axis or chunk_frames.")


def time_first(array: Array, time_axis: int) -> Array:
    return np.moveaxis(array, time_axis, 0) if time_axis else np.atleast_1d(array)


def cut(frames: Array, layout: Layout) -> Iterator[Array]:
    if frames.size == 0:
        yield frames
        return
    for start in range(0, len(frames), layout.chunk_frames):
        yield frames[start : start + layout.chunk_frames]


Encoding = Choice
