"""Lhotse's own files, written and read by real Lhotse."""

import os

import h5py
import lilcom
import numpy as np
import pytest
from lhotse.features.io import close_cached_file_handles, get_reader, get_writer

import featstore
from featstore import CorruptError, FeatstoreError, Reader
from featstore.reading.files import OpenFile
from featstore.storage.handles import default_cache
from featstore.storage.source import Cursor
from samples import (
    assert_same,
    fbank,
    on_grid,
    padded,
    run_python,
    stock_chunks,
    write_archive,
    write_bare,
    write_hdf5,
)

KINDS = ["lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5"]
SLICES = [(0, None), (0, 7), (95, 505), (499, 1001), (1100, 9999)]


@pytest.fixture(autouse=True)
def _lhotse_closes_its_files():
    yield
    close_cached_file_handles()


@pytest.mark.parametrize("kind", KINDS)
def test_values_equal_lhotses_whatever_the_suffix(tmp_path, kind):
    with get_writer(kind)(tmp_path / "a") as writer:
        keys = [writer.write(f"spk/{n}", fbank(n)) for n in (1203, 1500, 1101)]
    path = writer.storage_path_.rename(tmp_path / "no-suffix")
    theirs, ours = get_reader(kind)(str(path)), Reader(path)
    for start, stop in SLICES:
        expected = [theirs.read(key, start, stop) for key in keys]
        assert_same(ours.read(keys[0], start, stop), expected[0])
        assert_same(ours.read_batch(keys, start, stop)[0], padded(expected))
    assert_same(ours.read(keys[0], -300, -2), theirs.read(keys[0])[-300:-2])
    assert_same(ours.read(keys[0], 5000), np.empty((0, 80), np.float32))


def test_lhotses_reader_reads_our_archives(path):
    values = fbank(1203)
    key = write_archive(path, {"first": [1], "a": values})["a"]
    for start, stop in SLICES:
        got = get_reader("lilcom_chunky")(path).read(key, start, stop)
        assert_same(got, on_grid(values)[start:stop])


def test_bare_batches_stay_in_the_kernel_once_the_arithmetic_is_known(path, monkeypatch):
    keys = write_bare(path, [stock_chunks(fbank(n)) for n in (700, 1300)])
    expected = Reader(path).read_batch(keys, 490, -1)[0]
    default_cache().close()
    monkeypatch.setattr(OpenFile, "fetch", None)
    assert_same(Reader(path).read_batch(keys, 490, -1)[0], expected)


def test_slices_of_a_bare_archive_are_right_for_any_chunk_length(path):
    chunks = stock_chunks(fbank(730), frames=100)
    (key,) = write_bare(path, [chunks])
    expected = np.concatenate([lilcom.decompress(chunk) for chunk in chunks])
    for _ in range(2):  # before and after the arithmetic is known
        assert_same(Reader(path).read(key, 250, 620), expected[250:620])


def test_a_wrong_key_into_a_bare_archive_is_named(path):
    (key,) = write_bare(path, [stock_chunks(fbank(700))])
    _, first, second = map(int, key.split(","))
    for wrong in (f"1,{first}", f"0,{first - 1}", f"0,{first + second}", f"0,{first},{second + 1}"):
        with pytest.raises(CorruptError, match=r"a\.lca: key"):
            Reader(path).read(wrong)


def test_plain_hdf5_keeps_dtypes_in_native_byte_order(tmp_path):
    datasets = {"codes": np.arange(12, dtype=">i2").reshape(6, 2), "one": np.float64(1.5)}
    reader = Reader(write_hdf5(tmp_path / "a.h5", datasets))
    assert_same(reader.read("codes", 1, 3), np.array([[2, 3], [4, 5]], np.int16))
    assert_same(reader.read("one"), np.array(1.5))


def test_hdf5_keys_that_name_no_array_are_named(tmp_path):
    datasets = {"group/a": [1], "text": "words", "flac": np.void(b"fLaC....")}
    reader = Reader(write_hdf5(tmp_path / "a.h5", datasets))
    for key in ("nothing", "no/thing", "group", "group/a/b", "", 7):
        with pytest.raises(KeyError, match=r"a\.h5: key .* no such dataset"):
            reader.read(key)
    for key in ("text", "flac"):
        with pytest.raises(FeatstoreError, match="neither numbers nor lilcom"):
            reader.read(key)


