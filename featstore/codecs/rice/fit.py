"""Chooses how a block predicts and codes its heads. native/rice/fit.cpp gives the reasons."""

import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.rice.bits import list_bits, rice_bits, rice_parameter, zigzag
from featstore.codecs.rice.block import ABOVE, MAX_WIDTH, RUNS, Block, Fold, Order
from featstore.format.layout import Array

_PLAIN_WIDTH, _MAX_SERIAL_WIDTH = 128, 4096
_WEIGHT_SAMPLES, _RANK_SAMPLES = 512, 8192


class Content(Enum):
    TICKS = 0
    INTEGERS = 1
    FLOATS = 2


class Fitted(NamedTuple):
    block: Block
    codes: Array
    bits: int
    has_high_stream: bool = True


def samples_of(values: Array, count: int) -> Array:
    stride = -(-len(values) // count) | 1
    while math.gcd(stride, len(values)) > 1:  # or they would stay in some of the columns
        stride += 2
    return values[::stride]


def sample_median(values: Array) -> int:
    samples = np.sort(samples_of(values, 63))
    return int(samples[len(samples) // 2])


class Fitter:
    def __init__(
        self, heads: Array, shape: tuple[int, ...], content: Content, fraction_bits: int = 0
    ) -> None:
        self._heads, self._shape, self._content, self._kept = heads, shape, content, fraction_bits
        self._mean = (int(heads.sum()) + len(heads) // 2) // len(heads)
        self._best: Fitted | None = None

    def best(self) -> Fitted:
        count, frames = len(self._heads), self._shape[0]
        frame, plain_width = count // frames, min(count, _PLAIN_WIDTH)
        has_columns = 16 <= frame <= MAX_WIDTH and frames >= 4
        if self._content == Content.FLOATS:
            if has_columns:
                self._try_ranked(self._with_column_means(Order.ROWS, frame))
            self._try_ranked(self._with_one_mean(Order.ROWS, plain_width, self._mean))
        else:
            if has_columns:
                self._try(self._weighted(self._with_column_means(Order.ROWS, frame)))
            if not has_columns or frames < 64:
                self._try(self._with_one_mean(Order.ROWS, plain_width, self._mean))
        if self._content == Content.INTEGERS:
            plain = self._with_one_mean(Order.ROWS, plain_width, 0)
            plain.fold = Fold.PLAIN
            self._try(plain)
        line = next((size for size in self._shape[:0:-1] if size > 1), 1)
        if 1 < line <= MAX_WIDTH and count // line >= RUNS:
            self._try(self._weighted(self._with_column_means(Order.RUNS, line)))
        elif count >= 8 * RUNS:
            width = min(-(-count // RUNS), _MAX_SERIAL_WIDTH)
            self._try(self._weighted(self._with_one_mean(Order.RUNS, width, self._mean)))
        assert self._best
        return self._best

    def _with_one_mean(self, order: Order, width: int, mean: int) -> Block:
        return Block(len(self._heads), order, width, np.full(width, mean))

    def _with_column_means(self, order: Order, width: int) -> Block:
        table = self._heads.reshape(-1, width)
        rows, sums, shift = len(table), table.sum(0), 0
        spread = sample_median(np.abs(table - sums // rows).reshape(-1))
        while shift < 12 and rows << 2 * (shift + 1) <= 16 * spread**2:
            shift += 1
        if self._content == Content.FLOATS and order == Order.ROWS:
            shift = self._kept - 2
        means = np.minimum((sums + (rows << shift) // 2) // (rows << shift), 65535 >> shift)
        return Block(table.size, order, width, means, shift)

    def _weighted(self, block: Block) -> Block:
        values, width = block.centred(self._heads).reshape(-1)[: block.count], block.width
        at = samples_of(np.arange(width, block.count), _WEIGHT_SAMPLES)
        if block.order == Order.ROWS:
            limit = 1 + 8 * sample_median(np.abs(values))
            block.weights[ABOVE] = _solve(np.clip([values[at - width], values[at]], -limit, limit))[
                0
            ]
            return block
        has_left, has_right = at % width > 0, at % width < width - 1
        above, left = values[at - width], values[at - 1] * has_left
        corners = values[at - width - 1] * has_left, values[at - width + 1] * has_right
        block.weights = _solve(np.array([above, left, *corners, values[at]]))
        block.weights += _solve(np.array([left, values[at]]))
        return block

    def _try(self, block: Block) -> None:
        codes = block.codes(self._heads)
        sums, unions, count = codes.sum(0), np.bitwise_or.reduce(codes), block.code_count
        total, length = int(sums.sum()), int(np.bitwise_or.reduce(unions)).bit_length()
        k = int(_k_for(total, count, length))
        ks, bits, has_high = np.full(block.width, k), int(rice_bits(total, count, k)), True
        if length < 16 and count * length <= bits:
            ks, bits, has_high = np.full(block.width, length), count * length, False
        each = _k_for(sums, block.rows, np.frexp(unions)[1])
        if (apart := int(rice_bits(sums, block.rows, each).sum()) + list_bits(each)) < bits:
            ks, bits, has_high = each, apart, True
        block.ks, has_runs = ks, block.order == Order.RUNS
        bits += list_bits(block.means) + 32 * has_runs
        if self._is_better(bits + bits // 256 * has_runs):
            self._best = Fitted(block, codes, bits, has_high)

    def _try_ranked(self, block: Block) -> None:
        kept = block.kept_bits = self._kept
        block.means = (block.means << block.mean_shift) >> (kept - 2)
        block.fold, block.mean_shift = Fold.RANKED, kept - 2
        samples = samples_of(block.centred(self._heads).reshape(-1)[: block.count], _RANK_SAMPLES)
        quarters, options = np.clip(samples >> (kept - 2), -512, 511), []
        for phase in range(4):
            counts = np.bincount(zigzag((quarters - phase) >> 2), minlength=16)
            ranks = np.argsort(-counts[:16], kind="stable")
            counts[:16] = counts[ranks]
            for extra in range(min(4, 16 - kept)):
                bits = int(counts @ (1 + extra + (np.arange(len(counts)) >> extra)))
                options.append((bits, phase, kept + extra, ranks))
        least, phase, k, block.ranks = min(options, key=lambda option: option[0])
        block.means = (block.means + phase) & 65535 >> block.mean_shift
        codes = block.codes(self._heads)
        needed = max(k, int(codes.max()).bit_length() - 8)
        block.ks = np.full(block.width, needed)
        bits = block.count * (kept + needed - k) + least * block.count // len(samples)
        if self._is_better(bits := bits + list_bits(block.means) + 68):
            self._best = Fitted(block, codes, bits)

    def _is_better(self, bits: int) -> bool:
        return self._best is None or bits < self._best.bits


def _k_for(total: Any, count: int, length: Any) -> Any:
    return np.minimum(np.maximum(rice_parameter(total, count), length - 8), 15).astype(np.int64)


def _solve(samples: Array) -> list[int]:
    """The weights that best give the last row of samples from the others."""
    rows = (samples[:-1] @ samples.T).astype(np.float64).tolist()
    count = len(rows)
    for i in range(count):
        rows[i][i] += rows[i][i] / 4096 + 1
    for i in range(count):
        for below in rows[i + 1 :]:
            factor = below[i] / rows[i][i]
            for j in range(i, count + 1):
                below[j] -= factor * rows[i][j]
    weights = [0.0] * count
    for i in reversed(range(count)):
        rest = rows[i][count]
        for j in range(i + 1, count):
            rest -= rows[i][j] * weights[j]
        weights[i] = min(max(rest / rows[i][i], -1.0), 1.0)
    return [math.floor(weight * 127 + 0.5) for weight in weights]
