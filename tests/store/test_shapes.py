import numpy as np

import featstore
from featstore import BatchSampler, Writer
from samples import damage


def test_shapes_cover_records_rows_and_views_and_need_no_values(path, rng):
    with Writer(path) as writer:
        writer.write("wide", rng.normal(size=(4, 8, 16)))
        writer.write_many(range(3), rng.normal(size=(3, 4, 12, 12)))
        writer.write("tall", rng.normal(size=(4, 16, 8)), time_axis=1)
        writer.write("flat", np.arange(5))
    damage(featstore.open(path), "wide")
    store = featstore.open(path)
    assert store.shapes.tolist() == [[4, 8, 16], *[[4, 12, 12]] * 3, [4, 16, 8], [5, -1, -1]]
    assert store.select(["tall", "1"]).shapes.tolist() == [[4, 16, 8], [4, 12, 12]]
    assert store.select([]).shapes.shape == (0, 0) and not store.shapes.flags.writeable


def test_shapes_of_samples_make_aspect_buckets(path, rng):
    sizes = [(4, 8, 16), (4, 16, 8), (4, 12, 12)] * 7
    with Writer(path) as writer:
        for number, size in enumerate(sizes):
            writer.write(str(number), {"n": number, "latent": rng.normal(size=size), "x": [1, 2]})
    store = featstore.open(path)
    assert store.field("x").shapes.tolist() == [[2]] * 21
    assert store.field("n").shapes.shape == (21, 0)
    batches = list(store.batches(BatchSampler(store.lengths, batch_size=4, groups=store.shapes)))
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(21))
    assert all(batch["latent"].shape[1:] == sizes[n] for batch in batches for n in batch["n"])
