"""Moved to store.index.reader."""

from featstore.store.index.reader import open_index, try_index

__all__ = ["open_index", "try_index"]
