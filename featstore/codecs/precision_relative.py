"""Tells whether a relative error wipes out a column.

A frame's step follows its large values, so the bound says nothing of a column far below them.
The user chose this much noise, so the limits are lower than those for a step.
"""

from collections.abc import Iterator

import numpy as np

from featstore.codecs.precision import (
    _CONFIRMING_VALUES,
    _EXAMINED_COLUMNS,
    _EXAMINED_FRAMES,
    _FLOAT32_NOISE,
    _advice,
    _blurred,
    _column,
    _error_for,
    _even_risers,
    _Loss,
    _lowered,
    _narrow,
    _rise,
    _some,
    _spread,
    _stride,
    as_table,
    doubtful_columns,
    usual_step,
)
from featstore.format.layout import Array

# The fewest steps that pass. Around zero, such a spread rounds to zero four times in five.
_SMALL_STEPS = 0.4
_SPREAD_STEPS = 0.1  # elsewhere; the bins above a recording's bandwidth hardly move
_RISE_STEPS = 2
_DEAD_SHARE = 2.0**-16  # of the usual column. Models have units that give only rounding noise.


def relative_advice(frames: Array, relative_error: float, frames_per_row: int = 1) -> str | None:
    """As `precision_advice`."""
    step = usual_step(frames, relative_error)
    losses = list(_losses(as_table(frames), step, frames_per_row)) if step else []
    if not losses:
        return None
    return _advice(losses[0], _error_for(min(loss.scale for loss in losses), step / relative_error))


def _losses(table: Array, step: float, frames_per_row: int) -> Iterator[_Loss]:
    if len(places := doubtful_columns(table, step)):
        dead = _dead_size(table)
        for place in _suspects(table, places, step, dead):
            name, column = _column(table, place)
            stride = _stride(len(column), _CONFIRMING_VALUES)
            values = column[::stride].astype(np.float64)
            rise = _rise(values, table[0].size) / (frames_per_row * stride)
            if 0 < rise < _RISE_STEPS * step:
                yield _blurred(name, rise, step)
            elif dead < (largest := float(np.abs(values).max())) < _lowered(step / 2, len(values)):
                yield _Loss(largest, f"{name} is so small beside the others that it rounds to 0")
            elif dead < (spread := _spread(values)) < _least_spread(values, step):
                yield _narrow(f"{name} has", spread, step)
    for name, _, rise in _even_risers(table):
        if rise / frames_per_row < _RISE_STEPS * step:
            yield _blurred(name, rise / frames_per_row, step)


def _dead_size(table: Array) -> float:
    """Up to this, a column holds only the noise of arithmetic."""
    rows = _some(table, 4).astype(np.float64)
    sizes = np.sort(np.abs(rows).max(0), None)
    if (rows == rows[0]).all():  # The cepstrum of digital silence is one value, and such noise.
        return _FLOAT32_NOISE * float(sizes[-1])
    return _DEAD_SHARE * float(sizes[(len(sizes) - 1) // 2])


def _suspects(table: Array, places: Array, step: float, dead: float) -> Array:
    """Clocks first, and then the narrowest."""
    rows = np.moveaxis(_some(table, _EXAMINED_FRAMES), 0, -1)
    sample = rows[np.unravel_index(places, table.shape[1:])].T.astype(np.float64)
    is_clock = (sample[1:] >= sample[:-1]).all(0) & (sample[-1] > sample[0])
    ordered = np.sort(sample, 0)
    edge, sizes = len(ordered) // 4, np.maximum(ordered[-1], -ordered[0])
    widths = ordered[-1 - edge] - ordered[edge]
    # Where the quartiles meet, most values are equal, and only the others have a spread.
    widths = np.where(widths > 0, widths, (ordered[-1] - ordered[0]) / 4)
    widths = np.where(widths > 0, widths, sizes)
    is_suspect = is_clock | ((sizes > dead) & (widths < step))
    ranks = np.where(is_clock, 0, widths)[is_suspect]
    chosen: Array = places[is_suspect][np.argsort(ranks, kind="stable")[:_EXAMINED_COLUMNS]]
    return chosen


def _least_spread(values: Array, step: float) -> float:
    is_small = abs(np.median(values)) < step / 2
    return _lowered((_SMALL_STEPS if is_small else _SPREAD_STEPS) * step, len(values))
