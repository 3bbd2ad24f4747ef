"""Beside each archive of `Output`s: which source gave each id, and which sources were finished.

A journal never vouches for an array. It is compared with what the store holds, so one that is cut
short, damaged or lost only makes a rerun compute more. The archive's name tells that it has one.
"""

import os
import struct
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from featstore.errors import MissingFileError, storage_error
from featstore.format.blocks import hash_id
from featstore.format.layout import Array
from featstore.storage.access import open_source, whole_file
from featstore.storage.durability import make_folder
from featstore.storage.location import Location
from featstore.storage.posix import sync_file, write_at

JOURNALED_SUFFIX = "-outputs.lca"
_FOLDER = ".sources"
_ENTRY = struct.Struct("<4Q")
_ENTRY_DTYPE = np.dtype([(name, "<u8") for name in ("source", "attempt", "value", "check")])
_GAVE, _FINISHED = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F  # An entry's four words XOR to its kind.


def hash_of(id: str) -> int:
    return hash_id(id.encode())


class Attempt(NamedTuple):
    """One call of the function for one source."""

    source: int  # the hash of its id
    tag: int

    @classmethod
    def at(cls, source_id: str) -> "Attempt":
        return cls(hash_of(source_id), int.from_bytes(os.urandom(8), "little"))


class JournalEntries(NamedTuple):
    gave: Array  # `value` is the hash of an id
    finished: Array  # `value` is the number of ids that the attempt gave

    def sources_by_id(self) -> dict[int, int]:
        return dict(zip(self.gave["value"].tolist(), self.gave["source"].tolist(), strict=True))


def has_journal(archive_name: str) -> bool:
    return archive_name.endswith(JOURNALED_SUFFIX)


def journal_of(archive: Location) -> Location:
    return archive.parent.join(_FOLDER).join(archive.basename.removesuffix(JOURNALED_SUFFIX))


def read_journal(archive: Location) -> JournalEntries:
    data = b""
    with suppress(MissingFileError), closing(open_source(journal_of(archive))) as source:
        data = source.read(0, source.size)
    rows = np.frombuffer(data, _ENTRY_DTYPE, len(data) // _ENTRY.size)
    kinds = rows["source"] ^ rows["attempt"] ^ rows["value"] ^ rows["check"]
    return JournalEntries(rows[kinds == np.uint64(_GAVE)], rows[kinds == np.uint64(_FINISHED)])


def copy_journal(archive: Location, target: Location) -> None:
    """For an archive that is about to move. It replaces one that a deleted archive left."""
    with (
        closing(open_source(journal_of(archive))) as source,
        whole_file(journal_of(target)) as file,
    ):
        file.write(source.read(0, source.size))


class Journal:
    """Nothing is buffered, so a kill loses no entry."""

    def __init__(self, archive: Location) -> None:
        self._location, self._size = journal_of(archive), 0
        try:
            make_folder(self._location.parent.path)
            with suppress(FileNotFoundError):  # A deleted archive's, which a snapshot may share.
                os.unlink(self._location.path)
            self._file = open(self._location.path, "xb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise storage_error(str(self._location), "open it for writing", error) from None

    def note_id(self, attempt: Attempt, id: str) -> None:
        """Before the array is written, so that none is ever without its source."""
        self._append(attempt, hash_of(id), _GAVE)

    def note_end(self, attempt: Attempt, ids: int) -> None:
        self._append(attempt, ids, _FINISHED)

    def sync(self) -> None:
        try:
            sync_file(self._file.fileno())
        except OSError as error:
            raise storage_error(str(self._location), "sync it", error) from None

    def close(self) -> None:
        self._file.close()

    def _append(self, attempt: Attempt, value: int, kind: int) -> None:
        entry = _ENTRY.pack(*attempt, value, attempt.source ^ attempt.tag ^ value ^ kind)
        try:
            self._size = write_at(self._file.fileno(), self._size, entry)
        except OSError as error:
            raise storage_error(str(self._location), "write to it", error) from None
