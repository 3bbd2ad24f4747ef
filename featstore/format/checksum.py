"""CRC32C, and the hash of an id."""

from hashlib import blake2b

import google_crc32c


def crc32c(data: bytes, start: int = 0) -> int:
    """The checksum of `data`, continuing from the checksum `start` of earlier bytes."""
    return int(google_crc32c.extend(start, data))  # type: ignore[no-untyped-call,unused-ignore]


def crc32c_at(offset: int, data: bytes) -> int:
    """A checksum that also covers a file offset, so the same bytes are invalid anywhere else."""
    return crc32c(data, crc32c(offset.to_bytes(8, "little")))


def hash_id(encoded_id: bytes) -> int:
    return int.from_bytes(blake2b(encoded_id, digest_size=8).digest(), "little")
