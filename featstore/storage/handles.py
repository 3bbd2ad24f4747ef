"""The handle cache: a bounded set of open files, closed and reopened every N batches."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from featstore.arguments import as_integer
from featstore.storage.location import Location

READS_PER_BATCH = 32
_MAX_REMOTE = 10_000


class Handle(Protocol):
    def is_current(self) -> bool: ...
    def close(self) -> None: ...


H = TypeVar("H", bound=Handle)


class _Entry:
    __slots__ = ("handle", "retired", "users")

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.users = 1
        self.retired = False  # Then its last user closes it.


class Loan(Generic[H]):
    """A handle in use, for the length of a `with` block."""

    __slots__ = ("_cache", "_entry")

    def __init__(self, cache: "HandleCache", entry: _Entry) -> None:
        self._cache, self._entry = cache, entry

    def __enter__(self) -> H:
        handle: H = self._entry.handle
        return handle

    def __exit__(self, *exception: object) -> None:
        self._cache._release(self._entry)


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
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._waiting = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # least recently used first
        self._open = 0  # also those being opened, and those retired but in use
        self._remote: dict[str, Any] = {}  # what is known of remote archives, which hold no file
        self._batches = 0
        self._reads = 0

    @property
    def open_count(self) -> int:
        return self._open

    def end_batch(self) -> None:
        """Counts one batch. For code that makes its batches of single reads."""
        with self._lock:
            self._end_batch()

    def close(self) -> None:
        """Closes every file, each as soon as it is not in use. Later reads reopen them."""
        with self._lock:
            self._retire_all()

    def __reduce__(self) -> tuple[Any, ...]:
        if self is _default:
            return default_cache, ()
        return HandleCache, (self.max_open, self.reopen_every)

    def __repr__(self) -> str:
        return (
            f"<HandleCache max_open={self.max_open} reopen_every={self.reopen_every}, "
            f"{self._open} open>"
        )

    # What follows is for featstore's own readers.

    def _count_read(self) -> None:
        with self._lock:
            self._reads += 1
            if self._reads >= READS_PER_BATCH:
                self._end_batch()

    def _borrow(self, location: Location, opener: Callable[[Location], H]) -> Loan[H]:
        """A thread holds one loan at a time, so waiting for a free place cannot deadlock."""
        with self._lock:
            if entry := self._entries.get(location.key):
                entry.users += 1
                self._entries.move_to_end(location.key)
        if entry:
            if entry.handle.is_current():
                return Loan(self, entry)
            self._discard(location)
            self._release(entry)
        return Loan(self, self._open_entry(location, opener))

    def _discard(self, location: Location) -> None:
        with self._lock:
            self._retire(location.key)
            self._remote.pop(location.key, None)

    def _holds(self, location: Location) -> bool:
        return location.key in self._entries

    def _recall(self, location: Location) -> Any:
        return self._remote.get(location.key)

    def _remember(self, location: Location, handle: Handle) -> None:
        with self._lock:
            if len(self._remote) >= _MAX_REMOTE:
                self._remote.clear()
            self._remote[location.key] = handle

    def _open_entry(self, location: Location, opener: Callable[[Location], Handle]) -> _Entry:
        with self._lock:
            while self._open >= self.max_open:
                idle = next((key for key, e in self._entries.items() if e.users == 0), None)
                if idle is not None:
                    self._retire(idle)
                    continue
                self._waiting += 1
                try:
                    self._freed.wait()
                finally:
                    self._waiting -= 1
            self._open += 1
        try:
            entry = _Entry(opener(location))
        except BaseException:
            with self._lock:
                self._open -= 1
                self._freed.notify_all()
            raise
        with self._lock:
            self._retire(location.key)  # Another thread may have opened it meanwhile.
            self._entries[location.key] = entry
        return entry

    def _release(self, entry: _Entry) -> None:
        with self._lock:
            entry.users -= 1
            self._settle(entry)

    def _end_batch(self) -> None:
        self._reads = 0
        self._batches += 1
        if self.reopen_every is not None and self._batches >= self.reopen_every:
            self._batches = 0
            self._retire_all()

    def _retire_all(self) -> None:
        self._remote.clear()
        for key in list(self._entries):
            self._retire(key)

    def _retire(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            entry.retired = True
            self._settle(entry)

    def _settle(self, entry: _Entry) -> None:
        if entry.users == 0:
            if self._waiting:
                self._freed.notify_all()
            if entry.retired:
                self._open -= 1
                entry.handle.close()


def default_cache() -> HandleCache:
    """The cache that serves every reader that was given no other."""
    return _default


def _start_afresh() -> None:
    # The locks may be held by threads that do not exist here. Dropped handles close themselves.
    for cache in list(_caches):
        cache._reset()


_caches: "weakref.WeakSet[HandleCache]" = weakref.WeakSet()
_default = HandleCache()
os.register_at_fork(after_in_child=_start_afresh)
