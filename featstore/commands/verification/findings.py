"""What `verify` and `recover` find, and what they need to name the items that damage has hit."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from featstore.archive.strict_scan import CheckedPack
from featstore.errors import CorruptError, without_place
from featstore.format.archive_index import Entry
from featstore.format.fields import PLAIN_FIELDS, Fields
from featstore.format.layout import Array
from featstore.format.pack import is_run_key, parse_run_key
from featstore.format.record import FINGERPRINT
from featstore.format.row_ids import id_at
from featstore.lazy import cached_property
from featstore.runs import PAGE_ROWS
from featstore.store.index.format import StaleIndexError
from featstore.store.index.reader import PackedIndex, StoreIndex

MAX_NAMED = 100_000  # damaged rows that are named one by one, in each file
IdsOfRun = Callable[[Entry], Sequence[str]]  # It returns no ids if they are unknown.


@dataclass(frozen=True)
class Finding:
    """One damaged array, or a damaged part of a file."""

    path: str
    offset: int | None  # in bytes
    id: str | None  # None if no item is affected, or if its id is lost too
    field: str | None = dataclasses.field(default=None, kw_only=True)  # of a sample
    cause: str
    noun: ClassVar[str] = "array"

    def __str__(self) -> str:
        where = [self.path]
        if self.id is not None:
            where.append(f"{self.noun} {self.id!r}")
        if self.field is not None:
            where.append(f"field {self.field!r}")
        if self.offset is not None:
            where.append(f"at byte {self.offset:,}")
        return f"{', '.join(where)}: {without_place(self.cause, self.path)}"


class SampleFinding(Finding):
    noun = "sample"


def finding_class(has_samples: bool) -> type[Finding]:
    return SampleFinding if has_samples else Finding


@dataclass
class Findings:
    """The report of `verify`. Its fields are what `--json` prints."""

    files: int = 0
    intact: int = 0  # arrays and samples
    damaged: list[Finding] = field(default_factory=list)
    torn: list[Finding] = field(default_factory=list)  # tails of writes that never returned
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.samples = 0  # how many of the intact items are samples

    @property
    def intact_phrase(self) -> str:
        arrays, samples = f"{self.intact - self.samples:,} arrays", f"{self.samples:,} samples"
        if 0 < self.samples < self.intact:
            return f"{arrays} and {samples}"
        return samples if self.samples else arrays

    def add(self, other: "Findings") -> None:
        self.files += other.files
        self.intact += other.intact
        self.samples += other.samples
        self.damaged += other.damaged
        self.torn += other.torn
        self.notes += other.notes


class Expected:
    """What a store index lists for one of its archives. Without an index, it lists nothing."""

    def __init__(
        self, index: StoreIndex | None = None, positions: range = range(0), may_lack: bool = False
    ) -> None:
        """Unless the archive `may_lack` items, the index is only used to name damaged rows."""
        self._index, self._positions, self.may_lack = index, positions, may_lack
        self.has_samples = index is not None and index.fields != PLAIN_FIELDS

    def entries(self) -> Iterator[Entry]:
        """Yields the entries that the archive should have. A record's `frames` is always 0."""
        index = self._index
        if not (index and self.may_lack):
            return
        with suppress(StaleIndexError):  # A malformed index has nothing more to tell.
            for page in self._pages():
                if isinstance(index, PackedIndex):
                    page = page[~index.packs.at(page).is_row]
                ids, entries = index.ids_at(page), index.entries_at(page)
                fingerprints = FINGERPRINT.iter_unpack(entries.fingerprints or b"")
                for id, key, (_, checksum) in zip(ids, entries.keys, fingerprints, strict=True):
                    yield Entry(id, key, 0, checksum)
        yield from self._runs

    def ids_of(self, run: Entry) -> Sequence[str]:
        """Returns the ids of a run, which removals may have cut into several in the index."""
        with suppress(CorruptError):
            first = parse_run_key(run.key).first
            positions = [
                position
                for part in self._runs_by_seal.get(run.checksum, ())
                if first <= parse_run_key(part.key).first < first + run.frames
                for position in range(self._runs[part], self._runs[part] + part.frames)
            ]
            return self._index.ids_at(positions) if self._index else ()
        return ()

    @cached_property
    def _runs_by_seal(self) -> dict[int, list[Entry]]:
        runs: dict[int, list[Entry]] = {}
        for run in self._runs:
            runs.setdefault(run.checksum, []).append(run)
        return runs

    @cached_property
    def _runs(self) -> dict[Entry, int]:
        """The archive's runs of rows, each with the position of its first row in the store."""
        index, runs = self._index, dict[Entry, int]()
        if not isinstance(index, PackedIndex):
            return runs
        spans: dict[int, tuple[int, int]] = {}  # the first position and the rows of each run
        with suppress(StaleIndexError):
            for page in self._pages():
                found = index.packs.at(page)
                starts = (page - found.rows)[found.is_row].tolist()
                ends = zip(starts, (found.rows[found.is_row] + 1).tolist(), strict=True)
                spans.update(zip(found.runs[found.is_row].tolist(), ends, strict=True))
            for number, (first, count) in spans.items():
                (id,), rows = index.ids_at([first]), index.entries_at([first]).rows
                assert rows
                key = index.packs.run(number)[0].key
                runs[Entry(id, key, count, int(rows.seals[0]))] = first
        return runs

    def _pages(self) -> Iterator[Array]:
        stop = self._positions.stop
        return (np.arange(at, min(at + PAGE_ROWS, stop)) for at in self._positions[::PAGE_ROWS])


class RowNamer:
    """Makes findings for rows. After `MAX_NAMED` it names whole runs, to keep memory flat."""

    def __init__(self, path: str, ids_of: IdsOfRun) -> None:
        self._path, self._ids_of, self._names_left = path, ids_of, MAX_NAMED

    def damaged(self, checked: CheckedPack, fields: Fields) -> Iterator[Finding]:
        """Yields a finding for each damaged field, or one for a row whose fields all are."""
        rows = np.flatnonzero(checked.faults.any(axis=1)).tolist()
        names = {field.slot: field.name for field in fields}
        finding = finding_class(bool(fields) or checked.faults.shape[1] > 1)
        for number, row in enumerate(rows):
            id, slots = id_at(checked.pack.ids, row), np.flatnonzero(checked.faults[row]).tolist()
            if self._names_left <= 0 and (others := len(rows) - number - 1):
                cause = f"it is damaged, and so are {others:,} later rows of its pack."
                yield finding(self._path, checked.offset_of(row, slots[0]), id, cause)
                return
            is_whole = len(slots) == checked.faults.shape[1] > 1
            for slot in slots[:1] if is_whole else slots:
                self._names_left -= 1
                at, field = checked.offset_of(row, slot), None if is_whole else names.get(slot)
                yield finding(self._path, at, id, checked.cause(row, slot), field=field)

    def lost(self, entry: Entry, at: int | None, cause: str, is_sample: bool) -> Iterator[Finding]:
        """Returns the findings for an entry whose block is lost: an item, or a run of rows."""
        ids: Sequence[str] = ()
        if is_run_key(entry.key):
            ids = self._ids_of(entry) if self._names_left > 0 else ()
            self._names_left -= len(ids)
            if not ids and entry.frames > 1:
                cause += f" The same goes for the {entry.frames - 1:,} rows after it."
        return (finding_class(is_sample)(self._path, at, id, cause) for id in ids or [entry.id])
