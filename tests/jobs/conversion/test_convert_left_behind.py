"""Every file, and every byte of one, is converted, listed as left out, or a failed item."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import h5py
import lilcom
import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

import featstore
from samples import assert_same, run_cli, write_hdf5, write_store

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
TABLE = pyarrow.table({"key": ["a", "b"], "vector": VALUES.tolist()})
KALDI = b"\0BFM " + struct.pack("<bibi", 4, 2, 4, 3) + VALUES.tobytes()


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def saved(save, *arguments, **named):
    buffer = io.BytesIO()
    save(buffer, *arguments, **named)
    return buffer.getvalue()


def torch_file(file, **options):
    import torch

    torch.save(torch.from_numpy(VALUES), file, **options)


def tar_file(file, mode="w"):
    with tarfile.open(fileobj=file, mode=mode) as tar:
        tar.addfile(tarfile.TarInfo("a.npy"))


def zip_file(file, name):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "{}")


def arrow_stream(file):
    with pyarrow.ipc.new_stream(file, TABLE.schema) as stream:
        stream.write(TABLE)


def hdf5_file(file, **options):
    with h5py.File(file, "w", **options) as hdf5:
        hdf5["a"] = VALUES


FOREIGN = {
    "a.pt": ("PyTorch", torch_file),
    "old": ("PyTorch", lambda f: torch_file(f, _use_new_zipfile_serialization=False)),
    "weights": ("safetensors", lambda f: f.write(struct.pack("<Q", 8) + b'{"a": 1}')),
    "features": ("pickle", lambda f: pickle.dump(VALUES, f)),
    "a.pkl": ("pickle", lambda f: pickle.dump(VALUES, f, 0)),
    "dict.npy": ("pickle", lambda f: np.save(f, {"a": VALUES})),
    "records.npy": ("an array of", lambda f: np.save(f, np.zeros(2, "f4,i4"))),
    "table": ("Arrow", lambda f: pyarrow.feather.write_feather(TABLE, f)),
    "stream": ("Arrow", arrow_stream),
    "a.parquet": ("parquet list column", lambda f: pyarrow.parquet.write_table(TABLE, f)),
    "shard": ("tar file", tar_file),
    "shard.gz": ("tar file", lambda f: tar_file(f, "w:gz")),
    "features.000000.tar": ("Shar", tar_file),
    "a.npy.gz": ("compressed", lambda f: f.write(gzip.compress(saved(np.save, VALUES)))),
    "a.zip": ("Zarr", lambda f: zip_file(f, "x/.zarray")),
    "b.zip": ("Unpack", lambda f: zip_file(f, "x.h5")),
    "a.bin": ("raw values", lambda f: f.write(VALUES.tobytes())),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_data_that_cannot_be_read_is_a_failed_item_that_names_its_kind(name):
    kind, write = FOREIGN[name]
    Path("in", name).write_bytes(saved(write))
    Path("in/README").write_text("Features of the training set.\n")
    write_hdf5("in/good.h5", {"good": VALUES})
    for dest, sources in {"found": "in", "named": [f"in/{name}", "in/good.h5"]}.items():
        report = featstore.convert(sources, dest, 0)
        (failure,) = report.failed
        assert f"in/{name}" in failure.id and kind in failure.cause
        assert list(featstore.open(dest)) == ["good"]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("Zarr", ["x/.zarray", "x/0.0", "x/0.1"]),
        ("Zarr", ["x/zarr.json", "x/a/c/0", "x/a/c/1"]),
        ("Lance", ["x/_versions/1.manifest", "x/data/a.lance"]),
    ],
)
def test_a_foreign_folder_is_one_failed_item(kind, names):
    for name in names:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(b"{}" if "z" in name else bytes(9))
    for source in ("in", "in/x"):
        report = featstore.convert(source, None, dry_run=True)
        (failure,) = report.failed
        assert failure.id == "in/x" and kind in failure.cause and not report.left_out


def test_an_error_page_under_a_data_name_and_a_listed_foreign_file_fail():
    Path("in/a.npy").write_text("404 Not Found\n")
    assert "not what its name says" in featstore.convert("in", "a", 0).failed[0].cause
    Path("x.pt").write_bytes(saved(torch_file))
    np.save("words.npy", ["a"])
    Path("x.scp").write_text("u x.pt\nv words.npy\n")
    first, second = featstore.convert("x.scp", "b", 0).failed
    assert "PyTorch" in first.cause and "holds text" in second.cause


def test_a_shar_manifest_fails_and_is_not_copied():
    features = {"storage_type": "shar", "storage_path": "", "storage_key": ""}
    Path("cuts.jsonl").write_text(json.dumps({"id": "a", "features": features}))
    report = featstore.convert("cuts.jsonl", "store", 0)
    assert "Shar" in report.failed[0].cause and not report.manifests


WHOLE = {
    "a.npy": lambda: saved(np.save, VALUES),
    "a.npz": lambda: saved(np.savez, a=VALUES),
    "a.mat": lambda: KALDI,
    "a.h5": lambda: saved(hdf5_file),
    "new.h5": lambda: saved(hdf5_file, libver="latest", userblock_size=512),
}


@pytest.mark.parametrize("name", WHOLE)
def test_more_data_in_a_file_fails_and_padding_is_listed(name):
    data = WHOLE[name]()
    tails = {"none": b"", "padded": bytes(7), "twice": data, "junk": b"?" * 9}
    for dest, tail in tails.items():
        Path(name).write_bytes(data + tail)
        report = featstore.convert(name, dest, 0)
        notes = [note.cause for note in (report.left_out if dest == "padded" else report.failed)]
        assert len(report.failed + report.left_out) == len(notes) == bool(tail)
        assert all(f"{len(tail):,} bytes at byte" in note for note in notes)
        assert_same(featstore.open(dest)["a"], VALUES)


@pytest.mark.parametrize(
    "data", [KALDI, b" [ 1.5 2 ]\n", WHOLE["a.npy"](), lilcom.compress(VALUES.copy())], ids=range(4)
)
def test_more_data_in_a_listed_file_fails(data):
    Path("x").write_bytes(data * 2)
    Path("x.scp").write_text("u x\n")
    assert len(featstore.convert("x.scp", "store", 0).failed) == 1


def test_more_data_in_an_npz_member_fails():
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("a.npy", WHOLE["a.npy"]() * 2)
    assert "no part of its array" in featstore.convert("a.npz", "store", 0).failed[0].cause


def test_parquet_files_and_list_columns_that_are_not_used_are_listed():
    np.save("in/emb_0.npy", VALUES)
    pyarrow.parquet.write_table(TABLE, "in/meta_0.parquet")
    pyarrow.parquet.write_table(TABLE.select(["key"]), "in/meta_1.parquet")
    report = featstore.convert("in", "store", 0, id_column="key")
    assert report.written == 2
    assert [failure.id for failure in report.failed] == ["in/meta_0.parquet: column 'vector'"]
    assert [note.id for note in report.left_out] == ["in/meta_1.parquet"]


def test_a_file_that_lacks_the_chosen_dataset_is_listed():
    write_hdf5("in/a.h5", {"feats": VALUES})
    write_hdf5("in/b.h5", {"wave": VALUES})
    report = featstore.convert("in", "store", 0, datasets="feats", id_from="stem")
    assert [note.id for note in report.left_out] == ["in/b.h5"] and not report.failed


@pytest.mark.parametrize("source", ["in", "texts", "a.h5", "recordings.jsonl", "b.h5 --datasets y"])
def test_a_job_that_can_use_none_of_its_input_exits_1(source):
    os.mkdir("texts")
    Path("texts/README").write_text("Nothing here.\n")
    Path("recordings.jsonl").write_text('{"id": "a", "sources": []}\n')
    write_hdf5("a.h5", {})
    write_hdf5("b.h5", {"x": VALUES})
    for options in (["--dry-run"], ["-o", "store"]):
        assert run_cli("convert", *source.split(), *options).exit_code == 1


@pytest.mark.parametrize("source", ["a.scp", "a.jsonl", "a.ark", "old --ids a.scp"])
def test_an_empty_list_warns(source):
    write_store("old")
    for name in ("a.scp", "a.jsonl", "a.ark"):
        Path(name).write_text("\n")
    result = run_cli("convert", *source.split(), "-o", "store")
    assert result.exit_code == 0 and "is empty" in result.stderr
    assert run_cli("convert", "store", "-o", "copy").exit_code == 0


def test_a_folder_of_stores_converts_unless_one_has_lost_an_archive():
    arrays = write_store("in/old")
    run_cli("index", "in/old")
    report = featstore.convert("in", "a", 0)
    assert (report.written, report.failed) == (len(arrays), [])
    os.unlink("in/old/part-0001.lca")
    (failure,) = featstore.convert("in", "b", 0).failed
    assert "part-0001.lca is gone" in failure.cause
