"""Work is done in groups that are bounded in bytes, and a bad item costs only itself."""

import sys

import numpy as np
import pytest

import featstore
from featstore.jobs import cluster
from featstore.runs import bounded_runs, halves, retry_in_parts, singles


def test_a_run_ends_by_count_or_by_size_and_takes_nothing_ahead():
    sizes = iter([1, 1, 1, 9, 30, 2, 7])
    runs = bounded_runs(sizes, int, 3, 10)
    assert [next(runs), next(runs), next(sizes), *runs] == [[1, 1, 1], [9, 30], 2, [7]]


@pytest.mark.parametrize(
    ("split", "calls"),
    [
        (halves, ["ab!de", "ab", "!de", "!", "de"]),
        (singles, ["ab!de", "a", "b", "!", "d", "e"]),
    ],
)
def test_a_failed_step_is_retried_until_the_bad_item_is_alone(split, calls):
    made, error = [], ValueError("bad")

    def step(letters):
        made.append(letters)
        if "!" in letters:
            raise error
        return letters.upper()

    outcomes = list(retry_in_parts(step, "ab!de", split))
    assert made == calls
    tried = [part for part in calls if part == "!" or "!" not in part]
    assert outcomes == [(part, error if part == "!" else part.upper()) for part in tried]


def test_an_error_of_another_class_is_not_retried():
    with pytest.raises(ZeroDivisionError):
        list(retry_in_parts(lambda items: 1 / 0, [1, 2], catch=featstore.FeatstoreError))


@pytest.mark.parametrize(
    ("source", "cores", "sizes"),
    [
        (lambda shared: "a.wav", 1, [16, 4]),
        (lambda shared: np.zeros(30_000, "u1"), 1, [5, 5, 5, 5]),
        (lambda shared: np.zeros(30_000, "u1"), 2, [8, 8, 4]),
        (lambda shared: np.zeros(10**6, "u1"), 6, [6, 6, 6, 2]),
        (lambda shared: (shared, 3), 1, [16, 4]),
        (lambda shared: lambda: 1, 1, [16, 4]),
    ],
    ids=["paths", "arrays", "two cores", "one for each core", "shared", "closures"],
)
def test_a_ray_group_is_bounded_in_bytes(monkeypatch, source, cores, sizes):
    ray = pytest.importorskip("ray")  # Only its pickler runs.
    monkeypatch.setattr(cluster, "_GROUP_BYTES", 100_000)
    shared = np.zeros(10**6, "u1")
    items = ((str(n), source(shared)) for n in range(20))
    groups = list(iter(lambda: cluster.next_group(ray, items, 16, cores), []))
    assert list(map(len, groups)) == sizes
    assert [id for group in groups for id, _ in group] == list(map(str, range(20)))


def test_after_a_failed_batch_each_result_is_stored_before_the_next_call(tmp_path):
    buffer, calls = np.zeros((4, 2), "i4"), []

    def compute(numbers):
        calls.append(numbers)
        if 2 in numbers:
            sys.exit("two")
        buffer[: len(numbers)] = np.array(numbers)[:, None]
        return buffer[: len(numbers)]

    report = featstore.extract({str(n): n for n in range(6)}, compute, tmp_path, 0, batch_size=4)
    assert report.failed == [featstore.Failure("2", "SystemExit: two")]
    assert calls == [[0, 1, 2, 3], [0], [1], [2], [3], [4, 5]]
    stored = {id: values.tolist() for id, values in featstore.open(tmp_path).items()}
    assert stored == {str(n): [n, n] for n in (0, 1, 3, 4, 5)}
