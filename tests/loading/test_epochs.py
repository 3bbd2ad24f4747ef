"""A plain loop gives every item once an epoch, in a new order, on any ranks and after a resume."""

import json
import pickle
import warnings
from itertools import chain, islice, product

import numpy as np
import pytest

import featstore
from featstore import BatchSampler, FeatstoreWarning, UsageError

LENGTHS = np.random.default_rng(81).integers(8, 60, 90)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A frame's value tells its array and its place."""
    path = tmp_path_factory.mktemp("epochs") / "a.lca"
    with featstore.Writer(path) as writer:
        for n, length in enumerate(LENGTHS):
            writer.write(f"u{n}", np.arange(length) + 100 * n)
    return featstore.open(path)


def new_sampler(**options):
    """Its epochs differ in their number of batches."""
    return BatchSampler(LENGTHS, 150, bucketing=False, **options)


def first_values(batch, rng):
    return [*batch.features[:, 0].tolist(), rng.random()]


@pytest.fixture(params=["sampler", "batches", "frame_batches", "loader", "frame_loader"])
def make(request, store):
    """Makes something to loop over, and gives it with whatever has its `set_epoch`."""

    def make(sampler=None, **options):
        if "loader" in request.param:
            from featstore.torch import frame_loader, loader
        if request.param == "frame_batches":
            return (store.frame_batches(300, seed=0, **options),) * 2
        if request.param == "frame_loader":
            return (frame_loader(store, 300, seed=0, **options),) * 2
        sampler = new_sampler(**options) if sampler is None else sampler
        if request.param == "sampler":
            return sampler, sampler
        if request.param == "batches":
            return store.batches(sampler, crop=4, transform=first_values), sampler
        return (loader(store, sampler, crop=4, transform=first_values),) * 2

    return make


def taken(batches, count=None):
    return [batch if type(batch) is list else batch.tolist() for batch in islice(batches, count)]


def named_epochs(make, count, **options):
    batches, owner = make(**options)
    return [owner.set_epoch(epoch) or taken(batches) for epoch in range(count)]


def test_each_pass_is_the_next_epoch_also_after_a_break(make):
    epochs, (batches, _) = named_epochs(make, 4), make()
    assert len(set(map(str, epochs))) == 4
    assert [taken(batches), taken(batches, 1), taken(batches), taken(batches)] == [
        epochs[0],
        epochs[1][:1],
        epochs[2],
        epochs[3],
    ]


def test_after_set_epoch_only_set_epoch_changes_the_epoch(make):
    epochs, (batches, owner) = named_epochs(make, 2), make()
    taken(batches)
    owner.set_epoch(1)
    assert [taken(batches), taken(batches, 2), taken(batches)] == [
        epochs[1],
        epochs[1][:2],
        epochs[1],
    ]


def test_passes_that_begin_before_a_batch_is_delivered_share_an_epoch(make):
    batches, _ = make()
    for epoch in named_epochs(make, 3):
        iter(batches)
        pairs = list(zip(batches, batches, strict=True))
        assert [taken(side) for side in zip(*pairs, strict=True)] == [epoch, epoch]


def test_the_length_is_that_of_the_pass_under_way_or_else_the_next(make):
    batches, _ = make()
    for epoch in named_epochs(make, 4):
        assert len(batches) == len(epoch)
        assert [len(batches) for _ in batches] == [len(epoch)] * len(epoch)


def test_with_several_ranks_a_second_pass_without_set_epoch_warns_once(make):
    epochs = named_epochs(make, 3, rank=1, world_size=2)
    batches, _ = make(rank=1, world_size=2)
    assert taken(batches) == epochs[0]
    with pytest.warns(FeatstoreWarning, match="set_epoch") as caught:
        assert [taken(batches), taken(batches)] == epochs[1:]
    assert len(caught) == 1


def test_start_batch_shortens_only_the_pass_that_resumes(make):
    (epoch,), (batches, owner) = named_epochs(make, 1), make()
    owner.set_epoch(0, start_batch=4)
    for expected in (epoch[4:], epoch, epoch):
        assert (len(batches), taken(batches)) == (len(expected), expected)


def test_frame_batches_count_on_from_the_place_that_they_were_given(store):
    epochs = [taken(store.frame_batches(300, epoch=epoch)) for epoch in (2, 3)]
    batches = store.frame_batches(300, epoch=2, start_batch=4)
    assert [taken(batches), taken(batches)] == [epochs[0][4:], epochs[1]]
    pair = [store.frame_batches(300, epoch=2, start_batch=len(epochs[0])) for _ in range(2)]
    resumed = list(zip(*pair, strict=False))
    assert not resumed and list(map(taken, pair)) == [epochs[1]] * 2


