"""What earlier releases stored opens whole, and the jobs that they left unfinished resume."""

import gzip
import json
import os
from functools import cache
from pathlib import Path

import frozen_cases as cases
import ml_dtypes
import numpy as np
import pytest
from frozen_cases import noise
from numpy.testing import assert_allclose

import featstore
from samples import assert_same, on_grid, padded


@pytest.fixture
def release():
    return 2


@pytest.fixture(autouse=True)
def _thawed(release, tmp_path, monkeypatch):
    cases.thaw(release, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_stored(got, written, precision):
    if precision == "relative":
        errors = np.linalg.norm(got - written, axis=-1)
        assert got.dtype == np.float32
        assert (errors <= 0.02 * np.linalg.norm(written, axis=-1)).all()
    else:
        assert_same(got, written if precision == "exact" else on_grid(written, precision))


def assert_holds(path, expected):
    """Checks every value, read alone and in a batch, and that nothing is damaged."""
    store = featstore.open(path)
    assert sorted(store) == sorted(expected)
    for id, value in expected.items():
        assert_same(store[id], value)
    assert_same(store.read_batch(list(expected))[0], padded(list(expected.values())))
    assert not featstore.verify(path).damaged


def assert_holds_samples(path, expected):
    store = featstore.open(path)
    assert list(store) == list(expected)
    batch = store.read_batch(list(expected))
    for id, sample in expected.items():
        got = store[id]
        assert list(got) == list(sample)
        for name, value in sample.items():
            assert_same(got[name], value)
    for name in store.fields:
        values = [sample[name] for sample in expected.values()]
        if isinstance(values[0], np.ndarray):
            assert_same(batch[name], padded(values))
        else:
            assert list(batch[name]) == values
    assert not featstore.verify(path).damaged


def matrices(count):
    return {f"u{n}": cases.matrix(n) for n in range(count)}


def vectors(count):
    return {f"u{n}": cases.vector(n) for n in range(count)}


def rounded_samples(count):
    samples = {f"u{n}": cases.sample(n) for n in range(count)}
    return {id: sample | {"mel": on_grid(sample["mel"])} for id, sample in samples.items()}


def after_changes(removed=(), is_replaced=True):
    values = cases.before_changes()
    if is_replaced:
        values |= {id: noise(n, 8) for id, n in cases.REPLACED.items()}
    return {id: on_grid(value) for id, value in values.items() if id not in removed}


@pytest.mark.parametrize("release", [1])
def test_a_store_of_release_1_opens_whole():
    """Its odd-numbered arrays are lossless."""
    arrays = {f"u{n}": np.arange((n + 3) * 2, dtype="f4").reshape(-1, 2) / 4 + n for n in range(6)}
    store = featstore.open("store")
    assert list(store) == list(arrays)
    assert [store.info(id).attrs for id in store] == [{"n": n} for n in range(6)]
    assert_holds("store", arrays)
    assert_same(featstore.Reader("store/a.lca").read(store.info("u2").key, 1), arrays["u2"][1:])


@pytest.mark.parametrize("has_index", [True, False])
def test_arrays_in_every_codec_read_by_id_and_by_their_old_keys(has_index):
    if not has_index:
        os.remove("arrays/featstore.index")
    store, reader = featstore.open("arrays"), featstore.Reader("arrays/0.lca")
    keys = json.loads(Path("arrays-keys.json").read_text())
    assert list(store) == list(keys) == [*cases.ARRAYS, *cases.SMALL_FLOATS, "pieces"]
    assert store.attrs == {"model": "m", "layer": 9}
    for id, (value, options, precision) in cases.ARRAYS.items():
        time_axis = options.get("time_axis", 0)
        assert_stored(store[id], value, precision)
        assert_same(reader.read(keys[id]), store[id])
        assert_same(store.read(id, 5, 23), store[id][(slice(None),) * time_axis + (slice(5, 23),)])
        assert store.info(id).attrs == options.get("attrs", {})
    for name in cases.SMALL_FLOATS:
        assert_same(store[name], noise(13, 9, 8).astype(getattr(ml_dtypes, name)))
    assert_same(store["pieces"], on_grid(noise(14, 30, 8)))
    assert {store.info(id).codec for id in store} == {"lilcom", "grid", "lossless"}


def test_samples_open_whole():
    assert_holds_samples("samples", rounded_samples(8))
    store = featstore.open("samples")
    assert [store.info(id).attrs for id in store] == [{"n": n} for n in range(8)]


def test_packed_rows_open_whole():
    store = featstore.open("rows")
    assert len(store) == 60
    for seed, (name, (_, precision)) in enumerate(cases.ROWS.items()):
        ids = [f"{name}{n}" for n in range(20)]
        assert_stored(store.read_batch(ids)[0], noise(seed, 20, 8), precision)
        assert_stored(np.stack([store[id] for id in ids]), noise(seed, 20, 8), precision)
        assert [store.info(id).attrs for id in ids] == [{"n": n} for n in range(20)]


def test_packed_samples_open_whole():
    table = cases.TABLE | {"vector": on_grid(cases.TABLE["vector"], -6)}
    rows = {str(n): {name: column[n] for name, column in table.items()} for n in range(40)}
    assert_holds_samples("table", rows)
    assert featstore.open("table").info("39").attrs == {"split": "dev"}


def test_an_unclosed_archive_opens_whole_and_can_be_added_to():
    expected = {f"u{n}": on_grid(noise(n, 8)) for n in range(24)}
    with pytest.warns(featstore.FeatstoreWarning, match="never closed"):
        assert_holds("unclosed", dict(list(expected.items())[:23]))
    with featstore.Writer("unclosed/0", "a") as writer:
        assert "u0" in writer and "u22" in writer
        writer.write("u23", expected["u23"])
    assert_holds("unclosed", expected)


@pytest.mark.parametrize(
    ("store", "removed", "is_replaced"),
    [
        ("removed", cases.REMOVED, True),
        ("compacted", cases.REMOVED, True),
        ("pending-old", (), False),
        ("pending-new", (), True),
    ],
)
@pytest.mark.filterwarnings("ignore:keys into")
def test_a_changed_store_opens_and_can_be_changed_further(store, removed, is_replaced):
    assert_holds(store, after_changes(removed, is_replaced))
    featstore.remove(store, ["u2"])  # If it was replaced, its old value must not come back.
    assert_holds(store, after_changes([*removed, "u2"], is_replaced))
    featstore.compact(store)
    assert_holds(store, after_changes([*removed, "u2"], is_replaced))


@pytest.mark.parametrize("store", ["pending-old", "pending-new"])
@pytest.mark.filterwarnings("ignore::featstore.PrecisionWarning")
def test_a_killed_replacement_finishes(store):
    assert not cases.replace(store).failed
    assert_holds(store, after_changes())


def assert_resumed(path, written, finished):
    """Checks that finished ids keep the old default step, and that the others are no coarser."""
    store = featstore.open(path)
    expected = {
        id: on_grid(value) if id in finished else store[id] for id, value in written.items()
    }
    assert_holds(path, expected)
    for id, value in written.items():
        assert (store[id].shape, store[id].dtype) == (value.shape, value.dtype)
        assert_allclose(store[id], value, rtol=0, atol=2**-6)


def resume(job, store, **options):
    """Returns the job's report, and the sources that it computed."""
    computed = []
    report = job(store, computed.append, **options)
    assert not report.failed
    return report, sorted(set(computed))


@pytest.mark.parametrize("release", [1, 2])
def test_a_killed_extraction_resumes():
    report, computed = resume(cases.extract_default, "extract-default")
    assert (report.skipped, report.written, computed) == (7, 5, [7, 8, 9, 10, 11])
    assert_resumed("extract-default", matrices(12), finished=matrices(7))
    assert featstore.open("extract-default").attrs["model"] == "m"
    assert resume(cases.extract_default, "extract-default")[1] == []


@pytest.mark.parametrize("release", [1, 2])
def test_a_killed_batched_extraction_resumes():
    report, computed = resume(cases.extract_batches, "extract-batches")
    assert (report.skipped, report.written, computed) == (6, 6, list(range(6, 12)))
    assert_resumed("extract-batches", vectors(12), finished=vectors(6))


@pytest.mark.parametrize("release", [1, 2])
def test_a_finished_a_killed_and_an_unstarted_shard_resume():
    runs = [resume(cases.extract_default, "extract-shards", shard=(k, 3)) for k in range(3)]
    assert [report.skipped for report, _ in runs] == [5, 1, 0]
    assert sorted(n for _, computed in runs for n in computed) == [2, 3, 6, 7, 8, 10]
    assert_resumed("extract-shards", matrices(12), finished={"u0", "u1", "u4", "u5", "u9", "u11"})


def test_a_killed_extraction_of_samples_resumes():
    report, computed = resume(cases.extract_samples, "extract-samples")
    assert (report.skipped, report.written, computed) == (7, 5, [7, 8, 9, 10, 11])
    assert_holds_samples("extract-samples", rounded_samples(12))


def test_an_extraction_that_was_killed_among_a_sources_outputs_resumes():
    report, computed = resume(cases.extract_outputs, "extract-outputs")
    assert (report.written, computed) == (8, [7, 8, 9, 10, 11])
    parts = [(n, part) for n in range(12) for part in range(n % 4)]
    written = {f"u{n}-{part}": cases.matrix(10 * n + part) for n, part in parts}
    assert_resumed("extract-outputs", written, finished=list(written)[:10])
    assert resume(cases.extract_outputs, "extract-outputs")[1] == []


def test_a_killed_extraction_of_packed_rows_resumes():
    report, computed = resume(cases.extract_rows, "extract-rows")
    assert (report.skipped, report.packed, computed) == (1024, 176, list(range(1024, 1200)))
    assert_resumed("extract-rows", vectors(1200), finished=vectors(1024))


def resume_conversion(name, done, total):
    cases.write_sources()
    source, options = cases.CONVERSIONS[name]
    report = featstore.convert(source, name, 0, **options)
    assert (report.skipped, report.written, report.failed) == (done, total - done, [])
    assert featstore.convert(source, name, 0, **options).skipped == total


@pytest.mark.parametrize("release", [1, 2])
def test_a_killed_conversion_of_a_kaldi_archive_resumes():
    resume_conversion("convert-kaldi", 256, cases.MANY)
    assert_holds("convert-kaldi", {f"u{n}": cases.short(n) for n in range(cases.MANY)})


def test_a_killed_conversion_of_rows_resumes():
    resume_conversion("convert-rows", 4096, cases.MANY_ROWS)
    store = featstore.open("convert-rows")
    assert_same(store.take(range(len(store))).features, np.load("table.npy"))


@pytest.mark.filterwarnings("ignore::featstore.PrecisionWarning")
def test_a_killed_conversion_of_a_store_to_another_step_resumes():
    resume_conversion("convert-store", 256, cases.MANY)
    expected = {f"u{n}": on_grid(on_grid(cases.short(n)), -3) for n in range(cases.MANY)}
    assert_holds("convert-store", expected)


def test_a_killed_conversion_of_samples_resumes():
    resume_conversion("convert-samples", 256, cases.MANY)
    expected = {f"u{n}": {"x": cases.short(n), "label": n} for n in range(cases.MANY)}
    assert_holds_samples("convert-samples", expected)


def test_a_killed_conversion_of_a_manifest_resumes():
    resume_conversion("convert-manifest", 256, cases.MANY)
    expected = {f"u{n}": on_grid(cases.short(n)) for n in range(cases.MANY)}
    assert_holds("convert-manifest", expected)
    with gzip.open("convert-manifest/cuts.jsonl.gz") as lines:
        cuts = [json.loads(line) for line in lines]
    assert [cut["id"] for cut in cuts] == list(expected)
    for cut in cuts:
        path, key = cut["features"]["storage_path"], cut["features"]["storage_key"]
        assert Path(path).parent.name == "convert-manifest"
        assert_same(featstore.Reader(path).read(key), expected[cut["id"]])


@cache
def frozen_outputs():
    return json.loads(gzip.decompress((cases.FROZEN / "outputs.json.gz").read_bytes()))


def approximately(value):
    """Lets floats differ in their last bits, which depend on the order of a sum."""
    if isinstance(value, dict):
        return {name: approximately(part) for name, part in value.items()}
    if isinstance(value, list):
        return [approximately(part) for part in value]
    return pytest.approx(value, rel=1e-9, nan_ok=True) if isinstance(value, float) else value


@pytest.mark.parametrize(("release", "store"), [name.split("/") for name in frozen_outputs()])
def test_the_json_output_of_the_commands_is_unchanged(release, store):
    for command, expected in frozen_outputs()[f"{release}/{store}"].items():
        assert cases.json_output(command, store) == approximately(expected), command
