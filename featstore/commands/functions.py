"""The public `verify`, `recover`, `stats` and `index`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from featstore.archive.findings import Finding, Findings
from featstore.commands import recover as recovering
from featstore.commands.contents import Contents
from featstore.commands.stats import Stats, measure, misfits_warning
from featstore.commands.verification import verifying
from featstore.errors import MissingFileError, warn
from featstore.format.fields import PLAIN_FIELDS
from featstore.jobs.changing import index_anew
from featstore.progress_bars import progress_bar
from featstore.sources.references import References
from featstore.storage.access import check_writable, is_folder
from featstore.storage.location import Location, Options, PathLike
from featstore.store.catalog import Catalog
from featstore.store.members import Scope
from featstore.store.scan import in_stored_order
from featstore.store.store import Store


@dataclass
class RecoverReport:
    path: str
    saved: int
    lost: list[Finding]
    torn: list[Finding]

    @classmethod
    def of(cls, new: Location, found: Findings) -> "RecoverReport":
        return cls(str(new), found.intact, found.damaged, found.torn)


@dataclass
class IndexReport:
    store: str
    arrays: int


@dataclass
class SampleIndexReport:
    store: str
    samples: int


def verify(
    paths: PathLike | Iterable[PathLike],
    *,
    map_prefix: Mapping[str, str] | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Findings:
    """Checks archives, stores, legacy files and manifests. Damage is reported, not raised."""
    each: Any = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    locations = [Location(path, storage_options) for path in each]
    with progress_bar("B", is_shown=progress) as bar:
        return verifying.verify(locations, bar.update, References(map_prefix, storage_options))


def recover(
    archive: PathLike,
    dest: PathLike,
    *,
    progress: bool | None = None,
    storage_options: Options = None,
) -> RecoverReport:
    """Saves every intact array, sample or row of an archive in a new one, under its old key."""
    new = Location(dest, storage_options).with_suffix(".lca")
    with progress_bar("B", is_shown=progress) as bar:
        found = recovering.recover(Location(archive, storage_options), new, bar.update)
    return RecoverReport.of(new, found)


def stats(
    store: Store | PathLike,
    field: str | None = None,
    *,
    by: str | None = None,
    skip: int = 0,
    vectors: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Stats:
    """Computes each bin's mean, variance and standard deviation over all frames, for normalising.

    `store` is a store, a view, or any path that `convert` reads. `field` is by default the first
    array field. With `by`, the result's `groups` has figures for each value of that field. `skip`
    leaves out each array's first frames, and frames with NaN or inf are always left out. With
    `vectors`, each array is one frame, as the rows of a table are anyway.
    """
    source = (
        in_stored_order(store) if isinstance(store, Store) else Location(store, storage_options)
    )
    contents = Contents(source, is_watched=True)
    chosen = contents.one_field(field)
    with progress_bar(f" {contents.noun}", contents.count, progress) as bar:
        found = measure(contents, (chosen,), None, vectors, bar.update, by, skip)[chosen.name]
    assert isinstance(found, Stats)  # The error of the only field is raised.
    if found.arrays_left_out:
        warn(misfits_warning(chosen.name, found))
    return found


def index(
    store: PathLike, *, accept_loss: bool = False, storage_options: Options = None
) -> IndexReport | SampleIndexReport:
    """Writes the store index, so that the store opens at once.

    A store that has lost arrays is refused, unless `accept_loss` says to go on without them.
    """
    root = Location(store, storage_options)
    check_writable(root)
    if not is_folder(root):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")
    count = index_anew(root, accept_loss)
    has_fields = count and Catalog(Scope(root)).index().fields != PLAIN_FIELDS
    return SampleIndexReport(str(root), count) if has_fields else IndexReport(str(root), count)
