import os
import resource
from pathlib import Path

import pytest
import torch

import featstore
import featstore.torch
from samples import assert_same, fbank, on_grid, padded

ARRAYS = [on_grid(fbank(300 + n, 80, n)) for n in range(4)]


def limit_file_size(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def fill_the_folder(_):
    os.statvfs = lambda _: os.statvfs_result((4096, 4096, 100, 1, 1, 0, 0, 0, 0, 255))


def lose_the_race(_):
    def refuse(tensor):
        raise RuntimeError("No space left on device")

    torch.Tensor.share_memory_ = refuse


def as_bfloat16(items):
    return torch.cat([item["features"] for item in items]).bfloat16()


@pytest.fixture
def store(writer):
    for n, array in enumerate(ARRAYS):
        writer.write(f"u{n}", array)
    return featstore.open(writer.path)


@pytest.mark.parametrize("shortage", [None, limit_file_size, fill_the_folder, lose_the_race])
def test_a_batch_arrives_whether_or_not_shared_memory_has_room(store, shortage):
    before = set(Path("/dev/shm").glob("torch_*"))
    loader = featstore.torch.loader(store, [range(4)] * 2, 1, worker_init_fn=shortage, timeout=30)
    batches = list(loader)
    assert [batch.features.is_shared() for batch in batches] == [shortage is None] * 2
    for batch in batches:
        assert_same(batch.features.numpy(), padded(ARRAYS))
    assert set(Path("/dev/shm").glob("torch_*")) <= before


def test_so_does_a_batch_that_ones_own_collate_fn_makes(store):
    dataset = featstore.torch.Dataset(store)
    (batch,) = torch.utils.data.DataLoader(
        dataset,
        4,
        collate_fn=as_bfloat16,
        num_workers=1,
        worker_init_fn=limit_file_size,
        timeout=30,
    )
    assert batch.dtype == torch.bfloat16 and torch.equal(
        batch, as_bfloat16(dataset[n] for n in range(4))
    )
