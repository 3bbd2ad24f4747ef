"""Finds the files that manifests and `.scp` files name."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache

from featstore.errors import MissingFileError
from featstore.format.checksum import hash_id
from featstore.storage.location import Location, Options, is_url
from featstore.storage.source import open_source

_MAX_STAMPS = 20_000  # They are kept in the store's settings.


class References:
    """Relative paths resolve against the working directory, as in Kaldi and Lhotse."""

    def __init__(self, prefixes: Mapping[str, str] | None = None, options: Options = None) -> None:
        self._stamps: dict[str, str] = {}  # of each file that holds many arrays
        self._singles = self._digest = 0  # the count, and one fingerprint, of those that hold one
        self.size = 0  # of those files
        self._prefixes = sorted((prefixes or {}).items(), key=lambda pair: -len(pair[0]))
        self._options = options
        self.locate = lru_cache(4096)(self._locate)
        self._found: dict[str, Location] = {}

    @property
    def stamps(self) -> dict[str, str]:
        """Fingerprints by name. The count is in one name, so that a rerun may find more files."""
        singles = {f"one of {self._singles} files that are listed": f"{self._digest % 2**64:016x}"}
        return self._stamps | (singles if self._singles else {})

    def note(self, location: Location) -> None:
        """For a file that holds one array. Raises `OSError` if it is local and missing."""
        if not location.is_remote:
            status = os.stat(location.path)
            self.size, self._singles = self.size + status.st_size, self._singles + 1
            self._digest += hash_id(
                ascii((location.basename, status.st_size, status.st_mtime_ns)).encode()
            )

    def _locate(self, path: str) -> Location:
        for old, new in self._prefixes:
            stem = old.rstrip("/")
            if old in ("", ".") and not os.path.isabs(path) and not is_url(path):
                return Location(os.path.join(new, path), self._options)
            if old and f"{path}/".startswith(f"{stem}/"):
                return Location(new.rstrip("/") + path[len(stem) :], self._options)
        return Location(path, self._options)

    def archive(self, path: str) -> Location:
        """As `locate`, for a file that must exist, and must not change before a rerun."""
        if path in self._found:
            return self._found[path]
        location = self.locate(path)
        try:
            with closing(open_source(location)) as source:
                stamp = f"{source.size} {source.stamp}"
        except MissingFileError:
            raise missing(location) from None
        if len(self._found) < _MAX_STAMPS:
            self._found[path] = location
            self.size += source.size
            digest = hashlib.sha256(os.fsencode(str(Location(path)))).hexdigest()[:12]
            self._stamps[f"{location.basename} {digest}"] = stamp
        return location


def missing(location: Location) -> MissingFileError:
    return MissingFileError(
        f"{location}: there is no such file. If the features have moved, or the path is relative "
        f"to another folder, add --map-prefix {location.parent}=NEW_FOLDER."
    )
