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


def with_nan():
    array = fbank(12, 8, 0).astype("f8")
    array[4, 0] = np.nan
    return array


RARE = {
    "tiny": tiny(),
    "large": tiny() * 1e18,
    "nan": with_nan(),
    "silence": np.full((12, 8), -np.inf),
    "times since 1970": 1.7e9 + tiny() * 1e9,
    "overflow": np.r_[tiny(), np.full((1, 8), 1e300)],
    "seconds of the day": np.c_[43200 + np.arange(12) * 0.001, fbank(12, 7, 0)],
}


@pytest.fixture(scope="module", params=[False, True], ids=["arrays", "samples"])
def large(request, tmp_path_factory):
    odd = dict(enumerate(RARE.values(), 5000))
    return store_of(tmp_path_factory.mktemp("large") / "a.lca", 5000 + len(odd), odd, request.param)


@pytest.mark.parametrize("name", RARE)
def test_one_exact_array_in_a_large_store_makes_every_batch_float64(large, name):
    store = large.select([0, 5000 + list(RARE).index(name), *range(1, 5000)])
    arrays = store.field("x") if store.fields else store
    first, second = arrays.batches([[0], [1]])
    assert first.features.dtype == second.features.dtype == "f8"
    assert np.array_equal(second.features[0], RARE[name], equal_nan=True)
    frames = np.vstack([one["x"] if store.fields else one for one in store.frame_batches(9999)])
    assert frames.dtype == "f8" and np.isin(RARE[name][5:], frames).all()
    assert arrays.to_arrow().schema.types[1].value_type.value_type == "double"


def test_a_large_store_of_rounded_arrays_gives_float32(large):
    arrays = (large.field("x") if large.fields else large).select(slice(5000))
    assert {batch.features.dtype.name for batch in arrays.batches(batch_size=500)} == {"float32"}
    assert {batch.dtype.name for batch in arrays.frame_batches(9999)} == {"float32"}


def test_an_exact_array_that_the_survey_misses_is_never_narrowed(large, monkeypatch):
    monkeypatch.setattr("featstore.store.survey._outliers", lambda *_: np.arange(1))
    store = large.select([0, 5000, *range(1, 5000)])
    arrays = store.field("x") if store.fields else store
    (batch,) = arrays.batches([[0, 1]])
    assert batch.features.dtype == "f8" and np.array_equal(batch.features[1], tiny())
    with pytest.raises(featstore.UsageError, match="'5000'.* float64 values that would change"):
        list(arrays.frame_batches(9999))
