"""Finds the files that manifests and `.scp` files name."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache

from featstore import system
from featstore.archive.moves import compacted_error, was_compacted
from featstore.errors import CorruptError, MissingFileError, UnsupportedError
from featstore.format.blocks import hash_id
from featstore.sources.files import pointer_cause
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location, Options, is_relative

_MAX_STAMPS = 20_000  # They are kept in the store's settings.


class References:
    """Finds the files that lists name, and records their versions for a rerun to compare.

    Relative paths resolve against the working directory, as in Kaldi and Lhotse.
    """

    def __init__(self, prefixes: Mapping[str, str] | None = None, options: Options = None) -> None:
        self._version_tags: dict[str, str] = {}  # of each file that holds many arrays
        self._singles = self._checksum = 0  # the count and checksum of those that hold one
        self.size = 0  # of those files
        try:
            paths = [tuple(map(os.fsdecode, pair)) for pair in (prefixes or {}).items()]
        except (TypeError, AttributeError):
            raise UnsupportedError("map_prefix is a dict from old folders to new ones.") from None
        self._prefixes = sorted(paths, key=lambda pair: -len(pair[0]))
        self.locate = lru_cache(4096)(lambda path: Location(self.mapped(path), options))
        self._found: dict[str, FileVersion] = {}
        self._look = lru_cache(4096)(self._first_look)

    @property
    def versions(self) -> list[FileVersion]:
        """The first versions seen of the files that hold many arrays."""
        return list(self._found.values())

    @property
    def version_tags(self) -> dict[str, str]:
        """The versions that a store records of these files, by name.

        The files that hold one array share an entry. Their count is part of its name, so that a
        rerun may find more of them.
        """
        name = f"one of {self._singles} files that are listed"
        singles = {name: f"{self._checksum % 2**64:016x}"} if self._singles else {}
        return self._version_tags | singles

    def note(self, location: Location) -> FileVersion | None:
        """Records a file that holds one array. Returns its version, or None if it is remote.

        Raises `OSError` if it is local and missing.
        """
        if not location.is_local:
            return None
        status = os.stat(location.path)
        self.size, self._singles = self.size + status.st_size, self._singles + 1
        stamp = location.basename, status.st_size, status.st_mtime_ns
        self._checksum += hash_id(ascii(stamp).encode())
        return FileVersion.of_status(location, status)

    def mapped(self, path: str) -> str:
        """Returns the path after applying `--map-prefix`."""
        for old, new in self._prefixes:
            stem, slashed = system.with_slashes(old).rstrip("/"), system.with_slashes(path)
            if old in ("", ".") and is_relative(path):
                return system.with_slashes(os.path.join(new, path))
            if old and f"{slashed}/".startswith(f"{stem}/"):
                return system.with_slashes(new).rstrip("/") + slashed[len(stem) :]
        return path

    def archive(self, path: str) -> FileVersion:
        """Records a file that holds many arrays, and returns its version. The file must exist."""
        return self._found.get(path) or self._look(path)

    def linked(self, path: str) -> FileVersion:
        """Like `archive`, for a path that HDF5 follows by itself, so that no prefix is mapped."""
        version = self._found.get(path) or FileVersion.now(Location(path))
        self.remember(version.location.path, version)
        return version

    def remember(self, path: str, version: FileVersion) -> None:
        """Adds a file to those that a rerun compares."""
        if path not in self._found and len(self._found) < _MAX_STAMPS:
            self._found[path] = version
            self.size += version.size
            checksum = hashlib.sha256(os.fsencode(str(Location(path)))).hexdigest()[:12]
            name = f"{version.location.basename} {checksum}"
            self._version_tags[name] = f"{version.size} {version.version_tag}"

    def _first_look(self, path: str) -> FileVersion:
        location = self.locate(path)
        try:
            with closing(open_source(location)) as source:
                version, pointer = FileVersion.of(source), pointer_cause(source)
        except MissingFileError:
            raise missing(location) from None
        if pointer:
            raise CorruptError(pointer)
        self.remember(path, version)
        return version


def missing(location: Location) -> MissingFileError:
    if was_compacted(location):
        return compacted_error(location)
    return MissingFileError(
        f"{location}: there is no such file. If the features have moved, or the path is relative "
        f"to another folder, add --map-prefix {location.parent}=NEW_FOLDER."
    )
