import json
import multiprocessing
import os
import pickle
import shutil
from collections.abc import Mapping

import numpy as np
import pytest

import featstore
from featstore import FeatstoreWarning, system
from featstore.format.blocks import hash_id
from featstore.storage.source import LocalSource
from featstore.store import catalog
from featstore.store.index import building as indexing
from featstore.store.index import reader as index
from featstore.store.store import view_of
from samples import (
    assert_same,
    damage,
    fbank,
    flip,
    padded,
    run_cli,
    stock_chunks,
    write_archive,
    write_bare,
    write_store,
)

INDEX = "featstore.index"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def builds(monkeypatch):
    """Notes each time that a store falls back to the archives' own indexes."""
    calls, build = [], catalog._build
    monkeypatch.setattr(catalog, "_build", lambda *args: calls.append(args) or build(*args))
    return calls


def indexed(folder, **options):
    arrays = write_store(folder, **options)
    assert json.loads(run_cli("index", folder, "--json").stdout)["arrays"] == len(arrays)
    return arrays


def assert_holds(store, arrays):
    assert list(store) == store.ids == list(arrays) and len(store) == len(arrays)
    assert store.lengths.tolist() == [len(array) for array in arrays.values()]
    assert_same(store.read_batch(arrays)[0], padded(list(arrays.values())))


def test_a_store_is_a_read_only_mapping(folder):
    arrays = indexed(folder)
    store = featstore.open(folder)
    assert isinstance(store, Mapping) and store.attrs == {}
    assert_holds(store, arrays)
    assert_same(store.read("p1-2", 3, -1), arrays["p1-2"][3:-1])
    assert (store.ids[7], store.ids[-1], store.ids[1:3]) == ("p1-2", "p2-4", ["p0-1", "p0-2"])
    assert store.ids[[5, 0]] == ["p1-0", "p0-0"] and store.ids.index("p1-0") == 5
    assert not any(id in store for id in ("p3-0", "", 7, None, "\ud800"))
    assert store.get("nothing") is None and not store.lengths.flags.writeable
    with pytest.raises(IndexError):
        store.ids[15]
    with pytest.raises(KeyError, match="store: the store has no array with the id 'x'"):
        store.read_batch(["p0-0", "x"])


def test_order_is_by_relative_path_then_as_written(folder):
    for name, ids in (("b", "zy"), ("a/c", "x"), ("a-b", "w"), (".hidden/d", "v")):
        write_archive(folder / name, {id: [1] for id in ids})
    assert list(featstore.open(folder)) == ["w", "x", "z", "y"]


def test_opening_by_archive_glob_or_list(folder):
    ids = list(indexed(folder))
    parts = sorted(folder.glob("*.lca"))
    assert list(featstore.open(parts[1])) == list(featstore.open(folder / "part-0001")) == ids[5:10]
    assert list(featstore.open(folder / "part-000[02]*")) == ids[:5] + ids[10:]
    assert list(featstore.open([parts[2], str(parts[1]), parts[1]])) == ids[5:]
    write_archive(folder.parent / "other" / "x", {"x": [1]})
    assert list(featstore.open([folder, folder.parent / "other"])) == ["x", *ids]


def test_opening_nothing_is_an_error(folder):
    for source in (folder, folder / "*.lca", folder.parent):
        with pytest.raises(FileNotFoundError):
            featstore.open(source)
    with pytest.raises(featstore.UsageError):
        featstore.open([])


def test_bare_archives_have_no_ids(folder):
    arrays = write_store(folder)
    write_bare(folder / "bare.lca", [stock_chunks(fbank(5))])
    with pytest.raises(featstore.WrongKindError, match="bare archive.*Reader"):
        featstore.open(folder / "bare.lca")
    with pytest.warns(FeatstoreWarning, match="leaves it out"):
        assert_holds(featstore.open(folder), arrays)


def test_select_gives_a_view_by_ids_or_pattern(folder):
    arrays = indexed(folder)
    store = featstore.open(folder)
    view = store.select(["p2-1", "p0-3", "p2-1", "p1-1"])
    assert_holds(view, {id: arrays[id] for id in ("p2-1", "p0-3", "p1-1")})
    assert_holds(
        pickle.loads(pickle.dumps(view.select("*-1"))), {id: arrays[id] for id in ("p2-1", "p1-1")}
    )
    assert list(store.select("p1-[02]")) == ["p1-0", "p1-2"] and len(store.select("x*")) == 0
    assert "p0-0" not in view and view.ids.index("p1-1") == 2
    for use in (lambda: view["p0-0"], lambda: view.select(["p0-0"]), lambda: store.select(["x"])):
        with pytest.raises(KeyError):
            use()


