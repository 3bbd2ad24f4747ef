import os
import shutil
from itertools import takewhile
from pathlib import Path

import lilcom
import numpy as np
import pytest

import featstore
from featstore.codecs.arrays import Choice
from featstore.encoding import encoder
from featstore.jobs.output import JobWriter
from featstore.sources import dense
from samples import (
    assert_same,
    damage,
    fbank,
    on_grid,
    run_cli,
    run_python,
    write_hdf5,
    write_store,
)
from trials.processes import KILLED


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def arrays():
    arrays = {f"u{n:03d}": fbank(20, seed=n) for n in range(600)}
    write_hdf5("a.h5", arrays)
    return arrays


def assert_holds(dest, arrays):
    store = featstore.open(dest)
    assert sorted(store) == sorted(arrays)
    for id, array in arrays.items():
        assert_same(store[id], array)


def test_several_jobs_fill_archives_of_a_bounded_size(arrays, tmp_path):
    seen = []
    report = featstore.convert(
        "a.h5", "store", 2, archive_bytes=200_000, progress=lambda r: seen.append(r.written)
    )
    assert (report.written, report.total, seen[-1]) == (600, 600, 600)
    sizes = [path.stat().st_size for path in (tmp_path / "store").glob("*.lca")]
    assert len(sizes) > 10 and max(sizes) <= 200_000
    assert_holds("store", arrays)


def test_a_rerun_after_kill_9_does_only_what_is_missing(arrays):
    code = """
import os, featstore
featstore.convert("a.h5", "store", progress=lambda r: r.written and os.kill(os.getpid(), 9))
"""
    assert run_python(code).returncode == KILLED
    report = featstore.convert("a.h5", "store", 2)
    assert 0 < report.skipped < 600 == report.skipped + report.written
    assert_holds("store", arrays)
    assert run_cli("verify", "store").stdout.endswith("600 arrays intact, no damage found.\n")
    assert featstore.convert("a.h5", "store").written == 0


def test_an_item_that_crashes_its_worker_costs_only_itself(arrays, patch_workers):
    add = JobWriter.add

    def crashing(output, group, settings):
        ids = [group.id(item) for item in range(len(group))]
        before = len(list(takewhile(lambda id: id != "u100", ids)))
        add(output, group.select(np.arange(len(group)) < before), settings)
        if before < len(group):
            os.kill(os.getpid(), 9)

    patch_workers(JobWriter, "add", crashing)
    report = featstore.convert("a.h5", "store")
    assert ([failure.id for failure in report.failed], report.written) == (["u100"], 599)
    del arrays["u100"]
    assert_holds("store", arrays)


@pytest.mark.parametrize("order", ["C", "F"])
def test_neighbouring_rows_are_read_together_and_keep_their_order(monkeypatch, order):
    values = np.arange(600 * 6, dtype=">i4").reshape(600, 2, 3)
    np.save("x.npy", np.asarray(values, order=order))
    boxes, box = [], dense.Dense.box
    monkeypatch.setattr(dense.Dense, "box", lambda self, at: boxes.append(at) or box(self, at))
    rows = {f"x/{n}": values[n].astype(np.int32) for n in range(600) if n not in (7, 9)}
    featstore.convert("x.npy", "store", 0, rows=True, time_axis=1, ids=rows)
    spans = [(at[0].start, at[0].stop) for at in boxes]
    assert spans == [(0, 600)]
    assert list(featstore.open("store")) == list(rows)
    assert featstore.open("store").info("x/599").time_axis == 1
    assert_holds("store", rows)


def test_an_unreadable_row_costs_only_itself():
    values = np.arange(40.0).reshape(10, 4)
    path = write_hdf5("x.h5", {"x": values}, chunks=(1, 4), fletcher32=True)
    with open(path, "r+b") as file:
        file.seek(file.read().index(values[6].tobytes()))
        file.write(b"?")
    report = featstore.convert("x.h5", "store", rows=True)
    assert [failure.id for failure in report.failed] == ["x/6"]
    assert_holds("store", {f"x/{n}": values[n] for n in range(10) if n != 6})


