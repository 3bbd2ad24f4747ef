"""Makes stock lilcom chunks as either processor would, from spec/lilcom.md alone."""

from itertools import groupby

import numpy as np

STEP = np.float32(2**-5)


def compress(values, is_fused, coefficients=(253, 177)):
    """A chunk of 2-D values, and what its own processor reads back."""
    down, across = (np.float32(c / 256) for c in coefficients)
    rows, columns = values.shape
    decoded, codes = np.zeros((rows + 1, columns + 1), np.float32), np.zeros(values.shape, int)
    for diagonal in range(rows + columns - 1):
        t = np.arange(max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        f = diagonal - t
        left, above = decoded[t + 1, f] * across, decoded[t, f + 1]
        # The product is exact in float64, so the sum rounds as an FMA's does.
        guess = (above.astype("f8") * down + left).astype("f4") if is_fused else left + above * down
        codes[t, f] = np.rint((values[t, f] - guess) / STEP)
        decoded[t + 1, f + 1] = guess + codes[t, f].astype(np.float32) * STEP
    header = [2, -5, rows, coefficients[0], columns, coefficients[1]]
    return pack(header + codes.reshape(-1).tolist()), decoded[1:, 1:]


def pack(integers):
    """Any integers as a chunk's bytes."""
    return pack_fields(fields_of(integers))


def fields_of(integers):
    unsigned = [2 * n if n >= 0 else -2 * n - 1 for n in integers]
    widths = [u.bit_length() for u in unsigned]
    for order in (range(1, len(widths)), range(len(widths) - 2, -1, -1)):
        for i in order:
            widths[i] = max(widths[i], widths[i - order.step] - 1)
    fields, around = [(0x4C, 16), (widths[0], 5)], [widths[0], *widths, widths[-1]]
    for is_zero, group in groupby(range(len(widths)), lambda i: widths[i] == 0):
        positions = list(group)
        if is_zero:
            log = len(positions).bit_length() - 1
            fields += [(1 << log, log + 1), (len(positions), log)]
            continue
        for i in positions:
            previous, width, following = around[i : i + 3]
            fields.append({0: (0, 1), -1: (1, 2), 1: (3, 2)}[following - width])
            fields.append((unsigned[i], width - (max(previous, following) <= width)))
    return fields


def pack_fields(fields):
    bits = [value >> bit & 1 for value, size in fields for bit in range(size)]
    return np.packbits(bits, bitorder="little").tobytes()
