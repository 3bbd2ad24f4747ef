"""A conversion changes no value and no meaning without a word."""

import gzip
import os
import tracemalloc
from pathlib import Path

import kaldi_native_io
import lilcom
import numpy as np
import pyarrow.parquet
import pytest

import featstore
from featstore.store import members
from samples import assert_same, fbank, run_cli


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(text):
    Path("a.ark").write_text(text)
    assert not featstore.convert("a.ark", "store", 0).failed
    return featstore.open("store")


NESTED = {
    "Posterior": [[[(7, 0.25), (9, 0.75)], [(3, 1.0)]], [[(7, 1.0)]]],
    "Int32PairVector": [[(1, 2), (3, 4)], [(5, 6), (7, 8)]],
    "Int32VectorVector": [[[1, 2], [3]], [[4]]],
    "FloatPairVector": [[(1.5, 2.0), (3.0, 4.0)], [(5.0, 6.0), (7.0, 8.0)]],
}


@pytest.mark.parametrize("source", ["a.ark", "a.scp", "a.gz"])
@pytest.mark.parametrize("form", ["ark", "ark,t"])
@pytest.mark.parametrize("kind", NESTED)
def test_posteriors_pairs_and_nested_vectors_are_never_stored(kind, form, source):
    with getattr(kaldi_native_io, f"{kind}Writer")(f"{form},scp:a.ark,a.scp") as writer:
        for number, value in enumerate(NESTED[kind]):
            writer.write(f"u{number}", value)
    Path("a.gz").write_bytes(gzip.compress(Path("a.ark").read_bytes()))
    report = featstore.convert(source, "store", 0)
    assert report.failed and not report.written
    assert all("posteriors, pairs or nested" in failure.cause for failure in report.failed)


@pytest.mark.parametrize("blanks", [" ", "  "])
def test_text_integer_vectors_keep_their_values(blanks):
    store = converted(f"a{blanks}[ 1 2 ]\nb{blanks}[ 16777217 -3 ]\n")
    assert_same(store["a"], np.array([1, 2], np.int32))
    assert_same(store["b"], np.array([16777217, -3], np.int32))


def test_small_text_integers_stay_integers_also_through_an_scp():
    assert_same(converted("a [ 1 2 ]\n")["a"], np.array([1, 2], np.int32))
    Path("a.scp").write_text("a a.ark:2\n")
    featstore.convert("a.scp", "listed", 0)
    assert_same(featstore.open("listed")["a"], np.array([1, 2], np.int32))


def test_whole_numbers_among_floats_stay_floats():
    assert_same(converted("a [ 1 2 ]\nb [ 0.5 ]\n")["a"], np.array([1, 2], np.float32))


def test_kaldis_own_whole_float_vectors_stay_floats_with_a_warning():
    with kaldi_native_io.FloatVectorWriter("ark,t:vad.ark") as writer:
        writer.write("a", np.array([0, 1], np.float32))
    with pytest.warns(featstore.FeatstoreWarning, match="become float32"):
        store = converted(Path("vad.ark").read_text())
    assert_same(store["a"], np.array([0, 1], np.float32))


@pytest.mark.parametrize("word", ["16777217", "0.1234567890123456", "1e-60"])
def test_text_that_float32_cannot_hold_warns(word):
    with pytest.warns(featstore.FeatstoreWarning, match=f"cannot hold {word}"):
        converted(f"a  [\n 0.5 {word} ]\n")


@pytest.mark.parametrize("style", [".7g", ".9g", ".12g", ".18e", "f", ".12f"])
def test_float32_in_print_gives_no_warning(rng, style):
    values = (rng.normal(size=999) * 10.0 ** rng.integers(-6, 9, 999)).astype(np.float32)
    store = converted(f"a  [\n {' '.join(format(v, style) for v in values.tolist())} ]\n")
    np.testing.assert_allclose(store["a"][0], values, 1e-6, 1e-6)


def test_text_beyond_float32s_range_fails():
    Path("a.ark").write_text("a  [ 0.5 1e60 ]\n")
    assert "does not fit" in featstore.convert("a.ark", "store", 0).failed[0].cause


def test_a_table_of_integers_that_passes_for_an_ark_warns():
    np.savetxt("labels.txt", [[5, 1, 2], [6, 3, 4]], "%d")
    with pytest.warns(featstore.FeatstoreWarning, match="becomes an id"):
        featstore.convert("labels.txt", "store", 0)


