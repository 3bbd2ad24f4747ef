"""Reads the arrays that Lhotse manifests name, for each storage type, without Lhotse."""

import math
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.arrays import LHOTSE_CHUNK_FRAMES
from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout
from featstore.errors import FeatstoreError, UnknownIdError, WrongKindError, quoted, warn
from featstore.format.dtypes import FLOAT32
from featstore.format.fields import PLAIN, PLAIN_FIELDS
from featstore.format.layout import Layout
from featstore.groups import PIECE_BYTES, Cutting, Group, LeftOut, Scan
from featstore.reading.read import KeyedFetch, fetch_together
from featstore.sources.choices import Choices
from featstore.sources.kaldi_scp import ScpLine, read_scp, scan_line
from featstore.sources.lhotse.manifests import Stored
from featstore.sources.lhotse.shar import MEMBER_TYPE, fetch_member
from featstore.sources.npy import fetch_llc, read_matrix
from featstore.sources.references import References, missing
from featstore.sources.values import Fetch, FileScan, Item, Value, ValueColumn, in_groups
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, versions_now
from featstore.storage.location import Location

KEYED_TYPES = ("lilcom_chunky", "featstore", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5")
FILE_TYPES = ("lilcom_files", "lilcom_url", "numpy_files")
KNOWN_TYPES = (*KEYED_TYPES, *FILE_TYPES, "kaldiio", MEMBER_TYPE)


class ArrayFetcher(NamedTuple):
    """How to read an array, and the files that must not change meanwhile."""

    fetch: Fetch
    versions: tuple[FileVersion, ...]
    unseen_url: Location | None = None  # Finding its version would take a request of its own.


class LhotseArrays:
    """Finds arrays by their storage fields."""

    def __init__(self, files: References) -> None:
        self.files = files
        self.database = sqlite3.connect("")  # a temporary file, which keeps memory flat
        self.database.execute("PRAGMA journal_mode = OFF")
        self.database.execute("CREATE TABLE scp (file, id, origin, text, PRIMARY KEY (file, id))")
        self._loaded_scps: set[str] = set()

    def find(self, stored: Stored) -> ArrayFetcher:
        kind, path = str(stored.fields["storage_type"]), str(stored.fields["storage_path"])
        key = str(stored.fields["storage_key"])
        if kind in KEYED_TYPES:
            archive = self.files.archive(path)
            return ArrayFetcher(KeyedFetch(archive.location, key), (archive,))
        if kind == MEMBER_TYPE:
            tar = self.files.archive(path)
            return ArrayFetcher(partial(fetch_member, tar.location, key), (tar,))
        if kind in FILE_TYPES:
            return self._find_file(kind, path, key)
        if kind == "kaldiio":
            scp = (self.files.archive(path),) if path.endswith(".scp") else ()
            line = self._scp_line(path, key) if scp else ScpLine(path, key, path)
            item = next(scan_line(line, Choices(), self.files))
            if isinstance(item, Item):
                fetch = partial(_fetch_as_float32, item.values[PLAIN.name].fetch)
                return ArrayFetcher(fetch, item.versions + scp)
        raise WrongKindError(f"featstore cannot read {quoted(key)} of storage type {quoted(kind)}.")

    def close(self) -> None:
        self.database.close()

    def _find_file(self, kind: str, folder: str, key: str) -> ArrayFetcher:
        location = self.files.locate(f"{folder.rstrip('/')}/{key.lstrip('/')}" if folder else key)
        try:
            version = self.files.note(location)
        except OSError:
            parent = self.files.locate(folder or ".")
            raise missing(location if exists(parent) else parent) from None
        fetch = partial(_fetch_npy if kind == "numpy_files" else fetch_llc, location)
        return ArrayFetcher(fetch, (version,)) if version else ArrayFetcher(fetch, (), location)

    def _scp_line(self, path: str, id: str) -> ScpLine:
        location = self.files.archive(path).location
        if path not in self._loaded_scps:
            rows = (
                tuple(map(_to_blob, (path, line.id, line.origin, line.text)))
                for line in read_scp(location)
            )
            self.database.executemany("REPLACE INTO scp VALUES (?, ?, ?, ?)", rows)
            self._loaded_scps.add(path)
        query = "SELECT origin, text FROM scp WHERE file = ? AND id = ?"
        row = self.database.execute(query, (_to_blob(path), _to_blob(id))).fetchone()
        if row is None:
            raise UnknownIdError(f"{location}: it does not list {quoted(id)}.")
        origin, text = (blob.decode(errors="surrogatepass") for blob in row)
        return ScpLine(origin, id, text)


def scan_arrays(manifest: str, arrays: Mapping[str, Stored], finder: LhotseArrays) -> Scan:
    """Yields the arrays of a page of a manifest, which are given by their ids, in groups."""
    for found in in_groups(_items(manifest, arrays, finder)):
        if isinstance(found, Group) and isinstance(column := found.column(PLAIN), ValueColumn):
            found = replace(found, columns={PLAIN.name: _ManifestColumn(column.values)})
        yield found


def _items(manifest: str, arrays: Mapping[str, Stored], finder: LhotseArrays) -> FileScan:
    fetchers = {}
    for id, stored in arrays.items():
        try:
            fetchers[id] = finder.find(stored)
        except FeatstoreError as error:
            yield LeftOut(id, str(error), is_failure=True)
    url_versions = versions_now([one.unseen_url for one in fetchers.values() if one.unseen_url])
    for id, (fetch, versions, unseen_url) in fetchers.items():
        stored = arrays[id]
        try:
            if unseen_url:
                version = next(url_versions)
                if isinstance(version, FeatstoreError):
                    raise version
                versions = (version,)
            value = Value(fetch, _layout(stored, fetch), None, stored.time_axis or None)
        except FeatstoreError as error:
            yield LeftOut(id, str(error), is_failure=True)
            continue
        # The manifest's shape may be wrong, but a key tells how much will be read.
        size = (fetch.stored_bytes or 0) if isinstance(fetch, KeyedFetch) else 0
        origin = f"{manifest}: {quoted(stored.name)}"
        yield Item(id, origin, PLAIN_FIELDS, {PLAIN.name: value}, None, size, versions)


class _ManifestColumn(ValueColumn):
    """The arrays that a manifest names. The layout of a small one is what the manifest claims."""

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        keyed = [value.fetch for value in self.values if isinstance(value.fetch, KeyedFetch)]
        if len(keyed) == len(self):
            with suppress(FeatstoreError):  # Fetching them one by one finds the bad array.
                return list(fetch_together(keyed))
        return super().fetch_all()

    def cutting(self, item: int) -> Cutting:
        return Cutting(self.values[item].time_axis, LHOTSE_CHUNK_FRAMES)


def _layout(stored: Stored, fetch: Fetch) -> Layout | None:
    """Returns the layout that the manifest claims, or None if it claims none.

    A large array is read in pieces, which needs its true layout, so that is read from its file.
    """
    shape = stored.shape
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        return None
    if math.prod(shape) * FLOAT32.itemsize > PIECE_BYTES:
        return fetch(0, 0).layout
    return _claimed_layout(shape)


@lru_cache(4096)  # Arrays that share a layout also share its pickle.
def _claimed_layout(shape: tuple[int, ...]) -> Layout:
    return plain_layout(shape, FLOAT32)


def _to_blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _fetch_npy(location: Location, start: int | None, stop: int | None) -> Slice:
    dense = read_matrix(location)
    if dense.rest and dense.rest.is_failure:  # Lhotse too reads only the file's first array.
        warn(dense.rest.reason)
    return dense.fetch(start, stop)


def _fetch_as_float32(fetch: Fetch, start: int | None, stop: int | None) -> Slice:
    """Lhotse reads every Kaldi matrix as float32."""
    piece = fetch(start, stop)
    values: Any = piece.values
    layout = piece.layout._replace(dtype=FLOAT32)
    return piece._replace(layout=layout, values=values.astype(np.float32))
