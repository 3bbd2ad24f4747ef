"""Finds the files that a conversion's arguments name, and lists the arrays in each."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from featstore.errors import (
    FeatstoreError,
    MissingExtraError,
    UsageError,
    WrongKindError,
    quoted,
)
from featstore.jobs.migration import Migration
from featstore.jobs.pieces import each_or_error, open_noting_losses
from featstore.legacy import embeddings, kaldi, npy
from featstore.legacy.choices import Choices
from featstore.legacy.items import Item, LeftOut
from featstore.legacy.parts import Dense, whole_or_rows
from featstore.legacy.pointers import POINTER, pointer_cause
from featstore.legacy.references import References
from featstore.legacy.scp_items import scp_items
from featstore.legacy.signatures import LISTS, UNCLEAR, guess_kind, kind_of, unclear_cause
from featstore.reading.general import fetch_slice
from featstore.storage.folders import matches, walk
from featstore.storage.location import Location
from featstore.storage.source import open_source
from featstore.store.index_format import INDEX_NAME
from featstore.store.members import Scope, archives_in, is_store, lost_archives, stored_index
from featstore.store.settings import SETTINGS_NAME

Found = Iterator[Item | LeftOut]
_PAGE = 1024


class SourceFile(NamedTuple):
    location: Location
    name: str  # within the folder that was named, or its own name
    kind: str
    size: int
    stamp: str  # changes when the file does
    is_named: bool  # rather than found in a folder
    refusal: str | None = None  # why it is a failed item

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]


def find_files(sources: Iterable[Location], dest: Location | None) -> list[SourceFile]:
    files = []
    for location in (match for source in sources for match in matches(source)):
        if not is_store(location):
            files.append(_examine(location, location.basename, is_named=True))
            continue
        _refuse_overlap(location, dest)
        found = archives_in(location) if location.is_http else walk(location)
        names = sorted(set(found) - {INDEX_NAME, SETTINGS_NAME})
        files += [_examine(location.join(name), name, is_named=False) for name in names]
        if not location.is_http:
            for name, cause in lost_archives(Scope(location), stored_index(location)).items():
                files.append(SourceFile(location.join(name), name, "unreadable", 0, cause, False))
    return files


def fingerprint(files: Iterable[SourceFile]) -> str:
    """It holds no path, so sources and store may move."""
    digest = hashlib.sha256()
    for file in files:  # in order, which decides the suffixes of repeated names
        if file.kind != "other" and (file.is_named or file.kind not in (*LISTS, POINTER)):
            digest.update(ascii((file.name, file.size, file.stamp)).encode())
    return digest.hexdigest()[:32]


class Sources:
    def __init__(
        self,
        files: Sequence[SourceFile],
        choices: Choices,
        references: References,
        migration: Migration | None = None,
    ) -> None:
        self._files, self._choices = files, choices
        self._references, self._migration = references, migration
        self._metadata: dict[int | None, list[SourceFile]] = {}
        for file in files:
            if file.kind == "parquet":
                self._metadata.setdefault(embeddings.number_in(file.stem), []).append(file)

    def __iter__(self) -> Found:
        """A file that cannot be listed to its end costs only what is left of it."""
        for file in self._files:
            try:
                yield from self._items(file)
            except (UsageError, MissingExtraError):
                raise
            except FeatstoreError as error:
                yield LeftOut(str(file.location), str(error), is_failure=True)

    def _items(self, file: SourceFile) -> Found:
        location, choices, place = file.location, self._choices, str(file.location)
        stem = file.stem.rpartition("/")[2] if choices.id_from == "stem" else file.stem
        if file.refusal:
            yield LeftOut(place, file.refusal, is_failure=True)
        elif file.kind in LISTS and not file.is_named:
            yield LeftOut(place, "text in a folder; name an scp or a manifest to convert it")
        elif file.kind == "manifest" and self._migration:
            yield from self._migration.items(location)
        elif file.kind == "scp":
            yield from scp_items(location, choices, self._references)
        elif file.kind == "hdf5":
            from featstore.legacy.hdf5_items import hdf5_items

            yield from hdf5_items(location, stem, choices)
        elif file.kind == "archive":
            yield from _archive_items(location, stem, choices)
        elif file.kind in ("ark", "npz"):
            rule = "path" if file.is_named or file.kind == "ark" else "stem/path"
            members = kaldi.read_ark(location) if file.kind == "ark" else npy.read_npz(location)
            for name, found in members:
                if choices.takes(name):
                    yield from _dense_items(choices.id_of(stem, name, rule), found, choices)
        elif file.kind in ("npy", "lilcom", "kaldi object"):
            if choices.takes(file.name) or choices.takes(file.stem):
                yield from self._single(file, stem)
        elif file.kind == "unreadable":
            yield LeftOut(place, file.stamp, is_failure=True)
        elif file.kind != "parquet" or not choices.id_column:
            yield LeftOut(place, "a file of no kind that holds arrays")

    def _single(self, file: SourceFile, id: str) -> Found:
        location, choices = file.location, self._choices
        if file.kind == "lilcom" and file.name.endswith(".lca"):
            cause = (
                f"{location}: a bare archive has no ids. Convert the manifest that has its keys."
            )
            yield LeftOut(str(location), cause, is_failure=True)
        elif file.kind == "lilcom":
            fetch = partial(npy.fetch_llc, location)
            yield Item(id, str(location), fetch, time_axis=choices.time_axis)
        elif file.kind == "kaldi object":
            yield from _dense_items(id, kaldi.read_object(str(location), location, 0), choices)
        elif isinstance(found := npy.read_npy(location), Dense) and choices.id_column:
            yield from embeddings.embedding_items(found, self._metadata_of(file), choices)
        else:
            yield from _dense_items(id, found, choices)

    def _metadata_of(self, file: SourceFile) -> Location:
        """The parquet file with the same number; of several, the one whose path is most alike."""
        ranked: dict[int, list[Location]] = {}
        for other in self._metadata.get(embeddings.number_in(file.stem), ()):
            shared = set(PurePath(file.location.path).parents) & set(
                PurePath(other.location.path).parents
            )
            ranked.setdefault(2 * len(shared) + (other.stem == file.stem), []).append(
                other.location
            )
        if len(best := ranked.get(max(ranked, default=0), [])) != 1:
            raise WrongKindError(
                f"{file.location}: {len(best)} parquet files have its number, and it needs one."
            )
        return best[0]


def _dense_items(id: str, found: Dense | LeftOut, choices: Choices) -> Found:
    choices.allow_only(
        "NumPy and Kaldi files", "datasets", "id_from", "rows", "time_axis", "transpose"
    )
    return iter([found]) if isinstance(found, LeftOut) else whole_or_rows(id, found, choices)


def _archive_items(location: Location, stem: str, choices: Choices) -> Found:
    """Reads each record's descriptor by its key, so one that is damaged costs only itself."""
    choices.allow_only("a store", "datasets", "id_from", "time_axis")
    store, losses = open_noting_losses(location)
    yield from (LeftOut(str(location), cause, is_failure=True) for cause in losses)
    ids = filter(choices.takes, store)
    while page := list(islice(ids, _PAGE)):
        for id, found in zip(page, each_or_error(store._records, page), strict=True):
            if isinstance(found, FeatstoreError):
                yield LeftOut(id, str(found), is_failure=True)
                continue
            _, record = found
            layout, seal = record.locator.layout, (record.locator.id_hash, record.locator.checksum)
            yield Item(
                choices.id_of(stem, id, "path"),
                f"{location}: array {quoted(id)}",
                partial(fetch_slice, location, record.key, seal),
                layout.shape,
                layout.dtype,
                record.attrs,
                choices.time_axis,
            )


