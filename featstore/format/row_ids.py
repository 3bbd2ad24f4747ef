"""The ids of many rows, held without a Python object each: a range, or strings joined together."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import CorruptError, UnsupportedError, UsageError, placed
from featstore.format import zstd
from featstore.format.layout import Array
from featstore.format.limits import MAX_DESCRIPTOR_BYTES, MAX_ID_BYTES, MAX_ROW_NUMBER
from featstore.format.text import decode_id, encode_id

_NUMBER = re.compile(rb"0|[1-9][0-9]{0,17}")
_NUMBERED, _LISTED = b"\0", b"\1"
_BASE, _MIXER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class Strings(NamedTuple):
    """Many byte strings, joined into one."""

    data: bytes
    bounds: Array  # int64: the offset of each string, then the end of the last

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> "Strings":
        return cls.sized(b"".join(strings), np.fromiter(map(len, strings), np.int64, len(strings)))

    @classmethod
    def sized(cls, data: bytes, sizes: Array) -> "Strings":
        bounds = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=bounds[1:])
        return cls(data, bounds)

    @property
    def sizes(self) -> Array:
        return self.bounds[1:] - self.bounds[:-1]

    def part(self, start: int, stop: int) -> "Strings":
        bounds = self.bounds[start : stop + 1]
        return Strings(self.data[bounds[0] : bounds[-1]], bounds - bounds[0])

    def each(self) -> list[bytes]:
        data = self.data
        return [data[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def texts(self) -> list[str]:
        """Returns the strings decoded as ids."""
        if not self.data.isascii():
            return list(map(decode_id, self.each()))
        text = self.data.decode()
        return [text[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def hashes(self) -> Array:
        """Returns a uint64 hash of each string. No string may be empty.

        Unlike `hash_id`, this needs no Python call for each string.
        """
        sizes = self.sizes
        sums = self.weighted_sums(np.cumprod(np.full(sizes.max(initial=0), _BASE)))
        sums += sizes.astype(np.uint64)
        mixed: Array = (sums ^ (sums >> np.uint64(32))) * _MIXER
        return mixed

    def weighted_sums(self, weights: Array) -> Array:
        """Returns each string's sum of bytes times uint64 weights, as many as the longest has."""
        starts, sizes = self.bounds[:-1], self.sizes
        if not len(sizes):
            return np.empty(0, np.uint64)
        data = np.frombuffer(self.data, np.uint8)
        if len(data) == len(weights) * len(sizes):
            sums: Array = data.reshape(len(sizes), -1) @ weights
            return sums
        terms = weights[np.arange(len(data)) - np.repeat(starts, sizes)]
        return np.add.reduceat(np.multiply(terms, data, out=terms), starts)

    def numbers(self) -> Array:
        """Returns the number that each string spells in plain decimal, or -1. None may be empty."""
        digits = np.frombuffer(self.data, np.uint8) - np.uint8(ord("0"))
        starts, stops = self.bounds[:-1], self.bounds[1:]
        numbers = np.full(len(starts), -1, np.int64)
        likely = np.flatnonzero((digits[starts] < 10) & (digits[stops - 1] < 10))
        texts = map(
            self.data.__getitem__, map(slice, starts[likely].tolist(), stops[likely].tolist())
        )
        numbers[likely] = [int(text) if _NUMBER.fullmatch(text) else -1 for text in texts]
        return numbers


RowIds = range | Strings


def as_row_ids(ids: Iterable[Any]) -> RowIds:
    """Checks and converts a caller's ids. The error for a bad id names its row."""
    if isinstance(ids, range):
        if ids.step == 1 and 0 <= ids.start <= ids.stop <= MAX_ROW_NUMBER + 1:
            return ids
        ids = map(str, ids)
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise UnsupportedError(f"ids is a list of text, or a range, not {type(ids).__name__}.")
    listed: Any = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    try:
        strings = Strings.of(list(map(str.encode, listed)))
        if not listed or 1 <= strings.sizes.min() <= strings.sizes.max() <= MAX_ID_BYTES:
            return strings
    except (TypeError, UnicodeEncodeError):
        pass
    for row, id in enumerate(listed):
        try:
            encode_id(id)
        except UsageError as error:
            raise placed(error, f"row {row:,}") from None
    raise AssertionError("unreachable: one of the ids is invalid")


