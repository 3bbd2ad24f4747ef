"""Remote files as sources, and many of their ranges fetched at once."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from featstore.errors import CorruptError, FeatstoreError, detached
from featstore.storage.location import Location
from featstore.storage.remote.client import client
from featstore.storage.remote.transport import LAST_BYTE, Reply
from featstore.storage.source import START_SIZE, UNKNOWN_SIZE, ByteRange

T = TypeVar("T")
MAX_REQUEST_BYTES = 2**23
_MAX_GAP = 512  # Neighbouring records have a descriptor between them.


class RemoteSource:
    """It holds no connection. Every reply must come from the version that the first one did."""

    fd = -1

    def __init__(self, location: Location, start: bytes = b"") -> None:
        """Makes no request: the first reply gives the size and the version."""
        self.location, self.start = location, start
        self.size, self.stamp = UNKNOWN_SIZE, ""
        self.version: Hashable = None

    def read(self, offset: int, size: int) -> bytes:
        return read_ranges([(self, ByteRange(offset, size))])[0]

    def is_current(self) -> bool:
        return True

    def close(self) -> None:
        pass

    async def _fetch(self, part: ByteRange) -> bytes:
        data, reply = await self._request(part)
        if reply.size is None and part.offset == 0 and self.version is None:
            reply = reply._replace(size=(await self._request(LAST_BYTE))[1].size)
        self._note(reply)
        pieces, count = [data], len(data)
        while not reply.has_ended and part.offset + count < self.size:
            data, reply = await self._request(ByteRange(part.offset + count, part.size - count))
            self._note(reply)
            pieces.append(data)
            count += len(data)
        return b"".join(pieces)

    async def _request(self, part: ByteRange) -> tuple[bytes, Reply]:
        pieces: list[bytes] = []

        def start() -> Callable[[bytes], object]:
            pieces.clear()
            return pieces.append

        reply = await client().get(self.location, part, start)
        return b"".join(pieces), reply

    def _note(self, reply: Reply) -> None:
        is_other_size = self.size != UNKNOWN_SIZE and reply.size not in (None, self.size)
        if is_other_size or (reply.version and self.stamp not in ("", reply.version)):
            raise CorruptError(f"{self.location}: it was replaced during the read. Try again.")
        self.stamp = self.stamp or reply.version
        if reply.size is not None and self.version is None:
            self.size, self.version = reply.size, (reply.size, self.stamp)


def open_sources(locations: Iterable[Location]) -> list[RemoteSource]:
    """One request for each, all at once."""
    sources = list(map(RemoteSource, locations))
    starts = read_ranges([(source, ByteRange(0, START_SIZE)) for source in sources])
    for source, start in zip(sources, starts, strict=True):
        source.start = start
    return sources


def read_ranges(wanted: Sequence[tuple[RemoteSource, ByteRange]]) -> list[bytes]:
    """The first failure ends them all."""
    calls = [_fetch_ranges(source, [part]) for source, part in wanted]
    return [answers[0] for answers in client().run(_gather(calls))] if calls else []


def read_each(
    wanted: Sequence[tuple[RemoteSource, Sequence[ByteRange]]],
) -> list[list[bytes] | FeatstoreError]:
    """Many ranges of many files at once. A failure costs only its own file."""

    async def fetch(
        source: RemoteSource, parts: Sequence[ByteRange]
    ) -> list[bytes] | FeatstoreError:
        try:
            return await _fetch_ranges(source, parts)
        except FeatstoreError as error:
            return detached(error)

    return client().run(_gather([fetch(*pair) for pair in wanted])) if wanted else []


async def _fetch_ranges(source: RemoteSource, parts: Sequence[ByteRange]) -> list[bytes]:
    """Neighbouring ranges share a request, and very long ones take several."""
    spans: list[tuple[int, int]] = []
    places = [(0, 0, 0)] * len(parts)  # each range's span, and its ends in the file
    for number in sorted(range(len(parts)), key=parts.__getitem__):
        start, size = parts[number]
        stop = max(min(start + size, source.size), start)
        if spans and start <= spans[-1][1] + _MAX_GAP:
            spans[-1] = spans[-1][0], max(spans[-1][1], stop)
        else:
            spans.append((start, stop))
        places[number] = len(spans) - 1, start, stop
    calls = [_fetch_span(source, *span) for span in spans]
    fetched = [await calls[0]] if len(calls) == 1 else await _gather(calls)
    return [fetched[n][start - spans[n][0] : stop - spans[n][0]] for n, start, stop in places]


async def _fetch_span(source: RemoteSource, start: int, stop: int) -> bytes:
    if stop - start <= MAX_REQUEST_BYTES:
        return await source._fetch(ByteRange(start, stop - start)) if stop > start else b""
    # The first part tells the size, which a wrong key may exceed by far.
    first = await source._fetch(ByteRange(start, MAX_REQUEST_BYTES))
    stop = min(stop, source.size)
    starts = range(start + MAX_REQUEST_BYTES, stop, MAX_REQUEST_BYTES)
    parts = [source._fetch(ByteRange(at, min(MAX_REQUEST_BYTES, stop - at))) for at in starts]
    return b"".join([first, *await _gather(parts)])


async def _gather(calls: list[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()
