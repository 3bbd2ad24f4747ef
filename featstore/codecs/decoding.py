"""Decodes fetched slices one by one, in Python."""

from collections.abc import Sequence
from typing import NamedTuple

from featstore.codecs import lossless
from featstore.codecs.lilcom import codec as lilcom
from featstore.codecs.lilcom.header import read_header
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.layout import Array, Codec, Layout

_ADVICE = "Restore the file from a copy, or run `featstore verify` on it."


class Slice(NamedTuple):
    """Frames `start` to `stop` of an array, fetched but not yet decoded."""

    place: str  # the file and the id or key, for messages
    layout: Layout
    start: int
    stop: int
    chunks: Sequence[bytes] = ()  # those that `layout.chunks_of(start, stop)` names
    values: Array | None = None  # the frames themselves, from a file that has no chunks


def decode_slices(slices: Sequence[Slice], outs: Sequence[Array]) -> dict[int, FeatstoreError]:
    """Each of `outs` is C-contiguous, time first, and has its slice's shape and dtype.

    Gives the errors, by place in `slices`.
    """
    errors: dict[int, FeatstoreError] = {}
    for number, (piece, out) in enumerate(zip(slices, outs, strict=True)):
        try:
            if piece.values is None:
                _decode(piece, out)
            else:
                out[...] = piece.values
        except FeatstoreError as error:
            advice = _ADVICE if isinstance(error, CorruptError) else ""
            errors[number] = placed(error, piece.place, advice)
    return errors


def _decode(piece: Slice, out: Array) -> None:
    for outcome in lilcom.decode(_decode_or_queue(piece, out)):
        if outcome == lilcom.Outcome.MALFORMED:
            raise CorruptError("a lilcom chunk is malformed.")
        if outcome == lilcom.Outcome.DIVERGED:
            raise CorruptError(
                "a lilcom chunk's values grow without bound: it is damaged, or was written on "
                "another kind of processor than the rest of its file."
            )


def _decode_or_queue(piece: Slice, out: Array) -> list[lilcom.Task]:
    """lilcom chunks are left as tasks, since many of them decode faster together."""
    layout, tasks = piece.layout, []
    for number, chunk in zip(layout.chunks_of(piece.start, piece.stop), piece.chunks, strict=True):
        origin, frames = number * layout.chunk_frames, layout.frames_in(number)
        first, last = max(piece.start - origin, 0), min(piece.stop - origin, frames)
        target = out[origin + first - piece.start : origin + last - piece.start]
        if layout.codec == Codec.LOSSLESS:
            lossless.decode(chunk, frames, first, last, target)
            continue
        header = read_header(chunk)
        if (header.shape, header.tick_power) != ((frames, *layout.frame_shape), layout.tick_power):
            raise CorruptError(
                f"chunk {number} has shape {header.shape} and tick_power {header.tick_power}, not "
                f"{(frames, *layout.frame_shape)} and {layout.tick_power}."
            )
        tasks.append(lilcom.Task(chunk, header, first, last, layout.arithmetic, target))
    return tasks
