"""What the backends for URLs share: reading by requests."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, cast

from featstore.errors import FeatstoreError, MissingFileError, StorageError
from featstore.format.blocks import hash_id
from featstore.storage.backend import FileStatus, Wanted
from featstore.storage.location import Location
from featstore.storage.remote import ranges
from featstore.storage.remote.client import client
from featstore.storage.remote.ranges import RemoteSource
from featstore.storage.remote.transport import MAX_REQUESTS, TooLongError
from featstore.storage.source import ByteRange, Source

_DOWNLOADS = 4


class Server:
    """The reading half of a `Backend`, which is the same for every kind of server."""

    can_list: bool
    is_local = can_lock = can_append = False
    has_paths = has_descriptors = has_cheap_requests = False
    is_shared = retries = True
    requests_at_once = MAX_REQUESTS
    read_ahead = search_bytes = 2**22

    def open(self, location: Location) -> Source:
        return ranges.open_sources([location])[0]

    def refer(self, location: Location, start: bytes = b"") -> Source:
        return RemoteSource(location, start)

    # These two are static, so that servers of several kinds are asked in one round.

    @staticmethod
    def read_each(wanted: Wanted) -> list[list[bytes] | FeatstoreError]:
        return ranges.read_each(cast("Sequence[tuple[RemoteSource, Sequence[ByteRange]]]", wanted))

    @staticmethod
    def statuses(locations: Sequence[Location]) -> list[FileStatus]:
        return [status_of(source.size, source.stamp) for source in ranges.open_sources(locations)]

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        """With one plain request, which any server answers."""

        def write(data: bytes) -> None:
            if limit is not None and file.tell() + len(data) > limit:
                raise TooLongError
            file.write(data)

        def start() -> Callable[[bytes], object]:
            file.truncate(file.seek(0))
            return write

        for _ in range(_DOWNLOADS):
            try:
                reply = client().run(client().get(location, None, start))
            except TooLongError:
                return False
            file.flush()
            if reply.size is not None or self._size_of(location) in (None, file.tell()):
                return True
        raise StorageError(
            f"{location}: the download was cut short {_DOWNLOADS} times, last after "
            f"{file.tell():,} bytes. Check the server and the network."
        )

    def may_list(self, folder: Location) -> bool:
        return self.can_list

    def _size_of(self, location: Location) -> int | None:
        """A body with no declared length may end anywhere, but a range's reply has the size."""
        with suppress(StorageError):
            return self.open(location).size
        return None

    def exists(self, location: Location) -> bool:
        try:
            self.open(location)
        except MissingFileError:
            return False
        return True

    def real_path(self, location: Location) -> str:
        return location.path


def status_of(size: int, version: str) -> FileStatus:
    return FileStatus(size, version, hash_id(version.encode()) >> 1 if version else 0)
