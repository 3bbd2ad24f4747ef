"""Lists the arrays in a conversion's files, and accounts for everything else in them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from featstore.errors import (
    FeatstoreError,
    FeatstoreWarning,
    MissingExtraError,
    UsageError,
)
from featstore.jobs.conversion.archive_items import archive_items
from featstore.jobs.conversion.manifests import Migration
from featstore.jobs.conversion.pairing import Pairing
from featstore.jobs.conversion.selecting import renamed
from featstore.jobs.conversion.source_files import find_files
from featstore.jobs.report import log
from featstore.sources import npy
from featstore.sources.bundles import Members, bundle_items
from featstore.sources.choices import Choices
from featstore.sources.context import LISTS, PART, SourceFile
from featstore.sources.foreign import TORCH, cannot_read
from featstore.sources.items import (
    Found,
    LeftOut,
    Listed,
    SourceItem,
    SourceRows,
    SourceSample,
    depending_on,
)
from featstore.sources.kaldi import ark as kaldi
from featstore.sources.kaldi.scp_items import scp_items
from featstore.sources.parquet import embeddings
from featstore.sources.parquet.tables import has_arrays, table_items
from featstore.sources.parts import Dense, whole_or_rows
from featstore.sources.pytorch import read_pt
from featstore.sources.references import References
from featstore.sources.safetensors import read_safetensors
from featstore.storage.changes import blaming_changes

if TYPE_CHECKING:
    from featstore.sources.hdf5.samples import GroupedFiles

__all__ = ["SourceFile", "Sources", "find_files"]

LATER_KINDS = ("arrow", "safetensors", "pt")
_TABLES = (".txt", ".tsv", ".csv", ".dat")


class Sources:
    def __init__(
        self,
        files: Sequence[SourceFile],
        choices: Choices,
        references: References,
        migration: Migration | None = None,
        trust_pt: bool = False,
    ) -> None:
        self._is_prefixed = choices.id_from == "source/path"
        self._choices = replace(choices, id_from=None) if self._is_prefixed else choices
        self._files, self._trust_pt = files, trust_pt
        self._references, self._migration = references, migration
        self._pairing = Pairing(files, choices)
        self._paired: set[str] = set()
        earlier = [f for f in files if not (f.is_clutter or f.kind in (*LATER_KINDS, "parquet"))]
        self._earlier = {file.stem: file.location for file in earlier}
        self._grouped: GroupedFiles | None = None
        if choices.samples and (grouped := [f.location for f in files if f.kind == "hdf5"]):
            from featstore.sources.hdf5 import samples

            self._grouped = samples.GroupedFiles(grouped, self._choices)

    @property
    def needs_id_column(self) -> bool:
        """Whether there are parquet and .npy files that do not pair up by themselves."""
        pairing, choices = self._pairing, self._choices
        return pairing.has_matrices and not (pairing.joined or choices.id_column or choices.rows)

    def store_attrs(self) -> dict[str, Any]:
        """Ask once everything has been listed."""
        return self._grouped.store_attrs() if self._grouped else {}

    def __iter__(self) -> Iterator[SourceItem | LeftOut]:
        """Arrays alone: each of a sample's stands under its id and the field's name."""
        each = (one.each() if isinstance(one, SourceRows) else [one] for one in self.with_samples())
        for found in chain.from_iterable(each):
            if isinstance(found, SourceSample):
                for name, item in found.arrays().items():
                    yield item._replace(id=f"{found.id}/{name}", versions=found.versions)
            else:
                yield found

    def with_samples(self) -> Iterator[Listed | LeftOut]:
        """A file that cannot be listed to its end costs only what is left of it."""
        # Parquet files come last, when it is known which of them gave ids.
        for file in sorted(self._files, key=lambda file: file.kind == "parquet"):
            try:
                with blaming_changes(filter(None, [file.version])):
                    for item in self._accounted(file):
                        if self._is_prefixed and not isinstance(item, LeftOut):
                            item = renamed(item, f"{file.source}/".__add__)
                        yield item
            except (UsageError, MissingExtraError):
                raise
            except FeatstoreError as error:
                yield LeftOut(str(file.location), str(error), is_failure=True)

    def _accounted(self, file: SourceFile) -> Iterator[Listed | LeftOut]:
        if file.refusal:
            yield file.refusal
            return
        assert file.version
        if file.kind == PART or self._pairing.is_joined(file):
            return
        if file.kind in LATER_KINDS and not file.is_named and file.stem in self._earlier:
            yield LeftOut(str(file.location), f"{self._earlier[file.stem]} has the same name")
            return
        if file.kind in LATER_KINDS and not file.is_named and self._earlier:
            self._references.remember(file.location.path, file.version)
        if file.kind == "archive":
            yield from archive_items(file.version, self._stem(file), self._choices)
            return
        has_any = False
        for item in depending_on(self._items(file), file.version):
            has_any = True
            yield item
        if has_any or file.kind not in ("scp", "ark", "hdf5", "npz", "safetensors", "pt"):
            return
        if self._choices.datasets:
            yield LeftOut(str(file.location), "a file in which nothing matches --datasets")
        elif file.kind in ("scp", "ark"):
            log.warning("%s is empty: it lists no array.", file.location)
        else:
            yield LeftOut(str(file.location), "a file with no array in it")

    def _stem(self, file: SourceFile) -> str:
        return file.stem.rpartition("/")[2] if self._choices.id_from == "stem" else file.stem

    def _items(self, file: SourceFile) -> Iterator[Listed | LeftOut]:
        location, choices, place = file.location, self._choices, str(file.location)
        stem = self._stem(file)
        if file.kind in LISTS and not file.is_named:
            yield LeftOut(place, "text in a folder; name an scp or a manifest to convert it")
        elif file.kind == "manifest" and self._migration:
            yield from self._migration.items(location)
        elif file.kind == "scp":
            yield from scp_items(location, choices, self._references)
        elif file.kind == "hdf5":
            from featstore.sources.hdf5.items import hdf5_items

            grouped = self._grouped and self._grouped.items(location, stem)
            for item in grouped or hdf5_items(location, stem, choices):
                for linked in () if isinstance(item, LeftOut) else item.versions:
                    self._references.remember(linked.location.path, linked)
                yield item
        elif file.kind == "pt" and not self._trust_pt:
            yield LeftOut(place, cannot_read(location, TORCH), is_failure=True)
        elif file.kind in ("ark", "npz", "safetensors", "pt"):
            rule = "path" if file.is_named or file.kind == "ark" else "stem/path"
            yield from bundle_items(place, stem, rule, *_bundle(file), choices)
        elif file.kind in ("npy", "lilcom", "kaldi object"):
            if choices.takes(file.name) or choices.takes(file.stem):
                yield from self._single(file, stem)
        elif file.kind in ("parquet", "arrow"):
            yield from self._table(file, stem)
        else:
            yield LeftOut(place, "a file of no kind that holds arrays")

    def _single(self, file: SourceFile, id: str) -> Found:
        location, choices = file.location, self._choices
        if file.kind == "lilcom" and file.name.endswith(".lca"):
            cause = (
                f"{location}: a bare archive has no ids. Convert the manifest that has its keys."
            )
            yield LeftOut(str(location), cause, is_failure=True)
        elif file.kind == "lilcom":
            yield npy.llc_item(id, str(location), location, choices)
        elif file.kind == "kaldi object":
            yield from _dense_items(id, kaldi.read_object(str(location), location), choices)
        elif isinstance(found := npy.read_npy(location), Dense) and choices.id_column:
            table = self._pairing.table_of(file)
            assert table.version
            self._paired.add(table.location.key)
            with blaming_changes([table.version]):
                items = embeddings.embedding_items(found, table.location, choices)
                yield from depending_on(items, table.version)
        else:
            yield from _dense_items(id, found, choices)

    def _table(self, file: SourceFile, stem: str) -> Found:
        location, choices = file.location, self._choices
        joined = self._pairing.joined.get(location.key, {})
        is_alone = not self._earlier and not choices.rows
        if joined or (is_alone and (file.kind == "arrow" or choices.columns or _has_arrays(file))):
            matrices = {name: _matrix(one, choices) for name, one in joined.items()}
            versions = [one.version for one in joined.values() if one.version]
            with blaming_changes(versions):
                yield from depending_on(table_items(location, stem, matrices, choices), *versions)
        elif file.kind == "parquet":
            yield from embeddings.unused(location, choices, location.key in self._paired)
        else:
            advice = "Convert it to a store of its own, with no --rows"
            cause = cannot_read(location, "an Arrow file beside other arrays", advice)
            yield LeftOut(str(location), cause, is_failure=True)


def _has_arrays(table: SourceFile) -> bool:
    with suppress(MissingExtraError):  # It will be listed as not opened.
        return has_arrays(table.location)
    return False


def _matrix(file: SourceFile, choices: Choices) -> Dense:
    found = npy.read_matrix(file.location)
    return found.transposed() if choices.transpose else found


def _bundle(file: SourceFile) -> tuple[Mapping[str, Any], Members]:
    if file.kind in ("ark", "npz"):
        return {}, _keyed(file) if file.kind == "ark" else npy.read_npz(file.location)
    return (read_pt if file.kind == "pt" else read_safetensors)(file.location)


def _keyed(file: SourceFile) -> Iterator[tuple[str, Dense]]:
    """A plain table of integers passes for an ark, whose keys are its first column."""
    may_be_table = file.name.lower().endswith(_TABLES)
    for key, dense in kaldi.read_ark(file.location):
        if may_be_table and key.lstrip("-").isdigit():
            warnings.warn(
                f"{file.location} is read as a Kaldi ark, so the first number of each line becomes "
                "an id, not a value. If it is a plain table, save it as .npy.",
                FeatstoreWarning,
                stacklevel=2,
            )
        may_be_table = False
        yield key, dense


def _dense_items(id: str, found: Dense | LeftOut, choices: Choices) -> Found:
    if isinstance(found, LeftOut):
        return iter([found])
    choices.allow_only(
        "NumPy and Kaldi files", "datasets", "id_from", "rows", "time_axis", "transpose"
    )
    return whole_or_rows(id, found, choices)
