"""Tables convert to what their own tools read: by folder, by type and by checksum."""

import gzip
import json
import os
import shutil
import struct
import warnings
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featstore
from samples import assert_same


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(table, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".parquet"):
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 5000)


def converted(source, **options):
    assert featstore.convert(source, "store", **options).failed == []
    return list(featstore.open("store").values())


def only_failure(source, **options):
    (failure,) = featstore.convert(source, "refused", **options).failed
    return failure.cause


def numbered(*numbers):
    return pa.table({"v": [[float(n)] for n in numbers], "n": numbers})


# Folders


def save_to_disk(folder, *numbers):
    write(numbered(*numbers), f"{folder}/data-0.arrow")
    Path(folder, "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')
    Path(folder, "dataset_info.json").write_text("{}")


@pytest.mark.parametrize("folder", ["in", "in/deeper"])
def test_state_json_decides_what_a_folder_holds(folder):
    save_to_disk(folder, 1, 2)
    for extra in ("cache-01.arrow", "data-1.arrow", "old/x.parquet"):
        write(numbered(9), f"{folder}/{extra}")
    report = featstore.convert("in", "store")
    assert not report.failed and f"{folder}/data-1.arrow" in [one.id for one in report.left_out]
    assert [sample["n"] for sample in featstore.open("store").values()] == [1, 2]


def test_a_dataset_dict_holds_only_its_splits():
    for number, split in enumerate(["test", "train", "stale"]):
        save_to_disk(f"in/{split}", number)
    write(numbered(9), "in/train/cache-01.arrow")
    Path("in/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    converted("in")
    assert list(featstore.open("store").ids) == ["test/data-0/0", "train/data-0/0"]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ('{"_data_files": [{"filename": "data-0.arrow"}, {"filename": "lost.arrow"}]}', "lost"),
        ('{"_data_files": [{"filename": "../outside.arrow"}]}', "no name in its folder"),
        ('{"_data_files": [], "_indices_data_files": [1]}', "flatten_indices"),
        ('{"_data_files": 3}', "does not list"),
        ('{"_data_fi', "not valid JSON"),
    ],
)
def test_a_state_json_that_cannot_be_followed_fails(state, cause):
    save_to_disk("in", 1)
    write(numbered(9), "outside.arrow")
    Path("in/state.json").write_text(state)
    assert cause in only_failure("in")


def test_another_programs_state_json_decides_nothing():
    write(numbered(1), "in/a.arrow")
    Path("in/state.json").write_text('{"step": 3}')
    assert len(converted("in")) == 1


@pytest.mark.parametrize("source", ["in", "in/label=*", "in/*/*/*.parquet"])
def test_partitions_become_fields(source):
    table = numbered(0, 1, 2).append_column("label", [[5, -1, 5]])
    table = table.append_column("lang", [["a/b é", "7", None]])
    pq.write_to_dataset(table, "in", partition_cols=["label", "lang"])
    converted(source, id_column="n")
    store = featstore.open("store")
    batch = store.take([list(store.ids).index(id) for id in "012"])
    assert_same(batch["label"], np.array([5, -1, 5], np.int32))
    assert batch["lang"] == ["a/b é", "7", ""]
    assert featstore.open("store").info("2").attrs == {"nulls": ["lang"]}


def test_a_partition_can_be_chosen_and_can_give_ids_and_attributes():
    for n in range(2):
        write(numbered(n), f"in/key=k{n}/n=7/part_{n}.parquet")
    assert converted("in", id_column="key", columns=["n"]) == [{"n": 0}, {"n": 1}]  # the file's own
    assert list(featstore.open("store").ids) == ["k0", "k1"]
    for n in range(2):
        np.save(f"in/emb_{n}.npy", np.ones((1, 2)))
    featstore.convert("in", "plain", id_column="n", attr_columns="key")
    assert featstore.open("plain").info("1").attrs == {"key": "k1"}


