"""Moved to store.index.building."""

from featstore.store.index.building import EarlierIndex, RecordRun

__all__ = ["EarlierIndex", "RecordRun"]
