"""Groups records so that a group's descriptors may be in memory together."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from featstore.errors import UsageError
from featstore.format.record import parse_key
from featstore.runs import bounded_runs

T = TypeVar("T")
PAGE_RECORDS = 1024
_PAGE_BYTES = 2**20  # Attributes take many times that once they are parsed.


def descriptor_pages(records: Iterable[tuple[T, str | None, str]]) -> Iterator[list[T]]:
    """Each record comes with the key before it in its archive, if that is known, and its own.

    A descriptor lies between the chunks of the two, so they tell how large it can be.
    """
    sized = ((record, _room(before, key)) for record, before, key in records)
    for page in bounded_runs(sized, lambda pair: pair[1], PAGE_RECORDS, _PAGE_BYTES):
        yield [record for record, _ in page]


def _room(before: str | None, key: str) -> int:
    try:
        start, end = parse_key(key)[0], parse_key(before)[-1] if before else 0
    except UsageError:  # Reading the array will report it.
        return _PAGE_BYTES
    return start - end if end <= start else start
