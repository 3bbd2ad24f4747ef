"""Encodes an array that arrives in pieces, keeping its chunks on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from featstore.codecs.arrays import (
    Encoded,
    Encoding,
    Plan,
    as_time_axis,
    check_layout,
    simplest_layout,
    time_first,
)
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.inputs import as_array
from featstore.codecs.precision import Blocks, Loss, blocks_of
from featstore.errors import UsageError, storage_error
from featstore.format.blocks import crc32c
from featstore.format.dtypes import native_order
from featstore.format.layout import Array, Layout

# From a chunk's values, its record, and the largest error so far, to the largest error now.
Measure = Callable[[Array, Encoded, float], float]


class _TemporaryParts:
    """A sequence of byte strings, in a temporary file that has no name."""

    def __init__(self, folder: str | None) -> None:
        import tempfile

        self.sizes: list[int] = []
        self._place = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise storage_error(self._place, "make a temporary file", error) from None

    def append(self, chunk: bytes) -> None:
        left = memoryview(chunk)
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            raise storage_error(self._place, "write a temporary file", error) from None
        self.sizes.append(len(chunk))

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return (self._file.read(size) for size in self.sizes)

    def chunk(self, number: int) -> bytes:
        self._file.seek(sum(self.sizes[:number]))
        return self._file.read(self.sizes[number])

    def close(self) -> None:
        self._file.close()


class Spool(_TemporaryParts):
    """The chunks of one array under one layout."""

    def __init__(self, layout: Layout, folder: str | None, measure: Measure | None = None) -> None:
        super().__init__(folder)
        self.layout = layout
        self.checksums: list[int] = []
        self.loss: Loss | None = None
        self.refused: Array = np.empty(0)  # the values of a chunk that the codec could not keep
        self.largest_error = 0.0  # that rounding made, if it is measured
        self._measure = measure
        self._pending: list[Array] = []
        self._pending_frames = 0

    def add(self, frames: Array) -> bool:
        """False if the codec cannot keep these values."""
        while len(frames):
            room = self.layout.chunk_frames - self._pending_frames
            head, frames = frames[:room], frames[room:]
            self._pending_frames += len(head)
            # A part that must wait is copied, since the caller may reuse its buffer.
            self._pending.append(head if len(head) == room else head.copy())
            if len(head) == room and not self.flush():
                return False
        return True

    def flush(self) -> bool:
        if not self._pending:
            return True
        values = self._pending[0] if len(self._pending) == 1 else np.concatenate(self._pending)
        self._pending, self._pending_frames = [], 0
        chunk = self.layout.codec.encode(values, self.layout)
        if chunk is None:
            self.refused = values.copy()
            return False
        if self.layout.is_rounded and self._measure:
            alone = Encoded(self.layout._replace(shape=values.shape, time_axis=0), [chunk])
            self.largest_error = self._measure(values, alone, self.largest_error)
        self.append(chunk)
        return True

    def append(self, chunk: bytes) -> None:
        super().append(chunk)
        self.checksums.append(crc32c(chunk))

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def spool_pieces(
    pieces: Iterable[Any],
    encoding: Encoding,
    time_axis: int,
    folder: str | None,
    measure: Measure | None = None,
) -> Spool:
    """Joins pieces along the time axis, to what `encode` gives for the whole array.

    Use the result in a `with` block.
    """
    if isinstance(pieces, Mapping):
        raise UsageError("these are a sample's fields. Use `write`, which takes iterators in it.")
    joined = _Joined(pieces, time_axis, encoding)
    if not joined.layouts:
        record = encoding.encode(np.empty(joined.shape, joined.dtype), joined.time_axis)
        spool = Spool(record.layout, folder)
        spool.append(record.chunks[0])
        return spool
    with ExitStack() as stack:
        blocks: Blocks = joined.frames
        plan = Plan(joined.layouts)
        if encoding.reads_twice(joined.layouts):
            stack.callback((raw := _TemporaryParts(folder)).close)
            for frames in joined.frames():
                for block in blocks_of(frames):
                    raw.append(block.astype(joined.dtype, copy=False).tobytes())
            blocks = partial(joined.read_back, raw)
            plan = encoding.plan(joined.layouts, blocks)
        for layout in plan.layouts:
            with ExitStack() as unless_kept:
                check_layout(layout._replace(shape=joined.shape))
                spool = unless_kept.enter_context(Spool(layout, folder, measure))
                if all(map(spool.add, blocks())) and spool.flush():
                    spool.layout = simplest_layout(
                        layout._replace(shape=joined.shape), next(spool.chunks())
                    )
                    spool.loss = plan.loss_under(layout)
                    unless_kept.pop_all()
                    return spool
    raise encoding.refusal(spool.refused, layout)


class _Joined:
    """Checks that pieces fit together, and keeps the shape of those that it has taken so far.

    It takes them up to the first that has values, from which it knows the possible `layouts`.
    """

    def __init__(self, pieces: Iterable[Any], time_axis: int, encoding: Encoding) -> None:
        self._pieces = map(self._as_piece, count(), pieces)
        if (piece := next(self._pieces, None)) is None:
            raise UsageError("there are no pieces, so its shape is unknown.")
        self.time_axis = as_time_axis(time_axis, piece)
        self.dtype, self.shape = native_order(piece.dtype), piece.shape
        self._frame_shape = time_first(piece, self.time_axis).shape[1:]
        self._taken = 1
        self.layouts: Sequence[Layout] = []
        while piece is not None and not piece.size:
            check_layout(Layout(self.shape, self.dtype, self.time_axis, 1, ZSTD_PLANES))
            piece = self._next()
        self._first = piece
        if piece is not None:
            self.layouts = encoding.layouts(piece.shape, piece.dtype, self.time_axis)

    def frames(self) -> Iterator[Array]:
        """The pieces with time first, once. A limit is tested before any work is spent on one."""
        piece, self._first = self._first, None
        while piece is not None:
            check_layout(self.layouts[0]._replace(shape=self.shape))
            if piece.size:
                yield time_first(piece, self.time_axis)
            piece = self._next()

    def read_back(self, raw: _TemporaryParts) -> Iterator[Array]:
        for block in raw.chunks():
            yield np.frombuffer(block, self.dtype).reshape(-1, *self._frame_shape)

    @staticmethod
    def _as_piece(number: int, given: Any) -> Array:
        if (piece := as_array(given)).ndim == 0:
            raise UsageError(f"piece {number} is 0-d, so it has no time axis.")
        return piece

    def _next(self) -> Array | None:
        if (piece := next(self._pieces, None)) is None:
            return None
        axis, dtype = self.time_axis, native_order(piece.dtype)
        frames = time_first(piece, axis) if piece.ndim == len(self.shape) else piece
        if (dtype, frames.shape[1:]) != (self.dtype, self._frame_shape):
            raise UsageError(
                f"piece {self._taken} is {dtype} of shape {piece.shape}, but the first has "
                f"{self.dtype} frames of shape {self._frame_shape}. Pieces may differ only along "
                "the time axis."
            )
        self._taken += 1
        self.shape = (*self.shape[:axis], self.shape[axis] + len(frames), *self.shape[axis + 1 :])
        return piece
