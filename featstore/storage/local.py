"""The backend for paths: local disks, and whatever is mounted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO

from featstore.errors import FeatstoreError, MissingFileError, detached, storage_error
from featstore.storage.backend import FileStatus, Sink, Suffixes, Wanted
from featstore.storage.files import start_draft
from featstore.storage.location import Location
from featstore.storage.posix import sync_file, sync_folder
from featstore.storage.sink import LocalSink
from featstore.storage.source import Cursor, LocalSource, Source


class LocalBackend:
    is_local = can_list = can_lock = can_append = is_shared = True
    has_paths = has_descriptors = has_cheap_requests = True
    retries = False
    requests_at_once = 1
    read_ahead = 2**12  # The system reads ahead by itself.
    search_bytes = 2**26

    def open(self, location: Location) -> Source:
        return LocalSource(location)

    def refer(self, location: Location, start: bytes = b"") -> Source:
        return LocalSource(location)

    def read_each(self, wanted: Wanted) -> list[list[bytes] | FeatstoreError]:
        replies: list[list[bytes] | FeatstoreError] = []
        for source, parts in wanted:
            try:
                replies.append([source.read(*part) for part in parts])
            except FeatstoreError as error:
                replies.append(detached(error))
        return replies

    def download(self, location: Location, file: IO[bytes], limit: int | None = None) -> bool:
        import shutil

        with closing(LocalSource(location)) as source:
            if limit is not None and source.size > limit:
                return False
            file.truncate(file.seek(0))
            shutil.copyfileobj(Cursor(source), file)
        file.flush()
        return True

    def statuses(self, locations: Sequence[Location]) -> list[FileStatus]:
        return list(map(_status, locations))

    def exists(self, location: Location) -> bool:
        return os.path.lexists(location.path)

    def is_folder(self, location: Location) -> bool:
        return os.path.isdir(location.path)

    def may_list(self, folder: Location) -> bool:
        return True

    def real_path(self, location: Location) -> str:
        return os.path.realpath(location.path)

    def walk(self, folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
        """Links are followed."""
        pending, seen = [""], set()
        while pending:
            prefix = pending.pop()
            path = os.path.join(folder.path, prefix)
            try:
                status = os.stat(path)
                if (status.st_dev, status.st_ino) in seen:
                    continue
                seen.add((status.st_dev, status.st_ino))
                with os.scandir(path) as scan:
                    entries = [entry for entry in scan if not entry.name.startswith(".")]
            except OSError as error:
                raise storage_error(str(folder.join(prefix)), "list it", error) from None
            for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
                if entry.is_dir():
                    if entry.name != "lost+found":
                        pending.append(f"{prefix}{entry.name}/")
                elif entry.name.lower().endswith(suffixes):
                    yield prefix + entry.name

    def list_files(self, folder: Location, suffixes: Suffixes = "") -> dict[str, FileStatus]:
        while True:
            found = {}
            for name in sorted(self.walk(folder, suffixes)):
                try:
                    found[name] = _status(folder.join(name))
                except MissingFileError:
                    if os.path.lexists(folder.join(name).path):
                        raise  # It is a broken link.
                    break  # It has just been deleted, and the names may lack what took its place.
            else:
                return found

    def glob(self, pattern: Location) -> list[Location]:
        import glob

        found = [] if self.exists(pattern) else glob.glob(pattern.name, recursive=True)
        return list(map(Location, sorted(found)))

    def check_writable(self, location: Location) -> None:
        """Only an attempt can tell."""

    def open_sink(self, location: Location, mode: str) -> Sink:
        return LocalSink(location, mode == "x")

    @contextmanager
    def whole_file(self, location: Location, replace: bool) -> Iterator[IO[bytes]]:
        folder = os.path.dirname(location.path)
        try:
            with start_draft(folder) as draft:
                yield draft.file
                draft.file.flush()
                sync_file(draft.file.fileno())
                draft.publish(location.path, replace)
            sync_folder(folder)
        except OSError as error:
            raise storage_error(str(location), "write it", error) from None

    def move(self, source: Location, target: Location) -> None:
        os.replace(source.path, target.path)
        sync_folder(target.parent.path)

    def remove_folder(self, folder: Location) -> None:
        import shutil

        shutil.rmtree(folder.path, ignore_errors=True)


def _status(location: Location) -> FileStatus:
    try:
        status = os.stat(location.path)
    except OSError as error:
        raise storage_error(str(location), "open it", error) from None
    return FileStatus(status.st_size, str(status.st_mtime_ns), status.st_mtime_ns)
