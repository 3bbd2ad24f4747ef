"""Lists an archive's entries, from its index blocks or by a scan, and applies its removals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from featstore.archive.packs import by_pack, entries_of_kept, read_listed, rows_of
from featstore.archive.scan import Gap, Scanner, entry_of
from featstore.errors import CorruptError, WrongKindError, placing
from featstore.format import archive_index as index
from featstore.format import blocks
from featstore.format.archive_index import Entries, Entry, Link
from featstore.format.fields import PLAIN_FIELDS, Fields, as_stored
from featstore.format.layout import Array
from featstore.format.limits import MAX_INDEX_BYTES
from featstore.format.row_ids import texts_of
from featstore.idset import IdSet
from featstore.storage.source import Source

Takes = Callable[[list[str]], Sequence[bool] | Array]  # returns a mask of the ids to choose

_RECOVER = "Run `featstore recover` to save its records."


class Removals:
    """The records and rows that removal blocks list (spec/upkeep.md).

    They are identified by offset and not by id, so an id that is written again is not hidden.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.checksums: set[int] = set()
        self._keys: set[str] = set()
        self._rows: dict[int, list[range]] = {}  # by the pack's offset
        for entry in entries:
            self.checksums.add(entry.checksum)
            if entry.is_pack:
                self._rows.setdefault(entry.offset, []).append(rows_of(entry))
            else:
                self._keys.add(entry.key)

    def split(self, source: Source, entries: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Returns the entries that remain and those that are removed. A run of rows may be cut."""
        kept: list[Entry] = []
        removed: list[Entry] = []
        for is_pack, part in by_pack(entries):
            if is_pack and (spans := self._rows.get(part[0].offset)):
                with suppress(CorruptError):  # None of its rows can then be read by id.
                    pack, is_listed = read_listed(part, source.read)
                    is_removed = np.zeros(pack.rows, bool)
                    for span in spans:
                        is_removed[span.start : span.stop] = True
                    kept += entries_of_kept(pack, is_listed & ~is_removed)
                    removed += entries_of_kept(pack, is_listed & is_removed)
                    continue
            for entry in part:
                (removed if entry.key in self._keys else kept).append(entry)
        return kept, removed


def chosen_entries(source: Source, entries: Iterable[Entry], takes: Takes) -> Iterator[Entry]:
    """Yields the entries whose ids `takes` chooses, with runs cut down to the chosen rows."""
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
    """Returns the number of records and rows that the entries stand for."""
    return sum(entry.frames if entry.is_pack else 1 for entry in entries)


def without_repeats(source: Source, entries: list[Entry]) -> list[Entry]:
    """Leaves out each record or row whose id comes again later.

    A resumed writer writes damaged items again, and rows perhaps in other packs or as records.
    """
    if not any(entry.is_pack for entry in entries):
        latest = {entry.id: entry for entry in entries}
        return [entry for entry in entries if latest[entry.id] is entry]
    later, kept = IdSet(), list[Entry]()
    for is_pack, part in by_pack(reversed(entries)):
        if not is_pack:
            kept += [entry for entry in part if later.add(entry.id)]
            continue
        listed = read_listed(part, source.read)
        is_kept = listed.is_listed & ~later.repeats(listed.pack.ids)
        kept += reversed(list(entries_of_kept(listed.pack, is_kept)))
        later.update(listed.ids)
    return kept[::-1]


@dataclass
class Listing:
    """The entries of one archive, and the state in which its writer left it."""

    name: str
    end: int  # where the next block goes: the file's end, less a torn tail
    chain: list[bytes] = field(default_factory=list)  # the intact index blocks, oldest first
    unindexed: list[Entry] = field(default_factory=list)
    damage: Gap | None = None  # the first damage that the scan found beyond the chain
    is_closed: bool = False
    fields: Fields = PLAIN_FIELDS
    has_removals: bool = False
    is_cache: bool = False  # whether it is an archive of a `FeatureCache`
    hidden: list[Entry] = field(default_factory=list)  # the entries that were removed
    # Entries with a pending removal, which applies only if another archive has their ids.
    pending: list[Entry] = field(default_factory=list)
    # The entries that remain of each block that a removal has touched, by the block's number.
    _shown: dict[int, Entries] = field(default_factory=dict)

    @property
    def link(self) -> Link:
        """The link to the last block of the chain."""
        return index.parse_trailer(self.chain[-1]) if self.chain else Link()

    def indexed(self) -> Iterator[Entries]:
        """Yields the entries of each block of the chain."""
        for number, block in enumerate(self.chain):
            if index.kind_of_index(block) in blocks.REMOVALS:
                yield Entries.of([])
            else:
                yield self._shown.get(number) or self._parsed(block)

    def blocks(self) -> Iterator[Entries]:
        """Yields all entries in blocks, in the order in which they were written."""
        yield from self.indexed()
        yield from index.in_blocks(self.unindexed)

    def entries(self) -> Iterator[Entry]:
        """Yields all entries. A run of packed rows has one, with the id of its first row."""
        return (entry for block in self.blocks() for entry in block.each())

    def singles(self) -> dict[str, Entry]:
        """Returns, by id, the entries that each list one record or sample."""
        return {entry.id: entry for entry in self.entries() if not entry.is_pack}

    def hide(self, source: Source, entries: Iterable[Entry]) -> None:
        """Moves these entries to `hidden`."""
        removals = Removals(entries)
        for number, block in enumerate(self.indexed()):
            if not removals.checksums.isdisjoint(block.checksums.tolist()):
                kept, gone = removals.split(source, block.each())
                self._shown[number] = Entries.of(kept)
                self.hidden += gone
        self.unindexed, gone = removals.split(source, self.unindexed)
        self.hidden += gone

    def _parsed(self, block: bytes) -> Entries:
        with placing(self.name, _RECOVER):
            return index.parse_index(block)


def check_is_archive(source: Source) -> None:
    name = str(source.location)
    if blocks.is_bare(source.start):
        raise WrongKindError(
            f"{name}: this is a bare archive, as Lhotse writes them: it has no ids and no "
            "checksums. Read it by key with featstore.Reader, or convert its manifest."
        )
    if len(source.start) >= len(blocks.MAGIC) and not blocks.resembles_header(source.start):
        raise WrongKindError(
            f"{name}: this is not a featstore archive: it starts with {source.start[:8]!r}. "
            "Use `featstore convert` for other formats, or `featstore recover` if its header is "
            "damaged."
        )
    with placing(name, _RECOVER):
        blocks.check_header(source.start)


def list_archive(source: Source, end: int | None = None, check_new: bool = False) -> Listing:
    """Lists the first `end` bytes. With `check_new`, unindexed records' chunks are checked."""
    name = str(source.location)
    if blocks.is_unstarted(source.start):
        return Listing(name, 0)
    check_is_archive(source)
    indexed_end = end = source.size if end is None else min(end, source.size)
    chain = read_chain(source, end)
    listing = Listing(name, end, chain, is_closed=bool(chain))
    if not listing.is_closed:
        leads = Scanner(source, end).leads(blocks.HEADER_SIZE)
        indexed_end = max((at + n for at, (kind, n) in leads if kind in blocks.INDEXES), default=0)
        listing.chain = read_chain(source, indexed_end)
    found = list(listing.chain)
    if found:
        with placing(name, _RECOVER):
            listing.fields = index.fields_of_index(found[-1]) or PLAIN_FIELDS
    if not listing.is_closed:
        found += _scan(source, listing, indexed_end if found else blocks.HEADER_SIZE, check_new)
    _apply_removals(source, listing, found)
    return listing


def read_chain(source: Source, end: int) -> list[bytes]:
    """Returns the index block that ends at `end` and all earlier ones, oldest first.

    The list is empty if any of them is damaged.
    """
    if end < blocks.HEADER_SIZE + index.LINK_SIZE + index.TRAILER_SIZE:
        return []
    trailer = source.read(end - index.TRAILER_SIZE, index.TRAILER_SIZE)
    link = index.parse_trailer(trailer.rjust(index.TRAILER_SIZE, b"\0"))
    chain: list[bytes] = []
    while link != Link():
        lead = link.offset < end and blocks.parse_lead(
            link.offset, source.read(link.offset, blocks.LEAD_SIZE)
        )
        if not lead or lead.size > min(MAX_INDEX_BYTES, end - link.offset):
            return []
        block = source.read(link.offset, lead.size)
        try:
            index.check_index(link.offset, block)
        except CorruptError:
            return []
        if index.parse_trailer(block) != link or (not chain and link.offset + lead.size != end):
            return []
        chain.append(block)
        end, link = link.offset, index.parse_previous(block)
    return chain[::-1]


def _scan(source: Source, listing: Listing, start: int, deep: bool) -> list[bytes]:
    """Adds what lies beyond the chain to the listing, and returns the removal blocks there."""
    scanner = Scanner(source, listing.end, deep, start, as_stored(listing.fields))
    entries, removals = [], []
    for found in scanner:
        if isinstance(found, Gap):
            if found.is_torn:
                listing.end = found.offset
            else:
                listing.damage = listing.damage or found
        elif found.kind == blocks.SAMPLE and not scanner.fields:
            raise CorruptError(f"{listing.name}: the names of its fields are lost. {_RECOVER}")
        elif found.item:
            entries.append(entry_of(found.item, scanner.fields))
        elif found.kind in blocks.REMOVALS:
            removals.append(scanner.read(found.offset, found.end - found.offset))
        elif found.kind == blocks.CACHE_INDEX:
            listing.is_cache = True
    listing.unindexed = without_repeats(source, entries)
    listing.fields = scanner.fields or PLAIN_FIELDS
    return removals


def _apply_removals(source: Source, listing: Listing, indexes: list[bytes]) -> None:
    listed: dict[bytes, set[Entry]] = {kind: set() for kind in blocks.REMOVALS}
    for block in indexes:
        listing.is_cache |= (kind := index.kind_of_index(block)) == blocks.CACHE_INDEX
        if kind in listed:
            listing.has_removals = True
            listed[kind].update(listing._parsed(block).each())
    if final := listed[blocks.REMOVAL]:
        listing.hide(source, final)
    if pending := listed[blocks.PENDING_REMOVAL] - final:
        _, listing.pending = Removals(pending).split(source, listing.entries())
