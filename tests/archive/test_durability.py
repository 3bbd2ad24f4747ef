import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import featstore
from featstore import (
    BusyError,
    CorruptError,
    FeatstoreError,
    FeatstoreWarning,
    Reader,
    Writer,
    system,
)
from featstore.storage.source import LocalSource
from samples import (
    assert_same,
    end_of,
    fbank,
    flip,
    offset_of,
    on_grid,
    place_of,
    run_cli,
    run_python,
    stock_chunks,
    utterances,
    write_archive,
    write_bare,
)
from trials.python_plans import planning_in_python


def unclosed(path, arrays):
    keys = write_archive(path, arrays)
    os.truncate(path, max(map(end_of, keys.values())))
    return keys


def test_another_process_reads_a_key_as_soon_as_it_is_returned(writer):
    key = writer.write("a", [1, 2, 3])
    code = "import sys, featstore as f; p, k = sys.argv[1:]; print(f.Reader(p).read(k), *f.open(p))"
    assert run_python(code, writer.path, key).stdout == "[1 2 3] a\n"


@pytest.mark.parametrize("ending", ["sync", "close"])
def test_sync_and_close_reach_the_file_and_every_new_folder(tmp_path, monkeypatch, ending):
    synced, fsync = {}, os.fsync

    def noted(fd):
        synced[os.fstat(fd).st_ino] = os.fstat(fd).st_size
        fsync(fd)

    monkeypatch.setattr(os, "fsync", noted)
    path = tmp_path / "new" / "a.lca"
    with Writer(path) as writer:
        writer.write("a", [1])
        getattr(writer, ending)()
        assert synced[path.stat().st_ino] == path.stat().st_size
        assert {path.parent.stat().st_ino, tmp_path.stat().st_ino} <= set(synced)


def test_resume_after_any_truncation_keeps_exactly_the_whole_records(path):
    arrays = utterances(3, bins=2, longest=9)
    keys, data = write_archive(path, arrays), path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with Writer(path, "a") as writer:
            assert [id in writer for id in keys] == [end_of(key) <= size for key in keys.values()]
            for id, array in arrays.items():
                if id not in writer:
                    assert writer.write(id, array) == keys[id]
        assert path.read_bytes() == data


@pytest.mark.parametrize("where", ["lead", "label", "chunk"])
def test_resume_never_cuts_records_beyond_damage(path, where):
    arrays = utterances(4)
    keys = unclosed(path, arrays)
    start = end_of(keys["u0"])
    flip(path, {"lead": start + 5, "label": start + 22, "chunk": offset_of(keys["u1"]) + 9}[where])
    before = path.read_bytes()
    with Writer(path, "a") as writer:
        assert [id in writer for id in keys] == [True, False, True, True]
        writer.write("u1", arrays["u1"])
    assert path.read_bytes().startswith(before)
    store = featstore.open(path)
    assert list(store) == ["u0", "u2", "u3", "u1"]
    for id, array in arrays.items():
        assert_same(store[id], array)


def test_a_stale_lead_that_claims_the_rest_of_the_file_hides_no_record(path):
    from featstore.format.blocks import pack_lead

    keys = unclosed(path, utterances(3))
    data = path.read_bytes()
    path.write_bytes(data[:16] + pack_lead(16, b"R", 10**9) + data[32:])
    with Writer(path, "a") as writer:
        assert [id in writer for id in keys] == [False, True, True]


@pytest.mark.parametrize("damage", ["older index", "newer index"])
def test_a_damaged_index_loses_nothing_and_the_next_close_repairs_the_chain(path, damage):
    first = write_archive(path, {"a": [1]})
    write_archive(path, {"b": [2]}, "a")
    flip(path, end_of(first["a"]) + 40 if damage == "older index" else path.stat().st_size - 20)
    with pytest.warns(FeatstoreWarning, match="index at byte"):
        assert list(featstore.open(path)) == ["a", "b"]
    write_archive(path, {"c": [3]}, "a")
    assert list(featstore.open(path)) == ["a", "b", "c"]


