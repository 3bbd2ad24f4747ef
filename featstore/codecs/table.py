"""The table of codecs. native/codecs.h has the same rows."""

from featstore.codecs.lilcom.codec import LILCOM
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.codecs.rice.codec import GRID, LOSSLESS, RELATIVE
from featstore.format.layout import Codec

_BY_NUMBER = {codec.number: codec for codec in (LILCOM, ZSTD_PLANES, GRID, RELATIVE, LOSSLESS)}


def find_codec(number: int) -> Codec | None:
    return _BY_NUMBER.get(number)
