"""Reads the arrays that Lhotse manifests name, for each storage type, without Lhotse."""

import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.arrays import LHOTSE_CHUNK_FRAMES
from featstore.codecs.decoding import Slice
from featstore.columns import plain_layout
from featstore.errors import FeatstoreError, UnknownIdError, WrongKindError, quoted, warn
from featstore.format.dtypes import FLOAT32
from featstore.format.fields import PLAIN, PLAIN_FIELDS
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import as_row_ids
from featstore.groups import PIECE_BYTES, Column, Cutting, Group, LeftOut, Scan
from featstore.reading.read import KeyedFetch, fetch_together
from featstore.sources.choices import Choices
from featstore.sources.dense import fetch_dense
from featstore.sources.kaldi_scp import ScpLine, read_scp, scan_line
from featstore.sources.lhotse.manifests import Stored
from featstore.sources.lhotse.shar import MEMBER_TYPE, fetch_member
from featstore.sources.npy import fetch_llc, read_matrix
from featstore.sources.references import References, missing
from featstore.sources.values import Fetch, Item
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, versions_now
from featstore.storage.location import Location

KEYED_TYPES = ("lilcom_chunky", "featstore", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5")
FILE_TYPES = ("lilcom_files", "lilcom_url", "numpy_files")
KNOWN_TYPES = (*KEYED_TYPES, *FILE_TYPES, "kaldiio", MEMBER_TYPE)

_GUESSED_BYTES = PIECE_BYTES // 16  # for an array whose shape the manifest does not give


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
    fetchers = {}
    for id, stored in arrays.items():
        try:
            fetchers[id] = finder.find(stored)
        except FeatstoreError as error:
            yield LeftOut(id, str(error), is_failure=True)
    url_versions = versions_now([one.unseen_url for one in fetchers.values() if one.unseen_url])
    items = []
    for id, (fetch, versions, unseen_url) in fetchers.items():
        try:
            if unseen_url:
                version = next(url_versions)
                if isinstance(version, FeatstoreError):
                    raise version
                versions = (version,)
            items.append(_Item(id, arrays[id], fetch, versions, _layout(arrays[id], fetch)))
        except FeatstoreError as error:
            yield LeftOut(id, str(error), is_failure=True)
    for run in _runs(items):
        yield _group(manifest, run)


class _Item(NamedTuple):
    id: str
    stored: Stored
    fetch: Fetch
    versions: tuple[FileVersion, ...]
    layout: Layout | None


@dataclass(frozen=True)
class _ManifestColumn(Column):
    """The arrays that a manifest names. The layout of a small one is what the manifest claims."""

    fetches: Sequence[Fetch]
    layouts: Sequence[Layout | None]
    time_axes: Sequence[int]

    def __len__(self) -> int:
        return len(self.fetches)

    def layout(self, item: int) -> Layout | None:
        return self.layouts[item]

    def fetch(self, item: int, start: int | None = None, stop: int | None = None) -> Slice:
        return self.fetches[item](start, stop)

    def fetch_all(self) -> list[Slice | FeatstoreError]:
        keyed = [fetch for fetch in self.fetches if isinstance(fetch, KeyedFetch)]
        if len(keyed) == len(self):
            with suppress(FeatstoreError):  # Fetching them one by one finds the bad array.
                return list(fetch_together(keyed))
        return super().fetch_all()

    def cutting(self, item: int) -> Cutting:
        return Cutting(self.time_axes[item] or None, LHOTSE_CHUNK_FRAMES)

    def select(self, items: Array) -> Column:
        chosen = items.tolist()
        return _ManifestColumn(
            [self.fetches[item] for item in chosen],
            [self.layouts[item] for item in chosen],
            [self.time_axes[item] for item in chosen],
        )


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


def _runs(items: list[_Item]) -> Iterator[list[_Item]]:
    """Cuts the items into runs of at most `PIECE_BYTES`, or of one larger item."""
    run: list[_Item] = []
    total = 0
    for item in items:
        size = item.layout.nbytes if item.layout else _GUESSED_BYTES
        if isinstance(item.fetch, KeyedFetch):  # The key also bounds a shape that is wrong.
            size = max(size, item.fetch.stored_bytes or 0)
        if run and total + size > PIECE_BYTES:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def _group(manifest: str, items: list[_Item]) -> Group:
    ids, stored, fetches, versions, layouts = zip(*items, strict=True)
    column = _ManifestColumn(fetches, layouts, [one.time_axis for one in stored])
    names = {id: one.name for id, one in zip(ids, stored, strict=True) if one.name != id}
    return Group(
        as_row_ids(ids),
        PLAIN_FIELDS,
        {PLAIN.name: column},
        describe=partial(_describe, manifest, names),
        versions=tuple(dict.fromkeys(chain.from_iterable(versions))),
        item_versions=versions,
    )


def _describe(manifest: str, names: Mapping[str, str], id: str) -> str:
    return f"{manifest}: {quoted(names.get(id, id))}"


def _to_blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _fetch_npy(location: Location, start: int | None, stop: int | None) -> Slice:
    dense = read_matrix(location)
    if dense.rest and dense.rest.is_failure:  # Lhotse too reads only the file's first array.
        warn(dense.rest.reason)
    return fetch_dense(dense, 0, start, stop)


def _fetch_as_float32(fetch: Fetch, start: int | None, stop: int | None) -> Slice:
    """Lhotse reads every Kaldi matrix as float32."""
    piece = fetch(start, stop)
    values: Any = piece.values
    layout = piece.layout._replace(dtype=FLOAT32)
    return piece._replace(layout=layout, values=values.astype(np.float32))
