"""Reads the arrays of each of Lhotse's storage types, without Lhotse."""

import sqlite3
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import FeatstoreWarning, UnknownIdError, WrongKindError, quoted
from featstore.reading.read import KeyedFetch
from featstore.sources.choices import Choices
from featstore.sources.items import Fetch, SourceItem
from featstore.sources.kaldi.scp import ScpLine, read_scp
from featstore.sources.kaldi.scp_items import line_items
from featstore.sources.lhotse.manifests import Stored
from featstore.sources.lhotse.shar import MEMBER_TYPE, fetch_member
from featstore.sources.npy import fetch_llc, read_matrix
from featstore.sources.parts import DensePart
from featstore.sources.references import References, missing
from featstore.storage.changes import FileVersion
from featstore.storage.folders import exists
from featstore.storage.location import Location

KEYED_TYPES = ("lilcom_chunky", "featstore", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5")
FILE_TYPES = ("lilcom_files", "lilcom_url", "numpy_files")
KNOWN_TYPES = (*KEYED_TYPES, *FILE_TYPES, "kaldiio", MEMBER_TYPE)


class ArrayFetcher(NamedTuple):
    fetch: Fetch
    versions: tuple[FileVersion, ...]
    unseen: Location | None = None  # a URL whose version would take a request of its own


class LhotseArrays:
    def __init__(self, files: References) -> None:
        self.files = files
        self.database = sqlite3.connect("")  # a temporary file, which keeps memory flat
        self.database.execute("PRAGMA journal_mode = OFF")
        self.database.execute("CREATE TABLE scp (file, id, place, text, PRIMARY KEY (file, id))")
        self._loaded: set[str] = set()

    def fetcher(self, stored: Stored) -> Fetch:
        return self.origin(stored).fetch

    def origin(self, stored: Stored) -> ArrayFetcher:
        kind, path = str(stored.fields["storage_type"]), str(stored.fields["storage_path"])
        key = str(stored.fields["storage_key"])
        if kind in KEYED_TYPES:
            archive = self.files.archive(path)
            return ArrayFetcher(KeyedFetch(archive.location, key), (archive,))
        if kind == MEMBER_TYPE:
            tar = self.files.archive(path)
            return ArrayFetcher(partial(fetch_member, tar.location, key), (tar,))
        if kind == "kaldiio":
            scp = (self.files.archive(path),) if path.endswith(".scp") else ()
            line = self._scp_line(path, key) if scp else ScpLine(path, key, path)
            item = next(line_items(line, Choices(), self.files))
            if isinstance(item, SourceItem):
                return ArrayFetcher(partial(_as_float32, item.fetch), item.versions + scp)
        elif kind in FILE_TYPES:
            location = self.files.locate(f"{path.rstrip('/')}/{key.lstrip('/')}" if path else key)
            try:
                version = self.files.note(location)
            except OSError:
                folder = self.files.locate(path or ".")
                raise missing(location if exists(folder) else folder) from None
            fetch = partial(_fetch_npy if kind == "numpy_files" else fetch_llc, location)
            return ArrayFetcher(fetch, (version,)) if version else ArrayFetcher(fetch, (), location)
        raise WrongKindError(f"featstore cannot read {quoted(key)} of storage type {quoted(kind)}.")

    def close(self) -> None:
        self.database.close()

    def _scp_line(self, path: str, id: str) -> ScpLine:
        location = self.files.archive(path).location
        if path not in self._loaded:
            rows = (
                map(_blob, (path, line.id, line.place, line.text)) for line in read_scp(location)
            )
            self.database.executemany("REPLACE INTO scp VALUES (?, ?, ?, ?)", map(tuple, rows))
            self._loaded.add(path)
        query = "SELECT place, text FROM scp WHERE file = ? AND id = ?"
        row = self.database.execute(query, (_blob(path), _blob(id))).fetchone()
        if row is None:
            raise UnknownIdError(f"{location}: it does not list {quoted(id)}.")
        return ScpLine(
            row[0].decode(errors="surrogatepass"), id, row[1].decode(errors="surrogatepass")
        )


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _fetch_npy(location: Location, start: int | None, stop: int | None) -> Slice:
    dense = read_matrix(location)
    if dense.rest and dense.rest.is_failure:  # The manifest names the first array, as Lhotse reads.
        warnings.warn(dense.rest.reason, FeatstoreWarning, stacklevel=2)
    return DensePart(dense, None, 0)(start, stop)


def _as_float32(fetch: Fetch, start: int | None, stop: int | None) -> Slice:
    """Lhotse reads every Kaldi matrix as floats."""
    piece = fetch(start, stop)
    values: Any = piece.values
    layout = piece.layout._replace(dtype=np.dtype(np.float32))
    return piece._replace(layout=layout, values=values.astype(np.float32))