@pytest.mark.parametrize("kind", ["batches", "frame_batches", "loader", "frame_loader"])
def test_the_same_call_again_starts_the_next_epoch_unless_it_has_a_seed(store, kind):
    import featstore.torch

    def make(**options):
        options |= {"batch_size": 301} if "frame" in kind else {"transform": first_values}
        call = getattr(featstore.torch if "loader" in kind else featstore.Store, kind)
        return call(store, **{"batch_size": 7} | options)

    seeded = make(seed=0)
    epochs = [taken(seeded) for _ in range(3)]
    assert len(make()) == len(epochs[0])  # Without a pass, it uses up no epoch.
    assert [taken(make()), taken(make(), 1), taken(make())] == [epochs[0], epochs[1][:1], epochs[2]]
    assert taken(make(seed=0)) == epochs[0]
    if "frame" in kind:
        assert taken(make(epoch=0)) == taken(make(epoch=0)) == epochs[0]


def test_unshuffled_batches_keep_their_crops_and_never_warn(store):
    sampler = new_sampler(shuffle=False, rank=0, world_size=2)
    batches = store.batches(sampler, crop=4, transform=first_values)
    whole = taken(batches)
    assert [taken(batches, 3), taken(batches)] == [whole[:3], whole]
    sampler.set_epoch(1)
    assert taken(batches) != whole


def run(sampler, passes):
    return [list(sampler) for _ in range(passes)]


def restored(state, **options):
    sampler = new_sampler(**options)
    sampler.load_state_dict(json.loads(json.dumps(state)))
    return sampler


def test_a_state_from_any_moment_goes_on_as_the_loop_did():
    epochs, sampler = run(new_sampler(), 4), new_sampler()
    for number, epoch in enumerate(epochs[:2]):
        assert run(restored(sampler.state_dict()), 2) == epochs[number : number + 2]
        for done, batch in enumerate(sampler, 1):
            assert batch == epoch[done - 1]
            assert run(restored(sampler.state_dict()), 2) == [epoch[done:], epochs[number + 1]]
    assert run(pickle.loads(pickle.dumps(sampler)), 2) == epochs[2:]


def test_a_state_from_after_a_break_resumes_in_the_same_sampler_too():
    epochs, sampler = run(new_sampler(), 2), new_sampler()
    taken(sampler, 5)
    sampler.load_state_dict(sampler.state_dict())
    assert run(sampler, 2) == [epochs[0][5:], epochs[1]]


@pytest.mark.parametrize("is_shared", [False, True])
def test_zipped_loaders_stay_aligned_after_a_resume_at_any_step(store, is_shared):
    def zipped(samplers):
        loaders = (
            store.batches(samplers[n], transform=lambda batch, _: batch.ids) for n in (0, -1)
        )
        return zip(*loaders, strict=False)

    samplers = [BatchSampler(LENGTHS, batch_size=30) for _ in range(1 if is_shared else 2)]
    states = [[one.state_dict() for one in samplers] for _ in zipped(samplers)]
    states.append([one.state_dict() for one in samplers])
    for saved, left in zip(states, (2, 1, 0, 3), strict=True):
        for sampler, state in zip(samplers, saved, strict=True):
            sampler.load_state_dict(state)
        passes = [list(zipped(samplers)) for _ in range(2)]
        assert list(map(len, passes)) == [left, 3]
        assert all(first == second for first, second in chain(*passes))


def on_ranks(ranks, lengths=LENGTHS, **options):
    return [
        BatchSampler(lengths, rank=rank, world_size=ranks, shuffle=False, **options)
        for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"batch_size": 10},
        {"batch_size": 200},
        {"max_frames": 150},
        {"max_frames": 150, "bucketing": True},
        {"batch_size": 8, "groups": np.arange(90) % 4},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("ranks", [2, 4, 7, 16])
