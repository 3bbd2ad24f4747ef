"""Exports to `.npy` files, or to a Kaldi ark with its scp, and turns ids into file names."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO
from urllib.parse import quote

import numpy as np

from featstore import system
from featstore.commands.contents import FieldValue
from featstore.commands.export.targets import Export, Item, as_bytes, write_in_c_order
from featstore.errors import UnsupportedError, UsageError, quoted, storage_error
from featstore.format.dtypes import DType
from featstore.format.fields import FieldKind, joined_name, listed
from featstore.format.layout import Array
from featstore.groups import PIECE_BYTES
from featstore.inputs import in_field
from featstore.jobs.interrupts import holding_interrupts
from featstore.runs import PAGE_BYTES
from featstore.sources import kaldi_ark as kaldi
from featstore.storage.durability import Draft, make_folder
from featstore.storage.location import Location
from featstore.store.scan import fields_of

_MAX_PART = 200  # bytes; file systems allow 255
_MAX_PATH = 1000
SPECIAL = re.compile(r"[%\\\0-\x1f\x7f]")  # An id with one of these is always escaped.


class OutputFolder:
    """A folder of files that each appear whole. All are removed unless the export is published."""

    def __init__(self, export: Export, suffix: str) -> None:
        self._folder, self._suffix, self._export = export.dest.path, suffix, export
        self._is_new = not os.path.isdir(self._folder)
        make_folder(self._folder)
        # The names of the files that were written. There may be millions.
        self._written = export.enter_context(tempfile.SpooledTemporaryFile(PAGE_BYTES))  # noqa: SIM115
        export.callback(self._remove_all)

    def free_name(self, id: str, first_field: str = "") -> str:
        """Returns a name for an item's file, or for its folder if its fields have files."""
        name = file_name(id, is_folder=bool(first_field))
        # The file system may ignore case or accents.
        is_taken = os.path.lexists(self._path(joined_name(name, first_field)))
        return hashed(id) if is_taken else name

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a file, which gets its name only if the block ends without an error."""
        with Draft(self._folder) as draft:
            yield draft.file
            path = self._path(name)
            with holding_interrupts():
                if "/" in name:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                draft.publish(path, replace=False)
                try:
                    self._written.write(name.encode() + b"\n")
                except OSError as error:
                    self.remove(name)
                    raise storage_error(path, "note it in a temporary file", error) from None

    def remove(self, name: str) -> None:
        """Removes a file, and the folders that this leaves empty."""
        with suppress(OSError):
            system.unlink(self._path(name))
            while name := os.path.dirname(name):
                os.rmdir(self._path(name).removesuffix(self._suffix))

    def _path(self, name: str) -> str:
        """The name is UTF-8, even if the locale has no letters for it."""
        name = os.fsdecode(name.encode())
        return system.absolute(os.path.join(self._folder, name + self._suffix))

    def _remove_all(self) -> None:
        if self._export.is_published:
            return
        self._written.seek(0)
        for line in self._written:
            self.remove(line.decode().rstrip("\n"))
        if self._is_new:
            with suppress(OSError):
                os.rmdir(self._folder)


def write_npy(export: Export) -> None:
    """Writes `ID.npy` for a plain array, and `ID/FIELD.npy` for each field of a sample."""
    export.drop_store_attrs(export.store.attrs)
    folder, parts = OutputFolder(export, ".npy"), export.rename_fields(field_file_name)

    def add(item: Item) -> str:
        name = folder.free_name(item.id, parts[0])
        with ExitStack() as undo:
            for value, part in zip(item.values, parts, strict=True):
                value = item.for_numpy(value, np.dtype(str))
                header = {"descr": value.dtype.str, "fortran_order": False, "shape": value.shape}
                with folder.open(joined_name(name, part)) as file:
                    np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
                    write_in_c_order(file, value)
                undo.callback(folder.remove, joined_name(name, part))
            undo.pop_all()
        return name

    export.write_all(add)


def write_ark(export: Export) -> None:
    """Writes the one field of each item to a binary Kaldi ark, and its offset to an scp."""
    _start_ark(export)
    dest = export.dest
    if "\n" in dest.name or dest.name != dest.name.strip(" |\t"):
        raise UsageError(f"{dest.name!r} cannot be named in an scp file.")
    path = os.fsencode(system.with_slashes(dest.name))
    ark, scp = export.open(dest), export.open(scp_beside(dest))

    def add(item: Item) -> str:
        start = ark.tell()
        try:
            key = _write_ark_entry(ark, item)
        except Exception:
            ark.truncate(ark.seek(start))
            raise
        scp.write(b"%s %s:%d\n" % (key.encode(), path, start + len(key.encode()) + 1))
        return key

    export.write_all(add)


class ReaderLeft(Exception):
    """The stream's reader has closed it, as one does that needs only the first items."""


