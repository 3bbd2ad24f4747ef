"""Request counts and faults, against a server of our own."""

import multiprocessing
import os
import pickle
import tempfile
import traceback

import numpy as np
import pytest

import featstore
from featstore import Reader, StorageError
from featstore.storage.remote import client, transport
from samples import (
    assert_same,
    fbank,
    flip,
    on_grid,
    padded,
    run_cli,
    run_python,
    write_archive,
    write_store,
)
from trials.servers import SECRET, s3_options


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(client, "FIRST_DELAY", 0.0001)


@pytest.fixture(params=["http", "s3"])
def place(request, tmp_path, server):
    """A local folder, its URL and the options for that."""
    (tmp_path / "bucket").mkdir()
    if request.param == "http":
        return tmp_path / "bucket", f"{server.url}/bucket", {}
    return tmp_path / "bucket", "s3://bucket", s3_options(server.url)


@pytest.fixture
def long(place):
    folder, url, options = place
    key = write_archive(folder / "a", {"a": fbank(4000)})["a"]
    return Reader(f"{url}/a.lca", storage_options=options), key


def indexed(folder, **options):
    arrays = write_store(folder, **options)
    run_cli("index", folder)
    return arrays


def test_a_whole_array_costs_one_request_and_a_slice_only_its_chunks(server, long):
    (reader, key), sizes = long, [*map(int, long[1].split(",")[1:])]
    reader.read(key)
    server.requests.clear()
    assert_same(reader.read(key), on_grid(fbank(4000)))
    assert_same(reader.read(key, 1100, 1600), on_grid(fbank(4000))[1100:1600])
    whole, descriptor, chunks = (request.size for request in server.requests)
    assert whole == sum(sizes) + descriptor and descriptor <= 8 * 8 + 74
    assert chunks == sizes[2] + sizes[3]
    assert {request.headers["accept-encoding"] for request in server.requests} == {"identity"}


def test_a_batch_fetches_at_once_across_files_within_bounds_on_kept_connections(tmp_path, server):
    arrays = indexed(tmp_path, archives=150, each=1)
    store, server.delay = featstore.open(server.url), 0.2
    server.requests.clear()
    for _ in range(2):
        assert_same(store.read_batch(arrays)[0], padded(list(arrays.values())))
    assert len(server.requests) == 300
    assert 32 < server.most_busy <= server.connections <= transport.MAX_REQUESTS


def test_neighbours_merge_and_bytes_in_flight_are_bounded(tmp_path, server, monkeypatch):
    arrays = {str(n): on_grid(fbank(300, seed=n)) for n in range(12)}
    keys, reader = write_archive(tmp_path / "a", arrays), Reader(f"{server.url}/a.lca")
    ids = ["9", "2", "3", "1", "2", "10"]
    assert_same(reader.read_batch(map(keys.get, ids))[0], padded([arrays[id] for id in ids]))
    assert len(server.requests) == 1 + 2
    monkeypatch.setattr(client, "MAX_REQUEST_BYTES", 10_000)
    monkeypatch.setattr(client, "MAX_BYTES_IN_FLIGHT", 30_000)
    server.delay, server.most_bytes = 0.02, 0
    assert_same(reader.read_batch(keys.values())[0], padded(list(arrays.values())))
    assert 10_000 < server.most_bytes <= 30_000


def test_store_batches_keeps_several_batches_in_flight(tmp_path, server):
    indexed(tmp_path, archives=12, each=1)
    store, server.delay = featstore.open(server.url), 0.1
    assert [batch.ids for batch in store.batches([[n] for n in range(12)])] == [
        [id] for id in store
    ]
    assert server.most_busy > 1


def test_a_store_opens_from_its_index_in_two_requests_and_is_a_snapshot(server, place):
    folder, url, options = place
    arrays = indexed(folder, archives=40, each=2)
    assert list(featstore.open(url, storage_options=options)) == list(arrays)
    assert len(server.requests) == 2
    write_archive(folder / "later", {"later": [1]})
    assert "later" not in featstore.open(url + "/", storage_options=options)
    assert len(server.requests) == 3  # The local copy served.
    run_cli("index", folder)
    assert featstore.open(url, storage_options=options)["later"].tolist() == [1]


