"""Makes groups from the values that a source file holds.

A format describes each value by a function that fetches it. It yields a group for each array or
sample, which `join_neighbours` merges, or for each block of a table's rows.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout, slice_of_array
from featstore.errors import FeatstoreError, UsageError, placed, quoted
from featstore.format.fields import PLAIN, PLAIN_FIELDS, FieldKind, Fields, make_fields
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, Strings, as_row_ids, chosen_strings, texts_of
from featstore.format.text import encode_attrs, encode_id
from featstore.groups import PIECE_BYTES, Column, Cutting, Group, LeftOut, Scan
from featstore.lazy import cached_property
from featstore.storage.changes import FileVersion

# Returns frames `start` to `stop`, or all of them for two Nones. It is pickled for a worker.
Fetch = Callable[[int | None, int | None], Slice]
Attrs = Mapping[str, Any] | None

_GROUP_ITEMS = 256
_GUESSED_BYTES = PIECE_BYTES // 16  # for a value whose size shows only when it is read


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


def array_group(
    id: str, origin: str, value: Value, attrs: Attrs = None, versions: tuple[FileVersion, ...] = ()
) -> Group | LeftOut:
    """Returns a group of one plain array, or a failure if its id or attributes are invalid."""
    return _group_of_one(id, origin, PLAIN_FIELDS, {PLAIN.name: value}, attrs, versions)


def sample_group(
    id: str,
    origin: str,
    values: Mapping[str, FieldValue],
    attrs: Attrs = None,
    versions: tuple[FileVersion, ...] = (),
) -> Group | LeftOut:
    """Returns a group of one sample, or a failure if its id or attributes are invalid."""
    try:
        fields = make_fields({name: kind_of_value(value) for name, value in values.items()})
    except UsageError as error:
        advice = "Leave it out, by choosing the others with --datasets."
        raise placed(error, origin, advice) from None
    unread = {name: _as_value(origin, value) for name, value in values.items()}
    return _group_of_one(id, origin, fields, unread, attrs, versions)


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
) -> Scan:
    """Yields a block of a table's rows, as one group unless some ids are invalid or repeated.

    `origin` names the table, and `numbers` are the rows' numbers in it. A repeated id starts a new
    group, so that `Group.describe` can name both of its rows.
    """
    with suppress(UsageError):
        valid = as_row_ids(ids)
        if isinstance(ids, range) or len(set(ids)) == len(ids):
            yield Group(valid, fields, columns, attrs, describe=_RowOrigins(origin, valid, numbers))
            return

    def group_of(positions: Mapping[str, int]) -> Group:
        items, own_ids = np.array(list(positions.values())), as_row_ids(positions)
        return Group(
            own_ids,
            fields,
            {name: column.select(items) for name, column in columns.items()},
            attrs if isinstance(attrs, bytes) else chosen_strings(attrs, items),
            describe=_RowOrigins(origin, own_ids, numbers[items]),
        )

    positions: dict[str, int] = {}
    for position, id in enumerate(map(str, ids)):
        if error := _id_error(id):
            yield _invalid(id, f"{origin}, row {numbers[position]}", error)
            continue
        if id in positions:
            yield group_of(positions)
            positions = {}
        positions[id] = position
    if positions:
        yield group_of(positions)


def join_neighbours(scan: Iterable[Group | LeftOut]) -> Scan:
    """Merges neighbouring groups of one item that have the same fields, up to a bounded size.

    If the scan raises an error, the items that came before the error are still yielded.
    """
    run = _Run()
    try:
        for found in scan:
            if isinstance(found, LeftOut):
                yield found
            elif not _is_single(found):
                yield from run.take()
                yield found
            else:
                yield from run.add(found)
    except FeatstoreError:
        yield from run.take()
        raise
    yield from run.take()


def with_versions(scan: Iterable[Group | LeftOut], *versions: FileVersion) -> Scan:
    """Notes in each group that its values are right only while these files are unchanged."""
    for found in scan:
        if isinstance(found, Group) and versions:
            found = replace(found, versions=found.versions + versions)
        yield found


def with_prefix(scan: Iterable[Group | LeftOut], prefix: str) -> Scan:
    """Puts a prefix before every id. An item whose id becomes invalid is a failure."""
    for found in scan:
        if isinstance(found, LeftOut):
            yield found
            continue
        ids = texts_of(found.ids)
        errors = [_id_error(prefix + id) for id in ids]
        for id, error in zip(ids, errors, strict=True):
            if error:
                yield _invalid(prefix + id, found.describe(id), error)
        if valid := found.select([error is None for error in errors]):
            yield valid.renamed(prefix.__add__)


def _group_of_one(
    id: str,
    origin: str,
    fields: Fields,
    values: Mapping[str, Value],
    attrs: Attrs,
    versions: tuple[FileVersion, ...],
) -> Group | LeftOut:
    try:
        encoded_id, encoded_attrs = encode_id(id), encode_attrs(attrs)
    except UsageError as error:
        return _invalid(id, origin, error)
    ids = Strings(encoded_id, np.array((0, len(encoded_id)), np.int64))
    columns = {name: ValueColumn([value]) for name, value in values.items()}
    return Group(ids, fields, columns, encoded_attrs, "", _Origins({id: origin}), versions)


def _as_value(origin: str, value: FieldValue) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(value, str):
        value = value.encode()
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    return Value(partial(slice_of_array, origin, array), plain_layout(array.shape, array.dtype))


def _invalid(id: str, origin: str, error: UsageError) -> LeftOut:
    return LeftOut(id or origin, f"{origin}: {error}", is_failure=True)


def _id_error(id: str) -> UsageError | None:
    try:
        encode_id(id)
    except UsageError as error:
        return error
    return None


@dataclass(frozen=True, eq=False)
class _Origins:
    """A `Group.describe` for items that each have their own origin."""

    by_id: Mapping[str, str]

    def __call__(self, id: str) -> str:
        return self.by_id.get(id) or quoted(id)


@dataclass(eq=False)
class _RowOrigins:
    """A `Group.describe` for rows. It makes no object for each row until it is called."""

    table: str
    ids: RowIds
    numbers: Array

    def __call__(self, id: str) -> str:
        if id not in self._numbers_by_id:
            return f"{self.table}: {quoted(id)}"
        return f"{self.table}, row {self._numbers_by_id[id]}"

    @cached_property
    def _numbers_by_id(self) -> dict[str, int]:
        return dict(zip(texts_of(self.ids), self.numbers.tolist(), strict=True))


def _is_single(group: Group) -> bool:
    """Returns whether it is a group of one, as `array_group` and `sample_group` make."""
    return isinstance(group.describe, _Origins) and len(group.describe.by_id) == len(group) == 1


class _Run:
    """Groups of one item that are waiting to be merged."""

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._origins: dict[str, str] = {}
        self._bytes = 0

    def add(self, group: Any) -> list[Group]:
        """Adds a group. Returns the earlier ones, merged, if it cannot join them."""
        ((id, origin),) = group.describe.by_id.items()
        layouts = [column.layout(0) for column in group.columns.values()]
        size = sum(_GUESSED_BYTES if layout is None else layout.nbytes for layout in layouts)
        size += len(group.encoded_attrs)
        finished = [] if self._has_room_for(group, id, size) else self.take()
        self._groups.append(group)
        self._origins[id] = origin
        self._bytes += size
        return finished

    def take(self) -> list[Group]:
        """Empties the run. Returns a list of the merged group, if there is one."""
        groups, origins = self._groups, self._origins
        self._groups, self._origins, self._bytes = [], {}, 0
        if len(groups) < 2:
            return groups
        first, attrs = groups[0], [group.encoded_attrs for group in groups]
        columns = {
            name: replace(column, values=[group.columns[name].values[0] for group in groups])
            for name, column in first.columns.items()
        }
        versions = [group.versions for group in groups]
        distinct = dict.fromkeys(versions)
        merged = replace(
            first,
            ids=Strings.of([group.ids.data for group in groups]),
            columns=columns,
            encoded_attrs=attrs[0] if len(set(attrs)) == 1 else Strings.of(attrs),
            path=first.path if all(group.path == first.path for group in groups) else "",
            describe=_Origins(origins),
            versions=tuple(dict.fromkeys(chain(*distinct))),
            item_versions=versions if len(distinct) > 1 else (),
        )
        return [merged]

    def _has_room_for(self, group: Group, id: str, size: int) -> bool:
        if not self._groups:
            return True
        return (
            len(self._groups) < _GROUP_ITEMS
            and self._bytes + size <= PIECE_BYTES
            and id not in self._origins
            and group.fields == self._groups[0].fields
        )