def test_an_array_that_is_encoded_wrong_is_reported_and_never_written(arrays, monkeypatch):
    encode, wrong = Choice.encode, arrays.pop("u100")
    monkeypatch.setattr(
        Choice, "encode", lambda self, v, axis: encode(self, v + np.array_equal(v, wrong), axis)
    )
    report = featstore.convert("a.h5", "store", 0)  # A spawned worker would lack the patch.
    assert [failure.id for failure in report.failed] == ["u100"]
    assert "does not read back the same" in report.failed[0].cause
    assert_holds("store", arrays)


def test_arrays_of_unknown_size_are_not_held_many_at_once(monkeypatch, set_piece_bytes):
    for number in range(12):
        Path(f"{number}.llc").write_bytes(lilcom.compress(fbank(100, seed=number), tick_power=-5))
    monkeypatch.setattr("featstore.sources.values._GUESSED_BYTES", 1)
    set_piece_bytes(int(2.5 * fbank(100).nbytes))
    counts, decode = [], encoder.decode_apart
    monkeypatch.setattr(
        encoder, "decode_apart", lambda s, **how: counts.append(len(s)) or decode(s, **how)
    )
    assert featstore.convert(os.listdir(), "store", 0).written == 12
    assert max(counts) == 3


def test_a_rerun_with_other_settings_or_sources_is_refused(arrays):
    featstore.convert("a.h5", "store", select="u00*")
    for options in ({"select": "u00*", "tick_power": 0}, {}):
        with pytest.raises(featstore.UsageError, match="other settings"):
            featstore.convert("a.h5", "store", **options)
    write_hdf5("a.h5", {"u000": [1]})
    with pytest.raises(featstore.UsageError, match="sources have changed"):
        featstore.convert("a.h5", "store", select="u00*")
    write_store("theirs")
    with pytest.raises(featstore.UsageError, match="no such job wrote"):
        featstore.convert("a.h5", "theirs")
    with pytest.raises(featstore.UsageError, match="inside the source"):
        featstore.convert("theirs", "theirs/new")


@pytest.mark.parametrize("tick_power", [None, -3])
@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("kind", ["hdf5", "npy", "fortran", "npz", "store"])
def test_large_arrays_stream_in_pieces(monkeypatch, set_piece_bytes, kind, time_axis, tick_power):
    values = np.moveaxis(on_grid(fbank(3000, 8)), 0, time_axis).copy()
    if kind == "store":
        with featstore.Writer("x") as writer:
            writer.write("x", values, time_axis=time_axis)
    elif kind == "hdf5":
        write_hdf5("x.h5", {"x": values}, compression="gzip")
    elif kind == "npz":
        np.savez_compressed("x.npz", x=values)
    else:
        np.save("x.npy", values if kind == "npy" else np.asfortranarray(values))
    set_piece_bytes(20_000)
    monkeypatch.setattr(dense, "PAGE_BYTES", 3000)
    sizes, decode = [], encoder.decode_slice
    monkeypatch.setattr(
        encoder, "decode_slice", lambda s: sizes.append(s.stop - s.start) or decode(s)
    )
    options = {} if kind == "store" else {"time_axis": time_axis}
    report = featstore.convert(os.listdir()[0], "store", 0, tick_power=tick_power, **options)
    assert not report.failed and max(sizes) <= 625
    assert_holds("store", {"x": on_grid(values, tick_power or -5)})
    assert featstore.open("store").info("x").time_axis == time_axis


def test_stores_merge_and_keep_their_attributes():
    for name in "ab":
        items = [(f"{name}{n}", n) for n in (5, 600)]
        featstore.extract(items, fbank, name, attrs={"bins": 80, "name": name})
    with featstore.Writer("c") as writer:
        writer.write("codes", np.ones((2, 9), "u1"), time_axis=1, attrs={"k": 1})
    featstore.convert(["a", "b"], "merged")
    assert_holds("merged", {**featstore.open("a"), **featstore.open("b")})
    attrs = featstore.open("merged").attrs
    assert attrs["bins"] == 80 and "name" not in attrs
    featstore.convert(["merged", "c.lca"], "coarse", tick_power=-2, ids=["a600", "codes"])
    assert_holds(
        "coarse", {"a600": on_grid(on_grid(fbank(600)), -2), "codes": np.ones((2, 9), "u1")}
    )
    info = featstore.open("coarse").info("codes")
    assert (info.time_axis, info.attrs) == (1, {"k": 1})


