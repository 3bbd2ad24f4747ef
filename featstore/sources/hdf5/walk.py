"""Lists an HDF5 file's datasets through every kind of link, with their attributes for JSON."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from featstore.errors import CorruptError, FeatstoreError, quoted
from featstore.groups import LeftOut
from featstore.sources.dense import RAW_FLOATS, may_be_raw_floats
from featstore.sources.hdf5.reader import CHUNK_SIZE_KEY, Hdf5File, hdf5_call, mend_vlen

FILE_ATTRS = "the file's own attributes, which --id-from stem keeps"
GROUP = "group"  # the kind of a node that is no dataset
GROUP_ATTRS = "a group's attributes, which --id-from group keeps"


class Node(NamedTuple):
    """A dataset or a group."""

    path: str  # with no leading slash
    place: str
    kind: str  # "dense", "vlen", "lilcom", "text", or why it holds no array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    handle: Any  # low-level

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Unread(NamedTuple):
    """Something in the file that cannot be described, such as a broken link."""

    path: str
    note: LeftOut


def walk_datasets(file: Hdf5File) -> Iterator[Node | LeftOut]:
    """Yields the datasets, and notes of everything else that is not converted."""
    for found in walk_all(file):
        if isinstance(found, Unread):
            yield found.note
        elif found.kind != GROUP:
            yield found
        else:
            with hdf5_call(found.place):
                has_attrs = h5py.h5a.get_num_attrs(found.handle)
            if has_attrs:
                yield LeftOut(found.place, GROUP_ATTRS if found.path else FILE_ATTRS)


def walk_all(file: Hdf5File) -> Iterator[Node | Unread]:
    """Yields every group and dataset by name. One with several links comes once for each path."""
    with hdf5_call(str(file.source.location)):
        root = file.open(b"/")
        pending = [("", root, iter(_names(root)))]
    yield Node("", str(file.source.location), GROUP, (), np.dtype(object), root)
    while pending:
        prefix, group, names = pending[-1]
        if (name := next(names, None)) is None:
            pending.pop()
            continue
        path = prefix + name.decode(errors="surrogateescape")
        place = place_of(file, path)
        found: Node | LeftOut | None = None
        try:
            with hdf5_call(place):
                handle = _follow(file, group, name)
                if handle is None:
                    found = LeftOut(place, "a broken link")
                elif isinstance(handle, h5py.h5d.DatasetID) and path != CHUNK_SIZE_KEY:
                    found = _describe(file, path, place, handle)
                elif isinstance(handle, h5py.h5g.GroupID):
                    if any(handle == ancestor for _, ancestor, _ in pending):
                        found = LeftOut(place, "a link to a group that holds it")
                    else:
                        pending.append((path + "/", handle, iter(_names(handle))))
                        place = f"{file.source.location}: group {quoted(path)}"
                        found = Node(path, place, GROUP, (), np.dtype(object), handle)
        except CorruptError as error:
            found = LeftOut(place, str(error), is_failure=True)
        if found:
            yield found if isinstance(found, Node) else Unread(path, found)


def find_dataset(file: Hdf5File, path: str) -> Node | None:
    place = place_of(file, path)
    with hdf5_call(place):
        handle = file.open(path.encode(errors="surrogateescape"))
        is_dataset = isinstance(handle, h5py.h5d.DatasetID)
        return _describe(file, path, place, handle) if is_dataset else None


def place_of(file: Hdf5File, path: str) -> str:
    return f"{file.source.location}: dataset {quoted(path)}"


def read_attrs(place: str, handle: Any) -> tuple[dict[str, Any], list[LeftOut]]:
    """Returns the attributes that JSON can keep, and a note for each of the others."""
    attrs, left_out = {}, []
    with hdf5_call(place):
        if h5py.h5a.get_num_attrs(handle) == 0:
            return {}, []
        is_dataset = isinstance(handle, h5py.h5d.DatasetID)
        stored = (h5py.Dataset if is_dataset else h5py.Group)(handle).attrs
        for name in stored:
            try:
                value, element = stored[name], h5py.check_vlen_dtype(stored.get_id(name).dtype)
                if isinstance(element, np.dtype) and getattr(value, "dtype", None) == "O":
                    value = [mend_vlen(part, element) for part in value.flat]
                attrs[plain_value(name)] = plain_value(value)
                if fields := getattr(getattr(value, "dtype", None), "names", None):
                    reason = (
                        f"the names {', '.join(fields)} of its values, which are kept as a list"
                    )
                    left_out.append(LeftOut(f"{place}, attribute {quoted(name)}", reason))
            except FeatstoreError:
                raise
            except (TypeError, OSError):
                reason = "an attribute of a type that JSON cannot keep"
                left_out.append(LeftOut(f"{place}, attribute {quoted(name)}", reason))
    return attrs, left_out


def plain_value(value: Any) -> Any:
    """Returns an attribute's value in JSON's types. Raises `TypeError` if it has no such form."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # as h5py does, which keeps every byte
    if isinstance(value, list | tuple):
        return list(map(plain_value, value))
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, h5py.Empty):
        return None
    raise TypeError


def _names(group: Any) -> list[bytes]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


def _follow(file: Hdf5File, group: Any, name: bytes) -> Any:
    handle = file.open(name, group)
    if handle is None and group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
        raise KeyError("its group lists it, but it is not there")
    return handle


def _describe(file: Hdf5File, path: str, place: str, handle: Any) -> Node:
    try:
        stored = file.type_of(handle)
    except (TypeError, ValueError):
        return Node(path, place, "a type that NumPy lacks", (), np.dtype(object), handle)
    dtype, extent = stored.dtype, handle.shape
    shape = (*(extent or ()), *dtype.shape)
    element = h5py.check_vlen_dtype(dtype)
    if extent is None:
        kind = "a dataset with no dataspace"
    elif dtype.base.kind in "biufc":
        kind = _matlab_kind(handle) or "dense"
    elif file.is_lilcom(handle, stored):
        kind = "lilcom"
    elif h5py.check_string_dtype(dtype):
        kind = "text"
    elif isinstance(element, np.dtype) and element.kind in "biufc":
        kind, dtype = "vlen", element
    elif h5py.check_ref_dtype(dtype):
        kind = "references, such as a MATLAB cell array"
    elif may_be_raw_floats(dtype):
        kind = RAW_FLOATS
    else:
        kind = "a compound type" if dtype.names else "opaque bytes that are not lilcom"
    return Node(path, place, kind, shape, dtype.base, handle)


def _matlab_kind(handle: Any) -> str | None:
    """Returns why a MATLAB dataset is no array: text and empty arrays are stored as numbers."""
    if not h5py.h5a.exists(handle, b"MATLAB_class"):
        return None
    attrs = h5py.Dataset(handle).attrs
    if attrs.get("MATLAB_empty"):
        return "an empty MATLAB array"
    return "MATLAB text" if plain_value(attrs["MATLAB_class"]) == "char" else None
