"""Lhotse manifests as raw dicts, so that order and unknown fields survive. Lhotse is not needed."""

import gzip
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from featstore import system
from featstore.codecs.arrays import LHOTSE_CHUNK_FRAMES
from featstore.codecs.lilcom import LILCOM, local_arithmetic
from featstore.errors import CorruptError, FeatstoreError
from featstore.format.layout import Arithmetic, Layout
from featstore.format.record import split_check
from featstore.lazy import require
from featstore.sources.files import is_gzip, open_text, read_lines
from featstore.storage.access import open_source, whole_file
from featstore.storage.location import Location

T = TypeVar("T")
ManifestEntry = dict[str, Any]
_BETWEEN = re.compile(r"\s*(,?)\s*")
_MAX_ENTRY = 2**28
_PAGE, _PAGE_CHARACTERS = 256, 2**20
_PARTS = ("features", "custom", "array", "cut")  # of a cut, which keep its name
_SLACK = 1e-3  # seconds, by which Lhotse lets two times differ
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


class Stored(NamedTuple):
    """The part of a manifest's entry that names a stored array."""

    fields: ManifestEntry  # holds the storage fields
    name: str  # its cut's id, and for a custom array the field's name
    time_axis: int
    is_all_of_cut: bool = True  # false if its cut takes only a part of it, or mixes it with others

    @property
    def is_array_in_a_file(self) -> bool:
        kind = str(self.fields["storage_type"])
        return not (
            "memory" in kind or kind.startswith(("shar", "pillow")) or "width" in self.fields
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the manifest states. Features of several channels have one more axis."""
        if "shape" in self.fields:
            shape = self.fields["shape"]
            return tuple(shape) if isinstance(shape, list) else (-1,)
        return self.fields.get("num_frames", -1), self.fields.get("num_features", -1)

    def comparable(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the part of an array's real shape that the manifest states."""
        return shape if "shape" in self.fields else shape[:2]


class Manifest:
    """A manifest file in JSON lines, JSON or YAML, which may be gzipped."""

    def __init__(self, location: Location) -> None:
        self.location = location
        with closing(open_source(location)) as source:
            self._is_gzip = is_gzip(source)
        with open_text(location) as text:
            first = text.read(4096).lstrip()[:1]
        name = location.basename.removesuffix(".gz")
        is_yaml = name.endswith((".yaml", ".yml"))
        other = "jsonl" if name.endswith((".json", ".jsonl")) else "yaml"
        self._syntax = (
            "yaml" if is_yaml else {"{": "jsonl", "": "jsonl", "[": "json"}.get(first, other)
        )

    def entries(self) -> Iterator[ManifestEntry]:
        """Yields the entries. JSON and JSON lines are streamed, and YAML is loaded whole."""
        return (entry for _, entry, _ in self._read())

    def entries_with_origins(self) -> Iterator[tuple[str, ManifestEntry]]:
        return ((origin, entry) for origin, entry, _ in self._read())

    def pages(self) -> Iterator[list[ManifestEntry]]:
        """Yields the entries in small lists. If one is bad, those before it come first."""
        return _paged((entry, size) for _, entry, size in self._read())

    @property
    def has_lines(self) -> bool:
        return self._syntax == "jsonl"

    def line_pages(self) -> Iterator[list[str]]:
        """Yields the same pages as unparsed lines. The manifest must be in JSON lines."""
        return _paged((line, len(line)) for _, line in read_lines(self.location))

    def save(self, target: Location, pieces: Iterable[str]) -> None:
        """Writes the text atomically, with this manifest's compression.

        A file that is replaced keeps its mode, and a link keeps pointing at its file. If `pieces`
        raises, nothing changes.
        """
        if target.is_local and os.path.islink(target.path):
            target = Location(system.real_path(target.path))
        with whole_file(target) as file:
            if target.is_local and os.path.exists(target.path):
                system.copy_mode(target.path, file.fileno())
            packed: Any = (
                gzip.GzipFile("", "wb", 6, file, 0) if self._is_gzip else nullcontext(file)
            )
            with packed as stream:
                for piece in pieces:
                    stream.write(piece.encode(errors="backslashreplace"))

    def serialise(self, entries: Iterable[ManifestEntry]) -> Iterator[str]:
        """Yields the text of these entries, in this manifest's syntax."""
        count = 0
        for count, entry in enumerate(entries, 1):
            if self._syntax == "yaml":
                yaml = require("yaml", "lhotse")
                dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
                yield yaml.dump([entry], Dumper=dumper, sort_keys=False)
            elif self._syntax == "json":
                yield ("[\n" if count == 1 else ",\n") + _ENCODER.encode(entry)
            else:
                yield _ENCODER.encode(entry) + "\n"
        if self._syntax != "jsonl" and not count:
            yield "[]\n"
        elif self._syntax == "json":
            yield "\n]\n"

    def _read(self) -> Iterator[tuple[str, ManifestEntry, int]]:
        """Yields each entry's origin, the entry, and the length of its text."""
        read = {"jsonl": self._jsonl, "json": self._json, "yaml": self._yaml}[self._syntax]
        for origin, entry, size in read():
            if not isinstance(entry, dict):
                raise CorruptError(f"{origin}: this is not an entry of a manifest.")
            yield origin, entry, size

    def _jsonl(self) -> Iterator[tuple[str, Any, int]]:
        for origin, line in read_lines(self.location):
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "a number or the nesting is too large")
                raise CorruptError(f"{origin}: this is not whole JSON: {cause}.") from None
            yield origin, entry, len(line)

    def _json(self) -> Iterator[tuple[str, Any, int]]:
        decoder, buffer, at, line = json.JSONDecoder(), "", 0, 1
        with open_text(self.location) as text:
            while (first := text.read(1)) not in ("[", ""):
                line += first == "\n"
            while True:
                start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
                origin = f"{self.location}, line {line + buffer.count(chr(10), at, start)}"
                if buffer.startswith("]", start):
                    rest = chain([buffer[start + 1 :]], iter(partial(text.read, 2**16), ""))
                    if any(piece.strip(" \t\n\x1a") for piece in rest):
                        raise CorruptError(f"{origin}: more follows the end of the JSON list.")
                    return
                try:
                    entry, end = decoder.raw_decode(buffer, start)
                except (ValueError, RecursionError):
                    more = text.read(max(2**16, len(buffer) - at))
                    if not more or len(buffer) - at > _MAX_ENTRY:
                        raise CorruptError(f"{origin}: this entry is not whole JSON.") from None
                    buffer, at = buffer[at:] + more, 0
                    continue
                line, at = line + buffer.count("\n", at, end), end
                yield origin, entry, end - start

    def _yaml(self) -> Iterator[tuple[str, Any, int]]:
        yaml = require("yaml", "lhotse")
        with open_text(self.location) as text:
            content = text.read()
        try:
            entries = yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or []
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise CorruptError(f"{self.location}: this is not valid YAML: {cause}") from None
        if not isinstance(entries, list):
            raise CorruptError(f"{self.location}: a Lhotse manifest is a list of entries.")
        return ((f"{self.location}, entry {n}", entry, 0) for n, entry in enumerate(entries, 1))


