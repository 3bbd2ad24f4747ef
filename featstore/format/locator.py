"""The locator: the part of a descriptor that a read needs. It ends at the first chunk."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from featstore.errors import CorruptError, VersionError
from featstore.format.checksum import crc32c_at
from featstore.format.layout import DTYPES, Arithmetic, Codec, Layout
from featstore.format.limits import MAX_CHUNK_BYTES, MAX_CHUNKS, MAX_SHAPE_BYTES

_TAIL = struct.Struct("<QIIBBbBBBI")


class Locator(NamedTuple):
    layout: Layout
    sizes: Sequence[int]  # of each chunk
    checksums: Sequence[int]  # of each chunk
    id_hash: int
    descriptor_size: int
    checksum: int  # covers the offset, the id's hash and every chunk's checksum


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
        layout.codec,
        DTYPES.index(layout.dtype) + 1,
        layout.tick_power,
        layout.arithmetic,
        layout.time_axis,
        len(shape),
        0,
    )
    body = struct.pack(f"<{len(table)}I", *table) + shape + tail[:-4]
    return body + crc32c_at(offset, body).to_bytes(4, "little")


def parse_locator(offset: int, before: bytes) -> Locator:
    """The locator at the end of `before`, the bytes that lead up to `offset`."""
    missing = CorruptError(f"no intact descriptor ends at byte {offset:,}.")
    tail_start = len(before) - _TAIL.size
    if tail_start < 0:
        raise missing
    fields = _TAIL.unpack_from(before, tail_start)
    id_hash, descriptor_size, chunk_frames, codec, dtype = fields[:5]
    tick_power, arithmetic, time_axis, shape_size, checksum = fields[5:]
    if shape_size > min(MAX_SHAPE_BYTES, tail_start) or chunk_frames == 0:
        raise missing
    shape = _parse_shape(before[tail_start - shape_size : tail_start])
    if shape is None or time_axis >= max(len(shape), 1):
        raise missing
    layout = Layout(shape, DTYPES[0], time_axis, chunk_frames, Codec.LOSSLESS)
    count = layout.chunk_count
    start = tail_start - shape_size - 8 * count
    if count > MAX_CHUNKS or start < 0 or crc32c_at(offset, before[start:-4]) != checksum:
        raise missing

    try:
        layout = layout._replace(
            dtype=dict(enumerate(DTYPES, 1))[dtype],
            codec=Codec(codec),
            tick_power=tick_power,
            arithmetic=Arithmetic(arithmetic),
        )
    except (KeyError, ValueError):
        raise VersionError(
            f"the record at byte {offset:,} has codec {codec}, dtype {dtype} and arithmetic "
            f"{arithmetic}, which this version does not know: upgrade featstore."
        ) from None
    table = struct.unpack_from(f"<{2 * count}I", before, start)
    sizes = table[::2]
    rule = layout.broken_rule()
    if rule or min(sizes) < 1 or max(sizes) > MAX_CHUNK_BYTES:
        reason = rule or "a chunk's size is out of range"
        raise CorruptError(f"the record at byte {offset:,} is invalid: {reason}.")
    return Locator(layout, sizes, table[1::2], id_hash, descriptor_size, checksum)


def _pack_shape(shape: tuple[int, ...]) -> bytes:
    packed = bytearray()
    for size in shape:
        while size >= 128:
            packed.append(size & 127 | 128)
            size >>= 7
        packed.append(size)
    return bytes(packed)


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