def test_arrays_beside_the_ids_of_a_matrix_are_never_dropped():
    write(numbered(4), "in/meta_0.parquet")
    np.save("in/emb_0.npy", np.ones((1, 2)))
    assert "list column" in only_failure("in", id_column="n")
    assert list(converted("in", id_column="n", columns=["emb"])[0]) == ["emb"]


def test_the_named_folder_is_no_partition_and_hidden_files_are_no_data():
    write(numbered(1), "lr=0.1/a.parquet")
    write(numbered(1), "lr=0.1/_temporary/0/a.parquet")
    metadata = pq.read_metadata("lr=0.1/a.parquet")
    metadata.set_file_path("a.parquet")
    metadata.write_metadata_file("lr=0.1/_metadata")
    assert [list(sample) for sample in converted("lr=0.1")] == [
        pq.read_schema("lr=0.1/a.parquet").names
    ]


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_a_table_whose_log_decides_is_refused(log):
    write(numbered(1), "in/t/data/a.parquet")
    Path("in/t", log).parent.mkdir()
    Path("in/t", log).write_text("{}")
    assert "deleted rows" in only_failure("in")


# Types


def marked(kind, name, metadata="", column="x"):
    text = metadata if isinstance(metadata, str | bytes) else json.dumps(metadata)
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": text}
    return pa.field(column, kind, metadata=marks)


def table_of(field, values):
    return pa.table([pa.array(values, field.type)], pa.schema([field]))


FLOATS = pa.list_(pa.float32())
CUBES = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
FLAT = CUBES.reshape(2, -1).tolist()
RAGGED = [CUBES[0], CUBES[1, :1]]
SHAPED = [{"data": one.ravel(), "shape": one.shape} for one in RAGGED]
FRAMES = [CUBES[0, 0], CUBES[0, 0, :0]]
ARRAY_2D = "datasets.features.features.Array2DExtensionType"
RAY = marked(FLOATS, "ray.data.arrow_tensor_v2", [2, 3, 4])
BFLOATS = CUBES[0, 0].astype(ml_dtypes.bfloat16)
# A field, what the file holds, and what that stands for.
TYPES = {
    "ray": (RAY, FLAT, CUBES),
    "ray 1": (marked(FLOATS, "ray.data.arrow_tensor", [2, 3, 4]), FLAT, CUBES),
    "ray, variable": (
        marked(
            pa.struct({"data": FLOATS, "shape": pa.list_(pa.int64())}),
            "ray.data.arrow_variable_shaped_tensor",
            3,
        ),
        SHAPED,
        RAGGED,
    ),
    "variable": (
        marked(
            pa.struct({"data": FLOATS, "shape": pa.list_(pa.int32(), 3)}),
            "arrow.variable_shape_tensor",
            {"permutation": [2, 1, 0]},
        ),
        SHAPED,
        [one.T for one in RAGGED],
    ),
    "permuted": (
        marked(
            pa.list_(pa.float32(), 24),
            "arrow.fixed_shape_tensor",
            {"shape": [2, 3, 4], "permutation": [1, 0, 2]},
        ),
        FLAT,
        CUBES.transpose(0, 2, 1, 3),
    ),
    "mask": (
        marked(pa.list_(pa.bool_(), 24), "arrow.fixed_shape_tensor", {"shape": [2, 3, 4]}),
        (CUBES.reshape(2, -1) % 5 == 0).tolist(),
        CUBES % 5 == 0,
    ),
    "list of tensors": (pa.field("x", pa.list_(RAY)), [FLAT, []], [CUBES, CUBES[:0]]),
    "only empty": (marked(pa.list_(FLOATS), ARRAY_2D, [[None, 4], "float32"]), [[]], FRAMES[1:]),
    "empty list": (pa.field("x", pa.list_(FLOATS)), [one.tolist() for one in FRAMES], FRAMES),
    "bool8": (
        pa.field("x", pa.list_(marked(pa.int8(), "arrow.bool8"))),
        [[0, 2]],
        np.array([[False, True]]),
    ),
    "bfloat16": (
        pa.field("x", pa.list_(marked(pa.binary(2), "lance.bfloat16"))),
        [[value.tobytes() for value in row.view("u2")] for row in (*BFLOATS, BFLOATS[0, :1])],
        [*BFLOATS, BFLOATS[0, :1]],
    ),
}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("name", TYPES)
def test_a_column_has_the_type_and_shape_that_its_metadata_gives(name, suffix):
    field, stored, meant = TYPES[name]
    write(table_of(field, stored), f"t.{suffix}")
    for sample, array in zip(converted(f"t.{suffix}"), meant, strict=True):
        assert_same(sample["x"], array)


