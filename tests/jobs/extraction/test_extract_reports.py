"""What `extract` says about its items, its rounding and its settings."""

import json

import numpy as np
import pytest
import soundfile

import featstore
from featstore import extract
from samples import fbank, run_cli

ITEMS = [(f"u{n}", n) for n in range(1, 41)]


@pytest.fixture
def audio(tmp_path, rng):
    (tmp_path / "audio").mkdir()
    for number in range(8):
        soundfile.write(tmp_path / "audio" / f"{number}.wav", rng.normal(0, 0.1, 4000), 16_000)
    return tmp_path / "audio"


def test_a_shard_counts_what_it_leaves_to_the_others(tmp_path):
    reports = [extract(ITEMS, fbank, tmp_path, 0, shard=(number, 3)) for number in (0, 1, 2, 2)]
    assert [r.written + r.skipped + r.other_shards for r in reports] == [40] * 4
    assert sum(report.other_shards for report in reports[:3]) == 80
    assert f"{reports[0].other_shards} left to other shards" in repr(reports[0])
    assert extract(ITEMS, fbank, tmp_path, 0).other_shards == 0


def test_the_command_says_so_too(tmp_path, audio):
    command = "extract", audio, "-o", tmp_path / "store", "-j", 0
    report = json.loads(run_cli(*command, "--shard", "0/2", "--json").stdout)
    assert 0 < report["other_shards"] == 8 - report["written"]
    assert 2**-7 < report["largest_error"] <= 2**-6
    text = run_cli(*command, "--shard", "1/2").stdout
    assert f"left to other shards: {report['written']}." in text
    assert "shard" not in run_cli(*command).stdout


def test_a_second_job_is_told_that_shards_need_the_same_sources(tmp_path):
    def second_job(_):
        with pytest.raises(featstore.BusyError, match="their own sources.*the same sources"):
            extract(ITEMS, fbank, tmp_path, 0)

    assert extract(ITEMS[:1], fbank, tmp_path, 0, progress=second_job).written == 1


def test_no_items_warn_but_an_idle_shard_or_rerun_does_not(tmp_path):
    with pytest.warns(featstore.FeatstoreWarning, match="no items") as caught:
        extract(iter([]), fbank, tmp_path)
    assert caught[0].filename == __file__
    assert sum(extract(ITEMS[:1], fbank, tmp_path, 0, shard=(n, 2)).written for n in (0, 0, 1)) == 1


@pytest.mark.parametrize("jobs", [0, 2])
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_largest_error_is_that_of_what_was_stored(tmp_path, rng, jobs, in_pieces, dtype):
    def values(largest, late=0.0):
        array = rng.integers(-9, 9, (1100, 70)) + rng.uniform(-largest, largest, (1100, 70))
        array[-1, -1] += late
        return array.astype(dtype)

    def compute(array):
        return iter(np.array_split(array, 3)) if in_pieces else array

    kept = {"a": values(0.001), "b": values(0.001, late=0.008), "c": values(0.002)}
    others = {"lossless": values(0.015, late=np.nan), "failed": np.array(["text"])}
    report = extract(kept | others, compute, tmp_path, jobs, tick_power=-5)
    store = featstore.open(tmp_path)
    errors = [np.abs(store[id].astype("f8") - array).max() for id, array in kept.items()]
    assert 0 < report.largest_error == max(errors) < 0.01
    assert extract(kept, compute, tmp_path / ".exact", 0, codec="lossless").largest_error == 0


def nested(depth, value=1):
    return {"a": nested(depth - 1, value)} if depth else value


@pytest.mark.parametrize(
    "make",
    [lambda: nested(63), lambda: nested(60, [0] * 140_000)],
    ids=["deep", "too large to indent"],
)
def test_settings_within_the_limits_can_be_read_again(tmp_path, make):
    attrs = make()
    extract(ITEMS[:1], fbank, tmp_path, 0, attrs=attrs)
    assert featstore.open(tmp_path).attrs.items() >= attrs.items()
    with pytest.raises(featstore.UsageError, match="other settings") as caught:
        extract(ITEMS, fbank, tmp_path, 0)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: nested(64), "nest deeper"), (lambda: {"v": "x" * (2**24 - 80)}, "over the limit")],
    ids=["deep", "large"],
)
def test_settings_that_could_not_be_read_are_refused_before_anything_is_made(tmp_path, make, cause):
    with pytest.raises(featstore.UsageError, match=f"featstore.json cannot hold.*{cause}"):
        extract(ITEMS, fbank, tmp_path / "store", attrs=make())
    assert not (tmp_path / "store").exists()


def test_a_rerun_removes_the_drafts_of_a_killed_job_but_not_another_shards(tmp_path):
    for name in ("000", "0of2-003", "1of2-003"):
        (tmp_path / f".drafts-part-{name}" / "attempt").mkdir(parents=True)
    extract(ITEMS, fbank, tmp_path, 0, shard="0/2")
    assert [path.name for path in tmp_path.glob(".drafts*")] == [".drafts-part-1of2-003"]
