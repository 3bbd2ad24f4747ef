"""An archive that grows in a temporary file, and is uploaded when it is committed."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress

from featstore.errors import StorageError, storage_error
from featstore.storage.drafts import Draft, temporary_draft
from featstore.storage.location import Location
from featstore.storage.posix import write_at


class UploadSink:
    """The file is a draft, so a writer that is killed leaves nothing behind."""

    has_moved = False

    def __init__(self, target: Location, upload: Callable[[str], None]) -> None:
        """`upload` takes the file's path."""
        self._target, self._upload = target, upload
        self.spool_folder: str | None = None
        try:
            self._draft = temporary_draft()
        except OSError as error:
            raise self._error(error) from None
        self.location = Location(self._draft.path)
        self._discard = weakref.finalize(self, _discard, self._draft, os.getpid())

    def write(self, offset: int, parts: Iterable[bytes]) -> None:
        fd = self._draft.file.fileno()
        try:
            if os.fstat(fd).st_size != offset:
                os.ftruncate(fd, offset)
            for part in parts:
                offset = write_at(fd, offset, part)
        except OSError as error:
            raise self._error(error) from None

    def sync(self) -> None:
        """Nothing is safe before the upload, and the draft need not outlast a power cut."""

    def commit(self) -> None:
        try:
            self._upload(self._draft.path)
        except StorageError as error:
            kept = os.path.join(tempfile.gettempdir(), f"featstore-{os.urandom(8).hex()}.lca")
            try:
                self._draft.publish(kept, replace=False)
            except OSError as second:
                fate = f"Nor could the archive be kept as {kept}: {second.strerror}."
            else:
                self._discard.detach()
                self._draft.close()
                fate = f"The archive is kept as {kept}."
            raise type(error)(f"{error} {fate}") from None

    def close(self) -> None:
        self._discard()

    def _error(self, cause: OSError) -> StorageError:
        return storage_error(str(self._target), "write its copy in the temporary folder", cause)


def _discard(draft: Draft, owner: int) -> None:
    if os.getpid() != owner:  # A forked child, at its exit, must leave the file as it is.
        draft.file.close()
        return
    with suppress(OSError):
        draft.file.truncate(0)  # Such a child would hold on to the space.
    draft.close()
