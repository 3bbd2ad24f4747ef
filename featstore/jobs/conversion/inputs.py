"""The sources of a conversion: their files, a scan of their items, and which of those it takes."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from featstore import system
from featstore.errors import FeatstoreError, UnsupportedError, UsageError, quoted
from featstore.format.blocks import hash_id
from featstore.format.dtypes import is_float
from featstore.format.fields import Field, field_label
from featstore.format.row_ids import texts_of
from featstore.format.text import encode_id
from featstore.groups import Group, LeftOut, Scan
from featstore.jobs.claim import OF_STORAGE
from featstore.jobs.conversion.migration import Migration
from featstore.jobs.conversion.reruns import NAMED_FILES
from featstore.jobs.report import log
from featstore.sources.choices import Choices, ListedId, as_texts, check_text
from featstore.sources.context import OTHER, Context, SourceFile
from featstore.sources.discovery import (
    examine_folder,
    examine_sources,
    fingerprint,
    refuse_overlap,
    unreadable_file,
)
from featstore.sources.formats import scan_files
from featstore.sources.references import References
from featstore.sources.tables import column_names, needs_id_column
from featstore.storage.access import may_list, walk
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import SETTINGS_NAME, read_settings
from featstore.store.catalog import Catalog
from featstore.store.losses import find_losses, refuse_losses
from featstore.store.members import Scope, archives_in, describes_features, disagreement, is_store
from featstore.store.scan import archives_of, scan, scan_archive
from featstore.store.store import Store, samples_of, view_of, viewed_field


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
        """Returns a scan of all the items. Manifests are read through `migration`."""
        if self._store is not None:
            self.choices.allow_only("an open store")
            if (field := viewed_field(self._store)).is_string:
                name = quoted(field.name)
                raise UnsupportedError(f"the field {name} is no array, so it makes no store.")
            return scan(self._store)
        return scan_files(
            self.files,
            self.choices,
            self._references,
            scanners={
                "archive": partial(_scan_archive_file, {}),
                "manifest": lambda file, _: migration.scan(file.location),
            },
            trust_pt=trust_pt,
            store_attrs=self._attrs_of_files,
        )

    # A scan finds the files that lists and links name, so ask for the next four after it.

    @property
    def size(self) -> int:
        """The bytes in all the files."""
        return self._references.size + sum(file.size for file in self.files)

    @property
    def versions(self) -> list[FileVersion]:
        """The versions of the files that a rerun compares."""
        own = [file.version for file in self.files if file.version and not file.is_clutter]
        return own + self._references.versions

    def version_tags(self) -> dict[str, str]:
        """Returns what a store records of the files' versions, by name."""
        return {NAMED_FILES: fingerprint(self.files), **self._references.version_tags}

    def attrs(self, merge: "Merge") -> dict[str, Any]:
        """Returns the attributes that the new store inherits."""
        of_stores = merge.shared_attrs() if self._store is None else self._store.attrs
        return {**of_stores, **self._attrs_of_files}

    @property
    def has_unique_ids(self) -> bool:
        """Whether the sources are of a kind that cannot give an id twice."""
        kinds = [file.kind for file in self.files]
        is_one_archive = kinds == ["archive"] and self.choices.id_from is None
        is_one_hdf5 = kinds == ["hdf5"] and self.choices == Choices()  # Its ids are its paths.
        is_one_file = is_one_archive or is_one_hdf5
        return self._store is not None or is_one_file or len(self.manifests) == len(kinds)

    def recorded(self) -> dict[str, Any]:
        """Returns what decides the items besides the files, which a rerun must repeat."""
        if self._store is None:
            return self.choices.given()
        field = viewed_field(self._store)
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
                option = system.command_line(["--samples", pattern])
                return f"Make a sample of each, with {option}{instead}."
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


