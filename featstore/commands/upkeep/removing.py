"""The work behind `featstore remove`."""

import fnmatch
import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from featstore.archive.index_chain import hide
from featstore.errors import MissingFileError, UsageError
from featstore.jobs.changing import archives_holding, archives_to_change, changing, check_store
from featstore.sources.choices import as_texts, check_text
from featstore.storage.access import is_folder
from featstore.storage.handles import default_cache
from featstore.storage.location import Location, PathLike
from featstore.store.catalog import Catalog
from featstore.store.members import Scope
from featstore.store.store import Store


@dataclass
class RemoveReport:
    """What `remove` did, or would do."""

    store: str
    removed: int = 0
    remaining: int = 0
    unknown: list[str] = field(default_factory=list)  # ids that it lacked, as after an earlier run
    ids: list[str] = field(default_factory=list)  # those that a dry run would remove


def remove(
    store: PathLike,
    ids: Iterable[str] | None = None,
    *,
    select: str | None = None,
    dry_run: bool = False,
) -> RemoveReport:
    """Hides these ids, or those that match the pattern `select`. `compact` frees their space.

    A `dry_run` changes nothing, and lists the ids in its report.
    """
    check_text("select", select)
    if (ids is None) == (select is None):
        raise UsageError("say what to remove, with either --ids FILE or --select PATTERN.")
    wanted = list(dict.fromkeys(as_texts("ids", ids))) if ids is not None else []
    root = existing_folder(store)
    if dry_run:
        check_store(root)
    with nullcontext() if dry_run else changing(root):
        catalog = Catalog(Scope(root))
        index = catalog.index()
        if select is not None:
            matches = re.compile(fnmatch.translate(select)).match
            wanted = list(filter(matches, Store(catalog, default_cache())))
        holders, chosen = archives_holding(catalog, wanted), set(wanted)
        unknown = [wanted[number] for number in np.flatnonzero(holders < 0)]

        def is_chosen(ids: list[str]) -> list[bool]:
            return [id in chosen for id in ids]

        archives = archives_to_change(catalog, holders, is_chosen)
        if dry_run:
            found = [wanted[number] for number in np.flatnonzero(holders >= 0)]
            return RemoveReport(str(root), 0, index.count, unknown, found)
        removed = sum(hide(archive, is_chosen) for archive in archives)
    return RemoveReport(str(root), removed, index.count - removed, unknown)


def existing_folder(store: PathLike) -> Location:
    if not is_folder(root := Location(store)):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")
    return root
