import json
from itertools import chain, islice

import numpy as np
import pytest

from featstore import BatchSampler, FeatstoreWarning, UsageError

LENGTHS = np.random.default_rng(0).integers(0, 1500, 3001)
OPTIONS = [
    {"max_frames": 9000},
    {"max_frames": 9000, "bucketing": False},
    {"max_frames": 9000, "batch_size": 11},
    {"max_frames": 9000, "shuffle": False},
    {"batch_size": 16},
    {"batch_size": 16, "bucketing": True},
]


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize("options", OPTIONS)
def test_ranks_get_equal_shares_of_one_epoch_within_the_limits(options, world_size):
    everything = list(BatchSampler(LENGTHS, **options))
    assert sorted(chain(*everything)) == list(range(len(LENGTHS)))
    for batch in everything:
        assert 0 < len(batch) <= options.get("batch_size", len(LENGTHS))
        assert len(batch) * LENGTHS[batch].max() <= options.get("max_frames", np.inf)
    ranks = [
        BatchSampler(LENGTHS, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]
    counts, steps = {len(rank) for rank in ranks}, list(chain(*zip(*ranks, strict=True)))
    rounds = len(everything) // world_size
    if options.get("shuffle", True):
        assert counts == {rounds} and steps == everything[: len(steps)]
    else:
        assert counts == {-(-len(everything) // world_size)}
        assert steps[: rounds * world_size] == everything[: rounds * world_size]
        assert list(chain(*steps)) == list(chain(*everything))


def test_in_order_batches_are_as_full_as_the_limit_allows():
    batches = list(BatchSampler([3, 5, 5, 2, 9, 1, 1], max_frames=15, shuffle=False))
    assert batches == [[0, 1, 2], [3], [4], [5, 6]]
    assert list(BatchSampler([1] * 1000, 400, shuffle=False))[1] == list(range(400, 800))
    assert list(BatchSampler([], 10)) == list(BatchSampler([], batch_size=2)) == []


def test_batches_depend_only_on_seed_and_epoch():
    sampler = BatchSampler(LENGTHS, 9000, seed=5)
    first = list(sampler)
    assert (
        list(BatchSampler(LENGTHS, 9000, seed=5))
        == first
        != list(BatchSampler(LENGTHS, 9000, seed=6))
    )
    sampler.set_epoch(1)
    assert len({*map(frozenset, first)} & {*map(frozenset, sampler)}) < len(first) / 10
    assert list(sampler) != list(BatchSampler(LENGTHS, 9000, seed=6))
    sampler.set_epoch(0)
    assert list(sampler) == first


def test_the_order_is_the_same_in_every_release():
    assert list(BatchSampler(range(1, 9), batch_size=4, seed=1)) == [[1, 3, 4, 5], [7, 0, 2, 6]]
    assert list(BatchSampler([9, 10, 10, 11, 30, 31], max_frames=33, seed=1)) == [
        [4],
        [3],
        [0, 2, 1],
        [5],
    ]


def test_the_shuffle_is_global_and_uniform():
    sampler, counts = BatchSampler([1] * 10, batch_size=10), np.zeros((10, 10))
    for epoch in range(3000):
        sampler.set_epoch(epoch)
        counts[np.arange(10), next(iter(sampler))] += 1
    assert ((counts - 300) ** 2 / 300).sum() < 140  # chi-squared, 81 degrees of freedom


def test_bucketing_cuts_padding_and_still_mixes_lengths_over_the_epoch():
    def padding(sampler):
        return 1 - LENGTHS.sum() / sum(len(batch) * LENGTHS[batch].max() for batch in sampler)

    assert padding(BatchSampler(LENGTHS, 9000)) < 0.06
    assert padding(BatchSampler(LENGTHS, 9000, bucketing=False)) > 0.3
    longest = [LENGTHS[batch].max() for batch in BatchSampler(LENGTHS, 9000)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.2


def test_an_overlong_array_gets_its_own_batch_and_one_warning():
    with pytest.warns(FeatstoreWarning, match="2 arrays are longer") as caught:
        sampler = BatchSampler([5, 99, 0, 5, 70], max_frames=20, bucketing=False)
        batches = list(sampler) + list(sampler)
    assert len(caught) == 1 and batches.count([1]) == batches.count([4]) == 2


def test_resuming_gives_the_rest_of_the_epoch():
    sampler = BatchSampler(LENGTHS, 9000, seed=3, rank=1, world_size=2)
    sampler.set_epoch(4)
    epoch = list(sampler)
    list(islice(sampler, 17))
    resumed = BatchSampler(LENGTHS, 9000, rank=1, world_size=2)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    resumed.set_epoch(resumed.epoch)
    assert len(resumed) == len(epoch) - 17 and next(iter(resumed)) == epoch[17]
    assert list(resumed) == epoch[17:]
    assert list(resumed) == epoch  # They are skipped only once.
    resumed.set_epoch(4)
    assert list(resumed) == epoch
    resumed.set_epoch(4, start_batch=100)
    assert list(resumed) == epoch[100:]


def test_an_epoch_with_too_few_batches_for_its_ranks_warns():
    with pytest.warns(FeatstoreWarning, match="2 batches are too few for 3 ranks"):
        assert list(BatchSampler([1] * 4, batch_size=2, world_size=3)) == []


def test_a_state_from_another_sampler_is_refused():
    state = BatchSampler(LENGTHS, 9000).state_dict()
    for other in (BatchSampler(LENGTHS[1:], 9000), BatchSampler(LENGTHS, 9000, drop_last=True)):
        with pytest.raises(UsageError, match="state is from a sampler whose"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    "arguments", [([1], None), ([1], 0), ([-1], 9), ([1.5], 9), ([[1]], 9), ([1], 9, 0, 2, 2)]
)
def test_senseless_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        BatchSampler(*arguments)
