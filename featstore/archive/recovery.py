"""Writes a new archive that has the intact blocks of a damaged one, each at its old offset."""

from collections.abc import Iterator
from typing import IO

from featstore.archive.listing import Removals, without_repeats
from featstore.archive.packs import entries_of_kept
from featstore.archive.strict_scan import CheckedPack
from featstore.archive.survey import Survey
from featstore.format import blocks
from featstore.format.archive_index import (
    Entry,
    Link,
    add_removal,
    in_blocks,
    pack_chain,
    pack_names,
)
from featstore.runs import PAGE_BYTES
from featstore.storage.source import Source


def write_recovered(source: Source, survey: Survey, file: IO[bytes]) -> Iterator[int]:
    """Writes what the survey finds intact to an empty file, and yields the size of each block."""
    file.write(blocks.pack_header())
    entries: list[Entry] = []
    first = 0  # the offset of the first block that is copied
    for block, entry in survey.intact():
        yield block.end - block.offset
        if block.kind == blocks.PACK:
            if not survey.checked.is_intact.any():
                continue
            entries += _copy_pack(survey, survey.checked, file)
        elif entry or block.kind.islower():  # A lower-case kind is one that readers may skip.
            _copy(survey, block.offset, block.end, file)
            entries += [entry] if entry else []
        else:
            continue
        first = first or block.offset
    if (cut := survey.cut) and cut.is_intact.any():
        first = first or cut.pack.offset
        survey.count(int(cut.is_intact.sum()))
        entries += _copy_pack(survey, cut, file)
    # The offset of a lost record stays taken, so that its key can never name a later one.
    if survey.findings.damaged and source.size - file.tell() >= blocks.LEAD_SIZE:
        _pad_to(source.size, file)
    _write_indexes(source, survey, entries, first, file)


def _write_indexes(
    source: Source, survey: Survey, entries: list[Entry], first: int, file: IO[bytes]
) -> None:
    fields, kind = survey.fields, blocks.CACHE_INDEX if survey.is_cache else None
    if fields and entries:
        # The names go before the first block, as a writer puts them, if they fit there.
        end, names = file.tell(), pack_names(blocks.HEADER_SIZE, fields, kind)
        spare = first - blocks.HEADER_SIZE - len(names)
        if spare == 0 or spare >= blocks.LEAD_SIZE:
            file.seek(blocks.HEADER_SIZE)
            file.write(names + (blocks.pack_padding(first - spare, spare) if spare else b""))
            file.seek(end)
        else:
            file.write(pack_names(end, fields, kind))
    entries, end = without_repeats(source, entries), file.tell()
    chain = pack_chain(end, Link(), in_blocks(entries), fields, kind)
    for kind, removed in survey.removals().items():  # Removed items keep their keys, but not ids.
        _, hidden = Removals(removed).split(source, entries)
        chain = add_removal(chain, end, Link(), hidden, fields, kind)
    file.write(chain)


def _pad_to(offset: int, file: IO[bytes]) -> None:
    if size := offset - file.tell():
        file.write(blocks.pack_padding(file.tell(), size))
        file.truncate(offset)
        file.seek(offset)


def _copy(survey: Survey, start: int, stop: int, file: IO[bytes]) -> None:
    _pad_to(start, file)
    for at in range(start, stop, PAGE_BYTES):
        file.write(survey.read(at, min(PAGE_BYTES, stop - at)))


def _copy_pack(survey: Survey, checked: CheckedPack, file: IO[bytes]) -> Iterator[Entry]:
    """Copies a pack without its damaged rows, and returns the entries of the others."""
    _copy(survey, checked.pack.offset, checked.pack.payload, file)
    checked.leave_out_faulty()
    file.write(checked.payload.data)
    return entries_of_kept(checked.pack, checked.is_intact)
