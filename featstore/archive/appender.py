"""Appends records to an archive, and an index when it closes."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from itertools import chain
from typing import NamedTuple

from featstore.archive.hiding import removal_blocks
from featstore.archive.index_chain import IndexChain
from featstore.archive.listing import Listing, list_archive
from featstore.archive.packed_ids import PackedIds
from featstore.archive.packs import describe_pack, entry_of_rows, fetch_listed
from featstore.archive.replacements import noting
from featstore.archive.row_keys import RowKeys
from featstore.codecs.encoding import Encoded
from featstore.codecs.rows.slots import join_slots
from featstore.codecs.samples import EncodedSample
from featstore.codecs.spool import Spool
from featstore.codecs.tables import EncodedPack
from featstore.errors import (
    BusyError,
    CorruptError,
    DuplicateIdError,
    FeatstoreError,
    UsageError,
    WrongKindError,
    quoted,
)
from featstore.format.archive_index import Entries, Entry, Link, pack_index, parse_trailer
from featstore.format.blocks import HEADER_SIZE, REMOVAL, crc32c, pack_header
from featstore.format.fields import Fields, difference
from featstore.format.layout import Layout
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.pack import PackDescriptor
from featstore.format.record import (
    Payload,
    describe_payload,
    format_key,
    is_parsed_by_lhotse,
    pack_descriptor,
    with_check,
)
from featstore.format.row_ids import RowIds, count_of, id_at, texts_of
from featstore.format.sample import Slot, check_of_fields, pack_sample, parse_sample_key
from featstore.storage.access import backend_of, open_source
from featstore.storage.folders import exists
from featstore.storage.location import Location
from featstore.storage.source import run_plan

_JOINED_BYTES = 2**22  # A record up to this size takes one system call.


class UnusableWriterError(UsageError):
    """The writer takes no array at all: it is closed, or is another process's."""


class NewRecord(NamedTuple):
    id: str
    attrs: bytes
    record: Encoded


