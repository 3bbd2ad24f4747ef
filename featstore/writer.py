"""`Writer`: arrays in, storage keys out."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, overload

from numpy.typing import ArrayLike

from featstore.archive.appender import Appender
from featstore.archive.listing import list_archive
from featstore.archive.moves import replacements_in_store_of, successors_of, was_compacted
from featstore.archive.packs import ids_of
from featstore.archive.store_attrs import StoreAttrs
from featstore.codecs.encoding import Encoding, as_time_axis
from featstore.codecs.inputs import as_array, as_batch, stacking_advice
from featstore.codecs.precision import Loss, PrecisionWarnings
from featstore.codecs.samples import FieldSettings, SampleEncoding, is_sample
from featstore.codecs.spool import Spool, spool_pieces
from featstore.codecs.tables import (
    Attrs,
    EncodedPack,
    Table,
    TableEncoding,
    UnpackableError,
    check_lengths,
    each_row,
)
from featstore.errors import FeatstoreWarning, PrecisionWarning, UsageError, placed, quoted
from featstore.format.row_ids import as_row_ids, texts_of
from featstore.format.text import encode_attrs, encode_id
from featstore.storage.access import open_source
from featstore.storage.folders import exists, walk
from featstore.storage.location import Location, Options, PathLike


class _Changes(NamedTuple):
    """One array's own settings."""

    codec: str | None
    tick_power: int | None
    chunk_frames: int | None
    relative_error: float | None


