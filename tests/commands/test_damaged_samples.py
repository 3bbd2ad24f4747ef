"""`verify` and `recover` on samples."""

import json
import os

import numpy as np
import pytest

import featstore
from featstore.archive.appender import Appender
from featstore.archive.listing import list_archive
from featstore.codecs.arrays import Choice
from featstore.codecs.blocks import EncodedItem
from featstore.encoding.encoder import encode_string
from featstore.format.archive_index import Entries, Link, pack_index
from featstore.format.fields import FieldKind, make_fields
from featstore.format.sample import number_content, parse_sample_key
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.store.index.building import replace_index
from samples import assert_same, fbank, flip, on_grid, run_cli, write_archive
from trials.sample_faults import owners_of_bytes


def sample(n):
    return {
        "mel": on_grid(fbank(4 + n, 2, n)),
        "text": "naïve " * (1 + 200 * (n == 1)),
        "codes": np.arange(n + 1),
        "label": n,
    }


def write(path, count=3, prefix="s", make=sample):
    with featstore.Writer(path) as writer:
        return {f"{prefix}{n}": writer.write(f"{prefix}{n}", make(n)) for n in range(count)}


def listing(path):
    return list_archive(open_source(Location(path)))


def places(path):
    return {entry.id: parse_sample_key(entry.key) for entry in listing(path).entries()}


def verify(*paths):
    result = run_cli("verify", *paths, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["damaged"])
    return report


def named(findings):
    return [(finding["id"], finding["field"]) for finding in findings]


def recover(path, new):
    report = json.loads(run_cli("recover", path, "-o", new, "--json").stdout)
    again = verify(new)
    assert (again["intact"], again["damaged"], again["torn"]) == (report["saved"], [], [])
    return report


def zero(path, start, stop):
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(stop - start) + data[stop:])


def assert_sample(got, expected):
    assert list(got) == list(expected)
    for name, value in expected.items():
        assert_same(got[name], value)


@pytest.mark.usefixtures("no_wait_for_file_times")
def test_verify_names_the_sample_and_field_of_any_flipped_byte_without_an_index(path):
    write(path, 1)
    owners, last = owners_of_bytes(path), places(path)["s0"].slots[-1].end
    os.truncate(path, last)
    for at, (id, field) in enumerate(owners[: path.stat().st_size]):
        flip(path, at, 0x10)
        found = named(verify(path)["damaged"])
        # With no index, an id is lost with its own bytes, or those of its size.
        is_in_id = id and at - owners.index((id, None)) in range(20, 24)
        assert found == [(None if is_in_id else id, field)], at
        flip(path, at, 0x10)
    assert verify(path)["intact"] == 1


def test_verify_names_every_field_in_a_hole_also_by_url(path, server):
    write(path, 4)
    at = places(path)
    zero(path, at["s0"].slots[2].offset + 3, at["s2"].slots[0].offset + 2)
    expected = [("s0", "codes"), ("s0", "mel"), ("s1", None), ("s2", None), ("s2", "label")]
    for source in (path, f"{server.url}/a.lca"):
        assert named(verify(source)["damaged"]) == expected
    text = run_cli("verify", path).stdout
    assert f"sample 's0', field 'mel', at byte {at['s0'].slots[3].offset:,}: " in text
    assert "1 samples intact" in text


def test_verify_by_url_costs_no_request_for_each_sample(path, server):
    write(path, 200)
    assert verify(f"{server.url}/a.lca")["intact"] == 200
    assert len(server.requests) < 10


