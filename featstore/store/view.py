"""`View`: finds the items of one store, or of a selection from it, by id and by position."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featstore.archive.fetch import DescribedItem
from featstore.errors import FeatstoreError, UnknownIdError, quoted, warn
from featstore.format.fields import PLAIN, Field, Fields, noun_of
from featstore.format.layout import Array, Layout
from featstore.format.record import Descriptor
from featstore.lazy import cached_property
from featstore.reading.files import OpenFile
from featstore.reading.read import read_layouts, run_plans, without_errors
from featstore.reading.requests import Form, Requests
from featstore.runs import PAGE_RECORDS
from featstore.storage.changes import ChangedError
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member
from featstore.store.index.reader import Positions, StoreIndex

_ARRAYS_FOR_USUAL_FORM = 33
_SHAPES_AT_ONCE = 2**14  # Larger pages are slower, since they outgrow the processor's cache.


@dataclass(eq=False)
class View:
    """Turns ids and positions into requests, and describes items. `Samples` reads their values.

    Positions count within the view. Threads may share one.
    """

    catalog: Catalog
    handles: HandleCache
    fields: Fields
    selection: Array | None = None  # the catalog's position of each item, unless it has them all
    is_pinned: bool = False  # whether a read fails, rather than follow an item to a new archive

    def __post_init__(self) -> None:
        self._lengths: dict[Field, Array] = {}
        self._usual_forms: dict[Field, Form | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def __len__(self) -> int:
        return self.catalog.index().count if self.selection is None else len(self.selection)

    @cached_property
    def ids_checksum(self) -> int:
        """A checksum of the ids, in their order."""
        return self.catalog.ask(lambda index: index.ids_checksum(self.selection))

    @property
    def sources(self) -> Sequence["View"]:
        """The views of single stores that this one is made of."""
        return [self]

    def pinned(self) -> "View":
        return replace(self, is_pinned=True)

    def select(self, positions: Array) -> "View":
        """A repeated position counts once."""
        firsts = np.sort(np.unique(positions, return_index=True)[1])
        return replace(self, selection=np.asarray(self.in_catalog(positions[firsts]), np.uint32))

    def in_catalog(self, positions: Positions) -> Positions:
        if self.selection is None:
            return positions
        return self.selection[np.asarray(positions, np.int64)]

    def find(self, ids: Sequence[object]) -> list[int]:
        """Returns each id's position, or -1."""
        return self._in_view(self.catalog.ask(lambda index: index.find(ids)))

    def positions_of(self, ids: Sequence[str]) -> list[int]:
        if -1 in (positions := self.find(ids)):
            raise self._unknown(ids[positions.index(-1)])
        return positions

    def ids_at(self, positions: Positions) -> list[str]:
        return self.catalog.ask(lambda index: index.ids_at(self.in_catalog(positions)))

    def by_id(self, ids: Sequence[str]) -> Requests:
        def look_up(index: StoreIndex) -> Requests:
            found, entries = index.tables.entries_of(ids, len(index.members))
            if -1 in (own := found if self.selection is None else self._in_view(found)):
                raise self._unknown(ids[own.index(-1)])
            return self.catalog.requests(index, entries, StoreLookup(self, found, False))

        return self.catalog.ask(look_up)

    def by_position(self, positions: Positions, is_cropped: bool = False) -> Requests:
        """With `is_cropped`, an item is not followed to a replacement of another length."""
        found = self.in_catalog(positions)

        def look_up(index: StoreIndex) -> Requests:
            entries = index.tables.entries_at(found, len(index.members))
            return self.catalog.requests(index, entries, StoreLookup(self, found, is_cropped))

        return self.catalog.ask(look_up)

    def lengths(self, field: Field = PLAIN) -> Array:
        """Returns each item's frames in a field, read-only. A number or a string has one."""
        if not field.is_array:
            return np.broadcast_to(np.int64(1), (len(self),))
        if field not in self._lengths:
            self._lengths[field] = self._selected(self._all_lengths(field))
        return self._lengths[field]

    def stored_sizes(self, positions: Positions, fields: Iterable[Field]) -> Array:
        """Returns the bytes that these fields of each item take in its archive."""
        slots = [field.slot for field in fields]
        return self.catalog.ask(lambda index: index.stored_sizes(self.in_catalog(positions), slots))

    def have_equal_lengths(self, fields: Sequence[Field]) -> bool:
        """Whether these array fields are equally long in every sample, selected or not."""
        slots = [field.slot for field in fields]
        return len(slots) < 2 or self.catalog.ask(lambda index: index.have_equal_frames(slots))

    def shapes(self, field: Field) -> Array:
        """Returns each item's shape as a row, with -1 for the axes that only others have."""
        shapes = np.empty((len(self), 0), np.int64)

        def fill(positions: Array, layouts: list[Layout], which: Array | slice) -> None:
            nonlocal shapes
            distinct = [layout.shape for layout in layouts]
            shapes = with_rank(shapes, max(map(len, distinct)))
            padded = [shape + (-1,) * (shapes.shape[1] - len(shape)) for shape in distinct]
            shapes[positions] = np.array(padded, np.int64)[which]

        for start in range(0, len(self) if field.is_array else 0, _SHAPES_AT_ONCE):
            page = np.arange(start, min(start + _SHAPES_AT_ONCE, len(self)))
            known, layouts, layout_of = self.by_position(page).known_layouts(field)
            if len(known):
                fill(page[known], layouts, layout_of)
            page = np.delete(page, known)
            for first in range(0, len(page), PAGE_RECORDS):
                some = page[first : first + PAGE_RECORDS].tolist()
                (found,) = read_layouts(self.by_position(some), [field], self.handles)
                each = [one or self.layout(at, field) for at, one in zip(some, found, strict=True)]
                fill(np.array(some), each, slice(None))
        shapes.flags.writeable = False
        return shapes

    def describe(
        self, ids: Sequence[str], field: Field = PLAIN
    ) -> list[tuple[Location, Descriptor]]:
        """Returns each item's archive, and the descriptor of one of its fields."""
        requests = self.by_id(ids).for_field(field)
        return without_errors(run_plans(requests, self.handles, OpenFile.describe))

    def describe_item(self, id: str) -> tuple[Location, DescribedItem]:
        return without_errors(run_plans(self.by_id([id]), self.handles, OpenFile.describe_item))[0]

    def layout(self, position: int, field: Field) -> Layout:
        """Slower than `read_layouts`, but it takes 0-d arrays, and raises if an item is damaged."""
        return self.describe(self.ids_at([position]), field)[0][1].locator.layout

    def usual_form(self, field: Field) -> Form | None:
        """Returns the commonest form among evenly spaced items, or None if none can be read."""
        if self._usual_forms.get(field) is None:
            forms = Counter[Form]()
            for position in range(0, len(self), max(len(self) // _ARRAYS_FOR_USUAL_FORM, 1)):
                with suppress(FeatstoreError):
                    forms[Form.of(self.layout(position, field))] += 1
            self._usual_forms[field] = max(
                forms, key=lambda form: (form.has_values, forms[form]), default=None
            )
        return self._usual_forms[field]

    def _all_lengths(self, field: Field) -> Array:
        return self.catalog.ask(lambda index: index.lengths(field))

    def _selected(self, values: Array) -> Array:
        """Takes a value for each of the catalog's items, and returns the view's, read-only."""
        values = values if self.selection is None else values[self.selection]
        values.flags.writeable = False
        return values

    def _in_view(self, positions: list[int]) -> list[int]:
        """The inverse of `in_catalog`. It returns -1 for an item that is not selected."""
        if self.selection is None:
            return positions
        ascending, order = self._sorted_selection
        found = []
        for position in positions:
            at = bisect_left(ascending, position)
            found.append(order[at] if at < len(order) and ascending[at] == position else -1)
        return found

    @cached_property
    def _sorted_selection(self) -> tuple[memoryview, memoryview]:
        assert self.selection is not None
        order = np.argsort(self.selection).astype(np.uint32)
        return self.selection[order].data, order.data

    def _unknown(self, id: str) -> UnknownIdError:
        owner = "store" if self.selection is None else "selection"
        return UnknownIdError(
            f"{self.catalog.scope.root}: the {owner} has no {noun_of(self.fields)} with the id "
            f"{quoted(id)}. See `store.ids`, or run `featstore ls`."
        )


def with_rank(shapes: Array, rank: int) -> Array:
    """Pads rows of shapes with -1, so that they have at least `rank` axes."""
    more = rank - shapes.shape[1]
    return np.pad(shapes, ((0, 0), (0, more)), constant_values=-1) if more > 0 else shapes


class StoreLookup:
    """The `Lookup` of one read: it remembers where the items were, and can look them up again."""

    def __init__(self, view: View, positions: Positions, is_cropped: bool) -> None:
        """The positions are those in the view's catalog."""
        self._view, self._positions, self._is_cropped = view, positions, is_cropped
        self.fields, self.known_headers = view.fields, view.catalog.known_headers

    @cached_property
    def _ids(self) -> list[str]:
        return self._view.catalog.ask(lambda index: index.ids_at(self._positions))

    def id_of(self, item: int) -> str:
        return self._ids[item]

    def usual_form(self, field: Field) -> Form | None:
        return self._view.usual_form(field)

    def was_replaced(self, item: int) -> bool:
        return self._view.catalog.was_replaced(self._member(item))

    def renewed(self, requests: Requests, failed: Iterable[int]) -> Requests | None:
        failed, successor = list(failed), None
        if not self._view.is_pinned:
            with suppress(FeatstoreError):
                successor = self._view.catalog.successor({self._member(item) for item in failed})
        if successor is None or set(successor.fields) != set(self.fields):
            return None
        renewed = successor.ask(lambda index: self._look_up_again(requests, successor, index))
        if all(renewed.identity(item) == requests.identity(item) for item in failed):
            return None
        warn(
            f"{self._view.catalog.scope.root}: archives were replaced after the store was opened, "
            "and reads now give their new arrays. Open the store again."
        )
        return renewed.for_field(requests.field, requests.starts, requests.stops)

    def _look_up_again(self, requests: Requests, successor: Catalog, index: StoreIndex) -> Requests:
        """An id that is gone keeps its old entry, and therefore its error."""
        positions = index.find(self._ids)
        for item, position in enumerate(positions if self._is_cropped else ()):
            if position >= 0 and index.lengths_at(position) != self._lengths(item):
                raise ChangedError(
                    f"{requests.origin(item)}: it was replaced by one of another length, so its "
                    "crop no longer fits. Open the store again."
                )
        entries = index.tables.entries_at([at for at in positions if at >= 0], len(index.members))
        found = successor.requests(index, entries, self)
        return requests.updated([position >= 0 for position in positions], found)

    def _lengths(self, item: int) -> list[int]:
        return self._view.catalog.ask(lambda index: index.lengths_at(int(self._positions[item])))

    def _member(self, item: int) -> Member:
        return self._view.catalog.ask(lambda index: index.member_at(int(self._positions[item])))
