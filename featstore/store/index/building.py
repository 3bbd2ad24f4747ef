"""Builds a store index from the archives' own indexes, with no Python object kept for each id."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from typing import IO

import numpy as np

from featstore.archive.cache_archive import generation_of
from featstore.archive.listing import Listing, chosen_entries, list_archive
from featstore.archive.packs import ListedPack, by_pack
from featstore.errors import DuplicateIdError, StaleIndexError, UsageError, quoted, warn
from featstore.format.archive_index import Entries, Entry
from featstore.format.blocks import crc32c, hash_id, is_bare
from featstore.format.fields import PLAIN_FIELDS, Fields, as_stored, difference
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.runs import PAGE_BYTES, PAGE_IDS, PAGE_ROWS, run_all
from featstore.storage.access import backend_of, open_source, whole_file
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME
from featstore.store.index.format import (
    BLOCK_BITS,
    HEADER_SIZE,
    MAX_ARRAYS,
    MIXED_FEATURES,
    ROW_DTYPE,
    TRACKS_LOSSES,
    UNFINISHED_SHARDS,
    Header,
    Member,
    pack_header,
    pack_members,
    spans_of,
)
from featstore.store.index.pack_building import IndexedRows, PackSection, read_packs, rows_in_index
from featstore.store.index.reader import StoreIndex
from featstore.store.members import Scope, mixture_warning, stored_index, unfinished_shards
from featstore.system import read_at

_MAX_LISTINGS, _OPEN_ARCHIVES = 16, 64


@dataclass(frozen=True)
class RecordRun:
    """Consecutive arrays of a store index. The rows' offsets count from the start of `text`."""

    text: bytes
    rows: Array
    frames: Array

    @classmethod
    def of(cls, block: Entries) -> "RecordRun":
        starts, text = block.starts(), block.text
        spans = zip(starts.tolist(), (starts + block.id_sizes).tolist(), strict=True)
        rows = np.zeros(len(starts), ROW_DTYPE)
        rows["text"], rows["checksum"] = starts, block.checksums
        rows["id_hash"] = np.array([hash_id(text[start:stop]) for start, stop in spans], np.uint64)
        rows["key_size"], rows["id_size"] = block.key_sizes, block.id_sizes
        return cls(text, rows, block.frames.copy())

    def __len__(self) -> int:
        return len(self.rows)


def update_index(root: Location) -> int:
    """Updates the stored index, opening only the archives that are new or changed."""
    scope = Scope(root)
    archives = scope.members()
    with suppress(StaleIndexError):
        if index := stored_index(root):
            index.check_all()
            unchanged = scope.closed_and_unchanged(index.members, archives)
            is_same = [member[:3] for member in index.members] == [one[:3] for one in archives]
            is_current = is_same and len(unchanged) == len(archives)
            if is_current and index.flags == _flags(scope, archives):
                return index.count
            if not index.packs:  # Rows are quick to list again.
                return _store(Builder(scope, archives, earlier=index, unchanged=unchanged))
    return _store(Builder(scope, archives))


def replace_index(root: Location, keeps_rows: bool = True) -> int:
    """Writes a folder's index from its archives alone, and returns the number of arrays.

    That forgets losses, so commands use `commit_index`.
    """
    return _store(Builder(Scope(root), Scope(root).members(), keeps_rows))


def _store(builder: "Builder") -> int:
    with whole_file(builder.scope.root.join(INDEX_NAME)) as file:
        return builder.write(file, _flags(builder.scope, builder.archives)).count


def _flags(scope: Scope, archives: Sequence[Member]) -> int:
    """Returns the header's flags, which save `open` from looking for these problems itself."""
    names, flags = [archive.name for archive in archives], TRACKS_LOSSES
    if unfinished_shards(scope.root, names):
        flags |= UNFINISHED_SHARDS
    if mixture_warning(scope, names):
        flags |= MIXED_FEATURES
    return flags


