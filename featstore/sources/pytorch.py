"""Files that `torch.save` wrote. They are pickles, so they are read only with `--trust-pt`."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from featstore.errors import CorruptError, FeatstoreError, MissingExtraError, WrongKindError, quoted
from featstore.format.dtypes import is_tensor, numpy_dtype, to_array
from featstore.format.layout import Array
from featstore.groups import LeftOut
from featstore.lazy import require
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Box, Dense, scan_named_arrays
from featstore.sources.files import borrow_whole
from featstore.sources.foreign import TORCH, cannot_read
from featstore.sources.values import FileScan
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor

_SAFE_SINCE = (2, 10)  # Before it, a file could run code despite `weights_only`: CVE-2026-24747.
_MAX_DEPTH, _MAX_VALUES = 32, 10**7
_WITHOUT_NUMBERS = ("bytes", "bytearray", "dtype", "device", "layout", "qscheme")  # by type's name


def scan(file: SourceFile, context: Context) -> FileScan:
    location = file.location
    if not context.trust_pt:
        return iter([LeftOut(str(location), cannot_read(location, TORCH), is_failure=True)])
    _verify_checksums(location)
    plain: dict[str, Any] = {}  # the file's numbers and text
    found: list[tuple[str | None, Dense | LeftOut]] = []
    with borrow_whole(location, _Loaded) as loaded:
        for name, value in loaded.values.items():
            origin = f"{location}: {quoted(name)}" if name else str(location)
            if _is_attribute(value):
                plain[name] = value
            elif not is_tensor(value):
                kind = type(value).__name__
                reason, holds_numbers = f"a value of the type {kind}", kind not in _WITHOUT_NUMBERS
                found.append((name, LeftOut(origin, reason, holds_numbers=holds_numbers)))
            elif (dtype := numpy_dtype(value.dtype)) is None or "strided" not in str(value.layout):
                cause = f"{origin}: featstore cannot store {value.dtype} in {value.layout}."
                found.append((name, LeftOut(origin, cause, is_failure=True)))
            elif value.is_meta:
                cause = f"{origin}: it is a meta tensor, which has a shape but no values."
                found.append((name, LeftOut(origin, cause, is_failure=True)))
            else:
                read = partial(_read_box, location, name)
                found.append((name, Dense(origin, tuple(value.shape), dtype, read)))
    # Without a tensor, there is no item of which they could be attributes.
    if any(map(_has_number, plain.values())) and not any(
        isinstance(one, Dense) for _, one in found
    ):
        reason = "a PyTorch file whose numbers are in no tensor"
        found.append((None, LeftOut(str(location), reason, holds_numbers=True)))
    return scan_named_arrays(file, context, found, plain)


def _verify_checksums(location: Location) -> None:
    """Reads each member of a zip file to its end, since torch itself checks no CRC."""
    with closing(open_source(location)) as source:
        if not source.start.startswith(b"PK"):
            return
        try:
            archive = zipfile.ZipFile(io.BufferedReader(Cursor(source), 2**16))
            # The CRC is 0 after `torch.serialization.set_crc32_options(False)`.
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as stream:
                    while stream.read(2**22):
                        pass
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise CorruptError(f"{location}: it is damaged or truncated: {error}.") from None


class _Loaded:
    """An open PyTorch file, with its values by their paths through dicts and lists."""

    def __init__(self, location: Location) -> None:
        torch = require("torch", "torch")
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_SINCE:
            raise MissingExtraError(
                f"{location}: reading PyTorch files needs torch 2.10 or newer, since "
                f"{torch.__version__} can be made to run code in them. Upgrade torch."
            )
        source = open_source(location)
        self.is_current, self.close = source.is_current, source.close
        is_mapped = backend_of(location).is_local and source.start.startswith(b"PK")
        file = location.path if is_mapped else io.BufferedReader(Cursor(source))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)
            self.values = _flattened(loaded)
        except Exception as error:
            source.close()
            if isinstance(error, FeatstoreError):
                raise
            # torch's own message advises turning the protection off.
            named = re.search(r"GLOBAL (\S+)", str(error))
            cause = f"it holds a {named[1]}" if named else "it is damaged, or holds other objects"
            raise WrongKindError(
                f"{location}: torch cannot load it as tensors alone: {cause}. Load it yourself, "
                "and store its arrays with featstore.Writer."
            ) from None


def _read_box(location: Location, name: str, box: Box) -> Array:
    with borrow_whole(location, _Loaded) as file:
        return np.array(to_array(file.values[name])[box])


def _flattened(loaded: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for count, (name, value) in enumerate(_leaves(loaded, ())):
        if name in values or count > _MAX_VALUES:
            raise ValueError
        values[name] = value
    return values


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _MAX_DEPTH:
        raise ValueError
    if is_tensor(value) and value.is_nested:  # It is a list of tensors that differ in shape.
        value = value.unbind()
    if isinstance(value, Mapping | list | tuple) and not _is_attribute(value):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, (*path, str(key)))
    else:
        yield "/".join(path), value


def _has_number(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, int | float) for item in items)


def _is_attribute(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | int | float | None) for item in items)
