"""`dtype=`, and bfloat16 and float8, through each way of reading."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore.format.dtypes import ML_DTYPE_NAMES, NUMPY_DTYPES
from samples import damage, fbank, on_grid, run_python, write_hdf5

SMALL = [np.dtype(getattr(ml_dtypes, name)) for name in ML_DTYPE_NAMES]
BFLOAT16, E4M3, E5M2, *_, E8M0 = SMALL
ALL = [*NUMPY_DTYPES, *SMALL]
FLOATS = [dtype for dtype in ALL if dtype.kind not in "biu"]


def astype(values, dtype):
    with np.errstate(all="ignore"):
        values = np.asarray(values)
        can_cast = np.can_cast(values.dtype, dtype, "unsafe")  # Older ml_dtypes lack a few pairs.
        return (values if can_cast else values.astype(np.float32)).astype(dtype)


def assert_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def assert_values(got, expected):
    """Bit for bit, but any NaN will do for a NaN."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        assert got.dtype == expected.dtype and np.array_equal(np.isnan(got), is_nan)
    assert_bits(got[~is_nan], expected[~is_nan])


def any_bits(dtype, shape, seed=0):
    top = 2 if dtype.kind == "b" else 256
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(seed).integers(top, size=size, dtype="u1").view(dtype).reshape(shape)
    )


@pytest.fixture
def store_of(path):
    def write(*arrays, codec="lossless", time_axis=0, **options):
        with featstore.Writer(path, codec=codec, **options) as writer:
            for number, array in enumerate(arrays):
                writer.write(str(number), array, time_axis=time_axis)
        return featstore.open(path)

    return write


@pytest.mark.parametrize("stored", ALL, ids=str)
def test_any_values_come_as_astype_gives_them(store_of, stored):
    arrays = any_bits(stored, (70, 9)), any_bits(stored, (31, 9), 1)
    store = store_of(*arrays, chunk_frames=32)
    for dtype in (dtype for dtype in FLOATS if dtype.kind == "c" or stored.kind != "c"):
        batch, lengths = store.read_batch(["0", "1"], 3, pad_value=2, dtype=dtype)
        assert lengths.tolist() == [67, 28]
        assert_values(batch[0], astype(arrays[0][3:], dtype))
        assert_values(batch[1, :28], astype(arrays[1][3:], dtype))
        assert_bits(batch[1, 28:], astype(np.full((39, 9), 2), dtype))
        assert_values(store.read("0", 30, 66, dtype=dtype), astype(arrays[0][30:66], dtype))


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16", "float32", "float64", E4M3], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"codec": "lilcom"}, {"codec": "grid"}, {"codec": "grid", "relative_error": 0.02}],
    ids=["lilcom", "grid", "relative"],
)
def test_every_reader_casts_rounded_records(store_of, path, options, dtype):
    store = store_of(fbank(130, 24), fbank(45, 24, 1), chunk_frames=50, **options)
    keys, reader = [store.info(id).key for id in store], featstore.Reader(path)
    expected = astype(store.read_batch(store, pad_value=-3)[0], dtype)
    given = {"pad_value": -3, "dtype": dtype}
    assert_bits(store.read_batch(store, threads=2, **given)[0], expected)
    assert_bits(reader.read_batch(keys, **given)[0], expected)
    assert_bits(featstore.read_batch([(path, key) for key in keys], **given)[0], expected)
    for batch in store.batches([[0, 1]] * 4, **given):  # Later ones lie in prefetch's memory.
        assert_bits(batch.features, expected)
    assert_bits(reader.read(keys[0], 49, 101, dtype=dtype), expected[0, 49:101])
    assert_bits(store.read("1", dtype=dtype), expected[1, :45])


def test_the_kernels_casts_need_no_array_of_the_stored_dtype(store_of):
    store = store_of(fbank(3000), codec="grid")
    for read in (lambda: store.read("0", dtype="f2"), lambda: store.read_batch(store, dtype="f2")):
        read()
        tracemalloc.start()
        read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3000 * 80 * 3


def test_a_cast_keeps_the_axes_as_written(store_of):
    array = on_grid(fbank(40, 6)).T
    assert_bits(store_of(array, time_axis=1).read("0", 5, dtype="f2"), array[:, 5:].astype("f2"))


@pytest.mark.parametrize("array", [np.float32(1.5), np.zeros((0, 3), "f4"), np.zeros((3, 0), "i4")])
@pytest.mark.parametrize("dtype", [BFLOAT16, E5M2], ids=str)
def test_scalars_and_empty_arrays_are_cast_too(store_of, array, dtype):
    assert_bits(store_of(array).read("0", dtype=dtype), astype(array, dtype))


