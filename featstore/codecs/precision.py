"""Notices a step that is coarse beside an array's spread."""

import math

import numpy as np

from featstore.codecs.lilcom import on_grid
from featstore.format.layout import Array
from featstore.format.limits import MAX_TICK_POWER

_COARSE_STEPS = 8  # With fewer steps to a standard deviation, rounding adds over 3.6% of noise.
_GOOD_STEPS = 32
_SAMPLE = 256


def precision_advice(array: Array, tick_power: int) -> str | None:
    """What to tell the user, if the step is too coarse for this array."""
    coarse = _COARSE_STEPS * 2.0**tick_power
    # Nearly all arrays pass on a sample. An odd stride keeps it from staying in one column.
    if array.size < 2 or _spread(array.flat[:: array.size // _SAMPLE | 1]) >= coarse:
        return None
    spread = _spread(array.reshape(-1))
    if spread == 0 and array.flat[0] and not on_grid(array.flat[:1], tick_power)[0]:
        return f"its one value, {array.flat[0]:.3g}, rounds to zero. Use codec='lossless'."
    if not 0 < spread < coarse or np.array_equal(array, on_grid(array, tick_power)):
        return None
    finer = math.floor(math.log2(spread / _GOOD_STEPS))
    remedy = f"tick_power={finer} or " if finer >= -MAX_TICK_POWER else "a tick_power of -20 or "
    return (
        f"its standard deviation is {spread:.3g}, and the step of {2.0**tick_power:.3g} rounds "
        f"much of that away. Use {remedy}codec='lossless'."
    )


def _spread(values: Array) -> float:
    centred = values.astype(np.float64)
    centred -= centred[0]
    mean = float(centred.sum()) / len(centred)
    return math.sqrt(max(float(np.square(centred).sum()) / len(centred) - mean * mean, 0))
