"""What an HDF5 file keeps in other files: links, virtual datasets and external raw values.

HDF5 finds those by name, not through our source, and gives fill values for what it cannot find.
"""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import h5py
import numpy as np

from featstore.errors import CorruptError, MissingFileError, WrongKindError, quoted
from featstore.format.layout import Array
from featstore.storage.access import backend_of
from featstore.storage.location import Location

T = TypeVar("T")
_MAX_NESTING = 16


def unlocked_if_possible(use: Callable[[bool], T]) -> T:
    """Calls `use(locking)` without a lock if it can.

    HDF5 refuses to open a file without a lock if this process already has it open with one.
    """
    try:
        return use(False)
    except (OSError, KeyError, RuntimeError) as error:
        if "file locking" not in str(error):
            raise
    return use(True)


def link_access(location: Location, locking: bool) -> Any:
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
    if backend_of(location).has_paths:
        access.set_elink_prefix(os.fsencode(location.parent.path))
    return access


def check_parts(place: str, location: Location, key: str, dataset: Any) -> None:
    """Refuses a dataset whose values are in other files, unless all those files are there.

    HDF5 would silently return fill values for whatever it cannot find.
    """
    if not (dataset.is_virtual or dataset.external):
        return
    if not backend_of(location).has_paths:
        raise WrongKindError(f"{place}: its values are in other files. Download it with those.")
    _by_name(location.path, lambda file: _check(place, file[key], _MAX_NESTING))


def other_files(place: str, location: Location, key: str, home: Any, handle: Any) -> list[str]:
    """Returns the paths of the other files that a low-level dataset's values come from.

    `home` is the `fileno` of the file at `location`.
    """
    paths = [] if handle.fileno == home else [os.fsdecode(h5py.h5f.get_name(handle))]
    if handle.get_offset() is None and backend_of(location).has_paths:
        settings = handle.get_create_plist()
        if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
            paths += _by_name(location.path, lambda file: _check(place, file[key], _MAX_NESTING))
    return [path for path in paths if path != location.path]


def read_virtual(location: Location, key: str, index: tuple[Any, ...]) -> Array:
    return _by_name(location.path, lambda file: np.asarray(file[key][index]))


def _by_name(path: str, use: Callable[[Any], T]) -> T:
    def attempt(locking: bool) -> T:
        with h5py.File(path, "r", locking=None if locking else False) as file:
            return use(file)

    return unlocked_if_possible(attempt)


def _check(place: str, dataset: Any, levels: int) -> list[str]:
    """Checks that a dataset's raw files and virtual parts exist, and returns their paths."""
    paths = [dataset.file.filename]
    if not levels:
        raise CorruptError(f"{place}: it is a virtual dataset that is a part of itself.")
    left = dataset.id.get_type().get_size() * math.prod(dataset.shape)
    folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    for name, offset, size in dataset.external or ():
        path, size = os.path.join(folder, name), min(size, left)
        if size and (not os.path.isfile(path) or os.path.getsize(path) < offset + size):
            raise CorruptError(f"{place}: its raw file {quoted(path)} is missing or cut short.")
        if size:
            paths.append(path)
        left -= size
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        paths += _check_part(place, dataset.file.filename, part, levels - 1)
    return paths


def _find_part(owner: str, name: str) -> str:
    """Returns the path of a virtual dataset's part, searching in the order that HDF5 does."""
    folder, short = os.path.dirname(owner), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder or ".").split(":")
    candidates = [os.path.join(at, short) for at in (*filter(None, prefixes), folder, "")]
    if os.path.isabs(name):
        candidates.insert(0, name)
    return next(filter(os.path.exists, candidates), name)


def _check_part(place: str, owner: str, part: Any, levels: int) -> list[str]:
    path = owner if part.file_name == "." else _find_part(owner, part.file_name)
    missing = MissingFileError(
        f"{place}: its part {quoted(part.dset_name)} in {quoted(part.file_name)} is missing."
    )

    def check(file: Any) -> list[str]:
        if not isinstance(dataset := file.get(part.dset_name), h5py.Dataset):
            raise missing
        return _check(place, dataset, levels)

    if not os.path.exists(path):
        raise missing
    return _by_name(path, check)
