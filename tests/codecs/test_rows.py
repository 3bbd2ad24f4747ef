"""The codec for packed rows: the kernel and spec/rows.py."""

import math
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from featstore.codecs.arrays import Choice
from featstore.codecs.rows import RowDecoder, RowEncoder, RowError, can_cast
from featstore.format.dtypes import dtype_of, is_float
from trials.fuzz_rows import decoded, decoded_by_all, fuzz_rows, round_trip

LOSSLESS, GRID, AUTO = Choice("lossless"), Choice("grid", -5), Choice("auto", -5)
RELATIVE = Choice(relative_error=0.01)
DTYPES = [dtype_of(code) for code in range(1, 21)]


def kinds_of_rows(rng, dtype, shape, count=40):
    size = (count, *shape)
    bell = rng.normal(size=size) * 9
    if dtype.kind == "c":
        bell = bell + 1j * rng.normal(size=size)
    if dtype.kind in "bu" or "e8m0" in dtype.name:
        bell = np.abs(bell)
    yield bell.astype(dtype)
    yield (bell * rng.random(shape) ** 3 + rng.integers(40, size=shape)).astype(dtype)
    yield (bell * (rng.random(size) < 0.08)).astype(dtype)
    yield np.rint(bell).astype(dtype)
    yield np.full(size, 3, dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        yield np.array([limits.min, limits.max, 0, limits.max // 2], dtype)[
            rng.integers(4, size=size)
        ]
        for spread in (100, 2**20, 2**35):
            spread = min(spread, limits.max)
            yield rng.integers(limits.max - spread, limits.max, size, dtype)
            yield rng.integers(limits.min, limits.min + spread, size, dtype)
    elif dtype.kind != "b":
        yield np.frombuffer(rng.bytes(math.prod(size) * dtype.itemsize), dtype).reshape(size)
    if dtype.kind == "f":
        for narrow in (np.float16, ml_dtypes.bfloat16, np.float32):
            rows = bell.astype(narrow).astype(dtype)
            rows.reshape(-1)[:5] = [np.nan, -np.inf, -0.0, np.inf, 2.0**-24][: rows.size]
            yield rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lossless_rows_come_back_bit_for_bit(rng, dtype):
    for shape in [(), (0,), (3,), (37,), (5, 33)]:
        for rows in kinds_of_rows(rng, dtype, shape):
            values = round_trip(rows, LOSSLESS)[1]
            assert values.dtype == dtype and values.tobytes() == rows.tobytes()


def floats(rng, shape, dtype):
    size = (40, *shape)
    bell = rng.normal(size=size)
    yield bell.astype(dtype)
    yield (bell * 9 * (rng.random(size) < 0.08)).astype(dtype)
    yield rng.poisson(2, size).astype(dtype)
    yield (bell * 10 ** rng.uniform(-3, 3, size[:2] + (1,) * (len(size) - 2))).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (2,), (200,), (6, 35)])
def test_rounded_rows_keep_their_promise(rng, dtype, shape):
    for rows in floats(rng, shape, dtype):
        wide = rows.astype(np.float64)
        for power in (-8, 2):
            values = round_trip(rows, Choice("grid", power))[1]
            assert values.dtype == np.float32
            assert np.array_equal(values, np.rint(wide / 2.0**power) * 2.0**power)
        frames = wide.reshape(-1, shape[-1] if shape else 1)
        for error in (0.3, 0.01, 1e-6, 1e-9):
            errors = (
                round_trip(rows, Choice(relative_error=error))[1].reshape(frames.shape) - frames
            )
            assert (np.linalg.norm(errors, axis=1) <= error * np.linalg.norm(frames, axis=1)).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("encoding", [AUTO, RELATIVE])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_row_that_cannot_be_rounded_is_exact_or_refused(rng, dtype, encoding, odd):
    rows = rng.normal(size=(20, 50)).astype(dtype)
    rows[2], rows[3, 7] = odd, odd
    coded, values = round_trip(rows, encoding)
    assert np.array_equal(values[2:4], rows[2:4], equal_nan=True)
    assert coded.layout.is_rounded == (dtype != np.float64)
    rows[3] = 1
    assert round_trip(rows, encoding)[0].layout.is_rounded
    with pytest.raises(RowError, match="which grid cannot keep") as caught:
        RowEncoder(GRID).encode(rows)
    assert caught.value.row == 2


def test_values_beyond_float32_are_exact(rng):
    for scale in (1e300, 1e-300):
        rows = rng.normal(size=(5, 9)) * scale
        assert np.array_equal(round_trip(rows, RELATIVE)[1], rows)


def test_integers_are_never_rounded(rng):
    rows = rng.integers(10**6, size=(9, 20))
    assert round_trip(rows, RELATIVE)[1].tobytes() == rows.tobytes()


def test_a_label_takes_only_the_bytes_it_needs():
    labels = np.array([0, 1, -1, 127, 128, -128, -129, 999, 2**40])
    assert round_trip(labels, LOSSLESS)[0].sizes.tolist() == [0, 1, 1, 1, 2, 1, 2, 2, 6]


def test_rows_of_mostly_zeros_are_small(rng):
    counts = (rng.poisson(1, (8, 19_357)) + 1) * (rng.random((8, 19_357)) < 0.08)
    for rows, bits in ((counts, 10), (counts * rng.random(counts.shape), 34)):
        coded, values = round_trip(rows.astype(np.float32), LOSSLESS)
        assert np.array_equal(values, rows.astype(np.float32))
        assert 8 * len(coded.data) < bits * np.count_nonzero(rows)


def test_like_calls_share_their_parameters(rng):
    encoder, spreads = RowEncoder(RELATIVE), rng.uniform(0.1, 3, 96)
    first, second = (encoder.encode(rng.normal(size=(1024, 96)) * spreads) for _ in range(2))
    assert first.parameters == second.parameters != b""
    assert 8 * len(second.data) / (1024 * 96) < 7.2
    decoder = pickle.loads(pickle.dumps(RowDecoder(first.layout, first.parameters)))
    assert decoder.parameters == first.parameters


def test_casts_give_what_numpy_gives(rng):
    pairs = [(dtype, to) for dtype in DTYPES for to in DTYPES if can_cast(dtype, to)]
    assert len(pairs) == 14
    for dtype, to in pairs:
        for rows in kinds_of_rows(rng, dtype, (150,)):
            coded = RowEncoder(LOSSLESS).encode(rows)
            with np.errstate(all="ignore"):
                got, wanted = decoded(coded, to)[0].astype(float), rows.astype(to).astype(float)
            assert np.array_equal(got, wanted, equal_nan=is_float(to))


def test_all_decoders_agree_on_damaged_rows():
    assert sum(map(fuzz_rows, range(30))) >= 30 * 5


def test_the_examples_of_the_spec_decode_as_it_says():
    page = (Path(__file__).parents[2] / "spec" / "rows.md").read_text()
    blocks = re.findall(r"```hex\n(.*?)```", page, re.DOTALL)
    parameters, shared, sparse = (bytes.fromhex(re.sub("#.*", "", text)) for text in blocks)
    for content, wanted in ((shared, [0.25, -0.5, 0, 1.75]), (sparse, [0] * 6 + [3, 0, 0, 5])):
        wanted = np.array(wanted, np.float32)
        coded = (
            RowEncoder(Choice("grid", -2))
            .encode(wanted[None])
            ._replace(
                parameters=parameters,
                data=np.frombuffer(content, np.uint8),
                sizes=np.array([len(content)]),
            )
        )
        values, failed = decoded_by_all(coded)
        assert not failed and np.array_equal(values[0], wanted)