def test_options_that_lilcom_cannot_follow_warn():
    Path("a.llc").write_bytes(lilcom.compress(fbank(9)))
    with pytest.warns(featstore.FeatstoreWarning, match="--transpose"):
        featstore.convert("a.llc", "store", 0, transpose=True)


@pytest.mark.parametrize("sources", [["in/a", "in/b"], ["in"], ["in/*"], ["in/*/*.lca"]])
def test_merging_stores_of_other_sample_rates_warns(sources):
    for name, rate in (("a", 8000), ("b", 16000)):
        featstore.extract([(name, 9)], fbank, f"in/{name}", 0, attrs={"sample_rate": rate})
    result = run_cli("convert", *sources, "-o", "store", "-j", 1)
    assert result.exit_code == 0 and len(featstore.open("store")) == 2
    assert result.stderr.count("sample_rate is 8000 in in/a and 16000 in in/b") == 1


def test_merging_stores_of_other_bins_warns_without_any_attribute():
    for name, bins in (("a", 40), ("b", 80)):
        with featstore.Writer(f"{name}/0") as writer:
            writer.write(name, fbank(9, bins))
    with pytest.warns(featstore.FeatstoreWarning, match=r"\(40,\) in a and \(80,\) in b"):
        assert featstore.convert(["a", "b"], "store", 0).written == 2


def test_parquet_times_that_python_cannot_hold_become_text():
    stamps = pyarrow.array([1_000_000_001, 10**9], pyarrow.timestamp("ns"))
    columns = {
        "at": stamps,
        "all": pyarrow.ListArray.from_arrays([0, 1, 2], stamps),
        "in": pyarrow.StructArray.from_arrays([stamps], ["at"]),
        "clock": pyarrow.array([1, None], pyarrow.time64("ns")),
        "took": pyarrow.array([1, 1000], pyarrow.duration("ns")),
        "day": pyarrow.array([3_000_000, 0], pyarrow.date32()),
    }
    pyarrow.parquet.write_table(pyarrow.table({"key": ["a", "b"], **columns}), "m_0.parquet")
    np.save("e_0.npy", np.eye(2))
    featstore.convert("*_0.*", "store", 0, id_column="key", attr_columns=list(columns))
    first, second = (featstore.open("store").info(id).attrs for id in "ab")
    at = "1970-01-01 00:00:01.000000001"
    assert first.pop("day")
    assert first == {
        "at": at,
        "all": [at],
        "in": {"at": at},
        "clock": "00:00:00.000000001",
        "took": "1 ns",
    }
    assert (second["at"], second["clock"], second["day"]) == (at[:19], None, "1970-01-01")


def test_a_parquet_value_that_is_not_text_costs_only_its_row():
    keys = pyarrow.array([b"\xff", b"b"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"key": keys}), "m_0.parquet")
    np.save("e_0.npy", np.eye(2))
    (failure,) = featstore.convert("*_0.*", "store", 0, id_column="key").failed
    assert "row 0" in failure.cause and list(featstore.open("store")) == ["b"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"unknown": 1},
        {"sources": None},
        {"ids": 5},
        {"ids": [[1]]},
        {"select": 5},
        {"datasets": 5},
        {"names": 5},
        {"map_prefix": "a=b"},
        {"progress": 5},
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_written(wrong):
    np.save("a.npy", [1])
    with pytest.raises(featstore.UnsupportedError):
        featstore.convert(**{"sources": "a.npy", "dest": "store", **wrong})
    assert not os.path.exists("store")


def test_one_id_is_not_taken_for_its_letters():
    np.savez("a.npz", ab=[1], a=[2], b=[3])
    featstore.convert("a.npz", "store", 0, ids="ab")
    assert list(featstore.open("store")) == ["ab"]


def test_the_index_of_a_source_is_not_read_again_for_each_archive(monkeypatch):
    for number in range(20):
        with featstore.Writer(f"old/{number}") as writer:
            writer.write(str(number), [number])
    run_cli("index", "old")
    paths, read = [], members.try_index
    monkeypatch.setattr(members, "try_index", lambda path: paths.append(path) or read(path))
    assert featstore.convert("old", "store", 0).written == 20
    assert paths.count(os.path.abspath("old/featstore.index")) == 1


def test_large_attributes_are_not_held_many_at_once():
    with featstore.Writer("old/0") as writer:
        for number in range(40):
            writer.write(str(number), [number], attrs={"text": f"{number:08}" * 2**17})
    tracemalloc.start()
    try:
        assert featstore.convert("old", "store", 0).written == 40
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert featstore.open("store").info("39").attrs == {"text": "00000039" * 2**17}
