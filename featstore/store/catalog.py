"""Supplies a store with a valid index: the stored one if it is current, and otherwise a new one."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

from featstore.archive.listing import read_chain
from featstore.errors import (
    CorruptError,
    FeatstoreWarning,
    MissingFileError,
    StaleIndexError,
    storage_error,
    warn,
)
from featstore.format import zstd
from featstore.format.fields import PLAIN, Fields
from featstore.lazy import load
from featstore.reading.requests import Lookup, Requests
from featstore.storage.access import may_list, open_source, statuses
from featstore.storage.changes import ChangedError
from featstore.storage.location import CacheOptions, Location, through
from featstore.storage.settings import read_settings
from featstore.store.index.format import MIXED_FEATURES, UNFINISHED_SHARDS, Member
from featstore.store.index.reader import StoreIndex, try_index
from featstore.store.losses import find_losses, refuse_losses, unclosed_warnings
from featstore.store.members import (
    Scope,
    has_listed_end,
    mixture_warning,
    shadowing_warning,
    stored_index,
)
from featstore.system import HAS_PROC, path_of

T = TypeVar("T")
_TRIES = 8
_MAX_PICKLED = 480  # bytes for the list of archives, since a store is sent to every worker
_State = tuple[Scope, CacheOptions | None, int, Fields, str, bytes]


class Catalog:
    """A snapshot of a store, in which every item keeps its position.

    Its index may be opened again or rebuilt, but is accepted only if it lists the same items.
    Threads may share one, and it pickles to a few paths.
    """

    def __init__(
        self,
        scope: Scope,
        is_live: bool = False,
        cache: CacheOptions | None = None,
        check: Callable[[], None] | None = None,
    ) -> None:
        """A remote store's index is trusted as it is, unless `is_live` asks for a listing.

        If the stored index is out of date, `check` is called before a new one is built.
        """
        index = _load(scope, is_live, check)
        self.__setstate__((scope, cache, index.contents, index.fields, "", b""))
        self._index: StoreIndex | None = index

    def __getstate__(self) -> _State:
        path, sizes = self._shared_path, self._sizes
        if self._index is not None:
            # Through this path a worker shares the same file, even if that no longer has a name.
            path = path_of(self._index.fd, os.getpid())
            sizes = zstd.compress(json.dumps([one[:2] for one in self._index.members]).encode())
            sizes = sizes if len(sizes) <= _MAX_PICKLED or not HAS_PROC else b""
        return self.scope, self.cache, self.contents, self.fields, path, sizes

    def __setstate__(self, state: _State) -> None:
        # A copy opens the index that its original has open. If that is out of reach, it can
        # rebuild the index from the names and sizes of the archives.
        self.scope, self.cache, self.contents, self.fields, self._shared_path, self._sizes = state
        self._index = None
        self.known_headers: set[str] = set()  # the remote archives whose header has been checked
        self._locks: dict[int, threading.Lock] = {}  # by process, so that a fork gets its own
        self._locations: dict[str, Location] = {}
        self._successor: tuple[Catalog, dict[str, Member]] | None = None

    def index(self) -> StoreIndex:
        """Returns the index, for the attributes that it read on opening. Use `ask` for lookups."""
        return self._index or self._replace(None)

    def ask(self, question: Callable[[StoreIndex], T]) -> T:
        """Runs a lookup, and repeats it on a rebuilt index if this one proves to be damaged."""
        index = self._index or self._replace(None)
        try:
            return question(index)
        except StaleIndexError:
            pass
        try:
            return question(self._replace(index))
        except StaleIndexError as error:
            raise CorruptError(f"{self.scope.root}: the index: {error}") from None

    def members(self) -> list[Member]:
        return self.index().members

    def location(self, member: Member) -> Location:
        if (location := self._locations.get(member.name)) is None:
            location = through(self.cache, self.scope.locate(member.name), self.scope.root)
            self._locations[member.name] = location
        return location

    def requests(self, index: StoreIndex, entries: Any, lookup: Lookup) -> Requests:
        """Returns the requests for entries that the index's `tables` gave."""
        archives, file_of, keys, fingerprints, rows = entries
        files = []
        for number in archives:
            files.append(self.location(index.members[number]))
        rows = rows and index.rows_of(*rows)
        return Requests(files, file_of, keys, None, None, fingerprints, lookup, None, PLAIN, rows)

    def successor(self, suspects: Collection[Member]) -> "Catalog | None":
        """Returns a catalog of the archives as they are now, if one of these has changed.

        It looks only at these, since listing the whole store for each damaged array would be slow.
        """
        if not self.scope.root.is_local or all(map(self._is_current, suspects)):
            return None
        if self._successor:
            catalog, members = self._successor
            if all(m.name in members and self._is_current(members[m.name]) for m in suspects):
                return catalog
        catalog = Catalog(self.scope, cache=self.cache)
        self._successor = catalog, {member.name: member for member in catalog.members()}
        return catalog

    def was_replaced(self, member: Member) -> bool:
        """Returns whether the file is an intact archive that does not continue the listed one."""
        with closing(open_source(self.scope.locate(member.name))) as source:
            is_other = member.checksum is not None and not has_listed_end(source, member)
            return is_other and bool(read_chain(source, source.size))

    def _is_current(self, member: Member) -> bool:
        try:
            (status,) = statuses([self.scope.locate(member.name)])
        except OSError:
            return False
        return self.scope.is_unchanged(member, Member(member.name, status.size, status.mtime_ns))

    def _replace(self, bad: StoreIndex | None) -> StoreIndex:
        """Replaces a damaged index, or opens that of an unpickled catalog."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._index is not None and self._index is not bad:  # Another thread was first.
                return self._index
            for index in filter(None, self._candidates(bad)):
                if (index.contents, index.fields) == (self.contents, self.fields):
                    self._index = index
                    return index
        raise ChangedError(
            f"{self.scope.root}: the store has changed since it was opened, so it no longer has "
            "the same arrays in the same places. Open it again."
        )

    def _candidates(self, bad: StoreIndex | None) -> Iterator[StoreIndex | None]:
        """Yields indexes that may list this snapshot, with the cheapest first."""
        scope, members = self.scope, bad.members if bad else None
        if not bad:
            yield try_index(self._shared_path)
        if not (scope.files or (bad and scope.root.is_local)):
            yield stored_index(scope.root, is_suspect=bool(bad))
        # `may_list` costs a request on S3, so it comes after the stored index.
        if not bad and self._sizes and may_list(scope.root):
            sizes = json.loads(zstd.decompress(self._sizes, 0, 2**32))
            members = [Member(*row) for row in sizes]
        if members is not None:  # The same sizes give the same items, even if archives have grown.
            with suppress(MissingFileError, KeyError):
                yield _build(scope, members)
        if not bad:
            yield _load(scope)


def _load(
    scope: Scope, is_live: bool = False, check: Callable[[], None] | None = None
) -> StoreIndex:
    is_remote = not scope.root.is_local
    index = None if is_remote and scope.files else stored_index(scope.root)
    if index and is_remote and not is_live:
        return index
    now = scope.members()
    if (
        index
        and len(index.members) == len(now)
        and all(map(scope.is_unchanged, index.members, now))
    ):
        return index
    if check:
        check()
    if is_remote or scope.files:
        return _build(scope, now)
    for _ in range(_TRIES):
        with suppress(MissingFileError):  # `compact` has deleted one meanwhile.
            return _build(scope, _steady_members(scope, now))
    return _build(scope, scope.members())


def _steady_members(scope: Scope, before: list[Member]) -> list[Member]:
    """Lists until the names are stable.

    An archive that arrives meanwhile could repeat or hide ids.
    """
    now = scope.members()
    for _ in range(_TRIES):
        after = scope.members()
        if len({tuple(member.name for member in one) for one in (before, now, after)}) == 1:
            break
        before, now = now, after
    return now


def _build(scope: Scope, members: Sequence[Member]) -> StoreIndex:
    """Builds an index in an unnamed temporary file, since the store's folder may be read-only."""
    try:
        with tempfile.TemporaryFile() as file:
            building = load("featstore.store.index.building")  # Most stores come with an index.
            index: StoreIndex = building.Builder(scope, members).write(file)
            return index
    except OSError as error:
        raise storage_error(
            str(scope.root), "build its index in the temporary folder", error
        ) from None


