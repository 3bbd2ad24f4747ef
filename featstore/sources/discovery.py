"""Finds the files that a conversion's arguments name, and tells what each one is."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import PurePosixPath

from featstore.archive.replacements import is_note
from featstore.errors import FeatstoreError, UsageError, WrongKindError, raise_if_out_of_resources
from featstore.groups import LeftOut
from featstore.sources import context, foreign, kaldi_folder, table_folders
from featstore.sources.context import LISTS, ORIGINAL_KINDS, OTHER, PART, UNCLEAR, SourceFile
from featstore.sources.files import POINTER, failure, pointer_cause
from featstore.sources.formats import FORMATS, guess_kind, source_kind, unclear_cause
from featstore.sources.lhotse.shar import SharCuts, SharFolders, shar_name
from featstore.storage.access import matches, open_source, real_path, with_block_cache
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location
from featstore.storage.settings import CACHE_TABLE, INDEX_NAME, SETTINGS_NAME
from featstore.storage.source import Source

# Stores keep a checksum of these two texts (see `fingerprint`), so they must never change.
_NO_FORMAT = (
    "this is none of the formats that featstore converts (HDF5, Kaldi ark or scp, npy, npz, llc, a "
    "Lhotse manifest or a store), or it is empty or damaged."
)
_NO_ARCHIVE = "it is empty, or its header is damaged. Run `featstore recover`."
# The files that decide what their folder holds, subfolders included. Each function is given such a
# file. It returns the paths to convert, relative to that folder, or None if the file only shares
# the name. A manifest that returns its own name is converted as if it had been named, and the
# other paths are read through it.
_FOLDER_MANIFESTS: dict[str, Callable[[Location], Sequence[str] | None]] = {
    "state.json": table_folders.dataset_files,
    "dataset_dict.json": table_folders.dataset_dict_files,
    kaldi_folder.FEATS: kaldi_folder.folder_files,
}


def examine_sources(
    sources: Iterable[Location], list_folder: Callable[[Location], Iterable[SourceFile] | None]
) -> list[SourceFile]:
    """Returns the files that some paths, URLs or globs name.

    `list_folder` returns a folder's files, or None for a file. The caller supplies it because a
    folder may be a store, whose index tells what it should hold.
    """
    found = [match for source in sources for match in matches(source)]
    paths = [PurePosixPath(real_path(at) if at.is_local else str(at)) for at in found]
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared_levels = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    files: list[SourceFile] = []
    for location, path in zip(found, paths, strict=True):
        own = list_folder(location)
        if own is None:
            own = [_examine(location, location.basename, is_named=True)]
        files += (file._replace(source="/".join(path.parts[shared_levels:])) for file in own)
    return list(_with_shar(files))


def examine_folder(folder: Location, names: Iterable[str]) -> Iterator[SourceFile]:
    """Yields the files that have these paths within a folder, in order."""
    names = set(names) - {INDEX_NAME, SETTINGS_NAME}
    names = sorted(name for name in names if not (is_note(name) or CACHE_TABLE.search(name)))
    decided = _decided_by_manifests(folder, names)
    names = sorted({*names, *decided})
    datasets, refused = foreign.foreign_folders(folder, names), set()
    for name in names:
        if name in decided:
            yield decided[name]
            continue
        file = _examine(folder.join(name), name, is_named=False)
        if name in datasets and (file.is_newer_kind or not _is_certain(file.kind)):
            # A foreign dataset is one failed item, however many pieces it has.
            root, kind = datasets[name]
            if file.is_clutter and root.key in refused:
                continue
            refused.add(root.key)
            file = file._replace(refusal=foreign.refused(root, kind))
        if file.kind == "ark" and kaldi_folder.is_bookkeeping(file.location):
            refusal = LeftOut(str(file.location), "a Kaldi table; name it to convert it")
            file = file._replace(kind=OTHER, refusal=refusal)
        if name.endswith(f"/{INDEX_NAME}"):  # It starts almost as an archive does.
            file = file._replace(refusal=LeftOut(str(file.location), "the index of a store"))
        yield file


def unreadable_file(location: Location, name: str, cause: str) -> SourceFile:
    refusal = LeftOut(str(location), cause, is_failure=True)
    return SourceFile(location, name, context.UNREADABLE, version_tag=cause, refusal=refusal)


def fingerprint(files: Sequence[SourceFile]) -> str:
    """Returns a checksum of the files' names and versions, which a rerun compares.

    It covers no full path, so the sources and the store may move. Every release must compute the
    same value, or half-finished jobs would not resume.
    """
    checksum = hashlib.sha256()
    used = [file for file in files if not file.is_clutter]
    original = [file for file in used if not file.is_newer_kind]  # `References` has the others.
    for file in original or used:  # in order, which decides the suffixes of repeated names
        checksum.update(ascii((file.name, file.size, file.version_tag)).encode())
    return checksum.hexdigest()[:32]


def refuse_overlap(folder: Location, dest: Location | None) -> None:
    if dest is None:
        return
    inner, outer = real_path(dest), real_path(folder)
    if f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/"):
        raise UsageError(f"{dest} is inside the source {folder}. Choose a destination outside it.")


def _decided_by_manifests(root: Location, names: Sequence[str]) -> dict[str, SourceFile]:
    """Returns the files of the folders that have a manifest, with those that it lists in vain."""
    order = list(_FOLDER_MANIFESTS)
    if _is_recipe_root(names):  # Its lists would name the arrays of its arks a second time.
        order.remove(kaldi_folder.FEATS)
    manifests = [name.rpartition("/") for name in names if name.rpartition("/")[2] in order]
    files: dict[str, SourceFile] = {}
    # The outermost manifest decides, and within one folder the first in the table.
    for folder, slash, base in sorted(manifests, key=lambda m: (len(m[0]), order.index(m[2]))):
        prefix = folder + slash
        if (name := prefix + base) in files:
            continue
        manifest, reason = root.join(name), f"its folder holds only what {base} lists"
        try:
            if (listed := _FOLDER_MANIFESTS[base](manifest)) is None:
                continue
            for own in (prefix + path for path in listed):
                file = files[own] = _examine(root.join(own), own, is_named=own == name)
                if base in listed and own != name:
                    refusal = None if file.version else file.refusal
                    files[own] = file._replace(kind=PART, refusal=refusal)
            if base in listed:
                reason = f"whatever in it {base} does not list"
        except FeatstoreError as error:
            raise_if_out_of_resources(error)
            files[name] = unreadable_file(manifest, name, str(error))
        for other in names[bisect_left(names, prefix) :]:
            if not other.startswith(prefix):
                break
            if other not in files:
                at = root.join(other)
                files[other] = SourceFile(at, other, OTHER, refusal=LeftOut(str(at), reason))
    return files


def _is_recipe_root(names: Sequence[str]) -> bool:
    """Returns whether there is an ark outside every folder that has a `feats.scp`."""
    paths = (name.rpartition("/") for name in names)
    folders = tuple(folder + slash for folder, slash, base in paths if base == kaldi_folder.FEATS)
    return any(name.endswith(".ark") and not name.startswith(folders) for name in names)


def _with_shar(files: list[SourceFile]) -> Iterator[SourceFile]:
    """Treats the cuts of a Shar shard as a named manifest, through which its tar files are read."""
    folders, cuts, parts = SharFolders(), set[str](), set[str]()
    for at in (file.location for file in files):
        with suppress(FeatstoreError):  # Scanning the file reports it.
            name = shar_name(at)
            if name and name.is_cuts and isinstance(shard := folders.manifest(at), SharCuts):
                cuts.add(at.key)
                parts.update(shard.part_paths())
    for file in files:
        if file.version and file.location.key in cuts:
            file = file._replace(is_named=True)
        elif file.version and file.location.path in parts:
            file = file._replace(kind=PART, refusal=None, size=0)  # It is counted when it is read.
        yield file


def _examine(location: Location, name: str, is_named: bool) -> SourceFile:
    try:
        with closing(open_source(location)) as opened:
            version, source = FileVersion.of(opened), with_block_cache(opened)
            kind = source_kind(source) if is_named else guess_kind(source)
            cause = None if _is_certain(kind) else _why_not_read(source, kind, is_named)
    except FeatstoreError as error:
        raise_if_out_of_resources(error)
        if is_named:
            raise
        return unreadable_file(location, name, str(error))
    refusal = LeftOut(str(location), cause, is_failure=True) if cause else None
    if kind == OTHER and is_named and not cause:
        raise WrongKindError(f"{location}: {_no_format()}")
    if kind == OTHER and (promised := _kind_by_name(name)) in ORIGINAL_KINDS:
        recorded, advice = (
            [_NO_ARCHIVE] * 2 if promised == "archive" else [_NO_FORMAT, _no_format()]
        )
        file = unreadable_file(location, name, f"{location}: {recorded}")
        return file._replace(refusal=refusal or failure(location, advice))
    size, tag = source.size, source.version_tag
    return SourceFile(location, name, kind, is_named, size, tag, version, refusal)


def _why_not_read(source: Source, kind: str, is_named: bool) -> str | None:
    """Returns why a file that holds data, or stands for data, yields no arrays."""
    location = source.location
    if kind == POINTER:
        return pointer_cause(source)
    if kind == UNCLEAR:
        return unclear_cause(location)
    found, promised = foreign.kind_by_content(source), _kind_by_name(location.basename)
    if (kind == OTHER and promised not in ORIGINAL_KINDS) or (kind in LISTS and not is_named):
        found = found or foreign.kind_by_name(location.basename) or (promised and foreign.MISNAMED)
    return found and foreign.cannot_read(location, found)


def _no_format() -> str:
    kinds = ", ".join(sorted(row.kind for row in FORMATS))
    return (
        f"this is none of the formats that featstore converts ({kinds}), or it is empty or "
        "damaged. If it is text, save it as UTF-8."
    )


def _is_certain(kind: str) -> bool:
    return any(row.kind == kind and row.is_certain for row in FORMATS)


def _kind_by_name(name: str) -> str | None:
    return next((row.kind for row in FORMATS if name.lower().endswith(row.suffixes)), None)
