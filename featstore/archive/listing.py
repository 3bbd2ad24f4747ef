"""What an archive holds: from its chain of indexes, and by a scan where those do not reach."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from featstore.archive.packs import entries_of_kept, entry_of_rows, fetch_listed
from featstore.archive.removals import Removals
from featstore.archive.scan import Gap, Scanner
from featstore.errors import CorruptError, FeatstoreError, WrongKindError, placed
from featstore.format import archive_index as index
from featstore.format import blocks
from featstore.format.archive_index import Entries, Entry, Link
from featstore.format.fields import Fields
from featstore.format.limits import MAX_INDEX_BYTES
from featstore.format.pack import is_run_key
from featstore.format.record import Descriptor
from featstore.format.sample import SampleDescriptor
from featstore.idset import IdSet
from featstore.storage.source import Source, run_plan

RECOVER = "Run `featstore recover` to save its records."


@dataclass
class Listing:
    name: str
    end: int  # where the next block goes: the file's end, less a torn tail
    link: Link = field(default_factory=Link)  # the last index whose chain is intact
    chain: list[bytes] = field(default_factory=list)  # its blocks, oldest first
    unindexed: list[Entry] = field(default_factory=list)
    damage: Gap | None = None  # the first that a scan met beyond the chain
    is_closed: bool = False
    fields: Fields = ()
    has_removals: bool = False
    hidden: list[Entry] = field(default_factory=list)  # what was removed, and is not listed
    pending: list[Entry] = field(default_factory=list)  # listed, but to give way to other archives
    _shown: dict[int, Entries] = field(default_factory=dict)  # in place of blocks of the chain

    def indexed(self) -> Iterator[Entries]:
        """For each block of the chain."""
        for number, block in enumerate(self.chain):
            if index.kind_of_index(block) in blocks.REMOVALS:
                yield Entries.of([])
            else:
                yield self._shown.get(number) or self._parsed(block)

    def hide(self, source: Source, entries: Iterable[Entry]) -> None:
        removals = Removals(entries)
        for number, block in enumerate(self.indexed()):
            if removals.may_touch(block):
                kept, gone = removals.split(source, block.each())
                self._shown[number] = Entries.of(kept)
                self.hidden += gone
        self.unindexed, gone = removals.split(source, self.unindexed)
        self.hidden += gone

    def apply_removals(self, source: Source, found: Iterable[bytes]) -> "Listing":
        """Those among these index blocks."""
        listed: dict[bytes, set[Entry]] = {kind: set() for kind in blocks.REMOVALS}
        for block in found:
            if (kind := index.kind_of_index(block)) in listed:
                self.has_removals = True
                listed[kind].update(self._parsed(block).each())
        if firm := listed[blocks.REMOVAL]:
            self.hide(source, firm)
        if pending := listed[blocks.PENDING_REMOVAL] - firm:
            self.pending = Removals(pending).split(source, self.entries())[1]
        return self

    def _parsed(self, block: bytes) -> Entries:
        try:
            return index.parse_index(block)
        except CorruptError as error:
            raise placed(error, self.name, RECOVER) from None

    def blocks(self) -> Iterator[Entries]:
        """All entries, in the order written."""
        yield from self.indexed()
        yield from index.in_blocks(self.unindexed)

    def runs(self) -> Iterator[Entry]:
        """The entries for packed rows."""
        blocks = (block for block in self.blocks() if block.has_packs)
        return (entry for block in blocks for entry in block.each() if is_run_key(entry.key))

    def entries(self) -> Iterator[Entry]:
        """One stands for a whole run of packed rows, and has the id of the first."""
        return (entry for block in self.blocks() for entry in block.each())


def entry_of(descriptor: Descriptor | SampleDescriptor, fields: Fields = ()) -> Entry:
    if isinstance(descriptor, SampleDescriptor):
        return Entry(descriptor.id, descriptor.key, descriptor.frames(fields), descriptor.seal)
    locator = descriptor.locator
    return Entry(descriptor.id, descriptor.place, locator.layout.frames, locator.checksum)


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
    try:
        blocks.check_header(source.start)
    except FeatstoreError as error:
        raise placed(error, name, RECOVER if isinstance(error, CorruptError) else "") from None


def list_archive(source: Source, end: int | None = None, check_new: bool = False) -> Listing:
    """Lists the first `end` bytes. With `check_new`, unindexed records' chunks are checked."""
    name = str(source.location)
    end = source.size if end is None else min(end, source.size)
    if blocks.is_unstarted(source.start):
        return Listing(name, 0)
    check_is_archive(source)
    if chain := read_chain(source, end):
        link, fields = index.parse_trailer(chain[-1]), _fields_of(name, chain[-1])
        listing = Listing(name, end, link, chain, is_closed=True, fields=fields)
        return listing.apply_removals(source, chain)
    return _list_by_scan(source, Listing(name, end), check_new)


def read_chain(source: Source, end: int) -> list[bytes]:
    """The index that ends at `end` and all before it, oldest first. None at all if one is bad."""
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


def _list_by_scan(source: Source, listing: Listing, check_new: bool) -> Listing:
    resume = Scanner(source, listing.end).end_of_last_index()
    listing.chain = read_chain(source, resume)
    if listing.chain:
        listing.link = index.parse_trailer(listing.chain[-1])
        listing.fields = _fields_of(listing.name, listing.chain[-1])
    else:
        resume = blocks.HEADER_SIZE
    entries: dict[str | int, Entry] = {}  # by id, and packs by offset
    removals = list(listing.chain)
    packed_ids, has_packs, has_repeats = IdSet(), False, False
    scanner = Scanner(source, listing.end, deep=check_new, start=resume, fields=listing.fields)
    for item in scanner:
        if isinstance(item, Gap):
            if item.is_torn:
                listing.end = item.offset
            else:
                listing.damage = listing.damage or item
        elif item.kind in blocks.REMOVALS:
            removals.append(source.read(item.offset, item.end - item.offset))
        elif item.pack:
            entries[item.offset] = entry_of_rows(item.pack, range(item.pack.rows))
            has_repeats = has_repeats or bool(packed_ids.repeats(item.pack.ids).any())
            packed_ids.update(item.pack.ids)
            has_packs = True
        elif found := item.descriptor or item.sample:
            # An id is written again only when its first record was damaged.
            entries.pop(found.id, None)
            entries[found.id] = entry_of(found, scanner.fields)
            if item.sample and not scanner.fields:
                raise CorruptError(f"{listing.name}: the names of its fields are lost. {RECOVER}")
    listing.unindexed, listing.fields = list(entries.values()), scanner.fields
    if has_repeats or (has_packs and any(id in packed_ids for id in entries)):
        listing.unindexed = without_repeats(source, listing.unindexed)
    return listing.apply_removals(source, removals)


def without_repeats(source: Source, entries: Iterable[Entry]) -> list[Entry]:
    """Leaves out each row or record whose id comes again later.

    A resumed writer writes a damaged pack's rows again, in packs of any size or as records.
    """
    later = IdSet()
    kept: list[Entry] = []
    for entry in reversed(list(entries)):
        if is_run_key(entry.key):
            listed = run_plan(fetch_listed(entry), source.read)
            runs = entries_of_kept(listed.pack, ~later.repeats(listed.ids), listed.rows.start)
            kept += reversed(list(runs))
            later.update(listed.ids)
        elif later.add(entry.id):
            kept.append(entry)
    return kept[::-1]


def _fields_of(name: str, block: bytes) -> Fields:
    try:
        return index.fields_of_index(block)
    except FeatstoreError as error:
        raise placed(error, name, RECOVER if isinstance(error, CorruptError) else "") from None
