"""CRC32C, and the hash of an id."""

from collections.abc import Callable
from hashlib import blake2b

import google_crc32c

_extend: Callable[[int, bytes], int] = google_crc32c.extend


def crc32c(data: bytes, start: int = 0) -> int:
    """The checksum of `data`, continuing from the checksum `start` of earlier bytes."""
    return _extend(start, data)


def crc32c_at(offset: int, data: bytes) -> int:
    """A checksum that also covers a file offset, so the same bytes are invalid anywhere else."""
    return _extend(_extend(0, offset.to_bytes(8, "little")), data)


def hash_id(encoded_id: bytes) -> int:
    return int.from_bytes(blake2b(encoded_id, digest_size=8).digest(), "little")