def test_a_damaged_local_copy_is_fetched_again(tmp_path, server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    arrays = indexed(tmp_path / "s", archives=2, each=900, longest=3)
    featstore.open(f"{server.url}/s")
    (copy,) = (tmp_path / "cache" / "featstore").iterdir()
    flip(copy, 100)
    assert list(featstore.open(f"{server.url}/s")) == list(arrays)
    assert {request.path for request in server.requests} == {"/s/featstore.index"}


def test_without_an_index_a_web_server_needs_the_archives_named(tmp_path, server):
    arrays = write_store(tmp_path)
    with pytest.raises(FileNotFoundError, match="featstore index"):
        featstore.open(server.url)
    store = featstore.open([f"{server.url}/part-000{n}.lca?sig={n}" for n in range(3)])
    assert_same(store.read_batch(arrays)[0], padded(list(arrays.values())))
    assert all(request.query == f"sig={request.path[-5]}" for request in server.requests[1:])


@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "short", "wrong range", "no ranges"])
def test_passing_faults_are_retried(server, long, fault):
    server.fault = lambda number, path: fault if number % 3 != 2 else None
    assert_same(long[0].read(long[1], 10, 900), on_grid(fbank(4000))[10:900])


def test_a_timeout_is_retried(place, server, monkeypatch):
    folder, url, options = place
    monkeypatch.setattr(transport, "READ_SECONDS", 0.3)
    key = write_archive(folder / "a", {"a": [1]})["a"]
    server.fault = lambda number, path: "hang" if number == 1 else None
    options = options or {"headers": {"X-Fresh": "session"}}
    assert Reader(f"{url}/a.lca", storage_options=options).read(key).tolist() == [1]


@pytest.mark.parametrize(("status", "attempts"), [(500, 8), (503, 15), (429, 15)])
def test_retries_are_bounded_and_not_multiplied(server, long, status, attempts):
    server.fault = lambda number, path: status
    with pytest.raises(StorageError, match=f"a.lca: {attempts} attempts failed.*{status}"):
        long[0].read(long[1])
    assert len(server.requests) == attempts


def test_retry_after_is_honoured_and_the_wait_is_logged(server, long, caplog, monkeypatch):
    monkeypatch.setattr(client.client(), "_quiet_until", 0)
    server.fault, server.retry_after = lambda number, path: 429 if number == 0 else None, "1"
    long[0].read(long[1], 0, 1)
    assert server.requests[1].time - server.requests[0].time >= 1
    assert "a.lca: waiting 1 s to try again, after status 429" in caplog.text


@pytest.mark.parametrize(
    ("status", "kind", "name"),
    [
        (401, PermissionError, "Unauthorized"),
        (403, PermissionError, "Forbidden"),
        (404, FileNotFoundError, "Not Found"),
    ],
)
def test_refusals_fail_at_once_under_their_own_names(server, long, status, kind, name):
    server.fault = lambda number, path: status
    with pytest.raises(kind, match=f"{status} {name}"):
        long[0].read(long[1])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("no ranges", "ignores Range"), ("gzip", "Content-Encoding")]
)
def test_a_server_that_cannot_serve_ranges_is_named_before_the_download(
    server, long, monkeypatch, fault, cause
):
    taken, receive = [], transport.receive
    monkeypatch.setattr(transport, "receive", lambda *args: receive(*args[:-1], taken.append))
    server.fault = lambda number, path: fault
    with pytest.raises(StorageError, match=cause):
        long[0].read(long[1])
    assert (len(server.requests), taken) == (1 if fault == "gzip" else 3, [])