def test_a_truncated_hdf5_file_is_named(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": fbank(100)})
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(CorruptError, match=r"a\.h5: .*truncated"):
        Reader(path).read("a")


def test_hdf5_is_read_without_a_lock_and_with_a_small_cache(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {str(n): [n] for n in range(2000)})
    assert featstore.read_batch([(path, str(n)) for n in range(2000)])[0][-1] == 1999
    (entry,) = default_cache()._entries.values()
    assert entry.handle._hdf5.file.id.get_mdc_size()[2] <= 64 * 1024
    result = run_python("import h5py, sys; h5py.File(sys.argv[1], 'a')['new'] = [5]", path)
    assert result.returncode == 0, result.stderr
    with h5py.File(path):  # Lhotse may hold the same file open.
        assert Reader(path).read("new").tolist() == [5]


@pytest.mark.parametrize("kind", ["numpy_hdf5", "chunked_lilcom_hdf5"])
def test_a_large_files_names_are_not_read_again_for_each_array(tmp_path, monkeypatch, kind):
    keys = [f"{number:0200d}" for number in range(1500)]
    with get_writer(kind)(tmp_path / "a.h5") as writer:
        for key in keys:
            writer.write(key, fbank(3))
    sizes, read = [], Cursor.readinto
    monkeypatch.setattr(Cursor, "readinto", lambda *given: sizes.append(n := read(*given)) or n)
    batch, _ = Reader(writer.storage_path).read_batch(np.random.default_rng(0).permutation(keys))
    assert batch.shape == (1500, 3, 80)
    assert 1 <= sum(size >= 200 * len(keys) for size in sizes) <= 10


def test_the_room_of_a_large_groups_names_does_not_fill_with_other_headers(tmp_path):
    small = {f"{n // 50}/{n}": [n] for n in range(1500)}
    large = {f"large/{n:02000d}": [n] for n in range(500)}
    reader = Reader(write_hdf5(tmp_path / "a.h5", large | small))
    assert reader.read_batch([next(iter(large)), *small])[0][-1] == 1499
    (entry,) = default_cache()._entries.values()
    assert entry.handle._hdf5.file.id.get_mdc_size()[3] < 100  # entries


@pytest.mark.parametrize("chunks", [None, (2, 30)])
def test_unwritten_hdf5_values_read_as_h5py_reads_them(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        if chunks:
            settings.set_chunk(chunks)
        h5py.h5d.create(
            file.id, b"a", h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple((6, 30)), settings
        )
    for start in (0, 2):
        litter = [np.ones((6 - start, 30), np.float32) for _ in range(9)]
        del litter  # NumPy hands such memory out again.
        assert_same(Reader(tmp_path / "a.h5").read("a", start), np.zeros((6 - start, 30), "f4"))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"chunks": (2, 1, 2)}])
def test_slices_of_plain_hdf5_equal_numpys(tmp_path, options):
    values = np.arange(42, dtype=">f2").reshape(7, 3, 2)
    reader = Reader(write_hdf5(tmp_path / "a.h5", {"a": values}, **options))
    for start, stop in (None, None), (0, 1), (3, 7), (-2, 99), (4, 4), (9, None):
        assert_same(reader.read("a", start, stop), values[start:stop].astype(np.float16))


def test_a_process_exits_cleanly_with_files_open_and_daemon_threads_reading(tmp_path, path):
    code = """if True:
        import featstore, sys, threading, time
        def read(path, key, **options):
            while True:
                featstore.Reader(path, **options).read_batch([key] * 40)
                started.release()
        started = threading.Semaphore(0)
        featstore.Reader(sys.argv[1], handles=featstore.HandleCache()).read("a")
        featstore.Reader(sys.argv[1]).read("a")
        for item in ((sys.argv[1], "a"), sys.argv[2:]):
            threading.Thread(target=read, args=item, daemon=True).start()
        started.acquire()
        time.sleep(0.2)
    """
    hdf5 = write_hdf5(tmp_path / "a.h5", {"a": fbank(9)})
    result = run_python(code, hdf5, path, write_archive(path, {"a": fbank(2000)})["a"])
    assert result.returncode == 0, result.stderr


def write_virtual(path, file_name, name):
    layout = h5py.VirtualLayout((4,), np.int64)
    layout[:] = h5py.VirtualSource(file_name, name, (4,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout)
        file["link"] = h5py.ExternalLink(file_name, name)
    return Reader(path)


def test_values_that_are_missing_from_other_files_never_read_as_zeros(tmp_path):
    write_hdf5(tmp_path / "part.h5", {"x": [1, 2, 3, 4], "short": [1, 2]})
    write_virtual(tmp_path / "inner.h5", "gone.h5", "x")
    parts = ("part.h5", "gone"), ("part.h5", "short"), ("inner.h5", "v"), ("3.h5", "v")
    for number, part in enumerate(parts):
        with pytest.raises(FeatstoreError, match=rf"{number}\.h5"):
            write_virtual(tmp_path / f"{number}.h5", *part).read("v")
    raw = tmp_path / "raw"
    path = write_hdf5(tmp_path / "a.h5", {"x": [1, 2]}, external=[(raw, 0, h5py.h5f.UNLIMITED)])
    assert Reader(path).read("x").tolist() == [1, 2]
    default_cache().close()
    os.truncate(raw, 8)
    with pytest.raises(CorruptError, match="cut short"):
        Reader(path).read("x")


def test_a_links_target_may_be_open_in_h5py_and_is_a_failure_if_damaged(tmp_path):
    part = write_hdf5(tmp_path / "part.h5", {"x": [1, 2, 3, 4]})
    reader = write_virtual(tmp_path / "a.h5", "part.h5", "x")
    with h5py.File(part):
        assert reader.read_batch(["v", "link"])[0].tolist() == [[1, 2, 3, 4]] * 2
        default_cache().close()
    os.truncate(part, 1000)
    report = featstore.convert(tmp_path / "a.h5", tmp_path / "store")
    assert len(report.failed) == 2 and not report.left_out
