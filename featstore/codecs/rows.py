"""The codecs of packed rows (spec/rows.md). Each row decodes alone, from shared parameters."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from featstore.codecs.arrays import Encoding, check_layout
from featstore.codecs.chunks import GRID, LOSSLESS, ZSTD_PLANES, error_with_margin
from featstore.codecs.lilcom import as_float32, on_grid
from featstore.codecs.precision import Loss, blocks_of
from featstore.errors import CorruptError, UsageError
from featstore.format import zstd
from featstore.format.dtypes import FLOAT32, DType, code_of, is_float, native_order
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import Strings
from featstore.native import kernel

LAYOUT = Layout((0,), np.dtype(np.uint8), 0, 1, ZSTD_PLANES)
_AS_IS, _ZSTD = b"", b"\1"
_WORTH_TRYING = 128  # bytes in the average row
_MOST_BYTES = 2**24

SLACK = 64  # spare bytes at each end of a buffer of slots, for the decoders' wide loads

_BLOCK_VALUES = 2**16  # so that each step finds the last one's result in the cache
_SAFE_SQUARES = 1e-30, 1e30


class RowError(UsageError):
    """One row cannot be kept as the settings ask."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause)
        self.row = row


class EncodedRows(NamedTuple):
    layout: Layout  # of one row
    parameters: bytes
    data: Array  # uint8: the rows, end to end
    sizes: Array  # int64
    loss: Loss | None = None

    def part(self, start: int, stop: int) -> "EncodedRows":
        first, sizes = int(self.sizes[:start].sum()), self.sizes[start:stop]
        return self._replace(data=self.data[first : first + int(sizes.sum())], sizes=sizes)


def for_rows(encoding: Encoding) -> Encoding:
    """Rows are embeddings and labels more often than spectra, so by default they are exact."""
    return encoding.changed(codec="lossless") if encoding.is_default else encoding


class RowEncoder:
    """It keeps parameters from call to call while they suit. Threads may not share one."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = for_rows(encoding)
        self._native: dict[Layout, kernel.native.RowEncoder] = {}

    def encode(self, rows: Array) -> EncodedRows:
        """A row that cannot be rounded is exact. If float32 cannot hold it, all the rows are."""
        rows = np.require(rows, native_order(rows.dtype), ["C", "A"])
        # The rows share a step, so they are tested together, as the frames of one array.
        frames = rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 2 and rows.size else rows
        layouts = self._layouts(rows.shape[1:], rows.dtype)
        check_layout(layouts[0]._replace(codec=ZSTD_PLANES))
        (layout, *exact), loss = self.encoding.plan(layouts, partial(blocks_of, frames))
        if not layout.is_rounded:
            return self._encode(rows, layout)[0]
        narrow, unfit = _narrowed(rows, layout, keeps_all=bool(exact))
        if unfit < 0:
            if layout.relative_error and not layout.shape:  # A step of its own would save nothing.
                layout = layout._replace(codec=LOSSLESS, relative_error=0.0)
            coded, unfit = self._encode(narrow, layout)
            if unfit < 0 or exact:
                return coded._replace(loss=loss)
        if not exact:
            raise RowError(str(self.encoding.refusal(rows[unfit], layout)), unfit)
        return self._encode(rows, exact[0])[0]

    def _layouts(self, shape: tuple[int, ...], dtype: DType) -> list[Layout]:
        """Those that give the values which `Encoding.encode` gives. The preferred one is first."""
        encoding, example, frames = self.encoding, shape, max(shape[:1] or (1,)) or 1
        uses_grid = encoding.codec == "grid" or encoding.relative_error
        if uses_grid and is_float(dtype) and not encoding.is_lenient:
            if 0 in shape:
                return [Layout(shape, FLOAT32, 0, frames, LOSSLESS)]
            example = shape or (1,)
        layouts = []
        for layout in encoding.layouts(example, dtype, 0):
            codec = layout.codec if layout.is_rounded else LOSSLESS
            codec = GRID if codec.has_step else codec
            layouts.append(layout._replace(shape=shape, chunk_frames=frames, codec=codec))
        return layouts

    def _encode(self, rows: Array, layout: Layout) -> tuple[EncodedRows, int]:
        """Also gives the first row that is exact because the grid cannot hold it, or -1."""
        sizes = np.zeros(len(rows), np.int64)
        if not rows.size:
            return EncodedRows(layout, b"", np.empty(0, np.uint8), sizes), -1
        error = max(error_with_margin(layout), 0.0)
        if layout not in self._native:
            tick_power = layout.tick_power if layout.codec.has_step else None
            self._native[layout] = kernel.native.RowEncoder(*_row_type(layout), tick_power, error)
        room = np.empty(len(rows) * layout.nbytes, np.uint8)
        values = rows.reshape(-1).view(np.uint8)
        parameters, off_grid = self._native[layout].encode(values, code_of(rows.dtype), room, sizes)
        return EncodedRows(layout, parameters, room[: sizes.sum()].copy(), sizes), off_grid


def _row_type(layout: Layout) -> tuple[int, int, int]:
    """A row's dtype and values, and how many of its parts may each have a step."""
    frames = layout.shape[0] if len(layout.shape) > 1 else 1
    return code_of(layout.dtype), math.prod(layout.shape), frames or 1


