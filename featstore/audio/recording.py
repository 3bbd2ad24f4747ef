"""The items of `featstore extract`, the audio files that they come from, and fetching those."""

import io
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, NamedTuple

from featstore.audio.file import USUAL
from featstore.errors import FeatstoreError, quoted
from featstore.storage.access import backend_of
from featstore.storage.location import Location, redact
from featstore.storage.source import START_SIZE

MAX_OVERSHOOT = 0.5  # Kaldi cuts a segment short that ends up to this many seconds too late.


class Side(int):
    """The channel of one side of a call, unless the file is mono and so holds only that side."""


class Unchosen(int):
    """A channel that is taken only because neither the user nor a list chose one."""


class Recording(NamedTuple):
    """An audio file, and the channel to take from it."""

    id: str
    origin: str  # where it was named, for messages
    location: Location | None
    channel: int | None  # in the file; None for the mean of all
    refusal: str = ""  # why there is no location
    data: bytes | None = None  # the file, if it was fetched ahead
    rank: int = USUAL  # of its file's name, where that gave the id
    is_optional: bool = False  # It is a video found in a folder, so it may lack audio.
    is_one_channel: bool = False  # Its list's command yields only `channel`.
    has_other_files: bool = False  # with more of its channels
    command: str = ""  # that writes the audio. It is run only if there is no `refusal`.

    @classmethod
    def piped(cls, id: str, origin: str, command: str, channel: int | None) -> "Recording":
        """Returns a recording that a command writes. It is refused until `allowing_pipes`."""
        refusal = (
            f"{origin}: {quoted(redact(command))} is a shell pipe, and featstore runs no commands "
            "without --run-pipes."
        )
        return cls(id, origin, None, channel, refusal, command=command)


class Utterance(NamedTuple):
    """A recording or a segment of one, at one speed."""

    id: str
    origin: str
    recording: Recording
    start: float = 0.0  # in seconds
    duration: float | None = None  # None for all the rest
    speed: float = 1.0
    labels: tuple[tuple[str, str], ...] = ()  # the other fields of its sample
    refusal: str = ""  # why it cannot be stored
    overshoot: float = MAX_OVERSHOOT

    @classmethod
    def whole(cls, recording: Recording) -> "Utterance":
        return cls(recording.id, recording.origin, recording)

    @classmethod
    def refused(cls, id: str, origin: str, refusal: str) -> "Utterance":
        return cls(id, origin, Recording(id, origin, None, 0, refusal), refusal=refusal)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.duration is None and self.speed == 1

    def allowing_pipes(self) -> "Utterance":
        if not self.recording.command:
            return self
        return self._replace(recording=self.recording._replace(refusal=""))

    def at_speed(self, speed: float) -> "Utterance":
        """Returns the utterance at another speed, with its id and speaker named as in Kaldi."""
        if speed == 1:
            return self
        prefix = f"sp{speed}-"
        labels = tuple((n, prefix + text if n == "speaker" else text) for n, text in self.labels)
        return self._replace(id=prefix + self.id, speed=speed, labels=labels)


DOWNLOADS_AT_ONCE = 32
# For each download, so 256 MiB in all. A worker fetches a larger file itself, to disk.
MAX_DOWNLOAD_BYTES = 2**23


class LocalCopy:
    """A `Source` for the audio that a URL or a command gives, which is taken in one piece."""

    fd = -1
    version: Hashable = None
    version_tag = ""

    def __init__(self, location: Location, file: IO[bytes]) -> None:
        self._file = file
        self.location, self.size = location, file.seek(0, io.SEEK_END)
        self.start = self.read(0, START_SIZE)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(min(offset, self.size))
        return self._file.read(size)

    def is_current(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()


def fetch_ahead(recordings: Iterator[Recording]) -> Iterator[Recording]:
    """Yields the recordings in order, while it downloads many of the remote ones at once."""
    ahead: deque[Recording | Future[Recording]] = deque()
    pool = ThreadPoolExecutor(DOWNLOADS_AT_ONCE, "featstore-download")
    try:
        for recording in recordings:
            is_slow = recording.location and not recording.location.is_local
            ahead.append(pool.submit(_fetch, recording) if is_slow else recording)
            while ahead and (len(ahead) >= DOWNLOADS_AT_ONCE or isinstance(ahead[0], Recording)):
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
        fits = backend_of(recording.location).download(recording.location, file, MAX_DOWNLOAD_BYTES)
    except FeatstoreError as error:
        return recording._replace(location=None, refusal=str(error))
    return recording._replace(data=file.getvalue()) if fits else recording
