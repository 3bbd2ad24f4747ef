"""The local copy of a remote store's index, which all processes of a user share."""

import hashlib
import os
from contextlib import suppress

from featstore.errors import MissingFileError
from featstore.storage.access import backend_of
from featstore.storage.durability import Draft, sweep, temporary_draft
from featstore.storage.location import Location
from featstore.store.index.format import HEADER_SIZE, StaleIndexError
from featstore.store.index.opening import open_index, try_index
from featstore.store.index.reader import StoreIndex


def copy_of(location: Location, is_suspect: bool = False) -> StoreIndex | None:
    """One request if the copy is current, and otherwise two. None if there is no sound index."""
    try:
        header = backend_of(location).refer(location).read(0, HEADER_SIZE)
    except MissingFileError:
        return None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "featstore")
    path = os.path.join(folder, hashlib.sha256(location.name.encode()).hexdigest()[:32] + ".index")
    index = None if is_suspect else try_index(path)
    if index and index.header == header:
        return index
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        sweep(folder)
        draft = Draft(folder, 0o600)
    except OSError:  # With no cache folder, workers still share it through their parent.
        draft = temporary_draft()
    with draft, suppress(StaleIndexError):
        backend_of(location).download(location, draft.file)
        index = open_index(os.dup(draft.file.fileno()))
        index.check_all()
        with suppress(OSError):
            draft.publish(path)
        return index
    return None
