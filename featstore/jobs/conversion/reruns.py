"""Decides what a second conversion into the same store may do.

It may resume the first, or add new sources whose ids the store lacks. It may never mix values from
two versions of a source. A store's settings record what is needed to tell these cases apart.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from featstore.errors import UsageError, quoted
from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.jobs.claim import Terms
from featstore.jobs.history import History
from featstore.jobs.report import Failure, Report, report_failure, report_warning
from featstore.storage.changes import ChangedError, FileVersion, changes, versions_now
from featstore.storage.location import Location
from featstore.storage.settings import changes_in, read_settings, store_lock, write_settings

# Under this name, a store's settings hold the checksum of its first conversion's files.
NAMED_FILES = "the files that were named"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def terms_for_store(
    dest: Location, groups: Iterable[Group] | None, settings: dict[str, Any], terms: Terms
) -> Terms:
    """Returns the terms on which a conversion writes to a store that has these settings.

    A rerun keeps its terms. Other sources are added to the store, unless it has one of the ids in
    `groups`. Pass None for `groups` if they are to replace such ids.
    """
    terms = _with_recorded_hdf5_layout(terms, settings.get("attrs", {}))
    recorded_sources = settings.get("sources", {})
    recorded_options = settings.get("attrs", {}).get("conversion")
    has_same_files = recorded_sources.get(NAMED_FILES) == terms.sources[NAMED_FILES]
    if (
        has_same_files
        and isinstance(recorded_options, dict)
        and not changes_in(recorded_options, terms.attrs["conversion"])
    ):
        return terms
    name = _name_of_addition(terms)
    if name not in recorded_sources and groups is not None:
        id = _first_stored_id(dest, groups)
        if id is not None and has_same_files:
            return terms  # The job will refuse them, and name the option that differs.
        if id is not None:
            raise UsageError(
                f"{dest}: it has {quoted(id)} already, so its sources have changed since it was "
                "started, or these repeat its ids. Add --replace to store the new values, or "
                "choose another destination."
            )
    others = {file: version for file, version in terms.sources.items() if file != NAMED_FILES}
    return Terms(terms.attrs, others | {name: ""}, only_adds=True)


def check_sources_after_job(
    dest: Location,
    terms: Terms,
    recorded_versions: Sequence[FileVersion],
    groups: Iterable[Group],
    report: Report,
) -> None:
    """Warns of a source that changed during the job, and makes sure that a rerun is refused.

    What the job stored is right, because it checked each item's files before keeping the item.
    `recorded_versions` are those of the files whose size and time a rerun compares.
    """
    versions = list(recorded_versions)
    failed_ids = {failure.id for failure in report.failed}
    if failed_ids:
        failed = (group for group in groups if not failed_ids.isdisjoint(texts_of(group.ids)))
        versions += {version for group in failed for version in group.versions}
    changed = [version for version, error in changes(versions) if isinstance(error, ChangedError)]
    recorded = {version.location.key for version in recorded_versions}
    for old, new in zip(changed, versions_now([old.location for old in changed]), strict=True):
        if isinstance(new, FileVersion) and (
            old.has_same_tag(new) or old.location.key not in recorded
        ):
            _forbid_resuming(dest, terms)  # A rerun would not see this change for itself.
            break
    if changed and not failed_ids:
        event = "was changed or deleted during the job, after its arrays were read"
        report_warning(report, f"{changed[0].location} {event}. The store holds them as they were.")


def check_hdf5_layout_was_kept(dest: Location, terms: Terms, report: Report) -> None:
    """Reports what lies outside an HDF5 file's samples, if the store keeps another file's instead.

    A store's attributes come from its first conversion, and adding to the store leaves them alone.
    """
    attrs = read_settings(dest).get("attrs", {})
    ours, kept = _with_recorded_hdf5_layout(terms, attrs).attrs.get("hdf5"), attrs.get("hdf5")
    if not isinstance(ours, dict) or ours == kept:
        return
    kept = kept if isinstance(kept, dict) else {}
    cause = f"outside the samples, and {dest} keeps only what its first conversion found there."
    for path, dataset in ours.get("datasets", {}).items():
        if changes_in({path: kept.get("datasets", {}).get(path)}, {path: dataset}):
            advice = f"Convert it to another store, with --datasets {path}."
            report_failure(report, path, f"{quoted(path)} lies {cause} {advice}")
    for path, values in ours.get("attrs", {}).items():
        if changes_in(kept.get("attrs", {}).get(path, {}), values):
            report.left_out.append(Failure(path or "/", f"its attributes lie {cause}"))


def _with_recorded_hdf5_layout(terms: Terms, recorded: Mapping[str, Any]) -> Terms:
    """Release 2 read HDF5 attributes that are not UTF-8 as Latin-1. Such a store keeps them."""
    before, now = ({"hdf5": attrs.get("hdf5")} for attrs in (recorded, terms.attrs))
    if now["hdf5"] is None or changes_in(_as_latin1(before), _as_latin1(now)):
        return terms
    return terms._replace(attrs={**terms.attrs, **before})


def _as_latin1(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_latin1(name): _as_latin1(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_as_latin1, value))
    if isinstance(value, str) and _ESCAPED_BYTE.search(value):
        with suppress(UnicodeEncodeError):
            return value.encode(errors="surrogateescape").decode("latin-1")
    return value


def _name_of_addition(terms: Terms) -> str:
    """Returns the name under which a store records a later conversion's sources and options."""
    text = json.dumps([terms.sources[NAMED_FILES], terms.attrs["conversion"]], sort_keys=True)
    return f"added {hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _first_stored_id(dest: Location, groups: Iterable[Group]) -> str | None:
    history = History.of(dest)
    for group in groups if history.count else ():
        if stored := group.select(~history.lacks(group.ids)):
            return stored.id(0)
    return None


def _forbid_resuming(dest: Location, terms: Terms) -> None:
    with store_lock(dest):
        settings = read_settings(dest)
        if settings.setdefault("sources", {}).pop(_name_of_addition(terms), None) is None:
            settings["sources"][NAMED_FILES] = "replaced while they were read"
        write_settings(dest, settings)
