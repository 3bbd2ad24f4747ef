"""The kernel's work, done by the `lilcom` package: the same bytes and values, more slowly."""

from functools import cache

import numpy as np

from featstore.format.layout import Arithmetic, Array

# Shape (4, 4), coefficients (255, 177). Its last value tells the two arithmetics apart.
_PROBE = bytes.fromhex("4c0066e2c408f98f9058083572af52983ebc480aee3ea7aac300")
_LAST_IF_FUSED = -0.7325806617736816


def encode(values: Array, tick_power: int) -> bytes | None:
    import lilcom_extension  # only here, since the kernel's users need not wait for it to load

    with np.errstate(over="ignore", invalid="ignore"):
        ticks = np.rint(values * np.float32(2.0**-tick_power))
    if not np.abs(ticks).max() < 2**23:
        return None
    axis = _choose_predictor(ticks.astype(np.int32))
    coefficients = [256 * (candidate == axis) for candidate in range(values.ndim)]
    ticks *= np.float32(2.0**tick_power)
    return bytes(lilcom_extension.compress_float(ticks, [tick_power, *coefficients]))


def decode(chunk: bytes, shape: tuple[int, ...]) -> Array | None:
    """The chunk's values, or None if it is malformed. `shape` is the one in its header."""
    import lilcom_extension

    values = np.empty(shape, np.float32)
    try:
        status = lilcom_extension.decompress_float(chunk, values)
    except ValueError:
        return None
    return values if status == 0 else None


@cache
def arithmetic() -> Arithmetic:
    """The arithmetic of the `lilcom` package on this machine."""
    values = decode(_PROBE, (4, 4))
    assert values is not None
    return Arithmetic.FUSED if values[-1, -1] == _LAST_IF_FUSED else Arithmetic.SEPARATE


def _choose_predictor(ticks: Array) -> int:
    """The axis with the least cost, or -1. Ties go to no predictor, then to the earlier axis."""
    costs = [_cost(ticks)]
    costs += [_cost(np.diff(ticks, axis=axis, prepend=np.int32(0))) for axis in range(ticks.ndim)]
    return costs.index(min(costs)) - 1


def _cost(codes: Array) -> int:
    """The sum of the codes' widths, with each raising only its three nearest neighbours a side."""
    unsigned = ((codes << 1) ^ (codes >> 31)).reshape(-1)
    widths = np.frexp(unsigned.astype(np.float64))[1].astype(np.int8)
    for distance in (1, 2):
        lowered = widths - np.int8(distance)
        np.maximum(widths[distance:], lowered[:-distance], out=widths[distance:])
        np.maximum(widths[:-distance], lowered[distance:], out=widths[:-distance])
    return int(widths.sum(dtype=np.int64))