def _examine(location: Location, name: str, is_named: bool) -> SourceFile:
    try:
        with closing(open_source(location)) as source:
            kind = kind_of(source) if is_named else guess_kind(source)
            refusal = unclear_cause(location) if kind == UNCLEAR else pointer_cause(source)
    except FeatstoreError as error:
        if is_named:
            raise
        return SourceFile(location, name, "unreadable", 0, str(error), is_named)
    if kind == "other":
        cause = (
            f"{location}: this is none of the formats that featstore converts (HDF5, Kaldi ark or "
            "scp, npy, npz, llc, a Lhotse manifest or a store), or it is empty or damaged."
        )
        if is_named:
            raise WrongKindError(cause)
        if name.lower().endswith(".lca"):
            cause = f"{location}: it is empty, or its header is damaged. Run `featstore recover`."
        if name.lower().endswith(
            (".lca", ".h5", ".hdf5", ".npy", ".npz", ".llc", ".ark", ".parquet")
        ):
            return SourceFile(location, name, "unreadable", 0, cause, is_named)
    return SourceFile(location, name, kind, source.size, source.stamp, is_named, refusal)


def _refuse_overlap(folder: Location, dest: Location | None) -> None:
    if dest is None:
        return
    inner, outer = (at.path if at.is_remote else os.path.realpath(at.path) for at in (dest, folder))
    if f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/"):
        raise UsageError(f"{dest} is inside the source {folder}. Choose a destination outside it.")
