"""HTTP, on the session that fsspec makes from the user's options.

fsspec's own reads retry nothing, accept short bodies, and report 403 and 503 as "not found".
"""

import asyncio
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from featstore.errors import StorageError, UsageError
from featstore.extras import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import Reply, TransientError
from featstore.storage.source import ByteRange

_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"  # A signature must reach the server exactly as given.


class HttpTransport:
    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp, self._yarl = require("aiohttp", "http"), require("yarl", "http")
        from fsspec.implementations.http import HTTPFileSystem

        timeout = self._aiohttp.ClientTimeout(
            sock_connect=transport.CONNECT_SECONDS, sock_read=transport.READ_SECONDS
        )
        client = {"timeout": timeout, "auto_decompress": False, **options.get("client_kwargs", {})}
        self._files = HTTPFileSystem(
            **options | {"client_kwargs": client, "asynchronous": True, "skip_instance_cache": True}
        )
        self._session: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        aiohttp, options = self._aiohttp, dict(self._files.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if part:
            headers["Range"] = transport.range_header(part)
        try:
            session = await asyncio.shield(self._session)
            url = self._yarl.URL(quote(location.path, _URL_CHARACTERS), encoded=True)
            async with session.get(url, headers=headers, **options) as reply:
                body = reply.content.iter_any()
                return await transport.receive(
                    location, part, reply.status, reply.headers, body, write
                )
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