@dataclass
class Builder:
    """Indexes the first `size` bytes of each archive."""

    scope: Scope
    archives: Sequence[Member]
    keeps_rows: bool = True  # whether a damaged pack's rows are taken from the stored index
    # An index of only records, and the archives that are copied from it without being opened.
    earlier: StoreIndex | None = None
    unchanged: Mapping[str, Member] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._caches: set[str] = set()  # the archives that belong to a cache
        # By archive, the entries that the store leaves out: those with a pending removal, and
        # those of a cache that another entry has superseded.
        self._pending: dict[str, list[Entry]] = {}
        self._superseded: dict[str, list[Entry]] = {}

    def write(self, file: IO[bytes], flags: int = 0) -> StoreIndex:
        """Writes the index to a readable file, and returns it open."""
        index = self._write(file, flags)
        # All pending removals were applied, but only those whose ids are elsewhere should be.
        replaced = {}
        for name, entries in self._pending.items():
            with closing(open_source(self.scope.locate(name))) as source:
                taken = chosen_entries(source, entries, lambda ids: np.array(index.find(ids)) >= 0)
                replaced[name] = list(taken)
        if replaced == self._pending:
            return index
        self._pending = replaced
        return self._write(file, flags)

    def _write(self, file: IO[bytes], flags: int) -> StoreIndex:
        members: list[Member] = []
        if file.tell():
            file.truncate(file.seek(0))
        file.write(bytes(HEADER_SIZE))
        rows, lengths, contents, ids_checksum, total = [], [], 0, 0, 0
        with closing(PackSection()) as packs:
            for found in self._parts(members):
                if total + packs.rows + len(found) > MAX_ARRAYS:
                    raise UsageError(
                        f"{self.scope.root}: a store holds at most {MAX_ARRAYS:,} arrays. Split it."
                    )
                if isinstance(found, IndexedRows):
                    hashes = packs.add(total + packs.rows, len(members), found)
                    checksums = found.checksums()
                else:
                    found.rows["text"] += np.uint64(file.tell())
                    found.rows["archive"] = len(members)
                    file.write(found.text)
                    rows.append(found.rows)
                    lengths.append(found.frames)
                    hashes, checksums = found.rows["id_hash"], found.rows["checksum"]
                    total += len(found)
                contents = crc32c(checksums.tobytes(), contents)
                ids_checksum = crc32c(hashes.tobytes(), ids_checksum)

            _refuse_other_fields(self.scope, members)
            packed_members = pack_members(members)
            is_new = packs.rows or any(as_stored(m.fields) or m.has_removals for m in members)
            sizes = file.tell() - HEADER_SIZE, len(packed_members)
            header = Header(contents, total, *sizes, 0, packs.size(), flags, not is_new)
            record_suspects = _write_records(file, header, rows, lengths)
            file.write(packed_members)
            row_suspects = packs.write(file, ids_checksum)
        _write_checksums(file, header)
        index = StoreIndex(os.dup(file.fileno()))
        has_losers = self._settle(index, _repeats(index, record_suspects, row_suspects))
        return self._write(file, flags) if has_losers else index

    def _parts(self, members: list[Member]) -> Iterator[RecordRun | IndexedRows]:
        """Yields all items in the store's order, and appends each finished archive to `members`."""
        changed = [archive for archive in self.archives if archive.name not in self.unchanged]
        listings = _listings(self.scope, changed)
        spans = spans_of(self.earlier.members if self.earlier else [])
        for archive in self.archives:
            name, count = archive.name, 0
            if self.earlier and name in self.unchanged:
                yield from _copied(self.earlier, spans[name].start, spans[name].stop)
                members.append(self.unchanged[name]._replace(mtime_ns=archive.mtime_ns))
                continue
            listing = next(listings)
            if listing.is_cache:
                self._caches.add(name)
            pending = self._pending.setdefault(name, listing.pending) if listing.pending else []
            if left_out := pending + self._superseded.get(name, []):
                with closing(open_source(self.scope.locate(name))) as source:
                    listing.hide(source, left_out)
            for block in listing.blocks():
                for found in self._parts_of(block, name, listing.fields):
                    yield found
                    count += len(found)
            # No later index may copy entries that depend on the other archives.
            is_final = listing.is_closed and not (listing.pending or listing.is_cache)
            checksum = listing.link.checksum if is_final else None
            fields = listing.fields if count else PLAIN_FIELDS
            members.append(Member(*archive[:3], checksum, count, fields, listing.has_removals))

    def _parts_of(
        self, block: Entries, name: str, fields: Fields
    ) -> Iterator[RecordRun | IndexedRows]:
        if not block.has_packs:
            yield RecordRun.of(block)
            return
        with closing(open_source(self.scope.locate(name))) as source:
            parts = list(by_pack(block.each()))
            packs = read_packs(source, [part for is_pack, part in parts if is_pack], fields)
            for is_pack, part in parts:
                if not is_pack:
                    yield RecordRun.of(Entries.of(part))
                elif isinstance(listed := next(packs), ListedPack):
                    yield IndexedRows.of(listed)
                else:
                    for entry in part:
                        if not (kept := rows_in_index(self._index_with_rows, name, entry)):
                            warn(
                                f"{source.location}: {listed} The store lacks its {entry.frames:,} "
                                f"rows, from {quoted(entry.id)} on. Run `featstore verify`."
                            )
                        yield from kept

    @cached_property
    def _index_with_rows(self) -> StoreIndex | None:
        return stored_index(self.scope.root) if self.keeps_rows else None

    def _settle(self, index: StoreIndex, repeats: Iterator[tuple[int, int]]) -> bool:
        """Refuses a repeated id, except within one cache. Returns whether entries lost there."""
        opened = lru_cache(_OPEN_ARCHIVES)(lambda name: open_source(self.scope.locate(name)))

        def ranked(position: int) -> tuple[int, str, int, Entry]:
            name = index.member_at(position).name
            (entry,) = index.listed(range(position, position + 1))
            return generation_of(opened(name), entry, index.fields), name, position, entry

        winners: dict[int, tuple[int, str, int, Entry]] = {}
        for first, second in repeats:
            names = sorted(index.member_at(position).name for position in (first, second))
            one, other = map(self.scope.locate, names)
            if one.parent.key != other.parent.key or not self._caches.issuperset(names):
                raise _repeated(index.ids_at([first])[0], one, other)
            loser, winners[first] = sorted([winners.get(first) or ranked(first), ranked(second)])
            self._superseded.setdefault(loser[1], []).append(loser[3])
        return bool(winners)


