"""Some of a store's positions, in an order of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featstore.format.layout import Array
from featstore.once import cached_property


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

    def ranks(self, positions: Sequence[int]) -> list[int]:
        """Where each position of the store comes in the selection, or -1."""
        (ascending, order), wanted = self._sorted, np.array(positions, np.int64)
        if not len(order):
            return [-1] * len(wanted)
        at = np.minimum(ascending.searchsorted(wanted.astype(np.uint32)), len(order) - 1)
        ranks: list[int] = np.where(
            ascending[at] == wanted, order[at].astype(np.int64), -1
        ).tolist()
        return ranks

    def __getstate__(self) -> dict[str, Any]:
        return {"positions": self.positions, "contents": self.contents}
