"""The transports for any other fsspec file system, and for the Hugging Face Hub."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import fsspec
from fsspec.caching import BaseCache
from fsspec.implementations.cached import CachingFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from featstore.errors import MissingExtraError, StorageError, UsageError
from featstore.storage.location import Location, redact
from featstore.storage.remote.transport import (
    MAX_REQUESTS,
    HttpTransport,
    Reply,
    TooLongError,
    TransientError,
    Transport,
    Write,
    describe_error,
    request_headers,
    status_error,
    version_in,
)
from featstore.storage.source import UNKNOWN_SIZE, ByteRange

T = TypeVar("T")
_PIECE_BYTES = 2**23  # of one call to a file system
_MAX_LINKS = 2**14
_MAX_REDIRECTS = 5
_RECENT_SECONDS = 60  # An older link is not trusted to tell a file's version.


async def _share(
    running: dict[str, asyncio.Task[T]], key: str, work: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Starts the work, unless it is already running under this key, and awaits its result."""

    def finish(task: asyncio.Task[T]) -> None:
        del running[key]
        if not task.cancelled():
            task.exception()  # asyncio would log an error that no one was left to receive.

    if key not in running:
        running[key] = asyncio.create_task(work())
        running[key].add_done_callback(finish)
    return await asyncio.shield(running[key])


class FileSystemTransport(Transport):
    """An fsspec file system, called on threads. It does its own retries."""

    def __init__(self, location: Location) -> None:
        try:
            self._files = fsspec.url_to_fs(location.path, **location.options)[0]
        except ImportError as error:
            raise MissingExtraError(f"{location}: {error}") from None
        except OSError as error:
            raise describe_error(location, "open it", error) from None
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"{location}: fsspec cannot use this URL: {redact(str(error))}"
            ) from None
        # Only asynchronous ones are known to be safe under threads. Tar files have one cursor.
        threads = MAX_REQUESTS if type(self._files).async_impl else 1
        self._threads = ThreadPoolExecutor(threads, "featstore-fetch")
        self._describing: dict[str, asyncio.Task[Any]] = {}

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        """Asks for the file's details only where it must, since that costs one or two requests."""
        path = location.inner
        try:
            if is_checked and part and part.offset > 0:
                with suppress(Exception):  # The details will show if the range is past the end.
                    data = await self._run(self._read, path, part.offset, part.offset + part.size)
                    if len(data) == part.size:
                        write(data)
                        return Reply(UNKNOWN_SIZE, "")
            details = await _share(self._describing, path, partial(self.call, "info", path))
            if details["type"] == "directory":
                raise FileNotFoundError
            start, size = part or (0, details["size"])
            stop = min(start + size, details["size"])
            for at in range(start, stop, _PIECE_BYTES):
                data = await self._run(self._read, path, at, min(at + _PIECE_BYTES, stop))
                if len(data) != min(_PIECE_BYTES, stop - at):
                    raise TransientError("a short read")
                write(data)
        except (TransientError, TooLongError):
            raise
        except Exception as error:
            raise describe_error(location, "read it", error) from None
        return Reply(details["size"], version_in(details))

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self._files.invalidate_cache()
        # A cache would look for a file in its folder's listing, which a web server does not have.
        is_cache = isinstance(self._files, CachingFileSystem)
        files = self._files.fs if is_cache and method == "info" else self._files
        function = self._find if method == "find" else getattr(files, method)
        return await self._run(partial(function, *arguments, **options))

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def _read(self, path: str, start: int, stop: int) -> Any:
        """Reads exactly one range. fsspec's default `cat_file` would read megabytes ahead."""
        files = self._files
        has_its_own = type(files).cat_file is not AbstractFileSystem.cat_file
        if has_its_own or type(files).async_impl or isinstance(files, CachingFileSystem):
            return files.cat_file(path, start=start, end=stop)
        with files.open(path, "rb") as file:
            if isinstance(file, AbstractBufferedFile) and file.cache.name != "all":
                # Several file systems ignore the `cache_type` that is passed to `open`.
                file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
            file.seek(start)
            return file.read(stop - start)

    def _find(self, root: str, detail: bool) -> dict[str, dict[str, Any]]:
        """Lists a tree of folders. fsspec's `find` silently skips one that it fails to list."""
        found, pending, seen = {}, [self._files._strip_protocol(root)], set()
        while pending:
            with suppress(FileNotFoundError):
                for entry in self._files.ls(pending.pop(), detail=detail):
                    if entry["type"] != "directory":
                        found[entry["name"]] = entry
                    elif entry["name"] not in seen:  # Some list a folder within itself.
                        seen.add(entry["name"])
                        pending.append(entry["name"])
        return found


