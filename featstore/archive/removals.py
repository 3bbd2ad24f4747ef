"""Sets of an archive's records and rows, as its removal blocks list them (spec/upkeep.md)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from featstore.archive.packs import by_pack, entries_of_kept, read_listed
from featstore.errors import CorruptError
from featstore.format.archive_index import Entries, Entry
from featstore.format.layout import Array
from featstore.format.pack import is_run_key, parse_run_key
from featstore.format.row_ids import texts_of
from featstore.storage.source import Source

Takes = Callable[[list[str]], Sequence[bool] | Array]  # from ids to a mask


class Removals:
    """They name places, not ids, so an id that is written again is not hidden."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._keys: set[str] = set()
        self._rows: dict[int, set[range]] = {}  # by the pack's offset
        checksums = []
        for entry in entries:
            checksums.append(entry.checksum)
            if is_run_key(entry.key):
                run = parse_run_key(entry.key)
                rows = range(run.first, run.first + entry.frames)
                self._rows.setdefault(run.offset, set()).add(rows)
            else:
                self._keys.add(entry.key)
        self._checksums = frozenset(checksums)

    def may_touch(self, block: Entries) -> bool:
        return not self._checksums.isdisjoint(block.checksums.tolist())

    def split(self, source: Source, entries: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
        """What is not among them, and what is. A run of rows may be cut."""
        others: list[Entry] = []
        among: list[Entry] = []
        for is_pack, part in by_pack(entries):
            if not is_pack:
                for entry in part:
                    (among if entry.key in self._keys else others).append(entry)
                continue
            try:
                spans = self._rows.get(parse_run_key(part[0].key).offset)
                listed = read_listed(part, source.read) if spans else None
            except CorruptError:  # None of its rows can be read by id.
                listed = None
            if not (listed and spans):
                others += part
                continue
            is_among = np.zeros(listed.pack.rows, bool)
            for span in spans:
                is_among[span.start : span.stop] = True
            others += entries_of_kept(listed.pack, listed.is_listed & ~is_among)
            among += entries_of_kept(listed.pack, listed.is_listed & is_among)
        return others, among


def chosen_entries(source: Source, entries: Iterable[Entry], takes: Takes) -> Iterator[Entry]:
    """Those whose ids it takes, with runs cut down to such rows."""
    for is_pack, part in by_pack(entries):
        if not is_pack:
            yield from compress(part, takes([entry.id for entry in part]))
            continue
        with suppress(CorruptError):  # The store lacks these rows anyway.
            listed = read_listed(part, source.read)
            is_chosen = listed.is_listed.copy()
            is_chosen[listed.is_listed] = takes(texts_of(listed.ids))
            yield from entries_of_kept(listed.pack, is_chosen)


def count_ids(entries: Iterable[Entry]) -> int:
    return sum(entry.frames if is_run_key(entry.key) else 1 for entry in entries)
