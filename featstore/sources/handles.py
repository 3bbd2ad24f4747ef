"""The files that a conversion keeps open between its items."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import IO, TYPE_CHECKING, Any, TypeVar

from featstore.errors import CorruptError
from featstore.storage.access import open_source, with_block_cache
from featstore.storage.handles import Handle, HandleCache, Loan, borrow_handle
from featstore.storage.location import Location
from featstore.storage.posix import share_of_open_files
from featstore.storage.source import Cursor, Source

if TYPE_CHECKING:
    from featstore.sources.hdf5.reader import Hdf5File

T = TypeVar("T")
H = TypeVar("H", bound=Handle)
_plain = HandleCache(max_open=share_of_open_files(16), reopen_every=None)
_hdf5 = HandleCache(max_open=2, reopen_every=None)
# For each kind of file that is opened as a whole: zip files, tables and PyTorch files.
_whole: dict[object, HandleCache] = defaultdict(lambda: HandleCache(max_open=2, reopen_every=None))
_remembered: dict[Hashable, Any] = {}
_MAX_REMEMBERED = 10_000


class ZipArchive:
    """An open zip file. A deflated member can only be read forward, so the latest stays open."""

    def __init__(self, location: Location) -> None:
        source = self.source = open_source(location)
        self.is_current, self.close = source.is_current, source.close
        self.file = zipfile.ZipFile(io.BufferedReader(Cursor(source), 2**16))
        self._member: IO[bytes] = io.BytesIO()
        self._name: str | None = None

    def read(self, name: str, offset: int, size: int) -> bytes:
        if name != self._name or offset < self._member.tell():
            self._name, self._member = name, self.file.open(name)
        # zipfile checks a member's CRC only if we read through it rather than seek.
        while (gap := offset - self._member.tell()) and self._member.read(min(gap, 2**22)):
            pass
        return self._member.read(size)


def read_exactly(place: str, location: Location, offset: int, size: int) -> bytes:
    """Reads bytes through the cache of open files. Raises an error if the file ends too soon."""
    with borrow_plain(location) as source:
        data = source.read(offset, size)
    if len(data) < size:
        raise CorruptError(
            f"{place}: it needs {size:,} bytes at byte {offset:,}, but the file ends after "
            f"{len(data):,} of them. Check that the copy finished."
        )
    return data


def read_from(place: str, location: Location, base: int, offset: int, size: int) -> bytes:
    return read_exactly(place, location, base + offset, size)


def borrow_plain(location: Location) -> Loan[Source]:
    return borrow_handle(_plain, location, lambda at: with_block_cache(open_source(at), 2**20))


def borrow_hdf5(location: Location) -> "Loan[Hdf5File]":
    from featstore.sources.hdf5.reader import Hdf5File

    return borrow_handle(_hdf5, location, lambda at: Hdf5File(open_source(at), roomy=True))


def borrow_zip(location: Location) -> Loan[ZipArchive]:
    return borrow_whole(location, ZipArchive)


def borrow_whole(location: Location, opener: Callable[[Location], H]) -> Loan[H]:
    """Lends `opener(location)`, from a small cache of such objects."""
    return borrow_handle(_whole[opener], location, opener)


def ask_once(question: Callable[[Source], T], source: Source) -> T:
    """Returns `question(source)`, computed once for each version of the file."""
    key = question, source.location.key, source.version
    if key not in _remembered:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = question(source)
    answer: T = _remembered[key]
    return answer


def close_all() -> None:
    """Closes every source file that this process has kept open."""
    _remembered.clear()
    for cache in (_plain, _hdf5, *_whole.values()):
        cache.close()
