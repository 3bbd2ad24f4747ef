"""A conversion's last look at its sources. Each array's files were checked before it was kept."""

import warnings
from collections.abc import Iterable, Sequence

from featstore.errors import FeatstoreWarning
from featstore.jobs.blocks import ids_of_items
from featstore.jobs.conversion.adding import NAMED_FILES
from featstore.jobs.report import Report
from featstore.sources.context import SourceFile
from featstore.sources.items import Listed
from featstore.sources.references import References
from featstore.storage.changes import ChangedError, FileVersion, changes, versions_now
from featstore.storage.location import Location
from featstore.storage.settings import read_settings, store_lock, write_settings


def look_again(
    files: Sequence[SourceFile],
    references: References,
    items: Iterable[Listed],
    dest: Location,
    own_name: str,
    report: Report,
) -> None:
    versions = [file.version for file in files if file.version and not file.is_clutter]
    versions += references.versions
    compared = {version.location.key for version in versions}  # by a rerun
    if failed := {failure.id for failure in report.failed}:
        hit = (item for item in items if not failed.isdisjoint(ids_of_items([(item.id, item)])))
        versions += {version for item in hit for version in item.versions}
    changed = [version for version, error in changes(versions) if isinstance(error, ChangedError)]
    pairs = zip(changed, versions_now([version.location for version in changed]), strict=True)
    if any(
        isinstance(now, FileVersion)
        and (old.has_same_stamp(now) or old.location.key not in compared)
        for old, now in pairs
    ):
        _forbid_resuming(dest, own_name)
    if changed and not failed:
        message = (
            f"{changed[0].location} was changed or deleted during the job, after its arrays were "
            "read. The store holds them as they were."
        )
        report.warnings.setdefault(FeatstoreWarning.__name__, message)
        warnings.warn(message, FeatstoreWarning, stacklevel=3)


def _forbid_resuming(dest: Location, own_name: str) -> None:
    """For a change that a rerun would not see, and so would add new arrays to the old."""
    with store_lock(dest):
        settings = read_settings(dest)
        if settings.setdefault("sources", {}).pop(own_name, None) is None:
            settings["sources"][NAMED_FILES] = "replaced while they were read"
        write_settings(dest, settings)
