"""Guessing at a file's kind never causes a request."""

import json
from pathlib import Path

import numpy as np
import pytest

import featstore
from samples import assert_same

VALUES = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", VALUES)


def write_pointer(path, server):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"version {server.url}/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n")


@pytest.mark.parametrize("name", ["a.npy", "a.scp", "a.jsonl.gz", "a.ark", "a.lca", "a.pt", "a"])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_git_lfs_pointer_is_a_failed_item(server, name, is_named):
    write_pointer(f"in/{name}", server)
    report = featstore.convert([f"in/{name}" if is_named else "in", "x.npy"], "store", 0)
    (failure,) = report.failed
    assert "Git LFS" in failure.cause and report.written == 1 and not server.requests


def test_a_listed_pointer_is_named_too(server):
    write_pointer("in/a", server)
    Path("a.scp").write_text("u in/a\nv in/a:8\n")
    failed = featstore.convert("a.scp", "store", 0).failed
    assert ["Git LFS" in failure.cause for failure in failed] == [True, True]
    assert not server.requests


@pytest.mark.parametrize(
    "text",
    [
        "See URL\nfor the features of this corpus.\n",
        "Source: URL\n",
        "Download URL and unpack it\n",
        "# URL\n",
        "url = URL\n",
        "u URL\n" * 999 + "That is all\n",
        '{"storage_type": "numpy_files", "storage_path": "", "storage_key": "URL"}\nwords\n',
    ],
    ids=range(7),
)
def test_text_that_is_not_clearly_a_list_names_no_url(server, text):
    Path("notes.txt").write_text(text.replace("URL", f"{server.url}/x.npy"))
    (failure,) = featstore.convert("notes.txt", "store", 0).failed
    assert "none was fetched" in failure.cause and not server.requests


@pytest.mark.parametrize(
    ("name", "rest", "failures"),
    [("list.txt", "v x.npy\nw ./x.npy", 0), ("list.scp", "That is all", 1)],
)
def test_a_list_by_its_name_or_by_all_its_lines_may_name_urls(server, name, rest, failures):
    Path(name).write_text(f"u {server.url}/x.npy\n{rest}\n")
    assert len(featstore.convert(name, "store", 0).failed) == failures
    assert_same(featstore.open("store")["u"], VALUES)


def test_a_manifest_by_all_its_lines_may_name_urls(server):
    entry = {"storage_type": "numpy_files", "storage_path": server.url, "storage_key": "x.npy"}
    Path("cuts").write_text(json.dumps({"id": "u", **entry}))
    assert not featstore.convert("cuts", "store", 0).failed
    assert_same(featstore.open("store")["u"], VALUES)
