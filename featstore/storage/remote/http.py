"""The transport for web servers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, TypeVar
from urllib import request as urllib_request
from urllib.parse import quote

from featstore.errors import StorageError, UsageError
from featstore.lazy import require
from featstore.storage.location import Location
from featstore.storage.remote import transport
from featstore.storage.remote.transport import Reply, TransientError, Transport, Write
from featstore.storage.source import ByteRange

T = TypeVar("T")
_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"  # A signature must reach the server exactly as given.


@lru_cache(4096)
def _parsed(url: str) -> Any:
    return require("yarl", "http").URL(quote(url, _URL_CHARACTERS), encoded=True)


def _proxy_options() -> dict[str, Any]:
    """Returns the options of a session that uses the proxies named in the environment.

    aiohttp's `trust_env` would also send the passwords in `.netrc`. On macOS it would ask the
    system for its settings, which can crash a forked process.
    """
    import aiohttp
    from yarl import URL

    proxies = urllib_request.getproxies_environment()
    is_exempt = urllib_request.proxy_bypass_environment  # type: ignore[attr-defined]

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: URL, **options: Any) -> None:
            proxy = None if options.get("proxy") else proxies.get(url.scheme)
            if proxy and not is_exempt(f"{url.host}:{url.port}", proxies):
                options["proxy"] = URL(proxy if "://" in proxy else f"http://{proxy}")
            super().__init__(method, url, **options)

    return {"request_class": Request} if proxies.keys() & {"http", "https"} else {}


class HttpTransport(Transport):
    """HTTP, on the session that fsspec makes from the user's options.

    fsspec's own reads retry nothing, accept short bodies, and report 403 and 503 as "not found".
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp = require("aiohttp", "http")
        from fsspec.config import apply_config, conf
        from fsspec.implementations.http import HTTPFileSystem

        options = apply_config(HTTPFileSystem, options)
        given = conf.get("http", {}).get("client_kwargs", {}) | options.get("client_kwargs", {})
        if "trust_env" in options:
            given.setdefault("trust_env", options.pop("trust_env"))
        client = {
            "timeout": self._aiohttp.ClientTimeout(
                sock_connect=transport.CONNECT_SECONDS, sock_read=transport.READ_SECONDS
            ),
            "auto_decompress": False,
            "requote_redirect_url": False,  # That would break a signature.
            **({} if "trust_env" in given else _proxy_options()),
            **given,
        }
        self._files = HTTPFileSystem(
            **options | {"client_kwargs": client, "asynchronous": True, "skip_instance_cache": True}
        )
        self._session: asyncio.Future[Any] = asyncio.ensure_future(self._files.set_session())

    async def get(
        self, location: Location, part: ByteRange | None, write: Write, is_checked: bool
    ) -> Reply:
        return await self.fetch(location, location.path, {}, part, write)

    async def fetch(
        self,
        location: Location,
        url: str,
        headers: dict[str, str],
        part: ByteRange | None,
        write: Write,
    ) -> Reply:
        """Fetches a range from `url`. Errors name `location`."""

        def receive(reply: Any) -> Awaitable[Reply]:
            body = reply.content.iter_any()
            return transport.receive(location, part, reply.status, reply.headers, body, write)

        headers = headers | transport.request_headers(part)
        return await self.request(location, "GET", url, headers, receive)

    async def request(
        self,
        location: Location,
        method: str,
        url: str,
        headers: dict[str, str],
        receive: Callable[[Any], Awaitable[T]],
        **options: Any,
    ) -> T:
        """Makes a request, and returns what `receive` makes of aiohttp's response."""
        aiohttp, options = self._aiohttp, self._files.kwargs | options
        headers = {**options.pop("headers", {}), **headers}
        try:
            session = await asyncio.shield(self._session)
            async with session.request(method, _parsed(url), headers=headers, **options) as reply:
                return await receive(reply)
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
