"""The steps of every command that changes a store: lock, check, change, commit.

Each id has either its old or its new value, whenever the process dies. New archives are made in a
hidden folder. Then the old arrays get a pending removal, which applies only to ids that another
archive has. So the rename of a new archive is the commit point. The removal is made final
afterwards.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath

import numpy as np

from featstore.archive.index_chain import among, check_hideable, hide
from featstore.archive.listing import Takes, list_archive
from featstore.archive.replacements import clear_notes, write_note
from featstore.errors import CorruptError, DuplicateIdError, FeatstoreError, UsageError, quoted
from featstore.format import blocks
from featstore.format.fields import difference, field_label
from featstore.format.layout import Array
from featstore.jobs.claim import UPKEEP, JobLock, next_run
from featstore.jobs.history import JOURNALED_SUFFIX, has_journal, move_archive
from featstore.jobs.manifest_repair import RelocateReport, mend_inner_manifests
from featstore.jobs.report import log
from featstore.runs import PAGE_ROWS
from featstore.storage.access import check_writable, exists, open_source, remove_file, walk
from featstore.storage.durability import wait_for_lock
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.storage.settings import (
    INDEX_NAME,
    SETTINGS_NAME,
    changes_in,
    read_settings,
    refuse_cache,
    store_lock,
)
from featstore.store.catalog import Catalog
from featstore.store.index.building import replace_index, update_index
from featstore.store.index.format import spans_of
from featstore.store.losses import Loss, find_losses, refuse_losses, unclosed_warnings
from featstore.store.members import SUFFIX, Scope, forget_shards, stored_index
from featstore.store.store import Store, samples_of
from featstore.system import sync_folder

STAGING = ".changing"


@contextmanager
def changing(
    store: Location,
    mended: list[RelocateReport] | None = None,
    *,
    on_duplicates: Callable[[], None] | None = None,
    may_refill: bool = False,
    patience: float = 0,
) -> Iterator[None]:
    """Locks and checks the store for the `with` block, and indexes it afterwards.

    It first finishes any change that was killed. At the end it repairs the manifests inside the
    store, and adds their reports to `mended`. `on_duplicates` is called to fix ids that are stored
    twice. With `may_refill`, the caller checks for lost arrays itself. It waits `patience`
    seconds for running jobs to end.
    """
    _check_may_change(store)
    with closing(wait_for_lock(lambda: JobLock(store, UPKEEP), patience)):
        _check_has_no_loss(store, may_refill)
        try:
            _finish_pending_removals(store)
        except DuplicateIdError:
            if on_duplicates is None:
                raise
            on_duplicates()
            _finish_pending_removals(store)
        yield
        commit_index(store)
        reports = mend_inner_manifests(store)
        if mended is not None:
            mended += reports


def check_store(store: Location) -> None:
    """Makes the checks of `changing`, for a dry run."""
    _check_may_change(store)
    _check_has_no_loss(store, may_refill=False)


def losses_before_change(store: Location, is_thorough: bool = False) -> list[Loss]:
    """Returns the store's losses. A damaged index is refused, since a change would replace it."""
    losses = find_losses(Scope(store), is_thorough)
    return [replace(loss, is_refused=True) if loss.is_of_index else loss for loss in losses]


def refused_losses(store: Location) -> list[Loss]:
    return [loss for loss in losses_before_change(store) if loss.is_refused]


def commit_index(store: Location) -> int:
    """Updates the index, unless that would erase the evidence of a loss. Returns its count."""
    with store_lock(store):
        refuse_losses(refused_losses(store))
        count = update_index(store)
        clear_notes(store)
    return count


