"""How commands read: opening whatever a path holds, scanning it, and decoding its values."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from featstore.archive.watch import Watch
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    UnknownIdError,
    UsageError,
    WrongKindError,
    collecting_warnings,
    quoted,
    raise_if_out_of_resources,
    warn,
)
from featstore.format.blocks import is_unstarted, resembles_header
from featstore.format.dtypes import DType
from featstore.format.fields import (
    PLAIN,
    PLAIN_FIELDS,
    Field,
    Fields,
    check_known,
    check_named,
    joined_name,
    listed,
    noun_of,
)
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import Strings, texts_of
from featstore.groups import Column, Group, LeftOut, Scan, layout_of, piece_ends
from featstore.jobs.conversion.inputs import find_files
from featstore.jobs.conversion.migration import Migration
from featstore.jobs.report import Failure, log
from featstore.reading.read import KeyedFetch, decode_slice
from featstore.reading.stored_groups import Takes
from featstore.sources.choices import Choices
from featstore.sources.context import Context, ScanFile, SourceFile
from featstore.sources.files import close_all
from featstore.sources.formats import scan_files
from featstore.sources.lhotse.bare import find_chunks
from featstore.sources.references import References
from featstore.sources.values import FileScan, Value, ValueColumn, array_item, in_groups
from featstore.storage.access import matches, open_source
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location
from featstore.store.members import SUFFIX, find_scope, is_store
from featstore.store.scan import archives_of, fields_of, scan, scan_archive
from featstore.store.store import Store, samples_of, view_of
from featstore.store.store import open as open_store

Pieces = Iterable[tuple[slice, Array]]  # the parts of one value, each with its frames
_BARE = "bare archive"
_WHOLE = slice(None)


def _open_if_store(location: Location) -> Store | None:
    """Returns None for a file of another format, or a folder of such files."""
    found = matches(location)
    if not (is_store(location) or (found != [location] and found[0].basename.endswith(SUFFIX))):
        with closing(open_source(location)) as source:
            is_archive = resembles_header(source.start) or is_unstarted(source.start)
        return open_store(location.given, storage_options=location.options) if is_archive else None
    store = None
    with suppress(MissingFileError, WrongKindError), collecting_warnings() as caught:
        store = open_store(location.given, storage_options=location.options)
    for warning in caught:
        if _BARE not in str(warning):
            warn(str(warning), type(warning))
    return store if store is not None and (len(store) or store.attrs) else None


class Contents:
    """The items of a store, an archive, or any files that `convert` reads.

    An item that cannot be read is logged and noted in `failed`, and the others are still read.
    """

    def __init__(
        self,
        source: Location | Store,
        is_watched: bool = False,
        open: Callable[[Location], Store | None] = _open_if_store,
    ) -> None:
        """With `is_watched`, `watch` gets every file that the items come from."""
        self.watch, self._is_watched = Watch(), is_watched
        self.failed: list[Failure] = []
        self.location = view_of(source).catalog.scope.root if isinstance(source, Store) else source
        if is_watched and isinstance(source, Location) and source.is_local:
            # Watch a store before it is opened, so that a replacement meanwhile is noticed.
            with suppress(FeatstoreError):  # Opening the store will name the cause.
                scope = find_scope(source.given, None)
                self.watch.add(scope.locate(member.name) for member in scope.members())
        self.store = store = source if isinstance(source, Store) else open(source)
        self.attrs = {} if store is None else store.attrs
        self.fields = PLAIN_FIELDS if store is None else fields_of(store)
        self.count = None if store is None else len(store)  # Other files need a scan to tell.
        self.noun = f"{noun_of(self.fields)}s"  # what messages call the items
        if store is None:
            self._files = find_files([self.location], None)
            sizes = [file.size for file in self._files]
            kinds = {_BARE if _is_bare(file) else file.kind for file in self._files}
            self.kind = ", ".join(sorted(kinds - {"other"})) or "folder"
        else:
            views = samples_of(store).sources
            sizes = [member.size for view in views for member in view.catalog.members()]
            is_archive = self.location.basename.endswith(SUFFIX) and len(sizes) == 1
            self.kind = "archive" if is_archive and not is_store(self.location) else "store"
            if is_watched:  # Archives and records may have been added while it was being opened.
                self.watch.check()
                self.watch.add(archives_of(store))
        self.files, self.size = len(sizes), sum(sizes)

    def groups(self, pattern: str | None = None, fields: Fields | None = None) -> Iterator[Group]:
        """Yields the items whose ids match a glob pattern, without their attributes."""
        takes = None if pattern is None else re.compile(fnmatch.translate(pattern)).match
        if self.store is None:
            return self._noting_failures(self._scan_files(takes))
        names = [field.name for field in fields or self.fields]
        found = scan(self.store, takes, names, with_attrs=False)
        return self._noting_failures(found)

    def find(self, id: str, field: Field) -> Column:
        """Returns a column that holds one field of one item. In a bare archive, ids are keys."""
        if self.kind == _BARE and self.files == 1:
            return ValueColumn([Value(KeyedFetch(self.location, id))])
        found: Iterable[Group | LeftOut]
        if self.store is None:
            found = self._noting_failures(self._scan_files(id.__eq__))
        else:
            found = scan(self.store.select([id]), fields=[field.name], with_attrs=False)
        for group in found:
            if isinstance(group, LeftOut):
                raise FeatstoreError(group.reason)
            return group.column(field)
        raise UnknownIdError(f"{self.location}: it has no array {quoted(id)}. See `featstore ls`.")

    def fail(self, id: str, cause: str | FeatstoreError) -> None:
        if isinstance(cause, FeatstoreError):
            raise_if_out_of_resources(cause)
        log.warning("%s: %s", quoted(id), cause)
        self.failed.append(Failure(id, str(cause)))

    @contextmanager
    def blaming_items(self, group: Group, field: Field) -> Iterator[None]:
        """If reading a column fails in the block, notes each item that is at fault, and goes on."""
        try:
            yield
        except FeatstoreError as error:
            fetched = enumerate(group.column(field).fetch_all())
            causes = [(item, cause) for item, cause in fetched if isinstance(cause, FeatstoreError)]
            for item, cause in causes or [(0, error)]:
                self.fail(group.id(item), cause)

    @property
    def timed_field(self) -> Field | None:
        """The first array field. A store's `lengths` and `frame_shift` are about its frames."""
        return next((field for field in self.fields if field.is_array), None)

    def named_fields(self, names: Sequence[str]) -> Fields:
        """Returns the fields with these names, or all of them if there are no names."""
        by_name = {field.name: field for field in self.fields}
        if names:
            check_named(self.location, names[0], by_name)
        check_known("your choice", names, by_name)
        return tuple(by_name[name] for name in dict.fromkeys(names)) or self.fields

    def numeric_fields(self, name: str | None) -> Fields:
        """Returns the field with this name, or else all arrays and numbers."""
        chosen = self.named_fields([] if name is None else [name])
        if numeric := tuple(field for field in chosen if not field.is_string):
            return numeric
        if others := [field.name for field in self.fields if not field.is_string]:
            raise UsageError(
                f"the field {quoted(name)} is {chosen[0].kind.phrase}. Choose an array or a "
                f"number: {listed(others)}."
            )
        names = listed([field.name or field.kind.value for field in self.fields])
        raise UsageError(f"{self.location}: its fields are text or bytes only: {names}.")

    def one_field(self, name: str | None) -> Field:
        """Returns the field with this name, or the first array, or else the first number."""
        return min(self.numeric_fields(name), key=lambda field: not field.is_array)

    def _noting_failures(self, found: Scan) -> Iterator[Group]:
        for group in found:
            if isinstance(group, Group):
                yield group
            elif group.is_failure:
                self.fail(group.origin, group.reason)

    def _scan_files(self, takes: Takes) -> Scan:
        references, choices = References(None, self.location.options), Choices()
        with closing(Migration([], self.location, references)) as migration:
            scanners: dict[str, ScanFile] = {
                "archive": _scan_archive_file,
                "manifest": lambda file, _: migration.scan(file.location),
            }
            for file in self._files:
                if _is_bare(file):
                    found = in_groups(_scan_chunks(file))
                else:
                    found = scan_files([file], choices, references, scanners=scanners)
                for group in found:
                    if isinstance(group, LeftOut):
                        yield group
                    else:
                        yield from self._single_arrays(group, file, takes)
        self.size += references.size
        close_all()

    def _single_arrays(self, group: Group, file: SourceFile, takes: Takes) -> Scan:
        """Yields each array of a foreign group alone, since only reading may tell its size.

        Files need not agree on their fields, so a sample's array is listed as `ID/FIELD`.
        """
        names = [field.name for field in group.fields if field.is_array]
        for item, own_id in enumerate(texts_of(group.ids)):
            for name in names:
                id, column = joined_name(own_id, name), group.columns[name]
                if takes and not takes(id):
                    continue
                if self._is_watched:
                    self.watch.add_versions(group.versions)
                try:
                    # A list only claims a layout, while a .npy file's header has just been read.
                    known = column.layout(item) if file.kind == "npy" else None
                    layout = known or column.fetch(item, 0, 0).layout
                except FeatstoreError as error:
                    self.fail(id, error)
                    continue
                ids = group.ids if len(group) == 1 and not name else Strings.of([id.encode()])
                single = ValueColumn([Value(partial(column.fetch, item), layout, column.key(item))])
                yield Group(ids, PLAIN_FIELDS, {PLAIN.name: single}, path=str(file.location))


