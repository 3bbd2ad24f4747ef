"""safetensors files. We parse the header, because their library reads only whole local tensors."""

import json
import math
from functools import partial
from typing import Any

from featstore.errors import CorruptError, quoted
from featstore.format.dtypes import dtype_named
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Dense, NamedArrays, scan_named_arrays
from featstore.sources.files import failure, leftover, read_exactly
from featstore.sources.values import FileScan

MAX_HEADER_BYTES = 10**8
METADATA = "__metadata__"
DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def scan(file: SourceFile, context: Context) -> FileScan:
    location = file.location
    read = partial(read_exactly, str(location), location)
    try:
        if (size := int.from_bytes(read(0, 8), "little")) > MAX_HEADER_BYTES:
            raise ValueError("it is too long")
        header = json.loads(read(8, size), object_pairs_hook=_without_repeats)
        metadata = dict(header.pop(METADATA, None) or {})
        tensors = sorted(
            (*one["data_offsets"], name, one["dtype"], tuple(one["shape"]))
            for name, one in header.items()
        )
        for start, stop, _, kind, shape in tensors:
            has_sizes = all(type(n) is int and n >= 0 for n in (start, stop, *shape))
            if not (has_sizes and isinstance(kind, str)):
                raise ValueError("a size or a type is malformed")
    except CorruptError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{location}: its safetensors header is damaged: {error}.") from None
    return scan_named_arrays(file, context, _tensors(file, 8 + size, tensors), metadata)


def _tensors(file: SourceFile, base: int, tensors: list[Any]) -> NamedArrays:
    location, end = file.location, 0
    for start, stop, name, kind, shape in tensors:
        origin = f"{location}: tensor {quoted(name)}"
        if (dtype := dtype_named(DTYPE_NAMES.get(kind, ""))) is None:
            yield name, failure(origin, f"featstore has no dtype for {quoted(kind)}.")
        elif start != end or stop - start != math.prod(shape) * dtype.itemsize:
            yield name, failure(origin, "the header is damaged: its offsets do not fit its shape.")
        elif base + stop > file.size:
            yield name, failure(origin, "the file ends inside it. Check that the copy finished.")
        else:
            yield name, Dense(origin, shape, dtype, location, base + start)
        end = stop
    read = partial(read_exactly, str(location), location)
    if rest := leftover(str(location), read, base + end, file.size, "tensors"):
        yield "", rest


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has one name twice")
    return found
