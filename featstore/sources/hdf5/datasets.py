"""Scans the datasets of any HDF5 file as plain arrays: whole, or cut as the choices say."""

import posixpath
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.columns import slice_of_array
from featstore.errors import FeatstoreError, UsageError, quoted
from featstore.format.layout import Array
from featstore.groups import LeftOut
from featstore.runs import PAGE_IDS
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Dense, dense_value, numbered_ids, scan_rows
from featstore.sources.files import borrow_whole
from featstore.sources.hdf5.nodes import DENSE, GROUP, LILCOM, TEXT, VLEN, Node, Tree, mend_vlen
from featstore.sources.hdf5.reader import TIME_AXIS_ATTR, hdf5_call
from featstore.sources.references import References
from featstore.sources.values import FileScan, Value, array_item, with_versions
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location

_HIDDEN_ATTR = "the value that its group or file has, since the dataset has one of its own"


def scan_datasets(source: SourceFile, context: Context) -> FileScan:
    choices, stem = context.choices, context.stem(source)
    if choices.columns:
        raise UsageError("--columns is for tables. In HDF5, choose with --datasets.")
    with closing(Tree(source.location)) as file:
        scanner = DatasetScanner(file, choices, context.references)
        for _, node in file.walk():
            if isinstance(node, LeftOut):
                yield node
            elif node.kind == GROUP:
                owner, rule = ("a group's", "group") if node.path else ("the file's own", "stem")
                if node.has_attrs and choices.id_from != rule:
                    yield LeftOut(node.origin, f"{owner} attributes, which --id-from {rule} keeps")
            elif choices.takes(node.path) and not scanner.is_table(node):
                yield from scanner.scan(node, choices.id_of(stem, node.path, "path"))
        yield from file.trailing_bytes()


def scan_dataset(
    id: str, location: Location, path: str, choices: Choices, references: References
) -> FileScan:
    """Scans one dataset, which a line of an `.scp` file names."""
    with borrow_whole(location, Tree) as file:
        node = file.find(path)
        if node is None or node.kind not in (DENSE, LILCOM):
            raise UsageError(f"{location}: it has no numeric dataset {quoted(path)}.")
        return iter(list(DatasetScanner(file, choices, references).scan(node, id)))


