"""Reads all of an archive, and names what its damage has hit."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from featstore.archive.listing import check_is_archive
from featstore.archive.scan import Block, Gap, Scanner
from featstore.commands.verification.findings import Finding, Findings
from featstore.errors import CorruptError, UsageError
from featstore.format import blocks, header
from featstore.format.archive_index import parse_index
from featstore.format.keys import parse_key
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.storage.source import Source

# Ids and keys that something outside the archive expects in it.
Expected = Callable[[], Iterable[tuple[str, str]]]


def survey(source: Source, findings: Findings, expected: Expected = tuple) -> Iterator[Block]:
    """Gives each intact block, and adds the rest to `findings` when the last has been taken."""
    name, header_error = str(source.location), None
    findings.files += 1
    try:
        if not header.is_unstarted(source.start):
            check_is_archive(source)
    except CorruptError as error:
        if header.is_bare(source.start):
            raise
        header_error = error
    gaps, indexes, last = [], [], None
    for found in Scanner(source, deep=True):
        raise_if_interrupted()
        if isinstance(found, Gap):
            gaps.append(found)
            continue
        last = found
        findings.intact += found.kind == blocks.RECORD
        if found.kind == blocks.INDEX:
            indexes.append(found)
        yield found
    if header_error:
        if last is None and not header.resembles_header(source.start):
            raise header_error
        findings.damaged.append(Finding(name, 0, None, "the file header is damaged."))

    hits = _hits(gaps, source.size, chain(_indexed(source, indexes) if gaps else (), expected()))
    for gap in gaps:
        own = [Finding(name, at, id, _cause(gap)) for id, at in hits.get(gap.offset, ())]
        if gap.is_torn and not own:
            cause = f"a torn tail of {gap.end - gap.offset:,} bytes, which mode 'a' drops."
            findings.torn.append(Finding(name, gap.offset, gap.id, cause))
        else:
            findings.damaged += own or [Finding(name, gap.offset, gap.id, gap.cause)]
    cut = f"the file ends at byte {source.size:,}, but the store index lists this array."
    findings.damaged += [Finding(name, at, id, cut) for id, at in hits.get(None, ())]
    if not gaps and last is not None and last.kind != blocks.INDEX:
        findings.notes.append(f"{name}: it was not closed, or is still being written.")


def _indexed(source: Source, indexes: list[Block]) -> Iterator[tuple[str, str]]:
    for block in indexes:
        with suppress(CorruptError):
            entries = parse_index(source.read(block.offset, block.end - block.offset))
            yield from ((entry.id, entry.key) for entry in entries.each())


def _hits(
    gaps: list[Gap], size: int, arrays: Iterable[tuple[str, str]]
) -> dict[int | None, dict[tuple[str, int], None]]:
    """The ids and offsets of the arrays in each gap, by its offset, or by None if past the end."""
    starts = [gap.offset for gap in gaps]
    hits: dict[int | None, dict[tuple[str, int], None]] = {}
    for id, key in arrays:
        with suppress(UsageError):
            offset = parse_key(key)[0]
            number = bisect_right(starts, offset) - 1
            if offset >= size or (number >= 0 and offset < gaps[number].end):
                hits.setdefault(None if offset >= size else starts[number], {})[id, offset] = None
    return hits


def _cause(gap: Gap) -> str:
    if gap.is_torn:
        return f"the file ends at byte {gap.end:,}, but the store index lists this array."
    return gap.cause if gap.id else f"bytes {gap.offset:,} to {gap.end:,} are damaged."
