"""What the one pipeline promises for every codec: counts of reads, and nothing left to Python."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore import CorruptError, Reader, UsageError
from featstore.format import zstd
from featstore.format.blocks import crc32c, pack_header
from featstore.reading import fetching
from featstore.reading.files import OpenFile
from featstore.store import members
from samples import (
    assert_same,
    damage,
    fbank,
    on_grid,
    padded,
    run_cli,
    write_archive,
    write_store,
)

counts_reads = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/io")


def reads_of(call):
    """The system calls that read, and their bytes."""

    def counters():
        fd = os.open("/proc/self/io", os.O_RDONLY)
        text = os.read(fd, 4096)
        os.close(fd)
        fields = dict(line.split(b": ") for line in text.splitlines())
        return int(fields[b"syscr"]), int(fields[b"rchar"]), len(text)

    before = counters()
    call()
    after = counters()
    return after[0] - before[0] - 1, after[1] - before[1] - before[2]


@pytest.fixture
def mixed(path):
    """31 lilcom arrays and a lossless one."""
    arrays = {f"u{n}": on_grid(fbank(300 + 20 * n, 40)) for n in range(32)}
    with featstore.Writer(path) as writer:
        for id, array in arrays.items():
            writer.write(id, array, codec="lossless" if id == "u9" else "lilcom")
    return featstore.open(path), arrays


@counts_reads
@pytest.mark.parametrize("codec", ["lilcom", "lossless"])
def test_a_whole_array_costs_one_read_and_a_slice_two(writer, reader, codec):
    key = writer.write("a", fbank(3000, 10), codec=codec)
    reader.read(key)
    assert reads_of(lambda: reader.read(key))[0] == 1
    assert reads_of(lambda: reader.read(key, 700, 1200))[0] == 2


@counts_reads
@pytest.mark.parametrize("is_damaged", [False, True])
def test_no_byte_of_a_mixed_or_damaged_batch_is_read_twice(mixed, path, is_damaged):
    store, arrays = mixed
    if is_damaged:
        damage(store, "u5")
        del arrays["u5"]
    batches = store.batches([list(range(32))], on_error="skip")
    assert_same(next(iter(batches)).features, padded(list(arrays.values())))
    assert reads_of(lambda: list(batches))[1] < 1.02 * path.stat().st_size


@counts_reads
def test_slices_of_one_array_with_many_chunks_share_its_locator(writer, reader):
    values = on_grid(fbank(3000, 4))
    key, starts = writer.write("a", values, chunk_frames=1, codec="lilcom"), np.arange(64) * 40
    assert_same(reader.read_batch([key] * 64, starts, starts + 1)[0][:, 0], values[starts])
    assert reads_of(lambda: reader.read_batch([key] * 64, starts, starts + 1))[1] < 2 * 8 * 3000


@pytest.mark.parametrize("is_remote", [False, True])
def test_reads_by_id_and_by_position_never_leave_the_kernel(mixed, server, monkeypatch, is_remote):
    store, arrays = mixed
    store = featstore.open(f"{server.url}/a.lca") if is_remote else store
    monkeypatch.setattr(OpenFile, "fetch", None)
    monkeypatch.setattr(fetching, "decoding_error", None)
    monkeypatch.setattr(zstd, "decompress", None)
    assert_same(store.read_batch(arrays, 7, -9)[0], padded([a[7:-9] for a in arrays.values()]))
    assert_same(store["u9"], arrays["u9"])
    assert store.read("u31", 5, 5).shape == (0, 40)
    assert_same(next(store.batches([[9, 2]])).features, padded([arrays["u9"], arrays["u2"]]))


def test_the_kernels_checksum_is_the_librarys(native, rng):
    data = rng.bytes(10_000)
    for size in [*range(600), 3071, 3072, 3073, 9999]:
        assert native.crc32c(data[1 : size + 1], size) == crc32c(data[1 : size + 1], size)


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "u8", "c16"])
def test_every_size_of_value_is_joined_and_padded(native, writer, reader, rng, dtype):
    arrays = [(rng.random((n, 7)) * 100).astype(dtype) for n in (1, 33, 700)]
    keys = [writer.write(str(len(a)), a, codec="lossless") for a in arrays]
    assert_same(reader.read_batch(keys, 1, pad_value=1)[0], padded([a[1:] for a in arrays], 1))


def test_many_callers_share_the_pool_of_threads(mixed):
    (store, arrays), results = mixed, []
    callers = [
        threading.Thread(target=lambda: results.append(store.read_batch(arrays, threads=3)[0]))
        for _ in range(6)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, callers))
    assert_same(np.stack(results), np.stack([padded(list(arrays.values()))] * 6))


def test_version_names_what_runs():
    def version(setting):
        command, env = (
            [sys.executable, "-m", "featstore", "--version"],
            {"FEATSTORE_KERNEL": setting},
        )
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    assert "native kernel, scalar" in version("off").stdout
    assert "native kernel, scalar" in version("scalar").stdout
    assert "mmx is ignored" in version("mmx").stderr


# Values and meanings


def test_a_batch_never_changes_a_large_integer(writer, reader):
    big, unsigned = writer.write("a", [2**53 + 1]), writer.write("b", np.array([1], np.uint64))
    top, small = writer.write("t", [2**63 - 1]), writer.write("s", [5])
    for keys in ([big, unsigned], [unsigned, top], [writer.write("f", [0.5]), big]):
        with pytest.raises(UsageError, match="int64 values that would change as float64"):
            reader.read_batch(keys)
    assert_same(reader.read_batch([small, unsigned])[0], np.array([[5.0], [1.0]]))


def test_an_array_with_no_values_has_no_say_in_the_dtype(writer, reader):
    empty = writer.write("e", [])
    for values in (np.array([2**53 + 1]), np.ones(1, np.float32), np.ones(1, bool)):
        batch = reader.read_batch([empty, writer.write(values.dtype.name, values)])[0]
        assert_same(batch, np.stack([np.zeros_like(values), values]))


def test_a_mask_selects_as_in_numpy(tmp_path):
    ids = np.array(list(write_store(tmp_path)))
    store = featstore.open(tmp_path)
    mask = store.lengths > 30
    assert store.ids[mask] == store.ids[mask.tolist()] == ids[mask].tolist() != []
    assert store.ids[iter([-1, 0])] == [ids[-1], ids[0]] and store.ids[np.int64(2)] == ids[2]
    for wrong in (mask[1:], [True], [2**70], np.array([2**64 - 1], np.uint64), [-16]):
        with pytest.raises(IndexError):
            store.ids[wrong]
    for wrong in (True, np.True_, [0.0], [[1]]):
        with pytest.raises(TypeError):
            store.ids[wrong]


def test_a_newer_archive_is_refused_by_id_over_http_too(tmp_path, server):
    write_store(tmp_path, each=200)
    run_cli("index", tmp_path)
    with open(tmp_path / "part-0001.lca", "r+b") as file:
        file.write(pack_header(2))
    for store in (featstore.open(tmp_path), featstore.open(server.url)):
        for id in ("p1-0", "p1-199"):
            with pytest.raises(featstore.VersionError, match="upgrade"):
                store[id]
        with pytest.raises(featstore.VersionError):
            list(store.batches([[0, 399]], on_error="skip"))
    store["p0-199"]
    server.requests.clear()
    store["p0-198"]
    assert len(server.requests) == 1  # A header is looked at once.


# Skipping


@pytest.mark.parametrize("status", [403, 404, 503])
def test_an_outage_stops_an_epoch_that_skips(tmp_path, server, monkeypatch, status):
    monkeypatch.setattr("featstore.storage.remote.client.FIRST_DELAY", 0.0001)
    write_store(tmp_path)
    run_cli("index", tmp_path)
    store = featstore.open(server.url)
    server.fault = lambda number, path: status if "0001" in path else None
    with pytest.raises(featstore.StorageError, match="part-0001"):
        list(store.batches([[0, 7]], on_error="skip"))


def test_a_store_that_is_gone_or_replaced_stops_an_epoch_that_skips(tmp_path):
    write_store(tmp_path)
    store = featstore.open(tmp_path)
    (tmp_path / "part-0000.lca").unlink()
    write_archive(tmp_path / "part-0001", {"other": fbank(9, 8)}, "w")
    for position, kind in ((0, FileNotFoundError), (5, CorruptError)):
        with pytest.raises(kind):
            list(store.batches([[position, 14]], on_error="skip"))


@pytest.mark.parametrize("part", ["chunk", "descriptor"])
def test_an_empty_batch_keeps_its_dtype_and_dimensions(path, part):
    keys = write_archive(path, {str(n): np.full((30, 4, 2), n, np.int16) for n in range(5)})
    store = featstore.open(path)
    with open(path, "r+b") as file:
        file.seek(int(keys["2"].split(",")[0]) + (3 if part == "chunk" else -3))
        file.write(b"xx")
    lost, none = store.batches([[2], []], crop=20, on_error="skip")
    assert_same(lost.features, np.empty((0, 20, 4, 2), np.int16))
    assert (lost.ids, list(lost.skipped), lost.starts.shape) == ([], ["2"], (0,))
    for features in (none.features, store.read_batch([])[0]):
        assert_same(features, np.empty((0, 0, 4, 2), np.int16))


@pytest.mark.parametrize("odd", [np.ones((9, 40)), np.ones(9), [], 3.0])
def test_an_array_with_other_frames_is_skipped_even_if_it_comes_first(path, odd):
    arrays = {str(n): on_grid(fbank(9, 80, n)) for n in range(4)}
    write_archive(path, {"odd": odd} | arrays)
    store = featstore.open(path)
    (batch,) = store.batches([[0, 1]], on_error="skip")
    assert_same(batch.features, arrays["0"][None])
    assert batch.ids == ["0"] and "frames of shape" in batch.skipped["odd"]
    with pytest.raises(UsageError, match="'odd'"):
        list(store.batches([[0, 1]]))


def test_skipping_does_not_list_the_store(tmp_path, monkeypatch):
    write_store(tmp_path)
    store = featstore.open(tmp_path)
    for id in ("p0-1", "p2-2"):
        damage(store, id)
    monkeypatch.setattr(members.Scope, "members", None)
    (batch,) = store.batches([range(15)], on_error="skip")
    assert list(batch.skipped) == ["p0-1", "p2-2"]


def test_the_rest_of_an_archive_that_was_cut_is_skipped(path):
    keys = write_archive(path, {str(n): fbank(50, 8, n) for n in range(4)})
    store = featstore.open(path)
    os.truncate(path, int(keys["2"].split(",")[0]) + 9)
    (batch,) = store.batches([range(4)], on_error="skip")
    assert (batch.ids, list(batch.skipped)) == (["0", "1"], ["2", "3"])


# Files that change


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_crops_are_never_cut_from_an_array_that_became_shorter(path, on_error):
    write_archive(path, {"a": fbank(900, 4)})
    batches = featstore.open(path).batches([[0]], crop=10, on_error=on_error)
    write_archive(path, {"a": fbank(12, 4)}, "w")
    with pytest.raises(CorruptError, match="another length"):
        list(batches)


def test_an_index_that_is_copied_over_under_its_readers_changes_nothing(tmp_path):
    folder = tmp_path / "s"
    write_archive(folder / "a", {f"{n:0300d}": [n] for n in range(8000)})  # too large to be copied
    run_cli("index", folder)
    data, ids = (folder / "featstore.index").read_bytes(), [f"{n:0300d}" for n in range(0, 8000, 9)]
    stores, is_done = [featstore.open(folder) for _ in range(3)], threading.Event()

    def copy_over():
        while not is_done.wait(0.002):
            Path(folder / "featstore.index").write_bytes(data)

    (copier := threading.Thread(target=copy_over)).start()
    try:
        for store in stores * 2:
            assert store.read_batch(ids)[0][:, 0].tolist() == list(range(0, 8000, 9))
    finally:
        is_done.set()
        copier.join()


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_pickled_store_keeps_its_ids_after_the_original_is_gone(tmp_path, is_indexed):
    arrays = write_store(tmp_path)
    pickled = pickle.dumps(featstore.open(tmp_path))
    write_archive(tmp_path / "a", {"later": [1]})
    write_archive(tmp_path / "part-0001", {"appended": [1]}, "a")
    if is_indexed:
        run_cli("index", tmp_path)
    assert list(pickle.loads(pickled)) == list(arrays)
    write_archive(tmp_path / "part-0000", {"other": [1]}, "w")
    with pytest.raises(CorruptError, match="has changed"):
        len(pickle.loads(pickled))


def test_a_reader_follows_a_file_that_was_replaced(path):
    reader = Reader(path)
    assert reader.read(write_archive(path, {"a": [1]})["a"]).tolist() == [1]
    assert_same(reader.read(write_archive(path, {"b": np.arange(99)}, "w")["b"]), np.arange(99))


@pytest.fixture
def spoken(path):
    samples = [
        {"mel": on_grid(fbank(600 + 50 * n, 40)), "tokens": np.arange(9 + n), "label": n}
        for n in range(16)
    ]
    with featstore.Writer(path) as writer:
        for n, sample in enumerate(samples):
            writer.write(str(n), sample)
    return featstore.open(path), samples


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="only Linux reads without waiting")
def test_a_cached_samples_fields_cost_one_system_call(path, spoken):
    store, _ = spoken
    with open(path, "rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("this file system cannot read without waiting")
    ids = list(store)
    store.read_batch(ids)
    assert reads_of(lambda: store.read_batch(ids))[0] == len(ids)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the page cache cannot be dropped")
@pytest.mark.parametrize("cached", [0, 2**12, 2**15, 2**17, 2**18])
def test_samples_are_right_however_much_of_them_is_cached(path, spoken, cached):
    store, samples = spoken
    store.read_batch(list(store))
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), cached, 0)
    batch = store.read_batch(list(store))
    assert batch["label"].tolist() == list(range(16))
    for name in ("mel", "tokens"):
        for row, length, sample in zip(batch[name], batch[f"{name}_lengths"], samples, strict=True):
            assert_same(row[:length], sample[name])


@pytest.mark.parametrize("zero", [0, 0.0, -0.0])
def test_a_zero_pads_with_its_own_sign(path, zero):
    write_archive(path, {"long": fbank(9, 4), "short": fbank(2, 4)})
    values = featstore.open(path).read_batch(["long", "short"], pad_value=zero)[0]
    assert values[1, 2:].tobytes() == np.full((7, 4), zero, np.float32).tobytes()
