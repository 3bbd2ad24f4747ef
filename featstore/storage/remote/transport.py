"""`Transport`, which makes one attempt at one request: its HTTP version, and a reply's checks."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple
from urllib import request as urllib_request
from urllib.parse import quote

from featstore.errors import (
    AccessError,
    ExistsError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    UsageError,
)
from featstore.lazy import require
from featstore.storage.location import Location
from featstore.storage.source import UNKNOWN_SIZE, ByteRange

MAX_REQUESTS = 64
CONNECT_SECONDS = 15
READ_SECONDS = 30
_MAX_RETRY_AFTER = 300  # seconds
LAST_BYTE = ByteRange(-1, 1)  # The reply to this range tells the size of the file.
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19}|\*)", re.IGNORECASE)
_UNCHANGING = {"", "identity", "aws-chunked"}  # S3 reports the last for an upload that it decoded.
# A quota in the RateLimit header that has no requests left, and the seconds until it is renewed.
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"  # A signature must reach the server exactly as given.
_STATUSES: dict[int, tuple[type[FeatstoreError], str]] = {
    401: (AccessError, "Unauthorized. Give credentials in storage_options."),
    403: (AccessError, "Forbidden. Check the credentials, and that a signed URL has not expired."),
    404: (MissingFileError, "Not Found. Check the URL."),
    410: (MissingFileError, "Gone. Check the URL."),
}
_USE_RANGES = (
    "The server ignores Range requests, so every read would download the whole file. Use one that "
    "honours them, such as nginx (`python -m http.server` does not), or copy the file here."
)

Headers = dict[str, str]
Write = Callable[[bytes], object]


class Reply(NamedTuple):
    """What a server's reply says, apart from its body."""

    size: int  # of the whole file, or UNKNOWN_SIZE
    version: str  # empty if the server gives none
    has_ended: bool = True  # Otherwise the server sent only the start of the part.


@dataclass(eq=False)
class TransientError(Exception):
    """The request may succeed if it is made again."""

    cause: str
    attempts: int = 8  # that are worth making in all. The client waits under 7 s between them.
    seconds: float = 0  # that the server asks us to wait
    advice: str = "Check the server and the network."


class ExpiredError(AccessError):
    """The credentials are no longer valid."""


class NotImplementedByServerError(StorageError):
    """The server answered 501 Not Implemented."""


class TooLongError(Exception):
    """A whole file is larger than its reader asked for."""


class Transport:
    """A connection to one kind of server. Its methods run on the client's event loop."""

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        """Passes the bytes of the range, or of the whole file, to `write`.

        If the caller checks the bytes by their fingerprints, the reply need not have a version.
        """
        raise NotImplementedError

    def forget(self, location: Location) -> None:
        """Drops anything that would lead to an older version of the file."""

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the fsspec file system."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class HttpTransport(Transport):
    """HTTP, on the session that fsspec makes from the user's options.

    fsspec's own reads retry nothing, accept short bodies, and report 403 and 503 as "not found".
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp = require("aiohttp", "http")
        from fsspec.config import apply_config, conf
        from fsspec.implementations.http import HTTPFileSystem

        options = apply_config(HTTPFileSystem, options)
        given = conf.get("http", {}).get("client_kwargs", {}) | options.get("client_kwargs", {})
        if "trust_env" in options:
            given.setdefault("trust_env", options.pop("trust_env"))
        client = {
            "timeout": self._aiohttp.ClientTimeout(
                sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS
            ),
            "auto_decompress": False,
            "requote_redirect_url": False,  # That would break a signature.
            **({} if "trust_env" in given else _proxy_options()),
            **given,
        }
        self._files = HTTPFileSystem(
            **options | {"client_kwargs": client, "asynchronous": True, "skip_instance_cache": True}
        )
        self._session: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        return await self.fetch(location, location.path, {}, part, write)

    async def fetch(
        self, at: Location, url: str, headers: Headers, part: ByteRange | None, write: Write
    ) -> Reply:
        """Fetches a range from `url`. Errors name the location `at`."""
        async with self.request(at, "GET", url, headers | request_headers(part)) as reply:
            body = reply.content.iter_any()
            return await receive(at, part, reply.status, reply.headers, body, write)

    @asynccontextmanager
    async def request(
        self, at: Location, method: str, url: str, headers: Headers, **options: Any
    ) -> AsyncIterator[Any]:
        """Makes a request, and gives aiohttp's response."""
        aiohttp, options = self._aiohttp, self._files.kwargs | options
        headers = {**options.pop("headers", {}), **headers}
        try:
            session = await asyncio.shield(self._session)
            async with session.request(method, _parsed(url), headers=headers, **options) as reply:
                yield reply
        except StorageError:
            raise
        # These errors' own messages may hold the URL's signature.
        except (aiohttp.ClientSSLError, aiohttp.TooManyRedirects) as error:
            raise StorageError(f"{at}: cannot fetch it: {type(error).__name__}.") from None
        except (ValueError, TypeError) as error:
            raise invalid_error(at, error) from None
        except (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError) as error:
            raise TransientError(type(error).__name__) from None

    async def close(self) -> None:
        await (await self._session).close()


