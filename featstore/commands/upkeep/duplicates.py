"""Mends a store in which several archives hold one id, by hiding all copies but one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from featstore.archive.index_chain import check_changeable, hide
from featstore.archive.listing import list_archive
from featstore.archive.packs import by_pack, ids_of
from featstore.errors import CorruptError, DuplicateIdError, quoted
from featstore.format.blocks import is_bare
from featstore.idset import IdSet
from featstore.storage.access import open_source
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.store.catalog import Catalog
from featstore.store.members import Scope
from featstore.store.store import Store

_OPEN_ARCHIVES = 8


def drop_duplicates(root: Location, keep: str | None) -> int:
    """Hides all copies but one of each repeated id, and returns the number of such ids.

    `keep` chooses, by the store's order, among copies that differ or are in different folders. A
    damaged copy is never chosen over one that can be read. If any id is refused, nothing changes.
    """

    @lru_cache(_OPEN_ARCHIVES)
    def opened(name: str) -> Store:
        return Store(Catalog(Scope(root, {name: root.join(name)})), default_cache())

    holders, losers = _holders(root), defaultdict[str, set[str]](set)
    for id, names in sorted(holders.items(), key=lambda item: item[1]):
        if keep is None:
            _check_is_in_one_folder(root, id, names)
        kept, kept_value = None, None
        for name in reversed(names) if keep == "last" else names:
            with suppress(CorruptError):
                value = _comparable(opened(name)[id])
                if kept is None:
                    kept, kept_value = name, value
                elif value != kept_value and keep is None:
                    raise DuplicateIdError(
                        f"the id {quoted(id)} has different values in {root.join(kept)} and "
                        f"{root.join(name)}. Run `featstore compact {root}` with --keep first or "
                        "--keep last, which go by the order of the archives' names."
                    )
        for name in set(names) - {kept or names[0]}:
            losers[name].add(id)
    for name in losers:
        check_changeable(root.join(name))
    for name, ids in losers.items():
        hide(root.join(name), lambda page, ids=ids: [id in ids for id in page])  # type: ignore[misc]
    return len(holders)


def _check_is_in_one_folder(root: Location, id: str, names: list[str]) -> None:
    """Each folder may be a store of its own, even if it has no index or settings to show that."""
    first, *others = dict.fromkeys(str(root.join(name).parent) for name in names)
    if others:
        raise DuplicateIdError(
            f"the id {quoted(id)} is in both {first} and {others[0]}, which may be separate "
            "stores, so nothing was changed. Run the command on each folder. If they are one "
            "store, --keep first or --keep last deletes each such id from all folders but one."
        )


def _holders(root: Location) -> dict[str, list[str]]:
    """Returns the archives of each repeated id, in the store's order."""
    names, seen = [member.name for member in Scope(root).members()], IdSet()
    holders: dict[str, list[str]] = {
        id: [] for name in names for id in _ids_in(root.join(name)) if not seen.add(id)
    }
    for name in names:
        for id in filter(holders.__contains__, _ids_in(root.join(name))):
            holders[id].append(name)
    return {id: names for id, names in holders.items() if len(names) > 1}


def _ids_in(archive: Location) -> Iterator[str]:
    """Yields an archive's ids, except those with a pending removal, which are no duplicates."""
    with closing(open_source(archive)) as source:
        if not is_bare(source.start):
            listing = list_archive(source)
            listing.hide(source, listing.pending)
            for _, part in by_pack(listing.entries()):
                with suppress(CorruptError):  # A damaged pack no longer tells its ids.
                    yield from ids_of(source, part)


def _comparable(value: Any) -> object:
    """Converts a value to a form that compares by its bytes, so that NaN equals NaN."""
    if isinstance(value, dict):
        return {name: _comparable(field) for name, field in value.items()}
    if isinstance(value, str | bytes):
        return value
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()
