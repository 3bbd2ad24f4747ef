"""Walks any HDF5 file, and tells what each of its groups and datasets holds."""

import io
import math
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import h5py
import numpy as np

from featstore.errors import CorruptError, FeatstoreError, quoted
from featstore.format.fields import listed
from featstore.format.layout import Array
from featstore.groups import LeftOut
from featstore.sources import foreign
from featstore.sources.files import leftover
from featstore.sources.hdf5.reader import CHUNK_SIZE_KEY, MATLAB_CELLS, Hdf5File, hdf5_call
from featstore.sources.hdf5.signature import end_of_hdf5
from featstore.sources.npy import NPY_MAGIC
from featstore.storage.access import open_source
from featstore.storage.location import Location

# The kinds of node, in the words that reports use. `_describe` words the rarer ones.
DENSE, LILCOM, VLEN = "an array", "a lilcom array", "arrays of varying length"
GROUP, TEXT = "a group", "text"
_EMPTY, _OTHER_TEXT = "a dataset with no values", "MATLAB text, or a table of text"
_REFERENCES, _BYTES = "references to other parts of the file", "opaque bytes that are not lilcom"
_WITHOUT_NUMBERS = (GROUP, TEXT, _EMPTY, _OTHER_TEXT, _REFERENCES, _BYTES)
# What these groups hold is reached through the cell arrays and objects that refer to it.
_MATLAB_INTERNALS = (MATLAB_CELLS, b"#subsystem#")


class Node(NamedTuple):
    """A dataset or a group."""

    path: str  # with no leading slash
    origin: str
    handle: Any  # low-level
    has_attrs: bool
    kind: str = GROUP
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)
    offset: int | None = None  # of its values, if they lie in this file as NumPy would hold them

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def left_out(self, id: str, why: str = "") -> LeftOut:
        """Returns the report of a dataset that is not converted. `why` follows its kind."""
        if self.kind in _WITHOUT_NUMBERS:
            return LeftOut(self.origin, self.kind + why)
        reason = self.kind if self.kind == foreign.RAW_FLOATS else self.kind + why
        return LeftOut(self.origin, reason, holds_numbers=True, id=id)

    def member_paths(self) -> list[str]:
        with hdf5_call(self.origin):
            names = _member_names(self.handle)
        return [posixpath.join(self.path, name.decode(errors="surrogateescape")) for name in names]

    def stored_attrs(self) -> Any:
        """Returns h5py's view of the attributes. Use it inside `hdf5_call`."""
        is_dataset = isinstance(self.handle, h5py.h5d.DatasetID)
        return (h5py.Dataset if is_dataset else h5py.Group)(self.handle).attrs

    def attrs(self) -> tuple[dict[str, Any], list[LeftOut]]:
        """Returns the attributes that JSON can keep, and a note for each of the others."""
        if not self.has_attrs:
            return {}, []
        attrs, left_out = {}, []
        with hdf5_call(self.origin):
            for name in (stored := self.stored_attrs()):
                place = f"{self.origin}, attribute {quoted(name)}"
                try:
                    value = stored[name]
                    dtype = getattr(value, "dtype", None)
                    if dtype == "O":
                        item = h5py.check_vlen_dtype(stored.get_id(name).dtype)
                        if isinstance(item, np.dtype):
                            value = [mend_vlen(part, item) for part in value.flat]
                    attrs[plain_value(name)] = plain_value(value)
                    if dtype is not None and dtype.names:
                        names = ", ".join(dtype.names)
                        reason = f"the names {names} of its values, which are kept as a list"
                        left_out.append(LeftOut(place, reason))
                except FeatstoreError:
                    raise
                except (TypeError, OSError):
                    reason = "an attribute of a type that JSON cannot keep"
                    refers = stored.get_id(name).get_type().detect_class(h5py.h5t.REFERENCE)
                    left_out.append(LeftOut(place, reason, holds_numbers=not refers))
        return attrs, left_out

    def unwritten_parts(self) -> list[LeftOut]:
        """Returns a note if any of a dataset was never written, as after an extraction that died.

        That is no failure, because writers also skip the chunks of padding and of sparse data.
        """
        if self.offset is not None or not self.size:
            return []
        with suppress(CorruptError), hdf5_call(self.origin):  # Reading the dataset reports damage.
            if part := _unwritten_part(self.handle):
                reason = f"{part}, which were never written, and are stored as HDF5's fill value"
                advice = "Check that the program that wrote it finished"
                return [LeftOut(self.origin, reason, advice=advice)]
        return []


