"""A block: a chunk's 16-bit heads, predicted and Rice-coded. Arrays here are int64."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from featstore.codecs.rice.bits import (
    BitReader,
    BitWriter,
    check_wellformed,
    fields_at,
    gaps_between_ones,
    unzigzag,
    zigzag,
)
from featstore.format.layout import Array

RUNS = 16
MAX_WIDTH = 2**18
ABOVE, LEFT, ABOVE_LEFT, ABOVE_RIGHT, FIRST_LEFT = range(5)


class Order(IntEnum):
    NONE = 0
    ROWS = 1
    RUNS = 2


class Fold(IntEnum):
    ZIGZAG = 0
    PLAIN = 1
    RANKED = 2


def as_signed(values: Any) -> Any:
    """Modulo 2**16."""
    return (values + 32768 & 65535) - 32768


@dataclass
class Block:
    count: int
    order: int
    width: int
    means: Array  # for each column, before `mean_shift`
    mean_shift: int = 0
    ks: Array = field(default_factory=lambda: np.empty(0, np.int64))
    fold: int = Fold.ZIGZAG
    kept_bits: int = 0
    ranks: Array = field(default_factory=lambda: np.arange(16))
    weights: list[int] = field(default_factory=lambda: [0] * 5)

    @property
    def rows(self) -> int:
        return -(-self.count // self.width)

    @property
    def code_count(self) -> int:
        return self.rows * self.width if self.order == Order.RUNS else self.count

    @classmethod
    def read_header(cls, reader: BitReader, count: int) -> "Block | None":
        if (order := reader.take(2)) == Order.NONE:
            return None
        check_wellformed(order <= Order.RUNS)
        block = cls(count, order, 1 + reader.number(min(count, MAX_WIDTH) - 1), np.empty(0))
        block.fold = reader.take(2) if order == Order.ROWS else Fold.ZIGZAG
        check_wellformed(block.fold <= Fold.RANKED)
        if block.fold == Fold.RANKED:
            block.kept_bits = reader.take(4)
            check_wellformed(1 <= block.kept_bits <= 12)
            block.ranks = np.array([reader.take(4) for _ in range(16)])
        for number in range(1 if order == Order.ROWS else 5):
            block.weights[number] = (reader.take(8) ^ 128) - 128
        block.mean_shift = reader.take(4)
        block.means = reader.list(block.width, 0, 65535 >> block.mean_shift)
        block.ks = reader.list(block.width, 0, 15)
        return block

    def write_header(self, writer: BitWriter) -> None:
        writer.put(self.order, 2)
        writer.number(self.width - 1)
        if self.order == Order.ROWS:
            writer.put(self.fold, 2)
        if self.fold == Fold.RANKED:
            writer.fields(np.array([self.kept_bits, *self.ranks]), 4)
        writer.fields(np.array(self.weights[: 1 if self.order == Order.ROWS else 5]) & 255, 8)
        writer.put(self.mean_shift, 4)
        writer.list(self.means)
        writer.list(self.ks)

    def read_heads(self, reader: BitReader) -> Array:
        """From the two streams, which take the rest of the chunk."""
        row_bits, (full_rows, rest) = int(self.ks.sum()), divmod(self.count, self.width)
        bits = full_rows * (row_bits + -row_bits % 8) + int(self.ks[:rest].sum())
        low = reader.take_bytes(
            ((self.rows * row_bits if self.order == Order.RUNS else bits) + 7) // 8
        )
        high = reader.take_bytes()
        highs = gaps_between_ones(high) & 255 if high else np.zeros(self.code_count, np.int64)
        check_wellformed(len(highs) == self.code_count and high[-1:] != b"\0")
        places, ks, sizes = self._stream_order()
        codes = np.zeros(self.rows * self.width, np.int64)
        codes[places] = (highs << ks | fields_at(low, np.cumsum(sizes) - sizes, ks)) & 65535
        centred = self._unpredicted(self._unfolded(codes).reshape(self.rows, self.width))
        heads: Array = (centred + (self.means << self.mean_shift)).reshape(-1)[: self.count] & 65535
        return heads

    def streams(self, codes: Array, has_high: bool) -> bytes:
        places, ks, sizes = self._stream_order()
        codes, low, high = codes.reshape(-1)[places], BitWriter(), BitWriter()
        low.fields(codes & ((1 << ks) - 1), sizes)
        high.unary(codes >> ks)
        return low.padded() + (high.padded() if has_high else b"")

    def centred(self, heads: Array) -> Array:
        """In rows, the last of which zeros fill."""
        means = np.resize(self.means << self.mean_shift, self.count)
        spare = self.rows * self.width - self.count
        return np.pad(as_signed(heads - means), (0, spare)).reshape(self.rows, self.width)

    def codes(self, heads: Array) -> Array:
        centred = self.centred(heads)
        above, left = (
            np.pad(centred, ((1, 0), (0, 0)))[:-1],
            np.pad(centred, ((0, 0), (1, 0)))[:, :-1],
        )
        guess = self._from_above(above) + self._weighted(left, LEFT)
        if self.order == Order.RUNS:
            firsts = self._run_starts()[: self.rows]
            guess[firsts] = self._weighted(left[firsts], FIRST_LEFT)
        codes: Array = as_signed(centred - guess)
        if self.fold == Fold.RANKED:
            top = codes >> self.kept_bits
            codes = codes + (
                (self._mapped(zigzag(top), np.argsort(self.ranks)) - top) << self.kept_bits
            )
        return (zigzag(codes) if self.fold == Fold.ZIGZAG else codes) & 65535

    def _run_starts(self) -> Array:
        runs = np.arange(RUNS)
        starts: Array = runs * (self.rows // RUNS) + np.minimum(runs, self.rows % RUNS)
        return starts

    def _stream_order(self) -> tuple[Array, Array, Array]:
        """For each code in the streams: its place, its k, and its low bits with any padding."""
        width = self.width
        if self.order == Order.ROWS:
            ks = np.resize(self.ks, self.count)
            sizes = ks.copy()
            sizes[width - 1 :: width] += -int(self.ks.sum()) % 8
            return np.arange(self.count), ks, sizes
        rounds, rest = divmod(self.rows, RUNS)
        firsts = self._run_starts() * width
        full = np.arange(rounds * width)[:, None] + firsts
        last = rounds * width + np.arange(width)[:, None] + firsts[:rest]
        places = np.concatenate([full.reshape(-1), last.reshape(-1)])
        return places, self.ks[places % width], self.ks[places % width]

    def _unfolded(self, codes: Array) -> Array:
        if self.fold == Fold.RANKED:
            rank = codes >> self.kept_bits
            codes = codes + ((unzigzag(self._mapped(rank, self.ranks)) - rank) << self.kept_bits)
        residuals: Array = as_signed(unzigzag(codes) if self.fold == Fold.ZIGZAG else codes)
        return residuals

    def _unpredicted(self, values: Array) -> Array:
        """In place."""
        if self.order == Order.ROWS:
            for row in range(1, self.rows if self.weights[ABOVE] else 0):
                values[row] = as_signed(values[row] + self._weighted(values[row - 1], ABOVE))
            return values
        for done in range(0, self.rows, RUNS):
            rows = self._run_starts()[: self.rows - done] + done // RUNS
            columns = (values[rows] + (self._from_above(values[rows - 1]) if done else 0)).T.copy()
            weight = as_signed(self.weights[LEFT if done else FIRST_LEFT] * 258)
            left = np.zeros(len(rows), np.int64)
            for column in columns:
                left = column[...] = (
                    (column + ((left * weight + 16384) >> 15)).astype(np.int16).astype(np.int64)
                )
            values[rows] = columns.T
        return values

    def _from_above(self, above: Array) -> Array:
        guess = self._weighted(above, ABOVE)
        guess[:, 1:] += self._weighted(above[:, :-1], ABOVE_LEFT)
        guess[:, :-1] += self._weighted(above[:, 1:], ABOVE_RIGHT)
        return guess

    def _weighted(self, values: Array, neighbour: int) -> Array:
        weighted: Array = (values * as_signed(self.weights[neighbour] * 258) + 16384) >> 15
        return weighted

    @staticmethod
    def _mapped(codes: Array, table: Array) -> Array:
        return np.where(codes < 16, table[codes & 15], codes)
