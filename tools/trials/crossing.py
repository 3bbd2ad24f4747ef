"""Files that one processor writes and another reads: `crossing write|check FOLDER`."""

import hashlib
import json
import platform
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import featstore
from featstore.native import kernel

SETTINGS = {
    "lilcom": {"tick_power": -5},
    "grid": {"codec": "grid", "tick_power": -5},
    "relative": {"relative_error": 0.025},
    "lossless": {"codec": "lossless"},
}


def write(folder: Path) -> None:
    # Whole numbers and exact steps, so that both processors start from the same bits.
    steps = np.random.default_rng(0).integers(-999, 1000, (40, 700, 80))
    arrays = (steps.cumsum(axis=1) / 4096).astype(np.float32)
    for name, settings in SETTINGS.items():
        with featstore.Writer(folder / name, **settings) as writer:
            for number, array in enumerate(arrays):
                dtype = ml_dtypes.bfloat16 if name == "lossless" and number % 2 else np.float32
                writer.write(f"u{number}", array[number * 9 :].astype(dtype))
        if name != "lilcom":
            with featstore.Writer(folder / f"{name}-rows", fields={"x": settings}) as writer:
                writer.write_many(range(700), {"x": arrays[0], "label": steps[0, :, 0]})
    (folder / "digests.json").write_text(json.dumps(digests(folder)))


def digests(folder: Path) -> dict[str, str]:
    """Of what each archive reads as: in a batch, in crops, one by one, and as bfloat16."""
    found = {}
    for path in sorted(folder.glob("*.lca")):
        store = featstore.open(path)
        store = store.field("x") if store.fields else store
        everything = range(len(store))
        batches = [
            store.take(everything, **one) for one in ({}, {"crop": 50}, {"dtype": "bfloat16"})
        ]
        values = [*(batch.features for batch in batches), *store.values()]
        found[path.name] = hashlib.sha256(b"".join(one.tobytes() for one in values)).hexdigest()
    return found


def check(folder: Path) -> None:
    assert digests(folder) == json.loads((folder / "digests.json").read_text())
    assert not featstore.verify(folder / "*.lca").damaged
    print(f"{platform.machine()} ({kernel.describe()}) reads the same bits from {folder.name}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", featstore.PrecisionWarning)  # Only the bits matter here.
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
