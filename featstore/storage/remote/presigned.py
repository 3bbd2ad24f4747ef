"""Reads S3 objects through presigned URLs, once a request through botocore has worked.

botocore takes several times as long to build a request as HTTP takes to send it, and that would be
most of a batch's time. Whatever a presigned URL is refused for is left to botocore.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.http import session_options
from featstore.storage.remote.transport import Reply
from featstore.storage.source import ByteRange

Receive = Callable[[int, Any, AsyncIterator[bytes]], Awaitable[Reply]]
Describe = Callable[[Location], dict[str, Any]]  # gives the arguments of `get_object`

_SECONDS = 120  # Credentials are renewed minutes before they end.
_VALID_SECONDS = 900
_MAX_OBJECTS = 4096
_MAX_REFUSALS = 2 * transport.MAX_REQUESTS  # in a row; more than one token's end can cause
_PLAIN_ARGUMENTS = {"Bucket", "Key", "VersionId"}  # The others need headers too.


class PresignedUrls:
    """For one event loop."""

    def __init__(self) -> None:
        self._signers: dict[str, tuple[Any, Describe]] = {}  # by bucket
        self._urls: dict[str, tuple[float, Any]] = {}
        self._refusals: Counter[str] = Counter()
        self._session: Any = None

    def allow(self, location: Location, client: Any, describe: Describe) -> None:
        """Not where the client has a network set-up of its own, which our session would skip."""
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
        """None if botocore must do it."""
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
        if not 0 <= time.time() - signed_at < _SECONDS:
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
