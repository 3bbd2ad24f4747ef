"""Makes a sample of each HDF5 group that `--samples` matches, and keeps what lies around them."""

import fnmatch
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import FeatstoreError, quoted
from featstore.format.fields import IDS, LENGTHS_SUFFIX, FieldKind
from featstore.format.layout import Array
from featstore.groups import LeftOut
from featstore.sources.context import Context
from featstore.sources.files import failure
from featstore.sources.hdf5.datasets import DatasetScanner
from featstore.sources.hdf5.nodes import DENSE, GROUP, LILCOM, TEXT, Node, Tree, plain_value
from featstore.sources.hdf5.reader import hdf5_call
from featstore.sources.values import FieldValue, FileScan, kind_of_value, sample_item
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location

LAYOUT_ATTR = "hdf5"  # of a store, and of a sample whose datasets have attributes
_KEPT_VALUES, _KEPT_BYTES = 2**18, 2**23  # of one dataset outside the samples, and of all


class _Group(NamedTuple):
    node: Node
    members: list[Node | LeftOut]

    def name_of(self, member: Node) -> str:
        return member.path[len(self.node.path) :].lstrip("/")


class GroupedFiles:
    """Scans HDF5 files as samples.

    It first looks at all of them, because an attribute becomes a field only if every group has it.
    """

    def __init__(self, context: Context) -> None:
        choices = self._choices = context.choices
        self._references, self._room = context.references, _KEPT_BYTES
        self._kept: dict[str, dict[str, Any]] = {"attrs": {}, "datasets": {}}
        common: set[tuple[str, FieldKind]] | None = None
        for location in (file.location for file in context.files if file.kind == "hdf5"):
            # Scanning the file will report what is wrong with it.
            with suppress(FeatstoreError), closing(Tree(location)) as file:
                for group in _grouped(file, choices.samples):
                    if isinstance(group, _Group):
                        own = {(n, kind_of_value(v)) for n, v in _attribute_values(group).items()}
                        common = own if common is None else common & own
        self._attribute_fields = sorted(name for name, _ in common or ())
        layout = {"samples": choices.samples, "attribute_fields": self._attribute_fields}
        context.store_attrs[LAYOUT_ATTR] = layout | self._kept  # The scans fill these two dicts.

    def scan(self, location: Location, stem: str) -> FileScan:
        choices, has_any = self._choices, False
        choices.allow_only("--samples", "samples", "datasets", "id_from", "transpose")
        with closing(Tree(location)) as file:
            scanner = DatasetScanner(file, choices, self._references)
            for found in _grouped(file, choices.samples):
                if isinstance(found, _Group):
                    has_any = True
                    yield from self._sample(file, scanner, found, stem)
                elif isinstance(found, LeftOut):
                    yield found
                else:
                    yield from self._keep(file, found, stem)
            yield from file.trailing_bytes()
        if not has_any:
            yield failure(location, f"no group matches --samples {choices.samples}. See --dry-run.")

    def _sample(self, file: Tree, scanner: DatasetScanner, group: _Group, stem: str) -> FileScan:
        id = self._choices.id_of(stem, group.node.path, "path")
        values: dict[str, FieldValue] = {}
        versions: dict[FileVersion, None] = {}
        inner: dict[str, Any] = {}
        attrs, left_out = group.node.attrs()
        for member in group.members:
            if isinstance(member, LeftOut):
                left_out.append(member)
                continue
            name = group.name_of(member)
            if member.kind != GROUP and not self._choices.takes(name):
                continue
            try:
                own, more = member.attrs()
                if member.kind in (DENSE, LILCOM):
                    more += member.unwritten_parts()
                if member.kind in (DENSE, TEXT) and not member.shape:
                    values[name] = _as_value(file.read(member.origin, member.path, ())[()])
                elif member.kind in (DENSE, LILCOM):
                    values[name] = scanner.whole(member, own)
                    versions |= dict.fromkeys(scanner.other_files(member))
                elif member.kind != GROUP:
                    own, more = {}, [member.left_out(id, ", which no field holds")]
            except FeatstoreError as error:
                own, more = {}, [LeftOut(member.origin, str(error), is_failure=True)]
            if own or (member.kind == GROUP and not member.member_paths()):
                inner[name] = own
            left_out += more
        yield from left_out
        if any(one.is_failure for one in left_out):
            return
        own_values = _attribute_values(group)
        for name in self._attribute_fields:
            values[name] = own_values[name]
            attrs.pop(name, None)
        if not values:
            yield LeftOut(group.node.origin, "a group with nothing that a field holds")
            return
        if inner:
            attrs[LAYOUT_ATTR] = inner
        yield sample_item(id, group.node.origin, values, attrs)._replace(versions=tuple(versions))

    def _keep(self, file: Tree, node: Node, stem: str) -> Iterator[LeftOut]:
        """Keeps something that lies outside the samples in the store's attributes, if small."""
        has_stem = self._choices.id_from == "stem/path"
        path = f"{stem}/{node.path}".rstrip("/") if has_stem else node.path
        attrs, left_out = node.attrs()
        yield from left_out
        kept: dict[str, Any] = {"attrs": attrs} if attrs else {}
        if node.kind not in (GROUP, DENSE, TEXT) or node.dtype.kind == "c":
            yield node.left_out(path, ", outside the samples")
            return
        if node.kind != GROUP and node.size <= _KEPT_VALUES:
            dtype = "text" if node.dtype.kind == "O" else node.dtype.str
            values = _as_json(file.read(node.origin, node.path, ()))
            kept["datasets"] = {"dtype": dtype, "shape": list(node.shape), **values}
        size = len(json.dumps(kept))
        if size > self._room or (node.kind != GROUP and "datasets" not in kept):
            cause = "it lies outside the samples, and is too large for the store's attributes"
            yield failure(node.origin, f"{cause}. Convert it alone, with --datasets {node.path}.")
            return
        for part, value in kept.items():
            if (known := self._kept[part].setdefault(path, value)) is value:
                self._room -= size
            elif json.dumps(known) != json.dumps(value):
                what = "a dataset that differs" if part == "datasets" else "attrs that differ"
                reason = f"{what} from an earlier file's at {quoted(path)}"
                advice = "--id-from stem/path keeps both"
                is_array = part == "datasets" and node.kind == DENSE
                yield LeftOut(node.origin, reason, advice=advice, holds_numbers=is_array, id=path)


