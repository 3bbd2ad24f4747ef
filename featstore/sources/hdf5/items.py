"""Turns the datasets of any HDF5 file into items, as the choices say."""

import posixpath
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.errors import FeatstoreError, UsageError, quoted
from featstore.format.layout import Array
from featstore.sources.choices import Choices
from featstore.sources.handles import borrow_hdf5
from featstore.sources.hdf5.elsewhere import other_files
from featstore.sources.hdf5.reader import TIME_AXIS_ATTR, Hdf5File, hdf5_call, mend_vlen
from featstore.sources.hdf5.signature import end_of_hdf5
from featstore.sources.hdf5.walk import (
    FILE_ATTRS,
    GROUP_ATTRS,
    Node,
    find_dataset,
    read_attrs,
    walk_datasets,
)
from featstore.sources.items import (
    RAW_FLOATS,
    Found,
    LeftOut,
    SourceItem,
    depending_on,
    raw_floats,
    slice_of_array,
)
from featstore.sources.leftovers import leftover
from featstore.sources.parts import Dense, numbered_ids, part_item, row_blocks, row_ranges
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location

_NAMES_AT_ONCE = 4096
_HIDDEN_ATTR = "the value that its group or file has, since the dataset has one of its own"


def hdf5_items(location: Location, stem: str, choices: Choices) -> Found:
    if choices.columns:
        raise UsageError("--columns is for tables. In HDF5, choose with --datasets.")
    with closing(Hdf5File(open_source(location), roomy=True)) as file:
        lister = Lister(file, choices)
        for node in walk_datasets(file):
            if isinstance(node, LeftOut):
                if node.reason != {"stem": FILE_ATTRS, "group": GROUP_ATTRS}.get(
                    choices.id_from or ""
                ):
                    yield node
            elif choices.takes(node.path) and not lister.is_table(node):
                yield from lister.items(node, choices.id_of(stem, node.path, "path"))
        yield from rest_of(file)


def rest_of(file: Hdf5File) -> Iterator[LeftOut]:
    source = file.source
    if rest := leftover(
        str(source.location), source.read, end_of_hdf5(source), source.size, "HDF5"
    ):
        yield rest


def dataset_items(id: str, origin: str, location: Location, path: str, choices: Choices) -> Found:
    """One dataset, as an `.scp` file names it."""
    with borrow_hdf5(location) as file:
        node = find_dataset(file, path)
        if node is None or node.kind not in ("dense", "lilcom"):
            raise UsageError(f"{location}: it has no numeric dataset {quoted(path)}.")
        found = list(Lister(file, choices).items(node, id))
    return (
        item._replace(origin=origin) if isinstance(item, SourceItem) else item for item in found
    )


