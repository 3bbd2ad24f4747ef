"""`groups`, `weights`, `drop_last`, `equal_ranks`, and resuming on another number of ranks."""

import json
import pickle
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import featstore
from featstore import BatchSampler, FeatstoreWarning, UsageError

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, 300, 500)
GROUPS = RANDOM.integers(0, 7, 500)
LIMITS = [
    {"batch_size": 8},
    {"batch_size": 8, "bucketing": True},
    {"batch_size": 8, "shuffle": False},
    {"max_frames": 1500},
    {"max_frames": 1500, "bucketing": False},
    {"max_frames": 1500, "batch_size": 9},
]
each_limit = pytest.mark.parametrize("limits", LIMITS, ids=str)


def flat(batches):
    return sorted(chain.from_iterable(batches))


def epochs(sampler, count):
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(count)]


def assert_within(batches, limits):
    for batch in batches:
        assert 0 < len(batch) <= limits.get("batch_size", 500)
        assert len(batch) * LENGTHS[batch].max() <= limits.get("max_frames", np.inf)


@each_limit
def test_a_batch_never_mixes_two_groups(limits):
    batches = list(BatchSampler(LENGTHS, groups=GROUPS, **limits))
    assert flat(batches) == list(range(500))
    assert all(len(set(GROUPS[batch])) == 1 for batch in batches)
    assert_within(batches, limits)


