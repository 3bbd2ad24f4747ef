"""What a source offers for conversion."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout as plain_layout
from featstore.columns import slice_of_array as slice_of_array
from featstore.errors import FeatstoreError
from featstore.format.fields import Fields
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, Strings, chosen_ids, chosen_strings, id_at, texts_of
from featstore.format.text import decode_attrs, encode_attrs
from featstore.groups import LeftOut as LeftOut
from featstore.storage.changes import FileVersion

# Gives frames `start` to `stop`, or all for two Nones. It is pickled for a worker.
Fetch = Callable[[int | None, int | None], Slice]
Attrs = Mapping[str, Any] | None


class SourceItem(NamedTuple):
    id: str
    origin: str  # where it is, for messages
    fetch: Fetch
    shape: tuple[int, ...] | None = None  # None where only reading it would tell
    dtype: np.dtype[Any] | None = None
    attrs: Mapping[str, Any] | None = None
    time_axis: int | None = None  # None for the one that `fetch` has
    chunk_frames: int | None = None  # for lilcom, if it is encoded anew
    frame_shape: tuple[int, ...] | None = None  # for an array of a store
    versions: tuple[FileVersion, ...] = ()  # It is right only while these files are as they were.

    @property
    def nbytes(self) -> int | None:
        if self.shape is None or self.dtype is None:
            return None
        return math.prod(self.shape) * self.dtype.itemsize


class SourceSample(NamedTuple):
    """A field is an item of its own, or its value: a 0-d array, or the bytes of text or bytes.

    Long text or bytes may be an item too, a run of uint8. Only the sample's id, attributes and
    versions count, not those of its items.
    """

    id: str
    origin: str
    fields: Fields
    values: Mapping[str, SourceItem | Array | bytes]
    attrs: Mapping[str, Any] | None = None
    versions: tuple[FileVersion, ...] = ()

    def items(self) -> dict[str, SourceItem]:
        """The fields that have yet to be fetched."""
        return {name: one for name, one in self.values.items() if isinstance(one, SourceItem)}

    def arrays(self) -> dict[str, SourceItem]:
        items = self.items()
        return {field.name: items[field.name] for field in self.fields if field.is_array}


Convertible = SourceItem | SourceSample


class RowTable(Protocol):
    """Where rows of one form lie. It is pickled for a worker."""

    @property
    def fields(self) -> Fields: ...
    @property
    def layouts(self) -> tuple[Layout, ...]:
        """Of one row, by slot."""

    @property
    def time_axis(self) -> int | None: ...
    def origin(self, id: str, number: int) -> str: ...
    def item(self, id: str, number: int, attrs: Attrs) -> Convertible: ...


@dataclass(frozen=True, eq=False)
class SourceRows:
    """A block of a table's rows, with no object for each. Every id in it is a valid one."""

    table: RowTable
    ids: RowIds
    numbers: Array  # within the table, ascending
    attrs: dict[str, Any] | bytes | Strings = b""  # of all rows, or packed for all or for each
    versions: tuple[FileVersion, ...] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def id(self) -> str:
        """The first row's."""
        return id_at(self.ids, 0)

    @property
    def origin(self) -> str:
        return self.origin_of(0)

    def origin_of(self, row: int) -> str:
        return self.table.origin(id_at(self.ids, row), int(self.numbers[row]))

    def packed_attrs(self) -> bytes | Strings:
        return encode_attrs(self.attrs) if isinstance(self.attrs, dict) else self.attrs

    def where(self, mask: Array | Sequence[bool]) -> "SourceRows":
        rows, attrs = np.flatnonzero(mask), self.attrs
        if len(rows) == len(self):
            return self
        attrs = chosen_strings(attrs, rows) if isinstance(attrs, Strings) else attrs
        return replace(
            self, ids=chosen_ids(self.ids, rows), numbers=self.numbers[rows], attrs=attrs
        )

    def halves(self) -> tuple["SourceRows", "SourceRows"]:
        is_first = np.arange(len(self)) < len(self) // 2
        return self.where(is_first), self.where(~is_first)

    def each(self) -> Iterator[Convertible | LeftOut]:
        """For what cannot take them together."""
        own = self.attrs.each() if isinstance(self.attrs, Strings) else [self.attrs] * len(self)
        for id, number, attrs in zip(texts_of(self.ids), self.numbers.tolist(), own, strict=True):
            try:
                unpacked = decode_attrs(attrs) if isinstance(attrs, bytes) else attrs
                yield self.table.item(id, number, unpacked)._replace(versions=self.versions)
            except FeatstoreError as error:
                yield LeftOut(id, str(error), is_failure=True)


Listed = Convertible | SourceRows
Found = Iterator[SourceItem | SourceRows | LeftOut]
One = TypeVar("One", bound=Listed | LeftOut)


def depending_on(found: Iterable[One], *versions: FileVersion) -> Iterator[One]:
    item: Any
    for item in found:
        if isinstance(item, SourceItem):
            # `_replace` takes three times as long, and an item may be one short row.
            item = SourceItem(*item[:-1], item.versions + versions)
        elif isinstance(item, SourceRows):
            item = replace(item, versions=item.versions + versions)
        elif isinstance(item, SourceSample):
            item = item._replace(versions=item.versions + versions)
        yield item


RAW_FLOATS = "raw bytes that do not name their type, as bfloat16 and float8 are saved"
_VIEW_THEM = (
    "View the bytes as their dtype, as in array.view(ml_dtypes.bfloat16), and store that with "
    "featstore.Writer"
)


def raw_floats(place: str, advice: str = _VIEW_THEM) -> LeftOut:
    return LeftOut(place, RAW_FLOATS, advice=advice)


def may_be_raw_floats(dtype: np.dtype[Any]) -> bool:
    """NumPy and h5py keep only the size of such a value, so its meaning would be a guess."""
    return dtype.kind == "V" and not dtype.names and dtype.itemsize in (1, 2)
