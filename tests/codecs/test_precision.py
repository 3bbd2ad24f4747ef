"""The default precision: a step is chosen for each array, and a step that is given is tested."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import PrecisionWarning, UsageError, Writer
from samples import assert_same, fbank, on_grid, run_cli, voice


def noise(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape)


def beside(column):
    return np.c_[fbank(len(column), 9), column]


def passes_the_three_tests(values, tick_power):
    """The rule of docs/step.md, by sorting. A median of an even count is the lower one."""
    step, noise_share = 2.0**tick_power, 2.0 ** (-49 if values.itemsize == 8 else -20)
    wide = values.astype(np.float64 if values.itemsize == 8 else np.float32)
    frames = wide.reshape(len(values), -1)
    rows = frames.T if frames.shape[1] == 1 else frames
    if any(
        np.mean(row[row != 0].astype("f8") ** 2) < (16 * step) ** 2 for row in rows if row.any()
    ):
        return False

    def median(numbers):
        return np.sort(numbers)[(len(numbers) - 1) // 2] if len(numbers) else np.inf

    moves, noise = np.diff(frames, axis=0), noise_share * abs(frames[1:])
    is_noise = (moves != 0) & (abs(moves) <= noise)
    if (is_noise & (abs(np.cumsum(moves * is_noise, 0, "f8")) > 4 * noise)).any():
        is_noise[:] = False  # They add up, so they are a drift.
    for column, changes, counts in zip(frames.T, abs(moves).T, ~is_noise.T, strict=True):
        changes = changes[counts & (changes != 0)]
        if median(abs(column[column != 0])) < 8 * step or median(changes) < 2 * step:
            return False
    return True


def safe_tick_power(values):
    largest = float(abs(values.astype(np.float64)).max())
    for power in range(-5, -21, -1):
        if not largest < 2.0 ** (power + (23 if power == -5 else 15)):
            return None
        if passes_the_three_tests(values, power):
            return power
    return None


def random_array(rng):
    shapes = [(40, 8), (300, 21), (1, 80), (2, 16), (7, 600), (900, 9), (50, 7), (700,), (9, 4, 5)]
    shape = shapes[rng.integers(len(shapes))]
    values = rng.normal(size=shape)
    if rng.random() < 0.3:
        values = values.cumsum(0)
    if rng.random() < 0.3:  # columns, or frames, of different sizes
        values *= np.exp(
            rng.normal(
                size=shape[1:] if rng.random() < 0.5 else shape[:1] + (1,) * (len(shape) - 1)
            )
        )
    values = values * 10 ** rng.uniform(-7, 4) + rng.choice([0, 0, 1, -10, 1e3, 1e6])
    if rng.random() < 0.3:
        values[rng.random(shape) < 0.6] = 0
    if rng.random() < 0.05:
        values.flat[-1] = rng.choice([np.nan, np.inf])
    dtype = rng.choice(["f4", "f4", ">f4", "f8", "f8", "f2", "bfloat16"])
    with np.errstate(over="ignore"):
        return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def assert_stored(store, id, values, tick_power):
    assert store.info(id).tick_power == tick_power
    if tick_power is None:
        got = store[id]
        assert got.dtype == values.dtype.newbyteorder("=") and got.shape == values.shape
        assert got.tobytes() == values.astype(got.dtype).tobytes()
    else:
        assert_same(store[id], on_grid(values, tick_power))


@pytest.mark.parametrize("codec", ["auto", "grid"])
def test_an_array_gets_the_coarsest_step_that_passes_or_is_exact(native, path, rng, codec):
    arrays = {str(number): random_array(rng) for number in range(250)}
    with Writer(path, codec=codec) as writer:
        for id, values in arrays.items():
            writer.write(id, values)
    store, powers = featstore.open(path), set()
    for id, values in arrays.items():
        is_matrix = values.ndim == 2 and values.shape[1] >= 8 and values.itemsize >= 4
        power = safe_tick_power(values) if is_matrix or codec == "grid" else None
        assert_stored(store, id, values, power)
        powers.add(power)
    assert {None, -5} < powers and len(powers) > 8


@pytest.mark.parametrize("codec", ["auto", "grid"])
def test_pieces_give_the_bytes_of_the_whole_array(tmp_path, rng, codec):
    with Writer(tmp_path / "a", codec=codec) as whole, Writer(tmp_path / "b", codec=codec) as cut:
        for id in map(str, range(120)):
            values = random_array(rng).T
            whole.write(id, values, time_axis=-1, chunk_frames=64)
            pieces = np.array_split(values, rng.integers(1, 9), axis=-1)
            cut.write_pieces(id, iter(pieces), time_axis=-1, chunk_frames=64)
    assert (tmp_path / "a.lca").read_bytes() == (tmp_path / "b.lca").read_bytes()


def test_every_value_of_a_long_array_is_tested(writer, path):
    values = np.tile(fbank(500), (20, 1))
    values[-1] = 0.3
    writer.write("a", values)
    assert_stored(featstore.open(path), "a", values, -6)


def write(path, values, **options):
    with Writer(path / "a", **options) as writer:
        writer.write("x", values)
    return featstore.open(path)


def write_pieces(path, values, **options):
    with Writer(path / "a", **options) as writer:
        writer.write_pieces("x", np.array_split(values, 7))
    return featstore.open(path)


def write_field(path, values, **options):
    with Writer(path / "a", fields={"f": {"codec": "auto", **options}}) as writer:
        writer.write("x", {"f": values})
    return featstore.open(path).field("f")


def extract(path, values, **options):
    featstore.extract([("x", values)], np.asarray, path / "store", 0, **options)
    return featstore.open(path / "store")


def convert(path, values, **options):
    np.save(path / "x.npy", values)
    featstore.convert(path / "x.npy", path / "store", 0, **options)
    return featstore.open(path / "store")


def lhotse_array_writer(path, values, **options):
    from featstore.lhotse import FeatstoreArrayWriter

    with FeatstoreArrayWriter(path / "a", **options) as writer:
        writer.store_array("x", values)
    return featstore.open(path)


def unit_vectors(count=100):
    vectors = noise(count, 384).astype("f4")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def posteriors():
    scores = np.exp(noise(300, 500, scale=2) + 7 * np.eye(500)[:300])
    return (scores / scores.sum(1, keepdims=True)).astype("f4")


def power_spectrum():
    frames = np.lib.stride_tricks.sliding_window_view(voice(16_000), 512)[::128] * np.hanning(512)
    return (abs(np.fft.rfft(frames)) ** 2).astype("f4")


# Each with the step that it gets by default. Release 2 rounded them all to 1/32.
KINDS = {
    "log-mel": (fbank(300), -5),
    "embeddings": (unit_vectors(), -9),
    "one embedding": (unit_vectors()[0], None),
    "waveform": (voice(8000), None),
    "power spectrum": (power_spectrum(), None),
    "posteriors": (posteriors(), None),
    "soft labels": (np.eye(10)[np.arange(100) % 10] * 0.9 + 0.01, -10),
    "boxes": (abs(noise(100, 4)).astype("f4"), None),
    "float16 latents": (noise(8, 64, 64).astype("f2"), None),
    "float16 matrix": (fbank(100).astype("f2"), None),
    "smooth track": (np.sin(np.arange(900) / 100), None),
    "column of times": (beside(1 + np.arange(900) / 100), -8),
    "times since 1970": (beside(1.7e9 + np.arange(900) / 100), None),
    "mostly still joint": (beside(np.r_[np.full(200, -1.0), noise(100) / 100 - 1]), -8),
    "latitude": (beside(48.8566 + np.arange(200) * 1e-5).astype("f4"), None),
    "time of day": (beside(43_200 + np.arange(200) / 100).astype("f4"), None),
    "float noise": (beside(np.float32(-76.46) * (1 + noise(900) * 1e-7)).astype("f4"), -5),
    "with a NaN": (beside(np.r_[noise(99), np.nan]), None),
}


@pytest.mark.parametrize("store", [write, write_pieces, write_field, extract, lhotse_array_writer])
def test_every_way_in_has_the_same_default(tmp_path, store):
    for number, (values, tick_power) in enumerate(KINDS.values()):
        assert_stored(store(tmp_path / str(number), values), "x", values, tick_power)


@pytest.mark.parametrize("codec", ["lilcom", "grid"])
@pytest.mark.parametrize("store", [write, write_pieces, write_field, extract, convert])
def test_a_codec_with_no_step_chooses_one_for_any_shape(tmp_path, store, codec):
    arrays = unit_vectors()[0], noise(50, 6, 5, scale=0.1).astype("f2"), fbank(90, 3)
    for number, values in enumerate(arrays):
        (folder := tmp_path / str(number)).mkdir()
        stored = store(folder, values, codec=codec)
        assert stored.info("x").codec == codec
        assert_stored(stored, "x", values, safe_tick_power(values))


@pytest.mark.parametrize("store", [write, write_pieces, extract, convert])
def test_with_no_safe_step_grid_is_exact_and_lilcom_warns(tmp_path, store):
    for folder in ("grid", "lilcom"):
        (tmp_path / folder).mkdir()
    values = posteriors()
    assert_stored(store(tmp_path / "grid", values, codec="grid"), "x", values, None)
    with pytest.warns(PrecisionWarning, match=r"'x': it has no safe step.*2\*\*-20"):
        assert_stored(store(tmp_path / "lilcom", values, codec="lilcom"), "x", values, -20)


@pytest.mark.parametrize(("largest", "tick_power"), [(100, -16), (2**18, -4), (2**23 - 0.25, 1)])
def test_the_finest_step_of_lilcom_holds_the_largest_value(tmp_path, largest, tick_power):
    values = noise(100, 9) * largest / 1e4
    values[0, 0], values[1] = largest, values[1] / (1e4 if largest == 100 else 1)
    with pytest.warns(PrecisionWarning):
        assert_stored(write(tmp_path, values, codec="lilcom"), "x", values, tick_power)


def test_lilcom_refuses_to_blur_an_array_for_one_huge_value(tmp_path):
    with pytest.raises(UsageError, match="holds 1e.10"):
        write(tmp_path, np.r_[fbank(90), np.full((9, 80), -1e10)], codec="lilcom")


def test_lhotses_own_reader_reads_a_step_that_was_chosen(tmp_path):
    from lhotse.features.io import LilcomChunkyReader

    from featstore.lhotse import FeatstoreWriter

    with FeatstoreWriter(tmp_path / "a") as writer:
        vectors = writer.write("vectors", unit_vectors())
        with pytest.warns(PrecisionWarning):
            odds = writer.write("odds", posteriors())
    reader = LilcomChunkyReader(writer.storage_path)
    assert_same(reader.read(vectors), on_grid(unit_vectors(), -9))
    assert_same(reader.read(odds), on_grid(posteriors(), -20))


def test_rows_are_exact_by_default(tmp_path):
    vectors, ids = unit_vectors(300), [str(number) for number in range(300)]
    with Writer(tmp_path / "written" / "a") as writer:
        writer.write_many(ids, vectors)
        writer.write_many(["short", "long"], [fbank(20), fbank(30)])
    items = zip(ids, range(300), strict=True)
    report = featstore.extract(items, vectors.__getitem__, tmp_path / "computed", 0, batch_size=50)
    assert (report.packed, report.largest_error) == (300, 0)
    for folder in ("written", "computed"):
        assert_same(featstore.open(tmp_path / folder).read_batch(ids)[0], vectors)
    assert_same(featstore.open(tmp_path / "written")["long"], fbank(30))


@pytest.mark.parametrize(("rows", "tick_power"), [(unit_vectors(), -9), (posteriors(), None)])
def test_grid_chooses_a_step_for_each_pack(path, rows, tick_power):
    with Writer(path, codec="grid") as writer:
        writer.write_many(range(len(rows)), rows)
    assert_stored(featstore.open(path), "7", rows[7], tick_power)


@pytest.mark.parametrize("rise", [0.001, 0.03])
def test_a_band_that_leaves_the_floor_of_a_logarithm_keeps_the_usual_step(tmp_path, rise):
    values = fbank(300) + 5
    values[:, 60:] = -23.026
    values[150, 70] += rise
    assert_stored(write(tmp_path, values), "x", values, -5)


def test_a_slow_column_is_kept_although_it_rests_on_the_lowest_value(tmp_path):
    values = beside(np.r_[np.full(200, -30.0), np.arange(100) / 100 - 30])
    assert_stored(write(tmp_path, values), "x", values, -8)


def speech_variants(samples):
    import soxr

    silence = np.zeros(2 * len(samples), np.float32)
    telephone = soxr.resample(soxr.resample(samples, 16_000, 8000), 8000, 16_000)
    return np.r_[silence, samples, silence], np.clip(samples * 10, -1, 1), telephone


@pytest.mark.slow
def test_real_speech_has_the_bytes_of_lhotses_step(shared_data, tmp_path):
    import soundfile
    from lhotse import Fbank

    files = sorted((shared_data / "speech").glob("*.flac"))
    recordings = [soundfile.read(file, dtype="float32")[0] for file in files]
    recordings += [one for samples in recordings[::10] for one in speech_variants(samples)]
    with Writer(tmp_path / "a") as chosen, Writer(tmp_path / "b", tick_power=-5) as fixed:
        for number, samples in enumerate(recordings):
            features = Fbank().extract(samples, 16_000)
            assert chosen.write(str(number), features) == fixed.write(str(number), features)
    assert len(recordings) == 156
    assert (tmp_path / "a.lca").read_bytes() == (tmp_path / "b.lca").read_bytes()


def test_the_commands_own_features_keep_their_fixed_step(tmp_path):
    import soundfile

    soundfile.write(tmp_path / "tone.wav", np.sin(np.arange(16_000) * 0.3) / 2, 16_000, "FLOAT")
    result = run_cli("extract", tmp_path / "tone.wav", "-o", tmp_path / "a", "-j", 0)
    assert result.exit_code == 0 and "Warning" not in result.output
    assert featstore.open(tmp_path / "a").info("tone").tick_power == -5
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        options = "-o", tmp_path / "b", "-j", 0, "--tick-power", 2
        assert "the step of 4" in run_cli("extract", tmp_path / "tone.wav", *options).output


# Each with what its warning says at a step of 1/32.
LOSSES = {
    "small columns": (
        np.c_[noise(200, 6, scale=0.003), np.sign(noise(200))],
        "column 0 has values",
    ),
    "with outliers": (beside(np.r_[500, -500, noise(298) / 200]), "column 9 has values"),
    "mostly zero": (beside(np.r_[np.zeros(200), noise(100) / 200]), "column 9 has values"),
    "small constant": (beside(np.full(300, 0.01)), "column 9 has values"),
    "rank 3": (noise(90, 5, 4) * np.where(np.arange(20) == 9, 0.01, 1).reshape(5, 4), r"\(2, 1\)"),
    "half precision": (beside(noise(90) / 100).astype("f2"), "column 9 has values"),
    "with an offset": (beside(20 + noise(300) / 100), "column 9 mostly changes by under 0.0625"),
    "times": (np.arange(5000) / 100, "the array mostly changes"),
    "episodes": (beside(np.arange(700) % 100 / 30), "column 9 mostly changes"),
    "a quiet frame": (np.r_[fbank(50), noise(1, 80) / 10, fbank(9)], "frame 50 has a root mean"),
    "one embedding": (unit_vectors()[0], "the array has values"),
}


@pytest.mark.parametrize("store", [write, write_pieces, write_field, extract, convert])
@pytest.mark.parametrize("name", LOSSES)
def test_a_step_that_is_given_is_used_and_warns_of_a_loss(tmp_path, store, name):
    values, message = LOSSES[name]
    with pytest.warns(PrecisionWarning, match=f"'x'.*{message}") as caught:
        assert_stored(store(tmp_path, values, tick_power=-5), "x", values, -5)
    assert len(caught) == 1


def test_there_is_one_warning_for_each_shape_of_frame(path):
    with Writer(path, tick_power=-5) as writer:
        for number in range(500):
            writer.write(f"fine{number}", fbank(40, 16))
        with pytest.warns(PrecisionWarning) as caught:
            for number, shape in enumerate([(9, 16), (30, 16), (9, 20), (5, 20)]):
                writer.write(str(number), noise(*shape) / 50)
            writer.write_many(range(10, 110), unit_vectors())
    assert [str(one.message).split("'")[1] for one in caught] == ["0", "2", "10"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "values",
    [
        np.r_[fbank(100), np.full((900, 80), -23.026)],
        np.r_[fbank(100), np.zeros((900, 80))],
        np.maximum(noise(200, 300, scale=3) - 3, 0),
        np.c_[fbank(200, 5), np.full(200, 0.3), np.zeros(200), np.arange(200)],
        on_grid(noise(200, 9) / 30),
        np.eye(100),
        np.tile(np.array([60_000, -60_000], "f2"), 50),
    ],
    ids=["floor", "padded", "sparse", "constants", "on the grid", "one-hot", "float16"],
)
@pytest.mark.parametrize("store", [write, write_pieces])
def test_what_a_step_keeps_well_gives_no_warning(tmp_path, store, values):
    assert_stored(store(tmp_path, values, tick_power=-5), "x", values, -5)  # A warning is an error.


@pytest.mark.parametrize("tick_power", [-5, -10])
@pytest.mark.parametrize("store", [write, write_field, extract, convert, lhotse_array_writer])
def test_a_step_beside_a_relative_error_is_refused(tmp_path, store, tick_power):
    with pytest.raises(UsageError, match="leave out tick_power"):
        store(tmp_path, fbank(9), tick_power=tick_power, relative_error=0.05)


def test_the_largest_error_of_a_pack_outlasts_a_later_record(tmp_path):
    def embed(numbers):
        return noise(len(numbers), 16) if numbers[0] == 0 else [np.arange(n) for n in numbers]

    items = [(str(number), number) for number in range(200)]
    report = featstore.extract(items, embed, tmp_path, 0, batch_size=100, relative_error=0.01)
    stored = featstore.open(tmp_path).take(range(100)).features
    assert report.packed == 100
    assert report.largest_error == pytest.approx(abs(stored - noise(100, 16)).max())


@pytest.mark.parametrize("fields", [None, {"x": {"codec": "grid"}, "y": {"time_axis": 1}}])
def test_a_store_that_recorded_the_old_default_resumes(tmp_path, fields):
    def run(count, **options):
        def compute(_):
            return {"x": unit_vectors(), "y": fbank(9)} if fields else unit_vectors()

        items = [(str(number), number) for number in range(count)]
        return featstore.extract(items, compute, tmp_path, 0, fields=fields, **options)

    run(2)
    settings = tmp_path / "featstore.json"
    old = settings.read_text().replace('"tick_power": null', '"tick_power": -5')
    assert old != settings.read_text()
    settings.write_text(old)
    report, store = run(3), featstore.open(tmp_path)
    assert (report.skipped, report.written) == (2, 1)
    assert_stored(store.field("x") if fields else store, "2", unit_vectors(), -9)
    with pytest.raises(UsageError, match="tick_power"):
        run(4, tick_power=-8)


def with_huge_token(states):
    states[0, ::50] = 20_000
    return states


RELATIVE_LOSSES = {
    name: LOSSES[name][0]
    for name in ("small columns", "with outliers", "mostly zero", "small constant", "rank 3")
} | {
    "beside a large one": np.c_[noise(300, 5), 1000 * noise(300)],
    "beside a huge constant": np.c_[np.full(300, 1.7e9), noise(300, 6)],
    "frames of all sizes": np.c_[noise(300, 9), noise(300) / 500] * np.exp(2 * noise(300, 1)),
    "beside dead columns": np.c_[noise(300, 30), noise(300, 12) * 1e-30, noise(300) / 100],
}


@pytest.mark.parametrize("store", [write, write_pieces, write_field, extract, convert])
@pytest.mark.parametrize("name", RELATIVE_LOSSES)
def test_a_relative_error_warns_of_a_column_that_rounds_to_zero(tmp_path, store, name):
    values = RELATIVE_LOSSES[name]
    with pytest.warns(PrecisionWarning, match="'x': .*column .* mostly rounds to zero") as caught:
        stored = store(tmp_path, values, relative_error=0.025)["x"]
    assert len(caught) == 1
    assert ((stored == 0).sum(0) - (values == 0).sum(0) > 0.7 * (values != 0).sum(0)).any()


@pytest.mark.parametrize(
    "values",
    [
        noise(200, 300, scale=1e-20),
        noise(200, 30) * np.exp(5 * noise(200, 1)),
        np.maximum(noise(200, 300) - 1, 0),
        np.c_[noise(200, 30), np.full(200, 0.3), np.zeros(200), noise(200) * 1e-30],
        beside(20 + noise(300) / 100),
        np.zeros((50, 4)),
        np.sin(np.arange(9000) / 500) * 3,
        with_huge_token(noise(100, 576)),
        noise(3, 4096),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("store", [write, write_pieces])
def test_what_a_relative_error_keeps_well_gives_no_warning(tmp_path, store, values):
    assert store(tmp_path, values, relative_error=0.025).info("x").relative_error == 0.025


def tensors(file):
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    dtypes = {"BF16": ml_dtypes.bfloat16, "F32": "<f4"}
    return {
        name: np.frombuffer(data[start:][slice(*t["data_offsets"])], dtype).reshape(t["shape"])
        for name, t in json.loads(data[8:start]).items()
        if (dtype := dtypes.get(t.get("dtype")))
    }


@pytest.mark.parametrize("error", [0.025, 0.01])
def test_real_model_outputs_give_no_warning_at_a_relative_error(shared_data, path, error):
    folder = shared_data / "features"
    arrays = [array for file in folder.glob("*.safetensors") for array in tensors(file).values()]
    embeddings = np.load(folder / "embeddings.npy")
    arrays += [embeddings, *embeddings.reshape(30, 100, -1), *embeddings[:30]]
    with Writer(path, relative_error=error) as writer:
        for number, array in enumerate(arrays):
            writer.write(str(number), array)
    assert len(featstore.open(path)) == 97


@pytest.mark.parametrize(
    "options", [{"codec": "grid", "tick_power": -5}, {"relative_error": 0.025}]
)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("store", [write, write_pieces, extract])
def test_narrow_floats_are_tested_too(tmp_path, store, dtype, options):
    with pytest.warns(PrecisionWarning, match="column 9"):
        store(tmp_path / "a", beside(noise(90) / 100).astype(dtype), **options)
    store(tmp_path / "b", fbank(300, 20).astype(dtype), **options)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("error", [0.025, 0.9])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_largest_floats_overflow_nothing_in_the_tests(tmp_path, dtype, error):
    values = (np.sign(noise(100, 20)) * 3.38e38).astype(dtype)
    wide = values.astype(np.float64)
    errors = np.linalg.norm(write(tmp_path, values, relative_error=error)["x"] - wide, axis=1)
    assert (errors <= error * np.linalg.norm(wide, axis=1)).all()
