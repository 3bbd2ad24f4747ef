"""The arrays in anything that featstore reads, for the commands that look inside."""

import fnmatch
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from featstore.archive.watch import Watch
from featstore.codecs.encoding import time_first
from featstore.commands.pieces import pages, watch_before_opening, watch_opened
from featstore.commands.stored_rows import RowBlock, Takes, stretches
from featstore.commands.stored_samples import (
    StoredField,
    StoredSample,
    look_up,
    named_fields,
    samples_in,
)
from featstore.errors import (
    FeatstoreError,
    MissingFileError,
    UnknownIdError,
    UsageError,
    WrongKindError,
    quoted,
)
from featstore.format.blocks import is_unstarted, resembles_header
from featstore.format.fields import Field, Fields, listed
from featstore.format.layout import Array, Layout
from featstore.format.record import Descriptor
from featstore.jobs.conversion.copying import PIECE_BYTES, fetch_pieces
from featstore.jobs.conversion.manifests import Migration
from featstore.jobs.conversion.source_items import SourceFile, Sources, find_files
from featstore.jobs.report import Failure, log
from featstore.reading.read import decode_slice, fetch_slice
from featstore.sources.choices import Choices
from featstore.sources.handles import close_all
from featstore.sources.items import Fetch, LeftOut, SourceItem
from featstore.sources.lhotse.bare import find_chunks
from featstore.sources.references import References
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion
from featstore.storage.folders import matches
from featstore.storage.location import Location
from featstore.store.members import SUFFIX, is_store
from featstore.store.store import Store, view_of
from featstore.store.store import open as open_store


class Listed(NamedTuple):
    id: str
    layout: Layout
    path: str
    key: str | None  # where `Reader` can read it
    fetch: Fetch
    field: str | None = None  # of a sample
    group: str | None = None  # the value of another of its fields, as text

    @classmethod
    def of(cls, sample: StoredSample, one: StoredField) -> "Listed":
        return cls(sample.id, one.layout, sample.path, one.key, one.fetch, one.field.name)

    def frames(self) -> Iterator[Array]:
        """The array in pieces, time first."""
        layout = self.layout
        if layout.nbytes <= PIECE_BYTES:
            yield time_first(decode_slice(self.fetch(None, None)), layout.time_axis)
        else:
            pieces = fetch_pieces(SourceItem(self.id, self.path, self.fetch), layout)
            yield from (time_first(values, layout.time_axis) for _, values in pieces)


