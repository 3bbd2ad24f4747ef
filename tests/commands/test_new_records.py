"""The commands, on the grid codec and on the dtypes that NumPy lacks."""

import json

import h5py
import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import groups
from featstore.format.dtypes import ML_DTYPE_NAMES
from featstore.reading import stored_groups
from samples import assert_same, end_of, fbank, flip, offset_of, run_cli, write_archive


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def every_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(-1, 8)


def write_mixture():
    with featstore.Writer("a", chunk_frames=100) as writer:
        return {
            "grid": writer.write("grid", fbank(450), codec="grid"),
            "relative": writer.write("relative", fbank(450), relative_error=0.025),
            "bfloat16": writer.write("bfloat16", fbank(450).astype(ml_dtypes.bfloat16)),
            "float8": writer.write("float8", fbank(450).astype(ml_dtypes.float8_e4m3fn)),
        }


def test_info_and_ls_name_codecs_errors_and_dtypes():
    write_mixture()
    info = json.loads(run_cli("info", "a.lca", "--json").stdout)
    codecs = {"grid at tick_power -5": 1, "grid at relative_error 0.025": 1, "lossless": 2}
    assert info["codecs"] == codecs
    assert info["dtypes"] == {"float32": 2, "bfloat16": 1, "float8_e4m3fn": 1}
    dtypes = [line.split("\t")[2] for line in run_cli("ls", "a.lca").stdout.splitlines()]
    assert dtypes == ["float32", "float32", "bfloat16", "float8_e4m3fn"]


@pytest.mark.parametrize("name", ML_DTYPE_NAMES)
def test_stats_and_plot_see_the_numbers(name):
    values = np.abs(fbank(300, 8)).astype(getattr(ml_dtypes, name))
    write_archive("a", {"a": values})
    stats = json.loads(run_cli("stats", "a.lca", "--json").stdout)
    assert stats["mean"] == pytest.approx(values.astype("f8").mean(0))
    assert stats["variance"] == pytest.approx(values.astype("f8").var(0))
    assert run_cli("plot", "a.lca", "a", "-o", "a.png").exit_code == 0


@pytest.mark.parametrize("to", ["hdf5", "npy", "ark"])
@pytest.mark.parametrize("name", ML_DTYPE_NAMES)
def test_export_widens_every_value_exactly_and_says_so(name, to, monkeypatch):
    for module in (groups, stored_groups):
        monkeypatch.setattr(module, "PIECE_BYTES", 100)
    values = every_value(name)
    with featstore.Writer("a") as writer:
        writer.write("a", values, time_axis=1, chunk_frames=3)
    text = run_cli("export", "a.lca", "-o", "out", "--to", to).stdout
    assert "1 have a dtype" in text and "widened exactly to float32" in text
    if to == "hdf5":
        with h5py.File("out") as file:
            got = file["a"][()]
    elif to == "npy":
        got = np.load("out/a.npy")
    else:
        featstore.convert("out/feats.ark", "back", 0)
        got = featstore.open("back")["a"]
    assert_same(got, values.astype("f4"))


@pytest.mark.parametrize("id", ["grid", "relative", "bfloat16", "float8"])
@pytest.mark.parametrize("place", ["table", "last chunk"])
def test_verify_names_the_damaged_array_and_recover_saves_the_rest(id, place):
    keys = write_mixture()
    arrays = dict(featstore.open("a.lca"))
    assert run_cli("verify", "a.lca").exit_code == 0
    flip("a.lca", offset_of(keys[id]) + 9 if place == "table" else end_of(keys[id]) - 9)
    result = run_cli("verify", "a.lca", "--json")
    assert result.exit_code == 1
    assert [finding["id"] for finding in json.loads(result.stdout)["damaged"]] == [id]
    assert f"bytes {offset_of(keys[id]):,} to {end_of(keys[id]) - 1:,} fails" in result.stdout
    assert run_cli("recover", "a.lca", "-o", "b.lca").exit_code == 0
    assert set(featstore.open("b.lca")) == set(keys) - {id}
    for other in set(keys) - {id}:
        got = featstore.Reader("b.lca").read(keys[other])
        assert (got.dtype, got.tobytes()) == (arrays[other].dtype, arrays[other].tobytes())
