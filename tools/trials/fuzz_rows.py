"""One round of the fuzzer for packed rows, which arrive as if their checksums were good.

Every instruction set and spec/rows.py must all refuse a row, or give the same values.
"""

import math

import numpy as np
from numpy.random import Generator

from featstore.codecs.arrays import Choice
from featstore.codecs.rows import EncodedRows, RowDecoder, RowEncoder, can_cast, decode_rows
from featstore.format.dtypes import DType, is_float
from featstore.format.layout import Array
from trials.arrays import DTYPES, random_array, random_floats, random_shape
from trials.chunks import mutate
from trials.references import spec_rows
from trials.rice_chunks import implementations, using

_ROWS_FOR_SPEC, _MOST_FOR_SPEC = 3, 20_000  # values in a row; that decoder is slow


def fuzz_rows(seed: int) -> int:
    """Gives the number of rows tried."""
    rng = np.random.default_rng(seed)
    rows, encoding = random_rows(rng, int(rng.choice([30, 300, 300, 2000, 2000, 20_000])))
    coded, values = round_trip(rows, encoding)
    assert coded.layout.is_rounded or values.tobytes() == rows.astype(values.dtype).tobytes()
    for _ in range(4):
        decoded_by_all(damaged := mutant(rng, coded), has_any_nan=True)
        for to in DTYPES:
            if can_cast(coded.layout.dtype, to):
                decoded(damaged, to)
    return 5 * len(rows)


def random_rows(rng: Generator, most: int) -> tuple[Array, Choice]:
    shape = int(rng.choice([1, 5, 40, 40])), *(random_shape(rng, most) * (rng.random() < 0.9))
    shape = shape[: getattr(np, "MAXDIMS", None)]  # NumPy 1 has 32 axes at most.
    if rng.random() < 0.5:
        rows = random_array(rng, shape, DTYPES[rng.integers(len(DTYPES))])
        encoding = Choice("lossless")
    else:
        with np.errstate(all="ignore"):
            narrow = random_floats(rng, shape).astype(rng.choice(["f2", "f4", "f4", "f8"]))
            rows = narrow.astype(rng.choice([narrow.dtype.str, "f4", "f8"]))
        error = float(rng.choice([0.9, 0.025, 0.025, 1e-3, 1e-6]))
        choices = {"codec": "lossless"}, {"tick_power": int(rng.integers(-20, 9))}
        encoding = Choice(**(*choices, {"relative_error": error})[rng.integers(3)])
    rows = rows.copy()
    if rng.random() < 0.3:
        rows[rng.random(shape) < rng.choice([0.5, 0.92, 0.999])] = 0
    if rng.random() < 0.2 and rows.dtype != bool and shape[1:]:
        rows = np.frombuffer(mutate(rng, rows.tobytes(), True), rows.dtype).reshape(shape)
    return rows, encoding


def round_trip(rows: Array, encoding: Choice) -> tuple[EncodedRows, Array]:
    """Instruction sets must write the same bytes, apart from the payloads of NaNs."""
    coded = RowEncoder(encoding).encode(rows)
    values, failed = decoded_by_all(coded)
    assert not failed
    for name in implementations():
        with using(name):
            theirs = RowEncoder(encoding).encode(rows)
        assert theirs.layout == coded.layout, name
        is_rounded = coded.layout.is_rounded
        assert _bytes_of(decoded(theirs)[0], is_rounded) == _bytes_of(values, is_rounded), name
        if not (is_rounded and np.isnan(values).any()):
            assert (theirs.parameters, bytes(theirs.data)) == (coded.parameters, bytes(coded.data))
    return coded, values


def decoded(coded: EncodedRows, dtype: DType | None = None) -> tuple[Array, list[int]]:
    """The rows, and which of them are malformed. Those are zeros."""
    layout, sizes = coded.layout, coded.sizes
    out = np.zeros((len(sizes), *layout.shape), dtype or layout.dtype)
    buffer = np.frombuffer(b"\xff" * 64 + coded.data.tobytes() + b"\xff" * 64, np.uint8)
    places, starts = np.arange(len(sizes)) * math.prod(layout.shape), 64 + sizes.cumsum() - sizes
    decoders = [RowDecoder(layout, coded.parameters)]
    failed = decode_rows(decoders, 0 * sizes, buffer, starts, sizes, out, places)
    out[failed] = 0
    return out, failed


def decoded_by_all(coded: EncodedRows, has_any_nan: bool = False) -> tuple[Array, list[int]]:
    """Processors differ in how they widen a signalling NaN, which only damage can make them do."""
    values, failed = decoded(coded)
    for name in implementations():
        with using(name):
            got, theirs = decoded(coded)
        assert theirs == failed, name
        assert _bytes_of(got, has_any_nan) == _bytes_of(values, has_any_nan), name
    count = _ROWS_FOR_SPEC if values[0].size <= _MOST_FOR_SPEC else 0
    for row, content in enumerate(contents_of(coded)[:count]):
        got = _by_the_spec(coded, content)
        assert (got is None) == (row in failed), "spec/rows.py"
        if got is not None:
            assert _bytes_of(got, has_any_nan) == _bytes_of(values[row : row + 1], has_any_nan)
    return values, failed


def mutant(rng: Generator, coded: EncodedRows) -> EncodedRows:
    if rng.random() < 0.3:
        return coded._replace(parameters=mutate(rng, coded.parameters))
    each = []
    for content in contents_of(coded):
        header = len(content) if rng.random() < 0.5 else int(rng.integers(1, 12))
        each.append(mutate(rng, content[:header], rng.random() < 0.7) + content[header:])
    data, sizes = np.frombuffer(b"".join(each), np.uint8), np.array(list(map(len, each)))
    return coded._replace(data=data, sizes=sizes)


def contents_of(coded: EncodedRows) -> list[bytes]:
    return [part.tobytes() for part in np.split(coded.data, coded.sizes.cumsum()[:-1])]


def _by_the_spec(coded: EncodedRows, content: bytes) -> Array | None:
    layout, dtype = coded.layout, coded.layout.dtype
    coding = list(layout.shape), dtype.name, dtype.itemsize, layout.tick_power
    try:
        return np.frombuffer(spec_rows.decode_row(coded.parameters, content, *coding), dtype)
    except spec_rows.Malformed:
        return None


def _bytes_of(values: Array, has_any_nan: bool) -> bytes:
    if (
        has_any_nan
        and values.itemsize >= 4
        and (is_float(values.dtype) or values.dtype.kind == "c")
    ):
        parts = values.reshape(-1).view(values.real.dtype)
        values = np.where(np.isnan(parts), parts.dtype.type("nan"), parts)
    return values.tobytes()
