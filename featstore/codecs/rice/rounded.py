"""Chunks of rounded floats: whole numbers of steps, called ticks."""

import math

import numpy as np

from featstore.codecs.lilcom import fallback
from featstore.codecs.rice.bits import BitReader, BitWriter, check_wellformed, list_bits, zigzag
from featstore.codecs.rice.block import Block, Order
from featstore.codecs.rice.fit import Content, Fitter, sample_median
from featstore.format.layout import Array, ChunkTask
from featstore.format.limits import MAX_LILCOM_RANK

ONE_STEP, FRAME_STEPS = 1, 2  # a chunk's first byte
_MIDDLE_HEAD = 32768
_MAX_TICKS = 2**23 - 1
_STEP_SHIFT, LEAST_STEP, MOST_STEP = 18, 1 << 5, (255 << 5) - 1
_WINDOWS, _WINDOW = 32, 18


def decode(task: ChunkTask) -> None:
    layout, reader = task.layout, BitReader(task.chunk)
    count = task.frames * math.prod(layout.frame_shape)
    if reader.take(8) == FRAME_STEPS:
        codes = reader.list(task.frames if layout.frame_shape else 1, LEAST_STEP, MOST_STEP)
    else:
        codes = np.array([(127 + layout.tick_power) * LEAST_STEP])
    centre = reader.signed()
    check_wellformed(abs(centre) <= _MAX_TICKS)
    gaps = reader.list(reader.number(count), 0, count - 1)
    exceptions = reader.list(len(gaps), -_MAX_TICKS - centre, _MAX_TICKS - centre)
    check_wellformed(gaps.sum() + len(gaps) <= count)
    if block := Block.read_header(reader, count):
        ticks = block.read_heads(reader) - _MIDDLE_HEAD
    else:
        check_wellformed(not reader.take_bytes())
        ticks = np.zeros(count, np.int64)
    ticks[np.cumsum(gaps + 1) - 1] = exceptions
    with np.errstate(over="ignore"):
        values = (ticks + centre).astype(np.float32).reshape(len(codes), -1) * step_of(codes)[
            :, None
        ]
    task.out[...] = values.reshape(task.frames, *layout.frame_shape)[task.first : task.last]


