"""Moved to storage.durability."""

from featstore.storage.durability import Draft, sweep, temporary_draft

__all__ = ["Draft", "sweep", "temporary_draft"]
