"""Decodes one packed row as rows.md says, in plain Python. reader.py loads it."""

import math
import struct
from itertools import accumulate
from typing import NamedTuple

BY_RANK = (0, 2, 1, 3, 5, 4, 7, 9, 11, 6, 13, 15, 8, 10, 12, 14)


class Malformed(Exception):
    """The row breaks a rule of rows.md."""


def need(condition: object, what: str) -> None:
    if not condition:
        raise Malformed(what)


class Stream:
    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, size: int) -> bytes:
        need(size <= len(self.rest), "size of a row")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def number(self) -> int:
        value = 0
        for shift in (0, 7, 14, 21):
            value += (byte := self.unsigned(1)) % 128 << shift
            if byte < 128:
                return value
        raise Malformed("number")

    def bits(self, size: int) -> str:
        return "".join(f"{byte:08b}"[::-1] for byte in self.take(size))


class Plan(NamedTuple):
    fold: int
    tail: int
    kept: int
    base: int
    means: list[int]  # for each column
    ks: list[int]


def read_plan(stream: Stream, count: int, is_shared: bool = False) -> Plan:
    first, second, mean = stream.unsigned(1), stream.unsigned(1), stream.unsigned(2)
    fold, tail, kind, has_columns = first & 3, first >> 2 & 7, first >> 5 & 3, first >> 7
    k, kept = second & 15, second >> 4
    need(fold <= 2 and tail <= 6 and kind <= 2 and kept <= 12 and (kept > 0) == (fold == 2), "plan")
    base = stream.unsigned(8) if kind == 2 else -kind * 2 ** (15 + 8 * tail)
    if not has_columns:
        return Plan(fold, tail, kept, base, [mean] * count, [k] * count)
    width = stream.unsigned(4)
    need(is_shared and k <= 8 and width > 0 and count % width == 0, "columns")
    means = [mean + (byte << k) for byte in stream.take(width)]
    ks = [half for byte in stream.take((width + 1) // 2) for half in (byte & 15, byte >> 4)]
    return Plan(fold, tail, kept, base, means, ks[:width])


def unzigzag(code: int) -> int:
    return -(code + 1) // 2 if code % 2 else code // 2


def read_list(stream: Stream, plan: Plan, count: int, size: int, is_float: bool) -> list[int]:
    """Words of `size` bytes, as unsigned numbers."""
    need(plan.tail <= max(size - 2, 0), "tails")
    tails, width = [stream.unsigned(plan.tail) for _ in range(count)], len(plan.ks)
    lows = []
    for _ in range(count // width):
        line = stream.bits((sum(plan.ks) + 7) // 8)
        for k, end in zip(plan.ks, accumulate(plan.ks), strict=True):
            lows.append(int(line[end - k : end][::-1] or "0", 2))
    *runs, padding = (stream.bits(len(stream.rest)) or "1" * count).split("1")
    need(len(runs) == count and len(padding) < 8, "high parts")
    words = []
    for i in range(count):
        residual = code = ((len(runs[i]) % 256 << plan.ks[i % width]) + lows[i]) % 65536
        if plan.fold == 0:
            residual = unzigzag(code)
        elif plan.fold == 2:
            rank, rest = divmod(code, 2**plan.kept)
            residual = unzigzag(BY_RANK[rank] if rank < 16 else rank) * 2**plan.kept + rest
        head = (plan.means[i % width] + residual) % 65536
        word = (plan.base + head * 256**plan.tail + tails[i]) % 256**size
        words.append(word // 2 + word % 2 * 256**size // 2 if is_float else word)
    return words


def read_sized_list(stream: Stream, count: int) -> list[int]:
    inner = Stream(stream.take(stream.number()))
    return read_list(inner, read_plan(inner, count), count, 4, False)


def to_float(form: str, word: int) -> float:
    value: float = struct.unpack(f"<{form}", word.to_bytes(struct.calcsize(form), "little"))[0]
    return value


def nearest_float32(value: float) -> float:
    try:
        return to_float("f", int.from_bytes(struct.pack("<f", value), "little"))
    except OverflowError:
        return math.copysign(math.inf, value)


def widened(word: int, form: int, size: int) -> bytes:
    """A narrower float's value in a word of `size` bytes."""
    if form == 1 and word & 0x7FFF > 0x7C00:  # `struct` would drop a NaN's fraction.
        word, form = (word & 0x8000) << 16 | 0x7F800000 | (word & 0x3FF) << 13, 3
    if form == 2:
        word <<= 16
    if form > 1 and size == 4:
        return word.to_bytes(4, "little")
    return struct.pack("<f" if size == 4 else "<d", to_float("e" if form == 1 else "f", word))


def decode_row(
    parameters: bytes, content: bytes, shape: list[int], dtype: str, size: int, tick_power: int
) -> bytes:
    """The values, little-endian and in C order. `size` is that of one."""
    count = math.prod(shape)
    need(len(content) <= count * size, "size of a row")
    if len(content) in (0, count * size) or (count == 1 and ("int" in dtype or dtype == "bool")):
        is_negative = dtype.startswith("int") and content[-1:] >= b"\x80"
        return content.ljust(count * size, b"\xff" if is_negative else b"\0")
    if dtype.startswith("complex"):
        count, size, dtype = 2 * count, size // 2, f"float{4 * size}"
    stream = Stream(content)
    method, form = divmod(stream.unsigned(1), 8)
    need(method <= 2 and form <= (6 if dtype in ("float32", "float64") else 0), "form or method")

    steps = [2.0**tick_power if form == 4 else 1.0]
    if form == 6:
        frames = shape[0] if len(shape) > 1 else 1
        codes = read_sized_list(stream, frames) if frames > 1 else [stream.unsigned(2)]
        need(all(32 <= code <= 8159 for code in codes), "step")
        steps = [to_float("f", code << 18) for code in codes]
    places = list(range(count))
    if method == 2:
        need(1 <= (kept := stream.number()) <= count, "number of words")
        places = [end - 1 for end in accumulate(gap + 1 for gap in read_sized_list(stream, kept))]
        need(places[-1] < count, "gaps")
    if method == 0:
        plan = read_plan(shared := Stream(parameters), count, is_shared=True)
        need(not shared.rest, "parameters")
    else:
        plan = read_plan(stream, len(places))

    is_float = form < 4 and "float" in dtype and dtype != "float8_e8m0fnu"
    words = read_list(stream, plan, len(places), (size, 2, 2, 4, 4, 4, 4)[form], is_float)
    values = [bytes(size)] * count
    for place, word in zip(places, words, strict=True):
        if form == 0:
            values[place] = word.to_bytes(size, "little")
        elif form < 4:
            values[place] = widened(word, form, size)
        else:
            tick = nearest_float32((word + 2**31) % 2**32 - 2**31)
            value = nearest_float32(tick * steps[place * len(steps) // count])
            values[place] = struct.pack("<f" if size == 4 else "<d", value)
    return b"".join(values)