def _repeats(index: StoreIndex, records: Array, rows: Array) -> Iterator[tuple[int, int]]:
    """Yields each position whose id a lookup finds at another one, after that other position.

    It looks up the records and the rows that share a hash with one of their own kind. Hashes do not
    compare a record with a row, or a numbered row with any other, so those are looked up too.
    """

    def found_elsewhere(
        page: Array, find: Callable[[list[str]], list[int]]
    ) -> Iterator[tuple[int, int]]:
        pairs = zip(find(index.ids_at(page)), page.tolist(), strict=True)
        return ((found, own) for found, own in pairs if found not in (-1, own))

    packs, find_rows = index.packs, index.tables.find_rows
    if packs:
        records = np.concatenate([packs.positions_of_records(records), rows, packs.overlaps()])
    suspects = np.sort(records)
    suspects = suspects[np.diff(suspects, prepend=-1) > 0]
    for start in range(0, len(suspects), PAGE_IDS):
        yield from found_elsewhere(suspects[start : start + PAGE_IDS], index.find)
    if packs:
        for start in range(0, index.records, PAGE_IDS):
            page = packs.positions_of_records(
                np.arange(start, min(start + PAGE_IDS, index.records))
            )
            yield from found_elsewhere(page, lambda ids: find_rows(ids, True))
        for page in packs.named_beside_numbered():
            yield from found_elsewhere(page, lambda ids: find_rows(ids, False))


def _repeated(id: str, first: Location, second: Location) -> DuplicateIdError:
    advice = "Open each folder separately."
    if first.parent.key == second.parent.key:
        advice = (
            "In a local folder, `featstore compact` keeps one copy of each. Or open the archives "
            "separately."
        )
    return DuplicateIdError(
        f"the id {quoted(id)} is in both {first} and {second}. Ids must be unique in a store. "
        + advice
    )


