"""Chunked, compressed storage for machine-learning features."""

from typing import TYPE_CHECKING, Any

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
from featstore.lazy import load
from featstore.loading.frame_batches import FrameBatches
from featstore.loading.prefetch import Batches
from featstore.reader import Reader, read_batch
from featstore.sampler import BatchSampler
from featstore.storage.handles import HandleCache
from featstore.store.batches import Batch
from featstore.store.combining import concat, join
from featstore.store.samples import ArrayInfo, SampleInfo
from featstore.store.store import Store, open
from featstore.version import VERSION as __version__

if TYPE_CHECKING:
    from featstore.audio.filterbank import Filterbank
    from featstore.commands.export.exporting import export
    from featstore.commands.recover import recover
    from featstore.commands.stats import Stats, stats
    from featstore.commands.upkeep import compact, index, relocate, remove
    from featstore.commands.verify import verify
    from featstore.feature_cache.cache import FeatureCache
    from featstore.jobs.conversion.converting import convert
    from featstore.jobs.extraction.from_function import extract
    from featstore.jobs.extraction.results import Output
    from featstore.jobs.report import ConversionReport, Failure, Report
    from featstore.unpadding import unpad
    from featstore.writer import Writer

# These are imported on first use, so that a program that only reads loads no writer or job.
_LAZY = {
    "ConversionReport": "jobs.report",
    "Failure": "jobs.report",
    "FeatureCache": "feature_cache.cache",
    "Filterbank": "audio.filterbank",
    "Output": "jobs.extraction.results",
    "Report": "jobs.report",
    "Stats": "commands.stats",
    "Writer": "writer",
    "convert": "jobs.conversion.converting",
    "extract": "jobs.extraction.from_function",
    "export": "commands.export.exporting",
    "index": "commands.upkeep",
    "recover": "commands.recover",
    "stats": "commands.stats",
    "unpad": "unpadding",
    "verify": "commands.verify",
    "compact": "commands.upkeep",
    "relocate": "commands.upkeep",
    "remove": "commands.upkeep",
}

__all__ = [
    "AccessError",
    "ArithmeticWarning",
    "ArrayInfo",
    "Batch",
    "BatchSampler",
    "Batches",
    "BusyError",
    "ConversionReport",
    "CorruptError",
    "DuplicateIdError",
    "ExistsError",
    "Failure",
    "FeatstoreError",
    "FeatstoreWarning",
    "FeatureCache",
    "Filterbank",
    "FrameBatches",
    "HandleCache",
    "MissingExtraError",
    "MissingFileError",
    "Output",
    "PrecisionWarning",
    "Reader",
    "Report",
    "SampleInfo",
    "Stats",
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
    "compact",
    "concat",
    "convert",
    "export",
    "extract",
    "index",
    "join",
    "open",
    "read_batch",
    "recover",
    "relocate",
    "remove",
    "stats",
    "unpad",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'featstore' has no attribute {name!r}")
    return getattr(load(f"featstore.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
