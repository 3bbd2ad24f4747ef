"""Single arrays and padded batches."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.decoding import decode_apart, restore_axes
from featstore.errors import TooLargeError, UsageError
from featstore.format.layout import FLOAT32, Array
from featstore.native import kernel
from featstore.reading.general import GeneralPart
from featstore.reading.native import NativePart
from featstore.reading.requests import Requests
from featstore.reading.threads import run_all
from featstore.storage.handles import HandleCache

Part = NativePart | GeneralPart


def read_arrays(requests: Requests, handles: HandleCache) -> list[Array]:
    """Each array on its own, with its axes as they were written. They may differ in every way."""
    try:
        part = NativePart(requests, handles)
        if len(part.lengths) == 1:
            frames = np.empty((part.lengths[0], *part.frame_shape), FLOAT32)
            part.decode(frames[None], 0.0)
            return [restore_axes(frames, part.time_axis)]
        if not part.lengths or part.time_axis or _is_mostly_padding(part.lengths):
            return decode_apart(GeneralPart(requests, handles).slices)
        rows = kernel.new_batch((len(part.lengths), max(part.lengths), *part.frame_shape), FLOAT32)
        part.decode(rows, 0.0)
        return [row[:length] for row, length in zip(rows, part.lengths, strict=True)]
    except MemoryError:
        raise _too_large(requests) from None


def read_padded(
    requests: Requests,
    handles: HandleCache,
    pad_value: Any = 0.0,
    out: Array | None = None,
    threads: int = 1,
    memory: Array | None = None,
) -> tuple[Array, Array]:
    """A batch with time on axis 1, and each array's length. It lies in `memory` if it fits."""
    count = len(requests.keys)
    threads = min(as_integer("threads", threads, 1), count)
    if count == 0:
        return np.empty((0, 0), FLOAT32) if out is None else out[:0], np.empty(0, np.int64)
    try:
        parts, spans = _fetch(requests, handles, threads)
        lengths = [length for part in parts for length in part.lengths]
        shape = (count, max(lengths), *_frame_shape(requests, parts, spans))
        dtype = np.result_type(*(dtype for part in parts for dtype in part.dtypes()))
        batch = _new_batch(shape, dtype, memory) if out is None else _checked(out, shape, dtype)
        padding = _as_padding(pad_value, batch.dtype)
        rows = (batch[start:stop] for start, stop in spans)
        run_all([partial(p.decode, row, padding) for p, row in zip(parts, rows, strict=True)])
    except MemoryError:
        raise _too_large(requests) from None
    return batch, np.array(lengths, np.int64)


def _is_mostly_padding(lengths: Sequence[int]) -> bool:
    return max(lengths) * len(lengths) > 4 * sum(lengths)


def _fetch(
    requests: Requests, handles: HandleCache, threads: int
) -> tuple[Sequence[Part], list[tuple[int, int]]]:
    """The parts of a batch, and the positions that each one spans."""
    count, part = len(requests.keys), NativePart(requests, handles, threads)
    if part.lengths:
        return [part], [(0, count)]
    spans = list(pairwise(count * i // threads for i in range(threads + 1)))
    return run_all([partial(GeneralPart, requests.part(*span), handles) for span in spans]), spans


def _frame_shape(
    requests: Requests, parts: Sequence[Part], spans: Sequence[tuple[int, int]]
) -> tuple[int, ...]:
    found: dict[tuple[int, ...], int] = {}
    for part, (start, _) in zip(parts, spans, strict=True):
        for shape, position in part.frame_shapes().items():
            found.setdefault(shape, start + position)
    (shape, position), *others = sorted(found.items(), key=lambda item: item[1])
    if others:
        raise UsageError(
            f"{requests.place(position)} has frames of shape {shape}, but "
            f"{requests.place(others[0][1])} has {others[0][0]}. The arrays of a batch may differ "
            "only in length: read these separately."
        )
    return shape


def _new_batch(shape: tuple[int, ...], dtype: np.dtype[Any], memory: Array | None) -> Array:
    if memory is None or math.prod(shape) * dtype.itemsize > memory.nbytes:
        return kernel.new_batch(shape, dtype)
    return np.ndarray(shape, dtype, memory)


def _checked(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
        raise UsageError("out must be a writable, C-contiguous NumPy array.")
    if (
        out.ndim < 2
        or (len(out), *out.shape[2:]) != (shape[0], *shape[2:])
        or out.shape[1] < shape[1]
    ):
        raise UsageError(
            f"out has shape {out.shape}; the batch needs {shape}, or longer on axis 1."
        )
    if out.dtype != dtype:
        raise UsageError(f"out has dtype {out.dtype}, and the batch needs {dtype}.")
    return out


def _as_padding(pad_value: Any, dtype: np.dtype[Any]) -> Array:
    try:
        with np.errstate(over="ignore", invalid="raise"):
            padding = np.array(pad_value, dtype)
        if (
            padding.ndim == 0
            and pad_value is not None
            and (dtype.kind in "fc" or padding == pad_value)
        ):
            return padding
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise UsageError(f"pad_value {pad_value!r} is not a value of the batch's dtype, {dtype}.")


def _too_large(requests: Requests) -> TooLargeError:
    return TooLargeError(
        f"{requests.place(0)}: the result does not fit in memory. Read a slice or a smaller "
        "batch; if the array should be small, run `featstore verify`."
    )
