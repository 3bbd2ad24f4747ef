"""The section of a store index that lists packed rows (spec/packs.md).

It copies what a read needs from each pack's descriptor, so a row is one read of its archive.
Offsets in it count from its start.
"""

import struct
from typing import NamedTuple

import numpy as np

from featstore.format.layout import Array

NUMBERED, VARIED = 0, 2**16  # in place of the size that all ids of a run have
RUN_DTYPE = np.dtype(
    [
        ("position", "<u4"),  # of its first row, in the store
        ("rows", "<u4"),
        ("first", "<u4"),  # its first row's number in the pack
        ("archive", "<u4"),
        ("seal", "<u4"),
        ("id_size", "<u4"),
        ("has_attrs", "<u4"),
        ("descriptor_size", "<u4"),
        ("payload", "<u8"),
        ("bounds", "<u8"),  # the offset of its slots' bounds
        ("ids", "<u8"),  # the offset of its ids, or the first number
    ]
)
COLUMN_DTYPE = np.dtype(
    [("offset", "<u8"), ("layout_size", "<u4"), ("parameters_size", "<u4"), ("frames", "<u4")]
)
NAME_DTYPE = np.dtype([("tag", "u1"), ("position", "<u4")])
_TRAILER = struct.Struct("<QQQQII")
TRAILER_SIZE = _TRAILER.size


class PackTrailer(NamedTuple):
    data_size: int
    runs: int
    columns: int
    names: int  # the rows whose ids are text
    slots: int  # in each row
    ids_checksum: int

    @property
    def bucket_bits(self) -> int:
        return min(max(self.names.bit_length() - 4, 0), 24)

    def sizes(self) -> list[int]:
        """Of the data, the runs, each run's columns, the columns, the buckets and the names."""
        return [
            self.data_size,
            RUN_DTYPE.itemsize * self.runs,
            4 * self.runs * self.slots,
            COLUMN_DTYPE.itemsize * self.columns,
            4 * (2**self.bucket_bits + 1),
            NAME_DTYPE.itemsize * self.names,
        ]


def pack_trailer(trailer: PackTrailer) -> bytes:
    return _TRAILER.pack(*trailer)


def parse_trailer(data: bytes) -> PackTrailer:
    return PackTrailer(*_TRAILER.unpack(data))


def buckets_of(hashes: Array, bits: int) -> Array:
    return (hashes >> np.uint64(32) >> np.uint64(32 - bits)).astype(np.int64)


def tags_of(hashes: Array) -> Array:
    return (hashes >> np.uint64(32)).astype(np.uint8)
