"""A pack's column of text or bytes. Each row is itself, or in some columns a zstd frame."""

import numpy as np

from featstore.codecs.lossless import ZSTD_PLANES
from featstore.codecs.rows.coding import EncodedRows
from featstore.errors import CorruptError
from featstore.format import zstd
from featstore.format.layout import Layout
from featstore.format.row_ids import Strings

LAYOUT = Layout((0,), np.dtype(np.uint8), 0, 1, ZSTD_PLANES)
_AS_IS, _ZSTD = b"", b"\1"
_WORTH_TRYING = 128  # bytes in the average row
_MOST_BYTES = 2**24


def encode_strings(strings: Strings) -> EncodedRows:
    parameters = _AS_IS
    if len(strings.data) >= _WORTH_TRYING * len(strings.sizes):
        frames = Strings.of(list(map(zstd.compress, strings.each())))
        if len(frames.data) < 0.9 * len(strings.data):
            strings, parameters = frames, _ZSTD
    return EncodedRows(LAYOUT, parameters, np.frombuffer(strings.data, np.uint8), strings.sizes)


def is_as_is(parameters: bytes) -> bool:
    return parameters == _AS_IS


def decode_string(parameters: bytes, content: bytes) -> bytes:
    if parameters not in (_AS_IS, _ZSTD):
        raise CorruptError("its column's parameters are malformed.")
    return zstd.decompress(content, 0, _MOST_BYTES) if parameters == _ZSTD else content
