"""Decodes fetched slices one by one, in Python."""

from collections.abc import Sequence
from typing import NamedTuple

from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.layout import Array, ChunkTask, Layout

_ADVICE = "Restore the file from a copy, or run `featstore verify` on it."


class Slice(NamedTuple):
    """Frames `start` to `stop` of an array, fetched but not yet decoded."""

    place: str  # the file and the id or key, for messages
    layout: Layout
    start: int
    stop: int
    chunks: Sequence[bytes] = ()  # those that `layout.chunks_of(start, stop)` names
    values: Array | None = None  # the frames themselves, from a file that has no chunks


def decode_slice_into(piece: Slice, out: Array) -> None:
    """`out` is C-contiguous, time first, and has the slice's shape and dtype."""
    if piece.values is not None:
        out[...] = piece.values
        return
    layout = piece.layout
    for number, chunk in zip(layout.chunks_of(piece.start, piece.stop), piece.chunks, strict=True):
        origin, frames = number * layout.chunk_frames, layout.frames_in(number)
        first, last = max(piece.start - origin, 0), min(piece.stop - origin, frames)
        target = out[origin + first - piece.start : origin + last - piece.start]
        try:
            layout.codec.decode(ChunkTask(chunk, layout, frames, first, last, target))
        except FeatstoreError as error:
            advice = _ADVICE if isinstance(error, CorruptError) else ""
            raise placed(error, piece.place, advice) from None