class Writer:
    """Appends arrays to one archive. Threads may share a writer; processes may not.

    `mode` is "x" to create the archive, "a" to add to it or resume it, or "w" to replace it.
    After `compact`, "a" adds to the archive's successor, which `path` then names.

    By default, a float32 or float64 matrix with at least 8 values in a frame is rounded with
    lilcom, at a step that is chosen to suit its values. It is kept exactly if no step does, and so
    is every other array. The codecs "lilcom" and "grid" round floats of any shape in that way, and
    "lossless" keeps every bit. `tick_power` fixes the step at `2**tick_power`. With
    `relative_error`, each frame gets a step of its own, and errs by at most that share of its norm.

    A dict is written as a sample. Its fields are lossless, but for those that `fields` gives
    settings of their own, as in `{"hidden": {"relative_error": 0.025}}`.

    `store_attrs` are added to the attributes of the store in the archive's folder. A value that
    contradicts those of the arrays already there is refused.
    """

    def __init__(
        self,
        path: PathLike,
        mode: str = "x",
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        codec: str = "auto",
        *,
        relative_error: float | None = None,
        fields: FieldSettings | None = None,
        store_attrs: Mapping[str, Any] | None = None,
        storage_options: Options = None,
    ) -> None:
        self._encoding = Encoding(codec, tick_power, chunk_frames, relative_error)
        self._samples = SampleEncoding(fields)
        self._tables = TableEncoding(self._samples)
        location = _archive_named(Location(path, storage_options))
        successors, is_compacted = successors_of(location), was_compacted(location)
        if mode == "a" and successors and not exists(location):
            location = successors.pop()
        self._store_attrs = attrs = (
            None if store_attrs is None else StoreAttrs(location, store_attrs)
        )
        self._archive = attrs.open_archive(mode) if attrs else Appender(location, mode)
        try:
            self._answer_for(successors, mode, is_compacted)
        except BaseException:
            self._archive.close(is_clean=False)
            raise
        self._precision = PrecisionWarnings()

    @property
    def path(self) -> str:
        """The archive's path, with its `.lca`. A URL is given without its credentials."""
        return str(self._archive.location)

    @overload
    def write(
        self,
        id: str,
        array: Mapping[str, Any],
        *,
        time_axis: int = ...,
        attrs: Mapping[str, Any] | None = ...,
        codec: str | None = ...,
        tick_power: int | None = ...,
        chunk_frames: int | None = ...,
        relative_error: float | None = ...,
    ) -> dict[str, str]: ...
    @overload
    def write(
        self,
        id: str,
        array: ArrayLike,
        *,
        time_axis: int = ...,
        attrs: Mapping[str, Any] | None = ...,
        codec: str | None = ...,
        tick_power: int | None = ...,
        chunk_frames: int | None = ...,
        relative_error: float | None = ...,
    ) -> str: ...
    def write(
        self,
        id: str,
        array: Any,
        *,
        time_axis: int = 0,
        attrs: Mapping[str, Any] | None = None,
        codec: str | None = None,
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
    ) -> str | dict[str, str]:
        """Stores the array and gives its key, which any process can read from then on.

        For a sample, it gives the key of each array field, which may be an iterator of pieces.
        `codec`, `tick_power`, `chunk_frames` and `relative_error` override the writer's.
        """
        changes = _Changes(codec, tick_power, chunk_frames, relative_error)
        encoding, packed_attrs = self._prepare(id, attrs, changes)
        if is_sample(array):
            with ExitStack() as spools:
                with self._naming(id, "sample"):
                    spool = partial(self._spool, spools)
                    sample = self._samples.encode(array, encoding, time_axis, spool)
                for name, field in sample.records():
                    self._warn_of_loss(id, name, field.loss)
                return self._archive.append_sample(id, packed_attrs, sample)
        with self._naming(id):
            self._samples.check_plain()
            values = as_array(array)
            record = encoding.encode(values, as_time_axis(time_axis, values))
        if advice := stacking_advice(array):
            warnings.warn(f"{self.path}: array {quoted(id)}: {advice}", FeatstoreWarning, 2)
        self._warn_of_loss(id, None, record.loss)
        return self._archive.append(id, packed_attrs, record)

    def write_pieces(
        self,
        id: str,
        pieces: Iterable[ArrayLike],
        *,
        time_axis: int = 0,
        attrs: Mapping[str, Any] | None = None,
        codec: str | None = None,
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
    ) -> str:
        """As `write`, for an array larger than memory: the pieces joined along the time axis.

        The values wait in a temporary file beside the archive until the last piece.
        """
        changes = _Changes(codec, tick_power, chunk_frames, relative_error)
        encoding, packed_attrs = self._prepare(id, attrs, changes)
        self._archive.check_file()  # before the pieces are used up
        with self._naming(id):
            self._samples.check_plain()
            spool = spool_pieces(pieces, encoding, time_axis, self._archive.spool_folder)
        with spool:
            self._warn_of_loss(id, None, spool.loss)
            return self._archive.append(id, packed_attrs, spool)

    def write_many(
        self,
        ids: Iterable[str] | range,
        rows: Any,
        *,
        attrs: Attrs = None,
        codec: str | None = None,
        tick_power: int | None = None,
        relative_error: float | None = None,
    ) -> Sequence[Any]:
        """Packs an array for each row of a matrix, or a sample for each row of a dict of columns.

        A range gives the ids `str(n)` without storing them. `attrs` is one dict for all rows, or
        one for each. Rows are exact unless a setting asks for rounding. Returns what `write` would
        for each row. If one is refused, none is written.
        """
        with self._naming_rows():
            rows = as_batch(rows)
            if isinstance(ids, range):  # before a huge one is turned into text
                check_lengths(rows, max(-((ids.start - ids.stop) // ids.step), 0))
            row_ids = as_row_ids(ids)
            encoding = self._encoding.changed(
                codec=codec, tick_power=tick_power, relative_error=relative_error
            )
        with self._archive.all_or_none():
            try:
                with self._naming_rows():
                    table = self._tables.table(row_ids, rows, attrs, encoding)
            except UnpackableError:
                self._archive.check_new(row_ids)
                changes: Any = {
                    "codec": "lossless" if encoding.is_default else codec,
                    "tick_power": tick_power,
                    "relative_error": relative_error,
                }
                each = zip(texts_of(row_ids), each_row(rows, attrs), strict=False)
                return [self.write(id, row, attrs=own, **changes) for id, (row, own) in each]
            return self._archive.append_packs(row_ids, table.fields, self._packs(table, encoding))

    def sync(self) -> None:
        """Makes every array written so far survive a power cut."""
        self._archive.sync()

    def close(self) -> None:
        """Appends the index, syncs and unlocks. Closing again does nothing."""
        self._close(is_clean=True)

    def __contains__(self, id: object) -> bool:
        return id in self._archive

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(is_clean=kind is None)

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self.path}: a writer cannot be pickled. Open one in each process.")

    def __repr__(self) -> str:
        state = ", closed" if self._archive.is_closed else ""
        return f"<Writer {self.path!r}: {len(self._archive):,} arrays{state}>"

    def _answer_for(self, successors: list[Location], mode: str, is_compacted: bool) -> None:
        """What upkeep has moved out of an archive of this name still counts as written here."""
        if mode == "w":
            for successor in successors:
                Writer(successor.path, "w").close()
        elif is_compacted or self._archive.has_removals:
            for other in successors + replacements_in_store_of(self._archive.location):
                with closing(open_source(other)) as source:
                    ids = ids_of(source, list_archive(source).entries())
                    self._archive.reserved_ids.update(ids)

    def _prepare(
        self, id: str, attrs: Mapping[str, Any] | None, changes: _Changes
    ) -> tuple[Encoding, bytes]:
        """Refuses what it can before any value is encoded."""
        with self._naming(id):
            encode_id(id)
            encoding, packed_attrs = (
                self._encoding.changed(**changes._asdict()),
                encode_attrs(attrs),
            )
        self._archive.check_writable(id)
        return encoding, packed_attrs

    def _spool(
        self, spools: ExitStack, pieces: Iterator[Any], encoding: Encoding, time_axis: int
    ) -> Spool:
        self._archive.check_file()  # before the pieces are used up
        folder = self._archive.spool_folder
        return spools.enter_context(spool_pieces(pieces, encoding, time_axis, folder))

    def _packs(self, table: Table, encoding: Encoding) -> Iterator[EncodedPack]:
        with self._naming_rows():
            yield from self._tables.packs(table, encoding, self._warn_of_loss)

    @contextmanager
    def _naming_rows(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise placed(error, f"{self.path}: cannot write the rows") from None

    @contextmanager
    def _naming(self, id: object, noun: str = "array") -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise placed(error, f"{self.path}: cannot write {noun} {quoted(id)}") from None

    def _close(self, is_clean: bool) -> None:
        was_noticed, was_open = self._archive.has_moved, not self._archive.is_closed
        self._archive.close(is_clean)
        if self._store_attrs and is_clean and was_open and self._archive.is_closed:
            self._store_attrs.note_closed()
        # Only a warning: a program may well give an archive its final name before it closes it.
        if self._archive.has_moved and not was_noticed:
            warnings.warn(
                f"{self.path}: the file was moved or renamed before its writer closed. It is "
                "complete, and its keys can be read only under its new name.",
                FeatstoreWarning,
                3,
            )

    def _warn_of_loss(self, id: str, field: str | None, loss: Loss | None) -> None:
        if message := self._precision.message(id, field, loss):
            warnings.warn(f"{self.path}: {message}", PrecisionWarning, 3)


def _archive_named(path: Location) -> Location:
    """Adds the suffix, unless `open` would then take the same path for another store."""
    archive = path.with_suffix(".lca")
    if archive.path != path.path and os.path.isdir(path.path) and any(walk(path, ".lca")):
        raise UsageError(
            f"{path}: it is a folder of archives, and a writer takes the path of one archive. To "
            f"add to that store, give a name inside it, such as {quoted(str(path.join('more')))}. "
            f"To write beside it, give {quoted(str(archive))}."
        )
    return archive


def appender_of(writer: Writer) -> Appender:
    """For the package's own use."""
    return writer._archive
