"""Moved to store.index.reader."""

from featstore.store.index.reader import PackedIndex

__all__ = ["PackedIndex"]
