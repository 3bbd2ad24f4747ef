"""`Writer`: arrays in, storage keys out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike

from featstore.archive.appender import Appender, Key
from featstore.archive.moves import ids_held_elsewhere, successors_of, was_compacted
from featstore.archive.store_attrs import StoreAttrs
from featstore.arguments import as_integer
from featstore.codecs.blocks import Block
from featstore.columns import FieldValue
from featstore.encoding.encoder import Encoder
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool
from featstore.errors import (
    FeatstoreError,
    PrecisionWarning,
    UsageError,
    placed,
    quoted,
    warn,
)
from featstore.format.fields import PLAIN, Fields
from featstore.format.row_ids import as_row_ids, texts_of
from featstore.format.text import encode_attrs, encode_id
from featstore.inputs import (
    Attrs,
    as_batch,
    as_columns,
    check_lengths,
    each_row,
    group_of_rows,
    noun_of_value,
    split_pieces,
    split_value,
    stacking_advice,
)
from featstore.storage.access import exists, walk
from featstore.storage.location import Location, Options, PathLike
from featstore.types import Codec, FieldSettings, Mode

_AT_HAND = np.ndarray, bytes  # Any other value of a field is an iterator of pieces.
_NO_CHANGES = (None,) * 5


class Writer:
    """Appends arrays to one archive. Threads may share a writer; processes may not.

    `mode` is "x" to create the archive, "a" to add to it or resume it, or "w" to replace it.
    After `compact`, "a" adds to the archive's successor, which `path` then names.

    By default, a float32 or float64 matrix with at least 8 values in a frame is rounded with
    lilcom, at a step that is chosen to suit its values. It is kept exactly if no step does, and so
    is every other array. The codecs "lilcom" and "grid" round floats of any shape in that way, and
    "lossless" keeps every bit. `tick_power` fixes the step at `2**tick_power`. With
    `relative_error`, each frame gets a step of its own, and errs by at most that share of its norm.
    With three or more axes, so does each vector of 64 or more values on the last, if that is not
    time.

    A dict is written as a sample. Its fields are lossless, unless `fields` has other settings
    for them, as in `{"hidden": {"relative_error": 0.025}}`.

    `store_attrs` are added to the attributes of the store in the archive's folder. A value that
    contradicts those of the arrays already there is refused.

    The chunks of a large array are encoded on up to `threads` threads, which changes no byte. The
    default is this process's share of the cores, up to 8.
    """

    def __init__(
        self,
        path: PathLike,
        mode: Mode = "x",
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        codec: Codec = "auto",
        *,
        relative_error: float | None = None,
        fields: FieldSettings | None = None,
        store_attrs: Mapping[str, Any] | None = None,
        storage_options: Options = None,
        threads: int | None = None,
    ) -> None:
        threads = None if threads is None else as_integer("threads", threads, 1)
        self._encoder = Encoder(threads=threads)
        self._settings = Settings(codec, tick_power, chunk_frames, relative_error, fields=fields)
        location = _archive_named(Location(path, storage_options))
        named, successors = location, successors_of(location)
        if mode == "a" and successors and not exists(location):
            location = successors.pop()
        attrs = None if store_attrs is None else StoreAttrs(location, store_attrs)
        self._store_attrs = attrs
        self._archive = attrs.open_archive(mode) if attrs else Appender(location, mode)
        try:
            self._inherit_moved_ids(named, successors, mode)
        except BaseException:
            self._archive.close(is_clean=False)
            raise

    @property
    def path(self) -> str:
        """The archive's path, with its `.lca`. A URL is shown without its credentials."""
        return str(self._archive.location)

    @overload
    def write(
        self,
        id: str,
        array: Mapping[str, Any],
        *,
        time_axis: int = ...,
        attrs: Mapping[str, Any] | None = ...,
        codec: Codec | None = ...,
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
        codec: Codec | None = ...,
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
        codec: Codec | None = None,
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
    ) -> str | dict[str, str]:
        """Stores the array and returns its key, which any process can read from then on.

        For a sample, it returns each array field's key. A field may be an iterator of pieces.
        `codec`, `tick_power`, `chunk_frames` and `relative_error` override the writer's.
        """
        changes = codec, tick_power, chunk_frames, relative_error, time_axis or None
        return self._write_one(split_value, id, array, attrs, changes)

    def write_pieces(
        self,
        id: str,
        pieces: Iterable[ArrayLike],
        *,
        time_axis: int = 0,
        attrs: Mapping[str, Any] | None = None,
        codec: Codec | None = None,
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
    ) -> str:
        """Stores an array that may be larger than memory, as pieces along its time axis.

        The values wait in a temporary file beside the archive until the last piece.
        """
        changes = codec, tick_power, chunk_frames, relative_error, time_axis or None
        return str(self._write_one(split_pieces, id, pieces, attrs, changes))

    def write_many(
        self,
        ids: Iterable[str] | range,
        rows: Any,
        *,
        attrs: Attrs = None,
        codec: Codec | None = None,
        tick_power: int | None = None,
        relative_error: float | None = None,
    ) -> Sequence[Any]:
        """Packs an array for each row of a matrix, or a sample for each row of a dict of columns.

        It also takes a list of arrays or of samples, such as `unpad` returns.
        A range stands for the ids `str(n)` without storing them. `attrs` is one dict for all rows,
        or one for each. Rows are exact unless a setting asks for rounding. Returns what `write`
        would for each row. If one is refused, none is written.
        """
        with self._naming_rows():
            rows = as_batch(as_columns(rows))
            if isinstance(ids, range):  # before a huge range is turned into text
                check_lengths(rows, max(-((ids.start - ids.stop) // ids.step), 0))
            row_ids = as_row_ids(ids)
            settings = self._settings.changed(codec, tick_power, None, relative_error)

        def write_rows() -> Sequence[Key]:
            with self._naming_rows():
                group = group_of_rows(row_ids, rows, attrs)
                packs = None if group is None else self._encoder.packer.packs(group, settings)
            if packs is not None:
                return self._archive.append(self._reported(packs), row_ids)
            self._archive.check_new(row_ids)
            # By default the rows are exact, as those of a pack are.
            own_codec = "lossless" if settings.choice(PLAIN).is_default else codec
            keys, changes = [], (own_codec, tick_power, None, relative_error)
            for id, (row, own_attrs) in zip(texts_of(row_ids), each_row(rows, attrs), strict=False):
                keys.append(self._write_one(split_value, id, row, own_attrs, changes))
            return keys

        return self._archive.all_or_none(write_rows)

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

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(is_clean=kind is None)

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self.path}: a writer cannot be pickled. Open one in each process.")

    def __repr__(self) -> str:
        state = ", closed" if self._archive.is_closed else ""
        return f"<Writer {self.path!r}: {len(self._archive):,} arrays{state}>"

    def _inherit_moved_ids(self, named: Location, successors: list[Location], mode: str) -> None:
        """Treats the ids that upkeep has moved out of an archive of this name as this one's."""
        if mode == "w":
            for successor in successors:
                Writer(successor.path, "w").close()
        elif was_compacted(named) or self._archive.has_removals:
            self._archive.reserved_ids.update(ids_held_elsewhere(named, self._archive.location))

    def _write_one(
        self,
        split: Callable[[Any], tuple[Fields, list[FieldValue]]],
        id: str,
        value: Any,
        attrs: Mapping[str, Any] | None,
        changes: tuple[Any, ...],
    ) -> str | dict[str, str]:
        """Stores one item. `changes` are the arguments of `Settings.changed`.

        It encodes outside the archive's lock, so that threads encode side by side.
        """
        archive, settings, spool = self._archive, self._settings, None
        try:
            if changes != _NO_CHANGES:
                settings = settings.changed(*changes)
            encoded_attrs = b"" if attrs is None else encode_attrs(attrs)
            fields, values = split(value)
            encode_id(id)
        except UsageError as error:
            raise self._refusal(error, id, value) from None
        archive.check_writable(id)
        for one in values:
            if not isinstance(one, _AT_HAND):
                archive.check_file()  # before the pieces are used up
                spool = Spool(archive.spool_folder)
        try:
            try:
                item = self._encoder.encode_item(id, encoded_attrs, fields, values, settings, spool)
            except UsageError as error:
                raise self._refusal(error, id, value) from None
            if isinstance(value, tuple) and not spool and (advice := stacking_advice(value)):
                warn(f"{self.path}: array {quoted(id)}: {advice}")
            for message in self._encoder.new_warnings(item):
                warn(f"{self.path}: {message}", PrecisionWarning)
            return archive.append([item])[0]
        finally:
            if spool:
                spool.close()

    def _reported(self, packs: Iterator[Block]) -> Iterator[Block]:
        """Passes on packs as they are encoded, with their errors and warnings."""
        with self._naming_rows():
            for pack in packs:
                for message in self._encoder.new_warnings(pack):
                    warn(f"{self.path}: {message}", PrecisionWarning)
                yield pack

    @contextmanager
    def _naming_rows(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise placed(error, f"{self.path}: cannot write the rows") from None

    def _refusal(self, error: UsageError, id: object, value: Any) -> FeatstoreError:
        return placed(error, f"{self.path}: cannot write {noun_of_value(value)} {quoted(id)}")

    def _close(self, is_clean: bool) -> None:
        was_noticed, was_open = self._archive.has_moved, not self._archive.is_closed
        self._archive.close(is_clean)
        if self._store_attrs and is_clean and was_open and self._archive.is_closed:
            self._store_attrs.note_closed()
        # Only a warning: a program may well give an archive its final name before it closes it.
        if self._archive.has_moved and not was_noticed:
            warn(
                f"{self.path}: the file was moved or renamed before its writer closed. It is "
                "complete, and its keys can be read only under its new name."
            )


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
    """Returns a writer's archive, for the package's own use."""
    return writer._archive
