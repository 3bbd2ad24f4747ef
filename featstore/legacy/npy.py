"""NumPy's `.npy` and `.npz` files, and single lilcom chunks (`.llc`). Pickles are never loaded."""

import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import CorruptError, WrongKindError, quoted
from featstore.format.layout import Array
from featstore.legacy.bare import fetch_bare
from featstore.legacy.handles import borrow_plain, borrow_zip, read_exactly
from featstore.legacy.items import LeftOut
from featstore.legacy.parts import Box, Dense, read_raw
from featstore.storage.location import Location
from featstore.storage.source import run_plan

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_100


def read_npy(location: Location) -> Dense | LeftOut:
    place = str(location)
    with borrow_plain(location) as source:
        start, size = source.read(0, _MAX_HEADER), source.size
    return _describe(place, io.BytesIO(start), size, partial(read_exactly, place, location))


def read_npz(location: Location) -> Iterator[tuple[str, Dense | LeftOut]]:
    with _zip_errors(str(location)), borrow_zip(location) as archive:
        members = archive.file.infolist()
    for member in (member for member in members if not member.is_dir()):
        place = f"{location}: member {quoted(member.filename)}"
        read = partial(_read_member, place, location, member.filename)
        try:
            start = read(0, min(_MAX_HEADER, member.file_size))
            if start.startswith(NPY_MAGIC):
                read(member.file_size - 1, 1)  # The checksum is tested only at a member's end.
                found = _describe(place, io.BytesIO(start), member.file_size, read)
            else:
                found = LeftOut(place, "not a NumPy array")
        except CorruptError as error:
            found = LeftOut(place, str(error), is_failure=True)
        yield member.filename.removesuffix(".npy"), found


def fetch_llc(location: Location, start: int | None, stop: int | None) -> Slice:
    with borrow_plain(location) as source:
        plan = fetch_bare(str(location), source, [0, source.size], start, stop)
        return run_plan(plan, source)


def _describe(
    place: str, start: IO[bytes], size: int, read: Callable[[int, int], bytes]
) -> Dense | LeftOut:
    npy: Any = np.lib.format
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(start)
    except Exception as error:  # NumPy lets its parser's errors through.
        raise WrongKindError(f"{place}: it has no sound .npy header: {error}.") from None
    if dtype.hasobject:
        return LeftOut(place, "a pickle, which is never loaded")
    if dtype.kind not in "biufc":
        return LeftOut(place, "text" if dtype.kind in "SU" else f"an array of {dtype}")
    if min(shape, default=0) < 0 or start.tell() + math.prod(shape) * dtype.itemsize > size:
        raise CorruptError(f"{place}: the file ends inside its values of shape {shape}.")
    stored = shape[::-1] if is_fortran else shape
    read_box: Callable[[Box], Array] = partial(read_raw, read, start.tell(), stored, dtype)
    return Dense(place, shape, dtype, read_box, is_transposed=is_fortran)


def _read_member(place: str, location: Location, name: str, offset: int, size: int) -> bytes:
    with _zip_errors(place), borrow_zip(location) as archive:
        data = archive.read(name, offset, size)
    if len(data) < size:
        raise CorruptError(f"{place}: it is truncated.")
    return data


@contextmanager
def _zip_errors(place: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise CorruptError(f"{place}: the zip file is truncated or damaged: {error}.") from None
