import gzip
import json
import os
import tarfile

import lhotse
import numpy as np
import pytest
from lhotse.shar import ArrayTarWriter

import featstore
import featstore.lhotse
from recipes import recordings
from samples import assert_same, run_cli

pytestmark = pytest.mark.usefixtures("lhotse_state")


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = recordings(tmp_path / "audio")
    cuts = list(whole.compute_and_store_features(lhotse.Fbank(), "old", progress_bar=False))
    cuts[1] = cuts[1].truncate(offset=0.2, duration=0.5)
    with lhotse.NumpyFilesWriter("codes") as writer:
        for number, cut in enumerate(cuts[:3]):
            cut.codes = writer.store_array(cut.id, np.arange(6).reshape(2, 3) + number)
    os.mkdir("shar")
    return lhotse.CutSet.from_cuts(cuts)


@pytest.mark.parametrize("codec", ["lilcom", "numpy"])
def test_a_folder_gives_what_lhotse_reads_by_cut_id_and_new_cuts(cuts, codec):
    cuts.to_shar("shar", {"features": codec, "codes": "numpy", "recording": "flac"}, shard_size=3)
    for shard, part in enumerate((list(cuts)[:3], list(cuts)[3:])):
        with gzip.open(f"shar/score.00000{shard}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps({"cut_id": cut.id, "score": 7}) + "\n" for cut in part)
    report = featstore.convert("shar", "store")
    assert not report.failed and report.written == 7 and len(report.manifests) == 2
    assert [os.path.basename(f.id)[:9] for f in report.left_out] == ["recording"] * 2
    store = featstore.open("store")
    new = {cut.id: cut for name in report.manifests for cut in lhotse.load_manifest(name)}
    for cut in lhotse.CutSet.from_shar(in_dir="shar"):
        assert_same(store[cut.id], cut.load_features())
        assert_same(new[cut.id].load_features(), cut.load_features())
        assert new[cut.id].score == 7
        if cut.has_custom("codes"):
            assert_same(store[f"{cut.id}/codes"], cut.load_codes())
            assert_same(new[cut.id].load_codes(), cut.load_codes())
    assert run_cli("verify", *report.manifests).exit_code == 0
    assert featstore.convert("shar", "store").skipped == 7


def test_the_indexes_of_a_shard_are_not_reported_as_left_out(cuts):
    cuts.to_shar("shar", {"features": "numpy"})
    for name in ("cuts.000000.jsonl.gz.idx", "cuts.000000.jsonl.gz.gzidx", "unrelated.idx"):
        np.arange(5).tofile(f"shar/{name}")
    report = featstore.convert("shar", "store")
    assert not report.failed and all(cut.id in featstore.open("store") for cut in cuts)
    assert [os.path.basename(f.id) for f in report.left_out] == ["unrelated.idx"]


def test_features_that_were_added_to_the_shards_later(cuts):
    cuts.drop_features().to_shar("shar", {"codes": "numpy"})
    with ArrayTarWriter("shar/features.%06d.tar", compression="numpy") as writer:
        for cut in cuts:
            writer.write(cut.id, cut.load_features(), cut.features)
    assert not featstore.convert("shar/cuts.000000.jsonl.gz", "store").failed
    for cut in cuts:
        assert_same(featstore.open("store")[cut.id], cut.load_features())


@pytest.mark.parametrize("fault", ["cut short", "missing", "of another shard"])
def test_a_tar_that_does_not_match_fails_its_shard(cuts, fault):
    cuts.to_shar("shar", {"features": "lilcom", "codes": "numpy"}, shard_size=2)
    tar = "shar/features.000001.tar"
    if fault == "cut short":
        os.truncate(tar, os.path.getsize(tar) // 2)
    else:
        os.remove(tar)
    if fault == "of another shard":
        os.link("shar/features.000000.tar", tar)
    report = featstore.convert("shar", "store")
    assert report.manifests == ["store/cuts.000000.jsonl.gz"]
    assert [failure.id for failure in report.failed] == ["shar/cuts.000001.jsonl.gz"]


def test_arrays_that_lhotse_named_by_uuid_are_found_by_cut_id(cuts):
    with lhotse.LilcomHdf5Writer("uuids") as writer:
        lhotse.CutSet.from_cuts(
            cut.compute_and_store_features(lhotse.Fbank(), writer) for cut in cuts
        ).to_file("cuts.jsonl")
    featstore.convert("cuts.jsonl", "store")
    for cut in lhotse.load_manifest("cuts.jsonl"):
        assert cut.features.storage_key != cut.id
        assert_same(featstore.open("store")[cut.id], cut.load_features())


@pytest.mark.parametrize("source", ["shar", "shar/cuts.jsonl.gz"])
def test_shar_without_shards(cuts, source):
    cuts.to_shar("shar", {"features": "lilcom", "codes": "numpy"}, shard_size=None)
    report = featstore.convert(source, "store")
    assert not report.failed and report.written == 7
    new = lhotse.load_manifest(report.manifests[0])
    for cut, moved in zip(lhotse.CutSet.from_shar(in_dir="shar"), new, strict=True):
        assert_same(featstore.open("store")[cut.id], cut.load_features())
        assert_same(moved.load_features(), cut.load_features())


def test_ordinary_cuts_beside_some_tar_file_are_not_shar(cuts):
    cuts.to_file("shar/cuts.jsonl.gz")
    with tarfile.open("shar/features.tar", "w") as tar:
        tar.add("old")
    report = featstore.convert("shar/cuts.jsonl.gz", "store")
    assert not report.failed and report.written == 7
