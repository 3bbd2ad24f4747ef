"""Files that `torch.save` wrote. They are pickles, so they are read only with `--trust-pt`."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from featstore.errors import FeatstoreError, MissingExtraError, WrongKindError, quoted
from featstore.format.dtypes import is_tensor, numpy_dtype, to_array
from featstore.format.layout import Array
from featstore.groups import LeftOut
from featstore.lazy import require
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Box, Dense, scan_named_arrays
from featstore.sources.files import borrow_whole, failure
from featstore.sources.foreign import TORCH, refused
from featstore.sources.npy import ZipArchive, zip_errors
from featstore.sources.values import FileScan
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor

_SAFE_SINCE = (2, 10)  # Before it, a file could run code despite `weights_only`: CVE-2026-24747.
_MAX_DEPTH, _MAX_VALUES = 32, 10**7
_WITHOUT_NUMBERS = ("bytes", "bytearray", "dtype", "device", "layout", "qscheme")  # by type's name


def scan(file: SourceFile, context: Context) -> FileScan:
    location = file.location
    if not context.trust_pt:
        return iter([refused(location, TORCH)])
    with borrow_whole(location, _Loaded) as loaded:
        values, is_zip = loaded.values, loaded.is_zip
    if is_zip:  # torch itself checks no CRC, and writes 0 after `set_crc32_options(False)`.
        with zip_errors(str(location)), borrow_whole(location, ZipArchive) as archive:
            for member in (member for member in archive.file.infolist() if member.CRC):
                archive.read(member.filename, member.file_size, 0)
    attrs = {name: value for name, value in values.items() if _is_attribute(value)}
    found = [(n, _describe(location, n, value)) for n, value in values.items() if n not in attrs]
    # Without a tensor, there is no item of which the numbers could be attributes.
    has_numbers = any(isinstance(one, int | float) for v in attrs.values() for one in _items(v))
    if has_numbers and not any(isinstance(one, Dense) for _, one in found):
        reason = "a PyTorch file whose numbers are in no tensor"
        found.append(("", LeftOut(str(location), reason, holds_numbers=True)))
    return scan_named_arrays(file, context, found, attrs)


def _describe(location: Location, name: str, value: Any) -> Dense | LeftOut:
    origin = f"{location}: {quoted(name)}" if name else str(location)
    if not is_tensor(value):
        kind = type(value).__name__
        holds_numbers = kind not in _WITHOUT_NUMBERS
        return LeftOut(origin, f"a value of the type {kind}", holds_numbers=holds_numbers)
    if (dtype := numpy_dtype(value.dtype)) is None or "strided" not in str(value.layout):
        return failure(origin, f"featstore cannot store {value.dtype} in {value.layout}.")
    if value.is_meta:
        return failure(origin, "it is a meta tensor, which has a shape but no values.")
    return Dense(origin, tuple(value.shape), dtype, partial(_read_box, location, name))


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
        self.is_zip = source.start.startswith(b"PK")
        is_mapped = self.is_zip and location.is_local
        file = location.path if is_mapped else io.BufferedReader(Cursor(source))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)
            leaves = list(islice(_leaves(loaded, ()), _MAX_VALUES))
            self.values = dict(leaves)
            if len(leaves) == _MAX_VALUES or len(self.values) < len(leaves):
                raise ValueError("too many values, or two with one name")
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


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _is_attribute(value: Any) -> bool:
    return all(isinstance(item, str | int | float | None) for item in _items(value))
