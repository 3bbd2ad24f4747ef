"""One process's access to a cache's folder: it finds entries, and appends new ones.

The archives hold the entries. Each machine that writes also keeps a table of where they are, so a
lookup costs one read for each such machine, however many entries there are. No file is written by
two machines, so locks need to work only within one. A table that is lost is made again.
"""

import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import NamedTuple

from featstore import system
from featstore.archive.cache_archive import (
    CacheAppender,
    blocks_from,
    entry_attrs,
    next_generation,
    parse_entry_attrs,
)
from featstore.archive.index_chain import check_changeable
from featstore.archive.scan import Block, Scanner, entry_of
from featstore.codecs.blocks import EncodedItem
from featstore.errors import (
    BusyError,
    CorruptError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    storage_error,
)
from featstore.feature_cache.table import BadTableError, Table, key_of
from featstore.feature_cache.terms import Terms
from featstore.format.archive_index import Entry, fields_of_index
from featstore.format.blocks import CACHE_INDEX, crc32c
from featstore.format.fields import Fields, difference
from featstore.storage.access import exists, open_source, remove_file, statuses
from featstore.storage.durability import LockedFile, is_locked, wait_for_lock
from featstore.storage.location import Location
from featstore.storage.settings import CACHE_TABLE, lock_in
from featstore.store.members import SUFFIX

_TABLE_SUFFIX = ".table"
_LISTING_SECONDS = 0.1  # A new table waits this long, by when every reader has listed it.
_LONGEST_KEY = 256  # For a longer one, a table has the offset of the entry's block.
_TRIES = 8
_PLACE = struct.Struct("<Q4sB")  # the generation, the checksum, and the size of the version
# How far a table has followed an archive: the offset of the last index block, and the end. The
# table of the archive's own machine goes on beyond that.
_PROGRESS = struct.Struct("<QQ")


class Place(NamedTuple):
    """Where an entry is. Of two places for one id, the greater wins."""

    generation: int
    archive: str
    key: str  # or "@" and the offset of its block
    checksum: bytes
    version: bytes

    def pack(self) -> bytes:
        head = _PLACE.pack(self.generation, self.checksum, len(self.version))
        return head + self.version + f"{self.archive}/{self.key}".encode(errors="surrogateescape")


def _parse_place(data: bytes) -> Place:
    generation, checksum, size = _PLACE.unpack_from(data)
    end = _PLACE.size + size
    archive, _, key = data[end:].decode("utf-8", "surrogateescape").partition("/")
    return Place._make((generation, archive, key, checksum, data[_PLACE.size : end]))


def _place_of(archive: str, offset: int, entry: Entry, generation: int, version: bytes) -> Place:
    key = entry.key if len(entry.key) <= _LONGEST_KEY else f"@{offset}"
    return Place(generation, archive, key, entry.checksum.to_bytes(4, "little"), version)


def _progress_key(archive: str) -> bytes:
    return key_of(b"\xff" + os.fsencode(archive))  # No id has this byte.


def _progress_in(table: Table, archive: str) -> tuple[int, ...] | None:
    data = table.get(_progress_key(archive))
    return None if data is None else _PROGRESS.unpack(data)


def _machine_of(name: str) -> str:
    return name.partition("-")[0]


