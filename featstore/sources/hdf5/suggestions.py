"""Recognises the usual HDF5 layouts, and says which options convert them. In doubt it is silent."""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from featstore import system
from featstore.errors import FeatstoreError, UsageError
from featstore.sources.choices import Choices
from featstore.sources.hdf5.datasets import row_ranges
from featstore.sources.hdf5.nodes import DENSE, GROUP, TEXT, Node, Tree
from featstore.storage.location import Location

_MAX_DATASETS, _FEW, _MAX_TABLE = 200, 12, 10**8
# Datasets with these names are parts of one value: a sparse matrix, or a categorical column.
_PARTS = {"indptr", "jc", "categories"}


def suggest_options(files: Sequence[Location]) -> list[str]:
    """Returns options that suit the first two files, each with a colon and what they mean."""
    found: list[str] = []
    with suppress(FeatstoreError), closing(Tree(files[0])) as file:
        if file.source.start.startswith(b"MATLAB"):
            return ["--transpose: MATLAB's axes are stored reversed, and this puts them back"]
        if pattern := suggest_samples(files):
            what = "file" if pattern == "/" else "group"
            options = _options(samples=pattern)
            found.append(f"{options}: a sample for each {what}, with all its fields")
        nodes = _datasets(file)
        if dense := [node for node in nodes if node.kind == DENSE]:
            largest = max(dense, key=lambda node: node.size)
            leaf = posixpath.basename(largest.path)
            if sum(node.path.endswith(f"/{leaf}") for node in dense) > 1:
                found.append(f"{_options(id_from='group', datasets=leaf)}: a group for each item")
            elif len(nodes) <= _FEW and largest.shape:
                found += _for_one_matrix(file, nodes, largest)
            if len(files) > 1 and largest.path in _paths(files[1]):
                options = _options(id_from="stem", datasets=largest.path)
                found.append(f"{options}: a file for each item")
    return found


def suggest_samples(files: Sequence[Location]) -> str | None:
    """Returns a pattern for groups that each hold the same datasets, or "/" if the files do."""
    paths = _paths(files[0])
    for depth in range(max((path.count("/") for path in paths), default=0)):
        groups: dict[str, dict[str, set[str]]] = {}
        for parts in (path.split("/") for path in paths if path.count("/") > depth):
            names = groups.setdefault("/".join(parts[:depth]), {}).setdefault(parts[depth], set())
            names.add("/".join(parts[depth + 1 :]))
        for parent, members in groups.items():
            (name, first), *others = members.items()
            is_demo = (parent, name[:5]) == ("data", "demo_")  # robomimic's
            if len(first) > 1 and (is_demo or (others and first == others[0][1])):
                return posixpath.join(glob.escape(parent), "*")
    is_alike = len(files) > 1 and 1 < len(paths) <= _FEW and paths == _paths(files[1])
    return "/" if is_alike or {"features", "coords"} <= set(paths) else None  # CLAM's


def _datasets(file: Tree) -> list[Node]:
    """Returns the first datasets, or none if they do not each stand for an array."""
    found = (node for _, node in file.walk() if isinstance(node, Node) and node.kind != GROUP)
    nodes = list(islice(found, _MAX_DATASETS))
    return [] if any(posixpath.basename(node.path) in _PARTS for node in nodes) else nodes


def _paths(location: Location) -> list[str]:
    with suppress(FeatstoreError), closing(Tree(location)) as file:
        return [node.path for node in _datasets(file)]
    return []


def _for_one_matrix(file: Tree, nodes: list[Node], matrix: Node) -> Iterator[str]:
    def names(count: int) -> str | None:
        fitting = [node.path for node in nodes if node.kind == TEXT and node.shape == (count,)]
        return fitting[0] if len(fitting) == 1 else None

    rows = matrix.shape[0]
    others = [node for node in nodes if node.shape[:1] != (rows,)]
    if not others:
        yield f"{_options(rows=True, names=names(rows))}: a row for each of {rows:,} items"
    if len(nodes) - len(others) > 1:
        return  # Cutting the matrix alone would lose what the others say about its rows.
    for table in others:
        if table.kind == DENSE and table.dtype.kind in "iu" and 1 < table.size <= _MAX_TABLE:
            values = file.read(table.origin, table.path, ())
            splits: list[dict[str, Any]] = [{"lengths": table.path}]
            if values.ndim == 2:
                columns = range(min(table.shape[1], _FEW))
                splits += [{"lengths": table.path, "length_column": n} for n in columns]
            # A list that begins with 0 may hold starts, which as ends would shift every item.
            for kind in ("bounds", "ends") if values.flat[0] else ("bounds",):
                splits += [{kind: table.path, "inclusive_ends": flag} for flag in (False, True)]
            for split in splits:
                with suppress(UsageError):
                    count = len(row_ranges("", values, rows, Choices(**split)))
                    options = _options(datasets=matrix.path, **split, names=names(count))
                    yield f"{options}: one matrix, which these ranges cut into {count:,} items"
                    break


def _options(**values: Any) -> str:
    words = []
    for name, value in values.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [str(value)])
    return system.command_line(words)
