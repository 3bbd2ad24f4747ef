"""Cuts a stream into runs that may be in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def bounded_runs(
    items: Iterable[T], size_of: Callable[[T], int], most_items: int, enough_bytes: int
) -> Iterator[list[T]]:
    """A run ends with the item that fills it, so nothing is taken from the stream ahead of it."""
    run, size = [], 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if len(run) == most_items or size >= enough_bytes:
            yield run
            run, size = [], 0
    if run:
        yield run
