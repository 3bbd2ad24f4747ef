"""Moved to store.members."""

from featstore.store.members import (
    SHARDS_FOLDER,
    forget_shards,
    note_finished,
    note_started,
    unfinished_shards,
)

__all__ = ["SHARDS_FOLDER", "forget_shards", "note_finished", "note_started", "unfinished_shards"]
