"""Finds a conversion's source files, among which there may be stores."""

from collections.abc import Iterable, Iterator

from featstore.sources.context import OTHER, SourceFile
from featstore.sources.discovery import (
    examine_folder,
    examine_sources,
    refuse_overlap,
    unreadable_file,
)
from featstore.storage.access import may_list, walk
from featstore.storage.location import Location
from featstore.store.losses import find_losses, refuse_losses
from featstore.store.members import Scope, archives_in, is_store


def find_files(sources: Iterable[Location], dest: Location | None) -> list[SourceFile]:
    """Returns the files that some paths, URLs or globs name. `dest` must lie outside them."""
    return examine_sources(sources, lambda at: _files_in(at, dest) if is_store(at) else None)


def _files_in(folder: Location, dest: Location | None) -> Iterator[SourceFile]:
    """Yields a folder's files and, if it is a store, a failure for each archive that it lost."""
    refuse_overlap(folder, dest)
    if not may_list(folder):
        yield from examine_folder(folder, archives_in(folder))
        return
    yield from examine_folder(folder, walk(folder))
    losses = find_losses(Scope(folder))
    refuse_losses(loss for loss in losses if not loss.is_damage)  # These are only warnings.
    for loss in losses:
        if loss.is_damage:
            file = unreadable_file(loss.place, loss.name or folder.basename, loss.message)
            yield file if loss.name and loss.root.key == folder.key else file._replace(kind=OTHER)
