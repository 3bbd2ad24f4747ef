"""Decodes fetched slices into their places."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs import lilcom, lossless
from featstore.codecs.lilcom_header import read_header
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.layout import Array, Codec, Layout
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


def decode_slices(slices: Sequence[Slice], outs: Sequence[Array]) -> None:
    """Each of `outs` is C-contiguous, time first, and has its slice's shape, in any dtype."""
    tasks: list[lilcom.Task] = []
    owners: list[Slice] = []
    casts = []
    for piece, out in zip(slices, outs, strict=True):
        if piece.values is not None:
            out[...] = piece.values
            continue
        if out.dtype != piece.layout.dtype:
            casts.append((out, out := np.empty(out.shape, piece.layout.dtype)))
        try:
            tasks += _decode_or_queue(piece, out)
        except CorruptError as error:
            raise placed(error, piece.place, _ADVICE) from None
        owners += [piece] * (len(tasks) - len(owners))
    try:
        outcomes = lilcom.decode(tasks)
    except FeatstoreError as error:
        places = dict.fromkeys(p.place for p in owners if p.layout.arithmetic)
        raise placed(error, next(iter(places))) from None
    for piece, outcome in zip(owners, outcomes, strict=True):
        if outcome == lilcom.Outcome.MALFORMED:
            raise CorruptError(f"{piece.place}: a lilcom chunk is malformed. {_ADVICE}")
        if outcome == lilcom.Outcome.DIVERGED:
            raise CorruptError(
                f"{piece.place}: a lilcom chunk's values grow without bound: it is damaged, or "
                f"was written on another kind of processor than the rest of its file. {_ADVICE}"
            )
    for out, decoded in casts:
        out[...] = decoded


def decode_apart(slices: Sequence[Slice], pooled: bool = False) -> list[Array]:
    """Each slice as a new array, with its axes as they were written.

    Arrays that are dropped together can be `pooled`: they share memory that the next call reuses.
    """
    kinds = [((s.stop - s.start, *s.layout.frame_shape), s.layout.dtype) for s in slices]
    outs = _side_by_side(kinds) if pooled else [np.empty(*kind) for kind in kinds]
    decode_slices(slices, outs)
    return [
        restore_axes(out, piece.layout.time_axis) if piece.layout.shape else out.reshape(())
        for piece, out in zip(slices, outs, strict=True)
    ]


def decode_slice(piece: Slice) -> Array:
    return decode_apart([piece])[0]


def restore_axes(frames: Array, time_axis: int) -> Array:
    return np.ascontiguousarray(np.moveaxis(frames, 0, time_axis)) if time_axis else frames


def _side_by_side(kinds: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> list[Array]:
    sizes = (-(-math.prod(shape) * dtype.itemsize // 16) * 16 for shape, dtype in kinds)
    *offsets, end = accumulate(sizes, initial=0)
    memory = kernel.new_batch((end,), np.dtype(np.uint8))
    return [np.ndarray(*kind, memory, at) for kind, at in zip(kinds, offsets, strict=True)]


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