class Tree(Hdf5File):
    """An HDF5 file that is open for a scan."""

    def __init__(self, location: Location) -> None:
        super().__init__(open_source(location), roomy=True)
        self._name = str(location)

    def walk(self) -> Iterator[tuple[str, Node | LeftOut]]:
        """Yields each path in the file, with its group or dataset, or why that cannot be read."""
        root = self.group("")
        with hdf5_call(self._name):
            own = [name for name in _member_names(root.handle) if name not in _MATLAB_INTERNALS]
        pending = [("", root.handle, iter(own))]
        yield "", root
        while pending:
            prefix, group, names = pending[-1]
            if (name := next(names, None)) is None:
                pending.pop()
                continue
            path = prefix + name.decode(errors="surrogateescape")
            origin = f"{self._name}: dataset {quoted(path)}"
            found: Node | LeftOut | None = None
            try:
                with hdf5_call(origin):
                    if (handle := self.open(name, group)) is None:
                        is_cell = self.is_cell(group)
                        if is_cell or group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
                            raise KeyError("its group lists it, but it is not there")
                        found = LeftOut(origin, "a broken link")
                    elif isinstance(handle, h5py.h5g.GroupID) or self.is_cell(handle):
                        if any(handle == ancestor for _, ancestor, _ in pending):
                            found = LeftOut(origin, "a link to a group that holds it")
                        else:
                            found = self.group(path, handle)
                            pending.append((path + "/", handle, iter(_member_names(handle))))
                    elif isinstance(handle, h5py.h5d.DatasetID) and path != CHUNK_SIZE_KEY:
                        found = self._describe(path, origin, handle)
            except CorruptError as error:
                found = LeftOut(origin, str(error), is_failure=True)
            if found:
                yield path, found

    def group(self, path: str, handle: Any = None) -> Node:
        origin = f"{self._name}: group {quoted(path)}" if path else self._name
        with hdf5_call(origin):
            if handle is None:
                handle = self.open(f"/{path}".encode(errors="surrogateescape"))
            return Node(path, origin, handle, bool(h5py.h5a.get_num_attrs(handle)))

    def find(self, path: str) -> Node | None:
        """Returns the dataset at this path, if there is one."""
        origin = f"{self._name}: dataset {quoted(path)}"
        with hdf5_call(origin):
            handle = self.open(path.encode(errors="surrogateescape"))
            is_dataset = isinstance(handle, h5py.h5d.DatasetID)
            return self._describe(path, origin, handle) if is_dataset else None

    def find_near(self, node: Node, name: str) -> Node | None:
        """Returns the dataset with this name beside the node or in a group above it, if any."""
        folder = node.path
        while folder:
            folder = posixpath.dirname(folder)
            if found := self.find(posixpath.join(folder, name)):
                return found
        return None

    def trailing_bytes(self) -> list[LeftOut]:
        source = self.source
        rest = leftover(self._name, source.read, end_of_hdf5(source), source.size, "HDF5")
        return [rest] if rest else []

    def _describe(self, path: str, origin: str, handle: Any) -> Node:
        offset, has_attrs = None, bool(h5py.h5a.get_num_attrs(handle))
        try:
            stored = self.type_of(handle)
        except (TypeError, ValueError):
            return Node(path, origin, handle, has_attrs, "a type that NumPy lacks")
        dtype, extent = stored.dtype, handle.shape
        shape = (*(extent or ()), *dtype.shape)
        if extent is None:
            kind = _EMPTY
        elif dtype.base.kind in "biufc":
            kind = _kind_of_numbers(handle) if has_attrs else DENSE
            size = math.prod(extent) * dtype.itemsize
            at = handle.get_offset() if stored.is_raw else None
            if at is not None and 0 < size == handle.get_storage_size():
                offset = at if handle.fileno == self.number else None
        elif self.is_lilcom(handle, stored):
            kind = LILCOM
        elif all(map(h5py.check_string_dtype, foreign.parts_of(dtype))):
            kind = TEXT if h5py.check_string_dtype(dtype) else _OTHER_TEXT
        elif isinstance(item := h5py.check_vlen_dtype(dtype), np.dtype) and item.kind in "biufc":
            kind, dtype = VLEN, item
        elif h5py.check_ref_dtype(dtype):
            kind = _REFERENCES
        elif foreign.may_be_raw_floats(dtype):
            kind = foreign.RAW_FLOATS
        elif dtype.names:
            kind = f"a compound type, with the members {listed(dtype.names)}"
        elif dtype.kind == "V" and not shape:
            data = stored.read(handle, None, ()).tobytes()
            is_npy = data.startswith(NPY_MAGIC)
            kind = "a .npy file" if is_npy else foreign.kind_by_magic(data) or _BYTES
        else:
            kind = f"an array of {dtype}"
        return Node(path, origin, handle, has_attrs, kind, shape, dtype.base, offset)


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