def index_anew(store: Location, accept_loss: bool) -> int:
    """Does what `commit_index` does, but lists every archive again. Jobs may run meanwhile."""
    # Until there is an index there are no notes, so a folder of plain archives gets no lock file.
    is_shared = exists(store.join(INDEX_NAME)) or exists(store.join(SETTINGS_NAME))
    with store_lock(store) if is_shared else nullcontext():
        losses = []
        for loss in find_losses(Scope(store), is_thorough=True):
            if loss.is_of_index and loss.root.key == store.key:
                log.warning("Warning: %s The new index lists what is there now.", loss.cause)
            else:
                losses.append(loss)
        if accept_loss:
            # The notes hold even if no index can be written yet, because an id is stored twice.
            for loss in losses:
                if loss.name and loss.root.key == store.key:
                    write_note(store, loss.name, "dropped")
                log.warning("Accepted: %s", loss.cause)
            forget_shards(store)
        else:
            refuse_losses(losses)
        count = replace_index(store, keeps_rows=not accept_loss)
        clear_notes(store)
    return count


def archives_to_change(catalog: Catalog, holders: Array, takes: Takes) -> list[Location]:
    """Returns the archives that hold the chosen ids, or raises if one cannot be changed.

    `holders` has the number of each chosen id's archive.
    """
    archives = []
    for number, count in zip(*np.unique(holders[holders >= 0], return_counts=True), strict=True):
        archives.append(catalog.location(catalog.members()[number]))
        check_hideable(archives[-1], takes, int(count))
    return archives


def remove_ids(store: Location, ids: list[str]) -> int:
    """Hides ids inside `changing`, and returns the number that the store had."""
    catalog, takes = Catalog(Scope(store)), among(set(ids))
    archives = archives_to_change(catalog, archives_holding(catalog, ids), takes)
    return sum(hide(archive, takes) for archive in archives)


def archives_holding(catalog: Catalog, ids: list[str]) -> Array:
    """Returns the number of each id's archive among the store's members, or -1."""
    positions = np.array(catalog.ask(lambda index: index.find(ids)), np.int64)
    ends = np.cumsum([member.arrays for member in catalog.members()], dtype=np.int64)
    return np.where(positions < 0, -1, ends.searchsorted(positions, "right"))


def change_of_storage(staging: Location, store: Location) -> str | None:
    """Returns a warning if the first new value is rounded or laid out unlike its old one."""
    # There may be no replaced value, or only a damaged one.
    with suppress(FeatstoreError, StopIteration):
        new, old = (Store(Catalog(Scope(root)), default_cache()) for root in (staging, store))
        if "tick_power" in new.attrs and new.attrs.items() <= old.attrs.items():
            return None  # The settings are the same, and may choose a step for each array.
        id = next(id for id in islice(new, PAGE_ROWS) if id in old)
        before = samples_of(old).info(id).fields
        for field, now in samples_of(new).info(id).fields.items():
            rounding = [] if now.codec == "lossless" else ["tick_power", "relative_error"]
            names, pair = [*rounding, "time_axis"], (before.get(field, now), now)
            settings = ({name: getattr(info, name) for name in names} for info in pair)
            if changes := changes_in(*settings):
                what = quoted(id) + field_label(field, ", ", ",")
                return (
                    f"{store}: the new value of {what} is stored in another way than the old: "
                    f"{changes}. If you did not mean that, replace it again with the old settings."
                )
    return None


def replace_from(staging: Location, store: Location, moving: AbstractContextManager[None]) -> int:
    """Moves all archives of `staging` into the store. Returns how many ids they replaced.

    It enters `moving` around the change itself, once nothing is left to refuse.
    """
    new, old = Catalog(Scope(staging)), Catalog(Scope(store))
    problem = difference(new.index().fields, old.index().fields, str(store))
    # A killed run may have staged values with other fields.
    if problem and new.index().count and old.index().count:
        raise UsageError(f"each new value {problem}, so nothing was replaced.")
    holders = [np.empty(0, np.int64)]
    for start in range(0, new.index().count, PAGE_ROWS):
        ids = new.index().ids_at(range(start, min(start + PAGE_ROWS, new.index().count)))
        holders.append(archives_holding(old, ids))

    def is_new(ids: list[str]) -> Array:
        return archives_holding(new, ids) >= 0

    _check_refills(store, is_new)
    affected = archives_to_change(old, np.concatenate(holders), is_new)
    for archive in affected:
        if archive.parent.key != store.join(INDEX_NAME).parent.key:
            raise UsageError(
                f"{archive.parent} has some of these ids, and may be a store of its own. Their new "
                f"values would be in {store} instead, so nothing was replaced. Run the command on "
                "that folder."
            )
    run, moves = next_run(store, list(walk(store, SUFFIX))), {}
    for number, member in enumerate(new.members()):
        suffix = JOURNALED_SUFFIX if has_journal(member.name) else SUFFIX
        moves[new.location(member)] = store.join(f"part-{run:03d}-new-{number:05d}{suffix}")
    with moving:
        swap(affected, is_new, moves)
    return sum(hide(archive, is_new) for archive in affected)


