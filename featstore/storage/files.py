"""Moved to storage.durability."""

from featstore.storage.durability import (
    LockedFile,
    is_locked,
    make_folder,
    start_draft,
    wait_for_lock,
)

__all__ = ["LockedFile", "is_locked", "make_folder", "start_draft", "wait_for_lock"]
