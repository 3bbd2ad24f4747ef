"""Reads an HDF5 file's datasets by key, including Lhotse's three kinds of file.

It also finds what a file keeps in other files: links, virtual datasets and external raw values.
"""

import atexit
import concurrent.futures.thread  # noqa: F401
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import h5py
import numpy as np

from featstore import errors, system
from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout, slice_of_array
from featstore.errors import CorruptError, FeatstoreError, MissingExtraError, WrongKindError, quoted
from featstore.format.blocks import BARE_MAGIC
from featstore.format.layout import Array
from featstore.lazy import cached_property, require
from featstore.sources.lhotse.bare import chunked_layout, verdict_on
from featstore.storage.access import with_block_cache
from featstore.storage.location import Location
from featstore.storage.source import Cursor, Source

CHUNK_SIZE_KEY = "__LHOTSE_INTERNAL_CHUNK_SIZE__"
MATLAB_CELLS = b"#refs#"  # the group in which MATLAB keeps the members of all cell arrays
TIME_AXIS_ATTR = "featstore_time_axis"  # which export writes, and convert honours

T = TypeVar("T")
_METADATA_BYTES, _ROOMY_METADATA_BYTES = 2**11, 2**18
_ROOMY_CHUNK_BYTES = 2**25  # A conversion reads rows from HDF5 chunks that hold many.
_OPENS_PER_FIT = 256  # A large entry may have left the cache, and its room would fill.
_MAX_SEARCHED_DATASETS, _MAX_NESTING = 20_000, 16
_FLOAT8_E4M3_FIELDS = 7, 3, 4, 0, 3  # the sign's bit; start and size of exponent and mantissa
_ABSENT = re.compile("doesn't exist|not found|can't open file|unable to open external|many links")

# h5py runs one call at a time anyway. A fork waits for ours to end, or the child would hang.
# A remote read needs the locks of concurrent.futures and logging, so a fork must take this one
# first. It does, since their hooks are older: hence the import above.
_lock = threading.RLock()
# h5py takes its own lock to free an object too, and older releases do not guard it against forks.
for _held in (h5py._objects.phil, _lock):
    system.at_fork(
        before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release
    )
_open_files: "weakref.WeakSet[Hdf5File]" = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """Closes all open files. HDF5 would do so after Python has ended, call into it, and crash."""
    _lock.acquire()  # It is never released, so that no daemon thread opens another.
    for file in list(_open_files):
        file.close()


