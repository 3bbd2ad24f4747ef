"""Holds a conversion's items on disk between listing its sources and running it."""

import io
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from featstore.errors import storage_error
from featstore.format import zstd
from featstore.sources.items import Listed, SourceRows
from featstore.storage.posix import read_at

_GROUP, _GROUP_BYTES = 1024, 2**20


class Backlog:
    """So sources are listed once, in bounded memory, and none is open when the workers fork.

    The pickles are our own, in a file that has no name.
    """

    def __init__(self, items: Iterable[Listed]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._groups: list[tuple[int, int]] = []  # each one's items and bytes
        self._count = 0
        stream = self._counted(items)
        for first in stream:
            count, pickled = _pickle_some(chain([first], islice(stream, _GROUP - 1)))
            try:
                self._groups.append((count, self._file.write(zstd.compress(pickled))))
                self._file.flush()
            except OSError as error:
                raise storage_error(tempfile.gettempdir(), "write there", error) from None

    def __len__(self) -> int:
        """Each row of a block counts."""
        return self._count

    def __iter__(self) -> Iterator[Listed]:
        offset = 0
        for count, size in self._groups:
            packed = read_at(self._file.fileno(), offset, size)
            unpickler = pickle.Unpickler(io.BytesIO(zstd.decompress(packed, 0, 2**40)))
            for _ in range(count):
                yield unpickler.load()
            offset += size

    def close(self) -> None:
        self._file.close()

    def _counted(self, items: Iterable[Listed]) -> Iterator[Listed]:
        for item in items:
            self._count += len(item) if isinstance(item, SourceRows) else 1
            yield item


def _pickle_some(items: Iterator[Listed]) -> tuple[int, bytes]:
    """One pickler takes them all, so that what they share is stored once and stays shared."""
    buffer, count, first_end = io.BytesIO(), 0, 0
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    for item in items:
        pickler.dump(item)
        count += 1
        # The first does not count: it may carry something large that all the others refer to.
        first_end = first_end or buffer.tell()
        if buffer.tell() - first_end >= _GROUP_BYTES:
            break
    return count, buffer.getvalue()
