"""What a store held when a run started, and the journals that say which source gave each id.

An archive of `Output`s has a journal beside it, as the archive's name shows. A journal is always
compared with what the store holds, so one that is cut short, damaged or lost only makes a rerun
compute more.
"""

import os
import re
import struct
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from featstore.errors import MissingFileError
from featstore.format.blocks import hash_id
from featstore.format.fields import Fields
from featstore.format.layout import Array
from featstore.format.row_ids import RowIds, count_of, texts_of
from featstore.lazy import cached_property
from featstore.runs import PAGE_IDS, run_all
from featstore.storage.access import backend_of, move_file, open_source, whole_file
from featstore.storage.durability import make_folder
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member, spans_of
from featstore.store.members import Scope
from featstore.store.store import Store
from featstore.system import sync_file, unlink, write_at

JOURNALED_SUFFIX = "-outputs.lca"
_FOLDER = ".sources"
_ENTRY = struct.Struct("<4Q")
_ENTRY_DTYPE = np.dtype([(name, "<u8") for name in ("source", "attempt", "value", "check")])
# The XOR of an entry's four words is its kind, and also serves as its checksum.
_GAVE_ID, _FINISHED = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F

# The source of an id whose journal was lost. The first source to give the id again gets it.
UNKNOWN_SOURCE = 0
_MAX_READS = 16
_RUN = re.compile(r"part-(?:\d+of\d+-)?(\d+)-")
_FEW_IDS = 20_000  # Up to this many are copied to a Python set.


def hash_of(id: str) -> int:
    return hash_id(id.encode())


class Attempt(NamedTuple):
    """One call of the function for one source."""

    source: int  # the hash of its id
    tag: int

    @classmethod
    def at(cls, source_id: str) -> "Attempt":
        return cls(hash_of(source_id), int.from_bytes(os.urandom(8), "little"))


class JournalEntries(NamedTuple):
    """The intact entries of a journal, as structured arrays."""

    gave: Array  # `value` is the hash of an id
    finished: Array  # `value` is the number of ids that the attempt gave

    def sources_by_id(self) -> dict[int, int]:
        return dict(zip(self.gave["value"].tolist(), self.gave["source"].tolist(), strict=True))


def has_journal(archive_name: str) -> bool:
    return archive_name.endswith(JOURNALED_SUFFIX)


def journal_of(archive: Location) -> Location:
    return archive.parent.join(_FOLDER).join(archive.basename.removesuffix(JOURNALED_SUFFIX))


def read_whole(file: Location, multiple_of: int = 1) -> bytes:
    """Returns a file's bytes, without the end of a record that was cut short."""
    with closing(open_source(file)) as source:
        return source.read(0, source.size - source.size % multiple_of)


def read_journal(archive: Location) -> JournalEntries:
    data = b""
    with suppress(MissingFileError):
        if has_journal(archive.basename):
            data = read_whole(journal_of(archive), _ENTRY.size)
    rows = np.frombuffer(data, _ENTRY_DTYPE)
    kinds = rows["source"] ^ rows["attempt"] ^ rows["value"] ^ rows["check"]
    return JournalEntries(rows[kinds == np.uint64(_GAVE_ID)], rows[kinds == np.uint64(_FINISHED)])


def copy_journal(archive: Location, target: Location) -> None:
    """Copies the journal of an archive that is about to move, replacing any stale one."""
    data = read_whole(journal_of(archive))
    with whole_file(journal_of(target)) as file:
        file.write(data)


def move_archive(archive: Location, target: Location) -> None:
    if has_journal(archive.basename):
        copy_journal(archive, target)
    move_file(archive, target)