@contextmanager
def hdf5_call(origin: str) -> Iterator[None]:
    """Holds the lock around calls into h5py, and turns its many kinds of error into ours."""
    try:
        with _lock:
            yield
    except FeatstoreError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise CorruptError(
            f"{origin}: HDF5 cannot read it: {error}. Check that the copy finished, and that no "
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


class ValueType:
    """A dataset's type, with what h5py's high level would work out again for each read."""

    def __init__(self, stored: Any) -> None:
        self.hdf5_class: int = stored.get_class()
        if self.hdf5_class == h5py.h5t.FLOAT and stored.get_fields() == _FLOAT8_E4M3_FIELDS:
            raise TypeError("it would take the largest values of float8_e4m3fn for inf and NaN")
        self.dtype: np.dtype[Any] = stored.dtype
        # Whether the file has numbers in the very bytes that NumPy would, so none needs converting.
        self.is_raw = self.dtype.base.kind in "biufc" and stored == self._in_memory

    @cached_property
    def _in_memory(self) -> Any:
        return h5py.h5t.py_create(self.dtype)

    def read(self, dataset: Any, start: int | None, shape: tuple[int, ...]) -> Array:
        """Reads whole rows from `start` on or, for None, the whole dataset."""
        values = np.zeros(shape, self.dtype)  # HDF5 may leave unwritten parts as they are.
        if values.size and start is None:
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values, self._in_memory)
        elif values.size:
            space = dataset.get_space()
            space.select_hyperslab((start, *[0] * (len(shape) - 1)), shape)
            dataset.read(h5py.h5s.create_simple(shape), space, values, self._in_memory)
        return values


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
            self.has_cells: bool = self._root.links.exists(MATLAB_CELLS)
            self._links = [_link_access(source.location, locking) for locking in (False, True)]

    def open(self, name: bytes, parent: Any = None) -> Any:
        """Returns a low-level object, following links, or None. Call it inside `hdf5_call`.

        A MATLAB cell array acts as a group, whose members are named by their positions.
        """
        found = self._root if parent is None else parent  # `or` would call into HDF5.
        if not self.has_cells or name == b"/":
            return self._open_link(name, found)
        for part in filter(None, name.split(b"/")):
            if self.is_cell(found):
                found = _member_of_cell(found, part)
            elif isinstance(found, h5py.h5g.GroupID):
                found = self._open_link(part, found)
            else:
                return None
        return found

    def is_cell(self, handle: Any) -> bool:
        """Returns whether it is a MATLAB cell array, or a field of an array of structs."""
        is_candidate = self.has_cells and isinstance(handle, h5py.h5d.DatasetID)
        return is_candidate and handle.get_type() == h5py.h5t.STD_REF_OBJ

    def _open_link(self, name: bytes, parent: Any) -> Any:
        if self._opens % _OPENS_PER_FIT == 0:
            _fit_metadata_cache(self.file, self._least_metadata, self.is_chunked)
        self._opens += 1
        try:
            return _unlocked_if_possible(
                lambda lock: h5py.h5o.open(parent, name, self._links[lock])
            )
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

    def fetch(self, origin: str, key: str, start: int | None, stop: int | None) -> Slice:
        """Fetches frames of an array by its key, in any of Lhotse's three kinds of HDF5 file."""
        with hdf5_call(origin):
            dataset = self._open_dataset(origin, key)
            if (chunks := self._lilcom_chunks(dataset, kind := self.type_of(dataset))) is None:
                return self._fetch_plain(origin, key, dataset, kind, start, stop)
        if not chunks:  # Lhotse keeps no shape for an array without frames.
            return slice_of_array(origin, np.empty(0, np.float32), start, stop)
        layout = chunked_layout(origin, chunks[0], chunks[-1], len(chunks))
        start, stop = layout.clip(start, stop)
        chunks = [chunks[number] for number in layout.chunks_of(start, stop)]
        location = self.source.location
        verdict = verdict_on(location.path, self.source.version)
        arithmetic = verdict.settle(str(location), chunks, self._search)
        return Slice(origin, layout._replace(arithmetic=arithmetic), start, stop, chunks)

    def read(self, origin: str, key: str, index: tuple[slice | int, ...]) -> Array:
        """Reads part of a dataset. The latest dataset stays open, with its cache of chunks."""
        with hdf5_call(origin):
            if self._latest[0] != key:
                dataset = h5py.Dataset(self._open_dataset(origin, key), readonly=True)
                self.other_files(origin, key, dataset.id)
                self._latest = key, dataset
            if self._latest[1].is_virtual:
                path = self.source.location.path
                return _by_name(path, lambda file: np.asarray(file[key][index]))
            # An HDF5 array type adds axes that a selection cannot reach.
            rank = self._latest[1].ndim
            return np.asarray(np.asarray(self._latest[1][index[:rank]])[(..., *index[rank:])])

    def other_files(self, origin: str, key: str, dataset: Any) -> list[str]:
        """Returns the other files that a dataset's values come from. Call it inside `hdf5_call`.

        Raises an error if one is missing, for which HDF5 would silently return fill values.
        """
        location = self.source.location
        paths = [] if dataset.fileno == self.number else [os.fsdecode(h5py.h5f.get_name(dataset))]
        if not _is_self_contained(origin, dataset):
            if not location.is_local:
                raise WrongKindError(f"{origin}: its values are in other files. Download them all.")
            paths += _by_name(location.path, lambda file: _files_of(origin, file[key]))
        return [path for path in paths if path != location.path]

    def close(self) -> None:
        with _lock:
            self._latest = "", None
            self.file.close()
        self.source.close()

    def _open_dataset(self, origin: str, key: str) -> Any:
        found = None
        if isinstance(key, str) and key and "\0" not in key:
            found = self.open(key.encode(errors="surrogateescape"))
        if not isinstance(found, h5py.h5d.DatasetID):
            raise errors.UnknownIdError(
                f"{origin}: the file has no such dataset. See `featstore ls`."
            )
        return found

    def _lilcom_chunks(self, dataset: Any, kind: ValueType) -> list[bytes] | None:
        if not self.is_lilcom(dataset, kind):
            return None
        values = kind.read(dataset, None, dataset.shape)
        return [item.tobytes() for item in values] if values.ndim else [values.tobytes()]

    def _fetch_plain(
        self, origin: str, key: str, dataset: Any, kind: ValueType, *frames: int | None
    ) -> Slice:
        shape, dtype = dataset.shape, kind.dtype
        if shape is None or dtype.kind not in "biufc":
            raise WrongKindError(
                f"{origin}: the dataset holds neither numbers nor lilcom chunks. Run "
                "`featstore convert --dry-run` to see what can be taken from this file."
            )
        layout = plain_layout(shape, dtype)
        start, stop = layout.clip(*frames)
        # With an offset, the values need no filter and no other file.
        if dataset.get_offset() is None and not _is_self_contained(origin, dataset):
            values = self.read(origin, key, (slice(start, stop),) if shape else ())
        elif stop - start == layout.frames:
            values = kind.read(dataset, None, shape)
        else:
            values = kind.read(dataset, start, (stop - start, *shape[1:]))
        return Slice(origin, layout, start, stop, values=np.atleast_1d(values)[: stop - start])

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


