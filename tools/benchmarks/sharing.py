"""Four workers and a 400 MB model: shared through `model=`, or loaded by each through `setup=`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import featstore
from benchmarks.measure import family_megabytes, in_fresh_process, print_machine, print_table

SIDE = 10_000  # 400 MB of float32
WORDS = " ".join(f"word{n * 7919 % 100_003}" for n in range(4000))


def kinds(folder: Path, kind: str) -> tuple[Callable[[], Any], Callable[[int, Any], Any]]:
    """How to load the model, and how to use it."""
    if kind == "NumPy weights":
        return lambda: np.full(
            (SIDE, SIDE), 0.5, np.float32
        ), lambda n, w: w @ np.full(SIDE, n, "f4")
    if kind == "A torch module":
        import torch

        def load() -> torch.nn.Module:
            torch.manual_seed(0)
            return torch.nn.Linear(SIDE, SIDE).requires_grad_(False)

        return load, lambda n, model: model(torch.full((SIDE,), float(n)))
    import fasttext

    return (
        lambda: fasttext.load_model(str(folder / "model.bin")),
        lambda n, model: model.get_sentence_vector(f"{n} {WORDS}"),
    )


def run(folder: Path, kind: str, how: str) -> tuple[float, float, np.ndarray]:
    """The peak of all processes' memory (PSS), the items a second, and the last item's values."""
    load, use = kinds(folder, kind)
    options = {"model": load} if how == "shared" else {"setup": load}
    if how == "bare":
        options, use = {}, lambda n: time.sleep(0.01) or [n]
    samples, times = [], []

    def watch(report: featstore.Report) -> None:
        times.append(time.perf_counter())
        if report.written in (50, 290):
            samples.append(family_megabytes(psutil.Process()))

    dest = folder / f"{kind} {how}"
    items = [(str(n), n) for n in range(300)]
    assert (
        featstore.extract(items, use, dest, 4, codec="lossless", progress=watch, **options).written
        == 300
    )
    return max(samples), 220 / (times[280] - times[60]), featstore.open(dest)["299"]


def train_fasttext(folder: Path) -> None:
    import fasttext

    (folder / "text").write_text(WORDS)
    options = {"dim": 100, "bucket": 992_000, "minCount": 1, "epoch": 1, "thread": 12, "verbose": 0}
    fasttext.train_unsupervised(str(folder / "text"), **options).save_model(
        str(folder / "model.bin")
    )


@click.command()
def main() -> None:
    """The memory and speed of workers that share one model."""
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        in_fresh_process(train_fasttext, Path(name))

        def row(kind: str) -> tuple[str, ...]:
            bare, shared, own = (
                in_fresh_process(run, Path(name), kind, how) for how in ("bare", "shared", "own")
            )
            assert np.array_equal(shared[2], own[2])
            copies = (f"{(result[0] - bare[0]) / 400:.2f}" for result in (shared, own))
            return kind, f"{bare[0]:.0f} MB", *copies, f"{shared[1] / own[1]:.2f}×"

        header = (
            "Model",
            "Bare workers",
            "Copies when shared",
            "Copies when not",
            "Speed, shared ÷ not",
        )
        print_table(header, map(row, ("NumPy weights", "A torch module", "fastText")))
