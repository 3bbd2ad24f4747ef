"""Text is UTF-8. A file in another encoding is named, and none of it is misread."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import featstore
from samples import run_cli

TEXTS = {
    "feats.scp": ("convert", "café a.npy\n"),
    "list": ("convert", "café a.npy\n"),
    "cuts.jsonl": ("convert", '{"id": "café"}\n'),
    "cuts.yaml": ("convert", "- id: café\n"),
    "wav.scp": ("extract", "café a.wav\n"),
    "data/wav.scp": ("extract", "café a.wav\n"),
}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_list_in_another_encoding_is_named(name, encoding):
    command, text = TEXTS[name]
    np.save("a.npy", np.arange(3))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    result = run_cli(command, name.partition("/")[0], "-o", "store")
    assert result.exit_code != 0
    assert f"{name}: " in result.stderr and " as UTF-8." in result.stderr
    assert not list(Path("store").glob("*.lca"))


def test_a_text_ark_in_utf_16_fails_also_in_a_folder():
    Path("in").mkdir()
    Path("in/a.ark").write_bytes("a [ 1 2 ]\n".encode("utf-16"))
    (failure,) = featstore.convert("in", "store", 0).failed
    assert "a.ark" in failure.cause and "save it as UTF-8" in failure.cause


def test_a_key_that_is_not_utf_8_costs_only_its_array():
    Path("a.ark").write_bytes("café [ 1 2 ]\nb [ 3 4 ]\n".encode("cp1252"))
    (failure,) = featstore.convert("a.ark", "store", 0).failed
    assert "not valid Unicode" in failure.cause
    assert featstore.open("store")["b"].tolist() == [3, 4]


def test_an_hdf5_attribute_keeps_bytes_that_are_not_utf_8():
    with h5py.File("in.h5", "w") as file:
        file["a"] = [1]
        file["a"].attrs["name"] = np.bytes_(b"caf\xe9")
    featstore.convert("in.h5", "store", 0)
    kept = featstore.open("store").info("a").attrs["name"]
    assert kept.encode(errors="surrogateescape") == b"caf\xe9"
