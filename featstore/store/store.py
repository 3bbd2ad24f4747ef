"""`Store`: a read-only mapping from ids to arrays, or to samples."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from featstore.arguments import as_integer, as_positions
from featstore.errors import (
    AccessError,
    UsageError,
    quoted,
)
from featstore.format.fields import check_known, listed
from featstore.format.layout import Array
from featstore.loading.batch import LoadOptions, Transform
from featstore.loading.epochs import EpochPlan, Sampler
from featstore.loading.frame_plan import DEFAULT_BUFFER_BYTES, FrameOptions
from featstore.loading.frames import FrameBatches
from featstore.loading.prefetch import DEFAULT_PREFETCH_BYTES, Batches
from featstore.loading.shares import DEFAULT_WORLD_SIZE
from featstore.once import cached_property
from featstore.reader import EndsLike
from featstore.reading.casts import DTypeLike, as_dtype
from featstore.reading.padded import BatchOptions
from featstore.reading.requests import as_end, as_ends, as_list
from featstore.storage.access import backend_of
from featstore.storage.disk_cache.options import CacheOptions
from featstore.storage.handles import HandleCache, default_cache, discard_handle
from featstore.storage.location import Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.catalog import Catalog
from featstore.store.floats import with_float_dtypes
from featstore.store.frames import StoreFrames
from featstore.store.ids import Ids
from featstore.store.info import ArrayInfo
from featstore.store.members import find_scope
from featstore.store.opening import open_catalog
from featstore.store.samples import Samples
from featstore.store.selection import Selection
from featstore.store.shapes import shapes_of
from featstore.store.view import View

_PAGE = 4096
_MAX_THREADS = 4  # by default, so that some fetch while others decode


class Store(Mapping[str, Any]):
    """Made by `featstore.open`. Its ids are a snapshot: open it again to see later additions.

    Threads may share one. It pickles small, and its copies in workers share one index.
    """

    def __init__(
        self, catalog: Catalog, handles: HandleCache, selection: Selection | None = None
    ) -> None:
        self._view = View(catalog, handles, selection)
        self._joined: Samples | None = None

    @classmethod
    def _of(cls, view: View, joined: Samples | None = None) -> "Store":
        store = cls.__new__(cls)
        store._view, store._joined = view, joined
        return store

    @cached_property
    def _samples(self) -> Samples | None:
        view = self._view
        return self._joined or (Samples.of(view) if view.fields and not view.field else None)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the samples' fields. Empty for plain arrays."""
        return tuple(self._samples.kinds) if self._samples else ()

    def field(self, name: str) -> "Store":
        """A view of one field of the samples, as a store of plain arrays."""
        if self._samples is None:
            raise UsageError(f"{self!r} holds plain arrays, so it has no field {quoted(name)}.")
        check_known("store.field", [name], self.fields)
        return Store._of(self._samples.field(name))

    @property
    def ids(self) -> Ids:
        """In the store's order: archives by relative path, then as written."""
        return Ids(self._view)

    @property
    def lengths(self) -> Array:
        """Each array's number of frames, in the order of `ids`. Read-only.

        For samples, those of the first array field.
        """
        return arrays_of(self).lengths

    @cached_property
    def shapes(self) -> Array:
        """Each array's shape as a row, in the order of `ids`. Read-only. It reads no values.

        An array with fewer axes than another has -1 for those that it lacks. For samples, they are
        those of the first array field.
        """
        view = self._samples.leading if self._samples else self._view
        if view.field and not view.field.is_array:
            return np.empty((len(view), 0), np.int64)
        return shapes_of(view)

    @property
    def attrs(self) -> dict[str, Any]:
        """The settings that the job which made the store recorded."""
        scope = self._view.catalog.scope
        # Access to some archives, as by signed URLs, need not extend to the folder that holds them.
        with suppress(*[AccessError] * bool(scope.files)):
            return dict(read_settings(scope.root).get("attrs", {}))
        return {}

    def read(
        self,
        id: str,
        start: int | None = None,
        stop: int | None = None,
        *,
        dtype: DTypeLike = None,
        fields: Iterable[str] | None = None,
    ) -> Any:
        """Frames `start` to `stop` of the array, by NumPy's slice rules, on its time axis.

        `dtype` casts them, as in `read_batch`.
        A sample comes as a dict of its `fields`, by default all.
        """
        if samples := self._samples:
            _refuse_for_samples(start=start, stop=stop)
            options = LoadOptions(dtype=dtype, fields=fields)
            return samples.read_each(samples.by_id([id]), options, is_single=True)[0]
        if (field := self._view.field) and field.is_string and (start, stop, dtype) == (None,) * 3:
            return Store._of(self._view.of_field(None)).read(id, fields=[field.name])[field.name]
        if self._view.field or fields is not None or isinstance(dtype, dict):
            self._view.check(LoadOptions(dtype=dtype, fields=fields))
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
        fields: Iterable[str] | None = None,
    ) -> Any:
        """As `Reader.read_batch`, by id. Samples come as the dict that `batches` would give."""
        ids = as_list("ids", ids)
        chosen = LoadOptions(pad_value=pad_value, dtype=dtype, fields=fields)
        if samples := self._samples:
            _refuse_for_samples(starts=starts, stops=stops, out=out)
            return samples.read_batch(ids, chosen, as_integer("threads", threads, 1))
        self._view.check(chosen)
        ends = as_ends("starts", starts, len(ids)), as_ends("stops", stops, len(ids))
        options = BatchOptions(pad_value, out, threads, dtype=chosen.dtype)
        return self._view.read_padded(self._view.by_id(ids, *ends), options)[:2]

    def batches(
        self,
        sampler: Sampler,
        *,
        crop: int | Mapping[str, int] | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        dtype: DTypeLike = None,
        on_error: str = "raise",
        threads: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        fields: Iterable[str] | None = None,
        ids: bool = True,
        transform: Transform | None = None,
    ) -> Batches:
        """Padded batches in the sampler's order, read ahead on background threads.

        `crop` takes that many frames of each array from a random start, which depends on `seed`
        (by default the sampler's) and the epoch. With `on_error="skip"`, an array that is damaged
        or of another shape is left out and counted. `threads` is 1 by default, or 4 for a URL.
        `dtype` casts each batch, as in `read_batch`. `transform(batch, rng)` runs on the thread
        that read the batch, and the loop gets its result.

        A batch of samples is a dict of "ids", the `fields`, and "NAME_lengths" for each array
        field. `crop`, `pad_value` and `dtype` then take a dict, and the crops share one place.
        """
        options = LoadOptions(crop, seed, pad_value, on_error, dtype, fields, ids, transform)
        arrays = arrays_of(self)
        plan = EpochPlan(arrays, sampler, with_float_dtypes(arrays, options))
        if threads is None:
            backends = [backend_of(view.catalog.scope.root) for view in self._views()]
            threads = min(max(backend.requests_at_once for backend in backends), _MAX_THREADS)
        threads = as_integer("threads", threads, 1)
        return Batches(plan, threads, as_integer("prefetch_bytes", prefetch_bytes, 0))

    def take(
        self,
        positions: Any,
        *,
        crop: int | Mapping[str, int] | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        dtype: DTypeLike = None,
        on_error: str = "raise",
        fields: Iterable[str] | None = None,
        ids: bool = True,
    ) -> Any:
        """The batch that `batches` would give for these positions, or for a mask, read at once."""
        options = LoadOptions(crop, seed, pad_value, on_error, dtype, fields, ids)
        plan = EpochPlan(arrays_of(self), (as_positions(positions, len(self)),), options)
        (request,) = plan.requests()
        loaded = plan.arrays.load(request, options, None)
        plan.note_delivery(loaded.skipped, request.epoch, request.number)
        return loaded.batch

    def frame_batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = DEFAULT_WORLD_SIZE,
        start_batch: int = 0,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        fields: Iterable[str] | None = None,
        dtype: DTypeLike = None,
    ) -> FrameBatches:
        """Every frame of every array once, shuffled, in batches of shape (batch_size, ...).

        Runs of frames are read in a random order into a buffer of `buffer_bytes`, and drawn from
        there. The last batch may be short. Ranks get equally many frames, so up to
        `world_size - 1` are left out. `start_batch` skips so many of this rank's batches.
        Each pass starts the next epoch, until `set_epoch` is called.

        A batch of samples is a dict of the `fields`, by default all arrays and numbers. A sample's
        arrays must be equally long, and its numbers are repeated for each frame.
        """
        options = FrameOptions(batch_size, seed, epoch, rank, world_size, start_batch, buffer_bytes)
        frames = StoreFrames(self._samples or self._view, fields, dtype)
        return FrameBatches(frames, options, min(frames.requests_at_once, _MAX_THREADS))

    def info(self, id: str) -> Any:
        """An `ArrayInfo`, or for a sample a `SampleInfo`."""
        if self._samples:
            return self._samples.info(id)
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
        if joined := self._joined and self._joined.select(positions):
            return Store._of(joined.groups[0].view, joined)
        return Store._of(self._view.select(positions))

    def __getitem__(self, id: str) -> Any:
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
        for view in self._views():
            for member in view.catalog.members():
                discard_handle(view.handles, view.catalog.location(member))

    def _views(self) -> list[View]:
        return [group.view for group in self._joined.groups] if self._joined else [self._view]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store._of, (self._view, self._joined)

    def __repr__(self) -> str:
        archives = sum(len(view.catalog.members()) for view in self._views())
        kind = "joined " if self._joined else "view of " if self._view.selection else ""
        if field := self._view.field:
            kind = f"field {quoted(field.name)} of {kind}"
        held = f"samples of {listed(self.fields)}" if self.fields else "arrays"
        return (
            f"<{kind}Store {str(self._view.catalog.scope.root)!r}: {len(self):,} {held}, "
            f"{archives:,} archive{'s' * (archives != 1)}>"
        )


def view_of(store: Store) -> View:
    """For featstore's own loaders and jobs."""
    return store._view


def samples_of(store: Store) -> Samples | None:
    return store._samples


def arrays_of(store: Store) -> View | Samples:
    return store._samples or store._view


def _refuse_for_samples(**given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise UsageError(
                f"{name} is for one array, and a sample has several fields. Choose one with "
                "`store.field(name)`."
            )


def open(
    source: PathLike | Iterable[PathLike],
    *,
    handles: HandleCache | None = None,
    storage_options: Options = None,
    cache: PathLike | None = None,
    cache_bytes: int | None = None,
    allow_missing: bool = False,
) -> Store:
    """Opens a folder, one archive, a glob pattern, a list of those, or a URL, to read by id.

    With `cache`, what is read is kept in that local folder, which takes at most `cache_bytes`.
    A store with an archive that is missing, cut or older than its index says is refused, unless
    `allow_missing` asks for what is left.
    """
    options = CacheOptions.of(cache, cache_bytes)
    catalog = open_catalog(find_scope(source, storage_options), options, allow_missing)
    return Store(catalog, handles or default_cache())
