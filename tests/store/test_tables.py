"""Packed rows: `write_many`, and reads by position, by id and by key."""

import gc
import pickle
import sys
import tracemalloc
import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore import CorruptError, DuplicateIdError, Reader, UsageError, Writer
from featstore.store.store import view_of
from samples import assert_same, flip, on_grid, padded, run_cli

COUNT = 2100  # three packs of these rows


def matrix(count=COUNT, width=64, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def offsets(store, position):
    view = view_of(store)
    return view.by_position([position]).rows.bounds[0].tolist()


IDS = {
    "numbered": range(5, 5 + COUNT),
    "equal": [f"doc-{n:05d}" for n in range(COUNT)],
    "varied": [f"é{n}" if n % 3 else str(n) for n in range(COUNT)],
}


@pytest.fixture
def table(tmp_path):
    with Writer(tmp_path / "table" / "a", codec="lossless") as writer:
        writer.write_many(range(COUNT), matrix())
    return featstore.open(tmp_path / "table")


@pytest.mark.parametrize("kind", IDS)
def test_rows_read_by_position_by_id_and_by_key(path, rng, kind):
    ids, values = list(map(str, IDS[kind])), matrix()
    with Writer(path, codec="lossless") as writer:
        keys = writer.write_many(IDS[kind], values)
        assert (
            ids[1500] in writer and "nobody" not in writer and f"{COUNT:,} arrays" in repr(writer)
        )
        assert_same(Reader(path).read(keys[-1], 3, 9), values[-1, 3:9])
        assert list(featstore.open(path)) == ids
    store, chosen = featstore.open(path), rng.integers(0, COUNT, 300)
    batch = store.take(chosen)
    assert_same(batch.features, values[chosen])
    assert type(batch.ids) is list and batch.ids == [ids[n] for n in chosen]
    assert batch.lengths.tolist() == [64] * 300 and store.lengths.tolist() == [64] * COUNT
    assert_same(store.read_batch(batch.ids)[0], values[chosen])
    assert_same(Reader(path).read_batch([keys[n] for n in chosen[:9]])[0], values[chosen[:9]])
    assert_same(store[ids[7]], values[7])
    assert (store.info(ids[1400]).key, store.info(ids[1400]).shape) == (keys[1400], (64,))
    assert not any(id in store for id in ("", "04", "-1", "é", str(10**20), "doc-0000", 7, None))
    view = pickle.loads(pickle.dumps(store.select(ids[::-700])))
    assert_same(view.take([0, 2]).features, values[[-1, -1401]])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (4, 3), (2, 3, 2)])
@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int64, ">f8", np.complex64, ml_dtypes.bfloat16]
)
def test_rows_of_any_shape_and_dtype_equal_those_written_one_by_one(tmp_path, rng, shape, dtype):
    values = (rng.normal(size=(6, *shape)) * 9).astype(int).astype(dtype)
    with Writer(tmp_path / "packed") as packed, Writer(tmp_path / "apart") as apart:
        packed.write_many(range(6), values)
        for n in range(6):
            apart.write(str(n), values[n, ...])
    packed, apart = featstore.open(packed.path), featstore.open(apart.path)
    assert_same(packed["4"], apart["4"])
    assert_same(packed.take([5, 1]).features, apart.take([5, 1]).features)
    assert_same(packed.lengths, apart.lengths)


def test_rounded_rows_keep_their_promise(tmp_path):
    values = matrix(50)
    with Writer(tmp_path / "a") as writer:
        writer.write_many(range(50), values * 8, tick_power=-5)
        writer.write_many(range(50, 100), values, relative_error=0.01)
    got = featstore.open(tmp_path).take(range(100)).features
    assert_same(got[:50], on_grid(values * 8))
    assert (
        np.linalg.norm(got[50:] - values, axis=1) <= 0.01 * np.linalg.norm(values, axis=1)
    ).all()


def test_a_row_with_nan_is_kept_exactly_or_refused_by_row(path):
    values = matrix()
    values[1500, 3] = np.nan
    with Writer(path) as writer:
        with pytest.raises(UsageError, match="row 1,500, '1500'.*NaN"):
            writer.write_many(range(COUNT), values, codec="grid", tick_power=-5)
        assert "0" not in writer and path.stat().st_size == 16
        writer.write_many(range(COUNT), values, relative_error=0.01)
    assert_same(featstore.open(path)["1500"], values[1500])


