"""An archive of a `FeatureCache` (spec/cache.md): its entries' attributes, and its writer."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from featstore.archive.appender import Appender
from featstore.archive.fetch import fetch_description
from featstore.archive.listing import Listing, check_is_archive
from featstore.archive.scan import Block, Gap, Scanner, entry_of
from featstore.codecs.blocks import EncodedItem
from featstore.errors import CorruptError, warn
from featstore.format.archive_index import (
    TRAILER_SIZE,
    Entries,
    Entry,
    Link,
    pack_chain,
    parse_trailer,
)
from featstore.format.blocks import CACHE_INDEX, hash_id, is_unstarted
from featstore.format.fields import Fields, as_stored, origin_of
from featstore.format.record import RecordFingerprint
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Source, run_plan

_UNINDEXED = 256  # entries at most. The next writer of the archive scans these.


def next_generation(latest: int) -> int:
    """The clock makes a new entry win even over one that its writer could not see."""
    return max(latest + 1, time.time_ns() // 1000)


def entry_attrs(generation: int, version: bytes) -> bytes:
    if not version:
        return b'{"generation":%d}' % generation
    return b'{"generation":%d,"version":"%s"}' % (generation, version.hex().encode())


def parse_entry_attrs(attrs: Mapping[str, Any]) -> tuple[int, bytes] | None:
    """Returns the generation and the version, or None if the item is no entry of a cache."""
    generation, version = attrs.get("generation"), attrs.get("version", "")
    with suppress(TypeError, ValueError):
        if type(generation) is int and 0 <= generation < 2**63 and len(version) < 512:
            return generation, bytes.fromhex(version)
    return None


def generation_of(source: Source, entry: Entry, fields: Fields) -> int:
    """Reads an entry's generation. One that is damaged loses to every other."""
    origin = origin_of(source.location, fields, entry.id)
    expected = RecordFingerprint(hash_id(entry.id.encode()), entry.checksum)
    try:
        plan = fetch_description(origin, source, entry.key, fields, expected)
        attrs = parse_entry_attrs(run_plan(plan, source.read).attrs)
    except CorruptError as error:
        warn(f"{error} Another entry for this id is taken instead, which may be an older one.")
        return -1
    return attrs[0] if attrs else -1


def blocks_from(source: Source, index_offset: int, fields: Fields) -> Iterator[Block | Gap]:
    """Scans from the index block at this offset, or from the start if there is none."""
    first = next(iter(Scanner(source, start=index_offset)), None) if index_offset else None
    if isinstance(first, Block) and first.kind == CACHE_INDEX:
        return iter(Scanner(source, start=index_offset, fields=as_stored(fields)))
    return iter(Scanner(source))


class CacheAppender(Appender):
    """An appender that takes an id any number of times, and that keeps no list of its ids.

    So neither its memory nor the time to resume an archive grows with the entries.
    """

    def __init__(self, location: Location, fields: Fields, index_offset: int = 0) -> None:
        """Resumes the archive by scanning from an index block, if `index_offset` names one."""
        self._cache_fields, self.link = fields, Link(index_offset)
        super().__init__(location, "a")
        self.fields = as_stored(fields)
        if self.is_empty:
            self.link = Link()
            self._put_indexes([[], []])  # They mark the archive as a cache's, and name its fields.

    def add(self, item: EncodedItem) -> tuple[int, Entry]:
        """Appends an item, and returns its offset and its entry."""
        if item.id in self._new or len(self._new) >= _UNINDEXED:
            self._write_index()
        offset = self.size
        self.append([item])
        return offset, self._new[item.id]

    def _resume(self) -> Listing:
        """Returns a listing of only the entries that follow the last index block."""
        with closing(open_source(self.location)) as source:
            if is_unstarted(source.start):
                return Listing(str(self.location), 0)
            check_is_archive(source)
            listing = Listing(str(self.location), source.size)
            found, self.link = blocks_from(source, self.link.offset, self._cache_fields), Link()
            for block in found:
                if isinstance(block, Gap):
                    listing.end = block.offset if block.is_torn else listing.end
                elif block.kind == CACHE_INDEX:
                    self.link = parse_trailer(source.read(block.end - TRAILER_SIZE, TRAILER_SIZE))
                    listing.unindexed.clear()
                elif block.single:
                    listing.unindexed.append(entry_of(block.single, as_stored(self._cache_fields)))
            return listing

    def _write_index(self) -> None:
        """Unlike a store's writer, it does not sync first: a lost entry is only a miss."""
        if self._new:
            self._put_indexes([list(self._new.values())])
            self._new = {}

    def _put_indexes(self, groups: list[list[Entry]]) -> None:
        chain = pack_chain(self.size, self.link, map(Entries.of, groups), self.fields, CACHE_INDEX)
        self._write(chain)
        self.link = parse_trailer(chain)
