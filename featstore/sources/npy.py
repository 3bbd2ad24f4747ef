"""NumPy's `.npy` and `.npz` files, and single lilcom chunks (`.llc`). Pickles are never loaded."""

import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import CorruptError, WrongKindError, quoted
from featstore.groups import LeftOut
from featstore.sources import files, foreign
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Dense, NamedArrays, read_raw, scan_named_arrays
from featstore.sources.files import borrow_plain, borrow_whole, leftover, read_exactly
from featstore.sources.lhotse.bare import fetch_bare
from featstore.sources.values import FileScan, Item, Value, array_item
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor, run_plan

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_100
_SKIP_THE_HEADER = (
    "NumPy cannot load this header either, so give the bytes after it to np.frombuffer as "
    "ml_dtypes.float8_e5m2, and store that with featstore.Writer"
)
_ZIP_END, _ZIP_END_SIZE, _MAX_ZIP_COMMENT = b"PK\5\6", 22, 2**16


class ZipArchive:
    """An open zip file. A deflated member can only be read forward, so the latest stays open."""

    def __init__(self, location: Location) -> None:
        source = self.source = open_source(location)
        self.is_current, self.close = source.is_current, source.close
        self.file = zipfile.ZipFile(io.BufferedReader(Cursor(source), 2**16))
        self._member: IO[bytes] = io.BytesIO()
        self._name: str | None = None

    def read(self, name: str, offset: int, size: int) -> bytes:
        if name != self._name or offset < self._member.tell():
            self._name, self._member = name, self.file.open(name)
        # zipfile checks a member's CRC only if we read through it rather than seek.
        while (gap := offset - self._member.tell()) and self._member.read(min(gap, 2**22)):
            pass
        return self._member.read(size)


def scan_npz(file: SourceFile, context: Context) -> FileScan:
    return scan_named_arrays(file, context, read_npz(file.location))


def scan_llc(file: SourceFile, context: Context) -> FileScan:
    if not context.takes(file):
        return
    origin = str(file.location)
    if file.name.endswith(".lca"):
        cause = "a bare archive has no ids. Convert the manifest that has its keys."
        yield files.failure(origin, cause)
    else:
        yield llc_item(context.stem(file), origin, file.location, context.choices)


def llc_item(id: str, origin: str, location: Location, choices: Choices) -> Item:
    choices.warn_of_lilcom()
    return array_item(id, origin, Value(partial(fetch_llc, location), time_axis=choices.time_axis))


def read_npy(location: Location, span: range | None = None) -> Dense | LeftOut:
    """Describes a `.npy` file. `span` is its range of bytes, if it lies inside a larger file."""
    base = span.start if span else 0
    origin = f"{location}, at byte {base:,}" if span else str(location)
    with borrow_plain(location) as source:
        files.refuse_pointer(source)
        start, size = source.read(base, _MAX_HEADER), source.size if span is None else len(span)
    read = partial(read_exactly, origin, location, base=base)
    found = _describe(origin, start[:size], size, read)
    if isinstance(found, LeftOut) and found.holds_numbers:
        raise WrongKindError(foreign.cannot_read(origin, found.reason, found.advice))
    return found


def read_matrix(location: Location, span: range | None = None) -> Dense:
    """Like `read_npy`, but raises an error unless the file holds numbers."""
    if isinstance(found := read_npy(location, span), LeftOut):
        raise WrongKindError(f"{found.origin}: it holds {found.reason}.")
    return found


