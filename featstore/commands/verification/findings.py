"""What `verify` and `recover` find."""

from dataclasses import dataclass, field

from featstore.errors import without_place


@dataclass(frozen=True)
class Finding:
    path: str
    offset: int | None  # in bytes
    id: str | None  # None where no array is hit, or its id is lost too
    cause: str
    field: str | None = None  # of a sample, where the damage is in one
    is_sample: bool = False

    def __str__(self) -> str:
        where = [self.path]
        if self.id is not None:
            where.append(f"{'sample' if self.is_sample else 'array'} {self.id!r}")
        if self.field is not None:
            where.append(f"field {self.field!r}")
        if self.offset is not None:
            where.append(f"at byte {self.offset:,}")
        return f"{', '.join(where)}: {without_place(self.cause, self.path)}"


@dataclass
class Findings:
    files: int = 0
    intact: int = 0  # arrays and samples
    samples: int = 0  # of those
    damaged: list[Finding] = field(default_factory=list)
    torn: list[Finding] = field(default_factory=list)  # tails of writes that never returned
    notes: list[str] = field(default_factory=list)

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
