"""The version of a source, by which `extract` and `FeatureCache` notice that it has changed.

A plain value's version is its hash, and a file's is its content. A version is recorded as digests
of 8 bytes each (spec/cache.md):

- The *stamp* covers the value and each file's path, size and times. While it is the same, no file
  is read. A source without files has no other digest.
- The *name* covers the value, with each path as text. It tells a deleted file from a new path.
- The *rest* covers the value without its paths, so that files may move.
- Then comes each file's content.
"""

import dataclasses
import enum
import math
import os
import re
import stat
import time
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from hashlib import blake2b, sha256
from mmap import mmap
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from featstore import system
from featstore.errors import StorageError, UnsupportedError, storage_error, warn
from featstore.format.dtypes import is_tensor, to_array
from featstore.runs import PAGE_BYTES, PAGE_IDS
from featstore.storage.access import walk
from featstore.storage.location import Location

_DIGEST = 8
_MOST_FILES = 8  # More files than this share one digest.
_LONGEST_PATH = 4096
_MOST_SHARED, _SLOW_REPEATS = 2, 100
_VALUE_MODULES = ("datetime", "decimal", "fractions", "uuid")  # `str` tells their values apart.
_OPAQUE = "?"
_URL = re.compile(r"[A-Za-z][\w+.:-]+://\S*")
_SECOND = 10**9
_NUMBERS = frozenset((int, float, bool, complex, type(None)))
UNKNOWN = bytes(_DIGEST)  # a recorded version, or a stamp, that matches nothing


