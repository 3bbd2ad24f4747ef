"""Encodes one array as a record: chooses its codec, step and chunk size, and encodes its chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.chunks import (
    GRID,
    LOSSLESS,
    RELATIVE,
    VECTORS,
    ZSTD_BYTE,
    ZSTD_PLANES,
    has_vectors,
)
from featstore.codecs.decoding import Slice
from featstore.codecs.lilcom import LILCOM, on_grid
from featstore.codecs.precision import (
    SPEECH_TICK_POWER,
    Blocks,
    Loss,
    blocks_of,
    finest_tick_power,
    loss_of,
    safe_tick_power,
)
from featstore.cores import core_share
from featstore.errors import UnsupportedError, UsageError, storage_error
from featstore.format import limits
from featstore.format.blocks import crc32c
from featstore.format.dtypes import FLOAT32, DType, code_of, is_float, is_ml_dtype, native_order
from featstore.format.layout import Array, Codec, Layout
from featstore.format.record import (
    Payload,
    describe_payload,
    error_bits,
    error_of,
    has_room_for_shape,
    pack_layout,
)
from featstore.native import kernel
from featstore.runs import run_until_none

CODEC_NAMES = ("auto", "lilcom", "grid", "lossless")
LHOTSE_CHUNK_FRAMES = 500
EXACT_ADVICE = "Use codec='lossless' or 'auto'."
_LEAST_ROUNDED_WIDTH = 8  # Narrower matrices are boxes, joints or times more often than spectra.
_VECTOR_CHUNK_FRAMES = 65_536
_TARGET_CHUNK_BYTES, _LAYERED_CHUNK_BYTES = 8 * 2**20 - 1, 128 * 2**20
_IMAGE_VALUES = 2**12  # Video is read a few frames at a time, and one frame fills a chunk well.
_ROUNDED_CHUNK_VALUES, _EXACT_CHUNK_VALUES = 15_360, 40_960  # the least in a chunk
_THREAD_VALUES = 2**18  # Fewer take less time than waking a thread is worth.
_DEFAULT_THREADS = 8  # at most. With more, they would mostly wait for the write.


class TemporaryChunks:
    """Chunks in a file that has no name, with the size and checksum that each had when made."""

    def __init__(self, folder: str | None) -> None:
        import tempfile

        self.sizes: list[int] = []
        self.checksums: list[int] = []
        self._offsets = [0]
        self._folder = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise storage_error(self._folder, "make a temporary file", error) from None

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> bytes:
        self._file.seek(self._offsets[number])
        return self._file.read(self.sizes[number])

    def append(self, chunk: bytes) -> None:
        """Adds a chunk. All chunks must be added before any is read."""
        left = memoryview(chunk)
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            raise storage_error(self._folder, "write a temporary file", error) from None
        self.sizes.append(len(chunk))
        self.checksums.append(crc32c(chunk))
        self._offsets.append(self._offsets[-1] + len(chunk))


class Encoded(NamedTuple):
    """An array as a record: its layout and its chunks."""

    layout: Layout
    chunks: Sequence[bytes] | TemporaryChunks
    loss: Loss | None = None

    def sizes(self) -> list[int]:
        if isinstance(self.chunks, TemporaryChunks):
            return self.chunks.sizes
        return list(map(len, self.chunks))

    def payload(self) -> Payload:
        layout, chunks, _ = self
        crc = kernel.native.crc32c
        if isinstance(chunks, TemporaryChunks):
            checksums = chunks.checksums
        elif len(chunks) > 1 and layout.has_table:
            checksums = [*map(crc, chunks, repeat(0))]
        else:
            return chunks, chunks, *pack_layout(layout, layout.chunk_frames, 0)
        return describe_payload(layout, self.sizes(), checksums, chunks, crc)

    def slice(self, origin: str, start: int | None = None, stop: int | None = None) -> Slice:
        """Returns what fetching these frames of the stored record should return."""
        if start is None and stop is None and 0 not in self.layout.shape:
            return Slice(origin, self.layout, 0, self.layout.frames, list(self.chunks))
        start, stop = self.layout.clip(start, stop)
        chunks = [self.chunks[number] for number in self.layout.chunks_of(start, stop)]
        return Slice(origin, self.layout, start, stop, chunks)


def as_record(
    layout: Layout, chunks: Sequence[bytes] | TemporaryChunks, loss: Loss | None
) -> Encoded:
    """Relabels a lossless record of one zstd chunk, so that older releases can read it."""
    if layout.codec is LOSSLESS and len(chunks) == 1 and chunks[0][0] == ZSTD_BYTE:
        layout = layout._replace(codec=ZSTD_PLANES)
    return Encoded(layout, chunks, loss if loss and layout.is_rounded else None)


class Choice(NamedTuple):
    """The codec, precision, chunk size and time axis that were chosen for one field.

    With no `tick_power` and no `relative_error`, each array that is rounded gets a step of its own.
    """

    codec: str = "auto"
    tick_power: int | None = None
    chunk_frames: int | None = None
    relative_error: float | None = None
    time_axis: int | None = None  # With None, a value keeps the axis that it has.
    is_lenient: bool = False  # whether to store losslessly what the codec would refuse
    tests_step: bool = True  # whether to test that the given step or error suits each array

    @property
    def is_default(self) -> bool:
        return self.codec == "auto" and self.tick_power is None and self.relative_error is None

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

    @lru_cache(1024)  # noqa: B019
    def layouts(self, shape: tuple[int, ...], given: DType, time_axis: int) -> Sequence[Layout]:
        """Returns the layouts to try in turn for such an array. Only the first may round.

        If the step is still to be chosen, that layout has the coarsest step that may be chosen.
        They are cached, since for a tiny array this would take as long as encoding it.
        """
        dtype, layouts = native_order(given), []
        if codec := self._rounding_codec(shape, dtype, time_axis):
            layouts.append(self._layout(shape, FLOAT32, time_axis, codec))
        elif self._is_strict:
            ranks = " of rank 1 to 15 with at least one value" if self.codec == "lilcom" else ""
            raise UsageError(
                f"{self.codec} keeps floats{ranks}, not {given} of shape {shape}. {EXACT_ADVICE}"
            )
        if not self._must_round and code_of(dtype):
            exact = self._layout(shape, dtype, time_axis, LOSSLESS)
            fits = LOSSLESS.holds(exact) and has_room_for_shape(exact)
            layouts.append(exact if fits else exact._replace(codec=ZSTD_PLANES))
        if not layouts:
            raise unportable(dtype)
        return tuple(layouts)

    def plan(
        self, layouts: Sequence[Layout], blocks: Blocks
    ) -> tuple[Sequence[Layout], Loss | None]:
        """Chooses an array's step, or tests the one that was given, and returns what it loses."""
        preferred, exact = layouts[0], layouts[1:]
        if not preferred.is_rounded:
            return layouts, None
        if self.tick_power is not None or self.relative_error:
            return layouts, loss_of(blocks, preferred) if self.tests_step else None
        power, loss = safe_tick_power(blocks), None
        if power is None and self.codec != "lilcom":
            if not exact:
                raise unportable(next(iter(blocks())).dtype)
            return exact, None
        if power is None:
            power, loss = finest_tick_power(blocks)
        if power != preferred.tick_power:
            layouts = [preferred._replace(tick_power=power), *exact]
        return layouts, loss

    def encode(self, array: Array, time_axis: int, threads: int | None = 1) -> Encoded:
        """Encodes the array under the first layout that can hold all its values."""
        is_frameless = not (array.ndim and array.size) and is_float(array.dtype)
        if is_frameless and self.uses_grid and not self.is_lenient:
            return EXACT.encode(self._as_on_grid(array), time_axis)
        frames = array if array.ndim and not time_axis else time_first(array, time_axis)
        layouts, loss = self.layouts(array.shape, array.dtype, time_axis), None
        check_layout(first := layouts[0])
        if frames.size > _THREAD_VALUES and (self.tick_power is not None or self.relative_error):
            # The plan only tests the step, so no thread need wait for it.
            plan = partial(self.plan, layouts, partial(blocks_of, frames))
            if done := encode_chunks(cut(frames, first), first, threads, plan):
                (_, loss), *encoded = done
                return as_record(first, encoded, loss)
        if first.codec is not LOSSLESS:
            layouts, loss = self.plan(layouts, partial(blocks_of, frames))
        for layout in layouts:
            if layout is not first:
                check_layout(layout)
            if len(frames) <= layout.chunk_frames:
                if chunk := layout.codec.encode(frames, layout):
                    return as_record(layout, [chunk], loss)
            elif chunks := encode_chunks(cut(frames, layout), layout, threads):
                return as_record(layout, chunks, loss)
        raise self.refusal(array, layout)

    def refusal(self, values: Array, layout: Layout) -> UsageError:
        """Returns the error for values that the last layout in the plan could not hold."""
        if not self._must_round:  # Only a dtype that cannot be lossless runs out of layouts.
            return unportable(values.dtype)
        if not np.isfinite(values).all():
            held = "NaN" if np.isnan(values).any() else "inf"
            return UsageError(f"it holds {held}, which {self.codec} cannot keep. {EXACT_ADVICE}")
        return UsageError(
            f"it holds {float(np.abs(values).max()):g}, and at tick_power={layout.tick_power} "
            f"{self.codec} keeps only values below {2.0 ** (23 + layout.tick_power):g}. "
            f"{EXACT_ADVICE}"
        )

    def _as_on_grid(self, array: Array) -> Array:
        """Rounds a 0-d or empty array as the grid codec would, though that codec cannot hold it."""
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

    def _rounding_codec(self, shape: tuple[int, ...], dtype: DType, time_axis: int) -> Codec | None:
        """Returns the codec that may round such an array, or None if it must be exact."""
        if self.codec == "lossless" or not shape or 0 in shape or not is_float(dtype):
            return None
        if self.relative_error:
            return VECTORS if has_vectors(shape, time_axis) else RELATIVE
        if self.uses_grid:
            return GRID
        if self.is_default:  # Only feature matrices are rounded.
            is_wide = len(shape) == 2 and shape[1 - time_axis] >= _LEAST_ROUNDED_WIDTH
            return LILCOM if is_wide and dtype.type in (np.float32, np.float64) else None
        is_rounded = self.codec == "lilcom" or not is_ml_dtype(dtype)
        return LILCOM if is_rounded and len(shape) <= limits.MAX_LILCOM_RANK else None

    def _layout(self, shape: tuple[int, ...], dtype: DType, time_axis: int, codec: Codec) -> Layout:
        frames = self.chunk_frames or _chunk_frames(shape, dtype, time_axis, codec)
        layout = Layout(shape, dtype, time_axis, frames, codec)
        if codec in (RELATIVE, VECTORS):
            return layout._replace(relative_error=error_of(error_bits(self.relative_error or 0)))
        power = SPEECH_TICK_POWER if self.tick_power is None else self.tick_power
        return layout._replace(tick_power=power) if codec.has_step else layout


