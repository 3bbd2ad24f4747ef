"""Whole files and folders, each through its location's backend."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO

from featstore.errors import storage_error
from featstore.storage.access import backend_of
from featstore.storage.backend import Suffixes
from featstore.storage.location import Location


def walk(folder: Location, suffixes: Suffixes = "") -> Iterator[str]:
    """The relative names of the files under a folder. Links are followed; hidden names are not."""
    return backend_of(folder).walk(folder, suffixes)


def exists(location: Location) -> bool:
    return backend_of(location).exists(location)


def is_folder(location: Location) -> bool:
    return backend_of(location).is_folder(location)


def may_list(folder: Location) -> bool:
    return backend_of(folder).may_list(folder)


def real_path(location: Location) -> str:
    """It may hold secrets."""
    return backend_of(location).real_path(location)


def matches(pattern: Location) -> list[Location]:
    """What a glob pattern matches, in order. A path that exists, or matches nothing, is itself."""
    found = backend_of(pattern).glob(pattern) if set("*?[") & set(pattern.name) else []
    return found or [pattern]


def check_writable(location: Location) -> None:
    backend_of(location).check_writable(location)


def whole_file(location: Location, replace: bool = True) -> AbstractContextManager[IO[bytes]]:
    """A file that becomes `location` when the block ends cleanly, and otherwise never appears."""
    return backend_of(location).whole_file(location, replace)


def move_file(source: Location, target: Location) -> None:
    """A local source may go to any target. The target appears whole, or not at all."""
    try:
        backend_of(target).move(source, target)
    except OSError as error:
        raise storage_error(str(target), "move a file to it", error) from None


def remove_folder(folder: Location) -> None:
    backend_of(folder).remove_folder(folder)
