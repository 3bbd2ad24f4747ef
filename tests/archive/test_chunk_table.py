"""Records with a table of chunks: what a slice costs, parts, and damage."""

import warnings

import numpy as np
import pytest

import featstore
from featstore import CorruptError, FeatstoreError, Reader
from featstore.codecs.arrays import Choice, Encoded
from featstore.format import record as record_format
from samples import assert_same, end_of, fbank, flip, offset_of, padded, write_archive
from trials.fuzz_rice import spec_reader

OPTIONS = [{"codec": "grid"}, {"relative_error": 0.001}, {"codec": "lossless"}]
each_codec = pytest.mark.parametrize("options", OPTIONS, ids=["grid", "relative", "lossless"])
LOCATOR, READ_AHEAD = 82, 1024


def cost_of(server, call):
    server.requests.clear()
    return call(), [request.size for request in server.requests]


@each_codec
def test_a_slice_costs_two_requests_and_only_its_own_chunks(path, server, options):
    values, options = fbank(3000, 40), options | {"chunk_frames": 50}
    key = write_archive(path, {"a": values}, **options)["a"]
    sizes = [*map(len, Choice(**options).encode(values, 0).chunks)]
    reader = Reader(f"{server.url}/a.lca")
    whole = reader.read(key)
    assert len(cost_of(server, lambda: reader.read(key))[1]) == 1
    for start, stop in ((0, 1), (49, 51), (1500, 1550), (1501, 1700), (2999, 3000)):
        got, requests = cost_of(server, lambda: reader.read(key, start, stop))  # noqa: B023
        assert_same(got, whole[start:stop])
        assert len(requests) <= 2 and requests[0] <= LOCATOR + READ_AHEAD
        assert sum(requests[1:]) <= sum(sizes[start // 50 : (stop + 49) // 50])


@pytest.mark.parametrize("by_id", [False, True])
def test_a_slice_among_100_000_chunks_costs_no_more_bytes(path, server, monkeypatch, by_id):
    values = np.arange(700, dtype=np.float32).reshape(100, 7)
    layout, chunks, _ = Choice("grid", chunk_frames=1).encode(values, 0)
    record = Encoded(layout._replace(shape=(100_000, 7)), chunks * 1000)
    monkeypatch.setattr(Choice, "encode", lambda *_: record)  # which would take seconds
    key = write_archive(path, {"a": np.tile(values, (1000, 1))}, codec="grid")["a"]
    assert key.count(",") == 1
    store, reader = featstore.open(f"{server.url}/a.lca"), Reader(f"{server.url}/a.lca")
    read = (lambda *ends: store.read("a", *ends)) if by_id else lambda *e: reader.read(key, *e)
    read(0, 1)
    for start in (0, 101, 102, 50_000, 99_997):
        got, requests = cost_of(server, lambda: read(start, start + 3))  # noqa: B023
        assert_same(got, values[np.arange(start, start + 3) % 100])
        assert len(requests) <= 3
        assert sum(requests) <= LOCATOR + READ_AHEAD + 4 * 10 + 3 * max(map(len, chunks))


@each_codec
@pytest.mark.parametrize("part_bytes", [1, 150, 3000])
def test_a_payload_in_parts_reads_verifies_and_recovers(tmp_path, monkeypatch, options, part_bytes):
    path, new, values = tmp_path / "a.lca", tmp_path / "new.lca", fbank(210, 24)
    options = options | {"chunk_frames": 8}
    whole = Reader(new).read(write_archive(new, {"a": values}, **options)["a"])
    new.unlink()
    monkeypatch.setattr(record_format, "_PART_BYTES", part_bytes)
    with featstore.Writer(path, **options) as writer:
        keys = [writer.write("a", values), writer.write_pieces("b", np.split(values, [5, 100]))]
    assert all(key.count(",") > 1 for key in keys)
    store = featstore.open(path)
    for id, key in zip("ab", keys, strict=True):
        for ends in ((None, None), (0, 1), (7, 9), (100, 180), (-1, None)):
            assert_same(Reader(path).read(key, *ends), whole[slice(*ends)])
            assert_same(store.read(id, *ends), whole[slice(*ends)])
    assert_same(store.read_batch(["a", "b"], [3, 200])[0], padded([whole[3:], whole[200:]]))
    assert spec_reader.read_id(path.read_bytes(), "b")["values"] == whole.tobytes().hex()
    findings = featstore.verify(path)
    assert (findings.intact, findings.damaged) == (2, [])

    flip(path, end_of(keys[0]) - 1)
    assert_same(Reader(path).read(keys[0], 0, 200), whole[:200])
    with pytest.raises(CorruptError, match="chunk 26"):
        Reader(path).read(keys[0], 200)
    assert featstore.recover(path, new).saved == 1
    assert_same(Reader(new).read(keys[1]), whole)
    assert list(featstore.open(new)) == ["b"]


@each_codec
@pytest.mark.parametrize("part_bytes", [2**30, 100])
@pytest.mark.usefixtures("no_wait_for_file_times")
def test_no_flipped_byte_gives_a_wrong_value(path, monkeypatch, options, part_bytes):
    monkeypatch.setattr(record_format, "_PART_BYTES", part_bytes)
    key = write_archive(path, {"a": fbank(20, 2)}, chunk_frames=6, **options)["a"]
    reader, store = Reader(path), featstore.open(path)
    whole, noticed = reader.read(key), set()
    for at in range(16, end_of(key)):
        flip(path, at, mask := 0xFF if part_bytes == 100 else 1 << at % 8)
        for start, stop in ((0, 20), (0, 6), (7, 13), (19, 20)):
            read, name = (reader.read, key) if (at + stop) % 2 else (store.read, "a")
            try:
                assert_same(read(name, start, stop), whole[start:stop])
            except FeatstoreError:
                noticed.add(at)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", featstore.FeatstoreWarning)
            assert featstore.verify(path).damaged
        flip(path, at, mask)
    assert noticed >= set(range(offset_of(key), end_of(key)))


def test_a_piece_of_a_table_in_another_place_is_noticed(path):
    """Chunks of one size, and an entry that is good but for its number or its record."""
    arrays = {id: np.arange(n, n + 8.0).reshape(8, 1) / 32 for id, n in (("a", 64), ("b", 80))}
    keys = write_archive(path, arrays, codec="grid", chunk_frames=1)
    data, (a, b) = path.read_bytes(), map(offset_of, keys.values())
    assert end_of(keys["a"]) - a == end_of(keys["b"]) - b
    moved = data[: a + 10] + data[a + 30 : a + 50] + data[a + 30 :]
    foreign = data[:a] + data[b : end_of(keys["b"])] + data[end_of(keys["a"]) :]
    for damaged in (moved, foreign):
        path.write_bytes(damaged)
        with pytest.raises(CorruptError, match="chunk 2"):
            Reader(path).read(keys["a"], 2, 3)