class Contents:
    """An array that cannot be described is logged and noted in `failed`, and costs only itself."""

    def __init__(self, location: Location, is_watched: bool = False) -> None:
        """With `is_watched`, `watch` has every file that the arrays come from."""
        self.watch, self._is_watched = Watch(), is_watched
        if is_watched:
            watch_before_opening(location, self.watch)
        self.failed: list[Failure] = []
        self.attrs: dict[str, Any] = {}
        self.fields: Fields = ()  # none for plain arrays
        self._location, self._files = location, list[SourceFile]()
        self._store = _as_store(location)
        if self._store is None:
            self._files = find_files([location], None)
            kinds = {"bare archive" if _is_bare(file) else file.kind for file in self._files}
            self.kind = ", ".join(sorted(kinds - {"other"})) or "folder"
            self.files, self.size = len(self._files), sum(file.size for file in self._files)
        else:
            members = view_of(self._store).catalog.members()
            is_archive = location.basename.endswith(SUFFIX) and len(members) == 1
            self.kind = "archive" if is_archive and not is_store(location) else "store"
            self.files, self.size = len(members), sum(member.size for member in members)
            self.attrs, self.fields = self._store.attrs, view_of(self._store).catalog.index().fields
            if is_watched:
                watch_opened(self._store, self.watch)

    @property
    def timed_field(self) -> Field | None:
        """The first array field. A store's `lengths` and `frame_shift` are about its frames."""
        return next((field for field in self.fields if field.is_array), None)

    def numeric_fields(self, name: str | None) -> Fields:
        """The one that `--field` names, or all arrays and numbers. Plain arrays have none."""
        chosen = named_fields(self.fields, [] if name is None else [name], self._location)
        if (numeric := tuple(field for field in chosen if not field.is_string)) or not chosen:
            return numeric
        if others := [field.name for field in self.fields if not field.is_string]:
            raise UsageError(
                f"the field {quoted(name)} is {chosen[0].kind.phrase}. Choose an array or a "
                f"number: {listed(others)}."
            )
        raise UsageError(
            f"{self._location}: its fields are text or bytes only: "
            f"{listed([field.name for field in self.fields])}. See `featstore ls`."
        )

    def label_field(self, name: str) -> Field:
        """The one that `--by` names."""
        labels = {field.name: field for field in self.fields if not field.is_array}
        if name not in labels:
            has = f"Those are {listed(list(labels))}." if labels else "It has none."
            raise UsageError(
                f"{self._location}: --by takes a field of text or numbers, not {quoted(name)}. "
                + has
            )
        return labels[name]

    def one_field(self, name: str | None) -> Field | None:
        """The one that `--field` names, or else the first array field, or else the first number."""
        return min(self.numeric_fields(name), key=lambda field: not field.is_array, default=None)

    def samples(self, fields: Fields, pattern: str | None = None) -> Iterator[StoredSample]:
        for found in self.samples_and_rows(fields, pattern):
            yield from self._samples(found, fields) if isinstance(found, RowBlock) else [found]

    def samples_and_rows(
        self, fields: Fields, pattern: str | None = None
    ) -> Iterator[StoredSample | RowBlock]:
        assert self._store is not None
        takes = _matcher(pattern)
        for one in stretches(view_of(self._store), takes):
            yield from [one] if isinstance(one, RowBlock) else self._samples(one, fields, takes)

    def arrays(self, pattern: str | None = None) -> Iterator[Listed]:
        for found in self.arrays_and_rows(pattern):
            yield from _rows(found) if isinstance(found, RowBlock) else [found]

    def arrays_and_rows(self, pattern: str | None = None) -> Iterator[Listed | RowBlock]:
        takes = _matcher(pattern)
        if self._store is None:
            yield from self._legacy(takes)
            return
        for one in stretches(view_of(self._store), takes):
            yield from [one] if isinstance(one, RowBlock) else self._records(one, takes)

    def fail_rows(self, block: RowBlock, field: Field | None, error: FeatstoreError) -> None:
        """Names each row that is at fault, after a read of them all has raised `error`."""
        for id, cause in list(block.failures(field)) or [(block.ids[0], error)]:
            self.fail(id, str(cause))

    def find(self, id: str, field: Field | None = None) -> Listed:
        """In a bare archive, by its key."""
        if self._store is not None and field:
            sample = look_up(view_of(self._store), id, (field,))
            if isinstance(sample, FeatstoreError):
                raise sample
            return Listed.of(sample, sample.fields[0])
        if self._store is not None:
            return _stored(*view_of(self._store).describe_all([id])[0])
        if self.kind == "bare archive" and self.files == 1:
            fetch = partial(fetch_slice, self._location, id, None)
            return Listed(id, fetch(0, 0).layout, str(self._location), id, fetch)
        for found in self._legacy(id.__eq__):
            return found
        raise UnknownIdError(f"{self._location}: it has no array {quoted(id)}. See `featstore ls`.")

    def _samples(
        self, stretch: RowBlock | range, fields: Fields, takes: Takes = None
    ) -> Iterator[StoredSample]:
        assert self._store is not None
        for id, found in samples_in(view_of(self._store), stretch, fields, takes):
            if isinstance(found, FeatstoreError):
                self.fail(id, str(found))
            else:
                yield found

    def _records(self, positions: range, takes: Takes) -> Iterator[Listed]:
        assert self._store is not None
        for page in pages(self._store, positions, takes):
            for id, found in zip(page, view_of(self._store).describe(page), strict=True):
                if isinstance(found, FeatstoreError):
                    self.fail(id, str(found))
                else:
                    yield _stored(*found)

    def _legacy(self, takes: Takes) -> Iterator[Listed]:
        references = References(None, self._location.options)
        with closing(Migration([], self._location, references)) as migration:
            for file in self._files:
                found = (
                    _chunks(file)
                    if _is_bare(file)
                    else Sources([file], Choices(), references, migration)
                )
                for item in found:
                    if isinstance(item, LeftOut):
                        if item.is_failure:
                            self.fail(item.origin, item.reason)
                    elif takes is None or takes(item.id):
                        if self._is_watched:
                            self.watch.add_versions(item.versions)
                        key = item.id if file.kind == "hdf5" or _is_bare(file) else None
                        try:
                            yield Listed(
                                item.id,
                                item.fetch(0, 0).layout,
                                str(file.location),
                                key,
                                item.fetch,
                            )
                        except FeatstoreError as error:
                            self.fail(item.id, str(error))
        self.size += references.size
        close_all()

    def fail(self, id: str, cause: str) -> None:
        log.warning("%s: %s", quoted(id), cause)
        self.failed.append(Failure(id, cause))


def _matcher(pattern: str | None) -> Takes:
    return None if pattern is None else re.compile(fnmatch.translate(pattern)).match


def _as_store(location: Location) -> Store | None:
    """None for a legacy file, or a folder of them."""
    path = location.given
    found = matches(location)
    if is_store(location) or (found != [location] and found[0].basename.endswith(SUFFIX)):
        with suppress(MissingFileError, WrongKindError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*bare archive")
            store = open_store(path, storage_options=location.options)
            return store if len(store) or store.attrs else None
        return None
    with closing(open_source(location)) as source:
        is_archive = resembles_header(source.start) or is_unstarted(source.start)
    return open_store(path, storage_options=location.options) if is_archive else None


def _stored(location: Location, record: Descriptor) -> Listed:
    fetch = partial(fetch_slice, location, record.key, record.locator.fingerprint)
    return Listed(record.id, record.locator.layout, str(location), record.key, fetch)


def _rows(block: RowBlock) -> Iterator[Listed]:
    layout, path = block.layout(None), str(block.location)
    for row, id in enumerate(block.ids):
        yield Listed(id, layout, path, block.key(None, row), partial(block.fetch, None, row))


def _is_bare(file: SourceFile) -> bool:
    return file.kind == "lilcom" and not file.name.endswith(".llc")


def _chunks(file: SourceFile) -> Iterator[SourceItem]:
    """A bare archive does not say where arrays end, so each chunk stands as one, under its key."""
    with closing(open_source(file.location)) as source:
        versions = (FileVersion.of(source),)
        for offset, chunk in find_chunks(source):
            key = f"{offset},{len(chunk)}"
            fetch = partial(fetch_slice, file.location, key, None)
            yield SourceItem(key, str(file.location), fetch, versions=versions)
