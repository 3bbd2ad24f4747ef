"""Samples: writing dicts, and reading them by id, by field and in batches."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import CorruptError, UsageError, Writer
from featstore.format.sample import parse_sample_key
from featstore.store.store import view_of
from samples import assert_same, fbank, flip, on_grid, padded, run_cli, write_archive

ROUNDED = {"mel": {"tick_power": -5}}


def sample(n):
    return {
        "mel": fbank(40 + 12 * n, 8, seed=n),
        "codes": np.arange(10 + 3 * n, dtype=np.int16) + 100 * n,
        "text": "ein Kätzchen " * n,
        "label": n - 2,
    }


def stored(n):
    return sample(n) | {"mel": on_grid(sample(n)["mel"])}


def assert_same_sample(got, expected):
    assert list(got) == list(expected)
    for name, value in expected.items():
        if isinstance(value, np.ndarray | np.generic):
            assert type(got[name]) is type(value)
            assert_same(np.asarray(got[name]), np.asarray(value))
        else:
            assert (type(got[name]), got[name]) == (type(value), value)


def batch_of(numbers):
    batch = {"ids": [f"s{n}" for n in numbers]}
    for name in ("mel", "codes"):
        batch[name] = padded([stored(n)[name] for n in numbers], 0)
        batch[f"{name}_lengths"] = np.array([len(sample(n)[name]) for n in numbers])
    return batch | {"text": [sample(n)["text"] for n in numbers], "label": np.array(numbers) - 2}


def slots(store, id):
    (key,) = view_of(store).by_id([id]).keys
    found = parse_sample_key(key).slots
    return {field.name: found[field.slot] for field in view_of(store).fields}


@pytest.fixture
def folder(tmp_path):
    for first in (0, 3):
        with Writer(tmp_path / "store" / f"{first}", fields=ROUNDED) as writer:
            for n in range(first, first + 3):  # The second archive has them in another order.
                writer.write(f"s{n}", dict(list(sample(n).items())[:: -1 if first else 1]))
    return tmp_path / "store"


@pytest.fixture
def store(folder):
    return featstore.open(folder)


def test_a_sample_reads_back_as_it_was_written(store):
    assert store.fields == ("mel", "codes", "text", "label")
    assert store.lengths.tolist() == [40 + 12 * n for n in range(6)]
    for n in range(6):
        assert_same_sample(store[f"s{n}"], stored(n))
    assert_same_sample(
        store.read("s4", fields=["label", "text"]), {"label": 2, "text": sample(4)["text"]}
    )


VALUES = [0, -1, 127, 128, -128, -129, 2**63 - 1, -(2**63), True, 0.1, float("inf"), 1 + 2j]
VALUES += [np.float32(0.1), np.uint64(2**64 - 1), np.int8(-5), ml_dtypes.bfloat16(1.5)]
VALUES += [
    "",
    "\0a\0",
    "é" * 256,
    "é" * 257,
    "x" * (2**22 + 1),
    b"",
    b"\xff\0",
    bytes(range(256)) * 9,
]
VALUES += [np.zeros((0, 3), np.int8), np.array([np.nan, -0.0]), np.ones((2, 2), ml_dtypes.bfloat16)]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_every_kind_of_field_is_exact(path, value):
    with Writer(path) as writer:
        writer.write("a", {"x": value})
    store = featstore.open(path)
    assert_same_sample(store["a"], {"x": value})
    got = store.read_batch(["a", "a"])["x"]
    if isinstance(value, str | bytes):
        assert got == [value] * 2 and store.field("x")["a"] == value
    else:
        assert_same(got, np.array([value, value]))


def test_numbers_of_several_types_share_a_batch_only_if_none_changes(path):
    with Writer(path) as writer:
        for id, value in {"int": 3, "float": 0.5, "large": 2**53 + 1}.items():
            writer.write(id, {"x": value})
    store = featstore.open(path)
    assert store.read_batch(["int", "float"])["x"].tolist() == [3, 0.5]
    with pytest.raises(UsageError, match="'large', field 'x' has int64 values that would change"):
        store.read_batch(["large", "float"])


def test_keys_read_array_fields_while_the_writer_is_open(path):
    with Writer(path, fields={"mel": {"codec": "grid", "time_axis": 1}}) as writer:
        keys = writer.write("a", sample(1), attrs={"n": 1})
        assert list(keys) == ["mel", "codes"]
        assert_same(featstore.Reader(path).read(keys["mel"], 2, 5), stored(1)["mel"][:, 2:5])
        info = featstore.open(path).info("a")
    assert (info.attrs, {name: one.key for name, one in info.fields.items()}) == ({"n": 1}, keys)
    assert [one.codec for one in info.fields.values()] == ["grid", "lossless"]


def test_a_field_is_a_store_of_plain_arrays(store):
    codes = pickle.loads(pickle.dumps(store.field("codes").select(["s4", "s1"])))
    assert (codes.fields, codes.lengths.tolist(), codes.info("s1").shape) == ((), [22, 13], (13,))
    assert_same(codes.read("s4", 3, -2), sample(4)["codes"][3:-2])
    assert_same(next(codes.batches([[1, 0]])).features, batch_of([1, 4])["codes"])
    assert_same(store.field("label")["s0"], np.array(-2))
    with pytest.raises(UsageError, match="'text' is text, which cannot be padded"):
        store.field("text").batches([[0]])


def test_batches_are_plain_dicts(store):
    for batch, numbers in zip(store.batches([[5, 0, 2], [1]]), [[5, 0, 2], [1]], strict=True):
        assert type(batch) is dict
        assert_same_sample(batch, batch_of(numbers))
    assert_same_sample(store.read_batch(["s3", "s0"]), batch_of([3, 0]))
    options = {"pad_value": {"codes": -100}, "dtype": {"codes": "int64", "label": "float32"}}
    (batch,) = store.batches([[0, 1]], fields=["label", "codes"], ids=False, **options)
    codes = padded([sample(n)["codes"].astype(np.int64) for n in (0, 1)], -100)
    expected = {"label": np.float32([-2, -1]), "codes": codes, "codes_lengths": np.array([10, 13])}
    assert_same_sample(batch, expected)


def test_an_empty_batch_has_every_field(store):
    batch = store.read_batch([])
    assert list(batch) == list(batch_of([0]))
    assert (batch["mel"].shape, batch["codes"].dtype, batch["text"]) == ((0, 0, 8), np.int16, [])


def test_crops_cover_the_same_time_in_each_field(store):
    seen = set()
    for seed in range(40):
        (batch,) = store.batches([[0, 1, 5]], crop={"mel": 44, "codes": 11}, seed=seed)
        assert batch["mel_lengths"].tolist() == [40, 44, 44]
        for row, n in enumerate([0, 1, 5]):
            start = int(batch["codes"][row, 0]) - 100 * n
            assert_same(
                batch["mel"][row, : batch["mel_lengths"][row]], stored(n)["mel"][4 * start :][:44]
            )
            seen.add((n, start))
    assert {start for n, start in seen if n < 5} == {0, 1, 2}


def test_crops_that_are_barely_random_get_a_warning(store):
    with pytest.warns(featstore.FeatstoreWarning, match="no common factor"):
        store.batches([[0]], crop={"mel": 21, "codes": 5})


def test_a_cropped_field_has_the_window_of_its_plain_store(store):
    (batch,) = store.batches([[3, 4]], crop={"mel": 9}, seed=7)
    assert_same(batch["mel"], next(store.field("mel").batches([[3, 4]], crop=9, seed=7)).features)
    assert_same(batch["codes"], batch_of([3, 4])["codes"])


def test_crops_that_cannot_align_are_refused_or_skipped(folder):
    with Writer(folder / "odd") as writer:
        writer.write("odd", sample(5) | {"codes": sample(1)["codes"]})
    store, crop = featstore.open(folder), {"mel": 8, "codes": 2}
    with pytest.raises(
        UsageError, match="'odd': the field 'mel' has 100 frames and 'codes' has 13"
    ):
        list(store.batches([[0, 6]], crop=crop))
    batches = store.batches([[0, 6], [6]], crop=crop, on_error="skip")
    assert [(b["ids"], b["mel"].shape) for b in batches] == [(["s0"], (1, 8, 8)), ([], (0, 8, 8))]
    assert batches.skipped == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["mels"]}, "fields names the field 'mels', which is not among 'mel', 'codes'"),
        ({"crop": {"mels": 3}}, "crop names the field 'mels'"),
        ({"pad_value": {"mels": 3}}, "pad_value names the field 'mels'"),
        ({"dtype": {"mels": "int8"}}, "dtype names the field 'mels'"),
        ({"crop": {"text": 3}}, "'text', which is text"),
        ({"crop": {"mel": 0}}, "field 'mel': crop must be from 1 to"),
        ({"dtype": "bfloat16"}, "one dtype would apply to all of 'mel', 'codes'"),
        ({"dtype": {"mel": "int8"}}, "field 'mel' has the float32 value"),
        ({"pad_value": -23.5}, "field 'codes': pad_value -23.5"),
        ({"fields": []}, "fields is empty"),
        ({"transform": lambda batch, rng: None}, "transform returned None"),
    ],
)
def test_a_bad_option_names_its_field(store, options, message):
    with pytest.raises(UsageError, match=message):
        list(store.batches([[0, 1]], **options))


def test_slices_need_one_field(store):
    for read in (lambda: store.read("s0", 1), lambda: store.read_batch(["s0"], stops=3)):
        with pytest.raises(UsageError, match=r"store\.field\(name\)"):
            read()


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (sample(1) | {"more": 1}, {}, "has the field 'more', which the archive lacks"),
        ({"mel": fbank(3)}, {}, "lacks the field 'codes'"),
        (
            sample(1) | {"label": "cat"},
            {},
            "text in the field 'label', where the archive has a number",
        ),
        (sample(1) | {"ids": 1}, {}, "cannot be named 'ids'"),
        (sample(1) | {"mel_lengths": 1}, {}, "cannot be named 'mel_lengths'"),
        (sample(1) | {"label": None}, {}, "field 'label': it is None"),
        (sample(1) | {"label": 2**64}, {}, "field 'label': its dtype is object"),
        (sample(1) | {"text": "\ud800"}, {}, "field 'text': its text is not valid Unicode"),
        (sample(1) | {3: 1}, {}, "name is text, not 3"),
        ({}, {}, "1 to 1,024 fields"),
        (fbank(3), {}, "has no fields, and the archive holds samples"),
        (sample(1), {"relative_error": 0.1}, r"fields=\{'name': \{'relative_error': 0.1\}\}"),
        (sample(1), {"codec": "grid"}, "fields="),
        (sample(1), {"tick_power": -3}, "fields="),
    ],
)
def test_a_bad_sample_is_refused_and_loses_nothing(path, value, options, message):
    with Writer(path) as writer:
        writer.write("a", sample(0))
    with Writer(path, "a") as writer:
        with pytest.raises(UsageError, match=message):
            writer.write("b", value, **options)
        writer.write("b", sample(2))
    store = featstore.open(path)
    assert_same_sample(store["a"], sample(0))
    assert_same_sample(store["b"], sample(2))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mels": {}}, "fields= names the field 'mels'"),
        ({"mel": {"error": 1}}, "field 'mel': it has no setting 'error'"),
        ({"label": {"tick_power": 0}}, "'label' is a number"),
        ({"codes": {"codec": "grid"}}, "field 'codes': grid keeps floats"),
    ],
)
def test_bad_settings_of_a_field_are_refused(path, fields, message):
    with pytest.raises(UsageError, match=message), Writer(path, fields=fields) as writer:
        writer.write("a", sample(0))


def test_a_tuple_of_arrays_points_to_dicts(writer):
    with pytest.warns(featstore.FeatstoreWarning, match="give a dict"):
        writer.write("a", (np.arange(3), np.arange(3)))
    with pytest.raises(UsageError, match="give a dict"):
        writer.write("b", (np.arange(3), np.arange(4)))


def test_a_store_holds_samples_of_one_kind_or_plain_arrays(folder):
    write_archive(folder / "plain", {"p": fbank(3)})
    with pytest.raises(UsageError, match=r"plain.lca has no fields, and .*0.lca holds samples"):
        featstore.open(folder)


@pytest.mark.parametrize("field", ["mel", "codes", "text", "label"])
def test_damage_costs_only_the_reads_of_its_field(folder, store, field):
    flip(folder / "0.lca", slots(store, "s1")[field].end - 1)
    with pytest.raises(CorruptError, match=f"sample 's1', field '{field}'"):
        store["s1"]
    others = [name for name in store.fields if name != field]
    assert_same_sample(store.read("s1", fields=others), {name: stored(1)[name] for name in others})
    assert_same_sample(next(store.batches([[2, 1, 0]], on_error="skip")), batch_of([2, 0]))


def test_a_rewritten_archive_never_gives_a_mix_or_another_field(path):
    def rewrite(values):
        with Writer(path, "w") as writer:
            writer.write("a", values)

    rewrite({"x": 1, "y": np.arange(3)})
    store = featstore.open(path)
    rewrite({"z": 2, "y": np.arange(3)})
    for field in store.fields:
        with pytest.raises(CorruptError):
            store.field(field)["a"]
    rewrite({"x": 3, "y": np.arange(1, 4)})
    with pytest.warns(featstore.FeatstoreWarning, match="replaced"):
        assert_same_sample(store["a"], {"x": 3, "y": np.arange(1, 4)})


def test_a_sample_by_url_is_one_request_and_a_field_only_its_own_bytes(folder, server):
    run_cli("index", folder)
    store = featstore.open(f"{server.url}/store")
    store["s0"]
    server.requests.clear()
    assert_same_sample(store["s2"], stored(2))
    assert len(server.requests) == 1
    server.requests.clear()
    store.read("s2", fields=["text", "label"])
    assert (
        sum(request.size for request in server.requests)
        == len(sample(2)["text"].encode()) + 1 + 2 * 5
    )
    server.requests.clear()
    store.field("codes")["s2"]
    codes = slots(store, "s2")["codes"]
    assert [request.size for request in server.requests] == [codes.end - codes.offset]


@pytest.mark.parametrize(("value", "size"), [(7, 1), (0.25, 8), ("a cat sat on the mat" * 6, 120)])
def test_a_number_or_short_text_costs_under_16_bytes_beyond_itself(tmp_path, value, size):
    def total(name, extra):
        with Writer(tmp_path / name / "a") as writer:
            for n in range(500):
                writer.write(f"s{n}", {"x": np.arange(n % 7), **extra})
        run_cli("index", tmp_path / name)
        return sum(file.stat().st_size for file in (tmp_path / name).iterdir())

    assert (total("with", {"a_rather_long_name": value}) - total("without", {})) / 500 - size < 16


def test_a_transform_repeats_after_a_resume(store):
    def run(sampler):
        return store.batches(sampler, transform=lambda batch, rng: (batch["ids"], rng.random()))

    sampler = featstore.BatchSampler(store.lengths, batch_size=2, seed=3)
    sampler.set_epoch(0)
    whole = list(run(sampler))
    assert len({draw for _, draw in whole}) == 3
    with run(sampler) as batches:
        next(batches)
    resumed = featstore.BatchSampler(store.lengths, batch_size=2)
    resumed.load_state_dict(sampler.state_dict())
    assert list(run(resumed)) == whole[1:]
    sampler.set_epoch(1)
    assert not {draw for _, draw in run(sampler)} & {draw for _, draw in whole}


def test_a_plain_store_takes_a_transform_but_no_fields(store):
    plain = store.field("codes")
    assert list(plain.batches([[1]], transform=lambda batch, rng: batch.ids)) == [["s1"]]
    with pytest.raises(UsageError, match="crop names fields .* plain arrays"):
        plain.batches([[1]], crop={"codes": 3})


@pytest.fixture
def scores(tmp_path):
    arrays = {f"s{n}": np.full(10 + 3 * n, n, np.int8) for n in (5, 3, 2, 1, 0, 9)}
    write_archive(tmp_path / "scores" / "a", arrays)
    return featstore.open(tmp_path / "scores")


def test_a_join_lines_stores_up_by_id(store, scores):
    with pytest.raises(KeyError, match="'scores' lacks 1 of the first store's ids, such as 's4'"):
        featstore.join(store, {"scores": scores})
    parts = store, {"scores": scores, "again": store.field("text")}
    both = pickle.loads(pickle.dumps(featstore.join(*parts, how="inner")))
    assert both.fields == (*store.fields, "scores", "again")
    assert list(both) == ["s0", "s1", "s2", "s3", "s5"]
    assert_same_sample(both["s3"], stored(3) | {"scores": scores["s3"], "again": sample(3)["text"]})
    (batch,) = both.select(["s5", "s1"]).batches([[0, 1]], crop={"mel": 8, "scores": 2})
    assert (batch["ids"], batch["scores"].tolist()) == (["s5", "s1"], [[5, 5], [1, 1]])
    assert list(both.info("s1").fields) == ["mel", "codes", "scores"]
    assert both.field("scores").lengths.tolist() == [10, 13, 16, 19, 25]
    assert list(featstore.join({"scores": scores}, store, how="inner")) == [
        "s5",
        "s3",
        "s2",
        "s1",
        "s0",
    ]


def test_a_join_skips_in_all_stores_what_one_has_lost(folder, store, scores):
    flip(scores.info("s5").path, int(scores.info("s5").key.split(",")[0]))
    flip(folder / "0.lca", slots(store, "s1")["label"].offset)
    both = featstore.join(store, {"scores": scores}, how="inner")
    (batch,) = both.batches([[4, 2, 1, 0]], on_error="skip")
    assert batch.pop("scores_lengths").tolist() == [16, 10]
    assert_same(batch.pop("scores"), padded([scores["s2"], scores["s0"]], 0))
    assert_same_sample(batch, batch_of([2, 0]))


def test_a_join_refuses_fields_that_clash(store, scores):
    for parts, message in [
        ((store, {"mel": scores}), "'mel' is in both"),
        ((store, {"mel_lengths": scores}), "cannot be named 'mel_lengths'"),
        ((store, scores), "need a field's name"),
        (({"x": store},), "'x' needs plain arrays"),
    ]:
        with pytest.raises(UsageError, match=message):
            featstore.join(*parts, how="inner")
