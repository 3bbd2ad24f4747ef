import json
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import PrecisionWarning, Writer
from featstore.codecs import precision_watch
from featstore.codecs.encoding import Encoding
from featstore.codecs.precision import as_table, precision_advice
from featstore.codecs.precision_relative import relative_advice
from featstore.codecs.spool import spool_pieces
from samples import fbank, on_grid, run_cli


def noise(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape)


def with_huge_token(states):
    states[0, ::50] = 20_000
    return states


# Each with what its warning says.
LOSSES = {
    "small columns": (np.c_[noise(200, 6, scale=0.003), np.sign(noise(200))], "spread of 0.00"),
    "one small column": (np.c_[noise(900, 40), noise(900) / 100, noise(900, 39)], "column 40 has"),
    "with outliers": (np.c_[noise(300, 9), np.r_[500, -500, noise(298) / 200]], "column 9 has"),
    "with an offset": (np.c_[noise(300, 9), 20 + noise(300) / 100], "column 9 has"),
    "mostly still": (np.c_[noise(300, 9), np.r_[np.zeros(200), noise(100) / 200]], "column 9 has"),
    "two small values": (np.c_[noise(300, 9), (noise(300) > 0) / 200], "column 9 rounds to 0"),
    "small constant": (np.c_[noise(300, 9), np.full(300, 0.01)], "column 9 rounds to 0"),
    "rank 3": (noise(90, 5, 4) * np.where(np.arange(20) == 9, 0.01, 1).reshape(5, 4), r"\(2, 1\)"),
    "a batch of one": (np.c_[noise(90, 9), noise(90) / 100][None], "column 9 has"),
    "half precision": (np.c_[noise(90, 9), noise(90) / 100].astype("f2"), "column 9 has"),
    "times": (np.arange(5000) / 100, "it rises by about 0.01 "),
    "many times": (np.arange(10**6) / 100, "it rises by about 0.01 "),
    "uneven times": (np.cumsum(abs(noise(60)) / 10), "it rises"),
    "a column of times": (
        np.c_[np.arange(900) / 30, noise(900, 5)],
        "column 0 rises by about 0.03",
    ),
    "episodes": (np.c_[noise(700, 5), np.arange(700) % 100 / 10], "column 5 rises by about 0.1 "),
    "one huge token": (
        with_huge_token(noise(100, 576, scale=0.1)),
        "values have a spread of 0.[01]",
    ),
    "few small values": (np.tile([0.001, 0.002, 0.003], 5000), "values have a spread"),
}


def write(path, values, **options):
    with Writer(path, "w", **options) as writer:
        writer.write("x", values)


def write_transposed(path, values, **options):
    with Writer(path, "w", **options) as writer:
        writer.write("x", np.moveaxis(values, 0, -1), time_axis=-1)


