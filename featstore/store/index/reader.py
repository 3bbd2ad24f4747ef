"""Opens and reads a store index. The kernel does the lookups: see native/python/index_tables.h.

It is read from its file, so that all processes share the one copy in the page cache. It is not
mapped, since a mapped file that is overwritten kills its readers.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple

import numpy as np

from featstore.errors import MissingFileError, StaleIndexError
from featstore.format.archive_index import Entry
from featstore.format.blocks import crc32c
from featstore.format.fields import PLAIN, PLAIN_FIELDS, Field
from featstore.format.layout import Array
from featstore.format.record import FINGERPRINT
from featstore.format.sample import parse_sample_key
from featstore.native import kernel
from featstore.reading.requests import Rows
from featstore.runs import PAGE_IDS, PAGE_ROWS
from featstore.storage.access import backend_of
from featstore.storage.durability import Draft, sweep, temporary_draft
from featstore.storage.location import Location
from featstore.store.index.format import (
    BLOCK_BITS,
    HEADER_SIZE,
    ROW_DTYPE,
    Member,
    parse_header,
    parse_members,
)
from featstore.store.index.pack_tables import PackTables
from featstore.system import OwnedFile, open_descriptor, read_at

Positions = Sequence[int] | Array


class IndexEntries(NamedTuple):
    """The archives and keys of some items."""

    archives: list[int]  # the distinct archives, by their number among the store's members
    file_of: list[int]  # for each item, its archive's position in `archives`
    keys: list[str]
    fingerprints: bytes | None  # None if every item is a packed row
    rows: Rows | None = None


class StoreIndex:
    """An open store index. Threads may share one.

    Every method raises `StaleIndexError` if it meets damage, or if the file has changed.
    """

    def __init__(self, fd: int) -> None:
        """Takes ownership of the file descriptor."""
        self.fd, self._owner = fd, OwnedFile(fd)
        try:
            self.header = read_at(fd, 0, HEADER_SIZE)
            header = parse_header(self.header, os.fstat(fd).st_size)
            self.sections = at = header.sections()
            checksums = read_at(fd, at.table, at.end - at.table)
        except OSError:  # On NFS, a replaced file's descriptors go stale.
            raise StaleIndexError("it was replaced.") from None
        if crc32c(checksums) != header.table_checksum:
            raise StaleIndexError("its table of checksums is damaged.")
        self.flags, self.contents, self.records = header.flags, header.contents, header.arrays
        sizes = self.records, header.bucket_bits, BLOCK_BITS
        offsets = at.rows, at.order, at.buckets, at.table
        self.tables = tables = kernel.native.IndexTables(fd, *sizes, offsets, checksums)
        self.read = tables.read  # a range of the file, whose blocks it checks
        self.find = tables.find  # each id's position, or -1
        self.ids_at, self.stored_sizes = tables.ids, tables.stored_sizes
        self.members = parse_members(self.read(at.members, header.members_size))
        self.fields = next((one.fields for one in self.members if one.arrays), PLAIN_FIELDS)
        self.packs = None
        if header.packs_size:
            self.packs = PackTables(tables, header, self.members, len(self.fields))
        self.count = self.records + (self.packs.rows if self.packs else 0)
        if sum(member.arrays for member in self.members) != self.count:
            raise StaleIndexError("its list of archives is malformed.")

    def entries_at(self, positions: Positions) -> IndexEntries:
        *entries, rows = self.tables.entries_at(positions, len(self.members))
        return IndexEntries._make((*entries, rows and self.rows_of(*rows)))

    def member_at(self, position: int) -> Member:
        return self.members[self.entries_at([position]).archives[0]]

    def rows_of(self, table: Array, numbers: list[int]) -> Rows:
        """Completes what `tables` gives for packed rows."""
        assert self.packs
        return Rows(table, list(map(self.packs.coding, numbers)), self.packs.run)

    def is_row(self, positions: Array) -> Array:
        return self.packs.at(positions).is_row if self.packs else np.zeros(len(positions), bool)

    def listed(self, span: range) -> Iterator[Entry]:
        """Yields an archive's entries as its own index has them, but a record's frames are 0."""
        for start in span[::PAGE_IDS]:
            page = np.arange(start, min(start + PAGE_IDS, span.stop))
            page = page[~self.is_row(page)]
            found = self.entries_at(page)
            checksums = (one for _, one in FINGERPRINT.iter_unpack(found.fingerprints or b""))
            yield from map(Entry, self.ids_at(page), found.keys, repeat(0), checksums)
        if self.packs:
            yield from map(self.packs.entry, self.packs.runs_in(span))

    def lengths(self, field: Field) -> Array:
        """Returns every item's length in an array field."""
        if field == PLAIN:
            frames = np.frombuffer(self.read(self.sections.lengths, 8 * self.records), "<i8")
        else:
            frames = np.empty(self.records, np.int64)
            self.tables.frames_in_slot(field.slot, frames)
        return self.packs.lengths(field.slot, frames) if self.packs else frames

    def have_equal_frames(self, slots: Sequence[int]) -> bool:
        """Returns whether these fields are equally long in every sample."""
        if self.packs and not self.packs.have_equal_frames(slots):
            return False
        return self.tables.have_equal_frames(slots, self.records)

    def lengths_at(self, position: int) -> list[int]:
        """Returns the length of each of an item's array fields, in the order of their slots."""
        entries = self.entries_at([position])
        slots = sorted(field.slot for field in self.fields if field.is_array)
        if entries.rows:
            return [entries.rows.codings_of(0)[slot].layout.frames for slot in slots]
        if self.fields != PLAIN_FIELDS:
            return [parse_sample_key(entries.keys[0]).slots[slot].frames for slot in slots]
        record = int(self.packs.at(np.array([position])).records[0]) if self.packs else position
        return [int.from_bytes(self.read(self.sections.lengths + 8 * record, 8), "little")]

    def ids_checksum(self, positions: Array | None) -> int:
        """Returns a checksum of the ids and their order, whichever archives hold them."""
        if self.packs:
            chosen = b"" if positions is None else positions.astype("<u4").tobytes()
            return crc32c(chosen, self.packs.ids_checksum)
        hashes = np.empty(self.count, "<u8")
        for start in range(0, self.count, PAGE_ROWS):
            part = hashes[start : start + PAGE_ROWS]
            part[:] = self.record_rows(start, len(part))["id_hash"]
        return crc32c((hashes if positions is None else hashes[positions]).tobytes())

    def record_rows(self, start: int, count: int) -> Array:
        size = ROW_DTYPE.itemsize
        return np.frombuffer(self.read(self.sections.rows + size * start, size * count), ROW_DTYPE)

    def check_all(self) -> None:
        self.tables.test(HEADER_SIZE, self.sections.table - HEADER_SIZE)
        self.read(HEADER_SIZE, 0)  # This checks that the file is unchanged.


def try_index(path: str) -> StoreIndex | None:
    """Opens the index at this path, or returns None if it is missing or damaged."""
    with suppress(OSError, StaleIndexError):
        if os.path.isfile(path):
            return StoreIndex(open_descriptor(path, os.O_RDONLY))
    return None


def open_remote_index(location: Location, is_suspect: bool = False) -> StoreIndex | None:
    """Opens a remote index through a local copy, which all processes of a user share.

    It takes one request if the copy is current, and otherwise two. Returns None if the index is
    missing or damaged.
    """
    try:
        header = backend_of(location).refer(location).read(0, HEADER_SIZE)
    except MissingFileError:
        return None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "featstore")
    path = os.path.join(folder, hashlib.sha256(location.name.encode()).hexdigest()[:32] + ".index")
    index = None if is_suspect else try_index(path)
    if index and index.header == header:
        return index
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        sweep(folder)
        draft = Draft(folder, 0o600)
    except OSError:  # With no cache folder, workers still share it through their parent.
        draft = temporary_draft()
    with draft, suppress(StaleIndexError):
        backend_of(location).download(location, draft.file)
        index = StoreIndex(os.dup(draft.file.fileno()))
        index.check_all()
        with suppress(OSError):
            draft.publish(path)
        return index
    return None
