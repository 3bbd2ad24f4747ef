"""Reads a lilcom chunk's header (spec/lilcom.md), and checks it against the limits."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from featstore.errors import CorruptError
from featstore.format import limits
from featstore.format.header import BARE_MAGIC
from featstore.native import kernel

MAX_HEADER_BYTES = 160


class ChunkHeader(NamedTuple):
    shape: tuple[int, ...]
    tick_power: int
    coefficients: tuple[int, ...]

    @property
    def is_unstable(self) -> bool:
        """Whether a rounding difference can grow from value to value."""
        return sum(map(abs, self.coefficients)) > 256


def read_header(chunk: bytes) -> ChunkHeader:
    fields = kernel.native.header(chunk) if kernel.available else None
    return ChunkHeader(*fields) if fields else parse_header(chunk)


def parse_header(chunk: bytes) -> ChunkHeader:
    """As the kernel does, but with errors that say what is wrong."""
    integers = _integers(chunk[2:MAX_HEADER_BYTES])
    rank, tick_power = next(integers, 0), next(integers, 0)
    if not chunk.startswith(BARE_MAGIC) or not 1 <= rank <= limits.MAX_LILCOM_RANK:
        raise CorruptError("the bytes are not a lilcom chunk.")
    pairs = list(islice(integers, 2 * rank))
    shape, coefficients = tuple(pairs[::2]), tuple(pairs[1::2])
    if (
        len(pairs) < 2 * rank
        or abs(tick_power) > limits.MAX_TICK_POWER
        or min(shape) < 1
        or max(map(abs, coefficients)) > 256
    ):
        raise CorruptError("a lilcom chunk's header is malformed.")
    if 4 * math.prod(shape) > limits.MAX_DECODED_CHUNK_BYTES:
        raise CorruptError(f"a lilcom chunk of shape {shape} is over the limit of 1 GiB decoded.")
    return ChunkHeader(shape, tick_power, coefficients)


def _integers(stream: bytes) -> Iterator[int]:
    """The stream's signed integers, until it ends or goes wrong."""
    bits, left = int.from_bytes(stream, "little"), 8 * len(stream)

    def take(count: int) -> int:
        nonlocal bits, left
        value, bits, left = bits & ((1 << count) - 1), bits >> count, left - count
        return value

    width = take(5)
    if width == 31:
        width += take(1)
    previous = width
    while True:
        if width == 0:
            log = (bits & -bits).bit_length() - 1
            if not 0 <= log <= 31:
                return
            take(log + 1)
            run = (1 << log) + take(log)
            if left < 0 or run > 2**31 + 1:
                return
            yield from (0 for _ in range(run))
            previous, width = 0, 1
        following = width + (2 * take(1) - 1 if take(1) else 0)
        if max(previous, following) > width:
            value = take(width)
        else:
            value = take(width - 1) | 1 << (width - 1)
        if left < 0 or following > 32:
            return
        yield (value >> 1) ^ -(value & 1)
        previous, width = width, following