def _is_bare(file: SourceFile) -> bool:
    return file.kind == "lilcom" and not file.name.endswith(".llc")


def _scan_archive_file(file: SourceFile, context: Context) -> Scan:
    assert file.version
    return scan_archive(file.version)


def _scan_chunks(file: SourceFile) -> FileScan:
    """A bare archive does not say where arrays end, so each chunk is an item, under its key."""
    with closing(open_source(file.location)) as source:
        versions = (FileVersion.of(source),)
        for offset, chunk in find_chunks(source):
            key = f"{offset},{len(chunk)}"
            value = Value(KeyedFetch(file.location, key), key=key)
            yield array_item(key, str(file.location), value)._replace(versions=versions)


def read_frames(column: Column, item: int, start: int | None, stop: int | None) -> Array:
    """Returns frames of one value, decoded, with the axes as they were written."""
    piece = column.fetch(item, start, stop)
    if piece.values is None or piece.layout.time_axis or piece.values.dtype != piece.layout.dtype:
        return decode_slice(piece)
    return piece.values if piece.layout.shape else piece.values.reshape(())


def read_pieces(column: Column) -> Iterator[Pieces]:
    """Yields each value of a group's column as its pieces, which are decoded when iterated.

    Only an item that is alone in its group can be large, so any others are read together. A value
    that cannot be read raises its error when its pieces are iterated.
    """

    @cache
    def together() -> list[Array] | None:
        with suppress(FeatstoreError):  # Reading each by itself tells which are intact.
            return _read_together(column) if len(column) > 1 else None
        return None

    def pieces(item: int) -> Pieces:
        if values := together():
            yield _WHOLE, values[item]
            return
        for ends in piece_ends(layout_of(column, item)):
            decoded = column.decoded(*ends) if len(column) == 1 else None
            yield slice(*ends), decoded[0] if decoded else read_frames(column, item, *ends)

    return map(pieces, range(len(column)))