class Journal:
    """Writes an archive's journal. Nothing is buffered, so a kill loses no entry."""

    def __init__(self, archive: Location) -> None:
        location, self._size = journal_of(archive), 0
        make_folder(location.parent.path)
        with suppress(FileNotFoundError):  # A snapshot may share a stale journal's bytes.
            unlink(location.path)
        self._file = open(location.path, "xb", buffering=0)  # noqa: SIM115

    def note_id(self, attempt: Attempt, id: str) -> None:
        """Records that the attempt gave this id. Call it before writing the array."""
        self._append(attempt, hash_of(id), _GAVE_ID)

    def note_end(self, attempt: Attempt, ids: int) -> None:
        """Records that the attempt finished, after giving this many ids."""
        self._append(attempt, ids, _FINISHED)

    def sync(self) -> None:
        sync_file(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _append(self, attempt: Attempt, value: int, kind: int) -> None:
        entry = _ENTRY.pack(*attempt, value, attempt.source ^ attempt.tag ^ value ^ kind)
        self._size = write_at(self._file.fileno(), self._size, entry)


class History:
    """The fields and ids that a store had when a run started, and the hash of each id's source."""

    def __init__(self, catalog: Catalog | None = None) -> None:
        self._catalog = catalog
        members = catalog.members() if catalog else []
        self.count = sum(member.arrays for member in members)
        self.fields: Fields | None = next((one.fields for one in members if one.arrays), None)
        journaled = [member for member in members if has_journal(member.name)]
        self.has_journals = bool(journaled)
        self.has_outputs = any(member.arrays for member in journaled)
        # These hold hashes. Without a journal, an id is the same as its source's id.
        self._outputs: Array = np.empty(0, np.uint64)  # the journaled ids, sorted
        self._sources = self._outputs  # the source of each
        self._givers = self._outputs  # the same, sorted
        self._finished = self._outputs  # the finished sources that have a journal, sorted
        # For each journaled id, whether its source did not give it when it was last computed.
        self._is_dropped = np.empty(0, bool)
        self._ids: Sequence[str] = []
        if catalog and self.count:
            self._ids = Store(catalog, default_cache()).ids
        if catalog and journaled:
            self._read_journals(catalog, journaled)

    @classmethod
    def of(cls, store: Location) -> "History":
        return cls(Catalog(Scope(store), is_live=True))

    @cached_property
    def _stored(self) -> Container[str]:
        """A rerun asks for nearly all the ids, and a set answers sooner than the index."""
        return frozenset(self._ids) if self.count <= _FEW_IDS else self._ids

    def without_ids(self) -> "History":
        """Returns a copy that is small enough to send to another machine."""
        copy = History()
        copy.fields, copy.has_outputs = self.fields, self.has_outputs
        return copy

    def is_finished(self, source_id: str) -> bool:
        """Returns whether the store has everything that this source gives."""
        if not self.has_journals:
            return source_id in self._stored
        source = hash_of(source_id)
        if _position_in(self._finished, source) is not None:
            return True
        return self._has_own(source_id) and _position_in(self._outputs, source) is None

    def has_some_of(self, source: int) -> bool:
        """Returns whether the store has an `Output` of the source with this hash."""
        return self.has_outputs and _position_in(self._givers, source) is not None

    def sources(self) -> tuple[Array, Array]:
        """Returns the hashes of the sources that have left anything, and of the finished ones."""
        own = (hashes[~_are_in(self._outputs, hashes)] for _, hashes in self._pages())
        finished = np.concatenate([self._finished, *own])
        return np.union1d(finished, self._givers), finished

    def orphans(self, given: Array) -> Iterator[str]:
        """Yields the ids that none of the sources with these sorted hashes gives."""
        for ids, hashes in self._pages():
            is_output, is_given = _are_in(self._outputs, hashes), _are_in(given, hashes)
            at = self._outputs.searchsorted(hashes[is_output])
            is_kept = _are_in(given, self._sources[at]) & ~self._is_dropped[at]
            is_given[is_output] = is_kept | (self._sources[at] == UNKNOWN_SOURCE)
            yield from compress(ids, ~is_given)

    def _pages(self) -> Iterator[tuple[Sequence[str], Array]]:
        """Yields the store's ids and their hashes."""
        for start in range(0, self.count, PAGE_IDS):
            page = self._ids[start : start + PAGE_IDS]
            yield page, np.fromiter(map(hash_of, page), np.uint64, len(page))

    def lacks(self, ids: RowIds) -> Array:
        """Returns a mask of the ids that the store lacks, for items that are their own sources."""
        if not (self._catalog and self.count):
            return np.ones(count_of(ids), bool)
        return np.array(self._catalog.ask(lambda index: index.find(texts_of(ids)))) < 0

    def source_of(self, id: str, id_hash: int, is_own: bool = False) -> int | None:
        """Returns the hash of the source that gave the id, or None if the store lacks the id.

        `is_own` says that the id is also that of the unfinished source which is giving it now.
        """
        if self.has_outputs and (at := _position_in(self._outputs, id_hash)) is not None:
            return int(self._sources[at])
        return id_hash if not is_own and self._has_own(id) else None

    def _has_own(self, id: str) -> bool:
        """Returns whether the store has the id, unless all its ids are journaled."""
        return len(self._outputs) < self.count and id in self._stored

    def _read_journals(self, catalog: Catalog, members: list[Member]) -> None:
        reads = [partial(read_journal, catalog.location(member)) for member in members]
        step = min(backend_of(catalog.scope.root).requests_at_once, _MAX_READS)
        journals = [one for n in range(0, len(reads), step) for one in run_all(reads[n : n + step])]
        spans = map(spans_of(catalog.members()).__getitem__, (member.name for member in members))
        held = [np.fromiter(map(hash_of, self._ids[at.start : at.stop]), np.uint64) for at in spans]
        self._outputs = outputs = np.sort(np.concatenate(held))

        # An archive's own journal takes precedence. The others tell which source later claimed an
        # id whose journal was lost.
        present = [one.gave[_are_in(outputs, one.gave["value"])] for one in journals]
        own = (one[np.isin(one["value"], ids)] for one, ids in zip(present, held, strict=True))
        self._sources = np.full(len(outputs), UNKNOWN_SOURCE, np.uint64)
        for entries in chain(present, own):
            self._sources[outputs.searchsorted(entries["value"])] = entries["source"]
        self._givers = np.unique(self._sources)

        # An attempt is whole if the store has every id that it gave, from the same source.
        gave, ends = np.concatenate(present), np.concatenate([one.finished for one in journals])
        is_kept = self._sources[outputs.searchsorted(gave["value"])] == gave["source"]
        kept = np.sort(gave["attempt"][is_kept])
        counts = kept.searchsorted(ends["attempt"], "right") - kept.searchsorted(ends["attempt"])
        is_whole = counts.astype(np.uint64) == ends["value"]
        self._finished = np.unique(ends["source"][is_whole])

        runs = [int(run[1]) if (run := _RUN.match(one.name)) else 0 for one in members]
        run_of_gave = np.repeat(runs, list(map(len, present)))
        run_of_end = np.repeat(runs, [len(one.finished) for one in journals])
        last_given = _greatest(outputs, gave["value"], run_of_gave)
        last_whole = _greatest(self._givers, ends["source"][is_whole], run_of_end[is_whole])
        self._is_dropped = last_given < last_whole[self._givers.searchsorted(self._sources)]


def _position_in(hashes: Array, value: int) -> int | None:
    at = int(hashes.searchsorted(np.uint64(value)))
    return at if at < len(hashes) and int(hashes[at]) == value else None


def _greatest(hashes: Array, keys: Array, values: Array) -> Array:
    """Returns, for each of the sorted hashes, the greatest of the values with that key, or -1."""
    greatest, is_known = np.full(len(hashes), -1), _are_in(hashes, keys)
    np.maximum.at(greatest, hashes.searchsorted(keys[is_known]), values[is_known])
    return greatest


def _are_in(hashes: Array, values: Array) -> Array:
    """Does what `np.isin` does, without sorting the hashes again for each call."""
    found: Array = hashes.searchsorted(values, "right") > hashes.searchsorted(values)
    return found
