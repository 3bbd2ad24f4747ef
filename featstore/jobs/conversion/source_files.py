"""Finds the files that a conversion's arguments name, and tells what each is."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from featstore.errors import FeatstoreError, UsageError, WrongKindError
from featstore.sources import foreign
from featstore.sources.items import LeftOut
from featstore.sources.lhotse.shar import shar_name
from featstore.sources.pointers import POINTER, pointer_cause
from featstore.sources.signatures import LISTS, UNCLEAR, guess_kind, source_kind, unclear_cause
from featstore.storage.access import backend_of, open_source, with_block_cache
from featstore.storage.changes import FileVersion
from featstore.storage.folders import matches, may_list, real_path, walk
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, SETTINGS_NAME
from featstore.storage.source import Source
from featstore.store.losses import find_losses, refuse_losses
from featstore.store.members import Scope, archives_in, is_store

PART = "part"  # of what another file stands for
_OUR_SUFFIXES = (".lca", ".h5", ".hdf5", ".npy", ".npz", ".llc", ".ark", ".parquet")
LATER_KINDS = ("arrow", "safetensors", "pt")  # In a folder, they give way to the others.
# Fingerprints hold this text, so it must stay as it is.
_NO_FORMAT = (
    "this is none of the formats that featstore converts (HDF5, Kaldi ark or scp, npy, npz, llc, a "
    "Lhotse manifest or a store), or it is empty or damaged."
)
_NO_FORMAT_NOR_LATER = _NO_FORMAT.replace("llc,", "llc, parquet, Arrow, safetensors, PyTorch,")
_CERTAIN_KINDS = (
    "archive",
    "hdf5",
    "npy",
    "npz",
    "parquet",
    *LATER_KINDS,
)  # Others' signs are short.


class SourceFile(NamedTuple):
    location: Location
    name: str  # within the folder that was named, or its own name
    kind: str
    size: int
    stamp: str  # changes when the file does
    is_named: bool  # rather than found in a folder
    version: FileVersion | None = None  # None if it could not be opened
    refusal: LeftOut | None = None  # why it is not read
    read_error: str | None = None  # what kept us from looking at it
    source: str = ""  # tells the argument that led to it from the others

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]

    @property
    def is_clutter(self) -> bool:
        """Whether no array comes from it, whatever the options."""
        return self.kind == "other" or (self.kind in (*LISTS, POINTER) and not self.is_named)


def find_files(sources: Iterable[Location], dest: Location | None) -> list[SourceFile]:
    files: list[SourceFile] = []
    found = [match for source in sources for match in matches(source)]
    paths = [PurePosixPath(real_path(at) if backend_of(at).has_paths else str(at)) for at in found]
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    for location, path in zip(found, paths, strict=True):
        name = "/".join(path.parts[shared:])
        if is_store(location):
            refuse_overlap(location, dest)
            files += (file._replace(source=name) for file in _in_folder(location))
        else:
            files.append(_examine(location, location.basename, True)._replace(source=name))
    return list(_with_shar(files))


def _with_shar(files: list[SourceFile]) -> Iterator[SourceFile]:
    """A shard's cuts count as a named manifest, and its other files are read through them."""
    names = [shar_name(file.location) for file in files]
    shards = [
        name and (f.location.parent.key, name.shard) for f, name in zip(files, names, strict=True)
    ]
    with_cuts = {at for at, name in zip(shards, names, strict=True) if name and name.is_cuts}
    whole = with_cuts & {at for at, name in zip(shards, names, strict=True) if name and name.is_tar}
    for file, name, shard in zip(files, names, shards, strict=True):
        if not name or shard not in whole or not file.version:
            yield file
        elif name.is_cuts:
            yield file._replace(is_named=True)
        else:
            yield file._replace(kind=PART, refusal=None, size=0)  # It is counted when it is read.


