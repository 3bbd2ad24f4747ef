"""Follows each hint that `convert` prints, and chooses and renames ids."""

import os
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

import featstore
from samples import assert_same, run_cli, write_hdf5


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def slides():
    for name in "ab":
        write_hdf5(f"in/{name}.h5", {"features": np.ones((3, 4)), "coords": np.ones((3, 2))})
    return ["in"], 2


def demos():
    with h5py.File("demos.h5", "w") as file:
        for path in ("0/actions", "0/rewards", "1/actions", "1/rewards"):
            file[f"data/demo_{path}"] = np.ones(3)
    return ["demos.h5", "--id-from", "group"], 2


def two_files_of_demos():
    demos()
    os.link("demos.h5", "more.h5")
    return ["demos.h5", "more.h5", "--samples", "data/*"], 4


def two_stores():
    for name in ("a/feats", "b/feats"):
        featstore.extract({"u": [1], "v": [2]}, np.array, name, 0)
    return ["a/feats", "b/feats"], 4


def two_lists():
    np.save("x.npy", [1])
    for name in ("a.scp", "b.scp"):
        Path(name).write_text("u x.npy\n")
    return ["a.scp", "b.scp"], 2


def a_folder_of_arks():
    for name in ("in/a.ark", "in/b.ark"):
        Path(name).write_text("u 1 2\n")
    return ["in"], 2


def one_ark():
    Path("a.ark").write_text("u 1 2\nv 3\nu 4\n")
    return ["a.ark"], 1


@pytest.mark.parametrize(
    "make", [slides, demos, two_files_of_demos, two_stores, two_lists, a_folder_of_arks, one_ark]
)
def test_the_hint_for_ids_that_clash_works(make):
    arguments, count = make()
    error = run_cli("convert", *arguments, "-o", "store").stderr
    hint = re.search(r"with (--\S+ \S+?)[.,]?(?: |$)", error, re.MULTILINE)[1].replace(
        "PATTERN", "u"
    )
    arguments = arguments[:-2] if "in place of" in error else arguments
    result = run_cli("convert", *arguments, *shlex.split(hint), "-o", "store")
    assert result.exit_code == 0 and len(featstore.open("store")) == count, error + result.stderr


def test_the_hints_for_moved_files_and_for_rounding_samples_work():
    np.save("in/x.npy", [1])
    Path("a.scp").write_text("u old/x.npy\n")
    hint = re.search(r"--map-prefix \S+=", run_cli("convert", "a.scp", "-o", "store").stderr)[0]
    assert run_cli("convert", "a.scp", "-o", "store", *f"{hint}in".split()).exit_code == 0
    featstore.extract({"u": {"x": np.ones((9, 9))}}, dict, "samples", 0)
    error = run_cli("convert", "samples", "-o", "small", "--relative-error", 0.02).stderr
    hint = re.search(r"--field \S+\d", error)[0]
    assert run_cli("convert", "samples", "-o", "small", *hint.split()).exit_code == 0


def test_an_scp_may_name_an_ark_of_one_array():
    Path("one.ark").write_text("x  [\n 1 2\n 3 4 ]\n")
    Path("two.ark").write_text(2 * "x  [\n 1 2\n 3 4 ]\n")
    Path("a.scp").write_text("u one.ark\nv two.ark\n")
    (failure,) = featstore.convert("a.scp", "store").failed
    assert failure.id == "v" and "Convert the ark itself" in failure.cause
    assert_same(featstore.open("store")["u"], np.array([[1, 2], [3, 4]], "f4"))


def test_ids_are_chosen_left_out_and_renamed():
    np.savez("a.npz", **{id: [n] for n, id in enumerate(["a", "a b", "c", "d", "e"])})
    Path("ids").write_text("a b\nc \nd\ne\n")
    Path("renames").write_bytes("\ufeffa b\tx y\r\nc d\n".encode())
    flags = "--ids", "ids", "--exclude", "[de]", "--rename", "renames"
    assert run_cli("convert", "a.npz", "-o", "store", *flags).exit_code == 0
    assert {id: v[0] for id, v in featstore.open("store").items()} == {"x y": 1, "d": 2}
    assert [f.id for f in featstore.convert("a.npz", "b", rename={"z": "y"}).failed] == ["z"]
    with pytest.raises(featstore.DuplicateIdError):
        featstore.convert("a.npz", "c", rename={"a": "c"})


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_open_store_a_view_a_field_or_a_join_is_a_source(rng, is_packed):
    ids, columns = [f"s{n}" for n in range(40)], {"x": rng.random((40, 3)), "text": ["t"] * 40}
    with featstore.Writer("in/0", store_attrs={"layer": 9}) as writer:
        if is_packed:
            writer.write_many(ids, columns)
        for id, x in () if is_packed else zip(ids, columns["x"], strict=True):
            writer.write(id, {"x": x, "text": "t"})
    store = featstore.open("in")
    joined = featstore.join(store, {"y": store.field("x")})
    views = store, store.select(ids[::2]), store.select(ids[::-3]), store.field("x"), joined
    for number, view in enumerate(views):
        assert not featstore.convert(view, f"out{number}").failed
        copy = featstore.open(f"out{number}")
        assert list(copy.ids) == list(view.ids) and copy.attrs["layer"] == 9
        np.testing.assert_equal(dict(copy), dict(view))


@pytest.mark.parametrize("rows", [False, True])
def test_the_report_names_the_array_with_the_largest_relative_error(rng, rows):
    matrix = rng.normal(size=(50, 64))
    matrix[17] /= 20
    np.savez(
        "a.npz", **({"m": matrix} if rows else {f"m/{n}": row for n, row in enumerate(matrix)})
    )
    result = run_cli("convert", "a.npz", "-o", "store", "--codec", "grid", *["--rows"] * rows)
    relative = np.linalg.norm(featstore.open("store")["m/17"] - matrix[17]) / np.linalg.norm(
        matrix[17]
    )
    assert f"{relative:.2%}, in 'm/17'" in result.stdout


def test_a_job_gives_the_same_advice_on_a_writers_store_after_compact():
    with featstore.Writer("s/a") as writer:
        for id in "abc":
            writer.write(id, np.ones((5, 4)))
    featstore.remove("s", ["b"])
    featstore.compact("s")
    with pytest.raises(featstore.UsageError, match="no such job wrote. Add --replace"):
        featstore.extract({"new": 1}, np.array, "s", jobs=0)
    assert featstore.extract({"new": 1}, np.array, "s", jobs=0, replace=True).written == 1
    assert sorted(featstore.open("s").ids) == ["a", "c", "new"]


def test_the_hint_for_rounding_samples_names_the_features_and_not_the_labels():
    write_hdf5("a.h5", {"u/ali": np.arange(500), "u/f0": np.ones(5), "u/fbank": np.ones((5, 80))})
    error = run_cli("convert", "a.h5", "-o", "store", "--samples", "*", "--codec", "grid").stderr
    assert "--field fbank:codec=grid" in error
