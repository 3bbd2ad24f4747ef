"""Kaldi's matrices, vectors and alignments, binary or text, alone or in an ark."""

import codecs
import io
import math
import re
import struct
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from featstore.errors import CorruptError, WrongKindError, quoted, warn
from featstore.format.dtypes import FLOAT32, DType
from featstore.format.layout import Array
from featstore.idset import IdSet
from featstore.lazy import require
from featstore.sources import files
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Box, Dense, read_raw, scan_named_arrays
from featstore.sources.files import ask_once, borrow_plain, leftover, open_bytes, verify_gzip
from featstore.sources.values import FileScan
from featstore.storage.access import open_source
from featstore.storage.durability import Draft
from featstore.storage.location import Location
from featstore.storage.source import Cursor, Source

BINARY = b"\0B"
INT32 = np.dtype("<i4")
SIZED_INT32 = np.dtype([("size", "u1"), ("value", INT32)])  # Kaldi puts its size before each.
PLAIN_TYPES = {b"FM ": ("<f4", 2), b"DM ": ("<f8", 2), b"FV ": ("<f4", 1), b"DV ": ("<f8", 1)}
_COMPRESSED_BYTES = {b"CM ": (8, 1), b"CM2 ": (0, 2), b"CM3 ": (0, 1)}  # for a column, a value
_MAX_KEY = 65_536
_ENDS_NO_KEY = re.compile(rb"[\0- \xc0-\xff]")  # blanks, controls, and UTF-8's leading bytes
_TABLE_SUFFIXES = (".txt", ".tsv", ".csv", ".dat")
# What follows a vector's count of words if it had more: the size of a number, or a float vector.
_MORE_WORDS = (b"\4", b"\x08", b"FV ")
# A key and the blanks after it, up to and with the first byte of its object.
_KEY_BEFORE_OBJECT = re.compile(rb"\s*(\S+)(?:\s+.|\s)", re.DOTALL)

_Read = Callable[[int, int], bytes]  # from an offset within one object, and a size


def scan_ark(file: SourceFile, context: Context) -> FileScan:
    return scan_named_arrays(file, context, _warning_of_tables(file))


def scan_object(file: SourceFile, context: Context) -> FileScan:
    """Scans a file that holds one object without a key, as Kaldi's `.mat` and `.vec` files do."""
    if context.takes(file):
        dense = read_object(str(file.location), file.location)
        yield from scan_named_arrays(file, context, [("", dense)])


def _warning_of_tables(file: SourceFile) -> Iterator[tuple[str, Dense]]:
    """Yields an ark's arrays, with a warning if the file may be a plain table of integers."""
    may_be_table = file.name.lower().endswith(_TABLE_SUFFIXES)
    for key, dense in read_ark(file.location):
        if may_be_table and key.lstrip("-").isdigit():
            warn(
                f"{file.location} is read as a Kaldi ark, so the first number of each line becomes "
                "an id, not a value. If it is a plain table, save it as .npy.",
            )
        may_be_table = False
        yield key, dense


def read_ark(location: Location) -> Iterator[tuple[str, Dense]]:
    """Yields the key and the array of each entry in an ark."""
    with closing(open_source(location)) as source, open_bytes(source) as stream:
        verify_gzip(source)
        start = stream.peek(4096)
        if b"\r" in start and b"\n" not in start and b"\0" not in start:
            # Its lines end in a bare carriage return, which a binary stream does not split at.
            with files.open_text(location) as text:
                stream = io.BufferedReader(io.BytesIO(text.read().encode()))
        elif start.startswith(codecs.BOM_UTF8):
            stream.read(3)
        while key := _read_key(location, stream):
            yield key, _read_object(f"{location}: key {quoted(key)}", source, stream)


def read_object(origin: str, location: Location) -> Dense:
    """Describes the object that should be all that a file holds."""
    with borrow_plain(location) as source, open_bytes(source) as stream:
        verify_gzip(source)
        dense = _read_object(origin, source, stream)
        end, size = stream.tell(), stream.seek(0, io.SEEK_END)
        rest = leftover(origin, partial(_read_at, stream), end, size, "Kaldi object")
        return dense._replace(rest=rest)


