"""Writes arrays as HDF5, as `.npy` files, or as a Kaldi ark with its scp."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO, Any, Protocol

import h5py
import numpy as np

from featstore.commands.export import names
from featstore.commands.export.hdf5_attrs import hdf5_attrs
from featstore.errors import UnsupportedError, UsageError
from featstore.format.dtypes import FLOAT32, is_ml_dtype
from featstore.format.layout import Array
from featstore.jobs.interrupts import holding_interrupts
from featstore.sources.hdf5.reader import TIME_AXIS_ATTR
from featstore.sources.kaldi import ark as kaldi
from featstore.storage.drafts import Draft
from featstore.storage.files import make_folder, start_draft
from featstore.storage.location import Location
from featstore.storage.posix import sync_file, sync_folder
from featstore.store.info import ArrayInfo
from featstore.store.store import Store

Pieces = Iterable[tuple[slice, Array]]  # each with its place on the time axis
ID_ATTR = "featstore_id"


class Outputs(ExitStack):
    """The files of an export. They get their names together, and only if `publish` is reached."""

    def __init__(self) -> None:
        super().__init__()
        self._drafts: list[tuple[Draft, str]] = []
        self.is_published = False

    def open(self, location: Location) -> IO[bytes]:
        draft = self.enter_context(start_draft(os.path.dirname(location.path)))
        self._drafts.append((draft, location.path))
        return draft.file

    def publish(self) -> None:
        for draft, _ in self._drafts:
            draft.file.flush()
            sync_file(draft.file.fileno())
        # The first was opened for the arrays. It comes last, so it never lacks its lists.
        with holding_interrupts(), ExitStack() as undo:
            for draft, path in reversed(self._drafts):
                draft.publish(path, replace=False)
                undo.callback(os.unlink, path)
                sync_folder(os.path.dirname(path))
            undo.pop_all()
            self.is_published = True


class Target(Protocol):
    altered: set[str]  # the ways in which the store's own attributes were

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        """Gives the array's name, and the ways it was altered. A failure leaves no part of it."""

    def finish(self) -> None:
        """Writes what it has held back."""


class Hdf5Target:
    def __init__(
        self, dest: Location, store: Store, outputs: Outputs, attrs: dict[str, Any] | None = None
    ) -> None:
        """`attrs` are the file's, if not the store's."""
        self._store = store
        attrs, self.altered = hdf5_attrs(store.attrs if attrs is None else attrs)
        with holding_interrupts():
            self._file = h5py.File(outputs.open(dest), "w", libver="v108")
            outputs.callback(self._close)
            self._file.attrs.update(attrs)

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        name = names.hdf5_name(info.id, self._store)
        ours = {ID_ATTR: name != info.id and info.id}
        return name, write_dataset(self._file, name, info, pieces, ours)

    def finish(self) -> None:
        self._close()

    @contextmanager
    def _new_group(self, name: str, attrs: dict[str, Any]) -> Iterator[Any]:
        """It is taken back if filling it fails."""
        with holding_interrupts():
            group = self._file.create_group(name)
            group.attrs.update(attrs)
        try:
            yield group
        except Exception:
            with holding_interrupts():
                del self._file[name]
            raise

    def _close(self) -> None:
        try:
            with holding_interrupts():
                self._file.close()
        except SystemError as error:  # On Python 3.14, h5py wraps a write that failed.
            raise error.__cause__ or error from None


def write_dataset(
    group: Any, name: str, info: ArrayInfo, pieces: Pieces, ours: dict[str, Any]
) -> set[str]:
    attrs, altered = with_ours(info.attrs, ours | {TIME_AXIS_ATTR: info.time_axis})
    with holding_interrupts():
        dataset = group.create_dataset(name, info.shape, info.dtype)
    try:
        for frames, values in pieces:
            place = (*[slice(None)] * info.time_axis, frames) if info.shape else ()
            with holding_interrupts():
                dataset[place] = values
    except Exception:
        with holding_interrupts():
            del group[name]
        raise
    with holding_interrupts():
        dataset.attrs.update(attrs)
        del dataset
    return altered


