"""Sets of an archive's records and rows, as its removal blocks list them (spec/upkeep.md)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, groupby, islice

import numpy as np

from featstore.archive.packs import entries_of_kept, fetch_listed
from featstore.errors import CorruptError
from featstore.format.archive_index import Entries, Entry
from featstore.format.layout import Array
from featstore.format.pack import is_run_key, parse_run_key
from featstore.format.row_ids import texts_of
from featstore.storage.source import Source, run_plan

Takes = Callable[[list[str]], Sequence[bool] | Array]  # from ids to a mask
_PAGE = 4096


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
        for entry in entries:
            if not is_run_key(entry.key):
                (among if entry.key in self._keys else others).append(entry)
                continue
            try:
                spans = self._rows.get(parse_run_key(entry.key).offset)
                listed = run_plan(fetch_listed(entry), source.read) if spans else None
            except CorruptError:  # None of its rows can be read by id.
                listed = None
            if not (listed and spans):
                others.append(entry)
                continue
            is_among, rows = np.zeros(listed.pack.rows, bool), listed.rows
            for span in spans:
                is_among[span.start : span.stop] = True
            is_among = is_among[rows.start : rows.stop]
            others += entries_of_kept(listed.pack, ~is_among, rows.start)
            among += entries_of_kept(listed.pack, is_among, rows.start)
        return others, among


def chosen_entries(source: Source, entries: Iterable[Entry], takes: Takes) -> Iterator[Entry]:
    """Those whose ids it takes, with runs cut down to such rows."""
    for are_runs, group in groupby(entries, lambda entry: is_run_key(entry.key)):
        for entry in group if are_runs else ():
            with suppress(CorruptError):  # The store lacks these rows anyway.
                listed = run_plan(fetch_listed(entry), source.read)
                mask = np.asarray(takes(texts_of(listed.ids)), bool)
                yield from entries_of_kept(listed.pack, mask, listed.rows.start)
        while page := list(islice(group, _PAGE)):
            yield from compress(page, takes([entry.id for entry in page]))


def count_ids(entries: Iterable[Entry]) -> int:
    return sum(entry.frames if is_run_key(entry.key) else 1 for entry in entries)
