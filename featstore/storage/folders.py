"""Whole files and folders, local or remote."""

import os
from collections.abc import Iterator
from typing import Any

from featstore.errors import storage_error
from featstore.storage.location import Location
from featstore.storage.posix import sync_folder


def walk(folder: Location, suffixes: str | tuple[str, ...] = "") -> Iterator[str]:
    """The relative names of the files under a folder. Links are followed; hidden names are not."""
    if folder.is_remote:
        yield from (name for name in _remote().list_files(folder) if is_visible(name, suffixes))
        return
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


def is_visible(name: str, suffixes: str | tuple[str, ...] = "") -> bool:
    return name.lower().endswith(suffixes) and "/." not in f"/{name}"


def exists(location: Location) -> bool:
    return (
        bool(_remote().exists(location)) if location.is_remote else os.path.lexists(location.path)
    )


def is_folder(location: Location) -> bool:
    return (
        bool(_remote().is_folder(location)) if location.is_remote else os.path.isdir(location.path)
    )


def check_writable(location: Location) -> None:
    if location.is_remote:
        _remote().check_writable(location)


def matches(pattern: Location) -> list[Location]:
    """What a glob pattern matches, in order. A path that exists, or matches nothing, is itself."""
    if pattern.is_http or pattern.version_id is not None or not set("*?[") & set(pattern.name):
        return [pattern]
    if pattern.is_remote:
        return _remote().glob(pattern) or [pattern]
    import glob

    found = [] if os.path.lexists(pattern.path) else glob.glob(pattern.name, recursive=True)
    return list(map(Location, sorted(found))) or [pattern]


def move_file(source: Location, target: Location) -> None:
    """A local source may go to a remote target. The target appears whole, or not at all."""
    try:
        if source.is_remote:
            _remote().move(source, target)
        elif target.is_remote:
            _remote().upload(source.path, target, exclusive=True)
            os.unlink(source.path)
        else:
            os.replace(source.path, target.path)
            sync_folder(target.parent.path)
    except OSError as error:
        raise storage_error(str(target), "move a file to it", error) from None


def remove_folder(folder: Location) -> None:
    if folder.is_remote:
        for name in _remote().list_files(folder):
            _remote().remove(folder.join(name))
    else:
        import shutil

        shutil.rmtree(folder.path, ignore_errors=True)


def _remote() -> Any:
    from featstore.storage.remote import objects

    return objects