def _member_of_cell(cell: Any, position: bytes) -> Any:
    """Opens a member. HDF5 has MATLAB's axes reversed, so C order here is MATLAB's own order."""
    if not position.isdigit() or int(position) >= math.prod(cell.shape):
        return None
    reference = h5py.Dataset(cell)[np.unravel_index(int(position), cell.shape)]
    return h5py.h5r.dereference(reference, cell)


def _is_self_contained(origin: str, dataset: Any) -> bool:
    """Returns whether a low-level dataset's values are in its own file.

    It also loads any plugin that they need, for which HDF5 would report only a missing folder.
    """
    settings = dataset.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if h5py.h5z.filter_avail(code):
            continue
        needs = f"{origin}: it is compressed with the HDF5 filter {code} ({quoted(name.decode())})"
        try:
            require("hdf5plugin", "hdf5-plugins")
        except MissingExtraError as error:
            raise errors.placed(error, needs) from None
        if not h5py.h5z.filter_avail(code):
            raise WrongKindError(f"{needs}, which hdf5plugin lacks. Set HDF5_PLUGIN_PATH.")
    return settings.get_layout() != h5py.h5d.VIRTUAL and not settings.get_external_count()


def _unlocked_if_possible(use: Callable[[bool], T]) -> T:
    """Calls `use(locking)` without a lock if it can.

    HDF5 refuses to open a file without a lock if this process already has it open with one.
    """
    try:
        return use(False)
    except (OSError, KeyError, RuntimeError) as error:
        if "file locking" not in str(error):
            raise
    return use(True)


def _link_access(location: Location, locking: bool) -> Any:
    """Returns settings under which HDF5 opens an external link's target by its name.

    By default it would look for the target through our source, which is the linking file.
    """
    by_name = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    by_name.set_fapl_sec2()
    if not locking:
        by_name.set_file_locking(False, ignore_when_disabled=True)
    access = h5py.h5p.create(h5py.h5p.LINK_ACCESS)
    access.set_elink_fapl(by_name)
    access.set_elink_acc_flags(h5py.h5f.ACC_RDONLY)
    if location.is_local:
        access.set_elink_prefix(os.fsencode(location.parent.path))
    return access


def _by_name(path: str, use: Callable[[Any], T]) -> T:
    def attempt(locking: bool) -> T:
        with h5py.File(path, "r", locking=None if locking else False) as file:
            return use(file)

    return _unlocked_if_possible(attempt)


def _files_of(origin: str, dataset: Any, levels: int = _MAX_NESTING) -> list[str]:
    """Checks that a dataset's raw files and virtual parts exist, and returns their paths."""
    paths = [dataset.file.filename]
    if not levels:
        raise CorruptError(f"{origin}: it is a virtual dataset that is a part of itself.")
    left = dataset.id.get_type().get_size() * math.prod(dataset.shape)
    folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    for name, offset, size in dataset.external or ():
        path, size = os.path.join(folder, name), min(size, left)
        if size and (not os.path.isfile(path) or os.path.getsize(path) < offset + size):
            raise CorruptError(f"{origin}: its raw file {quoted(path)} is missing or cut short.")
        if size:
            paths.append(path)
        left -= size
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        paths += _files_of_part(origin, dataset.file.filename, part, levels - 1)
    return paths


def _find_part(owner: str, name: str) -> str:
    """Returns the path of a virtual dataset's part, searching in the order that HDF5 does."""
    folder, short = os.path.dirname(owner), os.path.basename(name) if os.path.isabs(name) else name
    listed = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes = [prefix.replace("${ORIGIN}", folder or ".") for prefix in listed]
    candidates = [os.path.join(at, short) for at in (*filter(None, prefixes), folder, "")]
    if os.path.isabs(name):
        candidates.insert(0, name)
    return next(filter(os.path.exists, candidates), name)


def _files_of_part(origin: str, owner: str, part: Any, levels: int) -> list[str]:
    path = owner if part.file_name == "." else _find_part(owner, part.file_name)
    where = f"{quoted(part.dset_name)} in {quoted(part.file_name)}"

    def check(file: Any) -> list[str]:
        dataset = file.get(part.dset_name)
        return _files_of(origin, dataset, levels) if isinstance(dataset, h5py.Dataset) else []

    if not (os.path.exists(path) and (paths := _by_name(path, check))):
        raise errors.MissingFileError(f"{origin}: its part {where} is missing.")
    return paths
