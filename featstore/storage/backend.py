"""The interface that each kind of storage implements."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from featstore.errors import FeatstoreError
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, Source

Wanted = Sequence[tuple[Source, Sequence[ByteRange]]]
Replies = list[list[bytes] | FeatstoreError]  # for each file, its ranges' bytes or its error
Suffixes = str | tuple[str, ...]


class FileStatus(NamedTuple):
    """What a listing of a folder tells about a file."""

    size: int
    version_tag: str  # see `Source.version_tag`
    mtime_ns: int  # A server's file has a hash of its version here, or 0 if it has no version.


class Sink(Protocol):
    """The destination of an archive's bytes. Only one thread may use it at a time."""

    location: Location  # where the bytes written so far can be read
    spool_folder: str | None  # the folder for temporary files whose bytes will be appended
    has_moved: bool  # whether the file was renamed or deleted, as of the latest write

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        """Writes `parts` at `offset`, and drops whatever the file held from there on."""

    def sync(self) -> None: ...

    def commit(self) -> None:
        """Makes the file durable under its final name."""

    def close(self) -> None: ...


class Backend(Protocol):
    """A kind of storage. It keeps no state for its callers, and threads may share it."""

    can_list: bool  # whether it can list folders, and so expand glob patterns
    # Whether its files are on a disk or a mount of this machine. Then they have paths that `os` and
    # other libraries can use, can be locked, grow in place, and are cheap to look at. Other files
    # are written elsewhere and appear whole, and their requests are retried before they fail.
    is_local: bool
    is_shared: bool  # whether other processes see the files that this process writes
    # Whether a source has an `fd`, and so takes a place in the handle cache. Otherwise a batch's
    # ranges are fetched together, by `read_each`.
    has_descriptors: bool
    requests_at_once: int  # how many requests are worth making in parallel
    read_ahead: int  # the size of one request, for a file that is read in order
    search_bytes: int  # how much to read when searching for something that may be absent

    # Reading

    def open(self, location: Location) -> Source: ...

    def refer(self, location: Location, start: bytes = b"") -> Source:
        """Returns a source that may delay its first request, and trusts `start` meanwhile.

        The source's size and version are known after its first read.
        """

    def read_each(self, wanted: Wanted) -> Replies:
        """Reads many ranges of many files. A file that fails gets its error as its result."""

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        """Copies a whole file, without ranges. Returns False if it has over `limit` bytes."""

    # Looking

    def statuses(self, locations: Sequence[Location]) -> list[FileStatus]:
        """Returns the status of each file, or raises the first failure."""

    def exists(self, location: Location) -> bool: ...

    def is_folder(self, location: Location) -> bool: ...

    def may_list(self, folder: Location) -> bool:
        """Returns whether the backend can list folders, and this user may list this one."""

    def real_path(self, location: Location) -> str:
        """Returns a path that is the same for every link to the file. It may hold secrets."""

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        """Yields the relative names of the files under a folder, except hidden ones."""

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        """Returns the same files as `walk`, each with its status."""

    def glob(self, pattern: Location) -> list[Location]:
        """Returns the matches in order, or none if the special characters are part of a name."""

    # Writing

    def check_writable(self, location: Location) -> None:
        """Raises, without any I/O, for a kind of location that can never be written."""

    def open_sink(self, location: Location, mode: str) -> Sink: ...

    def whole_file(self, location: Location, replace: bool) -> AbstractContextManager[IO[bytes]]:
        """Opens a file that appears at `location` only if the `with` block succeeds."""

    def move(self, source: Location, target: Location) -> None:
        """Moves a file of this backend, or a local one. The target appears whole or not at all."""

    def remove_file(self, file: Location) -> None:
        """Deletes a file, if there is one."""

    def remove_folder(self, folder: Location) -> None: ...