def test_plain_hdf5_values_are_cast_the_same(tmp_path):
    values, tokens = fbank(30, 5).astype(">f4"), np.arange(300, dtype="i2")
    write_hdf5(tmp_path / "a.h5", {"a": values, "b": values[:7], "tokens": tokens})
    reader = featstore.Reader(tmp_path / "a.h5")
    batch, _ = reader.read_batch(["a", "b"], pad_value=-np.inf, dtype="bfloat16")
    assert_bits(batch, astype(reader.read_batch(["a", "b"], pad_value=-np.inf)[0], BFLOAT16))
    assert_bits(reader.read("a", dtype="bfloat16"), astype(values, BFLOAT16))
    assert_bits(reader.read("tokens", dtype=int), tokens.astype(int))
    with pytest.raises(featstore.UsageError, match=r"'tokens'.* 299, which uint8 cannot hold"):
        reader.read("tokens", dtype="uint8")


@pytest.mark.parametrize("stored", [dtype for dtype in ALL if dtype.kind != "c"], ids=str)
def test_a_cast_to_integers_is_exact_or_refused(store_of, stored):
    edges = [sign * 2**n + step for n in (7, 8, 31, 32, 63) for sign in (1, -1) for step in (0, -1)]
    if stored.kind in "biu":
        values = astype(np.array([n % 2**64 for n in (0, 1, 2, -1, *edges)], "u8"), stored)
    else:
        values = astype([0, 1, -1, 0.5, np.nan, np.inf, 2.0**64, *map(float, edges)], stored)
    store = store_of(values)
    numbers = (values if stored.kind in "biu" else values.astype(float)).tolist()
    for dtype in (dtype for dtype in ALL if dtype.kind in "biu"):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for at, number in enumerate(numbers):
            if low <= number <= high and number == int(number):
                assert_bits(
                    store.read("0", at, at + 1, dtype=dtype), np.array([int(number)], dtype)
                )
            else:
                with pytest.raises(featstore.UsageError, match=f"array '0'.*{dtype} cannot hold"):
                    store.read("0", at, at + 1, dtype=dtype)


def test_tokens_are_widened_and_padded_in_the_new_dtype(store_of):
    store = store_of(np.array([1, 65535], "u2"), np.array([7], "u1"), np.array([2**63 - 1], "u8"))
    batch, _ = store.read_batch(store, pad_value=-100, dtype="int64")
    assert_bits(batch, np.array([[1, 65535], [7, -100], [2**63 - 1, -100]]))


@pytest.mark.parametrize(
    ("second", "dtype", "cause"),
    [(2.5, "int32", "2.5, which int32 cannot hold"), (1j, "float32", "no imaginary part")],
)
def test_a_refused_cast_names_the_array_and_is_never_skipped(store_of, second, dtype, cause):
    store = store_of(np.ones(3), np.array([1, second]))
    with pytest.raises(featstore.UsageError, match=f"array '1' .*{cause}"):
        store.read_batch(store, dtype=dtype)
    with pytest.raises(featstore.UsageError, match=f"array '1' .*{cause}"):
        list(store.batches([[0, 1]], dtype=dtype, on_error="skip"))


@pytest.mark.parametrize("small", SMALL, ids=str)
def test_small_floats_come_back_as_themselves(store_of, small):
    arrays = any_bits(small, (300, 4)), astype(fbank(80, 4), small)
    store = pickle.loads(pickle.dumps(store_of(*arrays, codec="auto")))
    info = pickle.loads(pickle.dumps(store.info("0")))
    assert (info.dtype, info.codec) == (small, "lossless")
    assert_bits(store["0"], arrays[0])
    expected = np.zeros((2, 300, 4), small)
    expected[0], expected[1, :80] = arrays
    assert_bits(store.read_batch(store)[0], expected)
    for batch in store.batches([[0, 1]] * 3):
        assert_bits(batch.features, expected)
    out = np.ones((2, 300, 4), small)
    assert store.read_batch(store, out=out)[0] is out
    assert_bits(out, expected)


@pytest.mark.parametrize("small", SMALL, ids=str)
def test_a_mixed_batch_holds_both_exactly(store_of, small):
    others = [d for d in ALL if d != small and not (d.kind in "iu" and d.itemsize == 8)]
    arrays = [any_bits(dtype, (400,)) for dtype in (small, *others)]
    store = store_of(*arrays)
    for number, other in enumerate(others, 1):
        batch, _ = store.read_batch(["0", str(number)])
        assert batch.dtype == np.result_type("f4", "f4" if other in SMALL else other)
        for row, array in zip(batch, (arrays[0], arrays[number]), strict=True):
            assert np.array_equal(astype(row, "c16"), astype(array, "c16"), equal_nan=True)


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16", "float32", E5M2], ids=str)
def test_a_mixed_batch_rounds_as_its_common_dtype_does(store_of, dtype):
    # Just past a tie, by less than float32 can tell.
    integers = np.array([2**30 + 2**22 + 1, 2**30 + 2**6 + 1])
    floats = np.array([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40])
    store = store_of(integers, integers.astype("i4"), floats, floats.astype("f4"))
    assert_bits(store.read_batch(store, dtype=dtype)[0], astype(store.read_batch(store)[0], dtype))


