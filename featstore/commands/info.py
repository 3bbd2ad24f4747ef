"""`info`: counts what a scan holds, in one pass and in bounded memory."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, lru_cache

from featstore.codecs.chunks import VECTORS
from featstore.commands.contents import Contents
from featstore.format.dtypes import DType
from featstore.format.fields import Field
from featstore.format.layout import Layout
from featstore.groups import Column, layout_of
from featstore.progress_bars import progress_bar

_MAX_KINDS = 20


@dataclass
class FieldSummary:
    kind: str
    bytes: int = 0  # on disk, with checksums
    frames: int = 0  # Text and bytes count a frame and a value for each byte.
    values: int = 0
    bits_per_value: float | None = None
    shortest: int | None = None  # in frames
    longest: int | None = None
    # How many items have each. Only arrays have shapes, in which T stands for the time axis.
    codecs: dict[str, int] = field(default_factory=Counter)
    dtypes: dict[str, int] = field(default_factory=Counter)
    shapes: dict[str, int] = field(default_factory=Counter)
    frame_shapes: dict[str, int] = field(default_factory=Counter)

    def add(self, field: Field, column: Column, is_ours: bool) -> None:
        """Counts a column's values. `is_ours` says that they are in a featstore archive."""
        if layout := column.common_layout or (len(column) == 1 and layout_of(column, 0)):
            counts = {layout: len(column)}
        elif (sizes := column.string_sizes()) is not None:
            first, lengths = layout_of(column, 0), Counter(sizes.tolist())
            counts = {first._replace(shape=(size,)): count for size, count in lengths.items()}
        else:
            counts = Counter(layout_of(column, item) for item in range(len(column)))
        for layout, count in counts.items():
            frames = layout.frames
            self.frames += frames * count
            self.values += math.prod(layout.shape) * count
            self.shortest = frames if self.shortest is None else min(self.shortest, frames)
            self.longest = max(self.longest or 0, frames)
            _count(self.codecs, _codec_of(layout, is_ours), count)
            if not field.is_string:
                _count(self.dtypes, dtype_name(layout.dtype), count)
            if field.is_array:
                shape, frame_shape = _shape_names(layout.shape, layout.time_axis)
                _count(self.shapes, shape, count)
                _count(self.frame_shapes, frame_shape, count)
        if (sizes := column.stored_sizes()) is not None:
            self.bytes += int(sizes.sum())
        self.bits_per_value = bits_per_value(self.bytes, self.values)


def summarise(contents: Contents) -> tuple[int, dict[str, FieldSummary]]:
    """Returns the number of items, and a summary of each field."""
    fields = {one.name: FieldSummary(one.kind.value) for one in contents.fields}
    items, is_ours = 0, contents.kind in ("store", "archive")
    with progress_bar(f" {contents.noun}", contents.count) as bar:
        for group in contents.groups():
            for one in contents.fields:
                with contents.blaming_items(group, one):
                    fields[one.name].add(one, group.column(one), is_ours)
            items += len(group)
            bar.update(len(group))
    return items, fields


def bits_per_value(size: int, values: int) -> float | None:
    return 8 * size / values if values else None


@cache
def dtype_name(dtype: DType) -> str:
    return dtype.name  # NumPy works it out in Python each time.


@lru_cache(4096)
def _shape_names(shape: tuple[int, ...], time_axis: int) -> tuple[str, str]:
    """Returns a shape with T for its time axis, and the shape of a frame."""
    sizes = tuple("T" if axis == time_axis else size for axis, size in enumerate(shape))
    return str(sizes).replace("'", ""), str(tuple(size for size in sizes if size != "T"))


def _codec_of(layout: Layout, is_ours: bool) -> str:
    if layout.codec.has_step:
        return f"{layout.codec.name} at tick_power {layout.tick_power}"
    if layout.relative_error:
        part = " for each vector" if layout.codec == VECTORS else ""
        return f"{layout.codec.name} at relative_error {layout.relative_error}{part}"
    return layout.codec.name if is_ours else "as in the file"


def _count(counts: dict[str, int], name: str, count: int) -> None:
    counts[name if name in counts or len(counts) < _MAX_KINDS else "others"] += count
