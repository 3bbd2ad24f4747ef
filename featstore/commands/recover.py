"""`recover`: copies what is intact in a damaged archive to a new one."""

from contextlib import closing
from dataclasses import dataclass

from featstore.archive.findings import Expected, Finding, Findings
from featstore.archive.recovery import write_recovered
from featstore.archive.survey import Survey
from featstore.archive.watch import Watch
from featstore.errors import ExistsError, UsageError, warn
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.progress_bars import progress_bar
from featstore.storage.access import exists, is_folder, open_source, whole_file
from featstore.storage.location import Location, Options, PathLike


@dataclass
class RecoverReport:
    path: str
    saved: int
    lost: list[Finding]
    torn: list[Finding]
    saved_phrase = ""  # such as "3 samples". It is not a field.


def recover(
    archive: PathLike,
    dest: PathLike,
    *,
    progress: bool | None = None,
    storage_options: Options = None,
) -> RecoverReport:
    """Saves every intact array, sample or row of an archive in a new one, under its old key."""
    old = Location(archive, storage_options)
    new = Location(dest, storage_options).with_suffix(".lca")
    if is_folder(old):
        raise UsageError(
            f"{old}: this is a folder, and recover takes one archive. `featstore verify` names the "
            "damaged ones."
        )
    if exists(new):
        raise ExistsError(f"{new}: the file exists, and recover replaces none. Use another name.")
    findings = Findings()
    with (
        progress_bar("B", is_shown=progress) as bar,
        closing(open_source(old)) as source,
        whole_file(new, replace=False) as file,
        Watch() as watch,
    ):
        watch.add_open(source)
        survey = Survey(source, findings, Expected())
        for size in write_recovered(source, survey, file):
            raise_if_interrupted()
            bar.update(size)
        raise_if_interrupted()
    if survey.has_lost_names:
        kinds = ", ".join(f"{field.name} ({field.kind.value})" for field in survey.fields)
        cause = (
            f"every copy of the fields' names is lost, so {new} has made-up ones: {kinds}. "
            "Arrays come last, and each of the two groups is in the order of the real names."
        )
        findings.damaged.append(Finding.of(old, cause))
    if watch.has_grown:
        warn(
            f"{old}: a writer has added to it meanwhile, and {new} lacks what was added. "
            "Recover it again once the writer has ended."
        )
    report = RecoverReport(str(new), findings.intact, findings.damaged, findings.torn)
    report.saved_phrase = findings.intact_phrase
    return report
