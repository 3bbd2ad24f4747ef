"""`featstore.stats` gives what NumPy gives in float64, for every kind of store and view."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import featstore
from featstore import groups
from samples import flip, run_cli


def store_of(path, values, **settings):
    with featstore.Writer(path / "a", codec="lossless") as writer:
        for number, value in enumerate(values):
            writer.write(str(number), value, **settings)
    return featstore.open(path)


def assert_describes(found, frames):
    frames = np.asarray(frames).astype(np.longdouble)
    assert found.frames == len(frames) and found.mean.shape == frames.shape[1:]
    assert found.mean.dtype == found.variance.dtype == found.std.dtype == np.float64
    assert_allclose(found.mean, frames.mean(0).astype(float), rtol=1e-12, atol=1e-12)
    assert_allclose(found.variance, frames.var(0).astype(float), rtol=1e-7)
    assert_allclose(found.std, frames.std(0).astype(float), rtol=1e-7)


@pytest.mark.parametrize("shape", [(), (3,), (2, 389)])
@pytest.mark.parametrize(
    "dtype",
    [
        *["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"],
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
    ],
)
def test_every_real_dtype_is_measured(tmp_path, rng, dtype, shape):
    arrays = [rng.uniform(0, 100, (n, *shape)).round().astype(dtype) for n in (1, 0, 6, 259)]
    found = featstore.stats(store_of(tmp_path, arrays))
    assert_describes(found, np.concatenate(arrays))
    assert (found.arrays, found.left_out, found.groups) == (4, 0, {})


@pytest.mark.parametrize(
    ("dtype", "offset"), [("f8", 1e9), ("f4", 1e6), ("i4", 2**30), ("i8", 2**31)]
)
def test_a_large_offset_costs_no_accuracy(tmp_path, rng, dtype, offset):
    arrays = [(rng.normal(0, 5, (700, 5)) + offset).astype(dtype) for _ in range(3)]
    assert_describes(featstore.stats(store_of(tmp_path, arrays)), np.concatenate(arrays))


def test_a_constant_has_no_variance_and_an_outlier_does_not_hide_the_rest(tmp_path, rng):
    array = np.stack([np.full(999, 0.1), rng.normal(size=999)], axis=1)
    array[0, 1] = 1e7
    found = featstore.stats(store_of(tmp_path, [array]))
    assert (found.mean[0], found.variance[0]) == (0.1, 0)
    assert_allclose(found.variance[1], array[:, 1].var(), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16])
def test_frames_with_nan_or_inf_are_left_out(tmp_path, rng, dtype):
    array = rng.normal(size=(900, 7)).astype(dtype)
    array[0, 0], array[3, 6], array[899, 2], array[256:512, 1] = np.nan, np.inf, -np.inf, np.nan
    found = featstore.stats(store_of(tmp_path, [array]))
    assert_describes(found, array[np.isfinite(array).all(axis=1)])
    assert found.left_out == 259


@pytest.mark.parametrize("skip", [1, 25])
def test_skip_follows_the_time_axis_across_pieces(tmp_path, rng, monkeypatch, skip):
    monkeypatch.setattr(groups, "PIECE_BYTES", 2**9)
    array = rng.normal(size=(6, 90))
    store = store_of(tmp_path, [array], time_axis=1, chunk_frames=10)
    assert_describes(featstore.stats(store, skip=skip), array.T[skip:])
    printed = json.loads(run_cli("stats", tmp_path, "--skip", skip, "--json").stdout)
    assert_allclose(printed["mean"], array[:, skip:].mean(axis=1))


@pytest.mark.parametrize("is_packed", [False, True])
def test_views_fields_joins_and_groups(tmp_path, rng, is_packed):
    x, label = rng.normal(size=(12, 5, 3)), np.arange(12) % 3
    columns = {"x": x, "label": label, "name": [f"n{n % 2}" for n in range(12)]}
    with featstore.Writer(tmp_path / "a") as writer:
        if is_packed:
            writer.write_many(range(12), columns)
        else:
            for n in range(12):
                writer.write(str(n), {name: column[n] for name, column in columns.items()})
    store = featstore.open(tmp_path)
    assert_describes(featstore.stats(tmp_path), x.reshape(-1, 3))
    assert_describes(featstore.stats(store, "label", skip=1), label)
    assert_describes(featstore.stats(store.field("x"), vectors=True), x)
    assert_describes(featstore.stats(store.select(["7", "2"]), skip=2), [*x[7, 2:], *x[2, 2:]])
    joined = featstore.join({"y": store.field("x"), "who": store.field("name")})
    assert_describes(featstore.stats(joined, by="who").groups["n1"], x[1::2].reshape(-1, 3))
    found = featstore.stats(store, by="label", skip=1)
    assert_describes(found, x[:, 1:].reshape(-1, 3))
    assert list(found.groups) == [0, 1, 2] and found.groups[2].arrays == 4
    assert_describes(found.groups[2], x[2::3, 1:].reshape(-1, 3))
    with pytest.raises(featstore.UsageError, match="text or bytes only"):
        featstore.stats(store.field("name"))


def test_a_table_is_measured_by_column_in_each_group_too(tmp_path, rng):
    x = rng.normal(size=(40, 6))
    with featstore.Writer(tmp_path / "a") as writer:
        writer.write_many(range(40), {"x": x, "label": np.arange(40) % 2})
    assert_describes(featstore.stats(tmp_path, by="label").groups[1], x[1::2])


def test_misfits_are_a_warning_and_damage_is_an_error(tmp_path, rng):
    store = store_of(tmp_path, [rng.normal(size=(9, width)) for width in (4, 4, 5)])
    with pytest.warns(featstore.FeatstoreWarning, match=r"left out 1 array.*'2'"):
        assert featstore.stats(store).arrays_left_out == 1
    with pytest.raises(featstore.UsageError, match="skip must be at least 0"):
        featstore.stats(store, skip=-1)
    with pytest.raises(featstore.FeatstoreError, match="no frames"):
        featstore.stats(store, skip=9)
    flip(tmp_path / "a.lca", int(store.info("1").key.split(",")[0]) + 20)
    with pytest.raises(featstore.FeatstoreError, match="1 arrays failed"):
        featstore.stats(featstore.open(tmp_path))


@pytest.mark.parametrize(
    "arguments", [{"field": "y"}, {"by": "x"}, {"skip": 1, "vectors": True}, {"skip": 9}]
)
def test_the_functions_errors_name_no_flag_or_command(tmp_path, arguments):
    with pytest.raises(featstore.FeatstoreError) as caught:
        featstore.stats(store_of(tmp_path, [{"x": np.ones((3, 2)), "n": 1}]), **arguments)
    assert " --" not in str(caught.value) and "featstore ls" not in str(caught.value)
