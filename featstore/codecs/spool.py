"""Encodes an array that arrives in pieces, keeping its chunks on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from featstore.codecs.encoding import (
    Encoded,
    Encoding,
    as_time_axis,
    check_layout,
    plainest,
    time_first,
)
from featstore.codecs.inputs import as_array
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.errors import UsageError, storage_error
from featstore.format.checksum import crc32c
from featstore.format.dtypes import native_order
from featstore.format.layout import Array, Layout

_SAMPLE_FRAMES = 768
_SAMPLE_VALUES = 2**21
_THINNING = 7  # Few signals repeat after a power of it, which would make them look constant.

# From a chunk's values, its record, and the largest error so far, to the largest error now.
Measure = Callable[[Array, Encoded, float], float]


class Spool:
    """The chunks of one array under one layout, in a temporary file that has no name."""

    def __init__(self, layout: Layout, folder: str | None, measure: Measure | None = None) -> None:
        import tempfile

        self.layout = layout
        self.sizes: list[int] = []
        self.checksums: list[int] = []
        self.refused: Array = np.empty(0)  # the values of a chunk that the codec could not keep
        self.largest_error = 0.0  # that rounding made, if it is measured
        self.sample_spacing = 1  # `sample` has one frame in so many
        self._sampled: list[Array] = []
        self._sampled_frames = 0
        self._measure = measure
        self._place = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise storage_error(self._place, "make a temporary file", error) from None
        self._pending: list[Array] = []
        self._pending_frames = 0

    @property
    def sample(self) -> Array:
        """Evenly spaced frames from all of an array that was rounded, with time first."""
        self._sampled = [np.concatenate(self._sampled)] if self._sampled else []
        return self._sampled[0] if self._sampled else np.empty(0)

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
        if self.layout.is_rounded:
            self._add_to_sample(values)
            if self._measure:
                alone = Encoded(self.layout._replace(shape=values.shape, time_axis=0), [chunk])
                self.largest_error = self._measure(values, alone, self.largest_error)
        self.append(chunk)
        return True

    def _add_to_sample(self, values: Array) -> None:
        before = len(self.sizes) * self.layout.chunk_frames
        if len(taken := values[-before % self.sample_spacing :: self.sample_spacing]):
            self._sampled.append(taken.copy())
            self._sampled_frames += len(taken)
        most = min(_SAMPLE_FRAMES, max(_SAMPLE_VALUES // values[0].size, 1))
        while self._sampled_frames > most:
            self._sampled = [self.sample[::_THINNING].copy()]
            self._sampled_frames = len(self._sampled[0])
            self.sample_spacing *= _THINNING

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
    pieces: Iterable[Any],
    encoding: Encoding,
    time_axis: int,
    folder: str | None,
    measure: Measure | None = None,
) -> Spool:
    """Joins pieces along the time axis. Use the result in a `with` block."""
    if isinstance(pieces, Mapping):
        raise UsageError("these are a sample's fields. Use `write`, which takes iterators in it.")
    joiner = _Joiner(encoding, time_axis, partial(Spool, folder=folder, measure=measure))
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

    def __init__(
        self, encoding: Encoding, time_axis: int, new_spool: Callable[[Layout], Spool]
    ) -> None:
        self.opened: list[Spool] = []
        self._able: list[Spool] = []
        self._encoding, self._time_axis, self._new_spool = encoding, time_axis, new_spool
        self._empty: Array | None = None  # no frames, of the first piece's dtype and frame shape
        self._frames = 0
        self._shape: tuple[int, ...] = ()  # of all the pieces so far

    def add(self, number: int, piece: Array) -> None:
        if piece.ndim == 0:
            raise UsageError(f"piece {number} is 0-d, so it has no time axis.")
        dtype = native_order(piece.dtype)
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
        axis = self._time_axis
        self._shape = (*piece.shape[:axis], self._frames, *piece.shape[axis + 1 :])
        if frames.size:
            self._able = self._able or self._open(piece)
            self._keep(lambda spool: spool.add(frames))
        elif not self._able:
            check_layout(Layout(self._shape, dtype, axis, 1, ZSTD_PLANES))

    def finish(self) -> Spool:
        if self._empty is None:
            raise UsageError("there are no pieces, so its shape is unknown.")
        if self._able:
            self._keep(Spool.flush)
            spool = self._able[0]
            spool.layout = plainest(self._grown(spool), next(spool.chunks()))
        else:
            record = self._encoding.encode(
                np.empty(self._shape, self._empty.dtype), self._time_axis
            )
            self.opened.append(spool := self._new_spool(record.layout))
            spool.append(record.chunks[0])
        return spool

    def _open(self, example: Array) -> list[Spool]:
        for layout in self._encoding.layouts(example, self._time_axis):
            self.opened.append(self._new_spool(layout))
        return list(self.opened)

    def _keep(self, step: Callable[[Spool], bool]) -> None:
        """Keeps the spools that can take the step. A limit is tested before any work is spent."""
        able: list[Spool] = []
        for spool in self._able:
            if not able:
                check_layout(self._grown(spool))
            elif self._grown(spool).broken_rule():
                continue  # That matters only if the preferred codec fails.
            if step(spool):
                able.append(spool)
        if not able:
            check_layout(self._grown(self.opened[-1]))
            raise self._encoding.refusal(self._able[0].refused)
        self._able = able

    def _grown(self, spool: Spool) -> Layout:
        return spool.layout._replace(shape=self._shape)
