"""Samples through the torch loader and `Dataset`."""

import numpy as np
import pytest
import torch

import featstore
from featstore.torch import Dataset, loader


def sample(n):
    hidden = torch.full((4 + n, 3), n / 4, dtype=torch.bfloat16, requires_grad=True)
    return {
        "hidden": hidden,
        "tokens": torch.arange(4 + n),
        "text": "a" * n,
        "label": torch.tensor(n),
    }


@pytest.fixture
def store(path):
    with featstore.Writer(path) as writer:
        for n in range(6):
            writer.write(f"s{n}", sample(n))
    return featstore.open(path)


def augment(batch, rng):
    return batch | {"tokens": batch["tokens"][:, ::-1], "draw": rng.random(2)}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_gives_the_dicts_of_batches_as_tensors(store, workers):
    options = {
        "crop": {"hidden": 5, "tokens": 5},
        "pad_value": {"tokens": -100},
        "transform": augment,
    }
    sampler = featstore.BatchSampler(store.lengths, batch_size=4, seed=1)
    sampler.set_epoch(0)
    pairs = zip(
        list(loader(store, sampler, workers, **options)),
        store.batches(sampler, **options),
        strict=True,
    )
    for got, expected in pairs:
        assert type(got) is dict and list(got) == list(expected)
        assert got["hidden"].dtype == torch.bfloat16
        for name, value in expected.items():
            if isinstance(value, np.ndarray):
                assert got[name].tolist() == value.tolist()
            else:
                assert got[name] == value


def test_an_item_has_every_field(store):
    item = Dataset(store)[2]
    assert list(item) == ["id", "hidden", "tokens", "text", "label"]
    assert (item["id"], item["text"], item["label"]) == ("s2", "aa", 2)
    assert torch.equal(item["hidden"], sample(2)["hidden"])
    (batch,) = torch.utils.data.DataLoader(Dataset(store, fields=["label", "text"]), batch_size=6)
    assert (batch["label"].tolist(), batch["text"][3]) == (list(range(6)), "aaa")