def test_a_tensor_is_not_flattened_into_an_attribute():
    write(table_of(RAY, FLAT).append_column("key", [["a", "b"]]), "in/meta_0.parquet")
    np.save("in/emb_0.npy", np.ones((2, 2)))
    report = featstore.convert("in", "store", id_column="key", attr_columns="x")
    assert "arrow_tensor_v2" in report.failed[0].cause and not report.written


def test_a_tensor_in_a_struct_keeps_its_shape_and_a_row_of_another_size_fails():
    write(table_of(pa.field("s", pa.struct([RAY])), [{"x": FLAT[0]}, {"x": [1]}]), "t.parquet")
    assert [one.id for one in featstore.convert("t.parquet", "store").failed] == ["t/1"]
    assert_same(featstore.open("store")["t/0"]["s.x"], CUBES[0])


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (marked(FLOATS, "my.tensor"), [1], "my.tensor"),
        (marked(pa.int64(), "pandas.period"), 1, "pandas.period"),
        (marked(pa.struct({"re": pa.float32()}), "my.complex"), {"re": 1}, "my.complex"),
        (pa.field("x", pa.list_(marked(pa.binary(1), "my.float8"))), [b"1"], "my.float8"),
        (marked(pa.binary(), "ray.data.arrow_pickled_object"), b"N.", "pickles"),
        (marked(FLOATS, "ray.data.arrow_tensor_v2", b"\x80\x05K\x01\x85."), [1], "no plain shape"),
        (marked(FLOATS, "ray.data.arrow_tensor_v2", [-1]), [1], "no plain shape"),
        (pa.field("x", pa.list_(pa.struct({"v": FLOATS}))), [{"v": [1]}], "lie inside"),
        (pa.field("x", pa.map_(pa.string(), FLOATS)), [("a", [1])], "lie inside"),
        (pa.field("x", pa.list_(pa.decimal128(3, 1))), [1], "lie inside"),
    ],
)
def test_numbers_that_no_field_can_hold_fail(field, value, cause):
    write(table_of(field, [value]).append_column("v", [[[1.0]]]), "t.arrow")
    assert cause in only_failure("t.arrow") and "column 'x'" in only_failure("t.arrow")
    assert len(converted("t.arrow", columns=["v"])) == 1


def test_a_permutation_that_pyarrow_cannot_read_back_fails():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES.transpose(0, 3, 1, 2))
    write(pa.table({"x": tensors}), "t.parquet")
    assert "disagree on the permutation" in only_failure("t.parquet")


def test_unknown_text_and_run_lengths_keep_their_values():
    table = table_of(marked(pa.string(), "my.uri"), ["a", "b"])
    write(table.append_column("n", pa.RunEndEncodedArray.from_arrays([2], [0.5])), "t.arrow")
    assert converted("t.arrow") == [{"x": "a", "n": 0.5}, {"x": "b", "n": 0.5}]


def test_polars_arrow_files_convert_whole(rng):
    pl = pytest.importorskip("polars")
    texts = [f"row {n}" * (n % 4) for n in range(10_000)]
    frame = pl.DataFrame({"v": rng.random((10_000, 2, 2)), "text": texts}).with_columns(
        kind=pl.col("text").str.slice(0, 5).cast(pl.Categorical),
        blob=pl.col("text").cast(pl.Binary),
        meta=pl.struct("text"),
        words=pl.col("text").str.split(" "),
    )
    frame.write_ipc("t.arrow", record_batch_size=5000)
    assert not featstore.convert("t.arrow", "store").failed
    batch = featstore.open("store").take(range(10_000))
    assert_same(batch["v"], frame["v"].to_numpy())
    assert batch["text"] == batch["meta.text"] == texts
    assert [batch[n] for n in ("kind", "blob")] == [frame[n].to_list() for n in ("kind", "blob")]
    assert list(map(json.loads, batch["words"])) == frame["words"].to_list()


