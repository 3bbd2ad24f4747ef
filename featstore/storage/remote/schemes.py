"""The table of URL schemes, and what is particular to some of them."""

from featstore.errors import UsageError
from featstore.storage.backend import Backend
from featstore.storage.location import Location
from featstore.storage.remote.objects import ObjectStore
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
        return location.version_id is None and super().is_folder(location)

    def glob(self, pattern: Location) -> list[Location]:
        return super().glob(pattern) if pattern.version_id is None else []

    def check_writable(self, location: Location) -> None:
        if location.version_id is not None:
            raise UsageError(
                f"{location}: a version is read-only. Write to a URL without versionId."
            )

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        # S3 itself then refuses to replace an object, also one that came after we looked.
        options = {"mode": "create"} if exclusive else {}
        self._call(target, "upload it", "put_file", path, target.path, **options)

    def _rename(self, source: Location, target: Location) -> None:
        self._call(target, "move a file to it", "cp_file", source.path, target.path)
        self._remove(source)


_BACKENDS: dict[str, Backend] = {
    **dict.fromkeys(("http", "https"), WebServer()),
    **dict.fromkeys(("s3", "s3a"), S3Bucket()),
    **dict.fromkeys(("gs", "gcs", "abfs", "az"), Bucket()),
    "memory": Memory(),
}


def backend_for(scheme: str) -> Backend:
    return _BACKENDS.get(scheme) or ObjectStore()