def test_opening_an_indexed_store_opens_no_archive_even_after_a_move(folder, monkeypatch, builds):
    arrays = indexed(folder)
    moved = folder.rename(folder.with_name("moved"))
    assert str(folder).encode() not in (moved / INDEX).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(LocalSource, "__init__", None)
        store = featstore.open(moved)
        assert "p2-2" in store and len(store.lengths) == 15
    assert_holds(store, arrays)
    assert builds == []


def test_a_copy_with_new_times_keeps_its_index(folder, builds):
    arrays = indexed(folder)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    assert_holds(featstore.open(folder), arrays)
    assert builds == []


@pytest.mark.parametrize("change", ["append", "add", "remove", "rewrite at the same size"])
def test_a_stale_index_is_not_believed(folder, change):
    arrays = indexed(folder)
    if change in ("append", "add"):
        arrays["new"] = arrays["p0-0"]
        write_archive(folder / f"part-000{2 + (change == 'add')}", {"new": arrays["new"]}, "a")
    elif change == "remove":
        (folder / "part-0002.lca").unlink()
        with pytest.raises(featstore.CorruptError, match=r"part-0002\.lca is gone"):
            featstore.open(folder)
        assert_holds(featstore.open(folder, allow_missing=True), dict(list(arrays.items())[:10]))
        return
    else:
        write_archive(folder / "z", {"a": [1]})
        run_cli("index", folder)
        write_archive(folder / "z", {"b": [1]}, "w")
        os.utime(folder / "z.lca", (1, 1))
        assert featstore.open(folder).ids[-1] == "b"
        return
    before = sorted(os.listdir(folder))
    assert_holds(featstore.open(folder), arrays)
    assert sorted(os.listdir(folder)) == before  # so a read-only folder works too


@pytest.mark.filterwarnings("ignore:.*a lost archive would go unnoticed")
def test_no_flip_or_truncation_of_the_index_gives_a_wrong_answer(folder):
    arrays = indexed(folder, archives=2, each=2)
    data = (folder / INDEX).read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            (folder / INDEX).write_bytes(damaged)
            assert_holds(featstore.open(folder), arrays)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("featstore.store.index.format.BLOCK_BITS", 7)
    monkeypatch.setattr(index, "BLOCK_BITS", 7)
    monkeypatch.setattr("featstore.store.index.reader.BLOCK_BITS", 7)
    monkeypatch.setattr("featstore.store.index.building.BLOCK_BITS", 7)


@pytest.mark.filterwarnings("ignore:.*a lost archive would go unnoticed")
def test_blocks_are_checked_on_first_use(folder, small_blocks, builds):
    arrays = indexed(folder, each=20)
    data = (folder / INDEX).read_bytes()
    flip(folder / INDEX, data.index(b"p1-10"))
    store = featstore.open(folder)
    assert "p0-0" in store and builds == []
    assert "p1-10" in store and len(builds) == 1
    for at in range(64, len(data), 37):
        (folder / INDEX).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert_holds(featstore.open(folder), arrays)


@pytest.mark.parametrize("damage", ["truncate", "overwrite", "delete"])
def test_damage_to_the_index_after_open_changes_nothing(folder, damage):
    arrays = indexed(folder, each=400, longest=3)
    os.utime(folder / INDEX, (1, 1))
    store = featstore.open(folder)
    assert_holds(store, arrays)
    write_archive(folder / "part-0000", {"later": [1]}, "a")
    if damage == "delete":
        (folder / INDEX).unlink()
    else:
        with open(folder / INDEX, "r+b") as file:
            file.truncate(10) if damage == "truncate" else file.write(bytes(30_000))
    assert_holds(store, arrays)


