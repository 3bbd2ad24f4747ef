"""The arrays of a store, or of a selection from it, by position. `Store` is the public face."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from featstore.errors import FeatstoreError, UnknownIdError, quoted
from featstore.format.descriptor import Descriptor
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.loading.batch import Batch, BatchRequest, LoadOptions
from featstore.once import cached_property
from featstore.reading.arrays import read_arrays, read_descriptors
from featstore.reading.padded import BatchOptions, Padded, read_padded
from featstore.reading.requests import Ends, Form, Requests
from featstore.storage.handles import HandleCache, count_read
from featstore.storage.location import Location
from featstore.store.catalog import Catalog, changed_error
from featstore.store.index.reader import StoreIndex
from featstore.store.origin import StoreOrigin
from featstore.store.selection import Selection

T = TypeVar("T")
Described = tuple[Location, Descriptor]
_SAMPLE = 33  # arrays that tell the usual form


class View:
    """Positions count within the view. Threads may share one."""

    def __init__(
        self, catalog: Catalog, handles: HandleCache, selection: Selection | None = None
    ) -> None:
        self.catalog, self.handles, self.selection = catalog, handles, selection
        self._usual_form: Form | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.catalog, self.handles, self.selection)

    def __len__(self) -> int:
        return len(self.selection.positions) if self.selection else self.catalog.index().count

    @cached_property
    def lengths(self) -> Array:
        lengths = self._ask(StoreIndex.lengths)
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
        return View(self.catalog, self.handles, Selection(chosen, self.contents))

    def find(self, ids: Sequence[object]) -> list[int]:
        """Each id's position, or -1."""
        found = self._ask(lambda index: index.find(ids))
        return self.selection.ranks(found) if self.selection else found

    def positions_of(self, ids: Sequence[str]) -> list[int]:
        if -1 in (positions := self.find(ids)):
            raise self._unknown(ids[positions.index(-1)])
        return positions

    def ids_at(self, positions: Sequence[int]) -> list[str]:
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
        self, positions: Sequence[int], contents: int, starts: Ends = None, stops: Ends = None
    ) -> Requests:
        """`contents` is what the store had when the positions were chosen, and any crops."""

        def look_up(index: StoreIndex) -> Requests:
            if index.contents != contents:
                raise changed_error(self.catalog.scope.root)
            found = self._in_index(positions)
            return self._requests(index, found, starts, stops, starts is not None)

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

    def load(
        self, request: BatchRequest, options: LoadOptions, memory: Array | None = None
    ) -> Batch[Array]:
        positions, starts, stops = request.positions.tolist(), None, None
        if request.starts is not None and options.crop:
            starts, stops = request.starts.tolist(), (request.starts + options.crop).tolist()
        skips = options.on_error == "skip"
        values, lengths, lost = self.read_padded(
            self.by_position(positions, request.contents, starts, stops),
            BatchOptions(options.pad_value, None, 1, memory, skips, request.longest, options.dtype),
        )
        ids = self.ids_at(positions)
        firsts = np.zeros(len(ids), np.int64) if request.starts is None else request.starts
        skipped = {ids[item]: cause for item, cause in lost.items()}
        if lost:
            ids = [id for item, id in enumerate(ids) if item not in lost]
            firsts = np.delete(firsts, list(lost))
        return Batch(ids, values, lengths, firsts, skipped)

    def describe(self, ids: Sequence[str]) -> list[Described | FeatstoreError]:
        return read_descriptors(self.by_id(ids), self.handles)

    def describe_all(self, ids: Sequence[str]) -> list[Described]:
        """Raises the first failure."""
        found: list[Any] = self.describe(ids)
        for number in range(len(found)):
            if isinstance(found[number], FeatstoreError):
                found = [found[number]]  # An error that its own frames can reach forms a cycle.
                raise found.pop()
        return found

    def usual_form(self) -> Form | None:
        """The commonest among arrays from all over the view. None if none can be read."""
        if self._usual_form is None:
            positions = range(0, len(self), max(len(self) // _SAMPLE, 1))
            # One at a time, since each may have megabytes of attributes.
            found = (self.describe([id])[0] for id in self.ids_at(positions))
            forms = Counter(
                Form.of(one[1].locator.layout)
                for one in found
                if not isinstance(one, FeatstoreError)
            )
            self._usual_form = max(forms, key=lambda f: (f.has_values, forms[f]), default=None)
        return self._usual_form

    def _requests(
        self, index: StoreIndex, found: Sequence[int], starts: Ends, stops: Ends, is_cropped: bool
    ) -> Requests:
        archives, file_of, keys, fingerprints = entries = index.entries_at(found)
        files = [self.catalog.location(index.members[number]) for number in archives]
        origin = StoreOrigin(self.catalog, index, found, entries, is_cropped, self.usual_form)
        return Requests(files, file_of, keys, starts, stops, fingerprints, origin)

    def _in_index(self, positions: Sequence[int]) -> Sequence[int]:
        if self.selection:
            positions = self.selection.positions[np.asarray(positions, np.int64)].tolist()
        return positions

    def _ask(self, question: Callable[[StoreIndex], T]) -> T:
        return self.catalog.ask(question, self.selection.contents if self.selection else None)

    def _unknown(self, id: str) -> UnknownIdError:
        return UnknownIdError(
            f"{self.catalog.scope.root}: the {'selection' if self.selection else 'store'} has no "
            f"array with the id {quoted(id)}. See `store.ids`, or run `featstore ls`."
        )
