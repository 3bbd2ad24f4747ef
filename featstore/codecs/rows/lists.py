"""Lists of words and their plans, without the kernel (spec/rows.md)."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from featstore.codecs.rice.bits import (
    BitWriter,
    check_wellformed,
    fields_at,
    gaps_between_ones,
    rice_parameter,
    unzigzag,
    zigzag,
)
from featstore.format.dtypes import DType, is_float
from featstore.format.layout import Array

Form = IntEnum("Form", "WORDS FLOAT16 BFLOAT16 FLOAT32 GRID WHOLE STEPS", start=0)
SHARED, OWN, SPARSE = range(3)
METHOD_SHIFT = 3
INT32: DType = np.dtype(np.int32)

_ZIGZAG, _PLAIN, _RANKED = range(3)
_ZERO, _CENTRED, _GIVEN = range(3)
_BY_RANK = np.array([0, 2, 1, 3, 5, 4, 7, 9, 11, 6, 13, 15, 8, 10, 12, 14])


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, size: int) -> bytes:
        check_wellformed(size <= len(self.rest))
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def number(self) -> int:
        value, byte = 0, 128
        for shift in range(0, 28, 7):
            if byte >= 128:
                value |= ((byte := self.integer(1)) & 127) << shift
        check_wellformed(byte < 128)
        return value


class Plan(NamedTuple):
    fold: int
    tail_bytes: int
    kept_bits: int
    base: int
    means: Array  # for each value
    ks: Array
    positions: Array  # of each value's low bits
    low_bytes: int


def read_plan(cursor: Cursor, count: int, may_have_columns: bool = False) -> Plan:
    first, second, mean = map(cursor.integer, (1, 1, 2))
    fold, tail_bytes, kind, k, kept = (
        first & 3,
        first >> 2 & 7,
        first >> 5 & 3,
        second & 15,
        second >> 4,
    )
    check_wellformed(fold < 3 and tail_bytes < 7 and kind < 3 and kept < 13)
    check_wellformed((kept > 0) == (fold == _RANKED))
    base = cursor.integer(8) if kind == _GIVEN else -kind << 15 + 8 * tail_bytes
    width, means, ks = count, np.full(count, mean), np.full(count, k)
    if first >= 128:
        width = cursor.integer(4)
        check_wellformed(may_have_columns and k <= 8 and 0 < width <= count and count % width == 0)
        means = mean + (np.frombuffer(cursor.take(width), np.uint8).astype(np.int64) << k)
        pairs = np.frombuffer(cursor.take((width + 1) // 2), np.uint8).astype(np.int64)
        ks = np.stack([pairs & 15, pairs >> 4], 1).reshape(-1)[:width]
    depth, line = count // width, (int(ks.sum()) + 7) // 8
    positions = (8 * line * np.arange(depth)[:, None] + np.cumsum(ks) - ks).reshape(-1)
    columns = np.tile(means, depth), np.tile(ks, depth)
    return Plan(fold, tail_bytes, kept, base % 2**64, *columns, positions, depth * line)


@lru_cache(16)
def shared_plan(parameters: bytes, count: int) -> Plan:
    plan = read_plan(cursor := Cursor(parameters), count, may_have_columns=True)
    check_wellformed(not cursor.rest)
    return plan


def _is_rotated(dtype: DType) -> bool:
    return is_float(dtype) and dtype.type.__name__ != "float8_e8m0fnu"  # which has no sign


def read_list(plan: Plan, cursor: Cursor, dtype: DType) -> Array:
    """It takes all that is left."""
    count, size = len(plan.ks), dtype.itemsize
    check_wellformed(plan.tail_bytes <= max(size - 2, 0))
    tails = np.frombuffer(cursor.take(count * plan.tail_bytes), np.uint8)
    codes = fields_at(cursor.take(plan.low_bytes), plan.positions, plan.ks)
    if cursor.rest:
        highs = gaps_between_ones(cursor.rest)
        check_wellformed(len(highs) == count and cursor.rest[-1])
        codes = (codes | (highs & 255) << plan.ks) & 65535
    if plan.fold == _ZIGZAG:
        codes = unzigzag(codes)
    elif plan.fold == _RANKED:
        ranks = codes >> plan.kept_bits
        codes += (
            unzigzag(np.where(ranks < 16, _BY_RANK[ranks & 15], ranks)) - ranks << plan.kept_bits
        )
    spread = np.zeros((count, 8), np.uint8)
    spread[:, : plan.tail_bytes] = tails.reshape(count, plan.tail_bytes)
    heads = (codes + plan.means & 65535).astype(np.uint64) << np.uint64(8 * plan.tail_bytes)
    words = (heads + spread.view(np.uint64)[:, 0] + np.uint64(plan.base)).astype(f"u{size}")
    if _is_rotated(dtype):
        words = words >> 1 | words << 8 * size - 1
    values: Array = words.view(dtype)
    return values


def pack_list(values: Array) -> bytes:
    """With a plan of its own in front."""
    size, count, base = values.itemsize, len(values), 0
    words, tail_bytes = values.view(f"u{size}"), max(size - 2, 0)
    if _is_rotated(values.dtype):
        words = words << 1 | words >> 8 * size - 1
    else:
        numbers = values if values.dtype.kind == "i" else words
        base, most = int(numbers.min()), int(numbers.max())
        tail_bytes = max((most - base).bit_length() - 9, 0) // 8
    kind = _GIVEN if base else _ZERO
    if -(2**15) <= base < 0 and most < 2**15 and size > 1:
        kind, base = _CENTRED, -(2**15)
    above = (words - words.dtype.type(base % 256**size)).astype(np.uint64)
    heads = (above >> np.uint64(8 * tail_bytes)).astype(np.int64)
    mean = int(heads.sum()) // count
    codes = zigzag((heads - mean).astype(np.int16).astype(np.int64))
    k = min(max(int(rice_parameter(codes.sum(), count)), int(codes.max()).bit_length() - 8), 15)
    low, high = BitWriter(), BitWriter()
    low.fields(codes, k)
    high.unary(codes >> k)
    plan = bytes([_ZIGZAG | tail_bytes << 2 | kind << 5, k]) + mean.to_bytes(2, "little")
    plan += (base % 2**64).to_bytes(8, "little") * (kind == _GIVEN)
    tails: bytes = above.view(np.uint8).reshape(count, 8)[:, :tail_bytes].tobytes()
    return plan + tails + low.padded() + high.padded() * bool((codes >> k).any())
