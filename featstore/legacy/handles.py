"""The files that a conversion keeps open between its items."""

from typing import TYPE_CHECKING

from featstore.errors import CorruptError
from featstore.storage.handles import HandleCache, Loan
from featstore.storage.location import Location
from featstore.storage.source import Source, open_source

if TYPE_CHECKING:
    from featstore.legacy.hdf5 import Hdf5File

_CHUNK_CACHE_BYTES = 2**25  # Rows are read one by one from HDF5 chunks that hold many.

_plain = HandleCache(max_open=16, reopen_every=None)
_hdf5 = HandleCache(max_open=2, reopen_every=None)


def read_exactly(place: str, location: Location, offset: int, size: int) -> bytes:
    with borrow_plain(location) as source:
        data = source.read(offset, size)
    if len(data) < size:
        raise CorruptError(
            f"{place}: it needs {size:,} bytes at byte {offset:,}, but the file ends after "
            f"{len(data):,} of them. Check that the copy finished."
        )
    return data


def borrow_plain(location: Location) -> Loan[Source]:
    return _plain._borrow(location, open_source)


def borrow_hdf5(location: Location) -> "Loan[Hdf5File]":
    from featstore.legacy.hdf5 import Hdf5File

    return _hdf5._borrow(location, lambda at: Hdf5File(open_source(at), _CHUNK_CACHE_BYTES))


def close_all() -> None:
    _plain.close()
    _hdf5.close()
