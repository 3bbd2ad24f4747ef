"""`read`, through which every stored value leaves its file, and its common uses."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from featstore.codecs.decoding import Slice, decoding_error, fetch_of
from featstore.errors import FeatstoreError, TooLargeError
from featstore.format import zstd
from featstore.format.dtypes import dtype_of
from featstore.format.fields import Field
from featstore.format.layout import Array, Layout
from featstore.format.record import split_check
from featstore.reading.chained import ChainedPipeline, ChainedRequests, Fetched
from featstore.reading.fetching import Failures, Fetching, Planner
from featstore.reading.pipeline import ItemsFailed, Pipeline
from featstore.reading.requests import FieldRead, Requests
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Location
from featstore.storage.source import without_errors as without_errors

T = TypeVar("T")
Assemble = Callable[[Fetched, FieldRead], T]  # makes one field's result. See assembly.py.


def read(
    requests: Requests,
    fields: Sequence[FieldRead],
    handles: HandleCache,
    assemble: Assemble[T],
    threads: int = 1,
) -> tuple[list[T], Failures]:
    """Fetches some fields of the items together, and assembles a result for each field.

    It also returns the errors of the items that were left out of all the results.
    """
    try:
        fetched: Fetched
        if isinstance(requests, ChainedRequests):
            fetched = ChainedPipeline(requests, fields, threads)
        else:
            fetched = Pipeline(requests, fields, handles, threads)
        while True:
            results: list[T] = []
            try:
                for field in fields:
                    fetched.number = len(results)
                    results.append(assemble(fetched, field))
                return results, fetched.errors
            except ItemsFailed:
                continue  # The earlier fields still hold the items, or an older version.
    except MemoryError:
        raise TooLargeError(
            f"{requests.origin(0)}: the result does not fit in memory. Read a slice or a smaller "
            "batch; if the array should be small, run `featstore verify`."
        ) from None


# Chunks that are checked but not decoded, for jobs that copy them


def fetch_each(requests: Requests, handles: HandleCache) -> list[Slice | FeatstoreError]:
    """Returns the checked chunks of each item, or its error."""
    field = FieldRead(requests.field, requests.starts, requests.stops)
    return read(requests, [field], handles, _as_slices)[0][0]


def _as_slices(fetched: Fetched, _: FieldRead) -> list[Slice | FeatstoreError]:
    assert isinstance(fetched, Pipeline)
    return fetched.checked_slices()


def fetch_slices(requests: Requests) -> list[Slice]:
    """Returns the checked chunks of each item. Raises the first failure."""
    return without_errors(fetch_each(requests, default_cache()))


@dataclass(slots=True)
class KeyedFetch:
    """Fetches an array by its key. Several whole ones can be fetched together."""

    location: Location
    key: str

    def __call__(self, start: int | None, stop: int | None) -> Slice:
        return fetch_slices(Requests([self.location], [0], [self.key], [start], [stop]))[0]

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
    """Fetches from a local file that is still growing, which no shared cache may keep open."""
    with closing(HandleCache(1)) as handles:
        return without_errors(fetch_each(Requests([archive], [0] * len(keys), keys), handles))


def decode_apart(slices: Sequence[Slice], pooled: bool = False) -> list[Array]:
    """Decodes each slice into a new array, with its axes as they were written.

    Arrays that are dropped together can be `pooled`: they share memory that the next call reuses.
    """
    fetch = fetch_of(slices)
    arrays = fetch.values(0, None, 0, False, pooled, dtype_of, zstd.decompress_many)
    if arrays is None:
        raise decoding_error(slices[fetch.take_failures()[0][1]])
    return arrays


def decode_slice(piece: Slice) -> Array:
    return decode_apart([piece])[0]


# What describes the items, without their values


def read_layouts(
    requests: Requests, fields: Sequence[Field], handles: HandleCache
) -> list[list[Layout | None]]:
    """Returns each item's layout in each field, by fetching none of its frames.

    An item that is damaged, or 0-d and so without a time axis, may have None.
    """
    items = range(len(requests.keys))
    if requests.rows and not any(requests.keys):  # The store's index has the layouts of rows.
        rows = requests.rows
        layouts: list[Layout | None] = [coding.layout for coding in rows.codings]
        return [[layouts[n] for n in rows.coding_of[:, one.slot].tolist()] for one in fields]

    def as_layouts(fetched: Fetched, _: FieldRead) -> list[Layout | None]:
        return [None if item in fetched.errors else fetched.layout_of(item) for item in items]

    no_frames = [0] * len(items)
    reads = [FieldRead(field, no_frames, no_frames) for field in fields]
    return read(requests, reads, handles, as_layouts)[0]


def run_plans(
    requests: Requests, handles: HandleCache, planner: Planner[T]
) -> list[tuple[Location, T] | FeatstoreError]:
    """Returns each item's archive and the result of its plan, or its error."""
    fetched = Fetching(requests, [], handles, planner=planner)
    found, locate = fetched.results, fetched.requests.location
    return [fetched.errors.get(n) or (locate(n), found[n]) for n in range(len(requests.keys))]
