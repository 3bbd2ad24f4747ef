"""Reads source files, as bytes through a cache of open files or as text, and reports stray bytes.

It also recognises Git LFS and git-annex pointers, which stand in for data that was not downloaded.
"""

import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from typing import IO, Any, TypeVar

from featstore.errors import CorruptError, WrongKindError
from featstore.groups import LeftOut
from featstore.storage.access import backend_of, open_source, with_block_cache
from featstore.storage.handles import Handle, HandleCache, Loan, borrow_handle
from featstore.storage.location import Location
from featstore.storage.source import BlockCache, Cursor, Source
from featstore.system import share_of_open_files

T = TypeVar("T")
H = TypeVar("H", bound=Handle)
_plain = HandleCache(max_open=share_of_open_files(16), reopen_every=None)
# For each kind of file that is opened as a whole: HDF5, zip, tables and PyTorch.
_whole: dict[object, HandleCache] = defaultdict(lambda: HandleCache(max_open=2, reopen_every=None))
_remembered: dict[Hashable, Any] = {}
_MAX_REMEMBERED = 10_000
_MAX_PADDING = 2**20
_BLANKS = " \t\r\n\f\v\ufeff\xa0\x1a"  # Joined files leave a byte-order mark at a line's start.

POINTER = "pointer"  # the kind of a Git LFS or git-annex pointer file
_MAX_POINTER_BYTES = 1024  # by Git LFS's specification
_POINTER_STARTS = (b"version ", b"/annex/objects/", b"\xef\xbb\xbfversion ")
_LFS = re.compile(rb"version \S+\s+(?:ext-\S+ \S+\s+)*oid sha256:")


def failure(origin: object, cause: object, id: str | None = None) -> LeftOut:
    """Returns a failed item. It is reported under its id if it has one, or else its origin."""
    return LeftOut(id or str(origin), f"{origin}: {cause}", is_failure=True, id=id or None)


def read_exactly(origin: str, location: Location, offset: int, size: int, base: int = 0) -> bytes:
    """Reads bytes through the cache of open files. Raises an error if the file ends too soon."""
    with borrow_plain(location) as source:
        data = source.read(base + offset, size)
    if len(data) < size:
        raise CorruptError(
            f"{origin}: it needs {size:,} bytes at byte {base + offset:,}, but the file ends "
            f"after {len(data):,} of them. Check that the copy finished."
        )
    return data


def borrow_plain(location: Location) -> Loan[Source]:
    return borrow_handle(_plain, location, lambda at: with_block_cache(open_source(at), 2**20))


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
    for cache in (_plain, *_whole.values()):
        cache.close()


def pointer_cause(source: Source) -> str | None:
    """Returns an error message if the file is a Git LFS or git-annex pointer, and else None."""
    if source.size > _MAX_POINTER_BYTES or not source.start.startswith(_POINTER_STARTS):
        return None
    if source.start.startswith(b"/annex/"):
        tool, command = "git-annex", "git annex get"
    elif _LFS.search(source.read(0, _MAX_POINTER_BYTES)):
        tool, command = "Git LFS", "git lfs pull"
    else:
        return None
    return (
        f"{source.location}: this is a {tool} pointer, not the data that it stands for. Run "
        f"`{command}` in its repository."
    )


def refuse_pointer(source: Source) -> None:
    if cause := pointer_cause(source):
        raise WrongKindError(cause)


@contextmanager
def open_bytes(source: Source) -> Iterator[Any]:
    """Opens a buffered stream of a file's content, which is decompressed if it is gzip."""
    ahead = 0 if isinstance(source, BlockCache) else backend_of(source.location).read_ahead
    buffered = io.BufferedReader(Cursor(source), min(max(ahead, 2**13), 2**20))
    try:
        yield gzip.GzipFile(fileobj=buffered) if is_gzip(source) else buffered
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CorruptError(
            f"{source.location}: its gzip stream is truncated or damaged: {error}."
        ) from None


def verify_gzip(source: Source) -> None:
    """Raises an error if the file is damaged gzip, whose checksum comes only after its content."""
    if is_gzip(source) and (cause := ask_once(_gzip_damage, source)):
        raise CorruptError(cause)


def _gzip_damage(source: Source) -> str | None:
    try:
        with open_bytes(source) as stream:
            while stream.read(2**20):
                pass
    except CorruptError as error:
        return str(error)
    return None


def is_gzip(source: Source) -> bool:
    return source.start.startswith(b"\x1f\x8b")


@contextmanager
def open_text(location: Location) -> Iterator[IO[str]]:
    """Opens a file of UTF-8 text, which may be gzipped and may have any line ends."""
    with closing(open_source(location)) as source, open_bytes(source) as stream:
        refuse_pointer(source)
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig")
        except UnicodeDecodeError as error:
            nearby = error.object[max(error.start - 20, 0) : error.start + 8]
            raise CorruptError(
                f"{location}: it is not UTF-8, near {nearby!r}. Save the file as UTF-8."
            ) from None


def read_lines(location: Location) -> Iterator[tuple[str, str]]:
    """Yields the origin and the stripped text of each line that is not blank."""
    name = str(location)
    with open_text(location) as text:
        for number, line in enumerate(text, 1):
            if line := line.strip(_BLANKS):
                yield f"{name}, line {number}", line


def leftover(
    origin: str, read: Callable[[int, int], bytes], start: int, stop: int, what: str
) -> LeftOut | None:
    """Reports the bytes from `start` to `stop`, which lie outside the object that was read.

    Blank padding is only listed. Anything else may be more arrays, and so is a failure.
    """
    if stop <= start:
        return None
    span = f"{stop - start:,} bytes at byte {start:,}"
    if stop - start <= _MAX_PADDING and not read(start, stop - start).strip(b"\0 \t\r\n\x1a"):
        return LeftOut(origin, f"{span}, which are blank and no part of its {what}")
    advice = "If several were saved into this file, give each a file of its own."
    return failure(origin, f"{span} are no part of its {what}, and were not converted. {advice}")
