"""Runs the plans for remote archives side by side, so that a batch costs one round trip or two."""

from collections.abc import Sequence
from typing import Any

from featstore.format.header import pack_header
from featstore.reading.files import Kind, OpenFile, kind_of
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.storage.remote.ranges import RemoteSource, open_sources, read_ranges
from featstore.storage.source import Plan, Source


def open_remote(
    locations: Sequence[Location], handles: HandleCache, is_by_id: bool
) -> dict[str, OpenFile]:
    """The archives among them, by key. HDF5 files go into the cache, to be read one by one."""
    files: dict[str, OpenFile] = {}
    unknown = []
    for location in locations:
        if is_by_id:
            # The index vouches for the header, and its seals for each record: no need to look.
            files[location.key] = OpenFile(RemoteSource(location, pack_header()))
        elif file := handles._recall(location):
            files[location.key] = file
        elif not handles._holds(location):
            unknown.append(location)
    for source in open_sources(unknown):
        if kind_of(source) == Kind.HDF5:
            _keep_open(source, handles)
        else:
            files[source.location.key] = OpenFile(source)
            handles._remember(source.location, files[source.location.key])
    return files


def run_together(plans: dict[int, tuple[Any, Plan[Any]]], results: list[Any]) -> None:
    """Each round fetches what every unfinished plan needs next. Plans come with their sources."""
    replies: dict[int, Any] = dict.fromkeys(plans)
    while replies:
        needs = {}
        for position, reply in replies.items():
            try:
                needs[position] = plans[position][1].send(reply)
            except StopIteration as done:
                results[position] = done.value
        wanted = [(plans[position][0], part) for position, parts in needs.items() for part in parts]
        fetched = iter(read_ranges(wanted))
        replies = {position: [next(fetched) for _ in parts] for position, parts in needs.items()}


def _keep_open(source: Source, handles: HandleCache) -> None:
    with handles._borrow(source.location, lambda _: OpenFile(source)):
        pass
