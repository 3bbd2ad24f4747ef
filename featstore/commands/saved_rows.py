"""Which rows of its packs a recovered archive lists."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from featstore.archive.packed_ids import PackedIds
from featstore.archive.packs import entry_of_rows, fetch_listed
from featstore.archive.row_checks import CheckedPack
from featstore.format.archive_index import Entry
from featstore.format.layout import Array
from featstore.format.pack import PackDescriptor, parse_run_key
from featstore.format.row_ids import texts_of
from featstore.storage.source import Source, run_plan


class SavedRows:
    """A resumed writer may have written all rows of a damaged pack again. The later ones count."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._in_damaged: PackedIds | None = None
        self._damaged: set[int] = set()  # the offsets of those packs
        self._again: dict[str, int] = {}  # where each id that may be a repeat was last seen

    def add_record(self, id: str, offset: int) -> None:
        if self._in_damaged and (id in self._again or id in self._in_damaged):
            self._again[id] = offset

    def add_pack(self, checked: CheckedPack) -> Iterator[Entry]:
        pack, is_intact = checked.pack, checked.is_intact
        is_repeat = self._in_damaged and self._in_damaged.ids.repeat_in(pack.ids) is not None
        if is_repeat or (self._again and not self._again.keys().isdisjoint(texts_of(pack.ids))):
            self._again |= dict.fromkeys(compress(texts_of(pack.ids), is_intact), pack.offset)
        elif not is_intact.all():
            self._in_damaged = self._in_damaged or PackedIds()
            self._in_damaged.add(pack.ids, 0)
        if not is_intact.all():
            self._damaged.add(pack.offset)
        return _entries(pack, 0, is_intact)

    def latest(self, entry: Entry) -> Iterator[Entry]:
        """The parts of a run that were not written again."""
        if not self._again or parse_run_key(entry.key).offset not in self._damaged:
            return iter([entry])
        listed = run_plan(fetch_listed(entry), self._source.read)
        places = np.array([self._again.get(id, 0) for id in texts_of(listed.ids)])
        return _entries(listed.pack, listed.rows.start, places <= listed.pack.offset)


def _entries(pack: PackDescriptor, first: int, is_kept: Array) -> Iterator[Entry]:
    edges = first + np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
    return (entry_of_rows(pack, range(*ends)) for ends in edges.reshape(-1, 2).tolist())
