"""Index blocks. Each lists the ids and keys of the items written since the previous index."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from featstore.errors import CorruptError
from featstore.format import zstd
from featstore.format.blocks import (
    FIELDS_INDEX,
    INDEX,
    INDEXES,
    LEAD_SIZE,
    Lead,
    crc32c_at,
    pack_lead,
    parse_lead,
)
from featstore.format.fields import Fields, as_stored, pack_fields, parse_fields
from featstore.format.layout import Array
from featstore.format.limits import MAX_INDEX_BYTES, MAX_VALUES
from featstore.format.text import decode_id

_HEAD = struct.Struct("<QII")  # the previous index's offset and checksum, and the entry count
_TRAILER = struct.Struct("<QI")  # this block's offset and checksum
TRAILER_SIZE = _TRAILER.size
LINK_SIZE = LEAD_SIZE + _HEAD.size
_COLUMNS = ("<u8", "<u4", "<u4", "<u2")
_ROW_SIZE = 18
_TARGET_BYTES = 2**22


class Link(NamedTuple):
    """A reference to an index block.

    Its checksum covers the block's own link to the previous index, and so every listed item.
    """

    offset: int = 0
    checksum: int = 0


class Entry(NamedTuple):
    """One record, one sample, or one run of packed rows."""

    id: str
    key: str
    frames: int
    checksum: int  # the locator's checksum, or the seal of a sample or a pack

    @property
    def is_pack(self) -> bool:
        """Whether it lists rows. Its `id` is then the first row's, and `frames` counts them."""
        return self.key.startswith("#")

    @property
    def offset(self) -> int:
        """The offset of a record's payload or of another block, or -1 for a malformed key."""
        number = self.key.removeprefix("#").partition(",")[0]
        return int(number) if len(number) <= 15 and number.isdecimal() else -1


class Entries(NamedTuple):
    """Many entries, held as columns so that they need no Python object each."""

    frames: Array
    checksums: Array
    key_sizes: Array
    id_sizes: Array
    text: bytes  # each id, then its key

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Entries":
        ids = [entry.id.encode() for entry in entries]
        return cls(
            np.array([entry.frames for entry in entries], _COLUMNS[0]),
            np.array([entry.checksum for entry in entries], _COLUMNS[1]),
            np.array([len(entry.key) for entry in entries], _COLUMNS[2]),
            np.array([len(id) for id in ids], _COLUMNS[3]),
            b"".join(id + entry.key.encode() for id, entry in zip(ids, entries, strict=True)),
        )

    @property
    def fullness(self) -> float:
        """The share of an index block that these entries fill. `in_blocks` starts another at 1."""
        return (_ROW_SIZE * len(self.frames) + len(self.text)) / _TARGET_BYTES

    @property
    def has_packs(self) -> bool:
        """Whether any entry is a run of rows."""
        if b"#" not in self.text:
            return False
        keys = (self.starts() + self.id_sizes)[self.key_sizes > 0]
        return bool((np.frombuffer(self.text, np.uint8)[keys] == ord("#")).any())

    def starts(self) -> Array:
        """Returns the offset in `text` at which each entry begins."""
        sizes = self.key_sizes.astype(np.int64) + self.id_sizes
        starts: Array = np.cumsum(sizes) - sizes
        return starts

    def each(self) -> Iterator[Entry]:
        at = 0
        columns = (column.tolist() for column in self[:4])
        for frames, checksum, key_size, id_size in zip(*columns, strict=True):
            id = self.text[at : at + id_size]
            key = self.text[at + id_size : at + id_size + key_size]
            yield Entry(decode_id(id), key.decode("latin-1"), frames, checksum)
            at += id_size + key_size


def in_blocks(entries: Iterable[Entry]) -> Iterator[Entries]:
    """Groups entries so that each group stays well under the limit of an index block."""
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += _ROW_SIZE + len(entry.id) + len(entry.key)
        if size >= _TARGET_BYTES:
            yield Entries.of(group)
            group, size = [], 0
    if group:
        yield Entries.of(group)


