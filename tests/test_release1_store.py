"""Release 1 wrote release1/store, which is frozen. Its odd-numbered arrays are lossless."""

import shutil
from pathlib import Path

import numpy as np

import featstore
from samples import assert_same, padded

ARRAYS = {f"u{n}": np.arange((n + 3) * 2, dtype="f4").reshape(-1, 2) / 4 + n for n in range(6)}


def test_a_store_of_release_1_opens_whole(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("release1") / "store", tmp_path / "store")
    store = featstore.open(path)
    assert list(store) == list(ARRAYS)
    assert [store.info(id).attrs for id in store] == [{"n": n} for n in range(6)]
    assert_same(store.read_batch(list(ARRAYS))[0], padded(list(ARRAYS.values())))
    assert_same(featstore.Reader(path / "a.lca").read(store.info("u2").key, 1), ARRAYS["u2"][1:])