class NpyTarget:
    """Each file appears whole. If the export fails or is interrupted, all are taken back."""

    suffix = ".npy"

    def __init__(self, dest: Location, store: Store, outputs: Outputs) -> None:
        self.altered = dropped(store.attrs)
        self._folder, self._outputs = dest.path, outputs
        self._is_new = not os.path.isdir(dest.path)
        make_folder(dest.path)
        # The names of what we wrote. There may be millions.
        self._written = outputs.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        outputs.callback(self._take_back)

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        name = self._free_name(info.id)
        self._write(name, info, pieces)
        return name, dropped(info.attrs, info.time_axis)

    def _free_name(self, id: str) -> str:
        name = names.file_name(id)
        # The file system may ignore case or accents.
        return names.hashed(id) if os.path.lexists(self._path(name.encode())) else name

    def _write(self, name: str, info: ArrayInfo, pieces: Pieces) -> None:
        header = {"descr": info.dtype.str, "fortran_order": False, "shape": info.shape}
        with Draft(self._folder) as draft:
            np.lib.format.write_array_header_1_0(draft.file, header)  # type: ignore[no-untyped-call,unused-ignore]
            write_in_c_order(draft.file, info, pieces, np.ndarray.tobytes)
            self._publish(draft, name)

    def _publish(self, draft: Draft, name: str) -> None:
        path = self._path(name.encode())
        with holding_interrupts():
            if "/" in name:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            draft.publish(path, replace=False)
            self._written.write(name.encode() + b"\n")

    def finish(self) -> None:
        pass

    def _path(self, name: bytes) -> str:
        """The name is UTF-8 whatever the locale, which may have no letters for it."""
        return os.path.join(self._folder, os.fsdecode(name) + self.suffix)

    def _take_back(self) -> None:
        if self._outputs.is_published:
            return
        self._written.seek(0)
        for line in self._written:
            self._remove(line.rstrip(b"\n"))
        if self._is_new:
            with suppress(OSError):
                os.rmdir(self._folder)

    def _remove(self, name: bytes) -> None:
        with suppress(OSError):  # A folder that is not yet empty ends it.
            os.unlink(self._path(name))
            while name := os.path.dirname(name):
                os.rmdir(os.path.join(self._folder, os.fsdecode(name)))


class ArkTarget:
    def __init__(self, dest: Location, store: Store, outputs: Outputs) -> None:
        if "\n" in dest.name or dest.name != dest.name.strip(" |\t"):
            raise UsageError(f"{dest.name!r} cannot be named in an scp file.")
        self.altered = dropped(store.attrs)
        self._path = os.fsencode(dest.name)
        self._ark, self._scp = outputs.open(dest), outputs.open(scp_beside(dest))

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        header, dtype = _kaldi_header(info)
        encode = _sized if dtype == kaldi.INT32 else lambda values: values.astype(dtype).tobytes()
        key, start = names.kaldi_key(info.id), self._ark.tell()
        try:
            offset = start + self._ark.write(key.encode() + b" ")
            self._ark.write(header)
            write_in_c_order(self._ark, info, pieces, encode)
        except Exception:
            self._ark.truncate(self._ark.seek(start))
            raise
        self._scp.write(b"%s %s:%d\n" % (key.encode(), self._path, offset))
        retyped = {"other_dtype"} if dtype != info.dtype else set()
        return key, dropped(info.attrs, info.time_axis) | retyped

    def finish(self) -> None:
        pass


def widened(info: ArrayInfo, pieces: Pieces) -> tuple[ArrayInfo, Pieces, set[str]]:
    """The formats would hold bfloat16 or float8 as nameless bytes. float32 has all their values."""
    if not is_ml_dtype(info.dtype):
        return info, pieces, set()
    pieces = ((place, values.astype(FLOAT32)) for place, values in pieces)
    return replace(info, dtype=FLOAT32), pieces, {"other_dtype"}


def with_ours(attrs: dict[str, Any], ours: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """As HDF5 holds them. Of `ours`, only those with a value are written."""
    ours = {key: value for key, value in ours.items() if value}
    kept, altered = hdf5_attrs(attrs, {*ours, TIME_AXIS_ATTR})
    return kept | hdf5_attrs(ours)[0], altered


def dropped(attrs: dict[str, Any], time_axis: int = 0) -> set[str]:
    lost = {"dropped_attrs": attrs, "other_time_axis": time_axis}
    return {way for way, value in lost.items() if value}


def write_in_c_order(
    file: IO[bytes], info: ArrayInfo, pieces: Pieces, encode: Callable[[Array], bytes]
) -> None:
    """Where time is not the first axis, a piece has a run of values in each row of the array."""
    origin, frames = file.tell(), info.shape[info.time_axis] if info.shape else 1
    for place, values in pieces:
        data = memoryview(encode(values))
        if not info.time_axis or values.shape == info.shape:
            file.write(data)
            continue
        rows = math.prod(info.shape[: info.time_axis])
        run = len(data) // rows
        frame = run // values.shape[info.time_axis]
        for row in range(rows):
            file.seek(origin + (row * frames + place.start) * frame)
            file.write(data[row * run : (row + 1) * run])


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