def test_groups_may_be_text_rows_or_objects():
    expected = list(BatchSampler(LENGTHS, 1500, groups=GROUPS))
    rows = np.stack([GROUPS % 2, GROUPS // 2], axis=1)
    for groups in ([f"g{9 - g}" for g in GROUPS], rows, [g or None for g in GROUPS]):
        assert list(BatchSampler(LENGTHS, 1500, groups=groups)) == expected


@each_limit
def test_each_array_comes_as_often_as_its_weight_says(limits):
    weights = np.array([0, 0.25, 1, 2.5, 3])[np.arange(500) % 5]
    total = np.zeros(500)
    for batches in epochs(BatchSampler(LENGTHS, weights=weights, groups=GROUPS, **limits), 40):
        times = np.bincount(flat(batches), minlength=500)
        assert (np.abs(times - weights) < 1).all() and times.sum() == weights.sum()
        total += times
    assert_within(batches, limits)
    assert np.abs(total / 40 - weights).max() < 0.3


def test_the_repeats_of_an_array_get_crops_of_their_own(tmp_path):
    with featstore.Writer(tmp_path / "a") as writer:
        writer.write("long", np.zeros((5000, 2)))
    store = featstore.open(tmp_path)
    sampler = BatchSampler(store.lengths, batch_size=3, weights=[6])
    starts = [batch.starts.tolist() for batch in store.batches(sampler, crop=10)]
    assert len(set(flat(starts))) == 6
    sampler.set_epoch(0, start_batch=1)
    assert [batch.starts.tolist() for batch in store.batches(sampler, crop=10)] == starts[1:]


@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("bucketing", [False, True])
def test_drop_last_gives_full_batches_and_leaves_out_other_arrays_each_epoch(groups, bucketing):
    sampler = BatchSampler(
        LENGTHS, batch_size=8, groups=groups, bucketing=bucketing, drop_last=True
    )
    sizes = [500] if groups is None else np.bincount(groups)
    seen = Counter()
    for batches in epochs(sampler, 12):
        assert list(map(len, batches)) == [8] * sum(size // 8 for size in sizes)
        assert len(set(flat(batches))) == 8 * len(batches)
        seen.update(flat(batches))
    assert min(seen[position] for position in range(500)) >= 6


def test_under_max_frames_a_full_batch_has_no_room_for_another_array():
    assert list(map(len, BatchSampler([10] * 25, 100, drop_last=True))) == [10, 10]
    in_order = {"shuffle": False, "drop_last": True}
    assert list(BatchSampler([50, 40, 30, 20], 100, **in_order)) == [[0, 1]]
    assert list(BatchSampler([50, 40, 30, 45], 100, **in_order)) == [[0, 1], [2, 3]]
    with pytest.warns(FeatstoreWarning, match="no batch is full"):
        assert list(BatchSampler([1, 2], batch_size=3, drop_last=True)) == []


@each_limit
@pytest.mark.parametrize("ranks", [4, 200])
def test_unequal_ranks_get_every_array_once(limits, ranks):
    samplers = [
        BatchSampler(LENGTHS, rank=rank, world_size=ranks, equal_ranks=False, **limits)
        for rank in range(ranks)
    ]
    counts, shares = list(map(len, samplers)), list(map(list, samplers))
    assert flat(chain(*shares)) == list(range(500))
    assert counts == list(map(len, shares))


@pytest.mark.parametrize("is_equal", [True, False])
def test_an_epoch_goes_on_through_any_numbers_of_ranks(is_equal):
    options = {"max_frames": 1500, "groups": GROUPS, "equal_ranks": is_equal}
    planned, got, state = list(BatchSampler(LENGTHS, **options)), [], None
    for ranks, steps in ((2, 5), (3, 4), (7, 1), (1, 2), (5, None)):
        samplers = [
            BatchSampler(LENGTHS, rank=r, world_size=ranks, **options) for r in range(ranks)
        ]
        for sampler in samplers if state else ():
            sampler.load_state_dict(json.loads(state))
        got += chain.from_iterable(islice(sampler, steps) for sampler in samplers)
        state = json.dumps(samplers[0].state_dict())
        assert steps is None or all(one.state_dict() == json.loads(state) for one in samplers)
    left_out = (len(planned) - 31) % 5
    assert left_out and sorted(got) == sorted(planned[: len(planned) - left_out * is_equal])


def test_a_state_knows_its_groups_and_weights():
    mixed = BatchSampler(LENGTHS, 1500, groups=GROUPS, weights=GROUPS)
    assert list(pickle.loads(pickle.dumps(mixed))) == list(mixed)
    for other in ({"groups": GROUPS}, {"groups": GROUPS % 2, "weights": GROUPS}, {}):
        with pytest.raises(UsageError, match="whose (groups|weights)_checksum was"):
            BatchSampler(LENGTHS, 1500, **other).load_state_dict(mixed.state_dict())


@each_limit
@pytest.mark.parametrize("groups", [None, GROUPS])
def test_for_a_framework_that_has_asked_the_length_every_epoch_is_whole_at_that_length(
    limits, groups
):
    sampler = BatchSampler(LENGTHS, groups=groups, **limits)
    length, seen = len(sampler), set()
    for epoch in range(20):
        sampler.sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == length and flat(batches) == list(range(500))
        assert groups is None or all(len(set(groups[batch])) == 1 for batch in batches)
        assert_within(batches, limits)
        seen.add(str(batches))
    assert len(seen) == (20 if sampler.shuffle else 1)


def test_an_epoch_that_the_program_chose_outlasts_a_frameworks_count():
    sampler, seen = BatchSampler(LENGTHS, 1500), []
    sampler.set_epoch(5)
    for number in range(3):
        sampler.sampler.set_epoch(number)
        seen.append(list(sampler))
    assert seen == epochs(BatchSampler(LENGTHS, 1500), 8)[5:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": GROUPS[1:]}, "groups has 499 entries"),
        ({"groups": "speaker"}, "groups has a single value"),
        ({"groups": [[1]] * 499 + [[1, 2]]}, "differ in length"),
        ({"weights": [1] * 499 + [-1]}, "position 499 is -1"),
        ({"weights": [np.nan] * 500}, "position 0 is nan"),
        ({"weights": ["a"] * 500}, "list of numbers"),
        ({"weights": np.ones((500, 2))}, "one number for each"),
        ({"weights": np.zeros(500)}, "add up to 0"),
        ({"weights": np.full(500, 1e12)}, "add up to 5e"),
    ],
)
def test_bad_groups_and_weights_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        BatchSampler(LENGTHS, 1500, **options)
