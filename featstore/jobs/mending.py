"""Edits a manifest in place, entry by entry, and reports what changed."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from featstore.errors import FeatstoreError
from featstore.jobs.report import Failure
from featstore.jobs.stale_keys import ArrayGoneError
from featstore.sources.lhotse.manifests import Manifest, ManifestEntry, name_of
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location

_MAX_FAILURES = 100


@dataclass
class RelocateReport:
    manifest: str
    changed: int = 0  # arrays and audio files that have a new path or key; none if any failed
    failed: list[Failure] = field(default_factory=list)  # the first hundred
    dropped: list[Failure] = field(default_factory=list)  # entries whose arrays are gone


class _KeepTheOldError(Exception):
    pass


def mend_manifest(
    location: Location,
    mend: Callable[[ManifestEntry], int],
    report: RelocateReport,
    is_all_or_none: bool,
) -> None:
    """`mend` edits one entry, and returns the number of its changes.

    If it fails for an entry, either the whole manifest stays as it is, or only that entry does.
    """
    with closing(open_source(location)) as source:
        version = FileVersion.of(source)
    manifest = Manifest(location)

    def mended() -> Iterator[ManifestEntry]:
        for entry in manifest.entries():
            try:
                report.changed += mend(entry)
            except ArrayGoneError as error:
                report.dropped.append(Failure(name_of(entry), f"{location}: {error}."))
                continue
            except FeatstoreError as error:
                if len(report.failed) < _MAX_FAILURES:
                    report.failed.append(Failure.of(name_of(entry), error))
                elif is_all_or_none:
                    break
            yield entry
        version.check()
        if report.failed and is_all_or_none:
            report.changed, report.dropped = 0, []
        if not (report.changed or report.dropped):
            raise _KeepTheOldError

    with suppress(_KeepTheOldError), blaming_changes([version]):
        manifest.save(location, manifest.serialise(mended()))