class DatasetScanner:
    """Turns the datasets of one open file into items."""

    def __init__(self, file: Tree, choices: Choices, references: References) -> None:
        self._file, self._choices, self._references = file, choices, references
        self._location = file.source.location
        names = filter(None, (choices.names, choices.ranges))
        self._tables = tuple("/" + name.lstrip("/") for name in names)  # the ends of their paths

    def is_table(self, node: Node) -> bool:
        """Returns whether the dataset holds the names or the ranges of another's parts."""
        return f"/{node.path}".endswith(self._tables)

    def scan(self, node: Node, id: str) -> FileScan:
        choices = self._choices
        if node.kind not in (DENSE, VLEN, LILCOM):
            yield node.left_out(id)
            return
        attrs, left_out = self._attrs(node)
        yield from node.unwritten_parts() + left_out
        if node.kind == VLEN:
            scan = self._elements(node, id, attrs)
        elif node.kind == DENSE and node.shape and (choices.rows or choices.ranges):
            scan = self._parts(node, id, attrs)
        elif choices.names:
            raise UsageError("--names needs --rows, --lengths, --bounds or --ends.")
        else:
            scan = iter([array_item(id, node.origin, self.whole(node, attrs), attrs)])
        if node.offset is None or self._tables:
            scan = with_versions(scan, *self.other_files(node))
        yield next(scan, None) or LeftOut(node.origin, "a dataset with no rows")
        yield from scan

    def whole(self, node: Node, attrs: dict[str, Any]) -> Value:
        """Returns a dataset as one value. A time axis that `export` recorded leaves `attrs`."""
        time_axis = self._choices.time_axis
        if node.kind == LILCOM:
            self._choices.warn_of_lilcom()
            return Value(self._reader(node, _fetch_lilcom), None, node.path, time_axis)
        if isinstance(attrs.get(TIME_AXIS_ATTR), int) and not self._choices.transpose:
            recorded = attrs.pop(TIME_AXIS_ATTR)
            time_axis = recorded if time_axis is None else time_axis
        return dense_value(self._dense(node), time_axis, node.path)

    def other_files(self, dataset: Node) -> list[FileVersion]:
        """Returns the other files that a dataset or its tables lie in, but for missing ones."""
        tables = (self._file.find_near(dataset, name[1:]) for name in self._tables)
        found: dict[str, FileVersion] = {}
        for node in [dataset, *filter(None, tables)]:
            with suppress(FeatstoreError), hdf5_call(node.origin):  # Reading it reports the error.
                for path in self._file.other_files(node.origin, node.path, node.handle):
                    found[path] = self._references.linked(path)
        return list(found.values())

    def _attrs(self, node: Node) -> tuple[dict[str, Any], list[LeftOut]]:
        """Returns a dataset's attributes, with those of the group or file that gives its id."""
        attrs, left_out = node.attrs()
        if self._choices.id_from not in ("group", "stem"):
            return attrs, left_out
        owner = posixpath.dirname(node.path) if self._choices.id_from == "group" else ""
        inherited, more = self._file.group(owner)._replace(origin=node.origin).attrs()
        for name in inherited.keys() & attrs:
            if repr(inherited[name]) != repr(attrs[name]):
                more.append(LeftOut(f"{node.origin}, attribute {quoted(name)}", _HIDDEN_ATTR))
        return inherited | attrs, left_out + more

    def _reader(self, node: Node, read: Any, *arguments: Any) -> "partial[Any]":
        """Returns a function that calls `read(location, origin, path, ...)` in a worker."""
        return partial(read, self._location, node.origin, node.path, *arguments)

    def _dense(self, node: Node) -> Dense:
        # Opening a small dataset again would take longer than the rest, so it is read by offset.
        read = self._reader(node, _read_box) if node.offset is None else self._location
        dense = Dense(node.origin, node.shape, node.dtype, read, node.offset or 0)
        return dense.transposed() if self._choices.transpose else dense

    def _elements(self, node: Node, id: str, attrs: dict[str, Any]) -> FileScan:
        ids = self._ids(node, id, node.size) if node.shape else iter([id])
        for index, name in zip(np.ndindex(node.shape), ids, strict=False):
            origin = f"{node.origin}, element {','.join(map(str, index))}"
            fetch = self._reader(node._replace(origin=origin), _fetch_element, index, node.dtype)
            yield array_item(name, origin, Value(fetch, time_axis=0), attrs)  # It has one axis.

    def _parts(self, node: Node, id: str, attrs: dict[str, Any]) -> FileScan:
        dense, choices = self._dense(node), self._choices
        if not choices.ranges:
            ids = self._ids(node, id, dense.shape[0])
            yield from scan_rows(ids, dense, choices.time_axis, attrs)
            return
        table = self._table(node, choices.ranges)
        values = self._file.read(table.origin, table.path, ())
        values = values.T if choices.transpose else values
        ranges = row_ranges(node.origin, values, dense.shape[0], choices)
        for (start, stop), name in zip(ranges, self._ids(node, id, len(ranges)), strict=False):
            corner = [int(start)] + [0] * (len(dense.shape) - 1)
            part = dense.window(corner, (int(stop - start), *dense.shape[1:]))
            value = dense_value(part, choices.time_axis)
            yield array_item(name, f"{node.origin}, row {start}", value, attrs)

    def _ids(self, node: Node, id: str, total: int) -> Iterator[str]:
        """Yields an id for each of a dataset's parts: from `--names`, or else numbered."""
        if not self._choices.names:
            yield from numbered_ids(id)
            return
        table = self._table(node, self._choices.names)
        is_names = table.shape and (table.kind == TEXT or table.dtype.kind in "iu")
        if table.size != total or not is_names:
            raise UsageError(
                f"{node.origin}: it has {total:,} parts, but {table.path} is not {total:,} names: "
                f"it is {table.dtype} of shape {table.shape}. Choose datasets with --datasets."
            )
        # Several datasets may share the names, unless the user chose this one alone.
        patterns = self._choices.datasets
        is_alone = len(patterns) == 1 and not set("*?[") & set(patterns[0])
        is_shared = not is_alone and self._has_sibling(node)
        suffix = f"/{posixpath.basename(node.path)}" if is_shared else ""
        for start in range(0, table.shape[0], PAGE_IDS):
            names = self._file.read(table.origin, table.path, (slice(start, start + PAGE_IDS),))
            for name in names.reshape(-1).tolist():
                text = name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
                yield f"{text}{suffix}"

    def _has_sibling(self, node: Node) -> bool:
        """Returns whether another chosen dataset in the same group would get the same names."""
        paths = self._file.group(posixpath.dirname(node.path)).member_paths()
        others = (self._file.find(p) for p in paths if p != node.path and self._choices.takes(p))
        return any(one and one.kind in (DENSE, VLEN) and not self.is_table(one) for one in others)

    def _table(self, node: Node, name: str) -> Node:
        if table := self._file.find_near(node, name):
            return table
        raise UsageError(f"{node.origin}: there is no dataset {quoted(name)} beside or above it.")


