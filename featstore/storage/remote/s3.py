"""The transport for S3, on the client that s3fs makes from the user's options.

Reads go to a client directly, with its retries off, so that ours are the only ones. Uploads and
listings go through s3fs on a second client, and have only its retries.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from featstore.errors import AccessError, MissingFileError, StorageError, UsageError, quoted
from featstore.lazy import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import ExpiredError, Reply, TransientError, Transport, Write
from featstore.storage.source import ByteRange

# botocore renews credentials 10 minutes before they expire, and those of S3 Express 45 s before.
_REUSE_SECONDS, _EXPRESS_REUSE_SECONDS = 120, 30
_MAX_OBJECTS = 4096
_REFUSALS = (301, 302, 307, 400, 401, 403)
_ORDINARY = (206, 404, 416, 429, 503)  # Until a reused request has worked, any other is in doubt.
_CLOSING_SECONDS = 120  # A session that was replaced may still have requests in flight.

_is_preparing = ContextVar("is_preparing", default=False)


class MissingOrDeniedError(MissingFileError, AccessError):
    """A file is missing or forbidden. A bucket that may not be listed does not say which."""


class _NotSentError(Exception):
    """Takes a signed request out of botocore, just before it would be sent."""


def _stop_if_preparing(request: Any, **_: Any) -> None:
    if _is_preparing.get():
        raise _NotSentError(request)


class _Signed(NamedTuple):
    since: float
    until: float
    get: Callable[..., Any]  # sends the request, given its headers
    headers: dict[str, str]


class _SignedRequests:
    """Reuses botocore's signed request for an object, with any range, within one bucket.

    botocore takes several times as long to build a request as to send it, which would be most of a
    batch's time. It still chooses the host, the region and the signature, and its own connections
    carry the request, so its proxy and certificates apply too.
    """

    def __init__(self, files: Any, client: Any) -> None:
        self._files, self._client = files, client
        self._signed: dict[str, _Signed] = {}  # by the object's URL
        self._has_worked, self.is_usable = False, True
        client.meta.events.register_last("before-send.s3.GetObject", _stop_if_preparing, __name__)

    async def get(self, location: Location, part: ByteRange, write: Write) -> Reply | None:
        """Fetches a range, or returns None if botocore must try."""
        signed = self._signed.get(location.path)
        try:
            if not (signed and signed.since <= time.time() < signed.until):
                signed = await self._sign(location)
            sent = await signed.get(headers=signed.headers | transport.request_headers(part))
        except Exception:
            if self._has_worked:  # Then the fault is not ours, and the caller may retry.
                raise
            return None
        async with sent as reply:
            if reply.status in _REFUSALS or not (self._has_worked or reply.status in _ORDINARY):
                self._signed.pop(location.path, None)
                return None
            self._has_worked |= reply.status == 206
            body = reply.content.iter_any()
            return await _receive(location, part, reply.status, reply.headers, body, write)

    async def _sign(self, location: Location) -> _Signed:
        """Has botocore make a request with no range, so that its signature covers none."""
        from yarl import URL

        now, before = time.time(), _is_preparing.set(True)
        try:
            await self._client.get_object(**_request_for(self._files, location))
        except _NotSentError as stopped:
            (request,) = stopped.args
        finally:
            _is_preparing.reset(before)
        # These names are private. In a release that lacks them, botocore makes every request.
        http = self._client._endpoint.http_session
        proxy = http._proxy_config.proxy_url_for(request.url)
        get = partial(
            (await http._get_session(proxy)).get,
            URL(request.url, encoded=True),
            allow_redirects=False,
            proxy=proxy,
            proxy_headers=http._proxy_config.proxy_headers_for(request.url) or None,
        )
        headers = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if not name.startswith("amz-sdk-")  # These number one call's attempts.
        }
        is_express = "x-amz-s3session-token" in request.headers
        until = now + (_EXPRESS_REUSE_SECONDS if is_express else _REUSE_SECONDS)
        self._signed.pop(location.path, None)
        self._signed[location.path] = signed = _Signed(now, until, get, headers)
        if len(self._signed) > _MAX_OBJECTS:
            del self._signed[next(iter(self._signed))]
        return signed


class _Session:
    """A file system that connects on first use, and again if that failed."""

    def __init__(self, options: dict[str, Any], **overrides: Any) -> None:
        config = {
            "max_pool_connections": transport.MAX_REQUESTS,
            "connect_timeout": transport.CONNECT_SECONDS,
            "read_timeout": transport.READ_SECONDS,
            **options.get("config_kwargs", {}),
            **overrides,
        }
        ours = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
        self.files = require("s3fs", "s3").S3FileSystem(
            **options | ours | {"config_kwargs": config}
        )
        self._lock = asyncio.Lock()
        self._client: Any = None
        self.buckets: dict[str, _SignedRequests] = {}  # those that botocore has read from

    async def connect(self) -> Any:
        async with self._lock:
            self._client = self._client or await self.files.set_session()
        return self.files

    async def close(self) -> None:
        if self._client:
            await self._client.close()


class S3Transport(Transport):
    """A `Transport` for S3 that renews expired credentials."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._retired: set[_Session] = set()
        self._is_unlistable: dict[str, bool] = {}  # by the folder's URL
        self._start()

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        import aiohttp
        from botocore import exceptions

        if location.version_id == "":
            raise UsageError(f"{location}: versionId is empty. Give one, or leave it out.")
        try:
            session = self._reads
            try:
                return await self._get(session, location, part, write)
            except ExpiredError:
                self._renew(session)
            return await self._get(self._reads, location, part, write)
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise AccessError(
                f"{location}: there are no credentials. Give key and secret in storage_options, "
                "or anon=True for a public bucket."
            ) from None
        except (exceptions.ParamValidationError, TypeError, ValueError) as error:
            raise transport.invalid_error(location, error) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            aiohttp.ClientError,
            asyncio.TimeoutError,
        ) as error:
            raise TransientError(type(error).__name__) from None
        except exceptions.BotoCoreError as error:
            raise StorageError(f"{location}: cannot fetch it: {type(error).__name__}.") from None

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if method == "may_list":
            return await self._may_list(*arguments)
        reads = self._reads
        try:
            return await getattr(await self._calls.connect(), f"_{method}")(*arguments, **options)
        except OSError as error:
            if transport.s3_error_of(error)[0] not in transport.EXPIRED_CODES:
                raise
        self._renew(reads)
        return await getattr(await self._calls.connect(), f"_{method}")(*arguments, **options)

    async def close(self) -> None:
        for one in (self._reads, self._calls, *self._retired):
            await one.close()

    def _start(self) -> None:
        self._reads = _Session(self._options, retries={"total_max_attempts": 1})
        self._calls = _Session(self._options)

    def _renew(self, expired: _Session) -> None:
        """Starts new sessions, which read the environment and the credentials file again."""
        if expired is self._reads:
            old = {self._reads, self._calls}
            self._retired |= old
            self._start()
            asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self._close_soon, old)

    def _close_soon(self, sessions: set[_Session]) -> None:
        self._closing = asyncio.gather(*(one.close() for one in sessions), return_exceptions=True)
        self._retired -= sessions

    async def _get(
        self, session: _Session, location: Location, part: ByteRange | None, write: Write
    ) -> Reply:
        from botocore.exceptions import ClientError

        bucket = location.path.split("/", 3)[2]
        tried = session.buckets.get(bucket)
        if not (part and tried and tried.is_usable):
            tried = None
        elif quick := await tried.get(location, part, write):
            return quick
        files = await session.connect()
        request = _request_for(files, location)
        client = await files.get_s3(request["Bucket"])
        try:
            reply = await client.get_object(
                **request, **{"Range": transport.range_header(part)} if part else {}
            )
        except ClientError as error:
            reply = error.response
        status, headers = map(reply["ResponseMetadata"].get, ("HTTPStatusCode", "HTTPHeaders"))
        try:
            await self._check_code(location, reply.get("Error", {}).get("Code"))
            found = await _receive(location, part, status, headers, _body(reply), write)
        finally:
            if "Body" in reply:
                reply["Body"].close()
        if tried:  # botocore succeeded where we failed, so it keeps this bucket.
            tried.is_usable = False
        elif bucket not in session.buckets:  # botocore now knows the bucket's region.
            session.buckets[bucket] = _SignedRequests(files, client)
        return found

    async def _check_code(self, location: Location, code: str | None) -> None:
        if code == "RequestTimeout":
            raise TransientError(code)
        if code in transport.EXPIRED_CODES:
            raise transport.expired_error(location, code)
        if code == "AccessDenied" and not await self._may_list(location.parent):
            raise MissingOrDeniedError(
                f"{location}: the server answered 403 Forbidden. Without s3:ListBucket, it also "
                "says that of a file that does not exist. Check the URL and the credentials."
            )

    async def _may_list(self, folder: Location) -> bool:
        from botocore.exceptions import ClientError

        if folder.path not in self._is_unlistable:
            files, is_denied = await self._calls.connect(), False
            bucket, key, _ = files.split_path(folder.path)
            prefix = f"{key.rstrip('/')}/".lstrip("/")
            try:
                client = await files.get_s3(bucket)
                await client.list_objects_v2(
                    Bucket=bucket, Prefix=prefix, Delimiter="/", MaxKeys=1, **files.req_kw
                )
            except ClientError as error:
                is_denied = error.response.get("Error", {}).get("Code") == "AccessDenied"
            self._is_unlistable[folder.path] = is_denied
        return not self._is_unlistable[folder.path]


def _request_for(files: Any, location: Location) -> dict[str, Any]:
    # s3fs drops the version unless it is `version_aware`, which changes its listings too.
    (bucket, key, _), version = files.split_path(location.path), location.version_id
    extra = files.s3_additional_kwargs.items()
    request = {name: value for name, value in extra if name.startswith("SSECustomer")}
    request |= {"Bucket": bucket, "Key": key, **files.req_kw}
    return request | ({"VersionId": version} if version else {})


def _receive(
    location: Location, part: ByteRange | None, status: int, headers: Any, *body_and_write: Any
) -> Awaitable[Reply]:
    """As `transport.receive`, but also raises if the server ignored the request for a version."""
    given = headers.get("x-amz-version-id") or "null"  # S3's name for an object without one
    if status in (200, 206) and location.version_id not in (None, given):
        raise MissingFileError(
            f"{location}: the server sent another version ({quoted(given)}). Check the versionId, "
            "and that the bucket keeps versions."
        )
    return transport.receive(location, part, status, headers, *body_and_write)


async def _body(reply: Any) -> AsyncIterator[bytes]:
    while data := await reply["Body"].read(2**20):
        yield data
