"""Holds a conversion's items on disk between listing its sources and running it."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice

from featstore.errors import storage_error
from featstore.format import zstd
from featstore.legacy.items import Item

_GROUP = 1024


class Backlog:
    """So sources are listed once, in bounded memory, and none is open when the workers fork.

    The pickles are our own, in a file that has no name.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._sizes: list[int] = []
        self._count = 0
        stream = iter(items)
        while group := list(islice(stream, _GROUP)):
            packed = zstd.compress(pickle.dumps(group, pickle.HIGHEST_PROTOCOL))
            try:
                self._sizes.append(self._file.write(packed))
                self._file.flush()
            except OSError as error:
                raise storage_error(tempfile.gettempdir(), "write there", error) from None
            self._count += len(group)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        offset = 0
        for size in self._sizes:
            packed = os.pread(self._file.fileno(), size, offset)
            yield from pickle.loads(zstd.decompress(packed, 0, 2**40))
            offset += size

    def close(self) -> None:
        self._file.close()
