import json
import os

import h5py
import lilcom
import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import FeatstoreWarning, UsageError
from featstore.codecs.arrays import Choice
from samples import assert_same, fbank, on_grid, run_cli, write_archive, write_hdf5

VALUES = fbank(1203, 20)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "streamed"])
def _any_size(request, set_piece_bytes):
    if request.param == "streamed":
        set_piece_bytes(3000)


def convert(source, dest="new", **options):
    report = featstore.convert(source, dest, 0, **options)
    assert not report.failed
    return report, featstore.open(dest)


def coding(store, id="a"):
    info = store.info(id)
    return info.codec, info.tick_power, info.relative_error


LILCOM, GRID = {"tick_power": -7}, {"codec": "grid", "tick_power": -7}
RELATIVE, EXACT = {"relative_error": 0.01}, {"codec": "lossless"}


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (GRID, {}, ("grid", -7, None)),
        (RELATIVE, {}, ("grid", None, 0.01)),
        (EXACT, {}, ("lossless", None, None)),
        (LILCOM, {"codec": "grid"}, ("grid", -7, None)),
        (GRID, {"codec": "lilcom"}, ("lilcom", -7, None)),
        (RELATIVE, {"codec": "grid"}, ("grid", None, 0.01)),
        (RELATIVE, RELATIVE, ("grid", None, 0.01)),
        (RELATIVE, EXACT, ("lossless", None, None)),
        (LILCOM, {"chunk_frames": 64}, ("lilcom", -7, None)),
        (GRID, {"chunk_frames": 64}, ("grid", -7, None)),
        (EXACT, {"chunk_frames": 64}, ("lossless", None, None)),
        (GRID, {"time_axis": 1}, ("grid", -7, None)),
    ],
    ids=str,
)
def test_no_value_changes_unless_that_is_asked_for(source, options, expected):
    write_archive("old", {"a": VALUES}, chunk_frames=100, **source)
    report, store = convert("old.lca", **options)
    assert_same(store["a"], featstore.open("old.lca")["a"])
    assert (coding(store), report.largest_error) == (expected, 0)
    assert store.info("a").chunk_frames == options.get("chunk_frames", store.info("a").chunk_frames)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (EXACT, {"codec": "grid"}, ("grid", -5, None)),
        (EXACT, {"codec": "lilcom"}, ("lilcom", -5, None)),
        (LILCOM, {"codec": "grid", "tick_power": -3}, ("grid", -3, None)),
        (GRID, {"tick_power": -3}, ("grid", -3, None)),
        (RELATIVE, {"tick_power": -3}, ("grid", -3, None)),
    ],
    ids=str,
)
def test_a_step_or_a_codec_that_rounds_gives_the_grid(source, options, expected):
    write_archive("old", {"a": VALUES}, chunk_frames=100, **source)
    (report, store), old = convert("old.lca", **options), featstore.open("old.lca")["a"]
    assert_same(store["a"], on_grid(old, expected[1]))
    assert (coding(store), report.largest_error) == (expected, np.abs(store["a"] - old).max())


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8"])
@pytest.mark.parametrize(("axis", "shape"), [(0, (-1, 20)), (1, (20, -1)), (0, (-1,))])
def test_a_relative_error_holds_and_is_reported(dtype, axis, shape):
    values = (VALUES + 8).T.reshape(shape) if axis else (VALUES + 8).reshape(shape)
    np.save("a.npy", values := values.astype(dtype))
    report, store = convert("a.npy", relative_error=0.02, chunk_frames=401, time_axis=axis)
    errors, wide = store["a"] - values.astype("f8"), values.astype("f8")
    if values.ndim == 1:
        errors, wide = errors.reshape(-1, 401), wide.reshape(-1, 401)
    shares = np.linalg.norm(errors, axis=1 - axis) / np.linalg.norm(wide, axis=1 - axis)
    assert 0.019 < shares.max() <= 0.02 and coding(store) == ("grid", None, 0.02)
    assert report.largest_error == pytest.approx(np.abs(errors).max(), 1e-6)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("shape", [(-1, 20), (-1,)])