class Merge:
    """What the stores among a conversion's sources agree on, and where they differ."""

    def __init__(self, sources: Sequence[Location], files: Sequence[SourceFile]) -> None:
        self._attrs_of_sources: list[dict[str, Any]] = [
            read_settings(source).get("attrs", {}) if is_store(source) else {} for source in sources
        ]
        named = zip(sources, self._attrs_of_sources, strict=True)
        self._attrs_by_store = {str(source): attrs for source, attrs in named if attrs}
        # A store may also be given by a glob, by a folder that holds it, or by its archives.
        roots = {
            str(file.location.parent): file.location.parent
            for file in files
            if file.name.endswith(f"/{SETTINGS_NAME}")
            or (file.kind == "archive" and file.location.is_local)
        }
        for name, root in roots.items():
            try:
                self._attrs_by_store.setdefault(name, read_settings(root).get("attrs", {}))
            except FeatstoreError as error:
                log.warning("%s", error)
        self._store_by_archive = {
            str(file.location): str(file.location if file.is_named else file.location.parent)
            for file in files
            if file.kind == "archive"
        }
        # By the name of a field, and then by store. Two shapes show that they vary in a store.
        self._frame_shapes: dict[str, dict[str, set[tuple[int, ...]]]] = {}

    def shared_attrs(self) -> dict[str, Any]:
        """Returns the attributes on which all the sources agree. Only stores have any."""
        first, *others = self._attrs_of_sources or [{}]
        return {
            name: value
            for name, value in first.items()
            if all(attrs.get(name) == value for attrs in others)
        }

    def watch(self, scan: Scan) -> Scan:
        """Passes a scan on, and notes the shapes of frames, since attributes may not tell them."""
        has_several_stores = len(set(self._store_by_archive.values())) > 1
        for group in scan:
            if has_several_stores and isinstance(group, Group):
                for field in group.fields:
                    self._note_frame_shapes(group, field)
            yield group

    def warning(self) -> str | None:
        """Returns a warning if the stores hold different features. Other differences are logged."""
        stores, causes = self._attrs_by_store, []
        for name in sorted({name for attrs in stores.values() for name in attrs} - OF_STORAGE):
            values = {store: attrs[name] for store, attrs in stores.items() if name in attrs}
            if (difference := disagreement(name, values)) and describes_features(name):
                causes.append(difference)
            elif difference:
                log.warning("This attribute is not kept, since the sources differ: %s.", difference)
        for field, by_store in self._frame_shapes.items():
            fixed = {store: min(shapes) for store, shapes in by_store.items() if len(shapes) == 1}
            name = "the shape of a frame" + field_label(field, " of the ")
            if difference := disagreement(name, fixed):
                causes.append(difference)
        if not causes:
            return None
        return (
            f"the sources hold different features, and the new store mixes them: "
            f"{'; '.join(causes[:3])}. If that is not meant, convert them to separate stores."
        )

    def _note_frame_shapes(self, group: Group, field: Field) -> None:
        store = self._store_by_archive.get(group.path)
        if store is None or not field.is_array:
            return
        column = group.column(field)
        common = column.common_layout
        for layout in [common] if common else map(column.layout, range(len(group))):
            # Integers are labels or codes, not features.
            if layout and layout.frame_shape and is_float(layout.dtype):
                shapes = self._frame_shapes.setdefault(field.name, {}).setdefault(store, set())
                if len(shapes) < 2:
                    shapes.add(layout.frame_shape)


