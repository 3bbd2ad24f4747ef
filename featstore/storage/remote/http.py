"""HTTP, on the session that fsspec makes from the user's options.

fsspec's own reads retry nothing, accept short bodies, and report 403 and 503 as "not found".
"""

import asyncio
from collections.abc import Callable
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies

from featstore.errors import StorageError, UsageError
from featstore.extras import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import Reply, TransientError
from featstore.storage.source import ByteRange

_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"  # A signature must reach the server exactly as given.


def session_options() -> dict[str, Any]:
    timeout = require("aiohttp", "http").ClientTimeout(
        sock_connect=transport.CONNECT_SECONDS, sock_read=transport.READ_SECONDS
    )
    return {
        "timeout": timeout,
        "auto_decompress": False,
        "requote_redirect_url": False,  # That would break a signature.
        # It costs each request a trip to another thread, so it is on only where it matters.
        "trust_env": not getproxies().keys().isdisjoint(("http", "https")),
    }


class HttpTransport:
    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp, self._yarl = require("aiohttp", "http"), require("yarl", "http")
        from fsspec.config import apply_config, conf
        from fsspec.implementations.http import HTTPFileSystem

        options = apply_config(HTTPFileSystem, options)
        given = conf.get("http", {}).get("client_kwargs", {}) | options.get("client_kwargs", {})
        if "trust_env" in options:
            given.setdefault("trust_env", options.pop("trust_env"))
        client = session_options() | given
        self._files = HTTPFileSystem(
            **options | {"client_kwargs": client, "asynchronous": True, "skip_instance_cache": True}
        )
        self._session: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Callable[[bytes], object]
    ) -> Reply:
        aiohttp, options = self._aiohttp, dict(self._files.kwargs)
        headers = {**options.pop("headers", {}), **transport.request_headers(part)}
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