@pytest.mark.parametrize(
    ("ids", "rows", "message"),
    [
        (["x", "y", "x"], matrix(3), "row 2: the id 'x' is that of an earlier row"),
        (["x", "named"], matrix(2), "row 1: the id 'named' is already"),
        (["x", "record"], matrix(2), "row 1: the id 'record' is already"),
        (["x", "12"], matrix(2), "row 1: the id '12' is already"),
        (range(8, 11), matrix(3), "row 2: the id '10' is already"),
        (range(29, 32), matrix(3), "row 1: the id '30' is already"),
        (range(39, 42), matrix(3), "row 1: the id '40' is already"),
        (["x", 3], matrix(2), "row 1: an id is text"),
        (["x", ""], matrix(2), "row 1: an id takes 1 to"),
        (["x", "y"], matrix(3), "3 rows for 2 ids"),
        (["x", "y"], {"a": matrix(2), "b": [1]}, "field 'b': it has 1 rows for 2 ids, so row 1"),
        (["x", "y"], {"a": matrix(2)}, "holds plain arrays"),
        (["x", "y"], [np.arange(2), "text"], "cannot write array 'y'"),
    ],
)
@pytest.mark.parametrize("reopens", [False, True])
def test_bad_rows_are_refused_with_nothing_written(path, ids, rows, message, reopens):
    writer = Writer(path, codec="lossless")
    writer.write("record", matrix(1)[0])
    writer.write_many(range(10, 20), matrix(10))
    writer.write_many(["first", "named", "30"], matrix(3))
    writer.write("40", matrix(1)[0])
    if reopens:
        writer.close()
        writer = Writer(path, "a", codec="lossless")
    with writer:
        before = path.read_bytes()
        with pytest.raises(UsageError, match=message):
            writer.write_many(ids, rows)
        assert path.read_bytes() == before and "x" not in writer
        with pytest.raises(DuplicateIdError):
            writer.write("13", matrix(1))
        writer.write_many(["x", "y"], matrix(2))
    assert len(featstore.open(path)) == 17


@pytest.mark.parametrize("second", [range(19, 30), ["a", "12"], ["b", "named"], "12", "named"])
def test_an_id_in_two_archives_is_refused(tmp_path, second):
    with Writer(tmp_path / "a", codec="lossless") as writer:
        writer.write_many(range(10, 20), matrix(10))
        writer.write_many(["named"], matrix(1))
    with Writer(tmp_path / "b", codec="lossless") as writer:
        (writer.write if isinstance(second, str) else writer.write_many)(
            second, matrix(len(second))
        )
    with pytest.raises(DuplicateIdError, match=r"'(19|12|named)' is in both .*a.lca and .*b.lca"):
        featstore.open(tmp_path)


def test_rows_and_records_share_a_store_and_its_batches(tmp_path, rng, server):
    arrays, keys = {}, {}
    for archive in "ab":
        with Writer(tmp_path / "store" / archive, codec="lossless") as writer:
            for group, length in enumerate((3, 9, 5, 6, 4)):
                ids = [f"{archive}{group}-{n}" for n in range(4)]
                values = rng.integers(0, 99, (4, length, 2)).astype(
                    np.int16 if group == 2 else np.float32
                )
                made = (
                    map(writer.write, ids, values)
                    if group % 3 == 1
                    else writer.write_many(ids, values)
                )
                keys |= {id: (writer.path, key) for id, key in zip(ids, made, strict=True)}
                arrays |= dict(zip(ids, values, strict=True))
    run_cli("index", tmp_path / "store")
    order = rng.integers(0, len(arrays), 60)
    ids = [list(arrays)[n] for n in order]
    whole = [arrays[id].astype(np.float32) for id in ids]
    for source in (tmp_path / "store", f"{server.url}/store"):
        store = featstore.open(source)
        assert list(store) == list(arrays)
        assert store.lengths.tolist() == list(map(len, arrays.values()))
        assert_same(store.take(order, pad_value=-1).features, padded(whole, -1))
        assert_same(store.read_batch(ids, 1, -1)[0], padded([one[1:-1] for one in whole]))
        batch = store.take(order, crop=4, dtype="float16")
        crops = [one[start : start + 4] for one, start in zip(whole, batch.starts, strict=True)]
        assert_same(batch.features, padded(crops).astype(np.float16))
        assert [found[1].key for found in view_of(store).describe(ids)] == [
            keys[id][1] for id in ids
        ]
    assert_same(featstore.read_batch([keys[id] for id in ids])[0], padded(whole))


