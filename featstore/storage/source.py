"""Open files, and the ways to read them: a range at a time, by a plan, or many side by side."""

import io
import os
import stat
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar

from featstore import system
from featstore.errors import CorruptError, FeatstoreError, WrongKindError, detached, storage_error
from featstore.native import kernel
from featstore.storage.durability import join_own_lock
from featstore.storage.location import Location

START_SIZE = 16
UNKNOWN_SIZE = 2**62  # the size of a source that has made no request yet
T = TypeVar("T")


class ByteRange(NamedTuple):
    offset: int
    size: int


class Source(Protocol):
    """An open file. Threads may share one."""

    location: Location
    fd: int = -1  # the descriptor that the kernel reads, if the file is local
    size: int  # the file's size when it was opened
    version: Hashable  # changes when the file does
    version_tag: str  # also changes with the file, but is the same on every machine
    start: bytes  # the file's first START_SIZE bytes

    # No cursor: forked workers would share it and move each other's reads.
    def read(self, offset: int, size: int) -> bytes:
        """Returns the bytes at an offset, and fewer than `size` only at the end of the file."""

    def is_current(self) -> bool:
        """Returns False if the file at this location is known to have changed."""
        return True

    def close(self) -> None:
        return None


# A read that does no I/O itself: it yields the ranges that it needs next, and is sent their bytes.
# The same code can then read local files one at a time, and remote files in parallel.
Plan = Generator[Sequence[ByteRange], Sequence[bytes], T]
Wanted = tuple[Source, Sequence[ByteRange]]
FilePlan = Generator[Wanted, Sequence[bytes], T]  # a plan that also says which file to read
Replies = list[list[bytes] | FeatstoreError]  # for each file, its ranges' bytes or its error


class LocalSource:
    """A `Source` for a local file. It closes the file when it is garbage collected."""

    def __init__(self, location: Location) -> None:
        self.location = location
        try:
            self._file = system.open_for_reading(location.path)
            self.fd = self._file.fileno()
            # This comes first, so that a change in between makes the source stale.
            self.is_current = kernel.native.FileWatch(
                self.fd, os.fsencode(location.path)
            ).is_current
            status = os.fstat(self.fd)
        except IsADirectoryError:
            raise WrongKindError(
                f"{location}: this is a folder. Open a store with featstore.open."
            ) from None
        except OSError as error:
            raise storage_error(str(location), "open it", error) from None
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise WrongKindError(f"{location}: this is not a plain file.")
        self.size = status.st_size
        self.version: Hashable = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        self.version_tag = str(status.st_mtime_ns)
        self.start = self.read(0, START_SIZE)

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self.size - offset))
        try:
            try:
                return system.read_at(self.fd, offset, size)
            except PermissionError:
                if not join_own_lock(self.fd):
                    raise
                return system.read_at(self.fd, offset, size)
        except OSError as error:
            raise storage_error(str(self.location), f"read at byte {offset:,}", error) from None

    def close(self) -> None:
        self.fd = -1
        self._file.close()


class LazySource(Source):
    """A `Source` that keeps nothing open, and learns its size and version from its first read."""

    def __init__(self, location: Location, start: bytes = b"") -> None:
        """A caller that passes `start` checks fingerprints, and so needs no version."""
        self.location, self.start, self.is_checked = location, start, bool(start)
        self.size, self.version_tag = UNKNOWN_SIZE, ""
        self.version: Hashable = None

    @staticmethod
    def read_each(wanted: Sequence[Any]) -> Replies:
        """Reads many ranges of many sources of this class, in one round of requests."""
        raise NotImplementedError

    def read(self, offset: int, size: int) -> bytes:
        return without_errors(self.read_each([(self, [ByteRange(offset, size)])]))[0][0]

    def note_version(self, size: int, version_tag: str) -> None:
        """Records what a reply says about the file, and raises if an earlier reply disagrees."""
        is_other_size = size != self.size and UNKNOWN_SIZE not in (size, self.size)
        if is_other_size or (version_tag and self.version_tag not in ("", version_tag)):
            raise CorruptError(f"{self.location}: it was replaced during the read. Try again.")
        self.version_tag = self.version_tag or version_tag
        if size != UNKNOWN_SIZE and self.version is None:
            self.size, self.version = size, (size, self.version_tag)


