import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import featstore
from featstore import extract
from featstore.idset import IdSet
from samples import assert_same, fbank, on_grid, run_cli, run_python
from trials.processes import limit_file_size

ITEMS = [(f"u{n}", n) for n in range(1, 41)]


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "store"


def assert_holds(dest, items=ITEMS):
    store = featstore.open(dest)
    assert sorted(store) == sorted(id for id, _ in items)
    for id, frames in items:
        tick_power = store.info(id).tick_power  # An array of a few frames may get a finer step.
        assert tick_power == -5 or frames < 20
        assert_same(store[id], on_grid(fbank(frames), tick_power))
    assert run_cli("verify", dest).stdout.count("\n") == 1


def without(*ids):
    return [item for item in ITEMS if item[0] not in ids]


@pytest.mark.parametrize("jobs", [0, 1, 3])
def test_a_store_with_its_settings_index_and_bounded_archives(dest, jobs):
    report = extract(iter(ITEMS), fbank, dest, jobs, attrs={"model": "m"}, archive_bytes=9000)
    assert (report.written, report.skipped, report.failed) == (40, 0, [])
    assert_holds(dest)
    assert featstore.open(dest).attrs.items() >= {"model": "m", "tick_power": None}.items()
    assert (dest / "featstore.index").exists()
    assert all(path.stat().st_size <= 9000 for path in dest.glob("*.lca"))


def test_workers_write_their_own_archives_and_items_are_taken_lazily(dest):
    taken, ahead = [], []

    def items():
        for number in range(300):
            taken.append(number)
            yield str(number), number

    extract(
        items(),
        lambda _: [os.getpid()],
        dest,
        2,
        progress=lambda r: ahead.append(len(taken) - r.written),
    )
    store = featstore.open(dest)
    writers = {(store.info(id).path, int(store[id][0])) for id in store}
    assert len(writers) == len({pid for _, pid in writers} - {os.getpid()}) == 2
    assert max(ahead) <= 4


def test_fn_may_yield_pieces_and_a_failure_among_them_leaves_nothing(dest):
    def pieces(frames):
        yield from np.array_split(fbank(frames), 7)
        assert frames != 900, "late"

    report = extract([("a", 900), ("b", 1300)], pieces, dest)
    assert report.failed == [featstore.Failure("a", "AssertionError: late\nassert 900 != 900")]
    assert_holds(dest, [("b", 1300)])


def test_bad_items_cost_only_themselves_and_are_logged(dest, caplog):
    def compute(frames):
        return {3: lambda: 1 / 0, 4: lambda: "text", 5: sys.exit}.get(
            frames, lambda: fbank(frames)
        )()

    items = [*ITEMS, ("u1", 9), ("", 9), (7, 9), ("unsendable", lambda: 0)]
    report = extract(items, compute, dest, 2)
    causes = {failure.id: failure.cause for failure in report.failed}
    assert set(causes) == {"u3", "u4", "u5", "u1", "", "7", "unsendable"}
    assert causes["u3"] == "ZeroDivisionError: division by zero" and "same id" in causes["u1"]
    assert "'u3' failed: ZeroDivisionError" in caplog.text
    assert_holds(dest, without("u3", "u4", "u5"))


@pytest.mark.parametrize("batch_size", [None, 6])
def test_a_worker_that_dies_or_hangs_is_replaced_and_its_item_named(dest, batch_size):
    def one(frames):
        if frames == 7:
            os.kill(os.getpid(), 9)
        if frames == 8:
            os._exit(3)
        time.sleep(99 * (frames == 30))
        return fbank(frames)

    fn = one if batch_size is None else lambda batch: list(map(one, batch))
    report = extract(ITEMS, fn, dest, 2, timeout=2 / (batch_size or 1) + 0.5, batch_size=batch_size)
    causes = {failure.id: failure.cause for failure in report.failed}
    assert set(causes) == {"u7", "u8", "u30"} and report.written == 37
    assert re.search("SIGKILL|status 9", causes["u7"])
    assert "memory is a likely cause" in causes["u7"]
    assert "status 3" in causes["u8"] and "timeout" in causes["u30"]
    assert_holds(dest, without(*causes))


def test_one_worker_keeps_the_order_of_the_items_after_a_crash(dest, tmp_path):
    def crashing_once(batch):
        if 5 in batch and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            time.sleep(0.2)  # The next task is waiting by now.
            os._exit(1)
        return np.array(batch)[:, None]

    assert not extract(ITEMS[:12], crashing_once, dest, 1, batch_size=2).failed
    assert list(featstore.open(dest)) == [id for id, _ in ITEMS[:12]]


def test_a_batched_fn_finds_the_item_at_fault(dest):
    def compute(batch):
        assert 11 not in batch and len(batch) <= 8
        return [] if 40 in batch else list(map(fbank, batch))

    report = extract(ITEMS, compute, dest, batch_size=8)
    assert [failure.id for failure in report.failed] == ["u11", "u40"]
    assert "0 arrays for 1 sources" in report.failed[1].cause
    assert_holds(dest, without("u11", "u40"))


def test_a_job_in_which_everything_fails_stops_early(dest):
    report = extract(((str(n), n) for n in range(10**9)), lambda _: 1 / 0, dest, 2)
    assert report.stopped_early and 50 <= len(report.failed) <= 55
    assert len(extract(ITEMS, lambda _: 1 / 0, dest, give_up_after=None).failed) == 40


