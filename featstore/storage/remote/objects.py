"""The backend for any fsspec file system: listing, uploading and moving whole objects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from featstore.errors import ExistsError, FeatstoreError, MissingFileError
from featstore.storage.backend import FileStatus, Sink, Suffixes
from featstore.storage.drafts import temporary_draft
from featstore.storage.location import Location
from featstore.storage.remote.client import client
from featstore.storage.remote.server import Server, status_of
from featstore.storage.remote.transport import describe_error, version_in
from featstore.storage.remote.uploads import UploadSink


class ObjectStore(Server):
    """It assumes little of the file system. Those that promise more have subclasses."""

    can_list = True

    def is_folder(self, location: Location) -> bool:
        return bool(self._call(location, "list it", "isdir", location.inner))

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        yield from self.list_files(folder, suffixes)

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        return {
            name: status_of(details["size"], version_in(details))
            for name, details in self._find(folder).items()
            if name.lower().endswith(suffixes) and "/." not in f"/{name}"
        }

    def glob(self, pattern: Location) -> list[Location]:
        head, _, tail = pattern.path.partition(_inner(pattern).lstrip("/"))
        found = self._call(pattern, "list it", "glob", pattern.inner)
        return [Location(head + path.lstrip("/") + tail, pattern.options) for path in sorted(found)]

    def check_writable(self, location: Location) -> None:
        """Only an attempt can tell."""

    def open_sink(self, location: Location, mode: str) -> Sink:
        self.check_writable(location)
        exclusive = mode != "w"
        if exclusive and self.exists(location):
            cause = (
                "mode 'a' would have to rewrite it" if mode == "a" else "only mode 'w' replaces it"
            )
            raise ExistsError(f"{location}: the object exists, and {cause}. Add another archive.")
        return UploadSink(location, partial(self._upload, target=location, exclusive=exclusive))

    @contextmanager
    def whole_file(self, location: Location, replace: bool) -> Iterator[IO[bytes]]:
        with temporary_draft() as spool:
            yield spool.file
            spool.file.flush()
            self._upload(spool.path, location, exclusive=not replace)

    def move(self, source: Location, target: Location) -> None:
        if source.is_remote:
            self._rename(source, target)
        else:
            self._upload(source.path, target, exclusive=True)
            os.unlink(source.path)

    def remove_folder(self, folder: Location) -> None:
        for name in self._find(folder):
            self._remove(folder.join(name))

    def _find(self, folder: Location) -> dict[str, dict[str, Any]]:
        """fsspec's details of every file under a folder, by relative name."""
        with suppress(MissingFileError):
            found = self._call(folder, "list it", "find", folder.inner.rstrip("/"), detail=True)
            prefix = _inner(folder).strip("/") + "/"
            named = {path.lstrip("/"): details for path, details in found.items()}
            return {
                path[len(prefix) :]: details
                for path, details in named.items()
                if path.startswith(prefix) and not path.endswith("/")
            }
        return {}

    def _upload(self, path: str, target: Location, exclusive: bool) -> None:
        self.check_writable(target)
        if exclusive and self.exists(target):
            raise ExistsError(f"{target}: another writer has made this file meanwhile.")
        self._put(path, target, exclusive)

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        """The target appears whole or not at all, and a failure leaves an older one as it was."""
        draft = target.parent.join(f".{os.urandom(8).hex()}.draft")
        try:
            self._call(target, "upload it", "makedirs", target.parent.path, exist_ok=True)
            self._call(target, "upload it", "put_file", path, draft.path)
            self._rename(draft, target)
        except BaseException:
            with suppress(FeatstoreError):
                self._remove(draft)
            raise

    def _rename(self, source: Location, target: Location) -> None:
        self._call(target, "move a file to it", "mv", source.path, target.path)

    def _remove(self, location: Location) -> None:
        self._call(location, "delete it", "rm_file", location.path)

    def _call(self, at: Location, action: str, method: str, *arguments: Any, **options: Any) -> Any:
        async def call() -> Any:
            return await client().transport(at).call(method, *arguments, **options)

        try:
            return client().run(call())
        except Exception as error:
            raise describe_error(at, action, error) from None


def _inner(location: Location) -> str:
    """The path as its file system spells it."""
    from fsspec.core import strip_protocol

    return str(strip_protocol(location.inner))
