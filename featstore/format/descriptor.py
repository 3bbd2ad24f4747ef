"""A record's descriptor: the lead, the label (id and attributes), and the locator."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from featstore.errors import CorruptError
from featstore.format.blocks import LEAD_SIZE, RECORD, Lead, pack_lead, parse_lead
from featstore.format.checksum import crc32c_at, hash_id
from featstore.format.chunk_table import Payload
from featstore.format.keys import format_key, is_parsed_by_lhotse, with_check
from featstore.format.layout import FindCodec, Layout
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.locator import Locator, locator_size, pack_locator, parse_locator
from featstore.format.text import decode_attrs, decode_id

_LABEL = struct.Struct("<IH")  # the sizes of the descriptor and of the id
_TAGGED = struct.Struct("<BI")
ATTRS_TAG = 1
PREFIX_SIZE = LEAD_SIZE + _LABEL.size


class Descriptor(NamedTuple):
    id: str
    attrs: dict[str, Any]
    locator: Locator
    offset: int  # of the first chunk
    row_key: str = ""  # of a packed row, whose locator is made up from its pack's descriptor

    @property
    def key(self) -> str:
        """The key that users get. Empty for a sample's number or short text, which has none."""
        return self.place if is_parsed_by_lhotse(self.locator.layout) else self.checked_key

    @property
    def checked_key(self) -> str:
        return self.row_key or (self.place and with_check(self.place, self.locator.check))

    @property
    def place(self) -> str:
        """A record's key without its check."""
        return format_key(self.offset, self.locator.sizes) if self.locator.sizes else ""


class Label(NamedTuple):
    lead: Lead | None
    id: bytes
    tagged: dict[int, bytes]


def pack_descriptor(
    offset: int,
    id: bytes,
    attrs: bytes,
    layout: Layout,
    payload: Payload,
) -> bytes:
    """The descriptor of a record that starts at `offset`."""
    rest = locator_size(layout, len(payload.sizes), payload.digest)
    label = pack_label(offset, RECORD, id, {ATTRS_TAG: attrs}, rest, sum(payload.sizes))
    size = len(label) + rest
    return label + pack_locator(offset + size, layout, payload, hash_id(id), size)


def pack_label(
    offset: int, kind: bytes, id: bytes, tagged: Mapping[int, bytes], rest: int, body: int
) -> bytes:
    """With the lead. The descriptor has `rest` more bytes, and then the block has `body`."""
    extras = b"".join(_TAGGED.pack(tag, len(data)) + data for tag, data in tagged.items() if data)
    size = PREFIX_SIZE + len(id) + len(extras) + 4 + rest
    label = _LABEL.pack(size, len(id)) + id + extras
    checksum = crc32c_at(offset, label).to_bytes(4, "little")
    return pack_lead(offset, kind, size + body) + label + checksum


def descriptor_size(offset: int, prefix: bytes, record_size: int) -> int:
    """The size that a record's first PREFIX_SIZE bytes claim for its descriptor."""
    size = _LABEL.unpack_from(prefix, LEAD_SIZE)[0] if len(prefix) >= PREFIX_SIZE else 0
    if not PREFIX_SIZE < size <= min(record_size, MAX_DESCRIPTOR_BYTES):
        raise damaged(offset)
    return int(size)


def parse_descriptor(offset: int, data: bytes, find_codec: FindCodec) -> Descriptor:
    """The descriptor that is exactly `data`, at `offset`."""
    locator = parse_locator(offset + len(data), data, find_codec)
    label = parse_label(offset, data, len(data) - locator.size)
    if (
        label.lead != Lead(RECORD, len(data) + sum(locator.sizes))
        or len(data) != locator.descriptor_size
        or hash_id(label.id) != locator.id_hash
    ):
        raise damaged(offset)
    attrs = decode_attrs(label.tagged.get(ATTRS_TAG, b""))
    return Descriptor(decode_id(label.id), attrs, locator, offset + len(data))


def parse_label(offset: int, descriptor: bytes, end: int) -> Label:
    """The lead and the label, which are the descriptor's first `end` bytes."""
    end -= 4
    if end <= PREFIX_SIZE or crc32c_at(offset, descriptor[LEAD_SIZE:end]) != int.from_bytes(
        descriptor[end : end + 4], "little"
    ):
        raise damaged(offset)
    size, id_size = _LABEL.unpack_from(descriptor, LEAD_SIZE)
    id_end = PREFIX_SIZE + id_size
    if size != len(descriptor) or not PREFIX_SIZE < id_end <= end:
        raise damaged(offset)
    tagged = _parse_tagged(offset, descriptor[id_end:end])
    return Label(parse_lead(offset, descriptor), descriptor[PREFIX_SIZE:id_end], tagged)


def guess_id(prefix: bytes) -> str | None:
    """The id that a damaged record's first bytes seem to hold. For messages only."""
    if len(prefix) <= PREFIX_SIZE:
        return None
    id_size = _LABEL.unpack_from(prefix, LEAD_SIZE)[1]
    id = prefix[PREFIX_SIZE : PREFIX_SIZE + id_size]
    # The locator holds the id's hash, so finding that nearby confirms the guess.
    # A sample's have its upper half, and then a descriptor size of 0.
    hashed = hash_id(id).to_bytes(8, "little")
    confirmed = id and (hashed in prefix or hashed[4:] + bytes(4) in prefix)
    return id.decode(errors="replace") if confirmed else None


def _parse_tagged(offset: int, data: bytes) -> dict[int, bytes]:
    tagged, at = {}, 0
    while at < len(data):
        if at + _TAGGED.size > len(data):
            raise damaged(offset)
        tag, size = _TAGGED.unpack_from(data, at)
        at += _TAGGED.size + size
        if at > len(data):
            raise damaged(offset)
        tagged[tag] = data[at - size : at]
    return tagged


def damaged(offset: int) -> CorruptError:
    return CorruptError(f"the descriptor at byte {offset:,} is damaged.")