def test_an_error_in_the_items_is_raised_after_the_work_so_far_is_saved(dest):
    def items():
        yield from ITEMS[:9]
        raise OSError("the list broke")

    with pytest.raises(OSError, match="the list broke"):
        extract(items(), fbank, dest, 2)
    assert_holds(dest, ITEMS[:9])


@pytest.mark.posix
def test_a_destination_that_fails_ends_the_job_and_a_rerun_resumes(dest):
    def limit():
        limit_file_size(20_000)

    with pytest.raises(featstore.StorageError, match="File too large"):
        extract(ITEMS, lambda frames, _: fbank(frames), dest, setup=limit)
    assert 0 < extract(ITEMS, fbank, dest).skipped < 40
    assert_holds(dest)


@pytest.mark.parametrize("ending", [pytest.param("ctrl-c", marks=pytest.mark.posix), "kill"])
def test_a_stopped_parent_leaves_no_worker_and_a_rerun_does_the_rest(dest, ending):
    code = """
import os, sys, time, featstore, numpy as np
def compute(frames):
    if frames > 20:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(99)
    return np.load(sys.argv[2])[f"u{frames}"]
featstore.extract([(f"u{n}", n) for n in range(1, 41)], compute, sys.argv[1], 2)
"""
    np.savez(dest.with_name("in.npz"), **{id: fbank(frames) for id, frames in ITEMS})
    command = [sys.executable, "-c", code, dest, dest.with_name("in.npz")]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    restore = restore if ending == "ctrl-c" else {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **restore
    ) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        with pytest.raises(featstore.BusyError, match="another job"):
            extract(ITEMS, fbank, dest)
        parent.send_signal(signal.SIGINT) if ending == "ctrl-c" else parent.kill()
        assert parent.stdout.read() == b""  # which returns only when the workers have gone too
    assert len(workers) == 2
    report = extract(ITEMS, lambda frames: fbank(frames) if frames > 20 else 1 / 0, dest, 3)
    assert (report.written, report.skipped, report.failed) == (20, 20, [])
    assert_holds(dest)


def test_other_settings_are_refused(dest):
    extract(ITEMS[:3], fbank, dest, attrs={"model": ("a", 1)})
    for options in (
        {"attrs": {"model": "b"}},
        {},
        {"attrs": {"model": ["a", 1]}, "tick_power": -4},
    ):
        with pytest.raises(featstore.UsageError, match="other settings: (model|tick_power) was"):
            extract(ITEMS, fbank, dest, **options)
    assert extract(ITEMS, fbank, dest, attrs={"model": ("a", 1)}).written == 37


def test_shards_fill_one_store_side_by_side_and_none_runs_twice(dest):
    code = """
import sys, featstore, samples
items = [(f"u{n}", n) for n in range(1, 41)]
featstore.extract(items, samples.fbank, sys.argv[1], shard=sys.argv[2])
"""
    checked = []

    def meanwhile(report):
        if not checked:
            checked.append(True)
            for shard, status in (("1/3", 0), ("2/3", 0), ("3/3", 1), ("1/2", 1)):
                result = run_python(code, dest, shard)
                assert result.returncode == status and ("another job" in result.stderr) == status

    assert 5 < extract(ITEMS, fbank, dest, shard=(0, 3), progress=meanwhile).written < 25
    assert_holds(dest)
    assert extract(ITEMS, fbank, dest).skipped == 40
    with pytest.raises(featstore.UsageError, match="K/N"):
        extract(ITEMS, fbank, dest, shard="4/3")


@pytest.mark.posix
def test_the_model_is_loaded_once_and_shared_and_each_worker_has_its_own_state(dest):
    loads = []

    def compute(_, weights, state):
        time.sleep(0.01)
        return [weights.sum(), state, os.getpid(), psutil.Process().memory_full_info().uss]

    extract(
        ITEMS,
        compute,
        dest,
        2,
        model=lambda: loads.append(1) or np.ones(2**24, int),
        setup=os.getpid,
    )
    rows = featstore.open(dest).read_batch(id for id, _ in ITEMS)[0]
    assert loads == [1] and (rows[:, 0] == 2**24).all() and (rows[:, 1] == rows[:, 2]).all()
    assert len(set(rows[:, 1])) == 2 and rows[:, 3].max() < 2**26  # half of the weights
    assert extract(ITEMS, compute, dest, model=lambda: 1 / 0).skipped == 40


def test_a_failed_set_up_is_an_error(dest):
    for setup, cause in ((lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(9), "status 9")):
        with pytest.raises(featstore.FeatstoreError, match=f"set-up.*{cause}"):
            extract(ITEMS, fbank, dest, setup=setup)


def test_workers_use_one_thread_also_after_the_parent_has_used_torch(dest):
    code = """
import sys, featstore, threadpoolctl, torch
torch.set_num_threads(4)
weights = torch.randn(600, 600)
(weights @ weights).exp().sum()
def compute(_):
    (weights @ weights).exp().sum()
    pools = threadpoolctl.threadpool_info()
    return [torch.get_num_threads(), *(pool["num_threads"] for pool in pools)]
print(featstore.extract([("a", 0), ("b", 0)], compute, sys.argv[1], 2, timeout=60).written)
"""
    assert run_python(code, dest).stdout == "2\n"
    assert set(featstore.open(dest)["a"].tolist()) == {1}


def test_the_id_set_remembers_across_its_merges():
    seen = IdSet()
    assert all(seen.add(str(number)) for number in range(20_000))
    assert not any(seen.add(str(number)) for number in range(20_000))
