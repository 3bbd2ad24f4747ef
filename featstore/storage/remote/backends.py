"""The backend for URLs: web servers, which can only be read, and object stores."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from fsspec.core import strip_protocol
from fsspec.registry import known_implementations

from featstore.errors import (
    AccessError,
    ExistsError,
    FeatstoreError,
    MissingFileError,
    StorageError,
    UsageError,
    storage_error,
)
from featstore.format.blocks import hash_id
from featstore.lazy import load
from featstore.storage.durability import Draft, temporary_draft
from featstore.storage.local import FileStatus, Suffixes
from featstore.storage.location import Location
from featstore.storage.remote.client import RemoteSource, client, open_sources
from featstore.storage.remote.transport import (
    MAX_REQUESTS,
    NotImplementedByServerError,
    TooLongError,
    describe_error,
    version_in,
)
from featstore.storage.source import UNKNOWN_SIZE, Source
from featstore.system import unlink, write_at

_DOWNLOADS = 4
_HTTP_MODULES = "aiohttp", "encodings.idna", "fsspec.implementations.http"
_MODULES = {  # that the requests of each scheme import. fsspec's registry names those of others.
    **dict.fromkeys(("http", "https"), _HTTP_MODULES),
    **dict.fromkeys(("s3", "s3a"), (*_HTTP_MODULES, "s3fs")),
    "hf": (*_HTTP_MODULES, "huggingface_hub.hf_file_system"),
}
_WITH_ATOMIC_UPLOADS = "s3", "s3a", "gs", "gcs", "abfs", "az", "memory"


def backend_for(scheme: str) -> "Server":
    """Returns a scheme's backend, after importing the libraries that its requests will need."""
    classes = (known_implementations.get(part, {}).get("class") for part in scheme.split("::"))
    for module in _MODULES.get(scheme) or [name.rpartition(".")[0] for name in classes if name]:
        with suppress(ImportError):  # The first request says what to install.
            load(module)
    return S3Bucket(scheme) if scheme in ("s3", "s3a") else Server(scheme)


class Server:
    """The operations of `LocalBackend`, for a web server or any fsspec file system."""

    is_local: bool = False
    requests_at_once = MAX_REQUESTS
    read_ahead = search_bytes = 2**22

    def __init__(self, scheme: str) -> None:
        self.can_list: bool = scheme not in ("http", "https")
        self.is_shared: bool = scheme != "memory"

    def open(self, location: Location) -> Source:
        return open_sources([location])[0]

    def refer(self, location: Location, start: bytes = b"") -> Source:
        return RemoteSource(location, start)

    def statuses(self, locations: Sequence[Location]) -> list[FileStatus]:
        """Returns the status of files on any servers."""
        return [_status(source.size, source.version_tag) for source in open_sources(locations)]

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        """Downloads with one plain request, which any server answers."""

        def write(data: bytes) -> None:
            if limit is not None and file.tell() + len(data) > limit:
                raise TooLongError
            file.write(data)

        def start() -> Callable[[bytes], object]:
            file.truncate(file.seek(0))
            return write

        for _ in range(_DOWNLOADS):
            try:
                reply = client().run(client().get(location, None, start))
            except TooLongError:
                return False
            file.flush()
            if reply.size != UNKNOWN_SIZE or self._size_of(location) in (UNKNOWN_SIZE, file.tell()):
                return True
        raise StorageError(
            f"{location}: the download was cut short {_DOWNLOADS} times, last after "
            f"{file.tell():,} bytes. Check the server and the network."
        )

    def may_list(self, folder: Location) -> bool:
        return self.can_list

    def _size_of(self, location: Location) -> int:
        """Asks for a range, whose reply tells the size even if a download did not declare one."""
        with suppress(StorageError):
            return self.open(location).size
        return UNKNOWN_SIZE

    def exists(self, location: Location) -> bool:
        try:
            self.open(location)
        except MissingFileError:
            return False
        return True

    def is_folder(self, location: Location) -> bool:
        is_listable = location.version_id is None and self.may_list(location)
        return is_listable and bool(self._call(location, "list it", "isdir", location.inner))

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        yield from self.list_files(folder, suffixes)

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        if not self.can_list:
            raise MissingFileError(f"{folder}: a web server cannot list folders.")
        return {
            name: _status(details["size"], version_in(details))
            for name, details in self._find(folder).items()
            if name.lower().endswith(suffixes) and "/." not in f"/{name}"
        }

    def glob(self, pattern: Location) -> list[Location]:
        if not self.can_list or pattern.version_id is not None:
            return []
        head, _, tail = pattern.path.partition(_inner(pattern).lstrip("/"))
        found = self._call(pattern, "list it", "glob", pattern.inner)
        return [Location(head + path.lstrip("/") + tail, pattern.options) for path in sorted(found)]

    def check_writable(self, location: Location) -> None:
        if location.is_http:
            raise UsageError(f"{location}: HTTP is read-only. Write to a folder or a bucket.")
        if location.version_id is not None:
            raise UsageError(f"{location}: a version is read-only. Leave out versionId to write.")

    def open_sink(self, location: Location, mode: str) -> "UploadSink":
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
        self.check_writable(location)
        with temporary_draft() as spool:
            yield spool.file
            spool.file.flush()
            self._upload(spool.path, location, exclusive=not replace)

    def move(self, source: Location, target: Location) -> None:
        self.check_writable(target)
        if source.is_local:
            self._upload(source.path, target, exclusive=True)
            unlink(source.path)
        else:
            self._rename(source, target)

    def remove_file(self, file: Location) -> None:
        self.check_writable(file)
        with suppress(MissingFileError):
            self._remove(file)

    def remove_folder(self, folder: Location) -> None:
        self.check_writable(folder)
        for name in self._find(folder):
            self._remove(folder.join(name))

    def _find(self, folder: Location) -> dict[str, dict[str, Any]]:
        """Returns fsspec's details of every file under a folder, by relative name."""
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
        if exclusive and self.exists(target):
            raise ExistsError(f"{target}: another writer has made this file meanwhile.")
        self._put(path, target, exclusive)

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        """Uploads under a temporary name if a failure could otherwise leave half a file."""
        if target.scheme in _WITH_ATOMIC_UPLOADS:
            self._call(target, "upload it", "put_file", path, target.path)
            return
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
    """Returns the path as its file system spells it."""
    return str(strip_protocol(location.inner))


def _status(size: int, version: str) -> FileStatus:
    return FileStatus(size, version, hash_id(version.encode()) >> 1 if version else 0)


class S3Bucket(Server):
    """S3, which has conditional writes, and a separate permission for listing."""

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

    def _put(self, path: str, target: Location, exclusive: bool) -> None:
        if exclusive:
            try:
                # S3 itself then refuses to replace an object, also one that came after we looked.
                self._call(target, "upload it", "put_file", path, target.path, mode="create")
                return
            # The earlier test for the object must then suffice.
            except NotImplementedByServerError:
                pass
            except ExistsError:  # An attempt whose answer was lost may have stored it.
                if self._is_copy(target, path):
                    return
                raise
        super()._put(path, target, exclusive)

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


class UploadSink:
    """An archive that grows in a temporary draft, and is uploaded when it is committed."""

    has_moved = False
    spool_folder: str | None = None

    def __init__(self, target: Location, upload: Callable[[str], None]) -> None:
        """`upload` is called with the draft's path."""
        self._target, self._upload = target, upload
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
        """Does nothing, since the draft need not survive a power cut."""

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
        draft.file.truncate(0)  # Otherwise a forked child would keep the space in use.
    draft.close()
