"""Bit streams, numbers and lists, as in native/rice/bits.h and lists.cpp."""

from typing import Any

import numpy as np

from featstore.errors import CorruptError
from featstore.format.layout import Array

_ABOVE_BASE, _AROUND_BASE, _FROM_PREVIOUS = _KINDS = range(3)


def zigzag(values: Any) -> Any:
    return values << 1 ^ values >> 63


def unzigzag(codes: Any) -> Any:
    return codes >> 1 ^ -(codes & 1)


def rice_parameter(total: Any, count: int) -> Any:
    """For `count` codes with this sum, or for each of many such sums."""
    return np.searchsorted(count << np.arange(1, 34), total + count // 2)


def rice_bits(total: Any, count: int, k: Any) -> Any:
    return count * (k + 1) + np.maximum((total + count // 2) >> k, count // 2) - count // 2


def check_wellformed(condition: Any) -> None:
    if not condition:
        raise CorruptError("a Rice chunk is malformed.")


def fields_at(data: bytes, positions: Array, sizes: Any) -> Array:
    """Numbers of up to 32 bits, which start at these bits."""
    words: Array = np.ndarray(len(data) + 1, "<i8", data + bytes(8), strides=(1,))
    found: Array = words[positions >> 3] >> (positions & 7) & ((1 << sizes) - 1)
    return found


def gaps_between_ones(data: bytes, skipped: int = 0) -> Array:
    bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[skipped:]
    return np.diff(np.flatnonzero(bits), prepend=-1) - 1


class BitReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    @property
    def left(self) -> int:
        return 8 * len(self._data) - self._position

    def take(self, size: int) -> int:
        value = self._peek() & ((1 << size) - 1)
        self._skip(size)
        return value

    def number(self, most: int) -> int:
        bits = self._peek() | 1 << 32
        zeros = (bits & -bits).bit_length() - 1
        self._skip(zeros + 1)
        value = (1 << zeros | self.take(zeros)) - 1
        check_wellformed(zeros < 32 and value <= most)
        return value

    def signed(self) -> int:
        return int(unzigzag(self.number(2**32)))

    def take_bytes(self, size: int | None = None) -> bytes:
        """From the next byte boundary on. By default, all the rest."""
        self._skip(-self._position % 8)
        start = self._position // 8
        self._skip(self.left if size is None else 8 * size)
        return self._data[start : self._position // 8]

    def list(self, count: int, least: int, most: int) -> Array:
        if count == 0:
            return np.empty(0, np.int64)
        base, mode = self.signed(), self.number(len(_KINDS) * 31)
        if mode == 0:
            values = np.full(count, base)
        else:
            k, kind = divmod(mode - 1, len(_KINDS))
            codes = self._codes(count, k)
            values = codes if kind == _ABOVE_BASE else unzigzag(codes)
            values = base + (np.cumsum(values) if kind == _FROM_PREVIOUS else values)
        check_wellformed(least <= values.min() and values.max() <= most)
        return values

    def _codes(self, count: int, k: int) -> Array:
        start, first = divmod(self._position, 8)
        check_wellformed(count * (k + 1) <= self.left)
        self._skip(count * k)
        lows = fields_at(
            self._data[start : self._position // 8 + 1], first + k * np.arange(count), k
        )
        (start, first), size = divmod(self._position, 8), count // 2 + 8
        while len(highs := gaps_between_ones(self._data[start : start + size], first)) < count:
            check_wellformed(start + size < len(self._data))
            size *= 2
        self._skip(int(highs[:count].sum()) + count)
        check_wellformed(highs[:count].max() < 1 << (32 - k))
        codes: Array = highs[:count] << k | lows
        return codes

    def _peek(self) -> int:
        start, first = divmod(self._position, 8)
        return int.from_bytes(self._data[start : start + 8], "little") >> first

    def _skip(self, size: int) -> None:
        check_wellformed(size <= self.left)
        self._position += size


class BitWriter:
    def __init__(self) -> None:
        self._bits: list[Array] = []

    def put(self, value: int, size: int) -> None:
        self._bits.append(np.array([value >> n & 1 for n in range(size)], np.uint8))

    def fields(self, values: Array, sizes: Any) -> None:
        sizes = np.broadcast_to(sizes, values.shape).reshape(-1, 1)
        bits = np.unpackbits(
            values.astype("<u4").reshape(-1, 1).view(np.uint8), 1, bitorder="little"
        )
        self._bits.append(bits[np.arange(32) < sizes])

    def unary(self, values: Array) -> None:
        ones = np.cumsum(values + 1) - 1
        self._bits.append(np.zeros(ones[-1] + 1, np.uint8))
        self._bits[-1][ones] = 1

    def number(self, value: int) -> None:
        zeros = (value + 1).bit_length() - 1
        self.put(1 << zeros, zeros + 1)
        self.put(value + 1, zeros)

    def signed(self, value: int) -> None:
        self.number(zigzag(value))

    def list(self, values: Array) -> None:
        if len(values):
            _, base, mode, codes = _choose(values)
            self.signed(base)
            self.number(mode)
            if mode:
                self.fields(codes, k := (mode - 1) // len(_KINDS))
                self.unary(codes >> k)

    def padded(self) -> bytes:
        return np.packbits(np.concatenate(self._bits), bitorder="little").tobytes()


def list_bits(values: Array) -> int:
    """About what `BitWriter.list` takes."""
    return _choose(values)[0] if len(values) else 0


def _choose(values: Array) -> tuple[int, int, int, Array]:
    """A list's bits, base, mode and codes."""
    least, count = int(values.min()), len(values)
    if least == values.max():
        return _number_bits(zigzag(least)) + 1, least, 0, values
    mean = least + (int((values - least).sum()) + count // 2) // count
    options = []
    for kind, base, codes in (
        (_ABOVE_BASE, least, values - least),
        (_AROUND_BASE, mean, zigzag(values - mean)),
        (_FROM_PREVIOUS, int(values[0]), zigzag(np.diff(values, prepend=values[0]))),
    ):
        k = int(rice_parameter(total := int(codes.sum()), count))
        mode = 1 + kind + len(_KINDS) * k
        bits = _number_bits(zigzag(base)) + _number_bits(mode) + int(rice_bits(total, count, k))
        options.append((bits, base, mode, codes))
    return min(options, key=lambda option: option[0])


def _number_bits(value: int) -> int:
    return 2 * (value + 1).bit_length() - 1
