"""How the cost of adding to an archive or a store grows, and what testing a step costs."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import featstore
from benchmarks.measure import pinned, print_machine, print_table
from featstore.codecs.arrays import Choice
from featstore.codecs.precision import blocks_of
from featstore.format.layout import Array

ROUNDS = 5
VALUES = np.random.default_rng(0).integers(-200, 200, (50, 40)).astype(np.float32) / 32
SETTINGS: dict[str, dict[str, Any]] = {
    "lilcom": {"codec": "lilcom"},
    "grid": {"codec": "grid"},
    "relative_error=0.025": {"relative_error": 0.025},
}


def reopen(count: int, folder: Path) -> None:
    for number in range(count):
        with featstore.Writer(folder / "a", "a", tick_power=-5) as writer:
            writer.write(str(number), VALUES)


def rerun(count: int, folder: Path, repeats_items: bool, jobs: int = 0) -> None:
    for last in range(count):
        numbers = range(0 if repeats_items else last, last + 1)
        featstore.extract(
            [(str(n), n) for n in numbers], lambda _: VALUES, folder, jobs, tick_power=-5
        )


def seconds_of(work: Callable[[int, Path], None], count: int) -> float:
    """Processor time, since waiting for the disk to sync would hide the growth."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        work(count, Path(folder))
        seconds = time.process_time() - start
        store = featstore.open(folder)
        assert list(store) == list(map(str, range(count)))
        assert (store.read_batch(store.ids)[0] == VALUES).all()
    return seconds


def growth_rows() -> Iterator[Sequence[object]]:
    for name, count, work in (
        ("Reopening an archive to append one array", 100, reopen),
        ("Reruns of `extract` on one new item", 30, partial(rerun, repeats_items=False)),
        ("The same, with all earlier items listed too", 30, partial(rerun, repeats_items=True)),
    ):
        rounds = [(seconds_of(work, count), seconds_of(work, 10 * count)) for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        yield f"{name}, {count} times", f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}×"


def checking_share(arrays: Sequence[Array], options: dict[str, Any]) -> float:
    """The processor time of the tests alone, divided by that of the writes that include them."""
    encoding = Choice(**options)
    layouts = encoding.layouts(arrays[0].shape, arrays[0].dtype, 0)
    shares = []
    for _ in range(ROUNDS):
        start = time.process_time()
        for array in arrays:
            encoding.plan(layouts, partial(blocks_of, array))
        checking = time.process_time() - start
        with (
            tempfile.TemporaryDirectory() as folder,
            featstore.Writer(f"{folder}/a", **options) as writer,
        ):
            start = time.process_time()
            for number, array in enumerate(arrays):
                writer.write(str(number), array)
            shares.append(checking / (time.process_time() - start))
    return statistics.median(shares)


def checked_arrays() -> Iterator[tuple[str, list[Array]]]:
    random = np.random.default_rng(0)
    for count, shape in (
        (5000, (64,)),
        (5000, (768,)),
        (5000, (20, 7)),
        (2000, (100, 80)),
        (300, (1200, 80)),
        (100, (300, 768)),
    ):
        arrays = list(2 * random.standard_normal((count, *shape), np.float32))
        yield f"{count:,} of {' × '.join(map(str, shape))}", arrays
    sparse = np.maximum(2 * random.standard_normal((2000, 100, 80), np.float32) - 3, 0)
    yield "2,000 of 100 × 80, nine tenths zero", list(sparse)


def checking_rows() -> Iterator[Sequence[object]]:
    for name, arrays in checked_arrays():
        for setting, options in SETTINGS.items():
            yield name, setting, f"{checking_share(arrays, options):.1%}"


@click.command()
def main() -> None:
    """Ten times as many small additions, and the share of writing that the step's tests take."""
    print_machine()
    with pinned():
        print_table(("Work", "Time", "Ten times as often", "Ratio"), growth_rows())
        print_table(("Arrays", "Setting", "Tests ÷ writing"), checking_rows())
