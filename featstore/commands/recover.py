"""The work behind `featstore recover`."""

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import IO

from featstore.archive.listing import entry_of
from featstore.archive.scan import Block
from featstore.commands.verification.damage import survey
from featstore.commands.verification.findings import Findings
from featstore.commands.watch import Watch
from featstore.errors import ExistsError, FeatstoreWarning, UsageError
from featstore.format import blocks
from featstore.format.archive_index import Entry, Link, in_blocks, pack_index, parse_trailer
from featstore.format.header import pack_header
from featstore.jobs.interrupts import noting_interrupts, raise_if_interrupted
from featstore.storage.access import open_source
from featstore.storage.folders import exists, is_folder, whole_file
from featstore.storage.location import Location
from featstore.storage.source import Source

_STEP = 2**22


def recover(archive: Location, new: Location, progress: Callable[[int], object] = int) -> Findings:
    """Copies every intact record to the same offset of a new archive, so its key stays valid."""
    if is_folder(archive):
        raise UsageError(
            f"{archive}: this is a folder, and recover takes one archive. `featstore verify` "
            "names the damaged ones."
        )
    if exists(new):
        raise ExistsError(
            f"{new}: the file exists, and recover replaces none. Choose another name."
        )
    findings = Findings()
    entries: dict[str, Entry] = {}
    with (
        noting_interrupts(),
        closing(open_source(archive)) as source,
        whole_file(new, replace=False) as file,
        Watch() as watch,
    ):
        watch.add_open(source)
        file.write(pack_header())
        for block in survey(source, findings):
            progress(block.end - block.offset)
            if block.descriptor or block.kind.islower():
                _pad_to(block.offset, file)
                _copy(source, block, file)
            if block.descriptor:
                entries.pop(block.descriptor.id, None)
                entries[block.descriptor.id] = entry_of(block.descriptor)
        # A lost record's place stays taken, so that its key can never name a later one.
        if findings.damaged and source.size - file.tell() >= blocks.LEAD_SIZE:
            _pad_to(source.size, file)
        link = Link()
        for group in in_blocks(entries.values()):
            index = pack_index(file.tell(), link, group)
            file.write(index)
            link = parse_trailer(index)
        raise_if_interrupted()
    if watch.has_grown:
        warnings.warn(
            f"{archive}: a writer has added to it meanwhile, and {new} lacks what was added. "
            "Recover it again once the writer has ended.",
            FeatstoreWarning,
            stacklevel=2,
        )
    return findings


def _pad_to(offset: int, file: IO[bytes]) -> None:
    if size := offset - file.tell():
        file.write(blocks.pack_lead(file.tell(), blocks.PADDING, size))
        file.truncate(offset)
        file.seek(offset)


def _copy(source: Source, block: Block, file: IO[bytes]) -> None:
    for at in range(block.offset, block.end, _STEP):
        file.write(source.read(at, min(_STEP, block.end - at)))
