"""Exports to HDF5: in a layout of ours, or in the one that the store was converted from."""

import json
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from featstore.commands.contents import FieldValue
from featstore.commands.export.flat_files import (
    SPECIAL,
    OutputFolder,
    escaped,
    field_file_name,
    hashed,
)
from featstore.commands.export.targets import Export, Item
from featstore.errors import CorruptError, UnsupportedError
from featstore.format.fields import FieldKind, joined_name
from featstore.jobs.interrupts import holding_interrupts
from featstore.sources.hdf5.reader import TIME_AXIS_ATTR
from featstore.sources.hdf5.samples import LAYOUT_ATTR

_MAX_NAME = 60_000  # bytes; near 64 KiB, HDF5 crashes
_MAX_RANK = 32
_DTYPES = {bool: ("?",), int: ("i8", "u8"), float: ("f8",)}
_LAYOUT_PARTS = {"samples": str, "attribute_fields": list, "attrs": dict, "datasets": dict}


def write_hdf5(export: Export) -> None:
    """Writes the dataset `ID` for a plain array, and `ID/FIELD` for each field of a sample.

    Samples that `convert --samples` made from HDF5 get the layout that they had there. One that
    was a file is a file again, unless the destination is named as a single HDF5 file.
    """
    attrs, layout = export.store.attrs, export.store.attrs.get(LAYOUT_ATTR)
    if not (
        export.store.fields
        and isinstance(layout, dict)
        and all(isinstance(layout.get(name), kind) for name, kind in _LAYOUT_PARTS.items())
    ):
        return _write_file(export, attrs, None)
    attrs = {name: one for name, one in attrs.items() if name not in (LAYOUT_ATTR, "conversion")}
    if layout["samples"] != "/" or export.dest.name.endswith((".h5", ".hdf5", ".hdf")):
        return _write_file(export, attrs, layout)
    export.drop_store_attrs(attrs)
    folder = OutputFolder(export, ".h5")

    def add(item: Item) -> str:
        name = folder.free_name(item.id)
        with folder.open(name) as draft, h5py.File(draft, "w", libver="v108") as file:
            _write_as_source(file, item, layout["attribute_fields"])
        return name

    export.write_all(add, keeps_metadata=True)


def _write_file(export: Export, attrs: dict[str, Any], layout: dict[str, Any] | None) -> None:
    altered = set[str]()
    attrs = _hdf5_attrs(attrs, altered)
    export.report.store_attrs = sorted(altered)
    parts = [] if layout else export.rename_fields(field_file_name)

    def add(item: Item) -> str:
        name = _path_of(item.id, export.store)
        id_attrs = {} if name == item.id else {"featstore_id": item.id}
        try:
            if layout:
                with holding_interrupts():
                    group = file.create_group(name)
                    group.attrs.update(_hdf5_attrs(id_attrs, set()))
                _write_as_source(group, item, layout["attribute_fields"])
            else:
                _write_item(file, name, parts, item, id_attrs)
        except Exception:
            with holding_interrupts():
                if name in file:
                    del file[name]
            raise
        return name

    with ExitStack() as stack:
        with holding_interrupts():
            file = h5py.File(export.open(export.dest), "w", libver="v108")
            stack.callback(_close, file)
            file.attrs.update(attrs)
        export.write_all(add, keeps_metadata=True)
        if layout:
            _restore_rest(file, layout)


def _close(file: Any) -> None:
    try:
        with holding_interrupts():
            file.close()
    except SystemError as error:  # On Python 3.14, h5py wraps a write that failed.
        raise error.__cause__ or error from None


def _write_item(file: Any, name: str, parts: list[str], item: Item, ours: dict[str, str]) -> None:
    """Writes an item in our layout. `parts` names its fields, and `ours` adds attributes."""
    attrs = _hdf5_attrs(item.attrs, item.altered, {*ours, TIME_AXIS_ATTR})
    for value, part in zip(item.values, parts, strict=True):
        labels = {"featstore_field": value.field.name} if part != value.field.name else {}
        if value.field.is_string:
            labels["featstore_kind"] = value.field.kind.value
        value = item.for_numpy(value, h5py.string_dtype())
        _write_dataset(file, joined_name(name, part), value, labels)
    if attrs or ours:
        with holding_interrupts():
            file[name].attrs.update(attrs | _hdf5_attrs(ours, set()))


def _write_dataset(group: Any, name: str, value: FieldValue, labels: dict[str, Any]) -> None:
    if value.time_axis:
        labels = labels | {TIME_AXIS_ATTR: value.time_axis}
    dataset = None
    for frames, values in value.pieces:
        with holding_interrupts():
            if values.shape == value.shape:  # h5py is several times quicker without a selection.
                dataset = group.create_dataset(name, data=values, dtype=value.dtype)
                continue
            if dataset is None:
                dataset = group.create_dataset(name, value.shape, value.dtype)
            dataset[(*[slice(None)] * value.time_axis, frames)] = values
    with holding_interrupts():  # h5py would swallow a Ctrl-C that came while the dataset closes.
        if labels and dataset is not None:
            dataset.attrs.update(_hdf5_attrs(labels, set()))
        del dataset


