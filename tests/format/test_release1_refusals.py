"""Release 1 asks for an upgrade on each new kind of record, and never misreads one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore.format import chunk_table
from samples import end_of, fbank

RELEASE_1 = "3a4e4b2"
READ_EACH = """
import json, sys
import featstore

assert featstore.__file__.startswith(sys.argv[1])

def outcome(read):
    try:
        return f"read {read().shape}"
    except featstore.FeatstoreError as error:
        return f"{type(error).__name__}, upgrade: {'upgrade featstore' in str(error)}"

print(json.dumps({
    name: [
        outcome(lambda: featstore.Reader(name + ".lca").read(key)),
        outcome(lambda: featstore.Reader(name + ".lca").read(key, 1, 2)),
        outcome(lambda: featstore.open(name + ".lca")["a"]),
        outcome(lambda: featstore.open(name + ".lca").read_batch(["a"])[0][0]),
        outcome(lambda: featstore.open(name + "-unclosed.lca")["a"]),
    ]
    for name, key in json.load(sys.stdin).items()
}))
"""


@pytest.fixture
def release_1(tmp_path):
    """Without its kernel, which leaves whatever it does not know to Python."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE_1, "featstore"]
    if not shutil.which("git") or (made := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("the history does not have release 1")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=made.stdout, check=True)
    return tmp_path


def test_release_1_refuses_by_key_by_id_and_in_a_scan(release_1, monkeypatch, rng):
    values, keys = fbank(600, 16), {}
    kinds = {
        "lilcom": (values, {}),
        "zstd": (np.tile(rng.integers(2**30, size=(3, 16)), (200, 1)), {}),
        "grid": (values, {"codec": "grid"}),
        "grid-as-lilcom": (np.cumsum(np.ones((600, 1)), 0), {"codec": "grid"}),
        "grid-rank-32": (values.reshape(600, *[1] * 30, 16), {"codec": "grid"}),
        "relative": (values, {"relative_error": 0.01}),
        "exact": (values, {"codec": "lossless"}),
        "tokens": (rng.integers(3000, size=600), {}),
        "bfloat16": (values.astype(ml_dtypes.bfloat16), {}),
        "bfloat16-as-zstd": (np.tile(values[:3], (200, 1)).astype(ml_dtypes.bfloat16), {}),
        "float8": (values.astype(ml_dtypes.float8_e4m3fn), {}),
    }
    for name in ("grid", "relative", "exact"):
        array, options = kinds[name]
        kinds[f"{name}-table"] = array.T, options | {"chunk_frames": 50, "time_axis": 1}
        kinds[f"{name}-parts"] = array, options | {"chunk_frames": 50}
    for name, (array, options) in kinds.items():
        monkeypatch.setattr(chunk_table, "_PART_BYTES", 2000 if "parts" in name else 2**30)
        with featstore.Writer(release_1 / name) as writer:
            keys[name] = writer.write("a", array, **options)
        records = Path(writer.path).read_bytes()[: end_of(keys[name])]
        (release_1 / f"{name}-unclosed.lca").write_bytes(records)

    result = subprocess.run(
        [sys.executable, "-c", READ_EACH, release_1],
        input=json.dumps(keys),
        cwd=release_1,
        env={"FEATSTORE_KERNEL": "off", "XDG_CACHE_HOME": str(release_1)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected = dict.fromkeys(kinds, ["VersionError, upgrade: True"] * 5)
    expected["lilcom"] = expected["zstd"] = [f"read ({n}, 16)" for n in (600, 1, 600, 600, 600)]
    assert json.loads(result.stdout) == expected