def _narrowed(rows: Array, layout: Layout, keeps_all: bool) -> tuple[Array, int]:
    """Rows of 16 or 32 bits that round alike, and the first for which there is none, or -1."""
    if rows.itemsize <= 4:
        return rows.astype(FLOAT32) if rows.itemsize == 1 else rows, -1
    wide = rows.reshape(len(rows), _row_type(layout)[2], -1)
    with np.errstate(over="ignore", invalid="ignore"):
        if layout.codec.has_step:
            narrow = as_float32(wide, layout.tick_power)
            fits = np.abs(narrow).max(2) < 2.0 ** (23 + layout.tick_power)
        else:
            narrow, largest = wide.astype(FLOAT32), np.abs(wide).max(2)
            fits = (largest == 0) | ((largest > 2.0**-100) & np.isfinite(narrow).all(2))
            fits &= error_with_margin(layout) > 0
        unfit = np.flatnonzero(~fits.all(1))
        if keeps_all:
            narrow[unfit] = theirs = wide[unfit]
            unfit = unfit[((narrow[unfit] != theirs) & ~np.isnan(theirs)).any((1, 2))]
    return narrow.reshape(rows.shape), int(unfit[0]) if len(unfit) else -1


class RowDecoder:
    """If the parameters are malformed, so is each row that uses them. Threads may share one."""

    def __init__(self, layout: Layout, parameters: bytes) -> None:
        self.layout, self.parameters = layout, parameters
        self.native = kernel.native.RowDecoder(*_row_type(layout), layout.tick_power, parameters)
        self.nbytes = len(parameters) + self.native.nbytes

    def __reduce__(self) -> tuple[type["RowDecoder"], tuple[Layout, bytes]]:
        return RowDecoder, (self.layout, self.parameters)


def can_cast(dtype: DType, to: DType) -> bool:
    return kernel.native.can_cast(code_of(dtype), code_of(to))


def decode_rows(
    decoders: Sequence[RowDecoder],
    decoder_of: Array,
    buffer: Array,
    starts: Array,
    sizes: Array,
    out: Array,
    places: Array,
) -> list[int]:
    """Row n is `sizes[n]` bytes from `buffer[starts[n]]`. Its values go to `out.flat[places[n]:]`.

    Gives the rows that are malformed. The four columns are contiguous int64 arrays. `buffer` has
    64 spare bytes at each end. `out` is contiguous and aligned, and has the dtype of every decoder
    that is used, or one that `can_cast` allows.
    """
    natives, flat = [decoder.native for decoder in decoders], out.reshape(-1).view(np.uint8)
    return kernel.native.decode_rows(
        natives, decoder_of, buffer, starts, sizes, flat, places, code_of(out.dtype)
    )


def encode_strings(strings: Strings) -> EncodedRows:
    parameters = _AS_IS
    if len(strings.data) >= _WORTH_TRYING * len(strings.sizes):
        frames = Strings.of(list(map(zstd.compress, strings.each())))
        if len(frames.data) < 0.9 * len(strings.data):
            strings, parameters = frames, _ZSTD
    return EncodedRows(LAYOUT, parameters, np.frombuffer(strings.data, np.uint8), strings.sizes)


def is_as_is(parameters: bytes) -> bool:
    return parameters == _AS_IS


def decode_string(parameters: bytes, content: bytes) -> bytes:
    if parameters not in (_AS_IS, _ZSTD):
        raise CorruptError("its column's parameters are malformed.")
    return zstd.decompress(content, 0, _MOST_BYTES) if parameters == _ZSTD else content


