"""Parquet and Arrow tables as samples, and parquet as a way out."""

import datetime
import os
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import featstore
from samples import assert_same, run_cli


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 700)


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=1500),
    "feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=999),
    "arrow": write_stream,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_row_is_a_sample_in_the_tables_order(kind, rng, server):
    count, vectors = 9000, rng.random((9000, 6), np.float32)
    tensors = rng.integers(0, 9, (count, 2, 3), np.int16)
    table = pa.table(
        {
            "listed": list(vectors),
            "fixed": pa.FixedSizeListArray.from_arrays(vectors.astype("f2").ravel(), 6),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "label": np.arange(count),
            "name": pa.array([f"n{n % 7}" for n in range(count)]).dictionary_encode(),
            "blob": [b"\0" * (n % 3) for n in range(count)],
            "day": [datetime.date(2020, 1, 2)] * count,
            "meta": [{"score": 0.5, "tags": ["é"]}] * count,
        }
    )
    WRITERS[kind](table, f"t.{kind}")
    for dest, source in (
        ("local", f"t.{kind}"),
        ("remote", f"{server.url}/t.{kind}"),
    ):
        report = featstore.convert(source, dest, jobs=2)
        assert (report.packed, report.failed) == (count, [])
        batch = featstore.open(dest).take(range(count))
        assert batch["ids"] == [f"t/{n}" for n in range(count)]
        assert_same(batch["listed"], vectors)
        assert_same(batch["fixed"], vectors.astype("f2"))
        assert_same(batch["tensor"], tensors)
        assert_same(batch["label"], np.arange(count))
        assert [batch[name] for name in ("name", "blob")] == [
            table[n].to_pylist() for n in ("name", "blob")
        ]
        assert [batch[n][5] for n in ("day", "meta.score", "meta.tags")] == [
            "2020-01-02",
            0.5,
            '["é"]',
        ]


def test_nulls_are_reported_and_never_pass_for_values():
    rows = [
        {"key": f"k{n}", "v": [n, 1.0], "label": n, "text": "t", "score": 1.0} for n in range(40)
    ]
    rows[1]["v"], rows[2]["v"], rows[3]["label"], rows[4]["key"] = None, [1, None], None, None
    rows[5]["text"] = rows[6]["score"] = None
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")
    report = featstore.convert("t.parquet", "store", id_column="key")
    assert sorted(f.id for f in report.failed) == ["k1", "k2", "k3", "t.parquet, row 4"]
    assert [f.id for f in report.left_out] == [
        f"t.parquet: column '{n}'" for n in ("text", "score")
    ]
    store = featstore.open("store")
    assert (
        store["k5"]["text"] == "" and np.isnan(store["k6"]["score"]) and store["k7"]["label"] == 7
    )
    assert [store.info(f"k{n}").attrs for n in (5, 7)] == [{"nulls": ["text"]}, {}]
    assert run_cli("convert", "t.parquet", "-o", "few", "--columns", "text, label").exit_code == 1
    assert featstore.open("few").fields == ("text", "label") and len(featstore.open("few")) == 39


def test_lists_of_any_length_go_out_and_come_back(rng):
    samples = {
        f"s{n}": {
            "mel": rng.random((n, 3), np.float32),
            "tokens": np.arange(n),
            "text": "é" * n,
            "n": n,
        }
        for n in range(1, 30)
    }
    featstore.extract(samples, dict, "store", 0)
    assert not featstore.export("store", "t.parquet", to="parquet").failed
    assert pq.read_table("t.parquet").to_pylist()[1]["mel"] == samples["s2"]["mel"].tolist()
    report = featstore.convert(
        "t.parquet", "back", id_column="id", fields={"mel": {"relative_error": 0.02}}
    )
    assert 0.01 < report.largest_relative_error <= 0.02 and report.worst_id in samples
    featstore.convert("t.parquet", "exact", id_column="id")
    np.testing.assert_equal(dict(featstore.open("exact")), samples)


def test_parquet_out_fails_an_array_of_another_type_alone():
    featstore.extract(
        {"a": np.ones((2, 2)), "b": np.ones(2), "c": np.ones((0, 2))},
        np.array,
        "store",
        0,
        codec="lossless",
    )
    assert [f.id for f in featstore.export("store", "t.parquet", to="parquet").failed] == ["b"]
    assert pq.read_table("t.parquet").to_pydict() == {"id": ["a", "c"], "array": [[[1, 1]] * 2, []]}


def test_clip_retrievals_folder_gives_both_embeddings_and_the_metadata(rng):
    vectors = rng.random((2, 2, 30, 8)).astype("f2")
    for folder in ("img_emb", "text_emb", "metadata"):
        os.makedirs(f"clip/{folder}")
    for shard in range(2):
        np.save(f"clip/img_emb/img_emb_{shard}.npy", vectors[0, shard])
        np.save(f"clip/text_emb/text_emb_{shard}.npy", vectors[1, shard])
        table = pa.table({"key": [f"{shard}-{n}" for n in range(30)], "caption": ["a cat"] * 30})
        pq.write_table(table, f"clip/metadata/metadata_{shard}.parquet")
    assert featstore.convert("clip", "store").packed == 60
    batch = featstore.open("store").take(range(60))
    assert_same(np.stack([batch["img_emb"], batch["text_emb"]]), vectors.reshape(2, 60, 8))
    assert batch["key"][31] == "1-1" and batch["caption"][0] == "a cat"
    featstore.convert("clip", "keyed", id_column="key")
    assert_same(featstore.open("keyed")["1-1"]["text_emb"], vectors[1, 1, 1])
    featstore.convert("clip", "plain", id_column="key", datasets="img_emb*", attr_columns="caption")
    assert_same(featstore.open("plain")["1-1"], vectors[0, 1, 1])


@pytest.mark.parametrize("kind", ["uuid", "binary"])
def test_uuid_and_binary_ids(kind):
    if kind == "uuid":
        pytest.importorskip("pyarrow", "18")
    ids = [uuid.UUID(int=2**127 + n) for n in range(3)]
    column = pa.array([id.bytes for id in ids], pa.uuid() if kind == "uuid" else pa.binary())
    os.mkdir("in")
    pq.write_table(pa.table({"key": column}), "in/meta_0.parquet")
    np.save("in/emb_0.npy", np.eye(3))
    featstore.convert("in", "store", id_column="key")
    assert list(featstore.open("store").ids) == [str(i) if kind == "uuid" else i.hex for i in ids]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_table_that_was_cut_short_fails(kind):
    WRITERS[kind](pa.table({"v": [[1.0, 2.0]] * 5000}), "t")
    os.truncate("t", os.path.getsize("t") - 300)
    assert "damaged" in featstore.convert("t", "store").failed[0].cause


def test_two_columns_that_give_one_field_are_named():
    pq.write_table(pa.table({"a": [{"b": 1}], "a.b": [3], "v": [[1.0]]}), "t.parquet")
    result = run_cli("convert", "t.parquet", "-o", "store")
    assert result.exit_code and "two of its columns give the field 'a.b'" in result.stderr
    assert not featstore.convert("t.parquet", "store", columns=["a", "v"]).failed


def test_a_dry_run_names_the_rows_that_will_fail(tmp_path):
    source = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": [[1.0, 2.0]] * 3, "n": [1, None, 3]}), source)
    planned = featstore.convert(source, None, 0, dry_run=True)
    done = featstore.convert(source, tmp_path / "all", 0)
    assert planned.failed == done.failed and [failure.id for failure in done.failed] == ["a/1"]
    assert featstore.convert(source, tmp_path / "some", 0, exclude=["a/1"]).failed == []
