"""Whole files and folders, local or remote."""

import os
from collections.abc import Iterator

from featstore.errors import storage_error
from featstore.storage.files import sync_folder
from featstore.storage.location import Location


def walk(folder: Location, suffixes: str | tuple[str, ...] = "") -> Iterator[str]:
    """The relative names of the files under a folder. Links are followed; hidden names are not."""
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


def exists(location: Location) -> bool:
    return os.path.lexists(location.path)


def is_folder(location: Location) -> bool:
    return os.path.isdir(location.path)


def matches(pattern: Location) -> list[Location]:
    """What a glob pattern matches, in order. A path that exists, or matches nothing, is itself."""
    import glob

    found = [] if os.path.lexists(pattern.path) else glob.glob(pattern.name, recursive=True)
    return list(map(Location, sorted(found))) or [pattern]


def move_file(source: Location, target: Location) -> None:
    try:
        os.replace(source.path, target.path)
        sync_folder(target.parent.path)
    except OSError as error:
        raise storage_error(str(target), "move a file to it", error) from None
