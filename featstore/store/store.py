"""`Store`: a read-only mapping from ids to arrays."""

import fnmatch
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import (
    AccessError,
    CorruptError,
    FeatstoreError,
    FeatstoreWarning,
    MissingFileError,
    UnknownIdError,
    quoted,
)
from featstore.format.descriptor import Descriptor
from featstore.format.layout import Array
from featstore.loading.batch import Batch, Loading, Order, Sampler
from featstore.loading.prefetch import DEFAULT_PREFETCH_BYTES, Batches
from featstore.reader import Ends
from featstore.reading.arrays import read_arrays, read_padded
from featstore.reading.general import run_plans
from featstore.reading.requests import Requests, as_end, as_ends, as_list
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Options, PathLike
from featstore.store.catalog import Catalog
from featstore.store.ids import Ids
from featstore.store.index import Found, StoreIndex
from featstore.store.info import ArrayInfo, describe
from featstore.store.members import find_scope
from featstore.store.selection import Selection
from featstore.store.settings import read_settings

T = TypeVar("T")
_REMOTE_THREADS = 4  # so that some fetch while others decode


class Store(Mapping[str, Array]):
    """Made by `featstore.open`. Its ids are a snapshot: open it again to see later additions.

    Threads may share one. It pickles small, and its copies in workers share one index.
    """

    def __init__(
        self, catalog: Catalog, handles: HandleCache, selection: Selection | None = None
    ) -> None:
        self._catalog, self._handles, self._selection = catalog, handles, selection
        self._lengths: Array | None = None
        self._ids_checksum: int | None = None

    @property
    def ids(self) -> Ids:
        """In the store's order: archives by relative path, then as written."""
        return Ids(len(self), self._ids_at, self._position)

    @property
    def lengths(self) -> Array:
        """Each array's number of frames, in the order of `ids`. Read-only."""
        if self._lengths is None:
            lengths = self._ask(StoreIndex.lengths)
            self._lengths = lengths[self._selection.positions] if self._selection else lengths
            self._lengths.flags.writeable = False
        return self._lengths

    @property
    def attrs(self) -> dict[str, Any]:
        """The settings that the job which made the store recorded."""
        scope = self._catalog.scope
        # Access to some archives, as by signed URLs, need not extend to the folder that holds them.
        with suppress(*[AccessError] * bool(scope.files)):
            return dict(read_settings(scope.root).get("attrs", {}))
        return {}

    def read(self, id: str, start: int | None = None, stop: int | None = None) -> Array:
        """Frames `start` to `stop` of the array, by NumPy's slice rules, on its time axis."""
        ends = [as_end("start", start)], [as_end("stop", stop)]
        try:
            return self._use([id], ends, partial(read_arrays, handles=self._handles))[0]
        finally:
            self._handles._count_read()

    def read_batch(
        self,
        ids: Iterable[str],
        starts: Ends = None,
        stops: Ends = None,
        pad_value: Any = 0.0,
        out: Array | None = None,
        *,
        threads: int = 1,
    ) -> tuple[Array, Array]:
        """As `Reader.read_batch`, by id."""
        ids = as_list("ids", ids)
        ends = as_ends("starts", starts, len(ids)), as_ends("stops", stops, len(ids))
        read = partial(
            read_padded, handles=self._handles, pad_value=pad_value, out=out, threads=threads
        )
        try:
            return self._use(ids, ends, read)
        finally:
            self._handles.end_batch()

    def batches(
        self,
        sampler: Sampler,
        *,
        crop: int | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        on_error: str = "raise",
        threads: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
    ) -> Batches:
        """Padded batches in the sampler's order, read ahead on background threads.

        `crop` takes that many frames of each array from a random start, which depends on `seed`
        (by default the sampler's) and the epoch. With `on_error="skip"`, an array that cannot be
        read is left out of its batch and counted. `threads` is 1 by default, or 4 for a URL.
        """
        loading = Loading(crop, seed, pad_value, on_error)
        if threads is None:
            threads = _REMOTE_THREADS if self._catalog.scope.root.is_remote else 1
        return Batches(
            sampler,
            partial(self._orders, sampler, loading),
            partial(self._read_order, loading),
            as_integer("threads", threads, 1),
            as_integer("prefetch_bytes", prefetch_bytes, 0),
        )

    def info(self, id: str) -> ArrayInfo:
        return ArrayInfo.of(*self._records([id])[0])

    def select(self, ids: Iterable[str] | str) -> "Store":
        """A view of the given ids, in their order, or of those that match a glob pattern."""
        if isinstance(ids, str):
            matches = re.compile(fnmatch.translate(ids)).match
            chosen = np.flatnonzero(np.fromiter(map(matches, self), bool, len(self)))
            positions = self._selection.positions[chosen] if self._selection else chosen
        else:
            positions = np.fromiter((self._find([id])[0][0] for id in ids), np.int64)
        return Store(self._catalog, self._handles, Selection(positions, self._contents()))

    def __getitem__(self, id: str) -> Array:
        return self.read(id)

    def __len__(self) -> int:
        if self._selection:
            return len(self._selection.positions)
        return self._ask(lambda index: index.count)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, id: object) -> bool:
        return self._position(id) is not None

    # Mapping's own equality would read every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store's archives now. A later read reopens them."""
        for member in self._catalog.members():
            self._handles._discard(self._catalog.location(member))

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._catalog, self._handles, self._selection)

    def __repr__(self) -> str:
        archives = len(self._catalog.members())
        kind = "view of " if self._selection else ""
        return (
            f"<{kind}Store {str(self._catalog.scope.root)!r}: {len(self):,} arrays, "
            f"{archives:,} archive{'s' * (archives != 1)}>"
        )

    # What follows is for featstore's own loaders and jobs.

    def _contents(self) -> int:
        """Equal for two stores in which the same arrays have the same positions."""
        return self._catalog.ask(lambda index: index.contents)

    def _check_contents(self, contents: int) -> None:
        if self._contents() != contents:
            raise CorruptError(
                f"{self._catalog.scope.root}: the store has changed, so positions in it no longer "
                "mean the same arrays. Open it again."
            )

    def _read_many(self, ids: Sequence[str]) -> list[Array]:
        try:
            return self._use(ids, (None, None), partial(read_arrays, handles=self._handles))
        finally:
            self._handles.end_batch()

    def _orders(self, sampler: Sampler, loading: Loading) -> Iterator[Order]:
        contents = self._contents()

        def ids_at(positions: Array) -> list[str]:
            ids = self.ids[positions]
            self._check_contents(contents)
            return ids

        if self._ids_checksum is None:
            positions = self._selection.positions if self._selection else None
            self._ids_checksum = self._ask(lambda index: index.ids_checksum(positions))
        return loading.orders(sampler, ids_at, self.lengths, self._ids_checksum)

    def _read_order(
        self, loading: Loading, order: Order, memory: Array | None = None
    ) -> Batch[Array]:
        def read(ids: list[str], starts: Any, stops: Any, pad_value: Any) -> tuple[Array, Array]:
            use = partial(read_padded, handles=self._handles, pad_value=pad_value, memory=memory)
            return self._use(ids, (starts, stops), use)

        try:
            return loading.read(read, order)
        finally:
            self._handles.end_batch()

    def _records(self, ids: Sequence[str]) -> list[tuple[str, Descriptor]]:
        """Each array's archive and descriptor."""
        read = partial(run_plans, handles=self._handles, planner=describe)
        return self._use(ids, (None, None), read)

    def _use(self, ids: Sequence[str], ends: tuple[Any, Any], read: Callable[[Requests], T]) -> T:
        try:
            return read(self._requests(ids, ends))
        except (CorruptError, MissingFileError):
            # The archives may have been rewritten since the store was opened.
            successor = self._successor(ids)
            if successor is None:
                raise
        result = read(successor._requests(ids, ends))
        warnings.warn(
            f"{self._catalog.scope.root}: archives were replaced after the store was opened, and "
            "reads now give their new arrays. Open the store again.",
            FeatstoreWarning,
            stacklevel=3,
        )
        return result

    def _successor(self, ids: Sequence[str]) -> "Store | None":
        try:
            catalog = self._catalog.successor()
            store = Store(catalog, self._handles) if catalog else None
            return store if store is not None and all(id in store for id in ids) else None
        except FeatstoreError:
            return None

    def _requests(self, ids: Sequence[str], ends: tuple[Any, Any] = (None, None)) -> Requests:
        found = self._find(ids)
        members, locate = self._catalog.members(), self._catalog.location
        locations = [locate(members[entry[1]]) for entry in found]
        return Requests(locations, [e[2] for e in found], *ends, ids, [e[3] for e in found])

    def _find(self, ids: Sequence[str]) -> list[Found]:
        found: list[Any] = self._ask(lambda index: index.find(ids))
        if self._selection:
            found = self._selection.filter(found)
        if None in found:
            kind = "selection" if self._selection else "store"
            raise UnknownIdError(
                f"{self._catalog.scope.root}: the {kind} has no array with the id "
                f"{quoted(ids[found.index(None)])}. See `store.ids`, or run `featstore ls`."
            )
        return found

    def _position(self, id: object) -> int | None:
        (found,) = self._ask(lambda index: index.find([id]))
        if found is None:
            return None
        return self._selection.rank(found[0]) if self._selection else found[0]

    def _ids_at(self, positions: Sequence[int]) -> list[str]:
        if self._selection:
            positions = self._selection.positions[list(positions)].tolist()
        return self._ask(lambda index: index.ids_at(positions))

    def _ask(self, question: Callable[[StoreIndex], T]) -> T:
        if self._selection:
            self._check_contents(self._selection.contents)
        return self._catalog.ask(question)


def open(
    source: PathLike | Iterable[PathLike],
    *,
    handles: HandleCache | None = None,
    storage_options: Options = None,
) -> Store:
    """Opens a folder, one archive, a glob pattern, a list of those, or a URL, to read by id."""
    catalog = Catalog(find_scope(source, storage_options))
    if not catalog.members() and not read_settings(catalog.scope.root):
        raise MissingFileError(
            f"{catalog.scope.root}: there are no archives (*.lca) here. Check the path, or make a "
            "store with `featstore extract` or `featstore convert`."
        )
    return Store(catalog, handles or default_cache())