class _File(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    ctime_ns: int

    @property
    def is_settled(self) -> bool:
        """Whether another write would change the file's times, which advance in ticks."""
        latest = max(self.mtime_ns, self.ctime_ns)
        tick = 2 * system.TICK_NS if latest % _SECOND else 2 * _SECOND
        return abs(time.time_ns() - latest) > tick


class SharedParts:
    """Hashes a large part once for the sources that hold it, as `(matrix, row)` do.

    Whatever makes the sources may refill a buffer between them, and only a whole hash shows that.
    So the digest of a part that can change serves `lifetime` sources, or all if that is None.
    """

    def __init__(self, lifetime: int | None = None) -> None:
        self.sources = 0  # so far
        self._lifetime, self._repeats = lifetime, 0
        # By `id`, with the most recently used last: the part, its digest, and when that expires.
        self._known: dict[int, tuple[object, str | None, float]] = {}

    def digest(self, part: Any, is_strict: bool) -> str | None:
        """Returns None for a small part, and for one that names files."""
        if isinstance(part, np.ndarray) or is_tensor(part):
            if math.prod(part.shape) < PAGE_BYTES:
                return None
        elif not isinstance(part, bytes | list | tuple | dict) or len(part) < PAGE_IDS:
            return None
        _, digest, end = self._known.pop(id(part), (None, None, 0))
        if self.sources > end:
            before, own = digest, Version(part, True, is_strict)
            digest, end = None if own.has_files else f"#{own.stamp.hex()}", math.inf
            if self._lifetime and not _is_read_only(part):
                end = math.ceil(self.sources / self._lifetime) * self._lifetime
            if digest and digest == before:
                self._repeats += 1
                if self._repeats == _SLOW_REPEATS:
                    warn(
                        "the sources share a large value, which is hashed again and again because "
                        "an iterator could refill it. Pass the items as a list, or give version=."
                    )
        if len(self._known) == _MOST_SHARED:
            del self._known[next(iter(self._known))]
        self._known[id(part)] = part, digest, end
        return digest


def _is_read_only(part: Any) -> bool:
    """Returns whether a part is bytes, or an array that neither it nor its base lets us write."""
    if isinstance(part, np.ndarray) and not (part.flags.writeable or part.dtype.hasobject):
        return part.base is None or _is_read_only(part.base)
    return isinstance(part, bytes) or (isinstance(part, mmap) and memoryview(part).readonly)


class Version:
    """A value and the files that it names, as they are now. Making one reads no file.

    With `is_source`, text may name a file too, and whatever cannot be hashed is ignored unless
    `is_strict`. Otherwise only a `Path` names a file, and such a value raises `UnsupportedError`.
    """

    __slots__ = ("_files", "_is_source", "_is_strict", "_listing", "_parts", "_places", "stamp")

    def __init__(
        self,
        value: object,
        is_source: bool = False,
        is_strict: bool = False,
        shared: SharedParts | None = None,
    ) -> None:
        self._is_source, self._is_strict = is_source, is_strict or not is_source
        self._parts: list[str] = []  # the value as text
        self._files: list[_File] = []
        self._places: list[int] = []  # the parts that are the paths of those files
        self._listing = ""  # the names of those files, if the value is their folder
        if shared:
            shared.sources += 1
        try:
            self._add(value, shared)
        except RecursionError:
            self._parts, self._files, self._places = [], [], []
            self._add_opaque("a container that holds itself")
        text = "".join(self._parts)
        if text == _OPAQUE and isinstance(value, os.PathLike) and os.path.isdir(value):
            self._add_folder(os.fsdecode(value))
            text = "".join(self._parts)
        if self._files:
            text += f"{self._listing}{[file[1:] for file in self._files]}"
        self.stamp = _digest(text)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def unread(self) -> bytes:
        """Returns as much of `record` as is known without reading a file."""
        return self.stamp + self._name() if self._files else self.stamp

    def record(self) -> bytes:
        """Returns the version as it is stored. This reads the files."""
        if not self._files:
            return self.stamp
        is_settled = all(file.is_settled for file in self._files)
        rest = self._parts.copy()
        for place in self._places:
            rest[place] = "@"
        contents = list(map(_content_of, self._files))
        if len(contents) > _MOST_FILES or self._listing:
            contents = [_digest(f"{self._listing}{contents}")]
        stamp = self.stamp if is_settled else UNKNOWN
        return b"".join([stamp, self._name(), _digest("".join(rest)), *contents])

    def compare(self, recorded: bytes) -> bytes | None:
        """Returns None if the source has changed, and otherwise what to record from now on.

        That has a new stamp if files were moved or touched. A deleted file is no change.
        """
        if recorded.startswith(self.stamp):
            return self.record() if len(recorded) == 2 * _DIGEST else recorded
        if self._parts == [_OPAQUE]:
            return recorded
        if len(recorded) <= _DIGEST:
            return None
        before, now = _digests(recorded), _digests(self.record())
        if len(now) > 2 and now[2:] == before[2:]:
            return b"".join(now)
        has_fewer = len(now) < len(before) and set(now[3:]) <= set(before[3:])
        return recorded if has_fewer and before[1] == self._name() else None

    def is_current(self) -> bool:
        """Returns whether no file has changed since this object was made. One may have gone."""
        return all(_look_at(file.path) in (file, None) for file in self._files)

    def _name(self) -> bytes:
        return _digest("".join(self._parts))

    def _add(self, value: Any, shared: SharedParts | None = None) -> None:
        parts = self._parts
        if isinstance(value, str):
            self._add_text(value, self._is_source and _may_be_path(value))
        elif type(value) in _NUMBERS:
            parts.append(f"{value!r},")
        elif shared and parts and (digest := shared.digest(value, self._is_strict)):
            parts.append(digest)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_array(np.asarray(value))
        elif isinstance(value, list | tuple):
            self._add_each("[", value, shared)
        elif isinstance(value, os.PathLike):
            self._add_text(os.fsdecode(value), is_path=True)
        elif isinstance(value, bytes | bytearray | memoryview):
            parts.append(f"b{sha256(bytes(value)).hexdigest()}")
        elif isinstance(value, Mapping):
            parts.append("{")
            for key in sorted(value, key=repr):
                if isinstance(key, str):
                    self._add_text(key, is_path=False)
                else:
                    self._add(key)
                self._add(value[key], shared)
            parts.append("]")
        elif isinstance(value, set | frozenset):
            self._add_each("<", sorted(value, key=repr))
        elif isinstance(value, range):
            parts.append(repr(value))
        elif is_tensor(value):
            self._add_tensor(value)
        elif isinstance(value, int | float):  # as the members of an `IntEnum` are
            self._add(value + 0)
        elif hasattr(type(value), "getpalette"):  # an image of PIL
            self._add((value.mode.encode(), value.size, value.getpalette(), value.tobytes()))
        elif isinstance(value, enum.Enum):
            self._add(value.value)
        elif type(value).__module__ in _VALUE_MODULES:
            self._add_text(f"{type(value).__name__} {value}", is_path=False)
        elif (names := _field_names(value)) is not None:
            self._add({name: getattr(value, name, None) for name in names}, shared)
        else:
            self._add_opaque(f"a value of the type {type(value).__name__}")

    def _add_each(
        self, opening: str, values: Sequence[Any], shared: SharedParts | None = None
    ) -> None:
        self._parts.append(opening)
        if len(values) > 8 and _NUMBERS.issuperset(map(type, values)):  # the same, but faster
            self._parts.append(",".join(map(repr, values)) + ",")
        else:
            for value in values:
                self._add(value, shared)
        self._parts.append("]")

    def _add_folder(self, folder: str) -> None:
        """Adds the files of a folder whose `Path` is the whole source.

        Within a source, a folder is most often the root of a whole corpus, and text such as "/" is
        most often just text. So those are not followed.
        """
        with suppress(StorageError):
            names = sorted(walk(Location(folder)))
            found = (_look_at(os.path.join(folder, name)) for name in names)
            if files := [file for file in found if file and file.size >= 0]:
                self._parts, self._files, self._places, self._listing = [], files, [0], repr(names)
                self._add_text(folder, is_path=False)

    def _add_text(self, text: str, is_path: bool) -> None:
        if is_path and not self._is_strict and _URL.fullmatch(text):
            return self._add_opaque("a URL")
        if is_path and (file := _look_at(text)):
            if file.size >= 0:
                self._files.append(file)
                self._places.append(len(self._parts))
            elif not (self._is_source and self._is_strict):  # There, the user chose its name.
                return self._add_opaque(f"{text}, which is a folder or a device,")
        is_marked = is_path and not self._is_source  # There, a missing file is still no text.
        self._parts.append(f"{'/' if is_marked else '='}{len(text)}:{text}")

    def _add_array(self, array: np.ndarray[Any, Any]) -> None:
        kind = array.dtype.kind
        if array.dtype.hasobject or kind in "UT" or (not array.ndim and kind in "biufcS"):
            value = array.tolist()
            if not isinstance(value, np.generic):
                return self._add(value)
        if array.dtype.type in (np.longdouble, np.clongdouble):  # Their padding is arbitrary.
            return self._add(array.astype(str))
        data = array.ravel().view(np.uint8).data
        self._parts.append(f"a{_name_of(array.dtype)}{array.shape}{sha256(data).hexdigest()}")

    def _add_tensor(self, tensor: Any) -> None:
        try:
            array = to_array(tensor)
        except (TypeError, RuntimeError):
            return self._add_opaque("a tensor that is not dense")
        self._add_array(array)

    def _add_opaque(self, what: str) -> None:
        if self._is_strict:
            raise UnsupportedError(
                f"{what} cannot be hashed as a version. Give text, bytes, numbers, arrays, "
                "tensors, the Path of a file, or tuples, lists, dicts and dataclasses of those."
            )
        self._parts.append(_OPAQUE)


def _field_names(value: Any) -> Iterable[str] | None:
    """Returns the fields that an instance is compared by, or None if its class declares none."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.compare]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__ if field.eq]
    if hasattr(kind, "__pydantic_fields_set__"):
        return dict(value)
    return vars(value) if isinstance(value, SimpleNamespace | Namespace) else None


def _digest(text: str) -> bytes:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=_DIGEST).digest()


def _digests(recorded: bytes) -> list[bytes]:
    return [recorded[at : at + _DIGEST] for at in range(0, len(recorded), _DIGEST)]


def _may_be_path(text: str) -> bool:
    """Returns whether text names something. A word that only happens to name a folder does not."""
    if "://" in text:
        return bool(_URL.fullmatch(text))
    if len(text) > _LONGEST_PATH:
        return False
    try:
        # `access` is the quickest way to learn that there is no such file.
        return os.access(text, os.F_OK) and (bool(os.path.dirname(text)) or os.path.isfile(text))
    except ValueError:
        return False


def _look_at(path: str) -> _File | None:
    """Returns None if nothing is at the path. Anything but a plain file gets a size of -1."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return _File(path, size, status.st_mtime_ns, system.change_time(path, status))


def _content_of(file: _File) -> bytes:
    """Many sources may name one large file, so it is read only once."""
    return (_remembered_content if file.is_settled else _read_content)(file)


def _read_content(file: _File) -> bytes:
    digest = sha256()  # Most processors have instructions for it.
    try:
        with closing(system.open_for_reading(file.path)) as opened:
            for at in range(0, file.size, PAGE_BYTES):
                digest.update(system.read_at(opened.fileno(), at, min(PAGE_BYTES, file.size - at)))
    except OSError as error:
        raise storage_error(file.path, "read it", error) from None
    return digest.digest()[:_DIGEST]


_remembered_content = lru_cache(4096)(_read_content)
_name_of = lru_cache(64)(str)  # NumPy takes longer to name a dtype than we do to hash an array.
