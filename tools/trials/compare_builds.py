"""Usage: compare_builds.py PYTHON...

Holds the featstore of each Python to that of the first: the same instruction set, bytes and
values, and at least half its decoding speed.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import featstore
from featstore.native import kernel

CODINGS = {
    "lilcom": {"codec": "lilcom", "tick_power": -5},
    "grid": {"codec": "grid", "tick_power": -5},
    "relative": {"relative_error": 0.01},
    "lossless": {"codec": "lossless"},
}


def measure() -> dict:
    rng, digest, speeds = np.random.default_rng(0), hashlib.sha256(), {}
    arrays = (rng.normal(size=(32, 1000, 80)).cumsum(1) / 4 - 9).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for name, options in CODINGS.items():
            path, seconds = Path(folder, f"{name}.lca"), []
            with featstore.Writer(path, **options) as writer:
                keys = [writer.write(str(number), array) for number, array in enumerate(arrays)]
            for _ in range(200):
                start = time.process_time()
                batch, _ = featstore.Reader(path).read_batch(keys)
                seconds.append(time.process_time() - start)
            digest.update(path.read_bytes() + batch.tobytes())
            speeds[name] = round(arrays.size / min(seconds) / 1e6)
    return {"kernel": kernel.describe(), "digest": digest.hexdigest()[:16], "M values/s": speeds}


def compare(pythons: list[str]) -> None:
    results = [json.loads(subprocess.check_output([python, __file__])) for python in pythons]
    first = results[0]
    for python, result in zip(pythons, results, strict=True):
        print(python, result)
        assert (result["kernel"], result["digest"]) == (first["kernel"], first["digest"])
        assert all(2 * result["M values/s"][name] > first["M values/s"][name] for name in CODINGS)


if __name__ == "__main__":
    compare(sys.argv[1:]) if sys.argv[1:] else print(json.dumps(measure()))
