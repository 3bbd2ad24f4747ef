import pickle
import tracemalloc

import numpy as np
import pytest

from featstore import BatchSampler
from featstore.format.blocks import crc32c
from featstore.loading.shuffling import SortedPositions, random_bits


def plainly(count, length, size, bucketing, seed=3, epoch=2):
    """Release 1's batches of equal arrays."""
    keys = random_bits("arrays", seed, epoch, np.arange(count))
    if bucketing:
        keys = (keys * (0.1 / 2**64) + 1) * max(length, 1)
    batches = np.split(np.argsort(keys, kind="stable"), range(size, count, size))
    order = np.argsort(random_bits("batches", seed, epoch, np.arange(len(batches))))
    return [batches[number].tolist() for number in order]


@pytest.mark.parametrize("length", [0, 384])
@pytest.mark.parametrize("is_broadcast", [False, True])
@pytest.mark.parametrize("limit", ["batch_size", "max_frames"])
def test_equal_arrays_come_as_one_whole_sort_gives_them(length, is_broadcast, limit):
    count = 150_001
    lengths = np.broadcast_to(length, count) if is_broadcast else np.full(count, length, np.int16)
    most = 31 if limit == "batch_size" else 31 * max(length, 1)
    sampler = BatchSampler(lengths, seed=3, rank=1, world_size=4, **{limit: most})
    sampler.set_epoch(2, 5)
    wanted = plainly(count, length, 31, limit == "max_frames")
    assert list(sampler) == wanted[1 : len(wanted) // 4 * 4 : 4][5:]
    assert sampler.state_dict()["lengths_checksum"] == crc32c(lengths.astype("<i8").tobytes())


def test_equal_keys_keep_their_positions_in_order():
    def keys_of(positions):
        return (random_bits("test", 0, 0, positions) % np.uint64(1001)).astype(float)

    order = SortedPositions(100_000, keys_of, 0, 1000)
    assert np.array_equal(order[:], np.argsort(keys_of(np.arange(100_000)), kind="stable"))


@pytest.mark.parametrize("limit", [{"batch_size": 512}, {"max_frames": 2**16}])
def test_an_epoch_takes_four_bytes_for_each_array(limit):
    count = 4_000_000
    tracemalloc.start()
    sampler = BatchSampler(np.broadcast_to(np.int64(384), count), **limit)
    sampler.set_epoch(0)
    first, state = next(iter(sampler)), sampler.state_dict()
    pickled = pickle.dumps(sampler)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * count + 5e6
    assert len(pickled) < 1000
    copy = pickle.loads(pickled)
    assert (copy.state_dict(), next(iter(copy))) == (state, first)