class Appender:
    """Threads may share one. A forked child cannot use its parent's."""

    def __init__(self, location: Location, mode: str) -> None:
        if mode not in ("x", "a", "w"):
            raise UsageError(f"{location}: mode is 'x', 'a' or 'w', not {mode!r}.")
        self.location = location
        self.is_closed = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._replaces = mode == "w" and (not backend_of(location).can_append or exists(location))
        self._sink = backend_of(location).open_sink(location, mode)
        self.spool_folder = self._sink.spool_folder
        self._packed = PackedIds()
        self.checks_every_key = False  # If not, lilcom's keys are as Lhotse parses them.
        self.reserved_ids: set[str] = set()  # Other archives hold them on this one's behalf.
        try:
            listing = self._resume() if mode == "a" else Listing(str(location), 0)
            self._indexed = IndexChain(listing)
            self._new = {entry.id: entry for entry in listing.unindexed}
            self.fields = listing.fields
            self.has_removals = listing.has_removals
            if self.fields and not (len(self) or listing.damage or listing.has_removals):
                # It died in its first sample.
                self.fields, listing.end = (), HEADER_SIZE
            with self._noting_replacement(backend_of(location).can_append):
                self._sink.write(listing.end, [] if listing.end else [pack_header()])
            self.size = listing.end or HEADER_SIZE
        except BaseException:
            self._sink.close()
            raise

    def __contains__(self, id: object) -> bool:
        return (
            id in self._new or id in self._indexed or id in self._packed or id in self.reserved_ids
        )

    def __len__(self) -> int:
        return self.entry_count + self._packed.further_rows

    @property
    def entry_count(self) -> int:
        """In its index, where a run of rows has one."""
        return len(self._new) + len(self._indexed)

    @property
    def is_empty(self) -> bool:
        return self.size == HEADER_SIZE

    def check_writable(self, id: str | None = None) -> None:
        if os.getpid() != self._pid:
            raise UnusableWriterError(
                f"{self.location}: this writer belongs to the process that this one was forked "
                "from. Give each process an archive of its own."
            )
        if self.is_closed:
            raise UnusableWriterError(
                f"{self.location}: the writer is closed. Reopen it with mode='a'."
            )
        if id in self:
            raise self._taken(id)

    def check_new(self, ids: RowIds) -> None:
        """Refuses the first row whose id is in the archive, or is that of an earlier row."""
        self.check_writable()
        with self._lock:
            self._packed.learn_records(self._indexed.entries(), self._new)
            row = self._packed.ids.repeat_in(ids)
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
        """Whether the path had stopped leading to this file when it was last written."""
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
        id: str,
        attrs: bytes,
        record: Encoded | Spool,
        check: Callable[[str], None] | None = None,
    ) -> str:
        """Gives the key. After any failure, also one of `check`, the archive is as it was."""
        payload, chunks = _described(record)
        with self._adding(id, ()):
            key = self._write(id, attrs, record.layout, payload, chunks())
            self.check_in_place()
            if check:
                check(key)
            return key

    def append_many(self, records: Sequence[NewRecord], check: Callable[[list[str]], None]) -> None:
        """As `append`, in one write. The archive keeps all of them or none."""
        with self._adding(records[0].id, ()):
            entries: dict[str, Entry] = {}
            parts: list[bytes] = []
            end = self.size
            for id, attrs, record in records:
                if id in entries or id in self:
                    raise self._taken(id)
                payload, _ = _described(record)
                descriptor, entries[id] = _head(end, id, attrs, record.layout, payload)
                parts += descriptor, payload.table, *record.chunks
                end += len(descriptor) + sum(payload.sizes)
            self._put(filter(None, parts), end - self.size)
            self.check_in_place()
            check([entry.key for entry in entries.values()])
            self._new |= entries

    def append_sample(
        self,
        id: str,
        attrs: bytes,
        sample: EncodedSample,
        check: Callable[[dict[str, str]], None] | None = None,
    ) -> dict[str, str]:
        """As `append`. Gives the key of each array field.

        `check` also gets those of long text and bytes. Cells have none, and are read back here.
        """
        contents: list[bytes | tuple[Layout, Payload]] = []
        bodies: list[Iterable[bytes]] = []
        for slot in sample.slots:
            if isinstance(slot, bytes):
                contents.append(slot)
                bodies.append(())
            else:
                payload, chunks = _described(slot)
                contents.append((slot.layout, payload))
                bodies.append(chain([payload.table], chunks()))
        with self._adding(id, sample.fields):
            packed = pack_sample(self.size, id.encode(), attrs, self.fields, contents)
            if len(packed.descriptor) > MAX_DESCRIPTOR_BYTES:
                raise UsageError(
                    f"{self.location}: sample {quoted(id)} has too many chunks. Raise chunk_frames."
                )
            slots = parse_sample_key(packed.key).slots
            parts = chain.from_iterable(map(chain, zip(packed.heads), bodies))
            self._put(chain([packed.descriptor], parts), slots[-1].end - self.size)
            frames = next((slots[f.slot].frames for f in self.fields if f.is_array), 1)
            self._new[id] = Entry(id, packed.key, frames, packed.seal)
            self.check_in_place()
            keys, own = {}, check_of_fields(id, packed.seal)
            for field in sample.fields:
                if field.is_array and not isinstance(slot := sample.slots[field.slot], bytes):
                    keys[field.name] = self._key(slots[field.slot].key, slot.layout, own)
            if check:
                self._check_cells(id, slots, packed.heads)
                named = ((field.name, slots[field.slot]) for field in sample.fields)
                check({name: slot.key for name, slot in named if not slot.is_cell})
            return keys

    def append_packs(
        self,
        ids: RowIds,
        fields: Fields,
        packs: Iterable[EncodedPack],
        check: Callable[[PackDescriptor, EncodedPack], None] | None = None,
        are_new: bool = False,
    ) -> RowKeys:
        """`ids` are those of all the packs. After any failure, the archive is as it was.

        With `are_new`, the caller keeps ids apart, so these are neither checked nor remembered.
        """
        with self.all_or_none():
            if not are_new:
                self.check_new(ids)
            if fields != self.fields and count_of(ids):
                self._take_fields(id_at(ids, 0), fields)
            keys, before = RowKeys(fields), len(self._new)
            for pack in packs:
                written = self._write_pack(pack)
                keys.add_pack(written.payload, written.seal, written.rows)
                if check:
                    check(written, pack)
            self.check_in_place()
            if are_new:
                self._packed.further_rows += count_of(ids) - (len(self._new) - before)
            else:
                self._packed.add(ids, len(self._new) - before)
            return keys

    def hide(self, entry: Entry) -> None:
        """Removes one of the archive's records, so that its id can be written again."""
        with self.all_or_none():
            self._sink.sync()  # An index vouches for its records, so they go to the disk first.
            link, new = self._indexed.last_link, list(self._new.values())
            for block in self._indexed.blocks_to_add(self.size, new, self.fields):
                self._put([block], len(block))
                link = parse_trailer(block)
            for block in removal_blocks(self.size, link, [entry], self.fields, REMOVAL):
                self._put([block], len(block))
            self._indexed.note_removal(new, entry, parse_trailer(block))
            self._new, self.has_removals = {}, True

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Other threads wait meanwhile."""
        self.check_writable()  # A forked child must not wait for a lock that its parent held.
        with self._lock:
            self.check_writable()
            start, fields, count = self.size, self.fields, len(self._new)
            try:
                yield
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
        """Ends the writer, also if it raises. An unclean end leaves a remote archive unwritten."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            with closing(self._sink):
                if is_clean or backend_of(self.location).can_append:
                    self._write_index()
                    with self._noting_replacement(not backend_of(self.location).can_append):
                        self._sink.commit()

    def abandon(self) -> None:
        """Ends the writer without touching the file again."""
        self.is_closed = True
        self._sink.close()

    @contextmanager
    def _adding(self, id: str, fields: Fields) -> Iterator[None]:
        with self.all_or_none():
            self.check_writable(id)
            if fields != self.fields:
                self._take_fields(id, fields)
            yield

    def _noting_replacement(self, is_now: bool) -> AbstractContextManager[None]:
        """A local archive is replaced when the writer opens, and a remote one when it closes."""
        return noting(self.location, "replaced") if self._replaces and is_now else nullcontext()

    def _taken(self, id: str | None) -> DuplicateIdError:
        holder = "the store" if id in self.reserved_ids else "this archive"
        return DuplicateIdError(
            f"{self.location}: the id {quoted(id)} is already in {holder}. "
            "To resume a job, test `id in writer` first."
        )

    def _take_fields(self, id: str, fields: Fields) -> None:
        """The first sample's become the archive's."""
        if self.fields or len(self) or self.has_removals:
            if problem := difference(fields, self.fields, "the archive"):
                raise UsageError(
                    f"{self.location}: {quoted(id)} {problem}. Everything in a store has the same "
                    "fields: write it to another, and use featstore.join to read them together."
                )
            return
        # Twice, since no sample holds a name, and a killed writer adds no index to repeat them.
        for _ in range(2):
            block = pack_index(self.size, Link(), Entries.of([]), fields)
            self._put([block], len(block))
        self.fields = fields

    def _check_cells(self, id: str, slots: list[Slot], heads: list[bytes]) -> None:
        cells = [(slot.offset, heads[slot.number]) for slot in slots if slot.is_cell]
        if not cells:
            return
        with closing(open_source(self._sink.location)) as source:
            if any(source.read(offset, len(cell)) != cell for offset, cell in cells):
                raise CorruptError(
                    f"{self.location}: sample {quoted(id)} does not read back the same. Check the "
                    "memory and the disk."
                )

    def _put(self, parts: Iterable[bytes], size: int) -> None:
        self._sink.write(self.size, [b"".join(parts)] if size <= _JOINED_BYTES else parts)
        self.size += size

    def _resume(self) -> Listing:
        with closing(open_source(self._sink.location)) as source:
            try:
                listing = list_archive(source, check_new=True)
            except WrongKindError as error:
                raise WrongKindError(f"{error} Nothing can be appended to it.") from None
            for entry in listing.runs():
                with suppress(CorruptError):  # The store lacks these rows too.
                    self._packed.add(run_plan(fetch_listed(entry), source.read).ids, 1)
            return listing

    def _write_pack(self, pack: EncodedPack) -> PackDescriptor:
        described, descriptor = describe_pack(self.size, pack, self.fields)
        payload = join_slots(pack.columns, described.payload, described.seal)
        self._sink.write(self.size, [descriptor, payload])
        self.size += len(descriptor) + len(payload)
        entry = entry_of_rows(described, range(described.rows))
        self._new[entry.id] = entry
        return described

    def _write(
        self,
        id: str,
        attrs: bytes,
        layout: Layout,
        payload: Payload,
        chunks: Iterable[bytes],
    ) -> str:
        descriptor, entry = _head(self.size, id, attrs, layout, payload)
        self._put(chain([descriptor, payload.table], chunks), len(descriptor) + sum(payload.sizes))
        self._new[id] = entry
        return self._key(entry.key, layout, entry.checksum)

    def _key(self, place: str, layout: Layout, check: int) -> str:
        is_plain = is_parsed_by_lhotse(layout) and not self.checks_every_key
        return place if is_plain else with_check(place, check)

    def _write_index(self) -> None:
        start = self.size
        try:
            self._sink.write(start, [])  # A failed write may have left bytes behind.
            if self._new:
                # An index vouches for its records, so they must reach the disk before it does.
                self._sink.sync()
            for block in self._indexed.blocks_to_add(start, self._new.values(), self.fields):
                self._put([block], len(block))
        except BaseException:
            self._roll_back(start)
            raise

    def _roll_back(self, size: int) -> None:
        self.size = size
        with suppress(FeatstoreError):  # The next write, or the next writer, drops the bytes.
            self._sink.write(size, [])


def _head(
    offset: int, id: str, attrs: bytes, layout: Layout, payload: Payload
) -> tuple[bytes, Entry]:
    """A record's descriptor, and its entry in the index."""
    descriptor = pack_descriptor(offset, id.encode(), attrs, layout, payload)
    key = format_key(offset + len(descriptor), payload.sizes)
    return descriptor, Entry(id, key, layout.frames, int.from_bytes(descriptor[-4:], "little"))


def _described(record: Encoded | Spool) -> tuple[Payload, Callable[[], Iterable[bytes]]]:
    chunks: Callable[[], Iterable[bytes]]
    if isinstance(record, Spool):
        sizes, checksums, chunks = record.sizes, record.checksums, record.chunks
    else:
        sizes, checksums = list(map(len, record.chunks)), list(map(crc32c, record.chunks))
        chunks = record.chunks.__iter__
    return describe_payload(record.layout, sizes, checksums, chunks), chunks
