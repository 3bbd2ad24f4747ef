"""Writes arrays as HDF5, as `.npy` files, or as a Kaldi ark with its scp."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import h5py
import numpy as np

from featstore.errors import UnsupportedError, UsageError
from featstore.format.layout import Array
from featstore.jobs import export_names as names
from featstore.legacy import kaldi
from featstore.legacy.hdf5 import TIME_AXIS_ATTR
from featstore.storage.files import make_folder, whole_file
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.store import Store

Pieces = Iterable[tuple[tuple[slice, ...], Array]]  # each with its place in the array


class Target(Protocol):
    def add(self, info: ArrayInfo, pieces: Pieces) -> str:
        """Gives the name that the array got. After a failure, no part of it is left."""


class Hdf5Target:
    def __init__(self, dest: Location, store: Store, stack: ExitStack) -> None:
        self._store = store
        self._file = stack.enter_context(
            h5py.File(stack.enter_context(whole_file(dest)), "w", libver="v108")
        )
        _set_attrs(self._file, store.attrs)

    def add(self, info: ArrayInfo, pieces: Pieces) -> str:
        name = names.hdf5_name(info.id, self._store)
        ours = {"featstore_id": name != info.id and info.id, TIME_AXIS_ATTR: info.time_axis}
        dataset = self._file.create_dataset(name, info.shape, info.dtype)
        try:
            for place, values in pieces:
                dataset[place] = values
            _set_attrs(dataset, info.attrs | {k: v for k, v in ours.items() if v})
        except BaseException:
            del self._file[name]
            raise
        return name


class NpyTarget:
    def __init__(self, dest: Location, store: Store, stack: ExitStack) -> None:
        self._folder = dest.path
        make_folder(dest.path)

    def add(self, info: ArrayInfo, pieces: Pieces) -> str:
        name = names.file_name(info.id)
        if os.path.lexists(self._path(name)):  # The file system ignores case or accents.
            name = names.hashed(info.id)
        os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
        header = {"descr": info.dtype.str, "fortran_order": False, "shape": info.shape}
        with open(self._path(name), "xb") as file:
            try:
                np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
                file.writelines(values.tobytes() for _, values in pieces)
            except BaseException:
                os.unlink(file.name)
                raise
        return name

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, f"{name}.npy")


class ArkTarget:
    def __init__(self, dest: Location, store: Store, stack: ExitStack) -> None:
        if "\n" in dest.name or dest.name != dest.name.strip(" |\t"):
            raise UsageError(f"{dest.name!r} cannot be named in an scp file.")
        self._path = os.fsencode(dest.name)
        self._scp = stack.enter_context(whole_file(scp_beside(dest)))
        self._ark = stack.enter_context(whole_file(dest))

    def add(self, info: ArrayInfo, pieces: Pieces) -> str:
        header, dtype = _kaldi_header(info)
        key, start = names.kaldi_key(info.id), self._ark.tell()
        try:
            offset = start + self._ark.write(key.encode() + b" ")
            self._ark.write(header)
            for _, values in pieces:
                is_integer = dtype == kaldi.INT32
                self._ark.write(_sized(values) if is_integer else values.astype(dtype).tobytes())
        except BaseException:
            self._ark.truncate(self._ark.seek(start))
            raise
        self._scp.write(b"%s %s:%d\n" % (key.encode(), self._path, offset))
        return key


def scp_beside(ark: Location) -> Location:
    return ark.parent.join(ark.basename.removesuffix(".ark") + ".scp")


def _kaldi_header(info: ArrayInfo) -> tuple[bytes, np.dtype[Any]]:
    rank, sizes = len(info.shape), _sized(np.array(info.shape, np.int64))
    if info.dtype.kind in "biu" and rank == 1:
        return kaldi.BINARY + sizes, kaldi.INT32
    # Kaldi's only empty matrix is 0 by 0.
    if info.dtype.kind == "f" and (0 not in info.shape or not any(info.shape)):
        name = "<f8" if info.dtype.itemsize == 8 else "<f4"
        for token, described in kaldi.PLAIN_TYPES.items():
            if described == (name, rank):
                return kaldi.BINARY + token + sizes, np.dtype(name)
    raise UnsupportedError(
        f"Kaldi has no type for {info.dtype} of shape {info.shape}. Export it to hdf5 or npy."
    )


def _sized(values: Array) -> bytes:
    entries = np.empty(len(values), kaldi.SIZED_INT32)
    entries["size"], entries["value"] = 4, values
    if (entries["value"] != values).any():
        raise UnsupportedError("a value does not fit Kaldi's 32-bit integers.")
    return entries.tobytes()


def _set_attrs(target: Any, attrs: dict[str, Any]) -> None:
    """What HDF5 has no type for is kept as JSON text."""
    for name, value in attrs.items():
        name = names.kaldi_key(name) if "\0" in name else name or "%"
        if len(name.encode(errors="replace")) > names.MAX_HDF5_NAME:
            raise UnsupportedError("an attribute's name is too long for HDF5.")
        items = value if isinstance(value, list) else [value]
        with suppress(TypeError, ValueError, OverflowError):
            if len({type(item) for item in items}) == 1:
                target.attrs[name] = value
                continue
        target.attrs[name] = json.dumps(value)
