"""Chunks of exact values: each is cut into a head, which is coded, and a tail of plain bytes."""

import math

import numpy as np

from featstore.codecs.rice.bits import BitReader, BitWriter, check_wellformed
from featstore.codecs.rice.block import Block
from featstore.codecs.rice.fit import Content, Fitter
from featstore.format.layout import Array, ChunkTask

EXACT = 3  # a chunk's first byte


def decode(task: ChunkTask) -> None:
    reader, size = BitReader(task.chunk), task.out.itemsize
    count = task.frames * math.prod(task.layout.frame_shape)
    _, tail_bytes, is_rotated, has_base = map(reader.take, (8, 3, 1, 1))
    check_wellformed(size <= 8 and tail_bytes <= max(size, 2) - 2)
    base = sum(reader.take(8) << 8 * j for j in range(size * has_base))
    stored, block = reader.take(tail_bytes), Block.read_header(reader, count)
    planes = {j: reader.take_bytes(count) for j in range(tail_bytes) if stored >> j & 1}
    check_wellformed(block)
    assert block
    heads, top = block.read_heads(reader), 7 if size == 1 else 15
    if is_rotated:
        heads = (heads & ((2 << top) - 1)) >> 1 | (heads & 1) << top
    words = (heads.astype(np.uint64) << np.uint64(8 * tail_bytes)) + np.uint64(base)
    for j, plane in planes.items():
        words += np.frombuffer(plane, np.uint8).astype(np.uint64) << np.uint64(8 * j)
    frames = words.astype(f"u{size}").reshape(task.frames, -1)[task.first : task.last]
    task.out.reshape(-1).view(frames.dtype)[...] = frames.reshape(-1)


def encode(words: Array, is_signed: bool, fraction_bits: int) -> bytes:
    """`words` are the values' bits, as unsigned integers. Integers have no `fraction_bits`."""
    size, shape, words = words.itemsize, words.shape, words.reshape(-1)
    base, tail_bytes = 0, max(size, 2) - 2
    if not fraction_bits:
        numbers = words.view(f"i{size}") if is_signed else words
        least, most = int(numbers.min()), int(numbers.max())
        base, tail_bytes = least % 256**size, max((most - least).bit_length() - 9, 0) // 8
    above = (words - words.dtype.type(base)).astype(np.uint64)
    heads, top = (above >> np.uint64(8 * tail_bytes)).astype(np.int64), 7 if size == 1 else 15
    if fraction_bits:
        heads = (heads << 1 | heads >> top) & ((2 << top) - 1)
    content = Content.FLOATS if fraction_bits else Content.INTEGERS
    fitted = Fitter(heads, shape, content, fraction_bits).best()
    planes = [(above >> np.uint64(8 * j)).astype(np.uint8) for j in range(tail_bytes)]

    writer = BitWriter()
    writer.fields(np.array([EXACT, tail_bytes, fraction_bits > 0, base > 0]), [8, 3, 1, 1])
    writer.put(base, 8 * size * (base > 0))
    writer.put(sum(bool(plane.any()) << j for j, plane in enumerate(planes)), tail_bytes)
    fitted.block.write_header(writer)
    tails = b"".join(plane.tobytes() for plane in planes if plane.any())
    return writer.padded() + tails + fitted.block.streams(fitted.codes, fitted.has_high_stream)
