"""`FeatureCache`: computes a value the first time that it is asked for, and then reads it."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import numpy as np

from featstore.codecs.blocks import EncodedItem
from featstore.encoding.encoder import Encoder
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool
from featstore.errors import (
    CorruptError,
    MissingFileError,
    PrecisionWarning,
    StorageError,
    UsageError,
    placed,
    quoted,
    warn,
)
from featstore.feature_cache.folder import Folder, Place
from featstore.feature_cache.table import key_of
from featstore.feature_cache.terms import Terms
from featstore.format.dtypes import native_order
from featstore.format.fields import PLAIN, PLAIN_FIELDS, FieldKind, Fields
from featstore.format.text import decode_attrs, encode_attrs, encode_id
from featstore.inputs import split_pieces, split_value, stacking_advice
from featstore.lazy import load
from featstore.reading.assembly import as_number, as_values
from featstore.reading.read import decode_slice, read
from featstore.reading.requests import FieldRead, Requests
from featstore.storage.handles import count_read, default_cache, discard_handle
from featstore.storage.location import Location, PathLike
from featstore.store.catalog import Catalog
from featstore.store.members import Scope
from featstore.types import Codec, FieldSettings, Value
from featstore.versions import Version


class FeatureCache:
    """A folder of arrays or samples that fills as they are asked for.

    Any number of threads, processes and machines may use one folder at once, and the object can be
    pickled or forked. `codec`, `tick_power`, `chunk_frames`, `relative_error` and `fields` are
    those of `Writer`. The folder records them and `store_attrs`, and refuses others later.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        codec: Codec = "auto",
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
        time_axis: int = 0,
        fields: FieldSettings | None = None,
        store_attrs: Mapping[str, Any] | None = None,
    ) -> None:
        root = Location(path)
        if not root.is_local:
            raise UsageError(f"{root}: a cache is a folder on a disk or a mount, not a URL.")
        settings = Settings(
            codec, tick_power, chunk_frames, relative_error, time_axis=time_axis, fields=fields
        )
        if fields:
            settings.check_for_samples()
        try:
            attrs = decode_attrs(encode_attrs(store_attrs))
        except UsageError as error:
            raise placed(error, f"{root}: store_attrs") from None
        self.__setstate__((Terms(root, attrs, settings.recorded()), settings))
        self._terms.agree()

    def __getstate__(self) -> tuple[Terms, Settings]:
        return self._terms, self._settings

    def __setstate__(self, state: tuple[Terms, Settings]) -> None:
        self._terms, self._settings = state
        self._folder, self._encoder = Folder(self._terms), Encoder(threads=None)
        self._reads: tuple[Fields, list[FieldRead]] = (), []
        self._handles = default_cache()
        self._writing_process = 0
        self._has_warned = False

    @property
    def path(self) -> str:
        return str(self._terms.root)

    @overload
    def get(self, id: str, compute: None = None, *, version: object = None) -> Value | None: ...
    @overload
    def get(self, id: str, compute: Callable[[], object], *, version: object = None) -> Value: ...
    def get(
        self, id: str, compute: Callable[[], object] | None = None, *, version: object = None
    ) -> Any:
        """Returns the id's value. On a miss, it stores and returns `compute()`, or returns None.

        An entry that is damaged, or has another `version`, is a miss. A version is text, bytes, a
        number, an array, a tensor, a `Path` that stands for its file's content, or a container of
        those. Without one, any version is a hit. The value is always returned as it is stored: as
        NumPy arrays, and rounded if the settings say so.
        """
        key, wanted = key_of(encode_id(id)), None if version is None else Version(version)
        try:
            place = self._folder.find(key)
        except StorageError as error:
            self._warn_once(error)
            place = None
        if place and (
            wanted is None or place.version == wanted.stamp or self._has_version(key, place, wanted)
        ):
            value = self._read(key, place)
            if value is not None:
                return value
        return None if compute is None else self._compute(id, key, compute, wanted, place)

    def put(self, id: str, value: object, version: object = None) -> None:
        """Stores an array or a dict of fields, in place of any value that the id has."""
        key = key_of(encode_id(id))
        recorded = b"" if version is None else Version(version).record()
        with Spool(self._terms.root.path) as spool:
            item, _ = self._encode(id, value, spool)
            self._add(key, item, recorded, lambda _: False)

    def __contains__(self, id: object) -> bool:
        """Whether `get(id)` would be a hit. It reads the entry, since a damaged one is a miss."""
        try:
            encode_id(id)  # type: ignore[arg-type]
        except UsageError:
            return False
        return self.get(str(id)) is not None

    def __len__(self) -> int:
        """The number of ids. It lists every archive, so do not call it for each item."""
        return Catalog(Scope(self._terms.root)).index().count

    def __bool__(self) -> bool:
        return True  # `if cache:` must not skip an empty one.

    def close(self) -> None:
        """Syncs what this process has added, and closes its files. A later call reopens them.

        This also happens when the cache is garbage collected, and when the process exits.
        """
        self._folder.close()
        for archive in self._folder.archives():
            discard_handle(self._handles, self._terms.root.join(archive))

    def __enter__(self) -> "FeatureCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"FeatureCache({self.path!r})"

    def _compute(
        self,
        id: str,
        key: bytes,
        compute: Callable[[], object],
        wanted: Version | None,
        place: Place | None,
    ) -> Any:
        """Handles a miss. `place` is that of the entry that was outdated or damaged."""
        if not callable(compute):
            raise UsageError(f"compute is a function, not {type(compute).__name__}. See `put`.")
        recorded = wanted.record() if wanted else b""
        computed = compute()

        def is_as_good(other: Place) -> bool:
            """Another worker may have been faster. Its value is the one that later epochs get."""
            return other[:4] != (place and place[:4]) and (not wanted or other.version == recorded)

        with Spool(self._terms.root.path) as spool:
            item, values = self._encode(id, computed, spool)
            other = None
            try:
                # If a file changed meanwhile, the value may come from either of its versions.
                if wanted is None or wanted.is_current():
                    other = self._add(key, item, recorded, is_as_good)
            except StorageError as error:
                self._warn_once(error)
            value = other and self._read(key, other)
            return self._as_stored(item, values) if value is None else value

    def _has_version(self, key: bytes, place: Place, wanted: Version) -> bool:
        renewed = wanted.compare(place.version)
        if renewed and renewed != place.version:
            self._folder.restamp(key, place, renewed)
        return renewed is not None

    def _read(self, key: bytes, place: Place) -> Any:
        """Returns None if the entry is damaged or gone."""
        fields, reads = self._reads
        if fields is not self._terms.fields:
            fields = self._terms.fields
            reads = [FieldRead(field, kind=field.kind, name=field.name) for field in fields]
            self._reads = fields, reads
        if not fields:  # The folder's settings have been deleted.
            return None
        try:
            archive, storage_key = self._folder.locate(place)
            requests = Requests([archive], [0], [storage_key], None, None, key[:8] + place.checksum)
            columns = read(requests, reads, self._handles, as_values)[0]
        except (CorruptError, MissingFileError):
            return None
        except StorageError as error:
            self._warn_once(error)
            return None
        finally:
            count_read(self._handles)
        if fields == PLAIN_FIELDS:
            return columns[0][0]
        return {field.name: columns[number][0] for number, field in enumerate(fields)}

    def _encode(self, id: str, value: Any, spool: Spool) -> tuple[EncodedItem, list[Any]]:
        """Returns the item, and the value of each of its fields."""
        try:
            if stacking_advice(value):  # It would be stacked, and could then be unpacked unnoticed.
                raise UsageError("it is a tuple of arrays. Give a dict of them, or stack them.")
            fields, values = (split_pieces if isinstance(value, Iterator) else split_value)(value)
            item = self._encoder.encode_item(id, b"", fields, values, self._settings, spool)
        except UsageError as error:
            raise placed(error, f"{self.path}: cannot store {quoted(id)}") from None
        for message in self._encoder.new_warnings(item):
            warn(f"{self.path}: {message}", PrecisionWarning)
        return item, values

    def _add(
        self, key: bytes, item: EncodedItem, version: bytes, is_as_good: Callable[[Place], bool]
    ) -> Place | None:
        if self._writing_process != os.getpid():
            self._writing_process = os.getpid()
            # Unlike `atexit`, this also runs in a DataLoader's workers.
            load("multiprocessing.util").Finalize(self, self._folder.close, exitpriority=0)
        return self._folder.add(key, item, version, is_as_good)

    def _as_stored(self, item: EncodedItem, values: list[Any]) -> Any:
        """Returns what reading the item would. Only what was rounded needs decoding."""
        sample: dict[str, Any] = {}
        for field, value in zip(item.fields, values, strict=True):
            record = item.slots[field.slot]
            if field.is_string:
                value = value.decode() if field.kind is FieldKind.TEXT else value
            elif isinstance(record, bytes):
                value = as_number(value.astype(native_order(value.dtype), copy=False), None)
            elif record.layout.is_rounded or not isinstance(value, np.ndarray):
                value = decode_slice(record.slice(self.path))
            else:
                value = np.array(value, record.layout.dtype, order="C")
            sample[field.name] = value
        if item.fields != self._terms.fields and set(item.fields) == set(self._terms.fields):
            sample = {field.name: sample[field.name] for field in self._terms.fields}
        return sample.get(PLAIN.name, sample)

    def _warn_once(self, error: StorageError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{error} Until then, values are computed and may not be stored.")