class Folder:
    """Threads may share one. A forked child starts afresh."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self.root = terms, terms.root
        self._reset()
        _folders.add(self)

    def _reset(self) -> None:
        self._machine = f"{crc32c(os.fsencode(system.MACHINE)):08x}"
        self._tables: list[Table] = []  # this machine's first
        self._names: list[str] | None = None  # in the folder, when `_tables` were opened
        self._listed_until = 0.0
        self._locations: dict[str, Location] = {}
        self._thread_lock = threading.RLock()
        self._lock_file: LockedFile | None = None  # It stays open, since opening it is slow.
        self._has_lock = False
        self._own_table: Table | None = None
        self._names_with_own: list[str] | None = None  # `_names`, when that was last seen
        self._appender: CacheAppender | None = None
        self._archive = ""  # the name of the appender's file

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps this machine's other writers out. A thread may nest calls."""
        with self._thread_lock:
            if self._has_lock:
                yield
                return
            file = self._lock_file
            try:
                self._has_lock = True
                try:
                    if file:
                        system.lock(file.fd, wait=True)
                    else:
                        name = f".{self._machine}.lock"
                        file = self._lock_file = wait_for_lock(lambda: lock_in(self.root, name, ""))
                except OSError as error:
                    raise storage_error(str(self.root), "lock the cache", error) from None
                yield
            finally:
                self._has_lock = False
                try:
                    if file:
                        system.unlock(file.fd)
                except OSError:
                    self._lock_file = None  # Closing it ends any lock.

    def find(self, key: bytes, tries: int = _TRIES) -> Place | None:
        """Returns the place of the winning entry for an id's key."""
        if time.monotonic() > self._listed_until:
            self._list()
        best = None
        for table in self._tables:
            try:
                data = table.get(key)
            except BadTableError:
                self._drop(table.location)
                if not tries:
                    raise self._unsteady() from None
                return self.find(key, tries - 1)
            if data is not None:
                place = _parse_place(data)
                if best is None or place[:2] > best[:2]:
                    best = place
        return best

    def locate(self, place: Place) -> tuple[Location, str]:
        """Returns an entry's archive, and its key as an index has it."""
        if (location := self._locations.get(place.archive)) is None:
            location = self._locations[place.archive] = self.root.join(place.archive)
        if place.key[0] != "@":
            return location, place.key
        with closing(open_source(location)) as source:
            block = next(iter(Scanner(source, start=int(place.key[1:]))), None)
        if not (isinstance(block, Block) and (item := block.single)):
            raise CorruptError(f"{location}: the entry at byte {place.key[1:]} is damaged.")
        return location, entry_of(item).key

    def add(
        self, key: bytes, item: EncodedItem, version: bytes, is_as_good: Callable[[Place], bool]
    ) -> Place | None:
        """Appends an entry that wins over all others, unless the one that wins now `is_as_good`.

        In that case, it returns that entry's place.
        """
        with self.locked():
            latest = self.find(key)
            if latest and is_as_good(latest):
                return latest
            generation = next_generation(latest.generation if latest else 0)
            for _ in range(_TRIES):
                with self._retrying(BusyError):  # Another program has changed a file.
                    self._append(key, item, generation, version)
                    return None
        raise self._unsteady()

    def restamp(self, key: bytes, place: Place, version: bytes) -> None:
        """Notes the new times of an entry's files, so that they need not be read again."""
        with suppress(FeatstoreError), self.locked():
            if self.find(key) == place:
                self._table_to_write().put(key, place._replace(version=version).pack())

    def close(self) -> None:
        """Closes every file. It never waits for another process, so a finaliser may call it."""
        with self._thread_lock:
            appender, self._appender = self._appender, None
            self._tables, self._names, self._listed_until = [], None, 0.0
            self._own_table = self._lock_file = None
            if appender is not None:
                with suppress(StorageError):  # The entries can be found without its last index.
                    appender.close()

    def archives(self) -> list[str]:
        return [name for name in self._list_names() if name.endswith(SUFFIX)]

    def drop_tables(self) -> None:
        """Makes every process forget where the entries are, before any of them moves."""
        for name in self._list_names():
            if name.endswith(_TABLE_SUFFIX):
                self._drop(self.root.join(name), must=True)

    # Finding the tables

    def _list_names(self) -> list[str]:
        try:
            names = os.listdir(self.root.path)
        except FileNotFoundError:
            names = []
        except OSError as error:
            raise storage_error(str(self.root), "list it", error) from None
        return sorted(
            n for n in names if (n.endswith(SUFFIX) and n[0] != ".") or CACHE_TABLE.match(n)
        )

    def _list(self) -> None:
        """Opens the tables as they are now, after adding any archive that none of them covers."""
        for _ in range(_TRIES):
            until, names = time.monotonic() + _LISTING_SECONDS, self._list_names()
            with self._retrying(MissingFileError):  # A table has just been dropped.
                if names != self._names:
                    self.terms.read()
                    tables = self._open_tables(names)
                    if self._uncovered(names, tables):
                        self._cover()
                        continue
                    self._tables, self._names = tables, names
                self._listed_until = until if self._tables else 0.0
                return
        raise self._unsteady()

    def _open_tables(self, names: list[str]) -> list[Table]:
        own_first = sorted(names, key=lambda name: _machine_of(name) != self._machine)
        tables = [Table(self.root.join(n)) for n in own_first if n.endswith(_TABLE_SUFFIX)]
        for table in tables:
            if not table.is_valid:
                self._drop(table.location)
        return [table for table in tables if table.is_valid]

    def _uncovered(self, names: list[str], tables: list[Table]) -> list[str]:
        def covers(table: Table, archive: str) -> bool:
            progress = _progress_in(table, archive)
            if progress is None or _machine_of(table.location.basename) == _machine_of(archive):
                return progress is not None
            return progress[1] == statuses([self.root.join(archive)])[0].size

        archives = (name for name in names if name.endswith(SUFFIX))
        return [name for name in archives if not any(covers(table, name) for table in tables)]

    def _cover(self) -> None:
        with self.locked():
            names = self._list_names()  # Another process may have done the work meanwhile.
            for archive in self._uncovered(names, self._open_tables(names)):
                self._follow(self._table_to_write(), archive)

    def _follow(self, table: Table, archive: str) -> int:
        """Adds the entries that the table may lack, and returns the offset of the last index."""
        fields, has_same_fields, index_offset = self.terms.fields, True, 0
        start, _ = _progress_in(table, archive) or (0, 0)
        with closing(open_source(self.root.join(archive))) as source:
            for block in blocks_from(source, start, fields):
                if isinstance(block, Block) and block.kind == CACHE_INDEX:
                    own = fields_of_index(source.read(block.offset, block.end - block.offset))
                    has_same_fields, index_offset = not difference(own, fields, ""), block.offset
                elif isinstance(block, Block) and has_same_fields:
                    _enter(table, archive, block)
            table.put(_progress_key(archive), _PROGRESS.pack(index_offset, source.size))
        return index_offset

    @contextmanager
    def _retrying(self, passing: type[FeatstoreError]) -> Iterator[None]:
        """Suppresses this kind of error, and drops a damaged table, for the caller to try again."""
        try:
            with suppress(passing):
                yield
        except BadTableError as error:
            self._drop(error.table)

    def _drop(self, table: Location, must: bool = False) -> None:
        """Empties a table before deleting it, which tells the processes that have it open."""
        self._names, self._listed_until = None, 0.0
        try:
            with suppress(FileNotFoundError), system.open_owned(table.path, os.O_RDWR) as file:
                os.ftruncate(file.fileno(), 0)
            remove_file(table)
        except OSError as error:
            if must:
                raise storage_error(str(table), "delete it", error) from None

    def _unsteady(self) -> StorageError:
        return BusyError(
            f"{self.root}: its files keep changing, or its tables cannot be made again. "
            "Check that the folder is writable, and that nothing deletes its files."
        )

    # Writing, under the lock

    def _table_to_write(self, fields: Fields = ()) -> Table:
        def tables() -> list[str]:
            return [name for name in self._list_names() if name.endswith(_TABLE_SUFFIX)]

        if self._own_table and self._names and self._names is self._names_with_own:
            return self._own_table
        own = [name for name in tables() if _machine_of(name) == self._machine]
        if self._own_table and self._own_table.location.basename in own:
            self._names_with_own = self._names
            return self._own_table
        self._abandon_archive()  # Resuming it will enter it in the new table.
        self._lock_file = None  # The whole folder may have been deleted, and made again.
        if own:
            self._own_table = Table(self.root.join(own[0]), is_writable=True)
        else:
            self.terms.agree(fields)  # A reader that finds a table must find the fields too.
            name = f"{self._machine}-{os.urandom(4).hex()}{_TABLE_SUFFIX}"
            self._own_table = Table.create(self.root.join(name))
            if len(tables()) > 1:
                time.sleep(_LISTING_SECONDS)
        self._listed_until = 0.0
        return self._own_table

    def _append(self, key: bytes, item: EncodedItem, generation: int, version: bytes) -> None:
        table = self._table_to_write(item.fields)
        if self._appender is None:
            self.terms.agree(item.fields)
        self.terms.check_fields(item.id, item.fields)
        try:
            if self._appender is None:
                self._appender = self._take_archive(table)
                self._archive = self._appender.location.basename
            appender, archive = self._appender, self._archive
            link = appender.link
            attrs = entry_attrs(generation, version)
            offset, entry = appender.add(EncodedItem(item.id, attrs, item.slots, self.terms.fields))
            table.put(key, _place_of(archive, offset, entry, generation, version).pack())
            if appender.link is not link:
                table.put(_progress_key(archive), _PROGRESS.pack(appender.link.offset, offset))
        except BaseException:
            self._abandon_archive()  # Resuming it will bring the archive and the table in step.
            raise

    def _take_archive(self, table: Table) -> CacheAppender:
        """Opens the first of this machine's archives that has no writer."""
        for number in count():
            location = self.root.join(archive := f"{self._machine}-{number:03d}{SUFFIX}")
            if not exists(location):
                table.put(_progress_key(archive), _PROGRESS.pack(0, 0))
                return CacheAppender(location, self.terms.fields)
            if not is_locked(location) and _is_ours_alone(location):
                index_offset = self._follow(table, archive)
                with suppress(BusyError, CorruptError):
                    return CacheAppender(location, self.terms.fields, index_offset)
        raise AssertionError

    def _abandon_archive(self) -> None:
        appender, self._appender = self._appender, None
        if appender is not None:
            appender.abandon()


def _is_ours_alone(archive: Location) -> bool:
    """Returns False for another user's file, and for one that a snapshot shares."""
    with suppress(FeatstoreError):
        check_changeable(archive)
        return True
    return False


def _enter(table: Table, archive: str, block: Block) -> None:
    """Puts a block's entry in the table, unless a later one is there."""
    item = block.single
    if item and (attrs := parse_entry_attrs(item.attrs)):
        key = key_of(item.id.encode())
        place, known = _place_of(archive, block.offset, entry_of(item), *attrs), table.get(key)
        if known is None or place[:2] > _parse_place(known)[:2]:
            table.put(key, place.pack())


def _reset_after_fork() -> None:
    for folder in list(_folders):
        folder._reset()


_folders: "weakref.WeakSet[Folder]" = weakref.WeakSet()
system.at_fork(after_in_child=_reset_after_fork)
