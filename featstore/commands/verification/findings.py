"""What `verify` and `recover` find."""

from dataclasses import dataclass, field

from featstore.errors import without_place


@dataclass(frozen=True)
class Finding:
    path: str
    offset: int | None  # in bytes
    id: str | None  # None where no array is hit, or its id is lost too
    cause: str

    def __str__(self) -> str:
        where = [self.path]
        if self.id is not None:
            where.append(f"array {self.id!r}")
        if self.offset is not None:
            where.append(f"at byte {self.offset:,}")
        return f"{', '.join(where)}: {without_place(self.cause, self.path)}"


@dataclass
class Findings:
    files: int = 0
    intact: int = 0  # arrays
    damaged: list[Finding] = field(default_factory=list)
    torn: list[Finding] = field(default_factory=list)  # tails of writes that never returned
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        self.files += other.files
        self.intact += other.intact
        self.damaged += other.damaged
        self.torn += other.torn
        self.notes += other.notes
