"""How much rounding changes an array."""

import numpy as np

from featstore.codecs.lilcom.codec import on_grid
from featstore.format.layout import Array

_BLOCK_VALUES = 2**16


def largest_error(values: Array, tick_power: int, known: float = 0.0) -> float:
    """The most that lilcom changes one of these values by, or `known` if that is more."""
    for block in np.nditer(values, ["external_loop", "buffered"], buffersize=_BLOCK_VALUES):
        if known >= 2.0 ** (tick_power - 1):  # Half a step is the most there can be.
            break
        part = np.asarray(block)
        known = max(known, float(np.abs(on_grid(part, tick_power) - part).max()))
    return known
