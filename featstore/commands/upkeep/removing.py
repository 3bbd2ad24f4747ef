"""The work behind `featstore remove`."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from featstore.archive.hiding import check_changeable, hide
from featstore.errors import MissingFileError, UsageError
from featstore.external.choices import as_texts, check_text
from featstore.external.id_lists import ListedId
from featstore.jobs.changing import archives_holding, changing
from featstore.storage.folders import is_folder
from featstore.storage.location import Location, PathLike
from featstore.store.catalog import Catalog
from featstore.store.members import Scope

_PAGE = 2**16


@dataclass
class RemoveReport:
    store: str
    removed: int = 0
    remaining: int = 0
    unknown: list[str] = field(default_factory=list)  # ids that it lacked, as after an earlier run


def remove(
    store: PathLike, ids: Iterable[str] | None = None, *, select: str | None = None
) -> RemoveReport:
    """Hides these ids, or those that match the pattern `select`. `compact` frees their space."""
    check_text("select", select)
    if (ids is None) == (select is None):
        raise UsageError("say what to remove, with either --ids FILE or --select PATTERN.")
    wanted = list(dict.fromkeys(as_texts("ids", ids))) if ids is not None else []
    root = existing_folder(store)
    with changing(root):
        catalog = Catalog(Scope(root))
        index = catalog.index()
        if select is not None:
            matches = re.compile(fnmatch.translate(select)).match
            for start in range(0, index.count, _PAGE):
                wanted += filter(
                    matches, index.ids_at(range(start, min(start + _PAGE, index.count)))
                )
        wanted = [
            id.first_word if holder < 0 and isinstance(id, ListedId) else id
            for id, holder in zip(wanted, archives_holding(catalog, wanted).tolist(), strict=True)
        ]
        holders, chosen = archives_holding(catalog, wanted), set(wanted)
        archives = [catalog.location(index.members[n]) for n in np.unique(holders[holders >= 0])]
        for archive in archives:
            check_changeable(archive)
        removed = sum(hide(at, lambda ids: [id in chosen for id in ids]) for at in archives)
    unknown = [wanted[number] for number in np.flatnonzero(holders < 0)]
    return RemoveReport(str(root), removed, index.count - removed, unknown)


def existing_folder(store: PathLike) -> Location:
    if not is_folder(root := Location(store)):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")
    return root
