"""The general path: any file and any codec, with the checks that name what is wrong."""

from collections.abc import Callable, Sequence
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
    files = requests.by_file()
    remote = [file for file in files if file[0].is_remote]
    for group in [[file] for file in files if not file[0].is_remote] + [remote] * bool(remote):
        # A handle may be stale, as on NFS. All of a file's arrays are then read again, so that none
        # comes from an older file than the others. Remote requests have had their retries.
        stale = CorruptError if group is remote else (CorruptError, StorageError)
        for is_retry in (False, True):
            try:
                _run_group(group, requests, handles, planner, results)
                break
            except stale:
                for location, _ in group:
                    handles._discard(location)
                if is_retry:
                    raise
    return results


def _run_group(
    files: list[tuple[Location, Sequence[int]]],
    requests: Requests,
    handles: HandleCache,
    planner: Planner[Any],
    results: list[Any],
) -> None:
    opened = {}
    if files[0][0].is_remote:
        from featstore.reading.remote import open_remote, run_together

        opened = open_remote([location for location, _ in files], handles, bool(requests.seals))
        plans = {
            position: (file.source, planner(file, requests, position))
            for location, positions in files
            if (file := opened.get(location.key))
            for position in positions
        }
        run_together(plans, results)
    for location, positions in (file for file in files if file[0].key not in opened):
        with handles._borrow(location, OpenFile.open) as file:
            for position in positions:
                results[position] = run_plan(planner(file, requests, position), file.source)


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
