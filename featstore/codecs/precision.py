"""Tells whether a step is too coarse for an array.

Spreads come from quartiles, so that a few huge values cannot hide the loss in all the others.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featstore.codecs.lilcom.codec import on_grid
from featstore.format.layout import Array
from featstore.format.limits import MAX_TICK_POWER

# The fewest steps that pass. With 8 to a deviation, rounding adds 3.6% of noise. The others are
# lower because real features have narrow parts, such as a spectrum's bins in a pause.
_DEVIATION_STEPS = 8
_SPREAD_STEPS = 5
_COLUMN_STEPS = 2
_RISE_STEPS = 16
_GOOD_STEPS = 32
_LEAST_ERROR = 1e-6  # A smaller one saves next to nothing.

_QUARTILES_TO_SPREAD = 1.349  # for a normal distribution, whose spread is then its deviation
_EVEN_RISES = 0.01  # how much those of a clock may differ
_FLOAT32_NOISE = 2.0**-20
_TRUSTED_VALUES = 32  # The quartiles of fewer may lie close together by chance.
_FEWEST_FRAMES = 8
SCREENED_FRAMES = 17
_SCREENED_COLUMNS = 2**16
_EXAMINED_FRAMES = 64
_EXAMINED_COLUMNS = 8
_EXAMINED_VALUES = 512
_CONFIRMING_VALUES = 2048
_BLOCK_VALUES = 2**16


class _Loss(NamedTuple):
    scale: float  # which a good step resolves
    description: str


def as_table(frames: Array) -> Array:
    """Rows and columns, from values with time first. A column is one place in a frame."""
    while frames.ndim > 2 and len(frames) < _FEWEST_FRAMES:  # such as a batch of one
        frames = frames.reshape(-1, *frames.shape[2:])
    return frames if frames.ndim > 1 else frames[:, None]


def screening_fall(tick_power: int) -> float:
    return _DEVIATION_STEPS * 2.0**tick_power


def doubtful_columns(table: Array, fall: float) -> Array:
    """A quick look at a few rows, which gives the flat positions of the columns to examine.

    One test clears a column: it must drop by more than `fall` several times. A narrow column does
    not, an outlier makes it fall only once, and a clock never falls.
    """
    if len(table) < _FEWEST_FRAMES:
        return np.arange(0)
    rows = _some(table, SCREENED_FRAMES)
    rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
    stride = rows.shape[1] // _SCREENED_COLUMNS | 1
    rows = _widened(rows[:, ::stride] if stride > 1 else rows)
    with np.errstate(over="ignore"):  # A difference past float32's range still has its sign.
        falls = rows[:-1] - rows[1:] > fall
    found: Array = (np.add.reduce(falls.view(np.uint8), 0, np.uint8) < 3).nonzero()[0]
    return found * stride if stride > 1 else found


def precision_advice(
    frames: Array, tick_power: int, frames_per_row: int = 1, by_column: bool = True
) -> str | None:
    """What to tell the user, if the step is too coarse for these values.

    `frames_per_row` is above 1 if these are only some of the frames, evenly spaced.
    """
    table = as_table(frames)
    losses = list(_array_losses(table, tick_power))
    if by_column:
        losses += _column_losses(table, tick_power, frames_per_row)
        losses += _restarting_clocks(table, tick_power, frames_per_row)
    if not losses:
        return None
    scale = min(loss.scale for loss in losses)
    finer = math.floor(math.log2(max(scale / _GOOD_STEPS, 2.0 ** (-MAX_TICK_POWER - 1))))
    largest = max(float(table.max()), -float(table.min()))
    is_in_range = finer >= -MAX_TICK_POWER and largest < 2.0 ** (23 + finer)
    remedies = [f"tick_power={finer}"] * is_in_range + _error_for(scale, usual_step(frames, 1))
    return _advice(losses[0], remedies)


def usual_step(frames: Array, relative_error: float) -> float:
    """About the median of the steps that the frames get. 0 if they hold only zeros."""
    if frames.ndim == 1:
        rows = _scattered(frames, _EXAMINED_VALUES)[None]
    else:
        rows = _some(frames, SCREENED_FRAMES).astype(np.float64)
        rows = rows.reshape(len(rows), -1)
    squares, counts = np.einsum("ij,ij->i", rows, rows), (rows != 0).sum(1)
    means = np.sort(squares[counts > 0] / counts[counts > 0])
    # Rounding errors are uniform, with a variance of a twelfth of the step's square.
    return relative_error * math.sqrt(12 * means[len(means) // 2]) if len(means) else 0.0


def _error_for(scale: float, unit_step: float) -> list[str]:
    """The power of ten that resolves `scale`, if any. `unit_step` is that of an error of 1."""
    if not unit_step or (error := scale / _DEVIATION_STEPS / unit_step) < _LEAST_ERROR:
        return []
    return [f"relative_error={10.0 ** min(round(math.log10(error)), -2):g}"]


def _advice(loss: _Loss, remedies: list[str]) -> str:
    others = f"{', '.join(remedies)} or " if remedies else ""
    return f"{loss.description}. Use {others}codec='lossless'."


def _array_losses(table: Array, tick_power: int) -> Iterator[_Loss]:
    step, values = 2.0**tick_power, _scattered(table, _EXAMINED_VALUES)
    if _is_narrow(_spread(values), len(values), _SPREAD_STEPS * step):
        varied = _scattered(_changing_rows(table), _CONFIRMING_VALUES)
        spread = _spread(varied) if len(varied) else 0.0
        if _is_narrow(spread, len(varied), _SPREAD_STEPS * step) and _is_changed(
            varied, tick_power
        ):
            yield _narrow("its values have", spread, step)
            return
    # Quartiles say little of few values, or of many that are equal.
    if table.size < 2 or values.std() >= _DEVIATION_STEPS * step:
        return
    ends = np.array([table.min(), table.max()], np.float64)
    if ends[0] == ends[1]:
        if ends[0] and not on_grid(ends, tick_power).any():
            yield _Loss(abs(ends[0]), f"its one value, {ends[0]:.3g}, rounds to zero")
    elif _is_changed(values, tick_power):
        if 0 < (deviation := _scattered(table, _BLOCK_VALUES).std()) < _DEVIATION_STEPS * step:
            yield _narrow("its values have", float(deviation), step)
    elif ends[1] - ends[0] < _DEVIATION_STEPS * step and _is_changed(ends, tick_power):
        yield _narrow("its few distinct values have", ends[1] - ends[0], step)


def _changing_rows(table: Array) -> Array:
    """Some rows, without those that repeat, as the frames of digital silence do."""
    rows = table[:: _stride(len(table), max(_BLOCK_VALUES // table[0].size, 2))]
    if len(rows) == 1:
        return rows
    changes = (rows[1:] != rows[:-1]).reshape(len(rows) - 1, -1).any(1)
    changing: Array = rows[np.append(True, changes) & np.append(changes, True)]
    return changing


def _column_losses(table: Array, tick_power: int, frames_per_row: int) -> Iterator[_Loss]:
    step, width = 2.0**tick_power, table[0].size
    places = doubtful_columns(table, screening_fall(tick_power))
    if not len(places):
        return
    rows = _some(table, _EXAMINED_FRAMES)
    sample = _widened(np.moveaxis(rows, 0, -1)[np.unravel_index(places, table.shape[1:])].T)
    is_clock = (sample[1:] >= sample[:-1]).all(0) & (sample[-1] > sample[0])
    ordered = np.sort(sample, 0)
    edge = len(ordered) // 4
    widths = ordered[-1 - edge] - ordered[edge]
    # Where the quartiles meet, most values are equal, and only the others have a spread.
    widths = np.where(widths > 0, widths, (ordered[-1] - ordered[0]) / 4)
    is_lost = (widths > 0) | (np.abs(ordered[0]) <= step / 2)
    is_narrow = widths < _lowered(2 * _COLUMN_STEPS * step, len(table))
    is_suspect = is_clock | (is_lost & is_narrow & (on_grid(sample, tick_power) != sample).any(0))
    ranks = np.where(is_clock, 0, np.where(widths > 0, widths, step))[is_suspect]
    noise = _FLOAT32_NOISE * float(np.abs(rows[0]).max())
    for place in places[is_suspect][np.argsort(ranks, kind="stable")[:_EXAMINED_COLUMNS]]:
        name, column = _column(table, place)
        stride = _stride(len(column), _CONFIRMING_VALUES)
        values, spacing = column[::stride].astype(np.float64), frames_per_row * stride
        # Evenly spaced times may all lie on the grid although their neighbours do not.
        if not _is_changed(np.append(values, column[:_EXAMINED_FRAMES]), tick_power):
            continue
        if 0 < (rise := _rise(values, width) / spacing) < _RISE_STEPS * step:
            yield _blurred(name, rise, step)
        elif _is_narrow(spread := _spread(values), len(values), _COLUMN_STEPS * step):
            yield _narrow(f"{name} has", spread, step)
        elif width > 1 and (lost := _flattened(values, tick_power)) > noise:
            yield _Loss(lost, f"all of {name} rounds to {on_grid(values[:1], tick_power)[0] + 0:g}")


def _restarting_clocks(table: Array, tick_power: int, frames_per_row: int) -> Iterator[_Loss]:
    step = 2.0**tick_power
    for name, values, rise in _even_risers(table):
        if rise / frames_per_row < _RISE_STEPS * step and _is_changed(values, tick_power):
            yield _blurred(name, rise / frames_per_row, step)


def _even_risers(table: Array) -> Iterator[tuple[str, Array, float]]:
    """Times that start again with each episode look like noise in a few rows from all over."""
    if len(table) < _EXAMINED_FRAMES:
        return
    head = table[:4].astype(np.float64).reshape(4, -1)  # where no difference overflows
    first, *later = head[1:] - head[:-1]
    is_even = np.abs(later - first).max(0) < _EVEN_RISES * first
    for place in is_even.nonzero()[0][:_EXAMINED_COLUMNS]:
        name, column = _column(table, place)
        values, rise = column[:_CONFIRMING_VALUES].astype(np.float64), float(first[place])
        if (np.abs(np.diff(values) - rise) < _EVEN_RISES * rise).mean() > 0.75:
            yield name, values, rise


def _column(table: Array, place: int) -> tuple[str, Array]:
    position = tuple(map(int, np.unravel_index(place, table.shape[1:])))
    name = f"column {position if position[1:] else place}" if table[0].size > 1 else "it"
    return name, np.moveaxis(table, 0, -1)[position]


def _flattened(values: Array, tick_power: int) -> float:
    """How much is lost of a column that rounding makes constant. Zero for any other."""
    low, high = float(values.min()), float(values.max())
    first, last = on_grid(np.array([low, high]), tick_power)
    if first != last or (first and len(values) < _TRUSTED_VALUES):
        return 0.0
    return high - low if first else max(high, -low)


def _is_narrow(spread: float, count: int, least: float) -> bool:
    return 0 < spread < _lowered(least, count)


def _blurred(name: str, rise: float, step: float) -> _Loss:
    return _Loss(
        rise,
        f"{name} rises by about {rise:.3g} a frame, as times do, and the step of {step:.3g} "
        "blurs that",
    )


def _narrow(subject: str, spread: float, step: float) -> _Loss:
    return _Loss(
        spread,
        f"{subject} a spread of {spread:.3g}, and the step of {step:.3g} rounds much of that away",
    )


def _spread(values: Array) -> float:
    """Values that are repeated a lot, such as padding or a floor, do not count."""
    ordered = np.sort(values)
    run = max(len(ordered) // 8, 2)
    if len(repeated := ordered[run:][ordered[run:] == ordered[:-run]]):
        ordered = ordered[~np.isin(ordered, np.unique(repeated))]
    if len(ordered) < min(len(values), _FEWEST_FRAMES):
        return 0.0
    edge = len(ordered) // 4
    low, high = float(ordered[edge]), float(ordered[-1 - edge])
    if high - low <= _FLOAT32_NOISE * abs(high):
        return 0.0
    # What is left may be too little to judge by, so it seems wider as the limit would narrow.
    doubt = _lowered(1, len(values)) / _lowered(1, len(ordered))
    return (high - low) / _QUARTILES_TO_SPREAD * doubt


def _rise(values: Array, width: int) -> float:
    """The usual increase in a column that never falls, or 0. Of many short ones, some never do."""
    rises = np.diff(values)
    least = _FEWEST_FRAMES if width <= 4 else 3 * _FEWEST_FRAMES
    if rises.min() < 0 or np.count_nonzero(rises) < max(least, len(rises) // 8):
        return 0.0
    return float(np.median(rises[rises > 0]))


def _lowered(least: float, count: int) -> float:
    """A limit on a spread, lowered where that comes from few values."""
    return least * min(1, count / _TRUSTED_VALUES) ** 2


def _is_changed(values: Array, tick_power: int) -> bool:
    return not np.array_equal(values, on_grid(values, tick_power))


def _stride(size: int, count: int, width: int = 1) -> int:
    """One that takes about `count` of `size`, or more.

    It shares no factor with the width, nor with the usual periods of signals: a sample in step
    with either would look constant.
    """
    stride = max(size // count, 1)
    while math.gcd(stride, 30 * width) > 1:
        stride -= 1
    return stride


def _some(rows: Array, count: int) -> Array:
    """From `count` to twice as many, evenly spaced, or all that there are. For a first look."""
    return rows[:: max(len(rows) // count, 1)]


def _scattered(table: Array, count: int) -> Array:
    values: Array = table.flat[:: _stride(table.size, count, math.prod(table.shape[1:]))]
    return values.astype(np.float64)


def _widened(values: Array) -> Array:
    """Differences of narrow floats can overflow, and are slow."""
    return values.astype(np.float32) if values.itemsize < 4 else values
