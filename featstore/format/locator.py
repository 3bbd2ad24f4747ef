"""The locator: the part of a descriptor that a read needs. It ends at the first chunk."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from featstore.errors import CorruptError, VersionError
from featstore.format.checksum import crc32c_at
from featstore.format.layout import DTYPES, Arithmetic, FindCodec, Layout
from featstore.format.limits import MAX_CHUNK_BYTES, MAX_CHUNKS, MAX_SHAPE_BYTES

_TAIL = struct.Struct("<QIIBBbBBBI")


class RecordFingerprint(NamedTuple):
    """What a store's index expects of a record."""

    id_hash: int
    checksum: int  # the locator's


FINGERPRINT = struct.Struct("<QI")  # as many of them travel together


class Locator(NamedTuple):
    layout: Layout
    sizes: Sequence[int]  # of each chunk
    checksums: Sequence[int]  # of each chunk
    id_hash: int
    descriptor_size: int
    checksum: int  # covers the offset, the id's hash and every chunk's checksum

    @property
    def fingerprint(self) -> RecordFingerprint:
        return RecordFingerprint(self.id_hash, self.checksum)


def locator_reach(chunks: int) -> int:
    """How far before the first chunk the locator can start."""
    return 8 * chunks + MAX_SHAPE_BYTES + _TAIL.size


def locator_size(layout: Layout) -> int:
    return 8 * layout.chunk_count + len(_pack_shape(layout.shape)) + _TAIL.size


def pack_locator(
    offset: int,
    layout: Layout,
    sizes: Sequence[int],
    checksums: Sequence[int],
    id_hash: int,
    descriptor_size: int,
) -> bytes:
    """The locator of a record whose first chunk is at `offset`."""
    table = [number for pair in zip(sizes, checksums, strict=True) for number in pair]
    shape = _pack_shape(layout.shape)
    tail = _TAIL.pack(
        id_hash,
        descriptor_size,
        layout.chunk_frames,
        layout.codec.number,
        DTYPES.index(layout.dtype) + 1,
        layout.tick_power,
        layout.arithmetic,
        layout.time_axis,
        len(shape),
        0,
    )
    body = struct.pack(f"<{len(table)}I", *table) + shape + tail[:-4]
    return body + crc32c_at(offset, body).to_bytes(4, "little")


def parse_locator(offset: int, before: bytes, find_codec: FindCodec) -> Locator:
    """The locator at the end of `before`, the bytes that lead up to `offset`."""
    tail_start = len(before) - _TAIL.size
    if tail_start < 0:
        raise _missing(offset)
    id_hash, descriptor_size, *coding, shape_size, checksum = _TAIL.unpack_from(before, tail_start)
    if shape_size > min(MAX_SHAPE_BYTES, tail_start):
        raise _missing(offset)
    layout, count, problem = _parse_layout(
        find_codec, before[tail_start - shape_size : tail_start], *coding
    )
    start = tail_start - shape_size - 8 * count
    if not 0 < count <= MAX_CHUNKS or start < 0 or crc32c_at(offset, before[start:-4]) != checksum:
        raise _missing(offset)
    if layout is None:
        raise VersionError(f"the record at byte {offset:,} has {problem}: upgrade featstore.")
    table = struct.unpack_from(f"<{2 * count}I", before, start)
    sizes = table[::2]
    if problem or min(sizes) < 1 or max(sizes) > MAX_CHUNK_BYTES:
        reason = problem or "a chunk's size is out of range"
        raise CorruptError(f"the record at byte {offset:,} is invalid: {reason}.")
    return Locator(layout, sizes, table[1::2], id_hash, descriptor_size, checksum)


@lru_cache(1024)  # Arrays of one shape are common, and for small ones this is much of the work.
def _parse_layout(
    find_codec: FindCodec,
    packed_shape: bytes,
    chunk_frames: int,
    codec: int,
    dtype: int,
    tick_power: int,
    arithmetic: int,
    time_axis: int,
) -> tuple[Layout | None, int, str | None]:
    """The layout if it is known, its number of chunks (0 for nonsense), and what is wrong."""
    shape = _parse_shape(packed_shape)
    if shape is None or chunk_frames == 0 or time_axis >= max(len(shape), 1):
        return None, 0, None
    known = find_codec(codec)
    if not (known and 1 <= dtype <= len(DTYPES) and arithmetic in list(Arithmetic)):
        count = 1 if 0 in shape or not shape else -(-shape[time_axis] // chunk_frames)
        return None, count, f"codec {codec}, dtype {dtype} and arithmetic {arithmetic}"
    layout = Layout(
        shape, DTYPES[dtype - 1], time_axis, chunk_frames, known, tick_power, Arithmetic(arithmetic)
    )
    return layout, layout.chunk_count, layout.broken_rule()


def _pack_shape(shape: tuple[int, ...]) -> bytes:
    packed = bytearray()
    for size in shape:
        while size >= 128:
            packed.append(size & 127 | 128)
            size >>= 7
        packed.append(size)
    return bytes(packed)


def _missing(offset: int) -> CorruptError:
    return CorruptError(f"no intact descriptor ends at byte {offset:,}.")


def _parse_shape(packed: bytes) -> tuple[int, ...] | None:
    shape, size, shift = [], 0, 0
    for byte in packed:
        if shift and byte == 0:
            return None  # Not the shortest form.
        size |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            shape.append(size)
            size = shift = 0
    return None if shift else tuple(shape)
