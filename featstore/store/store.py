"""`Store`: a read-only mapping from ids to arrays, or to samples."""

import fnmatch
import operator
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from featstore.arguments import as_integer, as_position, as_positions
from featstore.errors import AccessError, UnsupportedError, UsageError, quoted
from featstore.format.fields import IDS, PLAIN, Field, check_known, check_named, field_label, listed
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.loading.frame_batches import FrameBatches
from featstore.loading.frame_order import DEFAULT_BUFFER_BYTES
from featstore.loading.prefetch import (
    DEFAULT_PREFETCH_BYTES,
    Batches,
    BatchRequest,
    Prefetcher,
    batch_requests,
    log_skipped,
)
from featstore.loading.progress import OMITTED_0, OMITTED_1
from featstore.loading.schedule import ForeignSchedule, Sampler
from featstore.reader import EndsLike
from featstore.reading.assembly import as_padded
from featstore.reading.requests import DTypeLike, FieldRead, as_dtype, as_end, as_list, plain_read
from featstore.runs import PAGE_IDS
from featstore.storage.handles import HandleCache, default_cache, discard_handle
from featstore.storage.location import CacheOptions, Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.batches import BatchReader, StoreBatch, as_dict
from featstore.store.catalog import Catalog, open_catalog
from featstore.store.members import find_scope
from featstore.store.options import ReadOptions, check_plain, choose_fields
from featstore.store.samplers import frames_among, schedule_among
from featstore.store.samples import ArrayInfo, Part, SampleInfo, Samples
from featstore.store.tables import StoreSequence, arrow_reader, read_column
from featstore.store.view import View
from featstore.types import ByField, OnError, Padding, Value

if TYPE_CHECKING:
    import pyarrow
    import typing_extensions

    # What a loop gets: the result of its transform, or by default the batch as it was read.
    B = typing_extensions.TypeVar("B", default=StoreBatch[Array])
    F = typing_extensions.TypeVar("F", default=Value)

    class Info(ArrayInfo, SampleInfo):
        """The type of `store.info`: an `ArrayInfo` or a `SampleInfo`. See `Value`."""

    class BatchRead(tuple[Array, ...], dict[str, Any]):  # type: ignore[misc]
        """The type of `store.read_batch`: a tuple for arrays, or a dict for samples."""

        def __getitem__(self, key: Any) -> Any: ...

    class Column(np.ndarray[tuple[Any, ...], np.dtype[Any]], list[Any]):  # type: ignore[misc]
        """The type of `store.column`: an array or a list."""
else:
    B = F = TypeVar("B")


class Ids(Sequence[str]):
    """`store.ids`: a sequence that makes each id's string only when asked for it.

    It compares equal to a list or tuple of the same ids.
    """

    def __init__(self, view: View) -> None:
        self._view, self._count = view, len(view)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice | Iterable[int]) -> list[str]: ...
    def __getitem__(self, position: Any) -> str | list[str]:
        """Also takes a list of positions, such as a sampler's batch, or a mask."""
        if isinstance(position, slice):
            return self._view.ids_at(range(self._count)[position])
        if hasattr(position, "tolist") and not getattr(position, "ndim", 0):
            position = position.tolist()
        if isinstance(position, Iterable):
            return self._view.ids_at(as_positions(position, self._count).tolist())
        if isinstance(position, bool):
            raise UnsupportedError("a position is a whole number, not True or False.")
        return self._view.ids_at([as_position(position, self._count)])[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, self._count, PAGE_IDS):
            yield from self[start : start + PAGE_IDS]

    def __contains__(self, id: object) -> bool:
        return self._view.find([id]) != [-1]

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        (position,) = self._view.find([value])
        if position not in range(self._count)[start:stop]:
            raise ValueError(f"{quoted(value)} is not among the ids")
        return position

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ids | list | tuple):
            return NotImplemented
        return len(other) == self._count and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        shown = list(map(quoted, self[:3]))
        if self._count > 3:
            shown.append("...")
        return f"<{self._count:,} ids: {', '.join(shown)}>"


