"""Moved to archive.listing."""

from featstore.archive.listing import Removals, Takes, chosen_entries, count_ids

__all__ = ["Removals", "Takes", "chosen_entries", "count_ids"]
