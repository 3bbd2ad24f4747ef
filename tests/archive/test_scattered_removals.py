"""Removing rows all over a pack costs in proportion to the rows, also for later commands."""

import numpy as np

import featstore
from featstore.storage.source import LocalSource


def test_the_bytes_read_grow_no_faster_than_the_rows_removed(tmp_path, monkeypatch):
    sizes, read = [], LocalSource.read

    def counting_read(source, offset, size):
        sizes.append(len(data := read(source, offset, size)))
        return data

    monkeypatch.setattr(LocalSource, "read", counting_read)

    def bytes_read(count):
        store, ids = tmp_path / str(count), [f"doc-{n}" for n in range(count)]
        values = np.random.default_rng(0).integers(256, size=(count, 16), dtype="u1")
        with featstore.Writer(store / "a", codec="lossless") as writer:
            writer.write_many(ids, values)
        featstore.index(store)
        sizes.clear()
        assert featstore.remove(store, ids[::5]).removed == count // 5
        assert featstore.remove(store, [ids[1]]).removed == 1
        total, rest = sum(sizes), featstore.open(store)
        kept = [n for n in range(2, count) if n % 5]
        assert list(rest.ids) == [ids[n] for n in kept]
        np.testing.assert_array_equal(np.stack(list(rest.values())), values[kept])
        return total

    assert bytes_read(3000) < 10 * bytes_read(300)
