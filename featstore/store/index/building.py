"""Builds a store index from the archives' own indexes, with no Python object kept for each id."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, groupby
from typing import IO, NamedTuple

import numpy as np

from featstore.archive.listing import Listing, chosen_entries, list_archive
from featstore.archive.packs import ListedPack, by_pack
from featstore.errors import DuplicateIdError, UsageError, quoted, warn
from featstore.format.archive_index import Entries, Entry
from featstore.format.blocks import crc32c, hash_id, is_bare
from featstore.format.fields import PLAIN_FIELDS, as_stored, difference
from featstore.format.layout import Array
from featstore.runs import PAGE_BYTES, PAGE_ROWS, run_all
from featstore.storage.access import backend_of, open_source, whole_file
from featstore.storage.location import Location
from featstore.storage.posix import read_at
from featstore.storage.settings import INDEX_NAME
from featstore.store.index.format import (
    HEADER_SIZE,
    MAX_ARRAYS,
    MIXED_FEATURES,
    ROW,
    ROW_DTYPE,
    TRACKS_LOSSES,
    UNFINISHED_SHARDS,
    Header,
    Member,
    StaleIndexError,
    pack_header,
    pack_members,
    parse_header,
)
from featstore.store.index.pack_building import IndexedRows, PackSection, read_packs, rows_in_index
from featstore.store.index.reader import PackedIndex, StoreIndex, open_index
from featstore.store.members import Scope, mixture_warning, stored_index, unfinished_shards

_MAX_LISTINGS = 16
_LeftOut = dict[str, list[Entry]]  # by archive: entries with a pending removal that are left out


@dataclass(frozen=True)
class RecordRun:
    """Consecutive arrays of a store index. The rows' offsets count from the start of `text`."""

    text: bytes
    rows: Array
    frames: Array

    def __len__(self) -> int:
        return len(self.rows)


class EarlierIndex:
    """The parts of a stored index that are still true, and save opening their archives."""

    def __init__(self, scope: Scope, index: StoreIndex) -> None:
        self._scope, self._index = scope, index
        self.members = index.members
        self._numbers = {member.name: number for number, member in enumerate(index.members)}

    def number_of(self, archive: Member) -> int | None:
        """Returns the archive's number in `members`, if it was closed then and is unchanged."""
        number = self._numbers.get(archive.name)
        if number is None or self.members[number].checksum is None:
            return None
        return number if self._scope.is_unchanged(self.members[number], archive) else None

    def check(self) -> None:
        self._index.check_file()
        self._index.check_all()

    def parts(self, start: int, stop: int) -> Iterator[RecordRun]:
        """Yields the arrays at these positions. Damage raises `StaleIndexError`."""
        self.check()
        size = os.fstat(self._index.fd).st_size
        at = parse_header(self._read(0, HEADER_SIZE), size).sections()
        while start < stop:
            count = min(stop - start, PAGE_ROWS)
            data = self._read(at.rows + ROW.size * start, ROW.size * count)
            rows = np.frombuffer(data, ROW_DTYPE)
            sizes = rows["key_size"].astype(np.int64) + rows["id_size"]
            ends = np.cumsum(sizes)
            count = max(int(np.searchsorted(ends, PAGE_BYTES)), 1)
            rows, first = rows[:count].copy(), int(rows["text"][0])
            rows["text"] -= np.uint64(first)
            if first + int(ends[count - 1]) > at.rows or not np.array_equal(
                rows["text"], (ends - sizes)[:count]
            ):
                raise StaleIndexError("its text is not in the order of its rows.")
            frames = np.frombuffer(self._read(at.lengths + 8 * start, 8 * count), "<u8")
            yield RecordRun(self._read(first, int(ends[count - 1])), rows, frames)
            start += count
        self.check()

    def _read(self, offset: int, size: int) -> bytes:
        data = read_at(self._index.fd, offset, size)
        if len(data) < size:
            raise StaleIndexError("it was cut short.")
        return data