@pytest.mark.parametrize(
    ("kind", "value", "problem"),
    [
        ("text", b"\xff", "is not valid UTF-8"),
        ("text", b"a" * 2**22 + b"\xc3", "is not valid UTF-8"),
        ("text", np.array(3), "is not text"),
        ("text", np.arange(3), "is not text"),
        ("bytes", np.array(3), "is not bytes"),
        ("number", b"3", "is not a number"),
        ("number", np.arange(3), "is not a number"),
        ("array", np.array(3), "is not an array"),
        ("text", b"a" * (2**22 - 1) + "é".encode(), None),
        ("bytes", b"\xff" * 999, None),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_verify_finds_a_value_that_does_not_fit_its_field(path, kind, value, problem):
    if isinstance(value, bytes):
        slot = encode_string(np.frombuffer(value, np.uint8))
    else:
        slot = Choice().encode(value, 0) if value.ndim else number_content(value)
    appender = Appender(Location(path), "x")
    appender.append([EncodedItem("s", b"", [slot], make_fields({"x": FieldKind(kind)}))])
    appender.close()
    found = verify(path)["damaged"]
    assert named(found) == [("s", "x")] * bool(problem)
    assert all(problem in finding["cause"] for finding in found)


@pytest.mark.parametrize("make", [sample, lambda n: np.arange(n + 1)], ids=["samples", "arrays"])
@pytest.mark.parametrize("change", [{"frames": 99}, {"checksum": 1}, {"id": "other"}, {"key": "9"}])
def test_verify_compares_index_entries_with_blocks_and_recover_mends_them(path, make, change):
    write(path, make=make)
    old, data = listing(path), path.read_bytes()
    entries = list(old.entries())
    entries[1] = entries[1]._replace(**change)
    at = old.link.offset
    path.write_bytes(data[:at] + pack_index(at, Link(), Entries.of(entries), old.fields))
    (finding,) = verify(path)["damaged"]
    assert finding["id"] == entries[1].id and "does not match" in finding["cause"]
    assert recover(path, path.with_name("new.lca"))["lost"] == []
    assert path.with_name("new.lca").read_bytes() == data


def test_verify_finds_an_index_that_names_other_fields(path):
    write(path)
    old = listing(path)
    at, fields = old.link.offset, make_fields({"other": FieldKind.TEXT})
    index = pack_index(at, Link(), Entries.of(list(old.entries())), fields)
    path.write_bytes(path.read_bytes()[:at] + index)
    (finding,) = verify(path)["damaged"]
    assert "has the field 'other', which the archive lacks" in finding["cause"]


def test_verify_names_each_archive_whose_fields_differ(tmp_path):
    write(tmp_path / "a", prefix="a", make=lambda n: sample(n) | {"label": "cat"})
    write(tmp_path / "b", prefix="b")
    write(tmp_path / "c", prefix="c", make=lambda n: dict(reversed(sample(n).items())))
    write_archive(tmp_path / "d", {"d": [1]})
    write(tmp_path / "empty", 0)
    first, second = verify(tmp_path)["damaged"]
    assert first["path"].endswith("a.lca") and "text in the field 'label'" in first["cause"]
    assert second["path"].endswith("d.lca") and "has no fields" in second["cause"]
    assert "1 arrays and 9 samples intact" in run_cli("verify", tmp_path).stdout


def test_a_stores_index_shows_which_samples_were_cut_off_also_by_url(tmp_path, server):
    for name in "abc":
        write(tmp_path / name, prefix=name)
    replace_index(Location(tmp_path))
    assert verify(tmp_path) == {"files": 3, "intact": 9, "damaged": [], "torn": [], "notes": []}
    os.truncate(tmp_path / "a.lca", places(tmp_path / "a.lca")["a1"].slots[-1].end - 1)
    os.unlink(tmp_path / "c.lca")
    for source in (tmp_path, server.url + "/"):
        assert [f["id"] for f in verify(source)["damaged"]] == ["a1", "a2", None, "c0", "c1", "c2"]


def test_a_torn_sample_is_not_damage_and_is_not_saved(path, tmp_path):
    write(path)
    os.truncate(path, places(path)["s2"].slots[-1].end - 1)
    report = verify(path)
    assert (report["intact"], report["damaged"], named(report["torn"])) == (2, [], [("s2", None)])
    assert recover(path, tmp_path / "new.lca")["saved"] == 2


def test_a_manifest_of_array_fields_verifies(path, tmp_path):
    key = write(path)["s2"]["mel"]
    features = {"storage_type": "featstore", "storage_path": str(path), "storage_key": key}
    features |= {"type": "fbank", "num_frames": 6, "num_features": 2, "frame_shift": 0.01}
    features |= {"sampling_rate": 16000, "start": 0, "duration": 0.06, "recording_id": "s2"}
    manifest = tmp_path / "features.jsonl"
    manifest.write_text(json.dumps(features) + "\n")
    assert verify(manifest) == {"files": 1, "intact": 1, "damaged": [], "torn": [], "notes": []}
    flip(path, places(path)["s2"].slots[-1].end - 1)
    assert [finding["id"] for finding in verify(manifest)["damaged"]] == ["s2"]


def test_recover_of_intact_samples_is_a_copy_also_by_url(path, tmp_path, server):
    write(path)
    assert (
        "Saved 3 samples"
        in run_cli("recover", f"{server.url}/a.lca", "-o", tmp_path / "new").stdout
    )
    assert (tmp_path / "new.lca").read_bytes() == path.read_bytes()


def test_recover_keeps_whole_samples_under_their_keys_when_the_start_is_lost(path, tmp_path):
    keys, new = write(path, 4), tmp_path / "new.lca"
    at = places(path)
    zero(path, 0, at["s0"].offset + 30)
    flip(path, at["s2"].slots[0].offset)
    report = recover(path, new)
    assert named(report["lost"]) == [(None, None), ("s0", None), ("s2", "label")]
    for n in (1, 3):
        assert_sample(featstore.open(new)[f"s{n}"], sample(n))
        assert_same(featstore.Reader(new).read(keys[f"s{n}"]["mel"]), sample(n)["mel"])
    with pytest.raises(featstore.CorruptError):
        featstore.Reader(new).read(keys["s2"]["mel"])

    os.truncate(new, listing(new).link.offset)  # The names are at its start again.
    with featstore.Writer(new, "a") as writer:
        writer.write("s2", sample(2))
    assert list(featstore.open(new)) == ["s1", "s3", "s2"]


@pytest.mark.parametrize(
    "names", [("a", "b", "c", "d", "e", "f"), ["abcdef"[n] * 40 for n in range(6)]]
)
def test_recover_makes_up_names_when_every_copy_is_lost(path, tmp_path, names):
    def make(n):
        values = (
            b"\xff" * n,
            1.5 * n,
            "é" * 600,
            "x" * 400 * n,
            np.ones(n + 2, np.uint8),
            fbank(7, 2),
        )
        return dict(zip(names, values, strict=True))

    keys, new, at = write(path, make=make), tmp_path / "new.lca", places(path)
    os.truncate(path, at["s2"].slots[-1].end)
    zero(path, 0, at["s0"].offset)
    with pytest.raises(featstore.CorruptError, match="recover"):
        featstore.open(path)
    assert "names are lost" in verify(path)["damaged"][-1]["cause"]
    said = recover(path, new)["lost"][-1]["cause"]
    assert (
        "made-up ones: field_0 (bytes), field_1 (number), field_2 (text), field_3 (text), " in said
    )
    store = featstore.open(new)
    assert store.lengths.tolist() == [2, 3, 4]
    for n in range(3):
        assert_sample(store[f"s{n}"], {f"field_{i}": v for i, v in enumerate(make(n).values())})
        assert_same(featstore.Reader(new).read(keys[f"s{n}"][names[5]]), fbank(7, 2))


def test_the_place_of_a_lost_only_sample_is_not_used_again(path, tmp_path):
    key, new = write(path, 1)["s0"]["mel"], tmp_path / "new.lca"
    flip(path, places(path)["s0"].slots[0].offset)
    assert recover(path, new)["saved"] == 0
    with featstore.Writer(new, "a") as writer:
        writer.write("s1", sample(0))
    with pytest.raises(featstore.CorruptError):
        featstore.Reader(new).read(key)
