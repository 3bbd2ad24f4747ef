"""A fetched slice, and how to decode one on its own. Batches are decoded in featstore/reading."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.chunks import GRID, LILCOM_BYTE, ZSTD_BYTE
from featstore.codecs.lilcom import LILCOM, decode_whole, has_diverged, read_header
from featstore.errors import CorruptError
from featstore.format import zstd
from featstore.format.dtypes import code_of
from featstore.format.fields import PLAIN
from featstore.format.layout import Array, Layout
from featstore.format.record import error_bits
from featstore.native import kernel

_ADVICE = "Restore the file from a copy, or run `featstore verify` on it."


class Slice(NamedTuple):
    """Frames `start` to `stop` of an array, fetched but not yet decoded."""

    place: str  # the file and the id or key, for messages
    layout: Layout
    start: int
    stop: int
    chunks: Sequence[bytes] = ()  # those that `layout.chunks_of(start, stop)` names
    values: Array | None = None  # the frames themselves, from a file that has no chunks

    def has_chunks_of(self, other: "Slice") -> bool:
        """Returns whether the two have the same layout and chunks, and so the same values."""
        return self.layout == other.layout and list(self.chunks) == list(other.chunks)


def kernel_layout(layout: Layout) -> Any:
    """Returns a layout in the form that the kernel takes."""
    shape, dtype, time_axis, chunk_frames, codec, tick_power, arithmetic, error = layout
    coding = codec.number, tick_power, arithmetic, error_bits(error)
    return shape, code_of(dtype), time_axis, chunk_frames, *coding


def hand_to_kernel(fetch: kernel.native.Fetch, field: int, item: int, piece: Slice) -> None:
    """Gives the kernel a slice that another reader has fetched."""
    _, layout, start, stop, chunks, values = piece
    if values is None:
        fetch.adopt(field, item, kernel_layout(layout), start, stop, chunks)
    else:
        plain = kernel_layout(layout._replace(chunk_frames=1))
        fetch.hold(field, item, plain, stop - start, np.require(values, layout.dtype, ["C", "A"]))


def fetch_of(slices: Sequence[Slice]) -> kernel.native.Fetch:
    """Returns the slices as the items of a kernel's fetch, ready to be decoded."""
    count = len(slices)
    fetch = kernel.native.Fetch([0] * count, [""] * count, None, None, [(PLAIN, None, None)], 1)
    for item, piece in enumerate(slices):
        hand_to_kernel(fetch, 0, item, piece)
    return fetch


def try_decoding(piece: Slice) -> Array | None:
    """Decodes a slice, with time first. Returns None if a chunk is malformed."""
    out = np.empty((piece.stop - piece.start, *piece.layout.frame_shape), piece.layout.dtype)
    fetch = fetch_of([piece])
    fetch.decode_joined(0, out, None, code_of(out.dtype), zstd.decompress_many)
    return None if fetch.take_failures() else out


def decoding_error(piece: Slice) -> CorruptError:
    """Returns the error for a slice that did not decode, naming the first bad chunk and why."""
    layout = piece.layout
    for number, chunk in zip(layout.chunks_of(piece.start, piece.stop), piece.chunks, strict=False):
        start = number * layout.chunk_frames
        start, stop = max(start, piece.start), min(start + layout.chunk_frames, piece.stop)
        if try_decoding(Slice("", layout, start, stop, [chunk])) is None:
            cause = _cause(chunk, layout, layout.frames_in(number))
            return CorruptError(f"{piece.place}: chunk {number} does not decode: {cause} {_ADVICE}")
    return CorruptError(f"{piece.place}: its chunks are malformed. {_ADVICE}")


def _cause(chunk: bytes, layout: Layout, frames: int) -> str:
    name, shape = layout.codec.name, (frames, *layout.frame_shape)
    try:
        if layout.codec == LILCOM or (layout.codec == GRID and chunk[0] == LILCOM_BYTE):
            name, header = "lilcom", read_header(chunk)
            if (header.shape, header.tick_power) != (shape, layout.tick_power):
                return (
                    f"it has shape {header.shape} and tick_power {header.tick_power}, not {shape} "
                    f"and {layout.tick_power}."
                )
            values = decode_whole(chunk, header, layout.arithmetic)
            if values is not None and has_diverged(values, header.tick_power):
                return (
                    "its values grow without bound, so it is damaged, or was written on another "
                    "kind of processor than the rest of its file."
                )
        elif chunk[0] == ZSTD_BYTE:
            size = layout.nbytes // layout.frames * frames
            zstd.decompress(chunk, size, size)
    except CorruptError as error:
        return str(error)
    return f"its {len(chunk):,} bytes are a malformed {name} chunk."
