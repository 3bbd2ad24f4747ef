"""Decodes a packed row without the kernel, as native/rows/decode.cpp does."""

import math

import numpy as np

from featstore.codecs.rice.bits import check_wellformed
from featstore.codecs.rice.rounded import LEAST_STEP, MOST_STEP, step_of
from featstore.codecs.rows.lists import (
    INT32,
    METHOD_SHIFT,
    SHARED,
    SPARSE,
    Cursor,
    Form,
    read_list,
    read_plan,
    shared_plan,
)
from featstore.format.dtypes import DType
from featstore.format.layout import Array, Layout

# A bfloat16 is read as any other 16-bit float, which spares loading `ml_dtypes`.
_WORDS_BY_FORM = {Form.FLOAT16: "f2", Form.BFLOAT16: "f2", Form.FLOAT32: "f4"}


def decode_row(layout: Layout, parameters: bytes, content: bytes) -> Array:
    """The values, flat. Raises CorruptError."""
    dtype, size = layout.dtype, layout.nbytes
    check_wellformed(len(content) <= size)
    if len(content) in (0, size) or (math.prod(layout.shape) == 1 and dtype.kind in "biu"):
        is_negative = dtype.kind == "i" and content[-1:] >= b"\x80"
        return np.frombuffer(content.ljust(size, b"\xff" if is_negative else b"\0"), dtype)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    with np.errstate(over="ignore", invalid="ignore"):
        return _decode(layout, part, parameters, Cursor(content)).view(dtype)


def _decode(layout: Layout, dtype: DType, parameters: bytes, cursor: Cursor) -> Array:
    count = layout.nbytes // dtype.itemsize
    method, number = divmod(cursor.integer(1), 1 << METHOD_SHIFT)
    check_wellformed(method <= SPARSE and number <= Form.STEPS)
    form = Form(number)
    check_wellformed(form == Form.WORDS or dtype in (np.float32, np.float64))
    steps = _take_steps(layout, form, cursor)
    places = np.arange(count)
    if method == SPARSE:
        check_wellformed(0 < (kept := cursor.number()) <= count)
        places = np.cumsum(_take_sized_list(cursor, kept).view(np.uint32).astype(np.int64) + 1) - 1
        check_wellformed(places[-1] < count)
    plan = shared_plan(parameters, count) if method == SHARED else read_plan(cursor, len(places))
    words = dtype if form == Form.WORDS else np.dtype(_WORDS_BY_FORM.get(form, INT32))
    values = read_list(plan, cursor, words)
    if form == Form.BFLOAT16:
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif form >= Form.GRID:
        values = values.astype(np.float32) * steps[places // (count // len(steps))]
    row = np.zeros(count, dtype)
    row[places] = values
    return row


def _take_steps(layout: Layout, form: Form, cursor: Cursor) -> Array:
    if form != Form.STEPS:
        return np.array([2.0 ** (layout.tick_power if form == Form.GRID else 0)], np.float32)
    frames = layout.shape[0] if len(layout.shape) > 1 else 1
    codes = _take_sized_list(cursor, frames) if frames > 1 else np.array([cursor.integer(2)])
    check_wellformed(codes.min() >= LEAST_STEP and codes.max() <= MOST_STEP)
    return step_of(codes)


def _take_sized_list(cursor: Cursor, count: int) -> Array:
    inner = Cursor(cursor.take(cursor.number()))
    return read_list(read_plan(inner, count), inner, INT32)
