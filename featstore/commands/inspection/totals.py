"""The work behind `featstore info`: one pass, in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from featstore.commands.inspection.arrays import Contents
from featstore.commands.stored_rows import RowBlock
from featstore.errors import FeatstoreError
from featstore.format.fields import Field
from featstore.format.layout import Layout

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
    # How many arrays have each codec and precision, each dtype, and each shape of frame.
    codecs: dict[str, int] = field(default_factory=Counter)
    dtypes: dict[str, int] = field(default_factory=Counter)
    frame_shapes: dict[str, int] = field(default_factory=Counter)
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass
class FieldSummary:
    kind: str
    bytes: int = 0  # on disk, with its checks
    frames: int = 0  # Text and bytes count a frame and a value for each byte.
    values: int = 0
    bits_per_value: float | None = None
    shortest: int | None = None  # in frames
    longest: int | None = None
    # How many samples have each. Only arrays have shapes, in which T stands for the time axis.
    codecs: dict[str, int] = field(default_factory=Counter)
    dtypes: dict[str, int] = field(default_factory=Counter)
    shapes: dict[str, int] = field(default_factory=Counter)
    frame_shapes: dict[str, int] = field(default_factory=Counter)

    def add(self, field: Field, layout: Layout, size: int, count: int = 1) -> None:
        """`size` is that of all `count` together."""
        self._add_sizes(size, layout.frames * count, math.prod(layout.shape) * count)
        self._add_range(layout.frames, layout.frames)
        _count(self.codecs, _codec_of(layout), count)
        if not field.is_string:
            _count(self.dtypes, layout.dtype.name, count)
        if field.is_array:
            sizes = ("T" if axis == layout.time_axis else n for axis, n in enumerate(layout.shape))
            _count(self.shapes, str(tuple(sizes)).replace("'", ""), count)
            _count(self.frame_shapes, str(layout.frame_shape), count)

    def add_rows(self, field: Field, block: RowBlock) -> None:
        layout, size = block.layout(field), int(block.sizes(field).sum())
        if not field.is_string:
            self.add(field, layout, size, len(block))
            return
        lengths = block.lengths(field)
        self._add_sizes(size, total := int(lengths.sum()), total)
        self._add_range(int(lengths.min()), int(lengths.max()))
        _count(self.codecs, _codec_of(layout), len(block))

    def _add_sizes(self, size: int, frames: int, values: int) -> None:
        self.bytes += size
        self.frames += frames
        self.values += values
        self.bits_per_value = 8 * self.bytes / self.values if self.values else None

    def _add_range(self, shortest: int, longest: int) -> None:
        self.shortest = shortest if self.shortest is None else min(self.shortest, shortest)
        self.longest = max(self.longest or 0, longest)


@dataclass
class SampleSummary:
    kind: str
    files: int
    bytes: int
    samples: int = 0
    frames: int = 0  # of the first array field
    fields: dict[str, FieldSummary] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)


def summarise(contents: Contents, progress: Callable[[int], object] = int) -> Summary:
    summary = Summary(contents.kind, contents.files, attrs=contents.attrs)
    is_ours = contents.kind in ("store", "archive")
    for found in contents.arrays_and_rows():
        if isinstance(found, RowBlock):
            layout, count = found.layout(None), len(found)
        else:
            layout, count = found.layout, 1
        summary.arrays += count
        summary.frames += layout.frames * count
        summary.values += math.prod(layout.shape) * count
        _count(summary.codecs, _codec_of(layout, is_ours), count)
        _count(summary.dtypes, layout.dtype.name, count)
        _count(summary.frame_shapes, str(layout.frame_shape), count)
        progress(count)
    summary.bytes = contents.size
    summary.bits_per_value = 8 * summary.bytes / summary.values if summary.values else None
    return summary


def summarise_samples(contents: Contents, progress: Callable[[int], object] = int) -> SampleSummary:
    summary = SampleSummary(contents.kind, contents.files, contents.size, attrs=contents.attrs)
    summary.fields = {one.name: FieldSummary(one.kind.value) for one in contents.fields}
    for found in contents.samples_and_rows(contents.fields):
        if isinstance(found, RowBlock):
            for one in contents.fields:
                try:
                    summary.fields[one.name].add_rows(one, found)
                except FeatstoreError as error:
                    contents.fail_rows(found, one, error)
        else:
            for stored in found.fields:
                summary.fields[stored.field.name].add(stored.field, stored.layout, stored.size)
        summary.samples += (count := len(found) if isinstance(found, RowBlock) else 1)
        progress(count)
    if timed := contents.timed_field:
        summary.frames = summary.fields[timed.name].frames
    return summary


def _codec_of(layout: Layout, is_ours: bool = True) -> str:
    if layout.codec.has_step:
        return f"{layout.codec.name} at tick_power {layout.tick_power}"
    if layout.relative_error:
        return f"{layout.codec.name} at relative_error {layout.relative_error}"
    return layout.codec.name if is_ours else "as in the file"


def _count(counts: dict[str, int], name: str, count: int) -> None:
    counts[name if name in counts or len(counts) < _MAX_KINDS else "others"] += count
