import json
from pathlib import Path

import numpy as np
import pytest
from lhotse.features.io import close_cached_file_handles, get_reader, get_writer

import featstore
from featstore import system
from samples import assert_same, fbank, on_grid, run_cli

KINDS = ["lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5"]


def lhotse_file(folder, kind):
    arrays = {"spk1/a": fbank(1203), "b": fbank(12), "c d": fbank(300)}
    if kind == "numpy_hdf5":
        arrays["codes"] = np.arange(40, dtype=np.int16).reshape(10, 4)
    with get_writer(kind)(folder / "feats") as writer:
        for key, array in arrays.items():
            writer.write(key, array)
    expected = {key: get_reader(kind)(writer.storage_path).read(key) for key in arrays}
    close_cached_file_handles()
    return writer.storage_path_, expected


@pytest.mark.parametrize("kind", KINDS)
def test_by_default_no_value_changes_and_the_source_is_untouched(tmp_path, kind):
    source, expected = lhotse_file(tmp_path, kind)
    before = source.read_bytes(), source.stat().st_mtime_ns
    result = run_cli("convert", source, "-o", tmp_path / "store", "--json")
    report, store = json.loads(result.stdout), featstore.open(tmp_path / "store")
    assert (result.exit_code, report["written"], report["largest_error"]) == (0, len(expected), 0)
    assert report["source_bytes"] == len(before[0]) > report["stored_bytes"] > 0
    assert set(store) == set(expected)
    for id, array in expected.items():
        assert_same(store[id], array)
        assert_same(store.read(id, 95, 610), array[95:610])
    assert store.info("b").codec == ("lossless" if kind == "numpy_hdf5" else "lilcom")
    assert (source.read_bytes(), source.stat().st_mtime_ns) == before


@pytest.mark.parametrize("kind", KINDS)
def test_tick_power_re_encodes_floats_only(tmp_path, kind):
    source, expected = lhotse_file(tmp_path, kind)
    report = featstore.convert(source, tmp_path / "store", tick_power=-3)
    store = featstore.open(tmp_path / "store")
    for id, array in expected.items():
        assert_same(store[id], array if id == "codes" else on_grid(array, -3))
    assert report.largest_error == max(np.abs(store[id] - a).max() for id, a in expected.items())
    assert 0.06 < report.largest_error <= 2**-4


def test_an_array_that_reads_back_wrong_is_reported_and_not_kept(tmp_path, monkeypatch):
    source, expected = lhotse_file(tmp_path, "lilcom_hdf5")
    featstore.convert(source, tmp_path / "sound", 0)
    record = featstore.open(tmp_path / "sound").info("b")
    offset, size = map(int, record.key.partition("@")[0].split(",")[:2])
    write_at, mark = system.write_at, Path(record.path).read_bytes()[offset : offset + size]
    monkeypatch.setattr(
        system, "write_at", lambda fd, at, data: write_at(fd, at, data.replace(mark, mark[::-1]))
    )
    # A spawned worker would not have the patch.
    result = run_cli("convert", source, "-o", tmp_path / "store", "--jobs", "0")
    assert result.exit_code == 1 and "b: " in result.stdout
    assert set(featstore.open(tmp_path / "store")) == set(expected) - {"b"}


def test_a_missing_or_foreign_source_is_one_line(tmp_path):
    (tmp_path / "notes.h5").write_bytes(b"\0\1 not HDF5")
    for name in ("missing.h5", "notes.h5"):
        result = run_cli("convert", tmp_path / name, "-o", tmp_path / "store")
        assert result.exit_code == 1 and result.stderr.count("\n") == 1 and name in result.stderr
    assert not (tmp_path / "store").exists()
