"""Holds what a column of a pack decodes to against what its codec promises."""

import math
from functools import cache

import numpy as np

from featstore.codecs.lilcom.codec import on_grid
from featstore.codecs.rows.coding import EncodedRows, RowDecoder, decode_rows
from featstore.codecs.rows.slots import SLACK
from featstore.errors import CorruptError
from featstore.format.layout import Array, Layout

_BLOCK_VALUES = 2**16  # so that each step finds the last one's result in the cache
_SAFE_SQUARES = 1e-30, 1e30


def decode_column(coded: EncodedRows) -> Array:
    layout, parameters, data, sizes, _ = coded
    buffer = np.zeros(len(data) + 2 * SLACK, np.uint8)
    buffer[SLACK:-SLACK] = data
    sizes = np.ascontiguousarray(sizes, np.int64)
    starts, values = (
        SLACK + np.cumsum(sizes) - sizes,
        np.empty(len(sizes), (layout.dtype, layout.shape)),
    )
    places = np.arange(len(sizes), dtype=np.int64) * math.prod(layout.shape)
    decoders = [RowDecoder(layout, parameters)]
    if decode_rows(decoders, np.zeros_like(sizes), buffer, starts, sizes, values, places):
        raise CorruptError("its row is malformed.")
    return values


def checked_error(coded: EncodedRows, rows: Array) -> tuple[float, float, int]:
    """The most that the coding changes a value by, and a row in relative terms, and that row.

    Raises if either is more than it may be.
    """
    layout, got = coded.layout, decode_column(coded)
    step = max(_BLOCK_VALUES // max(math.prod(layout.shape), 1), 1)
    relative = np.zeros(len(got))
    parts = (slice(at, at + step) for at in range(0, len(got), step))
    errors = [_error(layout, got[part], rows[part], relative[part]) for part in parts]
    if got.shape != rows.shape or math.inf in errors:
        raise CorruptError("its row does not decode to the values that it was made from.")
    return max(errors), math.sqrt(relative.max()), int(relative.argmax())


def _error(layout: Layout, got: Array, rows: Array, relative: Array) -> float:
    """Infinite if a row is neither exact nor rounded as the layout says.

    `relative` gets the square of each row's relative error.
    """
    if not layout.is_rounded:
        return 0.0 if got.tobytes() == rows.astype(got.dtype, copy=False).tobytes() else math.inf
    got = got.reshape(len(got), -1)
    rows = _widened(rows).reshape(len(got), -1)
    with np.errstate(all="ignore"):
        errors = got - rows
        if layout.codec.has_step:
            holds = (got == on_grid(rows, layout.tick_power)).all(axis=1)
        else:
            frames = len(got) * (layout.frames if len(layout.shape) > 1 else 1)
            within = _are_within(errors.reshape(frames, -1), rows.reshape(frames, -1), layout)
            holds = within.reshape(len(got), -1).all(axis=1)
    if len(others := np.flatnonzero(~holds)):
        if not np.array_equal(got[others], rows[others], equal_nan=True):
            return math.inf
        errors[others] = 0
    with np.errstate(all="ignore"):
        relative[:] = np.nan_to_num(_squares(errors) / _squares(rows), posinf=0)
    return max(float(np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0)), 0.0)


def _widened(rows: Array) -> Array:
    if rows.dtype == np.float16:  # NumPy's own cast takes twice as long.
        return _every_float16().take(rows.view(np.uint16), mode="clip")
    return rows.astype(np.float32 if rows.itemsize <= 4 else np.float64, copy=False)


@cache
def _every_float16() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _are_within(errors: Array, frames: Array, layout: Layout) -> Array:
    """Only the frames that are near their bound take the time of float64."""
    lost, allowed = _squares(errors), layout.relative_error**2 * _squares(frames)
    least, most = _SAFE_SQUARES
    margin = 1 - (frames.shape[1] + 4) * 2.0**-22  # wider than the rounding of both sums
    within: Array = (lost < margin * allowed) & (least < allowed) & (allowed < most)
    if len(near := np.flatnonzero(~within)):
        lost, whole = (_squares(one[near].astype(np.float64)) for one in (errors, frames))
        within[near] = lost <= layout.relative_error**2 * whole
    return within


def _squares(frames: Array) -> Array:
    sums: Array = np.einsum("ij,ij->i", frames, frames)
    return sums