@pytest.mark.parametrize("kind", ["bare", "foreign", "short", "damaged header"])
def test_mode_a_refuses_what_is_not_an_archive_and_leaves_it_alone(path, kind):
    if kind == "bare":
        write_bare(path, [stock_chunks(fbank(9))])
    elif kind == "damaged header":
        write_archive(path, {"a": [1]})
        flip(path, 13)
    else:
        path.write_bytes(b"some notes\n" * 9 if kind == "foreign" else b"hi")
    before = path.read_bytes()
    with pytest.raises(FeatstoreError, match={"bare": "bare archive"}.get(kind, "header")):
        Writer(path, "a")
    assert path.read_bytes() == before
    Writer(path, "w").close()  # and left no lock


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_write_that_fails_halfway_leaves_a_usable_writer(
    path, monkeypatch, failure, can_truncate
):
    write_at = system.write_at

    def half(fd, offset, data):
        write_at(fd, offset, data[: len(data) // 2])
        raise failure

    def refuse(fd, size):
        raise OSError(errno.EIO, "I/O error")

    with Writer(path) as writer:
        writer.write("a", [1])
        with monkeypatch.context() as patch, pytest.raises(type(failure)) as caught:
            patch.setattr(system, "write_at", half)
            if not can_truncate:
                patch.setattr(os, "ftruncate", refuse)
            writer.write("b", fbank(900))
        if isinstance(failure, OSError):
            assert isinstance(caught.value, FeatstoreError) and caught.value.errno == errno.ENOSPC
        writer.write("b", [2])
    assert (
        run_cli("verify", path).stdout == "1 file(s) checked: 2 arrays intact, no damage found.\n"
    )


@pytest.mark.posix
def test_short_writes_are_completed(path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:7], offset))
    write_archive(path, {"a": fbank(30)})
    assert_same(featstore.open(path)["a"], on_grid(fbank(30)))


@pytest.mark.posix
def test_real_interrupts_at_random_moments_damage_nothing(path):
    code = """
import random, signal, sys, numpy as np, featstore
signal.signal(signal.SIGALRM, signal.default_int_handler)
keys, interrupts, values = {}, 0, np.arange(50)
with featstore.Writer(sys.argv[1]) as writer:
    writer.write("warm-up", values)
    for n in range(3000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
            keys[n] = writer.write(str(n), values + n)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupts += 1
store = featstore.open(sys.argv[1])
assert all(store.info(str(n)).key == key and store[str(n)][0] == n for n, key in keys.items())
print(interrupts > 0)
"""
    result = run_python(code, path)
    assert result.stdout == "True\n", result.stderr
    assert run_cli("verify", path).exit_code == 0


@pytest.mark.parametrize("mode", "xaw")
def test_a_second_writer_is_refused_before_anything_is_truncated(path, writer, mode):
    key = writer.write("a", [1])
    with pytest.raises(featstore.ExistsError if mode == "x" else BusyError):
        Writer(path, mode)
    assert Reader(path).read(key).tolist() == [1]


@pytest.mark.posix
def test_a_forked_child_can_neither_write_nor_finish_its_parents_archive(path, writer):
    writer.write("a", [1])
    before = path.read_bytes()
    if (child := os.fork()) == 0:
        try:
            writer.write("b", [2])
        except featstore.UsageError:
            writer.close()
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert path.read_bytes() == before
    with pytest.raises(BusyError):
        Writer(path, "a")
    writer.write("b", [3])


@pytest.mark.posix
def test_a_dead_writer_leaves_no_lock_though_its_child_lives(path):
    code = """
import os, sys, time, featstore
writer = featstore.Writer(sys.argv[1])
writer.write("a", [1])
if (child := os.fork()) == 0:
    os.close(1), os.close(2), time.sleep(60), os._exit(0)
print(child, flush=True)
os.kill(os.getpid(), 9)
"""
    child = int(run_python(code, path).stdout)
    try:
        with Writer(path, "a") as writer:
            assert "a" in writer
    finally:
        os.kill(child, signal.SIGKILL)


