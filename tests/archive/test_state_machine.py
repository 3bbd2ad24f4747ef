"""Random sequences of write, close, crash, reopen, evict and slice, checked against a dict."""

import os

import numpy as np
import pytest

import featstore
from samples import assert_same, on_grid, padded


class Machine:
    def __init__(self, folder, seed):
        self.rng, self.folder = np.random.default_rng(seed), folder
        self.handles = featstore.HandleCache(max_open=2, reopen_every=3)
        self.paths = [folder / f"{name}.lca" for name in "abc"]
        self.writers, self.model, self.made = {}, {}, 0  # the model maps ids to (path, key, array)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def new_array(self):
        self.made += 1
        values = self.rng.normal(size=(self.rng.integers(50), 3)) * 9
        return f"id{self.made}", self.pick([on_grid(values), values.astype(np.int16)])

    def write(self):
        path = self.pick(self.paths)
        if path not in self.writers:
            self.writers[path] = featstore.Writer(path, "a", chunk_frames=self.pick([7, 500]))
            for id in map("id{}".format, range(self.made + 1)):
                assert (id in self.writers[path]) == (self.model.get(id, [None])[0] == path)
        id, array = self.new_array()
        self.model[id] = path, self.writers[path].write(id, array), array

    def close(self):
        if self.writers:
            self.writers.pop(self.pick(list(self.writers))).close()

    def crash(self):
        """The writer dies partway through a record or its index."""
        if self.writers:
            path = self.pick(list(self.writers))
            writer, before = self.writers.pop(path), path.stat().st_size
            if self.rng.random() < 0.5:
                writer.write(*self.new_array())
            else:
                writer.close()
            writer._archive.abandon()
            os.truncate(path, self.rng.integers(before, max(path.stat().st_size, before + 1)))

    def replace(self):
        path = self.pick(self.paths)
        if path not in self.writers:
            self.writers[path] = featstore.Writer(path, "w")
            self.model = {id: entry for id, entry in self.model.items() if entry[0] != path}

    def evict(self):
        self.pick([self.handles.close, self.handles.end_batch])()

    def slice(self):
        if self.model:
            chosen = [self.pick(list(self.model.values())) for _ in range(4)]
            starts, stops = self.rng.integers(-60, 60, (2, 4))
            items = [entry[:2] for entry in chosen]
            batch, _ = featstore.read_batch(items, starts, stops, handles=self.handles)
            slices = map(slice, starts, stops)
            expected = padded([e[2][at] for e, at in zip(chosen, slices, strict=True)])
            # An array with no values has no say in the dtype.
            dtypes = [entry[2].dtype for entry in chosen if entry[2].size] or [expected.dtype]
            assert_same(batch, expected.astype(np.result_type(*dtypes)))

    def open_by_id(self):
        if self.model:
            store = featstore.open(self.folder, handles=self.handles)
            assert list(store) == sorted(self.model, key=lambda id: self.model[id][0])
            id = self.pick(list(self.model))
            assert_same(store[id], self.model[id][2])


@pytest.mark.filterwarnings("ignore:.*was never closed")
@pytest.mark.parametrize("seed", range(12))
def test_random_sequences_agree_with_a_dict(tmp_path, seed):
    machine = Machine(tmp_path, seed)
    steps = (
        ["write"] * 8 + ["slice"] * 4 + ["close", "crash", "evict", "open_by_id"] * 2 + ["replace"]
    )
    for _ in range(250):
        getattr(machine, machine.pick(steps))()
    machine.open_by_id()
    machine.handles.close()
    assert machine.made > 50