def write_pieces(path, values, **options):
    with Writer(path, "w", **options) as writer:
        writer.write_pieces("x", np.array_split(values, 7), chunk_frames=max(len(values) // 9, 1))


def extract(path, values, **options):
    featstore.extract([("x", values)], np.asarray, path.parent / "store", 0, **options)


def convert(path, values, **options):
    np.save(path.with_name("x.npy"), values)
    featstore.convert(
        path.with_name("x.npy"), path.parent / "store", 0, **options or {"tick_power": -5}
    )


@pytest.mark.parametrize("store", [write, write_transposed, write_pieces, extract, convert])
@pytest.mark.parametrize("name", LOSSES)
def test_every_way_of_writing_names_the_loss(path, store, name):
    values, message = LOSSES[name]
    with pytest.warns(PrecisionWarning, match=f"'x'.*{message}") as caught:
        store(path, values)
    assert len(caught) == 1


@pytest.mark.parametrize("name", sorted(set(LOSSES) - {"many times", "one huge token"}))
def test_the_suggested_step_passes(name):
    table = as_table(LOSSES[name][0])
    finer = int(re.search(r"tick_power=(-\d+)", precision_advice(table, -5))[1])
    assert precision_advice(table, finer) is None


def test_a_step_whose_range_is_too_small_is_not_suggested():
    assert precision_advice(as_table(LOSSES["many times"][0]), -5).endswith("Use codec='lossless'.")


def test_a_few_small_values_among_zeros_warn(writer):
    values = np.zeros((1000, 100))
    values[[3, 500], [1, 8]] = 0.01
    with pytest.warns(PrecisionWarning, match="few distinct values"):
        writer.write("x", values)


def test_pieces_are_judged_as_a_whole(path):
    silence = noise(600, 8, scale=1e-3)
    write_pieces(path, np.r_[silence, noise(6000, 8)])
    with pytest.warns(PrecisionWarning):
        write_pieces(path, np.r_[noise(600, 8), np.tile(silence, (10, 1))])


@pytest.mark.parametrize("width", [1, 50_000])
def test_the_sample_of_pieces_is_evenly_spaced_and_bounded(width):
    frames = np.broadcast_to(
        np.arange(5000 if width == 1 else 70.0)[:, None], (5000 if width == 1 else 70, width)
    )
    pieces = np.array_split(frames.astype("f4"), 11)
    with spool_pieces(pieces, Encoding("lilcom", chunk_frames=7), 0, None) as spool:
        assert np.array_equal(spool.sample, frames[:: spool.sample_spacing])
        assert spool.sample_spacing > 1 and spool.sample.size <= 2**21


@pytest.mark.parametrize(
    "values",
    [
        np.r_[fbank(100), np.full((900, 80), -23.026)],
        np.r_[noise(100, 13), np.tile(np.r_[-76.46, noise(12) * 1e-6], (900, 1))],
        np.maximum(noise(200, 300) - 1, 0),
        np.c_[noise(200, 5), np.full(200, 0.3), np.zeros(200), np.arange(200)],
        np.c_[noise(200, 5), np.arange(200) / 32, on_grid(noise(200) / 30)],
        np.sin(np.arange(9000) / 500) * 3,
        np.sin(np.arange(2048 * 480) * np.pi / 8 + 0.1),
        with_huge_token(noise(100, 576, scale=3)),
        np.tile(np.array([60_000, -60_000], "f2"), 50),
    ],
    ids=[
        "padded",
        "silent",
        "sparse",
        "constants",
        "on the grid",
        "smooth",
        "tone",
        "token",
        "float16",
    ],
)
def test_what_is_kept_well_gives_no_warning(path, values):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(path, values)
        write_pieces(path, values)


@pytest.mark.parametrize("shape", [(16,), (8, 80), (12, 768), (20, 7), (10, 1)])
def test_chance_gives_no_warning_in_short_arrays(rng, shape):
    assert not any(precision_advice(as_table(one), -5) for one in rng.normal(size=(300, *shape)))


@pytest.mark.parametrize("name", ["small columns", "one small column", "a column of times"])
def test_a_late_array_is_checked_too(writer, rng, name):
    values = LOSSES[name][0]
    for number in range(20):
        writer.write(str(number), 2 * rng.normal(size=values.shape))
    with pytest.warns(PrecisionWarning, match="'late'"):
        writer.write("late", values)


def test_few_small_arrays_are_checked_but_one_of_another_kind_is(writer, rng, monkeypatch):
    checks = []
    monkeypatch.setattr(
        precision_watch, "precision_advice", lambda *a: checks.append(1) or precision_advice(*a)
    )
    for number in range(3000):
        writer.write(str(number), rng.normal(size=(4, 16)))
    assert 3 < len(checks) < 30
    with pytest.warns(PrecisionWarning, match="'late'"):
        writer.write("late", rng.normal(size=(4, 16)) / 20)


@pytest.mark.parametrize("features", ["fbank", "mfcc"])
def test_real_speech_gives_no_warning(shared_data, tmp_path, features):
    files = sorted((shared_data / "speech").glob("*.flac"))[:10]
    options = "--features", features, "--tick-power", -15, "-j", 0
    assert run_cli("extract", *files, "-o", tmp_path, *options).exit_code == 0
    arrays = list(featstore.open(tmp_path).values())
    arrays += [(array - array.mean(0)) / array.std(0) for array in arrays]
    assert len(arrays) == 20 and not any(precision_advice(array, -5) for array in arrays)
    assert not any(relative_advice(array, error) for array in arrays for error in (0.025, 0.01))


def tensors(file):
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    dtypes = {"BF16": ml_dtypes.bfloat16, "F32": "<f4"}
    return {
        name: np.frombuffer(data[start:][slice(*t["data_offsets"])], dtype).reshape(t["shape"])
        for name, t in json.loads(data[8:start]).items()
        if (dtype := dtypes.get(t.get("dtype")))
    }


def test_real_hidden_states_warn_at_a_step_from_their_deviation(shared_data):
    states = tensors(shared_data / "features" / "llm.safetensors")["text00/hidden"].astype("f4")
    assert "tick_power=-" in precision_advice(states, round(np.log2(states.std() / 32)))
    assert precision_advice(states, -5) is None


def test_a_coarse_step_warns_once_and_suggests_a_good_one(writer, rng):
    vectors = rng.normal(size=(3, 512)) / 512**0.5
    with pytest.warns(PrecisionWarning, match="'0'.*tick_power=-10") as caught:
        for number, vector in enumerate(vectors):
            writer.write(str(number), vector)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_constant_that_rounds_to_zero_warns(writer):
    with pytest.warns(PrecisionWarning, match="0.01, rounds to zero"):
        writer.write("a", np.full((9, 3), 0.01))


def test_no_warning_where_nothing_is_lost(writer, rng):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        writer.write("fine", rng.normal(size=512) / 512**0.5, tick_power=-10)
        writer.write("constant", np.full(9, 0.3))
        writer.write("one-hot", np.eye(100))


RELATIVE_LOSSES = {
    name: LOSSES[name][0]
    for name in LOSSES
    if name not in ("one huge token", "few small values", "uneven times", "with an offset")
} | {
    "beside a large one": np.c_[noise(300, 5), 1000 * noise(300)],
    "beside a huge constant": np.c_[np.full(300, 1.7e9), noise(300, 6)],
    "with an offset": np.c_[noise(300, 9), 20 + noise(300) / 100],
    "frames of all sizes": np.c_[noise(300, 9), noise(300) / 500] * np.exp(2 * noise(300, 1)),
    "one frame with a huge token": with_huge_token(noise(100, 576))[None],
    "beside dead columns": np.c_[noise(300, 30), noise(300, 12) * 1e-30, noise(300) / 100],
}


@pytest.mark.parametrize("store", [write, write_transposed, write_pieces, extract, convert])
@pytest.mark.parametrize("name", RELATIVE_LOSSES)
def test_a_relative_error_warns_where_it_wipes_out_a_column(path, store, name):
    with pytest.warns(PrecisionWarning, match="'x': (column|it rises)") as caught:
        store(path, RELATIVE_LOSSES[name], relative_error=0.025)
    assert len(caught) == 1 and "tick_power" not in str(caught[0].message)


@pytest.mark.parametrize("name", ["small columns", "one small column", "rank 3", "episodes"])
def test_the_suggested_relative_error_keeps_the_column(name):
    values = LOSSES[name][0]
    for advice in (precision_advice(values, -5), relative_advice(values, 0.025)):
        assert relative_advice(values, float(re.search(r"error=(\S+) ", advice)[1])) is None


def test_small_values_get_the_usual_relative_error_suggested(writer):
    with pytest.warns(PrecisionWarning, match="relative_error=0.01 or"):
        writer.write("x", noise(50, 384, scale=1e-4))


@pytest.mark.parametrize(
    "values",
    [
        noise(200, 300, scale=1e-20),
        noise(200, 30) * np.exp(5 * noise(200, 1)),
        np.maximum(noise(200, 300) - 1, 0),
        np.c_[noise(200, 30), np.full(200, 0.3), np.zeros(200), noise(200) * 1e-30],
        np.r_[fbank(100), np.zeros((900, 80))],
        np.tile(np.r_[-76.46, noise(12) * 1e-5], (90, 1)),
        np.zeros((50, 4)),
        np.sin(np.arange(9000) / 500) * 3,
        with_huge_token(noise(100, 576)),
    ],
    ids=range(9),
)
def test_what_a_relative_error_keeps_well_gives_no_warning(path, values):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(path, values, relative_error=0.025)
        write_pieces(path, values, relative_error=0.025)


@pytest.mark.parametrize("error", [0.025, 0.01])
def test_real_model_outputs_give_no_warning_at_a_relative_error(shared_data, error):
    folder = shared_data / "features"
    arrays = [array for file in folder.glob("*.safetensors") for array in tensors(file).values()]
    embeddings = np.load(folder / "embeddings.npy")
    arrays += [embeddings, *embeddings.reshape(30, 100, -1), *embeddings[:30]]
    assert len(arrays) == 97 and not any(relative_advice(array, error) for array in arrays)


def test_a_late_array_is_checked_at_a_relative_error(path, rng):
    values = LOSSES["one small column"][0]
    with Writer(path, relative_error=0.025) as writer:
        for number in range(20):
            writer.write(str(number), rng.normal(size=values.shape))
        with pytest.warns(PrecisionWarning, match="'late'.*column 40"):
            writer.write("late", values)


@pytest.mark.parametrize("options", [{"codec": "grid"}, {"relative_error": 0.025}])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("store", [write, write_pieces, extract])
def test_narrow_floats_are_checked_too(path, store, dtype, options):
    with pytest.warns(PrecisionWarning, match="column 40"):
        store(path, LOSSES["one small column"][0].astype(dtype), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        store(path.parent / "b" / "b.lca", noise(300, 20).astype(dtype), **options)


@pytest.mark.filterwarnings("ignore::featstore.PrecisionWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("error", [0.025, 0.9])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_largest_floats_overflow_nothing_in_the_check(path, dtype, error):
    values = (np.sign(noise(100, 20)) * 3.38e38).astype(dtype)
    with Writer(path, relative_error=error) as writer:
        writer.write("a", values)
    wide = values.astype(np.float64)
    errors = np.linalg.norm(featstore.open(path)["a"] - wide, axis=1)
    assert (errors <= error * np.linalg.norm(wide, axis=1)).all()
