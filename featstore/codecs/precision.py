"""The three tests that tell whether a step suits an array, and the choice of a step that does.

The kernel counts the values under each limit, so a median needs no sorting. Zeros do not count.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from featstore.codecs.chunks import VECTORS
from featstore.codecs.lilcom import on_grid, widened
from featstore.format.dtypes import FLOAT32, FLOAT64, code_of
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_TICK_POWER
from featstore.native import kernel
from featstore.native.kernel import for_kernel

# Each call returns all of an array's values again, in blocks of whole frames with time first.
Blocks = Callable[[], Iterable[Array]]

SPEECH_TICK_POWER = -5  # Lhotse's step, and the coarsest that is chosen for an array.
BLOCK_VALUES = 2**18

# The three tests, as the fewest steps that pass.
_FRAME_STEPS = 16  # to the root mean square of each frame
_VALUE_STEPS = 8  # to each column's median magnitude
_CHANGE_STEPS = 2  # to each column's median change from frame to frame
_NOISE = {4: 2.0**-20, 8: 2.0**-49}  # by the size of a float: the last few bits of a value
_DRIFT = 4  # Such changes are no noise if they add up to this many times that.
_FLOOR_REPEATS = 16  # A floor has more values than this.

_MOST_STEPS = 2**23 - 0.5  # lilcom and the grid codec hold only values below this.
_WORTHWHILE_BITS = 15  # With more steps than this, rounding saves little over exact values.

# With a relative error, a column is lost if this share of at least so many values becomes zero.
_LOST_SHARE, _LOST_VALUES = 0.75, 16
_DEAD = 2.0**-16  # Models have units that produce only rounding noise.
_MOST_LAYERS = 128  # that a model has

_SURVEYED_AS = {1: FLOAT32, 2: None, 4: FLOAT32}  # by size. The kernel widens 16-bit floats itself.


class Loss(NamedTuple):
    """What rounding takes from an array, for a `PrecisionWarning`."""

    frame_shape: tuple[int, ...]
    description: str


class _Survey(NamedTuple):
    frame_shape: tuple[int, ...]
    largest: float  # inf if a value is NaN
    # The first frame or column that fails each test, if any does.
    small_frame: int | None
    small_column: int | None
    slow_column: int | None

    @property
    def passes(self) -> bool:
        return self[2:] == (None, None, None)

    def column_name(self, column: int) -> str:
        if math.prod(self.frame_shape) == 1:
            return "the array"
        place = tuple(map(int, np.unravel_index(column, self.frame_shape)))
        return f"column {place if len(place) > 1 else column}"


def blocks_of(frames: Array) -> list[Array]:
    """Cuts an array that has time first and at least one value, to bound the memory of casts."""
    if frames.size <= BLOCK_VALUES:
        return [frames]
    size = max(BLOCK_VALUES * len(frames) // frames.size, 1)
    return [frames[start : start + size] for start in range(0, len(frames), size)]


def safe_tick_power(blocks: Blocks) -> int | None:
    """Returns the coarsest step, from 2**-5 down, that passes the three tests, if any does."""
    survey, exceptions = _first_survey(blocks, SPEECH_TICK_POWER)
    if not survey.largest < _MOST_STEPS * 2.0**SPEECH_TICK_POWER:
        return None
    if survey.passes:
        return SPEECH_TICK_POWER

    def passes(power: int) -> bool:
        return _survey(blocks, 2.0**power, *exceptions).passes

    finest = max(math.frexp(survey.largest)[1] - _WORTHWHILE_BITS, -MAX_TICK_POWER)
    finer = range(SPEECH_TICK_POWER - 1, finest - 1, -1)
    # Most arrays that fail have no step at all, which one more pass shows.
    if not finer or not passes(finest):
        return None
    return finer[bisect_left(finer[:-1], True, key=passes)]


def finest_tick_power(blocks: Blocks) -> tuple[int, Loss]:
    """Returns the step for an array that must be lilcom and has no safe step, and the warning.

    It is the finest that holds the largest value. But one huge value may not blur all the others,
    so a step that is coarser than 2**-5 must pass the tests. Otherwise the array will be refused.
    """
    survey, powers = _survey(blocks, 1), range(-MAX_TICK_POWER, MAX_TICK_POWER + 1)
    power = next((n for n in powers if survey.largest < _MOST_STEPS * 2.0**n), SPEECH_TICK_POWER)
    if power > SPEECH_TICK_POWER and not _first_survey(blocks, power)[0].passes:
        power = SPEECH_TICK_POWER
    description = (
        f"it has no safe step, so lilcom rounds it to the finest that holds its largest value, "
        f"2**{power}. With codec='auto', it would be kept exactly."
    )
    return power, Loss(survey.frame_shape, description)


def loss_of(blocks: Blocks, layout: Layout) -> Loss | None:
    """Returns what the user's step or relative error takes from an array, if it is much."""
    if layout.relative_error:
        return _relative_loss(blocks, layout)
    power = layout.tick_power
    survey, _ = _first_survey(blocks, power)
    if survey.passes or all(np.array_equal(block, on_grid(block, power)) for block in blocks()):
        return None
    step = 2.0**power
    if survey.small_column is not None:
        cause = f"{survey.column_name(survey.small_column)} has values of only a few steps"
    elif survey.slow_column is not None:
        cause = (
            f"{survey.column_name(survey.slow_column)} mostly changes by under "
            f"{_CHANGE_STEPS * step:.3g} from frame to frame"
        )
    else:
        cause = f"frame {survey.small_frame} has a root mean square under {_FRAME_STEPS * step:.3g}"
    description = (
        f"{cause}, so the step of {step:.3g} rounds much of it away. Leave out tick_power to "
        "have a safe step chosen, or use codec='lossless'."
    )
    return Loss(survey.frame_shape, description)


