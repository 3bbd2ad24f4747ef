"""The table of URL schemes, and what is particular to some of them."""

import os
from contextlib import suppress

from fsspec.registry import known_implementations

from featstore.errors import AccessError, ExistsError, FeatstoreError, UsageError
from featstore.extras import load
from featstore.storage.backend import Backend, FileStatus, Suffixes
from featstore.storage.location import Location
from featstore.storage.remote.objects import ObjectStore
from featstore.storage.remote.transport import NotImplementedByServerError
from featstore.storage.remote.web import WebServer


class Bucket(ObjectStore):
    """An upload appears whole by itself, so it needs no draft."""

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        self._call(target, "upload it", "put_file", path, target.path)


class Memory(Bucket):
    is_shared = False


class S3Bucket(ObjectStore):
    """A URL may name one version of an object. That is no folder or pattern, and is read-only."""

    def is_folder(self, location: Location) -> bool:
        is_plain = location.version_id is None and self.may_list(location)
        return is_plain and super().is_folder(location)

    def may_list(self, folder: Location) -> bool:
        return bool(self._call(folder, "list it", "may_list", folder))

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        try:
            return super().list_files(folder, suffixes)
        except AccessError:
            if self.may_list(folder):
                raise
        raise AccessError(
            f"{folder}: cannot list it without the permission s3:ListBucket. A store that has a "
            "featstore.index can be read without that, but a job cannot fill one."
        )

    def glob(self, pattern: Location) -> list[Location]:
        return super().glob(pattern) if pattern.version_id is None else []

    def check_writable(self, location: Location) -> None:
        if location.version_id is not None:
            raise UsageError(
                f"{location}: a version is read-only. Write to a URL without versionId."
            )

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        if exclusive:
            try:
                # S3 itself then refuses to replace an object, also one that came after we looked.
                self._call(target, "upload it", "put_file", path, target.path, mode="create")
                return
            except NotImplementedByServerError:  # That look is then all that we can do.
                pass
            except ExistsError:  # An attempt whose answer was lost may have stored it.
                if self._is_copy(target, path):
                    return
                raise
        self._call(target, "upload it", "put_file", path, target.path)

    def _is_copy(self, target: Location, path: str) -> bool:
        with suppress(FeatstoreError), open(path, "rb") as file:
            source, step = self.open(target), self.read_ahead
            return source.size == os.path.getsize(path) and all(
                source.read(at, step) == file.read(step) for at in range(0, source.size, step)
            )
        return False

    def _rename(self, source: Location, target: Location) -> None:
        self._call(target, "move a file to it", "cp_file", source.path, target.path)
        self._remove(source)


_BACKENDS: dict[str, Backend] = {
    **dict.fromkeys(("http", "https"), WebServer()),
    **dict.fromkeys(("s3", "s3a"), S3Bucket()),
    **dict.fromkeys(("gs", "gcs", "abfs", "az"), Bucket()),
    "memory": Memory(),
}

_HTTP_LIBRARIES = ("aiohttp", "encodings.idna", "fsspec.implementations.http")
_LIBRARIES = {
    **dict.fromkeys(("http", "https"), _HTTP_LIBRARIES),
    **dict.fromkeys(("s3", "s3a"), (*_HTTP_LIBRARIES, "s3fs")),
}


def backend_for(scheme: str) -> Backend:
    """Returns a scheme's backend, after importing the libraries that its requests will need."""
    for module in _LIBRARIES.get(scheme, ()):
        with suppress(ImportError):  # The first request says what to install.
            load(module)
    if scheme not in _LIBRARIES:
        for protocol in scheme.split("::"):
            known = known_implementations.get(protocol, {}).get("class", "fsspec.")
            with suppress(ImportError):
                load(known.rpartition(".")[0])
    return _BACKENDS.get(scheme) or ObjectStore()