@pytest.mark.parametrize(
    ("attrs", "widths", "cause"),
    [
        ({"sample_rate": 8000}, (8, 8), "sample_rate is 16000 in a and 8000 in b"),
        ({}, (8, 4), r"the shape of a frame is \(8,\) in a and \(4,\) in b"),
    ],
)
def test_merging_stores_of_different_features_warns(attrs, widths, cause):
    for name, own, width in zip("ab", ({"sample_rate": 16000}, attrs), widths, strict=True):
        with featstore.Writer(f"{name}/0", store_attrs=own) as writer:
            writer.write(name, np.ones((5, width)))
    with pytest.warns(featstore.FeatstoreWarning, match=cause):
        assert featstore.convert(["a", "b"], "merged", 0).written == 2


def test_a_damaged_array_or_an_unknown_id_is_a_failed_item():
    arrays = write_store("old")
    damage(featstore.open("old"), "p1-1")
    report = featstore.convert("old", "new", ids=[*arrays, "nothing"])
    assert [failure.id for failure in report.failed] == ["nothing", "p1-1"]
    del arrays["p1-1"]
    assert_holds("new", arrays)


def test_a_coarse_step_warns_in_the_caller(rng):
    np.save("e.npy", rng.normal(size=(9, 256)) / 16)
    with pytest.warns(featstore.PrecisionWarning, match="Leave out tick_power") as caught:
        featstore.convert("e.npy", "store", rows=True, tick_power=-5)
    assert [warning.category for warning in caught].count(featstore.PrecisionWarning) == 1


@pytest.mark.parametrize("loss", ["header", "gone", "cut"])
def test_a_lost_archive_fails_a_conversion_and_an_export(loss):
    write_store("old")
    run_cli("index", "old")
    if loss == "gone":
        os.unlink("old/part-0001.lca")
    else:
        with open("old/part-0001.lca", "r+b") as file:
            file.write(bytes(99)) if loss == "header" else file.truncate(500)
    for command in (["convert"], ["export", "--to", "npy"]):
        result = run_cli(*command, "old", "-o", command[0])
        assert result.exit_code == 1 and "part-0001.lca" in result.output


def test_a_rerun_after_a_listed_file_changed_is_refused(tmp_path):
    np.save("a.npy", [1])
    (tmp_path / "x.scp").write_text("a a.npy")
    assert featstore.convert("x.scp", "store", tick_power=np.int64(-5)).written == 1
    np.save("a.npy", [1, 2])
    with pytest.raises(featstore.UsageError, match="sources have changed"):
        featstore.convert("x.scp", "store", tick_power=-5)


def test_options_that_a_source_cannot_follow_are_refused():
    write_store("old")
    with pytest.raises(featstore.UsageError, match="--transpose does not apply to a store"):
        featstore.convert("old", "new", transpose=True)


def test_stores_in_memory_and_in_zip_files(tmp_path):
    arrays = write_store("old")
    shutil.make_archive("old", "zip", base_dir="old")
    assert_holds(f"zip://old::{tmp_path}/old.zip", arrays)
    assert len(featstore.open(f"zip://old/part-0001.lca::{tmp_path}/old.zip")) == 5
    featstore.convert("old", f"memory://{tmp_path.name}", 2)
    assert_holds(f"memory://{tmp_path.name}", arrays)


def test_a_subset_claims_no_saving_and_an_empty_one_fails(tmp_path):
    write_store(tmp_path / "old")
    result = run_cli("convert", "old", "-o", "some", "--select", "p1-*")
    assert result.exit_code == 0 and "saved" not in result.stdout
    assert run_cli("convert", "old", "-o", "none", "--select", "zz*").exit_code == 1