def test_columns_become_samples(path):
    columns = {
        "embedding": matrix(),
        "label": np.arange(COUNT) % 7,
        "title": [f"ein Kätzchen {n}" * (n % 2) for n in range(COUNT)],
        "blob": [bytes([n % 256]) * 300 for n in range(COUNT)],
    }
    with Writer(path) as writer:
        keys = writer.write_many(range(COUNT), columns, attrs=[{"n": n} for n in range(COUNT)])
        writer.write("last", {name: column[3] for name, column in columns.items()})
    store = featstore.open(path)
    assert store.fields == tuple(columns) and list(keys[0]) == ["embedding"]
    for chosen, rows in (([1999, 4, 5], [1999, 4, 5]), ([COUNT, 1], [3, 1])):
        batch = store.take(chosen)
        assert_same(batch["embedding"], columns["embedding"][rows])
        for name in ("label", "title", "blob"):
            assert list(batch[name]) == [columns[name][n] for n in rows]
    assert store.read("9", fields=["label", "title"]) == {"label": 2, "title": "ein Kätzchen 9"}
    assert store.field("title")["9"] == "ein Kätzchen 9"
    assert store.field("embedding").info("1200").attrs == store.info("1200").attrs == {"n": 1200}
    assert store.info("1200").fields["embedding"].key == keys[1200]["embedding"]


def test_rows_that_cannot_be_packed_are_written_one_by_one(path):
    tokens = [np.arange(n + 1) for n in range(3)]
    with Writer(path) as writer:
        keys = writer.write_many(
            range(3), {"tokens": tokens, "n": [1, 2**60 + 1, 0.5]}, attrs={"a": 1}
        )
    store = featstore.open(path)
    assert_same(Reader(path).read(keys[2]["tokens"]), tokens[2])
    assert (store["1"]["n"], store.info("2").attrs) == (2**60 + 1, {"a": 1})


@pytest.mark.parametrize("room", [0, 2**26])
def test_rows_are_the_same_whether_or_not_their_bounds_are_kept(path, rng, monkeypatch, room):
    monkeypatch.setattr("featstore.store.index.pack_tables.MAX_KEPT_BYTES", room)
    with Writer(path) as writer:
        writer.write_many(range(COUNT), {"x": matrix(), "label": np.arange(COUNT)})
    store = featstore.open(path)
    for positions in (np.arange(300), rng.permutation(COUNT)[:500], np.array([COUNT - 1])):
        batch = store.take(positions)
        assert_same(batch["x"], matrix()[positions])
        assert batch["label"].tolist() == positions.tolist()


def test_a_damaged_row_costs_only_itself(table):
    flip(table.info("0").path, offsets(table, 700)[0] + 5)
    with pytest.raises(CorruptError, match="array '700': its row at byte .* is damaged"):
        table.take([699, 700])
    with pytest.raises(CorruptError, match="is damaged"):
        Reader(table.info("0").path).read(table.info("700").key)
    batch = table.take(range(COUNT), on_error="skip")
    assert list(batch.skipped) == ["700"] and batch.ids[699:701] == ["699", "701"]
    assert_same(batch.features, np.delete(matrix(), 700, 0))


def test_a_damaged_descriptor_costs_only_its_pack(table):
    path = table.info("0").path
    flip(path, offsets(table, 700)[0] - 3)
    assert_same(table["700"], matrix()[700])
    with pytest.warns(featstore.FeatstoreWarning, match="lacks its 700 rows, from '700' on"):
        store = featstore.open(path)
    assert_same(store.take(range(len(store))).features, np.delete(matrix(), range(700, 1400), 0))


def test_rows_past_the_end_of_a_cut_file_are_errors(table):
    table.take(range(COUNT))
    with open(table.info("0").path, "r+b") as file:
        file.truncate(offsets(table, 2000)[0] + 9)
    with pytest.raises(
        CorruptError, match="'2000': its row at byte .* is past the end of the file"
    ):
        table.take(range(COUNT))


