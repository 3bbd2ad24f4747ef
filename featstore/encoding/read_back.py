"""Reads back the blocks that a conversion has just appended, before they count as stored."""

from collections.abc import Sequence
from contextlib import suppress

from featstore import groups
from featstore.archive.appender import Written
from featstore.archive.fetch import fetch_record
from featstore.archive.packs import fetch_pack
from featstore.codecs.arrays import Encoded, TemporaryChunks
from featstore.codecs.blocks import Block, EncodedPack
from featstore.codecs.rows import join_slots
from featstore.encoding.measuring import mismatch_error
from featstore.errors import CorruptError, quoted
from featstore.format.archive_index import Entry
from featstore.format.pack import PackDescriptor, RowRun
from featstore.format.record import parse_key
from featstore.format.row_ids import Strings
from featstore.format.sample import keys_of_slots, pack_cell, slots_of
from featstore.reading.read import fetch_just_written
from featstore.storage.source import Source, run_plan


def read_back(archive: Source, written: Sequence[Written]) -> None:
    """Raises unless the archive holds each block as it was encoded."""
    in_memory: list[tuple[str, Encoded, Block]] = []  # These records are fetched together.
    for block, stored in written:
        if isinstance(block, EncodedPack):
            assert isinstance(stored, PackDescriptor)
            if not _has_pack(archive, stored, block):
                raise _mismatch(archive, block)
            continue
        assert isinstance(stored, Entry)
        keys = keys_of_slots(stored.key)
        for slot, (key, content) in enumerate(zip(keys, block.slots, strict=True)):
            if isinstance(content, bytes):
                offset = slots_of(stored.key)[slot].offset
                cell = pack_cell(offset, content, stored.checksum)
                if archive.read(offset, len(cell)) != cell:
                    raise _mismatch(archive, block)
            elif not isinstance(content.chunks, TemporaryChunks):
                in_memory.append((key, content, block))
            elif not _has_large_record(archive, key, content):
                raise _mismatch(archive, block)
    if in_memory:
        fetched = fetch_just_written(archive.location, [key for key, _, _ in in_memory])
        for piece, (_, record, block) in zip(fetched, in_memory, strict=True):
            if not piece.has_chunks_of(record.slice("")):
                raise _mismatch(archive, block)


def _mismatch(archive: Source, block: Block) -> CorruptError:
    return mismatch_error(f"{archive.location}: {quoted(block.first_id)}")


def _has_large_record(archive: Source, key: str, record: Encoded) -> bool:
    layout, bounds = record.layout, parse_key(key)
    step = layout.chunk_frames * max(groups.PIECE_BYTES // max(record.sizes()), 1)
    for start in range(0, layout.frames, step):
        plan = fetch_record(str(archive.location), archive.size, bounds, start, start + step, None)
        if not run_plan(plan, archive.read).has_chunks_of(record.slice("", start, start + step)):
            return False
    return True


def _has_pack(archive: Source, expected: PackDescriptor, pack: EncodedPack) -> bool:
    payload = join_slots(pack.columns, expected.payload, expected.seal)
    plan = fetch_pack(RowRun(expected.offset, expected.payload, 0), expected.seal)
    with suppress(CorruptError):
        if _comparable(run_plan(plan, archive.read)) == _comparable(expected):
            return archive.read(expected.payload, len(payload)) == payload
    return False


def _comparable(pack: PackDescriptor) -> list[object]:
    """Returns a descriptor's contents without NumPy arrays, so that `==` compares them."""
    layouts, parameters, sizes = pack.head
    labels = [
        (label.data, label.bounds.tobytes()) if isinstance(label, Strings) else label
        for label in (pack.ids, pack.attrs, pack.row_attrs)
    ]
    return [*labels, layouts, parameters, sizes.astype("int64").tobytes()]
