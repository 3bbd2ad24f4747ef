"""The bytes of a store index (spec/format.md), and of its section for packs (spec/packs.md).

The section for packs copies what a read needs from each pack's descriptor, so that a row takes one
read of its archive. Offsets in that section count from its start.
"""

import json
import os
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from featstore.errors import StaleIndexError
from featstore.format.blocks import crc32c
from featstore.format.fields import PLAIN_FIELDS, Fields, pack_fields, parse_fields

BLOCK_BITS = 16
ROW_DTYPE = np.dtype(
    [
        ("text", "<u8"),  # the offset of the record's id, which its key follows
        ("id_hash", "<u8"),
        ("key_size", "<u4"),
        ("checksum", "<u4"),
        ("archive", "<u4"),
        ("id_size", "<u2"),
        ("unused", "<u2"),
    ]
)
MAX_ARRAYS = 2**32 - 1

_MAGIC = b"\x89FSX\r\n\x1a\n"
# Version 2 keeps release 1 from reading the keys of samples as those of plain arrays.
_FIRST_VERSION, _VERSION = 1, 2
_HEADER = struct.Struct("<8sIIQQQIQI4xI")
HEADER_SIZE = _HEADER.size

# The header's flags
TRACKS_LOSSES = 1  # Replaced archives get notes, so any other change to an archive is a loss.
UNFINISHED_SHARDS = 2
MIXED_FEATURES = 4

NUMBERED, VARIED = 0, 2**16  # special values of a run's `id_size`
RUN_DTYPE = np.dtype(
    [
        ("position", "<u4"),  # the position of the run's first row in the store
        ("rows", "<u4"),
        ("first", "<u4"),  # that row's number in its pack
        ("archive", "<u4"),
        ("seal", "<u4"),
        ("id_size", "<u4"),
        ("has_attrs", "<u4"),
        ("descriptor_size", "<u4"),
        ("payload", "<u8"),
        ("bounds", "<u8"),  # the offset of the bounds of the run's slots
        ("ids", "<u8"),  # the offset of the run's ids, or the number of its first row
    ]
)
COLUMN_DTYPE = np.dtype(
    [("offset", "<u8"), ("layout_size", "<u4"), ("parameters_size", "<u4"), ("frames", "<u4")]
)
NAME_DTYPE = np.dtype([("tag", "u1"), ("position", "<u4")])
PACK_TRAILER = struct.Struct("<QQQQII")


class Member(NamedTuple):
    """An archive of a store, as it was when it was listed."""

    name: str  # relative to the store
    size: int
    mtime_ns: int = 0
    checksum: int | None = None  # of the archive's last index block, if the archive was closed
    arrays: int = 0
    fields: Fields = PLAIN_FIELDS
    has_removals: bool = False


def spans_of(members: Sequence[Member]) -> dict[str, range]:
    """Returns the range of positions of each archive, by its name."""
    ends = accumulate(member.arrays for member in members)
    return {one.name: range(end - one.arrays, end) for one, end in zip(members, ends, strict=True)}


class Header(NamedTuple):
    contents: int  # a checksum of every item's checksum, in the store's order
    arrays: int  # the number of records, which leaves out packed rows
    text_size: int
    members_size: int
    table_checksum: int
    packs_size: int = 0
    flags: int = 0
    is_version_1: bool = True  # No member has fields, packs or removals.

    @property
    def bucket_bits(self) -> int:
        return max(self.arrays.bit_length() - 1, 0)

    def sections(self) -> "Sections":
        rows = HEADER_SIZE + self.text_size + -self.text_size % 8
        lengths = rows + ROW_DTYPE.itemsize * self.arrays
        order = lengths + 8 * self.arrays
        buckets = order + 4 * self.arrays
        members = buckets + 4 * (2**self.bucket_bits + 1)
        packs = members + self.members_size
        table = packs + self.packs_size
        blocks = ((table - 1) >> BLOCK_BITS) + 1
        return Sections(rows, lengths, order, buckets, members, packs, table, table + 4 * blocks)


class Sections(NamedTuple):
    """The offset of each section. The text comes first, at HEADER_SIZE."""

    rows: int
    lengths: int
    order: int
    buckets: int
    members: int
    packs: int
    table: int
    end: int


def pack_header(header: Header) -> bytes:
    version = _FIRST_VERSION if header.is_version_1 else _VERSION
    start = _HEADER.pack(_MAGIC, version, *header[:-1], 0)[:-4]
    return start + crc32c(start).to_bytes(4, "little")


def parse_header(data: bytes, file_size: int) -> Header:
    if len(data) == HEADER_SIZE:
        magic, version, *fields, checksum = _HEADER.unpack(data)
        header = Header._make((*fields, version == _FIRST_VERSION))
        if (magic, checksum) == (_MAGIC, crc32c(data[:-4])) and (
            version in (_FIRST_VERSION, _VERSION)
            and header.arrays <= MAX_ARRAYS
            and header.sections().end == file_size
        ):
            return header
    raise StaleIndexError("its header is damaged, or of another version.")


def pack_members(members: list[Member]) -> bytes:
    """Encodes the archives.

    Each list of fields is stored once, and members refer to it by number.
    """
    named = dict.fromkeys(member.fields for member in members if member.fields != PLAIN_FIELDS)
    lists = {fields: number for number, fields in enumerate(named)}
    rows = [[*m[:5], lists[m.fields]] if m.fields in lists else m[:5] for m in members]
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
            lists = [parse_fields(text.encode()) or PLAIN_FIELDS for text in rows["fields"]]
            rows = rows["members"]
        members = [Member(*row[:5], *(lists[number] for number in row[5:])) for row in rows]
        for number in removals:
            members[number] = members[number]._replace(has_removals=True)
        if all(_stays_inside(one.name) and min(one.size, one.arrays) >= 0 for one in members):
            return members
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        pass
    raise StaleIndexError("its list of archives is malformed.")


def _stays_inside(name: str) -> bool:
    """A name is joined to the store's path, so it must not lead out of the store."""
    parts = name.replace(os.sep, "/").split("/")
    return not ({"", ".."} & set(parts) or os.path.splitdrive(name)[0])


class PackTrailer(NamedTuple):
    """The end of the section for packs, which says how large its parts are."""

    data_size: int
    runs: int
    columns: int
    names: int  # the number of rows whose ids are text
    slots: int  # the number of slots in each row
    ids_checksum: int

    @property
    def bucket_bits(self) -> int:
        return min(max(self.names.bit_length() - 4, 0), 24)

    def sizes(self) -> list[int]:
        """Returns the sizes of the data, runs, each run's columns, columns, buckets and names."""
        return [
            self.data_size,
            RUN_DTYPE.itemsize * self.runs,
            4 * self.runs * self.slots,
            COLUMN_DTYPE.itemsize * self.columns,
            4 * (2**self.bucket_bits + 1),
            NAME_DTYPE.itemsize * self.names,
        ]