def test_unshuffled_ranks_get_every_array_in_equally_many_batches(options, ranks):
    whole = list(BatchSampler(LENGTHS, shuffle=False, **options))
    samplers = on_ranks(ranks, **options)
    assert {len(sampler) for sampler in samplers} == {-(-len(whole) // ranks)}
    shares = list(map(list, samplers))
    dealt = list(chain(*zip(*shares, strict=True)))
    assert list(chain(*dealt)) == list(chain(*whole))
    assert all(piece and any(set(piece) <= set(batch) for batch in whole) for piece in dealt)
    for done in range(len(shares[0])):
        samplers[-1].set_epoch(0, start_batch=done)
        assert list(samplers[-1]) == shares[-1][done:]


def test_only_the_last_batches_are_cut():
    shares = [list(map(len, sampler)) for sampler in on_ranks(4, [1] * 110, batch_size=10)]
    assert shares == [[10, 10, 5], [10, 10, 5], [10, 10, 10], [10, 10, 10]]


def test_with_too_few_arrays_the_ranks_counts_differ_with_one_warning():
    for sampler, share in zip(
        on_ranks(3, [1] * 4, batch_size=1), ([[0], [3]], [[1]], [[2]]), strict=True
    ):
        with pytest.warns(FeatstoreWarning, match="too few arrays") as caught:
            assert (len(sampler), list(sampler), list(sampler)) == (len(share), share, share)
        assert len(caught) == 1


@pytest.mark.parametrize("size", [2, 5])
def test_an_unshuffled_epoch_resumes_anywhere_on_any_ranks(size):
    for history, stop in product(product([1, 3, 4, 7], repeat=3), range(1, 7)):
        dealt, state = [], None
        for ranks, steps in zip(history, (stop, 1, None), strict=True):
            samplers = on_ranks(ranks, [1] * 23, batch_size=size)
            for sampler in samplers if state else ():
                sampler.load_state_dict(json.loads(state))
            passes = list(
                map(iter, samplers)
            )  # Held open, as a loop that saves a state holds them.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                shares = [taken(one, steps) for one in passes]
            assert caught or len(set(map(len, shares))) == 1
            dealt += chain(*shares)
            state = json.dumps(samplers[0].state_dict())
            if len(list(chain(*dealt))) == 23:
                break
        assert sorted(chain(*dealt)) == list(range(23))


def test_an_array_that_a_sampler_draws_again_gets_a_new_crop(path):
    with featstore.Writer(path) as writer:
        writer.write("long", np.arange(10**6))
    store = featstore.open(path)
    plan = [[0, 0, 0], [0], [0], [-1, 0]]
    batches = taken(store.batches(plan, crop=2, transform=first_values))
    assert len(set(chain(*batches))) == 7 + 4
    assert batches == taken(store.batches(plan, crop=2, transform=first_values))
    assert batches[0][0] == store.take([0], crop=2).starts[0]
    weighted = BatchSampler(store.lengths, batch_size=1, weights=[5])
    assert len(set(store.batches(weighted, transform=lambda _, rng: rng.random()))) == 5


@pytest.mark.parametrize("limits", [{"batch_size": 64}, {"max_frames": 2000}], ids=str)
def test_weights_that_give_less_than_a_batch_are_refused(limits):
    labels = np.arange(3000) % 10 == 0
    weights = 1 / np.bincount(labels)[labels.astype(int)]
    with pytest.raises(UsageError, match="add up to 2, .* less than one batch"):
        BatchSampler([384] * 3000, weights=weights, **limits)
    advised = weights * len(weights) / weights.sum()
    assert abs(sum(map(len, BatchSampler([384] * 3000, weights=advised, **limits))) - 3000) <= 1
    assert len(BatchSampler([384] * 3, weights=[1, 1, 1], **limits)) == 1


@pytest.mark.parametrize("limits", [{"batch_size": 8}, {"max_frames": 80}], ids=str)
def test_groups_that_drop_last_leaves_out_of_every_epoch_are_reported(limits):
    groups = np.repeat([0, 1, 2, 3], [16, 7, 5, 8])
    with pytest.warns(FeatstoreWarning, match="12 arrays are in groups that are too small"):
        sampler = BatchSampler([10] * 36, groups=groups, drop_last=True, **limits)
    assert len(set(chain(*chain(*run(sampler, 10))))) == 36 - 12
    weighted = BatchSampler([10] * 36, groups=groups, weights=[2] * 36, drop_last=True, **limits)
    assert len(set(chain(*chain(*run(weighted, 10))))) == 36


def test_a_samplers_warnings_point_at_the_users_line():
    with pytest.warns(featstore.FeatstoreWarning) as caught:
        sampler = featstore.BatchSampler([9] * 4, max_frames=8, rank=0, world_size=2)
        assert len(list(sampler)) == len(list(sampler)) == 2
        assert not list(featstore.BatchSampler([1], batch_size=2, drop_last=True))
    assert [warning.filename for warning in caught] == [__file__] * 3
