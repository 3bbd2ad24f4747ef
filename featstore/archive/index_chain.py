"""Extends an archive's chain of index blocks, with new entries or with removals."""

import os
import stat
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import closing
from itertools import chain

import numpy as np

from featstore import system
from featstore.archive.listing import Listing, Takes, chosen_entries, count_ids, list_archive
from featstore.errors import CorruptError, UsageError, storage_error
from featstore.format import archive_index as index
from featstore.format.archive_index import Entries, Entry, Link
from featstore.format.blocks import REMOVAL, REMOVALS
from featstore.format.fields import Fields
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location

# This many blocks of similar size are merged, so that a chain's length grows logarithmically.
_MERGED = 4
_SEARCHES = 16  # After this many searches, a set of all ids is worth making.


class IndexChain:
    """An archive's index blocks for a writer: which ids they list, and how to add to them."""

    def __init__(self, listing: Listing) -> None:
        if listing.is_cache:
            raise UsageError(f"{listing.name}: it belongs to a cache. Use `FeatureCache.put`.")
        self._blocks = list(listing.indexed())
        self._links = [Link(), *map(index.parse_trailer, listing.chain)]
        self._count = sum(len(block.frames) for block in self._blocks)
        # A removal block must stay in the chain, and so must all blocks before it.
        kinds = enumerate(map(index.kind_of_index, listing.chain), 1)
        self._fixed = max((number for number, kind in kinds if kind in REMOVALS), default=0)
        if not (self._count or self._fixed):
            # A block that only names the fields need not be part of any chain.
            self._blocks, self._links = [], [Link()]
        self._ids: set[str] | None = None if self._blocks else set()
        self._answers: dict[str, bool] = {}

    def __len__(self) -> int:
        return self._count

    def __contains__(self, id: object) -> bool:
        if self._ids is None and len(self._answers) >= _SEARCHES:
            self._ids = {entry.id for block in self._blocks for entry in block.each()}
        if self._ids is not None:
            return id in self._ids
        if isinstance(id, str) and id not in self._answers:
            self._answers[id] = self._search(id.encode(errors="surrogatepass"))
        return isinstance(id, str) and self._answers[id]

    def entries(self) -> Iterator[Entry]:
        return (entry for block in self._blocks for entry in block.each())

    def extension(self, offset: int, entries: Collection[Entry], fields: Fields) -> bytes:
        """Returns the index blocks that add `entries`, to be written at `offset`."""
        kept = self._blocks_to_keep(len(entries))
        earlier = (entry for block in self._blocks[kept:] for entry in block.each())
        groups = index.in_blocks(chain(earlier, entries))
        return index.pack_chain(offset, self._links[kept], groups, fields)

    def removal(
        self, offset: int, new: list[Entry], removed: list[Entry], fields: Fields, kind: bytes
    ) -> bytes:
        """Returns the index blocks that add the `new` entries, and then remove others."""
        added = self.extension(offset, new, fields)
        return index.add_removal(added, offset, self._links[-1], removed, fields, kind)

    def note_removal(self, entries: Sequence[Entry], removed: Entry, link: Link) -> None:
        """Notes that a `removal` was written, whose last block has this link."""
        if self._ids is None:
            self._ids = {entry.id for entry in self.entries()}
        self._ids.update(entry.id for entry in entries)
        self._ids.remove(removed.id)
        self._count += len(entries) - 1
        self._blocks.append(Entries.of(entries))
        self._links.append(link)
        self._fixed = len(self._blocks)

    def _blocks_to_keep(self, count: int) -> int:
        """Returns how many blocks stay in the chain. The rest merge with `count` new entries."""
        kept = len(self._blocks)
        while count:
            first, total = kept, count
            for block in reversed(self._blocks[self._fixed : kept]):
                is_full = block.fullness >= 1 / _MERGED
                if is_full or _magnitude(len(block.frames)) > _magnitude(count):
                    break
                first, total = first - 1, total + len(block.frames)
            if kept - first + 1 < _MERGED:
                break
            kept, count = first, total
        return kept

    def _search(self, id: bytes) -> bool:
        """Searches the blocks' bytes, so that adding a few arrays needs no set of all ids."""
        for block in (block for block in self._blocks if id in block.text):
            text = np.frombuffer(block.text, np.uint8)
            starts = block.starts()[block.id_sizes == len(id)]
            for at in reversed(range(len(id))):  # Ids differ most at their ends.
                if not len(starts):
                    break
                starts = starts[text[starts + at] == id[at]]
            if len(starts):
                return True
        return False


def _magnitude(count: int) -> int:
    """Returns the logarithm to the base `_MERGED`, rounded down."""
    return (count.bit_length() - 1) // (_MERGED.bit_length() - 1)


def check_changeable(archive: Location) -> None:
    """Raises unless the archive is a writable file that shares its bytes with no other."""
    try:
        status = os.lstat(archive.path)
        os.close(system.open_descriptor(archive.path, os.O_WRONLY))
    except OSError as error:
        raise storage_error(str(archive), "add to it", error) from None
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise UsageError(
            f"{archive}: it is a link, so its bytes may be a snapshot's or a cache's too, which "
            "would change with it. Put a copy of the file in its place first."
        )


def check_hideable(archive: Location, takes: Takes, count: int) -> None:
    """Raises unless `hide` would find all `count` ids that the store's index lists here."""
    check_changeable(archive)
    with closing(open_source(archive)) as source:
        found = count_ids(chosen_entries(source, list_archive(source).entries(), takes))
    if found < count:
        raise CorruptError(
            f"{archive}: {count - found:,} of these ids are in a pack whose descriptor is damaged, "
            "so they cannot be removed or replaced. The store's index still reads that pack: copy "
            "out the rows that you need, which `featstore verify` lists, and then drop them all "
            "with `featstore index STORE --accept-loss`."
        )


def among(ids: Container[str]) -> Takes:
    """Returns a `takes` that chooses these ids."""
    return lambda page: [id in ids for id in page]


def hide(archive: Location, takes: Takes, kind: bytes = REMOVAL) -> int:
    """Appends a removal of the ids that `takes` chooses, in one write, and returns their number."""
    with (
        closing(backend_of(archive).open_sink(archive, "a")) as sink,
        closing(open_source(archive)) as source,
    ):
        listing = list_archive(source)
        if not (chosen := list(chosen_entries(source, listing.entries(), takes))):
            return 0
        removal = IndexChain(listing).removal(
            listing.end, listing.unindexed, chosen, listing.fields, kind
        )
        # Readers trust an index block, so its records must reach the disk before it does.
        sink.sync()
        sink.write(listing.end, [removal])
        sink.sync()
        return count_ids(chosen)
