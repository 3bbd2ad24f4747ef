"""The lossless codec: byte planes, then zstd."""

import numpy as np

from featstore.format import zstd
from featstore.format.layout import Array, Codec, Layout


def _holds(layout: Layout) -> bool:
    return True


def _encode(values: Array, layout: Layout) -> bytes:
    flat = np.ascontiguousarray(values, layout.dtype).reshape(-1)
    return zstd.compress(flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes())


ZSTD_PLANES = Codec(2, "lossless", False, _holds, _encode)
