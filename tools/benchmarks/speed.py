"""featstore against Lhotse's `lilcom_chunky`, on one core with a warm cache."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Process
from pathlib import Path
from typing import Any

import click
import numpy as np
from lhotse import LilcomChunkyReader

import featstore
from benchmarks.corpus import (
    STEP,
    Corpus,
    audio_argument,
    on_grid,
    pad,
    shortened,
    shuffled_batches,
    speech,
)
from benchmarks.measure import ALL_CORES, alternate, pinned, print_machine, print_table
from featstore.format.layout import Array

CROP = 200
Row = tuple[str, float]


@click.command()
@audio_argument
@click.option("--rounds", default=7, show_default=True)
def main(audio: Path, rounds: int) -> None:
    """Size and speed against Lhotse, on a folder of 16 kHz speech."""
    print_machine()
    arrays, columns = speech(audio), []
    for data in (arrays, shortened(arrays)):
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as ram,
            tempfile.TemporaryDirectory() as disk,
        ):
            corpus = Corpus(data, Path(disk))
            check_lhotse_reads_ours(corpus)
            with pinned():
                rows = [*sizes(corpus), *reads(corpus, rounds)]
                rows.append(writing(Corpus(data, Path(ram)), rounds))
            columns.append(dict([*rows, *threads(corpus, rounds)]))
        lengths = np.array([len(array) for array in data])
        print(
            f"{len(data)} utterances of {lengths.mean() / 100:.1f} s on average, "
            f"{np.mean(lengths <= 500):.0%} of them one chunk"
        )
    print("Ours read back exactly on the grid, whole and sliced, also by Lhotse's reader.\n")
    rows = ((name, *(f"{column[name]:.3g}" for column in columns)) for name in columns[0])
    print_table(("Measure", "Whole utterances", "Shorter speech"), rows)


def check_lhotse_reads_ours(corpus: Corpus) -> None:
    readers = featstore.Reader(corpus.ours), LilcomChunkyReader(corpus.ours)
    for key, array in zip(corpus.our_keys, corpus.arrays, strict=True):
        for start, stop in ((0, None), (len(array) // 3, len(array) - 7)):
            for reader in readers:
                assert np.array_equal(reader.read(key, start, stop), on_grid(array)[start:stop])


def checker(expected: Callable[[Any], Array]) -> Callable[[str, Any, Array], None]:
    """Our own archives must be exact. Stock lilcom is within half a step."""

    def check(name: str, item: Any, got: Array) -> None:
        wanted = expected(item)
        if name in ("lhotse", "bare"):
            assert got.shape == wanted.shape and np.abs(got - wanted).max() <= STEP / 2 + 1e-4
        else:
            assert np.array_equal(got, on_grid(wanted))

    return check


def sizes(corpus: Corpus) -> Iterator[Row]:
    ours, theirs = corpus.ours.stat().st_size, corpus.theirs.stat().st_size
    yield "Bits a value", 8 * ours / corpus.values
    yield "Size ÷ Lhotse's", ours / theirs


def time_batches(corpus: Corpus, rounds: int, size: int = 32) -> tuple[dict[str, float], int]:
    """Seconds for each way to read the same shuffled batches, and the values in them."""
    ours, bare = featstore.Reader(corpus.ours), featstore.Reader(corpus.theirs)
    batches = shuffled_batches(len(corpus.ids), size)
    contenders = {
        "lhotse": lambda batch: pad([corpus.lhotse_read(n) for n in batch]),
        "bare": lambda batch: bare.read_batch([corpus.their_keys[n] for n in batch])[0],
        "key": lambda batch: ours.read_batch([corpus.our_keys[n] for n in batch])[0],
    }
    check = checker(lambda batch: pad([corpus.arrays[n] for n in batch]))
    values = sum(corpus.arrays[n].size for batch in batches for n in batch)
    return alternate(contenders, batches, check, rounds), values


def reads(corpus: Corpus, rounds: int) -> Iterator[Row]:
    seconds, values = time_batches(corpus, rounds)
    yield "Shuffled padded batches of 32, ns a value", 1e9 * seconds["key"] / values
    yield "Shuffled padded batches of 32, speed ÷ Lhotse's", seconds["lhotse"] / seconds["key"]
    yield "The same, on Lhotse's bare archive", seconds["lhotse"] / seconds["bare"]

    reader, keys, arrays = featstore.Reader(corpus.ours), corpus.our_keys, corpus.arrays
    store = featstore.open(corpus.ours)
    contenders = {
        "key": lambda batch: reader.read_batch([keys[n] for n in batch])[0],
        "id": lambda batch: store.read_batch([corpus.ids[n] for n in batch])[0],
    }
    check = checker(lambda batch: pad([arrays[n] for n in batch]))
    # These two differ by less than one round's noise, so they get more rounds.
    seconds = alternate(contenders, shuffled_batches(len(keys), 32), check, 10 * rounds)
    yield "The same, by id ÷ by key", seconds["key"] / seconds["id"]
    yield cropping(corpus, rounds)
    yield single_reads(corpus, rounds)


def cropping(corpus: Corpus, rounds: int) -> Row:
    reader, keys, arrays = featstore.Reader(corpus.ours), corpus.our_keys, corpus.arrays
    random, long = np.random.default_rng(0), [n for n, a in enumerate(arrays) if len(a) >= CROP]
    crops = [
        [(n, int(random.integers(len(arrays[n]) - CROP + 1))) for n in random.choice(long, 256)]
        for _ in range(4)
    ]

    def read_crops(batch: Sequence[tuple[int, int]]) -> Array:
        starts = [start for _, start in batch]
        return reader.read_batch([keys[n] for n, _ in batch], starts, [s + CROP for s in starts])[0]

    contenders = {
        "lhotse": lambda batch: pad([corpus.lhotse_read(n, at, at + CROP) for n, at in batch]),
        "key": read_crops,
    }
    check = checker(lambda batch: pad([arrays[n][at : at + CROP] for n, at in batch]))
    seconds = alternate(contenders, crops, check, rounds)
    return f"Batches of 256 random {CROP}-frame crops", seconds["lhotse"] / seconds["key"]


def single_reads(corpus: Corpus, rounds: int) -> Row:
    reader, keys, arrays = featstore.Reader(corpus.ours), corpus.our_keys, corpus.arrays
    contenders = {"lhotse": corpus.lhotse_read, "key": lambda n: reader.read(keys[n])}
    order = np.random.default_rng(0).permutation(len(keys)).tolist()
    seconds = alternate(contenders, order, checker(arrays.__getitem__), rounds)
    return "Single whole reads", seconds["lhotse"] / seconds["key"]


def writing(corpus: Corpus, rounds: int) -> Row:
    copies: list[Array] = []

    def prepare(name: str) -> None:
        copies[:] = corpus.copies()

    def check(name: str, _: None, keys: list[str]) -> None:
        reader = featstore.Reader(corpus.ours if name == "key" else corpus.theirs)
        for number, key in enumerate(keys):
            checker(corpus.arrays.__getitem__)(name, number, reader.read(key))

    contenders = {
        "lhotse": lambda _: corpus.write_theirs(copies),
        "key": lambda _: corpus.write_ours(),
    }
    seconds = alternate(contenders, [None], check, rounds, prepare)
    return "Writing, on a RAM disk", seconds["lhotse"] / seconds["key"]


def threads(corpus: Corpus, rounds: int) -> Iterator[Row]:
    if len(ALL_CORES) < 2:
        return
    reader, batches = featstore.Reader(corpus.ours), shuffled_batches(len(corpus.ids), 32, 60)

    def on_threads(count: int) -> Callable[[Sequence[int]], Array]:
        return lambda batch: reader.read_batch([corpus.our_keys[n] for n in batch], threads=count)[
            0
        ]

    check = checker(lambda batch: pad([corpus.arrays[n] for n in batch]))
    with pinned(2):
        seconds = alternate(
            {"one": on_threads(1), "two": on_threads(2)}, batches, check, 3 * rounds
        )
    yield "`read_batch` with two threads ÷ one", seconds["one"] / seconds["two"]

    store = featstore.open(corpus.ours)

    def load(count: int) -> Callable[[None], Array]:
        return lambda _: deque(store.batches(batches, threads=count), maxlen=1)[0].features

    with pinned(2):
        seconds = alternate(
            {"one": load(1), "two": load(2)},
            [None],
            lambda n, _, got: check(n, batches[-1], got),
            3 * rounds,
        )
    yield "`store.batches` with two threads ÷ one", seconds["one"] / seconds["two"]

    def on_processes(count: int) -> Callable[[None], list[Any]]:
        def read(part: Sequence[Sequence[int]]) -> None:
            for batch in part:
                on_threads(1)(batch)

        def run(_: None) -> list[Any]:
            workers = [Process(target=read, args=(batches[n::count] * 4,)) for n in range(count)]
            for step in (Process.start, Process.join):
                deque(map(step, workers))
            return [worker.exitcode for worker in workers]

        return run

    def check_exits(name: str, _: None, codes: list[int]) -> None:
        assert not any(codes)

    with pinned(2):
        seconds = alternate(
            {"one": on_processes(1), "two": on_processes(2)}, [None], check_exits, rounds
        )
    yield "Two separate processes ÷ one: what this machine allows", seconds["one"] / seconds["two"]
