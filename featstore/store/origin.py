"""What a read asks its store when something has gone wrong."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

from featstore.errors import FeatstoreError, FeatstoreWarning
from featstore.format.fields import Field
from featstore.format.record import FINGERPRINT
from featstore.reading.requests import Form, Requests
from featstore.storage.changes import ChangedError
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member
from featstore.store.index.reader import IndexEntries, Positions, StoreIndex


class StoreOrigin:
    """The `Origin` of one batch's requests."""

    def __init__(
        self,
        catalog: Catalog,
        index: StoreIndex,
        positions: Positions,
        entries: IndexEntries,
        is_cropped: bool,
        usual_form: Callable[[Field | None], Form | None],
    ) -> None:
        self.known_headers, self._usual_form = catalog.known_headers, usual_form
        self._catalog, self._index, self._positions = catalog, index, positions
        self._entries, self._is_cropped = entries, is_cropped
        self.fields = index.fields
        self._ids: list[str] | None = None

    def id_of(self, item: int) -> str:
        if self._ids is None:
            ask, contents = self._catalog.ask, self._index.contents
            self._ids = ask(lambda index: index.ids_at(self._positions), contents)
        return self._ids[item]

    def usual_form(self, field: Field | None) -> Form | None:
        return self._usual_form(field)

    def was_replaced(self, item: int) -> bool:
        return self._catalog.was_replaced(self._member(item))

    def renewed(self, requests: Requests, failed: Iterable[int]) -> Requests | None:
        failed, successor = list(failed), None
        with suppress(FeatstoreError):
            successor = self._catalog.successor({self._member(item) for item in failed})
        if successor is None or set(successor.index().fields) != set(self.fields):
            return None
        ids = list(map(self.id_of, range(len(requests.keys))))
        renewed = successor.ask(lambda index: self._looked_up(requests, ids, successor, index))
        if all(_entry(renewed, item) == _entry(requests, item) for item in failed):
            return None
        warnings.warn(
            f"{self._catalog.scope.root}: archives were replaced after the store was opened, and "
            "reads now give their new arrays. Open the store again.",
            FeatstoreWarning,
            stacklevel=2,
        )
        return renewed

    def _looked_up(
        self, requests: Requests, ids: list[str], successor: Catalog, index: StoreIndex
    ) -> Requests:
        """An id that is gone keeps its old entry, and so its error."""
        positions = index.find(ids)
        for item, position in enumerate(positions if self._is_cropped else ()):
            before = self._index.lengths_at(int(self._positions[item]))
            if position >= 0 and index.lengths_at(position) != before:
                raise ChangedError(
                    f"{requests.place(item)}: it was replaced by one of another length, so its "
                    "crop no longer fits. Open the store again."
                )
        found = located(
            successor, index, index.entries_at([at for at in positions if at >= 0]), requests
        )
        if -1 not in positions:
            return found
        if found.rows or requests.rows:
            return requests
        places = iter(range(len(found.keys)))
        locations, keys, fingerprints = [], [], []
        for item, position in enumerate(positions):
            source, place = (found, next(places)) if position >= 0 else (requests, item)
            locations.append(source.location(place))
            keys.append(source.keys[place])
            fingerprints.append(FINGERPRINT.pack(*source.fingerprint(place) or ()))
        ends = requests.starts, requests.stops
        return Requests.in_files(
            locations, keys, *ends, b"".join(fingerprints), self, None, requests.field
        )

    def _member(self, item: int) -> Member:
        return self._index.members[self._entries.archives[self._entries.file_of[item]]]


def located(
    catalog: Catalog, index: StoreIndex, entries: IndexEntries, asked: Requests
) -> Requests:
    """What `asked` asks, of the arrays that the entries give."""
    archives, file_of, keys, fingerprints, rows = entries
    files = [catalog.location(index.members[number]) for number in archives]
    return asked._replace(
        files=files, file_of=file_of, keys=keys, fingerprints=fingerprints, rows=rows
    )


def _entry(requests: Requests, item: int) -> object:
    if requests.rows and not requests.keys[item]:
        return requests.location(item).key, requests.rows.bounds[item, 0], requests.rows.seals[item]
    return requests.location(item).key, requests.keys[item], requests.fingerprint(item)
