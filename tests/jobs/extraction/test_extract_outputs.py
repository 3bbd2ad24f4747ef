import gc
import os
import shutil
import time
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

import featstore
from featstore import Output, extract
from featstore.jobs import output, registry
from featstore.jobs.history import Attempt, History, Journal
from samples import run_cli
from trials.processes import KILLED, child, status_of

ITEMS = [(f"u{n}", n) for n in range(1, 13)]


def ids_of(n):
    """None for some. The first is the source's own, as with speed perturbation."""
    return [f"u{n}", f"u{n}-1", f"u{n}-2"][: n % 4]


def parts(n):
    for part, id in enumerate(ids_of(n)):
        yield Output(id, np.full(40, 10 * n + part), {"part": part})


def assert_complete(dest, field=None):
    store = featstore.open(dest)
    assert sorted(store) == sorted(id for _, n in ITEMS for id in ids_of(n))
    for _, n in ITEMS:
        for part, id in enumerate(ids_of(n)):
            assert (store[id][field] if field else store[id]).tolist() == [10 * n + part] * 40
            assert store.info(id).attrs == {"part": part}


def rerun(dest, fn=parts, **options):
    """Gives the sources that it computed."""
    called = []
    report = extract(ITEMS, lambda n: called.append(n) or fn(n), dest, 0, **options)
    assert report.failed == []
    return called


def as_samples(n):
    return [Output(o.id, {"x": o.value, "n": n}, o.attrs) for o in parts(n)]


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (parts, {"jobs": 2}),
        (lambda n: list(parts(n)), {"jobs": 0}),
        (lambda n: next(parts(n)) if n % 4 == 1 else tuple(parts(n)), {"jobs": 0}),
        (lambda n: iter([[], list(parts(n))]), {"jobs": 0}),
        (lambda n: [Output(o.id, iter([o.value]), o.attrs) for o in parts(n)], {"jobs": 0}),
        (lambda ns: map(parts, ns), {"jobs": 2, "batch_size": 5}),
    ],
)
def test_a_source_gives_several_ids_or_none_and_is_computed_once(tmp_path, fn, options):
    report = extract(ITEMS, fn, tmp_path, archive_bytes=700, **options)
    assert (report.written, report.no_output, report.skipped, report.failed) == (18, 3, 0, [])
    assert_complete(tmp_path)
    assert rerun(tmp_path) == []
    assert run_cli("verify", tmp_path).exit_code == 0


@pytest.mark.parametrize("step", ["note_id", "note_end", "sync", "__init__"])
@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("call", [2, 3, 5])
def test_a_kill_at_any_step_resumes_exactly(tmp_path, step, is_after, call):
    def job():
        real, calls = getattr(Journal, step), []

        def dying(*arguments):
            calls.append(1)
            if len(calls) < call or is_after:
                real(*arguments)
            if len(calls) == call:
                os.kill(os.getpid(), 9)

        def noting(n):
            (tmp_path / "last").write_text(str(n))
            return as_samples(n)

        setattr(Journal, step, dying)
        extract(ITEMS, noting, tmp_path / "s", 0, archive_bytes=700)

    assert status_of(job) == KILLED
    called = rerun(tmp_path / "s", as_samples)
    assert called[0] - int((tmp_path / "last").read_text()) in (0, 1)
    assert_complete(tmp_path / "s", "x")
    assert rerun(tmp_path / "s", as_samples) == []


@pytest.mark.parametrize("place", ["{}", "file://{}"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_worker_that_dies_between_two_outputs_repeats_none(tmp_path, place, batch_size):
    def dying(n):
        for given in parts(n):
            if given.id == "u7-2" and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), 9)
            yield given

    dest = place.format(tmp_path / "s")
    fn = (lambda ns: map(dying, ns)) if batch_size else dying
    report = extract(ITEMS, fn, dest, 2, batch_size=batch_size, archive_bytes=700)
    assert [failure.id for failure in report.failed] == ([] if batch_size else ["u7"])
    assert report.written == len(featstore.open(dest)) == 18 - len(report.failed)
    assert rerun(dest) == ([] if batch_size else [7])
    assert_complete(dest)


