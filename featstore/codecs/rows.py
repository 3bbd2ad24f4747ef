"""The codecs of packed rows (spec/rows.md). Each row decodes alone, from shared parameters."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from featstore.codecs.arrays import Choice, check_layout
from featstore.codecs.chunks import GRID, LOSSLESS, ZSTD_PLANES, error_with_margin
from featstore.codecs.lilcom import as_float32
from featstore.codecs.precision import Loss, blocks_of
from featstore.errors import CorruptError, UsageError
from featstore.format import zstd
from featstore.format.dtypes import FLOAT32, DType, code_of, is_float, native_order
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import Strings
from featstore.native import kernel

SLACK = 64  # spare bytes at each end of a buffer of slots, for the decoders' wide loads

# A column of text or bytes holds each row as it is, or each as a zstd frame.
_STRING_LAYOUT = Layout((0,), np.dtype(np.uint8), 0, 1, ZSTD_PLANES)
_AS_IS, _ZSTD = b"", b"\1"  # its parameters
_WORTH_COMPRESSING = 128  # bytes in the average row
_MOST_STRING_BYTES = 2**24


class RowError(UsageError):
    """One row cannot be kept as the settings ask."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause)
        self.row = row


class EncodedRows(NamedTuple):
    """One column of a pack."""

    layout: Layout  # of one row
    parameters: bytes
    data: Array  # uint8: the rows, end to end
    sizes: Array  # int64
    loss: Loss | None = None

    def part(self, start: int, stop: int) -> "EncodedRows":
        first, sizes = int(self.sizes[:start].sum()), self.sizes[start:stop]
        return self._replace(data=self.data[first : first + int(sizes.sum())], sizes=sizes)


class RowEncoder:
    """Encodes columns, and reuses parameters while they suit the rows. It is not thread-safe."""

    def __init__(self, choice: Choice) -> None:
        # Rows are embeddings and labels more often than spectra, so by default they are exact.
        self._choice = choice._replace(codec="lossless") if choice.is_default else choice
        self._native: dict[Layout, kernel.native.RowEncoder] = {}

    def encode(self, rows: Array) -> EncodedRows:
        """Encodes one column of a pack.

        A row that cannot be rounded is stored exactly. If float32 cannot hold that row, the whole
        column is stored exactly.
        """
        rows = np.require(rows, native_order(rows.dtype), ["C", "A"])
        # The rows share a step, so they are tested together, as the frames of one array.
        frames = rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 2 and rows.size else rows
        layouts = self._layouts(rows.shape[1:], rows.dtype)
        check_layout(layouts[0]._replace(codec=ZSTD_PLANES))
        (layout, *exact), loss = self._choice.plan(layouts, partial(blocks_of, frames))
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
            raise RowError(str(self._choice.refusal(rows[unfit], layout)), unfit)
        return self._encode(rows, exact[0])[0]

    def _layouts(self, shape: tuple[int, ...], dtype: DType) -> list[Layout]:
        """Returns layouts that give a row the values that a record would have, preferred first."""
        example, frames = shape, max(shape[0], 1) if shape else 1
        if self._choice.uses_grid and is_float(dtype) and not self._choice.is_lenient:
            if 0 in shape:
                return [Layout(shape, FLOAT32, 0, frames, LOSSLESS)]
            example = shape or (1,)
        layouts = []
        for layout in self._choice.layouts(example, dtype, 0):
            codec = layout.codec if layout.is_rounded else LOSSLESS
            codec = GRID if codec.has_step else codec
            layouts.append(layout._replace(shape=shape, chunk_frames=frames, codec=codec))
        return layouts

    def _encode(self, rows: Array, layout: Layout) -> tuple[EncodedRows, int]:
        """Returns the column, and the first row that the grid could not hold, or -1."""
        if not rows.size:
            sizes = np.zeros(len(rows), np.int64)
            return EncodedRows(layout, b"", np.empty(0, np.uint8), sizes), -1
        if layout not in self._native:
            error = max(error_with_margin(layout), 0.0)
            tick_power = layout.tick_power if layout.codec.has_step else None
            self._native[layout] = kernel.native.RowEncoder(*_row_type(layout), tick_power, error)
        return _encode_with(self._native[layout], rows, layout)


def encode_again(rows: Array, layout: Layout) -> EncodedRows:
    """Encodes rows that were decoded from columns with this layout, which has a relative error.

    Each frame keeps its step, so no value changes, and the rows stay as small as they were.
    """
    _, values, frames = _row_type(layout)
    encoder = kernel.native.RowEncoder.keeping_steps(values, frames)
    coded, _ = _encode_with(encoder, np.require(rows, FLOAT32, ["C", "A"]), layout)
    if decode_column(coded).tobytes() != rows.tobytes():
        raise CorruptError("its row does not decode to the values that it was made from.")
    return coded


