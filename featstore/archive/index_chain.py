"""A writer's view of its archive's index blocks: which ids they list, and how to add to them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np

from featstore.archive.listing import Listing
from featstore.format.archive_index import (
    Entries,
    Entry,
    Link,
    in_blocks,
    kind_of_index,
    pack_index,
    parse_trailer,
)
from featstore.format.blocks import REMOVALS
from featstore.format.fields import Fields

_MERGED = 4  # This many blocks of like size become one, so a chain grows with the logarithm.
_SEARCHES = 16  # After this many, a set of all ids is worth making.


class IndexChain:
    def __init__(self, listing: Listing) -> None:
        self._blocks = list(listing.indexed())
        self._links = [Link(), *map(parse_trailer, listing.chain)]
        self._count = sum(len(block.frames) for block in self._blocks)
        # A removal stays in the chain, and with it all that came before.
        kinds = enumerate(map(kind_of_index, listing.chain), 1)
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

    @property
    def last_link(self) -> Link:
        return self._links[-1]

    def entries(self) -> Iterator[Entry]:
        return (entry for block in self._blocks for entry in block.each())

    def blocks_to_add(
        self, offset: int, entries: Collection[Entry], fields: Fields
    ) -> Iterator[bytes]:
        """The index blocks that list `entries` too, when written back to back from `offset`."""
        kept = self._blocks_to_keep(len(entries))
        link = self._links[kept]
        earlier = (entry for block in self._blocks[kept:] for entry in block.each())
        for group in in_blocks(chain(earlier, entries)):
            block = pack_index(offset, link, group, fields)
            yield block
            link, offset = parse_trailer(block), offset + len(block)

    def note_removal(self, entries: Sequence[Entry], removed: Entry, link: Link) -> None:
        """Notes that `blocks_to_add` were written for `entries`, then a removal up to `link`."""
        if self._ids is None:
            self._ids = {entry.id for entry in self.entries()}
        self._ids.update(entry.id for entry in entries)
        self._ids.remove(removed.id)
        self._count += len(entries) - 1
        self._blocks.append(Entries.of(entries))
        self._links.append(link)
        self._fixed = len(self._blocks)

    def _blocks_to_keep(self, count: int) -> int:
        """The blocks after these are listed again with `count` new entries, and leave the chain."""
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
        """Spares a writer that adds a few arrays an object for each earlier one."""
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
    """The logarithm to the base `_MERGED`, rounded down."""
    return (count.bit_length() - 1) // (_MERGED.bit_length() - 1)
