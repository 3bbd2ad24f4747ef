"""Lists the arrays in a conversion's files, and accounts for everything else in them."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PurePath

from featstore.conversion.archive_items import archive_items
from featstore.conversion.manifests import Migration
from featstore.conversion.source_files import PART, SourceFile, find_files
from featstore.errors import (
    FeatstoreError,
    FeatstoreWarning,
    MissingExtraError,
    UsageError,
    WrongKindError,
)
from featstore.external import npy
from featstore.external.choices import Choices
from featstore.external.items import (
    Found,
    LeftOut,
    Listed,
    SourceItem,
    SourceRows,
    SourceSample,
    depending_on,
)
from featstore.external.kaldi import ark as kaldi
from featstore.external.kaldi.scp_items import scp_items
from featstore.external.parquet import embeddings
from featstore.external.parts import Dense, whole_or_rows
from featstore.external.references import References
from featstore.external.signatures import LISTS
from featstore.jobs.report import log
from featstore.storage.changes import blaming_changes

__all__ = ["SourceFile", "Sources", "find_files"]

_TABLES = (".txt", ".tsv", ".csv", ".dat")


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
        self._paired: set[str] = set()
        for file in files:
            if file.kind == "parquet":
                self._metadata.setdefault(embeddings.number_in(file.stem), []).append(file)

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
                    yield from self._accounted(file)
            except (UsageError, MissingExtraError):
                raise
            except FeatstoreError as error:
                yield LeftOut(str(file.location), str(error), is_failure=True)

    def _accounted(self, file: SourceFile) -> Iterator[Listed | LeftOut]:
        if file.refusal:
            yield file.refusal
            return
        assert file.version
        if file.kind == PART:
            return
        if file.kind == "archive":
            yield from archive_items(file.version, self._stem(file), self._choices)
            return
        has_any = False
        for item in depending_on(self._items(file), file.version):
            has_any = True
            yield item
        if has_any or file.kind not in ("scp", "ark", "hdf5", "npz"):
            return
        if self._choices.datasets:
            yield LeftOut(str(file.location), "a file in which nothing matches --datasets")
        elif file.kind in ("scp", "ark"):
            log.warning("%s is empty: it lists no array.", file.location)
        else:
            yield LeftOut(str(file.location), "a file with no array in it")

    def _stem(self, file: SourceFile) -> str:
        return file.stem.rpartition("/")[2] if self._choices.id_from == "stem" else file.stem

    def _items(self, file: SourceFile) -> Found:
        location, choices, place = file.location, self._choices, str(file.location)
        stem = self._stem(file)
        if file.kind in LISTS and not file.is_named:
            yield LeftOut(place, "text in a folder; name an scp or a manifest to convert it")
        elif file.kind == "manifest" and self._migration:
            yield from self._migration.items(location)
        elif file.kind == "scp":
            yield from scp_items(location, choices, self._references)
        elif file.kind == "hdf5":
            from featstore.external.hdf5.items import hdf5_items

            for item in hdf5_items(location, stem, choices):
                for linked in () if isinstance(item, LeftOut) else item.versions:
                    self._references.remember(linked.location.path, linked)
                yield item
        elif file.kind in ("ark", "npz"):
            rule = "path" if file.is_named or file.kind == "ark" else "stem/path"
            members = _keyed(file) if file.kind == "ark" else npy.read_npz(location)
            for name, found in members:
                if name is None or choices.takes(name):
                    yield from _dense_items(choices.id_of(stem, name or "", rule), found, choices)
        elif file.kind in ("npy", "lilcom", "kaldi object"):
            if choices.takes(file.name) or choices.takes(file.stem):
                yield from self._single(file, stem)
        elif file.kind == "parquet":
            yield from embeddings.unused(location, choices, location.key in self._paired)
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
            table = self._metadata_of(file)
            assert table.version
            self._paired.add(table.location.key)
            with blaming_changes([table.version]):
                items = embeddings.embedding_items(found, table.location, choices)
                yield from depending_on(items, table.version)
        else:
            yield from _dense_items(id, found, choices)

    def _metadata_of(self, file: SourceFile) -> SourceFile:
        """The parquet file with the same number; of several, the one whose path is most alike."""
        ranked: dict[int, list[SourceFile]] = {}
        for other in self._metadata.get(embeddings.number_in(file.stem), ()):
            shared = set(PurePath(file.location.path).parents) & set(
                PurePath(other.location.path).parents
            )
            ranked.setdefault(2 * len(shared) + (other.stem == file.stem), []).append(other)
        if len(best := ranked.get(max(ranked, default=0), [])) != 1:
            raise WrongKindError(
                f"{file.location}: {len(best)} parquet files have its number, and it needs one."
            )
        return best[0]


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
