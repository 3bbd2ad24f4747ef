"""The work behind `featstore plot`."""

import warnings
from typing import IO

import numpy as np

from featstore.codecs.decoding import decode_slice
from featstore.codecs.encoding import time_first
from featstore.errors import UsageError, quoted
from featstore.extras import require
from featstore.jobs.contents import Listed

MAX_FRAMES = 5000


def draw(
    array: Listed,
    start: int | None,
    stop: int | None,
    frame_shift: float | None,
    file: IO[bytes],
    format: str,
) -> None:
    """Time runs across, in seconds if `frame_shift` is known. With no `stop`, up to MAX_FRAMES."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 3.6), layout="constrained")
    layout = array.layout
    first, last = layout.clip(start, stop)
    last = min(last, first + MAX_FRAMES) if stop is None else last
    if first == last or 0 in layout.shape or not layout.shape:
        raise UsageError(
            f"{quoted(array.id)} has shape {layout.shape}, and no frames to draw here."
        )
    frames = time_first(decode_slice(array.fetch(first, last)), layout.time_axis)
    is_complex = frames.dtype.kind == "c"
    values = (np.abs(frames) if is_complex else frames).astype(np.float64).reshape(len(frames), -1)
    label, scale = "magnitude" if is_complex else "value", frame_shift or 1

    axes = figure.subplots()
    if values.shape[1] == 1:
        axes.plot(
            np.arange(first, last) * scale, values, linewidth=0.8, marker="." * (len(values) < 50)
        )
        axes.set_ylabel(label)
    else:
        extent = (first - 0.5) * scale, (last - 0.5) * scale, -0.5, values.shape[1] - 0.5
        image = axes.imshow(values.T, "magma", aspect="auto", origin="lower", extent=extent)
        figure.colorbar(image, label=label, pad=0.01)
        axes.set_ylabel("bin" if frames.ndim == 2 else f"bins {layout.frame_shape}, flattened")
    axes.set_xlabel("time (s)" if frame_shift else "frame")
    part = "" if last - first == layout.frames else f", frames {first:,} to {last:,}"
    # An id is never markup: dollar signs would otherwise start a formula.
    title = f"{quoted(array.id, 80)}: {layout.dtype} of shape {layout.shape}{part}"
    axes.set_title(title, parse_math=False, usetex=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format=format, dpi=110)
