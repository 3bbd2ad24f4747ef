"""Encodes an array that arrives in pieces, keeping its chunks on disk."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from featstore.codecs.encoding import (
    Encoding,
    as_array,
    as_time_axis,
    check_layout,
    encode_chunk,
    time_first,
)
from featstore.errors import UsageError, storage_error
from featstore.format.checksum import crc32c
from featstore.format.layout import Array, Layout


class Spool:
    """The chunks of one array under one layout, in a temporary file that has no name."""

    def __init__(self, layout: Layout, folder: str | None) -> None:
        import tempfile

        self.layout = layout
        self.sizes: list[int] = []
        self.checksums: list[int] = []
        self.sample: Array = np.empty(0)  # the first chunk's values, or those of one refused
        self._place = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise storage_error(self._place, "make a temporary file", error) from None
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
        chunk = encode_chunk(values, self.layout)
        if chunk is None or not self.sizes:
            self.sample = values.copy()
        if chunk is not None:
            self.append(chunk)
        return chunk is not None

    def append(self, chunk: bytes) -> None:
        left = memoryview(chunk)
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            raise storage_error(self._place, "write a temporary file", error) from None
        self.sizes.append(len(chunk))
        self.checksums.append(crc32c(chunk))

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return (self._file.read(size) for size in self.sizes)

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def spool_pieces(
    pieces: Iterable[Any], encoding: Encoding, time_axis: int, folder: str | None
) -> Spool:
    """Joins pieces along the time axis. Use the result in a `with` block."""
    joiner = _Joiner(encoding, time_axis, folder)
    kept = None
    try:
        for number, piece in enumerate(pieces):
            joiner.add(number, as_array(piece))
        kept = joiner.finish()
        return kept
    finally:
        for spool in joiner.opened:
            if spool is not kept:
                spool.__exit__()


class _Joiner:
    """With codec "auto", a late NaN would rule lilcom out, so both codecs run until the end."""

    def __init__(self, encoding: Encoding, time_axis: int, folder: str | None) -> None:
        self.opened: list[Spool] = []
        self._able: list[Spool] = []
        self._encoding, self._time_axis, self._folder = encoding, time_axis, folder
        self._empty: Array | None = None  # no frames, of the first piece's dtype and frame shape
        self._frames = 0

    def add(self, number: int, piece: Array) -> None:
        if piece.ndim == 0:
            raise UsageError(f"piece {number} is 0-d, so it has no time axis.")
        dtype = piece.dtype.newbyteorder("=")
        if self._empty is None:
            self._time_axis = as_time_axis(self._time_axis, piece)
            self._empty = time_first(piece, self._time_axis)[:0].astype(dtype)
        frames = time_first(piece, self._time_axis) if piece.ndim == self._empty.ndim else piece
        if (dtype, frames.shape[1:]) != (self._empty.dtype, self._empty.shape[1:]):
            raise UsageError(
                f"piece {number} is {dtype} of shape {piece.shape}, but the first has "
                f"{self._empty.dtype} frames of shape {self._empty.shape[1:]}. Pieces may differ "
                "only along the time axis."
            )
        self._frames += len(frames)
        if frames.size:
            self._able = self._able or self._open(piece)
            self._keep([spool for spool in self._able if spool.add(frames)])

    def finish(self) -> Spool:
        if self._empty is None:
            raise UsageError("there are no pieces, so its shape is unknown.")
        shape = list(self._empty.shape[1:])
        shape.insert(self._time_axis, self._frames)
        if self._able:
            self._keep([spool for spool in self._able if spool.flush()])
            spool = self._able[0]
        else:
            (spool,) = self._open(np.empty(shape, self._empty.dtype))
            spool.append(encode_chunk(self._empty, spool.layout) or b"")
        spool.layout = spool.layout._replace(shape=tuple(shape))
        check_layout(spool.layout)
        return spool

    def _open(self, example: Array) -> list[Spool]:
        for layout in self._encoding.layouts(example, self._time_axis):
            check_layout(layout)
            self.opened.append(Spool(layout, self._folder))
        return list(self.opened)

    def _keep(self, able: list[Spool]) -> None:
        if not able:
            raise self._encoding.refusal(self._able[0].sample)
        self._able = able