EXACT = Choice("lossless")


def unportable(dtype: DType) -> UnsupportedError:
    return UnsupportedError(f"{dtype} differs between machines. Convert it to 64 bits.")


def _chunk_frames(shape: tuple[int, ...], dtype: DType, time_axis: int, codec: Codec) -> int:
    if len(shape) <= 1:
        return _VECTOR_CHUNK_FRAMES
    frame_shape = shape[:time_axis] + shape[time_axis + 1 :]
    width = max(math.prod(frame_shape), 1)
    if codec == LILCOM:
        return min(LHOTSE_CHUNK_FRAMES, max(_TARGET_CHUNK_BYTES // (4 * width), 1))
    if codec == VECTORS:
        # Each layer is coded like a matrix of its own, so it needs as many frames as one. Frames
        # with more axes than layers and width are images, which are read a few at a time.
        is_image = sum(size > 1 for size in frame_shape) > 2
        most = _TARGET_CHUNK_BYTES if is_image else _LAYERED_CHUNK_BYTES
        return max(min(_frames_by_size(shape[-1], 4, False), most // (4 * width)), 1)
    if dtype.itemsize == 1 and dtype.kind in "iu" and len(shape) > 2 and width >= _IMAGE_VALUES:
        return max(_EXACT_CHUNK_VALUES // width, 1)
    return _frames_by_size(width, dtype.itemsize, codec == LOSSLESS)


def _frames_by_size(width: int, value_size: int, is_exact: bool) -> int:
    """Returns the frames in a chunk.

    Small chunks make slices cheap, since a slice decodes whole chunks. Large chunks compress
    better, since each chunk stores parameters for every column.
    """
    frames = max(
        (_EXACT_CHUNK_VALUES if is_exact else _ROUNDED_CHUNK_VALUES) // width,
        min(256 if is_exact else 192, 2**17 // width),
        min(64, _TARGET_CHUNK_BYTES // (width * value_size)),
        1,
    )
    return frames - frames % 16 or frames  # The runs of a block are then equally long.


def as_time_axis(time_axis: int, array: Array) -> int:
    """Checks an axis that may count from the end, and returns it counted from the start."""
    rank = max(array.ndim, 1)
    return as_integer("time_axis", time_axis, -rank, rank - 1) % rank


@lru_cache(1024)
def check_layout(layout: Layout) -> None:
    """Refuses a layout that breaks a limit of the format."""
    is_too_long = layout.codec.parameters and not has_room_for_shape(layout)
    if rule := layout.broken_rule() or (is_too_long and "its shape is too long for this codec"):
        raise UsageError(f"{rule}. Change its shape, time_axis or chunk_frames.")


def time_first(array: Array, time_axis: int) -> Array:
    """Returns a view whose first axis is time. A 0-d array becomes one frame."""
    if time_axis:
        return np.moveaxis(array, time_axis, 0)
    return array if array.ndim else array.reshape(1)


def cut(frames: Array, layout: Layout) -> list[Array]:
    """Returns the frames of each chunk. An empty array has one chunk."""
    size = layout.chunk_frames
    starts = range(0, len(frames), size)
    return [frames[start : start + size] for start in starts] if frames.size else [frames]


def encode_chunks(
    parts: Sequence[Array], layout: Layout, threads: int | None, *others: Callable[[], Any]
) -> list[Any] | None:
    """Encodes each part as a chunk, or returns None if the codec cannot hold one of them.

    Without `threads`, it uses this process's share of the cores. The `others` are called on the
    same threads, and their results come before the chunks.
    """
    calls = list(others)
    calls += [partial(layout.codec.encode, values, layout) for values in parts]
    useful = min(max(len(parts) * parts[0].size // _THREAD_VALUES, 1), len(calls))
    if useful > 1:
        useful = min(useful, threads or min(core_share(), _DEFAULT_THREADS))
    return run_until_none(calls, useful)