def count_of(ids: RowIds) -> int:
    return len(ids) if isinstance(ids, range) else len(ids.bounds) - 1


def part_of(ids: RowIds, start: int, stop: int) -> RowIds:
    return ids[start:stop] if isinstance(ids, range) else ids.part(start, stop)


def texts_of(ids: RowIds) -> list[str]:
    return list(map(str, ids)) if isinstance(ids, range) else ids.texts()


def id_at(ids: RowIds, row: int) -> str:
    return texts_of(part_of(ids, row, row + 1))[0]


def pack_row_ids(ids: RowIds) -> bytes:
    if isinstance(ids, range):
        return _NUMBERED + ids.start.to_bytes(8, "little")
    return _LISTED + pack_strings(ids)


def parse_row_ids(data: bytes, rows: int) -> RowIds:
    if data[:1] == _LISTED:
        ids = parse_strings(data[1:], rows)
        if 1 <= ids.sizes.min() <= ids.sizes.max() <= MAX_ID_BYTES:
            if not ids.data.isascii():
                ids.texts()  # This raises if an id is not UTF-8.
            return ids
    elif data[:1] == _NUMBERED and len(data) == 9:
        first = int.from_bytes(data[1:], "little")
        if first + rows <= MAX_ROW_NUMBER + 1:
            return range(first, first + rows)
    raise CorruptError("its ids are malformed.")


def pack_strings(strings: Strings) -> bytes:
    return zstd.compress(to_planes(strings.sizes) + strings.data)


def parse_strings(frame: bytes, count: int) -> Strings:
    content = zstd.decompress(frame, 4 * count, MAX_DESCRIPTOR_BYTES)
    strings = Strings.sized(content[4 * count :], from_planes(content[: 4 * count]))
    if strings.bounds[-1] != len(strings.data):
        raise CorruptError("a list of text contradicts itself.")
    return strings


def to_planes(sizes: Array) -> bytes:
    """Returns uint32 sizes as byte planes, which compress well since high bytes seldom differ."""
    return sizes.astype("<u4").reshape(-1, 1).view(np.uint8).T.tobytes()


def from_planes(planes: bytes) -> Array:
    words = np.frombuffer(planes, np.uint8).reshape(4, -1).T.copy()
    return words.view("<u4").reshape(-1).astype(np.int64)


def gathered(data: bytes, starts: Array, sizes: Array) -> Strings:
    """Returns the pieces of `data` with these starts and sizes."""
    spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return Strings.sized(b"".join([data[start:stop] for start, stop in spans]), sizes)


def chosen_strings(strings: Strings, rows: Array) -> Strings:
    """Returns the strings at `rows`, which are ascending positions."""
    if is_run(rows):
        return strings.part(int(rows[0]), int(rows[-1]) + 1)
    return gathered(strings.data, strings.bounds[rows], strings.sizes[rows])


def chosen_ids(ids: RowIds, rows: Array) -> RowIds:
    """Returns the ids at `rows`, which are ascending positions."""
    if is_run(rows):
        return part_of(ids, int(rows[0]), int(rows[-1]) + 1)
    if isinstance(ids, range):
        return decimal_strings((ids.start + rows).tolist())
    return chosen_strings(ids, rows)


def decimal_strings(numbers: Sequence[int]) -> Strings:
    """Returns the numbers as decimal strings."""
    return Strings.of(list(map(b"%d".__mod__, numbers)))


def joined(parts: Sequence[Strings]) -> Strings:
    sizes = np.concatenate([part.sizes for part in parts])
    return Strings.sized(b"".join(part.data for part in parts), sizes)


def is_run(rows: Array) -> bool:
    """Whether ascending positions are consecutive, and there is at least one."""
    return bool(len(rows) and rows[-1] - rows[0] == len(rows) - 1)
