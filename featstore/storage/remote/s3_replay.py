"""Sends an object's signed request again for other ranges.

botocore takes several times as long to build a request as HTTP takes to send it, and that would be
most of a batch's time. The range stays out of the signature, as it does with a presigned URL.
"""

import copy
import time
from contextvars import ContextVar
from typing import Any

from featstore.storage.remote.transport import range_header
from featstore.storage.source import ByteRange

_SECONDS = 30  # Signatures last for minutes, and credentials are renewed minutes before they end.
_MAX_OBJECTS = 4096

_asked: ContextVar[tuple[ByteRange | None, list[Any]]] = ContextVar("asked")


class Replays:
    """For one event loop."""

    def __init__(self) -> None:
        self._signed: dict[str, tuple[float, Any, Any]] = {}  # when, the session, the request

    async def get_object(
        self, client: Any, url: str, part: ByteRange | None, arguments: dict[str, Any]
    ) -> Any:
        """Through botocore, which finds the region and the credentials."""
        from aiobotocore.httpsession import AIOHTTPSession

        client.meta.events.register("before-send.s3.GetObject", _add_range, "featstore")
        sent: list[Any] = []
        _asked.set((part, sent))
        start = time.time()
        reply = await client.get_object(**arguments)
        # This is private to aiobotocore. Without it, every request takes the long way.
        session = getattr(getattr(client, "_endpoint", None), "http_session", None)
        if part and isinstance(session, AIOHTTPSession):
            self.forget(url)
            self._signed[url] = start, session, sent[-1]
            if len(self._signed) > _MAX_OBJECTS:
                self.forget(next(iter(self._signed)))
        return reply

    async def send(self, url: str, part: ByteRange | None) -> Any:
        """An aiohttp response, or None if the object has no fresh signature."""
        signed_at, session, signed = self._signed.get(url, (0, None, None))
        if not part or not 0 <= time.time() - signed_at < _SECONDS:
            return None
        request = copy.copy(signed)
        request.headers = {**signed.headers, "Range": range_header(part)}
        return (await session.send(request)).raw

    def forget(self, url: str) -> None:
        self._signed.pop(url, None)


def _add_range(request: Any, **_: Any) -> None:
    part, sent = _asked.get()
    if part:
        request.headers["Range"] = range_header(part)
    sent.append(request)