def join_slots(columns: Sequence[EncodedRows], offset: int, seal: int) -> bytes:
    """A pack's payload, which starts at `offset`."""
    sizes = [np.ascontiguousarray(column.sizes, np.int64) for column in columns]
    return kernel.native.join_slots([column.data for column in columns], sizes, offset, seal)


def damaged_slots(
    buffer: Array, starts: Array, sizes: Array, offsets: Array, seals: Array
) -> list[int]:
    """Slot n has `sizes[n]` bytes of content at `buffer[starts[n]]`. All four are int64."""
    return kernel.native.damaged_slots(buffer, starts, sizes, offsets, seals)


def decode_column(coded: EncodedRows) -> Array:
    layout, parameters, data, sizes, _ = coded
    buffer = np.zeros(len(data) + 2 * SLACK, np.uint8)
    buffer[SLACK:-SLACK] = data
    sizes = np.ascontiguousarray(sizes, np.int64)
    starts, values = (
        SLACK + np.cumsum(sizes) - sizes,
        np.empty(len(sizes), (layout.dtype, layout.shape)),
    )
    places = np.arange(len(sizes), dtype=np.int64) * math.prod(layout.shape)
    decoders = [RowDecoder(layout, parameters)]
    if decode_rows(decoders, np.zeros_like(sizes), buffer, starts, sizes, values, places):
        raise CorruptError("its row is malformed.")
    return values


def checked_error(coded: EncodedRows, rows: Array) -> tuple[float, float, int]:
    """The most that the coding changes a value by, and a row in relative terms, and that row.

    Raises if either is more than it may be.
    """
    layout, got = coded.layout, decode_column(coded)
    step = max(_BLOCK_VALUES // max(math.prod(layout.shape), 1), 1)
    relative = np.zeros(len(got))
    parts = (slice(at, at + step) for at in range(0, len(got), step))
    errors = [_error(layout, got[part], rows[part], relative[part]) for part in parts]
    if got.shape != rows.shape or math.inf in errors:
        raise CorruptError("its row does not decode to the values that it was made from.")
    return max(errors), math.sqrt(relative.max()), int(relative.argmax())


def _error(layout: Layout, got: Array, rows: Array, relative: Array) -> float:
    """Infinite if a row is neither exact nor rounded as the layout says.

    `relative` gets the square of each row's relative error.
    """
    if not layout.is_rounded:
        return 0.0 if got.tobytes() == rows.astype(got.dtype, copy=False).tobytes() else math.inf
    got = got.reshape(len(got), -1)
    rows = _widened(rows).reshape(len(got), -1)
    with np.errstate(all="ignore"):
        errors = got - rows
        if layout.codec.has_step:
            holds = (got == on_grid(rows, layout.tick_power)).all(axis=1)
        else:
            frames = len(got) * (layout.frames if len(layout.shape) > 1 else 1)
            within = _are_within(errors.reshape(frames, -1), rows.reshape(frames, -1), layout)
            holds = within.reshape(len(got), -1).all(axis=1)
    if len(others := np.flatnonzero(~holds)):
        if not np.array_equal(got[others], rows[others], equal_nan=True):
            return math.inf
        errors[others] = 0
    with np.errstate(all="ignore"):
        relative[:] = np.nan_to_num(_squares(errors) / _squares(rows), posinf=0)
    return max(float(np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0)), 0.0)


def _widened(rows: Array) -> Array:
    if rows.dtype == np.float16:  # NumPy's own cast takes twice as long.
        return _every_float16().take(rows.view(np.uint16), mode="clip")
    return rows.astype(np.float32 if rows.itemsize <= 4 else np.float64, copy=False)


@cache
def _every_float16() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _are_within(errors: Array, frames: Array, layout: Layout) -> Array:
    """Only the frames that are near their bound take the time of float64."""
    lost, allowed = _squares(errors), layout.relative_error**2 * _squares(frames)
    least, most = _SAFE_SQUARES
    margin = 1 - (frames.shape[1] + 4) * 2.0**-22  # wider than the rounding of both sums
    within: Array = (lost < margin * allowed) & (least < allowed) & (allowed < most)
    if len(near := np.flatnonzero(~within)):
        lost, whole = (_squares(one[near].astype(np.float64)) for one in (errors, frames))
        within[near] = lost <= layout.relative_error**2 * whole
    return within


def _squares(frames: Array) -> Array:
    sums: Array = np.einsum("ij,ij->i", frames, frames)
    return sums
