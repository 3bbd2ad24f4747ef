"""The arrays that one read asks for."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from featstore.archive.fetch import Seal
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.storage.location import Location

Ends = Sequence[int | None] | None
_FAR = 2**62  # Any end beyond this clips the same way, and this fits the kernel's integers.


class Requests(NamedTuple):
    """Columns, so that a batch needs no object for each array."""

    locations: Sequence[Location]
    keys: Sequence[str]
    starts: Ends = None
    stops: Ends = None
    ids: Sequence[str] | None = None
    seals: Sequence[Seal] | None = None

    def by_file(self) -> list[tuple[Location, Sequence[int]]]:
        """The positions that each file serves."""
        locations = self.locations
        if locations and locations.count(locations[0]) == len(locations):
            return [(locations[0], range(len(locations)))]
        groups: dict[str, tuple[Location, list[int]]] = {}
        for position, location in enumerate(locations):
            groups.setdefault(location.key, (location, []))[1].append(position)
        return list(groups.values())

    def part(self, start: int, stop: int) -> "Requests":
        columns: list[Any] = [None if column is None else column[start:stop] for column in self]
        return Requests(*columns)

    def ends(self, position: int) -> tuple[int | None, int | None]:
        return (
            self.starts[position] if self.starts else None,
            self.stops[position] if self.stops else None,
        )

    def place(self, position: int) -> str:
        if self.ids:
            return f"{self.locations[position]}: array {quoted(self.ids[position])}"
        return f"{self.locations[position]}: key {quoted(self.keys[position], 80)}"


def as_list(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UnsupportedError(f"{name} is a list, not {type(items).__name__}.")
    return items.tolist() if isinstance(items, np.ndarray) else list(items)


def as_end(name: str, end: Any) -> int | None:
    try:
        return None if end is None else max(-_FAR, min(operator.index(end), _FAR))
    except TypeError:
        raise UnsupportedError(
            f"{name} is a whole number of frames or None, not {end!r}."
        ) from None


def as_ends(name: str, ends: Any, count: int) -> Ends:
    """One end for each array, from a sequence of them or from one for all."""
    if ends is None:
        return None
    if hasattr(ends, "tolist"):
        ends = ends.tolist()
    if not isinstance(ends, Iterable):
        return [as_end(name, ends)] * count
    given = [e if type(e) is int and -_FAR < e < _FAR else as_end(name, e) for e in ends]
    if len(given) != count:
        raise UsageError(f"{name} has {len(given)} entries for {count} arrays.")
    return given
