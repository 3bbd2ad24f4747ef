"""Reads Lhotse's three kinds of HDF5 file by key, telling them apart by content."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h5py
import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingExtraError,
    UnknownIdError,
    WrongKindError,
    placed,
    quoted,
)
from featstore.extras import require
from featstore.format.header import BARE_MAGIC
from featstore.format.layout import Array, Codec, Layout
from featstore.legacy.arithmetic import verdict_on
from featstore.legacy.bare import chunked_layout
from featstore.storage.source import Cursor, Source

CHUNK_SIZE_KEY = "__LHOTSE_INTERNAL_CHUNK_SIZE__"

# HDF5 keeps about 5 KiB for each dataset touched, and by default lets that grow to 32 MiB a file.
_METADATA_CACHE_BYTES = 32 * 1024
_MAX_SEARCHED_DATASETS = 20_000

# h5py runs one call at a time anyway. A fork waits for ours to end, or the child would hang.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def hdf5_call(place: str) -> Iterator[None]:
    """Turns h5py's many errors into ours."""
    try:
        with _lock:
            yield
    except FeatstoreError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise CorruptError(
            f"{place}: HDF5 cannot read it: {error}. Check that the copy finished, and that no "
            "program is still writing the file."
        ) from None


def cap_metadata_cache(file: Any, size: int) -> None:
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = size
    file.id.set_mdc_config(config)


def load_filters(place: str, dataset: Any) -> None:
    """Without this, HDF5 reports a missing plugin as a folder that it cannot open."""
    settings = dataset.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if h5py.h5z.filter_avail(code):
            continue
        needs = f"{place}: it is compressed with the HDF5 filter {code} ({quoted(name.decode())})"
        try:
            require("hdf5plugin", "hdf5-plugins")
        except MissingExtraError as error:
            raise placed(error, needs) from None
        if not h5py.h5z.filter_avail(code):
            raise WrongKindError(f"{needs}, which hdf5plugin lacks. Set HDF5_PLUGIN_PATH.")


def lilcom_chunks(dataset: Any, is_chunked: bool) -> list[bytes] | None:
    """The chunks in a low-level dataset, or None if it holds something else, such as FLAC."""
    kind, shape = dataset.get_type().get_class(), dataset.shape
    if kind == h5py.h5t.OPAQUE and shape == ():
        chunks = [_read_all(dataset).tobytes()]
    elif is_chunked and kind == h5py.h5t.VLEN and shape is not None and len(shape) == 1:
        chunks = [item.tobytes() for item in _read_all(dataset)]
    else:
        return None
    return chunks if not chunks or chunks[0].startswith(BARE_MAGIC) else None


class Hdf5File:
    """Threads may share one.

    HDF5 reads through our source rather than by name. So it takes no lock, reads positionally, and
    shares no state with another handle on the file, such as Lhotse's or one from before a fork.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        with hdf5_call(str(source.location)):
            self._file = h5py.File(Cursor(source), "r", rdcc_nbytes=0)
            cap_metadata_cache(self._file, _METADATA_CACHE_BYTES)
            self._root = self._file.id
            self.is_chunked = self._root.links.exists(CHUNK_SIZE_KEY.encode())

    def fetch(self, place: str, key: str, start: int | None, stop: int | None) -> Slice:
        with hdf5_call(place):
            dataset = self._open(place, key)
            chunks = lilcom_chunks(dataset, self.is_chunked)
            if chunks is None:
                return _fetch_plain(place, dataset, start, stop)
        return self.slice_of(place, chunks, start, stop)

    def slice_of(
        self, place: str, chunks: list[bytes], start: int | None, stop: int | None
    ) -> Slice:
        if not chunks:  # Lhotse keeps no shape for an array without frames.
            values = np.empty(0, np.float32)
            return Slice(place, plain_layout(values.shape, values.dtype), 0, 0, values=values)
        layout = chunked_layout(place, chunks[0], chunks[-1], len(chunks))
        start, stop = layout.clip(start, stop)
        chunks = [chunks[number] for number in layout.chunks_of(start, stop)]
        location = self._source.location
        verdict = verdict_on(location.path, self._source.version)
        arithmetic = verdict.settle(str(location), chunks, self._search)
        return Slice(place, layout._replace(arithmetic=arithmetic), start, stop, chunks)

    def close(self) -> None:
        with _lock:
            self._file.close()

    def _open(self, place: str, key: str) -> Any:
        if isinstance(key, str) and key and "\0" not in key:
            with suppress(UnicodeEncodeError):
                try:
                    return h5py.h5d.open(self._root, key.encode())
                except (KeyError, ValueError):
                    if self._file.get(key, getclass=True) is h5py.Dataset:
                        raise
        raise UnknownIdError(f"{place}: the file has no such dataset. List it with `featstore ls`.")

    def _search(self) -> Iterator[bytes]:
        """The first chunk of many arrays, in any group."""
        names: list[str] = []

        def note(name: str) -> bool | None:
            names.append(name)
            return len(names) >= _MAX_SEARCHED_DATASETS or None

        with hdf5_call(str(self._source.location)):
            self._file.visit(note)
        for name in names:
            chunks = None
            with suppress(CorruptError), hdf5_call(name):  # It may be a group.
                chunks = lilcom_chunks(h5py.h5d.open(self._root, name.encode()), self.is_chunked)
            yield from (chunks or [])[:1]


def plain_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
    return Layout(shape, dtype.newbyteorder("="), 0, max(shape[:1] + (1,)), Codec.LOSSLESS)


def _fetch_plain(place: str, dataset: Any, start: int | None, stop: int | None) -> Slice:
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None or dtype.kind not in "biufc":
        raise WrongKindError(
            f"{place}: the dataset holds neither numbers nor lilcom chunks. Run "
            "`featstore convert --dry-run` to see what can be taken from this file."
        )
    if dataset.get_offset() is None:  # Its values are not simply one run of this file's bytes.
        if dataset.get_create_plist().get_layout() == h5py.h5d.VIRTUAL:
            raise WrongKindError(f"{place}: it is a virtual dataset. Run `featstore convert`.")
        load_filters(place, dataset)
    layout = plain_layout(shape, dtype)
    start, stop = layout.clip(start, stop)
    if stop - start == layout.frames:
        values = np.atleast_1d(_read_all(dataset))
    else:
        values = np.atleast_1d(h5py.Dataset(dataset, readonly=True)[start:stop] if shape else [])
    return Slice(place, layout, start, stop, values=values)


def _read_all(dataset: Any) -> Array:
    values = np.empty(dataset.shape, dataset.dtype)
    if values.size:
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values
