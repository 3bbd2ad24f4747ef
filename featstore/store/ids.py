"""`store.ids`: a sequence that makes each id's string only when asked for it."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from featstore.arguments import as_positions
from featstore.errors import UnsupportedError, quoted
from featstore.store.view import View

_PAGE = 4096


class Ids(Sequence[str]):
    """Compares equal to a list or tuple of the same ids."""

    def __init__(self, view: View) -> None:
        self._view, self._count = view, len(view)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice | Iterable[int]) -> list[str]: ...
    def __getitem__(self, position: Any) -> str | list[str]:
        """Also takes a list of positions, such as a sampler's batch, or a mask."""
        if isinstance(position, slice):
            return self._view.ids_at(range(self._count)[position])
        if hasattr(position, "tolist") and not getattr(position, "ndim", 0):
            position = position.tolist()
        if isinstance(position, Iterable):
            return self._view.ids_at(as_positions(position, self._count).tolist())
        if isinstance(position, bool):
            raise UnsupportedError("a position is a whole number, not True or False.")
        if not -self._count <= (number := operator.index(position)) < self._count:
            raise IndexError(f"a position is outside the store's {self._count:,} arrays")
        return self._view.ids_at([number % self._count])[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, self._count, _PAGE):
            yield from self[start : start + _PAGE]

    def __contains__(self, id: object) -> bool:
        return self._view.find([id]) != [-1]

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        (position,) = self._view.find([value])
        if position not in range(self._count)[start:stop]:
            raise ValueError(f"{quoted(value)} is not among the ids")
        return position

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ids | list | tuple):
            return NotImplemented
        return len(other) == self._count and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        shown = [*map(quoted, self[:3]), *["..."] * (self._count > 3)]
        return f"<{self._count:,} ids: {', '.join(shown)}>"