@pytest.mark.parametrize("options", [GRID, RELATIVE, EXACT], ids=str)
def test_reading_back_catches_an_encoder_that_breaks_its_promise(monkeypatch, options, shape):
    layouts = Choice.layouts

    def faulty(layout):
        def encode(values, _):
            return layout.codec.encode(values * np.float32(1.008), layout)

        return layout._replace(codec=layout.codec._replace(encode=encode))

    monkeypatch.setattr(Choice, "layouts", lambda *given: list(map(faulty, layouts(*given))))
    np.save("a.npy", (VALUES + 8).reshape(shape))
    report = featstore.convert("a.npy", "new", 0, **options)
    assert "does not read back the same" in report.failed[0].cause
    assert len(featstore.open("new")) == 0


def test_stock_chunks_are_rounded_only_where_that_is_asked_for():
    chunk = lilcom.compress(VALUES.copy(), tick_power=-7)
    write_hdf5("old.h5", {"a": np.void(chunk)})
    old = lilcom.decompress(chunk)
    report, store = convert("old.h5", "grid", codec="grid")
    assert_same(store["a"], on_grid(old, -7))
    assert coding(store) == ("grid", -7, None) and 0 < report.largest_error <= 2**-8
    assert_same(convert("old.h5", "copied", codec="lilcom")[1]["a"], old)
    with pytest.warns(FeatstoreWarning, match="'a'.*round it again"):
        assert_same(convert("old.h5", "cut", chunk_frames=50)[1]["a"], old)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("options", [{"codec": "grid"}, {"codec": "lilcom"}, RELATIVE], ids=str)
def test_what_cannot_be_rounded_stays_lossless(options):
    arrays = {
        "ids": np.arange(5000) * 2**40 + 1,
        "mask": VALUES > -8,
        "nan": np.r_[VALUES, np.full((1, 20), np.nan)],
        "inf": np.array([0.123, -np.inf], "f2"),
        "complex": np.array([0.123j]),
        "number": np.array(0.123),
        "empty": np.empty((0, 3)),
    }
    np.savez("old.npz", **arrays)
    report, store = convert("old.npz", **options)
    for id, values in arrays.items():
        assert_same(store[id], values)
    assert report.largest_error == 0


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_narrow_floats_are_kept_until_a_codec_or_an_error_is_named(dtype):
    values = (VALUES + 8).astype(dtype)
    write_archive("old", {"a": values}, chunk_frames=100)
    for number, options in enumerate([{}, {"tick_power": -3}, {"chunk_frames": 9}, EXACT]):
        got = convert("old.lca", f"new{number}", **options)[1]["a"]
        assert (got.dtype, got.tobytes()) == (dtype, values.tobytes())
    assert_same(convert("old.lca", "grid", codec="grid")[1]["a"], on_grid(values))
    report, store = convert("old.lca", **RELATIVE)
    assert 0 < report.largest_error == np.abs(store["a"] - values.astype("f4")).max()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_raw_bytes_are_not_taken_for_numbers(name):
    values = VALUES.astype(getattr(ml_dtypes, name))
    np.save("a.npy", values)
    np.savez("b.npz", b=values)
    write_hdf5("c.h5", {"c": values.view(f"V{values.itemsize}")})
    for source in ("a.npy", "b.npz", "c.h5"):
        report = featstore.convert(source, f"new-{source}", 0)
        causes = [item.cause for item in report.failed + report.left_out]
        assert report.failed and not report.written and any("bfloat16" in c for c in causes)
        way = "np.frombuffer" if name == "float8_e5m2" and source != "c.h5" else "array.view("
        assert any(way in cause and "featstore.Writer" in cause for cause in causes)


@pytest.mark.parametrize("source", ["a.npz", "a.h5"])
def test_raw_bytes_beside_numbers_fail_as_a_compound_does(source):
    values = VALUES.astype(ml_dtypes.bfloat16)
    arrays = {"plain": VALUES, "raw": values, "compound": np.zeros(3, "f4,f4")}
    np.savez("a.npz", **arrays)
    write_hdf5("a.h5", arrays)
    report = featstore.convert(source, "new", 0)
    assert (report.written, len(report.failed), report.left_out) == (1, 2, [])
    (cause,) = [item.cause for item in report.failed if "'raw" in item.id]
    assert "array.view(ml_dtypes.bfloat16)" in cause
    with np.load(source) if source == "a.npz" else h5py.File(source) as file:
        assert np.array_equal(file["raw"][:].view(ml_dtypes.bfloat16), values)


