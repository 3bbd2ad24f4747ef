"""Moved to jobs.history."""

from featstore.jobs.history import (
    JOURNALED_SUFFIX,
    Attempt,
    Journal,
    JournalEntries,
    copy_journal,
    has_journal,
    hash_of,
    journal_of,
    read_journal,
)

__all__ = [
    "JOURNALED_SUFFIX",
    "Attempt",
    "Journal",
    "JournalEntries",
    "copy_journal",
    "has_journal",
    "hash_of",
    "journal_of",
    "read_journal",
]
