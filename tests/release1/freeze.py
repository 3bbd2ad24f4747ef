"""Made the files beside it, with release 1 installed. They are frozen: never run it again.

Paths are kept relative and the process number is 0, so the pickles work from any copy of the
folder that is the working directory, as if the process that made them had ended.
"""

import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np

import featstore
import featstore.lhotse
import featstore.torch

assert not hasattr(featstore.Report(), "left_out"), "this is not release 1"

for archive, numbers in (("a", range(4)), ("b", range(4, 6))):
    with featstore.Writer(f"store/{archive}") as writer:
        for n in numbers:
            values = np.arange((n + 3) * 2, dtype=np.float32).reshape(-1, 2) / 4 + n
            codec = "lossless" if n % 2 else "lilcom"
            writer.write(f"u{n}", values, codec=codec, attrs={"n": n})

with mock.patch("os.getcwd", lambda: "."):
    handles = featstore.HandleCache(max_open=3, reopen_every=7)
    store = featstore.open("store")
    view = featstore.open("store", handles=handles).select(["u5", "u0", "u2"])
    sampler = featstore.BatchSampler(store.lengths, batch_size=2, seed=3)
    sampler.set_epoch(2, start_batch=1)
    failure = featstore.Failure("u9", "it is missing.")
    objects = {
        "store": store,
        "view": view,
        "archives": featstore.open(["store/b.lca"]),
        "ids": store.ids,
        "view_ids": view.ids,
        "items": view.items(),
        "reader": featstore.Reader("store/a.lca"),
        "own_reader": featstore.Reader("store/a.lca", handles=handles),
        "remote_reader": featstore.Reader("memory://release1/a.lca"),
        "handles": handles,
        "sampler": sampler,
        "batch": next(iter(store.batches([[4, 1]], crop=3, seed=5))),
        "info": store.info("u2"),
        "failure": failure,
        "report": featstore.Report(5, 2, [failure], 8, warnings={"PrecisionWarning": "coarse"}),
        "conversion_report": featstore.ConversionReport(
            5, source_bytes=99, left_out=[failure], manifests=["cuts.jsonl"]
        ),
        "errors": {
            name: getattr(featstore, name)(f"a {name}")
            for name in featstore.__all__
            if name.endswith(("Error", "Warning"))
        },
        "dataset": featstore.torch.Dataset(view),
        "loader": featstore.torch.loader(store, sampler, crop=3, pad_value=-1.0),
        "lhotse_reader": featstore.lhotse.FeatstoreReader("store/a.lca"),
        "strategy": featstore.lhotse.BatchedFeatures(threads=2, handles=handles),
    }
    try:
        featstore.Reader("store/none.lca").read("96,9")
    except featstore.MissingFileError as error:
        objects["raised"] = error

    def crops(batches):
        return [(batch.ids, batch.starts.tolist()) for batch in batches]

    featstore.lhotse.use_featstore_readers(handles=handles)
    with mock.patch("os.getpid", lambda: 0):
        frozen = {name: pickle.dumps(value) for name, value in objects.items()}
    frozen["expected"] = pickle.dumps(
        {
            "sampler": list(pickle.loads(frozen["sampler"])),
            "sampler_state": sampler.state_dict(),
            "loader": crops(pickle.loads(frozen["loader"])),
        }
    )

os.mkdir("pickles")
for name, data in frozen.items():
    Path("pickles", f"{name}.pickle").write_bytes(data)
