"""`Store`: a read-only mapping from ids to arrays."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import (
    AccessError,
    MissingFileError,
)
from featstore.format.layout import Array
from featstore.loading.batch import LoadOptions
from featstore.loading.epochs import EpochPlan, Sampler
from featstore.loading.prefetch import DEFAULT_PREFETCH_BYTES, Batches
from featstore.reader import EndsLike
from featstore.reading.casts import DTypeLike, as_dtype
from featstore.reading.padded import BatchOptions
from featstore.reading.requests import as_end, as_ends, as_list
from featstore.storage.access import backend_of
from featstore.storage.handles import HandleCache, default_cache, discard_handle
from featstore.storage.location import Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.catalog import Catalog
from featstore.store.ids import Ids
from featstore.store.info import ArrayInfo
from featstore.store.members import find_scope
from featstore.store.selection import Selection
from featstore.store.view import View

_PAGE = 4096
_MAX_THREADS = 4  # by default, so that some fetch while others decode


class Store(Mapping[str, Array]):
    """Made by `featstore.open`. Its ids are a snapshot: open it again to see later additions.

    Threads may share one. It pickles small, and its copies in workers share one index.
    """

    def __init__(
        self, catalog: Catalog, handles: HandleCache, selection: Selection | None = None
    ) -> None:
        self._view = View(catalog, handles, selection)

    @property
    def ids(self) -> Ids:
        """In the store's order: archives by relative path, then as written."""
        return Ids(self._view)

    @property
    def lengths(self) -> Array:
        """Each array's number of frames, in the order of `ids`. Read-only."""
        return self._view.lengths

    @property
    def attrs(self) -> dict[str, Any]:
        """The settings that the job which made the store recorded."""
        scope = self._view.catalog.scope
        # Access to some archives, as by signed URLs, need not extend to the folder that holds them.
        with suppress(*[AccessError] * bool(scope.files)):
            return dict(read_settings(scope.root).get("attrs", {}))
        return {}

    def read(
        self, id: str, start: int | None = None, stop: int | None = None, *, dtype: DTypeLike = None
    ) -> Array:
        """Frames `start` to `stop` of the array, by NumPy's slice rules, on its time axis.

        `dtype` casts them, as in `read_batch`.
        """
        ends = [as_end("start", start)], [as_end("stop", stop)]
        return self._view.read_one(self._view.by_id([id], *ends), as_dtype(dtype))[0]

    def read_batch(
        self,
        ids: Iterable[str],
        starts: EndsLike = None,
        stops: EndsLike = None,
        pad_value: Any = 0.0,
        out: Any = None,
        *,
        dtype: DTypeLike = None,
        threads: int = 1,
    ) -> tuple[Array, Array]:
        """As `Reader.read_batch`, by id."""
        ids = as_list("ids", ids)
        ends = as_ends("starts", starts, len(ids)), as_ends("stops", stops, len(ids))
        options = BatchOptions(pad_value, out, threads, dtype=as_dtype(dtype))
        return self._view.read_padded(self._view.by_id(ids, *ends), options)[:2]

    def batches(
        self,
        sampler: Sampler,
        *,
        crop: int | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        dtype: DTypeLike = None,
        on_error: str = "raise",
        threads: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
    ) -> Batches:
        """Padded batches in the sampler's order, read ahead on background threads.

        `crop` takes that many frames of each array from a random start, which depends on `seed`
        (by default the sampler's) and the epoch. With `on_error="skip"`, an array that is damaged
        or of another shape is left out and counted. `threads` is 1 by default, or 4 for a URL.
        `dtype` casts each batch, as in `read_batch`.
        """
        options = LoadOptions(crop, seed, pad_value, on_error, as_dtype(dtype))
        plan = EpochPlan(self._view, sampler, options)
        if threads is None:
            threads = min(backend_of(self._view.catalog.scope.root).requests_at_once, _MAX_THREADS)
        threads = as_integer("threads", threads, 1)
        return Batches(plan, threads, as_integer("prefetch_bytes", prefetch_bytes, 0))

    def info(self, id: str) -> ArrayInfo:
        return ArrayInfo.of(*self._view.describe_all([id])[0])

    def select(self, ids: Iterable[str] | str) -> "Store":
        """A view of the given ids, in their order, or of those that match a glob pattern."""
        if isinstance(ids, str):
            matches = re.compile(fnmatch.translate(ids)).match
            positions = np.flatnonzero(np.fromiter(map(matches, self), bool, len(self)))
        else:
            each = iter(ids)
            pages = iter(lambda: self._view.positions_of(list(islice(each, _PAGE))), [])
            positions = np.fromiter(chain.from_iterable(pages), np.int64)
        view = self._view.select(positions)
        return Store(view.catalog, view.handles, view.selection)

    def __getitem__(self, id: str) -> Array:
        return self.read(id)

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, id: object) -> bool:
        return id in self.ids

    # Mapping's own equality would read every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store's archives now. A later read reopens them."""
        for member in self._view.catalog.members():
            discard_handle(self._view.handles, self._view.catalog.location(member))

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._view.catalog, self._view.handles, self._view.selection)

    @property
    def _ids_at(self) -> View:
        """Release 1's pickles of `ids` ask for this, and for `_position`."""
        return self._view

    _position = _ids_at

    def __repr__(self) -> str:
        archives = len(self._view.catalog.members())
        kind = "view of " if self._view.selection else ""
        return (
            f"<{kind}Store {str(self._view.catalog.scope.root)!r}: {len(self):,} arrays, "
            f"{archives:,} archive{'s' * (archives != 1)}>"
        )


def view_of(store: Store) -> View:
    """For featstore's own loaders and jobs."""
    return store._view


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