def test_threads_share_a_writer(path, writer):
    def write(number):
        try:
            return writer.write(str(number // 2), fbank(20, seed=number // 2))
        except featstore.DuplicateIdError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(write, range(400))))) == 200
    store = featstore.open(path)
    for number in range(200):
        assert_same(store[str(number)], on_grid(fbank(20, seed=number)))


def test_without_locks_a_writer_warns_and_notices_a_rival(path, monkeypatch):
    def no_locks(fd, wait=False):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(system, "lock", no_locks)
    with pytest.warns(FeatstoreWarning, match="no locks"):
        first, second = Writer(path, "a"), Writer(path, "a")
    key = first.write("a", [1])
    for use in (lambda: second.write("b", [2]), second.close):
        with pytest.raises(BusyError, match="another program changed"):
            use()
    first.close()
    assert Reader(path).read(key).tolist() == [1]


@pytest.mark.parametrize("how", ["rename", "rewrite"])
@pytest.mark.parametrize("same_ids", [True, False])
def test_a_replaced_file_is_never_mixed_with_the_old_one(path, tmp_path, how, same_ids):
    old = write_archive(path, {"a": [1], "b": [2]})
    reader, store = Reader(path), featstore.open(path)
    assert reader.read(old["a"]).tolist() == store["a"].tolist() == [1]
    time.sleep(0.02)  # past the file system's clock tick
    target = path if how == "rewrite" else tmp_path / "new.lca"
    new = write_archive(target, {"a": [3], "b": [4]} if same_ids else {"x": [3], "a": [4]}, "w")
    system.replace(str(target), str(path))
    assert list(map(place_of, new.values())) == list(map(place_of, old.values()))
    assert reader.read_batch(new.values())[0].tolist() == [[3], [4]]
    with pytest.raises(CorruptError, match="written again"):
        reader.read(old["a"])
    with pytest.warns(FeatstoreWarning, match="replaced"):
        assert store["a"].tolist() == ([3] if same_ids else [4])
    if not same_ids:
        with pytest.raises(CorruptError, match="'b'.*rewritten"):
            store["b"]


def test_a_slice_never_joins_an_old_descriptor_to_new_chunks(path, tmp_path, server):
    old, new = (np.full((1500, 8), value, np.float32) for value in (2, 3))
    key = write_archive(path, {"a": old})["a"]
    assert write_archive(tmp_path / "new", {"a": new})["a"] == key

    def rewrite(number, _):
        if number == 2:  # after the header and the locator
            path.write_bytes((tmp_path / "new.lca").read_bytes())

    server.fault = rewrite
    batch, _ = Reader(f"{server.url}/a.lca").read_batch([key, key], [0, 600], [9, 609])
    assert_same(batch, np.stack([new[:9]] * 2))


def test_a_file_that_is_rewritten_after_its_locator_was_read_is_read_again(path, monkeypatch):
    old, new = (np.full((1500, 8), value, np.float32) for value in (2, 3))
    key, read = write_archive(path, {"a": old})["a"], LocalSource.read
    other = path.with_stem("new")
    assert write_archive(other, {"a": new})["a"] == key
    os.utime(path, (1, 1))

    def rewriting(self, offset, size):
        if offset > offset_of(key):
            monkeypatch.undo()
            path.write_bytes(other.read_bytes())
        return read(self, offset, size)

    # The kernel's reads cannot be interrupted from here, and both planners share one retry.
    monkeypatch.setattr(LocalSource, "read", rewriting)
    with planning_in_python():
        got, _ = Reader(path).read_batch([key, key], [0, 600], [9, 609])
    assert_same(got, np.stack([new[:9]] * 2))
