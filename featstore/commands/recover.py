"""`recover`: copies what is intact in a damaged archive to a new one."""

from collections.abc import Callable
from contextlib import closing

from featstore.archive.findings import Finding, Findings
from featstore.archive.recovery import write_recovered
from featstore.archive.survey import Survey
from featstore.archive.watch import Watch
from featstore.errors import ExistsError, UsageError, warn
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.storage.access import exists, is_folder, open_source, whole_file
from featstore.storage.location import Location


def recover(archive: Location, new: Location, progress: Callable[[int], object] = int) -> Findings:
    """Copies each intact item to the same offset of a new file, so that its key stays valid."""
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
    with (
        closing(open_source(archive)) as source,
        whole_file(new, replace=False) as file,
        Watch() as watch,
    ):
        watch.add_open(source)
        survey = Survey(source, findings, raise_if_interrupted, checks_entries=False)
        write_recovered(source, survey, file, progress)
        raise_if_interrupted()
    if survey.has_lost_names:
        kinds = ", ".join(f"{field.name} ({field.kind.value})" for field in survey.fields)
        cause = (
            f"every copy of the fields' names is lost, so {new} has made-up ones: {kinds}. "
            "Arrays come last, and each of the two groups is in the order of the real names."
        )
        findings.damaged.append(Finding(str(archive), None, None, cause))
    if watch.has_grown:
        warn(
            f"{archive}: a writer has added to it meanwhile, and {new} lacks what was added. "
            "Recover it again once the writer has ended."
        )
    return findings