def _encode_with(
    encoder: kernel.native.RowEncoder, rows: Array, layout: Layout
) -> tuple[EncodedRows, int]:
    sizes, room = np.zeros(len(rows), np.int64), np.empty(len(rows) * layout.nbytes, np.uint8)
    values = rows.reshape(-1).view(np.uint8)
    parameters, off_grid = encoder.encode(values, code_of(rows.dtype), room, sizes)
    return EncodedRows(layout, parameters, room[: sizes.sum()].copy(), sizes), off_grid


def _row_type(layout: Layout) -> tuple[int, int, int]:
    """Returns a row's dtype code, its number of values, and its number of frames."""
    frames = layout.shape[0] if len(layout.shape) > 1 else 1
    return code_of(layout.dtype), math.prod(layout.shape), frames or 1


def _narrowed(rows: Array, layout: Layout, keeps_all: bool) -> tuple[Array, int]:
    """Converts rows to floats of 16 or 32 bits that round to the same values.

    Also returns the first row for which that is impossible, or -1. With `keeps_all`, a row that
    cannot be rounded is acceptable if float32 holds it exactly.
    """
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
            narrow[unfit] = originals = wide[unfit]
            unfit = unfit[((narrow[unfit] != originals) & ~np.isnan(originals)).any((1, 2))]
    return narrow.reshape(rows.shape), int(unfit[0]) if len(unfit) else -1


class RowDecoder:
    """The parsed parameters of a column. If they are malformed, so is each row."""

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
    positions: Array,
) -> list[int]:
    """Decodes rows into `out`, and returns the numbers of those that are malformed.

    Row n is `sizes[n]` bytes from `buffer[starts[n]]`, and goes to `out.flat[positions[n]:]`. Those
    three and `decoder_of` are contiguous int64 arrays. `buffer` has `SLACK` spare bytes at each
    end. `out` is contiguous and aligned, and has the dtype of every decoder that is used, or one
    that `can_cast` allows.
    """
    natives, flat = [decoder.native for decoder in decoders], out.reshape(-1).view(np.uint8)
    return kernel.native.decode_rows(
        natives, decoder_of, buffer, starts, sizes, flat, positions, code_of(out.dtype)
    )


def encode_strings(strings: Strings) -> EncodedRows:
    parameters = _AS_IS
    if len(strings.data) >= _WORTH_COMPRESSING * len(strings.sizes):
        frames = Strings.of(list(map(zstd.compress, strings.each())))
        if len(frames.data) < 0.9 * len(strings.data):
            strings, parameters = frames, _ZSTD
    return EncodedRows(
        _STRING_LAYOUT, parameters, np.frombuffer(strings.data, np.uint8), strings.sizes
    )


def is_as_is(parameters: bytes) -> bool:
    """Returns whether a column of text or bytes with these parameters is uncompressed."""
    return parameters == _AS_IS


def decode_string(parameters: bytes, content: bytes) -> bytes:
    if parameters not in (_AS_IS, _ZSTD):
        raise CorruptError("its column's parameters are malformed.")
    return zstd.decompress(content, 0, _MOST_STRING_BYTES) if parameters == _ZSTD else content


def join_slots(columns: Sequence[EncodedRows], offset: int, seal: int) -> bytes:
    """Returns the payload of a pack at `offset`: each row's slots, each with its checksum."""
    sizes = [np.ascontiguousarray(column.sizes, np.int64) for column in columns]
    return kernel.native.join_slots([column.data for column in columns], sizes, offset, seal)


def damaged_slots(
    buffer: Array, starts: Array, sizes: Array, offsets: Array, seals: Array
) -> list[int]:
    """Returns the numbers of the slots that fail their checksums.

    Slot n has `sizes[n]` bytes of content at `buffer[starts[n]]`. All but `buffer` are int64.
    """
    return kernel.native.damaged_slots(buffer, starts, sizes, offsets, seals)


def decode_column(coded: EncodedRows) -> Array:
    """Returns a column's values as one array, with a row for each item."""
    layout, parameters, data, sizes, _ = coded
    buffer = np.zeros(len(data) + 2 * SLACK, np.uint8)
    buffer[SLACK:-SLACK] = data
    sizes = np.ascontiguousarray(sizes, np.int64)
    starts = SLACK + np.cumsum(sizes) - sizes
    values = np.empty((len(sizes), *layout.shape), layout.dtype)
    if not values.size:
        return values
    positions = np.arange(len(sizes), dtype=np.int64) * math.prod(layout.shape)
    decoders = [RowDecoder(layout, parameters)]
    if decode_rows(decoders, np.zeros_like(sizes), buffer, starts, sizes, values, positions):
        raise CorruptError("its row is malformed.")
    return values
