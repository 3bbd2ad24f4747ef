"""`verify` and `recover` on packed rows."""

import json
import os
import warnings

import numpy as np
import pytest

import featstore
from featstore.archive import findings as naming
from featstore.archive.listing import list_archive
from featstore.format.archive_index import Entries, Link, pack_index
from featstore.format.sample import pack_cell
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.store.index.building import replace_index
from samples import assert_same, flip, run_cli
from trials.row_faults import packs_of

VECTORS = np.arange(12 * 5, dtype=np.int32).reshape(12, 5) ** 3
COLUMNS = {"x": VECTORS, "label": np.arange(12), "text": [f"naïve {n}" for n in range(12)]}
IDS = [f"r{n}" for n in range(12)]
LABEL, TEXT, X = range(3)


def write(path, values=COLUMNS, ids=IDS, mode="x", is_closed=True):
    """Two packs of six rows."""
    with featstore.Writer(path, mode) as writer:
        keys = []
        for part in (slice(6), slice(6, 12)):
            own = {n: c[part] for n, c in values.items()} if isinstance(values, dict) else None
            keys += writer.write_many(ids[part], own or values[part])
        end = path.stat().st_size
    if not is_closed:
        os.truncate(path, end)
    return keys


def slot_at(path, row, slot=0):
    pack = packs_of(path)[row // 6]
    return pack.payload + int(pack.head.bounds()[row % 6 * pack.head.sizes.shape[1] + slot])


def forge(path, row, slot, make):
    pack, at, data = packs_of(path)[row // 6], slot_at(path, row, slot), path.read_bytes()
    cell = pack_cell(at, make(int(pack.head.sizes[row % 6, slot])), pack.seal)
    path.write_bytes(data[:at] + cell + data[at + len(cell) :])


def verify(*paths):
    result = run_cli("verify", *paths, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["damaged"])
    return report["intact"], [(one["id"], one["field"]) for one in report["damaged"]]


def recover(path):
    new = path.with_name("new-" + path.name)
    report = json.loads(run_cli("recover", path, "-o", new, "--json").stdout)
    assert verify(new) == (report["saved"], [])
    return new, report


@pytest.mark.parametrize("values", [VECTORS, COLUMNS])
@pytest.mark.parametrize("is_closed", [True, False])
def test_sound_rows_are_counted_beside_records(path, server, values, is_closed):
    with featstore.Writer(path) as writer:
        writer.write("a", {n: c[0] for n, c in values.items()} if values is COLUMNS else [1])
    write(path, values, mode="a", is_closed=is_closed)
    assert verify(path) == verify(path.parent) == verify(f"{server.url}/a.lca") == (13, [])
    noun = "samples" if values is COLUMNS else "arrays"
    assert f"13 {noun} intact" in run_cli("verify", path).stdout


@pytest.mark.parametrize("is_closed", [True, False])
def test_damaged_rows_are_named_and_all_others_are_saved_under_their_keys(path, server, is_closed):
    keys = write(path, is_closed=is_closed)
    for row, slot in ((0, X), (3, LABEL), (3, TEXT), (11, TEXT), (8, LABEL), (8, TEXT), (8, X)):
        flip(path, slot_at(path, row, slot))
    named = [("r0", "x"), ("r3", "label"), ("r3", "text"), ("r8", None), ("r11", "text")]
    assert verify(path) == verify(f"{server.url}/a.lca") == (8, named)

    new, report = recover(path)
    assert [(one["id"], one["field"]) for one in report["lost"]] == named
    store, kept = featstore.open(new), [1, 2, 4, 5, 6, 7, 9, 10]
    assert list(store) == [IDS[n] for n in kept]
    assert store.take(range(8))["text"] == [COLUMNS["text"][n] for n in kept]
    for row, key in enumerate(keys):
        if row in kept:
            assert store.field("x").info(IDS[row]).key == key["x"]
            assert_same(featstore.Reader(new).read(key["x"]), VECTORS[row])
        else:
            with pytest.raises(featstore.CorruptError):
                featstore.Reader(new).read(key["x"])


def test_lost_rows_can_be_written_again_and_recovered_again(path):
    write(path, VECTORS, range(12))
    flip(path, slot_at(path, 4))
    new, _ = recover(path)
    with featstore.Writer(new, "a") as writer:
        assert [n for n in range(12) if str(n) not in writer] == [4]
        writer.write_many(range(4, 5), VECTORS[4:5])
    flip(new, slot_at(new, 2))
    assert verify(new) == (11, [("2", None)])
    store = featstore.open(recover(new)[0])
    assert list(map(int, store)) == [0, 1, 3, *range(5, 12), 4]
    assert_same(store["4"], VECTORS[4])


@pytest.mark.parametrize("ids", [IDS, range(12)])
def test_rows_that_a_resumed_writer_wrote_again_are_listed_once(path, ids):
    write(path, VECTORS, ids, is_closed=False)
    flip(path, slot_at(path, 7))
    with warnings.catch_warnings(), featstore.Writer(path, "a") as writer:
        warnings.simplefilter("ignore")
        writer.write_many(ids[7:10], -VECTORS[7:10])
        writer.write(str(ids[11]), -VECTORS[11])
    store = featstore.open(recover(path)[0])
    assert list(store) == [str(ids[n]) for n in (*range(7), 10, 7, 8, 9, 11)]
    assert_same(store[str(ids[8])], -VECTORS[8])


@pytest.mark.parametrize("ids", [IDS, range(12)])
@pytest.mark.parametrize("first", [6, 7])
@pytest.mark.filterwarnings("ignore:.*was never closed")
def test_so_they_are_if_that_writer_is_killed_too(path, ids, first):
    write(path, VECTORS, ids, is_closed=False)
    flip(path, slot_at(path, 7))
    with warnings.catch_warnings(), featstore.Writer(path, "a") as writer:
        warnings.simplefilter("ignore")
        writer.write_many(ids[first:9], -VECTORS[first:9])
        writer.write(str(ids[10]), -VECTORS[10])
        end = path.stat().st_size
    os.truncate(path, end)
    store, order = featstore.open(path), [*range(first), 9, 11, *range(first, 9), 10]
    assert list(store) == [str(ids[n]) for n in order]
    for n in order:
        assert_same(store[str(ids[n])], VECTORS[n] * (-1 if first <= n <= 8 or n == 10 else 1))


@pytest.mark.filterwarnings("ignore:.*was never closed")
def test_a_row_takes_the_place_of_a_damaged_record(path):
    with featstore.Writer(path) as writer:
        writer.write("a", VECTORS[0])
        writer.write("3", VECTORS[0])
        end = path.stat().st_size
    os.truncate(path, end)
    flip(path, end - 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write(path, VECTORS, range(12), "a", is_closed=False)
    store = featstore.open(path)
    assert list(store) == ["a", *map(str, range(12))]
    assert_same(store["3"], VECTORS[3])


def test_rows_with_good_checksums_must_decode_and_be_text(path, rng):
    write(path, {"label": np.arange(12), "text": COLUMNS["text"], "z": ["long " * 99] * 12})
    forge(path, 1, TEXT, lambda size: b"\xff" * size)
    forge(path, 7, TEXT, lambda size: b"a" * (size - 1) + "é".encode()[:1])
    forge(path, 8, TEXT, lambda size: "é".encode()[1:] + b"a" * (size - 1))
    forge(path, 9, 2, bytes)
    assert verify(path) == (8, [("r1", "text"), ("r7", "text"), ("r8", "text"), ("r9", "z")])
    assert len(featstore.open(recover(path)[0])) == 8


def test_a_lost_descriptor_costs_its_pack_and_a_store_index_names_every_row(path):
    write(path)
    replace_index(Location(path.parent))
    flip(path, packs_of(path)[1].offset + 30)
    assert verify(path) == (6, [("r6", None)])
    assert "the 5 rows after it" in run_cli("verify", path).stdout
    assert verify(path.parent) == (6, [(id, None) for id in IDS[6:]])
    assert list(featstore.open(recover(path)[0])) == IDS[:6]


def test_a_cut_pack_is_a_torn_tail_unless_the_store_index_lists_it(path):
    keys = write(path, VECTORS)
    replace_index(Location(path.parent))
    first = packs_of(path)[0]
    os.truncate(path, slot_at(path, 9) + 1)
    assert verify(path) == (6, [])
    assert verify(path.parent) == (9, [(id, None) for id in IDS[9:]])
    new, _ = recover(path)
    assert list(featstore.open(new)) == IDS[:9]
    assert_same(featstore.Reader(new).read(keys[8]), VECTORS[8])
    new.unlink()
    os.truncate(path, first.payload - 1)
    assert verify(path.parent) == (0, [(id, None) for id in IDS])
    path.unlink()
    assert verify(path.parent) == (0, [(None, None), *((id, None) for id in IDS)])


def test_past_a_limit_findings_name_runs_of_rows(path, monkeypatch):
    monkeypatch.setattr(naming, "MAX_NAMED", 2)
    write(path, VECTORS)
    for row in range(12):
        flip(path, slot_at(path, row))
    assert verify(path) == (0, [(f"r{n}", None) for n in (0, 1, 2, 6)])
    assert "so are 5 later rows" in run_cli("verify", path).stdout


@pytest.mark.parametrize(
    "change", [{"frames": 7}, {"frames": 0}, {"id": "r0"}, {"checksum": 1}, {"key": "#17,99,0"}]
)
def test_an_index_entry_must_match_its_pack(path, change):
    write(path, VECTORS)
    listing = list_archive(open_source(Location(path)))
    first, second = listing.entries()
    entries, at = Entries.of([first, second._replace(**change)]), listing.link.offset
    path.write_bytes(path.read_bytes()[:at] + pack_index(at, Link(), entries))
    assert verify(path) == (12, [(change.get("id", "r6"), None)])
    assert list(featstore.open(recover(path)[0])) == IDS


@pytest.mark.parametrize(
    ("columns", "kinds"),
    [
        (COLUMNS | {"raw": [b"\xff"] * 12}, [int, bytes, str, np.ndarray]),
        ({"x": VECTORS}, [np.ndarray]),
    ],
)
def test_packs_of_samples_are_saved_without_their_names(path, columns, kinds):
    keys = write(path, columns, is_closed=False)
    start = packs_of(path)[0].offset
    path.write_bytes(path.read_bytes()[:16] + bytes(start - 16) + path.read_bytes()[start:])
    new, report = recover(path)
    assert "made-up" in report["lost"][-1]["cause"]
    sample = featstore.open(new)["r7"]
    assert [type(sample[f"field_{n}"]) for n in range(len(kinds))] == kinds
    assert_same(featstore.Reader(new).read(keys[7]["x"]), VECTORS[7])


def test_plain_rows_stay_plain_when_the_start_is_lost(path):
    write(path, VECTORS, is_closed=False)
    flip(path, 20)
    assert_same(featstore.open(recover(path)[0])["r7"], VECTORS[7])


def test_a_manifest_may_hold_the_keys_of_rows(path, tmp_path):
    keys, manifest = write(path, VECTORS), tmp_path / "cuts.jsonl"
    stored = {"storage_type": "featstore", "storage_path": str(path), "shape": [5]}
    cuts = (
        {"id": id, "type": "MonoCut", "custom": {"x": stored | {"storage_key": key}}}
        for id, key in zip(IDS, keys, strict=True)
    )
    manifest.write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
    assert verify(manifest) == (12, [])
    flip(path, slot_at(path, 7))
    assert verify(manifest) == (11, [("r7", None)])
