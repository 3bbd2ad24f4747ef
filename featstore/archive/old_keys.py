"""Keeps the keys of a replaced archive from reading other arrays in its replacement.

A key that Lhotse must parse has no check, so it reads whichever record has its offset and sizes.
A writer therefore puts a little padding before any item that would take over such a key.
"""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from operator import attrgetter

from featstore.archive.listing import Listing, list_archive
from featstore.archive.moves import recorded_entries
from featstore.errors import FeatstoreError
from featstore.format.archive_index import Entry
from featstore.format.blocks import LEAD_SIZE
from featstore.format.sample import keys_of_slots
from featstore.lazy import cached_property
from featstore.storage.access import open_source
from featstore.storage.location import Location

_MAX_PADDING = 2**16


class OldKeys:
    """The keys of the archive at a location. Make this before the archive is overwritten."""

    def __init__(self, location: Location) -> None:
        self._location, self._listing = location, Listing(str(location), 0)
        # A file that is missing or unreadable must still be replaceable.
        with suppress(FeatstoreError), closing(open_source(location)) as source:
            self._listing = list_archive(source)
        self._unmatched = self._entries()  # It ends once the new archive differs from the old.
        self._next = next(self._unmatched, None)

    def padding_before(self, entry: Entry, keys: Iterable[str]) -> int:
        """Returns how many bytes the next item must move by. If that is 0, it counts as written."""
        if entry == self._next:  # The same data gets the same keys, so manifests stay valid.
            self._next = next(self._unmatched, None)
            return 0
        # The first item that differs is the likeliest to collide. It starts later in each
        # replacement, and so also avoids the keys of archives that were replaced before.
        distance = self._next.offset - entry.offset if self._next else -1
        for key in keys:
            if "@" in key:  # It has a check.
                continue
            if 0 <= distance < _MAX_PADDING:
                return max(distance, LEAD_SIZE)
            if self._checksums.get(key, entry.checksum) != entry.checksum:
                return LEAD_SIZE
        self._next = None
        return 0

    def _entries(self) -> Iterator[Entry]:
        offset = attrgetter("offset")
        with suppress(FeatstoreError):
            hidden = sorted(self._listing.hidden, key=offset)
            yield from heapq.merge(self._listing.entries(), hidden, key=offset)

    @cached_property
    def _checksums(self) -> dict[str, int]:
        """The checksum of each key's item, also in archives of this name that were compacted."""
        checksums: dict[str, int] = {}
        for entries in (recorded_entries(self._location), self._entries()):
            with suppress(FeatstoreError):
                for entry in entries:
                    for key in keys_of_slots(entry.key):
                        # A key that two items have had is safe for neither.
                        is_same = checksums.get(key, entry.checksum) == entry.checksum
                        checksums[key] = entry.checksum if is_same else -1
        return checksums
