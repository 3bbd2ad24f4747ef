"""Random arrays of the kinds that people store, and of those that strain a codec."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from featstore.format.dtypes import ML_DTYPE_NAMES, NUMPY_DTYPES, DType, dtype_of, is_float
from featstore.format.layout import Array

Shape = tuple[int, ...]
DTYPES = [dtype_of(code + 1) for code in range(len(NUMPY_DTYPES) + len(ML_DTYPE_NAMES))]
_WIDTHS = (1, 2, 3, 7, 8, 9, 13, 15, 16, 17, 31, 33, 40, 80, 129, 257, 1000)


def random_shape(rng: Generator, most: int) -> Shape:
    """Time first, with about `most` values at most."""
    rank = int(rng.choice([1, 2, 2, 2, 2, 3, 3, 4, 15, 16, 32]))
    frame = [1] * (rank - 1)
    for axis in rng.permutation(rank - 1)[:4]:
        size = int(rng.choice(_WIDTHS) if rank == 2 else rng.integers(1, 20))
        frame[axis] = min(size, max(most // math.prod(frame), 1))
    longest = max(most // math.prod(frame), 1)
    return (int(rng.integers(min(longest, rng.choice([3, 40, longest, longest])))) + 1, *frame)


def _smoothed(values: Array, axis: int, weight: float) -> Array:
    for power in range(6):
        lines, by = np.moveaxis(values, axis, 0), 2**power
        lines[by:] += weight**by * lines[:-by]
    return values


def _spectra(rng: Generator, shape: Shape) -> Array:
    return _smoothed(_smoothed(rng.normal(size=shape), 0, 0.9), -1, 0.7) - 8


def _cepstra(rng: Generator, shape: Shape) -> Array:
    scales = 30 / np.arange(1, shape[-1] + 1) if len(shape) > 1 else 30
    return (_smoothed(rng.normal(size=shape), 0, 0.8) + rng.normal(size=shape[1:])) * scales


def _latents(rng: Generator, shape: Shape) -> Array:
    values = rng.normal(size=shape)
    for axis in range(len(shape))[-2:]:
        _smoothed(values, axis, 0.6)
    return values + rng.normal(size=(shape[0],) + (1,) * (len(shape) - 1))


def _hidden_states(rng: Generator, shape: Shape) -> Array:
    values = (rng.normal(size=shape) + rng.normal(size=shape[1:])) * rng.lognormal(size=shape[1:])
    values[0] *= 300
    return values


def _sparse(rng: Generator, shape: Shape) -> Array:
    return rng.exponential(3, shape) * (rng.random(shape) < rng.choice([0.002, 0.02, 0.2, 0.6]))


def _one_hot(rng: Generator, shape: Shape) -> Array:
    values = np.zeros((shape[0], math.prod(shape[1:])))
    values[np.arange(shape[0]), rng.integers(values.shape[1], size=shape[0])] = 1
    return values.reshape(shape)


def _ramp(rng: Generator, shape: Shape) -> Array:
    slopes = rng.choice([0, 1 / 32, 0.01, 1, -7.3], len(shape))
    return sum(slope * at for slope, at in zip(slopes, np.indices(shape, sparse=True), strict=True))


def _outliers(rng: Generator, shape: Shape) -> Array:
    is_far = rng.random(shape) < rng.choice([0.0005, 0.01, 0.2])
    return np.where(is_far, rng.normal(size=shape) * rng.choice([50, 3e4]), _spectra(rng, shape))


def _silences(rng: Generator, shape: Shape) -> Array:
    values = _spectra(rng, shape)
    for start in rng.integers(shape[0], size=3):
        values[start : start + rng.integers(shape[0] // 2 + 1)] = rng.choice([0, -23.03])
    return values


KINDS: dict[str, Callable[[Generator, Shape], Array]] = {
    "spectra": _spectra,
    "cepstra": _cepstra,
    "latents": _latents,
    "hidden states": _hidden_states,
    "sparse": _sparse,
    "one-hot": _one_hot,
    "ramp": _ramp,
    "constant": lambda rng, shape: np.full(shape, rng.choice([0, -23.03, 1e5])),
    "repeated frame": lambda rng, shape: np.broadcast_to(rng.normal(size=shape[1:]), shape).copy(),
    "outliers": _outliers,
    "silences": _silences,
    "noise": lambda rng, shape: rng.normal(size=shape) * 2.0 ** rng.integers(-8, 16),
    "whole range": lambda rng, shape: rng.uniform(-(2**18), 2**18, shape),
}


def random_floats(rng: Generator, shape: Shape, kind: str | None = None) -> Array:
    """As float64, within what a step of 2**-5 can hold."""
    values = KINDS[kind or rng.choice(list(KINDS))](rng, shape)
    return np.clip(values, 2**-5 - 2**18, 2**18 - 2**-5)


def random_array(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """With some or all of its bits random at times, and so with every kind of NaN."""
    values = random_floats(rng, shape)
    if dtype.kind == "b":
        return values > np.median(values)
    with np.errstate(all="ignore"):
        if is_float(dtype) or dtype.kind == "c":
            array = values.astype(dtype)
        else:
            offset = rng.choice(np.array([0, 0, -100, 2**31, 2**63 - 1]))
            array = (
                np.rint(values * 2.0 ** rng.choice([0, 5, 13, 30])).astype(int) + offset
            ).astype(dtype)
    noise = np.frombuffer(rng.bytes(array.nbytes), dtype).reshape(shape)
    is_noise = rng.random(shape) < rng.choice([0, 0, 0, 0.01, 1])
    array[is_noise] = noise[is_noise]
    return array


def edges_of(rng: Generator, dtype: DType) -> Array:
    """Where a cast can go wrong: every pattern of up to 16 bits, and the ties among those of 32."""
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    # Each top half, with the bottom halves around the ties of bfloat16 and of float16.
    bottoms = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF]
    bottoms += [0xF000, 0xFFFF, 0x40, 0xC0, int(rng.integers(2**16))]
    words = np.arange(2**16)[:, None] << 16 | bottoms
    return words.astype(np.uint32).reshape(-1).view(dtype)
