"""The reports that jobs return."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from traceback import format_exception, walk_tb
from typing import Any

from featstore.errors import FeatstoreError, FeatstoreWarning, UnsupportedError, warn
from featstore.progress_bars import progress_bar
from featstore.storage.location import redact

log = logging.getLogger("featstore")


@dataclass(frozen=True)
class Failure:
    """An item that was not stored, and why."""

    id: str  # or the file, where a source could not even be listed
    cause: str

    @property
    def traceback(self) -> str | None:
        """The exception's traceback as text, also from a worker.

        It is None where featstore itself refused the item, since `cause` then says it all. It is
        no field, so that printed reports stay short, and equal failures compare equal.
        """
        return vars(self).get("_traceback")

    @classmethod
    def of(cls, id: object, error: BaseException) -> "Failure":
        is_ours = isinstance(error, FeatstoreError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
        failure = cls(str(id), redact(cause))
        modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
        if not is_ours or not all(str(name).startswith("featstore.") for name in modules):
            vars(failure)["_traceback"] = redact("".join(format_exception(error)))
        return failure


@dataclass
class _Tally:
    """The fields that come first in every report."""

    written: int = 0  # arrays
    skipped: int = 0  # already in the store
    failed: list[Failure] = field(default_factory=list)
    total: int | None = None  # items in all, where that is known ahead
    stopped_early: bool = False  # because nothing but failures came
    values: int = 0  # in the arrays written
    stored_bytes: int = 0  # of the records written
    largest_error: float = 0.0  # between a value that was given and what is stored
    warnings: dict[str, str] = field(default_factory=dict)  # the first message of each class


@dataclass
class Report(_Tally):
    """What a job wrote, skipped and failed to write."""

    # Give a new field `kw_only`, or it would move those of `ConversionReport`.
    left_out: list[Failure] = field(default_factory=list)  # input that holds no array, and why
    other_shards: int = field(default=0, kw_only=True)  # items that belong to other shards
    no_output: int = field(default=0, kw_only=True)  # sources for which `fn` gave no `Output`
    packed: int = field(default=0, kw_only=True)  # of those written, as rows of packs
    replaced: int = field(default=0, kw_only=True)  # of those written, the ids that the store had
    orphaned: int = field(default=0, kw_only=True)  # stored ids that no source gave
    orphaned_ids: list[str] = field(default_factory=list, kw_only=True)  # the first few of them
    pruned: int = field(default=0, kw_only=True)  # of those, the ones that were removed
    # The largest ratio of an error's norm to its array's, and that array's id. Only for `convert`.
    largest_relative_error: float | None = field(default=None, kw_only=True)
    worst_id: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # On their way from a worker to the job's log: the hash of a source's id, and its version.
        self._versions: list[tuple[int, bytes]] = []
        self._has_held_results = False  # whether a worker has had good results that had to wait

    def note_error(self, id: str | None, largest: float, relative: float | None) -> None:
        self.largest_error = max(self.largest_error, largest)
        if relative and relative > (self.largest_relative_error or 0):
            self.largest_relative_error, self.worst_id = relative, id

    def add(self, other: "Report") -> None:
        self.written += other.written
        self.packed += other.packed
        self.skipped += other.skipped
        self.no_output += other.no_output
        self.failed += other.failed
        self.left_out += other.left_out
        self._versions += other._versions
        self._has_held_results |= other._has_held_results
        self.values += other.values
        self.stored_bytes += other.stored_bytes
        self.note_error(other.worst_id, other.largest_error, other.largest_relative_error)
        self.warnings = other.warnings | self.warnings

    def __repr__(self) -> str:
        others = ""
        if self.other_shards:
            others += f", {self.other_shards:,} left to other shards"
        if self.no_output:
            others += f", {self.no_output:,} with no output"
        if self.orphaned:
            others += f", {self.orphaned:,} {'pruned' if self.pruned else 'with no source'}"
        return (
            f"<{type(self).__name__}: {self.written:,} written, {self.skipped:,} skipped, "
            f"{len(self.failed):,} failed{others}>"
        )


def report_warning(report: Report, message: str) -> None:
    report.warnings.setdefault(FeatstoreWarning.__name__, message)
    warn(message)


def report_failure(report: Report, id: str, cause: str) -> None:
    log.warning("%s", cause)
    report.failed.append(Failure(id, cause))


# A job's `progress`: whether to show a bar, or a function that is called with the report so far.
JobProgress = Callable[[Report], object] | bool | None


def check_job_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise UnsupportedError("progress is True, False, or a function that takes the report.")


@contextmanager
def job_progress(progress: JobProgress) -> Iterator[Callable[[Report], object]]:
    """Yields the function that a job calls whenever its report has grown."""
    check_job_progress(progress)
    if callable(progress):
        yield progress
        return
    with progress_bar(" items", is_shown=progress) as bar:

        def update(report: Report) -> None:
            bar.total = report.total
            bar.update(
                report.written + report.skipped + report.no_output + len(report.failed) - bar.n
            )

        yield update


@dataclass(repr=False)
class _SourceTally(_Tally):
    """A separate base class, since `source_bytes` precedes `left_out` among the arguments."""

    source_bytes: int = 0  # of the sources, and of the archives that they name


@dataclass(repr=False)
class ConversionReport(Report, _SourceTally):
    """What a conversion did."""

    manifests: list[str] = field(default_factory=list)  # those written
    need_featstore: int = 0  # their arrays that Lhotse's own reader cannot read
    planned: list[dict[str, Any]] = field(default_factory=list)  # a dry run's first 10,000 arrays
    suggestions: list[str] = field(default_factory=list)  # options that may suit the sources
