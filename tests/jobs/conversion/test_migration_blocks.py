"""A manifest of many small arrays moves in blocks, with the results of moving them one by one."""

import json
import os
from pathlib import Path

import lilcom
import numpy as np
import pytest

import featstore
from featstore import system
from featstore.reading.fetching import Fetching
from samples import assert_same, run_python

COUNT = 700


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(n):
    return np.full((3 + n % 5, 4), n, np.float32)


@pytest.fixture
def cuts():
    found = []
    with open("a.lca", "wb") as even, open("b.lca", "wb") as odd:
        for n in range(COUNT):
            file, chunk = (even, odd)[n % 2], lilcom.compress(values(n), do_regression=False)
            features = {
                "num_frames": len(values(n)),
                "num_features": 4,
                "storage_type": "lilcom_chunky",
                "storage_path": file.name,
                "storage_key": f"{file.tell()},{file.write(chunk)}",
            }
            found.append({"id": f"c{n}", "features": features})
    return found


def migrate(cuts, tail="", **options):
    Path("cuts.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts) + tail, "utf-8")
    return featstore.convert("cuts.jsonl", "new", 0, **options)


def assert_migrated(numbers):
    lines = Path("new/cuts.jsonl").read_text().splitlines()
    for n, line in zip(numbers, lines, strict=True):
        features = json.loads(line)["features"]
        assert features["storage_type"] == "lilcom_chunky"
        assert features["storage_path"].startswith("new/")
        got = featstore.Reader(features["storage_path"]).read(features["storage_key"])
        assert_same(got, values(n))


def test_a_block_takes_one_write_and_one_batch_from_each_side(cuts, monkeypatch):
    writes, batches = [], []
    write_at, start = system.write_at, Fetching._start
    monkeypatch.setattr(system, "write_at", lambda *given: writes.append(1) or write_at(*given))
    monkeypatch.setattr(Fetching, "_start", lambda f, r: batches.append(len(r.keys)) or start(f, r))
    report = migrate(cuts)
    # Each block is read from its source and then read back. At the end, its keys are looked up.
    assert batches == [256, 256, 256, 256, 188, 188, 256, 256, 188] and len(writes) < 10
    assert report.written == COUNT and report.values == sum(values(n).size for n in range(COUNT))
    assert list(featstore.open("new")) == [cut["id"] for cut in cuts]
    assert_migrated(range(COUNT))


def test_names_and_shared_arrays_hold_across_pages(cuts):
    for n in (1, 300, 699):
        cuts[n]["id"] = "c0"
    cuts[5]["id"], cuts[600]["id"] = "c0#3", "c0#2"
    assert migrate([*cuts, cuts[2] | {"id": "again"}, cuts[699]]).written == COUNT
    ids = list(featstore.open("new"))
    assert [ids[n] for n in (0, 1, 5, 300, 600, 699)] == [
        "c0", "c0#2", "c0#3", "c0#4", "c0#2#2", "c0#5",
    ]  # fmt: skip
    assert_migrated([*range(COUNT), 2, 699])


def test_a_cut_with_more_arrays_than_a_query_takes(cuts):
    tracks = [{"cut": cut} for cut in cuts]
    tracks += [{"cut": cut | {"features": dict(cut["features"])}} for cut in cuts]
    assert migrate([{"id": "mix", "tracks": tracks}]).written == COUNT
    for n, track in enumerate(json.loads(Path("new/cuts.jsonl").read_text())["tracks"]):
        path, key = (track["cut"]["features"][f"storage_{name}"] for name in ("path", "key"))
        assert_same(featstore.Reader(path).read(key), values(n % COUNT))


@pytest.mark.parametrize(
    ("key", "cause"),
    [("3,9", "matches no array"), ("x", "malformed"), ("0,999999", "past the end")],
)
def test_a_bad_key_costs_only_its_array(cuts, key, cause):
    cuts[300]["features"]["storage_key"] = key
    report = migrate(cuts)
    assert [failure.id for failure in report.failed] == ["c300", "cuts.jsonl"]
    assert cause in report.failed[0].cause
    assert report.written == COUNT - 1 and not os.path.exists("new/cuts.jsonl")


def test_an_array_that_reaches_the_disk_changed_costs_only_itself(cuts, monkeypatch):
    write_at, mark = system.write_at, lilcom.compress(values(300), do_regression=False)
    with monkeypatch.context() as patch:
        patch.setattr(
            system,
            "write_at",
            lambda fd, at, data: write_at(fd, at, data.replace(mark, mark[::-1])),
        )
        report = migrate(cuts)
    assert [failure.id for failure in report.failed] == ["c300", "cuts.jsonl"]
    assert report.written == len(featstore.open("new")) == COUNT - 1
    assert featstore.convert("cuts.jsonl", "new", 0).written == 1
    assert_migrated(range(COUNT))


def test_the_entries_before_a_broken_line_are_kept(cuts):
    report = migrate(cuts[:300], '{"id": ')
    assert report.written == 300 and "line 301" in report.failed[0].cause


@pytest.mark.parametrize("limit", [20_000, 100_000])
def test_blocks_keep_archives_within_their_size(cuts, limit):
    migrate(cuts, archive_bytes=limit)
    assert max(path.stat().st_size for path in Path("new").glob("*.lca")) <= limit
    assert_migrated(range(COUNT))


def test_a_page_with_no_array_is_rewritten_as_it_is(cuts):
    bare = [{"id": str(n)} for n in range(300)]
    assert not migrate([*bare, cuts[0]]).failed
    assert list(map(json.loads, Path("new/cuts.jsonl").read_text().splitlines()))[:-1] == bare


def test_a_run_of_release_1_that_was_killed_resumes(cuts, release_1):
    cuts[1]["id"] = cuts[600]["id"] = "c0"
    Path("cuts.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
    code = """
import os, featstore
assert featstore.__file__.startswith(os.getcwd())
featstore.convert("cuts.jsonl", "new", 0, progress=lambda r: r.written and os.kill(os.getpid(), 9))
"""
    assert run_python(code, env={"FEATSTORE_KERNEL": "off"}).returncode == -9
    report = featstore.convert("cuts.jsonl", "new", 2)
    assert (report.skipped, report.written) == (256, COUNT - 256)
    assert_migrated(range(COUNT))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"id": "c1",', '"id" : "c1", "text": "\\"storage_key\\": \\"1,2\\" é",'),
        ('"id": "c1",', '"id": "c1", "x\\"storage_key": "1,2",'),
        ('"id": "c1",', '"id": "c1", "custom": {"storage_path": "b.lca"},'),
        ('"id": "c1",', '"id": "c1", "features": {"storage_type": "x", "storage_key": "0,9"},'),
        ('"id": "c1",', '"id": "c1", "image": IMAGE,'),
        ('"id": "c1",', '"id": "c1", "inline": INLINE,'),
        ('"storage_path": "b.lca"', '"storage_path": "b.lca", "storage_path": "b.lca"'),
        ('"storage_path": "b.lca"', '"storage_path": "b.lca", "storage_p\\u0061th": "b.lca"'),
        ('"storage_path": "b.lca"', '"storage_path": ".\\/b.lca"'),
        ('"storage_path": "b.lca"', '"storage_path"\t:"b.lca"'),
    ],
)
def test_text_that_resembles_a_storage_field_is_left_alone(cuts, old, new):
    image = {"storage_type": "pillow_files", "storage_path": "b.lca", "storage_key": "0,9"}
    inline = {"storage_type": "memory_lilcom", "storage_path": None, "storage_key": "AAAA"}
    new = new.replace("IMAGE", json.dumps(image)).replace("INLINE", json.dumps(inline))
    lines = [json.dumps(cut).replace(old, new) for cut in cuts[:3]]
    assert new in lines[1]
    assert not migrate([], "\n".join(lines)).failed
    assert_migrated(range(3))
    for line, got in zip(lines, Path("new/cuts.jsonl").read_bytes().splitlines(), strict=True):
        assert json.loads(got) | {"features": 0} == json.loads(line) | {"features": 0}


def test_lines_keep_their_text_and_a_new_path_is_escaped(cuts):
    line = json.dumps(cuts[0] | {"gain": "GAIN"}, separators=(",", ":")).replace('"GAIN"', "1.50")
    Path("cuts.jsonl").write_text(line)
    dest = 'a "b\\é' if os.name == "posix" else "a bé"
    featstore.convert("cuts.jsonl", dest, 0)
    record = featstore.open(dest).info("c0")
    path = json.dumps(f"{dest}/{Path(record.path).name}", ensure_ascii=False)
    expected = line.replace('"a.lca"', path).replace(cuts[0]["features"]["storage_key"], record.key)
    assert Path(dest, "cuts.jsonl").read_text("utf-8") == expected + "\n"
