"""A writer's memory of the ids in its packs, at a few bytes each."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from featstore.format.archive_index import Entry
from featstore.format.layout import Array
from featstore.format.pack import is_run_key
from featstore.format.row_ids import RowIds, Strings, count_of, pack_row_ids, parse_row_ids

_GROUP = 256  # ids that are compressed together; even the longest stay under the limit of a label
_GROUP_BITS = 24  # of a hash, which give way to the number of its id's group
_GROWTH = 8


class _SortedRuns:
    """A set of numbers that is cheap to add many to. Each run is far longer than the next."""

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def add(self, numbers: Array) -> None:
        run = np.sort(numbers)
        while self._runs and len(self._runs[-1]) <= _GROWTH * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # It merges.
        self._runs += [run] if len(run) else []

    def between(self, lows: Array, highs: Array) -> list[tuple[int, Array]]:
        """For each pair with members from low to high: its place, and some of those members."""
        found = []
        for run in self._runs:
            firsts = run.searchsorted(lows)
            nearest = run.take(firsts, mode="clip")
            for place in np.flatnonzero((lows <= nearest) & (nearest <= highs)).tolist():
                found.append((place, run[firsts[place] : run.searchsorted(highs[place], "right")]))
        return found


class _IdSet:
    """An id that is a plain decimal counts as its number, so it also meets the numbered rows."""

    def __init__(self) -> None:
        self._starts: list[int] = []  # of ranges, ascending
        self._stops: list[int] = []
        self._numbers, self._hashes = _SortedRuns(), _SortedRuns()
        self._groups: list[tuple[bytes, int]] = []

    def repeat_in(self, ids: RowIds) -> int | None:
        """The first row whose id is known, or is that of an earlier row."""
        if isinstance(ids, range):
            return self._repeat_in_range(ids)
        numbers, hashes = ids.numbers(), ids.hashes()
        numbered = np.flatnonzero(numbers >= 0)
        numbers = numbers[numbered]
        rows = [int(numbered[at]) for at, _ in self._numbers.between(numbers, numbers)]
        if self._starts and len(numbers):
            before = np.searchsorted(self._starts, numbers, "right") - 1
            rows += numbered[(before >= 0) & (numbers < np.take(self._stops, before))].tolist()
        order = np.argsort(hashes)
        hashes, low_bits = hashes[order], np.uint64(2**_GROUP_BITS - 1)
        hits = self._hashes.between(hashes & ~low_bits, hashes | low_bits)
        for row, members in sorted(
            ((int(order[at]), own) for at, own in hits), key=lambda hit: hit[0]
        ):
            if self._is_in_groups(ids.part(row, row + 1).data, (members & low_bits).tolist()):
                rows.append(row)
                break
        twins = np.flatnonzero(hashes[1:] == hashes[:-1])
        seen: Counter[bytes] = Counter()
        for row in np.unique(order[np.concatenate([twins, twins + 1])]).tolist():
            seen[id := ids.part(row, row + 1).data] += 1
            if seen[id] > 1:
                rows.append(row)
                break
        return min(rows, default=None)

    def add(self, ids: RowIds) -> None:
        if isinstance(ids, range):
            at = bisect_left(self._starts, ids.start)
            if at and self._stops[at - 1] == ids.start:
                self._stops[at - 1] = ids.stop
            elif ids:
                self._starts.insert(at, ids.start)
                self._stops.insert(at, ids.stop)
            return
        numbers, count = ids.numbers(), count_of(ids)
        self._numbers.add(numbers[numbers >= 0])
        if (numbers < 0).any():
            groups = (len(self._groups) + np.arange(count) // _GROUP) % 2**_GROUP_BITS
            bits = np.uint64(_GROUP_BITS)
            self._hashes.add((ids.hashes() >> bits << bits | groups.astype(np.uint64))[numbers < 0])
            parts = (ids.part(start, start + _GROUP) for start in range(0, count, _GROUP))
            self._groups += [(pack_row_ids(part), count_of(part)) for part in parts]

    def _repeat_in_range(self, ids: range) -> int | None:
        if not ids:
            return None
        hits = self._numbers.between(np.array([ids.start]), np.array([ids.stop - 1]))
        numbers = [int(members[0]) for _, members in hits]
        at = bisect_right(self._stops, ids.start)
        if at < len(self._starts) and self._starts[at] < ids.stop:
            numbers.append(max(self._starts[at], ids.start))
        return min(numbers) - ids.start if numbers else None

    def _is_in_groups(self, id: bytes, numbers: list[int]) -> bool:
        groups = (group for number in numbers for group in self._groups[number :: 2**_GROUP_BITS])
        return any(id in _members(*group) for group in groups)


class PackedIds:
    """It learns the records' ids too, but only once rows must be checked against them."""

    def __init__(self) -> None:
        self.ids = _IdSet()
        self.further_rows = 0  # beyond the one that each run's index entry counts as
        self._has_rows = False
        self._learnt: int | None = None  # of the new entries

    def __contains__(self, id: object) -> bool:
        if not (self._has_rows and isinstance(id, str) and id):
            return False
        return self.ids.repeat_in(Strings.of([id.encode(errors="surrogatepass")])) is not None

    def add(self, ids: RowIds, runs: int) -> None:
        self.ids.add(ids)
        self.further_rows += count_of(ids) - runs
        self._has_rows = True

    def learn_records(self, indexed: Iterable[Entry], new: dict[str, Entry]) -> None:
        latest = islice(reversed(new.values()), len(new) - (self._learnt or 0))
        entries = chain(indexed if self._learnt is None else (), latest)
        if ids := [entry.id.encode() for entry in entries if not is_run_key(entry.key)]:
            self.ids.add(Strings.of(ids))
        self._learnt = len(new)


@lru_cache(4)  # A resumed job asks in the order in which it wrote.
def _members(packed: bytes, count: int) -> frozenset[bytes]:
    ids = parse_row_ids(packed, count)
    assert isinstance(ids, Strings)
    return frozenset(ids.each())
