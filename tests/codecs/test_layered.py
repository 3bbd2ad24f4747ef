"""A relative error bounds each vector of an array with three or more axes, on every path."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import featstore
from featstore import groups
from featstore.codecs.arrays import Choice
from featstore.codecs.chunks import RELATIVE, VECTORS
from featstore.encoding.measuring import record_errors

ERROR = 0.025
# From (tokens, layers, width) to each form in which models give their states, with its time axis.
FORMS = {
    "one layer of a batch of one": (lambda states: states[None, :, 2], 0),
    "tokens first": (lambda states: states, 0),
    "layers first": (lambda states: states.swapaxes(0, 1), 0),
    "layers first, tokens as time": (lambda states: states.swapaxes(0, 1), 1),
    "stacked with the batch axis": (lambda states: states.swapaxes(0, 1)[:, None], 0),
    "stacked with the batch axis, tokens as time": (lambda s: s.swapaxes(0, 1)[:, None], 2),
}


def states_of(rng, tokens=60, layers=6, width=96):
    """Layers that grow and change little, with massive activations and vectors of zeros."""
    states = rng.normal(size=(tokens, 1, width)) * rng.uniform(0.5, 2, (tokens, 1, 1))
    states = states + 0.25 * np.cumsum(rng.normal(size=(tokens, layers, width)), axis=1)
    states *= 2.0 ** np.arange(layers)[:, None]
    states[0, 1:-1, :2] = 20_000
    states[5], states[7, 2] = 0, 0
    return states.astype(np.float32)


def assert_within(got, given, error=ERROR):
    assert got.shape == given.shape
    got, given = got.astype(float), given.astype(float)
    assert (np.linalg.norm(got - given, axis=-1) <= error * np.linalg.norm(given, axis=-1)).all()


def written(path, array, **settings):
    with featstore.Writer(path, relative_error=ERROR) as writer:
        writer.write("a", array, **settings)
    return featstore.open(path)


@pytest.mark.parametrize("dtype", ["float32", "float64", bfloat16, "float16", ">f2"])
@pytest.mark.parametrize("form", FORMS)
def test_each_vector_keeps_the_bound_also_when_cast_back(tmp_path, rng, form, dtype):
    arrange, axis = FORMS[form]
    given = arrange(states_of(rng)).astype(dtype)
    store = written(tmp_path / "0.lca", given, time_axis=axis)
    assert_within(store["a"], given)
    assert_within(store.read("a", dtype=given.dtype.newbyteorder("=")), given)
    assert (store["a"] != given).mean() > 0.9


@pytest.mark.parametrize("dtype", [bfloat16, "float16"])
@pytest.mark.parametrize("error", [0.025, 0.003, 0.0005])
def test_frames_and_packed_rows_keep_the_bound_when_cast_back(tmp_path, rng, dtype, error):
    given = rng.normal(size=(500, 96)).astype(dtype)
    given[0] = np.linspace(60_000, 65_500, 96)  # Rounding up would overflow float16.
    with featstore.Writer(tmp_path / "0.lca", relative_error=error) as writer:
        writer.write("a", given)
        writer.write_many(range(500), given)
    store = featstore.open(tmp_path)
    assert_within(store.read("a", dtype=dtype), given, error)
    assert_within(store.take(range(1, 501), dtype=dtype).features, given, error)


@pytest.mark.parametrize("form", ["tokens first", "layers first", "layers first, tokens as time"])
def test_layers_get_the_values_that_they_would_apart_in_fewer_bytes(tmp_path, rng, form):
    states, (arrange, axis) = states_of(rng, tokens=100, layers=12), FORMS[form]
    apart = [written(tmp_path / f"{n}.lca", states[:, n])["a"] for n in range(12)]
    size = sum(path.stat().st_size for path in tmp_path.glob("*.lca"))
    stacked = written(tmp_path / "stacked.lca", arrange(states), time_axis=axis)
    assert np.array_equal(stacked["a"], arrange(np.stack(apart, 1)))
    assert (tmp_path / "stacked.lca").stat().st_size < 0.8 * size


def test_unrelated_layers_take_no_more_room_than_apart(rng):
    states = (rng.normal(size=(200, 4, 128)) + 5 * rng.normal(size=128)).astype(np.float32)
    choice = Choice(relative_error=ERROR)
    apart = sum(sum(choice.encode(states[:, n], 0).sizes()) for n in range(4))
    assert sum(choice.encode(states, 0).sizes()) <= 1.002 * apart


@pytest.mark.parametrize(
    ("shape", "axis", "codec"),
    [
        ((3, 2, 64), 0, VECTORS),
        ((3, 2, 64), 1, VECTORS),
        ((3, 2, 64), 2, RELATIVE),
        ((3, 2, 63), 0, RELATIVE),
        ((3, 64), 0, RELATIVE),
    ],
)
def test_only_a_wide_last_axis_that_is_not_time_holds_vectors(shape, axis, codec):
    assert Choice(relative_error=ERROR).encode(np.ones(shape), axis).layout.codec == codec


@pytest.mark.parametrize("dtype", ["float32", "float16", bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_a_slice_in_any_dtype_equals_that_of_the_whole(tmp_path, rng, form, dtype):
    arrange, axis = FORMS[form]
    store = written(tmp_path / "0.lca", arrange(states_of(rng)), time_axis=axis, chunk_frames=25)
    whole = store["a"].astype(dtype)
    for start, stop in [(0, 1), (1, 2), (2, 5), (5, 6), (20, 55)]:
        wanted = whole[(slice(None),) * axis + (slice(start, stop),)]
        assert store.read("a", start, stop, dtype=dtype).tobytes() == wanted.tobytes()


def test_batches_crop_stacked_layers(tmp_path, rng):
    store = written(tmp_path / "0.lca", states_of(rng))
    (batch,) = store.batches([[0, 0, 0]], crop=16, dtype=bfloat16)
    whole = store["a"].astype(bfloat16)
    for window, start in zip(batch.features, batch.starts, strict=True):
        assert np.array_equal(window, whole[start : start + 16])


@pytest.mark.parametrize("form", FORMS)
def test_pieces_give_what_the_whole_does(tmp_path, rng, form):
    arrange, axis = FORMS[form]
    given = arrange(states_of(rng, tokens=200)).astype(bfloat16)
    with featstore.Writer(tmp_path / "0.lca", relative_error=ERROR) as writer:
        writer.write("whole", given, time_axis=axis)
        writer.write_pieces("pieces", np.array_split(given, 7, axis), time_axis=axis)
    store = featstore.open(tmp_path)
    assert np.array_equal(store["pieces"], store["whole"])


def test_rows_and_fields_of_rows_keep_the_bound(tmp_path, rng):
    rows = np.stack([states_of(rng, tokens=8, layers=3, width=64) for _ in range(20)])
    with featstore.Writer(tmp_path / "arrays.lca", relative_error=ERROR) as writer:
        writer.write_many(range(20), rows)
    fields = {"h": {"relative_error": ERROR}}
    with featstore.Writer(tmp_path / "samples.lca", fields=fields) as writer:
        writer.write_many(range(20), {"h": rows, "label": np.arange(20)})
    sources = ((str(n), n) for n in range(20))
    report = featstore.extract(
        sources, rows.__getitem__, tmp_path / "job", jobs=0, relative_error=ERROR
    )
    assert report.written == 20
    for store in (
        featstore.open(tmp_path / "arrays.lca"),
        featstore.open(tmp_path / "samples.lca").field("h"),
        featstore.open(tmp_path / "job"),
    ):
        assert_within(np.stack([store[str(n)] for n in range(20)]), rows)


@pytest.mark.parametrize("source", ["records", "large records", "packed rows"])
def test_convert_keeps_the_bound_and_upkeep_keeps_the_values(tmp_path, rng, monkeypatch, source):
    shape = (8, 3, 64) if source == "packed rows" else (400, 6, 96)
    rows = np.stack([states_of(rng, *shape) for _ in range(20 if shape[0] == 8 else 2)])
    rows = rows.astype(bfloat16)
    with featstore.Writer(tmp_path / "exact.lca") as writer:
        if source == "packed rows":
            writer.write_many(range(len(rows)), rows)
        else:
            writer.write("0", rows[0]), writer.write("1", rows[1])
    if source == "large records":
        monkeypatch.setattr(groups, "PIECE_BYTES", 2**16)
    out = tmp_path / "out"
    report = featstore.convert(tmp_path / "exact.lca", out, relative_error=ERROR, jobs=0)
    assert not report.failed
    assert 0 < report.largest_relative_error <= ERROR
    store = featstore.open(out)
    assert_within(np.stack([store.read(str(n), dtype=bfloat16) for n in range(len(rows))]), rows)
    before = store["1"]
    featstore.remove(out, ["0"])
    featstore.compact(out)
    assert featstore.verify(out).intact == len(rows) - 1
    store = featstore.open(out)
    assert np.array_equal(store["1"], before)
    assert store.info("1").relative_error == ERROR


def test_a_conversion_notices_one_small_vector_that_is_off(rng):
    given = states_of(rng)
    got = given.copy()
    got[9, 0] *= 1.1
    layout = Choice(relative_error=ERROR).layouts(given.shape, given.dtype, 0)[0]
    record_errors(layout._replace(codec=RELATIVE), [(got, given)], "a")
    with pytest.raises(featstore.CorruptError, match="does not read back the same"):
        record_errors(layout, [(got, given)], "a")


@pytest.mark.parametrize(
    ("dtype", "value"), [("f4", np.nan), ("f4", np.inf), ("f4", 1e-44), ("f8", 1e-60)]
)
def test_an_array_with_a_vector_that_has_no_step_is_exact(tmp_path, rng, dtype, value):
    given = states_of(rng).astype(dtype)
    given[9, 3] = value
    assert written(tmp_path / "0.lca", given)["a"].tobytes() == given.tobytes()


def test_only_a_column_that_is_lost_in_most_vectors_gives_a_warning(tmp_path, rng):
    given = states_of(rng)[1:]
    given[:, 0] *= 1e-3  # The suite turns a warning about this small layer into an error.
    written(tmp_path / "0.lca", given)
    given[..., 3] *= 1e-3
    with pytest.warns(featstore.PrecisionWarning, match="column 3 is so small"):
        written(tmp_path / "1.lca", given)


def test_a_column_that_is_lost_in_one_layer_of_a_long_text_gives_a_warning(tmp_path, rng):
    given = states_of(rng, tokens=200)
    written(tmp_path / "0.lca", given)
    layers_first = rng.normal(size=(40, 8, 64))
    layers_first[:, 0, 0] = 20_000  # One token's other values are small in every layer.
    written(tmp_path / "1.lca", layers_first)
    given[:, 5, 3] *= 1e-3
    with pytest.warns(featstore.PrecisionWarning, match=r"column \(5, 3\) is so small"):
        written(tmp_path / "2.lca", given)


@pytest.mark.parametrize("shape", [(1, 25, 64), (25, 1, 64), (1, 1, 25, 64)], ids=str)
def test_the_layers_of_one_token_give_no_warning(tmp_path, rng, shape):
    given = rng.normal(size=shape)
    given[..., 0] = 20_000  # as in a language model's first token
    written(tmp_path / "0.lca", given)  # The suite turns a warning into an error.
    with (
        featstore.Writer(tmp_path / "1.lca", relative_error=0.025) as writer,
        pytest.warns(featstore.PrecisionWarning, match="is so small"),
    ):
        writer.write_pieces("many tokens", [given] * 30)
