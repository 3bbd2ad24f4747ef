"""The checked chunks of many records at once, for jobs that copy them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from featstore.codecs.decoding import Slice
from featstore.format.record import split_check
from featstore.reading.arrays import fetch_slice
from featstore.reading.fetching import Fetching
from featstore.reading.files import OpenFile
from featstore.reading.requests import Requests
from featstore.reading.routing import record_pipeline
from featstore.storage.handles import default_cache
from featstore.storage.location import Location


@dataclass(slots=True)
class KeyedFetch:
    """Fetches an array by its key. Several whole ones can be fetched together."""

    location: Location
    key: str

    def __call__(self, start: int | None, stop: int | None) -> Slice:
        return fetch_slice(self.location, self.key, None, start, stop)

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedFetch, (self.location, self.key)

    @property
    def stored_bytes(self) -> int | None:
        """None if the key does not tell."""
        try:
            return sum(map(abs, map(int, split_check(self.key)[0].split(",")[1:]))) or None
        except ValueError:
            return None


def fetch_together(fetches: Sequence[KeyedFetch]) -> list[Slice]:
    locations = [fetch.location for fetch in fetches]
    return fetch_slices(Requests.in_files(locations, [fetch.key for fetch in fetches]))


def fetch_slices(requests: Requests) -> list[Slice]:
    """Raises the first failure."""
    fetching = Fetching(requests, default_cache(), record_pipeline)
    while True:
        fetching.raise_first()
        fetching.pipeline.check()
        if not fetching.settle():
            return list(map(fetching.pipeline.slice_of, range(len(requests.keys))))


def fetch_just_written(archive: Location, keys: list[str]) -> list[Slice]:
    """From a local file that is still growing, so no cache keeps it open."""
    pipeline = record_pipeline(Requests([archive], [0] * len(keys), keys))
    with closing(OpenFile.open(archive)) as file:
        pipeline.begin(0, file)
        while pipeline.read(0, file.source, True):
            pass
        pipeline.check()
        if errors := list(pipeline.take_failures().values()):
            raise errors.pop(0)
        return list(map(pipeline.slice_of, range(len(keys))))