class Lister:
    def __init__(self, file: Hdf5File, choices: Choices) -> None:
        self._file, self._choices, self._location = file, choices, file.source.location
        self._tables = [name.lstrip("/") for name in (choices.names, choices.ranges) if name]
        self._versions: dict[str, FileVersion] = {}

    def is_table(self, node: Node) -> bool:
        return any(f"/{node.path}".endswith(f"/{name}") for name in self._tables)

    def items(self, node: Node, id: str) -> Found:
        if node.kind not in ("dense", "vlen", "lilcom"):
            yield (
                raw_floats(node.place)
                if node.kind == RAW_FLOATS
                else LeftOut(node.place, node.kind)
            )
            return
        tables = (self._table_if_any(node, name) for name in self._tables)
        versions, has_any = self._elsewhere([node, *filter(None, tables)]), False
        found = self._items(node, id)
        for item in depending_on(found, *versions) if versions else found:
            has_any = True
            yield item
        if not has_any:
            yield LeftOut(node.place, "a dataset with no rows")

    def _elsewhere(self, nodes: list[Node]) -> tuple[FileVersion, ...]:
        """The other files that these datasets lie in. Reading reports one that is missing."""
        found = {}
        for node in nodes:
            with suppress(FeatstoreError), hdf5_call(node.place):
                home = self._file.number
                for path in other_files(node.place, self._location, node.path, home, node.handle):
                    if path not in self._versions:
                        self._versions[path] = FileVersion.now(Location(path))
                    found[path] = self._versions[path]
        return tuple(found.values())

    def _items(self, node: Node, id: str) -> Found:
        choices = self._choices
        attrs, left_out = self._attrs(node)
        yield from left_out
        if node.kind == "vlen":
            yield from self._elements(node, id, attrs)
        elif node.kind == "dense" and node.shape and (choices.rows or choices.ranges):
            yield from self._parts(node, id, attrs)
        elif choices.names:
            raise UsageError("--names needs --rows, --lengths, --bounds or --ends.")
        else:
            yield self._whole(node, id, attrs)

    def _whole(self, node: Node, id: str, attrs: dict[str, Any]) -> SourceItem:
        if node.kind == "dense":
            choices = self._choices
            if isinstance(attrs.get(TIME_AXIS_ATTR), int) and not choices.transpose:
                recorded = attrs.pop(TIME_AXIS_ATTR)
                choices = (
                    replace(choices, time_axis=recorded) if choices.time_axis is None else choices
                )
            return part_item(id, self._dense(node), choices, None, attrs)
        self._choices.warn_of_lilcom()
        fetch = partial(_fetch_lilcom, node.place, self._location, node.path)
        return SourceItem(id, node.place, fetch, attrs=attrs, time_axis=self._choices.time_axis)

    def _attrs(self, node: Node) -> tuple[dict[str, Any], list[LeftOut]]:
        """An array that stands for its group or its file gets their attributes too."""
        attrs, left_out = read_attrs(node.place, node.handle)
        owner = {"group": posixpath.dirname(node.path), "stem": ""}.get(self._choices.id_from or "")
        if owner is not None:
            with hdf5_call(node.place):
                group = self._file.open(f"/{owner}".encode(errors="surrogateescape"))
            inherited, more = read_attrs(node.place, group)
            more += [
                LeftOut(f"{node.place}, attribute {quoted(name)}", _HIDDEN_ATTR)
                for name in inherited.keys() & attrs
                if repr(inherited[name]) != repr(attrs[name])
            ]
            return inherited | attrs, left_out + more
        return attrs, left_out

    def _dense(self, node: Node) -> Dense:
        read = partial(_read_box, node.place, self._location, node.path)
        dense = Dense(node.place, node.shape, node.dtype, read)
        return dense.transposed() if self._choices.transpose else dense

    def _elements(self, node: Node, id: str, attrs: dict[str, Any]) -> Iterator[SourceItem]:
        ids = self._ids(node, id, node.size) if node.shape else iter([id])
        for index, name in zip(np.ndindex(node.shape), ids, strict=False):
            place = f"{node.place}, element {','.join(map(str, index))}"
            fetch = partial(_fetch_element, place, self._location, node.path, index, node.dtype)
            yield SourceItem(name, place, fetch, attrs=attrs)

    def _parts(self, node: Node, id: str, attrs: dict[str, Any]) -> Found:
        dense, choices = self._dense(node), self._choices
        if not choices.ranges:
            yield from row_blocks(dense, choices, self._ids(node, id, dense.shape[0]), attrs)
            return
        table = self._table(node, choices.ranges)
        values = self._file.read(table.place, table.path, ())
        values = values.T if choices.transpose else values
        ranges = row_ranges(node.place, values, dense.shape[0], choices)
        for (start, stop), name in zip(ranges, self._ids(node, id, len(ranges)), strict=False):
            yield part_item(name, dense, choices, (int(start), int(stop)), attrs)

    def _ids(self, node: Node, id: str, total: int) -> Iterator[str]:
        if not self._choices.names:
            yield from numbered_ids(id)
            return
        table = self._table(node, self._choices.names)
        if (
            table.size != total
            or not table.shape
            or (table.kind != "text" and table.dtype.kind not in "iu")
        ):
            raise UsageError(
                f"{node.place}: it has {total:,} parts, but {table.path} is not {total:,} names: "
                f"it is {table.dtype} of shape {table.shape}. Choose datasets with --datasets."
            )
        # Several datasets may share the names, unless the user chose this one alone.
        is_alone = len(self._choices.datasets) == 1 and not set("*?[") & set(
            self._choices.datasets[0]
        )
        suffix = (
            "" if is_alone or not self._has_sibling(node) else f"/{posixpath.basename(node.path)}"
        )
        for start in range(0, table.shape[0], _NAMES_AT_ONCE):
            names = self._file.read(
                table.place, table.path, (slice(start, start + _NAMES_AT_ONCE),)
            )
            for name in names.reshape(-1).tolist():
                text = name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
                yield f"{text}{suffix}"

    def _has_sibling(self, node: Node) -> bool:
        folder = posixpath.dirname(node.path)
        with hdf5_call(node.place):
            group = self._file.open(f"/{folder}".encode(errors="surrogateescape"))
            paths = [posixpath.join(folder, n.decode(errors="surrogateescape")) for n in group]
        others = (find_dataset(self._file, p) for p in paths if self._choices.takes(p))
        return any(
            other
            and other.path != node.path
            and other.kind in ("dense", "vlen")
            and not self.is_table(other)
            for other in others
        )

    def _table(self, node: Node, name: str) -> Node:
        if table := self._table_if_any(node, name):
            return table
        raise UsageError(f"{node.place}: there is no dataset {quoted(name)} beside or above it.")

    def _table_if_any(self, node: Node, name: str) -> Node | None:
        """Looks beside the dataset, then in each group above it."""
        folder = node.path
        while folder:
            folder = posixpath.dirname(folder)
            if table := find_dataset(self._file, posixpath.join(folder, name)):
                return table
        return None


def _read_box(place: str, location: Location, path: str, box: tuple[slice, ...]) -> Array:
    with borrow_hdf5(location) as file:
        return file.read(place, path, box)


def _fetch_lilcom(
    place: str, location: Location, path: str, start: int | None, stop: int | None
) -> Slice:
    with borrow_hdf5(location) as file:
        return file.fetch(place, path, start, stop)


def _fetch_element(
    place: str,
    location: Location,
    path: str,
    index: tuple[int, ...],
    element: np.dtype[Any],
    start: int | None,
    stop: int | None,
) -> Slice:
    with borrow_hdf5(location) as file:
        return slice_of_array(place, mend_vlen(file.read(place, path, index), element), start, stop)
