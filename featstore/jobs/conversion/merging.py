"""What the stores among a conversion's sources agree on, and where their features differ."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from featstore.errors import FeatstoreError, quoted
from featstore.format.dtypes import DType, is_float
from featstore.jobs.claim import OF_STORAGE
from featstore.jobs.report import log
from featstore.sources.context import SourceFile
from featstore.sources.items import Listed, SourceRows, SourceSample
from featstore.storage.access import backend_of
from featstore.storage.location import Location
from featstore.storage.settings import SETTINGS_NAME, read_settings
from featstore.store.members import is_store
from featstore.store.mixtures import describes_features, disagreement


class Merge:
    def __init__(self, sources: Sequence[Location], files: Sequence[SourceFile]) -> None:
        named = [(at, read_settings(at).get("attrs", {}) if is_store(at) else {}) for at in sources]
        self._named = [attrs for _, attrs in named]
        self._attrs = {str(at): attrs for at, attrs in named if attrs}
        # Stores also come as a glob, as one folder that holds them, or as their archives.
        roots = {
            str(file.location.parent): file.location.parent
            for file in files
            if file.name.endswith(f"/{SETTINGS_NAME}")
            or (file.kind == "archive" and backend_of(file.location).has_cheap_requests)
        }
        for name, root in roots.items():
            try:
                self._attrs.setdefault(name, read_settings(root).get("attrs", {}))
            except FeatstoreError as error:
                log.warning("%s", error)
        self._stores = {
            file.location.key: str(file.location if file.is_named else file.location.parent)
            for file in files
            if file.kind == "archive"
        }
        # By field, or None for plain arrays, and then by store.
        self._frames: dict[str | None, dict[str, set[tuple[int, ...]]]] = {}

    def shared_attrs(self) -> dict[str, Any]:
        """Those on which all sources agree, if they are stores."""
        first = self._named[0] if self._named else {}
        return {k: v for k, v in first.items() if all(a.get(k) == v for a in self._named)}

    def watch(self, items: Iterable[Listed]) -> Iterator[Listed]:
        """Notes the shapes of each store's frames, which also tell where no attribute does."""
        for item in items:
            if item.versions and (store := self._stores.get(item.versions[0].location.key)):
                for field, shape, dtype in _frames(item):
                    if shape and dtype is not None and is_float(dtype):  # Not labels or codes.
                        frames = self._frames.setdefault(field, {}).setdefault(store, set())
                        if len(frames) < 2:
                            frames.add(shape)
            yield item

    def warning(self) -> str | None:
        """Of features that differ. Other attributes that the new store loses are only logged."""
        differences = {}
        for name in dict.fromkeys(name for attrs in self._attrs.values() for name in attrs):
            values = {at: attrs[name] for at, attrs in self._attrs.items() if name in attrs}
            if name not in OF_STORAGE and (difference := disagreement(name, values)):
                differences[name] = difference
        causes = [text for name, text in differences.items() if describes_features(name)]
        if not causes:
            for text in differences.values():
                log.warning("The sources disagree on an attribute, which is not kept: %s.", text)
        for field, stores in self._frames.items():
            frames = {at: min(shapes) for at, shapes in stores.items() if len(shapes) == 1}
            name = "the shape of a frame" + (f" of the field {quoted(field)}" if field else "")
            causes += filter(None, [disagreement(name, frames)])
        if not causes:
            return None
        return (
            f"the sources hold different features, and the new store mixes them: "
            f"{'; '.join(causes[:3])}. If that is not meant, convert them to separate stores."
        )


def _frames(item: Listed) -> list[tuple[str | None, tuple[int, ...] | None, DType | None]]:
    """The field, the shape of a frame and the dtype of each array."""
    if isinstance(item, SourceRows):
        names = {field.slot: field.name for field in item.table.fields}
        layouts = enumerate(item.table.layouts)
        return [(names.get(slot), layout.shape[1:], layout.dtype) for slot, layout in layouts]
    arrays = item.arrays().items() if isinstance(item, SourceSample) else [(None, item)]
    return [(field, array.frame_shape, array.dtype) for field, array in arrays]
