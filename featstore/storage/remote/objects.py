"""Whole remote files: listing, downloading, uploading and moving them."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from featstore.errors import ExistsError, FeatstoreError, MissingFileError, UsageError
from featstore.storage.location import Location
from featstore.storage.remote.client import client
from featstore.storage.remote.other import version_in
from featstore.storage.remote.ranges import open_sources
from featstore.storage.remote.transport import TooLongError, describe_error

_ATOMIC_PUTS = ("s3", "s3a", "gs", "gcs", "abfs", "az", "memory")


def list_files(folder: Location) -> dict[str, tuple[int, str]]:
    """The size and version of every file under a folder, by relative name."""
    with suppress(MissingFileError):
        found = _call(folder, "list it", "find", folder.inner.rstrip("/"), detail=True)
        prefix = _inner(folder).strip("/") + "/"
        named = {path.lstrip("/"): details for path, details in found.items()}
        return {
            path[len(prefix) :]: (details["size"], version_in(details))
            for path, details in named.items()
            if path.startswith(prefix) and not path.endswith("/")
        }
    return {}


def glob(pattern: Location) -> list[Location]:
    head, _, tail = pattern.path.partition(_inner(pattern).lstrip("/"))
    found = _call(pattern, "list it", "glob", pattern.inner)
    return [Location(head + path.lstrip("/") + tail, pattern.options) for path in sorted(found)]


def is_folder(location: Location) -> bool:
    if location.is_http or location.version_id is not None:
        return False
    return bool(_call(location, "list it", "isdir", location.inner))


def exists(location: Location) -> bool:
    try:
        return bool(open_sources([location]))
    except MissingFileError:
        return False


def download(location: Location, file: IO[bytes], limit: int | None = None) -> bool:
    """With one plain request, which any server answers. False if it has over `limit` bytes."""

    def write(data: bytes) -> None:
        if limit is not None and file.tell() + len(data) > limit:
            raise TooLongError
        file.write(data)

    def start() -> Callable[[bytes], object]:
        file.truncate(file.seek(0))
        return write

    try:
        client().run(client().get(location, None, start))
    except TooLongError:
        return False
    file.flush()
    return True


def check_writable(location: Location) -> None:
    if location.is_http:
        raise UsageError(f"{location}: HTTP is read-only. Write to a folder or a bucket.")
    if location.version_id is not None:
        raise UsageError(f"{location}: a version is read-only. Write to a URL without versionId.")


def upload(path: str, target: Location, exclusive: bool = False) -> None:
    """The target appears whole or not at all, and a failure leaves an older one as it was."""
    check_writable(target)
    scheme = target.path.partition("://")[0]
    if exclusive and exists(target):
        raise ExistsError(f"{target}: another writer has made this file meanwhile.")
    if scheme in _ATOMIC_PUTS:
        # S3 itself then refuses to replace an object, which closes the race with the check above.
        options = {"mode": "create"} if exclusive and scheme.startswith("s3") else {}
        _call(target, "upload it", "put_file", path, target.path, **options)
        return
    draft = target.parent.join(f".{os.urandom(8).hex()}.draft")
    try:
        _call(target, "upload it", "makedirs", target.parent.path, exist_ok=True)
        _call(target, "upload it", "put_file", path, draft.path)
        move(draft, target)
    except BaseException:
        with suppress(FeatstoreError):
            remove(draft)
        raise


def move(source: Location, target: Location) -> None:
    if source.path.startswith("s3"):
        _call(target, "move a file to it", "cp_file", source.path, target.path)
        remove(source)
    else:
        _call(target, "move a file to it", "mv", source.path, target.path)


def remove(location: Location) -> None:
    _call(location, "delete it", "rm_file", location.path)


def _inner(location: Location) -> str:
    """The path as its file system spells it."""
    from fsspec.core import strip_protocol

    return str(strip_protocol(location.inner))


def _call(location: Location, action: str, method: str, *arguments: Any, **options: Any) -> Any:
    async def call() -> Any:
        return await client().transport(location).call(method, *arguments, **options)

    if location.is_http:
        raise MissingFileError(f"{location}: a web server cannot list folders.")
    try:
        return client().run(call())
    except Exception as error:
        raise describe_error(location, action, error) from None
