"""`plot`: draws one array as a line or as an image."""

import math
import warnings
from typing import IO

import numpy as np

from featstore.codecs.arrays import time_first
from featstore.commands.contents import Contents, read_frames
from featstore.errors import UsageError, quoted
from featstore.format.fields import Field, field_label
from featstore.format.layout import Array
from featstore.groups import layout_of
from featstore.lazy import require

MAX_FRAMES = 5000
_MAX_VALUES = 2**25  # with no `stop`; drawing makes several copies of them
_EXTREME = 100  # Beyond this power of ten, either way, matplotlib's arithmetic breaks down.


def plot(
    contents: Contents,
    field: Field,
    file: IO[bytes],
    format: str,
    id: str,
    start: int | None,
    stop: int | None,
) -> None:
    """Draws one field of an item. With no `stop`, it draws at most `MAX_FRAMES`.

    Time runs across, in seconds if the store has a `frame_shift` for this field.
    """
    column = contents.find(id, field)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 3.6), layout="constrained")
    layout = layout_of(column, 0)
    first, last = layout.clip(start, stop)
    most = min(MAX_FRAMES, max(_MAX_VALUES // max(math.prod(layout.frame_shape), 1), 1))
    last = min(last, first + most) if stop is None else last
    frame_shift = contents.attrs.get("frame_shift") if field == contents.timed_field else None
    if not (isinstance(frame_shift, float) and 10.0**-_EXTREME < frame_shift < 10.0**_EXTREME):
        frame_shift = None
    if first == last or 0 in layout.shape or not layout.shape:
        owner = field_label(field.name, "the ", " of ")
        raise UsageError(
            f"{owner}{quoted(id)} has shape {layout.shape}, and no frames to draw here."
        )
    frames = time_first(read_frames(column, 0, first, last), layout.time_axis)
    is_complex = frames.dtype.kind == "c"
    values, power = _drawable(frames.reshape(len(frames), -1))
    label = "magnitude" if is_complex else "value"
    if power:
        label += f" / 1e{power}"
    scale = frame_shift or 1

    axes = figure.subplots()
    if values.shape[1] == 1:
        marker = "." if len(values) < 50 else ""
        axes.plot(np.arange(first, last) * scale, values, linewidth=0.8, marker=marker)
        axes.set_ylabel(label)
    else:
        extent = (first - 0.5) * scale, (last - 0.5) * scale, -0.5, values.shape[1] - 0.5
        image = axes.imshow(values.T, "magma", aspect="auto", origin="lower", extent=extent)
        figure.colorbar(image, label=label, pad=0.01)
        axes.set_ylabel("bin" if frames.ndim == 2 else f"bins {layout.frame_shape}, flattened")
    axes.set_xlabel("time (s)" if frame_shift else "frame")
    part = "" if last - first == layout.frames else f", frames {first:,} to {last:,}"
    # An id is never markup: dollar signs would otherwise start a formula.
    name = quoted(id, 80) + field_label(field.name, ", ", limit=40)
    title = f"{name}: {layout.dtype} of shape {layout.shape}{part}"
    axes.set_title(title, parse_math=False, usetex=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format=format, dpi=110)


def _drawable(frames: Array) -> tuple[Array, int]:
    """Returns real values, and the power of ten by which they were divided."""
    is_complex = frames.dtype.kind == "c"
    parts = [frames.real, frames.imag] if is_complex else [frames]
    parts = [part.astype(np.float64) for part in parts]
    largest = max(np.abs(part[np.isfinite(part)]).max(initial=0) for part in parts)
    power = math.floor(math.log10(largest)) if largest else 0
    if abs(power) < _EXTREME:
        power = 0
    else:  # in two steps, since 1e-320 has no inverse
        parts = [part / 10.0 ** (power // 2) / 10.0 ** (power - power // 2) for part in parts]
    return (np.hypot(*parts) if is_complex else parts[0]), power
