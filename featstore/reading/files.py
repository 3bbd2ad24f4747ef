"""An open file of any kind that is read by key. The handle cache holds these."""

from enum import Enum
from typing import TYPE_CHECKING

from featstore.archive.fetch import (
    fetch_descriptor,
    fetch_field,
    fetch_field_descriptor,
    fetch_record,
    fetch_sample_descriptor,
    other_array_error,
)
from featstore.archive.listing import check_is_archive
from featstore.archive.moves import compacted_error, was_compacted
from featstore.archive.packs import fetch_row
from featstore.codecs.decoding import Slice
from featstore.errors import CorruptError, MissingFileError, UsageError, WrongKindError, placed
from featstore.format import blocks
from featstore.format.fields import PLAIN
from featstore.format.pack import parse_row_key
from featstore.format.record import Descriptor, parse_key, split_check
from featstore.format.sample import SampleDescriptor
from featstore.lazy import load
from featstore.reading.requests import Requests
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.lhotse.bare import fetch_bare
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location
from featstore.storage.source import Plan, Source

if TYPE_CHECKING:
    from featstore.sources.hdf5.reader import Hdf5File

_HDF5_READER = "featstore.sources.hdf5.reader"


def import_libraries(location: Location) -> None:
    """Imports what a read of this file will need, so that no read on a thread has to."""
    backend_of(location)
    if location.name.endswith((".h5", ".hdf5")):
        load(_HDF5_READER)


class Kind(Enum):
    ARCHIVE = "archive"
    BARE = "bare archive"
    HDF5 = "HDF5 file"


def kind_of(source: Source) -> Kind:
    """Recognises a file by its content, whatever its name."""
    if blocks.is_bare(source.start):
        return Kind.BARE
    if blocks.resembles_header(source.start) or blocks.is_unstarted(source.start):
        return Kind.ARCHIVE
    if is_hdf5(source):
        return Kind.HDF5
    raise WrongKindError(
        f"{source.location}: this is neither an archive nor an HDF5 file: it starts with "
        f"{source.start[:8]!r}. Use `featstore convert` for other formats, or `featstore recover` "
        "if it was an archive."
    )


class OpenFile:
    """Its `fetch` and `describe` methods return plans: generators that yield the ranges to read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.is_current = source.is_current
        self._hdf5: Hdf5File | None = None
        try:
            if source.size == 0:
                raise CorruptError(
                    f"{source.location}: the file is empty. Check that its writer has written, "
                    "or that the copy finished."
                )
            self.kind = kind_of(source)
            if self.kind == Kind.ARCHIVE:
                check_is_archive(source)
            elif self.kind == Kind.HDF5:
                self._hdf5 = load(_HDF5_READER).Hdf5File(source)
        except BaseException:
            source.close()
            raise

    @classmethod
    def open(cls, location: Location) -> "OpenFile":
        try:
            return cls(open_source(location))
        except MissingFileError:
            if was_compacted(location):
                raise compacted_error(location) from None
            raise

    def fetch(self, requests: Requests, item: int) -> Plan[Slice]:
        origin, key = requests.origin(item), requests.keys[item]
        start, stop = requests.ends(item)
        expected, check = requests.fingerprint(item), split_check(key)[1]
        if expected and self.kind != Kind.ARCHIVE:
            raise WrongKindError(f"{origin}: the archive was replaced by a {self.kind.value}.")
        if self._hdf5:
            piece = self._hdf5.fetch(origin, key, start, stop)
        elif self.kind == Kind.BARE:
            if check is not None:
                raise other_array_error(origin)
            piece = yield from fetch_bare(origin, self.source, self.bounds(key), start, stop)
        elif row := parse_row_key(key):
            piece = yield from fetch_row(origin, self.source.size, row, (start, stop), check)
        elif expected and (field := requests.field) != PLAIN:
            piece = yield from fetch_field(
                origin, self.source.size, key, field, (start, stop), expected
            )
        else:
            piece = yield from fetch_record(
                origin, self.source.size, self.bounds(key), start, stop, expected, check=check
            )
        if not piece.layout.shape and (start or stop is not None):
            raise UsageError(f"{origin}: a 0-d array has no time axis to slice.")
        return piece

    def describe(self, requests: Requests, item: int) -> Plan[Descriptor]:
        origin, key, expected = (
            requests.origin(item),
            requests.keys[item],
            requests.fingerprint(item),
        )
        if expected and requests.field != PLAIN:
            return (
                yield from fetch_field_descriptor(
                    origin, self.source.size, key, requests.field, expected
                )
            )
        return (yield from fetch_descriptor(origin, self.source.size, self.bounds(key), expected))

    def describe_sample(self, requests: Requests, item: int) -> Plan[SampleDescriptor]:
        origin, key, expected = (
            requests.origin(item),
            requests.keys[item],
            requests.fingerprint(item),
        )
        assert expected and requests.lookup
        return fetch_sample_descriptor(
            origin, self.source.size, key, requests.lookup.fields, expected
        )

    def bounds(self, key: str) -> list[int]:
        try:
            return parse_key(key)
        except UsageError as error:
            raise placed(error, str(self.source.location)) from None

    def close(self) -> None:
        try:
            if self._hdf5:
                self._hdf5.close()
        finally:
            self.source.close()
