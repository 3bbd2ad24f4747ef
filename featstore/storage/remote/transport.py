"""Transports, which make one attempt at one exact request, and the checks of a server's reply."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote
from urllib.request import getproxies

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from featstore.errors import (
    AccessError,
    ExistsError,
    FeatstoreError,
    MissingExtraError,
    MissingFileError,
    StorageError,
    UsageError,
)
from featstore.lazy import require
from featstore.storage.location import Location, redact
from featstore.storage.source import ByteRange

MAX_REQUESTS = 64
CONNECT_SECONDS = 15
READ_SECONDS = 30
LAST_BYTE = ByteRange(-1, 1)  # The reply to this range tells the size of the file.
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19}|\*)", re.IGNORECASE)
_UNCHANGING = {"", "identity", "aws-chunked"}  # S3 reports the last for an upload that it decoded.

_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"  # A signature must reach the server exactly as given.

_PIECE_BYTES = 2**23  # of one call to another fsspec file system


class Reply(NamedTuple):
    """What a server's reply says, apart from its body."""

    size: int | None  # of the whole file, if the server says
    version: str  # empty if the server gives none
    has_ended: bool = True  # Otherwise the server sent only the start of the part.


class TransientError(Exception):
    """The request may succeed if it is made again."""

    def __init__(self, cause: str, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class ThrottledError(TransientError):
    """The server asks us to wait."""


class RangeIgnoredError(TransientError):
    """The server sent the whole file. A proxy may do that once, while it fetches the file."""


class ExpiredError(AccessError):
    """The credentials are no longer valid."""


class MissingOrDeniedError(MissingFileError, AccessError):
    """A file is missing or forbidden. A bucket that may not be listed does not say which."""


class NotImplementedByServerError(StorageError):
    """The server answered 501 Not Implemented."""


class TooLongError(Exception):
    """A whole file is larger than its reader asked for."""


class Transport(Protocol):
    """A connection to one kind of server. Its methods run on the client's event loop."""

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        """Passes the bytes of the range, or of the whole file, to `write`."""

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the fsspec file system."""

    async def close(self) -> None: ...


def range_header(part: ByteRange) -> str:
    return "bytes=-1" if part == LAST_BYTE else f"bytes={part.offset}-{part.offset + part.size - 1}"


def request_headers(part: ByteRange | None) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Range": range_header(part)} if part else {})


def expired_cause(code: str | None) -> str:
    return (
        f"the credentials have expired, or are not known ({code}). Renew them: featstore reads "
        "the environment and the credentials file again by itself, but not storage_options"
    )


def status_error(location: Location, status: int, retry_after: str | None) -> Exception:
    if status in (429, 503):
        return ThrottledError(f"status {status}", retry_after)
    if status == 408 or (status >= 500 and status != 501):
        return TransientError(f"status {status}", retry_after)
    kind, text = _STATUSES.get(status, (StorageError, "and featstore cannot use that."))
    return kind(f"{location}: the server answered {status} {text}")


_STATUSES: dict[int, tuple[type[FeatstoreError], str]] = {
    401: (AccessError, "Unauthorized. Give credentials in storage_options."),
    403: (AccessError, "Forbidden. Check the credentials, and that a signed URL has not expired."),
    404: (MissingFileError, "Not Found. Check the URL."),
    410: (MissingFileError, "Gone. Check the URL."),
}


async def receive(
    location: Location,
    part: ByteRange | None,
    status: int,
    headers: Any,
    body: AsyncIterator[bytes],
    write: Callable[[bytes], object],
) -> Reply:
    """Checks an HTTP reply against its request, passes on its body, and then checks its length."""
    version = headers.get("etag") or headers.get("last-modified") or ""
    declared = int(text) if (text := headers.get("content-length", "")).isdigit() else None
    span = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    size = int(span[3]) if span and span[3] != "*" else None
    if status == 416 and part:  # The part starts past the end.
        return Reply(0 if size is None and part.offset <= 0 else size, "")
    if status not in (200, 206):
        raise status_error(location, status, headers.get("retry-after"))
    encodings = {name.strip() for name in headers.get("content-encoding", "").lower().split(",")}
    if part and not encodings <= _UNCHANGING:
        raise StorageError(
            f"{location}: the server sent it with Content-Encoding although asked not to, which "
            "breaks byte ranges. Turn that off for these files."
        )
    has_ended = True
    if status == 206 and part and span and span[1]:
        start, stop = int(span[1]), int(span[2]) + 1
        size, asked = (stop, start) if part == LAST_BYTE else (size, part.offset)
        most = asked + part.size if size is None else min(asked + part.size, size)
        if not asked == start < stop <= most:
            raise TransientError(f"bytes {start}-{stop - 1} for {range_header(part)}")
        expected, has_ended = stop - start, stop == most
    elif status == 200 and (
        not part or (part.offset == 0 and declared is not None and declared <= part.size)
    ):
        size, expected = declared, -1 if declared is None else declared
    else:
        raise RangeIgnoredError(f"status {status}")
    count = 0
    async for data in body:
        count += len(data)
        if 0 <= expected < count:
            break
        write(data)
    if expected not in (-1, count):
        raise TransientError(f"a body of {count:,} bytes where {expected:,} were due")
    return Reply(size, version, has_ended)


def s3_error_of(error: Exception) -> tuple[str | None, int | None]:
    """Returns the S3 error code and the HTTP status in an error from s3fs or botocore."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return None, None
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return response.get("Error", {}).get("Code"), status


def describe_error(location: Location, action: str, error: Exception) -> FeatstoreError:
    """Converts an error from fsspec, without its message, which may hold a secret."""
    if isinstance(error, FeatstoreError):
        return error
    kinds: dict[type[Exception], tuple[type[FeatstoreError], str]] = {
        FileNotFoundError: (MissingFileError, "it does not exist. Check the URL"),
        FileExistsError: (ExistsError, "it exists. Choose another name"),
        PermissionError: (AccessError, "access is forbidden. Check the credentials"),
    }
    code, status = s3_error_of(error)
    if code in EXPIRED_CODES:
        return ExpiredError(f"{location}: cannot {action}: {expired_cause(code)}.")
    if status == 501:
        return NotImplementedByServerError(f"{location}: cannot {action}: 501 Not Implemented.")
    builtin = FileExistsError if code == "PreconditionFailed" else type(error)
    kind, cause = kinds.get(builtin, (StorageError, code or type(error).__name__))
    return kind(f"{location}: cannot {action}: {cause}.")


def version_in(details: dict[str, Any]) -> str:
    names = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
    return str(next((details[name] for name in names if details.get(name)), ""))


def session_options() -> dict[str, Any]:
    timeout = require("aiohttp", "http").ClientTimeout(
        sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS
    )
    return {
        "timeout": timeout,
        "auto_decompress": False,
        "requote_redirect_url": False,  # That would break a signature.
        # Looking for a proxy costs each request a thread switch, so do it only if one is set.
        "trust_env": not getproxies().keys().isdisjoint(("http", "https")),
    }


class HttpTransport:
    """HTTP, on the session that fsspec makes from the user's options.

    fsspec's own reads retry nothing, accept short bodies, and report 403 and 503 as "not found".
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp, self._yarl = require("aiohttp", "http"), require("yarl", "http")
        from fsspec.config import apply_config, conf
        from fsspec.implementations.http import HTTPFileSystem

        options = apply_config(HTTPFileSystem, options)
        given = conf.get("http", {}).get("client_kwargs", {}) | options.get("client_kwargs", {})
        if "trust_env" in options:
            given.setdefault("trust_env", options.pop("trust_env"))
        client = session_options() | given
        self._files = HTTPFileSystem(
            **options | {"client_kwargs": client, "asynchronous": True, "skip_instance_cache": True}
        )
        self._session: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        aiohttp, options = self._aiohttp, dict(self._files.kwargs)
        headers = {**options.pop("headers", {}), **request_headers(part)}
        try:
            session = await asyncio.shield(self._session)
            url = self._yarl.URL(quote(location.path, _URL_CHARACTERS), encoded=True)
            async with session.get(url, headers=headers, **options) as reply:
                body = reply.content.iter_any()
                return await receive(location, part, reply.status, reply.headers, body, write)
        except StorageError:
            raise
        # These errors' own messages may hold the URL's signature.
        except (aiohttp.ClientSSLError, aiohttp.TooManyRedirects) as error:
            raise StorageError(f"{location}: cannot fetch it: {type(error).__name__}.") from None
        except (ValueError, TypeError) as error:
            cause = type(error).__name__
            raise UsageError(
                f"{location}: the URL or storage_options are invalid ({cause})."
            ) from None
        except (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError) as error:
            raise TransientError(type(error).__name__) from None

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    async def close(self) -> None:
        await (await self._session).close()


class OtherTransport:
    """Any other fsspec file system, called on threads. It does its own retries."""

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
            for at in range(start, stop, _PIECE_BYTES):
                data = await self.call("cat_file", path, start=at, end=min(at + _PIECE_BYTES, stop))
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
        call = partial(function, *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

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