def row_ranges(origin: str, table: Array, total: int, choices: Choices) -> Array:
    """Returns each part's start and stop row, from a table of lengths, of pairs or of ends.

    The parts must cover all `total` rows of the matrix.
    """
    if table.dtype.kind not in "iuf" or (table != np.floor(table)).any():
        raise UsageError(f"{origin}: {choices.ranges} does not hold whole numbers.")
    table = table.astype(np.int64)
    if choices.lengths and table.ndim == 2 and choices.length_column is not None:
        if not 0 <= choices.length_column < table.shape[1]:
            raise UsageError(f"{origin}: {choices.lengths} has only {table.shape[1]} columns.")
        table = table[:, choices.length_column]
    if not choices.bounds and table.ndim == 2 and 1 in table.shape:
        table = table.reshape(-1)
    if (table.ndim, table.shape[1:]) != ((2, (2,)) if choices.bounds else (1, ())):
        advice = " Choose one with --length-column." if choices.lengths else ""
        columns = "two columns" if choices.bounds else "one column"
        raise UsageError(
            f"{origin}: {choices.ranges} has shape {table.shape}, not {columns}.{advice}"
        )

    if choices.bounds:
        starts, stops = table[:, 0], table[:, 1] + choices.inclusive_ends
    else:
        stops = np.cumsum(table) if choices.lengths else table + choices.inclusive_ends
        starts = np.concatenate([[0], stops])[:-1]
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(np.concatenate([[0], stops[order]]))
    has_gaps = (starts[order] > reach[:-1]).any()
    if reach[-1] != total or (starts < 0).any() or (stops < starts).any() or has_gaps:
        cause = (
            f"{origin}: the ranges in {choices.ranges} do not cover its {total:,} rows: they reach "
            f"row {reach[-1]:,}, or have gaps."
        )
        if not choices.lengths and reach[-1] == total - 1:
            cause += " Its ends look inclusive: add --inclusive-ends."
        raise UsageError(cause)
    return np.stack([starts, stops], axis=1)


def _read_box(location: Location, origin: str, path: str, box: Any) -> Array:
    with borrow_whole(location, Tree) as file:
        return file.read(origin, path, box)


def _fetch_lilcom(location: Location, origin: str, path: str, *frames: Any) -> Slice:
    with borrow_whole(location, Tree) as file:
        return file.fetch(origin, path, *frames)


def _fetch_element(
    location: Location, origin: str, path: str, index: Any, dtype: np.dtype[Any], *frames: Any
) -> Slice:
    values = mend_vlen(_read_box(location, origin, path, index), dtype)
    return slice_of_array(origin, values, *frames)
