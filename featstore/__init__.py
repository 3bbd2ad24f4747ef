"""Chunked, compressed storage for machine-learning features."""

from featstore.errors import (
    AccessError,
    ArithmeticWarning,
    BusyError,
    CorruptError,
    DuplicateIdError,
    ExistsError,
    FeatstoreError,
    FeatstoreWarning,
    MissingExtraError,
    MissingFileError,
    PrecisionWarning,
    StorageError,
    TooLargeError,
    UnknownIdError,
    UnsupportedError,
    UsageError,
    VersionError,
    WrongKindError,
)
from featstore.reader import Reader, read_batch
from featstore.storage.handles import HandleCache
from featstore.store.info import ArrayInfo
from featstore.store.store import Store, open
from featstore.version import VERSION as __version__
from featstore.writer import Writer

__all__ = [
    "AccessError",
    "ArithmeticWarning",
    "ArrayInfo",
    "BusyError",
    "CorruptError",
    "DuplicateIdError",
    "ExistsError",
    "FeatstoreError",
    "FeatstoreWarning",
    "HandleCache",
    "MissingExtraError",
    "MissingFileError",
    "PrecisionWarning",
    "Reader",
    "StorageError",
    "Store",
    "TooLargeError",
    "UnknownIdError",
    "UnsupportedError",
    "UsageError",
    "VersionError",
    "Writer",
    "WrongKindError",
    "__version__",
    "open",
    "read_batch",
]
