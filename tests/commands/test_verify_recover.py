import json
import os
import shutil

import pytest

import featstore
from featstore.storage.location import Location
from featstore.store.index.building import replace_index
from samples import (
    assert_same,
    damage,
    end_of,
    fbank,
    flip,
    offset_of,
    run_cli,
    stock_chunks,
    utterances,
    write_archive,
    write_bare,
    write_hdf5,
    write_store,
)


def verify(*paths):
    result = run_cli("verify", *paths, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["damaged"])
    return report


def damaged_ids(report):
    return [finding["id"] for finding in report["damaged"]]


def zero(path, start, stop):
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(stop - start) + data[stop:])


@pytest.mark.usefixtures("no_wait_for_file_times")
def test_verify_notices_a_flip_of_any_byte_and_names_the_array(path):
    keys = write_archive(path, utterances(3, bins=2, longest=9))
    for at in range(path.stat().st_size):
        flip(path, at, 0x10)
        owner = next((id for id, key in keys.items() if 16 <= at < end_of(key)), None)
        (finding,) = verify(path)["damaged"]
        assert finding["id"] == owner
        assert owner is None or finding["offset"] == offset_of(keys[owner])
        flip(path, at, 0x10)
    assert verify(path)["intact"] == 3


def test_verify_names_every_array_in_a_hole_from_the_index(path):
    keys = write_archive(path, utterances(6))
    zero(path, offset_of(keys["u1"]) + 5, end_of(keys["u2"]) + 30)
    assert damaged_ids(verify(path)) == ["u1", "u2", "u3"]
    text = run_cli("verify", path).stdout
    assert f"array 'u2', at byte {offset_of(keys['u2']):,}" in text and "3 arrays intact" in text


def test_a_torn_tail_is_not_damage(path):
    keys = write_archive(path, utterances(3))
    os.truncate(path, end_of(keys["u2"]) - 3)
    report = verify(path)
    assert (report["intact"], report["damaged"]) == (2, [])
    assert [(f["id"], f["offset"]) for f in report["torn"]] == [("u2", end_of(keys["u1"]))]


def test_a_stores_index_shows_what_a_cut_or_missing_archive_held(tmp_path):
    write_store(tmp_path, each=3)
    replace_index(Location(tmp_path))
    assert verify(tmp_path) == {"files": 3, "intact": 9, "damaged": [], "torn": [], "notes": []}
    os.truncate(tmp_path / "part-0000.lca", end_of(featstore.open(tmp_path).info("p0-1").key) - 1)
    os.unlink(tmp_path / "part-0002.lca")
    assert damaged_ids(verify(tmp_path)) == ["p0-1", "p0-2", None, "p2-0", "p2-1", "p2-2"]


def test_verify_reports_a_damaged_store_index_and_a_repeated_id(tmp_path):
    write_store(tmp_path)
    replace_index(Location(tmp_path))
    flip(tmp_path / "featstore.index", 100)
    shutil.copy(tmp_path / "part-0000.lca", tmp_path / "copy.lca")
    causes = [finding["cause"] for finding in verify(tmp_path)["damaged"]]
    assert "featstore index" in causes[0] and "copy.lca and " in causes[1]


def test_verify_says_what_it_cannot_check_in_a_bare_archive(path):
    keys = write_bare(path, [stock_chunks(fbank(n)) for n in (700, 90, 600)])
    report = verify(path)
    assert not report["damaged"] and "no checksums. 5 chunks decode" in report["notes"][0]
    zero(path, offset_of(keys[1]) + 900, offset_of(keys[1]) + 2000)
    assert [finding["offset"] for finding in verify(path)["damaged"]] == [offset_of(keys[1])]


def test_verify_reads_every_dataset_of_an_hdf5_file(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": fbank(900)}, compression="gzip")
    assert verify(path)["intact"] == 1
    zero(path, 50_000, 51_000)
    assert damaged_ids(verify(path)) == ["a"]


def test_verify_goes_on_past_what_it_cannot_read(path, tmp_path):
    write_archive(path, {"a": [1]})
    (tmp_path / "notes.lca").write_bytes(b"\1 not an archive" * 9)
    (tmp_path / "empty").mkdir()
    report = verify(tmp_path / "missing", tmp_path / "notes.lca", tmp_path / "empty", path)
    assert (len(report["damaged"]), report["intact"]) == (3, 1)


def test_recover_keeps_keys_lists_losses_and_leaves_its_input_alone(path, tmp_path):
    arrays = utterances(6)
    keys = write_archive(path, arrays)
    zero(path, 0, offset_of(keys["u0"]))
    flip(path, end_of(keys["u5"]) - 1)
    before, new = path.read_bytes(), tmp_path / "out" / "new.lca"
    result = run_cli("recover", path, "-o", new, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["saved"]) == (0, 4)
    assert [finding["id"] for finding in report["lost"]] == [None, "u0", "u5"]
    assert path.read_bytes() == before and not verify(new)["damaged"]

    write_archive(new, {"v5": arrays["u5"]}, "a")
    store = featstore.open(new)
    for id in ("u1", "u2", "u3", "u4"):
        assert store.info(id).key == keys[id]
        assert_same(featstore.Reader(new).read(keys[id]), arrays[id])
    for id in ("u0", "u5"):
        with pytest.raises(featstore.CorruptError):
            featstore.Reader(new).read(keys[id])


def test_recover_of_an_intact_archive_is_a_copy_and_replaces_nothing(path, tmp_path):
    write_archive(path, utterances(3))
    assert "Saved 3 arrays" in run_cli("recover", path, "-o", tmp_path / "new").stdout
    assert (tmp_path / "new.lca").read_bytes() == path.read_bytes()
    for target in (path, tmp_path / "new"):
        result = run_cli("recover", path, "-o", target)
        assert result.exit_code == 1 and "exists" in result.stderr


@pytest.mark.parametrize("content", [b"L\0 a bare archive", b"something else entirely" * 9])
def test_recover_refuses_what_never_was_an_archive(path, tmp_path, content):
    path.write_bytes(content)
    assert run_cli("recover", path, "-o", tmp_path / "new").exit_code == 1
    assert os.listdir(tmp_path) == ["a.lca"]


def test_a_recovered_copy_left_in_its_store_is_reported_beside_the_damage(tmp_path):
    write_store(tmp_path)
    damage(featstore.open(tmp_path), "p0-1")
    assert "takes one archive" in run_cli("recover", tmp_path, "-o", tmp_path / "saved").output
    run_cli("recover", tmp_path / "part-0000.lca", "-o", tmp_path / "saved")
    found = json.loads(run_cli("verify", tmp_path, "--json").stdout)["damaged"]
    assert found[0]["id"] == "p0-1" and "saved.lca" in found[1]["cause"]
