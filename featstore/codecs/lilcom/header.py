"""Reads a lilcom chunk's header (spec/lilcom.md), and checks it against the limits."""

from typing import NamedTuple

from featstore.errors import CorruptError
from featstore.format.blocks import BARE_MAGIC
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
    if fields := kernel.native.header(chunk):
        return ChunkHeader(*fields)
    if not chunk.startswith(BARE_MAGIC):
        raise CorruptError("the bytes are not a lilcom chunk.")
    raise CorruptError(
        "a lilcom chunk's header is malformed, or gives a shape over the limit of 1 GiB decoded."
    )
