"""Which of the sources' items a conversion takes, and under which ids."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from featstore.errors import UnsupportedError
from featstore.format.blocks import hash_id
from featstore.format.row_ids import texts_of
from featstore.format.text import encode_id
from featstore.groups import Group, LeftOut, Scan
from featstore.sources.choices import ListedId, as_texts, check_text


class Selection:
    """The options `ids`, `select`, `exclude` and `rename`, which all name the sources' own ids."""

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
        for new_id in self._rename.values():
            encode_id(new_id)

    def __bool__(self) -> bool:
        """Whether any of the options was given."""
        return bool(self.ids is not None or self._select or self._exclude or self._rename)

    @property
    def renames(self) -> bool:
        return bool(self._rename)

    def recorded(self) -> dict[str, Any]:
        """Returns the options that were given, which a rerun must repeat."""
        given = {
            "ids": self.ids and _checksum(self.ids),
            "select": self._select,
            "exclude": self._exclude or None,
            "rename": _checksum(self._rename.items()) if self._rename else None,
        }
        return {name: value for name, value in given.items() if value is not None}

    def strip_ids(self, scan_sources: Callable[[], Scan]) -> None:
        """Strips the blanks around ids that were read from a file, unless a source has that id.

        The sources are scanned only if there are such blanks.
        """
        ids = self.ids or {}
        stripped: dict[str, str] = {
            id: id.strip() for id in ids if isinstance(id, ListedId) and id.strip() != id
        }
        if not stripped:
            return
        for group in scan_sources():
            if isinstance(group, Group):
                for id in texts_of(group.ids):
                    stripped.pop(id, None)
        self.ids = dict.fromkeys(stripped.get(id, id) for id in ids)

    def apply(self, scan: Scan) -> Scan:
        """Yields the selected items, and then a failure for each id that no source has."""
        if not self:
            yield from scan
            return
        missing_ids = dict.fromkeys([*(self.ids or ()), *self._rename])
        has_match = False
        for group in scan:
            if isinstance(group, LeftOut):
                if group.id is None or self._takes(group.id):
                    yield group
                continue
            ids = texts_of(group.ids)
            for id in ids:
                missing_ids.pop(id, None)
            if selected := group.select(list(map(self._takes, ids))):
                has_match = True
                yield selected.renamed(self._new_id) if self._rename else selected
        if self._select and not has_match:
            cause = f"the sources have no array whose id matches {self._select!r}."
            yield LeftOut(self._select, cause, is_failure=True)
        for id in missing_ids:
            yield LeftOut(id, f"the sources have no array with the id {id!r}.", is_failure=True)

    def _takes(self, id: str) -> bool:
        return (
            (self.ids is None or id in self.ids)
            and (not self._select or fnmatch.fnmatchcase(id, self._select))
            and not any(fnmatch.fnmatchcase(id, pattern) for pattern in self._exclude)
        )

    def _new_id(self, id: str) -> str:
        return self._rename.get(id, id)


def _checksum(values: Iterable[object]) -> str:
    """Returns a checksum that ignores order. Stores record it, so it must never change."""
    return f"{sum(hash_id(ascii(value).encode()) for value in values) % 2**64:016x}"
