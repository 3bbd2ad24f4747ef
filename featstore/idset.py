"""An exact set of ids that takes a few bytes for each, and almost none for numbered rows."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from featstore.format.layout import Array
from featstore.format.row_ids import (
    RowIds,
    Strings,
    count_of,
    pack_strings,
    parse_strings,
    texts_of,
)
from featstore.runs import PAGE_IDS

_DECIMAL = re.compile(r"0|[1-9][0-9]{0,17}")
_FEW = 16  # For this many ids or fewer, NumPy costs more than it saves.
_BLOCK_IDS = 256  # This many ids are compressed together.
_PRIME = 0x9E3779B99D  # An id's hash is its bytes, read as one number, modulo this 40-bit prime.
_BLOCK_BITS = 24  # Below the hash, a uint64 has room for the number of the id's block.
_BLOCK_MASK = 2**_BLOCK_BITS - 1
_GROWTH = 8


class IdSet:
    """A set of valid ids, which may be added and looked up one at a time or many at once.

    An id that is a plain decimal is kept as a number, and consecutive numbers as a range. Any
    other is kept in a compressed block, which is opened only when the id's hash matches.
    """

    def __init__(self) -> None:
        self._recent: dict[str, None] = {}  # added one at a time, in order, and not yet compressed
        self._range_starts: list[int] = []  # ascending
        self._range_stops: list[int] = []
        self._numbers = _SortedNumbers()
        self._hashes = _SortedNumbers()
        self._blocks: list[tuple[bytes, int]] = []  # each with its number of ids

    def __contains__(self, id: object) -> bool:
        if not isinstance(id, str):
            return False
        if id in self._recent:
            return True
        if id.isdigit() and _DECIMAL.fullmatch(id):
            number = int(id)
            at = bisect_right(self._range_starts, number)
            if at and number < self._range_stops[at - 1]:
                return True
            return bool(self._numbers.between(number, number))
        if not self._blocks:
            return False
        encoded = _encoded(id)
        id_hash = int.from_bytes(encoded, "little") % _PRIME
        return self._is_in_a_block(encoded, id_hash << _BLOCK_BITS)

    def add(self, id: str) -> bool:
        """Adds one id. Returns False if the set had it already."""
        if id in self:
            return False
        self._recent[id] = None
        if len(self._recent) >= PAGE_IDS:
            self._compress_recent()
        return True

    def update(self, ids: RowIds) -> None:
        """Adds many ids."""
        if count_of(ids) <= _FEW:
            for id in texts_of(ids):
                self.add(id)
        elif isinstance(ids, range):
            self._add_range(ids)
        else:
            self._add_strings(ids)

    def repeats(self, ids: RowIds) -> Array:
        """Returns a mask of the ids that are in the set, or that occur earlier among `ids`."""
        if count_of(ids) <= _FEW:
            texts = texts_of(ids)
            return np.array([id in self or id in texts[:n] for n, id in enumerate(texts)], bool)
        self._compress_recent()
        return self._repeats_in_range(ids) if isinstance(ids, range) else self._repeats_in(ids)

    def _compress_recent(self) -> None:
        if self._recent:
            self._add_strings(Strings.of(list(map(_encoded, self._recent))))
            self._recent = {}

    def _add_range(self, ids: range) -> None:
        """Merges the range with those that it overlaps or touches."""
        first = bisect_left(self._range_stops, ids.start)
        last = bisect_right(self._range_starts, ids.stop)
        self._range_starts[first:last] = [min([ids.start, *self._range_starts[first:last]])]
        self._range_stops[first:last] = [max([ids.stop, *self._range_stops[first:last]])]

    def _add_strings(self, ids: Strings) -> None:
        numbers = ids.numbers()
        is_text = numbers < 0
        self._numbers.add(numbers[~is_text])
        if not is_text.any():
            return
        blocks = (len(self._blocks) + np.arange(len(numbers)) // _BLOCK_IDS) & _BLOCK_MASK
        tagged = _hashes_of(ids) | blocks.astype(np.uint64)
        self._hashes.add(tagged[is_text])
        for start in range(0, len(numbers), _BLOCK_IDS):
            block = ids.part(start, start + _BLOCK_IDS)
            # A copy, since the compressor's result keeps room for the worst case.
            self._blocks.append((bytes(memoryview(pack_strings(block))), count_of(block)))

    def _repeats_in_range(self, ids: range) -> Array:
        is_repeat = np.zeros(len(ids), bool)
        is_repeat[np.array(self._numbers.between(ids.start, ids.stop - 1), int) - ids.start] = True
        first = bisect_right(self._range_stops, ids.start)
        for at in range(first, bisect_left(self._range_starts, ids.stop)):
            start = max(self._range_starts[at] - ids.start, 0)
            is_repeat[start : self._range_stops[at] - ids.start] = True
        return is_repeat

    def _repeats_in(self, ids: Strings) -> Array:
        numbers, hashes = ids.numbers(), _hashes_of(ids)
        is_repeat = np.zeros(len(numbers), bool)
        decimals = np.flatnonzero(numbers >= 0)
        is_repeat[decimals] = self._has_numbers(numbers[decimals])

        order = np.argsort(hashes)  # Sorted values are also quicker to search for.
        ascending, mask = hashes[order], np.uint64(_BLOCK_MASK)
        suspects = order[self._hashes.has_between(ascending, ascending | mask)]
        for position, id in _ids_at(ids, suspects):
            is_repeat[position] |= self._is_in_a_block(id, int(hashes[position]))

        same_as_next = np.flatnonzero(ascending[1:] == ascending[:-1])
        seen: set[bytes] = set()
        for position, id in _ids_at(ids, order[np.concatenate([same_as_next, same_as_next + 1])]):
            is_repeat[position] |= id in seen
            seen.add(id)
        return is_repeat

    def _has_numbers(self, numbers: Array) -> Array:
        found = self._numbers.has_between(numbers, numbers)
        if self._range_starts and len(numbers):
            before = np.searchsorted(self._range_starts, numbers, "right") - 1
            found |= (before >= 0) & (numbers < np.take(self._range_stops, before))
        return found

    def _is_in_a_block(self, id: bytes, id_hash: int) -> bool:
        for tagged in self._hashes.between(id_hash, id_hash | _BLOCK_MASK):
            for block in self._blocks[tagged & _BLOCK_MASK :: _BLOCK_MASK + 1]:
                if id in _unpacked(*block):
                    return True
        return False


class _SortedNumbers:
    """Numbers in a few sorted arrays, each far longer than the next, so that adding is cheap."""

    def __init__(self) -> None:
        self._levels: list[Array] = []
        self._views: list[memoryview] = []  # of the levels, which `bisect` searches quickly

    def add(self, numbers: Array) -> None:
        if not len(numbers):
            return
        level = np.sort(numbers)
        self._views = []  # They would keep the merged levels in memory.
        while self._levels and len(self._levels[-1]) <= _GROWTH * len(level):
            level = np.concatenate([self._levels.pop(), level])
            level.sort(kind="stable")  # This sort merges runs that are in order already.
        self._levels.append(level)
        self._views = [level.data for level in self._levels]

    def between(self, low: int, high: int) -> list[int]:
        """Returns the members from `low` to `high`, both included."""
        found: list[int] = []
        for values in self._views:
            first = bisect_left(values, low)
            if first < len(values) and values[first] <= high:
                found += values[first : bisect_right(values, high, first)]
        return found

    def has_between(self, lows: Array, highs: Array) -> Array:
        """Returns, for each pair of bounds, whether any member lies within them."""
        found = np.zeros(len(lows), bool)
        for level in self._levels:
            nearest = level.take(level.searchsorted(lows), mode="clip")
            found |= (lows <= nearest) & (nearest <= highs)
        return found


def _encoded(id: str) -> bytes:
    return id.encode(errors="surrogatepass")


def _hashes_of(ids: Strings) -> Array:
    """Returns the hashes, shifted past the bits of the block. No valid id makes a sum overflow."""
    sums = ids.weighted_sums(_place_values(int(ids.sizes.max())))
    return sums % np.uint64(_PRIME) << np.uint64(_BLOCK_BITS)


@lru_cache(16)
def _place_values(count: int) -> Array:
    return np.array([pow(256, place, _PRIME) for place in range(count)], np.uint64)


def _ids_at(ids: Strings, positions: Array) -> Iterator[tuple[int, bytes]]:
    """Yields each of the positions once, in ascending order, with its id."""
    for position in sorted(set(positions.tolist())):
        yield position, ids.data[ids.bounds[position] : ids.bounds[position + 1]]


@lru_cache(64)  # A resumed job asks in the order in which its workers wrote.
def _unpacked(block: bytes, count: int) -> frozenset[bytes]:
    return frozenset(parse_strings(block, count).each())
