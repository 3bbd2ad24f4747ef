"""The work behind `featstore recover`."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import IO

from featstore.archive.hiding import removal_blocks
from featstore.archive.listing import entry_of, without_repeats
from featstore.archive.packs import entries_of_kept
from featstore.archive.removals import Removals
from featstore.archive.row_checks import CheckedPack
from featstore.archive.scan import Block
from featstore.archive.watch import Watch
from featstore.commands.verification.findings import Finding, Findings
from featstore.commands.verification.survey import Survey
from featstore.errors import ExistsError, FeatstoreWarning, UsageError
from featstore.format import blocks
from featstore.format.archive_index import (
    Entries,
    Entry,
    Link,
    in_blocks,
    pack_index,
    parse_trailer,
)
from featstore.format.blocks import HEADER_SIZE, pack_header
from featstore.format.fields import Fields
from featstore.format.pack import is_run_key
from featstore.format.sample import parse_sample_key
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.storage.access import open_source
from featstore.storage.folders import exists, is_folder, whole_file
from featstore.storage.location import Location
from featstore.storage.source import Source

_STEP = 2**22


def recover(archive: Location, new: Location, progress: Callable[[int], object] = int) -> Findings:
    """Copies each intact record, sample or row to the same offset of a new file, so keys hold."""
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
    entries: dict[str | Entry, Entry] = {}  # by id, but for runs of rows
    with (
        closing(open_source(archive)) as source,
        whole_file(new, replace=False) as file,
        Watch() as watch,
    ):
        watch.add_open(source)
        file.write(pack_header())
        survey, first = Survey(source, findings, checks_entries=False), 0
        for block in survey:
            progress(block.end - block.offset)
            if (own := block.descriptor or block.sample) or block.kind.islower():
                first = first or block.offset
                _pad_to(block.offset, file)
                _copy(source, block, file)
            if own:
                entries.pop(own.id, None)
                entries[own.id] = entry_of(own)
            elif block.pack and survey.checked.is_intact.any():
                first = first or block.offset
                _copy_pack(source, survey.checked, file)
                entries |= {
                    run: run for run in entries_of_kept(block.pack, survey.checked.is_intact)
                }
        if (cut := survey.cut) and cut.is_intact.any():
            first = first or cut.pack.offset
            survey.count_rows(cut)
            _copy_pack(source, cut, file)
            entries |= {run: run for run in entries_of_kept(cut.pack, cut.is_intact)}
        # A lost record's place stays taken, so that its key can never name a later one.
        if findings.damaged and source.size - file.tell() >= blocks.LEAD_SIZE:
            _pad_to(source.size, file)
        link, fields = Link(), survey.fields
        if fields and entries:
            _write_names(fields, first, file)
        saved: Iterable[Entry] = entries.values()
        if any(is_run_key(entry.key) for entry in saved):
            saved = without_repeats(source, saved)
        for group in in_blocks(listed := list(_listed(saved, fields))):
            index = pack_index(file.tell(), link, group, fields)
            file.write(index)
            link = parse_trailer(index)
        for kind, removed in survey.removals.items():  # Their keys still hold, but not their ids.
            hidden = Removals(removed).split(source, listed)[1]
            for index in removal_blocks(file.tell(), link, hidden, fields, kind):
                file.write(index)
                link = parse_trailer(index)
        raise_if_interrupted()
    if survey.has_lost_names:
        kinds = ", ".join(f"{field.name} ({field.kind.value})" for field in fields)
        cause = (
            f"every copy of the fields' names is lost, so {new} has made-up ones: {kinds}. "
            "Arrays come last, and each of the two groups is in the order of the real names."
        )
        findings.damaged.append(Finding(str(archive), None, None, cause))
    if watch.has_grown:
        warnings.warn(
            f"{archive}: a writer has added to it meanwhile, and {new} lacks what was added. "
            "Recover it again once the writer has ended.",
            FeatstoreWarning,
            stacklevel=2,
        )
    return findings


def _write_names(fields: Fields, first: int, file: IO[bytes]) -> None:
    """Twice before the first block, as a writer does. Where they do not fit, they come last."""
    end = file.tell()
    size = len(pack_index(0, Link(), Entries.of([]), fields))
    spare = first - HEADER_SIZE - 2 * size
    fits = spare == 0 or spare >= blocks.LEAD_SIZE
    file.seek(HEADER_SIZE if fits else end)
    for _ in range(2):
        file.write(pack_index(file.tell(), Link(), Entries.of([]), fields))
    if fits:
        file.write(blocks.pack_lead(file.tell(), blocks.PADDING, spare) if spare else b"")
        file.seek(end)


def _listed(entries: Iterable[Entry], fields: Fields) -> Iterator[Entry]:
    for entry in entries:
        # If the names were lost, only now is it known which field gives a sample's length.
        yield _with_frames(entry, fields) if fields and not is_run_key(entry.key) else entry


def _with_frames(entry: Entry, fields: Fields) -> Entry:
    slots = parse_sample_key(entry.key).slots
    return entry._replace(frames=next((slots[f.slot].frames for f in fields if f.is_array), 1))


def _pad_to(offset: int, file: IO[bytes]) -> None:
    if size := offset - file.tell():
        file.write(blocks.pack_lead(file.tell(), blocks.PADDING, size))
        file.truncate(offset)
        file.seek(offset)


def _copy_pack(source: Source, checked: CheckedPack, file: IO[bytes]) -> None:
    pack = checked.pack
    _pad_to(pack.offset, file)
    checked.leave_out_faulty()
    file.write(source.read(pack.offset, pack.payload - pack.offset))
    file.write(checked.payload.data)


def _copy(source: Source, block: Block, file: IO[bytes]) -> None:
    for at in range(block.offset, block.end, _STEP):
        file.write(source.read(at, min(_STEP, block.end - at)))
