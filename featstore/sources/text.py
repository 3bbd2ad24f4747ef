"""Text files as people save them: gzipped or not, with any line ends and byte-order mark."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from featstore.errors import CorruptError
from featstore.sources.pointers import refuse_pointer
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location
from featstore.storage.source import BlockCache, Cursor, Source

GZIP_MAGIC = b"\x1f\x8b"
_BLANKS = " \t\r\n\f\v\ufeff\xa0\x1a"  # Joined files leave a byte-order mark at a line's start.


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


def is_gzip(source: Source) -> bool:
    return source.start.startswith(GZIP_MAGIC)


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
