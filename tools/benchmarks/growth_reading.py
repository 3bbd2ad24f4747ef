"""How the cost of reading grows with the archives of a store, and with the chunks of an array."""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import numpy as np

import featstore
from benchmarks.corpus import damage
from benchmarks.measure import pinned, print_machine, print_table

ROUNDS = 5
VALUES = np.random.default_rng(0).integers(-200, 200, (50, 40)).astype(np.float32) / 32

# It does the work once, checks the values, and gives the processor's seconds for the work alone.
Trial = Callable[[], float]


def skipping(archives: int, folder: Path) -> Trial:
    """An epoch over archives that each hold an intact array and a damaged one."""
    keys = {}
    for number in range(archives):
        with featstore.Writer(path := folder / f"part-{number:05d}.lca", tick_power=-5) as writer:
            writer.write(f"intact-{number}", VALUES + number)
            keys[path] = writer.write(f"damaged-{number}", VALUES)
    for path, key in keys.items():
        damage(path, key)
    featstore.index(folder)
    sampler = [range(at, min(at + 32, 2 * archives)) for at in range(0, 2 * archives, 32)]

    def trial() -> float:
        start = time.process_time()
        batches = list(featstore.open(folder).batches(sampler, on_error="skip"))
        seconds = time.process_time() - start
        skipped = [id for batch in batches for id in batch.skipped]
        assert skipped == [f"damaged-{number}" for number in range(archives)]
        got = np.concatenate([batch.features for batch in batches])
        assert np.array_equal(got, VALUES + np.arange(archives)[:, None, None])
        return seconds

    return trial


def rows_of_a_matrix(chunks: int, folder: Path) -> Trial:
    """The mean of 20 batches of random rows, from a store that is open."""
    random = np.random.default_rng(0)
    matrix = random.integers(-200, 200, (chunks, 64)).astype(np.float32) / 32
    with featstore.Writer(folder / "matrix.lca", tick_power=-5) as writer:
        writer.write("matrix", matrix, chunk_frames=1)
    store, rows = featstore.open(folder), random.integers(chunks, size=(20, 64))

    def trial() -> float:
        start = time.process_time()
        got = [store.read_batch(["matrix"] * 64, starts, starts + 1)[0] for starts in rows]
        seconds = time.process_time() - start
        assert np.array_equal(got, matrix[rows][:, :, None])
        return seconds / len(rows)

    return trial


def growth_rows() -> Iterator[Sequence[object]]:
    for name, size, prepare in (
        ("Skipping a damaged array in each of 300 archives", 300, skipping),
        ("64 rows from a matrix of 10,000 one-frame chunks", 10_000, rows_of_a_matrix),
    ):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            trials = prepare(size, Path(first)), prepare(10 * size, Path(second))
            rounds = [[trial() for trial in trials] for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        yield name, f"{1e3 * small:,.1f} ms", f"{1e3 * large:,.1f} ms", f"{large / small:.1f}×"


@click.command()
def main() -> None:
    """Skipping damage in ten times as many archives, and rows of a matrix ten times as long."""
    logging.getLogger("featstore").addHandler(logging.NullHandler())  # The damage is ours.
    print_machine()
    with pinned():
        print_table(("Work", "Time", "Ten times the size", "Ratio"), growth_rows())
