"""`featstore.concat` must read as one store of the same items would."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import featstore
from featstore import CorruptError, DuplicateIdError, FeatstoreWarning, UsageError
from featstore.store import scan
from samples import damage

ORDER = [7, 25, 3, 18, 29, 11, 0, 20]


def sample(n):
    frames = 4 if 10 <= n < 20 else 1 + n % 7
    return {"x": np.full((frames, 3), n, np.float32), "label": n, "text": f"t{n}"}


def write(folder, numbers, change=lambda value: value, **options):
    with featstore.Writer(folder / "a", **options) as writer:
        if numbers[0] == 10:
            writer.write_many([f"id{n}" for n in numbers], [change(sample(n)) for n in numbers])
        else:
            for n in numbers:
                writer.write(f"id{n}", change(sample(n)), attrs={"n": n})
    return featstore.open(folder)


@pytest.fixture
def pair(tmp_path):
    """Records, rows, and a join that has other slots and unused ids; and the same as one store."""
    records, rows = write(tmp_path / "c", range(10)), write(tmp_path / "b", range(10, 20))
    wide = write(tmp_path / "a", range(5, 30), lambda value: value | {"aaa": 1})
    labels = write(tmp_path / "d", range(20, 30), lambda value: {"label": value["label"]})
    joined = featstore.join(labels, {name: wide.field(name) for name in ("text", "x")})
    return featstore.concat([records, rows, joined]), write(tmp_path / "whole", range(30))


def views(pair):
    yield pair
    yield pickle.loads(pickle.dumps(pair))
    yield [store.select(ORDER) for store in pair]
    chain, whole = pair
    yield featstore.concat([chain.select(ORDER[:5]), chain.select(ORDER[5:])]), whole.select(ORDER)


def test_it_reads_as_one_store_does(pair):
    for got, expected in views(pair):
        assert got.ids == expected.ids and got.fields == expected.fields and "id30" not in got
        assert_equal((got.lengths, got.shapes), (expected.lengths, expected.shapes))
        assert_equal(list(got.items()), list(expected.items()))
        assert_equal(got["id25"], sample(25))
        assert_equal(got.sequence()[1], expected.sequence()[1])
        assert_equal(got.column("label"), expected.column("label"))
        assert got.info("id25").attrs == {"n": 25}
        assert got.info("id25").fields["x"].shape == got.field("x").info("id25").shape == (5, 3)
        assert_array_equal(got.field("x").read("id25", 1, 3), sample(25)["x"][1:3])


def test_it_gives_the_same_arrow_table_as_one_store(pair):
    pytest.importorskip("pyarrow")  # `tools/arm-python` does not install it.
    for got, expected in views(pair):
        assert got.to_arrow().read_all() == expected.to_arrow().read_all()


@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "left", "masks": True}, {"padding": "none"}, {"crop": 2}, {"dtype": "int8"}],
)
def test_batches_mix_the_stores(pair, options):
    for stores in views(pair):
        assert_equal(*(list(store.batches(batch_size=7, seed=1, **options)) for store in stores))


def test_frames_mix_the_stores(pair):
    batches = list(pair[0].frame_batches(16))
    assert all((batch["x"][:, 0] == batch["label"]).all() for batch in batches)
    labels = np.concatenate([batch["label"] for batch in batches])
    assert_array_equal(np.bincount(labels), pair[1].lengths)


def test_commands_take_it(pair, tmp_path):
    for number, (got, expected) in enumerate(views(pair)):
        assert not featstore.convert(got, tmp_path / f"copy{number}").failed
        assert_equal(dict(featstore.open(tmp_path / f"copy{number}")), dict(expected))
        assert_array_equal(featstore.stats(got, "x").mean, featstore.stats(expected, "x").mean)
    featstore.export(pair[0].field("x"), tmp_path / "npy", "npy")
    assert_array_equal(np.load(tmp_path / "npy/id25.npy"), sample(25)["x"])
    with pytest.raises(UsageError):
        featstore.convert(pair[0], tmp_path / "b" / "inside")


def test_stats_scans_each_store_of_a_shuffled_concat_once(pair, monkeypatch):
    scanned, scan_view = [], scan._scan_view
    monkeypatch.setattr(scan, "_scan_view", lambda *args: scanned.append(args) or scan_view(*args))
    got = featstore.stats(pair[0].field("x").select(ORDER))
    assert len(scanned) == 3
    assert_array_equal(got.mean, featstore.stats(pair[1].select(ORDER), "x").mean)


def test_a_damaged_item_is_named_or_skipped(pair):
    info = pair[0].info("id25").fields["x"]
    with open(info.path, "r+b") as file:
        file.seek(int(info.key.split(",")[0]) + 2)
        file.write(b"damage")
    with pytest.raises(CorruptError, match="'id25', field 'x'"):
        pair[0].take(ORDER)
    assert_equal(pair[0].take(ORDER, on_error="skip"), pair[1].take(ORDER[:1] + ORDER[2:]))
    assert pair[0].field("x").take([25], on_error="skip").features.shape == (0, 5, 3)


@pytest.mark.parametrize("padding", ["right", "none"])
@pytest.mark.parametrize("first_dtype", [np.float64, np.int64])  # The kernel cannot cast int64.
def test_damage_in_several_stores_of_one_batch_is_skipped(tmp_path, padding, first_dtype):
    dtypes = {"a": first_dtype, "b": np.float64}
    for name, dtype in dtypes.items():
        with featstore.Writer(tmp_path / name / "x", codec="lossless") as writer:
            for n in range(2):
                writer.write(f"{name}{n}", np.full((40, 3), n, dtype))
        damage(featstore.open(tmp_path / name), f"{name}0")
    chain = featstore.concat([featstore.open(tmp_path / name) for name in dtypes])
    batch = chain.take(range(4), on_error="skip", padding=padding)
    assert (batch.ids, list(batch.skipped)) == (["a1", "b1"], ["a0", "b0"])
    assert (batch.features == 1).all()


def test_reads_follow_a_compacted_store(pair, tmp_path):
    whole = pair[1]
    chain = featstore.concat([featstore.open(tmp_path / "c"), whole.select(slice(10, None))])
    featstore.remove(tmp_path / "c", ["id1"])
    featstore.compact(tmp_path / "c")
    chain.close()
    with pytest.warns(FeatstoreWarning, match="replaced"):
        assert_equal(chain.take(ORDER), whole.take(ORDER))


def test_stores_that_do_not_fit_are_refused(pair, tmp_path):
    chain, whole = pair
    with pytest.raises(DuplicateIdError, match="'id4' is in both"):
        featstore.concat([whole.select([4]), chain])
    with pytest.raises(UsageError, match="has the field 'aaa'"):
        featstore.concat([whole.select([0]), featstore.open(tmp_path / "a")])
    for wrong in ([], whole, [whole, "path"], [whole.field("x"), whole.field("text").select([])]):
        with pytest.raises(UsageError):
            featstore.concat(wrong)


def test_a_store_to_which_nothing_was_written_adds_nothing(pair, tmp_path):
    featstore.Writer(tmp_path / "empty/a").close()
    empty, whole = featstore.open(tmp_path / "empty"), pair[1]
    for stores in ([empty, whole], [whole, empty]):
        assert_equal(featstore.concat(stores).take(ORDER), whole.take(ORDER))


def test_stores_of_different_models_give_a_warning(tmp_path):
    stores = [write(tmp_path / m, [n], store_attrs={"model": m}) for n, m in enumerate("ab")]
    with pytest.warns(FeatstoreWarning, match="model is 'a'"):
        featstore.concat(stores)
