"""The bytes of a store index (spec/format.md)."""

import json
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from featstore.errors import CorruptError
from featstore.format.blocks import crc32c
from featstore.format.fields import Fields, pack_fields, parse_fields

BLOCK_BITS = 16
ROW = struct.Struct("<QQIIIH2x")  # text offset, id hash, key size, checksum, archive, id size
ROW_DTYPE = [
    ("text", "<u8"),
    ("id_hash", "<u8"),
    ("key_size", "<u4"),
    ("checksum", "<u4"),
    ("archive", "<u4"),
    ("id_size", "<u2"),
    ("unused", "<u2"),
]
MAX_ARRAYS = 2**32 - 1

_MAGIC = b"\x89FSX\r\n\x1a\n"
_PLAIN_VERSION, _VERSION = 1, 2  # Release 1 must not take the keys of samples for its own.
_HEADER = struct.Struct("<8sIIQQQIQI4xI")
HEADER_SIZE = _HEADER.size

# The header's flags
TRACKS_LOSSES = 1  # Its writer notes what it replaces, so any other change to an archive is a loss.
UNFINISHED_SHARDS = 2
MIXED_FEATURES = 4


class StaleIndexError(CorruptError):
    """The index cannot be used. Callers build another from the archives."""


class Member(NamedTuple):
    """An archive of a store, as it was when it was listed."""

    name: str  # relative to the store
    size: int
    mtime_ns: int = 0
    checksum: int | None = None  # of its last index block, if it was closed
    arrays: int = 0
    fields: Fields = ()
    has_removals: bool = False


def spans_of(members: Sequence[Member]) -> dict[str, range]:
    """The positions of each archive's arrays, by its name."""
    ends = accumulate(member.arrays for member in members)
    return {one.name: range(end - one.arrays, end) for one, end in zip(members, ends, strict=True)}


class Header(NamedTuple):
    contents: int  # a checksum of all records' checksums, in order
    arrays: int  # those that are not packed
    text_size: int
    members_size: int
    table_checksum: int
    packs_size: int = 0
    flags: int = 0
    is_plain: bool = True  # No member has fields, packs or removals.

    @property
    def bucket_bits(self) -> int:
        return max(self.arrays.bit_length() - 1, 0)

    def sections(self) -> "Sections":
        rows = HEADER_SIZE + self.text_size + -self.text_size % 8
        lengths = rows + ROW.size * self.arrays
        order = lengths + 8 * self.arrays
        buckets = order + 4 * self.arrays
        members = buckets + 4 * (2**self.bucket_bits + 1)
        packs = members + self.members_size
        table = packs + self.packs_size
        blocks = ((table - 1) >> BLOCK_BITS) + 1
        return Sections(rows, lengths, order, buckets, members, packs, table, table + 4 * blocks)


class Sections(NamedTuple):
    """Where each part starts. The text comes first, at HEADER_SIZE."""

    rows: int
    lengths: int
    order: int
    buckets: int
    members: int
    packs: int
    table: int
    end: int

    def block(self, number: int) -> slice:
        return slice(
            max(number << BLOCK_BITS, HEADER_SIZE), min((number + 1) << BLOCK_BITS, self.table)
        )


def pack_header(header: Header) -> bytes:
    start = _HEADER.pack(_MAGIC, _PLAIN_VERSION if header.is_plain else _VERSION, *header[:-1], 0)[
        :-4
    ]
    return start + crc32c(start).to_bytes(4, "little")


def lists_packs(header: bytes) -> bool:
    return len(header) == HEADER_SIZE and _HEADER.unpack(header)[-3] > 0


def parse_header(data: bytes, file_size: int) -> Header:
    if len(data) == HEADER_SIZE:
        magic, version, *fields, checksum = _HEADER.unpack(data)
        header = Header(*fields)._replace(is_plain=version == _PLAIN_VERSION)
        if (magic, checksum) == (_MAGIC, crc32c(data[:-4])) and (
            version in (_PLAIN_VERSION, _VERSION)
            and header.arrays <= MAX_ARRAYS
            and header.sections().end == file_size
        ):
            return header
    raise StaleIndexError("its header is damaged, or of another version.")


def pack_members(members: list[Member]) -> bytes:
    """Each list of fields stands once. A member that has one ends with its number."""
    lists = {
        fields: n for n, fields in enumerate(dict.fromkeys(m.fields for m in members if m.fields))
    }
    rows = [[*m[:5], lists[m.fields]] if m.fields else m[:5] for m in members]
    packed: dict[str, object] = {
        "fields": [pack_fields(fields).decode() for fields in lists],
        "members": rows,
    }
    if removals := [number for number, member in enumerate(members) if member.has_removals]:
        packed["removals"] = removals
    return json.dumps(packed if lists or removals else rows, separators=(",", ":")).encode()


def parse_members(data: bytes) -> list[Member]:
    try:
        rows, lists, removals = json.loads(data), [], []
        if isinstance(rows, dict):
            removals = rows.get("removals", [])
            rows, lists = rows["members"], [parse_fields(text.encode()) for text in rows["fields"]]
        members = [Member(*row[:5], *(lists[number] for number in row[5:])) for row in rows]
        for number in removals:
            members[number] = members[number]._replace(has_removals=True)
        # A name is joined to the store's path, so it must not lead out of the store.
        if all(
            not {"", ".."} & set(member.name.split("/")) and min(member.size, member.arrays) >= 0
            for member in members
        ):
            return members
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        pass
    raise StaleIndexError("its list of archives is malformed.")
