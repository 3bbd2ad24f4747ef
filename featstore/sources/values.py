"""Makes groups from the values that a source file holds.

A format describes each value by a function that fetches it. It yields an `Item` for each array or
sample, which `in_groups` joins with its neighbours, or a group for each block of a table's rows.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout, slice_of_array
from featstore.errors import FeatstoreError, UsageError, placed
from featstore.format.fields import PLAIN, PLAIN_FIELDS, FieldKind, Fields, make_fields
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, Strings, as_row_ids, chosen_strings, texts_of
from featstore.format.text import encode_attrs, encode_id
from featstore.groups import PIECE_BYTES, Column, Cutting, Group, LeftOut, Scan
from featstore.lazy import cached_property
from featstore.runs import PAGE_BYTES
from featstore.sources.files import failure
from featstore.storage.changes import FileVersion

Attrs = Mapping[str, Any] | None
# Returns the frames from a start to a stop, or all of them for two Nones. It must pickle.
Fetch = Callable[[int | None, int | None], Slice]

_GROUP_ITEMS = 256
_GUESSED_BYTES = PIECE_BYTES // 16  # for a value whose size shows only when it is read
_ATTRS_WEIGHT = PIECE_BYTES // PAGE_BYTES  # Attributes are copied many times on their way.


class Value(NamedTuple):
    """An array in a source file, which has not been read yet."""

    fetch: Fetch
    layout: Layout | None = None  # None if only reading it would tell
    key: str | None = None  # by which a `Reader` finds it in its file
    time_axis: int | None = None  # to store it with, if `fetch` cannot slice that axis


# A field of a sample: an array that is still in its file, or a value that has been read.
FieldValue = Value | Array | bytes | str


@dataclass(frozen=True, eq=False)
class ValueColumn(Column):
    """A column of values that are read one by one."""

    values: Sequence[Value]

    def __len__(self) -> int:
        return len(self.values)

    def layout(self, item: int) -> Layout | None:
        return self.values[item].layout

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        return self.values[item].fetch(start, stop)

    def select(self, items: Array) -> Column:
        return replace(self, values=[self.values[item] for item in items.tolist()])

    def key(self, item: int) -> str | None:
        return self.values[item].key

    def cutting(self, item: int) -> Cutting:
        return Cutting(self.values[item].time_axis)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles each part of the values as one tuple, which is faster than named tuples."""
        return _from_parts, (type(self), *zip(*self.values, strict=True))


def _from_parts(kind: type[ValueColumn], *parts: tuple[Any, ...]) -> ValueColumn:
    return kind(list(map(Value._make, zip(*parts, strict=True))))


class Item(NamedTuple):
    """One array or sample in a source file. `in_groups` checks its id and its attributes."""

    id: str
    origin: str
    fields: Fields
    values: Mapping[str, Value]  # by the name of the field
    attrs: Attrs = None
    least_bytes: int = 0  # that reading it takes, in case its layouts understate that
    versions: tuple[FileVersion, ...] = ()


# What a format yields: a `Scan` whose single items have not been joined into groups yet.
FileScan = Iterator[Item | Group | LeftOut]


def array_item(id: str, origin: str, value: Value, attrs: Attrs = None) -> Item:
    return Item(id, origin, PLAIN_FIELDS, {PLAIN.name: value}, attrs)


def sample_item(id: str, origin: str, values: Mapping[str, FieldValue], attrs: Attrs) -> Item:
    try:
        fields = make_fields({name: kind_of_value(value) for name, value in values.items()})
    except UsageError as error:
        advice = "Leave it out, by choosing the others with --datasets."
        raise placed(error, origin, advice) from None
    unread = {name: _as_value(origin, value) for name, value in values.items()}
    return Item(id, origin, fields, unread, attrs)


def kind_of_value(value: FieldValue) -> FieldKind:
    if isinstance(value, str):
        return FieldKind.TEXT
    if isinstance(value, bytes):
        return FieldKind.BYTES
    return FieldKind.ARRAY if isinstance(value, Value) or value.ndim else FieldKind.NUMBER