class _Link(NamedTuple):
    """Where a file's bytes are served."""

    url: str
    headers: dict[str, str]  # with the user's token only if the URL is the Hub's own
    made_at: float


class HubTransport(FileSystemTransport):
    """The Hugging Face Hub, which limits the rate of requests.

    It redirects a file's URL to a signed one on another host. That link is reused until it expires.
    """

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._http = HttpTransport({})
        self._links: dict[str, _Link] = {}
        self._linking: dict[str, asyncio.Task[_Link]] = {}

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        if not part:
            return await super().get(location, part, write, is_checked)
        path = location.path
        link = self._links.get(path)
        # A file that is only read from its start, such as an index, gets no link to go stale.
        is_recent = link and time.monotonic() < link.made_at + _RECENT_SECONDS
        if is_checked or part.offset > 0 or is_recent:
            for _ in range(2):
                link = self._links.get(path) or await _share(
                    self._linking, path, partial(self._make_link, location)
                )
                try:
                    return await self._http.fetch(location, link.url, link.headers, part, write)
                except StorageError:  # The link may have expired.
                    if self._links.get(path) is link:
                        self.forget(location)
        self.forget(location)
        link = await self._on_hub(location)
        return await self._http.fetch(location, link.url, link.headers, part, write)

    def forget(self, location: Location) -> None:
        self._links.pop(location.path, None)

    async def close(self) -> None:
        await super().close()
        await self._http.close()

    async def _on_hub(self, location: Location) -> _Link:
        """Returns the URL and the headers that huggingface_hub would use."""
        from huggingface_hub.utils import build_hf_headers

        try:
            url = await self._run(self._files.url, location.inner)
            if "/resolve/" not in url:  # It is a folder's web page.
                raise FileNotFoundError
            headers = await self._run(partial(build_hf_headers, token=self._files.token))
        except Exception as error:
            self._files.invalidate_cache()
            raise describe_error(location, "read it", error) from None
        return _Link(url, headers, time.monotonic())

    async def _make_link(self, location: Location) -> _Link:
        link = await self._on_hub(location)
        for _ in range(_MAX_REDIRECTS):
            if not (target := await self._redirect_of(location, link)):
                break
            is_on_hub = urlsplit(target)[:2] == urlsplit(link.url)[:2]
            link = _Link(target, link.headers if is_on_hub else {}, link.made_at)
            if not is_on_hub:
                break
        self._links[location.path] = link
        if len(self._links) > _MAX_LINKS:
            del self._links[next(iter(self._links))]
        return link

    async def _redirect_of(self, location: Location, link: _Link) -> str | None:
        # The signature may cover the range of a GET, so that is only for a mirror that lacks HEAD.
        for method, more in (("HEAD", {}), ("GET", request_headers(ByteRange(0, 1)))):
            async with self._http.request(
                location, method, link.url, link.headers | more, allow_redirects=False
            ) as reply:
                status, headers = reply.status, reply.headers
            if status not in (405, 501):
                break
        if status >= 400:
            raise status_error(location, status, headers)
        is_redirect = status >= 300 and "location" in headers
        return urljoin(link.url, headers["location"]) if is_redirect else None
