"""Notices that a file has changed since a job first looked at it."""

from contextlib import closing
from typing import NamedTuple

from featstore.errors import CorruptError, MissingFileError
from featstore.storage.location import Location
from featstore.storage.source import Source, open_source


class ChangedError(CorruptError):
    """What was read may belong to two versions of a file, so none of it can be kept."""


class FileVersion(NamedTuple):
    """A file as it was. It pickles, and means the same on every machine that has the file."""

    location: Location
    size: int
    stamp: str

    @classmethod
    def of(cls, source: Source) -> "FileVersion":
        return cls(source.location, source.size, source.stamp)

    @classmethod
    def now(cls, location: Location) -> "FileVersion":
        with closing(open_source(location)) as source:
            return cls.of(source)

    def check(self) -> None:
        """Call it after reading, and before keeping what was read."""
        try:
            event = "changed" if FileVersion.now(self.location)[1:] != self[1:] else None
        except MissingFileError:
            event = "was deleted"
        if event:
            raise ChangedError(
                f"{self.location}: the file {event} while it was being read. Wait until nothing "
                "writes to it, then try again."
            )
