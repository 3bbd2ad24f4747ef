"""The codecs that encode one chunk of a record, and their table. native/codecs.h has the same."""

import numpy as np

from featstore.codecs.lilcom import LILCOM, as_float32
from featstore.format import limits, zstd
from featstore.format.dtypes import FLOAT32, code_of
from featstore.format.layout import Array, Codec, FindCodec, Layout
from featstore.native import kernel
from featstore.native.kernel import for_kernel

ZSTD_BYTE, LILCOM_BYTE = 0x28, 0x4C  # A chunk's first byte says which method made it.
_LEAST_VECTOR_WIDTH = 64
_PARAMETER_BYTES = 5  # that a record saves if it is one zstd chunk
# How many of a float's top 16 bits (or of all its 8) are not part of the exponent.
_FRACTION_BITS = {
    "float64": 5,
    "float32": 8,
    "float16": 11,
    "bfloat16": 8,
    "float8_e4m3fn": 4,
    "float8_e4m3fnuz": 4,
    "float8_e5m2": 3,
    "float8_e5m2fnuz": 3,
}


def _holds_anything(layout: Layout) -> bool:
    return True


def _encode_planes(values: Array, layout: Layout) -> bytes:
    """Compresses the first byte of every value, then the second, and so on."""
    flat = np.ascontiguousarray(values, layout.dtype).reshape(-1)
    return zstd.compress(flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes())


ZSTD_PLANES = Codec(2, "lossless", False, _holds_anything, _encode_planes)


def _encode_grid(values: Array, layout: Layout) -> bytes | None:
    values = as_float32(values, layout.tick_power)
    return kernel.native.encode_grid(values, values.shape, layout.tick_power)


def error_with_margin(layout: Layout) -> float:
    """Returns the error to aim for, which is a little under the layout's.

    The margin allows for narrowing to float32, for the float32 in the locator, and for checks that
    are made in float32.
    """
    return layout.relative_error * (1 - 2**-16) - 2**-23


def _encode_relative(values: Array, layout: Layout) -> bytes | None:
    # The kernel takes 16-bit floats as they are, so that the bound holds after a cast back to them.
    narrow: Array | None
    if values.itemsize <= 4:
        narrow = for_kernel(values, None if values.itemsize == 2 else FLOAT32)
    elif (narrow := _narrowed(values, layout)) is None:
        return None
    error, chunk = error_with_margin(layout), None
    if error > 0:
        source = narrow, narrow.shape, code_of(narrow.dtype)
        chunk = kernel.native.encode_relative(*source, error, layout.codec == VECTORS)
    if chunk is None and np.isfinite(narrow).all() and (error > 0 or values.itemsize <= 4):
        # No step is fine enough, or none is a normal float32.
        return _encode_exact(narrow.astype(FLOAT32, copy=False), layout)
    return chunk


def bounded_parts(values: Array, layout: Layout) -> Array:
    """Returns a matrix with a row for each vector, frame or 1-D chunk: each part that has a bound.

    `values` are whole chunks, with time first.
    """
    if layout.codec == VECTORS:
        return values.reshape(-1, values.shape[-1])
    if values.ndim > 1:
        return values.reshape(len(values), -1)
    width = min(layout.chunk_frames, len(values))
    padded = np.pad(values, (0, -len(values) % width)) if len(values) % width else values
    return padded.reshape(-1, width)


def _narrowed(values: Array, layout: Layout) -> Array | None:
    """Returns float32 values, or None if a part that has a bound is too large or small for that."""
    with np.errstate(over="ignore"):
        narrow = for_kernel(values, FLOAT32)
    largest = np.abs(bounded_parts(values, layout)).max(1)
    fits = np.isfinite(narrow).all() and ((largest == 0) | (largest > 2.0**-100)).all()
    return narrow if fits else None


def _encode_exact(values: Array, layout: Layout) -> bytes | None:
    """Returns a Rice chunk, or a zstd chunk where that is smaller.

    zstd takes several times as long, so it runs only if a sample says that it may win.
    """
    dtype = layout.dtype
    if dtype.kind == "c":
        return _encode_planes(values, layout)
    values = for_kernel(values, dtype)
    source = values, values.shape, dtype.itemsize
    rice = kernel.native.encode_exact(
        *source, dtype.kind == "i", _FRACTION_BITS.get(dtype.type.__name__, 0)
    )
    if kernel.native.estimate_zstd(*source) >= len(rice) + _PARAMETER_BYTES:
        return rice
    planes = _encode_planes(values, layout)
    return rice if len(rice) + _PARAMETER_BYTES <= len(planes) else planes


def _has_frames(layout: Layout) -> bool:
    return bool(layout.shape) and 0 not in layout.shape


def _has_floats(layout: Layout) -> bool:
    return _has_frames(layout) and layout.dtype == FLOAT32


def _has_step(layout: Layout) -> bool:
    return _has_floats(layout) and abs(layout.tick_power) <= limits.MAX_TICK_POWER


def has_vectors(shape: tuple[int, ...], time_axis: int) -> bool:
    """Returns whether a relative error bounds each vector on the last axis, and not each frame."""
    return len(shape) >= 3 and time_axis != len(shape) - 1 and shape[-1] >= _LEAST_VECTOR_WIDTH


def _has_float_vectors(layout: Layout) -> bool:
    return _has_floats(layout) and has_vectors(layout.shape, layout.time_axis)


GRID = Codec(3, "grid", True, _has_step, _encode_grid, parameters=2)
RELATIVE = Codec(4, "grid", False, _has_floats, _encode_relative, parameters=3)
LOSSLESS = Codec(5, "lossless", False, _has_frames, _encode_exact, parameters=2)
# 6 is the number in a pack's locator.
VECTORS = Codec(7, "grid", False, _has_float_vectors, _encode_relative, parameters=3)

_CODECS = LILCOM, ZSTD_PLANES, GRID, RELATIVE, LOSSLESS, VECTORS
find_codec: FindCodec = {codec.number: codec for codec in _CODECS}.get
