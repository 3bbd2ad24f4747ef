"""Packed rows with the bytes and values that the kernel gives here, for check_rows.cpp."""

import struct

import numpy as np

from featstore.codecs.chunks import error_with_margin
from featstore.codecs.rows import EncodedRows, RowEncoder
from featstore.format.dtypes import code_of
from trials.fuzz_rows import decoded, mutant, random_rows

_SIZES = (20, 200, 200, 2000) * 80


def packed_row_cases() -> bytes:
    rng, cases = np.random.default_rng(0), []
    for most in _SIZES:
        rows, encoding = random_rows(rng, most)
        coded = RowEncoder(encoding).encode(rows)
        cases.append(_pack(coded, rows.tobytes() if rows.dtype == coded.layout.dtype else b""))
        values = decoded(damaged := mutant(rng, coded))[0]
        with np.errstate(invalid="ignore"):
            if not np.isnan(values).any():  # whose payload each processor has its way with
                cases.append(_pack(damaged, b""))
    return b"".join(cases) + bytes(4)


def _pack(coded: EncodedRows, source: bytes) -> bytes:
    layout, (values, failed) = coded.layout, decoded(coded)
    error, frames = max(error_with_margin(layout), 0), len(values[0]) if values.ndim > 2 else 1
    coding = 1 if layout.codec.has_step else 2 * (error > 0), code_of(layout.dtype)
    sizes = layout.tick_power, values[0].size, frames, len(values)
    blobs = (
        struct.pack("<d3i3I", error, *coding, *sizes),
        source,
        coded.parameters,
        coded.data.tobytes(),
        coded.sizes.tobytes(),
        bytes(row not in failed for row in range(len(values))),
        values.tobytes(),
    )
    return b"".join(struct.pack("<I", len(blob)) + blob for blob in blobs)