class Ark:
    """Finds the objects and the keys at the offsets that an scp file gives for one ark.

    Nothing marks where a key starts: the bytes of `A1` may be that key, or the key `1` after a
    float that ends in the byte `A`. So a key is certain only if we know where the entry before it
    ends. Where the scp skips an entry, all the ark's headers may have to be read to find that.
    """

    def __init__(self, source: Source) -> None:
        verify_gzip(source)
        self.keys = IdSet()  # filled when a line's key is first in doubt
        self._starts = array("q")  # of each entry, and then the end of the last that was readable
        self._latest_end = 0

    def read(self, origin: str, source: Source, offset: int, id: str) -> tuple[Dense, str | None]:
        """Returns the object at an offset, and its key, or None if no entry's object starts there.

        Where the file has no keys, the key is taken to be `id`.
        """
        expected = id.encode(errors="surrogatepass") + b" "
        start = offset - len(expected)
        with open_bytes(source) as stream:
            before = _read_at(stream, max(start - 1, 0), min(offset, len(expected) + 1))
            dense = _read_object(origin, source, stream)
            is_entry = start in (0, self._latest_end) or _ENDS_NO_KEY.match(before)
            self._latest_end = stream.tell()
            if not offset or (is_entry and before.endswith(expected)):
                return dense, id
            if not self._starts:
                self._read_keys(source, stream)
            if offset >= self._starts[-1]:
                return dense, id
            start = self._starts[max(bisect_right(self._starts, offset) - 1, 0)]
            before = _read_at(stream, start, min(max(offset + 1 - start, 0), 2 * _MAX_KEY))
        match = _KEY_BEFORE_OBJECT.fullmatch(before)
        return dense, match and match[1].decode(errors="surrogateescape")

    def _read_keys(self, source: Source, stream: Any) -> None:
        has_mark = _read_at(stream, 0, 3) == codecs.BOM_UTF8
        self._starts.append(stream.seek(3 if has_mark else 0))
        with suppress(CorruptError, WrongKindError):
            while (key := _read_key(source.location, stream)) and not key.startswith("["):
                _read_object("", source, stream)
                self.keys.add(key)
                self._starts.append(stream.tell())


def _read_at(stream: Any, offset: int, size: int) -> bytes:
    stream.seek(offset)
    return bytes(stream.read(size))


def _read_key(location: Location, stream: Any) -> str:
    """Reads a key, and the blank after it unless that ends a line. Returns "" at the end."""
    key = bytearray()
    while byte := stream.read(1):
        if not byte.isspace():
            key += byte
        elif key:
            if byte in b"\r\n":
                stream.seek(-1, 1)
            return key.decode(errors="surrogateescape")
        if len(key) > _MAX_KEY or byte == b"\0":
            raise CorruptError(f"{location}: there is no key at byte {stream.tell() - len(key):,}.")
    if key:
        word = quoted(key.decode(errors="surrogateescape"))
        raise CorruptError(f"{location}: it ends inside the key {word}.")
    return ""