def test_an_index_is_not_rebuilt_from_archives_that_have_changed(folder, small_blocks):
    indexed(folder, each=20)
    flip(folder / INDEX, (folder / INDEX).read_bytes().index(b"p1-10"))
    store = featstore.open(folder)
    write_archive(folder / "part-0000", {"other": fbank(5000)}, "w")
    with pytest.raises(featstore.CorruptError, match="has changed since it was opened"):
        store["p1-10"]


def test_an_id_in_two_archives_names_both(folder):
    write_store(folder)
    write_archive(folder / "sub" / "extra", {"p1-3": [1]})
    with pytest.raises(
        featstore.DuplicateIdError, match=r"'p1-3'.*part-0001\.lca and .*extra\.lca"
    ):
        featstore.open(folder)
    assert run_cli("index", folder).exit_code == 1
    assert not [name for name in os.listdir(folder) if "index" in name or "draft" in name]


def test_ids_whose_hashes_collide_stay_apart(folder, monkeypatch):
    for position, id in [*enumerate(write_store(folder)), (None, "p1-9")]:
        monkeypatch.setattr(indexing, "hash_id", lambda _, same=id: hash_id(same.encode()))
        ids = featstore.open(folder).ids
        assert (ids.index(id) if id in ids else None) == position


def test_ids_of_any_length_are_found(writer):
    ids = ["é" * (size // 2) + "a" * (size % 2) for size in (1, 127, 128, 129, 256, 257, 1000)]
    for id in ids:
        writer.write(id, np.arange(3))
    writer.write_many([f"{id}!" for id in ids], np.zeros((len(ids), 2)))
    store = featstore.open(writer.path)
    assert [store.ids.index(id) for id in store] == list(range(2 * len(ids)))
    assert not any(other in store for other in ("", "\ud800", b"a", 0, None, ids[2] + "\0"))


def test_values_and_items_give_everything_before_a_damaged_item(path):
    with featstore.Writer(path) as writer:
        for n in range(100):
            writer.write(f"u{n}", {"x": np.full((40, 3), n), "n": n, "text": f"t{n}"})
    store, seen = featstore.open(path), []
    for (id, sample), value in zip(store.items(), store.values(), strict=True):
        assert id == f"u{sample['n']}" and sample["text"] == value["text"] == store[id]["text"]
        assert_same(sample["x"], store[id]["x"])
    assert len(store.values()) == len(store.items()) == 100
    damage(store.field("x"), "u70")
    with pytest.raises(featstore.CorruptError, match="sample 'u70', field 'x'"):
        seen.extend(sample["n"] for sample in store.values())
    assert seen == list(range(70))


def test_an_archive_cut_short_since_indexing_is_refused(folder):
    indexed(folder)
    os.truncate(folder / "part-0001.lca", 400)
    with pytest.raises(featstore.CorruptError, match="shorter than when the store was indexed"):
        featstore.open(folder)


def look(store):
    inode = view_of(store).catalog.ask(lambda index: os.fstat(index.fd).st_ino)
    return list(store), store["p1-1"], inode


@pytest.mark.parametrize("has_index", [True, False])
def test_a_spawned_worker_shares_the_index_and_the_snapshot(folder, has_index):
    arrays = (indexed if has_index else write_store)(folder, archives=200, each=2)
    store = featstore.open(folder)
    assert len(pickle.dumps(store).replace(bytes(folder), b"")) < 920  # however long the path is
    write_archive(folder / "a", {"later": [1]})
    run_cli("index", folder)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        ids, array, inode = pool.apply(look, [store])
    assert_same(array, arrays["p1-1"])
    if system.HAS_PROC:
        assert (ids, inode) == (list(arrays), look(store)[2])


def test_a_pickled_view_of_a_store_that_has_changed_is_refused(folder):
    indexed(folder)
    pickled = pickle.dumps(featstore.open(folder).select("p1*"))
    shutil.move(folder / "part-0000.lca", folder / "z.lca")
    run_cli("index", folder)
    with pytest.raises(featstore.CorruptError, match="has changed"):
        pickle.loads(pickled).ids[0]


def test_odd_ids_are_kept_as_they_are(path):
    ids = ["../x", "a", "a/b", " ", "\0", "*", "é" * 30_000, "1,2", "\n"]
    write_archive(path, {id: [number] for number, id in enumerate(ids)})
    store = featstore.open(path)
    assert list(store) == ids
    assert_same(store.read_batch(np.array(ids[:4]))[0], np.arange(4)[:, None])
