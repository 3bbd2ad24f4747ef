"""The transport for S3, on the client that s3fs makes from the user's options.

Reads go to a client directly, with its retries off, so that ours are the only ones. Uploads and
listings go through s3fs on a second client, and have only its retries.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from featstore.errors import AccessError, MissingFileError, StorageError, UsageError, quoted
from featstore.lazy import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import (
    ExpiredError,
    MissingOrDeniedError,
    Reply,
    TransientError,
    s3_error_of,
    session_options,
)
from featstore.storage.source import ByteRange

Receive = Callable[[int, Any, AsyncIterator[bytes]], Awaitable[Reply]]
Describe = Callable[[Location], dict[str, Any]]  # returns the arguments of `get_object`

_REUSE_SECONDS = 120  # of a presigned URL. Credentials are renewed minutes before they expire.
_VALID_SECONDS = 900
_MAX_OBJECTS = 4096
_MAX_REFUSALS = 2 * transport.MAX_REQUESTS  # in a row, which is more than one expiry can cause
_PLAIN_ARGUMENTS = {"Bucket", "Key", "VersionId"}  # The others need headers too.

_CLOSING_SECONDS = 120  # A session that was replaced may still have requests in flight.


class PresignedUrls:
    """Reads objects through presigned URLs, once a request through botocore has worked.

    botocore takes several times as long to build a request as HTTP takes to send it, which would be
    most of a batch's time. A request that is refused here is left to botocore. Each event loop
    needs its own instance.
    """

    def __init__(self) -> None:
        self._signers: dict[str, tuple[Any, Describe]] = {}  # by bucket
        self._urls: dict[str, tuple[float, Any]] = {}
        self._refusals: Counter[str] = Counter()
        self._session: Any = None

    def allow(self, location: Location, client: Any, describe: Describe) -> None:
        """Starts presigning for the bucket, unless the client has its own proxy or certificate."""
        config, bucket = client.meta.config, _bucket_of(location)
        is_plain = describe(location).keys() <= _PLAIN_ARGUMENTS and not (
            config.proxies or config.client_cert
        )
        if is_plain and self._refusals[bucket] < _MAX_REFUSALS:
            self._signers[bucket] = client, describe

    def forget(self) -> None:
        self._signers.clear()
        self._urls.clear()

    async def get(
        self, location: Location, part: ByteRange | None, receive: Receive
    ) -> Reply | None:
        """Fetches a range, or returns None if botocore must do it."""
        import aiohttp

        if (bucket := _bucket_of(location)) not in self._signers:
            return None
        config = self._signers[bucket][0].meta.config
        url = await self._url(location, bucket)
        if self._session is None:
            timeout = aiohttp.ClientTimeout(
                sock_connect=config.connect_timeout, sock_read=config.read_timeout
            )
            self._session = aiohttp.ClientSession(
                **dict[str, Any](session_options(), timeout=timeout)
            )
        headers = transport.request_headers(part)
        try:
            async with self._session.get(url, headers=headers, allow_redirects=False) as reply:
                if reply.status not in (301, 302, 307, 400, 401, 403):
                    self._refusals[bucket] = 0
                    return await receive(reply.status, reply.headers, reply.content.iter_any())
        except aiohttp.ClientSSLError:  # botocore may have been given other certificates.
            pass
        self._refusals[bucket] += 1
        self._signers.pop(bucket, None)
        self._urls.pop(location.path, None)
        return None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _url(self, location: Location, bucket: str) -> Any:
        from yarl import URL

        signed_at, url = self._urls.get(location.path, (0, None))
        if not 0 <= time.time() - signed_at < _REUSE_SECONDS:
            client, describe = self._signers[bucket]
            text = await client.generate_presigned_url(
                "get_object", describe(location), _VALID_SECONDS
            )
            self._urls.pop(location.path, None)
            self._urls[location.path] = time.time(), (url := URL(text, encoded=True))
            if len(self._urls) > _MAX_OBJECTS:
                del self._urls[next(iter(self._urls))]
        return url


def _bucket_of(location: Location) -> str:
    return location.path.split("/", 3)[2]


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

    async def connect(self) -> Any:
        async with self._lock:
            self._client = self._client or await self.files.set_session()
        return self.files

    async def close(self) -> None:
        if self._client:
            await self._client.close()


class S3Transport:
    """A `Transport` for S3 that renews expired credentials."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._retired: set[_Session] = set()
        self._presigned = PresignedUrls()
        self._is_unlistable: dict[str, bool] = {}  # by the folder's URL
        self._start()

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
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
            cause = type(error).__name__
            raise UsageError(
                f"{location}: the URL or storage_options are invalid ({cause})."
            ) from None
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
            if s3_error_of(error)[0] not in transport.EXPIRED_CODES:
                raise
        self._renew(reads)
        return await getattr(await self._calls.connect(), f"_{method}")(*arguments, **options)

    async def close(self) -> None:
        await self._presigned.close()
        for one in (self._reads, self._calls, *self._retired):
            await one.close()

    def _start(self) -> None:
        # Without this, botocore would presign in an older way, which most regions refuse.
        config = {} if self._options.get("anon") else {"signature_version": "s3v4"}
        config |= self._options.get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}}
        self._reads, self._calls = _Session(self._options, **config), _Session(self._options)

    def _renew(self, expired: _Session) -> None:
        """Starts new sessions, which read the environment and the credentials file again."""
        if expired is self._reads:
            old = {self._reads, self._calls}
            self._retired |= old
            self._start()
            self._presigned.forget()
            asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self._close_soon, old)

    def _close_soon(self, sessions: set[_Session]) -> None:
        self._closing = asyncio.gather(*(one.close() for one in sessions), return_exceptions=True)
        self._retired -= sessions

    async def _get(
        self,
        session: _Session,
        location: Location,
        part: ByteRange | None,
        write: Callable[[bytes], object],
    ) -> Reply:
        async def receive(status: int, headers: Any, body: AsyncIterator[bytes]) -> Reply:
            _check_version(location, status, headers)
            return await transport.receive(location, part, status, headers, body, write)

        from botocore.exceptions import ClientError

        if quick := await self._presigned.get(location, part, receive):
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
        details = reply["ResponseMetadata"]
        try:
            await self._check_code(location, reply.get("Error", {}).get("Code"))
            found = await receive(details["HTTPStatusCode"], details["HTTPHeaders"], _body(reply))
        finally:
            if "Body" in reply:
                reply["Body"].close()
        if session is self._reads:
            self._presigned.allow(location, client, lambda other: _request_for(files, other))
        return found

    async def _check_code(self, location: Location, code: str | None) -> None:
        if code == "RequestTimeout":
            raise TransientError(code)
        if code in transport.EXPIRED_CODES:
            raise ExpiredError(f"{location}: {transport.expired_cause(code)}.")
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


def _check_version(location: Location, status: int, headers: Any) -> None:
    """Raises if the server ignored the request for a version, and sent the latest."""
    given = headers.get("x-amz-version-id") or "null"  # S3's name for an object without one
    if status in (200, 206) and location.version_id not in (None, given):
        raise MissingFileError(
            f"{location}: the server sent another version ({quoted(given)}). Check the versionId, "
            "and that the bucket keeps versions."
        )


async def _body(reply: Any) -> AsyncIterator[bytes]:
    while data := await reply["Body"].read(2**20):
        yield data
