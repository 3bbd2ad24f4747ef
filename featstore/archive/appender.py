"""Appends blocks to an archive, and an index when it closes."""

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, TypeVar

from featstore.archive.index_chain import IndexChain
from featstore.archive.listing import Listing, list_archive
from featstore.archive.moves import was_compacted
from featstore.archive.old_keys import OldKeys
from featstore.archive.packs import by_pack, describe_pack, entry_of_rows, read_listed
from featstore.archive.replacements import Note, noting
from featstore.codecs.blocks import Block, EncodedItem, EncodedPack
from featstore.codecs.rows import join_slots
from featstore.errors import (
    BusyError,
    CorruptError,
    DuplicateIdError,
    FeatstoreError,
    UsageError,
    WrongKindError,
    quoted,
)
from featstore.format.archive_index import Entry, pack_names, parse_trailer
from featstore.format.blocks import HEADER_SIZE, REMOVAL, pack_header, pack_padding
from featstore.format.fields import PLAIN, PLAIN_FIELDS, Fields, as_stored, difference, pack_fields
from featstore.format.layout import Layout
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.pack import PackDescriptor, format_row_key
from featstore.format.record import is_parsed_by_lhotse, with_check
from featstore.format.row_ids import RowIds, Strings, count_of, id_at, texts_of
from featstore.idset import IdSet
from featstore.native import kernel
from featstore.storage.access import backend_of, exists, open_source
from featstore.storage.location import Location

T = TypeVar("T")
Key = str | dict[str, str]  # of an array, or of each array in a sample

_JOINED_BYTES = 2**19  # Blocks are joined up to this size, so that they take one system call.


class UnusableWriterError(UsageError):
    """The writer cannot be used at all, because it is closed or belongs to another process."""


class Written(NamedTuple):
    """A block, and what the archive has recorded about where it is."""

    block: Block
    stored: Entry | PackDescriptor


_Check = Callable[[list[Written]], None]


class _PackKeys(NamedTuple):
    fields: Fields
    payload: int
    seal: int
    rows: int

    def of_row(self, row: int) -> Key:
        arrays = (field for field in self.fields if field.is_array)
        keys = {one.name: format_row_key(self.payload, row, one.slot, self.seal) for one in arrays}
        return keys.get(PLAIN.name, keys)


class Keys(Sequence[Any]):
    """Equals a list of keys, but makes a packed row's key only when it is asked for."""

    def __init__(self, blocks: list[Key | _PackKeys]) -> None:
        self._blocks = blocks
        counts = (keys.rows if isinstance(keys, _PackKeys) else 1 for keys in blocks)
        # The position of each block's first item, and then the count.
        self._firsts = list(accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[one] for one in range(len(self))[position]]
        position = range(len(self))[position]
        block = bisect_right(self._firsts, position) - 1
        keys = self._blocks[block]
        return keys.of_row(position - self._firsts[block]) if isinstance(keys, _PackKeys) else keys

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Keys | list | tuple):
            return NotImplemented
        return len(other) == len(self) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<keys of {len(self):,} rows>"