def _read_object(origin: str, source: Source, stream: Any) -> Dense:
    """Describes the object at the stream's position, and moves the stream past it."""
    if (head := stream.read(1)) != BINARY[:1]:
        return _read_text(origin, source, stream, head)

    def more(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise CorruptError(f"{origin}: the file ends inside its header.")
        return bytes(data)

    head += more(4)
    if head.endswith((b"CM2", b"CM3")):
        head += more(1)
    token = head.removeprefix(BINARY)
    if token in PLAIN_TYPES:
        name, rank = PLAIN_TYPES[token]
        words = struct.unpack("<" + "bi" * rank, more(5 * rank))
        shape = words[1::2] if set(words[::2]) == {4} else (-1,)
        dtype = np.dtype(name)
        size, decode = math.prod(shape) * dtype.itemsize, partial(_read_plain, dtype)
    elif token in _COMPRESSED_BYTES:
        head += more(16)
        shape, dtype = struct.unpack("<ii", head[-8:]), FLOAT32
        per_column, per_value = _COMPRESSED_BYTES[token]
        size = shape[1] * (per_column + per_value * shape[0])
        decode = partial(_read_compressed, head, size)
    elif token.startswith(b"\4"):
        shape, dtype = struct.unpack("<i", token[1:] + more(2)), INT32
        size, decode = 5 * shape[0], partial(_read_integers, origin)
    else:
        raise CorruptError(f"{origin}: {head[:5]!r} starts no Kaldi matrix, vector or alignment.")
    if min(shape) < 0:
        raise CorruptError(f"{origin}: its header is damaged.")

    start, data = stream.tell(), b""
    if _is_unpacked(stream):  # In pieces, since a damaged header may claim any size.
        pieces = range(0, min(size, 2**32), 2**24)
        data = b"".join(stream.read(min(size - at, 2**24)) for at in pieces)
    else:
        stream.seek(min(size, source.size - start), io.SEEK_CUR)
    if stream.tell() < start + size:
        raise CorruptError(f"{origin}: the file ends inside its values of shape {shape}.")
    # Posteriors, pairs and nested vectors start as an alignment does, but are longer.
    if dtype == INT32 and stream.peek(3).startswith(_MORE_WORDS):
        raise _not_flat(origin)
    read = _reader(origin, source, stream, start, data)
    return Dense(origin, shape, dtype, partial(decode, shape, read))


def _reader(origin: str, source: Source, stream: Any, start: int, data: bytes) -> _Read:
    """Returns a function that reads an object. That of a gzip file holds its `data` in memory."""
    if _is_unpacked(stream):
        return partial(_part_of, data)
    return partial(files.read_exactly, origin, source.location, base=start)


def _part_of(data: bytes, offset: int, size: int) -> bytes:
    return data[offset : offset + size]


def _is_unpacked(stream: Any) -> bool:
    """Returns whether offsets in the stream differ from offsets in the file."""
    return not isinstance(getattr(stream, "raw", None), Cursor)


def _read_plain(dtype: DType, shape: tuple[int, ...], read: _Read, box: Box) -> Array:
    return read_raw(read, 0, shape, dtype, box)


def _read_integers(origin: str, shape: tuple[int, ...], read: _Read, box: Box) -> Array:
    entries = read_raw(read, 0, shape, SIZED_INT32, box)
    if (entries["size"] != 4).any():
        raise CorruptError(f"{origin}: it is not a vector of 32-bit integers.")
    return np.array(entries["value"])


def _read_compressed(
    head: bytes, size: int, shape: tuple[int, ...], read: _Read, box: Box
) -> Array:
    if 0 in shape:
        return np.empty(shape, np.float32)[box]
    kaldi = require("kaldi_native_io", "kaldi")
    # Kaldi runs a file name that looks like a pipe, so it only ever gets a name of ours.
    with Draft(tempfile.gettempdir(), 0o600) as draft:
        draft.file.write(head + read(0, size))
        draft.file.flush()
        matrix = kaldi.FloatMatrix.read(draft.path)
        return np.array(matrix.numpy()[box])


# Kaldi's text form

_INTEGERS = re.compile(rb"[-+\d\s]*")
# Nine digits identify any float32.
_MORE_THAN_FLOAT32 = re.compile(rb"[1-9](?:\d{9}|(?=\d*\.)[\d.]{10})")
# A line's key, the blanks before its bracket, what that holds, and what follows.
_VECTOR = re.compile(rb"([^\s\[]*)([ \t]*)\[([^\]]*)\](.*)", re.DOTALL)
_LONG = re.compile(rb"[1-9]\d{7}")


def _not_flat(origin: str) -> WrongKindError:
    return WrongKindError(
        f"{origin}: this is Kaldi's form for posteriors, pairs or nested vectors, which are no "
        "arrays. Turn them into matrices or alignments first, as post-to-feats does."
    )


def _read_text(origin: str, source: Source, stream: Any, first: bytes) -> Dense:
    """Describes an object in text, which does not state its type. `first` is its first byte."""
    if not first:
        raise CorruptError(f"{origin}: the file ends before its values.")
    lines = [first if first == b"\n" else first + stream.readline()]
    while lines[0].lstrip().startswith(b"[") and b"]" not in lines[-1]:
        lines.append(stream.readline())
        if not lines[-1] or b"[" in lines[-1]:
            raise CorruptError(f"{origin}: its '[' is never closed.")
    text = b"".join(lines)
    if b";" in text or text.count(b"[") > 1:
        raise _not_flat(origin)
    rows, dtype = _rows(text), FLOAT32
    if len(lines) > 1:
        shape: tuple[int, ...] = len(rows), len(rows[0].split()) if rows else 0
    else:
        shape = (len(b"".join(rows).split()),)
        if (of_integers := ask_once(_type_of_vectors, source) if b"[" in text else INT32) is None:
            raise _not_flat(origin)
        dtype = of_integers if _INTEGERS.fullmatch(b"".join(rows)) else FLOAT32
    read = _reader(origin, source, stream, stream.tell() - len(text), text)
    parse = partial(_parse_text, origin, shape, dtype, partial(read, 0, len(text)))
    return Dense(origin, shape, dtype, parse)


def _parse_text(
    origin: str, shape: tuple[int, ...], dtype: DType, read: Callable[[], bytes], box: Box
) -> Array:
    rows = [row.split() for row in _rows(read())]
    if any(len(row) != shape[-1] for row in rows):
        raise CorruptError(f"{origin}: its rows differ in length.")
    words = list(chain.from_iterable(rows))
    number: Any = int if dtype == INT32 else float
    try:
        exact = np.fromiter(map(number, words), number, len(words))
    except (ValueError, OverflowError) as error:
        raise CorruptError(f"{origin}: a value is not a number: {error}.") from None
    with np.errstate(over="ignore"):
        values = exact.astype(dtype)
    if (values != exact if dtype == INT32 else np.isinf(values) != np.isinf(exact)).any():
        raise CorruptError(f"{origin}: a value does not fit in 32 bits.")
    if dtype == FLOAT32 and (word := _first_rounded(np.array(words, "S"), exact, values)):
        warn(
            f"{origin}: Kaldi's text is read as float32, which cannot hold {word.decode()} "
            "exactly. To keep such values, write the ark in binary."
        )
    return values.reshape(shape)[box]


def _rows(text: bytes) -> list[bytes]:
    inner = text.strip().removeprefix(b"[").removesuffix(b"]")
    return [row for row in inner.splitlines() if row.strip()]


def _first_rounded(words: Array, exact: Array, values: Array) -> bytes | None:
    """Returns a number that cannot be a printed float32: too large, too small or too precise."""
    size = np.abs(exact)
    for word in words[size > 2**24].tolist():
        if _INTEGERS.fullmatch(word) and float(word) != float(np.float32(word)):
            return bytes(word)
    for word in words[(values == 0) & (exact != 0)].tolist():
        return bytes(word)
    is_long = np.char.str_len(words) > 10
    if not _MORE_THAN_FLOAT32.search(b" ".join(words[is_long].tolist())):
        return None
    with np.errstate(invalid="ignore"):
        doubtful = words[is_long & (np.abs(values - exact) > 1e-9 * size)].tolist()
    return next(filter(_MORE_THAN_FLOAT32.search, doubtful), None)


def _type_of_vectors(source: Source) -> DType | None:
    """Returns one dtype for all the `[ 1 2 ]` in a file, or None if they are posteriors.

    Kaldi prints a whole float as it does an integer, but with at most seven digits, and it puts one
    more blank before a float vector's bracket.
    """
    has_fraction = has_long = has_float_blank = False
    with closing(open_source(source.location)) as own, open_bytes(own) as stream:
        for line in chain.from_iterable(map(bytes.splitlines, stream)):
            if b"\0" in line:
                break
            if match := _VECTOR.match(line):
                key, blanks, inner, rest = match.groups()
                if b"[" in rest:
                    return None
                has_float_blank |= len(blanks) > bool(key)
                if not _INTEGERS.fullmatch(inner):
                    if has_float_blank:
                        return FLOAT32
                    has_fraction = True
                elif not has_long:
                    has_long = bool(_LONG.search(inner))
    if has_long or not (has_fraction or has_float_blank):
        return INT32
    if not has_fraction:
        # The message names no file, so that it shows only once for a corpus of such files.
        warn(
            "some text vectors hold only whole numbers, but are spaced as Kaldi's float vectors "
            "are, so they become float32. No value changes. For integers, drop the brackets."
        )
    return FLOAT32