def test_an_integer_that_no_common_dtype_holds_is_rounded_once(store_of):
    store = store_of(np.array([2**60 + 2**36 + 1]), np.ones(1, "f4"))
    assert store.read_batch(store, dtype="float32")[0].tolist() == [[2**60 + 2**37], [1]]


@pytest.mark.parametrize(
    ("dtype", "pad_value", "expected"),
    [
        (BFLOAT16, np.nan, np.nan),
        (BFLOAT16, -np.inf, -np.inf),
        (BFLOAT16, -23.03, -23),
        (BFLOAT16, 2**70, 2**70),
        (E4M3, np.nan, np.nan),
        (E4M3, -100, -96),
        (E4M3, BFLOAT16.type(3), 3),
        (E5M2, -np.inf, -np.inf),
        (E8M0, 0.0, 2**-127),
    ],
    ids=str,
)
def test_a_pad_value_is_rounded_to_the_dtype(store_of, dtype, pad_value, expected):
    store = store_of(np.ones(2, dtype), np.ones(1, dtype), np.ones(1, "f4"))
    for ids, given in (["0", "1"], None), (["0", "2"], dtype):
        batch, _ = store.read_batch(ids, pad_value=pad_value, dtype=given)
        np.testing.assert_equal(float(batch[1, 1]), float(expected))


@pytest.mark.parametrize(
    ("dtype", "pad_value"),
    [(E4M3, -np.inf), (E4M3, 1000), (E8M0, -1), (BFLOAT16, None), (BFLOAT16, 1j), (BFLOAT16, [1]),
     ("uint8", -1), ("int64", 0.5)],
    ids=str,
)  # fmt: skip
def test_a_pad_value_that_the_dtype_lacks_is_refused(store_of, dtype, pad_value):
    with pytest.raises(featstore.UsageError, match="is not a value of the batch's dtype"):
        store_of(np.ones(2, "f4")).read_batch(["0"], pad_value=pad_value, dtype=dtype)


def test_an_empty_batch_has_the_dtype(store_of):
    store = store_of(astype(fbank(50, 8), BFLOAT16))
    assert store.read_batch([])[0].dtype == BFLOAT16
    assert store.read_batch([], dtype=E4M3)[0].dtype == E4M3
    damage(store, "0")
    for dtype, expected in (None, BFLOAT16), ("int8", np.int8):
        (batch,) = store.batches([[0]], on_error="skip", dtype=dtype)
        assert_bits(batch.features, np.empty((0, 50, 8), expected))


def test_damage_is_found_under_a_cast(store_of):
    store = store_of(fbank(50, 8), fbank(40, 8), codec="grid")
    damage(store, "0")
    for dtype in BFLOAT16, E4M3:
        with pytest.raises(featstore.CorruptError, match="array '0'"):
            store.read("0", dtype=dtype)
        (batch,) = store.batches([[0, 1]], on_error="skip", dtype=dtype)
        assert_bits(batch.features, astype(on_grid(fbank(40, 8))[None], dtype))


def test_out_must_have_the_dtype_that_is_asked_for(store_of):
    store = store_of(np.ones(2, "f4"))
    unaligned = np.ndarray((1, 3), BFLOAT16, bytearray(7), 1)
    store.read_batch(store, out=unaligned, pad_value=5, dtype="bfloat16")
    assert unaligned.tolist() == [[1, 1, 5]]
    with pytest.raises(featstore.UsageError, match="give dtype='bfloat16'"):
        store.read_batch(store, out=unaligned)
    for ids in ["0"], []:
        with pytest.raises(featstore.UsageError, match="the batch needs float16"):
            store.read_batch(ids, out=unaligned, dtype="float16")


@pytest.mark.parametrize("dtype", ["bf16", "", str, object, ">f4", "M8[s]", 3, {"a": "f4"}, "f4,,"])
def test_what_is_no_dtype_is_refused_at_once(store_of, dtype):
    store = store_of(np.ones(2))
    for read in (lambda: store.read("0", dtype=dtype), lambda: store.batches([[0]], dtype=dtype)):
        with pytest.raises(featstore.UnsupportedError, match="dtype (is a bool|takes no dict)"):
            read()


def test_another_of_ml_dtypes_is_refused_with_the_list(writer):
    with pytest.raises(featstore.UnsupportedError, match="float8_e3m4, and of ml_dtypes only bfl"):
        writer.write("a", np.ones(2, ml_dtypes.float8_e3m4))


def test_a_name_is_enough_and_loads_only_what_it_needs(store_of, path):
    store_of(np.ones(2, "f4"))
    code = """import sys, featstore
with featstore.Writer(sys.argv[1], mode="a") as writer:
    writer.write("1", [1, 2])
store = featstore.open(sys.argv[1])
store.read_batch(store, dtype="float16")
assert not {"ml_dtypes", "torch"} & set(sys.modules)
assert store.read("0", dtype="bfloat16").dtype.name == "bfloat16" and "torch" not in sys.modules
"""
    result = run_python(code, path)
    assert result.returncode == 0, result.stderr