def fingerprint(files: Sequence[SourceFile]) -> str:
    """It holds no path, so sources and store may move. Every release must compute the same."""
    digest = hashlib.sha256()
    used = [file for file in files if not file.is_clutter]
    # Release 1 passed over the later kinds in a folder. `References` tells if those change.
    known = [file for file in used if file.is_named or file.kind not in LATER_KINDS]
    for file in known or used:  # in order, which decides the suffixes of repeated names
        digest.update(ascii((file.name, file.size, file.read_error or file.stamp)).encode())
    return digest.hexdigest()[:32]


def _in_folder(folder: Location) -> Iterator[SourceFile]:
    found = walk(folder) if may_list(folder) else archives_in(folder)
    names = sorted(set(found) - {INDEX_NAME, SETTINGS_NAME})
    datasets, refused = foreign.foreign_folders(folder, names), set()
    for name in names:
        file = _examine(folder.join(name), name, is_named=False)
        if name in datasets and (file.kind in LATER_KINDS or file.kind not in _CERTAIN_KINDS):
            # A foreign dataset is one failed item, however many pieces it has.
            root, kind = datasets[name]
            if file.is_clutter and root.key in refused:
                continue
            refused.add(root.key)
            file = file._replace(refusal=_failure(root, foreign.cannot_read(root, kind)))
        if name.endswith(f"/{INDEX_NAME}"):  # It starts almost as an archive does.
            file = file._replace(refusal=LeftOut(str(file.location), "the index of a store"))
        yield file
    if may_list(folder):
        yield from _lost(folder)


def _lost(store: Location) -> Iterator[SourceFile]:
    losses = find_losses(Scope(store))
    refuse_losses(loss for loss in losses if not loss.is_damage)  # It only warns of those.
    for loss in (loss for loss in losses if loss.is_damage):
        file = _unreadable(loss.place, loss.name or store.basename, loss.message)
        yield file if loss.name and loss.root.key == store.key else file._replace(kind="other")


def _examine(location: Location, name: str, is_named: bool) -> SourceFile:
    try:
        with closing(open_source(location)) as opened:
            version, source = FileVersion.of(opened), with_block_cache(opened)
            kind = source_kind(source) if is_named else guess_kind(source)
            kind = foreign.readable_kind(source) or kind
            refusal = _refusal(source, kind, is_named)
    except FeatstoreError as error:
        if is_named:
            raise
        return _unreadable(location, name, str(error))
    failure = _failure(location, refusal) if refusal else None
    if kind == "other":
        cause = f"{location}: {_NO_FORMAT}"
        if is_named and not failure:
            raise WrongKindError(f"{location}: {_NO_FORMAT_NOR_LATER}")
        if name.lower().endswith(".lca"):
            cause = f"{location}: it is empty, or its header is damaged. Run `featstore recover`."
        if name.lower().endswith(_OUR_SUFFIXES):
            file = _unreadable(location, name, cause)
            return file._replace(refusal=failure or file.refusal)
    return SourceFile(location, name, kind, source.size, source.stamp, is_named, version, failure)


def _refusal(source: Source, kind: str, is_named: bool) -> str | None:
    """Why a file that has, or stands for, data gives no arrays."""
    location = source.location
    if kind in _CERTAIN_KINDS:
        return None
    if kind == POINTER:
        return pointer_cause(source)
    if kind == UNCLEAR:
        return unclear_cause(location)
    found = foreign.kind_by_content(source)
    if kind == "other" and location.basename.lower().endswith(_OUR_SUFFIXES):
        return found and foreign.cannot_read(location, found)
    if kind == "other" or (kind in LISTS and not is_named):
        found = found or foreign.kind_by_name(location.basename)
    return found and foreign.cannot_read(location, found)


def _unreadable(location: Location, name: str, cause: str) -> SourceFile:
    refusal = _failure(location, cause)
    return SourceFile(location, name, "unreadable", 0, "", False, None, refusal, read_error=cause)


def _failure(location: Location, cause: str) -> LeftOut:
    return LeftOut(str(location), cause, is_failure=True)


def refuse_overlap(folder: Location, dest: Location | None) -> None:
    if dest is None:
        return
    inner, outer = real_path(dest), real_path(folder)
    if f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/"):
        raise UsageError(f"{dest} is inside the source {folder}. Choose a destination outside it.")
