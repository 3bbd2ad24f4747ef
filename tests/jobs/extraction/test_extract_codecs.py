from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import soundfile

import featstore
from featstore import UsageError
from samples import assert_same, fbank, on_grid, run_cli, write_audio

VALUES = fbank(700, 40) + 8


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_pieces(values):
    yield from np.array_split(values, 5, 1)


@pytest.mark.parametrize("fn", [np.asarray, in_pieces])
@pytest.mark.parametrize("dtype", ["f8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(
    "options", [{"codec": "grid"}, {"relative_error": 0.02}, {"codec": "lossless"}, {}], ids=str
)
def test_extract_stores_what_a_writer_does_and_reports_the_error(fn, dtype, options):
    values = VALUES.T.astype(dtype)
    report = featstore.extract({"a": values}, fn, "new", 0, time_axis=1, chunk_frames=99, **options)
    with featstore.Writer("other", chunk_frames=99, **options) as writer:
        writer.write("a", values, time_axis=1)
    got, expected = featstore.open("new")["a"], featstore.open("other.lca")["a"]
    assert (got.dtype, got.tobytes()) == (expected.dtype, expected.tobytes())
    error = np.abs(got.astype("f8") - values.astype("f8")).max()
    assert report.largest_error == pytest.approx(error, 1e-6)


def test_the_rounding_of_a_single_number_is_reported():
    report = featstore.extract(
        {"a": 0.26, "b": np.nan}, float, "new", 0, codec="grid", tick_power=-5
    )
    assert report.largest_error == pytest.approx(0.01) and len(report.failed) == 1


def test_a_rerun_must_repeat_the_codec_settings():
    def run(dest, **options):
        return featstore.extract({"a": VALUES}, np.asarray, dest, 1, **options)

    run("new", relative_error=0.02)
    assert run("new", relative_error=0.02, codec="grid").skipped == 1
    for options in ({}, {"codec": "grid"}, {"relative_error": 0.01}):
        with pytest.raises(UsageError, match="other settings"):
            run("new", **options)
    with pytest.raises(UsageError, match="leave out tick_power"):
        run("other", relative_error=0.02, tick_power=-9)
    run("plain")
    recorded = {"codec": "auto", "tick_power": None, "chunk_frames": None, "time_axis": 0}
    assert featstore.open("plain").attrs == recorded


def command(dest, *flags, status=0):
    assert run_cli("extract", "a.wav", "-o", dest, "-j", 0, *flags).exit_code == status
    return status or featstore.open(dest)


def test_the_command_takes_each_codec():
    write_audio(Path("a.wav"), 30_000)
    exact, plain = command("exact", "--codec", "lossless")["a"], command("plain")
    assert plain.attrs["codec"] == "lilcom" and "relative_error" not in plain.attrs
    grid = command("grid", "--codec", "grid", "--chunk-frames", 32)
    assert (grid.info("a").codec, grid.info("a").chunk_frames) == ("grid", 32)
    assert_same(grid["a"], on_grid(exact))
    assert_same(grid["a"], plain["a"])
    errors = command("relative", "--relative-error", 0.01)["a"] - exact
    assert 0.009 < (np.linalg.norm(errors, axis=1) / np.linalg.norm(exact, axis=1)).max() <= 0.01
    command("plain", "--codec", "grid", status=2)
    command("other", "--relative-error", 0.01, "--tick-power", -5, status=2)
    command("other", "--relative-error", 0.01, "--codec", "lilcom", status=2)


@pytest.mark.parametrize("flags", [[], ["--codec", "lossless"], ["--relative-error", 0.01]])
def test_audio_with_nan_fails_under_every_codec(flags):
    soundfile.write("a.wav", np.r_[np.zeros(9000), np.nan], 16_000, "FLOAT")
    command("new", *flags, status=1)
    assert len(featstore.open("new")) == 0
