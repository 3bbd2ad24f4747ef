"""What a store index expects in one of its archives."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from featstore.errors import CorruptError
from featstore.format.archive_index import Entry
from featstore.format.layout import Array
from featstore.format.pack import parse_run_key
from featstore.format.record import FINGERPRINT
from featstore.once import cached_property
from featstore.store.index.format import StaleIndexError
from featstore.store.index.packed_reader import PackedIndex
from featstore.store.index.reader import StoreIndex

_PAGE = 2**14


class Expected:
    """Nothing, without an index."""

    def __init__(
        self, index: StoreIndex | None = None, positions: range = range(0), may_lack: bool = False
    ) -> None:
        """Unless the archive `may_lack` something, the index only supplies the ids of rows."""
        self._index, self._positions, self.may_lack = index, positions, may_lack
        self.has_samples = bool(index and index.fields)

    def entries(self) -> Iterator[Entry]:
        """A record's frames are not given."""
        index = self._index
        if not (index and self.may_lack):
            return
        with suppress(StaleIndexError):  # Nothing more can be expected of one that is malformed.
            for page in self._pages():
                if isinstance(index, PackedIndex):
                    page = page[~index.packs.at(page).is_row]
                ids, entries = index.ids_at(page), index.entries_at(page)
                fingerprints = FINGERPRINT.iter_unpack(entries.fingerprints or b"")
                for id, key, (_, checksum) in zip(ids, entries.keys, fingerprints, strict=True):
                    yield Entry(id, key, 0, checksum)
        yield from self._runs

    def ids_of(self, run: Entry) -> Sequence[str]:
        """Removals may have cut the run into several, which the index lists separately."""
        with suppress(CorruptError):
            first = parse_run_key(run.key).first
            positions = [
                position
                for part in self._runs_by_seal.get(run.checksum, ())
                if first <= parse_run_key(part.key).first < first + run.frames
                for position in range(self._runs[part], self._runs[part] + part.frames)
            ]
            return self._index.ids_at(positions) if self._index else ()
        return ()

    @cached_property
    def _runs_by_seal(self) -> dict[int, list[Entry]]:
        runs: dict[int, list[Entry]] = {}
        for run in self._runs:
            runs.setdefault(run.checksum, []).append(run)
        return runs

    @cached_property
    def _runs(self) -> dict[Entry, int]:
        """Each with the position of its first row."""
        index, runs = self._index, dict[Entry, int]()
        if not isinstance(index, PackedIndex):
            return runs
        firsts: dict[int, int] = {}
        counts: dict[int, int] = {}
        with suppress(StaleIndexError):
            for page in self._pages():
                found = index.packs.at(page)
                numbers, places, sizes = np.unique(
                    found.runs[found.is_row], return_index=True, return_counts=True
                )
                starts = page[found.is_row][places].tolist()
                for number, start, size in zip(numbers.tolist(), starts, sizes, strict=True):
                    firsts.setdefault(number, start)
                    counts[number] = counts.get(number, 0) + int(size)
            for number, first in firsts.items():
                (id,), rows = index.ids_at([first]), index.entries_at([first]).rows
                assert rows
                key = index.packs.run(number)[0].key
                runs[Entry(id, key, counts[number], int(rows.seals[0]))] = first
        return runs

    def _pages(self) -> Iterator[Array]:
        stop = self._positions.stop
        return (np.arange(at, min(at + _PAGE, stop)) for at in self._positions[::_PAGE])
