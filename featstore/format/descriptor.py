"""A record's descriptor: the lead, the label (id and attributes), and the locator."""

import struct
from typing import Any, NamedTuple

from featstore.errors import CorruptError
from featstore.format.blocks import LEAD_SIZE, RECORD, Lead, pack_lead, parse_lead
from featstore.format.checksum import crc32c_at, hash_id
from featstore.format.chunk_table import Payload
from featstore.format.keys import format_key
from featstore.format.layout import FindCodec, Layout
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.locator import Locator, locator_size, pack_locator, parse_locator
from featstore.format.text import decode_attrs, decode_id

_LABEL = struct.Struct("<IH")  # the sizes of the descriptor and of the id
_FIELD = struct.Struct("<BI")
_ATTRS_FIELD = 1
PREFIX_SIZE = LEAD_SIZE + _LABEL.size


class Descriptor(NamedTuple):
    id: str
    attrs: dict[str, Any]
    locator: Locator
    offset: int  # of the first chunk

    @property
    def key(self) -> str:
        return format_key(self.offset, self.locator.sizes)


def pack_descriptor(
    offset: int,
    id: bytes,
    attrs: bytes,
    layout: Layout,
    payload: Payload,
) -> bytes:
    """The descriptor of a record that starts at `offset`."""
    fields = _FIELD.pack(_ATTRS_FIELD, len(attrs)) + attrs if attrs else b""
    size = PREFIX_SIZE + len(id) + len(fields) + 4
    size += locator_size(layout, len(payload.sizes), payload.digest)
    label = _LABEL.pack(size, len(id)) + id + fields
    return b"".join(
        (
            pack_lead(offset, RECORD, size + sum(payload.sizes)),
            label,
            crc32c_at(offset, label).to_bytes(4, "little"),
            pack_locator(offset + size, layout, payload, hash_id(id), size),
        )
    )


def descriptor_size(offset: int, prefix: bytes, record_size: int) -> int:
    """The size that a record's first PREFIX_SIZE bytes claim for its descriptor."""
    size = _LABEL.unpack_from(prefix, LEAD_SIZE)[0] if len(prefix) >= PREFIX_SIZE else 0
    if not PREFIX_SIZE < size <= min(record_size, MAX_DESCRIPTOR_BYTES):
        raise _damaged(offset)
    return int(size)


def parse_descriptor(offset: int, data: bytes, find_codec: FindCodec) -> Descriptor:
    """The descriptor that is exactly `data`, at `offset`."""
    locator = parse_locator(offset + len(data), data, find_codec)
    label_end = len(data) - locator.size - 4
    if (
        label_end <= PREFIX_SIZE
        or parse_lead(offset, data) != Lead(RECORD, len(data) + sum(locator.sizes))
        or crc32c_at(offset, data[LEAD_SIZE:label_end])
        != int.from_bytes(data[label_end : label_end + 4], "little")
    ):
        raise _damaged(offset)
    size, id_size = _LABEL.unpack_from(data, LEAD_SIZE)
    id_end = PREFIX_SIZE + id_size
    id = data[PREFIX_SIZE:id_end]
    if (
        not size == len(data) == locator.descriptor_size
        or not PREFIX_SIZE < id_end <= label_end
        or hash_id(id) != locator.id_hash
    ):
        raise _damaged(offset)
    attrs = decode_attrs(_find_attrs(offset, data[id_end:label_end]))
    return Descriptor(decode_id(id), attrs, locator, offset + len(data))


def guess_id(prefix: bytes) -> str | None:
    """The id that a damaged record's first bytes seem to hold. For messages only."""
    if len(prefix) <= PREFIX_SIZE:
        return None
    id_size = _LABEL.unpack_from(prefix, LEAD_SIZE)[1]
    id = prefix[PREFIX_SIZE : PREFIX_SIZE + id_size]
    # The locator holds the id's hash, so finding that nearby confirms the guess.
    confirmed = id and hash_id(id).to_bytes(8, "little") in prefix
    return id.decode(errors="replace") if confirmed else None


def _find_attrs(offset: int, fields: bytes) -> bytes:
    attrs, at = b"", 0
    while at < len(fields):
        if at + _FIELD.size > len(fields):
            raise _damaged(offset)
        tag, size = _FIELD.unpack_from(fields, at)
        at += _FIELD.size + size
        if at > len(fields):
            raise _damaged(offset)
        if tag == _ATTRS_FIELD:
            attrs = fields[at - size : at]
    return attrs


def _damaged(offset: int) -> CorruptError:
    return CorruptError(f"the descriptor at byte {offset:,} is damaged.")