@pytest.mark.filterwarnings("ignore::featstore.FeatstoreWarning")
@pytest.mark.parametrize("loss", ["archive", "archive's end", "journal's end", "journal's bytes"])
def test_the_journal_never_claims_what_the_store_lacks(tmp_path, loss):
    extract(ITEMS, parts, tmp_path / "whole", 0, archive_bytes=900)
    archives = sorted(path.name for path in (tmp_path / "whole").glob("*.lca"))
    assert len(archives) > 3
    for name in archives:
        dest = shutil.copytree(tmp_path / "whole", tmp_path / name.removesuffix(".lca"))
        journal = dest / ".sources" / name.removesuffix("-outputs.lca")
        if loss == "archive":
            (dest / name).unlink()
        elif loss == "journal's bytes":
            journal.write_bytes(bytes(32) + b"\1" * 9 + journal.read_bytes()[41:])
        else:
            cut = dest / name if loss == "archive's end" else journal
            os.truncate(cut, cut.stat().st_size // 3)
        assert 0 < len(rerun(dest)) < 7
        assert_complete(dest)
        assert rerun(dest) == []


def test_a_store_that_was_copied_without_its_journals_resumes(tmp_path):
    extract(ITEMS[:7], parts, tmp_path, 0)
    shutil.rmtree(tmp_path / ".sources")
    assert len(rerun(tmp_path)) == 12
    assert_complete(tmp_path)
    assert rerun(tmp_path) == []


@pytest.mark.parametrize("jobs", [0, 3])
def test_an_id_from_two_sources_fails_the_second_in_every_run(tmp_path, jobs):
    def fn(n):
        return [Output("same", [n]), Output(f"own{n}", [n])]

    for items in (ITEMS[:6], ITEMS[::-1], ITEMS):
        report = extract(items, fn, tmp_path, jobs)
        store = featstore.open(tmp_path)
        assert len(store) == len(items) + 1
        assert {f.id for f in report.failed} == dict(items).keys() - {f"u{store['same'][0]}"}
        assert "another source gives the id 'same'" in report.failed[0].cause


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("runs", [1, 2])
def test_an_output_and_a_plain_item_cannot_share_an_id(tmp_path, order, runs):
    items = [("a", [1]), ("b", Output("a", [2]))][::order]
    if runs == 2:
        extract(items[:1], lambda value: value, tmp_path, 0)
    report = extract(items, lambda value: value, tmp_path, 0)
    assert [failure.id for failure in report.failed] == [items[1][0]]
    assert featstore.open(tmp_path)["a"].tolist() == [1 if order == 1 else 2]


def test_a_failed_source_keeps_its_ids_from_others(tmp_path):
    def failing(_):
        yield Output("x", [1])
        raise ValueError("late")

    assert len(extract([("a", 0)], failing, tmp_path, 0).failed) == 1
    assert len(extract([("b", 0)], lambda _: Output("x", [2]), tmp_path, 0).failed) == 1


@pytest.mark.parametrize("place", ["{}", "memory://{0.parent.name}/{0.name}"])
@pytest.mark.parametrize("is_sample", [False, True])
@pytest.mark.parametrize("is_killed", [False, True])
def test_shards_that_give_one_id_at_once_leave_one_copy(
    tmp_path, place, is_sample, is_killed, monkeypatch
):
    dest, others = place.format(tmp_path), []

    def fn(n):
        value = {"x": [n]} if is_sample else [n]
        return [Output(id, value) for id in [f"own{n}", "same", f"last{n}"]]

    def late(n):
        others.append(others or extract(ITEMS, fn, dest, 0, shard="1/2"))
        if is_killed:
            monkeypatch.setattr("featstore.jobs.job.Job._index", lambda *_: 0)
        return fn(n)

    report = extract(ITEMS, late, dest, 0, shard="0/2")
    monkeypatch.undo()
    again = extract(ITEMS, fn, dest, 0, shard="0/2")
    store = featstore.open(dest)
    assert len(store) == 25 and len(again.failed) == 12 - again.other_shards
    assert is_killed or (len(report.failed), report.written) == (
        len(again.failed),
        2 * len(again.failed),
    )
    assert all(
        (store[f"last{n}"]["x"] if is_sample else store[f"last{n}"]) == [n] for _, n in ITEMS
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Output("a", [3]), "gives the id 'a' twice"),
        (Output(7, [3]), "an id is text"),
        (Output("c", None), "output 'c': its dtype is object"),
        (Output("c", [3], {"f": print}), "JSON cannot keep"),
        (Output("c", {"x": 3}), "holds plain arrays"),
    ],
)
def test_a_bad_output_costs_only_itself_and_its_source_is_tried_again(tmp_path, bad, cause):
    good = [Output("a", [1]), Output("b", [2])]
    (failure,) = extract([("s", 0)], lambda _: [good[0], bad, good[1]], tmp_path, 0).failed
    assert failure.id == "s" and cause in failure.cause
    assert featstore.open(tmp_path).ids == ["a", "b"]
    assert extract([("s", 0)], lambda _: [good[1], Output("c", [3])], tmp_path, 0).written == 1
    assert extract([("s", 0)], pytest.fail, tmp_path, 0).skipped == 1


