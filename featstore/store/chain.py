"""`Chain`: the items of several views, one view after another, behind the methods of a `View`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featstore.archive.fetch import DescribedItem
from featstore.format.blocks import crc32c
from featstore.format.fields import PLAIN, Field, Fields
from featstore.format.layout import Array
from featstore.format.record import Descriptor
from featstore.lazy import cached_property
from featstore.reading.chained import ChainedRequests, Link
from featstore.reading.requests import Requests
from featstore.runs import stretches
from featstore.storage.location import Location
from featstore.store.index.reader import Positions
from featstore.store.samples import Part
from featstore.store.view import View, with_rank


@dataclass(eq=False)
class Chain(View):
    """A view of several stores. Each part has all the `fields`, and no part is itself a chain.

    Its `selection` counts the items of all the parts. Its `catalog` is the first part's, so
    messages name the first store.
    """

    parts: Sequence[Part] = ()

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.selection is None else len(self.selection)

    @property
    def sources(self) -> Sequence[View]:
        return [view for view, _ in self.parts]

    @cached_property
    def ids_checksum(self) -> int:
        each = np.array([view.ids_checksum for view in self.sources], "<u4").tobytes()
        return crc32c(b"" if self.selection is None else self.selection.tobytes(), crc32c(each))

    def pinned(self) -> "Chain":
        return replace(self, parts=[Part(view.pinned(), fields) for view, fields in self.parts])

    def find(self, ids: Sequence[object]) -> list[int]:
        found = [-1] * len(ids)
        for part, start in zip(self.parts, self._starts.tolist(), strict=False):
            own = [start + at if at >= 0 else -1 for at in part.view.find(ids)]
            found = list(map(max, found, self._in_view(own)))
        return found

    def ids_at(self, positions: Positions) -> list[str]:
        ids = np.empty(len(positions), object)
        for part, items, own in self._by_part(positions):
            ids[items] = part.view.ids_at(own)
        return list(ids)

    def by_id(self, ids: Sequence[str]) -> Requests:
        return self.by_position(self.positions_of(ids))

    def by_position(self, positions: Positions, is_cropped: bool = False) -> Requests:
        links = [
            Link(items, view.by_position(own, is_cropped), fields, view.handles)
            for (view, fields), items, own in self._by_part(positions)
        ]
        return ChainedRequests(links, self.usual_form)

    def stored_sizes(self, positions: Positions, fields: Iterable[Field]) -> Array:
        sizes, names = np.zeros(len(positions), np.int64), [field.name for field in fields]
        for part, items, own in self._by_part(positions):
            sizes[items] = part.view.stored_sizes(own, [part.fields[name] for name in names])
        return sizes

    def have_equal_lengths(self, fields: Sequence[Field]) -> bool:
        return all(
            view.have_equal_lengths([own[field.name] for field in fields])
            for view, own in self.parts
        )

    def shapes(self, field: Field) -> Array:
        each = [view.shapes(fields[field.name]) for view, fields in self.parts]
        rank = max(shapes.shape[1] for shapes in each)
        return self._selected(np.concatenate([with_rank(shapes, rank) for shapes in each]))

    def describe(
        self, ids: Sequence[str], field: Field = PLAIN
    ) -> list[tuple[Location, Descriptor]]:
        parts = zip(ids, map(self._part_with, ids), strict=True)
        return [part.view.describe([id], part.fields[field.name])[0] for id, part in parts]

    def describe_item(self, id: str) -> tuple[Location, DescribedItem]:
        view, fields = self._part_with(id)
        location, item = view.describe_item(id)
        records = [item.records[fields[field.name].slot] for field in self.fields]
        return location, item._replace(records=records)

    def runs(self) -> Iterator[Part]:
        """Yields the items in order, as views of one store each."""
        if self.selection is None:
            yield from self.parts
            return
        part_of = self._starts.searchsorted(self.selection, "right") - 1
        for first, stop in stretches(np.diff(part_of), len(part_of)):
            (view, fields), start = self.parts[part_of[first]], self._starts[part_of[first]]
            yield Part(view.select(self.selection[first:stop].astype(np.int64) - start), fields)

    def _all_lengths(self, field: Field) -> Array:
        return np.concatenate([view.lengths(fields[field.name]) for view, fields in self.parts])

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *map(len, self.sources)])

    def _by_part(self, positions: Positions) -> Iterator[tuple[Part, Array, Array]]:
        """Groups positions by part. Yields the part, their indices, and their positions in it."""
        chosen = np.asarray(self.in_catalog(positions), np.int64)
        part_of = self._starts.searchsorted(chosen, "right") - 1
        for number in sorted(set(part_of.tolist())):
            items = np.flatnonzero(part_of == number)
            yield self.parts[number], items, chosen[items] - self._starts[number]

    def _part_with(self, id: str) -> Part:
        return next(self._by_part(self.positions_of([id])))[0]


def chain_of(parts: Sequence[Part], fields: Fields) -> View:
    """Returns the chain of these parts, in which any chain among them is replaced by its parts."""
    flat: list[Part] = []
    chosen, start = [], 0
    for part in parts:
        own, selection = [part], None
        if isinstance(part.view, Chain):
            own = [renamed(inner, part) for inner in part.view.parts]
            selection = part.view.selection
        flat += own
        count = sum(len(one.view) for one in own)
        chosen.append(range(start, start + count) if selection is None else selection + start)
        start += count
    chain = Chain(flat[0].view.catalog, flat[0].view.handles, fields, parts=flat)
    is_whole = all(isinstance(positions, range) for positions in chosen)
    return chain if is_whole else chain.select(np.concatenate(chosen).astype(np.int64))


def renamed(inner: Part, outer: Part) -> Part:
    """Returns a part of the chain in `outer`, with the fields that `outer` shows."""
    return Part(inner.view, {name: inner.fields[own.name] for name, own in outer.fields.items()})