def test_a_replaced_or_cut_object_is_never_mixed_with_its_old_index(place):
    folder, url, options = place
    old = write_archive(folder / "a", {"a": [1], "b": [2]})
    run_cli("index", folder)
    store, reader = (
        featstore.open(url, storage_options=options),
        Reader(f"{url}/a.lca", storage_options=options),
    )
    assert reader.read(old["a"]).tolist() == store["a"].tolist() == [1]
    new = write_archive(folder / "a", {"a": [3], "b": [4], "c": np.arange(999)}, "w")
    with pytest.raises(featstore.CorruptError, match="rewritten"):
        store["a"]
    assert_same(reader.read(new["c"]), np.arange(999))
    os.truncate(folder / "a.lca", 50)
    with pytest.raises(featstore.CorruptError, match="past the end"):
        store["b"]


def read_in_child(store):
    return store["p1-1"]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_children_read_after_the_parent_has_and_share_its_index(server, place, method):
    folder, url, options = place
    arrays, store = indexed(folder), featstore.open(url, storage_options=options)
    store["p0-0"]
    server.requests.clear()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same(pool.apply(read_in_child, [store]), arrays["p1-1"])
    assert_same(store["p2-2"], arrays["p2-2"])
    # Without /proc, the child may check the header of its parent's copy.
    assert 2 <= len(server.requests) <= 3 - featstore.system.HAS_PROC
    assert len(pickle.dumps(store)) < 4096


def test_signatures_and_credentials_reach_the_server_and_nothing_else(tmp_path, server):
    indexed(tmp_path / "bucket")
    query = f"sig={SECRET}%2F%7E+x&e=1"
    url = server.url.replace("//", f"//user:{SECRET}@") + f"/bucket?{query}"
    stores = (
        featstore.open(url),
        featstore.open("s3://bucket", storage_options=s3_options(server.url)),
    )
    assert server.requests[0].query == query and "authorization" in server.requests[0].headers
    shown = [repr(Reader(url)), Reader(url).path]
    for command in (["verify", url], ["convert", url, "-o", tmp_path / "out"]):
        result = run_cli(*command, "--json")
        assert result.exit_code == 0
        shown.append(result.output)
    shown += [path.read_bytes().decode("latin-1") for path in (tmp_path / "out").iterdir()]
    for store in stores:
        server.fault = lambda number, path: None
        shown += map(repr, (store, store.info("p0-0"), store.batches([])))
        for fault in (403, 500, "reset", "no ranges"):
            server.fault = lambda number, path, fault=fault: fault
            with pytest.raises(StorageError) as caught:
                store["p0-0"]
            shown += traceback.format_exception(caught.value)
    assert SECRET not in "".join(shown)


def test_remote_reads_leave_no_reference_cycles(tmp_path, server):
    """In a process of its own, since the server and earlier tests' sockets make garbage too."""
    code = """
import gc, sys, featstore
store, ids = featstore.open(sys.argv[1]), sys.argv[2:]
store.read_batch(ids)
gc.collect()
gc.disable()
print(len(store.read_batch(ids, 1, 5)[1]), gc.collect())
"""
    arrays = indexed(tmp_path)
    ended = run_python(code, server.url, *arrays)
    assert ended.stdout == f"{len(arrays)} 0\n", ended.stderr


def test_an_upload_is_retried_and_its_archive_is_kept_if_it_still_fails(
    server, monkeypatch, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = {"storage_options": s3_options(server.url)}
    # Two requests ask for the keys of an old archive, and for an index that lists it.
    server.fault = lambda number, path: 500 if number == 2 else None
    write_archive("s3://bucket/a", {"a": [1]}, "w", **options)
    assert [one.path for one in server.requests][2:] == ["/bucket/a.lca"] * 2
    assert not list(tmp_path.glob("*.lca"))
    server.fault = lambda number, path: 403
    with pytest.raises(PermissionError, match="is kept as") as caught:
        write_archive("s3://bucket/a", {"a": [2]}, "w", **options)
    assert featstore.open(str(caught.value).rpartition("kept as ")[2][:-1])["a"].tolist() == [2]
