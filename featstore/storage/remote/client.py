"""The event loop that bounds and retries a process's requests, and remote files as sources."""

import asyncio
import atexit
import ctypes
import logging
import random
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, TypeVar

from featstore import system
from featstore.errors import FeatstoreError, StorageError, detached
from featstore.storage.location import Location
from featstore.storage.remote.file_systems import FileSystemTransport, HubTransport
from featstore.storage.remote.s3 import S3Transport
from featstore.storage.remote.transport import (
    LAST_BYTE,
    MAX_REQUESTS,
    HttpTransport,
    Reply,
    TransientError,
    Transport,
    Write,
)
from featstore.storage.source import START_SIZE, UNKNOWN_SIZE, ByteRange, LazySource, Replies

T = TypeVar("T")
MAX_BYTES_IN_FLIGHT = 2**26
FIRST_DELAY = 0.05  # seconds. It doubles with each attempt, up to `_MAX_GROWTH` times.
_MAX_GROWTH = 400
_LOGGED_WAIT_SECONDS, _QUIET_SECONDS = 0.75, 10

MAX_REQUEST_BYTES = 2**23
_MAX_GAP = 512  # Neighbouring records have a descriptor between them.


class Client:
    """Runs requests on its own thread. Only `run` and `close` may be called from other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._transports: dict[str, Transport] = {}
        self._requests = asyncio.Semaphore(MAX_REQUESTS)
        self._has_room = asyncio.Event()
        self._bytes, self._quiet_until = 0, 0.0
        self._jitter = random.Random()  # not the module's, which the user may have seeded
        threading.Thread(target=self._loop.run_forever, name="featstore-io", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        futures = [asyncio.run_coroutine_threadsafe(work, self._loop)]
        try:
            return futures[0].result()
        finally:
            futures.pop().cancel()  # for Ctrl-C; a future left in this frame would form a cycle

    def transport(self, location: Location) -> Transport:
        """Returns the transport for a location. All web servers share one, and so do buckets."""
        scheme, options = location.scheme, location.options
        is_s3 = scheme in ("s3", "s3a")
        host = "" if location.is_http or is_s3 else _host_of(location)
        key = f"{scheme} {host} {location.key[len(location.path) :]}"
        if key not in self._transports:
            if location.is_http or is_s3:
                self._transports[key] = S3Transport(options) if is_s3 else HttpTransport(options)
            elif scheme == "hf" and find_spec("aiohttp"):
                self._transports[key] = HubTransport(location)
            else:
                self._transports[key] = FileSystemTransport(location)
        return self._transports[key]

    async def get(
        self,
        location: Location,
        part: ByteRange | None,
        start: Callable[[], Write],
        is_checked: bool = False,
    ) -> Reply:
        """Fetches a range, with retries. `start` returns a function for each attempt's bytes."""
        attempt = 1
        while True:
            try:
                return await self._attempt(location, part, start(), is_checked)
            except TransientError as error:
                cause, asked = error.cause, error.seconds
                if attempt >= error.attempts:
                    raise StorageError(
                        f"{location}: {attempt} attempts failed, the last with {cause}. "
                        + error.advice
                    ) from None
            growth = min(2 ** (attempt - 1), _MAX_GROWTH) * self._jitter.uniform(0.5, 1)
            seconds, attempt = max(asked, FIRST_DELAY * growth), attempt + 1
            # A long wait is logged, but only once for all the requests of a batch.
            if seconds >= _LOGGED_WAIT_SECONDS and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                message = "%s: waiting %.0f s to try again, after %s."
                logging.getLogger("featstore").warning(message, location, seconds, cause)
            await asyncio.sleep(seconds)

    def close(self) -> None:
        for transport in self._transports.values():
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(transport.close(), self._loop).result(1)

    async def _attempt(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        size = min(part.size, MAX_BYTES_IN_FLIGHT) if part else 0
        async with self._requests:
            while self._bytes + size > MAX_BYTES_IN_FLIGHT:
                self._has_room.clear()
                await self._has_room.wait()
            self._bytes += size
            try:
                return await self.transport(location).get(location, part, write, is_checked)
            finally:
                self._bytes -= size
                self._has_room.set()


def client() -> Client:
    """Returns this process's client, and starts it on first use."""
    with _lock:
        if not _clients:
            _clients.append(Client())
        return _clients[0]


def _host_of(location: Location) -> str:
    """Returns a URL or a chain of URLs without the path. It identifies an fsspec file system."""
    caches, _, outer = location.path.partition(location.inner)
    return caches + (outer or location.inner.split("/")[2])


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    # Finalising the parent's client here would take its sockets out of the epoll set that we share
    # with it. So it is never freed, not even at exit.
    while _clients:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_clients.pop()))


