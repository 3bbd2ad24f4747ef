"""Changes a store so that each id has its old or its new value, whenever the process dies.

New archives are made in a hidden folder. Then the old arrays get a pending removal, which holds
only for ids that another archive has. Moving a new archive in is so the one step that changes its
ids. The removal is made firm afterwards.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import islice

import numpy as np

from featstore.archive.hiding import check_changeable, hide
from featstore.archive.listing import list_archive
from featstore.archive.removals import Takes
from featstore.errors import FeatstoreError, UsageError, quoted, storage_error
from featstore.format import blocks
from featstore.format.fields import difference
from featstore.format.layout import Array
from featstore.jobs.destination import move_archive
from featstore.jobs.earlier_runs import next_run
from featstore.jobs.inner_manifests import mend_inner_manifests
from featstore.jobs.journal import JOURNALED_SUFFIX, has_journal
from featstore.jobs.locks import lock_out_jobs
from featstore.jobs.mending import RelocateReport
from featstore.storage.access import backend_of, open_source
from featstore.storage.folders import check_writable, walk
from featstore.storage.location import Location
from featstore.storage.posix import sync_folder
from featstore.storage.settings import changes_in, store_lock
from featstore.store.catalog import Catalog
from featstore.store.index.building import update_index
from featstore.store.index.format import INDEX_NAME
from featstore.store.info import ArrayInfo, SampleInfo
from featstore.store.members import SUFFIX, Scope
from featstore.store.store import open as open_store

STAGING = ".changing"
_PAGE = 2**16


@contextmanager
def changing(store: Location, mended: list[RelocateReport] | None = None) -> Iterator[None]:
    """Keeps jobs out, finishes what a killed change left, and indexes the store at the end.

    Then it mends the manifests inside the store, and adds a report on each to `mended`.
    """
    check_writable(store)
    if not backend_of(store).can_append:
        raise UsageError(
            f"{store}: arrays can be removed or replaced only in a local folder. Change a local "
            "copy and upload that, or convert the store to a new one with --exclude."
        )
    with closing(lock_out_jobs(store)):
        _settle(store)
        yield
        with store_lock(store):
            update_index(store)
        reports = mend_inner_manifests(store)
        if mended is not None:
            mended += reports


def archives_holding(catalog: Catalog, ids: list[str]) -> Array:
    """For each id, its archive's place among the members, or -1."""
    positions = np.array(catalog.ask(lambda index: index.find(ids)), np.int64)
    ends = np.cumsum([member.arrays for member in catalog.members()], dtype=np.int64)
    return np.where(positions < 0, -1, ends.searchsorted(positions, "right"))


def change_of_storage(staging: Location, store: Location) -> str | None:
    """A warning, if the first new value is rounded or laid out otherwise than its old one."""
    with suppress(FeatstoreError, StopIteration):  # Nothing may be replaced, or only damage.
        new, old = open_store(staging.path), open_store(store.path)
        id = next(id for id in islice(new, _PAGE) if id in old)
        before = _arrays_of(old.info(id))
        for field, now in _arrays_of(new.info(id)).items():
            if field in before and (changes := _changes(before[field], now)):
                what = f"{quoted(id)}, field {quoted(field)}," if field else quoted(id)
                return (
                    f"{store}: the new value of {what} is stored in another way than the old: "
                    f"{changes}. If you did not mean that, replace it again with the old settings."
                )
    return None


def _arrays_of(info: ArrayInfo | SampleInfo) -> Mapping[str, ArrayInfo]:
    return info.fields if isinstance(info, SampleInfo) else {"": info}


def _changes(before: ArrayInfo, now: ArrayInfo) -> str:
    rounding = [] if now.codec == "lossless" else ["tick_power", "relative_error"]
    names = [*rounding, "time_axis"]
    return changes_in(
        {name: getattr(before, name) for name in names},
        {name: getattr(now, name) for name in names},
    )


def replace_from(staging: Location, store: Location) -> int:
    """Moves all the archives of one store into another. Gives how many ids that one had."""
    new, old = Catalog(Scope(staging)), Catalog(Scope(store))
    problem = difference(new.index().fields, old.index().fields, str(store))
    if problem and new.index().count and old.index().count:  # as when a killed run had made them
        raise UsageError(f"each new value {problem}, so nothing was replaced.")
    holders: set[int] = set()
    for start in range(0, new.index().count, _PAGE):
        ids = new.index().ids_at(range(start, min(start + _PAGE, new.index().count)))
        holders.update(np.unique(archives_holding(old, ids)).tolist())
    affected = [old.location(old.members()[number]) for number in sorted(holders - {-1})]
    for archive in affected:
        check_changeable(archive)

    def is_new(ids: list[str]) -> Array:
        return archives_holding(new, ids) >= 0

    run, moves = next_run(store, list(walk(store, SUFFIX))), {}
    for number, member in enumerate(new.members()):
        suffix = JOURNALED_SUFFIX if has_journal(member.name) else SUFFIX
        moves[new.location(member)] = store.join(f"part-{run:03d}-new-{number:05d}{suffix}")
    swap(affected, is_new, moves)
    return sum(hide(archive, is_new) for archive in affected)


def swap(old: list[Location], takes: Takes, moves: Mapping[Location, Location]) -> None:
    """The ids that it takes in the old archives are those of the archives that move in."""
    for archive in old:
        hide(archive, takes, blocks.PENDING_REMOVAL)
    for archive, target in moves.items():
        delete(archive.parent.join(INDEX_NAME))  # It would call the archive lost.
        move_archive(archive, target)
        sync_folder(target.parent.path)


def delete(file: Location) -> None:
    try:
        with suppress(FileNotFoundError):
            os.unlink(file.path)
    except OSError as error:
        raise storage_error(str(file), "delete it", error) from None


def _settle(store: Location) -> None:
    """Otherwise an old value would come back when its new one is removed."""
    catalog = Catalog(Scope(store))
    for number, member in enumerate(catalog.members()):
        if member.has_removals and member.checksum is None:

            def is_elsewhere(ids: list[str], own: int = number) -> Array:
                return np.isin(archives_holding(catalog, ids), (-1, own), invert=True)

            with closing(open_source(archive := catalog.location(member))) as source:
                has_pending = bool(list_archive(source).pending)
            if has_pending:
                hide(archive, is_elsewhere)
