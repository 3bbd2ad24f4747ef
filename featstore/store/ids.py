"""`store.ids`: a sequence that makes each id's string only when asked for it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from featstore.errors import quoted

_PAGE = 4096


class Ids(Sequence[str]):
    """Compares equal to a list or tuple of the same ids."""

    def __init__(
        self,
        count: int,
        take: Callable[[Sequence[int]], list[str]],
        find: Callable[[object], int | None],
    ) -> None:
        self._count, self._take, self._find = count, take, find

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice | Iterable[int]) -> list[str]: ...
    def __getitem__(self, position: Any) -> str | list[str]:
        """Also takes a list of positions, such as a sampler's batch."""
        everything = range(self._count)
        if isinstance(position, slice):
            return self._take(everything[position])
        if hasattr(position, "tolist"):
            position = position.tolist()
        try:
            if isinstance(position, Iterable):
                return self._take([everything[operator.index(one)] for one in position])
            return self._take([everything[position]])[0]
        except IndexError:
            raise IndexError(f"a position is outside the store's {self._count:,} arrays") from None

    def __iter__(self) -> Iterator[str]:
        for start in range(0, self._count, _PAGE):
            yield from self[start : start + _PAGE]

    def __contains__(self, id: object) -> bool:
        return self._find(id) is not None

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        position = self._find(value)
        if position is None or position not in range(self._count)[start:stop]:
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
