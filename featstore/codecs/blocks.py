"""Encoded items, as the encoder hands them to an archive: one item, or a pack of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featstore.codecs.arrays import Encoded
from featstore.codecs.rows import EncodedRows
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import PLAIN_FIELDS, Fields
from featstore.format.layout import Array
from featstore.format.row_ids import RowIds, Strings, count_of, id_at, part_of, texts_of

STRING_CHUNK_BYTES = 2**22  # Long text or bytes are a record with chunks of this size.

# Upper bounds on the bytes that describe a pack, each of its columns, and each size in it.
_PACK_OVERHEAD, _COLUMN_OVERHEAD, _SIZE_BYTES = 512, 160, 5
_SLOT_OVERHEAD, _CHUNK_OVERHEAD = 256, 32  # the same for an item's slot, and for a chunk
_LEAST_CUT_ROWS = 256  # A pack is not cut for an archive that has room for fewer.


class Rounding(NamedTuple):
    """How far an item's stored values are from those that were given."""

    id: str
    largest: float  # of any one value
    relative: float | None  # the norm of the errors over that of the values, if it was measured


class EncodedItem(NamedTuple):
    """A plain array or a sample."""

    id: str
    attrs: bytes
    slots: Sequence[bytes | Encoded]  # A cell's content is bytes.
    fields: Fields = PLAIN_FIELDS
    errors: Sequence[Rounding] = ()

    @property
    def first_id(self) -> str:
        return self.id

    def all_ids(self) -> list[str]:
        return [self.id]

    def value_count(self) -> int:
        return sum(math.prod(one.layout.shape) for one in self.slots if not isinstance(one, bytes))

    def packed_rows(self) -> int:
        return 0

    def least_size(self) -> int:
        """Returns the bytes of the id (in the block and in the index), attributes and values."""
        size = 2 * len(self.id) + len(self.attrs)
        for slot in self.slots:
            size += len(slot) if isinstance(slot, bytes) else sum(slot.sizes())
        return size

    def most_size(self) -> int:
        """Returns an upper bound on the bytes that the block takes in an archive."""
        size = self.least_size()
        for slot in self.slots:
            chunks = 0 if isinstance(slot, bytes) else len(slot.chunks)
            size += _SLOT_OVERHEAD + _CHUNK_OVERHEAD * chunks
        return size

    def cut(self, room: int) -> list["EncodedItem"]:
        return [self]


class EncodedPack(NamedTuple):
    """Small items of one shape, which will share a descriptor."""

    ids: RowIds
    attrs: bytes | Strings  # for all rows, or for each
    columns: Sequence[EncodedRows]  # by slot
    fields: Fields = PLAIN_FIELDS
    errors: Sequence[Rounding] = ()

    @property
    def first_id(self) -> str:
        return id_at(self.ids, 0)

    def all_ids(self) -> list[str]:
        return texts_of(self.ids)

    def value_count(self) -> int:
        shapes = (self.columns[field.slot].layout.shape for field in self.fields if field.is_array)
        return count_of(self.ids) * sum(map(math.prod, shapes))

    def packed_rows(self) -> int:
        return count_of(self.ids)

    def least_size(self) -> int:
        """Returns the bytes of the smallest part that is worth cutting off."""
        return int(self._running_sizes()[:_LEAST_CUT_ROWS][-1])

    def most_size(self) -> int:
        return int(self._running_sizes()[-1])

    def cut(self, room: int) -> list["EncodedPack"]:
        """Returns the rows that fit in `room` bytes, at least one, and then the rest if any."""
        sizes = self._running_sizes()
        fitting = max(int(sizes.searchsorted(room, "right")), 1)
        if fitting == len(sizes):
            return [self]
        return [self._part(0, fitting), self._part(fitting, len(sizes))]

    def _part(self, start: int, stop: int) -> "EncodedPack":
        attrs = self.attrs if isinstance(self.attrs, bytes) else self.attrs.part(start, stop)
        columns = [column.part(start, stop) for column in self.columns]
        return self._replace(ids=part_of(self.ids, start, stop), attrs=attrs, columns=columns)

    def _running_sizes(self) -> Array:
        """Returns upper bounds on the bytes of a pack of the first row, of the first two, etc."""
        sizes = np.zeros(count_of(self.ids), np.int64)
        shared = _PACK_OVERHEAD
        for column in self.columns:
            sizes += column.sizes + CHECKSUM_SIZE + _SIZE_BYTES
            shared += len(column.parameters) + _COLUMN_OVERHEAD
        for label in (self.ids, self.attrs):
            if isinstance(label, Strings):
                sizes += label.sizes + _SIZE_BYTES
                shared += 2 * int(label.sizes[0])  # The first id also names the pack.
            elif isinstance(label, bytes):
                shared += len(label)
        return shared + np.cumsum(sizes)


Block = EncodedItem | EncodedPack