class _Build(NamedTuple):
    scope: Scope
    archives: Sequence[Member]
    earlier: EarlierIndex | None
    flags: int
    keeps_rows: bool


def write_index(
    file: IO[bytes],
    scope: Scope,
    archives: Sequence[Member],
    earlier: EarlierIndex | None = None,
    flags: int = 0,
    keeps_rows: bool = True,
) -> int:
    """Indexes the first `size` bytes of each archive, and returns the number of arrays.

    `file` must be empty and readable. Archives that are unchanged since the `earlier` index are
    copied from it without being opened. With `keeps_rows`, the rows of a pack whose descriptor is
    damaged are taken from the stored index.
    """
    build = _Build(scope, archives, earlier, flags, keeps_rows)
    pending: _LeftOut = {}
    total = _write_checked(file, build, pending)
    # All pending removals were applied, but only those whose ids are in other archives should be.
    if pending:
        index, replaced = open_index(os.dup(file.fileno())), {}
        for name, entries in pending.items():
            with closing(open_source(scope.locate(name))) as source:
                taken = chosen_entries(source, entries, lambda ids: np.array(index.find(ids)) >= 0)
                replaced[name] = list(taken)
        if replaced != pending:
            file.truncate(file.seek(0))
            total = _write_checked(file, build, replaced)
    return total


def _write_checked(file: IO[bytes], build: _Build, left_out: _LeftOut) -> int:
    with closing(PackSection()) as packs:
        members: list[Member] = []
        total = _write(file, build, _parts(build, members, left_out), members, packs)
    if packs.rows:
        index = PackedIndex(os.dup(file.fileno()))
        for pair in index.repeats(packs.suspects):
            entries = index.entries_at(pair)
            names = [index.members[entries.archives[number]].name for number in entries.file_of]
            raise _repeated(index.ids_at(pair)[0], *map(build.scope.locate, sorted(names)))
    return total


