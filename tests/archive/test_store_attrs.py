import math
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import featstore
from featstore import Writer
from featstore.archive import store_attrs
from trials.processes import CONTEXT


@pytest.fixture(params=["{}/s", "memory://{.name}/s"])
def folder(request, tmp_path):
    return request.param.format(tmp_path)


def write(folder, name, attrs, mode="x"):
    with Writer(f"{folder}/{name}", mode, store_attrs=attrs) as writer:
        writer.write(name, [1])


def contents(folder):
    files, path = fsspec.url_to_fs(folder)
    return {name: files.cat(name) for name in files.find(path)}


def test_attributes_are_added_to_the_folders(folder):
    write(folder, "a", {"model": "m", "shape": (1, 2), "nan": float("nan")})
    write(folder, "b", {"shape": [1, 2], "layer": None, "nan": float("nan")})
    write(folder, "c", None)
    attrs = featstore.open(folder).attrs
    assert math.isnan(attrs.pop("nan")) and attrs == {"model": "m", "shape": [1, 2], "layer": None}


@pytest.mark.parametrize(("name", "mode"), [("c", "x"), ("a", "a"), ("a", "w")])
def test_a_contradiction_is_refused_and_changes_nothing(folder, name, mode):
    write(folder, "a", {"layer": 1})
    write(folder, "b", {"layer": 1})
    before = contents(folder)
    with pytest.raises(featstore.UsageError, match="layer was 1 and is now 2"):
        write(folder, name, {"layer": 2, "new": 0}, mode)
    with pytest.raises(featstore.ExistsError):
        write(folder, "a", {"new": 0})
    assert contents(folder) == before


def test_an_open_writers_attributes_hold_before_its_first_array(folder):
    with Writer(f"{folder}/a", store_attrs={"layer": 1}), pytest.raises(featstore.UsageError):
        write(folder, "b", {"layer": 2})


def test_replacing_the_only_archive_may_change_them(folder):
    write(folder, "a", {"layer": 1})
    write(folder, "a", {"layer": 2}, "w")
    assert featstore.open(folder).attrs == {"layer": 2}


def test_a_remote_archive_that_was_not_replaced_keeps_its_attributes(tmp_path):
    write(folder := f"memory://{tmp_path.name}", "a", {"layer": 1})
    with pytest.raises(KeyError), Writer(f"{folder}/a", "w", store_attrs={"layer": 2}):
        raise KeyError
    assert featstore.open(folder).attrs == {"layer": 1}


@pytest.mark.parametrize("attrs", ["text", {"f": print}, {1: 2}])
def test_bad_attributes_make_no_file(tmp_path, attrs):
    with pytest.raises(featstore.UsageError, match="store_attrs"):
        Writer(tmp_path / "s/a", store_attrs=attrs)
    assert not any(tmp_path.iterdir())


def test_writers_at_once_lose_none_of_each_others(folder):
    calls = [(folder, f"w{n}", {"same": 0, f"w{n}": n}) for n in range(8)]
    if "://" in folder:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(write, *zip(*calls, strict=True)))
    else:
        with CONTEXT.Pool(4) as pool:
            pool.starmap(write, calls)
    assert featstore.open(folder).attrs == {"same": 0} | {f"w{n}": n for n in range(8)}


def test_a_dead_writers_remote_lock_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(store_attrs, "_LEASE_SECONDS", 0.1)
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/.attrs-lock/holder", b"dead")
    write(f"memory://{tmp_path.name}", "a", {"layer": 1})
    assert featstore.open(f"memory://{tmp_path.name}").attrs == {"layer": 1}


def test_a_refusal_names_only_the_nested_attribute_that_differs(tmp_path):
    featstore.Writer(tmp_path / "a", store_attrs={"model": {"name": "m", "layer": 1}}).close()
    with pytest.raises(featstore.UsageError, match=r"model\.layer was 1 and is now 2"):
        featstore.Writer(tmp_path / "b", store_attrs={"model": {"name": "m", "layer": 2}})
