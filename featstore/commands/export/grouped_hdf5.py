"""Gives a store that `convert --samples` made of HDF5 its layout back."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from featstore.commands.export import formats, names
from featstore.commands.export.hdf5_attrs import hdf5_attrs
from featstore.commands.export.sample_formats import field_with_text
from featstore.commands.stored_samples import StoredSample
from featstore.errors import CorruptError, UnsupportedError
from featstore.format.fields import FieldKind
from featstore.jobs.interrupts import holding_interrupts
from featstore.sources.hdf5.samples import LAYOUT_ATTR
from featstore.storage.drafts import Draft
from featstore.storage.location import Location
from featstore.store.store import Store

_SUFFIXES = (".h5", ".hdf5", ".hdf")


def has_layout(store: Store) -> bool:
    layout = store.attrs.get(LAYOUT_ATTR)
    kinds = {"samples": str, "attribute_fields": list, "attrs": dict, "datasets": dict}
    return isinstance(layout, dict) and all(isinstance(layout.get(n), k) for n, k in kinds.items())


def target_for(
    dest: Location, store: Store, outputs: formats.Outputs
) -> "GroupedFile | GroupedFolder":
    """A sample that was a file is one again, unless `dest` is named as a file."""
    is_folder = store.attrs[LAYOUT_ATTR]["samples"] == "/" and not dest.name.endswith(_SUFFIXES)
    return (GroupedFolder if is_folder else GroupedFile)(dest, store, outputs)


class GroupedFile(formats.Hdf5Target):
    def __init__(self, dest: Location, store: Store, outputs: formats.Outputs) -> None:
        super().__init__(dest, store, outputs, _own_attrs(store))
        self._layout = store.attrs[LAYOUT_ATTR]

    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        name = names.hdf5_name(sample.id, self._store)
        attrs = {formats.ID_ATTR: sample.id} if name != sample.id else {}
        with self._new_group(name, attrs) as group:
            return name, _fill(group, sample, self._layout["attribute_fields"])

    def finish(self) -> None:
        try:
            with holding_interrupts():
                for path, kept in self._layout["datasets"].items():
                    self._file[path] = _values(kept)
                _restore_attrs(self._file, self._layout["attrs"])
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise CorruptError(
                f"the store's attribute {LAYOUT_ATTR!r} is malformed: {error}"
            ) from None
        super().finish()


class GroupedFolder(formats.NpyTarget):
    suffix = ".h5"

    def __init__(self, dest: Location, store: Store, outputs: formats.Outputs) -> None:
        super().__init__(dest, store, outputs)
        self.altered = formats.dropped(_own_attrs(store))
        self._attribute_fields = store.attrs[LAYOUT_ATTR]["attribute_fields"]

    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        name = self._free_name(sample.id)
        with Draft(self._folder) as draft:
            with h5py.File(draft.file, "w", libver="v108") as file:
                altered = _fill(file, sample, self._attribute_fields)
            self._publish(draft, name)
        return name, altered


def _own_attrs(store: Store) -> dict[str, Any]:
    return {n: value for n, value in store.attrs.items() if n not in (LAYOUT_ATTR, "conversion")}


def _fill(group: Any, sample: StoredSample, attribute_fields: list[str]) -> set[str]:
    inner = sample.attrs.get(LAYOUT_ATTR)
    is_ours = isinstance(inner, dict) and all(isinstance(one, dict) for one in inner.values())
    attrs, altered = hdf5_attrs(
        {n: v for n, v in sample.attrs.items() if not (is_ours and n == LAYOUT_ATTR)}
    )
    fields = [stored.field.name for stored in sample.fields]
    for stored in sample.fields:
        info, pieces, retyped = field_with_text(sample, stored, h5py.string_dtype())
        altered |= retyped
        if (name := stored.field.name) in attribute_fields:
            parts = [values for _, values in pieces] or [np.empty(info.shape, info.dtype)]
            value = np.concatenate(parts, info.time_axis) if info.shape else parts[0]
            attrs[name] = (
                np.bytes_(value.tobytes()) if stored.field.kind is FieldKind.BYTES else value
            )
        else:
            safe = names.hdf5_name(name, fields)  # The source's own % needs no escaping.
            path = name if safe == name.replace("%", "%25") else safe
            formats.write_dataset(group, path, info, pieces, {})
    try:
        with holding_interrupts():
            group.attrs.update(attrs)
            _restore_attrs(group, inner if is_ours and inner else {})
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"HDF5 cannot hold its attributes: {error}") from None
    return altered


def _restore_attrs(group: Any, by_path: Mapping[str, Any]) -> None:
    for path, attrs in by_path.items():
        path = path.strip("/") or "."
        (group[path] if path in group else group.create_group(path)).attrs.update(
            hdf5_attrs(attrs)[0]
        )


def _values(kept: Mapping[str, Any]) -> Any:
    dtype = h5py.string_dtype() if kept["dtype"] == "text" else np.dtype(kept["dtype"])
    values = kept["values"]
    if dtype.kind in "SO":
        encoding = "latin-1" if kept.get("encoding") == "latin-1" else "utf-8"
        values = [text.encode(encoding) for text in np.array(values, object).flat]
    return np.array(values, dtype).reshape(kept["shape"])
