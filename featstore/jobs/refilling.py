"""Lets a job into a store that has lost arrays, but only if it may write those again."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from featstore.jobs.blocks import ids_of_items
from featstore.jobs.journal import has_journal
from featstore.jobs.worker import Item
from featstore.storage.access import is_folder
from featstore.storage.location import Location
from featstore.store.losses import Loss, find_losses, refuse_losses
from featstore.store.members import Scope, stored_index

_ITEMS_AHEAD = 256  # Their sources are kept in memory.


def check_before_job(store: Location, items: Iterable[Item]) -> Iterable[Item]:
    """Returns the same items. If a loss remains after the job, the index is kept as it is."""
    found = find_losses(Scope(store)) if is_folder(store) else []
    losses = [loss for loss in found if loss.name]  # It may be one of the unfinished shards.
    refused = [loss for loss in losses if loss.is_refused]
    if not refused or not all(one.is_refillable and one.root.key == store.key for one in refused):
        refuse_losses(losses)
        return items
    if any(has_journal(loss.place.basename) for loss in refused):
        return items  # The lost ids are those of `Output`s, which the items do not show.
    rest, ahead = iter(items), list[Item]()
    if not _is_rerun(store, refused, rest, ahead):
        refuse_losses(refused)
    return chain(ahead, rest)


def _is_rerun(
    store: Location, losses: list[Loss], items: Iterator[Item], ahead: list[Item]
) -> bool:
    """Whether an item has a lost id or, in a job too long to look through, any of the store's."""
    index, has_known_id = stored_index(store), False
    lost = np.concatenate([loss.positions for loss in losses])
    for item in items:
        ahead.append(item)
        if index and isinstance(item, tuple | list) and len(item) == 2:
            positions = np.array(index.find(ids_of_items([item])))
            if np.isin(positions, lost).any():
                return True
            has_known_id |= bool((positions >= 0).any())
        if len(ahead) == _ITEMS_AHEAD:
            return has_known_id
    return has_known_id and not len(lost)  # Then an archive only needs closing.
