"""`export` takes a view: a selection, one field or a join, of records or of packed rows."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load, load_file

import featstore
from featstore.commands.export import safetensors
from samples import flip

COLUMNS = {
    "x": np.arange(60, dtype="f4").reshape(5, 4, 3) / 7,
    "odd": np.arange(15, dtype="i1").reshape(5, 3),
    "label": np.arange(5) * 10,
    "text": ["", "é", "two", "three", "four"],
}


@pytest.fixture(params=["records", "rows"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with featstore.Writer("store/a") as writer:
        if request.param == "rows":
            writer.write_many(list("abcde"), COLUMNS)
        else:
            for n, id in enumerate("abcde"):
                writer.write(id, {name: column[n] for name, column in COLUMNS.items()})
    return featstore.open("store")


def test_a_selection_keeps_its_order(store):
    report = featstore.export(store.select([3, 1]), "out", "parquet", fields=["text", "x"])
    assert (report.written, report.left_out_fields) == (2, ["odd", "label"])
    assert pyarrow.parquet.read_table("out").to_pydict() == {
        "id": ["d", "b"],
        "text": ["three", "é"],
        "x": COLUMNS["x"][[3, 1]].tolist(),
    }


@pytest.mark.parametrize("name", COLUMNS)
def test_a_field_becomes_plain_arrays(store, name):
    view = store.field(name).select(slice(1, None))
    for to in ("hdf5", "npy", "safetensors", "parquet"):
        assert featstore.export(view, to, to).written == 4
    wanted = COLUMNS[name][1]
    with h5py.File("hdf5") as file:
        assert_array_equal(file["b"].asstr()[()] if name == "text" else file["b"], wanted)
    assert_array_equal(np.load("npy/b.npy"), wanted)
    assert_array_equal(pyarrow.parquet.read_table("parquet")["array"][0].as_py(), wanted)
    as_tensor = list(wanted.encode()) if name == "text" else wanted
    assert_array_equal(load_file("safetensors")["b"], as_tensor)


def test_a_join_has_the_fields_of_both(store):
    with featstore.Writer("other/a") as writer:
        for id in "eca":
            writer.write(id, np.full(2, ord(id)))
    joined = featstore.join({"code": featstore.open("other")}, store, how="inner")
    assert featstore.export(joined, "out", "safetensors").written == 3
    tensors = load_file("out")
    assert len(tensors) == 15 and tensors["c/code"].tolist() == [ord("c")] * 2
    assert_array_equal(tensors["c/x"], COLUMNS["x"][2])


def test_a_concatenation_is_exported_and_measured_in_its_order(store):
    with featstore.Writer("other/a") as writer:
        writer.write("z", {name: column[0] for name, column in COLUMNS.items()})
    both = featstore.concat([store.select([4, 1]), featstore.open("other")])
    for to in ("parquet", "safetensors", "hdf5"):
        assert featstore.export(both, to, to).written == 3
    table = pyarrow.parquet.read_table("parquet").to_pydict()
    assert (table["id"], table["label"]) == (["e", "b", "z"], [40, 10, 0])
    assert_array_equal(load_file("safetensors")["z/x"], COLUMNS["x"][0])
    assert featstore.stats(both, "label").mean == pytest.approx(50 / 3)


def test_an_empty_view_gives_an_empty_file(store):
    for to in ("safetensors", "parquet"):
        assert featstore.export(store.select([]), to, to).written == 0
    assert load_file("safetensors") == {} and not pyarrow.parquet.read_table("parquet")


def test_a_damaged_item_leaves_no_gap_among_tensors_of_several_sizes(tmp_path):
    values = {
        id: {"big": np.full((300_000, 2), n, "i2"), "small": np.full(3, n, "u1"), "n": n}
        for n, id in enumerate("abc")
    }
    with featstore.Writer(tmp_path / "a") as writer:
        keys = [writer.write(id, sample) for id, sample in values.items()]
    flip(tmp_path / "a.lca", int(keys[0]["small"].split(",")[0]) + 1)
    report = featstore.export(featstore.open(tmp_path), tmp_path / "out", "safetensors")
    assert [failure.id for failure in report.failed] == ["a"]
    tensors = load_file(tmp_path / "out")
    assert len(tensors) == 6
    for name, tensor in tensors.items():
        assert_array_equal(tensor, values[name[0]][name[2:]], strict=True)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_large_tensors_at_odd_offsets_reach_a_real_disk(rng, time_axis):
    """Only there do they go past the page cache, and `tmp_path` may be in memory."""
    arrays = {
        str(n): rng.integers(0, 3, (2, size), "u1")
        for n, size in enumerate([2**20, 7, 4_500_001, 600_003, 1])
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with featstore.Writer(Path(folder, "a")) as writer:
            for id, array in arrays.items():
                writer.write(id, array, time_axis=time_axis)
        featstore.export(folder, Path(folder, "out"), "safetensors")
        tensors = load(Path(folder, "out").read_bytes())
    assert tensors.keys() == arrays.keys()
    assert all(np.array_equal(tensors[id], array) for id, array in arrays.items())


def test_a_view_of_an_archive_that_was_written_again_gives_no_new_values(store):
    with featstore.Writer("store/a", mode="w") as writer:
        writer.write("a", {name: column[4] for name, column in COLUMNS.items()})
    store.close()
    report = featstore.export(store, "out", "npy")
    assert report.written == 0 and len(report.failed) == 5


def test_every_tensor_of_a_table_has_its_own_values(store):
    assert featstore.export(store, "out", "safetensors").text_as_bytes == 5
    tensors = load_file("out")
    assert len(tensors) == 20
    for name, column in COLUMNS.items():
        for id, value in zip("abcde", column, strict=True):
            wanted = np.frombuffer(value.encode(), "u1") if name == "text" else value
            assert_array_equal(tensors[f"{id}/{name}"], np.asarray(wanted), strict=True)


def test_too_many_tensors_are_refused_before_any_is_looked_at(store, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_HEADER_BYTES", 900)
    monkeypatch.delattr(safetensors, "layouts_of")
    with pytest.raises(featstore.UsageError, match="about a million tensors"):
        featstore.export(store, "out", "safetensors")


def test_a_path_with_a_write_method_is_no_stream(store, tmpdir):
    featstore.export(store, tmpdir / "out.h5", "hdf5")
    with h5py.File(tmpdir / "out.h5") as file:
        assert sorted(file) == sorted(store)


def test_tensors_that_would_share_a_name_are_refused(tmp_path):
    with featstore.Writer(tmp_path / "a") as writer:
        for id in ("a", "a/b"):
            writer.write(id, {"c": 1, "b/c": 2})
    with pytest.raises(featstore.UsageError, match="two tensors would be named 'a/b/c'"):
        featstore.export(tmp_path / "a.lca", tmp_path / "out", "safetensors")
    assert not (tmp_path / "out").exists()
