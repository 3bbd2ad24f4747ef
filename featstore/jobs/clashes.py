"""Stops a job whose sources give one id twice, before it writes."""

from collections.abc import Callable, Iterable

from featstore.errors import DuplicateIdError, quoted
from featstore.jobs.idset import IdSet

_SHOWN = 5


def refuse_clashes(named: Callable[[], Iterable[tuple[str, str]]], advice: str) -> int:
    """`named()` gives each id and where it comes from. Gives their number."""
    seen, total, repeats = IdSet(), 0, 0
    origins: dict[str, list[str]] = {}
    for id, _ in named():
        total += 1
        if not seen.add(id):
            repeats += 1
            if len(origins) < _SHOWN:
                origins[id] = []
    if not repeats:
        return total
    for id, origin in named():
        if id in origins and len(origins[id]) < _SHOWN:
            origins[id].append(origin)
    clashes = "; ".join(f"{quoted(id)} from {' and '.join(at)}" for id, at in origins.items())
    raise DuplicateIdError(f"{repeats:,} of the ids would be repeated: {clashes}. {advice}")
