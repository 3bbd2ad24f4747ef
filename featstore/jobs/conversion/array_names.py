"""Gives each array that manifests name one id, on disk and a page at a time."""

import hashlib
import os
import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from featstore.sources.lhotse.manifests import Stored
from featstore.sources.lhotse.shar import MEMBER_TYPE
from featstore.sources.references import References
from featstore.storage.access import backend_of
from featstore.storage.location import Location

_MAX_NAME = 1000
_MAX_KEY = 64  # bytes; a longer one is hashed
_MAX_VARIABLES = 999  # in one statement of SQLite before 3.32


class ArrayNames:
    """An array is known by its *identity*. Two spellings of one path give the same one."""

    def __init__(self, database: sqlite3.Connection, files: References) -> None:
        self._database = database
        database.executescript("""
            CREATE TABLE arrays (identity PRIMARY KEY, id) WITHOUT ROWID;
            CREATE TABLE names (id PRIMARY KEY, uses) WITHOUT ROWID;
        """)
        self._real_path = lru_cache(4096)(lambda path: public_path(files.locate(path or ".")))
        self._prefix = lru_cache(4096)(self._hash_file)

    def identity(self, stored: Stored) -> bytes:
        """Neighbours in a file are neighbours in the table, so few of its pages are in use."""
        fields = stored.fields
        kind, path = str(fields["storage_type"]), str(fields["storage_path"])
        key = str(fields["storage_key"]).encode(errors="surrogatepass")
        tail = b"=" + key if len(key) <= _MAX_KEY else b"#" + _digest(key)
        return self._prefix(kind, path, stored.time_axis) + tail

    def ids_of(self, identities: Sequence[bytes]) -> dict[bytes, str]:
        """Of those that have one."""
        return dict(self._select("SELECT identity, id FROM arrays WHERE identity", identities))

    def name(self, page: Sequence[Stored]) -> tuple[list[str], list[tuple[str, Stored]]]:
        """Each array's id, and those not seen before. An id is a name, and a suffix if taken."""
        identities = list(map(self.identity, page))
        known = self.ids_of(identities)
        new: dict[bytes, Stored] = {}
        for identity, stored in zip(identities, page, strict=True):
            if identity not in known:
                new.setdefault(identity, stored)
        ids = list(map(_preferred_id, new.values()))
        if len(set(ids)) < len(ids) or self._select("SELECT id FROM names WHERE id", ids):
            ids = list(map(self._free_id, ids))
        else:
            self._database.executemany("INSERT INTO names VALUES (?, 1)", zip(ids))
        self._database.executemany("INSERT INTO arrays VALUES (?, ?)", zip(new, ids, strict=True))
        known.update(zip(new, ids, strict=True))
        return [known[one] for one in identities], list(zip(ids, new.values(), strict=True))

    def _free_id(self, name: str) -> str:
        id, execute = name, self._database.execute
        while not execute("INSERT OR IGNORE INTO names VALUES (?, 1)", (id,)).rowcount:
            execute("UPDATE names SET uses = uses + 1 WHERE id = ?", (name,))
            id = f"{name}#{execute('SELECT uses FROM names WHERE id = ?', (name,)).fetchone()[0]}"
        return id

    def _select(self, query: str, values: Sequence[str] | Sequence[bytes]) -> list[Any]:
        rows: list[Any] = []
        for start in range(0, len(values), _MAX_VARIABLES):
            part = values[start : start + _MAX_VARIABLES]
            rows += self._database.execute(f"{query} IN ({','.join('?' * len(part))})", part)
        return rows

    def _hash_file(self, kind: str, path: str, time_axis: int) -> bytes:
        return _digest(ascii((kind, self._real_path(path), time_axis)).encode())


def _preferred_id(stored: Stored) -> str:
    """A cut's id must give only that cut, and not the whole recording that it is a window of."""
    name = stored.name[:_MAX_NAME].encode(errors="backslashreplace").decode()
    is_shar = stored.fields["storage_type"] == MEMBER_TYPE  # Shar stores each cut's own frames.
    return name if stored.is_all_of_cut or is_shar else f"{name}#whole"


def public_path(location: Location) -> str:
    return os.path.realpath(location.path) if backend_of(location).has_paths else location.name


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
