"""Fetches remote recordings ahead of the workers, many at once."""

import io
import tempfile
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from featstore.audio.recording import Recording
from featstore.errors import FeatstoreError
from featstore.storage.access import backend_of
from featstore.storage.location import Location
from featstore.storage.source import START_SIZE

AT_ONCE = 32
MAX_BYTES = 2**23  # for each, so 256 MiB in all. A worker fetches a larger file itself, to disk.


class Downloaded:
    """A source for the copy of a remote file. It came in one reply, so it is of one version."""

    fd = -1
    version: Hashable = None
    stamp = ""

    def __init__(self, location: Location, data: bytes | None) -> None:
        """Without `data`, it fetches the file to disk."""
        self._file: IO[bytes]
        if data is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            backend_of(location).download(location, self._file)
        else:
            self._file = io.BytesIO(data)
        self.location, self.size = location, self._file.seek(0, io.SEEK_END)
        self.start = self.read(0, START_SIZE)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(min(offset, self.size))
        return self._file.read(size)

    def is_current(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()


def fetch_ahead(recordings: Iterator[Recording]) -> Iterator[Recording]:
    """Keeps their order. Local files pass through."""
    ahead: deque[Recording | Future[Recording]] = deque()
    pool = ThreadPoolExecutor(AT_ONCE, "featstore-download")
    try:
        for recording in recordings:
            is_slow = recording.location and not backend_of(recording.location).has_cheap_requests
            ahead.append(pool.submit(_fetch, recording) if is_slow else recording)
            while ahead and (len(ahead) >= AT_ONCE or isinstance(ahead[0], Recording)):
                yield _take(ahead)
        while ahead:
            yield _take(ahead)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _take(ahead: deque[Recording | Future[Recording]]) -> Recording:
    first = ahead.popleft()
    return first if isinstance(first, Recording) else first.result()


def _fetch(recording: Recording) -> Recording:
    assert recording.location
    file = io.BytesIO()
    try:
        fits = backend_of(recording.location).download(recording.location, file, MAX_BYTES)
    except FeatstoreError as error:
        return recording._replace(location=None, refusal=str(error))
    return recording._replace(data=file.getvalue()) if fits else recording