def _paged(sized: Iterator[tuple[T, int]]) -> Iterator[list[T]]:
    page, total = [], 0
    try:
        for entry, size in sized:
            page.append(entry)
            total += size
            if len(page) == _PAGE or total >= _PAGE_CHARACTERS:
                yield page
                page, total = [], 0
    except FeatstoreError:
        if page:
            yield page
        raise
    if page:
        yield page


def stored_arrays(entry: ManifestEntry) -> list[Stored]:
    """Returns every array that an entry keeps in a file, but no images or inline data."""
    return [stored for stored in named_data(entry) if stored.is_array_in_a_file]


def named_data(entry: ManifestEntry) -> list[Stored]:
    """Returns every part of an entry that has storage fields."""
    found: list[Stored] = []
    _walk(entry, name_of(entry), entry, {}, found)
    if "tracks" in entry:  # A track may have kept the id that the mix has too.
        name = name_of(entry)
        return [one._replace(is_all_of_cut=False) if one.name == name else one for one in found]
    return found


def name_of(entry: ManifestEntry) -> str:
    return str(entry.get("id") or entry.get("recording_id") or "features")


def _walk(
    node: ManifestEntry, name: str, cut: ManifestEntry, parent: ManifestEntry, found: list[Stored]
) -> None:
    if "storage_type" in node and "storage_path" in node and "storage_key" in node:
        stored, time_axis = Stored(node, name, 0), parent.get("temporal_dim")
        if time_axis and isinstance(time_axis, int):
            stored = stored._replace(time_axis=time_axis % max(len(stored.shape), 1))
        found.append(
            stored if _spans(cut, stored, parent) else stored._replace(is_all_of_cut=False)
        )
        return
    for field, value in node.items():
        if (kind := type(value)) is dict:
            inner = str(value.get("id", name)) if field in _PARTS else f"{name}/{field}"
            _walk(value, inner, value if field == "cut" else cut, node, found)
        elif kind is list:
            for item in value:
                if type(item) is dict:
                    _walk(item, str(item.get("id", name)), item, {}, found)