class Selection:
    """The options `ids`, `select`, `exclude` and `rename`, which all name the sources' own ids."""

    def __init__(
        self,
        ids: Iterable[str] | None,
        select: str | None,
        exclude: Iterable[str],
        rename: Mapping[str, str] | None,
    ) -> None:
        check_text("select", select)
        if not isinstance(rename, Mapping | None):
            raise UnsupportedError("rename is a dict from old ids to new ones, or a file of both.")
        self.ids = None if ids is None else dict.fromkeys(as_texts("ids", ids))
        self._select, self._exclude = select, as_texts("exclude", exclude)
        self._rename = dict(rename or {})
        as_texts("rename", [*self._rename, *self._rename.values()])
        for new_id in self._rename.values():
            encode_id(new_id)

    def __bool__(self) -> bool:
        """Whether any of the options was given."""
        return bool(self.ids is not None or self._select or self._exclude or self._rename)

    @property
    def renames(self) -> bool:
        return bool(self._rename)

    def recorded(self) -> dict[str, Any]:
        """Returns the options that were given, which a rerun must repeat."""
        given = {
            "ids": self.ids and _checksum(self.ids),
            "select": self._select,
            "exclude": self._exclude or None,
            "rename": _checksum(self._rename.items()) if self._rename else None,
        }
        return {name: value for name, value in given.items() if value is not None}

    def strip_ids(self, scan_sources: Callable[[], Scan]) -> None:
        """Strips the blanks around ids that were read from a file, unless a source has that id.

        The sources are scanned only if there are such blanks.
        """
        ids = self.ids or {}
        stripped: dict[str, str] = {
            id: id.strip() for id in ids if isinstance(id, ListedId) and id.strip() != id
        }
        if not stripped:
            return
        for group in scan_sources():
            if isinstance(group, Group):
                for id in texts_of(group.ids):
                    stripped.pop(id, None)
        self.ids = dict.fromkeys(stripped.get(id, id) for id in ids)

    def apply(self, scan: Scan) -> Scan:
        """Yields the selected items, and then a failure for each id that no source has."""
        if not self:
            yield from scan
            return
        missing_ids = dict.fromkeys([*(self.ids or ()), *self._rename])
        has_match = False
        for group in scan:
            if isinstance(group, LeftOut):
                if group.id is None or self._takes(group.id):
                    yield group
                continue
            ids = texts_of(group.ids)
            for id in ids:
                missing_ids.pop(id, None)
            if selected := group.select(list(map(self._takes, ids))):
                has_match = True
                yield selected.renamed(self._new_id) if self._rename else selected
        if self._select and not has_match:
            cause = f"the sources have no array whose id matches {self._select!r}."
            yield LeftOut(self._select, cause, is_failure=True)
        for id in missing_ids:
            yield LeftOut(id, f"the sources have no array with the id {id!r}.", is_failure=True)

    def _takes(self, id: str) -> bool:
        return (
            (self.ids is None or id in self.ids)
            and (not self._select or fnmatch.fnmatchcase(id, self._select))
            and not any(fnmatch.fnmatchcase(id, pattern) for pattern in self._exclude)
        )

    def _new_id(self, id: str) -> str:
        return self._rename.get(id, id)


def _checksum(values: Iterable[object]) -> str:
    """Returns a checksum that ignores order. Stores record it, so it must never change."""
    return f"{sum(hash_id(ascii(value).encode()) for value in values) % 2**64:016x}"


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


def _locations(sources: Any, dest: Location | None, options: Options) -> list[Location]:
    if isinstance(sources, Store):
        for view in samples_of(sources).sources:
            if view.catalog.scope.files is None:
                refuse_overlap(view.catalog.scope.root, dest)
        return archives_of(sources)
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    return [Location(path, options) for path in ([sources] if is_one else sources)]


def _scan_archive_file(caches: dict[str, Catalog], file: SourceFile, context: Context) -> Scan:
    """Scans a featstore archive, which `sources/` cannot do because it lies below `store/`."""
    choices, stem = context.choices, context.stem(file)
    choices.allow_only("a store", "datasets", "id_from", "time_axis")
    assert file.version
    for found in scan_archive(file.version, choices.takes if choices.datasets else None, caches):
        if choices.id_from and isinstance(found, Group):
            try:
                found = found.renamed(lambda id: choices.id_of(stem, id, "path"))
            except UsageError as error:  # An id that became too long fails only this file.
                raise FeatstoreError(f"{file.location}: {error}") from None
        yield found
