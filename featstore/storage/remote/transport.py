"""What every kind of server must offer: one attempt at one exact request."""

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


class Reply(NamedTuple):
    size: int  # of the whole file
    version: str  # empty if the server gives none


class TransientError(Exception):
    """The request may succeed if it is made again."""

    def __init__(self, cause: str, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class TooLongError(Exception):
    """A whole file is larger than its reader asked for."""


class Transport(Protocol):
    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        """Passes on the part, or the whole file. Fewer bytes come only where the file ends."""

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """A method of the fsspec file system."""

    async def close(self) -> None: ...


def range_header(part: ByteRange) -> str:
    return f"bytes={part.offset}-{part.offset + part.size - 1}"


def status_error(location: Location, status: int, retry_after: str | None) -> Exception:
    if status in (408, 429) or (status >= 500 and status != 501):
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
    """Checks an HTTP reply against its request before taking its body, and its length after."""
    version = headers.get("etag") or headers.get("last-modified") or ""
    declared = int(text) if (text := headers.get("content-length", "")).isdigit() else None
    span, _, total = headers.get("content-range", "").removeprefix("bytes ").partition("/")
    if status == 416 and part:  # The part starts past the end.
        return Reply(int(total) if total.isdigit() else part.offset, "")
    if status not in (200, 206):
        raise status_error(location, status, headers.get("retry-after"))
    if part and headers.get("content-encoding", "identity") != "identity":
        raise StorageError(
            f"{location}: the server sent it with Content-Encoding although asked not to, which "
            "breaks byte ranges. Turn that off for these files."
        )
    if status == 206 and part and total.isdigit():
        size, expected = int(total), min(part.size, int(total) - part.offset)
        if span != f"{part.offset}-{part.offset + expected - 1}":
            raise TransientError(f"bytes {span} for {range_header(part)}")
    elif status == 200 and (
        not part or (part.offset == 0 and declared is not None and declared <= part.size)
    ):
        size = expected = -1 if declared is None else declared
    else:
        raise StorageError(
            f"{location}: the server ignores Range requests, so every read would download the "
            "whole file. Use a server that honours them, such as nginx (`python -m http.server` "
            "does not), or copy the file here."
        )
    count = 0
    async for data in body:
        count += len(data)
        if 0 <= expected < count:
            break
        write(data)
    if expected not in (-1, count):
        raise TransientError(f"a body of {count:,} bytes where {expected:,} were due")
    return Reply(count if size < 0 else size, version)


def describe_error(location: Location, action: str, error: Exception) -> FeatstoreError:
    """Our error for one of fsspec's, whose own message may hold a secret."""
    if isinstance(error, FeatstoreError):
        return error
    kinds: dict[type[Exception], tuple[type[FeatstoreError], str]] = {
        FileNotFoundError: (MissingFileError, "it does not exist. Check the URL"),
        FileExistsError: (ExistsError, "it exists. Choose another name"),
        PermissionError: (AccessError, "access is forbidden. Check the credentials"),
    }
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None  # S3's
    builtin = FileExistsError if code == "PreconditionFailed" else type(error)
    kind, cause = kinds.get(builtin, (StorageError, code or type(error).__name__))
    return kind(f"{location}: cannot {action}: {cause}.")


def version_in(details: dict[str, Any]) -> str:
    names = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
    return str(next((details[name] for name in names if details.get(name)), ""))