def row_groups(
    origin: str,
    numbers: Array,
    ids: Sequence[str] | range,
    fields: Fields,
    columns: Mapping[str, Column],
    attrs: bytes | Strings = b"",
    skipped: Container[int] = (),
) -> Scan:
    """Yields a block of a table's rows, as one group unless some ids are invalid or repeated.

    `origin` names the table, `numbers` are the rows' numbers in it, and `skipped` has the positions
    of rows that have failed already. A repeated id starts a new group, so that `Group.describe` can
    name both of its rows.
    """
    with suppress(UsageError):
        valid = as_row_ids(ids)
        if not skipped and (isinstance(ids, range) or len(set(ids)) == len(ids)):
            yield Group(valid, fields, columns, attrs, describe=_RowOrigins(origin, valid, numbers))
            return

    def group_of(positions: Mapping[str, int]) -> Group:
        items, own_ids = np.array(list(positions.values())), as_row_ids(positions)
        own_columns = {name: column.select(items) for name, column in columns.items()}
        own_attrs = attrs if isinstance(attrs, bytes) else chosen_strings(attrs, items)
        describe = _RowOrigins(origin, own_ids, numbers[items])
        return Group(own_ids, fields, own_columns, own_attrs, describe=describe)

    positions: dict[str, int] = {}
    for position, id in enumerate(map(str, ids)):
        if position in skipped:
            continue
        try:
            encode_id(id)
        except UsageError as error:
            yield failure(f"{origin}, row {numbers[position]}", error, id)
            continue
        if id in positions:
            yield group_of(positions)
            positions = {}
        positions[id] = position
    if positions:
        yield group_of(positions)


def in_groups(scan: Iterable[Item | Group | LeftOut], local_items: int = _GROUP_ITEMS) -> Scan:
    """Joins neighbouring items that have the same fields into groups of a bounded size.

    Local files may get fewer items in a group, since it takes no request to check their versions.
    An item whose id or attributes are invalid is a failure.
    """
    run: dict[bytes, tuple[Item, bytes]] = {}  # each item and its JSON, by encoded id
    fields, total = PLAIN_FIELDS, 0
    for found in scan:
        if not isinstance(found, Item):
            if run and isinstance(found, Group):
                yield _joined(run)
                run, total = {}, 0
            yield found
            continue
        try:
            id, attrs = encode_id(found.id), encode_attrs(found.attrs or None)
        except UsageError as error:
            yield failure(found.origin, error, found.id)
            continue
        size = _ATTRS_WEIGHT * len(attrs)
        for value in found.values.values():
            size += value.layout.nbytes if value.layout else _GUESSED_BYTES
        size = max(size, found.least_bytes)
        is_full = len(run) == _GROUP_ITEMS or total + size > PIECE_BYTES
        if len(run) == local_items:
            is_full |= all(version.location.is_local for version in found.versions)
        if run and (is_full or id in run or found.fields != fields):
            yield _joined(run)
            run, total = {}, 0
        run[id], fields, total = (found, attrs), found.fields, total + size
    if run:
        yield _joined(run)


def with_versions(scan: FileScan, *versions: FileVersion) -> FileScan:
    """Notes that the values of a scan are right only while these files are unchanged."""
    for found in scan:
        if versions and isinstance(found, Item):
            found = Item(*found[:-1], found.versions + versions)
        elif versions and isinstance(found, Group):
            found = replace(found, versions=found.versions + versions)
        yield found


def with_prefix(scan: FileScan, prefix: str) -> FileScan:
    """Puts a prefix before every id."""
    for found in scan:
        if not isinstance(found, Group):
            yield found._replace(id=prefix + found.id) if found.id else found
            continue
        try:
            yield found.renamed(prefix.__add__)
        except UsageError as error:  # This fails the file, where a `UsageError` would end the job.
            raise FeatstoreError(f"{prefix}: {error}") from None


def _joined(run: Mapping[bytes, tuple[Item, bytes]]) -> Group:
    items, attrs = zip(*run.values(), strict=True)
    versions = [item.versions for item in items]
    distinct = dict.fromkeys(versions)
    return Group(
        Strings.of(list(run)),
        items[0].fields,
        {name: ValueColumn([item.values[name] for item in items]) for name in items[0].values},
        attrs[0] if len(set(attrs)) == 1 else Strings.of(attrs),
        describe={item.id: item.origin for item in items}.__getitem__,
        versions=tuple(dict.fromkeys(chain(*distinct))),
        item_versions=versions if len(distinct) > 1 else (),
    )


def _as_value(origin: str, value: FieldValue) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(value, str):
        value = value.encode()
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    return Value(partial(slice_of_array, origin, array), plain_layout(array.shape, array.dtype))


@dataclass(eq=False)
class _RowOrigins:
    """A `Group.describe` for rows. It makes no object for each row until it is called."""

    table: str
    ids: RowIds
    numbers: Array

    def __call__(self, id: str) -> str:
        return f"{self.table}, row {self._numbers_by_id[id]}"

    @cached_property
    def _numbers_by_id(self) -> dict[str, int]:
        return dict(zip(texts_of(self.ids), self.numbers.tolist(), strict=True))
