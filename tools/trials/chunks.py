"""Random lilcom chunks, and random damage."""

import lilcom_extension
import numpy as np
from numpy.random import Generator

from featstore.format.layout import Array
from featstore.native import kernel


def random_values(rng: Generator, frame_shape: tuple[int, ...], tick_power: int) -> Array:
    """With narrow and wide codes, zero runs, and lone spikes."""
    shape = (int(rng.integers(1, 3 if len(frame_shape) > 3 else 70)), *frame_shape)
    ticks = rng.normal(size=shape) * 2.0 ** rng.integers(-2, rng.choice([10, 19]))
    if rng.random() < 0.4:
        ticks = np.cumsum(ticks, axis=rng.integers(len(shape))) / 16
    flat = ticks.reshape(-1)
    for _ in range(rng.integers(4)):
        start = rng.integers(flat.size)
        flat[start : start + rng.integers(1, flat.size + 1)] = rng.choice([0, 0, 7])
    for _ in range(rng.integers(3)):
        flat[rng.integers(flat.size)] = rng.choice([-1, 1]) * (2 ** rng.integers(24) - 1)
    return (np.clip(ticks, 1 - 2**23, 2**23 - 1) * 2.0**tick_power).astype(np.float32)


def random_frame_shape(rng: Generator) -> tuple[int, ...]:
    rank = rng.choice([0, 1, 1, 1, 1, 2, 3, 14])
    if rank == 1:
        return (int(rng.choice([1, 2, 3, 7, 8, 13, 31, 32, 33, 80, 257])),)
    return tuple(rng.integers(1, 3 if rank > 3 else 6, rank).tolist())


def random_chunk(rng: Generator, frame_shape: tuple[int, ...], stock: bool) -> bytes:
    """One of ours, with an exact predictor, or one of the lilcom package with any coefficients."""
    tick_power = int(rng.integers(-20, 21))
    values = random_values(rng, frame_shape, tick_power)
    if not stock:
        return kernel.native.encode(values, tick_power)
    if rng.random() < 0.2:
        values *= 300  # codes of up to 32 bits
    coefficients = rng.integers(-256, 257, values.ndim) * (rng.random(values.ndim) < 0.8)
    if values.ndim > 2 and rng.random() < 0.5:
        coefficients[1:] = 0
    return lilcom_extension.compress_float(values, [tick_power, *coefficients.tolist()])


def mutate(rng: Generator, data: bytes, keep_size: bool = False) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        if not changed:
            break
        near_an_end = int(rng.integers(min(len(changed), 30)))
        at = int(
            rng.choice([rng.integers(len(changed)), near_an_end, len(changed) - 1 - near_an_end])
        )
        size = min(int(rng.choice([1, 2, 4, 8, 40])), len(changed) - at)
        match rng.integers(4 if keep_size else 7):
            case 0 | 1:
                changed[at] ^= 1 << rng.integers(8)
            case 2:
                changed[at : at + size] = rng.bytes(size)
            case 3:
                changed[at : at + size] = bytes([rng.choice([0, 0xFF, 0x7F, 0x80, 1])]) * size
            case 4:
                del changed[at:]
            case 5:
                del changed[at : at + size]
            case _:
                changed[at:at] = rng.bytes(size)
    return bytes(changed)
