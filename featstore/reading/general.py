"""The general path: any file and any codec, with the checks that name what is wrong."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from featstore.archive.fetch import Seal
from featstore.codecs.decoding import Slice, decode_slices
from featstore.errors import CorruptError, StorageError
from featstore.format.layout import Array
from featstore.reading.files import OpenFile
from featstore.reading.requests import Requests
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Location
from featstore.storage.source import Plan, run_plan

T = TypeVar("T")
Planner = Callable[[OpenFile, Requests, int], Plan[T]]


def run_plans(requests: Requests, handles: HandleCache, planner: Planner[T]) -> list[T]:
    """Runs one plan for each request, and gives the results in the requests' order."""
    results: list[Any] = [None] * len(requests.keys)
    for location, positions in requests.by_file():
        for is_retry in (False, True):
            try:
                with handles._borrow(location, OpenFile.open) as file:
                    for position in positions:
                        plan = planner(file, requests, position)
                        results[position] = run_plan(plan, file.source)
                break
            except (CorruptError, StorageError):
                # The handle may be stale, as on NFS. All of the file's arrays are read again, so
                # that none comes from an older file than the others.
                handles._discard(location)
                if is_retry:
                    raise
    return results


class GeneralPart:
    """Some arrays of a batch, fetched and checked."""

    def __init__(self, requests: Requests, handles: HandleCache) -> None:
        self.slices: list[Slice] = run_plans(requests, handles, OpenFile.fetch)
        self.lengths = [piece.stop - piece.start for piece in self.slices]

    def frame_shapes(self) -> dict[tuple[int, ...], int]:
        """Each shape that a frame has, with a position that has it."""
        return {piece.layout.frame_shape: i for i, piece in reversed(list(enumerate(self.slices)))}

    def dtypes(self) -> set[np.dtype[Any]]:
        return {piece.layout.dtype for piece in self.slices}

    def decode(self, rows: Array, pad_value: Array) -> None:
        decode_slices(self.slices, [rows[i, :length] for i, length in enumerate(self.lengths)])
        for row, length in zip(rows, self.lengths, strict=True):
            row[length:] = pad_value


def fetch_slice(
    location: Location, key: str, seal: Seal | None, start: int | None, stop: int | None
) -> Slice:
    """One array's checked chunks, for copying."""
    request = Requests([location], [key], [start], [stop], None, seal and [seal])
    return run_plans(request, default_cache(), OpenFile.fetch)[0]
