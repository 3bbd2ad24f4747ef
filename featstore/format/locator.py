"""The locator: the part of a descriptor that a read needs. It ends at the first chunk."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from featstore.errors import CorruptError, VersionError
from featstore.format.checksum import crc32c_at
from featstore.format.chunk_table import Payload
from featstore.format.dtypes import code_of, dtype_of
from featstore.format.layout import Arithmetic, FindCodec, Layout
from featstore.format.limits import MAX_CHUNK_BYTES, MAX_CHUNKS, MAX_SHAPE_BYTES

_TAIL = struct.Struct("<QIIBBbBBBI")


class RecordFingerprint(NamedTuple):
    """What a store's index expects of a record."""

    id_hash: int
    checksum: int  # the locator's


FINGERPRINT = struct.Struct("<QI")  # as many of them travel together


class Locator(NamedTuple):
    layout: Layout
    sizes: Sequence[int]  # of each part. Without a table of chunks, those are the chunks.
    checksums: Sequence[int]
    id_hash: int
    descriptor_size: int
    checksum: int  # covers the offset, the id's hash and every chunk's checksum
    digest: int  # of the table of chunks

    @property
    def size(self) -> int:
        return locator_size(self.layout, len(self.sizes), self.digest)

    @property
    def fingerprint(self) -> RecordFingerprint:
        return RecordFingerprint(self.id_hash, self.checksum)

    @property
    def check(self) -> int:
        """What a key's check must be. A sample's field has no descriptor of its own."""
        return self.checksum if self.descriptor_size else self.id_hash % 2**32


def locator_reach(chunks: int) -> int:
    """How far before the first chunk the locator can start."""
    return 8 * chunks + MAX_SHAPE_BYTES + _TAIL.size


def locator_size(layout: Layout, parts: int, digest: int) -> int:
    return 8 * parts + len(_pack_shape(layout, digest)) + _TAIL.size


def pack_locator(
    offset: int, layout: Layout, payload: Payload, id_hash: int, descriptor_size: int
) -> bytes:
    """The locator of a record whose payload is at `offset`."""
    parts, shape = [0] * (2 * len(payload.sizes)), _pack_shape(layout, payload.digest)
    parts[::2], parts[1::2] = payload.sizes, payload.checksums
    tail = _TAIL.pack(
        id_hash,
        descriptor_size,
        payload.part_frames,
        layout.codec.number,
        code_of(layout.dtype),
        layout.tick_power,
        layout.arithmetic,
        layout.time_axis,
        len(shape),
        0,
    )
    body = struct.pack(f"<{len(parts)}I", *parts) + shape + tail[:-4]
    return body + crc32c_at(offset, body).to_bytes(4, "little")


def has_room_for_shape(layout: Layout) -> bool:
    return len(_pack_shape(layout, 2**32 - 1)) <= MAX_SHAPE_BYTES


def error_bits(relative_error: float) -> int:
    return int.from_bytes(struct.pack("<f", relative_error), "little")


@lru_cache(64)
def error_of(bits: int) -> float:
    return float(str(np.frombuffer(bits.to_bytes(4, "little"), "<f4")[0]))


def parse_locator(offset: int, before: bytes, find_codec: FindCodec) -> Locator:
    """The locator at the end of `before`, the bytes that lead up to `offset`."""
    tail_start = len(before) - _TAIL.size
    if tail_start < 0:
        raise _missing(offset)
    id_hash, descriptor_size, *coding, shape_size, checksum = _TAIL.unpack_from(before, tail_start)
    if shape_size > min(MAX_SHAPE_BYTES, tail_start):
        raise _missing(offset)
    layout, count, digest, problem = _parse_layout(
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
    return Locator(layout, sizes, table[1::2], id_hash, descriptor_size, checksum, digest)


@lru_cache(1024)  # Arrays of one shape are common, and for small ones this is much of the work.
def _parse_layout(
    find_codec: FindCodec,
    packed_shape: bytes,
    part_frames: int,
    codec_number: int,
    dtype_code: int,
    tick_power: int,
    arithmetic: int,
    time_axis: int,
) -> tuple[Layout | None, int, int, str | None]:
    """The layout if it is known, the parts (0 for nonsense), the digest, and what is wrong."""
    numbers = _parse_shape(packed_shape)
    if numbers is None or part_frames == 0 or time_axis >= max(len(numbers), 1):
        return None, 0, 0, None
    parts = 1 if 0 in numbers or not numbers else -(-numbers[time_axis] // part_frames)
    codec, dtype = find_codec(codec_number), dtype_of(dtype_code)
    if codec is None or dtype is None or arithmetic not in list(Arithmetic):
        return (
            None,
            parts,
            0,
            f"codec {codec_number}, dtype {dtype_code} and arithmetic {arithmetic}",
        )
    layout = Layout(
        numbers, dtype, time_axis, part_frames, codec, tick_power, Arithmetic(arithmetic)
    )
    if not codec.parameters:
        return layout, parts, 0, layout.broken_rule()
    if len(numbers) <= codec.parameters + time_axis:
        return layout, parts, 0, "its codec's parameters are missing"
    chunk_frames, digest, *error = numbers[-codec.parameters :]
    if not (chunk_frames and 1 <= digest <= 2**32 and all(0 < e < error_bits(1) for e in error)):
        return layout, parts, 0, "its codec's parameters are out of range"
    layout = layout._replace(
        shape=numbers[: -codec.parameters],
        chunk_frames=chunk_frames,
        relative_error=error_of(*error) if error else 0.0,
    )
    is_split = parts > 1 and not layout.has_table
    return (
        layout,
        parts,
        digest - 1,
        "its only chunk is in parts" if is_split else layout.broken_rule(),
    )


def _pack_shape(layout: Layout, digest: int) -> bytes:
    """With the codec's parameters. None of those is 0, so older readers count the parts right."""
    if not layout.codec.parameters:
        return _pack_numbers(layout.shape)
    parameters = layout.chunk_frames, digest + 1, error_bits(layout.relative_error)
    return _pack_numbers(layout.shape + parameters[: layout.codec.parameters])


@lru_cache(1024)
def _pack_numbers(numbers: tuple[int, ...]) -> bytes:
    packed = bytearray()
    for size in numbers:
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