def _close() -> None:
    while _clients:
        _clients.pop().close()


_lock = threading.Lock()
_clients: list[Client] = []
system.at_fork(after_in_child=_reset_after_fork)
atexit.register(_close)


class RemoteSource(LazySource):
    """A `Source` on a server. It checks that every reply has the same version."""

    @staticmethod
    def read_each(wanted: Sequence[tuple["RemoteSource", Sequence[ByteRange]]]) -> Replies:
        return client().run(_gather([source._fetch_ranges(parts) for source, parts in wanted]))

    async def _fetch_ranges(self, parts: Sequence[ByteRange]) -> list[bytes] | FeatstoreError:
        """Fetches some ranges. Neighbours share a request, and very long ranges take several."""
        spans: list[tuple[int, int]] = []
        places = [(0, 0, 0)] * len(parts)  # each range's span, and its ends in the file
        for number in sorted(range(len(parts)), key=parts.__getitem__):
            start, size = parts[number]
            stop = max(min(start + size, self.size), start)
            if spans and start <= spans[-1][1] + _MAX_GAP:
                spans[-1] = spans[-1][0], max(spans[-1][1], stop)
            else:
                spans.append((start, stop))
            places[number] = len(spans) - 1, start, stop
        calls = [self._fetch_span(*span) for span in spans]
        try:
            fetched = [await calls[0]] if len(calls) == 1 else await _gather(calls)
        except FeatstoreError as error:
            return detached(error)
        return [fetched[n][start - spans[n][0] : stop - spans[n][0]] for n, start, stop in places]

    async def _fetch_span(self, start: int, stop: int) -> bytes:
        step = MAX_REQUEST_BYTES
        # The first part tells the file's size, which a wrong key may exceed by far.
        first = await self._fetch(start, min(start + step, stop)) if stop > start else b""
        stop = min(stop, self.size)
        rest = [self._fetch(at, min(at + step, stop)) for at in range(start + step, stop, step)]
        return b"".join([first, *await _gather(rest)]) if rest else first

    async def _fetch(self, start: int, stop: int) -> bytes:
        """Fetches one range. A server may send only its start, and is then asked for the rest."""
        pieces, at = [], start
        while True:
            data, (size, version, has_ended) = await self._request(ByteRange(at, stop - at))
            if size == UNKNOWN_SIZE and at == 0 and self.version is None:
                size = (await self._request(LAST_BYTE))[1].size
            self.note_version(size, version)
            pieces.append(data)
            at += len(data)
            if has_ended or at >= self.size:
                return b"".join(pieces)

    async def _request(self, part: ByteRange) -> tuple[bytes, Reply]:
        pieces: list[bytes] = []

        def start() -> Write:
            pieces.clear()
            return pieces.append

        reply = await client().get(self.location, part, start, self.is_checked)
        return b"".join(pieces), reply


def open_sources(locations: Iterable[Location]) -> list[RemoteSource]:
    """Opens remote files in parallel, with one request for each."""

    async def open_one(source: RemoteSource) -> RemoteSource:
        client().transport(source.location).forget(source.location)
        source.start = await source._fetch(0, START_SIZE)
        return source

    return client().run(_gather([open_one(RemoteSource(location)) for location in locations]))


async def _gather(calls: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Awaits the calls in parallel. The first failure cancels the rest."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()