def _read_together(column: Column) -> list[Array] | None:
    if (matrix := column.matrix()) is None:
        return column.decoded()
    if isinstance(matrix, Strings):
        data = np.frombuffer(matrix.data, np.uint8)
        return [data[start:stop] for start, stop in pairwise(matrix.bounds.tolist())]
    return [matrix[row, ...] for row in range(len(matrix))]


def layouts_of(column: Column) -> list[Layout | FeatstoreError]:
    """Returns the layout of each value, or why it has none."""
    if layout := column.common_layout:
        return [layout] * len(column)
    with suppress(FeatstoreError):
        if (sizes := column.string_sizes()) is not None:
            first = layout_of(column, 0)
            of_size = {size: first._replace(shape=(size,)) for size in np.unique(sizes).tolist()}
            return list(map(of_size.__getitem__, sizes.tolist()))
    layouts: list[Layout | FeatstoreError] = []
    for item in range(len(column)):
        try:
            layouts.append(layout_of(column, item))
        except FeatstoreError as error:
            layouts.append(error)
    return layouts


class FieldValue(NamedTuple):
    """One field of an item. A number is a 0-d array, and text or bytes are a run of uint8."""

    field: Field
    shape: tuple[int, ...]
    dtype: DType
    time_axis: int
    pieces: Pieces  # They can be iterated only once.
    column: Column
    item: int  # its position in the column

    def whole(self) -> Array:
        return join_pieces(self.pieces, self.time_axis)

    def holding(self, array: Array) -> "FieldValue":
        """Returns the same field with another value."""
        return self._replace(shape=array.shape, dtype=array.dtype, pieces=[(_WHOLE, array)])

    def text(self) -> str:
        try:
            return self.whole().tobytes().decode()
        except UnicodeDecodeError:
            raise CorruptError(f"field {quoted(self.field.name)}: its text is not UTF-8.") from None


def read_items(group: Group) -> Iterator[tuple[str, list[FieldValue | FeatstoreError]]]:
    """Yields each item's id, and for each field its value, still unread, or why it has none."""

    def values(field: Field) -> Iterator[FieldValue | FeatstoreError]:
        column = group.column(field)
        each = zip(layouts_of(column), read_pieces(column), strict=True)
        for item, (layout, pieces) in enumerate(each):
            if isinstance(layout, FeatstoreError):
                yield layout
            else:
                yield FieldValue(field, *layout[:3], pieces, column, item)

    items = map(list, zip(*map(values, group.fields), strict=True))
    return zip(texts_of(group.ids), items, strict=True)


def join_pieces(pieces: Pieces, time_axis: int) -> Array:
    parts = [values for _, values in pieces]
    return np.concatenate(parts, time_axis) if len(parts) > 1 else parts[0]
