"""What `verify` and `recover` find, and what they need to name the items that damage has hit."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from featstore.archive.strict_scan import CheckedPack
from featstore.errors import raise_if_out_of_resources, without_place
from featstore.format.archive_index import Entry
from featstore.format.fields import Fields
from featstore.format.row_ids import id_at

MAX_NAMED = 100_000  # damaged rows that are named one by one, in each file


@dataclass(frozen=True)
class Finding:
    """One damaged array, or a damaged part of a file."""

    path: str
    offset: int | None  # in bytes
    id: str | None  # None if no item is affected, or if its id is lost too
    field: str | None = dataclasses.field(default=None, kw_only=True)  # of a sample
    cause: str
    noun: ClassVar[str] = "array"

    @classmethod
    def of(cls, path: object, cause: str | Exception, id: str | None = None) -> "Finding":
        """Returns a finding without an offset. An error that is the system's fault is raised."""
        if isinstance(cause, Exception):
            raise_if_out_of_resources(cause)
        return cls(str(path), None, id, str(cause))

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
    samples = 0  # how many of the intact items are samples. It is not a field.

    @property
    def intact_phrase(self) -> str:
        arrays, samples = f"{self.intact - self.samples:,} arrays", f"{self.samples:,} samples"
        if 0 < self.samples < self.intact:
            return f"{arrays} and {samples}"
        return samples if self.samples else arrays

    def discount(self, items: int) -> None:
        """Stops counting items that are intact, but that no id leads to."""
        self.intact = max(self.intact - items, 0)
        self.samples = min(self.samples, self.intact)

    def add(self, other: "Findings") -> None:
        self.files += other.files
        self.intact += other.intact
        self.samples += other.samples
        self.damaged += other.damaged
        self.torn += other.torn
        self.notes += other.notes


class Expected:
    """What an archive should hold, by another record than its own. This base class has none."""

    def entries(self) -> Iterable[Entry]:
        """Returns the entries that the archive should have. A record's `frames` is always 0."""
        return ()

    def ids_of(self, run: Entry) -> Sequence[str]:
        """Returns the ids of a run of rows, or none if they are unknown."""
        return ()

    def missing(self, path: str) -> Iterable[Finding]:
        """Returns a finding for each item, for an archive that is gone."""
        return ()


class RowNamer:
    """Makes findings for rows. After `MAX_NAMED` it names whole runs, to keep memory flat."""

    def __init__(self, path: str, expected: Expected) -> None:
        self._path, self._expected, self._names_left = path, expected, MAX_NAMED

    def damaged(self, checked: CheckedPack, fields: Fields) -> Iterator[Finding]:
        """Yields a finding for each damaged field, or one for a row whose fields all are."""
        rows = np.flatnonzero(checked.faults.any(axis=1)).tolist()
        names = {field.slot: field.name for field in fields}
        finding = finding_class(bool(fields))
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
        if entry.is_pack:
            ids = self._expected.ids_of(entry) if self._names_left > 0 else ()
            self._names_left -= len(ids)
            if not ids and entry.frames > 1:
                cause += f" The same goes for the {entry.frames - 1:,} rows after it."
        return (finding_class(is_sample)(self._path, at, id, cause) for id in ids or [entry.id])
