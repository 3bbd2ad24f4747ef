"""The handle cache: a bounded set of open files, closed and reopened every N batches.

Ctrl-C can interrupt any two bytecodes, and would leave a lock held or a reference count too high,
so the cache uses neither. Every change is one atomic operation on a dict or a set, and the next
thread that needs room finishes whatever an interrupt left half done.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import monotonic, sleep
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet, ref

from featstore import system
from featstore.arguments import as_integer
from featstore.storage.location import Location

READS_PER_BATCH = 32
_MAX_REMEMBERED = 10_000
_PATIENCE = 5.0  # seconds, after which a loan no longer keeps others waiting
_POLL = 0.0005  # seconds


class Handle(Protocol):
    def is_current(self) -> bool: ...
    def close(self) -> None: ...


H = TypeVar("H", bound=Handle)


class _Entry:
    """An open file.

    It is retired once the cache no longer lists it, and its last user closes it.
    """

    __slots__ = ("forget", "handle", "key", "loans", "unclosed")

    def __init__(self, key: str) -> None:
        self.key = key
        self.handle: Any = None
        # The thread that pops the handle closes it. This is a dict because popping an empty list
        # raises, and an interrupt during that would make the error the context of later errors.
        self.unclosed: dict[str, Handle] = {}
        self.loans: set[ref[Loan[Any]]] = set()
        self.forget = self.loans.discard


class Loan(Generic[H]):
    """A handle that is in use until `end`, the end of a `with` block, or the loan's collection."""

    __slots__ = ("__weakref__", "_cache", "_entry", "_since", "_thread", "handle")
    handle: H

    def __init__(self, cache: "HandleCache", entry: _Entry) -> None:
        self._cache, self._entry = cache, entry
        self._thread, self._since = get_ident(), monotonic()
        entry.loans.add(ref(self, entry.forget))

    def __enter__(self) -> H:
        return self.handle

    def __exit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        cache, entry = self._cache, self._entry
        entry.forget(ref(self))
        if cache._entries.get(entry.key) is not entry:
            cache._settle(entry)

    def _seems_abandoned(self) -> bool:
        """Whether an interrupted loan may be kept alive by a traceback, as in a notebook."""
        return self._thread == get_ident() or monotonic() > self._since + _PATIENCE


