"""Keeps a store supplied with a sound index: the stored one if it is fresh, or else its own."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from featstore.errors import CorruptError, FeatstoreWarning, placed, storage_error
from featstore.storage.files import whole_file
from featstore.storage.location import Location
from featstore.store.index import StoreIndex, try_index
from featstore.store.index_format import INDEX_NAME, Member, StaleIndexError
from featstore.store.indexing import write_index
from featstore.store.members import Scope, lost_archives, stored_index

T = TypeVar("T")


class Catalog:
    """A snapshot of a store's ids. Threads may share one, and it pickles to a few paths."""

    def __init__(self, scope: Scope, is_live: bool = False) -> None:
        """A remote store's index is believed as it is, unless `is_live` asks for a listing."""
        self.scope = scope
        self._hints: tuple[str, ...] = ()  # where the index of a pickled catalog may be found
        self._index: StoreIndex | None = _load(scope, is_live)
        self.contents = self._index.contents
        self._reset()

    def _reset(self) -> None:
        self._locks: dict[int, threading.Lock] = {}  # by process, so that a fork gets its own
        self._locations: dict[str, Location] = {}
        self._successor: Catalog | None = None

    def ask(self, question: Callable[[StoreIndex], T]) -> T:
        index = self._index or self._replace(None)
        try:
            index.check_file()
            return question(index)
        except StaleIndexError:
            pass
        try:
            return question(self._replace(index))
        except StaleIndexError as error:
            raise CorruptError(*placed(error, f"{self.scope.root}: the index").args) from None

    def members(self) -> list[Member]:
        return (self._index or self._replace(None)).members

    def location(self, member: Member) -> Location:
        if (location := self._locations.get(member.name)) is None:
            location = self._locations[member.name] = self.scope.locate(member.name)
        return location

    def successor(self) -> "Catalog | None":
        """A catalog of the archives as they are now, if they have changed since this one."""
        if self.scope.root.is_remote:
            return None
        now = self.scope.members()
        for catalog in filter(None, (self, self._successor)):
            if _is_fresh(self.scope, catalog.members(), now):
                return None if catalog is self else catalog
        self._successor = Catalog(self.scope)
        return self._successor

    def __getstate__(self) -> dict[str, Any]:
        hints = self._hints
        if self._index:
            # Through /proc, a worker shares this very file, even if it has no name by now.
            hints = (f"/proc/{os.getpid()}/fd/{self._index.fd}",)
        return {"scope": self.scope, "contents": self.contents, "_hints": hints, "_index": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _replace(self, bad: StoreIndex | None) -> StoreIndex:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._index is bad:
                if bad:
                    is_copy = self.scope.root.is_remote and not self.scope.files
                    index = stored_index(self.scope.root, is_suspect=True) if is_copy else None
                    # The same sizes give the same positions, also if archives have grown.
                    if index is None or index.contents != bad.contents:
                        index = _build(self.scope, bad.members)
                    self._index = index
                else:
                    shared = filter(None, map(try_index, self._hints))
                    same = (index for index in shared if index.contents == self.contents)
                    self._index = next(same, None) or _load(self.scope)
                self.contents = self._index.contents
            assert self._index is not None
            return self._index


def save_index(root: Location) -> int:
    """Writes a folder's store index, atomically, and gives the number of arrays."""
    with whole_file(root.join(INDEX_NAME)) as file:
        write_index(file, Scope(root), Scope(root).members())
        return StoreIndex(os.dup(file.fileno())).count


def _load(scope: Scope, is_live: bool = False) -> StoreIndex:
    is_remote = scope.root.is_remote
    index = None if is_remote and scope.files else stored_index(scope.root)
    if index and is_remote and not is_live:
        return index
    now = scope.members()
    if index and _is_fresh(scope, index.members, now):
        return index
    for message in lost_archives(scope, index).values():
        warnings.warn(message, FeatstoreWarning, stacklevel=2)
    return _build(scope, now)


def _is_fresh(scope: Scope, listed: Sequence[Member], now: Sequence[Member]) -> bool:
    return len(listed) == len(now) and all(
        scope.is_unchanged(*pair) for pair in zip(listed, now, strict=True)
    )


def _build(scope: Scope, members: Sequence[Member]) -> StoreIndex:
    """In a temporary file with no name, since the store's folder may be read-only."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            write_index(file, scope, members)
            return StoreIndex(os.dup(file.fileno()))
    except OSError as error:
        raise storage_error(
            str(scope.root), "build its index in the temporary folder", error
        ) from None
