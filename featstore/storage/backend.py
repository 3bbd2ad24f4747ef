"""The interface to a kind of storage. Callers ask what it can do, never what it is."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from featstore.errors import FeatstoreError
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, Source

Wanted = Sequence[tuple[Source, Sequence[ByteRange]]]
Suffixes = str | tuple[str, ...]


class FileStatus(NamedTuple):
    size: int
    stamp: str  # as a source's
    mtime_ns: int  # Where there are no times, a hash of the version stands in. 0 if unknown.


class Sink(Protocol):
    """Where an archive's bytes go. For one thread at a time."""

    location: Location  # where what was written so far can be read
    spool_folder: str | None  # for temporary files that will be written to it
    has_moved: bool  # as of the latest write

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        """Makes the file end with `parts` at `offset`, dropping whatever lay beyond."""

    def sync(self) -> None: ...

    def commit(self) -> None:
        """Makes the file last, under its name."""

    def close(self) -> None: ...


class Backend(Protocol):
    """It has no state of a caller's, and threads may share it. `access.backend_of` finds one."""

    can_list: bool  # folders, and so match patterns
    # Whether its files are on a disk or a mount of this machine. Then they have paths that `os` and
    # other libraries can use, can be locked, grow in place, and are cheap to look at. Other files
    # are written elsewhere, and appear whole.
    is_local: bool
    can_lock: bool
    can_append: bool
    has_paths: bool
    has_cheap_requests: bool
    is_shared: bool  # Whether other processes see what this one writes.
    # Whether a source has an `fd`, and so takes a place in the handle cache. Otherwise a batch's
    # ranges are fetched together, by `read_each`.
    has_descriptors: bool
    retries: bool  # Whether a `StorageError` comes only after several attempts.
    requests_at_once: int  # how many are worth making side by side
    read_ahead: int  # bytes that are worth one request, for a file that is read in order
    search_bytes: int  # how much of a file is worth reading for something that may not be there

    # Reading

    def open(self, location: Location) -> Source: ...

    def refer(self, location: Location, start: bytes = b"") -> Source:
        """A source that may put off its first request, and then takes `start` on trust.

        Its size and version are known after its first read.
        """

    def read_each(self, wanted: Wanted) -> list[list[bytes] | FeatstoreError]:
        """Many ranges of many files. A failure costs only its own file."""

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        """Makes `file` a copy, with no need for ranges. False if it has over `limit` bytes."""

    # Looking

    def statuses(self, locations: Sequence[Location]) -> list[FileStatus]:
        """The first failure ends them all."""

    def exists(self, location: Location) -> bool: ...

    def is_folder(self, location: Location) -> bool: ...

    def may_list(self, folder: Location) -> bool:
        """As `can_list`, but also asks whether this user is allowed to."""

    def real_path(self, location: Location) -> str:
        """What is the same for every way to the file, such as links. It may hold secrets."""

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        """The relative names of the files under a folder, but for hidden ones."""

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        """The same files, with their statuses."""

    def glob(self, pattern: Location) -> list[Location]:
        """In order. Nothing if its special characters are part of a name."""

    # Writing

    def check_writable(self, location: Location) -> None:
        """Refuses, with no I/O, a place of a kind that can never be written."""

    def open_sink(self, location: Location, mode: str) -> Sink: ...

    def whole_file(self, location: Location, replace: bool) -> AbstractContextManager[IO[bytes]]:
        """A file that becomes `location` if the block ends cleanly, and otherwise never appears."""

    def move(self, source: Location, target: Location) -> None:
        """To this backend, from it or from a local file. The target appears whole or not at all."""

    def remove_folder(self, folder: Location) -> None: ...
