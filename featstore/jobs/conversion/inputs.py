"""The sources of a conversion: their files, and one scan of all their items."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

from featstore.errors import FeatstoreError, UnsupportedError, UsageError, quoted
from featstore.format.fields import PLAIN
from featstore.groups import Group, Scan
from featstore.jobs.conversion.merging import Merge
from featstore.jobs.conversion.migration import Migration
from featstore.jobs.conversion.source_files import find_files
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.discovery import refuse_overlap
from featstore.sources.formats import scan_files
from featstore.sources.references import References
from featstore.sources.tables import column_names, needs_id_column
from featstore.sources.values import join_neighbours
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location, Options, PathLike
from featstore.store.scan import archives_of, scan, scan_archive
from featstore.store.store import Store, samples_of, view_of


class Inputs:
    """What was given to `convert` as its sources: files, folders and URLs, or an open store."""

    def __init__(
        self,
        sources: PathLike | Iterable[PathLike] | Store,
        dest: Location | None,
        choices: Choices,
        references: References,
        options: Options,
    ) -> None:
        self.choices, self._references = choices, references
        self._store = sources if isinstance(sources, Store) else None
        self.locations = _locations(sources, dest, options)
        self.files = find_files(self.locations, dest)
        self.manifests = [
            file.version
            for file in self.files
            if file.kind == "manifest" and file.is_named and file.version and not file.refusal
        ]
        self._attrs_of_files: dict[str, Any] = {}

    def scan(self, migration: Migration, trust_pt: bool) -> Scan:
        if self._store is not None:
            self.choices.allow_only("an open store")
            field = samples_of(self._store).parts[0].fields.get(PLAIN.name)
            if field and field.is_string:
                name = quoted(field.name)
                raise UnsupportedError(f"the field {name} is no array, so it makes no store.")
            return scan(self._store)
        found = scan_files(
            self.files,
            self.choices,
            self._references,
            scanners={
                "archive": _scan_archive_file,
                "manifest": lambda file, _: migration.scan(file.location),
            },
            trust_pt=trust_pt,
            store_attrs=self._attrs_of_files,
        )
        return join_neighbours(found)  # A folder may have a file for each array.

    # A scan finds the files that lists and links name, so ask for the next three after it.

    @property
    def size(self) -> int:
        """The bytes in all the files."""
        return self._references.size + sum(file.size for file in self.files)

    @property
    def versions(self) -> list[FileVersion]:
        """The versions of the files that a rerun compares."""
        own = [file.version for file in self.files if file.version and not file.is_clutter]
        return own + self._references.versions

    def attrs(self, merge: Merge) -> dict[str, Any]:
        """Returns the attributes that the new store inherits."""
        of_stores = merge.shared_attrs() if self._store is None else self._store.attrs
        return {**of_stores, **self._attrs_of_files}

    @property
    def has_tables(self) -> bool:
        return any(file.kind in ("parquet", "arrow") for file in self.files)

    @property
    def has_unique_ids(self) -> bool:
        """Whether the sources are of a kind that cannot give an id twice."""
        kinds = [file.kind for file in self.files]
        is_one_archive = kinds == ["archive"] and self.choices.id_from is None
        return self._store is not None or is_one_archive or len(self.manifests) == len(kinds)

    def recorded(self) -> dict[str, Any]:
        """Returns what decides the items besides the files, which a rerun must repeat."""
        if self._store is None:
            return self.choices.given()
        field = samples_of(self._store).parts[0].fields.get(PLAIN.name, PLAIN)
        return {
            "view": [view_of(self._store).ids_checksum, field.name or None, *self._store.fields]
        }

    def check_id_column(self) -> None:
        """Refuses parquet files and matrices that do not pair up without `--id-column`."""
        if advice := self._advice_on_id_column():
            raise UsageError(
                f"the sources have parquet files, so say where ids come from: {advice}."
            )

    def suggestions(self) -> list[str]:
        """Returns options that may suit the files, for a dry run."""
        suggestions = []
        if self.choices == Choices() and (hdf5_files := self._files_of_kind("hdf5")):
            from featstore.sources.hdf5.suggestions import suggest_options

            suggestions += suggest_options(hdf5_files)
        if advice := self._advice_on_id_column():
            suggestions.append(advice)
        return suggestions

    def advice_on_repeated_ids(self) -> str:
        """Returns the option that most likely separates the ids, judging by the files alone."""
        rule = self.choices.id_from
        instead = f", in place of --id-from {rule}" if rule else ""
        if not self.choices.samples and (hdf5_files := self._files_of_kind("hdf5")):
            from featstore.sources.hdf5.suggestions import suggest_samples

            if pattern := suggest_samples(hdf5_files):
                return f"Make a sample of each, with --samples {shlex.quote(pattern)}{instead}."
        if self._store is None:  # An open store takes no --id-from.
            if rule != "source/path" and len({file.source for file in self.files}) > 1:
                return f"Tell them apart with --id-from source/path{instead}."
            if rule in ("stem", "group") or (rule in (None, "path") and len(self.files) > 1):
                return f"Tell them apart with --id-from stem/path{instead}."
        return "Leave such ids out with --exclude PATTERN, or fix the source."

    def _advice_on_id_column(self) -> str | None:
        if not needs_id_column(self.files, self.choices):
            return None
        columns = ", ".join(column_names(self._files_of_kind("parquet")[0]))
        return f"--id-column NAME: a row for each embedding, with the columns {columns}"

    def _files_of_kind(self, kind: str) -> list[Location]:
        return [file.location for file in self.files if file.kind == kind]


def _locations(sources: Any, dest: Location | None, options: Options) -> list[Location]:
    if isinstance(sources, Store):
        scope = view_of(sources).catalog.scope
        if scope.files is None:
            refuse_overlap(scope.root, dest)
        return archives_of(sources)
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    return [Location(path, options) for path in ([sources] if is_one else sources)]


def _scan_archive_file(file: SourceFile, context: Context) -> Scan:
    """Scans a featstore archive. The table of formats lies in a layer that cannot read one."""
    choices, stem = context.choices, context.stem(file)
    choices.allow_only("a store", "datasets", "id_from", "time_axis")
    assert file.version
    for found in scan_archive(file.version, choices.takes if choices.datasets else None):
        if choices.id_from and isinstance(found, Group):
            try:
                found = found.renamed(lambda id: choices.id_of(stem, id, "path"))
            except UsageError as error:  # An id that became too long fails only this file.
                raise FeatstoreError(f"{file.location}: {error}") from None
        yield found
