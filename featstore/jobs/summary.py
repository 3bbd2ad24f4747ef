"""The work behind `featstore info` and `featstore stats`: one pass, in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featstore.codecs.decoding import decode_slice
from featstore.errors import FeatstoreError, UsageError, quoted
from featstore.format.layout import Array, Codec
from featstore.jobs.contents import Contents

_MAX_KINDS = 20


@dataclass
class Summary:
    kind: str
    files: int
    bytes: int = 0
    arrays: int = 0
    frames: int = 0
    values: int = 0
    bits_per_value: float | None = None
    # How many arrays have each codec and step, each dtype, and each shape of frame.
    codecs: dict[str, int] = field(default_factory=Counter)
    dtypes: dict[str, int] = field(default_factory=Counter)
    frame_shapes: dict[str, int] = field(default_factory=Counter)
    attrs: dict[str, Any] = field(default_factory=dict)


def summarise(contents: Contents, progress: Callable[[int], object] = int) -> Summary:
    summary = Summary(contents.kind, contents.files, attrs=contents.attrs)
    is_ours = contents.kind in ("store", "archive")
    for array in contents.arrays():
        layout = array.layout
        summary.arrays += 1
        summary.frames += layout.frames
        summary.values += math.prod(layout.shape)
        codec = "lossless" if is_ours else "as in the file"
        if layout.codec == Codec.LILCOM:
            codec = f"lilcom at tick_power {layout.tick_power}"
        for counts, name in (
            (summary.codecs, codec),
            (summary.dtypes, layout.dtype.name),
            (summary.frame_shapes, str(layout.frame_shape)),
        ):
            counts[name if name in counts or len(counts) < _MAX_KINDS else "others"] += 1
        progress(1)
    summary.bytes = contents.size
    summary.bits_per_value = 8 * summary.bytes / summary.values if summary.values else None
    return summary


class Moments:
    """Each bin's mean and variance. Pieces are centred before they are merged, to stay accurate."""

    def __init__(self, frame_shape: tuple[int, ...]) -> None:
        self.arrays = self.frames = 0
        self.left_out = 0  # frames with NaN or inf
        self.mean, self._squares = np.zeros(frame_shape), np.zeros(frame_shape)

    @property
    def variance(self) -> Array:
        return np.asarray(self._squares / max(self.frames, 1))

    def add(self, frames: Array) -> None:
        values = frames.astype(np.float64)
        is_finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        values = values if is_finite.all() else values[is_finite]
        self.left_out += len(frames) - len(values)
        if len(values):
            mean, total = values.mean(axis=0), self.frames + len(values)
            values -= mean
            shift = mean - self.mean
            self._squares += (
                np.square(values).sum(axis=0) + shift**2 * self.frames * len(values) / total
            )
            self.mean += shift * len(values) / total
            self.frames = total


def measure(
    contents: Contents,
    pattern: str | None,
    as_vectors: bool,
    progress: Callable[[int], object] = int,
) -> Moments:
    """With `as_vectors`, each whole array is one frame."""
    moments, first = None, ""
    for array in contents.arrays(pattern):
        shape = array.layout.shape if as_vectors else array.layout.frame_shape
        if moments is None:
            moments, first = Moments(shape), array.id
        if shape != moments.mean.shape or array.layout.dtype.kind == "c":
            raise UsageError(
                f"{quoted(first)} has bins of shape {moments.mean.shape}, but {quoted(array.id)} "
                f"has {array.layout.dtype} of shape {shape}. Choose real arrays of one kind "
                "with a pattern."
            )
        try:
            whole = [decode_slice(array.fetch(None, None))[None]] if as_vectors else array.frames()
            for frames in whole:
                moments.add(frames)
            moments.arrays += 1
        except FeatstoreError as error:
            contents.fail(array.id, str(error))
        progress(1)
    if moments is None or not moments.frames:
        raise FeatstoreError("there are no frames to measure. See `featstore ls`.")
    return moments
