"""The lead that opens every block after the file header."""

import re
import struct
from typing import NamedTuple

from featstore.format.checksum import crc32c_at

RECORD = b"R"
SAMPLE = b"S"
PACK = b"T"
INDEX = b"I"
FIELDS_INDEX = b"J"  # an index that also names the fields of its archive, or lists packs
REMOVAL = b"X"  # an index of earlier entries that no longer count
PENDING_REMOVAL = b"Y"  # the same, for those whose ids another archive of the store has
REMOVALS = REMOVAL, PENDING_REMOVAL
INDEXES = INDEX, FIELDS_INDEX, *REMOVALS
PADDING = b"P"

_MARKER = b"\xf5FS"
_LEAD = struct.Struct("<3scQI")
LEAD_SIZE = _LEAD.size

# What a lead looks like, for searching past damage. No block reaches 2**56 bytes.
LEAD_PATTERN = re.compile(rb"\xf5FS(?=[A-Za-z].{7}\0)", re.DOTALL)


class Lead(NamedTuple):
    kind: bytes
    size: int  # of the whole block

    @property
    def is_optional(self) -> bool:
        """Whether a reader that does not know the kind may skip the block."""
        return self.kind.islower()


def pack_lead(offset: int, kind: bytes, size: int) -> bytes:
    start = _LEAD.pack(_MARKER, kind, size, 0)[:-4]
    return start + crc32c_at(offset, start).to_bytes(4, "little")


def parse_lead(offset: int, data: bytes) -> Lead | None:
    """The lead that starts `data`, if there is an intact one that belongs at `offset`."""
    if len(data) < LEAD_SIZE or not LEAD_PATTERN.match(data):
        return None
    _, kind, size, checksum = _LEAD.unpack_from(data)
    if size < LEAD_SIZE or crc32c_at(offset, data[: LEAD_SIZE - 4]) != checksum:
        return None
    return Lead(kind, size)
