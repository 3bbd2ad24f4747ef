"""Notes that featstore itself replaced or dropped an archive, which is therefore no loss.

A note is an empty file whose name depends on the store index, so it expires with that index.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import blake2b
from typing import Literal

from featstore.errors import AccessError, MissingFileError, StorageError
from featstore.storage.access import backend_of, exists, open_source, remove_folder, whole_file
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, store_lock

Event = Literal["replaced", "dropped"]
_FOLDER = ".replaced"
_INDEX_HEADER_SIZE = 64


def index_header(root: Location) -> bytes:
    """Returns the header of a store's index, which identifies it, or b"" if there is none."""
    with suppress(MissingFileError), closing(open_source(root.join(INDEX_NAME))) as source:
        return source.read(0, _INDEX_HEADER_SIZE)
    return b""


def write_note(root: Location, name: str, event: Event) -> None:
    """Writes a note. The caller must hold the store's lock."""
    with whole_file(_note(root, index_header(root), name, event)):
        pass


def has_note(root: Location, header: bytes, name: str, event: Event) -> bool:
    with suppress(AccessError):  # Some servers answer 403 for a missing file.
        return exists(_note(root, header, name, event))
    return False


def clear_notes(root: Location) -> None:
    remove_folder(root.join(_FOLDER))


@contextmanager
def noting(archive: Location, event: Event, inside: Location | None = None) -> Iterator[None]:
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
                    write_note(root, name, event)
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
    return root.join(_FOLDER).join(f"{hashed}.{event}")
