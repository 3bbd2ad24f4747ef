"""Any other fsspec file system, on threads. Retries are left to it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from featstore.errors import MissingExtraError, UsageError
from featstore.storage.location import Location, redact
from featstore.storage.remote.transport import (
    MAX_REQUESTS,
    Reply,
    TooLongError,
    TransientError,
    describe_error,
    version_in,
)
from featstore.storage.source import ByteRange

_STEP = 2**23


class OtherTransport:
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

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        path = location.inner
        try:
            details = await self.call("info", path)
            if details["type"] == "directory":
                raise FileNotFoundError
            start, size = part or (0, details["size"])
            stop = min(start + size, details["size"])
            for at in range(start, stop, _STEP):
                data = await self.call("cat_file", path, start=at, end=min(at + _STEP, stop))
                if len(data) != min(_STEP, stop - at):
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
        call = partial(function, *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _find(self, root: str, detail: bool) -> dict[str, dict[str, Any]]:
        """fsspec's own `find` leaves out, without a word, a folder that it fails to list."""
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
