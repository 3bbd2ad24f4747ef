"""A set of ids in 8 bytes each."""

import numpy as np

from featstore.format.checksum import hash_id


class IdSet:
    """Keeps 64-bit hashes: among a billion ids, the chance that any two are confused is 3%."""

    def __init__(self) -> None:
        self._sorted = np.empty(0, np.uint64)
        self._recent: set[int] = set()

    def add(self, id: str) -> bool:
        """False if the id was there."""
        value = hash_id(id.encode(errors="surrogatepass"))
        at = int(self._sorted.searchsorted(np.uint64(value)))
        if value in self._recent or (at < len(self._sorted) and int(self._sorted[at]) == value):
            return False
        self._recent.add(value)
        if len(self._recent) > max(4096, len(self._sorted) // 32):
            recent = np.sort(np.fromiter(self._recent, np.uint64))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(recent), recent)
            self._recent = set()
        return True
