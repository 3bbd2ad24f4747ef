"""Encodes an array that arrives in pieces, keeping its chunks on disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from featstore.codecs.arrays import (
    Choice,
    Encoded,
    TemporaryChunks,
    as_record,
    as_time_axis,
    check_layout,
    encode_chunks,
    time_first,
)
from featstore.codecs.precision import Blocks, blocks_of
from featstore.columns import plain_layout
from featstore.encoding.measuring import largest_error
from featstore.errors import UsageError
from featstore.format.dtypes import native_order
from featstore.format.layout import Array, Layout
from featstore.groups import PIECE_BYTES
from featstore.inputs import as_array
from featstore.runs import PAGE_RECORDS, bounded_runs


class Spool:
    """The temporary files in which large values wait to be appended. Use it in a `with` block."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._files: list[TemporaryChunks] = []

    def new_file(self) -> TemporaryChunks:
        self._files.append(TemporaryChunks(self._folder))
        return self._files[-1]

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self._files:
            file.close()


def spool_pieces(
    pieces: Iterable[Any],
    choice: Choice,
    time_axis: int,
    spool: Spool,
    measures: bool = False,
    threads: int | None = 1,
) -> tuple[Encoded, float]:
    """Joins pieces along the time axis, and returns what `Choice.encode` would for the whole.

    With `measures`, the second result is the largest error that rounding made.
    """
    joined = _Joined()
    rest = joined.frames(pieces, time_axis, choice)
    frames = chain(iter([*islice(rest, 1)]), rest)  # The first values decide the layouts.
    if not joined.layouts:
        return choice.encode(np.empty(joined.shape, joined.dtype), joined.time_axis), 0.0
    layouts, loss = joined.layouts, None
    is_surveyed = layouts[0].is_rounded and (choice.tests_step or choice.tick_power is None)
    with ExitStack() as stack:
        blocks: Blocks = frames.__iter__
        if is_surveyed or len(layouts) > 1:  # The values may be needed more than once.
            raw = stack.enter_context(closing(spool.new_file()))
            for block in chain.from_iterable(map(blocks_of, frames)):
                raw.append(block.astype(joined.dtype, copy=False).tobytes())
            blocks = partial(joined.read_back, raw)
            whole = [layout._replace(shape=joined.shape) for layout in layouts]
            layouts, loss = choice.plan(whole, blocks)
        for layout in layouts:
            check_layout(layout._replace(shape=joined.shape))
            chunks, error = spool.new_file(), 0.0
            for run in _runs_of_chunks(blocks(), layout, threads):
                if (encoded := encode_chunks(run, layout, threads)) is None:
                    chunks.close()
                    break
                for values, chunk in zip(run, encoded, strict=True):
                    chunks.append(chunk)
                    if measures and layout.is_rounded:
                        alone = Encoded(layout._replace(shape=values.shape, time_axis=0), [chunk])
                        error = largest_error(values, alone, error)
            else:
                return as_record(layout._replace(shape=joined.shape), chunks, loss), error
    raise choice.refusal(np.concatenate(run), layout)


def _runs_of_chunks(
    blocks: Iterable[Array], layout: Layout, threads: int | None
) -> Iterator[list[Array]]:
    """Yields the values of as many chunks as are to be encoded side by side."""
    parts = in_chunks(blocks, layout.chunk_frames)
    if threads == 1:
        return ([values] for values in parts)
    copies = map(np.copy, parts)  # The caller may reuse its buffer for the next piece.
    return bounded_runs(copies, lambda values: values.nbytes, PAGE_RECORDS, PIECE_BYTES)


def in_chunks(blocks: Iterable[Array], chunk_frames: int) -> Iterator[Array]:
    """Regroups blocks of frames into the values of each chunk."""
    pending: list[Array] = []
    room = chunk_frames
    for frames in blocks:
        while len(frames) >= room:
            yield np.concatenate([*pending, frames[:room]]) if pending else frames[:room]
            pending, frames, room = [], frames[room:], chunk_frames
        if len(frames):
            pending.append(frames.copy())  # The caller may reuse its buffer for the next piece.
            room -= len(frames)
    if pending:
        yield np.concatenate(pending)


class _Joined:
    """The shape of the pieces that have been read so far, and the layouts to try for them."""

    layouts: Sequence[Layout] = ()

    def frames(self, pieces: Iterable[Any], time_axis: int, choice: Choice) -> Iterator[Array]:
        """Yields the pieces that have values, with time first, after checking that each fits."""
        frame_shape, count = None, 0
        for number, piece in enumerate(map(as_array, pieces)):
            if not piece.ndim:
                raise UsageError(f"piece {number} is 0-d, so it has no time axis.")
            if frame_shape is None:
                axis = self.time_axis = as_time_axis(time_axis, piece)
                frame_shape = piece.shape[:axis] + piece.shape[axis + 1 :]
                self.dtype = native_order(piece.dtype)
            frames = time_first(piece, axis) if piece.ndim == len(frame_shape) + 1 else piece
            if (native_order(piece.dtype), frames.shape[1:]) != (self.dtype, frame_shape):
                raise UsageError(
                    f"piece {number} is {piece.dtype} of shape {piece.shape}, but the first has "
                    f"{self.dtype} frames of shape {frame_shape}. Pieces may differ only along the "
                    "time axis."
                )
            count += len(frames)
            self.shape = (*frame_shape[:axis], count, *frame_shape[axis:])
            if piece.size and not self.layouts:
                self.layouts = choice.layouts(piece.shape, piece.dtype, axis)
            layout = self.layouts[0] if self.layouts else plain_layout(self.shape, self.dtype, axis)
            check_layout(layout._replace(shape=self.shape))
            if piece.size:
                yield frames
        if frame_shape is None:
            raise UsageError("there are no pieces, so its shape is unknown.")

    def read_back(self, raw: TemporaryChunks) -> Iterator[Array]:
        frame_shape = self.layouts[0].frame_shape
        return (np.frombuffer(block, self.dtype).reshape(-1, *frame_shape) for block in raw)
