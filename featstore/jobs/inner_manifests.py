"""Keeps the Lhotse manifests inside a store up to date when its arrays are removed or moved."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from featstore.errors import FeatstoreError, UsageError, placed
from featstore.jobs.mending import RelocateReport, mend_manifest
from featstore.jobs.report import log
from featstore.jobs.stale_keys import KeyMender, places_of
from featstore.sources.formats import guess_kind
from featstore.sources.lhotse.manifests import Manifest, stored_arrays
from featstore.sources.text import read_lines
from featstore.storage.access import open_source, walk
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME
from featstore.store.members import SUFFIX


def mend_inner_manifests(store: Location) -> list[RelocateReport]:
    """Returns a report for each manifest that changed. Call it while holding the store's lock."""
    reports = []
    for manifest in _manifests_in(store):
        report = RelocateReport(str(manifest))
        try:
            _check_is_inside(manifest, store)
            with closing(KeyMender(manifest, store)) as mender:
                mend_manifest(manifest, mender.mend_entry, report, is_all_or_none=False)
            problem = report.failed[0].cause if report.failed else None
        except FeatstoreError as error:
            problem, report = str(error), RelocateReport(str(manifest))
        if problem:
            log.warning(
                "Warning: %s may still name old arrays: %s Mend it with `featstore relocate`.",
                manifest,
                problem,
            )
        if report.dropped:
            log.warning(
                "Dropped %s entries from %s, since their arrays were removed or changed shape.",
                f"{len(report.dropped):,}",
                manifest,
            )
        if report.changed or report.dropped:
            reports.append(report)
    return reports


def check_inner_manifests(store: Location, archives: list[str]) -> None:
    """Raises if a manifest may name these archives of the store, and cannot be mended."""
    for manifest in _manifests_in(store):

        @lru_cache(4096)
        def check(path: str, manifest: Location = manifest) -> None:
            if name := next((name for name in archives if f"/{path}".endswith(f"/{name}")), None):
                _check_is_inside(manifest, store)
                if not any(places_of(path, manifest)):
                    raise UsageError(
                        f"{Location(path)} is no local file, so it may or may not be this store's "
                        f"{name}. If the store has moved, run `featstore relocate`."
                    )

        try:
            for entry in Manifest(manifest).entries():
                for stored in stored_arrays(entry):
                    check(str(stored.fields["storage_path"]))
        except FeatstoreError as error:
            advice = "Mend it, or move it out of the store. Nothing was compacted."
            raise placed(error, str(manifest), advice) from None


def _check_is_inside(manifest: Location, store: Location) -> None:
    if not Path(os.path.realpath(manifest.path)).is_relative_to(os.path.realpath(store.path)):
        raise UsageError("it is a link to a file outside the store, which upkeep does not change.")


def _manifests_in(store: Location) -> Iterator[Location]:
    files = (store.join(name) for name in walk(store) if not name.endswith((SUFFIX, SETTINGS_NAME)))
    return filter(_may_be_manifest, files)


def _may_be_manifest(file: Location) -> bool:
    with suppress(FeatstoreError), closing(open_source(file)) as source:
        if guess_kind(source) == "manifest":
            return any("storage_path" in line for _, line in read_lines(file))
    return False