def encode_grid(values: Array, tick_power: int) -> bytes | None:
    if (ticks := rounded_ticks(values.reshape(-1), np.float32(2.0**-tick_power))) is None:
        return None
    ours = _encode_ticks(ticks, values.shape, [])
    limit = 8 * (len(ours) + len(ours) // 32)
    if values.ndim > MAX_LILCOM_RANK or limit < _estimate_lilcom_bits(ticks, values.shape):
        return ours
    lilcom = fallback.encode(values, tick_power)
    return lilcom if lilcom and len(lilcom) + len(lilcom) // 128 < len(ours) else ours


def encode_relative(values: Array, error: float) -> bytes | None:
    frames = values.reshape(len(values) if values.ndim > 1 else 1, -1)
    if (rounded := round_frames(frames, error)) is None:
        return None
    return _encode_ticks(rounded[0].reshape(-1), values.shape, rounded[1])


def round_frames(frames: Array, error: float) -> tuple[Array, list[int]] | None:
    """The ticks, and the code of each frame's step."""
    if not np.isfinite(frames).all():
        return None
    steps: list[int] = []
    ticks = np.zeros(frames.shape, np.int64)
    energies = [sum_of_squares(frame) for frame in frames]
    ascending = sorted(filter(None, energies)) or [0.0]
    usual = ascending[(len(ascending) - 1) * 7 // 8]
    for frame, energy, row in zip(frames, energies, ticks, strict=True):
        code = 0
        if not frame.any():
            code = steps[-1] if steps else 127 * LEAST_STEP
        elif energy > 16 * usual:  # as a language model's first token, whose small values matter
            code = _fit_step(frame, error * error * max(usual, energy * 2.0**-20), row)
        steps.append(code or _fit_step(frame, error * error * energy, row))
        if not steps[-1]:
            return None
    return ticks, steps


def _encode_ticks(ticks: Array, shape: tuple[int, ...], steps: list[int]) -> bytes:
    centre, count = sample_median(ticks), len(ticks)
    ticks = ticks - centre
    is_far = (ticks < -_MIDDLE_HEAD) | (ticks >= _MIDDLE_HEAD)
    lists = _exceptions(ticks, is_far)
    fitted = Fitter(np.where(is_far, 0, ticks) + _MIDDLE_HEAD, shape, Content.TICKS).best()
    has_block = True
    if np.count_nonzero(ticks) <= count - count // 4 or len(lists[0]) > count // 16:
        everything = _exceptions(ticks, ticks != 0)
        if sum(map(list_bits, everything)) < sum(map(list_bits, lists)) + fitted.bits + 32:
            lists, has_block = everything, False

    writer = BitWriter()
    writer.put(FRAME_STEPS if steps else ONE_STEP, 8)
    writer.list(np.array(steps, np.int64))
    writer.signed(centre)
    writer.number(len(lists[0]))
    for values in lists:
        writer.list(values)
    if not has_block:
        writer.put(Order.NONE, 2)
        return writer.padded()
    fitted.block.write_header(writer)
    return writer.padded() + fitted.block.streams(fitted.codes, fitted.has_high_stream)


def _exceptions(ticks: Array, is_exception: Array) -> tuple[Array, Array]:
    places = np.flatnonzero(is_exception)
    return np.diff(places, prepend=-1) - 1, ticks[places]


def rounded_ticks(values: Array, scale: np.float32) -> Array | None:
    with np.errstate(over="ignore", invalid="ignore"):
        ticks = np.rint(values * scale)
    return ticks.astype(np.int64) if np.abs(ticks).max() <= _MAX_TICKS else None


def step_of(codes: Array | int) -> Array:
    return np.array(codes << _STEP_SHIFT, np.uint32).view(np.float32)


def _code_of(step: float) -> int:
    return int(np.array(min(step, 2.0**127), np.float32).view(np.uint32)) >> _STEP_SHIFT


def sum_of_squares(values: Array) -> float:
    """In the kernel's order. Unlike a sum, a running sum adds in the order given."""
    wide = np.concatenate([values, np.zeros(-len(values) % 8)]).reshape(-1, 8)
    return float(np.cumsum(np.cumsum(wide * wide, 0)[-1])[-1])


def _fit_step(frame: Array, limit: float, ticks: Array) -> int:
    """0 if no step keeps the bound."""

    def error_at(code: int) -> float:
        step = step_of(code)
        if (rounded := rounded_ticks(frame, np.float32(1) / np.float32(step))) is None:
            return -1
        ticks[...] = rounded
        with np.errstate(over="ignore"):
            return sum_of_squares(frame - rounded.astype(np.float32) * step)

    guess = max(_code_of(math.sqrt(12 * limit / np.count_nonzero(frame))), LEAST_STEP)
    if (first := error_at(guess)) < 0:
        return 0
    growth = math.sqrt(limit / max(first, limit / 4))
    for code in range(
        max(_code_of(float(step_of(guess)) * growth), guess - 16), LEAST_STEP - 1, -1
    ):
        if (error := error_at(code)) <= limit:
            return 0 if error < 0 else code
    return 0


def _estimate_lilcom_bits(ticks: Array, shape: tuple[int, ...]) -> int:
    """As native/lilcom/estimate.h does."""
    count = len(ticks)
    if count < 4 * _WINDOWS * _WINDOW:
        return 0
    spacing = ((count - _WINDOW) // (_WINDOWS - 1) - 1) | 1
    at = np.arange(_WINDOWS)[:, None] * spacing + np.arange(_WINDOW)
    distances = np.abs(np.arange(_WINDOW)[:, None] - np.arange(_WINDOW))
    strides = [math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape) if size > 1]
    totals = []
    for residuals in (ticks[at], *(ticks[at] - ticks[at - by] * (at >= by) for by in strides)):
        widths = (np.frexp(zigzag(residuals))[1][:, :, None] - distances).max(1)
        before, own, after = widths[:, :-2], widths[:, 1:-1], widths[:, 2:]
        bits = ((own + (after != own) + (np.maximum(before, after) > own)) * (own > 0)).sum(1)
        totals.append(0 if bits.max() > 3 * bits.min() else int(bits.sum()))
    return min(totals) * count // (_WINDOWS * (_WINDOW - 2))