class Store(Mapping[str, Value]):
    """A read-only mapping from ids to arrays or samples, made by `featstore.open`.

    Its ids are a snapshot: open it again to see later additions. Threads may share one. It pickles
    small, and its copies in workers share one index.
    """

    def __init__(self, catalog: Catalog, handles: HandleCache) -> None:
        view = View(catalog, handles, catalog.fields)
        self._samples = Samples([Part(view, {field.name: field for field in view.fields})])

    @classmethod
    def _of(cls, samples: Samples) -> "Store":
        store = cls.__new__(cls)
        store._samples = samples
        return store

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the samples' fields. Empty for plain arrays."""
        return () if self._samples.is_plain else tuple(self._samples.fields)

    def field(self, name: str) -> "Store":
        """Returns a view of one field of the samples, as a store of plain arrays."""
        check_named(self, name, self._samples.fields)
        check_known("store.field", [name], self._samples.fields)
        return Store._of(self._samples.only(name))

    @property
    def ids(self) -> Ids:
        """The ids in the store's order: by their archives' relative paths, and then as written."""
        return Ids(self._samples.first)

    @property
    def lengths(self) -> Array:
        """Each array's number of frames, in the order of `ids`. Read-only.

        For samples, those of the first array field.
        """
        return self._samples.lengths

    @cached_property
    def shapes(self) -> Array:
        """Each array's shape as a row, in the order of `ids`. Read-only. It reads no values.

        An array with fewer axes than another has -1 for those that it lacks. For samples, they are
        those of the first array field.
        """
        view, field = self._samples.source_of(self._samples.leading(self._samples.fields))
        return view.shapes(field)

    @property
    def attrs(self) -> dict[str, Any]:
        """The settings that the job which made the store recorded."""
        scope = self._samples.first.catalog.scope
        try:
            return dict(read_settings(scope.root).get("attrs", {}))
        except AccessError:
            # Access to some archives, as by signed URLs, need not extend to their folder.
            if scope.files:
                return {}
            raise

    def read(
        self,
        id: str,
        start: int | None = None,
        stop: int | None = None,
        *,
        dtype: DTypeLike = None,
        fields: Iterable[str] | None = None,
    ) -> Value:
        """Returns frames `start` to `stop` of an array's time axis, by NumPy's slice rules.

        `dtype` casts them, as in `read_batch`. A sample is returned as a dict of its `fields`, by
        default all.
        """
        samples = self._samples
        chosen, is_default = samples.fields, dtype is None and fields is None
        if not samples.is_plain:
            _refuse_for_samples(start=start, stop=stop)
            chosen = chosen if is_default else _choose(samples, dtype=dtype, fields=fields)
        elif not (is_default and start is None and stop is None):
            field = chosen[PLAIN.name].field
            check_plain(field, fields, dtype=dtype)
            ends = [as_end("start", start)], [as_end("stop", stop)]
            chosen = {PLAIN.name: FieldRead(field, *ends, as_dtype(dtype))}
        value: Value = samples.read_item(id, chosen)
        return value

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
        padding: ByField[Padding] = "right",
        pad_to_multiple: ByField[int] | None = None,
        masks: ByField[bool] = False,
    ) -> "BatchRead":
        """As `Reader.read_batch`, by id. For samples, it returns a dict, as `batches` yields."""
        ids, threads = as_list("ids", ids), as_integer("threads", threads, 1)
        samples = self._samples
        options = {"pad_value": pad_value, "dtype": dtype, "masks": masks}
        options |= {"padding": padding, "pad_to_multiple": pad_to_multiple}
        if not samples.is_plain:
            chosen = _choose(samples, fields=fields, **options)
            _refuse_for_samples(starts=starts, stops=stops, out=out)
            padded = samples.read(samples.by_id(ids), chosen, as_padded, threads)[0]
            return cast("BatchRead", {IDS: ids, **as_dict(padded, chosen)})
        field = samples.fields[PLAIN.name].field
        check_plain(field, fields, **options)
        read = plain_read(field, len(ids), starts, stops, dtype, pad_value, out)
        read = read.padded_as(padding, pad_to_multiple, masks)
        padded = samples.read(samples.by_id(ids), {PLAIN.name: read}, as_padded, threads)[0]
        return cast("BatchRead", padded[PLAIN.name].as_tuple(read))

    def batches(
        self,
        sampler: Sampler | None = None,
        *,
        crop: ByField[int] | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        dtype: DTypeLike = None,
        on_error: OnError = "raise",
        threads: int | None = None,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        fields: Iterable[str] | None = None,
        ids: bool = True,
        transform: "Callable[[Any, np.random.Generator], B] | None" = None,
        padding: ByField[Padding] = "right",
        pad_to_multiple: ByField[int] | None = None,
        masks: ByField[bool] = False,
        rates: Mapping[str, float] | None = None,
        batch_size: int | None = None,
        max_frames: int | None = None,
        shuffle: bool | None = None,
        bucketing: bool | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        equal_ranks: bool | None = None,
    ) -> Batches[B]:
        """Returns padded batches in the sampler's order, read ahead on background threads.

        Without a sampler, it makes a `BatchSampler` from `batch_size` or `max_frames` and the
        options after them. Unless you give a `seed`, the same call again starts the next epoch.

        `padding` is on the "right" or the "left", or with "none" the arrays lie end to end.
        `pad_to_multiple` rounds a batch's length up.

        `crop` takes that many frames of each array from a random start, which depends on `seed`
        (by default the sampler's) and the epoch. With `on_error="skip"`, an array that is damaged
        or of another shape is left out and counted. `dtype` casts each batch, as in `read_batch`.
        `transform(batch, rng)` runs ahead of the loop, which gets its result. `threads` batches are
        read and transformed at once. By default, large ones use this process's share of the cores.

        A batch of samples is a dict of "ids", the `fields`, and "NAME_lengths" for each array
        field. `masks` adds "NAME_mask", and no padding adds "NAME_offsets". The options for arrays
        then also take a dict by field. Crops start at the same moment: they last equally long,
        unless `rates` gives each field's frames a second.
        """
        reader = BatchReader(self._samples, ReadOptions.among(locals()))
        schedule = schedule_among(locals(), self._samples, reader)
        return Batches(Prefetcher(reader, threads, prefetch_bytes), schedule)

    def take(
        self,
        positions: Any,
        *,
        crop: ByField[int] | None = None,
        seed: int | None = None,
        pad_value: Any = 0.0,
        dtype: DTypeLike = None,
        on_error: OnError = "raise",
        fields: Iterable[str] | None = None,
        ids: bool = True,
        padding: ByField[Padding] = "right",
        pad_to_multiple: ByField[int] | None = None,
        masks: ByField[bool] = False,
        rates: Mapping[str, float] | None = None,
    ) -> StoreBatch[Array]:
        """Reads the batch that `batches` would yield for these positions, or for a mask."""
        reader = BatchReader(self._samples, ReadOptions.among(locals()), is_loader=False)
        chosen = as_positions(positions, len(self))
        if crop is None:  # Nothing is random, so this needs no epoch.
            request = BatchRequest(chosen, None, reader.measure(chosen)[0])
        else:
            request = next(batch_requests(reader, ForeignSchedule([chosen])))
        loaded = reader.load(request, None)
        log_skipped(loaded.skipped)
        return cast(StoreBatch[Array], loaded.batch)

    def frame_batches(
        self,
        batch_size: int,
        *,
        seed: int = OMITTED_0,
        epoch: int = OMITTED_0,
        rank: int = 0,
        world_size: int = OMITTED_1,
        start_batch: int = OMITTED_0,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        fields: Iterable[str] | None = None,
        dtype: DTypeLike = None,
        skip: int = 0,
        drop_last: bool = False,
        transform: "Callable[[Any, np.random.Generator], F] | None" = None,
    ) -> FrameBatches[F]:
        """Returns every frame of every array once, shuffled, in batches of `batch_size` frames.

        Runs of frames are read in a random order into a buffer of `buffer_bytes`, and drawn from
        there. The last batch may be short, unless `drop_last` leaves it out. Ranks get equally many
        frames, so up to `world_size - 1` are left out. `start_batch` skips that many of this rank's
        batches. Each pass starts the next epoch, until `set_epoch` is called. So does the same call
        again, unless you give a `seed`, an `epoch` or a `start_batch`.

        `skip` leaves out that many frames at the start of each array. `transform(batch, rng)` runs
        on the thread that makes the batches, and the loop gets its result.

        A batch of samples is a dict of the `fields`, by default all arrays and numbers. A sample's
        arrays must be equally long, and its numbers are repeated for each frame.
        """
        return FrameBatches(*frames_among(locals(), self._samples))

    def info(self, id: str) -> "Info":
        """Returns an `ArrayInfo`, or for a sample a `SampleInfo`."""
        if not self._samples.is_plain:
            return cast("Info", self._samples.info(id))
        view, field = self._samples.source_of(PLAIN.name)
        return cast("Info", ArrayInfo.of(*view.describe([id], field)[0]))

    def select(self, ids: "Iterable[str] | Iterable[int] | slice | ArrayLike") -> "Store":
        """Returns a view of some items, in the order given. An item that is repeated counts once.

        It takes ids, a glob pattern for them, positions, a slice of positions, or a mask.
        """
        return Store._of(self._samples.select(self._positions_of(ids)))

    def _positions_of(self, chosen: Any) -> Array:
        if isinstance(chosen, str):
            matches = re.compile(fnmatch.translate(chosen)).match
            return np.flatnonzero(np.fromiter(map(matches, self), bool, len(self)))
        if isinstance(chosen, slice):
            return as_positions(chosen, len(self))
        if hasattr(chosen, "to_pylist"):  # Arrow's own elements are no Python values.
            chosen = chosen.to_pylist()
        if not isinstance(chosen, Iterable):
            raise UnsupportedError(
                f"select takes ids, a pattern, positions, a slice or a mask, not {quoted(chosen)}."
            )
        first = list(islice(rest := iter(chosen), 1))
        if first and not isinstance(first[0], str | bytes):
            positions = as_positions([*first, *rest] if rest is chosen else chosen, len(self))
            if len(positions) == len(self) > 2 and positions.max() <= 1:
                raise UsageError("a mask holds True and False, not 0 and 1. Give `mask == 1`.")
            return positions
        ids = chain(first, rest)
        pages = iter(lambda: self._samples.first.positions_of(list(islice(ids, PAGE_IDS))), [])
        return np.fromiter(chain.from_iterable(pages), np.int64)

    def column(self, name: str | None = None) -> "Column":
        """Returns one field of every sample, or every plain array, in the order of `ids`.

        The result is one array for numbers and for arrays of one shape, and otherwise a list.
        """
        if name is not None:
            check_named(self, name, self._samples.fields)
        elif self.fields:
            raise UsageError(f"column needs a field's name: one of {listed(self.fields)}.")
        check_known("store.column", [name or PLAIN.name], self._samples.fields)
        return cast("Column", read_column(self._samples, name or PLAIN.name))

    def to_arrow(self, fields: Iterable[str] | None = None) -> "pyarrow.RecordBatchReader":
        """Returns a stream of Arrow batches, with a column "id" and one for each of the `fields`.

        Plain arrays are in the column "array". Arrays become nested lists, and bfloat16 and float8
        become float32. If a field is named "id", the ids are in "featstore_id".
        """
        return arrow_reader(self._samples, _choose(self._samples, fields=fields))

    def sequence(
        self, fields: Iterable[str] | None = None, dtype: DTypeLike = None
    ) -> Sequence[Value]:
        """Returns the values by position, as a picklable `Sequence`, for loaders such as Grain."""
        return StoreSequence(self._samples, _choose(self._samples, fields=fields, dtype=dtype))

    def __getitem__(self, id: str) -> Value:
        value: Value = self._samples.read_item(id, self._samples.fields)
        return value

    def values(self) -> ValuesView[Value]:
        """Returns a view of the arrays or samples. Iterating over it reads many at a time."""
        return _Values(self)

    def items(self) -> ItemsView[str, Value]:
        """As `values`, with each one's id."""
        return _Items(self)

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, id: object) -> bool:
        return self._samples.first.find([id]) != [-1]

    # Mapping's own equality would read every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store's archives now. A later read reopens them."""
        for view in self._samples.sources:
            for member in view.catalog.members():
                discard_handle(view.handles, view.catalog.location(member))

    def __getstate__(self) -> dict[str, Any]:
        return {"_samples": self._samples}

    def __repr__(self) -> str:
        view = self._samples.first
        archives = sum(len(one.catalog.members()) for one in self._samples.sources)
        kind = "" if view.selection is None else "view of "
        if len(self._samples.parts) > 1:
            kind = "joined "
        if len(view.sources) > 1:
            kind = "concatenated "
        kind = field_label(viewed_field(self).name, after=" of ") + kind
        held = f"samples of {listed(self.fields)}" if self.fields else "arrays"
        return (
            f"<{kind}Store {str(view.catalog.scope.root)!r}: {len(self):,} {held}, "
            f"{archives:,} {'archive' if archives == 1 else 'archives'}>"
        )


class _Values(ValuesView[Value]):
    _mapping: Store

    def __iter__(self) -> Iterator[Value]:
        samples = self._mapping._samples
        return iter(StoreSequence(samples, samples.fields))


class _Items(ItemsView[str, Value]):
    _mapping: Store

    def __iter__(self) -> Iterator[tuple[str, Value]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


def samples_of(store: Store) -> Samples:
    """Returns what is behind a store, for featstore's own loaders and jobs."""
    if not isinstance(store, Store):
        raise UnsupportedError(f"a store is needed here, not {quoted(store)}. Use featstore.open.")
    return store._samples


def view_of(store: Store) -> View:
    """Returns the positions behind a store. For a join, they are those of its first part."""
    return store._samples.first


def viewed_field(store: Store) -> Field:
    """Returns the field that a view from `store.field` shows, and `PLAIN` for any other store."""
    return store._samples.parts[0].fields.get(PLAIN.name, PLAIN)


def _choose(samples: Samples, **options: Any) -> dict[str, FieldRead]:
    return choose_fields(samples.fields, ReadOptions(**options))[0]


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