class Appender:
    """An archive that is open for writing. It is thread-safe, but a forked child cannot use it."""

    def __init__(self, location: Location, mode: str) -> None:
        if mode not in ("x", "a", "w"):
            raise UsageError(f"{location}: mode is 'x', 'a' or 'w', not {mode!r}.")
        self.location = location
        self.is_closed = False
        self._pid = os.getpid()
        self._replaces: bool
        self._lock = threading.RLock()
        if location.is_local and not exists(location):
            self._replaces = was_compacted(location)  # Otherwise it would pass for the deleted one.
        else:
            self._replaces = mode == "w"
        self._sink = backend_of(location).open_sink(location, mode)
        self.spool_folder = self._sink.spool_folder
        self._unwritten: list[bytes] = []  # small blocks, which end at `size`
        self._written_size = 0
        # The ids of packed rows. Records' ids are added only when rows must be checked.
        self._row_ids: IdSet | None = None
        self._known_entries: int | None = None  # how many of `_new` are in `_row_ids`
        self._further_rows = 0  # beyond the one row that each index entry counts as
        self.checks_every_key = False  # Otherwise, a key that Lhotse could parse has no check.
        self.reserved_ids: set[str] = set()  # ids that upkeep has moved to other archives
        try:
            self._old_keys = OldKeys(location) if self._replaces else None
            listing = self._resume() if mode == "a" else Listing(str(location), 0)
            self._indexed = IndexChain(listing)
            self._new = {entry.id: entry for entry in listing.unindexed}
            self.fields = as_stored(listing.fields)
            self.has_removals = listing.has_removals
            if self.fields and not (len(self) or listing.damage or listing.has_removals):
                # The last writer was killed during its first sample, so the fields are still open.
                self.fields, listing.end = (), HEADER_SIZE
            with self._noting_replacement(location.is_local):
                self._sink.write(listing.end, [] if listing.end else [pack_header()])
            self.size = self._written_size = listing.end or HEADER_SIZE
        except BaseException:
            self._sink.close()
            raise

    def __contains__(self, id: object) -> bool:
        if id in self._new or id in self._indexed or id in self.reserved_ids:
            return True
        return self._row_ids is not None and id in self._row_ids

    def __len__(self) -> int:
        return self.entry_count + self._further_rows

    @property
    def entry_count(self) -> int:
        """The number of entries in the index, where a run of rows is one entry."""
        return len(self._new) + len(self._indexed)

    @property
    def is_empty(self) -> bool:
        return self.size == HEADER_SIZE

    def check_writable(self, id: str | None = None) -> None:
        """Raises if the archive cannot be appended to, or if it has this id already."""
        if os.getpid() != self._pid:
            raise UnusableWriterError(
                f"{self.location}: this writer belongs to the process that this one was forked "
                "from. Give each process an archive of its own."
            )
        if self.is_closed:
            raise UnusableWriterError(
                f"{self.location}: the writer is closed. Reopen it with mode='a'."
            )
        if id is not None and id in self:
            raise self._taken(id)

    def check_new(self, ids: RowIds) -> None:
        """Refuses the first row whose id is in the archive, or is that of an earlier row."""
        self.check_writable()
        with self._lock:
            is_repeat = self._all_ids().repeats(ids)
        row = int(is_repeat.argmax()) if is_repeat.any() else None
        if row is None and self.reserved_ids:
            row = next((n for n, id in enumerate(texts_of(ids)) if id in self.reserved_ids), None)
        if row is not None:
            id = id_at(ids, row)
            cause = "is already in this archive" if id in self else "is that of an earlier row too"
            raise DuplicateIdError(
                f"{self.location}: row {row:,}: the id {quoted(id)} {cause}. No row was written."
            )

    @property
    def has_moved(self) -> bool:
        """Whether the file was no longer at its path when it was last written."""
        return self._sink.has_moved

    def check_in_place(self) -> None:
        if self._sink.has_moved:
            raise BusyError(
                f"{self.location}: the file was moved, renamed or replaced while it was being "
                "written, so its keys cannot be read at this path. The arrays written before that "
                "are in the moved file. Move an archive only after its writer has closed."
            )

    def check_file(self) -> None:
        """Raises what the next `append` would, if another program has moved or changed the file."""
        with self._lock:
            self.check_writable()
            self._sink.write(self.size, [])
            self.check_in_place()

    def append(
        self,
        blocks: Iterable[Block],
        row_ids: RowIds | None = None,
        check: _Check | None = None,
    ) -> Sequence[Key]:
        """Appends all the blocks or none. Any failure, even in `check`, leaves the file as it was.

        The ids in packs are checked and remembered only if they are given as `row_ids`. A job keeps
        its ids apart by itself.
        """
        return self.all_or_none(self._append, blocks, row_ids, check)

    def hide(self, entry: Entry) -> None:
        """Removes one of the archive's records, so that its id can be written again."""
        self.all_or_none(self._hide, entry)

    def all_or_none(self, step: Callable[..., T], *arguments: Any) -> T:
        """Calls `step`, and undoes everything that it appended if it fails. Other threads wait."""
        self.check_writable()  # A forked child must not wait for a lock that its parent held.
        with self._lock:
            if self.is_closed:  # meanwhile
                self.check_writable()
            start, fields, count = self.size, self.fields, len(self._new)
            try:
                return step(*arguments)
            except BaseException:
                while len(self._new) > count:
                    self._new.popitem()
                self.fields = fields
                self._roll_back(start)
                raise

    def sync(self) -> None:
        self.check_writable()
        with self._lock:
            self.check_writable()
            self._sink.sync()

    def close(self, is_clean: bool = True) -> None:
        """Closes the archive, even if this raises. Without `is_clean`, nothing is uploaded."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            with closing(self._sink):
                if is_clean or self.location.is_local:
                    checksum = self._write_index()
                    with self._noting_replacement(True, Note(self.size, checksum)):
                        self._sink.commit()

    def abandon(self) -> None:
        """Closes the archive without writing anything more."""
        self.is_closed = True
        self._sink.close()

    def _append(
        self, blocks: Iterable[Block], row_ids: RowIds | None, check: _Check | None
    ) -> Sequence[Key]:
        keys: list[Any] = []
        written, packs, rows = [], 0, 0
        if row_ids is not None:
            self.check_new(row_ids)
        for block in blocks:
            if block.fields != (self.fields or PLAIN_FIELDS):
                self._take_fields(block.first_id, block.fields)
            stored: Entry | PackDescriptor
            if isinstance(block, EncodedPack):
                stored = self._put_pack(block)
                keys.append(_PackKeys(block.fields, stored.payload, stored.seal, stored.rows))
                packs, rows = packs + 1, rows + stored.rows
            else:
                if block.id in self:
                    raise self._taken(block.id)
                stored, key = self._put_sample(block) if self.fields else self._put_array(block)
                self._new[block.id] = stored
                keys.append(key)
            if check:
                written.append(Written(block, stored))
        self._flush()
        self.check_in_place()
        if check:
            check(written)
        if packs and row_ids is not None:
            self._remember_rows(row_ids, packs)
        else:
            self._further_rows += rows - packs
        return Keys(keys) if packs else keys

    def _hide(self, entry: Entry) -> None:
        self._sink.sync()  # Records must be on disk before an index lists them.
        new = list(self._new.values())
        removal = self._indexed.removal(self.size, new, [entry], self.fields, REMOVAL)
        self._write(removal)
        self._indexed.note_removal(new, entry, parse_trailer(removal))
        self._new, self.has_removals = {}, True

    def _noting_replacement(
        self, is_now: bool, note: Note | None = None
    ) -> AbstractContextManager[None]:
        """A local archive is replaced when the writer opens, and a remote one when it closes."""
        if self._replaces and is_now:
            return noting(self.location, "replaced", note=note)
        return nullcontext()

    def _taken(self, id: str) -> DuplicateIdError:
        holder = "the store" if id in self.reserved_ids else "this archive"
        return DuplicateIdError(
            f"{self.location}: the id {quoted(id)} is already in {holder}. "
            "To resume a job, test `id in writer` first."
        )

    def _take_fields(self, id: str, fields: Fields) -> None:
        """Makes the first sample's fields the archive's, and refuses other fields after that."""
        if self.fields or len(self) or self.has_removals:
            if problem := difference(fields, self.fields, "the archive"):
                raise UsageError(
                    f"{self.location}: {quoted(id)} {problem}. Everything in a store has the same "
                    "fields: write it to another, and use featstore.join to read them together."
                )
            return
        self._write(pack_names(self.size, fields))
        self.fields = fields

    def _all_ids(self) -> IdSet:
        """Returns the set of the rows' ids, after adding those of the records that it lacks."""
        if self._row_ids is None:
            self._row_ids = IdSet()
        entries: Iterable[Entry]
        if self._known_entries is None:
            entries = chain(self._indexed.entries(), self._new.values())
        else:
            entries = islice(reversed(self._new.values()), len(self._new) - self._known_entries)
        if ids := [entry.id.encode() for entry in entries if not entry.is_pack]:
            self._row_ids.update(Strings.of(ids))
        self._known_entries = len(self._new)
        return self._row_ids

    def _remember_rows(self, ids: RowIds, entries: int) -> None:
        if self._row_ids is None:
            self._row_ids = IdSet()
        self._row_ids.update(ids)
        self._further_rows += count_of(ids) - entries

    def _put(self, parts: Iterable[bytes], size: int) -> None:
        """Adds `size` bytes to the archive. A few may wait in memory until `_flush`."""
        if size > _JOINED_BYTES:
            self._flush()
            self._sink.write(self.size, parts)
            self._written_size += size
        else:
            self._unwritten += parts
        self.size += size
        if self.size - self._written_size > _JOINED_BYTES:
            self._flush()

    def _write(self, data: bytes) -> None:
        self._put([data], len(data))
        self._flush()

    def _flush(self) -> None:
        if self._unwritten:
            self._sink.write(self._written_size, [b"".join(self._unwritten)])
            self._unwritten, self._written_size = [], self.size

    def _resume(self) -> Listing:
        with closing(open_source(self._sink.location)) as source:
            try:
                listing = list_archive(source, check_new=True)
            except WrongKindError as error:
                raise WrongKindError(f"{error} Nothing can be appended to it.") from None
            entries = (one for part in listing.blocks() if part.has_packs for one in part.each())
            for _, runs in by_pack(entry for entry in entries if entry.is_pack):
                with suppress(CorruptError):  # The store lacks these rows too.
                    self._remember_rows(read_listed(runs, source.read).ids, len(runs))
            return listing

    def _put_pack(self, pack: EncodedPack) -> PackDescriptor:
        described, descriptor = describe_pack(self.size, pack, self.fields)
        payload = join_slots(pack.columns, described.payload, described.seal)
        self._put([descriptor, payload], len(descriptor) + len(payload))
        entry = entry_of_rows(described, range(described.rows))
        self._new[entry.id] = entry
        return described

    def _put_array(self, item: EncodedItem) -> tuple[Entry, Key]:
        """Returns the array's entry in the index, and its key."""
        (record,) = item.slots
        assert not isinstance(record, bytes)
        payload = record.payload()
        descriptor, size, key, checksum = kernel.native.pack_record(
            self.size, item.id.encode(), item.attrs, payload
        )
        entry = Entry(item.id, key, payload[2], checksum)
        given = self._key(key, record.layout, checksum)
        if self._old_keys and self._pad_past(self._old_keys, entry, [given]):
            return self._put_array(item)
        self._put(chain([descriptor], payload[0]), size)
        return entry, given

    def _put_sample(self, item: EncodedItem) -> tuple[Entry, Key]:
        """Returns the sample's entry in the index, and the key of each array field."""
        slots = [slot if isinstance(slot, bytes) else slot.payload() for slot in item.slots]
        pieces, size, key, seal, descriptor_size, slot_keys, check = kernel.native.pack_sample(
            self.size, item.id.encode(), item.attrs, pack_fields(self.fields), slots
        )
        if descriptor_size > MAX_DESCRIPTOR_BYTES:
            raise UsageError(
                f"{self.location}: sample {quoted(item.id)} has too many chunks. "
                "Raise chunk_frames."
            )
        keys: dict[str, str] = {}
        frames = 1
        for field in self.fields:
            if not isinstance(record := item.slots[field.slot], bytes) and field.is_array:
                frames = frames if keys else record.layout.frames
                keys[field.name] = self._key(slot_keys[field.slot], record.layout, check)
        entry = Entry(item.id, key, frames, seal)
        if self._old_keys and self._pad_past(self._old_keys, entry, keys.values()):
            return self._put_sample(item)
        self._put(chain(*pieces), size)
        return entry, keys

    def _pad_past(self, old_keys: OldKeys, entry: Entry, keys: Iterable[str]) -> bool:
        """Writes padding if an item must not start here, and returns whether it did."""
        if size := old_keys.padding_before(entry, keys):
            self._put([pack_padding(self.size, size).ljust(size, b"\0")], size)
        return size > 0

    def _key(self, key: str, layout: Layout, check: int) -> str:
        """Returns the key that the caller gets, which has a check unless Lhotse must parse it."""
        omits_check = is_parsed_by_lhotse(layout) and not self.checks_every_key
        return key if omits_check else with_check(key, check)

    def _write_index(self) -> int | None:
        """Returns the checksum of the last block that it wrote, if it wrote any."""
        start = self.size
        try:
            self._sink.write(start, [])  # A failed write may have left bytes behind.
            if not self._new:
                return None
            self._sink.sync()  # Readers trust an index, so its records must reach the disk first.
            self._write(blocks := self._indexed.extension(start, self._new.values(), self.fields))
            return parse_trailer(blocks).checksum
        except BaseException:
            self._roll_back(start)
            raise

    def _roll_back(self, size: int) -> None:
        self.size = self._written_size = size
        self._unwritten = []
        with suppress(FeatstoreError):  # The next write, or the next writer, drops the bytes.
            self._sink.write(size, [])
