"""What `write_many` gives: a sequence that makes each row's key only when asked for it."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from featstore.format.fields import Fields
from featstore.format.pack import format_row_key


class RowKeys(Sequence[Any]):
    """For samples, each is a dict with the key of each array field. Equal to a list of the same."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._packs: list[tuple[int, int]] = []  # each one's payload and seal
        self._firsts = [0]

    def add_pack(self, payload: int, seal: int, rows: int) -> None:
        self._packs.append((payload, seal))
        self._firsts.append(self._firsts[-1] + rows)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[one] for one in range(len(self))[row]]
        row = range(len(self))[row]
        pack = bisect_right(self._firsts, row) - 1
        (payload, seal), row = self._packs[pack], row - self._firsts[pack]
        if not self._fields:
            return format_row_key(payload, row, 0, seal)
        return {
            f.name: format_row_key(payload, row, f.slot, seal) for f in self._fields if f.is_array
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RowKeys | list | tuple):
            return NotImplemented
        return len(other) == len(self) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<keys of {len(self):,} rows>"
