"""Groups lines by a key on disk, since a corpus's lists may not fit in memory."""

import json
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from featstore.errors import StorageError


class Grouped:
    """Values are what JSON holds. Keys and values keep the order in which they first came."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        weakref.finalize(self, self._database.close)
        rows = ((json.dumps(key), json.dumps(value)) for key, value in pairs)
        with _temporary_space(), self._database:
            self._database.execute("CREATE TABLE lines (key TEXT, value TEXT)")
            self._database.executemany("INSERT INTO lines VALUES (?, ?)", rows)
            self._database.execute("CREATE INDEX by_key ON lines (key)")

    def __getitem__(self, key: str) -> list[Any]:
        """Empty for an unknown key."""
        query = "SELECT value FROM lines WHERE key = ? ORDER BY rowid"
        return [json.loads(value) for (value,) in self._database.execute(query, [json.dumps(key)])]

    def __iter__(self) -> Iterator[str]:
        query = "SELECT key FROM lines GROUP BY key ORDER BY min(rowid)"
        with _temporary_space():
            yield from (json.loads(key) for (key,) in self._database.execute(query))


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"the lists could not be sorted in a temporary file: {error}. Set TMPDIR to a folder "
            "with more room."
        ) from None
