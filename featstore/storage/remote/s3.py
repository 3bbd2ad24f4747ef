"""S3, on the client that s3fs makes from the user's options.

Reads go to the client directly, with its retries off, so that ours are the only ones.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from featstore.errors import AccessError, StorageError, UsageError
from featstore.extras import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import Reply, TransientError
from featstore.storage.source import ByteRange


class S3Transport:
    def __init__(self, options: dict[str, Any]) -> None:
        s3fs = require("s3fs", "s3")
        config = {
            "max_pool_connections": transport.MAX_REQUESTS,
            "connect_timeout": transport.CONNECT_SECONDS,
            "read_timeout": transport.READ_SECONDS,
            **options.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},
        }
        ours = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
        self._files = s3fs.S3FileSystem(**options | ours | {"config_kwargs": config})
        self._client: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        import aiohttp
        from botocore import exceptions

        bucket, key, version = self._files.split_path(location.path)
        extra = self._files.s3_additional_kwargs.items()
        request = {name: value for name, value in extra if name.startswith("SSECustomer")}
        request |= {"Bucket": bucket, "Key": key, **self._files.req_kw}
        request |= {"VersionId": version} if version else {}
        request |= {"Range": transport.range_header(part)} if part else {}
        try:
            await asyncio.shield(self._client)
            try:
                reply = await (await self._files.get_s3(bucket)).get_object(**request)
            except exceptions.ClientError as error:
                reply = error.response
            if reply.get("Error", {}).get("Code") == "RequestTimeout":
                raise TransientError("RequestTimeout")
            details = reply["ResponseMetadata"]
            status, headers = details["HTTPStatusCode"], details["HTTPHeaders"]
            try:
                return await transport.receive(location, part, status, headers, _body(reply), write)
            finally:
                if "Body" in reply:
                    reply["Body"].close()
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
        await asyncio.shield(self._client)
        return await getattr(self._files, f"_{method}")(*arguments, **options)

    async def close(self) -> None:
        await (await self._client).close()


async def _body(reply: Any) -> AsyncIterator[bytes]:
    while data := await reply["Body"].read(2**20):
        yield data