def _spans(cut: ManifestEntry, stored: Stored, parent: ManifestEntry) -> bool:
    """Returns whether the cut covers the whole array, as it does if either has no times."""
    with suppress(LookupError, TypeError):
        if "temporal_dim" in parent:  # Such an array often has one frame more than its cut.
            start = parent["start"]
            shortest = (stored.shape[stored.time_axis] - 1) * parent["frame_shift"]
        else:
            start, shortest = stored.fields["start"], stored.fields["duration"]
        return bool(cut["start"] < start + _SLACK and cut["duration"] > shortest - _SLACK)
    return True


ARCHIVE_TYPES = ("lilcom_chunky", "featstore")


def storage_of(file: Location, key: str, layout: Layout) -> tuple[str, str, str]:
    """Returns the storage type, path and key by which a manifest names an array in an archive."""
    if lhotse_reads(layout) and file.is_local:
        return "lilcom_chunky", system.with_slashes(file.name), split_check(key)[0]
    return "featstore", system.with_slashes(file.name), key


@lru_cache(1024)
def lhotse_reads(layout: Layout) -> bool:
    """Returns whether Lhotse's own reader, on this kind of processor, is right for all slices."""
    return (
        layout.codec == LILCOM
        and layout.time_axis == 0
        and layout.frames_in(0) == min(layout.frames, LHOTSE_CHUNK_FRAMES)
        and layout.arithmetic in (Arithmetic.EXACT, local_arithmetic())
    )


_STORAGE_NAMES = ("type", "path", "key")
_STORAGE_FIELD = re.compile(r'("storage_)(type|path|key)("\s*:\s*"?)([^"\\]*)')
_STRIDE = _STORAGE_FIELD.groups + 1
_ESCAPED_LETTER = re.compile(r"\\u00[5-7]")  # It could hide a field's name.


def storage_hash(found: Sequence[Stored]) -> int:
    """Returns a hash of all these storage fields, in order. It is valid in this process only."""
    fields = (f"storage_{name}" for name in _STORAGE_NAMES)
    return hash(tuple(tuple([str(stored.fields[f]) for stored in found]) for f in fields))


class Splice:
    """JSON lines whose storage fields are replaced as text, which is faster than parsing them.

    The pattern may match something that is no array's field, or only a part of a value. So use a
    splice only if it `agrees` with the parser.
    """

    def __init__(self, text: str) -> None:
        self._has_escapes = _ESCAPED_LETTER.search(text) is not None
        self._parts = _STORAGE_FIELD.split(text)
        positions: dict[str, list[int]] = {name: [] for name in _STORAGE_NAMES}
        for at in range(2, len(self._parts), _STRIDE):
            positions[self._parts[at]].append(at + 2)
        self._types, self._paths, self._keys = positions.values()

    def agrees(self, parsed_hash: int) -> bool:
        """Returns whether the pattern found exactly the fields that have this `storage_hash`."""
        columns = self._types, self._paths, self._keys
        values = tuple(tuple(map(self._parts.__getitem__, positions)) for positions in columns)
        return not self._has_escapes and hash(values) == parsed_hash

    def put(self, number: int, kind: str, path: str, key: str) -> None:
        """Replaces the storage fields of one array. The type and the key need no escapes."""
        parts = self._parts
        parts[self._types[number]], parts[self._keys[number]] = kind, key
        parts[self._paths[number]] = _escaped(path)

    def text(self) -> str:
        return "".join(self._parts)


@lru_cache(1024)
def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
