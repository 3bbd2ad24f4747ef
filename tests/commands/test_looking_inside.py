import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import featstore
from featstore import groups
from featstore.reading import stored_groups
from featstore.storage.location import Location
from featstore.storage.settings import write_settings
from samples import (
    damage,
    fbank,
    on_grid,
    run_cli,
    stock_chunks,
    write_archive,
    write_bare,
    write_hdf5,
)

ARRAYS = {
    "spk1/a": on_grid(fbank(1100)),
    "spk1/b": on_grid(fbank(30)),
    "spk2/c": on_grid(fbank(90)),
}
NASTY = "\x1b[31m$\\frac$ [b]x[/b]\n\t\u202e<svg>"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["store", "archive", "hdf5", "npz", "bare", "remote store", "remote hdf5"])
def source(request):
    kind = request.param.removeprefix("remote ")
    if kind == "store":
        featstore.extract(ARRAYS, np.copy, "x", 0, attrs={"frame_shift": 0.01})
    elif kind == "archive":
        write_archive("x.lca", ARRAYS)
    elif kind == "hdf5":
        write_hdf5("x", ARRAYS)
    elif kind == "npz":
        np.savez("x.npz", **ARRAYS)
    else:
        write_bare("x.lca", map(stock_chunks, ARRAYS.values()))
    name = {"archive": "x.lca", "bare": "x.lca", "npz": "x.npz"}.get(kind, "x")
    return kind, name if kind == request.param else f"{request.getfixturevalue('server').url}/x"


def test_info_ls_stats_and_plot_on_every_kind(source, monkeypatch):
    kind, path = source
    info = json.loads(run_cli("info", path, "--json").stdout)
    count = 5 if kind == "bare" else 3
    assert (info["arrays"], info["frames"], info["frame_shapes"]) == (count, 1220, {"(80,)": count})
    assert (info["bits_per_value"] < 11) == (kind in ("store", "archive", "bare"))
    assert ("frame_shift" in run_cli("info", path).stdout) == (kind == "store")

    listed = list(map(json.loads, run_cli("ls", path, "--json").stdout.splitlines()))
    for entry in filter(lambda entry: entry["key"], listed):
        assert featstore.Reader(entry["path"]).read(entry["key"]).shape == tuple(entry["shape"])
    if kind != "bare":
        lines = [line.split("\t")[:3] for line in run_cli("ls", path, "spk1/*").stdout.splitlines()]
        assert lines == [["spk1/a", "(1100, 80)", "float32"], ["spk1/b", "(30, 80)", "float32"]]

    for module in (groups, stored_groups):
        monkeypatch.setattr(module, "PIECE_BYTES", 100_000)
    assert run_cli("stats", path, "-o", "cmvn.npz").exit_code == 0
    stats, frames = np.load("cmvn.npz"), np.concatenate(list(ARRAYS.values()), dtype="f8")
    tolerance = 0.02 if kind == "bare" else 1e-11
    assert np.abs(stats["mean"] - frames.mean(0)).max() < tolerance and stats["frames"] == 1220
    assert np.abs(stats["variance"] - frames.var(0)).max() < tolerance

    assert run_cli("plot", path, listed[0]["id"], "--start", 5).exit_code == 0
    assert len(np.unique(imread("plot.png").reshape(-1, 4), axis=0)) > 200


def test_stats_stay_accurate_far_from_zero_and_leave_out_what_is_not_finite(rng):
    values = 1e9 + rng.normal(size=(40, 3))
    arrays = {
        "a": values[:9],
        "b": values[9:],
        "nan": np.full((2, 3), np.nan),
        "other": np.ones((2, 4)),
    }
    write_archive("x", arrays, codec="lossless")
    assert "'other'" in run_cli("stats", "x.lca").stderr
    stats = json.loads(run_cli("stats", "x.lca", "[abn]*", "--json").stdout)
    assert np.allclose(stats["variance"], values.var(0), 1e-6) and stats["left_out"] == 2
    write_archive("v", dict(zip("abc", values, strict=False)), codec="lossless")
    run_cli("stats", "v.lca", "--vectors", "-o", "v.json")
    assert np.allclose(json.loads(Path("v.json").read_text())["std"], values[:3].std(0))


MISFITS = {
    "other bins": np.ones((5000, 40), "f4"),
    "no bins": np.ones(7, "f4"),
    "0-d": np.array(1.5),
    "nothing": np.array([]),
    "complex": np.ones((3, 80), "c8"),
}


@pytest.mark.parametrize("kind", MISFITS)
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", ["x.lca", "x.npz"])
def test_an_array_with_other_frames_is_named_and_does_not_stop_stats(kind, is_first, name):
    arrays = {"empty": np.empty((0, 80), "f4")} | ARRAYS
    arrays = {kind: MISFITS[kind]} | arrays if is_first else arrays | {kind: MISFITS[kind]}
    np.savez(name, **arrays) if name == "x.npz" else write_archive(name, arrays)
    result = run_cli("stats", name, "--json")
    stats, frames = json.loads(result.stdout), np.concatenate(list(ARRAYS.values()), dtype="f8")
    assert (result.exit_code, stats["arrays"], stats["arrays_left_out"]) == (0, 4, 1)
    assert [misfit["id"] for misfit in stats["misfits"]] == [kind] and repr(kind) in result.stderr
    assert np.allclose([stats["mean"], stats["variance"]], [frames.mean(0), frames.var(0)], 1e-12)