def pack_index(
    offset: int, previous: Link, entries: Entries, fields: Fields = (), kind: bytes | None = None
) -> bytes:
    """Returns an index block for `offset`. Pass `kind` to make a removal."""
    body = zstd.compress(b"".join(column.tobytes() for column in entries[:4]) + entries.text)
    kind = kind or (FIELDS_INDEX if as_stored(fields) or entries.has_packs else INDEX)
    if kind != INDEX:
        names = pack_fields(fields)
        body = len(names).to_bytes(4, "little") + names + body
    lead = pack_lead(offset, kind, LINK_SIZE + len(body) + TRAILER_SIZE)
    head = lead + _HEAD.pack(*previous, len(entries.frames))
    block = head + body + offset.to_bytes(8, "little")
    return block + crc32c_at(offset, block[LEAD_SIZE:]).to_bytes(4, "little")


def pack_chain(
    offset: int, link: Link, groups: Iterable[Entries], fields: Fields, kind: bytes | None = None
) -> bytes:
    """Returns an index block for each group. The first is at `offset`, and follows `link`."""
    chain = bytearray()
    for entries in groups:
        chain += (block := pack_index(offset + len(chain), link, entries, fields, kind))
        link = parse_trailer(block)
    return bytes(chain)


def pack_names(offset: int, fields: Fields, kind: bytes | None = None) -> bytes:
    """Returns the two blocks that name the fields before an archive's first sample.

    Samples do not store the names, and a killed writer adds no index to repeat them. So they are
    written twice, in case one copy is damaged.
    """
    first = pack_index(offset, Link(), Entries.of([]), fields, kind)
    return first + pack_index(offset + len(first), Link(), Entries.of([]), fields, kind)


def add_removal(
    chain: bytes, offset: int, link: Link, entries: Iterable[Entry], fields: Fields, kind: bytes
) -> bytes:
    """Returns `chain`, which is for `offset` and follows `link`, and then a removal of `entries`.

    The removal is written twice, so that damage to one copy does not bring an array back.
    """
    link, groups = parse_trailer(chain) if chain else link, list(in_blocks(entries))
    return chain + pack_chain(offset + len(chain), link, groups * 2, fields, kind)


def parse_trailer(data: bytes) -> Link:
    """Returns the link in the last bytes of `data`. It is unverified until `check_index` passes."""
    return Link(*_TRAILER.unpack(data[-TRAILER_SIZE:]))


def parse_previous(start: bytes) -> Link:
    """Returns the link to the previous index, given a block's first LINK_SIZE bytes."""
    return Link(*_HEAD.unpack_from(start, LEAD_SIZE)[:2])


def check_index(offset: int, block: bytes) -> None:
    """Raises `CorruptError` unless `block` is an intact index that belongs at `offset`."""
    if (
        len(block) < LINK_SIZE + TRAILER_SIZE
        or parse_lead(offset, block) not in [Lead(kind, len(block)) for kind in INDEXES]
        or parse_trailer(block) != Link(offset, crc32c_at(offset, block[LEAD_SIZE:-4]))
    ):
        raise CorruptError(f"the archive index at byte {offset:,} is damaged.")


def kind_of_index(block: bytes) -> bytes:
    return block[3:4]


def fields_of_index(block: bytes) -> Fields:
    """Returns the fields of the archive's samples, from a block that passed `check_index`."""
    start = _entries_start(block)
    return parse_fields(block[LINK_SIZE + 4 : start]) if start > LINK_SIZE else ()


def parse_index(block: bytes) -> Entries:
    """Returns the entries of a block that passed `check_index`."""
    count = _HEAD.unpack_from(block, LEAD_SIZE)[2]
    body = zstd.decompress(
        block[_entries_start(block) : -TRAILER_SIZE], count * _ROW_SIZE, MAX_INDEX_BYTES
    )
    columns, at = [], 0
    for dtype in _COLUMNS:
        columns.append(np.frombuffer(body, dtype, count, at))
        at += columns[-1].nbytes
    frames, checksums, key_sizes, id_sizes = columns
    text_size = int(key_sizes.sum(dtype=np.int64)) + int(id_sizes.sum(dtype=np.int64))
    if text_size != len(body) - at or not id_sizes.all() or frames.max(initial=0) > MAX_VALUES:
        raise CorruptError("an archive index contradicts itself.")
    return Entries(frames, checksums, key_sizes, id_sizes, body[at:])


def _entries_start(block: bytes) -> int:
    if kind_of_index(block) == INDEX:
        return LINK_SIZE
    return LINK_SIZE + 4 + int.from_bytes(block[LINK_SIZE : LINK_SIZE + 4], "little")