@pytest.mark.usefixtures("_any_size")
def test_another_time_axis_warns_that_a_relative_error_becomes_lossless():
    write_archive("old", {"a": VALUES}, chunk_frames=100, **RELATIVE)
    with pytest.warns(FeatstoreWarning, match="'a'.*round it again"):
        report, store = convert("old.lca", time_axis=1)
    assert (coding(store), report.largest_error) == (("lossless", None, None), 0)
    assert_same(store["a"], featstore.open("old.lca")["a"])


def write_hdf5_floats(values, exponent_bits):
    bits, kind = 8 * values.itemsize, h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(bits - 1, bits - 1 - exponent_bits, exponent_bits, 0, bits - 1 - exponent_bits)
    kind.set_precision(bits)
    kind.set_size(values.itemsize)
    kind.set_ebias(2 ** (exponent_bits - 1) - 1)
    with h5py.File("old.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"a", kind, h5py.h5s.create_simple(values.shape))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values.view(f"u{values.itemsize}"), kind)


def test_hdf5s_own_narrow_floats_are_widened_or_refused():
    write_hdf5_floats(values := np.array([1.5, 3e30, -7], ml_dtypes.bfloat16), 8)
    assert_same(convert("old.h5")[1]["a"], values.astype("f4"))
    write_hdf5_floats(np.array([1.5, 256, 448], ml_dtypes.float8_e4m3fn), 4)
    report = featstore.convert("old.h5", "other", 0)  # HDF5 would give 1.5, inf and NaN.
    assert report.failed and not report.written


def test_a_rerun_must_repeat_the_codec_settings():
    np.save("a.npy", VALUES)
    choices = [{}, LILCOM, GRID, RELATIVE, {"relative_error": 0.02}, EXACT, {"chunk_frames": 9}]
    for number, first in enumerate(choices):
        convert("a.npy", f"new{number}", **first)
        assert convert("a.npy", f"new{number}", **first)[0].skipped == 1
        for second in (other for other in choices if other != first):
            with pytest.raises(UsageError, match="other settings"):
                convert("a.npy", f"new{number}", **second)


def test_release_1s_options_record_what_release_1_did():
    np.save("a.npy", VALUES)
    assert convert("a.npy")[1].attrs == {"conversion": {}}
    assert convert("a.npy", "b", **LILCOM)[1].attrs == {"conversion": LILCOM, **LILCOM}


def test_the_new_store_does_not_claim_its_sources_precision():
    featstore.extract({"a": VALUES}, np.asarray, "old", 0, attrs={"model": "m"}, tick_power=-9)
    attrs = convert("old", **RELATIVE)[1].attrs
    assert (attrs["model"], attrs["codec"], attrs["relative_error"]) == ("m", "grid", 0.01)
    assert "tick_power" not in attrs
    assert "relative_error" not in convert("new", "last", tick_power=-3)[1].attrs


def test_the_flags_reach_the_workers():
    np.save("a.npy", VALUES)
    flags = "--codec", "grid", "--relative-error", 0.01, "--chunk-frames", 64, "--json"
    report = json.loads(run_cli("convert", "a.npy", "-o", "new", *flags).stdout)
    store = featstore.open("new")
    assert (coding(store), store.info("a").chunk_frames) == (("grid", None, 0.01), 64)
    assert report["largest_error"] == np.abs(store["a"] - VALUES).max()


@pytest.mark.parametrize(
    "flags",
    [
        "--codec zip",
        "--codec lossless --tick-power -5",
        "--codec lilcom --relative-error 0.01",
        "--tick-power -5 --relative-error 0.01",
        "--relative-error 2.5",
        "--relative-error nan",
        "--chunk-frames 0",
    ],
)
def test_choices_that_make_no_sense_are_refused_before_anything_is_made(flags):
    np.save("a.npy", VALUES)
    assert run_cli("convert", "a.npy", "-o", "new", *flags.split()).exit_code == 2
    assert os.listdir() == ["a.npy"]
