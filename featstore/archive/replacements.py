"""Notes that featstore itself replaced or dropped an archive, which is therefore no loss.

A note is a small file whose name depends on the store index, so it expires with that index. It is
not hidden, so that whatever copies the index copies the note too.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import blake2b
from typing import Literal, NamedTuple

from featstore.errors import AccessError, MissingFileError, StorageError
from featstore.storage.access import backend_of, exists, open_source, remove_file, walk, whole_file
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, store_lock

Event = Literal["replaced", "dropped"]
_NAME = re.compile(re.escape(INDEX_NAME) + r"\.[0-9a-f]{32}\.(replaced|dropped)")
_INDEX_HEADER_SIZE = 64
_END = struct.Struct("<QI")


class Note(NamedTuple):
    """The size of the new archive and the checksum of its last index block, once it is closed."""

    size: int = 0
    checksum: int | None = None


def index_header(root: Location) -> bytes:
    """Returns the header of a store's index, which identifies it, or b"" if there is none."""
    with suppress(MissingFileError), closing(open_source(root.join(INDEX_NAME))) as source:
        return source.read(0, _INDEX_HEADER_SIZE)
    return b""


def write_note(root: Location, name: str, event: Event, note: Note | None = None) -> None:
    """Writes a note. The caller must hold the store's lock."""
    with whole_file(_note(root, index_header(root), name, event)) as file:
        if note and note.checksum is not None:
            file.write(_END.pack(*note))


def read_note(root: Location, header: bytes, name: str, event: Event) -> Note | None:
    with (
        suppress(MissingFileError, AccessError),  # Some servers answer 403 for a missing file.
        closing(open_source(_note(root, header, name, event))) as source,
    ):
        return Note(*_END.unpack(source.read(0, _END.size))) if source.size == _END.size else Note()
    return None


def is_note(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def clear_notes(root: Location) -> None:
    for name in list(filter(is_note, walk(root, (".replaced", ".dropped")))):
        remove_file(root.join(name))


@contextmanager
def noting(
    archive: Location, event: Event, inside: Location | None = None, note: Note | None = None
) -> Iterator[None]:
    """Writes a note in each indexed folder above the archive, or above the store `inside`.

    Those folders stay locked until the `with` block, which changes the archive, has ended.
    """
    with ExitStack() as locks:
        for root, name in _folders_above(archive):
            if inside and len(root.path) >= len(_normal(inside).path):
                continue
            # The folder may belong to someone else. Without the note, the worst result is that a
            # loss is reported there.
            with suppress(StorageError):
                if exists(root.join(INDEX_NAME)):
                    locks.enter_context(store_lock(root))
                    write_note(root, name, event, note)
        yield


def _folders_above(archive: Location) -> Iterator[tuple[Location, str]]:
    """Yields each folder that has the archive as a member, with its name there."""
    child, name = _normal(archive), ""
    while child.basename and not child.basename.startswith("."):
        if not backend_of(child).is_local and "/" not in child.name.partition("://")[2].strip("/"):
            return  # This is the bucket.
        child, name = child.parent, f"{child.basename}/{name}".rstrip("/")
        yield child, name


def _normal(location: Location) -> Location:
    return Location(os.path.abspath(location.path)) if backend_of(location).is_local else location


def _note(root: Location, header: bytes, name: str, event: Event) -> Location:
    hashed = blake2b(header + name.encode(errors="surrogateescape"), digest_size=16).hexdigest()
    return root.join(f"{INDEX_NAME}.{hashed}.{event}")