def test_a_rewritten_table_gives_its_new_rows_with_a_warning(table):
    with Writer(table.info("0").path, "w", codec="lossless") as writer:
        writer.write_many(range(COUNT), matrix()[::-1])
    with pytest.warns(featstore.FeatstoreWarning, match="replaced"):
        assert_same(table.take([3, 2000]).features, matrix()[::-1][[3, 2000]])


def test_a_damaged_store_index_is_rebuilt(tmp_path):
    with Writer(tmp_path / "a", codec="lossless") as writer:
        writer.write_many(["a", "bb", "c"], matrix(3, 2))
    run_cli("index", tmp_path)
    for offset in range(0, (tmp_path / "featstore.index").stat().st_size, 7):
        flip(tmp_path / "featstore.index", offset)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", featstore.FeatstoreWarning)
            assert_same(featstore.open(tmp_path).read_batch(["c", "bb"])[0], matrix(3, 2)[[2, 1]])
        flip(tmp_path / "featstore.index", offset)


def test_by_url_neighbours_are_one_request_and_a_row_is_only_its_own_bytes(tmp_path, server):
    with Writer(tmp_path / "store" / "a") as writer:
        writer.write_many(range(COUNT), {"x": matrix(), "label": np.arange(COUNT)})
    run_cli("index", tmp_path / "store")
    store = featstore.open(f"{server.url}/store")
    store["0"]
    for positions, requests in ((range(300, 100, -1), 1), ([5, 900, 2000], 3)):
        server.requests.clear()
        assert_same(store.take(positions)["x"], matrix()[positions])
        assert len(server.requests) == requests
    server.requests.clear()
    assert store.take([5, 900], fields=["label"])["label"].tolist() == [5, 900]
    assert sum(request.size for request in server.requests) <= 2 * 12


def test_a_batch_runs_no_python_for_each_row(table, native):
    def calls(step):
        events = []
        gc.disable()
        sys.setprofile(lambda *_: events.append(None))
        try:
            table.take(np.arange(COUNT)[::-step])
        finally:
            sys.setprofile(None)
            gc.enable()
        return len(events)

    calls(2)
    assert calls(2) <= calls(7) + 20


@pytest.mark.parametrize(
    ("ids", "most"), [(range(20_000), 12), ([f"doc-{n:07d}" for n in range(20_000)], 16)]
)
def test_a_row_costs_few_bytes_beyond_its_values_and_id(tmp_path, rng, ids, most):
    with Writer(tmp_path / "a") as writer:
        writer.write_many(ids, rng.integers(0, 256, (len(ids), 200), np.uint8))
    run_cli("index", tmp_path)
    size = sum(file.stat().st_size for file in tmp_path.iterdir()) / len(ids)
    assert size - 200 - (0 if isinstance(ids, range) else len(ids[0])) < most


def test_values_keeps_memory_flat_when_late_items_are_far_larger(path, rng):
    with Writer(path, codec="lossless") as writer:
        writer.write_many(range(3000), rng.random((3000, 1, 2)))
        for n in range(40):
            writer.write(f"wide{n}", rng.random((1, 2**16)))
    tracemalloc.start()
    sizes = Counter(value.size for value in featstore.open(path).values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sizes == {2: 3000, 2**16: 40} and peak < 8 * 2**19 * 2


def test_an_index_too_large_to_be_copied_finds_every_kind_of_item(tmp_path, rng):
    count = 120_000
    ids = [*map(str, range(500)), "record", *(f"row-{n}" for n in range(501, count))]
    with Writer(tmp_path / "a.lca") as writer:
        writer.write_many(range(500), np.arange(500)[:, None])
        writer.write("record", np.array([500]))
        writer.write_many(ids[501:], np.arange(501, count)[:, None])
    featstore.index(tmp_path)
    size = (tmp_path / "featstore.index").stat().st_size
    assert size > 2**21
    store, positions = featstore.open(tmp_path), [500, *rng.permutation(count)[:400].tolist()]
    for _ in range(2):
        assert [store[ids[n]].item() for n in positions] == positions
        batch = store.take(positions)
        assert batch.features[:, 0].tolist() == positions
        assert batch.ids == [ids[n] for n in positions]
        assert list(store) == ids and f"row-{count}" not in store
        with (tmp_path / "featstore.index").open("r+b") as file:  # after its blocks were checked
            file.write(bytes(size))