@pytest.mark.parametrize(
    ("fn", "batch_size", "cause"),
    [
        (lambda _: [Output("a", [1]), np.ones(2)], None, "ndarray among its Outputs"),
        (lambda _: iter([{"x": 1}]), None, "fn yielded a dict"),
        (lambda _: [Output("a", [1]), Output("b", [1])], 3, "one list of Outputs for each source"),
    ],
)
def test_a_result_of_no_known_form_is_explained(tmp_path, fn, batch_size, cause):
    (failure,) = extract([("s", 0)], fn, tmp_path, 0, batch_size=batch_size).failed
    assert cause in failure.cause


@pytest.mark.parametrize("jobs", [0, 1, 2])
def test_an_empty_list_is_an_array_only_among_plain_arrays(tmp_path, jobs):
    def slow(value):
        time.sleep(0.1 * bool(value))
        return value

    extract({"a": [], "b": [1]}, slow, tmp_path / "plain", jobs)
    store = featstore.open(tmp_path / "plain")
    assert store["a"].shape == (0,) and (jobs > 1 or store.ids == ["a", "b"])
    extract({"a": [], "b": Output("c", [1]), "d": []}, slow, tmp_path / "outputs", jobs)
    assert featstore.open(tmp_path / "outputs").ids == ["c"]
    assert extract(ITEMS, lambda _: [], tmp_path / "none", jobs).no_output == 12
    assert rerun(tmp_path / "none") == []


def test_an_empty_list_outlives_its_worker(tmp_path):
    items = {"a": [], "dies": None, "b": [1]}
    report = extract(items, lambda value: os._exit(1) if value is None else value, tmp_path, 1)
    assert [failure.id for failure in report.failed] == ["dies"]
    assert sorted(featstore.open(tmp_path)) == ["a", "b"]


def test_memory_is_flat_over_a_sources_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_ARCHIVE_ARRAYS", 500)
    sizes = []

    def many(_):
        for n in range(3001):
            if n in (1000, 3000):
                gc.collect()  # It empties Python's free lists.
                sizes.append(tracemalloc.get_traced_memory()[0])
            yield Output(str(n), [n])

    tracemalloc.start()
    try:
        assert extract([("s", 0)], many, tmp_path, 0).written == 3001
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 2000 * 16


def test_the_registry_remembers_ids_whose_buckets_overflow():
    with closing(registry.Registry(History())) as ids:
        assert all(ids.take(str(n), Attempt.at("a")) for n in range(2000))
        for n in range(2000):
            with pytest.raises(featstore.DuplicateIdError):
                ids.take(str(n), Attempt.at("b"))


def take_own(ids, id):
    return ids.log_own([Attempt.at(id).source]) or ids.take(id, Attempt.at(id))


def test_plain_ids_that_another_worker_logged_are_refused_to_outputs(monkeypatch):
    monkeypatch.setattr(registry, "PAGE_BYTES", 64)
    ids = [str(n) for n in range(100)]
    with closing(registry.Registry(History())) as shared:
        earlier = object.__new__(registry.Registry)  # A worker that has not yet seen an output.
        vars(earlier).update(vars(shared))
        worker = child(lambda own: [take_own(own, id) for id in ids[::2]], shared)
        assert all(take_own(shared, id) for id in ids[1::2])
        worker.join()
        assert shared.take("late", Attempt.at("other"))
        for id in ids:
            with pytest.raises(featstore.DuplicateIdError, match="another source"):
                shared.take(id, Attempt.at("other"))
        with pytest.raises(featstore.DuplicateIdError, match="another source"):
            take_own(earlier, "late")
