"""What a store index lists for one of its archives, by which `verify` names the lost items."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from featstore.archive.findings import Expected, Finding, RowNamer
from featstore.errors import CorruptError, StaleIndexError
from featstore.format.archive_index import Entry
from featstore.format.fields import PLAIN_FIELDS
from featstore.store.index.reader import StoreIndex


class IndexedArchive(Expected):
    def __init__(self, index: StoreIndex, positions: range, may_lack: bool) -> None:
        """Unless the archive `may_lack` items, the index is only used to name damaged rows."""
        self._index, self._positions, self._may_lack = index, positions, may_lack

    def missing(self, path: str) -> Iterator[Finding]:
        cause, rows = "the store index lists it, and its archive is gone.", RowNamer(path, self)
        for entry in self.entries():
            yield from rows.lost(entry, None, cause, self._index.fields != PLAIN_FIELDS)

    def entries(self) -> Iterator[Entry]:
        with suppress(StaleIndexError):  # A malformed index has nothing more to tell.
            yield from self._index.listed(self._positions) if self._may_lack else ()

    def ids_of(self, run: Entry) -> Sequence[str]:
        ids = []
        if packs := self._index.packs:
            with suppress(CorruptError):
                for number in packs.runs_of(run, self._positions):
                    ids += self._index.ids_at(packs.positions_of(number))
        return ids
