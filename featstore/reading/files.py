"""An open file of any kind that is read by key. The handle cache holds these."""

from enum import Enum
from itertools import pairwise
from typing import TYPE_CHECKING

from featstore.archive.fetch import (
    RECOVER,
    DescribedItem,
    bounds_of,
    fetch_description,
    fetch_field,
    fetch_field_descriptor,
    fetch_record,
    other_array_error,
)
from featstore.archive.listing import check_is_archive
from featstore.archive.moves import compacted_error, was_compacted
from featstore.archive.packs import fetch_pack, fetch_row
from featstore.codecs.decoding import Slice
from featstore.errors import CorruptError, MissingFileError, UsageError, WrongKindError, placing
from featstore.format import blocks
from featstore.format.pack import format_row_key, parse_row_key
from featstore.format.record import Descriptor, Locator, split_check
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
    """An archive, a bare archive or an HDF5 file. Its methods return plans, which do no I/O."""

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
            self.is_archive = self.kind == Kind.ARCHIVE
            if self.is_archive:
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
        if (expected or requests.rows) and not self.is_archive:
            raise WrongKindError(f"{origin}: the archive was replaced by a {self.kind.value}.")
        if self._hdf5:
            piece = self._hdf5.fetch(origin, key, start, stop)
        elif self.kind == Kind.BARE:
            if check is not None:
                raise other_array_error(origin)
            bounds = bounds_of(self.source, key)
            piece = yield from fetch_bare(origin, self.source, bounds, start, stop)
        elif row := parse_row_key(key):
            piece = yield from fetch_row(origin, self.source.size, row, (start, stop), check)
        elif expected:
            field = requests.field
            piece = yield from fetch_field(origin, self.source, key, field, (start, stop), expected)
        else:
            bounds, size = bounds_of(self.source, key), self.source.size
            piece = yield from fetch_record(origin, size, bounds, start, stop, None, check=check)
        if not piece.layout.shape and (start or stop is not None):
            raise UsageError(f"{origin}: a 0-d array has no time axis to slice.")
        return piece

    def describe(self, requests: Requests, item: int) -> Plan[Descriptor]:
        """Describes the field that the requests name."""
        origin, key, field = requests.origin(item), requests.keys[item], requests.field
        if requests.rows and not key:
            return (yield from _describe_row(requests, item))[field.slot]
        expected = requests.fingerprint(item)
        return (yield from fetch_field_descriptor(origin, self.source, key, field, expected))

    def describe_item(self, requests: Requests, item: int) -> Plan[DescribedItem]:
        if not (key := requests.keys[item]) and requests.rows:
            records = yield from _describe_row(requests, item)
            return DescribedItem(records[0].attrs, records)
        origin, expected, store = requests.origin(item), requests.fingerprint(item), requests.lookup
        assert expected and store
        return (yield from fetch_description(origin, self.source, key, store.fields, expected))

    def close(self) -> None:
        try:
            if self._hdf5:
                self._hdf5.close()
        finally:
            self.source.close()


def _describe_row(requests: Requests, item: int) -> Plan[list[Descriptor]]:
    """Describes each slot of a packed row as if it were a record. Only attributes cost a read."""
    rows, store = requests.rows, requests.lookup
    assert rows and store
    (row, has_attrs), seal, attrs = rows.place_of(item), int(rows.seals[item]), {}
    if has_attrs:
        with placing(requests.origin(item), RECOVER):
            attrs = (yield from fetch_pack(row, seal)).attrs_of(row.first)
    records = []
    codings = rows.codings_of(item)
    for slot, (start, stop) in enumerate(pairwise(rows.bounds[item].tolist())):
        size = stop - start - blocks.CHECKSUM_SIZE
        locator = Locator(codings[slot].layout, [size], [], 0, 0, seal, 0)
        key = format_row_key(row.payload, row.first, slot, seal)
        records.append(Descriptor(store.id_of(item), attrs, locator, start, key))
    return records
