"""Moved to archive.strict_scan."""

from featstore.archive.strict_scan import (
    DAMAGED,
    GARBLED,
    LEFT_OUT,
    MALFORMED,
    MISSING,
    SOUND,
    CheckedPack,
    check_pack,
)

__all__ = [
    "DAMAGED",
    "GARBLED",
    "LEFT_OUT",
    "MALFORMED",
    "MISSING",
    "SOUND",
    "CheckedPack",
    "check_pack",
]
