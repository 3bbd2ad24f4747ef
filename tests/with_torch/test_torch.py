import gc
import inspect
import subprocess
import sys
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import featstore
import featstore.torch
from featstore import BatchSampler
from samples import assert_same, damage, on_grid, padded, run_python, write_store


@pytest.fixture
def arrays(tmp_path):
    return write_store(tmp_path, each=10)


@pytest.fixture
def store(tmp_path, arrays):
    return featstore.open(tmp_path)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [
        {"pin_memory": True},
        pytest.param(
            {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": True},
            marks=pytest.mark.posix,
        ),
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["in process", "fork", "spawn"],
)
def test_the_loader_gives_the_batches_of_store_batches(store, options):
    sampler = BatchSampler(store.lengths, max_frames=200)
    store["p0-0"]
    loader = featstore.torch.loader(store, sampler, crop=30, **options)
    assert isinstance(loader, torch.utils.data.DataLoader)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        expected = list(store.batches(sampler, crop=30))
        assert len(loader) == len(expected)
        for got, wanted in zip(loader, expected, strict=True):
            assert got.ids == wanted.ids
            assert_same(got.features.numpy(), wanted.features)
            assert_same(got.lengths.numpy(), wanted.lengths)


def test_a_batch_moves_to_a_device_and_only_its_features_change_dtype(store):
    (batch,) = featstore.torch.loader(store, [[0, 1]])
    moved = batch.to("meta", torch.float16, non_blocking=True)
    assert moved.ids == batch.ids and batch.features.is_cpu
    assert moved.features.is_meta and moved.lengths.is_meta and moved.starts.is_meta
    assert (moved.features.dtype, moved.lengths.dtype) == (torch.float16, torch.int64)
    with pytest.raises(featstore.UnsupportedError, match="featstore.torch.loader"):
        store.take([0]).to("cpu")


def test_torchs_pinning_reaches_every_tensor_of_a_batch(store, monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    (batch,) = featstore.torch.loader(store, [[0, 1]])
    pinned = pin_memory(batch)
    assert pinned.ids == batch.ids and pinned.starts.tolist() == [1, 1]
    assert torch.equal(pinned.features, batch.features + 1)


def test_state_and_skips_are_counted_in_the_training_process(store):
    damage(store, "p0-1")
    sampler = BatchSampler(store.lengths, batch_size=3, shuffle=False)
    loader = featstore.torch.loader(store, sampler, 2, on_error="skip")
    first, *_ = islice(loader, 3)
    assert (first.ids, list(first.skipped)) == (["p0-0", "p0-2"], ["p0-1"])
    assert (loader.skipped, sampler.state_dict()["batch"]) == (1, 3)
    with pytest.raises(featstore.CorruptError, match="'p0-1'"):
        list(featstore.torch.loader(store, sampler, 1))


def test_the_dataset_serves_a_dataloader_of_ones_own(store, arrays):
    sampler = BatchSampler(store.lengths, batch_size=8)
    dataset = featstore.torch.Dataset(store)
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, collate_fn=list, num_workers=1
    )
    items = [item for batch in loader for item in batch]
    assert sorted(item["id"] for item in items) == sorted(arrays)
    for item in [*items, dataset[-1]]:
        assert_same(item["features"].numpy(), arrays[item["id"]])


@pytest.mark.parametrize("ids", ["ab", "abcd"])
def test_items_keep_their_own_axes_and_dtypes(writer, rng, ids):
    square = on_grid(rng.normal(size=(4, 4)))
    arrays = {"a": square, "b": square, "c": np.arange(3), "d": np.array(1.5)}
    for id in ids:
        writer.write(id, arrays[id], time_axis=int(id == "b"))
    for item in featstore.torch.Dataset(featstore.open(writer.path)).__getitems__(range(len(ids))):
        assert_same(item["features"].numpy(), arrays[item["id"]])


@pytest.mark.parametrize("kind", ["loader", "dataset"])
def test_each_batch_counts_once_toward_reopening(tmp_path, arrays, kind):
    handles = featstore.HandleCache(reopen_every=3)
    store, batches = featstore.open(tmp_path, handles=handles), [[0] * 70] * 4
    if kind == "loader":
        loader = featstore.torch.loader(store, batches)
    else:
        loader = torch.utils.data.DataLoader(featstore.torch.Dataset(store), batch_sampler=batches)
    assert [handles.open_count for _ in loader] == [1, 1, 0, 1]
    handles.close()


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_are_freed_without_the_garbage_collector(store, workers):
    devices = ["meta", *["cuda"] * torch.cuda.is_available()]
    gc.disable()
    try:
        references = []
        for batch in featstore.torch.loader(store, [[0, 1]] * 4, workers):
            references += map(weakref.ref, [batch, batch.features])
            references += [weakref.ref(batch.features.to(device)) for device in devices]
            del batch
            assert all(reference() is None for reference in references)
    finally:
        gc.enable()


@pytest.mark.posix
def test_many_archives_under_a_low_file_limit(tmp_path):
    arrays = write_store(tmp_path / "store", archives=400, each=1)
    np.save(tmp_path / "expected", padded(list(arrays.values())))
    code = """
import resource, sys, numpy as np, featstore, featstore.torch
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
store, expected = featstore.open(sys.argv[1] + "/store"), np.load(sys.argv[1] + "/expected.npy")
sampler = featstore.BatchSampler(store.lengths, batch_size=200)
for batch in featstore.torch.loader(store, sampler, 2):
    print(np.array_equal(batch.features, expected[[store.ids.index(id) for id in batch.ids]]))
"""
    result = run_python(code, tmp_path)
    assert result.stdout == "True\nTrue\n", result.stderr


def test_the_distributed_example_resumes_with_the_same_batches():
    example = Path(__file__).parents[2] / "docs" / "examples" / "train_distributed.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert result.stdout.count("resumed with the same batches") == 2, result.stderr


def test_options_that_belong_to_the_sampler_are_refused(store):
    with pytest.raises(featstore.UsageError, match="takes no batch_size"):
        featstore.torch.loader(store, [[0]], batch_size=4)


@pytest.mark.parametrize("kind", ["SequentialSampler", "DistributedSampler"])
def test_crops_change_with_the_epoch_under_torchs_own_samplers(tmp_path, kind):
    write_store(tmp_path / "s", longest=900)
    store = featstore.open(tmp_path / "s")
    extra = (1, 0, False) if kind == "DistributedSampler" else ()
    sampler = torch.utils.data.BatchSampler(
        getattr(torch.utils.data, kind)(store, *extra), 15, False
    )
    loader, starts = featstore.torch.loader(store, sampler, crop=5), []
    if not extra:  # It knows no epoch, so each pass is the next, also with a new loader.
        starts = [next(store.batches(sampler, crop=5)).starts.tolist() for _ in range(2)]
    for epoch in (0, 1, 0):
        loader.sampler.set_epoch(epoch)
        starts.append(next(iter(loader)).starts.tolist())
    assert starts[-3] == starts[-1] != starts[-2] and starts[:2] == starts[-3:-1]


@pytest.mark.parametrize(
    ("method", "function"), [("batches", "loader"), ("frame_batches", "frame_loader")]
)
def test_a_loader_takes_the_options_of_the_stores_method(method, function):
    def defaults(call, own):
        parameters = inspect.signature(call).parameters.values()
        return {one.name: one.default for one in parameters if one.name not in own}

    ours = defaults(getattr(featstore.Store, method), ("self", "threads", "prefetch_bytes"))
    torchs = "store", "num_workers", "pin_memory", "options"
    assert defaults(getattr(featstore.torch, function), torchs) == ours
