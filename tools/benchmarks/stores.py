"""Very large stores: indexing, opening, lookups, and many archives under a low file limit."""

import multiprocessing
import pickle
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

import featstore
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    peak_megabytes,
    print_machine,
    print_table,
    private_megabytes,
    timed,
)

ARCHIVES = 100
KINDS = 97  # of array; array n holds n % KINDS


@click.command()
@click.option("--arrays", default=10_000_000, show_default=True)
def main(arrays: int) -> None:
    """Stores of ten million arrays, and of 5,000 archives."""
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        print_table(("What", "Result"), [*large(Path(folder), arrays), many_archives(Path(folder))])


def id_for(number: int) -> str:
    return f"speaker{number % 7919:04d}-utterance{number:09d}"


def write_archive(path: Path, numbers: range) -> None:
    arrays = [np.full((1 + n, 2), n, np.float32) for n in range(KINDS)]
    with featstore.Writer(path, codec="lilcom", tick_power=-5) as writer:
        for number in numbers:
            writer.write(id_for(number), arrays[number % KINDS])


def write_store(folder: Path, arrays: int, archives: int) -> Path:
    each = arrays // archives
    parts = [(folder / f"{n:04d}.lca", range(n * each, (n + 1) * each)) for n in range(archives)]
    with multiprocessing.Pool() as pool:
        pool.starmap(write_archive, parts)
    return folder


def index(folder: Path) -> tuple[float, float]:
    return timed(lambda: featstore.index(folder)), peak_megabytes()


def look_up(pickled: bytes, arrays: int) -> tuple[float, float]:
    before, random = private_megabytes(), np.random.default_rng(0)
    store = pickle.loads(pickled)

    def run() -> None:
        for _ in range(300):
            numbers = random.integers(arrays, size=1000)
            batch, lengths = store.read_batch(map(id_for, numbers))
            assert (batch[:, 0, 0] == numbers % KINDS).all() and (
                lengths == batch[:, 0, 0] + 1
            ).all()

    return timed(run), private_megabytes() - before


def large(folder: Path, arrays: int) -> Iterator[tuple[str, str]]:
    sizes = 10_000, arrays // 10, arrays
    stores = {
        size: write_store(folder / f"store-{n}", size, ARCHIVES) for n, size in enumerate(sizes)
    }
    _, (tenth, _), (seconds, peak) = (in_fresh_process(index, path) for path in stores.values())
    yield (
        f"Indexing {arrays:,} arrays",
        f"{seconds:.1f} s, {seconds / tenth:.1f}× the time for a tenth; peak {peak:.0f} MB",
    )

    def check(name: str, _: int, store: featstore.Store) -> None:
        assert len(store) == int(name) and store[id_for(50)][0, 0] == 50

    opens = {str(n): lambda _, n=n: featstore.open(stores[n]) for n in (sizes[0], arrays)}
    small, big = (total / 20 for total in alternate(opens, range(20), check).values())
    yield "Opening it", f"{1000 * big:.2f} ms, {big / small:.2f}× the time for {sizes[0]:,} arrays"

    pickled = pickle.dumps(featstore.open(stores[arrays]))
    seconds, growth = in_fresh_process(look_up, pickled, arrays)
    yield "Its pickle", f"{len(pickled)} bytes"
    yield "A spawned worker reads 300,000 ids", f"grows {growth:.1f} MB, in {seconds:.1f} s"
    sampler = featstore.BatchSampler(featstore.open(stores[arrays]).lengths, max_frames=5000)
    yield "Planning a shuffled epoch", f"{timed(lambda: len(sampler)):.1f} s"


def epoch_under_limit(folder: Path) -> int:
    import featstore.torch

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    store, seen = featstore.open(folder), set()
    for batch in featstore.torch.loader(store, featstore.BatchSampler(store.lengths, 20_000), 2):
        for id, row, length in zip(batch.ids, batch.features, batch.lengths, strict=True):
            kind = int(id[-9:]) % KINDS
            assert length == kind + 1 and (row[:length] == kind).all()
            seen.add(id)
    return len(seen)


def many_archives(folder: Path) -> tuple[str, str]:
    store = write_store(folder / "many", 50_000, 5000)
    featstore.index(store)
    count = in_fresh_process(epoch_under_limit, store)
    return "5,000 archives, `ulimit -n 256`, two workers", f"{count:,} of 50,000 arrays right"
