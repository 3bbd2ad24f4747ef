"""Finds the files that a conversion's arguments name, and tells what each is by its content."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from featstore.errors import FeatstoreError, UsageError, WrongKindError
from featstore.legacy.choices import Choices
from featstore.legacy.items import Item, LeftOut
from featstore.legacy.signatures import is_hdf5
from featstore.storage.folders import is_folder, matches, walk
from featstore.storage.location import Location
from featstore.storage.source import Source, open_source


class SourceFile(NamedTuple):
    location: Location
    name: str  # within the folder that was named, or its own name
    kind: str
    size: int
    stamp: str  # changes when the file does
    is_named: bool  # rather than found in a folder

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]


def find_files(sources: Sequence[Location], dest: Location | None) -> list[SourceFile]:
    files = []
    for location in (match for source in sources for match in matches(source)):
        if is_folder(location):
            _refuse_overlap(location, dest)
            files += [_examine(location.join(name), name, False) for name in sorted(walk(location))]
        else:
            files.append(_examine(location, location.basename, True))
    return files


def fingerprint(files: Iterable[SourceFile]) -> str:
    """It holds no path, so sources and store may move."""
    digest = hashlib.sha256()
    for file in sorted((file.name, file.size, file.stamp) for file in files):
        digest.update(ascii(file).encode())
    return digest.hexdigest()[:32]


def list_items(files: Sequence[SourceFile], choices: Choices) -> Iterator[Item | LeftOut]:
    """A file that cannot be listed to its end costs only what is left of it."""
    for file in files:
        try:
            yield from _items_of(file, choices)
        except UsageError:
            raise
        except FeatstoreError as error:
            yield LeftOut(str(file.location), str(error), is_failure=True)


def _items_of(file: SourceFile, choices: Choices) -> Iterator[Item | LeftOut]:
    if file.kind == "hdf5":
        from featstore.legacy.hdf5_items import hdf5_items

        yield from hdf5_items(file.location, file.stem, choices)
    else:
        yield LeftOut(str(file.location), "a file of no kind that holds arrays")


def _examine(location: Location, name: str, is_named: bool) -> SourceFile:
    with closing(open_source(location)) as source:
        kind = _kind_of(source)
    if is_named and kind == "other":
        raise WrongKindError(f"{location}: this is not an HDF5 file.")
    return SourceFile(location, name, kind, source.size, source.stamp, is_named)


def _kind_of(source: Source) -> str:
    return "hdf5" if is_hdf5(source) else "other"


def _refuse_overlap(folder: Location, dest: Location | None) -> None:
    if dest is None:
        return
    inner, outer = (at.path if at.is_remote else os.path.realpath(at.path) for at in (dest, folder))
    if f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/"):
        raise UsageError(f"{dest} is inside the source {folder}. Choose a destination outside it.")
