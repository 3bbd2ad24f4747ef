"""The lossless codec: byte planes, then zstd."""

import sys

import numpy as np

from featstore.format import zstd
from featstore.format.layout import Array, ChunkTask, Codec, Layout


def _holds(layout: Layout) -> bool:
    return True


def _encode(values: Array, layout: Layout) -> bytes:
    flat = np.ascontiguousarray(values, layout.dtype).reshape(-1)
    flat = flat.byteswap() if sys.byteorder == "big" else flat
    return zstd.compress(flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes())


def _decode(task: ChunkTask) -> None:
    chunk, _, frames, first, last, out = task
    size = frames * (out.nbytes // (last - first))
    planes = np.frombuffer(zstd.decompress(chunk, size, size), np.uint8)
    planes = planes.reshape(out.itemsize, frames, -1)[:, first:last]
    target = out.reshape(-1).view(np.uint8).reshape(last - first, -1, out.itemsize)
    # One strided copy for each plane is several times faster than a transpose.
    for byte, plane in enumerate(planes):
        target[:, :, byte] = plane
    if sys.byteorder == "big":
        out.byteswap(inplace=True)


ZSTD_PLANES = Codec(2, "lossless", False, _holds, _encode, _decode)
