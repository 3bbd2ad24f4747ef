import json
import os
import time

import numpy as np
import pytest
import torch

import featstore
from featstore import extract
from samples import assert_same, fbank, on_grid

ITEMS = [(f"u{n}", n) for n in range(1, 13)]
GRID = {"x": {"codec": "grid"}}


def sample(n):
    return {"x": fbank(n), "times": np.arange(n) / 7, "text": f"t{n}", "label": n}


@pytest.mark.parametrize("jobs", [0, 2])
def test_dicts_become_samples_and_only_chosen_fields_are_rounded(tmp_path, jobs):
    report = extract(ITEMS, sample, tmp_path, jobs, fields=GRID, archive_bytes=3000)
    assert (report.written, report.failed) == (12, [])
    assert 0 < report.largest_error <= 2**-6
    store = featstore.open(tmp_path)
    assert store.fields == ("x", "times", "text", "label")
    for id, n in ITEMS:
        assert_same(store[id]["x"], on_grid(fbank(n), store.info(id).fields["x"].tick_power))
        assert_same(store[id]["times"], np.arange(n) / 7)
        assert (store[id]["text"], store[id]["label"]) == (f"t{n}", n)


def test_a_rerun_must_repeat_the_fields_settings_and_plain_stores_record_none(tmp_path):
    extract(ITEMS[:3], sample, tmp_path / "a", 0, fields=GRID)
    for other in (None, {"x": {"relative_error": 0.02}}):
        with pytest.raises(
            featstore.UsageError, match="other settings: fields(.x.relative_error)? was"
        ):
            extract(ITEMS, sample, tmp_path / "a", 0, fields=other)
    assert extract(ITEMS, sample, tmp_path / "a", 0, fields=GRID).skipped == 3
    extract(ITEMS, fbank, tmp_path / "b", 0, attrs={"fields": "mine"})
    settings = {"codec": "auto", "tick_power": None, "chunk_frames": None, "time_axis": 0}
    assert json.loads((tmp_path / "b/featstore.json").read_text()) == {
        "attrs": {"fields": "mine", **settings},
        "sources": {},
    }


def test_a_lossy_setting_for_the_whole_job_is_refused_and_the_mended_call_works(tmp_path):
    report = extract(ITEMS, sample, tmp_path, 0, relative_error=0.02)
    assert len(report.failed) == 12 and "fields={" in report.failed[0].cause
    with pytest.raises(featstore.UsageError, match="fields="):
        extract(ITEMS, sample, tmp_path, 0, codec="grid", fields=GRID)
    assert extract(ITEMS, sample, tmp_path, 0, fields=GRID).written == 12


def test_a_batch_is_a_list_of_dicts_or_a_dict_of_columns(tmp_path):
    def columns(ns):
        return {
            "x": torch.tensor(ns)[:, None] * torch.ones(3),
            "n": np.array(ns),
            "t": ["a"] * len(ns),
        }

    extract(ITEMS, columns, tmp_path / "a", 0, batch_size=5)
    got = featstore.open(tmp_path / "a")["u7"]
    assert (got["x"].tolist(), got["n"], got["t"]) == ([7, 7, 7], 7, "a")
    extract(ITEMS, lambda ns: list(map(sample, ns)), tmp_path / "b", 0, batch_size=5)
    assert featstore.open(tmp_path / "b")["u7"]["text"] == "t7"


@pytest.mark.parametrize("column", ["ab", 3, np.float32(1), np.zeros(()), [1, 2, 3]])
def test_a_column_without_a_row_for_each_source_is_named(tmp_path, column):
    report = extract(ITEMS[:2], lambda ns: {"n": ns, "odd": column}, tmp_path, 0, batch_size=2)
    assert len(report.failed) == 2 and "in the field 'odd'" in report.failed[0].cause


def test_a_field_may_come_in_pieces_also_for_a_writer(tmp_path):
    def pieces(n):
        return {"x": iter(np.array_split(fbank(700), n)), "y": (np.ones((2, 3)) for _ in range(n))}

    fields = GRID | {"y": {"time_axis": 1}}
    extract(ITEMS[2:3], pieces, tmp_path, 0, fields=fields)
    with featstore.Writer(tmp_path / "own", fields=fields) as writer:
        writer.write("own", pieces(3))
    for id in ("u3", "own"):
        assert_same(featstore.open(tmp_path)[id]["x"], on_grid(fbank(700)))
        assert_same(featstore.open(tmp_path)[id]["y"], np.ones((2, 9)))


@pytest.mark.parametrize("odd", [{"x": [1], "z": 2}, {"x": "text"}, np.ones(2)])
@pytest.mark.parametrize("how", [{"jobs": 0}, {"jobs": 2}])
def test_other_fields_fail_as_that_item_in_a_later_run(tmp_path, odd, how):
    extract([("first", 0)], lambda _: {"x": [1]}, tmp_path, 0)
    report = extract(ITEMS, lambda n: odd if n < 5 else {"x": [n]}, tmp_path, **how)
    assert sorted(failure.id for failure in report.failed) == ["u1", "u2", "u3", "u4"]
    assert all("'x'" in f.cause or "'z'" in f.cause for f in report.failed)
    assert len(featstore.open(tmp_path)) == 9


def test_workers_that_start_together_agree_on_the_fields(tmp_path):
    def own_field(n):
        (tmp_path / f".arrived-{n}").touch()
        while len(list(tmp_path.glob(".arrived-*"))) < 3:
            time.sleep(0.001)
        return {f"f{os.getpid()}": n}

    report = extract(ITEMS[:3], own_field, tmp_path, 3)
    assert (len(featstore.open(tmp_path)), report.written, len(report.failed)) == (1, 1, 2)
    assert all("has the field 'f" in failure.cause for failure in report.failed)


@pytest.mark.parametrize("place", ["{}", "memory://{0.parent.name}/{0.name}"])
def test_shards_that_start_together_agree_on_the_fields(tmp_path, place):
    dest, reports = place.format(tmp_path), []

    def late(n):
        if not reports:  # The other shard runs after this one has found the store empty.
            reports.append(extract(ITEMS, fbank, dest, 0, shard="1/2"))
        return sample(n)

    report = extract(ITEMS, late, dest, 0, shard="0/2")
    assert report.written == 0 and "holds plain arrays" in report.failed[0].cause
    assert len(featstore.open(dest)) == reports[0].written > 0


def test_a_tuple_of_arrays_gets_a_warning(tmp_path):
    with pytest.warns(featstore.FeatstoreWarning, match="'u1': a tuple of 2 arrays.*give a dict"):
        extract(ITEMS, lambda n: (np.arange(n), np.arange(n)), tmp_path, 1)