def stream_ark(export: Export, stream: IO[bytes]) -> None:
    """Sends each item once it is whole, since a stream cannot take back one that fails."""
    _start_ark(export)
    if stream.isatty():
        raise UsageError("an ark is binary. Send it to a pipe or a file, not to a terminal.")
    entry = export.enter_context(tempfile.SpooledTemporaryFile(2 * PIECE_BYTES))  # noqa: SIM115

    def add(item: Item) -> str:
        entry.truncate(entry.seek(0))
        key = _write_ark_entry(entry, item)
        entry.seek(0)
        try:
            shutil.copyfileobj(entry, stream, PIECE_BYTES)
            stream.flush()
        except OSError as error:
            raise (ReaderLeft() if system.is_broken_pipe(error) else error) from None
        return key

    export.write_all(add)


def scp_beside(ark: Location) -> Location:
    return ark.parent.join(ark.basename.removesuffix(".ark") + ".scp")


def _start_ark(export: Export) -> None:
    """Refuses fields that an ark cannot hold, and reports that it drops the store's attributes."""
    export.drop_store_attrs(export.store.attrs)
    first, *others = export.fields
    if others:
        several = listed([field.name for field in export.fields])
        cause = f"an ark holds one array for each id, not the fields {several}"
    elif first.is_string:
        cause = f"an ark holds numbers, and the field {quoted(first.name)} is {first.kind.phrase}"
    else:
        return
    choices = [field.name for field in fields_of(export.store) if not field.is_string]
    advice = f"Choose one of {listed(choices)} with --field (fields= in Python), or export"
    raise UsageError(f"{cause}. {advice if choices else 'Export'} to hdf5 or npy.")


def _write_ark_entry(file: IO[bytes], item: Item) -> str:
    """Writes an item's key and its one value, and returns the key."""
    value = item.widened(item.values[0])
    if value.field.kind is FieldKind.NUMBER:  # Kaldi keeps a label as a vector of one.
        value = value.holding(value.whole().reshape(1))
    is_valid_key = not SPECIAL.search(item.id) and item.id.isprintable() and " " not in item.id
    key = item.id if is_valid_key else quote(item.id, safe="/")
    try:
        header, dtype = _kaldi_header(value)
        file.write(key.encode() + b" " + header)
        if dtype == kaldi.INT32:
            write_in_c_order(file, value, _kaldi_integers)
        else:
            write_in_c_order(file, value, lambda part: as_bytes(part.astype(dtype, copy=False)))
    except UnsupportedError as error:
        raise in_field(error, value.field.name) from None
    if dtype != value.dtype:
        item.altered.add("other_dtype")
    return key


def _kaldi_header(value: FieldValue) -> tuple[bytes, DType]:
    rank, sizes = len(value.shape), _kaldi_integers(np.array(value.shape, np.int64))
    if value.dtype.kind in "biu" and rank == 1:
        return kaldi.BINARY + sizes, kaldi.INT32
    # Kaldi's only empty matrix is 0 by 0.
    if value.dtype.kind == "f" and (0 not in value.shape or not any(value.shape)):
        name = "<f8" if value.dtype.itemsize == 8 else "<f4"
        for token, described in kaldi.PLAIN_TYPES.items():
            if described == (name, rank):
                return kaldi.BINARY + token + sizes, np.dtype(name)
    raise UnsupportedError(
        f"Kaldi has no type for {value.dtype} of shape {value.shape}. Export it to hdf5 or npy."
    )


def _kaldi_integers(values: Array) -> bytes:
    """Encodes integers as Kaldi does: each one follows a byte that gives its size."""
    entries = np.empty(len(values), kaldi.SIZED_INT32)
    entries["size"], entries["value"] = 4, values
    if (entries["value"] != values).any():
        raise UnsupportedError("a value does not fit Kaldi's 32-bit integers.")
    return entries.tobytes()


# Names for ids, in formats that cannot hold every id. No two ids get the same name.


def file_name(id: str, is_folder: bool = False) -> str:
    """Returns an id's relative path, without a suffix. A slash makes a folder."""
    parts = id.split("/")
    folders = parts if is_folder else parts[:-1]
    is_valid_name = (
        not SPECIAL.search(id)
        and len(id.encode()) <= _MAX_PATH
        and all(0 < len(part.encode()) <= _MAX_PART and part[0] != "." for part in parts)
        and all(map(system.is_file_name, parts))
        and not any(part.lower().endswith((".npy", ".jsonl")) for part in folders)
    )
    return id if is_valid_name else _one_part(id)


def field_file_name(name: str) -> str:
    """Returns the name of a field's dataset or file. A slash in it makes no group or folder."""
    return name and (_one_part(name) if "/" in name else file_name(name))


def hashed(id: str) -> str:
    """Returns a short name with `%%` in it, which escaping never produces."""
    return f"{escaped(id)[:100]}%%{hashlib.sha256(id.encode()).hexdigest()[:32]}"


def _one_part(id: str) -> str:
    return name if len(name := escaped(id)) <= _MAX_PART else hashed(id)


def escaped(id: str) -> str:
    """Percent-encodes an id. The result always has a `%`, which no plain name has."""
    name = quote(id, safe="")
    if not system.is_file_name(name):  # Windows reserves `CON.x`, and drops a dot at the end.
        name = name.replace(".", "%2E")
    return name if "%" in name and name[0] != "." else f"%{ord(id[0]):02X}{name[1:]}"
