"""Real process groups on the loopback interface, under each training framework."""

import json
import multiprocessing
import os
import socket
import sys
from collections import Counter
from itertools import chain, count
from pathlib import Path

import numpy as np
import pytest

import featstore
from trials.processes import KILLED

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses Linux's `lo`")
IDS = [f"u{n}" for n in range(90)]
LENGTHS = np.random.default_rng(81).integers(8, 60, len(IDS))
HERE = Path(__file__).parent


def start_rank(options, rank, port):
    import trainers

    trainers.main(trainers.Run(**options), rank, port)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Gives each rank's log. The frameworks take seconds to import, so all ranks fork from one."""
    root, numbers = tmp_path_factory.mktemp("frameworks"), count()
    with featstore.Writer(root / "store.lca") as writer:
        for id, length in zip(IDS, LENGTHS, strict=True):
            values = np.random.default_rng(length).normal(size=(length, 4))
            writer.write(id, {"x": values.astype(np.float32)})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainers", "pytest"])

    def run(framework, folder, ranks=2, **options):
        log = root / f"log{next(numbers)}"
        options |= {"framework": framework, "store": root / "store.lca", "ranks": ranks}
        options |= {"folder": folder, "log": log}
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        processes = [
            context.Process(target=start_rank, args=(options, rank, port)) for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(120)
            expected = KILLED if options.get("save_at") else 0
            assert [process.exitcode for process in processes] == [expected] * ranks
        finally:
            for process in processes:
                process.kill()
        logs = (Path(f"{log}-{rank}").read_text().splitlines() for rank in range(ranks))
        return [list(map(json.loads, lines)) for lines in logs]

    with pytest.MonkeyPatch.context() as patch:  # The fork server does not get our sys.path.
        patch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
        yield run


def batches_of(logs):
    """In the order in which they were dealt."""
    steps = ([step[0] for step in log if step != "validated"] for log in logs)
    return list(chain.from_iterable(zip(*steps, strict=True)))


def epochs_of(batches):
    """An epoch ends where an id would come again."""
    epochs = [[]]
    for batch in batches:
        if not set(batch).isdisjoint(chain.from_iterable(epochs[-1])):
            epochs.append([])
        epochs[-1].append(batch)
    return epochs


def planned_count(epoch):
    sampler = featstore.BatchSampler(LENGTHS, 150, bucketing=False)
    sampler.set_epoch(epoch)
    return len(sampler)


def assert_whole(batches, counts, ranks):
    """Each epoch has each id once, but for the batches that are too few for all ranks."""
    epochs = []
    for planned in counts:
        dealt = planned - planned % ranks
        epoch, batches = batches[:dealt], batches[dealt:]
        seen = Counter(chain.from_iterable(epoch))
        assert len(epoch) == dealt and set(seen.values()) == {1}
        assert len(seen) == len(IDS) or len(seen) >= len(IDS) - 15 * (planned - dealt) > 0
        epochs.append(epoch)
    assert not batches and len(set(map(str, epochs))) == len(counts)


HELD = [planned_count(0)] * 3  # The trainers ask for the length once.
FREE = [planned_count(epoch) for epoch in range(3)]


def test_the_epochs_of_these_tests_differ_in_length():
    assert FREE[0] % 2 == 0 and FREE[1] > FREE[0] + 1 and FREE[2] < FREE[0]


@pytest.mark.parametrize(
    ("framework", "options", "counts"),
    [
        ("plain", {"has_ranks": True, "workers": 1}, FREE),
        ("stateful", {"has_ranks": True, "own_loader": True, "workers": 1}, FREE),
        ("trainer", {"workers": 1}, HELD),
        ("trainer", {"has_ranks": True}, HELD),
        ("trainer", {"ranks": 1}, HELD),
        ("trainer", {"has_ranks": True, "own_loader": True, "workers": 1}, HELD),
        ("fabric", {}, HELD),
        ("fabric", {"ranks": 1}, FREE),
        ("accelerated", {"workers": 1}, FREE),
        ("accelerated", {"ranks": 1}, FREE),
        ("accelerated", {"is_stateful": True, "workers": 1}, FREE),
        ("accelerated_stateful", {}, FREE),
        ("accelerated_stateful", {"ranks": 1}, FREE),
        ("accelerated_stateful", {"ranks": 1, "own_loader": True}, FREE),
        ("hugging_face", {}, HELD),
        ("hugging_face", {"has_ranks": True}, HELD),
        ("hugging_face", {"own_loader": True}, HELD),
    ],
    ids=str,
)
def test_epochs_are_whole_and_a_killed_run_resumes_with_the_same_ids_and_losses(
    train, tmp_path, framework, options, counts
):
    ranks = options.get("ranks", 2)
    unbroken = train(framework, tmp_path / "unbroken", **options)
    assert_whole(batches_of(unbroken), counts, ranks)
    assert unbroken[0].count("validated") == 3 * (framework == "trainer")
    killed = train(framework, tmp_path, save_at=counts[0] // ranks + 3, **options)
    resumed = train(framework, tmp_path, resumes=True, **options)
    assert [first + rest for first, rest in zip(killed, resumed, strict=True)] == unbroken


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("trainer", {}),
        ("trainer", {"has_ranks": True, "own_loader": True, "workers": 1}),
        ("fabric", {}),
        ("accelerated", {}),
        ("accelerated", {"is_stateful": True}),
    ],
    ids=str,
)
def test_a_checkpoint_after_an_epochs_last_batch_resumes_with_the_next_epoch(
    train, tmp_path, framework, options
):
    killed = train(framework, tmp_path, save_at=FREE[0] // 2, **options)
    resumed = train(framework, tmp_path, resumes=True, **options)
    counts = FREE if framework == "accelerated" else HELD
    assert_whole(batches_of(killed) + batches_of(resumed), counts, 2)


def test_a_checkpoint_from_before_lightning_named_an_epoch_resumes(train, tmp_path):
    options = {"has_ranks": True, "own_loader": True, "workers": 1}
    killed = train("trainer", tmp_path, save_at=1, **options)
    resumed = train("trainer", tmp_path, resumes=True, **options)
    assert_whole(batches_of(killed) + batches_of(resumed), HELD, 2)


def test_lightning_predicts_every_item_once(train, tmp_path):
    logs = train("predictor", tmp_path, ranks=3, limits={"batch_size": 7, "drop_last": True})
    assert sorted(id for log in logs for ids, _ in log for id in ids) == sorted(IDS)


def test_lightning_validates_on_every_item_in_equally_many_steps(train, tmp_path):
    steps = list(chain.from_iterable(zip(*train("validator", tmp_path), strict=True)))
    for loader in range(3):
        batches = [ids for number, ids in steps if number == loader]
        assert len(batches) == 14 and list(chain(*batches)) == IDS


def test_lightning_overfits_on_the_same_batches_and_crops(train, tmp_path):
    logs = train("overfitter", tmp_path, limits={"batch_size": 2})
    for rank, log in enumerate(logs):
        assert log[::2] == log[:4:2] * 3
        assert [ids for ids, _ in log[1::2]] == [IDS[2 * rank :][:2], IDS[4 + 2 * rank :][:2]] * 3


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("trainer", {"ranks": 1}),
        ("trainer", {"ranks": 1, "own_loader": True, "workers": 1, "limits": {"batch_size": 9}}),
        ("hugging_face", {"ranks": 1}),
    ],
    ids=str,
)
def test_a_look_at_a_batch_before_training_leaves_the_epochs_whole(
    train, tmp_path, framework, options
):
    batches = batches_of(train(framework, tmp_path, peeks=True, **options))
    assert_whole(batches, [len(batches) // 3] * 3, 1)


@pytest.mark.parametrize("own_loader", [False, True])
def test_accelerate_evaluates_every_item_in_equally_many_steps(train, tmp_path, own_loader):
    limits = {"batch_size": 7, "shuffle": False}
    logs = train("evaluator", tmp_path, own_loader=own_loader, limits=limits)
    ids = list(chain.from_iterable(chain.from_iterable(zip(*logs, strict=True))))
    # Accelerate fills the last round of a user's own loader, and `gather_for_metrics` trims it.
    assert ids == IDS + IDS[:8] * own_loader


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loader_that_is_prepared_anew_or_left_goes_on_to_the_next_epoch(
    train, tmp_path, framework, ranks
):
    for rank, log in enumerate(train(f"remade_by_{framework}", tmp_path, ranks=ranks)):
        sampler = featstore.BatchSampler(LENGTHS, batch_size=5)
        first, second, third = (
            [[IDS[n] for n in batch] for batch in sampler][rank::ranks] for _ in range(3)
        )
        passes, warned = zip(*log[:6], strict=True)
        assert passes == (first, second, third, first, second[:3], third)
        assert warned == ((False, True, True, False, True, False) if ranks > 1 else (False,) * 6)
        if framework == "accelerate":  # A resume, and the program's own choice, keep their epoch.
            assert log[6:] == [[first[2:], False], [first, False]]
        else:
            assert len(set(map(str, log[6:]))) == 3


def test_a_shuffled_loader_in_a_process_group_needs_a_world_size(train, tmp_path):
    first, second = train("without_ranks", tmp_path)
    *refusals, unshuffled = first
    assert first == second and len(refusals) == 5 and unshuffled == [0, 1]
    for message, _ in refusals:
        assert "rank=" in message and "world_size=2" in message and "world_size=1" in message


def test_ranks_that_draw_the_same_array_get_other_crops(train, tmp_path):
    (first,), (second,) = train("with_replacement", tmp_path)
    assert len(first) == len(second) == 4 and first != second


@pytest.mark.parametrize("framework", ["plain", "trainer", "fabric", "accelerated"])
def test_three_ranks_finish_the_epoch_that_two_began(train, tmp_path, framework):
    options = {"has_ranks": framework == "plain"}
    begun = batches_of(train(framework, tmp_path, save_at=7, **options))
    finished = train(framework, tmp_path, ranks=3, resumes=True, **options)
    planned = [
        [IDS[n] for n in batch] for batch in featstore.BatchSampler(LENGTHS, 150, bucketing=False)
    ]
    dealt = len(planned) - (len(planned) - 14) % 3
    batches = begun + batches_of(finished)
    assert batches[:dealt] == planned[:dealt]
    assert_whole(batches[dealt:], (HELD if framework in ("trainer", "fabric") else FREE)[1:], 3)
    assert finished[0].count("validated") == 3 * (framework == "trainer")


def test_accelerate_keeps_the_short_batch_of_a_users_own_loader(train, tmp_path):
    options = {"own_loader": True, "limits": {"batch_size": 8}}
    assert_whole(batches_of(train("accelerated_stateful", tmp_path, **options)), [12] * 3, 2)


@pytest.mark.parametrize(
    ("framework", "options", "setting"),
    [
        ("accelerated", {"has_ranks": True}, "without rank= and world_size="),
        ("accelerated_stateful", {"has_ranks": True, "own_loader": True}, "without rank="),
        (
            "accelerated_stateful",
            {"own_loader": True, "limits": {"batch_size": 4, "max_frames": 120}},
            "max_frames alone",
        ),
        ("plain", {}, "world_size=1"),
        ("trainer", {"own_loader": True}, "use_distributed_sampler=False"),
        ("fabric", {"own_loader": True}, "use_distributed_sampler=False"),
    ],
    ids=str,
)
def test_a_set_up_that_would_lose_batches_is_refused(train, tmp_path, framework, options, setting):
    for (only,) in train(framework, tmp_path, **options):
        assert setting in only["error"]


def test_lightning_on_other_ranks_is_refused_unless_its_step_count_is_moved(train, tmp_path):
    train("trainer", tmp_path, save_at=3)
    for (only,) in train("trainer", tmp_path, ranks=1, resumes=True, moves=False):
        assert "move_to_ranks" in only["error"]
