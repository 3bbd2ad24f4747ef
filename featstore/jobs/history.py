"""What a store held when a run started: its fields, its ids, and the sources that gave them."""

from collections.abc import Collection, Container
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from featstore.format.fields import Fields
from featstore.format.layout import Array
from featstore.format.row_ids import RowIds, count_of, texts_of
from featstore.jobs.journal import JournalEntries, has_journal, hash_of, read_journal
from featstore.runs import run_all
from featstore.storage.access import backend_of
from featstore.storage.handles import default_cache
from featstore.store.catalog import Catalog
from featstore.store.store import Store

UNKNOWN_SOURCE = 0  # of an id whose journal was lost. The first source to give it again takes it.
_MAX_READS = 16
_MAX_COPIED = 20_000


def _no_hashes() -> Array:
    return np.empty(0, np.uint64)


@dataclass
class History:
    """Ids and sources are known by their hashes."""

    count: int = 0
    fields: Fields | None = None  # None while the store is empty
    has_outputs: bool = False
    _stored: Container[str] = ()  # Without a journal, each id is that of its own source.
    _outputs: Array = field(default_factory=_no_hashes)  # sorted
    _sources: Array = field(default_factory=_no_hashes)  # of each of those
    _finished: Array = field(default_factory=_no_hashes)  # sorted
    _catalog: Catalog | None = None

    @classmethod
    def of(cls, catalog: Catalog) -> "History":
        ids, members = Store(catalog, default_cache()).ids, catalog.members()
        ends = accumulate(member.arrays for member in members)
        journaled = [pair for pair in zip(members, ends, strict=True) if has_journal(pair[0].name)]
        outputs = sum(member.arrays for member, _ in journaled)
        fields = next((member.fields for member in members if member.arrays), None)
        history = cls(len(ids), fields, outputs > 0, _StoredIds(ids) if outputs < len(ids) else ())
        history._catalog = catalog
        if journaled:
            reads = [partial(read_journal, catalog.location(member)) for member, _ in journaled]
            step = min(backend_of(catalog.scope.root).requests_at_once, _MAX_READS)
            journals = [j for n in range(0, len(reads), step) for j in run_all(reads[n : n + step])]
            held = [
                np.fromiter(map(hash_of, ids[end - member.arrays : end]), np.uint64)
                for member, end in journaled
            ]
            history._take_in(held, journals)
        return history

    def without_ids(self) -> "History":
        """Small enough to send to another machine."""
        return History(0, self.fields, self.has_outputs)

    def is_finished(self, source_id: str, source: int) -> bool:
        if _place(self._finished, source) is not None:
            return True
        return source_id in self._stored and _place(self._outputs, source) is None

    def lacks(self, ids: RowIds) -> Array:
        """A mask. For rows, whose ids are their own sources'."""
        if not (self._catalog and self.count):
            return np.ones(count_of(ids), bool)
        return np.array(self._catalog.ask(lambda index: index.find(texts_of(ids)))) < 0

    def source_of(self, id: str, id_hash: int, is_own: bool = False) -> int | None:
        """None if the store lacks the id. `is_own`: it is also that of an unfinished source."""
        if (at := _place(self._outputs, id_hash)) is not None:
            return int(self._sources[at])
        return id_hash if not is_own and id in self._stored else None

    def _take_in(self, held: list[Array], journals: list[JournalEntries]) -> None:
        """`held` has the ids of each journal's archive."""
        self._outputs = np.sort(np.concatenate(held))
        self._sources = np.full(len(self._outputs), UNKNOWN_SOURCE, np.uint64)
        present = [j.gave[_are_in(self._outputs, j.gave["value"])] for j in journals]
        # An archive's own journal has the last word. Others tell who took an unknown id.
        own = (
            gave[np.isin(gave["value"], hashes)] for gave, hashes in zip(present, held, strict=True)
        )
        for entries in (present, own):
            for gave in entries:
                self._sources[self._outputs.searchsorted(gave["value"])] = gave["source"]
        kept = np.concatenate([self._attempts_kept(gave) for gave in present])
        kept.sort()
        ends = np.concatenate([journal.finished for journal in journals])
        counts = kept.searchsorted(ends["attempt"], "right") - kept.searchsorted(ends["attempt"])
        self._finished = np.unique(ends["source"][counts.astype(np.uint64) == ends["value"]])

    def _attempts_kept(self, gave: Array) -> Array:
        """For each id that the store has from the source that gave it here."""
        is_kept = self._sources[self._outputs.searchsorted(gave["value"])] == gave["source"]
        attempts: Array = gave["attempt"][is_kept]
        return attempts


class _StoredIds:
    """A rerun asks for nearly every id, and listing a store costs a tenth of looking each up."""

    def __init__(self, ids: Collection[str]) -> None:
        self._ids = ids
        count = len(ids)
        self._until_copy = count // 16 if count <= _MAX_COPIED else -1

    def __contains__(self, id: object) -> bool:
        if self._until_copy == 0:
            self._ids = frozenset(self._ids)
        self._until_copy -= 1
        return id in self._ids


def _place(hashes: Array, value: int) -> int | None:
    if not len(hashes):
        return None
    at = int(hashes.searchsorted(np.uint64(value)))
    return at if at < len(hashes) and int(hashes[at]) == value else None


def _are_in(hashes: Array, values: Array) -> Array:
    """As `np.isin`, which would sort the hashes again for each call."""
    found: Array = hashes.searchsorted(values, "right") > hashes.searchsorted(values)
    return found
