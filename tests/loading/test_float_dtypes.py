"""A store of float64 values holds rounded float32 arrays beside exact ones."""

import numpy as np
import pytest

import featstore
import featstore.torch
from samples import fbank, write_archive


def store_of(path, count, odd, as_samples=False):
    """Log-mel arrays, but for those that `odd` has by their number."""
    arrays = {str(n): odd.get(n, fbank(12, 8, n).astype("f8")) for n in range(count)}
    if as_samples:
        samples = {id: {"x": array, "n": 1} for id, array in arrays.items()}
        write_archive(path, samples, fields={"x": {"codec": "auto"}})
    else:
        write_archive(path, arrays)
    return featstore.open(path)


def epochs(store):
    """What each kind of loader gives, as lists of NumPy arrays."""
    sampler = featstore.BatchSampler(store.lengths, batch_size=1, shuffle=False)
    for batches in (store.batches(sampler), featstore.torch.loader(store, sampler, num_workers=1)):
        yield [np.asarray(one["x"] if store.fields else one.features)[0].copy() for one in batches]
    yield [one["x"] if store.fields else one for one in store.frame_batches(50, buffer_bytes=9000)]


def tiny():
    return np.random.default_rng(0).normal(size=(12, 8)) * 1e-9


@pytest.mark.parametrize("as_samples", [False, True])
@pytest.mark.parametrize("exact", [[37], [n for n in range(100) if n != 37]], ids=["one", "most"])
def test_loaders_give_float64_and_every_value(path, as_samples, exact):
    store = store_of(path, 100, dict.fromkeys(exact, tiny()), as_samples)
    stored = list((store.field("x") if as_samples else store).values())
    assert {array.dtype.name for array in stored} == {"float32", "float64"}
    for batches in epochs(store):
        assert {batch.dtype.name for batch in batches} == {"float64"}
        assert np.array_equal(np.sort(np.vstack(batches), None), np.sort(np.vstack(stored), None))


@pytest.mark.parametrize("as_samples", [False, True])
def test_a_rare_exact_array_in_a_large_store_comes_as_float32(path, as_samples):
    odd = tiny()
    odd[3], odd[4, 0] = -1e30, np.nan
    store = store_of(path, 4100, {1: odd}, as_samples)
    for batches in epochs(store):
        assert {batch.dtype.name for batch in batches} == {"float32"}
        assert np.isin(odd[5:].astype("f4"), np.vstack(batches)).all()


@pytest.mark.parametrize(
    "odd",
    [
        1.7e9 + tiny() * 1e9,
        np.r_[tiny(), np.full((1, 8), 1e300)],
        np.c_[43200 + np.arange(12) * 0.001, fbank(12, 7, 0)],
    ],
    ids=["times since 1970", "overflow", "seconds of the day"],
)
def test_a_rare_array_that_float32_would_ruin_is_named(path, odd):
    store = store_of(path, 4100, {1: odd, 3: tiny(), 5: tiny()})
    for batches in (store.batches([[0, 1]]), store.frame_batches(50)):
        with pytest.raises(featstore.UsageError, match="'1' has float64 values that would change"):
            list(batches)
    (batch,) = store.batches([[1]], dtype="float64")
    assert np.array_equal(batch.features[0], odd)


def test_large_values_whose_changes_survive_are_cast(path):
    odd = tiny() * 1e18
    (batch,) = store_of(path, 4100, {1: odd}).batches([[1]])
    assert batch.features.dtype == "f4" and np.array_equal(batch.features[0], odd.astype("f4"))
