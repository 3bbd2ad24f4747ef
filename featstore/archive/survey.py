"""Reads all of one archive, block by block, and names the items that its damage has hit."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from featstore.archive.findings import Expected, Finding, Findings, RowNamer, finding_class
from featstore.archive.listing import check_is_archive
from featstore.archive.packs import by_pack, entry_of_rows, read_listed, rows_of
from featstore.archive.scan import Block, Gap, entry_of
from featstore.archive.strict_scan import CheckedPack, StrictScanner
from featstore.errors import CorruptError
from featstore.format import blocks
from featstore.format.archive_index import Entry, parse_index
from featstore.format.layout import Array
from featstore.format.sample import SampleDescriptor, is_sample_key, parse_sample_key
from featstore.storage.source import Source


class Survey(StrictScanner):
    """A strict scan that counts the intact items and adds the damaged ones to `findings`."""

    def __init__(self, source: Source, findings: Findings, expected: Expected) -> None:
        super().__init__(source)
        self.findings, self._expected, self._name = findings, expected, str(source.location)
        self.is_cache = False
        self.cut: CheckedPack | None = None  # the pack in which the file ends
        self._rows = RowNamer(self._name, expected)
        self._gaps: list[Gap] = []
        self._indexes: list[Block] = []
        # The offset and the hash of the index entry that each intact block should have.
        self._offsets, self._hashes = array("q"), array("q")
        self._left_out: dict[int, Array] = {}  # a mask of the rows that `recover` left out, by pack

    def intact(self) -> Iterator[tuple[Block, Entry | None]]:
        """Yields each intact block with its index entry, if any, and then reports the damage."""
        findings, header_error, last = self.findings, self._header_error(), None
        for found in self:
            if isinstance(found, Gap):
                self._gaps.append(found)
                self.cut = self.cut_pack(found) if found.is_torn else None
                continue
            last, entry = found, found.item and entry_of(found.item, self.fields)
            if entry:
                self._offsets.append(entry.offset)
                self._hashes.append(hash(entry))
                if found.kind == blocks.PACK:
                    self._note_rows(self.checked)
                else:
                    self.count(1)
            elif found.kind in blocks.INDEXES:
                self._indexes.append(found)
                self.is_cache |= found.kind == blocks.CACHE_INDEX
            yield found, entry
        if header_error:
            if last is None and not blocks.resembles_header(self._source.start):
                raise header_error
            findings.damaged.append(self._finding(0, None, "the file header is damaged."))
        self._report_gaps()
        # The blocks that name the fields before an archive's first sample are indexes too.
        only_names_fields = last and last.kind == blocks.FIELDS_INDEX and not self.has_items
        if last and not self._gaps and (last.kind not in blocks.INDEXES or only_names_fields):
            findings.notes.append(f"{self._name}: it was not closed, or is still being written.")

    def count(self, items: int) -> None:
        self.findings.intact += items
        self.findings.samples += items if self.fields else 0

    def removals(self) -> dict[bytes, set[Entry]]:
        """Returns the entries of the intact removal blocks, by the kind of block."""
        found: dict[bytes, set[Entry]] = {}
        for index in self._indexes:
            if index.kind in blocks.REMOVALS:
                found.setdefault(index.kind, set()).update(self._listed([index]))
        return found

    def mislisted(self) -> Iterator[Finding]:
        """Yields a finding for each entry that matches neither an intact nor a damaged block."""
        advice = "`featstore recover` writes a new one."
        cause = f"its entry in the archive index does not match the file. {advice}"
        for index in self._indexes:
            try:
                for entry in self._mismatched(self._entries_of(index)):
                    if not self._gap_at(entry.offset):
                        yield self._finding(index.offset, entry.id, cause)
            except CorruptError as error:
                yield self._finding(index.offset, None, f"{error} {advice}")

    def _mismatched(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        def is_not_a_block(entry: Entry) -> bool:
            number = bisect_left(self._offsets, at := entry.offset)
            return hash(entry) not in self._hashes[number : number + 1] or at in self._left_out

        for is_pack, part in by_pack(filter(is_not_a_block, entries)):
            yield from self._mismatched_runs(part) if is_pack else part

    def _mismatched_runs(self, runs: list[Entry]) -> list[Entry]:
        """Checks entries that may each list only some rows of one pack."""
        try:
            pack = read_listed(runs, self.read).pack
        except CorruptError:
            return runs
        left_out = self._left_out.get(pack.offset)
        return [
            run
            for run, rows in zip(runs, map(rows_of, runs), strict=True)
            if run != entry_of_rows(pack, rows) or (left_out is not None and left_out[rows].any())
        ]

    def _note_rows(self, checked: CheckedPack) -> None:
        self.count(int(checked.is_intact.sum()))
        self.findings.damaged += self._rows.damaged(checked, self.fields)
        if checked.is_left_out.any():
            self._left_out[checked.pack.offset] = checked.is_left_out

    def _header_error(self) -> CorruptError | None:
        try:
            if not blocks.is_unstarted(self._source.start):
                check_is_archive(self._source)
        except CorruptError as error:
            if blocks.is_bare(self._source.start):
                raise
            return error
        return None

    def _report_gaps(self) -> None:
        findings, listed = self.findings, self._listed(self._indexes if self._gaps else [])
        samples = (entry_of(g.item) for g in self._gaps if isinstance(g.item, SampleDescriptor))
        # The entries that point into each gap, by offset and id. None is beyond the file's end.
        hits: dict[int | None, dict[tuple[int, str], Entry]] = {}
        for entry in chain(listed, self._expected.entries(), samples):
            if (gap := self._gap_at(entry.offset)) or entry.offset >= self._end:
                hits.setdefault(gap.offset if gap else None, {})[entry.offset, entry.id] = entry
        cut_off = list(hits.get(None, {}).values())
        for gap in self._gaps:
            entries = [entry for _, entry in sorted(hits.get(gap.offset, {}).items())]
            if not gap.is_torn:
                findings.damaged += self._findings_in_gap(gap, entries)
            elif not entries:
                cause = f"a torn tail of {gap.end - gap.offset:,} bytes, which mode 'a' drops."
                findings.torn.append(self._finding(gap.offset, gap.id, cause))
            else:
                cut_off += [one for one in entries if not (self.cut and one.offset == gap.offset)]
                if self.cut:
                    self._note_rows(self.cut)
        noun = finding_class(bool(self.fields)).noun
        cause = f"the file ends at byte {self._end:,}, but the store index lists this {noun}."
        for entry in cut_off:
            findings.damaged += self._rows.lost(entry, entry.offset, cause, bool(self.fields))
        findings.damaged.sort(key=lambda finding: finding.offset or 0)

    def _findings_in_gap(self, gap: Gap, entries: list[Entry]) -> Iterator[Finding]:
        """Yields the findings for one damaged stretch, given the entries that point into it."""
        if not entries:
            yield self._finding(gap.offset, gap.id, gap.cause)
        hole = f"bytes {gap.offset:,} to {gap.end:,} are damaged."
        checked = 0  # Entries that overlap must not have the same bytes read again and again.
        for entry in entries:
            at, own = entry.offset, list[Finding]()
            if entry.is_pack:
                cause = f"its pack's descriptor is lost: {gap.cause if at == gap.offset else hole}"
                own += self._rows.lost(entry, at, cause, bool(self.fields))
            elif is_sample_key(entry.key) and at >= checked:
                with suppress(CorruptError):
                    checked = parse_sample_key(entry.key).slots[-1].end
                    own = self._damaged_fields(entry) if checked <= self._end else []
            yield from own or [
                self._finding(at, entry.id, gap.cause if gap.id == entry.id else hole)
            ]

    def _damaged_fields(self, entry: Entry) -> list[Finding]:
        """Returns a finding for each damaged part of a sample, or none if all parts are."""
        (at, slots), found = parse_sample_key(entry.key), []
        try:
            if (lead := blocks.parse_lead(at, self.read(at, blocks.LEAD_SIZE))) is None:
                raise CorruptError(f"no intact block starts at byte {at:,}.")
            self.describe(at, lead)
        except CorruptError as error:
            found.append(self._finding(at, entry.id, str(error)))
        for slot in slots:
            try:
                self.check_slot(slot, blocks.hash_id(entry.id.encode()), entry.checksum)
            except CorruptError as error:
                name = field.name if (field := self.field_at(slot)) else None
                found.append(self._finding(slot.offset, entry.id, str(error), name))
        return found if len(found) <= len(slots) else []

    def _entries_of(self, index: Block) -> Iterator[Entry]:
        return parse_index(self.read(index.offset, index.end - index.offset)).each()

    def _listed(self, indexes: list[Block]) -> Iterator[Entry]:
        for index in indexes:
            with suppress(CorruptError):  # `mislisted` reports it.
                yield from self._entries_of(index)

    def _gap_at(self, offset: int) -> Gap | None:
        number = bisect_right(self._gaps, offset, key=lambda gap: gap.offset) - 1
        return self._gaps[number] if number >= 0 and offset < self._gaps[number].end else None

    def _finding(self, at: int, id: str | None, cause: str, field: str | None = None) -> Finding:
        return finding_class(bool(self.fields))(self._name, at, id, cause, field=field)
