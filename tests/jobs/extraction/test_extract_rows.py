import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore.jobs.cluster import check_drafts
from featstore.jobs.history import Attempt, History
from featstore.jobs.registry import Registry
from featstore.storage.location import Location
from samples import assert_same, on_grid, run_cli, run_python
from trials.processes import KILLED

COUNT = 1500  # more than is gathered for one write
ITEMS = [(f"d{n}", n) for n in range(COUNT)]
TABLE = np.random.default_rng(0).normal(size=(COUNT, 24)).astype(np.float32)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract(fn, jobs=1, items=ITEMS, **options):
    options = {"codec": "lossless", "batch_size": 10} | options
    return featstore.extract(items, fn, "store", jobs, **options)


def stored(numbers=range(COUNT)):
    store, ids = featstore.open("store"), [f"d{n}" for n in numbers]
    assert sorted(store) == sorted(ids)
    return store.read_batch(ids)[0]


def assert_holds_all_but(*lost, count=COUNT):
    kept = [n for n in range(count) if n not in lost]
    assert_same(stored(kept), TABLE[kept])


def failed_ids(report):
    return sorted(failure.id for failure in report.failed)


@pytest.mark.parametrize("jobs", [0, 2])
@pytest.mark.parametrize("form", [np.asarray, list])
def test_small_batches_share_packs(form, jobs):
    report = extract(lambda numbers: form(TABLE[numbers]), jobs)
    assert (report.written, report.packed, report.values) == (COUNT, COUNT, TABLE.size)
    assert report.stored_bytes < TABLE.nbytes + 10 * COUNT
    assert_holds_all_but()


def test_a_function_may_reuse_the_tensor_that_it_returns():
    torch = pytest.importorskip("torch")
    out = torch.empty(10, 24)
    assert extract(lambda numbers: out.copy_(torch.from_numpy(TABLE[numbers])), 0).packed == COUNT
    assert_holds_all_but()


@pytest.mark.parametrize(("codec", "packed"), [("auto", 0), ("lilcom", 0), ("grid", 100)])
@pytest.mark.filterwarnings("ignore::featstore.PrecisionWarning")
def test_lilcom_records_stay_records(codec, packed):
    report = extract(TABLE.__getitem__, items=ITEMS[:100], codec=codec, tick_power=-5)
    assert (report.written, report.packed) == (100, packed)
    assert_same(stored(range(100)), on_grid(TABLE[:100]))
    assert report.largest_error == np.abs(on_grid(TABLE[:100]) - TABLE[:100]).max()


@pytest.mark.parametrize("as_columns", [True, False])
def test_dicts_of_small_fields_are_packed(as_columns):
    def fn(numbers):
        if as_columns:
            return {"x": TABLE[numbers], "label": numbers, "text": [f"é{n}" for n in numbers]}
        return [{"x": TABLE[n], "label": n, "text": f"é{n}"} for n in numbers]

    assert extract(fn, codec="auto", fields={"x": {"relative_error": 0.01}}).packed == COUNT
    sample = featstore.open("store")["d1499"]
    error = np.linalg.norm(sample.pop("x") - TABLE[-1]) / np.linalg.norm(TABLE[-1])
    assert 0 < error <= 0.01 and sample == {"label": 1499, "text": "é1499"}


def test_results_of_other_shapes_keep_their_values_and_their_order():
    def one(n):
        return TABLE[n, : 5 if n == 45 or n >= 80 else 24]

    report = extract(lambda numbers: list(map(one, numbers)), items=ITEMS[:100])
    store = featstore.open("store")
    assert list(store) == [id for id, _ in ITEMS[:100]] and report.packed == 90
    for id, n in ITEMS[:100]:
        assert_same(store[id], one(n))


def test_a_bad_source_or_a_refused_row_costs_only_itself():
    def fn(numbers):
        assert 700 not in numbers
        return np.where(np.array(numbers)[:, None] == 33, np.nan, TABLE[numbers])

    report = extract(fn, codec="grid", tick_power=-5)
    assert failed_ids(report) == ["d33", "d700"] and report.packed > COUNT - 50
    kept = [n for n in range(COUNT) if n not in (33, 700)]
    assert_same(stored(kept), on_grid(TABLE[kept]))


