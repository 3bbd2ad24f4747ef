"""Writes chunks with their values to standard output, for check_kernel.cpp."""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import lilcom
import numpy as np

from featstore.codecs.lilcom import local_arithmetic
from featstore.format.layout import Arithmetic, Array
from featstore.reading.read import KeyedFetch
from featstore.storage.location import Location
from trials.chunks import random_chunk, random_frame_shape
from trials.rice_cases import packed_cases
from trials.row_cases import packed_row_cases

VECTORS = Path(__file__).parents[2] / "spec" / "vectors"


def cases() -> Iterator[tuple[Arithmetic, bytes, Array]]:
    described = json.loads((VECTORS / "vectors.json").read_text())["readable"]
    for name in ("lilcom.lca", "arithmetic.lca"):
        for array in described[name]["arrays"]:
            piece = KeyedFetch(Location(VECTORS / name), array["key"])(None, None)
            values = np.frombuffer(bytes.fromhex(array["values"]), "<f4").reshape(array["shape"])
            frames, step = np.moveaxis(values, array["time_axis"], 0), piece.layout.chunk_frames
            for number, chunk in enumerate(piece.chunks):
                yield piece.layout.arithmetic, chunk, frames[number * step : (number + 1) * step]
    rng = np.random.default_rng(0)
    for is_stock in (False, True) * 1000:
        chunk = random_chunk(rng, random_frame_shape(rng), is_stock)
        yield (
            local_arithmetic() if is_stock else Arithmetic.EXACT,
            chunk,
            lilcom.decompress(chunk),
        )


if __name__ == "__main__":
    sys.stdout.buffer.write(packed_cases() + packed_row_cases())
    for arithmetic, chunk, values in cases():
        sizes = struct.pack("<III", arithmetic, len(chunk), values.nbytes)
        sys.stdout.buffer.write(sizes + chunk + values.tobytes())
