"""`read`, through which every stored value leaves its file, and its common uses."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from featstore.codecs.decoding import Slice
from featstore.errors import FeatstoreError, TooLargeError
from featstore.format.dtypes import DType
from featstore.format.fields import Field
from featstore.format.layout import Array, Layout
from featstore.format.record import FINGERPRINT, RecordFingerprint, split_check
from featstore.reading.assembly import Padded, as_padded, as_values, decode_each, restore_axes
from featstore.reading.fetching import Failures, Fetching, ItemsFailed, Plans
from featstore.reading.files import OpenFile
from featstore.reading.kernel_pipeline import KernelPipeline
from featstore.reading.requests import FieldRead, Requests
from featstore.reading.routing import chunk_pipelines, new_pipelines, record_pipelines
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Location
from featstore.storage.source import Plan

T = TypeVar("T")
# Makes one field's result from the fetch and the field's pipeline. See assembly.py.
Assemble = Callable[[Fetching[Any], Any, FieldRead], T]

_NOWHERE = Location("/")


def read(
    requests: Requests,
    fields: Sequence[FieldRead],
    handles: HandleCache,
    assemble: Assemble[T],
    threads: int = 1,
    route: Callable[[list[Requests], int], Sequence[Any]] = new_pipelines,
) -> tuple[list[T], Failures]:
    """Fetches some fields of the items together, and assembles a result for each field.

    It also returns the errors of the items that were left out of all the results.
    """

    def make_pipelines(found: Requests) -> Sequence[Any]:
        return route([found.for_field(one.field, one.starts, one.stops) for one in fields], threads)

    results: list[T] = []
    try:
        fetched = Fetching(requests, handles, make_pipelines)
        while (done := len(results)) < len(fields):
            try:
                results.append(assemble(fetched, fetched.fetchers[done], fields[done]))
            except ItemsFailed:
                results.clear()  # The earlier fields still hold those items, or an older version.
    except MemoryError:
        raise TooLargeError(
            f"{requests.origin(0)}: the result does not fit in memory. Read a slice or a smaller "
            "batch; if the array should be small, run `featstore verify`."
        ) from None
    return results, fetched.errors


# One field, which the requests name, as arrays


def read_arrays(
    requests: Requests, handles: HandleCache, dtype: DType | None = None
) -> list[Array]:
    """Returns each item as an array of its own, with its axes as they were written."""
    field = FieldRead(requests.field, requests.starts, requests.stops, dtype)
    return read(requests, [field], handles, as_values)[0][0]


def read_padded(
    requests: Requests, handles: HandleCache, threads: int = 1, **options: Any
) -> Padded:
    """Returns the items as a padded batch. `options` are those of a `FieldRead`."""
    field = FieldRead(requests.field, requests.starts, requests.stops, **options)
    return read(requests, [field], handles, as_padded, threads)[0][0]


# Chunks that are checked but not decoded, for jobs that copy them


def fetch_each(requests: Requests, handles: HandleCache) -> list[Slice | FeatstoreError]:
    """Returns the checked chunks of each item, or its error."""
    field = FieldRead(requests.field, requests.starts, requests.stops)
    return read(requests, [field], handles, _as_slices, route=chunk_pipelines)[0][0]


def _as_slices(
    fetched: Fetching[KernelPipeline], pipeline: KernelPipeline, _: FieldRead
) -> list[Slice | FeatstoreError]:
    pipeline.check()
    fetched.confirm(pipeline)
    items = range(len(pipeline.requests.keys))
    return [fetched.errors.get(item) or pipeline.slice_of(item) for item in items]


def fetch_slices(requests: Requests) -> list[Slice]:
    """Returns the checked chunks of each item. Raises the first failure."""
    return without_errors(fetch_each(requests, default_cache()))


def fetch_slice(
    location: Location,
    key: str,
    expected: RecordFingerprint | None,
    start: int | None,
    stop: int | None,
) -> Slice:
    """Returns the checked chunks of one array."""
    fingerprints = expected and FINGERPRINT.pack(*expected)
    return fetch_slices(Requests([location], [0], [key], [start], [stop], fingerprints))[0]


@dataclass(slots=True)
class KeyedFetch:
    """Fetches an array by its key. Several whole ones can be fetched together."""

    location: Location
    key: str

    def __call__(self, start: int | None, stop: int | None) -> Slice:
        return fetch_slice(self.location, self.key, None, start, stop)

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedFetch, (self.location, self.key)

    @property
    def stored_bytes(self) -> int | None:
        """The size of the chunks, or None if the key does not list them."""
        try:
            return sum(map(abs, map(int, split_check(self.key)[0].split(",")[1:]))) or None
        except ValueError:
            return None


def fetch_together(fetches: Sequence[KeyedFetch]) -> list[Slice]:
    locations = [fetch.location for fetch in fetches]
    return fetch_slices(Requests.in_files(locations, [fetch.key for fetch in fetches]))


def fetch_just_written(archive: Location, keys: list[str]) -> list[Slice]:
    """Fetches from a local file that is still growing, which no cache may keep open."""
    (pipeline,) = chunk_pipelines([Requests([archive], [0] * len(keys), keys)], 1)
    with closing(OpenFile.open(archive)) as file:
        pipeline.begin(0, file)
        pipeline.read(0, file.source, must_wait=True)
        pipeline.check()
        if errors := list(pipeline.take_failures().values()):
            raise errors.pop(0)
        return list(map(pipeline.slice_of, range(len(keys))))


def decode_apart(slices: Sequence[Slice], pooled: bool = False) -> list[Array]:
    """Decodes each slice into a new array, with its axes as they were written.

    Arrays that are dropped together can be `pooled`: they share memory that the next call reuses.
    """
    pipeline = KernelPipeline(Requests([_NOWHERE], [0] * len(slices), [""] * len(slices)), 1)
    for item, piece in enumerate(slices):
        pipeline.adopt(item, piece)
    frames, forms = decode_each(pipeline, None, pooled=pooled)
    if errors := [error for _, error in sorted(pipeline.take_failures().items())]:
        raise errors.pop(0)
    return list(map(restore_axes, frames, forms))


def decode_slice(piece: Slice) -> Array:
    return decode_apart([piece])[0]


# What describes the items, without their values


def read_layouts(
    requests: Requests, fields: Sequence[Field], handles: HandleCache
) -> list[list[Layout | None]]:
    """Returns each item's layout in each field, by fetching none of its frames.

    An item that is damaged, or 0-d and so without a time axis, may have None.
    """
    no_frames = [0] * len(requests.keys)

    def make_pipelines(found: Requests) -> Sequence[KernelPipeline]:
        return record_pipelines([found.for_field(one, no_frames, no_frames) for one in fields], 1)

    fetched = Fetching(requests, handles, make_pipelines)
    results = []
    for field, pipeline in zip(fields, fetched.fetchers, strict=True):
        items, layouts, layout_of = fetched.requests.known_layouts(field)
        known = dict(zip(items.tolist(), map(layouts.__getitem__, layout_of), strict=True))
        for item in range(len(no_frames)):
            if item not in known and item not in fetched.errors:
                known[item] = pipeline.slice_of(item).layout
        results.append(list(map(known.get, range(len(no_frames)))))
    return results


def run_plans(
    requests: Requests, handles: HandleCache, planner: Callable[[OpenFile, Requests, int], Plan[T]]
) -> list[tuple[Location, T] | FeatstoreError]:
    """Returns each item's archive and the result of its plan, or its error."""
    fetched = Fetching(requests, handles, lambda located: [Plans(located, planner)])
    found, locate = fetched.fetchers[0].results, fetched.requests.location
    return [fetched.errors.get(n) or (locate(n), found[n]) for n in range(len(requests.keys))]


def without_errors(found: list[T | FeatstoreError]) -> list[T]:
    """Returns the list if it holds no error. Otherwise empties it, and raises the first."""
    results: list[Any] = found
    for number in range(len(found)):
        if isinstance(found[number], FeatstoreError):
            results[:] = [found[number]]  # An error that its own frames can reach forms a cycle.
            raise results.pop()
    return results