def _copied(index: StoreIndex, start: int, stop: int) -> Iterator[RecordRun]:
    """Yields an index's records at these positions. Damage raises `StaleIndexError`."""
    at = index.sections
    while start < stop:
        rows = index.record_rows(start, min(stop - start, PAGE_ROWS))
        sizes = rows["key_size"].astype(np.int64) + rows["id_size"]
        ends = np.cumsum(sizes)
        count = max(int(np.searchsorted(ends, PAGE_BYTES)), 1)
        rows, first, size = rows[:count].copy(), int(rows["text"][0]), int(ends[count - 1])
        rows["text"] -= np.uint64(first)
        if first + size > at.rows or not np.array_equal(rows["text"], (ends - sizes)[:count]):
            raise StaleIndexError("its text is not in the order of its rows.")
        frames = np.frombuffer(index.read(at.lengths + 8 * start, 8 * count), "<u8")
        yield RecordRun(index.read(first, size), rows, frames)
        start += count


def _listings(scope: Scope, archives: Sequence[Member]) -> Iterator[Listing]:
    """Lists the archives, several at a time if remote, since each takes a few round trips."""
    calls = [partial(_list, scope.locate(member.name), member.size) for member in archives]
    step = min(backend_of(scope.root).requests_at_once, _MAX_LISTINGS)
    for start in range(0, len(calls), step):
        yield from run_all(calls[start : start + step])


def _list(location: Location, size: int) -> Listing:
    with closing(open_source(location)) as source:
        if is_bare(source.start):
            warn(f"{location} is a bare archive, which has no ids, so the store leaves it out.")
            return Listing(str(location), size)
        listing = list_archive(source, size)
    if listing.damage:
        warn(
            f"{location}: {listing.damage.cause} Arrays may be missing from the store. "
            "Run `featstore verify`."
        )
    return listing


def _refuse_other_fields(scope: Scope, members: Sequence[Member]) -> None:
    filled = [member for member in members if member.arrays]
    for member in (member for member in filled if member.fields != filled[0].fields):
        first = str(scope.locate(filled[0].name))
        if problem := difference(member.fields, filled[0].fields, first):
            raise UsageError(
                f"{scope.locate(member.name)} {problem}. Everything in a store has the same "
                "fields: give each kind a folder of its own, and use featstore.join."
            )


def _write_records(
    file: IO[bytes], header: Header, rows: list[Array], lengths: list[Array]
) -> Array:
    """Writes the records' tables, and returns the numbers of the records that share a hash."""
    file.write(bytes(header.sections().rows - file.tell()))
    hashes, filled = np.empty(header.arrays, np.uint64), 0
    while rows:
        part = rows.pop(0)  # Each part is freed after its use.
        hashes[filled : filled + len(part)] = part["id_hash"]
        filled += len(part)
        file.write(part.tobytes())
    while lengths:
        file.write(lengths.pop(0).tobytes())
    order = np.argsort(hashes).astype("<u4")
    hashes.sort()
    file.write(order.data)
    _write_buckets(file, hashes, header.bucket_bits)
    firsts = np.flatnonzero(hashes[1:] == hashes[:-1])
    suspects: Array = order[np.concatenate([firsts, firsts + 1])].astype(np.int64)
    return suspects


def _write_buckets(file: IO[bytes], hashes: Array, bits: int) -> None:
    """Writes, for each value of a hash's top bits, where it starts among the sorted hashes."""
    for start in range(0, 2**bits, PAGE_ROWS):
        tops = np.arange(start, min(start + PAGE_ROWS, 2**bits), dtype=np.uint64)
        firsts = tops << np.uint64(min(64 - bits, 63))
        file.write(np.searchsorted(hashes, firsts).astype("<u4").data)
    file.write(len(hashes).to_bytes(4, "little"))


def _write_checksums(file: IO[bytes], header: Header) -> None:
    """Writes the checksum of each block, and then the header."""
    file.flush()
    end = file.tell()
    edges = [HEADER_SIZE, *range(2**BLOCK_BITS, end, 2**BLOCK_BITS), end]
    sums = [crc32c(read_at(file.fileno(), start, stop - start)) for start, stop in pairwise(edges)]
    table = np.array(sums, "<u4").tobytes()
    os.lseek(file.fileno(), end, os.SEEK_SET)  # Those reads may have moved the cursor.
    file.write(table)
    file.seek(0)
    file.write(pack_header(header._replace(table_checksum=crc32c(table))))
    file.flush()
