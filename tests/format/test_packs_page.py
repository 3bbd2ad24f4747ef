"""spec/packs.md, and the reader that was written from it, describe what we write."""

import re
import runpy
import struct
from pathlib import Path
from types import SimpleNamespace

import featstore
from featstore.format.blocks import crc32c
from samples import flip, run_cli
from trials.row_faults import packs_of

SPEC = Path(__file__).parents[2] / "spec"
spec = SimpleNamespace(**runpy.run_path(SPEC / "reader.py"))


def test_the_example_is_what_we_read_and_write(path, tmp_path):
    (text,) = re.findall(r"```hex\n(.*?)```", (SPEC / "packs.md").read_text(), re.DOTALL)
    path.write_bytes(data := bytes.fromhex(re.sub("#.*", "", text)))
    assert dict(featstore.open(path)) == {"7": {"t": "hi"}, "8": {"t": "yes"}}
    assert featstore.Reader(path).read("275,02,1").tobytes() == b"yes"
    assert spec.read_key(data, "275,02,1")["values"] == b"yes".hex()
    with featstore.Writer(tmp_path / "b") as writer:
        writer.write_many(range(7, 9), {"t": ["hi", "yes"]})
    assert Path(writer.path).read_bytes()[:288] == data[:288]  # up to the last index

    # The seal, by the page's own recipe.
    head, ids = data[195:240], data[182:191]
    assert struct.pack("<Q", crc32c(b'{"t":"text"}' + b"hiyes" + head + ids)) == data[249:257]


def test_the_plain_reader_lists_finds_and_reads_every_kind_of_id(tmp_path):
    root, expected = tmp_path / "store", {}
    groups = range(50, 55), [f"r{n:02}" for n in range(40)], ["é", "long id", "9"]
    for name, ids in zip("aab", groups, strict=True):
        with featstore.Writer(root / name, "a") as writer:
            expected[id := f"sample {len(expected)}"] = {"t": "", "b": b"\xff"}, {}
            writer.write(id, expected[id][0])
            texts, attrs = [f"{id} " * 20 * len(ids) for id in ids], [{"n": id} for id in ids]
            writer.write_many(ids, {"t": texts, "b": [b"\xff"] * len(ids)}, attrs=attrs)
        for id, text, own in zip(ids, texts, attrs, strict=True):
            expected[str(id)] = {"t": text, "b": b"\xff"}, own
    for pack in packs_of(root / "a.lca"):
        flip(root / "a.lca", pack.payload + int(pack.head.bounds()[2]))
    del expected["51"], expected["r01"]
    run_cli("recover", root / "a.lca", "-o", tmp_path / "new.lca")
    (tmp_path / "new.lca").replace(root / "a.lca")
    run_cli("index", root)

    listing = spec.list_store(root)
    assert [entry.id for _, entry in listing] == list(expected) == list(featstore.open(root))
    assert [spec.look_up(root, id) for id in expected] == listing
    assert [spec.look_up(root, id) for id in ("51", "r01", "050")] == [None] * 3
    for member, entry in listing[:9] + listing[-4:]:
        data, (values, attrs) = (root / member).read_bytes(), expected[entry.id]
        fields = {"t": {"text": values["t"]}, "b": {"bytes": "ff"}}
        found = spec.read_sample(data, entry, spec.fields_of(data))
        assert found == {"id": entry.id, "attrs": attrs, "fields": fields}

    # The checksum of the ids, by the page's own recipe.
    hashes = [
        spec.hash_id(id)
        if "sample" in id
        else int(id)
        if id[0] == "5"
        else spec.hash_row_id(id.encode())
        for id in expected
    ]
    checksum = struct.pack("<I", crc32c(struct.pack(f"<{len(hashes)}Q", *hashes)))
    assert (root / "featstore.index").read_bytes()[-8:-4] == checksum
