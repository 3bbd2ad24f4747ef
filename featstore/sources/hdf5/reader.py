"""Reads Lhotse's three kinds of HDF5 file by key, telling them apart by content."""

import atexit
import concurrent.futures.thread  # noqa: F401
import io
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import h5py
import numpy as np

from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout, slice_of_array
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    UnknownIdError,
    WrongKindError,
)
from featstore.format.blocks import BARE_MAGIC
from featstore.format.layout import Array
from featstore.sources.hdf5.elsewhere import (
    check_parts,
    link_access,
    read_virtual,
    unlocked_if_possible,
)
from featstore.sources.hdf5.values import ValueType, is_self_contained, load_filters
from featstore.sources.lhotse.arithmetic import verdict_on
from featstore.sources.lhotse.bare import chunked_layout
from featstore.storage import posix
from featstore.storage.access import with_block_cache
from featstore.storage.source import Cursor, Source

CHUNK_SIZE_KEY = "__LHOTSE_INTERNAL_CHUNK_SIZE__"
TIME_AXIS_ATTR = "featstore_time_axis"  # which export writes, and convert honours

_METADATA_BYTES, _ROOMY_METADATA_BYTES = 2**11, 2**18
_ROOMY_CHUNK_BYTES = 2**25  # A conversion reads rows from HDF5 chunks that hold many.
_OPENS_PER_FIT = 256  # A large entry may have left the cache, and its room would fill.
_MAX_SEARCHED_DATASETS = 20_000
_ABSENT = re.compile("doesn't exist|not found|can't open file|unable to open external|many links")

# h5py runs one call at a time anyway. A fork waits for ours to end, or the child would hang.
# A remote read needs the locks of concurrent.futures and logging, so a fork must take this one
# first. It does, since their hooks are older: hence the import above.
_lock = threading.RLock()
# h5py takes its own lock to free an object too, and older releases do not guard it against forks.
for _held in (h5py._objects.phil, _lock):
    posix.at_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)
_open_files: "weakref.WeakSet[Hdf5File]" = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """Closes all open files. HDF5 would do so after Python has ended, call into it, and crash."""
    _lock.acquire()  # It is never released, so that no daemon thread opens another.
    for file in list(_open_files):
        file.close()


@contextmanager
def hdf5_call(place: str) -> Iterator[None]:
    """Holds the lock around calls into h5py, and turns its many kinds of error into ours."""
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


def _fit_metadata_cache(file: Any, least: int, is_chunked: bool) -> None:
    """Keeps the cache just larger than its largest entry, which is mostly a group's names.

    A lookup needs all those names, so with less it reads them again. Any more fills with datasets'
    headers, each of which counts as 272 bytes and takes 5 KiB: that is why other readers grow.
    """
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = least
    config.max_size = 2**27  # the most that HDF5 allows
    config.incr_mode = config.decr_mode = 0  # It never follows the hit rate,
    config.flash_incr_mode, config.flash_threshold = 1, 1.0  # but grows for what would not fit.
    config.flash_multiple = 1.5 if is_chunked else 1.02  # lilcom chunks pass through it too.
    file.id.set_mdc_config(config)


