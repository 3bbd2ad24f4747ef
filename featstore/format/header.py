"""The file header, and telling kinds of file apart by their first bytes."""

import struct

from featstore.errors import CorruptError, VersionError
from featstore.format.checksum import crc32c

MAGIC = b"\x89FST\r\n\x1a\n"
FORMAT_VERSION = 1
BARE_MAGIC = b"L\0"
_HEADER = struct.Struct("<8sII")
HEADER_SIZE = _HEADER.size


def pack_header(version: int = FORMAT_VERSION) -> bytes:
    return _HEADER.pack(MAGIC, version, crc32c(MAGIC + version.to_bytes(4, "little")))


def is_bare(start: bytes) -> bool:
    return start.startswith(BARE_MAGIC)


def is_unstarted(start: bytes) -> bool:
    """Whether a file that holds just `start` is empty, or was cut off inside its header."""
    return len(start) < HEADER_SIZE and pack_header().startswith(start)


def resembles_header(start: bytes) -> bool:
    """Whether these bytes are a header, perhaps with a little damage."""
    return sum(a == b for a, b in zip(start, MAGIC, strict=False)) >= len(MAGIC) - 2


def check_header(start: bytes) -> None:
    if len(start) < HEADER_SIZE:
        raise CorruptError(f"the file ends after {len(start)} bytes, inside its header.")
    magic, version, checksum = _HEADER.unpack_from(start)
    if crc32c(start[: HEADER_SIZE - 4]) != checksum or magic != MAGIC or version == 0:
        raise CorruptError("the file header at byte 0 is damaged.")
    if version > FORMAT_VERSION:
        raise VersionError(
            f"the archive has format version {version}, and this featstore reads up to "
            f"{FORMAT_VERSION}: upgrade featstore."
        )