def test_stats_do_not_choose_between_two_kinds_that_are_equally_common():
    write_archive("x", {f"{bins}/{n}": np.ones((3, bins)) for bins in (40, 80) for n in range(2)})
    result = run_cli("stats", "x.lca")
    assert result.exit_code == 2 and "(40,)" in result.stderr and "pattern" in result.stderr


def test_stats_refuse_sums_that_overflow():
    write_archive("x", {"a": np.array([[1, 1e308], [2, -1e308]])}, codec="lossless")
    result = run_cli("stats", "x.lca", "--json")
    assert (result.exit_code, result.stdout) == (1, "") and "bin 1 " in result.stderr


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [
        [1.7e308, -1.7e308, np.inf],
        [[1.7e308, 0], [-1.7e308, np.nan]],
        [1.7e308 + 1.7e308j, 0],
        [5e-324, 0],
    ],
)
def test_the_extremes_of_float64_can_be_drawn(values):
    write_archive("x", {"a": np.array(values)}, codec="lossless")
    assert run_cli("plot", "x.lca", "a", "-o", "p.svg").exit_code == 0
    assert (" / 1e308" in Path("p.svg").read_text()) == (values[0] != 5e-324)


@pytest.mark.parametrize("shift", [1e308, float("nan"), -1.0])
def test_a_senseless_frame_shift_is_not_drawn(shift):
    write_archive("x/a", {"a": fbank(9)})
    write_settings(Location("x"), {"attrs": {"frame_shift": shift}})
    assert featstore.open("x").attrs
    assert [run_cli(*args).exit_code for args in (["plot", "x", "a"], ["info", "x"])] == [0, 0]


def test_damage_gives_status_1_and_no_statistics():
    write_archive("x", ARRAYS)
    damage(featstore.open("x"), "spk1/b")
    result = run_cli("stats", "x.lca", "-o", "s.npz")
    assert (result.exit_code, Path("s.npz").exists()) == (1, False) and "spk1/b" in result.stderr


def test_an_id_is_printed_and_drawn_as_plain_text():
    write_archive("x", {NASTY: fbank(9)})
    listing = run_cli("ls", "x.lca").stdout
    assert listing.count("\t") == 4 and "[b]x[/b]" in listing
    assert run_cli("plot", "x.lca", NASTY, "-o", "p.svg").exit_code == 0
    damage(featstore.open("x"), NASTY)
    for command in (["verify"], ["convert", "-o", "s"], ["recover", "-o", "r"]):
        listing += run_cli(*command, "x.lca").output
    assert listing.replace("\t", "").replace("\n", "").isprintable() and "x1b" in listing


@pytest.mark.parametrize(
    "values", [np.arange(9), np.ones((4, 2, 3), bool), np.full((3, 3), 1j), [[np.nan, 1]]]
)
def test_any_array_can_be_drawn(values):
    write_archive("x", {"a": values, "empty": np.empty((0, 3))})
    assert run_cli("plot", "x.lca", "a").exit_code == 0 and imread("plot.png").std() > 0
    assert [run_cli("plot", "x.lca", id).exit_code for id in ("empty", "absent")] == [2, 1]


def test_ls_is_quiet_when_its_reader_leaves():
    write_archive("x", {f"{n:0200d}": [n] for n in range(2000)})
    command = [sys.executable, "-m", "featstore", "ls", "x.lca"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    "command", [["info"], ["ls"], ["stats"], ["index"], ["export", "-o", "o", "--to", "npy"]]
)
@pytest.mark.parametrize("name", ["missing", "junk"])
def test_bad_input_is_one_line_and_status_1(command, name):
    Path("junk").write_bytes(bytes(range(256)))
    result = run_cli(*command, name)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1) and name in result.stderr


def test_objects_have_a_useful_repr(writer):
    writer.write("a", fbank(9))
    store = featstore.open(writer.path)
    sampler = featstore.BatchSampler(store.lengths, 99)
    for thing, expected in (
        (writer, "a.lca': 1 arrays"),
        (featstore.Reader(writer.path), "a.lca"),
        (store, "1 arrays, 1 archive"),
        (store.ids, "'a'"),
        (store.info("a"), "shape=(9, 80)"),
        (sampler, "max_frames=99"),
        (next(store.batches(sampler)), "(1, 9, 80)"),
        (featstore.HandleCache(), "max_open=64"),
        (featstore.Report(written=3), "3 written"),
    ):
        assert expected in repr(thing)


def test_a_folder_is_a_store_whatever_its_name():
    featstore.extract(ARRAYS, np.copy, "x.lca", 0)
    assert json.loads(run_cli("info", "x.lca", "--json").stdout)["kind"] == "store"