class BlockCache(Source):
    """A `Source` that keeps the latest blocks, for libraries that make many small reads."""

    def __init__(self, source: Source, block_size: int) -> None:
        self.location, self.size, self.start = source.location, source.size, source.start
        self.version, self.version_tag = source.version, source.version_tag
        self._source, self._block_size = source, block_size
        self._block = lru_cache(8)(lambda n: source.read(n * block_size, block_size))

    def read(self, offset: int, size: int) -> bytes:
        if size >= self._block_size:
            return self._source.read(offset, size)
        first, skipped = divmod(offset, self._block_size)
        data = self._block(first)[skipped : skipped + size]
        return data if len(data) == size else data + self._block(first + 1)[: size - len(data)]

    def is_current(self) -> bool:
        return self._source.is_current()

    def close(self) -> None:
        self._source.close()


def run_plan(plan: Plan[T], read: Callable[[int, int], bytes]) -> T:
    """Runs a plan to its end, reading its ranges one at a time."""
    try:
        ranges = next(plan)
        while True:
            ranges = plan.send([read(*part) for part in ranges])
    except StopIteration as done:
        result: T = done.value
        return result


def run_together(plans: Sequence[FilePlan[T]]) -> list[T | FeatstoreError]:
    """Runs the plans in rounds, so that they share round trips. Returns each result or error."""
    results: dict[int, T | FeatstoreError] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(plans)))
    while replies:
        wanted = {}
        for number, reply in replies.items():
            try:
                if isinstance(reply, FeatstoreError):
                    results[number] = reply
                else:
                    wanted[number] = plans[number].send(reply)
            except StopIteration as done:
                results[number] = done.value
            except FeatstoreError as error:
                results[number] = detached(error)
        replies = dict(zip(wanted, read_each([*wanted.values()]), strict=True))
    return [results[number] for number in range(len(plans))]


def read_each(wanted: Sequence[Wanted]) -> Replies:
    """Reads many ranges of many files. A file that fails gets its error as its result."""
    replies: Replies = [[] for _ in wanted]
    lazy: dict[type[LazySource], list[int]] = {}
    for number, (source, parts) in enumerate(wanted):
        try:
            if isinstance(source, LazySource):
                lazy.setdefault(type(source), []).append(number)
            else:
                replies[number] = [source.read(*part) for part in parts]
        except FeatstoreError as error:
            replies[number] = detached(error)
    for kind, own in lazy.items():
        for number, reply in zip(own, kind.read_each([wanted[n] for n in own]), strict=True):
            replies[number] = reply
    return replies


def without_errors(found: list[T | FeatstoreError]) -> list[T]:
    """Returns the list if it holds no error. Otherwise empties it, and raises the first."""
    results: list[Any] = found
    for number in range(len(found)):
        if isinstance(found[number], FeatstoreError):
            results[:] = [found[number]]  # An error that its own frames can reach forms a cycle.
            raise results.pop()
    return results


class Cursor(io.RawIOBase):
    """Wraps a source as a file object with its own position, for libraries that need one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._local = source if isinstance(source, LocalSource) else None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        # HDF5 makes seven reads for each dataset, so they go straight into its buffers.
        if self._local and (end := self._position + len(target)) <= self._local.size:
            try:
                if system.read_into(self._local.fd, self._position, target):
                    self._position = end
                    return len(target)
            except OSError:
                pass  # `Source.read` below reports the cause.
        data = self._source.read(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def __repr__(self) -> str:
        return f"<{self._source.location}>"
