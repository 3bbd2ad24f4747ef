"""Recognises the usual HDF5 layouts, and says which options convert them."""

import glob
import posixpath
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from featstore.errors import FeatstoreError, UsageError
from featstore.sources.choices import Choices
from featstore.sources.hdf5.datasets import Node, row_ranges, walk_datasets
from featstore.sources.hdf5.reader import Hdf5File
from featstore.storage.access import open_source
from featstore.storage.location import Location

_SAMPLE = 200  # datasets
_FEW = 12
_MAX_TABLE = 10**8


def suggest_options(files: Sequence[Location]) -> list[str]:
    """Returns options that suit the first two files, each with a colon and what they mean."""
    found: list[str] = []
    paths = []
    with suppress(FeatstoreError):
        for location in files[:2]:
            with closing(Hdf5File(open_source(location))) as file:
                nodes = [n for n in islice(walk_datasets(file), _SAMPLE) if isinstance(n, Node)]
                dense = sorted((n for n in nodes if n.kind == "dense"), key=lambda n: -n.size)
                paths.append([node.path for node in dense])
                if len(paths) == 1 and dense:
                    found += _for_one_file(file, nodes, dense)
    if len(paths) == 2 and paths[0] and paths[0][0] in paths[1]:
        found.append(f"{_options(id_from='stem', datasets=paths[0][0])}: a file for each item")
    if pattern := suggest_samples(files):
        what = "file" if pattern == "/" else "group"
        found.insert(
            0, f"{_options(samples=pattern)}: a sample for each {what}, with all its fields"
        )
    return found


def suggest_samples(files: Sequence[Location]) -> str | None:
    """Returns a pattern for groups that each hold the same datasets, as robomimic's do.

    It returns "/" if the files themselves do, as with CLAM's `features` and `coords`.
    """
    listed: list[list[str]] = []
    with suppress(FeatstoreError):
        for location in files[:2]:
            with closing(Hdf5File(open_source(location))) as file:
                nodes = islice(walk_datasets(file), _SAMPLE)
                listed.append([node.path for node in nodes if isinstance(node, Node)])
    paths = listed[0] if listed else []
    for depth in range(max((path.count("/") for path in paths), default=0)):
        groups: dict[str, dict[str, set[str]]] = {}
        for parts in (path.split("/") for path in paths if path.count("/") > depth):
            names = groups.setdefault("/".join(parts[:depth]), {}).setdefault(parts[depth], set())
            names.add("/".join(parts[depth + 1 :]))
        for parent, members in groups.items():
            (name, first), *others = members.items()
            is_demo = (parent, name[:5]) == ("data", "demo_")
            if len(first) > 1 and (is_demo or (others and first == others[0][1])):
                return posixpath.join(glob.escape(parent), "*")
    is_alike = len(listed) == 2 and listed[0] == listed[1] and 1 < len(paths) <= _FEW
    return "/" if is_alike or {"features", "coords"} <= set(paths) else None


def _for_one_file(file: Hdf5File, nodes: list[Node], dense: list[Node]) -> Iterator[str]:
    if file.source.start.startswith(b"MATLAB"):
        yield "--transpose: MATLAB's axes are stored reversed, and this puts them back"
    leaves = Counter(posixpath.basename(node.path) for node in dense if "/" in node.path)
    largest = dense[0]
    if leaves[leaf := posixpath.basename(largest.path)] > 1:
        yield f"{_options(id_from='group', datasets=leaf)}: a group for each item"
    elif len(nodes) <= _FEW and largest.shape:
        yield from _for_one_matrix(file, nodes, largest)


def _for_one_matrix(file: Hdf5File, nodes: list[Node], matrix: Node) -> Iterator[str]:
    def names(count: int) -> str | None:
        return next((n.path for n in nodes if n.kind == "text" and n.shape == (count,)), None)

    is_split = False
    for table in nodes:
        if table is matrix or table.kind != "dense" or table.dtype.kind not in "iu":
            continue
        if not 1 <= len(table.shape) <= 2 or not 1 < table.size <= _MAX_TABLE:
            continue
        values = file.read(table.origin, table.path, ())
        for split in _splits(table):
            with suppress(UsageError):
                count = len(row_ranges("", values, matrix.shape[0], Choices(**split)))
                options = _options(datasets=matrix.path, **split, names=names(count))
                yield f"{options}: one matrix, which these ranges cut into {count:,} items"
                is_split = True
                break
    rows = matrix.shape[0]
    if not is_split and all(node.shape[:1] == (rows,) for node in nodes):
        yield f"{_options(rows=True, names=names(rows))}: a row for each of {rows:,} items"


def _splits(table: Node) -> Iterator[dict[str, Any]]:
    for kind in ("bounds", "ends"):
        yield from ({kind: table.path, "inclusive_ends": flag} for flag in (False, True))
    yield {"lengths": table.path}
    for column in range(min(table.shape[1], _FEW) if len(table.shape) == 2 else 0):
        yield {"lengths": table.path, "length_column": column}


def _options(**values: Any) -> str:
    words = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return shlex.join(words)
