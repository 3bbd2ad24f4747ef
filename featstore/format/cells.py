"""Cells: a sample's numbers, and its short text and bytes, with five bytes around each."""

import numpy as np

from featstore.errors import CorruptError, VersionError
from featstore.format.checksum import crc32c_at
from featstore.format.dtypes import code_of, dtype_of, native_order
from featstore.format.layout import Array

CHECKSUM_SIZE = 4
_STRING, _INT64 = 0, code_of(np.dtype(np.int64))


def number_content(value: Array) -> bytes:
    """From a 0-d array whose dtype can be stored."""
    value = value.astype(native_order(value.dtype), copy=False)
    if (code := code_of(value.dtype)) == _INT64:
        number = int(value)
        size = max(number, ~number).bit_length() // 8 + 1
        return bytes([code]) + number.to_bytes(size, "little", signed=True)
    return bytes([code]) + value.tobytes()


def string_content(value: bytes) -> bytes:
    return bytes([_STRING]) + value


def pack_cell(offset: int, content: bytes, seal: int) -> bytes:
    return content + (crc32c_at(offset, content) ^ seal).to_bytes(CHECKSUM_SIZE, "little")


def parse_cell(offset: int, data: bytes, seal: int) -> Array:
    """A number as a 0-d array, and text or bytes as a run of uint8."""
    content = data[:-CHECKSUM_SIZE]
    if not content or pack_cell(offset, content, seal) != data:
        raise CorruptError(f"its value at byte {offset:,} is damaged.")
    code, value = content[0], content[1:]
    if code == _STRING:
        return np.frombuffer(value, np.uint8)
    if (dtype := dtype_of(code)) is None:
        raise VersionError(f"the value at byte {offset:,} has dtype {code}: upgrade featstore.")
    if code == _INT64 and 1 <= len(value) <= dtype.itemsize:
        return np.array(int.from_bytes(value, "little", signed=True), dtype)
    if len(value) != dtype.itemsize:
        raise CorruptError(f"its value at byte {offset:,} has the wrong size for {dtype}.")
    return np.frombuffer(value, dtype).reshape(())