def _member_names(group: Any) -> list[bytes]:
    if isinstance(group, h5py.h5d.DatasetID):  # a MATLAB cell array
        return [b"%d" % position for position in range(math.prod(group.shape))]
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


def mend_vlen(values: Array, dtype: np.dtype[Any]) -> Array:
    """Fixes a variable-length element of the other byte order, which h5py labels as native."""
    return values.view(dtype) if not dtype.isnative and _mislabels_vlen() else values


@cache
def _mislabels_vlen() -> bool:
    swapped = np.dtype(np.int32).newbyteorder()
    with hdf5_call("a test of h5py"), h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (1,), h5py.vlen_dtype(swapped))
        dataset[0] = np.ones(1, swapped)
        return bool(dataset[0][0] != 1)


def _kind_of_numbers(handle: Any) -> str:
    """Returns `DENSE` unless MATLAB has stored something else as numbers."""
    if not h5py.h5a.exists(handle, b"MATLAB_class"):
        return DENSE
    attrs = h5py.Dataset(handle).attrs
    if attrs.get("MATLAB_empty"):
        return _EMPTY
    if (name := plain_value(attrs["MATLAB_class"])) in ("char", "string"):
        return _OTHER_TEXT
    is_object = "MATLAB_object_decode" in attrs
    return f"a MATLAB object of the class {quoted(name)}" if is_object else DENSE


def _unwritten_part(handle: Any) -> str:
    if handle.get_offset() is not None and handle.get_storage_size():
        return ""
    settings = handle.get_create_plist()
    if settings.get_layout() == h5py.h5d.CHUNKED:
        sizes = zip(handle.shape, settings.get_chunk(), strict=True)
        total = math.prod(-(-size // chunk) for size, chunk in sizes)
        missing = total - handle.get_num_chunks()
        return f"{missing:,} of its {total:,} chunks" if missing > 0 else ""
    if settings.get_layout() == h5py.h5d.VIRTUAL:  # A part of unlimited size raises an error.
        spaces = map(settings.get_virtual_vspace, range(settings.get_virtual_count()))
        covered = sum(space.get_select_npoints() for space in spaces)
        return "some of its values" if covered < math.prod(handle.shape) else ""
    return "" if handle.get_storage_size() else "all of its values"
