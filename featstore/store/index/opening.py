"""Opens a store index of either kind."""

import os
from contextlib import suppress

from featstore.storage.posix import read_at
from featstore.store.index.format import HEADER_SIZE, StaleIndexError, lists_packs
from featstore.store.index.packed_reader import PackedIndex
from featstore.store.index.reader import StoreIndex


def open_index(fd: int) -> StoreIndex:
    """Takes over the descriptor."""
    has_packs = False
    with suppress(OSError):  # The index meets it again, once it owns the descriptor.
        has_packs = lists_packs(read_at(fd, 0, HEADER_SIZE))
    return PackedIndex(fd) if has_packs else StoreIndex(fd)


def try_index(path: str) -> StoreIndex | None:
    with suppress(OSError, StaleIndexError):
        if os.path.isfile(path):
            return open_index(os.open(path, os.O_RDONLY))
    return None