@lru_cache(4096)
def _parsed(url: str) -> Any:
    return require("yarl", "http").URL(quote(url, _URL_CHARACTERS), encoded=True)


def _proxy_options() -> dict[str, Any]:
    """Returns the options of a session that uses the proxies named in the environment.

    aiohttp's `trust_env` would also send the passwords in `.netrc`. On macOS it would ask the
    system for its settings, which can crash a forked process.
    """
    import aiohttp
    from yarl import URL

    proxies = urllib_request.getproxies_environment()
    is_exempt = urllib_request.proxy_bypass_environment  # type: ignore[attr-defined]

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: URL, **options: Any) -> None:
            proxy = None if options.get("proxy") else proxies.get(url.scheme)
            if proxy and not is_exempt(f"{url.host}:{url.port}", proxies):
                options["proxy"] = URL(proxy if "://" in proxy else f"http://{proxy}")
            super().__init__(method, url, **options)

    return {"request_class": Request} if proxies.keys() & {"http", "https"} else {}


def range_header(part: ByteRange) -> str:
    return "bytes=-1" if part == LAST_BYTE else f"bytes={part.offset}-{part.offset + part.size - 1}"


def request_headers(part: ByteRange | None) -> Headers:
    return {"Accept-Encoding": "identity"} | ({"Range": range_header(part)} if part else {})


def invalid_error(location: Location, error: Exception) -> UsageError:
    cause = type(error).__name__
    return UsageError(f"{location}: the URL or storage_options are invalid ({cause}).")


def expired_error(location: Location, code: str | None) -> ExpiredError:
    return ExpiredError(
        f"{location}: the credentials have expired, or are not known ({code}). Renew them. "
        "featstore rereads the environment and the credentials file, but not storage_options."
    )


def status_error(location: Location, status: int, headers: Any) -> Exception:
    if status in (408, 429) or (status >= 500 and status != 501):
        attempts = 15 if status in (429, 503) else 8  # Throttling gets 90 s in all.
        return TransientError(f"status {status}", attempts, _seconds_to_wait(headers))
    kind, text = _STATUSES.get(status, (StorageError, "and featstore cannot use that."))
    return kind(f"{location}: the server answered {status} {text}")


def _seconds_to_wait(headers: Any) -> float:
    waits = [int(seconds) + 1 for seconds in _SPENT_QUOTA.findall(headers.get("ratelimit", ""))]
    seconds: float = max(waits, default=0)
    with suppress(ValueError, TypeError):
        if (text := headers.get("retry-after", ""))[:1].isdigit():
            seconds = float(text)
        elif text:
            seconds = parsedate_to_datetime(text).timestamp() - time.time()
    return min(seconds, _MAX_RETRY_AFTER)


async def receive(
    location: Location,
    part: ByteRange | None,
    status: int,
    headers: Any,
    body: AsyncIterator[bytes],
    write: Write,
) -> Reply:
    """Checks an HTTP reply against its request, passes on its body, and then checks its length."""
    version = headers.get("etag") or headers.get("last-modified") or ""
    declared = int(text) if (text := headers.get("content-length", "")).isdigit() else UNKNOWN_SIZE
    span = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    size = int(span[3]) if span and span[3] != "*" else UNKNOWN_SIZE
    if status == 416 and part:  # The part starts past the end.
        return Reply(0 if size == UNKNOWN_SIZE and part.offset <= 0 else size, "")
    if status not in (200, 206):
        raise status_error(location, status, headers)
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
        most = min(asked + part.size, size)
        if not asked == start < stop <= most:
            raise TransientError(f"bytes {start}-{stop - 1} for {range_header(part)}")
        expected, has_ended = stop - start, stop == most
    elif status == 200 and (not part or (part.offset == 0 and declared <= part.size)):
        size = expected = declared
    else:  # A proxy may send the whole file once, while it fetches the file itself.
        raise TransientError(f"status {status}", 3, advice=_USE_RANGES)
    count = 0
    async for data in body:
        count += len(data)
        if expected < count:
            break
        write(data)
    if expected not in (UNKNOWN_SIZE, count):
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
        return expired_error(location, code)
    if status == 501:
        return NotImplementedByServerError(f"{location}: cannot {action}: 501 Not Implemented.")
    builtin = FileExistsError if code == "PreconditionFailed" else type(error)
    kind, cause = kinds.get(builtin, (StorageError, code or type(error).__name__))
    return kind(f"{location}: cannot {action}: {cause}.")


def version_in(details: dict[str, Any]) -> str:
    names = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
    return str(next((details[name] for name in names if details.get(name)), ""))
