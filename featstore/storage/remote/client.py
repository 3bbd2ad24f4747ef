"""One event loop for each process, which bounds and retries all requests."""

import asyncio
import atexit
import ctypes
import logging
import random
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any, TypeVar

from featstore.errors import StorageError
from featstore.storage import posix
from featstore.storage.location import Location
from featstore.storage.remote import http, other, s3
from featstore.storage.remote.transport import (
    MAX_REQUESTS,
    RangeIgnoredError,
    Reply,
    ThrottledError,
    TransientError,
    Transport,
)
from featstore.storage.source import ByteRange

T = TypeVar("T")
MAX_BYTES_IN_FLIGHT = 2**26
ATTEMPTS = 8
FIRST_DELAY = 0.05  # seconds; it doubles, so all attempts together wait under 7 s
THROTTLED_ATTEMPTS = 15  # These wait a minute and a half, or as long as the server asks.
MAX_RETRY_AFTER = 300
_RANGE_ATTEMPTS = 3
_MAX_GROWTH = 400
_TOLD_SECONDS, _QUIET_SECONDS = 0.75, 10


class Client:
    """Threads may share it. Everything but `run` and `close` is called on its loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._transports: dict[str, Transport] = {}
        self._requests = asyncio.Semaphore(MAX_REQUESTS)
        self._room = asyncio.Condition()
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
        scheme = location.scheme
        is_shared = location.is_http or scheme in ("s3", "s3a")
        host = "" if is_shared else _host_of(location)
        key = f"{scheme} {host} {location.key[len(location.path) :]}"
        if key not in self._transports:
            if is_shared:
                kind = http.HttpTransport if location.is_http else s3.S3Transport
                self._transports[key] = kind(location.options)
            else:
                self._transports[key] = other.OtherTransport(location)
        return self._transports[key]

    async def get(
        self,
        location: Location,
        part: ByteRange | None,
        start: Callable[[], Callable[[bytes], object]],
    ) -> Reply:
        """Calls `start` before each attempt, for a function that takes the bytes."""
        for attempt in count(1):
            try:
                return await self._attempt(location, part, start())
            except TransientError as error:
                kind, cause, asked = type(error), str(error), _seconds(error.retry_after)
            if kind is RangeIgnoredError and attempt >= _RANGE_ATTEMPTS:
                raise StorageError(
                    f"{location}: the server ignores Range requests, so every read would download "
                    "the whole file. Use a server that honours them, such as nginx (`python -m "
                    "http.server` does not), or copy the file here."
                )
            if attempt >= (THROTTLED_ATTEMPTS if kind is ThrottledError else ATTEMPTS):
                break
            delay = (
                FIRST_DELAY * min(2 ** (attempt - 1), _MAX_GROWTH) * self._jitter.uniform(0.5, 1)
            )
            self._tell_of_wait(location, cause, max(asked, delay))
            await asyncio.sleep(max(asked, delay))
        raise StorageError(
            f"{location}: {attempt} attempts failed, the last with {cause}. Check the server and "
            "the network."
        )

    def _tell_of_wait(self, location: Location, cause: str, seconds: float) -> None:
        """Once for all the requests of a batch, and not for a hiccup."""
        if seconds >= _TOLD_SECONDS and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            logging.getLogger("featstore").warning(
                "%s: waiting %.0f s to try again, after %s.", location, seconds, cause
            )

    def close(self) -> None:
        for transport in self._transports.values():
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(transport.close(), self._loop).result(1)

    async def _attempt(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        size = min(part.size, MAX_BYTES_IN_FLIGHT) if part else 0
        async with self._requests:
            async with self._room:
                await self._room.wait_for(lambda: self._bytes + size <= MAX_BYTES_IN_FLIGHT)
                self._bytes += size
            try:
                return await self.transport(location).get(location, part, write)
            finally:
                self._bytes -= size
                async with self._room:
                    self._room.notify_all()


def client() -> Client:
    with _lock:
        if not _clients:
            _clients.append(Client())
        return _clients[0]


def _host_of(location: Location) -> str:
    """All of a URL, or of a chain of them, but the path: what fsspec makes a file system from."""
    caches, _, outer = location.path.partition(location.inner)
    return caches + (outer or location.inner.split("/")[2])


def _seconds(retry_after: str | None) -> float:
    seconds = 0.0
    with suppress(ValueError, TypeError):
        text = retry_after or ""
        seconds = (
            float(text)
            if text[:1].isdigit()
            else parsedate_to_datetime(text).timestamp() - time.time()
        )
    return min(seconds, MAX_RETRY_AFTER)


def _start_afresh() -> None:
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
posix.at_fork(after_in_child=_start_afresh)
atexit.register(_close)
