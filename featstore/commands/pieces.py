"""Reads all of a store in bounded memory."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise

from featstore.archive.descriptor_pages import PAGE_RECORDS, descriptor_pages
from featstore.commands.watch import Watch
from featstore.errors import FeatstoreError, FeatstoreWarning
from featstore.format.layout import Array
from featstore.storage.access import backend_of
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.members import find_scope
from featstore.store.store import Store, view_of
from featstore.store.store import open as open_store

_PIECE_BYTES = 2**23


def open_noting_losses(location: Location) -> tuple[Store, list[str]]:
    """What `open` only warns of, such as a missing archive, is a failure for a job."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FeatstoreWarning)
        store = open_store(location.given, storage_options=location.options)
    return store, [
        str(warning.message) for warning in caught if warning.category is FeatstoreWarning
    ]


def watch_before_opening(location: Location, watch: Watch) -> None:
    """A local store reads on from an archive that replaced the one that it was opened on."""
    if backend_of(location).has_cheap_requests:
        with suppress(FeatstoreError):  # Opening it names the cause.
            scope = find_scope(location.given, None)
            watch.add(scope.locate(member.name) for member in scope.members())


def watch_opened(store: Store, watch: Watch) -> None:
    """For the archives, and the records, that came while the store was being opened."""
    watch.check()
    catalog = view_of(store).catalog
    watch.add(map(catalog.location, catalog.members()))


def described(store: Store) -> Iterator[tuple[str, ArrayInfo | FeatstoreError]]:
    for page in pages(store):
        for id, found in zip(page, view_of(store).describe(page), strict=True):
            yield id, found if isinstance(found, FeatstoreError) else ArrayInfo.of(*found)


def pages(store: Store, takes: Callable[[str], bool] = bool) -> Iterator[list[str]]:
    """The ids that it `takes`, in runs whose descriptors may be in memory together."""
    return descriptor_pages(_with_keys(store, takes))


def _with_keys(store: Store, takes: Callable[[str], bool]) -> Iterator[tuple[str, str | None, str]]:
    neighbours = (pair for pair in pairwise(chain([""], store)) if takes(pair[1]))
    while run := list(islice(neighbours, PAGE_RECORDS)):
        ids = [id for id in dict.fromkeys(chain.from_iterable(run)) if id]
        requests = view_of(store).by_id(ids)
        files = dict(zip(ids, requests.file_of, strict=True))
        keys = dict(zip(ids, requests.keys, strict=True))
        for before, id in run:
            yield id, keys[before] if files.get(before) == files[id] else None, keys[id]


def pieces_of(store: Store, info: ArrayInfo) -> Iterator[tuple[slice, Array]]:
    return read_in_pieces(info, partial(store.read, info.id))


def read_in_pieces(
    info: ArrayInfo, read: Callable[[int | None, int | None], Array]
) -> Iterator[tuple[slice, Array]]:
    """An array cut along its time axis, between its chunks."""
    size = math.prod(info.shape) * info.dtype.itemsize
    if size <= _PIECE_BYTES:
        yield slice(None), read(None, None)
        return
    frames = info.shape[info.time_axis]
    step = info.chunk_frames * max(_PIECE_BYTES * frames // (size * info.chunk_frames), 1)
    for start in range(0, frames, step):
        yield slice(start, start + step), read(start, start + step)