class Hdf5File:
    """An open HDF5 file, which threads may share.

    HDF5 reads through our source rather than by name. So it takes no lock, reads positionally, and
    shares no state with another handle on the file, such as Lhotse's or one from before a fork. A
    job that has few files open, and reads them in order, may ask for `roomy` caches.
    """

    def __init__(self, source: Source, roomy: bool = False) -> None:
        self.source = source
        self.is_current = source.is_current
        self._least_metadata = _ROOMY_METADATA_BYTES if roomy else _METADATA_BYTES
        self._opens = 0
        self._latest: tuple[str, Any] = "", None
        self._latest_type: tuple[bytes, Any] = b"", None
        with hdf5_call(str(source.location)):
            self.file = h5py.File(
                Cursor(with_block_cache(source)),
                "r",
                rdcc_nbytes=_ROOMY_CHUNK_BYTES if roomy else 0,
            )
            _open_files.add(self)
            self._root = self.file.id
            self.number = self._root.fileno  # which objects in other files do not share
            self.is_chunked: bool = self._root.links.exists(CHUNK_SIZE_KEY.encode())
            self._links = [link_access(source.location, locking) for locking in (False, True)]

    def open(self, name: bytes, parent: Any = None) -> Any:
        """Returns a low-level object, following links, or None. Call it inside `hdf5_call`."""
        if self._opens % _OPENS_PER_FIT == 0:
            _fit_metadata_cache(self.file, self._least_metadata, self.is_chunked)
        self._opens += 1
        try:
            parent = self._root if parent is None else parent  # `or` would call into HDF5.
            return unlocked_if_possible(lambda lock: h5py.h5o.open(parent, name, self._links[lock]))
        except (KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, FeatstoreError) or not _ABSENT.search(str(error)):
                raise
            return None

    def type_of(self, dataset: Any) -> ValueType:
        """Returns a dataset's type, reusing the last one if equal. Call it inside `hdf5_call`."""
        stored = dataset.get_type()
        if (encoded := stored.encode()) != self._latest_type[0]:
            self._latest_type = encoded, ValueType(stored)
        kind: ValueType = self._latest_type[1]
        return kind

    def is_lilcom(self, dataset: Any, kind: ValueType) -> bool:
        """Returns whether a dataset holds lilcom chunks. Audio bytes have the same HDF5 types."""
        if kind.hdf5_class == h5py.h5t.OPAQUE and dataset.shape == ():
            return kind.read(dataset, None, ()).tobytes().startswith(BARE_MAGIC)
        return self.is_chunked and kind.hdf5_class == h5py.h5t.VLEN and dataset.rank == 1

    def fetch(self, place: str, key: str, start: int | None, stop: int | None) -> Slice:
        """Fetches frames of an array by its key, in any of Lhotse's three kinds of HDF5 file."""
        with hdf5_call(place):
            dataset = self._open_dataset(place, key)
            if (chunks := self._lilcom_chunks(dataset, kind := self.type_of(dataset))) is None:
                return self._fetch_plain(place, key, dataset, kind, start, stop)
        if not chunks:  # Lhotse keeps no shape for an array without frames.
            return slice_of_array(place, np.empty(0, np.float32), start, stop)
        layout = chunked_layout(place, chunks[0], chunks[-1], len(chunks))
        start, stop = layout.clip(start, stop)
        chunks = [chunks[number] for number in layout.chunks_of(start, stop)]
        location = self.source.location
        verdict = verdict_on(location.path, self.source.version)
        arithmetic = verdict.settle(str(location), chunks, self._search)
        return Slice(place, layout._replace(arithmetic=arithmetic), start, stop, chunks)

    def read(self, place: str, key: str, index: tuple[slice | int, ...]) -> Array:
        """Reads part of a dataset. The latest dataset stays open, with its cache of chunks."""
        with hdf5_call(place):
            if self._latest[0] != key:
                dataset = h5py.Dataset(self._open_dataset(place, key), readonly=True)
                load_filters(place, dataset.id.get_create_plist())
                check_parts(place, self.source.location, key, dataset)
                self._latest = key, dataset
            if self._latest[1].is_virtual:
                return read_virtual(self.source.location, key, index)
            # An HDF5 array type adds axes that a selection cannot reach.
            rank = self._latest[1].ndim
            return np.asarray(np.asarray(self._latest[1][index[:rank]])[(..., *index[rank:])])

    def close(self) -> None:
        with _lock:
            self._latest = "", None
            self.file.close()
        self.source.close()

    def _open_dataset(self, place: str, key: str) -> Any:
        found = None
        if isinstance(key, str) and key and "\0" not in key:
            found = self.open(key.encode(errors="surrogateescape"))
        if not isinstance(found, h5py.h5d.DatasetID):
            raise UnknownIdError(f"{place}: the file has no such dataset. See `featstore ls`.")
        return found

    def _lilcom_chunks(self, dataset: Any, kind: ValueType) -> list[bytes] | None:
        if not self.is_lilcom(dataset, kind):
            return None
        values = kind.read(dataset, None, dataset.shape)
        return [item.tobytes() for item in values] if values.ndim else [values.tobytes()]

    def _fetch_plain(
        self,
        place: str,
        key: str,
        dataset: Any,
        kind: ValueType,
        start: int | None,
        stop: int | None,
    ) -> Slice:
        shape, dtype = dataset.shape, kind.dtype
        if shape is None or dtype.kind not in "biufc":
            raise WrongKindError(
                f"{place}: the dataset holds neither numbers nor lilcom chunks. Run "
                "`featstore convert --dry-run` to see what can be taken from this file."
            )
        layout = plain_layout(shape, dtype)
        start, stop = layout.clip(start, stop)
        # With an offset, the values need no filter and no other file.
        if dataset.get_offset() is None and not is_self_contained(place, dataset):
            values = self.read(place, key, (slice(start, stop),) if shape else ())
        elif stop - start == layout.frames:
            values = kind.read(dataset, None, shape)
        else:
            values = kind.read(dataset, start, (stop - start, *shape[1:]))
        return Slice(place, layout, start, stop, values=np.atleast_1d(values)[: stop - start])

    def _search(self) -> Iterator[bytes]:
        """Yields the first lilcom chunk of many arrays, from any group."""
        names: list[bytes] = []

        def note(name: bytes) -> bool | None:
            names.append(name)
            return len(names) >= _MAX_SEARCHED_DATASETS or None

        with hdf5_call(str(self.source.location)):
            h5py.h5o.visit(self._root, note)
        for name in names:
            chunks = None
            with suppress(CorruptError), hdf5_call(""):  # It may be a group.
                dataset = h5py.h5d.open(self._root, name)
                chunks = self._lilcom_chunks(dataset, self.type_of(dataset))
            yield from (chunks or [])[:1]


def mend_vlen(values: Array, element: np.dtype[Any]) -> Array:
    """Fixes a variable-length element of the other byte order, which h5py labels as native."""
    return values.view(element) if not element.isnative and _mislabels_vlen() else values


@cache
def _mislabels_vlen() -> bool:
    foreign = np.dtype(np.int32).newbyteorder()
    with _lock, h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (1,), h5py.vlen_dtype(foreign))
        dataset[0] = np.ones(1, foreign)
        return bool(dataset[0][0] != 1)
