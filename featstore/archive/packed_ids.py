"""What an appender knows of the ids in its packs."""

from collections.abc import Iterable
from itertools import chain, islice

from featstore.format.archive_index import Entry
from featstore.format.pack import is_run_key
from featstore.format.row_ids import RowIds, Strings, count_of
from featstore.idset import IdSet


class _Ids(IdSet):
    def repeat_in(self, ids: RowIds) -> int | None:
        is_repeat = self.repeats(ids)
        return int(is_repeat.argmax()) if is_repeat.any() else None


class PackedIds:
    """It learns the records' ids too, but only once rows must be checked against them."""

    def __init__(self) -> None:
        self.ids = _Ids()
        self.further_rows = 0  # beyond the one that each run's index entry counts as
        self._has_rows = False
        self._learnt: int | None = None  # of the new entries

    def __contains__(self, id: object) -> bool:
        return self._has_rows and id in self.ids

    def add(self, ids: RowIds, runs: int) -> None:
        self.ids.update(ids)
        self.further_rows += count_of(ids) - runs
        self._has_rows = True

    def learn_records(self, indexed: Iterable[Entry], new: dict[str, Entry]) -> None:
        latest = islice(reversed(new.values()), len(new) - (self._learnt or 0))
        entries = chain(indexed if self._learnt is None else (), latest)
        if ids := [entry.id.encode() for entry in entries if not is_run_key(entry.key)]:
            self.ids.update(Strings.of(ids))
        self._learnt = len(new)
