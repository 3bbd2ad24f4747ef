"""Fetches remote recordings ahead of the workers, many at once."""

import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from featstore.audio.recordings import Recording
from featstore.errors import FeatstoreError

AT_ONCE = 32
MAX_BYTES = 2**23  # for each, so 256 MiB in all. A worker fetches a larger file itself, to disk.


def fetch_ahead(recordings: Iterator[Recording]) -> Iterator[Recording]:
    """Keeps their order. Local files pass through."""
    ahead: deque[Recording | Future[Recording]] = deque()
    pool = ThreadPoolExecutor(AT_ONCE, "featstore-download")
    try:
        for recording in recordings:
            is_remote = recording.location and recording.location.is_remote
            ahead.append(pool.submit(_fetch, recording) if is_remote else recording)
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
    from featstore.storage.remote.objects import download

    assert recording.location
    file = io.BytesIO()
    try:
        fits = download(recording.location, file, MAX_BYTES)
    except FeatstoreError as error:
        return recording._replace(location=None, refusal=str(error))
    return recording._replace(data=file.getvalue()) if fits else recording