@pytest.mark.parametrize(
    "result",
    [
        lambda n: np.ones((n + 1, 4)),
        lambda n: {"x": np.ones((n, 4)), "y": [1] * (n + 1)},
        lambda n: {},
        lambda n: np.array(["text"] * n),
        lambda n: np.ma.masked_all((n, 4)),
    ],
)
def test_a_result_that_cannot_be_stored_fails_by_item(result):
    report = extract(lambda numbers: result(len(numbers)), 0, ITEMS[:20], codec="auto")
    assert (report.written, len(report.failed)) == (0, 20)


def test_a_repeated_id_costs_only_its_second_row():
    report = extract(TABLE.__getitem__, items=[*ITEMS[:50], ("d7", 99), *ITEMS[50:99]])
    assert (failed_ids(report), report.packed) == (["d7"], 99)
    assert_holds_all_but(count=99)


def test_a_crash_does_not_lose_the_rows_that_its_worker_had_gathered():
    def fn(numbers):
        if 1234 in numbers:
            os.kill(os.getpid(), 9)
        return TABLE[numbers]

    report = extract(fn)
    assert (failed_ids(report), report.written) == (["d1234"], COUNT - 1)
    assert_holds_all_but(1234)


def test_a_rerun_after_kill_9_computes_exactly_what_is_missing():
    np.save("table.npy", TABLE)
    code = """
import os, featstore, numpy as np
table = np.load("table.npy")
fn = lambda numbers: os.kill(os.getpid(), 9) if 1400 in numbers else table[numbers]
items = [(f"d{n}", n) for n in range(len(table))]
featstore.extract(items, fn, "store", 0, codec="lossless", batch_size=10)
"""
    assert run_python(code).returncode == KILLED
    asked = []
    report = extract(lambda numbers: asked.extend(numbers) or TABLE[numbers], 0)
    assert (report.skipped, asked) == (1030, list(range(1030, COUNT)))
    assert_holds_all_but()
    assert run_cli("verify", "store").exit_code == 0


def test_failures_do_not_stop_a_job_whose_good_rows_still_wait():
    def fn(numbers):
        assert max(numbers) < 10 or min(numbers) >= 60
        return TABLE[numbers]

    report = extract(fn, items=ITEMS[:100], give_up_after=20)
    assert (report.written, len(report.failed), report.stopped_early) == (50, 50, False)


def test_an_output_cannot_take_the_id_of_a_packed_row():
    def fn(numbers):
        if numbers[0] < 30:
            return TABLE[numbers]
        return [[featstore.Output("d3" if n == 35 else f"d{n}", TABLE[n])] for n in numbers]

    report = extract(fn, items=ITEMS[:40])
    assert (failed_ids(report), report.packed) == (["d35"], 30)
    assert_holds_all_but(35, count=40)


@pytest.mark.parametrize("spelling", ["{}", "row-{}"])
def test_a_rerun_on_many_rows_computes_exactly_the_missing_ones(spelling):
    def run(numbers):
        items = ((spelling.format(n), n) for n in numbers)
        return featstore.extract(items, np.array, "store", 0, batch_size=1000)

    assert run(n for n in range(22_000) if n % 100).packed == 21_780
    report = run(range(22_000))
    assert (report.written, report.skipped) == (220, 21_780)


def test_a_ray_task_gives_up_only_the_row_whose_id_another_task_took():
    report = featstore.extract(
        ITEMS[:40], TABLE.__getitem__, "drafts", codec="lossless", batch_size=10
    )
    (draft,) = Path("drafts").glob("*.lca")
    with closing(Registry(History())) as registry:
        assert registry.take("d7", Attempt.at("another"))
        check_drafts([Location(draft)], dict(ITEMS[:40]), registry, report)
    assert (failed_ids(report), report.written, report.packed) == (["d7"], 39, 39)
    Path("store").mkdir()
    draft.rename("store/0.lca")
    assert_holds_all_but(7, count=40)
    assert run_cli("verify", "store").exit_code == 0


def test_shards_pack_their_own_rows():
    assert sum(extract(TABLE.__getitem__, shard=(k, 2)).packed for k in (0, 1)) == COUNT
    assert_holds_all_but()
    assert len(list(Path("store").glob("*.lca"))) == 2
