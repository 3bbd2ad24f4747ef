"""Reads all of a store in bounded memory."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from featstore.archive.descriptor_pages import PAGE_RECORDS, descriptor_pages
from featstore.archive.watch import Watch
from featstore.commands.stored_rows import RowBlock, Takes, ids_in, stretches
from featstore.errors import FeatstoreError, FeatstoreWarning
from featstore.format.layout import Array
from featstore.format.record import Descriptor, Locator
from featstore.storage.access import backend_of
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.losses import find_losses, refuse_losses
from featstore.store.members import find_scope
from featstore.store.store import Store, view_of
from featstore.store.store import open as open_store

_PIECE_BYTES = 2**23


class StoredArray(NamedTuple):
    info: ArrayInfo
    read: Callable[[int | None, int | None], Array]

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def attrs(self) -> dict[str, Any]:
        return self.info.attrs


def open_noting_losses(location: Location) -> tuple[Store, list[str]]:
    """Opens what is left. A loss, or damage that `open` only warns of, is a failure for a job."""
    found = find_losses(find_scope(location.given, location.options))
    refuse_losses(loss for loss in found if not loss.is_damage)  # It only warns of those.
    losses = [loss.message for loss in found if loss.is_damage]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FeatstoreWarning)
        store = open_store(
            location.given, storage_options=location.options, allow_missing=bool(found)
        )
    for warning in caught:
        if warning.category is FeatstoreWarning:
            losses.append(str(warning.message))
        else:
            warnings.warn(warning.message, stacklevel=2)
    return store, losses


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


def described(store: Store) -> Iterator[tuple[str, StoredArray | FeatstoreError]]:
    view = view_of(store)
    for stretch in stretches(view):
        if isinstance(stretch, RowBlock):
            yield from _described_rows(stretch)
            continue
        for page in pages(store, stretch):
            for id, found in zip(page, view.describe(page), strict=True):
                if isinstance(found, FeatstoreError):
                    yield id, found
                else:
                    yield id, StoredArray(ArrayInfo.of(*found), partial(store.read, id))


def _described_rows(block: RowBlock) -> Iterator[tuple[str, StoredArray | FeatstoreError]]:
    locator = Locator(block.layout(None), [], [], 0, 0, 0, 0)
    for row, id in enumerate(block.ids):
        try:
            record = Descriptor(id, block.attrs(row), locator, 0, block.key(None, row))
        except FeatstoreError as error:
            yield id, error
        else:
            info = ArrayInfo.of(block.location, record)
            yield id, StoredArray(info, partial(block.read, None, row))


def pages(store: Store, records: range, takes: Takes = None) -> Iterator[list[str]]:
    """The ids that it `takes`, in runs whose descriptors may be in memory together."""
    return descriptor_pages(_with_keys(store, ids_in(view_of(store), records), takes or bool))


def _with_keys(
    store: Store, every: Iterable[str], takes: Callable[[str], object]
) -> Iterator[tuple[str, str | None, str]]:
    neighbours = (pair for pair in pairwise(chain([""], every)) if takes(pair[1]))
    while run := list(islice(neighbours, PAGE_RECORDS)):
        ids = [id for id in dict.fromkeys(chain.from_iterable(run)) if id]
        requests = view_of(store).by_id(ids)
        files = dict(zip(ids, requests.file_of, strict=True))
        keys = dict(zip(ids, requests.keys, strict=True))
        for before, id in run:
            yield id, keys[before] if files.get(before) == files[id] else None, keys[id]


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