class HandleCache:
    """Keeps at most `max_open` files open, and closes them all every `reopen_every` batches.

    A batch is one `read_batch` call, one `end_batch` call, or 32 single reads. Threads may share a
    cache. A forked child, and a cache that was pickled, start with no open file.
    """

    def __init__(self, max_open: int = 64, reopen_every: int | None = 100) -> None:
        self.max_open = as_integer("max_open", max_open, 1)
        self.reopen_every = (
            None if reopen_every is None else as_integer("reopen_every", reopen_every, 1)
        )
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._places: set[_Entry] = set()  # also those being opened, and those retired but in use
        self._remembered: dict[str, Handle] = {}
        self._batches = 0
        self._reads = 0

    @property
    def open_count(self) -> int:
        return sum(len(entry.unclosed) for entry in self._places.copy())

    def end_batch(self) -> None:
        """Counts one batch. For code that makes its batches of single reads."""
        self._reads = 0
        self._batches += 1
        if self.reopen_every is not None and self._batches >= self.reopen_every:
            self._batches = 0
            self.close()

    def close(self) -> None:
        """Closes every file, each as soon as it is not in use. Later reads reopen them."""
        self._remembered.clear()
        for entry in self._places.copy():
            self._retire(entry.key)
            self._settle(entry)

    def __reduce__(self) -> tuple[Any, ...]:
        if self is _default:
            return default_cache, ()
        return HandleCache, (self.max_open, self.reopen_every)

    def __repr__(self) -> str:
        return (
            f"<HandleCache max_open={self.max_open} reopen_every={self.reopen_every}, "
            f"{self.open_count} open>"
        )

    def _open_entry(self, location: Location, opener: Callable[[Location], H]) -> Loan[H]:
        entry = _Entry(location.key)
        loan: Loan[H] = Loan(self, entry)
        try:
            self._places.add(entry)
            while len(self._places) > self.max_open:
                self._places.discard(entry)
                self._make_room()
                self._places.add(entry)
            loan.handle = entry.handle = opener(location)
            entry.unclosed[entry.key] = entry.handle
            self._entries.setdefault(entry.key, entry)  # Another thread may have opened it too.
        except BaseException:
            loan.end()
            raise
        return loan

    def _make_room(self) -> None:
        if (idle := self._oldest_idle()) is not None:
            self._retire(idle)
            return
        for entry in self._places.copy():
            self._settle(entry)
            loans = [loan for reference in entry.loans.copy() if (loan := reference())]
            if len(self._places) < self.max_open:
                return
            if loans and all(map(Loan._seems_abandoned, loans)):
                self._retire(entry.key)
                self._places.discard(entry)  # It stays open for as long as its loans last.
                return
        sleep(_POLL)

    def _oldest_idle(self) -> str | None:
        # Not a generator: Python ignores an interrupt that comes while it disposes of one.
        while True:
            with suppress(RuntimeError, KeyError):  # Another thread changed the list.
                for key, entry in self._entries.items():
                    if not entry.loans:
                        return key
                return None

    def _retire(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._settle(entry)

    def _settle(self, entry: _Entry) -> None:
        """Closes the entry and frees its place, if it is retired and not in use."""
        # Test the loans twice: first for the thread that opens the file, and again for threads that
        # found the entry meanwhile.
        if entry.loans or self._entries.get(entry.key) is entry or entry.loans:
            return
        closing: Loan[Any] = Loan(self, entry)  # so that no other thread frees the place too soon
        try:
            if (handle := entry.unclosed.pop(entry.key, None)) is not None:
                handle.close()
        finally:
            entry.forget(ref(closing))
            if not entry.loans:
                self._places.discard(entry)


# These functions are for featstore's own readers. As methods, they would be public.


def borrow_handle(
    cache: HandleCache, location: Location, opener: Callable[[Location], H]
) -> Loan[H]:
    """Lends the file's handle, opening it if necessary.

    It may wait for a free place in the cache, but never for one that this thread has taken.
    """
    key = location.key
    if entry := cache._entries.get(key):
        loan: Loan[H] = Loan(cache, entry)
        try:
            # We register the loan before testing the entry, and `_retire` removes the entry before
            # testing the loans, so at least one of the two sees the other.
            if cache._entries.get(key) is entry:
                loan.handle = entry.handle
                if entry.handle.is_current():
                    cache._entries.move_to_end(key)
                    return loan
                discard_handle(cache, location)
        except KeyError:  # It was retired meanwhile.
            pass
        except BaseException:
            loan.end()
            raise
        loan.end()
    return cache._open_entry(location, opener)


def discard_handle(cache: HandleCache, location: Location) -> None:
    """Closes the file as soon as it is not in use, and forgets any remembered handle."""
    cache._retire(location.key)
    cache._remembered.pop(location.key, None)


def holds_handle(cache: HandleCache, location: Location) -> bool:
    """Returns whether the file is open in the cache."""
    return location.key in cache._entries


def remember_handle(cache: HandleCache, location: Location, handle: Handle) -> None:
    """Keeps a handle that has nothing open, and so needs no place, loan or closing."""
    if len(cache._remembered) >= _MAX_REMEMBERED:
        cache._remembered.clear()
    cache._remembered[location.key] = handle


def recall_handle(cache: HandleCache, location: Location) -> Any:
    """Returns the handle that was passed to `remember_handle`, or None."""
    return cache._remembered.get(location.key)


def count_read(cache: HandleCache) -> None:
    cache._reads += 1
    if cache._reads >= READS_PER_BATCH:
        cache.end_batch()


def default_cache() -> HandleCache:
    """Returns the cache of all readers that were not given their own."""
    return _default


def _reset_after_fork() -> None:
    # The loans may be held by threads that do not exist here. Dropped handles close themselves.
    for cache in list(_caches):
        cache._reset()


_caches: "WeakSet[HandleCache]" = WeakSet()
_default = HandleCache(system.share_of_open_files(64))
system.at_fork(after_in_child=_reset_after_fork)
