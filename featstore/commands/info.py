"""`info`: counts what a scan holds, in one pass and in bounded memory."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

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
        if layout := column.common_layout:
            self._add_values(field, layout, len(column), is_ours)
        elif (sizes := column.string_sizes()) is not None:
            self.frames += int(sizes.sum())
            self.values += int(sizes.sum())
            self._add_lengths(int(sizes.min()), int(sizes.max()))
            _count(self.codecs, _codec_of(layout_of(column, 0), is_ours), len(column))
        else:
            for layout, count in Counter(layout_of(column, n) for n in range(len(column))).items():
                self._add_values(field, layout, count, is_ours)
        if (sizes := column.stored_sizes()) is not None:
            self.bytes += int(sizes.sum())
        self.bits_per_value = bits_per_value(self.bytes, self.values)

    def _add_values(self, field: Field, layout: Layout, count: int, is_ours: bool) -> None:
        self.frames += layout.frames * count
        self.values += math.prod(layout.shape) * count
        self._add_lengths(layout.frames, layout.frames)
        _count(self.codecs, _codec_of(layout, is_ours), count)
        if not field.is_string:
            _count(self.dtypes, dtype_name(layout.dtype), count)
        if field.is_array:
            sizes = ("T" if axis == layout.time_axis else n for axis, n in enumerate(layout.shape))
            _count(self.shapes, str(tuple(sizes)).replace("'", ""), count)
            _count(self.frame_shapes, str(layout.frame_shape), count)

    def _add_lengths(self, shortest: int, longest: int) -> None:
        self.shortest = shortest if self.shortest is None else min(self.shortest, shortest)
        self.longest = max(self.longest or 0, longest)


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


def _codec_of(layout: Layout, is_ours: bool) -> str:
    if layout.codec.has_step:
        return f"{layout.codec.name} at tick_power {layout.tick_power}"
    if layout.relative_error:
        part = " for each vector" if layout.codec == VECTORS else ""
        return f"{layout.codec.name} at relative_error {layout.relative_error}{part}"
    return layout.codec.name if is_ours else "as in the file"


def _count(counts: dict[str, int], name: str, count: int) -> None:
    counts[name if name in counts or len(counts) < _MAX_KINDS else "others"] += count