def _write(
    file: IO[bytes],
    build: _Build,
    parts: Iterator[RecordRun | IndexedRows],
    members: list[Member],
    packs: PackSection,
) -> int:
    """Writes the index. Iterating over `parts` is what fills `members`."""
    scope = build.scope
    file.write(bytes(HEADER_SIZE))
    rows, lengths, contents, ids_checksum, total = [], [], 0, 0, 0
    for found in parts:
        if total + packs.rows + len(found) > MAX_ARRAYS:
            raise UsageError(
                f"{scope.root}: a store holds at most {MAX_ARRAYS:,} arrays. Split it."
            )
        if isinstance(found, IndexedRows):
            hashes = packs.add(total + packs.rows, len(members), found)
            checksums = found.checksums()
        else:
            found.rows["text"] += np.uint64(file.tell())
            file.write(found.text)
            rows.append(found.rows)
            lengths.append(found.frames)
            hashes, checksums = found.rows["id_hash"], found.rows["checksum"]
            total += len(found)
        contents = crc32c(checksums.tobytes(), contents)
        ids_checksum = crc32c(hashes.tobytes(), ids_checksum)

    packed_members = pack_members(members)
    is_plain = not packs.rows and not any(as_stored(m.fields) or m.has_removals for m in members)
    _refuse_other_fields(scope, members)
    sizes = file.tell() - HEADER_SIZE, len(packed_members)
    header = Header(contents, total, *sizes, 0, packs.size(), build.flags, is_plain)
    at = header.sections()
    file.write(bytes(at.rows - file.tell()))
    hashes, filled = np.empty(total, np.uint64), 0
    for part in _drain(rows):
        hashes[filled : filled + len(part)] = part["id_hash"]
        filled += len(part)
        file.write(part.tobytes())
    for part in _drain(lengths):
        file.write(part.tobytes())

    order = np.argsort(hashes).astype("<u4")
    hashes.sort()
    file.flush()
    _refuse_repeats(file.fileno(), at.rows, hashes, order, scope, members)
    file.write(order.data)
    _write_buckets(file, hashes, header.bucket_bits)
    file.write(packed_members)
    packs.write(file, ids_checksum)
    file.flush()

    blocks = map(at.block, range((at.end - at.table) // 4))
    sums = [crc32c(read_at(file.fileno(), b.start, b.stop - b.start)) for b in blocks]
    table = np.array(sums, "<u4").tobytes()
    file.write(table)
    file.seek(0)
    file.write(pack_header(header._replace(table_checksum=crc32c(table))))
    file.flush()
    return total + packs.rows


def update_index(root: Location) -> int:
    """Updates the stored index, opening only the archives that are new or changed."""
    scope = Scope(root)
    archives = scope.members()
    if index := stored_index(root):
        earlier = EarlierIndex(scope, index)
        with suppress(StaleIndexError):
            if (
                [member[:3] for member in index.members] == [a[:3] for a in archives]
                and all(earlier.number_of(archive) is not None for archive in archives)
                and index.flags == _flags(scope, archives)
            ):
                earlier.check()
                return index.count
            if not isinstance(index, PackedIndex):  # Its rows are quick to list again.
                return replace_index(root, archives, earlier)
    return replace_index(root, archives)


def replace_index(
    root: Location,
    archives: Sequence[Member],
    earlier: EarlierIndex | None = None,
    keeps_rows: bool = True,
) -> int:
    """Replaces the stored index atomically. That forgets losses, so commands use `commit_index`."""
    with whole_file(root.join(INDEX_NAME)) as file:
        flags = _flags(Scope(root), archives)
        return write_index(file, Scope(root), archives, earlier, flags, keeps_rows)


def _flags(scope: Scope, archives: Sequence[Member]) -> int:
    """Returns the header's flags, which save `open` from looking for these problems itself."""
    names, flags = [archive.name for archive in archives], TRACKS_LOSSES
    if unfinished_shards(scope.root, names):
        flags |= UNFINISHED_SHARDS
    if mixture_warning(scope, names):
        flags |= MIXED_FEATURES
    return flags


def _parts(
    build: _Build, members: list[Member], left_out: _LeftOut
) -> Iterator[RecordRun | IndexedRows]:
    """Yields all arrays in the store's order, and appends each finished archive to `members`."""
    scope, archives, earlier = build.scope, build.archives, build.earlier
    stored = cache(partial(stored_index, scope.root))

    def kept_rows(name: str, entry: Entry) -> list[IndexedRows]:
        return rows_in_index(stored(), name, entry) if build.keeps_rows else []

    known = [earlier.number_of(archive) if earlier else None for archive in archives]
    listings = _listings(scope, [a for a, old in zip(archives, known, strict=True) if old is None])
    starts = [0, *accumulate(member.arrays for member in earlier.members)] if earlier else []
    # Archives that were also neighbours in the earlier index are copied together.
    shifts = (None if old is None else new - old for new, old in enumerate(known))
    for shift, run in groupby(shifts):
        numbers = range(len(members), len(members) + len(list(run)))
        if earlier and shift is not None:
            for part in earlier.parts(starts[numbers.start - shift], starts[numbers.stop - shift]):
                part.rows["archive"] = part.rows["archive"].astype(np.int64) + shift
                yield part
            members += (
                earlier.members[n - shift]._replace(mtime_ns=archives[n].mtime_ns) for n in numbers
            )
            continue
        for number, listing in zip(numbers, listings, strict=False):
            count, location = 0, scope.locate(name := archives[number].name)
            if listing.pending:
                with closing(open_source(location)) as source:
                    listing.hide(source, left_out.setdefault(name, listing.pending))
            for found in _listed(location, listing, number, partial(kept_rows, name)):
                yield found
                count += len(found)
            # What is pending depends on the other archives, so no later index may copy it.
            checksum = listing.link.checksum if listing.is_closed and not listing.pending else None
            fields = listing.fields if count else PLAIN_FIELDS
            members.append(
                archives[number]._replace(
                    checksum=checksum,
                    arrays=count,
                    fields=fields,
                    has_removals=listing.has_removals,
                )
            )


def _listed(
    location: Location,
    listing: Listing,
    archive: int,
    kept_rows: Callable[[Entry], list[IndexedRows]],
) -> Iterator[RecordRun | IndexedRows]:
    for block in listing.blocks():
        if not block.has_packs:
            yield RecordRun(block.text, _rows(block, archive), block.frames.copy())
            continue
        with closing(open_source(location)) as source:
            parts = list(by_pack(block.each()))
            packs = read_packs(source, [part for is_pack, part in parts if is_pack], listing.fields)
            for is_pack, part in parts:
                if not is_pack:
                    records = Entries.of(part)
                    yield RecordRun(records.text, _rows(records, archive), records.frames)
                elif isinstance(listed := next(packs), ListedPack):
                    yield IndexedRows.of(listed)
                else:
                    for entry in part:
                        if not (kept := kept_rows(entry)):
                            warn(
                                f"{location}: {listed} The store lacks its {entry.frames:,} rows, "
                                f"from {quoted(entry.id)} on. Run `featstore verify`."
                            )
                        yield from kept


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


def _rows(block: Entries, archive: int) -> Array:
    starts, text = block.starts(), block.text
    spans = zip(starts.tolist(), (starts + block.id_sizes).tolist(), strict=True)
    rows = np.zeros(len(starts), ROW_DTYPE)
    rows["text"] = starts
    rows["id_hash"] = np.array([hash_id(text[start:stop]) for start, stop in spans], np.uint64)
    rows["key_size"], rows["id_size"] = block.key_sizes, block.id_sizes
    rows["checksum"], rows["archive"] = block.checksums, archive
    return rows


def _drain(parts: list[Array]) -> Iterator[Array]:
    """Yields the parts while emptying the list, so that each is freed after its use."""
    parts.reverse()
    while parts:
        yield parts.pop()


def _write_buckets(file: IO[bytes], hashes: Array, bits: int) -> None:
    """Writes, for each value of a hash's top bits, where it starts among the sorted hashes."""
    for start in range(0, 2**bits, PAGE_ROWS):
        tops = np.arange(start, min(start + PAGE_ROWS, 2**bits), dtype=np.uint64)
        firsts = tops << np.uint64(min(64 - bits, 63))
        file.write(np.searchsorted(hashes, firsts).astype("<u4").data)
    file.write(len(hashes).to_bytes(4, "little"))


def _refuse_other_fields(scope: Scope, members: Sequence[Member]) -> None:
    filled = [member for member in members if member.arrays]
    for member in filled:
        if member.fields != filled[0].fields and (
            problem := difference(
                member.fields, filled[0].fields, str(scope.locate(filled[0].name))
            )
        ):
            raise UsageError(
                f"{scope.locate(member.name)} {problem}. Everything in a store has the same "
                "fields: give each kind a folder of its own, and use featstore.join."
            )


def _refuse_repeats(
    fd: int, rows: int, hashes: Array, order: Array, scope: Scope, members: list[Member]
) -> None:
    seen: dict[bytes, tuple[int, int]] = {}
    for slot in np.flatnonzero(hashes[1:] == hashes[:-1]):
        for position in map(int, order[slot : slot + 2]):
            row = ROW.unpack(read_at(fd, rows + ROW.size * position, ROW.size))
            id = read_at(fd, row[0], row[5])
            earlier, archive = seen.setdefault(id, (position, row[4]))
            if earlier != position:
                first, second = (scope.locate(members[n].name) for n in sorted((archive, row[4])))
                raise _repeated(id.decode(errors="replace"), first, second)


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
