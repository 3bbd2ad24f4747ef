"""What release 1 pickled still loads and works. release1/freeze.py says what each file holds."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import fsspec
import lhotse
import numpy as np
import pytest

import featstore
import featstore.lhotse
import featstore.torch
from samples import assert_same, padded

FROZEN = Path(__file__).with_name("release1")
ARRAYS = {f"u{n}": np.arange((n + 3) * 2, dtype="f4").reshape(-1, 2) / 4 + n for n in range(6)}
VIEW = ["u5", "u0", "u2"]
FAILURE = featstore.Failure("u9", "it is missing.")


@pytest.fixture(params=["as frozen", "pickled again"])
def load(request, tmp_path, monkeypatch):
    shutil.copytree(FROZEN / "store", tmp_path / "store")
    monkeypatch.chdir(tmp_path)

    def load(name):
        value = pickle.loads((FROZEN / "pickles" / f"{name}.pickle").read_bytes())
        return value if request.param == "as frozen" else pickle.loads(pickle.dumps(value))

    return load


def key_of(id):
    return featstore.open("store").info(id).key


@pytest.mark.parametrize(
    ("name", "ids"), [("store", list(ARRAYS)), ("view", VIEW), ("archives", ["u4", "u5"])]
)
def test_stores_and_views(load, name, ids):
    store = load(name)
    assert list(store) == ids and store.lengths.tolist() == [len(ARRAYS[id]) for id in ids]
    assert_same(store.read_batch(ids)[0], padded([ARRAYS[id] for id in ids]))
    assert_same(store.select(["u5"]).read("u5", 1, 4), ARRAYS["u5"][1:4])
    assert [batch.ids for batch in store.batches([[1, 0]])] == [[ids[1], ids[0]]]
    assert store.info("u5").attrs == {"n": 5}
    store.close()


def test_a_store_that_has_changed_since_is_refused(load):
    view = load("view")
    Path("store/a.lca").unlink()
    with pytest.raises(featstore.CorruptError, match="has changed"):
        view["u5"]


def test_ids_and_items(load):
    assert load("ids") == list(ARRAYS)
    ids = load("view_ids")
    assert (ids, ids[[2, 0]], ids.index("u0"), "u1" in ids) == (VIEW, ["u2", "u5"], 1, False)
    assert {id: values.tolist() for id, values in load("items")} == {
        id: ARRAYS[id].tolist() for id in VIEW
    }


@pytest.mark.parametrize("name", ["reader", "own_reader", "remote_reader"])
def test_readers(load, name, request):
    memory = fsspec.filesystem("memory")
    memory.pipe("/release1/a.lca", Path("store/a.lca").read_bytes())
    request.addfinalizer(lambda: memory.rm("/release1/a.lca"))
    reader = load(name)
    assert reader.path.endswith("/a.lca")
    assert_same(reader.read(key_of("u2"), 1), ARRAYS["u2"][1:])
    got, _ = reader.read_batch([key_of("u0"), key_of("u1")])
    assert_same(got, padded([ARRAYS["u0"], ARRAYS["u1"]]))


def test_a_handle_cache(load):
    handles = load("handles")
    assert (handles.max_open, handles.reopen_every) == (3, 7)
    assert_same(featstore.open("store", handles=handles)["u3"], ARRAYS["u3"])
    handles.close()


def test_a_sampler_goes_on_from_its_place(load):
    sampler, expected = load("sampler"), load("expected")
    assert sampler.state_dict() == expected["sampler_state"]
    assert list(sampler) == expected["sampler"] and len(expected["sampler"]) == 2
    sampler.set_epoch(3)
    assert sorted(position for batch in sampler for position in batch) == list(range(6))


def test_a_batch_is_what_the_same_call_gives_now(load):
    old, (new,) = load("batch"), featstore.open("store").batches([[4, 1]], crop=3, seed=5)
    assert (old.ids, old.skipped, repr(old)) == (["u4", "u1"], {}, repr(new))
    for name in ("features", "lengths", "starts"):
        assert_same(getattr(old, name), getattr(new, name))


def test_an_array_info(load):
    assert load("info") == featstore.open("store").info("u2")


def test_reports_have_the_fields_that_came_since(load):
    assert load("failure") == FAILURE
    report = load("report")
    assert report == featstore.Report(5, 2, [FAILURE], 8, warnings={"PrecisionWarning": "coarse"})
    converted = load("conversion_report")
    assert converted == featstore.ConversionReport(
        5, source_bytes=99, left_out=[FAILURE], manifests=["cuts.jsonl"]
    )
    report.add(converted)
    assert dataclasses.asdict(report)["left_out"] == [dataclasses.asdict(FAILURE)]
    assert repr(report) == "<Report: 10 written, 2 skipped, 1 failed>"


def test_errors_and_warnings(load):
    errors = load("errors")
    assert len(errors) == 18
    for name, error in errors.items():
        assert (type(error), str(error)) == (getattr(featstore, name), f"a {name}")
    raised = load("raised")
    assert isinstance(raised, featstore.MissingFileError) and "store/none.lca" in str(raised)


def test_a_torch_dataset(load):
    dataset = load("dataset")
    items = [dataset[0], *dataset.__getitems__([1, 2])]
    assert len(dataset) == 3 and [item["id"] for item in items] == VIEW
    for item in items:
        assert_same(item["features"].numpy(), ARRAYS[item["id"]])


def test_a_torch_loader_gives_the_crops_that_release_1_would(load):
    loader = load("loader")
    batches = list(loader)
    assert [(batch.ids, batch.starts.tolist()) for batch in batches] == load("expected")["loader"]
    for batch in batches:
        for id, start, values in zip(batch.ids, batch.starts, batch.features, strict=True):
            assert_same(values.numpy(), ARRAYS[id][start : start + 3])
    loader.sampler.set_epoch(3)
    assert (len(loader), len(list(loader)), loader.skipped) == (3, 3, 0)


def test_lhotses_reader_and_input_strategy(load, lhotse_state):
    assert_same(load("lhotse_reader").read(key_of("u1"), 1, 3), ARRAYS["u1"][1:3])
    strategy, cuts = load("strategy"), []
    assert lhotse.features.io.READER_BACKENDS["lilcom_chunky"] is featstore.lhotse.FeatstoreReader
    for id in ("u0", "u3"):
        frames = len(ARRAYS[id])
        stored = "featstore", "store/a.lca", key_of(id)
        features = lhotse.Features("fbank", frames, 2, 0.01, 16_000, 0, frames / 100, *stored)
        cuts.append(lhotse.MonoCut(id, 0, frames / 100, 0, features=features))
    got, lengths = strategy(lhotse.CutSet.from_cuts(cuts))
    assert lengths.tolist() == [3, 6]
    assert_same(got[0, :3].numpy(), ARRAYS["u0"])
    assert_same(got[1].numpy(), ARRAYS["u3"])