def _as_json(values: Array) -> dict[str, Any]:
    """Returns a dataset's values for JSON. Bytes that are not text are marked as Latin-1.

    That encoding maps each byte to one character, so `export` can restore them exactly.
    """
    texts = [one for one in values.flat if isinstance(one, bytes)]
    try:
        b" ".join(texts).decode()
    except UnicodeDecodeError:
        return {"values": [one.decode("latin-1") for one in texts], "encoding": "latin-1"}
    return {"values": plain_value(values)}


def _grouped(file: Tree, pattern: str | None) -> Iterator[_Group | Node | LeftOut]:
    """Yields each matching group with all that is in it, and everything outside such groups."""
    patterns = [part for part in (pattern or "").split("/") if part]
    group: _Group | None = None
    for path, found in file.walk():
        if group and (not group.node.path or path.startswith(f"{group.node.path}/")):
            group.members.append(found)
            continue
        if group:
            yield group
        group, parts = None, path.split("/") if path else []
        is_match = len(parts) == len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))
        if is_match and isinstance(found, Node) and found.kind == GROUP:
            group = _Group(found, [])
        else:
            yield found
    if group:
        yield group


def _attribute_values(group: _Group) -> dict[str, FieldValue]:
    """Returns the attributes of a group that could become fields."""
    taken = {IDS} | {group.name_of(one) for one in group.members if isinstance(one, Node)}
    values = {}
    with hdf5_call(group.node.origin):
        stored = group.node.stored_attrs()
        for name in stored:
            if isinstance(name, str) and not {name, name.removesuffix(LENGTHS_SUFFIX)} & taken:
                with suppress(TypeError, OSError):
                    values[name] = _as_value(stored[name])
    return values


def _as_value(value: Any) -> FieldValue:
    """Returns a scalar or an attribute as a field's value: text, bytes or numbers."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return bytes(value)
    if (array := np.asarray(value)).dtype.kind not in "biufc":
        raise TypeError
    return array.astype(array.dtype.newbyteorder("="))
