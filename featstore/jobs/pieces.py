"""Reads all of a store in bounded memory."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from featstore.errors import FeatstoreError, FeatstoreWarning
from featstore.format.layout import Array
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.store import Store
from featstore.store.store import open as open_store

T = TypeVar("T")
_PIECE_BYTES = 2**23
_PAGE = 256


def open_noting_losses(location: Location) -> tuple[Store, list[str]]:
    """What `open` only warns of, such as a missing archive, is a failure for a job."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FeatstoreWarning)
        store = open_store(location.given, storage_options=location.options)
    return store, [
        str(warning.message) for warning in caught if warning.category is FeatstoreWarning
    ]


def described(store: Store) -> Iterator[tuple[str, ArrayInfo | FeatstoreError]]:
    ids = iter(store)
    while page := list(islice(ids, _PAGE)):
        for id, found in zip(page, each_or_error(store._records, page), strict=True):
            yield id, found if isinstance(found, FeatstoreError) else ArrayInfo.of(*found)


def each_or_error(
    read: Callable[[Sequence[str]], list[T]], ids: Sequence[str]
) -> Sequence[T | FeatstoreError]:
    """Reads all at once, and only if that fails one by one, so that damage costs only itself."""
    try:
        return read(ids)
    except FeatstoreError as error:
        if len(ids) == 1:
            return [error]
    return [each_or_error(read, [id])[0] for id in ids]


def pieces_of(store: Store, info: ArrayInfo) -> Iterator[tuple[slice, Array]]:
    """An array cut along its time axis, between its chunks."""
    size = math.prod(info.shape) * info.dtype.itemsize
    if size <= _PIECE_BYTES:
        yield slice(None), store[info.id]
        return
    frames = info.shape[info.time_axis]
    step = info.chunk_frames * max(_PIECE_BYTES * frames // (size * info.chunk_frames), 1)
    for start in range(0, frames, step):
        yield slice(start, start + step), store.read(info.id, start, start + step)
