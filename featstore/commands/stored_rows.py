"""Goes through a store's packed rows in blocks, with nothing in Python for each unless asked."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.archive.packs import fetch_pack
from featstore.codecs.decoding import Slice
from featstore.codecs.rows.strings import is_as_is
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import PLAIN, Field
from featstore.format.layout import Array, Layout
from featstore.format.pack import PackDescriptor, RowRun, format_row_key
from featstore.once import cached_property
from featstore.reading.read import read_arrays, read_padded, run_plans
from featstore.reading.requests import Requests
from featstore.storage.location import Location
from featstore.store.catalog import changed_error
from featstore.store.index.packed_reader import PackedIndex
from featstore.store.index.reader import StoreIndex
from featstore.store.view import View

Takes = Callable[[str], object] | None  # which ids are wanted, if not all
_PAGE, _BLOCK_BYTES = 2**14, 2**23


class _Run(NamedTuple):
    run: RowRun
    has_attrs: bool


class _Places(NamedTuple):
    """Columns with an entry for each row."""

    positions: Array
    runs: Array
    rows: Array  # within the run
    seals: Array
    sizes: Array  # on disk: (rows, slots)


class RowBlock:
    """Neighbouring rows of one archive, which have the same layouts. `field` is None if plain."""

    def __init__(
        self,
        view: View,
        location: Location,
        layouts: list[Layout],
        coded: list[bool],
        places: _Places,
        runs: dict[int, _Run],
    ) -> None:
        """`coded` tells the slots whose text is compressed."""
        self._view, self._contents, self.location = view, view.contents, location
        self._layouts, self._coded, self._places, self._runs = layouts, coded, places, runs
        self._values: dict[Field | None, list[Array | FeatstoreError]] = {}
        self._pack: tuple[int, PackDescriptor | FeatstoreError] | None = None

    def __len__(self) -> int:
        return len(self._places.positions)

    @cached_property
    def ids(self) -> list[str]:
        return self.ids_of(slice(None))

    def ids_of(self, rows: slice) -> list[str]:
        return self._view.ids_at(self._places.positions[rows], self._contents)

    def layout(self, field: Field | None) -> Layout:
        """Text and bytes have no shape here."""
        return self._layouts[field.slot if field else 0]

    def sizes(self, field: Field) -> Array:
        return self._places.sizes[:, field.slot]

    def lengths(self, field: Field) -> Array:
        """Of text or bytes, which must be read only if they are compressed."""
        if not self._coded[field.slot]:
            return self.sizes(field) - CHECKSUM_SIZE
        return np.fromiter(map(len, self._read_each(field, self._places.positions)), np.int64)

    def matrix(self, field: Field | None) -> Array:
        """Every row's array or number. It raises for the first that fails."""
        shape = len(self), *self.layout(field).shape
        view = self._view
        requests = view.by_position(self._places.positions, self._contents).for_field(
            field or PLAIN
        )
        # Nothing is padded, but the value must be one that every dtype has.
        values: Array = read_padded(requests, view.handles, pad_value=1).values
        if values.size != math.prod(shape):
            raise changed_error(view.catalog.scope.root)
        return values.reshape(shape)

    def failures(self, field: Field | None) -> Iterator[tuple[str, FeatstoreError]]:
        found = zip(self.ids, self._each(field), strict=True)
        return ((id, one) for id, one in found if isinstance(one, FeatstoreError))

    def value(self, field: Field | None, row: int) -> Array:
        """The first call reads the field of every row."""
        if isinstance(found := self._each(field)[row], FeatstoreError):
            raise found
        return found

    def read(self, field: Field | None, row: int, start: int | None, stop: int | None) -> Array:
        value = self.value(field, row)
        return value[start:stop] if value.shape else value

    def fetch(self, field: Field | None, row: int, start: int | None, stop: int | None) -> Slice:
        layout = self.layout(field)
        start, stop = layout.clip(start, stop)
        values = np.atleast_1d(self.value(field, row))[start:stop]
        return Slice(str(self.location), layout, start, stop, values=values)

    def key(self, field: Field | None, row: int) -> str:
        run = self._runs[self._places.runs[row]].run
        number = run.first + int(self._places.rows[row])
        slot, seal = field.slot if field else 0, int(self._places.seals[row])
        return format_row_key(run.payload, number, slot, seal)

    def attrs(self, row: int) -> dict[str, Any]:
        """Rows that are asked in order cost one read for each pack that has attributes."""
        run, has_attrs = self._runs[number := self._places.runs[row]]
        if not has_attrs:
            return {}
        if self._pack is None or self._pack[0] != number:
            seal, own = int(self._places.seals[row]), Requests([self.location], [0], [run.key])
            (found,) = run_plans(own, self._view.handles, lambda *_: fetch_pack(run, seal))
            self._pack = number, found if isinstance(found, FeatstoreError) else found[1]
        try:
            if isinstance(pack := self._pack[1], FeatstoreError):
                raise type(pack)(*pack.args)
            return pack.attrs_of(run.first + int(self._places.rows[row]))
        except CorruptError as error:
            raise placed(error, str(self.location), RECOVER) from None

    def _each(self, field: Field | None) -> list[Array | FeatstoreError]:
        if field not in self._values:
            self._values[field] = list(self._sifted(field, self._places.positions))
        return self._values[field]

    def _sifted(self, field: Field | None, positions: Array) -> Iterator[Array | FeatstoreError]:
        """A read ends at its first failure, so halving finds the rows that are sound."""
        try:
            yield from self._read_each(field, positions)
            return
        except FeatstoreError as error:
            if len(positions) == 1:
                yield error.with_traceback(None)
                return
        for half in np.array_split(positions, 2):
            yield from self._sifted(field, half)

    def _read_each(self, field: Field | None, positions: Array) -> list[Array]:
        requests = self._view.by_position(positions, self._contents).for_field(field or PLAIN)
        return read_arrays(requests, self._view.handles)