def swap(old: list[Location], takes: Takes, moves: Mapping[Location, Location]) -> None:
    """Moves new archives in. They replace the ids that `takes` chooses in the old ones."""
    for archive in old:
        hide(archive, takes, blocks.PENDING_REMOVAL)
    for archive, target in moves.items():
        remove_file(archive.parent.join(INDEX_NAME))  # It would report the archive as lost.
        move_archive(archive, target)
        sync_folder(target.parent.path)


def check_is_local(store: Location) -> None:
    if not store.is_local:
        raise UsageError(
            f"{store}: arrays can be removed or replaced only in a local folder. Change a local "
            "copy and upload that, or convert the store to a new one with --exclude."
        )


def _check_may_change(store: Location) -> None:
    """Refuses a remote store, and one that contains a linked folder or another store."""
    check_writable(store)
    check_is_local(store)
    refuse_cache(store, read_settings(store))
    folders = {str(at) for name in walk(store, SUFFIX) for at in PurePosixPath(name).parents[:-1]}
    for folder in map(store.join, sorted(folders)):
        if os.path.islink(folder.path):
            raise UsageError(
                f"{folder} is a link to a folder whose archives may be another store's too. Run "
                f"the command on that folder itself, or put a copy of it in the link's place."
            )
        for name in (INDEX_NAME, SETTINGS_NAME):
            if exists(folder.join(name)):
                raise UsageError(
                    f"{folder} is a store of its own, since it has a {name}, and a command changes "
                    f"only one store. Run it on that folder, or move that folder out of {store}."
                )


def _check_has_no_loss(store: Location, may_refill: bool) -> None:
    """Raises for a loss, and for an unclosed archive, which a new index would call complete."""
    losses = losses_before_change(store, is_thorough=True)
    refuse_losses(loss for loss in losses if loss.is_of_index or not may_refill)
    reported = {loss.place.key for loss in losses}
    others = [one for one in Scope(store).members() if store.join(one.name).key not in reported]
    if message := next(unclosed_warnings(Scope(store), others), None):
        raise CorruptError(message)


def _check_refills(store: Location, is_new: Takes) -> None:
    """Refuses a store with losses, unless the new arrays make up for all of them."""
    index = stored_index(store)
    for loss in find_losses(Scope(store), is_thorough=True):
        if index and loss.name and loss.is_refillable and loss.root.key == store.key:
            # An archive that lacks only its end is mended if all its arrays are replaced.
            positions = loss.positions.tolist() or spans_of(index.members)[loss.name]
            if all(is_new(index.ids_at(positions))):
                continue
        if loss.is_refused:
            refuse_losses([loss])


def _finish_pending_removals(store: Location) -> None:
    """Makes a killed change's removals final, so that no old value can come back later."""
    catalog = Catalog(Scope(store))
    for number, member in enumerate(catalog.members()):
        if member.has_removals and member.checksum is None:

            def is_elsewhere(ids: list[str], own: int = number) -> Array:
                return np.isin(archives_holding(catalog, ids), (-1, own), invert=True)

            with closing(open_source(archive := catalog.location(member))) as source:
                has_pending = bool(list_archive(source).pending)
            if has_pending:
                hide(archive, is_elsewhere)
