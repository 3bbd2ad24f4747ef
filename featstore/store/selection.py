"""Some of a store's positions, in an order of their own."""

from functools import cached_property
from typing import Any

import numpy as np

from featstore.format.layout import Array
from featstore.store.index import Found


class Selection:
    def __init__(self, positions: Array, contents: int) -> None:
        """A repeated position counts once. `contents` names the index that they refer to."""
        firsts = np.sort(np.unique(positions, return_index=True)[1])
        self.positions = positions[firsts].astype(np.uint32)
        self.contents = contents

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self.positions).astype(np.uint32)
        return self.positions[order], order

    def rank(self, position: int) -> int | None:
        """Where a position of the store comes in the selection."""
        ascending, order = self._sorted
        at = int(ascending.searchsorted(np.uint32(position)))
        return int(order[at]) if at < len(order) and ascending[at] == position else None

    def filter(self, found: list[Found | None]) -> list[Found | None]:
        return [entry if entry and self.rank(entry[0]) is not None else None for entry in found]

    def __getstate__(self) -> dict[str, Any]:
        return {"positions": self.positions, "contents": self.contents}