def stretches(view: View, takes: Takes = None) -> Iterator[RowBlock | range]:
    """A whole store in order: its rows that are wanted, and the positions of all its records."""
    if not isinstance(view.catalog.index(), PackedIndex):
        yield range(len(view))
        return
    for start in range(0, len(view), _PAGE):
        positions = np.arange(start, min(start + _PAGE, len(view)))
        found = stretches_at(view, positions, takes)[::-1]
        while found:  # A block keeps the values that it has read, so none is held for long.
            yield found.pop()


def stretches_at(view: View, positions: Array, takes: Takes = None) -> list[RowBlock | range]:
    """`positions` are consecutive."""
    return view.catalog.ask(
        lambda index: list(_stretches(view, index, positions, takes)), view.contents
    )


def ids_in(view: View, positions: range) -> Iterator[str]:
    for start in range(0, len(positions), 4096):
        yield from view.ids_at(positions[start : start + 4096])


def _stretches(
    view: View, index: StoreIndex, positions: Array, takes: Takes
) -> Iterator[RowBlock | range]:
    if not isinstance(index, PackedIndex):
        yield range(positions[0], positions[-1] + 1)
        return
    for part in np.split(positions, np.flatnonzero(np.diff(index.packs.at(positions).is_row)) + 1):
        if not index.packs.at(part[:1]).is_row[0]:
            yield range(part[0], part[-1] + 1)
        elif takes is None:
            yield from _blocks(view, index, part)
        elif len(wanted := part[np.fromiter(map(takes, index.ids_at(part)), bool, len(part))]):
            yield from _blocks(view, index, wanted)


def _blocks(view: View, index: PackedIndex, positions: Array) -> Iterator[RowBlock]:
    found, entries = index.packs.at(positions), index.entries_at(positions)
    rows = entries.rows
    assert rows
    places = _Places(positions, found.runs, found.rows, rows.seals, np.diff(rows.bounds))
    runs = {number: _Run(*index.packs.run(number)) for number in np.unique(found.runs).tolist()}
    strings = {field.slot for field in view.fields if field.is_string}
    is_new = np.diff(rows.file_of) != 0
    for slot, (columns, column_of) in enumerate(rows.columns):
        numbers: dict[Layout, int] = {}
        kinds = np.array([numbers.setdefault(one.layout, len(numbers)) for one in columns])
        is_new |= np.diff(kinds[column_of]) != 0
        if slot in strings:  # How large compressed text is, only the size of a pack bounds.
            is_coded = np.array([not is_as_is(one.parameters) for one in columns])[column_of]
            is_new |= (is_coded[1:] | is_coded[:-1]) & (np.diff(found.runs) != 0)
    for start, stop in pairwise([0, *(np.flatnonzero(is_new) + 1).tolist(), len(positions)]):
        own = [columns[column_of[start]] for columns, column_of in rows.columns]
        layouts = [column.layout for column in own]
        coded = [n in strings and not is_as_is(one.parameters) for n, one in enumerate(own)]
        location = view.catalog.location(index.members[entries.archives[rows.file_of[start]]])
        largest = places.sizes[start:stop].sum(axis=1).max()
        step = max(_BLOCK_BYTES // max(int(largest), sum(one.nbytes for one in layouts)), 1)
        for first in range(start, stop, step):
            part = _Places(*(column[first : min(first + step, stop)] for column in places))
            yield RowBlock(view, location, layouts, coded, part, runs)
