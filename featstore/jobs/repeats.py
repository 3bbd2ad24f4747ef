"""Takes out the repeated ids of jobs that could not see each other's: Ray's tasks, and shards."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import groupby

from featstore.archive.listing import RECOVER, entry_of, list_archive
from featstore.archive.packs import entry_of_rows, ids_of
from featstore.archive.scan import Gap, Scanner
from featstore.errors import CorruptError, DuplicateIdError
from featstore.format import blocks
from featstore.format.archive_index import (
    Entries,
    Entry,
    Link,
    in_blocks,
    pack_index,
    parse_trailer,
)
from featstore.format.header import pack_header
from featstore.format.pack import PackDescriptor, parse_run_key
from featstore.format.row_ids import texts_of
from featstore.jobs.idset import IdSet
from featstore.jobs.journal import Attempt, has_journal, hash_of, read_journal
from featstore.jobs.registry import Registry, taken_error
from featstore.jobs.report import Failure, Report
from featstore.storage.access import open_source
from featstore.storage.folders import whole_file
from featstore.storage.location import Location

_STEP = 2**22


def ids_in(archive: Location) -> Iterator[str]:
    with closing(open_source(archive)) as source:
        yield from ids_of(source, list_archive(source).entries())


def check_drafts(
    archives: Iterable[Location], sources: Iterable[str], registry: Registry, report: Report
) -> None:
    """For the archives of a Ray task, before they enter the store. Corrects the task's report."""
    names = {hash_of(id): id for id in sources}
    failed = {failure.id for failure in report.failed}
    for archive in archives:
        given_by = read_journal(archive).sources_by_id() if has_journal(archive.basename) else {}
        dropped = set()
        for id in ids_in(archive):
            source = names[given_by.get(id_hash := hash_of(id), id_hash)]
            try:
                if registry.take(id, Attempt.at(source)):
                    continue
                report.skipped += 1
            except DuplicateIdError as error:
                report.failed += [Failure.of(source, error)] * (source not in failed)
                failed.add(source)
            dropped.add(id)
        if dropped:
            report.written -= len(dropped)
            report.packed = min(report.packed, report.written)
            _drop(archive, dropped)


def give_way(own: Iterable[Location], others: Iterable[Location]) -> list[Failure]:
    """Drops from a shard's own archives the ids that other archives have."""
    seen, failed = IdSet(), []
    for archive in others:
        for id in ids_in(archive):
            seen.add(id)
    for archive in own:
        if repeated := [id for id in ids_in(archive) if not seen.add(id)]:
            _drop(archive, set(repeated))
            failed += [Failure.of(id, taken_error(id)) for id in repeated]
    return failed


def _drop(archive: Location, ids: Collection[str]) -> None:
    """Replaces the archive in one step. Other records keep their places, and so their keys."""
    with closing(open_source(archive)) as source, whole_file(archive) as file:
        file.write(pack_header())
        scanner, entries, is_at_start = Scanner(source), [], True
        listed: dict[int, list[range]] = {}  # the rows of each pack, by its offset
        for entry in list_archive(source).runs():
            run = parse_run_key(entry.key)
            listed.setdefault(run.offset, []).append(range(run.first, run.first + entry.frames))
        for block in scanner:
            if isinstance(block, Gap):
                raise CorruptError(f"{archive}: {block.cause} {RECOVER}")
            if found := block.descriptor or block.sample:
                is_at_start = False
                if found.id in ids:
                    continue
                entries.append(entry_of(found, scanner.fields))
            elif block.pack:
                is_at_start = False
                if not (runs := list(_runs_without(block.pack, listed.get(block.offset, []), ids))):
                    continue
                entries += runs
            elif not (is_at_start and scanner.fields):  # Only those that name the fields stay.
                continue
            if size := block.offset - file.tell():
                file.write(blocks.pack_lead(file.tell(), blocks.PADDING, size))
                file.truncate(block.offset)
                file.seek(block.offset)
            for at in range(block.offset, block.end, _STEP):
                file.write(source.read(at, min(_STEP, block.end - at)))
        link = Link()
        for group in list(in_blocks(entries)) or [Entries.of([])]:
            index = pack_index(file.tell(), link, group, scanner.fields)
            file.write(index)
            link = parse_trailer(index)


def _runs_without(pack: PackDescriptor, runs: list[range], ids: Collection[str]) -> Iterator[Entry]:
    """The pack stays whole, for the sake of its keys, and the index lists the other rows."""
    is_dropped = [id in ids for id in texts_of(pack.ids)]
    for run in runs:
        for is_gone, group in groupby(run, is_dropped.__getitem__):
            if not is_gone:
                rows = list(group)
                yield entry_of_rows(pack, range(rows[0], rows[-1] + 1))
