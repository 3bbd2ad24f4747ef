"""The ids that a job has met, and those that its store has."""

from collections.abc import Collection

import numpy as np

from featstore.format.checksum import hash_id

_MAX_COPIED = 20_000


class IdSet:
    """Keeps 64-bit hashes: among a billion ids, the chance that any two are confused is 3%."""

    def __init__(self) -> None:
        self._sorted = np.empty(0, np.uint64)
        self._recent: set[int] = set()

    def add(self, id: str) -> bool:
        """False if the id was there."""
        return self.add_hash(hash_id(id.encode(errors="surrogatepass")))

    def add_hash(self, value: int) -> bool:
        if value in self._recent or (len(self._sorted) and self._is_sorted_in(value)):
            return False
        self._recent.add(value)
        if len(self._recent) > max(4096, len(self._sorted) // 32):
            recent = np.sort(np.fromiter(self._recent, np.uint64))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(recent), recent)
            self._recent = set()
        return True

    def _is_sorted_in(self, value: int) -> bool:
        at = int(self._sorted.searchsorted(np.uint64(value)))
        return at < len(self._sorted) and int(self._sorted[at]) == value


class StoredIds:
    """A rerun asks for nearly every id, and listing a store costs a tenth of looking each up."""

    def __init__(self, ids: Collection[str]) -> None:
        self._ids = ids
        count = len(ids)
        self._until_copy = count // 16 if count <= _MAX_COPIED else -1

    def __contains__(self, id: object) -> bool:
        if self._until_copy == 0:
            self._ids = frozenset(self._ids)
        self._until_copy -= 1
        return id in self._ids
