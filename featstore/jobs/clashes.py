"""Stops a job before it writes anything if its sources give the same id twice."""

from collections.abc import Callable, Iterable

import numpy as np

from featstore.errors import DuplicateIdError, quoted
from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.idset import IdSet

Entry = Group | tuple[str, str]  # many items, or one item's id and origin

_SHOWN = 5  # ids in the message, and origins for each


def may_clash(groups: Iterable[Group]) -> bool:
    """Returns False if the ids' hashes show that all differ, which is quicker than an exact set."""
    collected = bytearray()
    for group in groups:
        if isinstance(group.ids, range):  # These cost the exact set nothing.
            return True
        collected += group.ids.hashes().data
    hashes = np.frombuffer(collected, np.uint64)
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def refuse_clashes(list_entries: Callable[[], Iterable[Entry]], advice: str) -> int:
    """Returns the number of ids, or raises `DuplicateIdError` if any occurs twice.

    The entries are listed a second time only to find where the repeated ids come from.
    """
    seen, total, repeats = IdSet(), 0, 0
    origins: dict[str, list[str]] = {}
    for entry in list_entries():
        if isinstance(entry, Group):
            positions = np.flatnonzero(seen.repeats(entry.ids)).tolist()
            repeated = list(map(entry.id, positions))
            seen.update(entry.ids)
            total += len(entry)
        else:
            id = entry[0]
            repeated = [id] if id and not seen.add(id) else []  # The job reports an empty id.
            total += 1
        repeats += len(repeated)
        for id in repeated:
            if len(origins) < _SHOWN:
                origins[id] = []
    if not repeats:
        return total
    _find_origins(list_entries(), origins)
    clashes = "; ".join(f"{quoted(id)} from {' and '.join(at)}" for id, at in origins.items())
    raise DuplicateIdError(f"{repeats:,} of the ids would be repeated: {clashes}. {advice}")


def _find_origins(entries: Iterable[Entry], origins: dict[str, list[str]]) -> None:
    """Fills in the lists of origins."""
    for entry in entries:
        if isinstance(entry, Group):
            found = [(id, entry.describe(id)) for id in texts_of(entry.ids) if id in origins]
        else:
            found = [entry] if entry[0] in origins else []
        for id, origin in found:
            if len(origins[id]) < _SHOWN:
                origins[id].append(origin)
