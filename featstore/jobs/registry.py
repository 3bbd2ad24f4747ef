"""What the workers of a run must agree on: the store's fields, and which source owns each id.

They share it through unnamed temporary files, under a lock that ends with its holder. So no worker
waits for the parent, and none keeps anything in memory for each id.

Sources that give only their own ids cannot clash, so those ids are only appended to a log. The
first `Output` needs a hash table of the ids, and moves the log into it.
"""

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from featstore import system
from featstore.errors import DuplicateIdError, ExistsError, UsageError, quoted, storage_error
from featstore.format.fields import PLAIN_FIELDS, Fields, difference, pack_fields, parse_fields
from featstore.jobs.history import UNKNOWN_SOURCE, Attempt, History, hash_of, read_whole
from featstore.runs import PAGE_BYTES
from featstore.storage.access import exists, whole_file
from featstore.storage.location import Location
from featstore.system import read_at, write_at

_ENTRY = struct.Struct("<QII")  # an id's hash, and the low bits of its source and of the attempt
_WRITTEN = 2  # in place of an attempt's bits, which are odd
_LOW_BITS = 2**32 - 1
_BUCKET_BYTES = 2**10
_HASH = struct.Struct("<Q")
_MOVING, _MOVED = b"\1", b"\2"  # the log's first byte, once the table is in use


class Registry:
    """The state that a run's workers share. They get it as they are forked or spawned."""

    def __init__(self, history: History, fields_file: Location | None = None) -> None:
        """`fields_file` is where jobs that run side by side agree on the fields."""
        self.history, self.fields_file = history, fields_file
        self._fields, self._fields_owner = history.fields, "the store"
        self._uses_table = False
        try:
            self._files: list[Any] = [tempfile.TemporaryFile(buffering=0) for _ in range(3)]  # noqa: SIM115
            self._table, self._log, self._agreed = (file.fileno() for file in self._files)
            system.append(self._log, bytes(_HASH.size))
        except OSError as error:
            raise _temporary_error(error) from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": [system.hand_over(file.fileno()) for file in self._files]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, _files=[system.OwnedFile(receive()) for receive in state["_files"]]
        )
        self._table, self._log, self._agreed = (file.fileno() for file in self._files)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def check_fields(self, id: str, fields: Fields) -> Fields:
        """Checks an item's fields, and returns them in the store's order. The first sets them."""
        if self._fields is None:
            self._fields = self._agree_on(fields)
        if fields != self._fields and (
            problem := difference(fields, self._fields, self._fields_owner)
        ):
            raise UsageError(
                f"{quoted(id)} {problem}. Everything in a store has the same fields: write it to "
                "another, and use featstore.join to read them together."
            )
        return self._fields

    def fields_of_results(self) -> Fields | None:
        """Returns the fields of the results so far: None before the first, () after an `Output`."""
        with self._locked():
            if self.history.has_outputs or read_at(self._log, 0, 1) in (_MOVING, _MOVED):
                return ()
            return self._fields or self._agreed_fields()

    def log_own(self, id_hashes: Iterable[int]) -> bool:
        """Logs the ids of sources that give only their own. Returns False if each needs `take`."""
        if self._uses_table or self.history.has_outputs:
            return False
        try:
            # The state is read after the write, so either the worker that moves the log finds these
            # ids in it, or this worker learns of the move.
            system.append(self._log, b"".join(map(_HASH.pack, id_hashes)))
            return read_at(self._log, 0, 1) not in (_MOVING, _MOVED)
        except OSError as error:
            raise _temporary_error(error) from None

    def take(self, id: str, attempt: Attempt) -> bool:
        """Claims the id for the attempt's source. Returns False if that has stored it already."""
        id_hash = hash_of(id)
        stored_by = self.history.source_of(id, id_hash, id_hash == attempt.source)
        if stored_by not in (None, UNKNOWN_SOURCE, attempt.source):
            raise taken_error(id)
        source, tag = attempt.source & _LOW_BITS, attempt.tag & _LOW_BITS | 1
        with self._locked():
            self._use_table()
            offset, entry = self._find(id_hash)
            if entry and entry[1] != source:
                raise taken_error(id)
            if entry and entry[2] == tag:
                raise DuplicateIdError(f"it gives the id {quoted(id)} twice.")
            write_at(self._table, offset, _ENTRY.pack(id_hash, source, tag))
        return stored_by is None and not (entry and entry[2] == _WRITTEN)

    def note_written(self, id_hash: int, source: int) -> None:
        """Records an id that a dead worker wrote, so that the next attempt skips it."""
        with self._locked():
            self._use_table()
            entry = _ENTRY.pack(id_hash, source & _LOW_BITS, _WRITTEN)
            write_at(self._table, self._find(id_hash)[0], entry)

    def _use_table(self) -> None:
        """Moves the log into the table, under the lock.

        If a worker dies meanwhile, the next one starts the move again.
        """
        log = self._log
        if not self._uses_table and read_at(log, 0, 1) != _MOVED:
            write_at(log, 0, _MOVING)
            for start in range(_HASH.size, os.fstat(log).st_size, PAGE_BYTES):
                for (id_hash,) in _HASH.iter_unpack(read_at(log, start, PAGE_BYTES)):
                    offset, entry = self._find(id_hash)
                    if not entry:
                        packed = _ENTRY.pack(id_hash, id_hash & _LOW_BITS, 0)
                        write_at(self._table, offset, packed)
            write_at(log, 0, _MOVED)
        self._uses_table = True

    def _find(self, id_hash: int) -> tuple[int, tuple[int, ...] | None]:
        """Returns the offset for an id's entry, and the entry if it exists.

        A full bucket overflows into the next level of the table, which is four times as large.
        """
        wanted = id_hash.to_bytes(8, "little")
        for bits in count(2, 2):
            start = ((2**bits - 4) // 3 + (id_hash >> (64 - bits))) * _BUCKET_BYTES
            bucket = read_at(self._table, start, _BUCKET_BYTES)
            if (at := bucket.find(wanted)) % _ENTRY.size == 0:
                return start + at, _ENTRY.unpack_from(bucket, at)
            used = -(-len(bucket.rstrip(b"\0")) // _ENTRY.size) * _ENTRY.size
            if used < _BUCKET_BYTES:
                break
        return start + used, None

    def _agree_on(self, fields: Fields) -> Fields:
        packed = pack_fields(fields)
        if file := self.fields_file:
            if not exists(file):
                with suppress(ExistsError), whole_file(file, replace=False) as new:
                    new.write(packed)
            packed = read_whole(file)
            self._fields_owner = f"the store (by {file})"
        with self._locked():
            if agreed := self._agreed_fields():
                return agreed
            write_at(self._agreed, 0, packed)
        return parse_fields(packed) or PLAIN_FIELDS

    def _agreed_fields(self) -> Fields | None:
        packed = read_at(self._agreed, 0, os.fstat(self._agreed).st_size)
        return (parse_fields(packed) or PLAIN_FIELDS) if packed else None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            system.lock_process(self._table)
            try:
                yield
            finally:
                system.unlock_process(self._table)
        except OSError as error:
            raise _temporary_error(error) from None


def _temporary_error(error: OSError) -> OSError:
    return storage_error(tempfile.gettempdir(), "use a temporary file", error)


def taken_error(id: str) -> DuplicateIdError:
    return DuplicateIdError(f"another source gives the id {quoted(id)} too.")
