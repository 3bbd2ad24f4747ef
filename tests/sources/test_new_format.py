"""Follows "Adding a source" in docs/architecture.md, for a made-up format."""

import json
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore.sources.dense import Dense, scan_named_arrays
from featstore.sources.files import read_exactly
from featstore.sources.formats import FORMATS, Format
from samples import assert_same, run_cli

ARRAYS = {"a": np.arange(60, dtype="f4").reshape(20, 3), "b": np.ones((2, 3), "f4")}

# Step 1: the format's file. After "TOY1" and a count, each matrix has a header and its values.
HEADER = struct.Struct("<8sII")


def scan_toy(file, context):
    return scan_named_arrays(file, context, read_toy(file.location))


def read_toy(location):
    read, offset = partial(read_exactly, str(location), location), 5
    for _ in range(read(4, 1)[0]):
        name, rows, columns = HEADER.unpack(read(offset, HEADER.size))
        name, shape, dtype = name.decode().strip(), (rows, columns), np.dtype("<f4")
        yield (
            name,
            Dense(f"{location}: matrix {name!r}", shape, dtype, location, offset + HEADER.size),
        )
        offset += HEADER.size + rows * columns * dtype.itemsize


# Step 2: its row in the table.
TOY = Format("toy", (".toy",), b"TOY1", scan_toy)


@pytest.fixture(autouse=True)
def _with_a_toy_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = [HEADER.pack(n.ljust(8).encode(), *a.shape) + a.tobytes() for n, a in ARRAYS.items()]
    Path("in").mkdir()
    Path("in/x.toy").write_bytes(b"TOY1\2" + b"".join(parts))
    FORMATS.insert(0, TOY)
    yield
    FORMATS.remove(TOY)


def output_of(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_it_converts_in_a_worker_and_a_rerun_skips_it():
    assert featstore.convert("in/x.toy", "store").written == 2
    store = featstore.open("store")
    for id, array in ARRAYS.items():
        assert_same(store[id], array)
    again = featstore.convert("in/x.toy", "store")
    assert (again.written, again.skipped) == (0, 2)


def test_the_layout_options_apply_to_it():
    featstore.convert("in", "store", 0, datasets=["a"], rows=True)
    assert_same(featstore.open("store")["x/a/7"], ARRAYS["a"][7])


def test_ls_and_stats_read_it():
    assert [line.split()[0] for line in output_of("ls", "in/x.toy").splitlines()][-2:] == ["a", "b"]
    mean = json.loads(output_of("stats", "in/x.toy", "--json"))["mean"]
    np.testing.assert_allclose(mean, np.concatenate(list(ARRAYS.values())).mean(axis=0), rtol=1e-6)


def test_a_damaged_file_with_its_suffix_fails_and_a_truncated_one_keeps_what_is_whole():
    Path("in/y.toy").write_bytes(bytes(99))
    Path("in/x.toy").write_bytes(Path("in/x.toy").read_bytes()[:-30])
    report = featstore.convert("in", "store", 0)
    assert [failure.id for failure in report.failed] == ["in/x.toy", "in/y.toy"]
    assert list(featstore.open("store")) == ["x/a"]