class DoubtWarning(FeatstoreWarning):
    """A store may not be what was meant, although no array is known to be lost."""


def open_catalog(scope: Scope, cache: CacheOptions | None, allow_missing: bool) -> Catalog:
    """Opens a store's catalog with the checks of `featstore.open`.

    If the index is current and has no flag set, nothing else is read.
    """
    is_stale = False

    def check() -> None:
        nonlocal is_stale
        is_stale = True
        if not allow_missing:
            refuse_losses(find_losses(scope))

    catalog = Catalog(scope, allow_missing and may_list(scope.root), cache, check)
    members, flags = catalog.members(), catalog.index().flags
    if not members and not read_settings(scope.root):
        raise MissingFileError(
            f"{scope.root}: there are no archives (*.lca) here. Check the path, or make a "
            "store with `featstore extract` or `featstore convert`."
        )
    if not allow_missing:
        for message in unclosed_warnings(scope, members) if is_stale else ():
            warn(message, DoubtWarning, stacklevel=3)
        if flags & UNFINISHED_SHARDS:
            refuse_losses(find_losses(scope))
    for folder in scope.named_folders:
        if shadowing := shadowing_warning(folder):
            warn(shadowing, DoubtWarning, stacklevel=3)
    may_be_mixed = is_stale or flags & MIXED_FEATURES
    if may_be_mixed and (mixture := mixture_warning(scope, (member.name for member in members))):
        warn(mixture, DoubtWarning)
    return catalog
