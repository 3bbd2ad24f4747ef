"""The work behind `featstore info`: one pass, in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from featstore.commands.inspection.arrays import Contents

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


def summarise(contents: Contents, progress: Callable[[int], object] = int) -> Summary:
    summary = Summary(contents.kind, contents.files, attrs=contents.attrs)
    is_ours = contents.kind in ("store", "archive")
    for array in contents.arrays():
        layout = array.layout
        summary.arrays += 1
        summary.frames += layout.frames
        summary.values += math.prod(layout.shape)
        codec = layout.codec.name if is_ours else "as in the file"
        if layout.codec.has_step:
            codec = f"{layout.codec.name} at tick_power {layout.tick_power}"
        elif layout.relative_error:
            codec = f"{layout.codec.name} at relative_error {layout.relative_error}"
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
