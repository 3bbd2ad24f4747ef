"""Any other fsspec file system, on threads. Retries are left to it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import fsspec

from featstore.errors import MissingExtraError, UsageError
from featstore.storage.location import Location, redact
from featstore.storage.remote.transport import MAX_REQUESTS, Reply, TransientError, describe_error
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
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, "featstore-fetch")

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
        except (OSError, KeyError) as error:
            raise describe_error(location, "read it", error) from None
        return Reply(details["size"], version_in(details))

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self._files.invalidate_cache()
        call = partial(getattr(self._files, method), *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def close(self) -> None:
        self._threads.shutdown(wait=False)


def version_in(details: dict[str, Any]) -> str:
    names = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
    return str(next((details[name] for name in names if details.get(name)), ""))