def test_a_nested_tensor_is_a_list_of_arrays_and_a_meta_tensor_fails():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.save({"x": torch.nested.nested_tensor(list(map(torch.tensor, RAGGED)))}, "t.pt")
    for array, expected in zip(converted("t.pt", trust_pt=True), RAGGED, strict=True):
        assert_same(array, expected)
    torch.save(torch.ones(2, device="meta"), "meta.pt")
    assert "no values" in only_failure("meta.pt", trust_pt=True)


# Checksums


def parquet_with_checksums(x):
    options = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}
    pq.write_table(pa.table({"x": list(x)}), "a", **options)


def npz(x):
    with open("a", "wb") as file:
        np.savez(file, x=x)


def fletcher32(x):
    with h5py.File("a", "w") as file:
        file.create_dataset("x", data=x, fletcher32=True)


def pt(x):
    torch = pytest.importorskip("torch")
    torch.save(torch.tensor(x), "a")


def gzipped_ark(x):
    entry = b" \0BFM " + struct.pack("<bibi", 4, len(x), 4, x.shape[1]) + x.tobytes()
    Path("a").write_bytes(gzip.compress(b"x" + entry + b"y" + entry, 0))


def scp_of_a_gzipped_ark(x):
    gzipped_ark(x)
    Path("a.scp").write_text("x a:2\n")
    return "a.scp"


@pytest.mark.parametrize(
    "save", [parquet_with_checksums, npz, fletcher32, pt, gzipped_ark, scp_of_a_gzipped_ark]
)
def test_a_sources_own_checksums_are_verified(save, rng):
    x = rng.random((400, 16), np.float32)
    source = save(x) or "a"
    assert converted(source, trust_pt=True)
    shutil.rmtree("store")
    data = bytearray(Path("a").read_bytes())
    data[data.index(x[200, :2].tobytes())] ^= 1
    os.remove("a")
    Path("a").write_bytes(data)
    report = featstore.convert(source, "store", trust_pt=True)
    assert report.failed and not report.written


# Rows and columns that a table's own reader would not miss


def test_cached_results_of_a_hugging_face_dataset_do_not_double_it():
    write(numbered(1, 2), "in/x-train.arrow")
    write(numbered(1, 2), "in/cache-1a2b3c4d5e6f7a8b.arrow")
    Path("in/dataset_info.json").write_text("{}")
    assert "save_to_disk" in only_failure("in")
    assert len(featstore.open("refused")) == 2


@pytest.mark.parametrize("value", [[], None])
def test_a_shard_whose_lists_have_no_type_is_a_failure(value):
    write(numbered(1, 2), "in/a.parquet")
    write(pa.table({"v": [value], "n": [3]}), "in/b.parquet")
    assert "b.parquet: its column 'v' has no arrays" in only_failure("in")


def test_a_second_stream_in_a_file_is_a_failure():
    write(numbered(1), "one.arrow")
    stream = Path("one.arrow").read_bytes()
    Path("two.arrow").write_bytes(2 * stream)
    assert "more after its Arrow stream" in only_failure("two.arrow")
    Path("padded.arrow").write_bytes(stream + bytes(8))
    assert [sample["n"] for sample in converted("padded.arrow")] == [1]


def test_a_pandas_index_that_has_no_column_is_a_failure():
    index = {"kind": "range", "name": "item", "start": 100, "stop": 102, "step": 1}
    notes = {"pandas": json.dumps({"index_columns": [index]})}
    write(numbered(1, 2).replace_schema_metadata(notes), "in.parquet")
    assert "reset_index()" in only_failure("in.parquet")
    assert len(converted("in.parquet", columns=["v", "n"])) == 2
