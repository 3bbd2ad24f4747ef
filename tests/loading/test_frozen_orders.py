"""Programs that call `set_epoch` and give their ranks get the same batches in every release.

`frozen_orders.json` holds what release 2 gave, and states that both releases saved. It is never
regenerated.
"""

import hashlib
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore import BatchSampler

FROZEN = json.loads(Path(__file__).with_name("frozen_orders.json").read_text())
NUMBERS = np.arange(157)
LENGTHS = 5 + NUMBERS * 7919 % 61
LIMITS = {
    "size": {"batch_size": 6},
    "frames": {"max_frames": 300},
    "both": {"max_frames": 300, "batch_size": 7},
    "bucketed size": {"batch_size": 6, "bucketing": True},
    "unbucketed frames": {"max_frames": 300, "bucketing": False},
}
MIXTURES = {
    "plain": {},
    "groups": {"groups": NUMBERS % 3},
    "weights": {"weights": NUMBERS % 4 * 0.75},
    "groups and weights": {"groups": NUMBERS % 3, "weights": NUMBERS % 4 * 0.75},
}
# An unshuffled epoch on equal ranks is absent, since its last batches are now cut smaller.
MODES = [
    {},
    {"drop_last": True},
    {"equal_ranks": False},
    {"shuffle": False, "drop_last": True},
    {"shuffle": False, "equal_ranks": False},
]
RANKS = [(0, 1), (1, 2), (2, 3)]
PLACES = [(0, 0), (0, 0), (1, 0), (5, 3), (2, 0)]  # epochs, and the batches to skip


def write_store(folder):
    with featstore.Writer(folder / "a") as writer:
        for n, length in enumerate(LENGTHS):
            writer.write(f"u{n}", np.arange(length) + 100 * n)
    return featstore.open(folder)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("frozen"))


def digest(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def passes(owner, batches):
    return [owner.set_epoch(*place) or (len(owner), list(batches)) for place in PLACES]


def orders(limits, mixture):
    found = []
    for lengths, mode, (rank, ranks) in product([LENGTHS, [40] * 157], MODES, RANKS):
        options = LIMITS[limits] | MIXTURES[mixture] | mode
        sampler = BatchSampler(lengths, seed=3, rank=rank, world_size=ranks, **options)
        found.append(passes(sampler, sampler))
    return digest(found)


def crops(store, mixture):
    def starts(batch, rng):
        return batch.features[:, 0].tolist()

    found = []
    for mode in MODES:
        options = {"batch_size": 16, "rank": 1, "world_size": 2, **MIXTURES[mixture], **mode}
        sampler = BatchSampler(store.lengths, seed=4, **options)
        found.append(passes(sampler, store.batches(sampler, crop=9, transform=starts)))
    return digest(found)


def frames(store):
    found = []
    for (rank, ranks), size in product([(0, 1), (2, 3)], [4000, 2**20]):
        batches = store.frame_batches(300, seed=2, rank=rank, world_size=ranks, buffer_bytes=size)
        for place in PLACES:
            batches.set_epoch(*place)
            found.append([len(batches), [batch.tolist() for batch in batches]])
    return digest(found)


def torch_loaders(store):
    import torch

    import featstore.torch

    found = []
    for asks_length, names_on_sampler in product([False, True], repeat=2):
        theirs = torch.utils.data.DistributedSampler(store, 2, 1, shuffle=False)
        for sampler in (
            BatchSampler(store.lengths, 300, rank=1, world_size=2),
            BatchSampler(store.lengths, 300, rank=0, world_size=1, shuffle=False),
            torch.utils.data.BatchSampler(theirs, 16, False),
            [[3, 1], [2]],
        ):
            loader = featstore.torch.loader(store, sampler, crop=9)
            found.append(asks_length and len(loader))
            for epoch in (0, 1, 1, 4):
                (loader.sampler if names_on_sampler else loader).set_epoch(epoch)
                found.append([batch.features[:, 0].tolist() for batch in loader])
    return digest(found)


def resumed(options, state):
    sampler = BatchSampler(LENGTHS, **options)
    sampler.load_state_dict(state)
    epochs = range(sampler.epoch, sampler.epoch + 2)
    return digest([sampler.set_epoch(epoch) or list(sampler) for epoch in epochs])


@pytest.mark.parametrize("mixture", MIXTURES)
@pytest.mark.parametrize("limits", LIMITS)
def test_a_samplers_batches(limits, mixture):
    assert orders(limits, mixture) == FROZEN["orders"][f"{limits}, {mixture}"]


@pytest.mark.parametrize("mixture", MIXTURES)
def test_crops(store, mixture):
    assert crops(store, mixture) == FROZEN["crops"][mixture]


def test_frame_batches(store):
    assert frames(store) == FROZEN["frames"]


def test_torch_loaders(store):
    assert torch_loaders(store) == FROZEN["torch_loaders"]


@pytest.mark.parametrize("release", ["release 1", "release 2"])
def test_a_saved_state_resumes_in_the_same_order(release):
    saved = FROZEN[release]
    assert [resumed(one["options"], one["state"]) for one in saved] == [
        one["batches"] for one in saved
    ]
