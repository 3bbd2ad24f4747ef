"""`Samples`: the one way to read a store's values, behind `Store` and every loader."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.format.fields import PLAIN, Field, FieldKind
from featstore.format.layout import Array
from featstore.format.record import Descriptor
from featstore.lazy import cached_property
from featstore.reading.assembly import as_values
from featstore.reading.fetching import Failures
from featstore.reading.read import Assemble, read
from featstore.reading.requests import FieldRead, Requests
from featstore.storage.handles import count_read
from featstore.storage.location import Location
from featstore.store.index.reader import Positions
from featstore.store.view import View

T = TypeVar("T")


@dataclass(frozen=True)
class ArrayInfo:
    id: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as it reads back
    codec: str  # "lilcom", "grid" or "lossless"
    path: str  # a URL is given without its credentials
    key: str
    attrs: dict[str, Any]
    time_axis: int
    tick_power: int | None  # None for a lossless array, or one with a relative error
    chunk_frames: int
    relative_error: float | None = None

    @classmethod
    def of(cls, archive: Location, record: Descriptor) -> "ArrayInfo":
        layout = record.locator.layout
        return cls(
            record.id,
            layout.shape,
            layout.dtype,
            layout.codec.name,
            str(archive),
            record.key,
            record.attrs,
            layout.time_axis,
            layout.tick_power if layout.codec.has_step else None,
            layout.chunk_frames,
            layout.relative_error or None,
        )


@dataclass(frozen=True)
class SampleInfo:
    id: str
    path: str
    attrs: dict[str, Any]
    fields: dict[str, ArrayInfo]  # the array fields


class Part(NamedTuple):
    """The fields that one store contributes."""

    view: View
    fields: dict[str, Field]  # by the name that the user sees, which is "" for plain arrays


Locate = Callable[[View], Requests]  # finds the items of a read in one part


class Samples:
    """Named fields from one store, or from several that are joined by id.

    Plain arrays are samples whose only field is named "", and so is `store.field(name)`. A position
    means the same id in every part. Threads may share one.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.first = tuple(parts), parts[0].view
        self.part_of = {name: part for part in parts for name in part.fields}
        self.sources = [source for part in parts for source in part.view.sources]
        self._handles = list({id(view.handles): view.handles for view in self.sources}.values())
        # How each field is read if no option says otherwise.
        self.fields = {
            name: FieldRead(field, kind=_kind_shown(name, field), name=name)
            for part in parts
            for name, field in part.fields.items()
        }
        self.is_plain = PLAIN.name in self.fields
        self.known_float64: dict[tuple[str, ...], set[str]] = {}  # the cache of `float64_fields`

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.parts,)

    def __len__(self) -> int:
        return len(self.first)

    @cached_property
    def is_local(self) -> bool:
        return all(view.catalog.scope.root.is_local for view in self.sources)

    @cached_property
    def lengths(self) -> Array:
        return self.lengths_of(self.leading(self.fields))

    def lengths_of(self, name: str) -> Array:
        view, field = self.source_of(name)
        return view.lengths(field)

    def leading(self, names: Iterable[str]) -> str:
        """Returns the first of these fields that holds arrays, or else the first."""
        return min(names, key=lambda name: self.fields[name].kind is not FieldKind.ARRAY)

    def source_of(self, name: str) -> tuple[View, Field]:
        return self.part_of[name].view, self.fields[name].field

    def select(self, positions: Array) -> "Samples":
        return Samples([Part(view.select(positions), fields) for view, fields in self.parts])

    def only(self, name: str) -> "Samples":
        """Returns one field as plain arrays."""
        view, field = self.source_of(name)
        return Samples([Part(view, {PLAIN.name: field})])

    def by_id(self, ids: Sequence[str]) -> Locate:
        return lambda view: view.by_id(ids)

    def by_position(self, positions: Positions, is_cropped: bool = False) -> Locate:
        return lambda view: view.by_position(positions, is_cropped)

    def read(
        self,
        locate: Locate,
        fields: Mapping[str, FieldRead],
        assemble: Assemble[T],
        threads: int = 1,
        is_single: bool = False,
    ) -> tuple[dict[str, T], list[Failures]]:
        """Returns each field's result, and for each part the errors of the items that it left out.

        Toward `reopen_every`, it counts as a single read if `is_single`, and otherwise as a batch.
        """
        found: dict[str, Any] = dict.fromkeys(fields)
        failures = []
        try:
            for view, names in self.parts:
                own = fields
                if len(self.parts) > 1:
                    own = {name: one for name, one in fields.items() if name in names}
                if own:
                    reads = list(own.values())
                    results, errors = read(locate(view), reads, view.handles, assemble, threads)
                    found.update(zip(own, results, strict=True))
                    failures.append(errors)
        finally:
            for handles in self._handles:
                if is_single:
                    count_read(handles)
                else:
                    handles.end_batch()
        return found, failures

    def read_item(self, id: str, fields: Mapping[str, FieldRead]) -> Any:
        """Returns one array, or a dict of these fields of one sample."""
        if len(self.parts) > 1:
            found = self.read(self.by_id([id]), fields, as_values, is_single=True)[0]
            return {name: values[0] for name, values in found.items()}
        view = self.first  # The rest is a shortcut, since `store[id]` spends its time in calls.
        try:
            columns = read(view.by_id([id]), [*fields.values()], view.handles, as_values)[0]
        finally:
            for handles in self._handles:
                count_read(handles)
        if self.is_plain:
            return columns[0][0]
        return {name: columns[number][0] for number, name in enumerate(fields)}

    def stored_sizes(self, positions: Positions, names: Collection[str]) -> Array:
        """Returns the bytes that these fields of each item take in the archives."""
        sizes = np.zeros(len(positions), np.int64)
        for view, fields in self.parts:
            own = [fields[name] for name in names if name in fields]
            sizes += view.stored_sizes(positions, own)
        return sizes

    def info(self, id: str) -> SampleInfo:
        """Where joined stores have attributes of the same name, the first store's value counts."""
        paths = []
        arrays: dict[str, ArrayInfo] = {}
        attrs: dict[str, Any] = {}
        for part in self.parts:
            location, (own_attrs, records) = part.view.describe_item(id)
            attrs = own_attrs | attrs
            paths.append(str(location))
            for name, field in part.fields.items():
                if field.is_array and (record := records[field.slot]):
                    arrays[name] = ArrayInfo.of(location, record)
        return SampleInfo(id, paths[0], attrs, arrays)


def _kind_shown(name: str, field: Field) -> FieldKind:
    """As a plain array, a number is 0-d."""
    return field.kind if name or field.is_string else FieldKind.ARRAY
