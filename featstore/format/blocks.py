"""The framing of an archive: checksums, the file header, and the lead that opens every block."""

import re
import struct
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

import google_crc32c

from featstore.errors import CorruptError, VersionError

CHECKSUM_SIZE = 4
_OFFSET = struct.Struct("<Q")
_extend: Callable[[int, bytes], int] = google_crc32c.extend


def crc32c(data: bytes, start: int = 0) -> int:
    """Returns the checksum of `data`, continuing from the checksum `start` of earlier bytes."""
    return _extend(start, data)


def crc32c_at(offset: int, data: bytes) -> int:
    """Returns a checksum that also covers a file offset, so the bytes are invalid elsewhere."""
    return _extend(_extend(0, _OFFSET.pack(offset)), data)


def hash_id(encoded_id: bytes) -> int:
    return int.from_bytes(blake2b(encoded_id, digest_size=8).digest(), "little")


MAGIC = b"\x89FST\r\n\x1a\n"
FORMAT_VERSION = 1
BARE_MAGIC = b"L\0"
_HEADER = struct.Struct("<8sII")
HEADER_SIZE = _HEADER.size


def pack_header(version: int = FORMAT_VERSION) -> bytes:
    return _HEADER.pack(MAGIC, version, crc32c(MAGIC + version.to_bytes(4, "little")))


def is_bare(start: bytes) -> bool:
    """Whether a file that begins with `start` is one of Lhotse's, which has only lilcom chunks."""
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


RECORD = b"R"
SAMPLE = b"S"
PACK = b"T"
INDEX = b"I"
FIELDS_INDEX = b"J"  # an index that also names the fields of its archive, or lists packs
REMOVAL = b"X"  # an index of earlier entries that have been removed
PENDING_REMOVAL = b"Y"  # a removal that applies only to ids that another archive also has
REMOVALS = REMOVAL, PENDING_REMOVAL
CACHE_INDEX = b"C"  # the index of an archive in which an id may have several entries
INDEXES = INDEX, FIELDS_INDEX, CACHE_INDEX, *REMOVALS
PADDING = b"P"

_MARKER = b"\xf5FS"
_LEAD = struct.Struct("<3scQI")
LEAD_SIZE = _LEAD.size

# What a lead looks like, for searching past damage. No block reaches 2**56 bytes.
LEAD_PATTERN = re.compile(rb"\xf5FS(?=[A-Za-z].{7}\0)", re.DOTALL)


class Lead(NamedTuple):
    """The first bytes of a block, which give its kind and its size."""

    kind: bytes
    size: int  # the size of the whole block

    @property
    def is_optional(self) -> bool:
        """Whether a reader that does not know the kind may skip the block."""
        return self.kind.islower()


def pack_lead(offset: int, kind: bytes, size: int) -> bytes:
    lead = _MARKER + kind + _OFFSET.pack(size)
    return lead + crc32c_at(offset, lead).to_bytes(CHECKSUM_SIZE, "little")


def pack_padding(offset: int, size: int) -> bytes:
    """Returns the lead of `size` bytes of padding."""
    return pack_lead(offset, PADDING, size)


def parse_lead(offset: int, data: bytes) -> Lead | None:
    """Returns the lead at the start of `data`, or None unless it is intact and for `offset`."""
    if len(data) < LEAD_SIZE or not LEAD_PATTERN.match(data):
        return None
    _, kind, size, checksum = _LEAD.unpack_from(data)
    if size < LEAD_SIZE or crc32c_at(offset, data[: LEAD_SIZE - 4]) != checksum:
        return None
    return Lead(kind, size)
