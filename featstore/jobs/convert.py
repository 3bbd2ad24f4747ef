"""`featstore.convert`: other formats to a store."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

from featstore.jobs.backlog import Backlog
from featstore.jobs.clashes import refuse_clashes
from featstore.jobs.conversion import Conversion
from featstore.jobs.job import Job, log
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES
from featstore.jobs.report import Failure, Report
from featstore.jobs.sources import find_files, fingerprint, list_items
from featstore.legacy.choices import Choices
from featstore.legacy.handles import close_all
from featstore.legacy.items import Item, LeftOut
from featstore.storage.location import Location, Options, PathLike

_CLASH_ADVICE = "Tell them apart with --id-from stem/path, or choose some with --datasets."


@dataclass(repr=False)
class ConversionReport(Report):
    source_bytes: int = 0
    left_out: list[Failure] = field(default_factory=list)  # what holds no array, and why


def convert(
    sources: PathLike | Iterable[PathLike],
    dest: PathLike,
    jobs: int = 1,
    *,
    tick_power: int | None = None,
    archive_bytes: int = DEFAULT_ARCHIVE_BYTES,
    storage_options: Options = None,
    progress: Callable[[Report], None] | None = None,
    **choices: Any,
) -> ConversionReport:
    """Converts every array that `dest` does not hold yet, and reads each back."""
    store, report = Location(dest, storage_options), ConversionReport()
    chosen, work = Choices(**choices), Conversion(tick_power)
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    files = find_files([Location(path, storage_options) for path in paths], store)
    report.source_bytes = sum(file.size for file in files)
    attrs = {"tick_power": tick_power} | {k: v for k, v in asdict(chosen).items() if v}
    job = Job(store, attrs, {"all": fingerprint(files)}, jobs, archive_bytes, progress=progress)
    try:
        with closing(Backlog(_arrays(list_items(files, chosen), report))) as items:
            close_all()
            report.total = refuse_clashes(lambda: ((i.id, i.origin) for i in items), _CLASH_ADVICE)
            if not report.total and not report.failed:
                log.warning("The sources hold no array to convert.")
            job.run(work, ((item.id, item) for item in items), report)
    finally:
        close_all()
    return report


def _arrays(found: Iterable[Item | LeftOut], report: ConversionReport) -> Iterator[Item]:
    for item in found:
        if isinstance(item, Item):
            yield item
        elif item.is_failure:
            log.warning("%s", item.reason)
            report.failed.append(Failure(item.origin, item.reason))
        else:
            report.left_out.append(Failure(item.origin, item.reason))
