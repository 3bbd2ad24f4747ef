"""Which of the sources' arrays a conversion takes, and under which ids."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from featstore.errors import UnsupportedError
from featstore.format.blocks import hash_id
from featstore.format.row_ids import as_row_ids, texts_of
from featstore.jobs.blocks import ids_of_items
from featstore.sources.choices import as_texts, check_text
from featstore.sources.id_lists import ListedId
from featstore.sources.items import LeftOut, Listed, SourceRows


class Subset:
    """Patterns and lists name the sources' ids. Renaming comes last."""

    def __init__(
        self,
        ids: Iterable[str] | None,
        select: str | None,
        exclude: Iterable[str],
        rename: Mapping[str, str] | None,
    ) -> None:
        check_text("select", select)
        if not isinstance(rename, Mapping | None):
            raise UnsupportedError("rename is a dict from old ids to new ones, or a file of both.")
        self.ids = None if ids is None else dict.fromkeys(as_texts("ids", ids))
        self._select, self._exclude = select, as_texts("exclude", exclude)
        self._rename = dict(rename or {})
        as_texts("rename", [*self._rename, *self._rename.values()])

    def __bool__(self) -> bool:
        return bool(self.ids is not None or self._select or self._exclude or self._rename)

    def settings(self) -> dict[str, Any]:
        """Those that were given, which a rerun must repeat."""
        given = {
            "ids": self.ids and _digest(self.ids),
            "select": self._select,
            "exclude": self._exclude or None,
            "rename": _digest(self._rename.items()) if self._rename else None,
        }
        return {name: value for name, value in given.items() if value is not None}

    def settle_blanks(self, found: Callable[[], Iterable[Listed | LeftOut]]) -> None:
        """Blanks around a line of a list are ignored, unless a source has that very id."""
        lines = {
            id: id.strip() for id in self.ids or () if isinstance(id, ListedId) and id.strip() != id
        }
        if self.ids and lines:
            for item in found():
                for id in () if isinstance(item, LeftOut) else ids_of_items([(item.id, item)]):
                    lines.pop(id, None)  # type: ignore[call-overload]
            self.ids = dict.fromkeys(lines.get(id, id) for id in self.ids)  # type: ignore[call-overload]

    def of(self, found: Iterable[Listed | LeftOut]) -> Iterator[Listed | LeftOut]:
        """It ends with a failure for each id that was asked for in vain."""
        unmet, has_match = dict.fromkeys([*(self.ids or ()), *self._rename]), False

        def takes(id: str) -> bool:
            unmet.pop(id, None)
            return (
                (self.ids is None or id in self.ids)
                and (not self._select or fnmatch.fnmatchcase(id, self._select))
                and not any(fnmatch.fnmatchcase(id, pattern) for pattern in self._exclude)
            )

        for item in found:
            if isinstance(item, LeftOut) or not self:
                yield item
                continue
            if isinstance(item, SourceRows):
                item = item.where(list(map(takes, texts_of(item.ids))))
            if len(item) if isinstance(item, SourceRows) else takes(item.id):
                has_match = True
                yield renamed(item, lambda id: self._rename.get(id, id)) if self._rename else item
        if self._select and not has_match:
            cause = f"the sources have no array whose id matches {self._select!r}."
            yield LeftOut(self._select, cause, is_failure=True)
        for id in unmet:
            yield LeftOut(id, f"the sources have no array with the id {id!r}.", is_failure=True)


def renamed(item: Listed, new_id: Callable[[str], str]) -> Listed:
    if isinstance(item, SourceRows):
        return replace(item, ids=as_row_ids(list(map(new_id, texts_of(item.ids)))))
    return item._replace(id=new_id(item.id))


def _digest(values: Iterable[object]) -> str:
    return f"{sum(hash_id(ascii(value).encode()) for value in values) % 2**64:016x}"