def read_npz(location: Location) -> NamedArrays:
    """Yields the arrays of a `.npz` file by name, and any bytes that lie outside its members."""
    with zip_errors(str(location)), borrow_whole(location, ZipArchive) as archive:
        members, outside = archive.file.infolist(), list(_outside(archive))
    if kind := foreign.kind_of_zip(member.filename for member in members):
        raise WrongKindError(foreign.cannot_read(location, kind))
    yield from (("", rest) for rest in outside if rest)
    for member in (member for member in members if not member.is_dir()):
        origin = f"{location}: member {quoted(member.filename)}"
        read = partial(_read_member, origin, location, member.filename)
        try:
            start = read(0, min(_MAX_HEADER, member.file_size))
            if start.startswith(NPY_MAGIC):
                read(member.file_size - 1, 1)  # The checksum is tested only at a member's end.
                found = _describe(origin, start, member.file_size, read)
            elif kind := foreign.kind_by_magic(start) or foreign.kind_in_zip(member.filename):
                raise WrongKindError(foreign.cannot_read(origin, kind))
            else:
                found = LeftOut(origin, "not a NumPy array")
        except CorruptError as error:
            found = LeftOut(origin, str(error), is_failure=True)
        yield member.filename.removesuffix(".npy"), found


def fetch_llc(
    location: Location, start: int | None, stop: int | None, span: range | None = None
) -> Slice:
    with borrow_plain(location) as source:
        files.refuse_pointer(source)
        ends = [0, source.size] if span is None else [span.start, span.stop]
        plan = fetch_bare(str(location), source, ends, start, stop)
        return run_plan(plan, source.read)


@lru_cache(256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parses a `.npy` header. It is cached, because NumPy compiles each header as Python."""
    npy: Any = np.lib.format
    stream = io.BytesIO(header)
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    return shape, is_fortran, dtype


def _describe(
    origin: str, start: bytes, size: int, read: Callable[[int, int], bytes]
) -> Dense | LeftOut:
    text_at = 10 if start[6:8] == b"\1\0" else 12  # after the magic, the version and the length
    offset = text_at + int.from_bytes(start[8:text_at], "little")
    try:
        shape, is_fortran, dtype = _parse_header(start[:offset])
    except Exception as error:  # NumPy lets its parser's errors through.
        # NumPy saves float8_e5m2 like this, but cannot load it.
        if b"'descr': '<f1'" in start[:offset]:
            return LeftOut(origin, foreign.RAW_FLOATS, advice=_SKIP_THE_HEADER, holds_numbers=True)
        raise WrongKindError(f"{origin}: it has no valid .npy header: {error}.") from None
    if dtype.hasobject:
        return LeftOut(origin, foreign.PICKLE, holds_numbers=True)
    if foreign.may_be_raw_floats(dtype):
        return LeftOut(origin, foreign.RAW_FLOATS, holds_numbers=True)
    if all(part.kind in "SU" for part in foreign.parts_of(dtype)):
        return LeftOut(origin, "text")
    if dtype.kind not in "biufc":
        return LeftOut(origin, f"an array of {dtype}", holds_numbers=True)
    end = offset + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or end > size:
        raise CorruptError(f"{origin}: the file ends inside its values of shape {shape}.")
    stored = shape[::-1] if is_fortran else shape
    rest = leftover(origin, read, end, size, "array")
    read_box = partial(read_raw, read, offset, stored, dtype)
    return Dense(origin, shape, dtype, read_box, is_transposed=is_fortran, rest=rest)


def _outside(archive: ZipArchive) -> Iterator[LeftOut | None]:
    """Yields any bytes before and after a zip file. Of two joined ones, zipfile sees the last."""
    source, origin = archive.source, str(archive.source.location)
    first = min((member.header_offset for member in archive.file.infolist()), default=0)
    yield leftover(origin, source.read, 0, first, "zip file")
    end_size = _ZIP_END_SIZE + len(archive.file.comment)
    if source.read(source.size - end_size, len(_ZIP_END)) != _ZIP_END:
        start = max(source.size - _ZIP_END_SIZE - _MAX_ZIP_COMMENT, 0)
        end = start + source.read(start, source.size - start).rfind(_ZIP_END) + end_size
        yield leftover(origin, source.read, end, source.size, "zip file")


def _read_member(origin: str, location: Location, name: str, offset: int, size: int) -> bytes:
    with zip_errors(origin), borrow_whole(location, ZipArchive) as archive:
        data = archive.read(name, offset, size)
    if len(data) < size:
        raise CorruptError(f"{origin}: it is truncated.")
    return data


@contextmanager
def zip_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise CorruptError(f"{origin}: the zip file is truncated or damaged: {error}.") from None
