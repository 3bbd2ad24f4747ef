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
from featstore.storage.remote.s3_replay import Replays
from featstore.storage.remote.transport import Reply, TransientError
from featstore.storage.source import ByteRange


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
        self._reads = _Session(options, retries={"total_max_attempts": 1})
        self._calls = _Session(options)
        self._replays = Replays()

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        import aiohttp
        from botocore import exceptions

        if location.version_id == "":
            raise UsageError(f"{location}: versionId is empty. Give one, or leave it out.")
        try:
            if reply := await self._replays.send(location.path, part):
                return await self._receive_replay(location, part, reply, write)
            return await self._get_object(location, part, write)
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
        return await getattr(await self._calls.connect(), f"_{method}")(*arguments, **options)

    async def close(self) -> None:
        await self._reads.close()
        await self._calls.close()

    async def _get_object(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        from botocore.exceptions import ClientError

        files = await self._reads.connect()
        # s3fs drops the version unless it is `version_aware`, which changes its listings too.
        (bucket, key, _), version = files.split_path(location.path), location.version_id
        extra = files.s3_additional_kwargs.items()
        request = {name: value for name, value in extra if name.startswith("SSECustomer")}
        request |= {"Bucket": bucket, "Key": key, **files.req_kw}
        request |= {"VersionId": version} if version else {}
        try:
            client = await files.get_s3(bucket)
            reply = await self._replays.get_object(client, location.path, part, request)
        except ClientError as error:
            reply = error.response
        if reply.get("Error", {}).get("Code") == "RequestTimeout":
            raise TransientError("RequestTimeout")
        details = reply["ResponseMetadata"]
        status, headers = details["HTTPStatusCode"], details["HTTPHeaders"]
        try:
            _check_version(location, status, headers)
            return await transport.receive(location, part, status, headers, _body(reply), write)
        finally:
            if "Body" in reply:
                reply["Body"].close()

    async def _receive_replay(
        self,
        location: Location,
        part: ByteRange | None,
        reply: Any,
        write: Callable[[bytes], object],
    ) -> Reply:
        try:
            if reply.status in (301, 307, 400, 403):
                self._replays.forget(location.path)
                if reply.status != 403:  # Only botocore can tell what these mean.
                    raise TransientError(f"status {reply.status}")
            _check_version(location, reply.status, reply.headers)
            body = reply.content.iter_any()
            return await transport.receive(location, part, reply.status, reply.headers, body, write)
        finally:
            reply.release()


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
