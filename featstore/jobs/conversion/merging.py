"""Compares the stores that a conversion merges: their attributes, and their shapes of frame."""

from collections.abc import Sequence
from typing import Any

from featstore.errors import FeatstoreError, quoted
from featstore.format.dtypes import is_float
from featstore.format.fields import Field
from featstore.groups import Group, Scan
from featstore.jobs.claim import OF_STORAGE
from featstore.jobs.report import log
from featstore.sources.context import SourceFile
from featstore.storage.access import backend_of
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME, read_settings
from featstore.store.members import describes_features, disagreement, is_store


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
            or (file.kind == "archive" and backend_of(file.location).is_local)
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
        """Passes a scan on, and notes the shapes of frame, which show what no attribute may."""
        has_several_stores = len(set(self._store_by_archive.values())) > 1
        for group in scan:
            if has_several_stores and isinstance(group, Group):
                for field in group.fields:
                    self._note_frame_shapes(group, field)
            yield group

    def warning(self) -> str | None:
        """Returns a warning if the stores hold different features. Other differences are logged."""
        differences = self._differences_in_attrs()
        causes = [text for name, text in differences.items() if describes_features(name)]
        if not causes:
            for text in differences.values():
                log.warning("The sources disagree on an attribute, which is not kept: %s.", text)
        for field, by_store in self._frame_shapes.items():
            fixed = {store: min(shapes) for store, shapes in by_store.items() if len(shapes) == 1}
            name = "the shape of a frame" + (f" of the field {quoted(field)}" if field else "")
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

    def _differences_in_attrs(self) -> dict[str, str]:
        by_store, differences = self._attrs_by_store, {}
        for name in dict.fromkeys(name for attrs in by_store.values() for name in attrs):
            values = {store: attrs[name] for store, attrs in by_store.items() if name in attrs}
            if name not in OF_STORAGE and (difference := disagreement(name, values)):
                differences[name] = difference
        return differences
