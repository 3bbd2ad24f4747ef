"""zstd frames whose decoded size is checked before anything is allocated."""

import threading
from contextlib import suppress
from typing import Any

import zstandard

from featstore.errors import CorruptError

_LEVEL = 3


class _Contexts(threading.local):
    """One pair of zstd contexts for each thread. They are costly to make, and not thread-safe."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: bytes) -> bytes:
    return _contexts.compressor.compress(data)


def decompress(frame: bytes, least: int, most: int) -> bytes:
    """Decompresses one frame, which must declare a size from `least` to `most` bytes."""
    try:
        size = zstandard.frame_content_size(frame)
        if not least <= size <= most:
            raise CorruptError(f"a zstd frame declares {size:,} bytes where {most:,} is the limit.")
        return _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise CorruptError(f"a zstd frame is malformed ({error}).") from None


def decompress_many(frames: list[Any], threads: int) -> list[Any]:
    """Decompresses frames whose sizes are already checked. A malformed one yields no bytes."""
    decompressor = _contexts.decompressor
    # This call releases the GIL once for all frames. Builds on the system's zstd lack it.
    if len(frames) > 1 and "multi_decompress_to_buffer" in zstandard.backend_features:
        with suppress(zstandard.ZstdError):
            contents: Any = decompressor.multi_decompress_to_buffer(frames, threads=threads)
            return list(contents)
    return [_decompress_or_nothing(frame) for frame in frames]


def _decompress_or_nothing(frame: Any) -> bytes:
    try:
        return _contexts.decompressor.decompress(frame)
    except zstandard.ZstdError:
        return b""
