"""The table of chunks, which lets a slice find its own without reading of the others.

A record that has one names only a few large *parts* in its key and its locator.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from featstore.errors import CorruptError
from featstore.format.checksum import crc32c
from featstore.format.layout import Layout
from featstore.format.limits import MAX_CHUNK_BYTES

ENTRY = struct.Struct("<IHI")  # the low and high bits of a chunk's end, and its masked checksum
_PART_BYTES = 2**30


class Payload(NamedTuple):
    """What follows a descriptor, as that describes it."""

    sizes: Sequence[int]  # of each part
    checksums: Sequence[int]
    part_frames: int  # from which a reader works out how many there are
    digest: int = 0
    table: bytes = b""  # which comes before the chunks


def describe_payload(
    layout: Layout,
    sizes: Sequence[int],
    checksums: Sequence[int],
    chunks: Callable[[], Iterable[bytes]],
) -> Payload:
    """From each chunk's size and checksum."""
    if not layout.has_table:
        return Payload(sizes, checksums, layout.chunk_frames)
    _, *ends = accumulate(sizes, initial=len(sizes) * ENTRY.size)
    lows, highs = [end & 0xFFFFFFFF for end in ends], [end >> 32 for end in ends]
    digest = crc32c(b"".join(map(ENTRY.pack, lows, highs, checksums)))
    masked = [checksum ^ digest ^ n for n, checksum in enumerate(checksums)]
    table, total = b"".join(map(ENTRY.pack, lows, highs, masked)), ends[-1]
    part_frames = min(max(layout.frames // -(-total // _PART_BYTES), 1), 2**32 - 1)
    count = -(-layout.frames // part_frames)
    parts = [stop - start for start, stop in pairwise(total * n // count for n in range(count + 1))]
    part_checksums = list(_checksums(parts, chain([table], chunks())))
    return Payload(parts, part_checksums, part_frames, digest, table)


def entries_for(wanted: range) -> tuple[int, int]:
    """Their offset in the payload, and their size. The one before says where the first starts."""
    first = max(wanted.start - 1, 0)
    return first * ENTRY.size, (wanted.stop - first) * ENTRY.size


def parse_entries(
    data: bytes, wanted: range, layout: Layout, digest: int, payload_size: int
) -> tuple[list[int], list[int]]:
    """Each chunk's offset in the payload and then the last one's end, and their checksums."""
    entries, table_size = list(ENTRY.iter_unpack(data)), layout.chunk_count * ENTRY.size
    ends = [high << 32 | low for low, high, _ in entries]
    bounds = ends if wanted.start else [table_size, *ends]
    if not table_size <= bounds[0] < bounds[-1] <= payload_size or not all(
        0 < stop - start <= MAX_CHUNK_BYTES for start, stop in pairwise(bounds)
    ):
        raise CorruptError(f"its table of chunks is damaged near chunk {wanted.start}.")
    masked = [checksum for _, _, checksum in entries[-len(wanted) :]]
    return bounds, [value ^ digest ^ n for n, value in zip(wanted, masked, strict=True)]


def _checksums(sizes: Iterable[int], pieces: Iterator[bytes]) -> Iterator[int]:
    rest = b""
    for left in sizes:
        checksum = 0
        while left:
            rest = rest or next(pieces)
            taken, rest = rest[:left], rest[left:]
            checksum, left = crc32c(taken, checksum), left - len(taken)
        yield checksum
