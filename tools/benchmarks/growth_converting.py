"""How the time and the memory of `convert` grow with its source."""

import resource
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import h5py
import numpy as np

import featstore
from benchmarks.measure import print_machine, print_table, run_command

ROUNDS = 3
VALUES = np.random.default_rng(0).integers(-200, 200, (50, 40)).astype(np.float32) / 32


def processor_seconds() -> float:
    """Of this process and its workers. Waiting for the disk would hide how the work grows."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def check(dest: Path, count: int) -> None:
    store = featstore.open(dest)
    assert sorted(store) == sorted(map(str, range(count)))
    assert (store.read_batch(store.ids)[0] == VALUES).all()


def many_archives(folder: Path, count: int) -> float:
    for number in range(count):
        with featstore.Writer(folder / "old" / str(number), tick_power=-5) as writer:
            writer.write(str(number), VALUES)
    featstore.index(folder / "old")
    seconds = []
    for _ in range(ROUNDS):
        start = processor_seconds()
        featstore.convert(folder / "old", folder / "new")
        seconds.append(processor_seconds() - start)
        check(folder / "new", count)
        shutil.rmtree(folder / "new")
    return statistics.median(seconds)


def large_text(number: int) -> str:
    return np.random.default_rng(number).bytes(2**19).hex()


def peak_of(source: Path, count: int) -> float:
    dest = source.with_name("new")
    peak = run_command("convert", source, "-o", dest)[1]
    check(dest, count)
    assert featstore.open(dest).info(str(count - 1)).attrs == {"text": large_text(count - 1)}
    return peak


def attributes_in_a_store(folder: Path, count: int) -> float:
    with featstore.Writer(folder / "old" / "0", tick_power=-5) as writer:
        for number in range(count):
            writer.write(str(number), VALUES, attrs={"text": large_text(number)})
    return peak_of(folder / "old", count)


def attributes_in_hdf5(folder: Path, count: int) -> float:
    with h5py.File(folder / "old.h5", "w") as file:
        for number in range(count):
            file.create_dataset(str(number), data=VALUES).attrs["text"] = large_text(number)
    return peak_of(folder / "old.h5", count)


def row(
    name: str, measure: Callable[[Path, int], float], count: int, style: str
) -> Sequence[object]:
    figures = []
    for size in (count, 10 * count):
        with tempfile.TemporaryDirectory() as folder:
            figures.append(measure(Path(folder), size))
    return name.format(count), *map(style.format, figures), f"{figures[1] / figures[0]:.1f}×"


@click.command()
def main() -> None:
    """Time and memory of `featstore convert` at one size and at ten times that."""
    print_machine()
    cases = (
        ("An indexed store of {} archives", many_archives, 400, "{:.2f} s"),
        (
            "A store of {} arrays, each with 1 MiB of attributes",
            attributes_in_a_store,
            30,
            "{:.0f} MB",
        ),
        ("An HDF5 file of the same {}", attributes_in_hdf5, 30, "{:.0f} MB"),
    )
    print_table(("Source", "1×", "10×", "Ratio"), (row(*case) for case in cases))
