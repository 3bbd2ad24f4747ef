"""Encodes packed rows without the kernel: to the same values, but each with a plan of its own."""

import numpy as np

from featstore.codecs.rice.rounded import round_frames, rounded_ticks, step_of, sum_of_squares
from featstore.codecs.rows.lists import METHOD_SHIFT, OWN, SPARSE, Form, pack_list
from featstore.format.layout import Array, Layout


def encode_rows(rows: Array, layout: Layout, error: float) -> tuple[list[bytes], int]:
    """Each row's bytes, and the first row that the grid cannot hold, or -1."""
    each: list[bytes] = []
    frames, off_grid = layout.shape[0] if len(layout.shape) > 1 else 1, -1
    for row in rows.reshape(len(rows), -1):
        if layout.codec.has_step:
            coded = _on_grid(row, layout.tick_power)
            off_grid = len(each) if coded is None and off_grid < 0 else off_grid
        else:
            coded = _in_steps(row.reshape(frames, -1), error) if error else None
        each.append(_exact(row) if coded is None else coded)
    return each, off_grid


def _on_grid(row: Array, tick_power: int) -> bytes | None:
    if (ticks := rounded_ticks(row, np.float32(2.0**-tick_power))) is None:
        return None
    values = ticks.astype(np.float32) * np.float32(2.0**tick_power)
    return _shortest(values, Form.GRID, ticks.astype(np.int32))


def _in_steps(frames: Array, error: float) -> bytes | None:
    row = frames.reshape(-1)
    if _is_whole(row) and 12 * error * error * sum_of_squares(row) <= np.count_nonzero(row):
        return _shortest(row, Form.WHOLE, row.astype(np.int32))
    if (rounded := round_frames(frames, error)) is None:
        return None
    ticks, codes = rounded[0].astype(np.int32), np.array(rounded[1], np.int32)
    steps = _sized_list(codes) if len(codes) > 1 else codes.astype(np.uint16).tobytes()
    values = ticks.astype(np.float32) * step_of(codes)[:, None]
    return _shortest(values, Form.STEPS, ticks.reshape(-1), steps)


def _is_whole(row: Array) -> bool:
    ticks = rounded_ticks(row, np.float32(1))
    return ticks is not None and ticks.astype(np.float32).tobytes() == row.tobytes()


def _exact(row: Array) -> bytes:
    if row.dtype == np.float32 and _is_whole(row):
        return _shortest(row, Form.WHOLE, row.astype(np.int32))
    if len(row) == 1 and row.dtype.kind in "iu":
        value, is_signed = int(row[0]), row.dtype.kind == "i"
        bits = max(value, ~value).bit_length() + (is_signed and value != 0)
        return row.tobytes()[: (bits + 7) // 8]
    return _shortest(row, Form.WORDS, row.view(row.real.dtype) if row.dtype.kind == "c" else row)


def _shortest(values: Array, form: Form, words: Array, steps: bytes = b"") -> bytes:
    if not len(places := np.flatnonzero(words.view(f"u{words.itemsize}"))):
        return b""
    options = [values.tobytes(), bytes([form | OWN << METHOD_SHIFT]) + steps + pack_list(words)]
    if len(places) <= len(words) // 2:
        gaps = _sized_list((np.diff(places, prepend=-1) - 1).astype(np.int32))
        start = bytes([form | SPARSE << METHOD_SHIFT]) + steps + _number(len(places))
        options.append(start + gaps + pack_list(words[places]))
    return min(options, key=len)


def _sized_list(numbers: Array) -> bytes:
    packed = pack_list(numbers)
    return _number(len(packed)) + packed


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)
