"""`Transport`, which makes one attempt at one exact request, and the checks of a server's reply."""

import re
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, Protocol

from featstore.errors import (
    AccessError,
    ExistsError,
    FeatstoreError,
    MissingFileError,
    StorageError,
)
from featstore.storage.location import Location
from featstore.storage.source import ByteRange

MAX_REQUESTS = 64
CONNECT_SECONDS = 15
READ_SECONDS = 30
LAST_BYTE = ByteRange(-1, 1)  # The reply to this range tells the size of the file.
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19}|\*)", re.IGNORECASE)
_UNCHANGING = {"", "identity", "aws-chunked"}  # S3 reports the last for an upload that it decoded.
# A quota in the RateLimit header that has no requests left, and the seconds until it is renewed.
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")

Write = Callable[[bytes], object]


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
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        """Passes the bytes of the range, or of the whole file, to `write`.

        If the caller checks the bytes by their fingerprints, the reply need not have a version.
        """

    def forget(self, location: Location) -> None:
        """Drops anything that would lead to an older version of the file. By default, nothing."""
        return None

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


def status_error(location: Location, status: int, headers: Any) -> Exception:
    waits = [int(seconds) + 1 for seconds in _SPENT_QUOTA.findall(headers.get("ratelimit", ""))]
    retry_after = headers.get("retry-after") or (str(max(waits)) if waits else None)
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
    write: Write,
) -> Reply:
    """Checks an HTTP reply against its request, passes on its body, and then checks its length."""
    version = headers.get("etag") or headers.get("last-modified") or ""
    declared = int(text) if (text := headers.get("content-length", "")).isdigit() else None
    span = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    size = int(span[3]) if span and span[3] != "*" else None
    if status == 416 and part:  # The part starts past the end.
        return Reply(0 if size is None and part.offset <= 0 else size, "")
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
    names = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
    return str(next((details[name] for name in names if details.get(name)), ""))
