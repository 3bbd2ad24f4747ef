"""Lhotse's reader interface, through the handle cache."""

from typing import Any

from lhotse.features import io

from featstore.format.dtypes import FLOAT32, is_ml_dtype
from featstore.format.layout import Array
from featstore.reader import Reader
from featstore.storage.handles import HandleCache
from featstore.storage.location import Options, PathLike

LILCOM_TYPES = ("lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5")
reader_options: dict[str, Any] = {}  # what `use_featstore_readers` was given, once it was called


@io.register_reader
class FeatstoreReader(io.FeaturesReader):  # type: ignore[misc]
    """Reads `featstore` and `lilcom_chunky`, and after `use_featstore_readers` the HDF5 types."""

    name = "featstore"

    def __init__(self, storage_path: PathLike, *args: Any, **options: Any) -> None:
        given = {name: options[name] for name in options.keys() & {"handles", "storage_options"}}
        self._reader = Reader(storage_path, **(reader_options | given))

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> Array:
        """bfloat16 and float8 come as float32, which is exact: Lhotse cannot collate them."""
        array = self._reader.read(key, left_offset_frames, right_offset_frames)
        return array.astype(FLOAT32) if is_ml_dtype(array.dtype) else array


# Lhotse's own reader checks no checksum, so it would turn damage into wrong features.
io.READER_BACKENDS["lilcom_chunky"] = FeatstoreReader


def use_featstore_readers(
    worker_id: int | None = None,
    *,
    handles: HandleCache | None = None,
    storage_options: Options = None,
) -> None:
    """Makes Lhotse read its HDF5 types through featstore too, and sets the readers' options.

    This holds for the process and its forked workers. For spawned ones, pass this function as
    `worker_init_fn`.
    """
    given = {"handles": handles, "storage_options": storage_options}
    # As a worker's set-up, it keeps the options that came from the parent.
    reader_options.update(given if worker_id is None else given | reader_options)
    io.READER_BACKENDS.update(dict.fromkeys((*LILCOM_TYPES, "numpy_hdf5"), FeatstoreReader))