def _relative_loss(blocks: Blocks, layout: Layout) -> Loss | None:
    def as_vectors() -> Iterator[Array]:
        for block in blocks():
            yield from blocks_of(block.reshape(-1, span))

    # One token's small values say nothing about a column, and its layers may lie along any axis.
    span, surveyed = layout.shape[-1] if layout.codec == VECTORS else 0, blocks
    if span and math.prod(layout.shape[:-1]) == max(layout.shape[:-1]) <= _MOST_LAYERS:
        return None
    # Each layer has columns of its own, but a short time axis may count layers and not tokens.
    if span and layout.frames < max(_MOST_LAYERS, math.prod(layout.frame_shape) // span):
        surveyed = as_vectors
    # Rounding errors are uniform, so half of a step is this share of a vector's root mean square.
    survey = _survey(surveyed, layout.relative_error * math.sqrt(3), span=span)
    if survey.small_column is None:
        return None
    description = (
        f"{survey.column_name(survey.small_column)} is so small beside the others that it mostly "
        "rounds to zero. Use a smaller relative_error, or codec='lossless'."
    )
    return Loss(survey.frame_shape, description)


def _first_survey(blocks: Blocks, tick_power: int) -> tuple[_Survey, tuple[float, bool]]:
    """Also returns the `floor` and `has_noise`, which are looked for only where they can matter."""
    survey, exceptions = _survey(blocks, 2.0**tick_power), (-math.inf, False)
    if survey.slow_column is not None and survey.largest < _MOST_STEPS * 2.0**MAX_TICK_POWER:
        exceptions = _floor_of(blocks), not _drifts(blocks)
        if exceptions != (-math.inf, False):
            survey = _survey(blocks, 2.0**tick_power, *exceptions)
    return survey, exceptions


def _drifts(blocks: Blocks) -> bool:
    """Returns whether changes that look like float noise add up, as a slow track's do."""
    last, drift = None, 0.0
    for block in blocks():
        frames = widened(block)
        changes = np.diff(frames, axis=0, prepend=frames[:1] if last is None else last)
        noise, last = _NOISE[frames.itemsize] * np.abs(frames), frames[-1:].copy()
        is_noise = (np.abs(changes) <= noise) & (changes != 0)
        if is_noise.any():
            sums = drift + np.cumsum(changes * is_noise, axis=0, dtype=np.float64)
            if (is_noise & (np.abs(sums) > _DRIFT * noise)).any():
                return True
            drift = sums[-1]
    return False


def _floor_of(blocks: Blocks) -> float:
    """Returns the value that stands for the logarithm of zero, or -inf if the array has none.

    It is the lowest value, if that is negative and would fill over half of a column. The empty
    bands of telephone speech lie there, and the odd frame that rises just above is no slow signal.
    """
    lowest = min(float(block.min()) for block in blocks())
    frames = repeats = 0
    for block in blocks():
        frames, repeats = frames + len(block), repeats + int(np.count_nonzero(block == lowest))
    return lowest if lowest < 0 and repeats > max(frames // 2, _FLOOR_REPEATS) else -math.inf


def _survey(
    blocks: Blocks,
    step: float,
    floor: float = -math.inf,
    has_noise: bool = False,
    span: int | None = None,
) -> _Survey:
    """Tests a step. Changes to or from the `floor`, and noise in the last bits, are not slow.

    With a `span`, it only looks for columns that are mostly under `step` times the root mean square
    of each `span` values, or for 0, of each frame.
    """
    survey = None
    for block in blocks():
        values = for_kernel(block, _SURVEYED_AS.get(block.itemsize, FLOAT64))
        if survey is None:
            width = values.size // len(values)
            if span is None:
                noise = _NOISE[max(values.itemsize, 4)] if has_noise else 0
                limits = _FRAME_STEPS * step, _VALUE_STEPS * step, _CHANGE_STEPS * step
                survey = kernel.native.Survey(width, *limits, noise, floor, 0, 0)
            else:
                survey = kernel.native.Survey(width, 0, step, 0, 0, floor, _DEAD, span or width)
        survey.add(values, code_of(values.dtype))
    assert survey is not None
    share, least = (0.5, 1) if span is None else (_LOST_SHARE, _LOST_VALUES)
    return _Survey(values.shape[1:], *survey.result(share, least))
