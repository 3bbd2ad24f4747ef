"""The arrays of a store, or of a selection from it, by position. `Store` is the public face."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from featstore.errors import FeatstoreError, UnknownIdError, UsageError, quoted
from featstore.format.dtypes import DType
from featstore.format.fields import Field, Fields
from featstore.format.layout import Array
from featstore.format.record import Descriptor
from featstore.format.sample import SampleDescriptor
from featstore.loading.batch import Batch, BatchRequest, Loaded, LoadOptions, give_ids
from featstore.loading.fields import check_plain
from featstore.native.kernel import Memory
from featstore.once import cached_property
from featstore.reading.arrays import read_arrays, run_plans
from featstore.reading.files import OpenFile
from featstore.reading.padded import BatchOptions, Padded, read_padded
from featstore.reading.requests import Ends, Form, Requests
from featstore.storage.handles import HandleCache, count_read
from featstore.storage.location import Location
from featstore.storage.source import Plan
from featstore.store.catalog import Catalog, changed_error
from featstore.store.index.packed_reader import PackedIndex
from featstore.store.index.reader import Positions, StoreIndex
from featstore.store.origin import StoreOrigin, located
from featstore.store.row_descriptors import DescribedRow, describe_rows
from featstore.store.selection import Selection

T = TypeVar("T")
Described = tuple[Location, Descriptor]
_SAMPLE = 33  # arrays that tell the usual form


class View:
    """Positions count within the view. Threads may share one."""

    def __init__(
        self,
        catalog: Catalog,
        handles: HandleCache,
        selection: Selection | None = None,
        field: Field | None = None,
    ) -> None:
        """With `field`, its arrays are that field of the store's samples."""
        self.catalog, self.handles, self.selection, self.field = catalog, handles, selection, field
        self._usual_forms: dict[Field | None, Form | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.catalog, self.handles, self.selection, self.field)

    def __len__(self) -> int:
        return len(self.selection.positions) if self.selection else self.catalog.index().count

    @cached_property
    def fields(self) -> Fields:
        """Those of the store's samples, whichever of them this view shows."""
        return self.catalog.index().fields

    @cached_property
    def lengths(self) -> Array:
        """For whole samples, those of the first array field. Any other kind is one frame."""
        field = self.field or next((field for field in self.fields if field.is_array), None)
        if not self.fields:
            lengths = self._ask(lambda index: index.lengths())
        elif field and field.is_array:
            lengths = self._ask(lambda index: index.frames_in_slot(field.slot))
        else:
            lengths = np.broadcast_to(np.int64(1), (self.catalog.index().count,))
        lengths = lengths[self.selection.positions] if self.selection else lengths
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def ids_checksum(self) -> int:
        positions = self.selection.positions if self.selection else None
        return self._ask(lambda index: index.ids_checksum(positions))

    @property
    def contents(self) -> int:
        """Equal for two stores in which the same arrays have the same positions."""
        return self._ask(lambda index: index.contents)

    def select(self, positions: Array) -> "View":
        chosen = self.selection.positions[positions] if self.selection else positions
        return View(self.catalog, self.handles, Selection(chosen, self.contents), self.field)

    def of_field(self, field: Field | None) -> "View":
        return View(self.catalog, self.handles, self.selection, field)

    def find(self, ids: Sequence[object]) -> list[int]:
        """Each id's position, or -1."""
        found = self._ask(lambda index: index.find(ids))
        return self.selection.ranks(found) if self.selection else found

    def positions_of(self, ids: Sequence[str]) -> list[int]:
        if -1 in (positions := self.find(ids)):
            raise self._unknown(ids[positions.index(-1)])
        return positions

    def ids_at(self, positions: Positions, contents: int | None = None) -> list[str]:
        if contents is not None and contents != self.contents:
            raise changed_error(self.catalog.scope.root)
        return self._ask(lambda index: index.ids_at(self._in_index(positions)))

    def by_id(self, ids: Sequence[str], starts: Ends = None, stops: Ends = None) -> Requests:
        def look_up(index: StoreIndex) -> Requests:
            found = index.find(ids)
            if -1 in (ranks := self.selection.ranks(found) if self.selection else found):
                index.check_file()
                raise self._unknown(ids[ranks.index(-1)])
            return self._requests(index, found, starts, stops, False)

        return self._ask(look_up)

    def by_position(
        self,
        positions: Positions,
        contents: int | None,
        starts: Ends = None,
        stops: Ends = None,
        is_cropped: bool = False,
    ) -> Requests:
        """`contents` is what the store had when the positions were chosen, and any crops."""

        def look_up(index: StoreIndex) -> Requests:
            if contents not in (None, index.contents):
                raise changed_error(self.catalog.scope.root)
            found = self._in_index(positions)
            return self._requests(index, found, starts, stops, is_cropped or starts is not None)

        return self._ask(look_up)

    def read_padded(self, requests: Requests, options: BatchOptions) -> Padded:
        try:
            return read_padded(requests, self.handles, options)
        finally:
            self.handles.end_batch()

    def read_one(self, requests: Requests, dtype: DType | None = None) -> list[Array]:
        """It counts as a single read toward `reopen_every`, and the others as a batch."""
        try:
            return read_arrays(requests, self.handles, dtype)
        finally:
            count_read(self.handles)

    def read_each(self, requests: Requests, dtype: DType | None = None) -> list[Array]:
        try:
            return read_arrays(requests, self.handles, dtype)
        finally:
            self.handles.end_batch()

    def check(self, options: LoadOptions) -> None:
        check_plain(options)
        if (field := self.field) and field.is_string:
            raise UsageError(
                f"the field {quoted(field.name)} is {field.kind.phrase}, which cannot be padded. "
                f"Read it from the store of samples, with fields=[{quoted(field.name)}]."
            )

    def measure(self, positions: Array, options: LoadOptions) -> tuple[int, Array | None]:
        frames = self.lengths[positions]
        longest, crop = int(frames.max(initial=0)), options.crop
        if crop is None:
            return longest, None
        return min(longest, crop), np.maximum(frames - crop, 0) + 1

    def load(self, request: BatchRequest, options: LoadOptions, memory: Memory | None) -> Loaded:
        positions, starts, stops = request.positions, None, None
        if request.starts is not None and options.crop:
            starts, stops = request.starts.tolist(), (request.starts + options.crop).tolist()
        skips = options.on_error == "skip"
        dtypes = options.dtype, options.floats.get(None)
        values, lengths, lost = self.read_padded(
            self.by_position(positions, request.contents, starts, stops),
            BatchOptions(options.pad_value, None, 1, memory, skips, request.longest, *dtypes),
        )
        firsts = np.zeros(len(positions), np.int64) if request.starts is None else request.starts
        skipped = {}
        if lost:
            skipped = dict(zip(self.ids_at(positions[list(lost)]), lost.values(), strict=True))
            positions, firsts = np.delete(positions, list(lost)), np.delete(firsts, list(lost))
        batch = Batch([], values, lengths, firsts, skipped)
        if options.ids:
            give_ids(batch, partial(self.ids_at, positions, request.contents))
        frame_bytes = math.prod(values.shape[2:]) * values.itemsize if len(values) else None
        return Loaded(batch, skipped, frame_bytes, (frame_bytes or 0,))

    def describe(self, ids: Sequence[str]) -> list[Described | FeatstoreError]:
        slot = self.field.slot if self.field else 0
        return self._describe(ids, OpenFile.describe, lambda row: row.as_record(slot))

    def describe_samples(
        self, ids: Sequence[str]
    ) -> list[tuple[Location, SampleDescriptor] | FeatstoreError]:
        whole = self.of_field(None)
        return whole._describe(
            ids, OpenFile.describe_sample, lambda row: row.as_sample(self.fields)
        )

    def describe_all(self, ids: Sequence[str]) -> list[Described]:
        """Raises the first failure."""
        return without_errors(self.describe(ids))

    def usual_form(self, field: Field | None) -> Form | None:
        """The commonest among arrays from all over the view. None if none can be read."""
        if self._usual_forms.get(field) is None:
            positions = range(0, len(self), max(len(self) // _SAMPLE, 1))
            # One at a time, since each may have megabytes of attributes.
            found = (self.of_field(field).describe([id])[0] for id in self.ids_at(positions))
            forms = Counter(
                Form.of(one[1].locator.layout)
                for one in found
                if not isinstance(one, FeatstoreError)
            )
            self._usual_forms[field] = max(
                forms, key=lambda f: (f.has_values, forms[f]), default=None
            )
        return self._usual_forms[field]

    def _requests(
        self, index: StoreIndex, found: Positions, starts: Ends, stops: Ends, is_cropped: bool
    ) -> Requests:
        if index.fields is not self.fields and set(index.fields) != set(self.fields):
            raise changed_error(self.catalog.scope.root)
        if self.field and self.field not in self.fields:
            raise changed_error(self.catalog.scope.root)
        entries = index.entries_at(found)
        origin = StoreOrigin(self.catalog, index, found, entries, is_cropped, self.usual_form)
        asked = Requests([], [], [], starts, stops, None, origin, None, self.field)
        return located(self.catalog, index, entries, asked)

    def _describe(
        self,
        ids: Sequence[str],
        planner: Callable[[OpenFile, Requests, int], Plan[T]],
        of_row: Callable[[DescribedRow], tuple[Location, T]],
    ) -> list[tuple[Location, T] | FeatstoreError]:
        requests = self.by_id(ids)
        if not requests.rows:
            return run_plans(requests, self.handles, planner)

        def look_up(index: StoreIndex) -> dict[int, DescribedRow | FeatstoreError]:
            positions = np.array(index.find(ids))
            if not isinstance(index, PackedIndex) or (positions < 0).any():
                raise changed_error(self.catalog.scope.root)
            own = self._requests(index, positions, None, None, False)
            return dict(describe_rows(index, own, positions, list(ids), self.handles))

        rows = self._ask(look_up)
        others = [id for item, id in enumerate(ids) if item not in rows]
        records = iter(run_plans(self.by_id(others), self.handles, planner))
        found = (rows.get(item) or next(records) for item in range(len(ids)))
        return [of_row(one) if isinstance(one, DescribedRow) else one for one in found]

    def _in_index(self, positions: Positions) -> Positions:
        if self.selection:
            return self.selection.positions[np.asarray(positions, np.int64)]
        return positions

    def _ask(self, question: Callable[[StoreIndex], T]) -> T:
        return self.catalog.ask(question, self.selection.contents if self.selection else None)

    def _unknown(self, id: str) -> UnknownIdError:
        return UnknownIdError(
            f"{self.catalog.scope.root}: the {'selection' if self.selection else 'store'} has no "
            f"{'sample' if self.fields else 'array'} with the id {quoted(id)}. See `store.ids`, "
            "or run `featstore ls`."
        )


def without_errors(found: list[T | FeatstoreError]) -> list[T]:
    """Raises the first one, and then empties the list."""
    sound: list[Any] = found
    for number in range(len(found)):
        if isinstance(found[number], FeatstoreError):
            sound[:] = [found[number]]  # An error that its own frames can reach forms a cycle.
            raise sound.pop()
    return sound
