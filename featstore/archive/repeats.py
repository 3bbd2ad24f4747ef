"""A resumed writer writes a damaged pack's rows again, in packs of any size. The later count."""

from collections.abc import Iterable, Iterator
from itertools import chain, compress, groupby

import numpy as np

from featstore.archive.packed_ids import PackedIds
from featstore.archive.packs import entries_of_kept, fetch_listed
from featstore.format.archive_index import Entry
from featstore.format.layout import Array
from featstore.format.pack import is_run_key
from featstore.format.row_ids import RowIds, Strings, count_of, texts_of
from featstore.storage.source import Source, run_plan


class Repeats:
    """Tells whether a scan has met a row's id twice, which spares most a second pass."""

    def __init__(self) -> None:
        self._seen: PackedIds | None = None
        self._is_found = False

    def add_rows(self, ids: RowIds) -> None:
        self._seen = self._seen or PackedIds()
        self._is_found = self._is_found or self._seen.ids.repeat_in(ids) is not None
        if not self._is_found:
            self._seen.add(ids, 0)

    def are_among(self, entries: Iterable[Entry]) -> bool:
        if self._seen is None or self._is_found:
            return self._is_found
        ids = [entry.id for entry in entries if not is_run_key(entry.key)]
        return bool(ids) and self._seen.ids.repeat_in(_strings(ids)) is not None


def without_repeats(source: Source, entries: Iterable[Entry]) -> list[Entry]:
    """Leaves out each row or record whose id comes again. No two records have one id."""
    later, parts = PackedIds(), []
    groups = [list(group) for _, group in groupby(entries, lambda entry: is_run_key(entry.key))]
    for group in reversed(groups):
        if is_run_key(group[0].key):
            parts += [list(_runs(source, entry, later)) for entry in reversed(group)]
        else:
            is_new = _learn(_strings([entry.id for entry in group]), later)
            parts.append(list(compress(group, is_new)))
    return list(chain.from_iterable(reversed(parts)))


def _runs(source: Source, entry: Entry, later: PackedIds) -> Iterator[Entry]:
    listed = run_plan(fetch_listed(entry), source.read)
    return entries_of_kept(listed.pack, _learn(listed.ids, later), listed.rows.start)


def _learn(ids: RowIds, known: PackedIds) -> Array:
    """Which of them were new."""
    if known.ids.repeat_in(ids) is None:
        known.add(ids, 0)
        return np.ones(count_of(ids), bool)
    texts = texts_of(ids)
    is_new = [id not in known for id in texts]
    if any(is_new):
        known.add(_strings(list(compress(texts, is_new))), 0)
    return np.array(is_new)


def _strings(ids: list[str]) -> Strings:
    return Strings.of(list(map(str.encode, ids)))
