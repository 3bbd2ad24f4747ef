"""Lhotse: a drop-in writer, the `featstore` storage type, and a faster input strategy.

Importing this registers the `featstore` storage type, and makes Lhotse read `lilcom_chunky`
through featstore's reader, which checks checksums.
"""

from featstore.lazy import require

require("lhotse", "lhotse")

from featstore.lhotse.readers import FeatstoreReader, use_featstore_readers  # noqa: E402
from featstore.lhotse.strategy import BatchedFeatures  # noqa: E402
from featstore.lhotse.writers import FeatstoreArrayWriter, FeatstoreWriter  # noqa: E402

__all__ = [
    "BatchedFeatures",
    "FeatstoreArrayWriter",
    "FeatstoreReader",
    "FeatstoreWriter",
    "use_featstore_readers",
]
