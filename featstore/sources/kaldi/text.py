"""The values of Kaldi's text form, which does not say what type they have."""

import re
import warnings
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np

from featstore.errors import CorruptError, FeatstoreWarning, WrongKindError
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Array
from featstore.sources.handles import ask_once
from featstore.sources.text import open_bytes
from featstore.storage.access import open_source
from featstore.storage.source import Source

INT32 = np.dtype("<i4")
_INTEGERS = re.compile(rb"[-+\d\s]*")
_MORE_THAN_FLOAT32 = re.compile(
    rb"[1-9](?:\d{9}|(?=\d*\.)[\d.]{10})"
)  # Nine digits tell any float32.
# A line's key, the blanks before its bracket, what that holds, and what follows.
_VECTOR = re.compile(rb"([^\s\[]*)([ \t]*)\[([^\]]*)\](.*)", re.DOTALL)
_LONG = re.compile(rb"[1-9]\d{7}")


def not_flat(place: str) -> WrongKindError:
    return WrongKindError(
        f"{place}: this is Kaldi's form for posteriors, pairs or nested vectors, which are no "
        "arrays. Turn them into matrices or alignments first, as post-to-feats does."
    )


def describe(
    place: str, source: Source, text: bytes, is_matrix: bool
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Returns the shape and dtype of one object in text, which does not state its type."""
    if b";" in text or text.count(b"[") > 1:
        raise not_flat(place)
    rows = _rows(text)
    if is_matrix:
        return (len(rows), len(rows[0].split()) if rows else 0), FLOAT32
    shape = (len(b"".join(rows).split()),)
    if b"[" not in text:
        return shape, INT32 if _INTEGERS.fullmatch(text) else FLOAT32
    if (dtype := ask_once(_type_of_vectors, source)) is None:
        raise not_flat(place)
    return shape, dtype if _INTEGERS.fullmatch(b"".join(rows)) else FLOAT32


def parse(place: str, text: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    rows = [row.split() for row in _rows(text)]
    if any(len(row) != shape[-1] for row in rows):
        raise CorruptError(f"{place}: its rows differ in length.")
    words = list(chain.from_iterable(rows))
    number: Any = int if dtype == INT32 else float
    try:
        exact = np.fromiter(map(number, words), number, len(words))
    except (ValueError, OverflowError) as error:
        raise CorruptError(f"{place}: a value is not a number: {error}.") from None
    with np.errstate(over="ignore"):
        values = exact.astype(dtype)
    if (values != exact if dtype == INT32 else np.isinf(values) != np.isinf(exact)).any():
        raise CorruptError(f"{place}: a value does not fit in 32 bits.")
    if dtype == FLOAT32 and (word := _first_rounded(np.array(words, "S"), exact, values)):
        warnings.warn(
            f"{place}: Kaldi's text is read as float32, which cannot hold {word.decode()} exactly. "
            "To keep such values, write the ark in binary.",
            FeatstoreWarning,
            stacklevel=2,
        )
    return values.reshape(shape)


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


def _type_of_vectors(source: Source) -> np.dtype[Any] | None:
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
        warnings.warn(
            "some text vectors hold only whole numbers, but are spaced as Kaldi's float vectors "
            "are, so they become float32. No value changes. For integers, drop the brackets.",
            FeatstoreWarning,
            stacklevel=2,
        )
    return FLOAT32