def _path_of(id: str, ids: Container[str]) -> str:
    """Returns an id's path in HDF5. A slash makes a group, unless that group is an id too."""
    parts = id.split("/")
    groups = accumulate(parts[:-1], lambda above, part: f"{above}/{part}")
    is_valid_name = not SPECIAL.search(id) and not {"", ".", ".."} & set(parts)
    name = id if is_valid_name and not any(group in ids for group in groups) else escaped(id)
    return name if len(name.encode()) <= _MAX_NAME else hashed(id)


def _write_as_source(group: Any, item: Item, attribute_fields: list[str]) -> None:
    """Writes a sample as its source had it. The `attribute_fields` were attributes there."""
    inner = item.attrs.get(LAYOUT_ATTR)  # the attributes of the group's members, by their paths
    is_ours = isinstance(inner, dict) and all(isinstance(one, dict) for one in inner.values())
    own = {name: one for name, one in item.attrs.items() if not (is_ours and name == LAYOUT_ATTR)}
    attrs = _hdf5_attrs(own, item.altered)
    names = [value.field.name for value in item.values]
    for name, value in zip(names, item.values, strict=True):
        value = item.for_numpy(value, h5py.string_dtype())
        if name not in attribute_fields:
            safe = _path_of(name, names)  # The source's own % needs no escaping.
            _write_dataset(group, name if safe == name.replace("%", "%25") else safe, value, {})
        elif value.field.kind is FieldKind.BYTES:
            attrs[name] = np.bytes_(value.whole().tobytes())
        else:
            attrs[name] = value.whole()
    try:
        with holding_interrupts():
            group.attrs.update(attrs)
            _restore_attrs(group, inner if is_ours and inner else {})
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"HDF5 cannot hold its attributes: {error}") from None


def _restore_rest(file: Any, layout: dict[str, Any]) -> None:
    """Writes the small datasets and the attributes that the source had outside its samples."""
    try:
        with holding_interrupts():
            for path, kept in layout["datasets"].items():
                file[path] = _restored_dataset(kept)
            _restore_attrs(file, layout["attrs"])
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise CorruptError(f"the store's attribute {LAYOUT_ATTR!r} is malformed: {error}") from None


def _restore_attrs(group: Any, by_path: Mapping[str, Any]) -> None:
    for path, attrs in by_path.items():
        path = path.strip("/") or "."
        member = group[path] if path in group else group.create_group(path)
        member.attrs.update(_hdf5_attrs(attrs, set()))


def _restored_dataset(kept: Mapping[str, Any]) -> Any:
    """Returns the values of a small dataset that the conversion kept in the store's attributes."""
    dtype = h5py.string_dtype() if kept["dtype"] == "text" else np.dtype(kept["dtype"])
    values = kept["values"]
    if dtype.kind in "SO":
        encoding = "latin-1" if kept.get("encoding") == "latin-1" else "utf-8"
        values = [text.encode(encoding) for text in np.array(values, object).flat]
    return np.array(values, dtype).reshape(kept["shape"])


def _hdf5_attrs(
    attrs: Mapping[str, Any], altered: set[str], reserved: Container[str] = ()
) -> dict[str, Any]:
    """Returns attributes as HDF5 can hold them exactly, under names that are not `reserved`."""
    kept: dict[str, Any] = {}
    for name, value in attrs.items():
        if not name or not _is_text(name) or name in reserved:
            altered.add("renamed_attrs")
            encoded = quote(name, errors="surrogatepass")
            name = "%" + name if encoded == name else encoded
            while name in attrs or name in kept:
                name = "%" + name
        if len(name.encode()) > _MAX_NAME:
            raise UnsupportedError("an attribute's name is too long for HDF5.")
        kept[name] = _as_hdf5_type(value)
        if kept[name] is None:
            altered.add("json_attrs")
            kept[name] = json.dumps(value)
    return kept


def _as_hdf5_type(value: Any) -> Any:
    """Returns a JSON value in a type that HDF5 has, or None if there is no such type.

    The dtype is chosen here, because NumPy would make floats of `[2**63, 5]`.
    """
    kinds = set(map(type, _leaves(value)))
    if isinstance(value, list) and not kinds and value:
        kinds = {float}  # It holds empty lists only, which have a shape but no type.
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind is str:
        cells = np.array(value, object)
        is_regular = cells.ndim <= _MAX_RANK and set(map(type, cells.flat)) == {str}
        return value if is_regular and all(map(_is_text, _leaves(value))) else None
    for dtype in _DTYPES.get(kind, ()):
        # Older releases of NumPy would wrap a negative number around.
        if dtype != "u8" or min(_leaves(value)) >= 0:
            with suppress(OverflowError, ValueError):  # too large, or ragged
                array = np.array(value, dtype)
                return array if array.ndim <= _MAX_RANK else None
    return None


def _leaves(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):
            yield from _leaves(item)
        else:
            yield item


def _is_text(text: str) -> bool:
    """Returns whether HDF5 can hold the text: as UTF-8, with no NUL in it."""
    return "\0" not in text and text.encode(errors="replace").decode() == text
