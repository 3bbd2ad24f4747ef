"""S3, on the client that s3fs makes from the user's options.

Reads go to a client directly, with its retries off, so that ours are the only ones. Uploads and
listings go through s3fs on a second client, and have its retries alone.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from featstore.errors import AccessError, MissingFileError, StorageError, UsageError, quoted
from featstore.extras import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.presigned import PresignedUrls
from featstore.storage.remote.transport import (
    ExpiredError,
    MissingOrDeniedError,
    Reply,
    TransientError,
    s3_error_of,
)
from featstore.storage.source import ByteRange

_CLOSING_SECONDS = 120  # A session that was replaced may still have requests in flight.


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
        """A new session reads the environment and the credentials file again."""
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
    """A server that keeps no versions may ignore the request for one, and send the latest."""
    given = headers.get("x-amz-version-id") or "null"  # S3's name for an object without one
    if status in (200, 206) and location.version_id not in (None, given):
        raise MissingFileError(
            f"{location}: the server sent another version ({quoted(given)}). Check the versionId, "
            "and that the bucket keeps versions."
        )


async def _body(reply: Any) -> AsyncIterator[bytes]:
    while data := await reply["Body"].read(2**20):
        yield data
