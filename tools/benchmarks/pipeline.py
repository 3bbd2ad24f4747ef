"""The one pipeline: the bytes that a batch reads, and its speed for each codec and on two cores."""

import logging
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np

import featstore
from benchmarks.corpus import Corpus, audio_argument, damage, on_grid, pad, shuffled_batches, speech
from benchmarks.measure import ALL_CORES, alternate, pinned, print_machine, print_table
from benchmarks.speed import checker
from featstore.format.layout import Array

Row = tuple[str, str]


@click.command()
@audio_argument
@click.option("--rounds", default=7, show_default=True)
def main(audio: Path, rounds: int) -> None:
    """Bytes read for mixed and damaged batches, and speed by codec and with two threads."""
    logging.getLogger("featstore").addHandler(logging.NullHandler())  # The damage is ours.
    print_machine()
    arrays = speech(audio)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = Corpus(arrays, folder)
        with pinned():
            rows = [
                *bytes_rows([arrays[n % len(arrays)] for n in range(32)], folder / "mixed.lca"),
                *(codes_row(*frames, folder, rounds) for frames in ((10, 100), (100, 1000))),
                lilcom_row(corpus, rounds),
            ]
        print_table(("Measure", "Ratio"), [*rows, *thread_rows(corpus, rounds)])


def bytes_read_by(call: Callable[[], Any]) -> tuple[int, Any]:
    """By all threads, through any system call. Reading the counter adds its own text to it."""
    counter = Path("/proc/self/io")
    before = counter.read_text()
    result = call()
    first, last = (int(re.findall(r"rchar: (\d+)", t)[0]) for t in (before, counter.read_text()))
    return last - first - len(before), result


def bytes_rows(arrays: Sequence[Array], path: Path) -> Iterator[Row]:
    """The whole archive is one batch, so the bytes stored are its arrays' chunks."""
    ids, lossless, damaged = [f"u{n}" for n in range(len(arrays))], 11, 20
    with featstore.Writer(path, tick_power=-5) as writer:
        keys = [
            writer.write(id, array, codec="lossless" if n == lossless else None)
            for n, (id, array) in enumerate(zip(ids, arrays, strict=True))
        ]
    stored = sum(int(size) for key in keys for size in key.partition("@")[0].split(",")[1:])
    wanted = [array if n == lossless else on_grid(array) for n, array in enumerate(arrays)]

    def measure(read: Callable[[], Array]) -> str:
        read()  # Imports, and opening the file, are not a batch's cost.
        count, got = bytes_read_by(read)
        assert np.array_equal(got, pad(wanted))
        return f"{count / stored:.3f}"

    store = featstore.open(path)
    assert len({store.info(id).codec for id in ids}) == 2
    yield (
        "Bytes read for 31 lilcom arrays and a lossless one ÷ bytes stored",
        measure(lambda: store.read_batch(ids)[0]),
    )

    damage(path, keys[damaged])
    del wanted[damaged]
    store = featstore.open(path)

    def skip() -> Array:
        (batch,) = store.batches([range(len(ids))], on_error="skip")
        assert list(batch.skipped) == [ids[damaged]]
        return batch.features

    yield "The same, with one damaged array skipped", measure(skip)


def codes_row(shortest: int, longest: int, folder: Path, rounds: int) -> Row:
    """Codes as an audio codec gives them: 8 a frame, each one of 1,024."""
    random, source = np.random.default_rng(0), folder / f"codes-{longest}.h5"
    lengths = random.integers(shortest, longest + 1, 2000)
    arrays = [random.integers(0, 1024, (length, 8), np.int16) for length in lengths]
    ids = [f"{n:04d}-000000-0000" for n in range(len(arrays))]
    with h5py.File(source, "w") as file:
        for id, array in zip(ids, arrays, strict=True):
            file[id] = array
    featstore.convert(source, source.with_suffix(""))
    store = featstore.open(source.with_suffix(""))

    def check(name: str, batch: Sequence[int], got: Array) -> None:
        assert got.dtype == np.int16 and np.array_equal(got, pad([arrays[n] for n in batch]))

    with h5py.File(source) as file:
        contenders = {
            "h5py": lambda batch: pad([file[ids[n]][()] for n in batch], np.int16),
            "id": lambda batch: store.read_batch([ids[n] for n in batch])[0],
        }
        seconds = alternate(contenders, shuffled_batches(len(ids), 64), check, rounds)
    return (
        f"Batches of 64 int16 arrays of {shortest} to {longest:,} × 8, speed ÷ h5py's",
        f"{seconds['h5py'] / seconds['id']:.1f}×",
    )


def lilcom_row(corpus: Corpus, rounds: int) -> Row:
    store = featstore.open(corpus.ours)
    contenders = {
        "lhotse": lambda batch: pad([corpus.lhotse_read(n) for n in batch]),
        "id": lambda batch: store.read_batch([corpus.ids[n] for n in batch])[0],
    }
    check = checker(lambda batch: pad([corpus.arrays[n] for n in batch]))
    seconds = alternate(contenders, shuffled_batches(len(corpus.ids), 32), check, rounds)
    ratio = seconds["lhotse"] / seconds["id"]
    return "Batches of 32 lilcom arrays by id, speed ÷ Lhotse's", f"{ratio:.1f}×"


def thread_rows(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """The same batches. Starting the processes and opening the store are off the clock."""
    if len(ALL_CORES) < 2:
        return
    numbers = shuffled_batches(len(corpus.ids), 32, 120)
    batches = [[corpus.ids[n] for n in batch] for batch in numbers]
    context = multiprocessing.get_context("fork")
    together = context.Barrier(2)

    def read(part: range, threads: int) -> tuple[float, float]:
        store = featstore.open(corpus.ours)
        store.read_batch(batches[0], threads=threads)
        if threads == 1:
            together.wait(60)
        start = time.monotonic()
        for number in part[:-1]:
            store.read_batch(batches[number], threads=threads)
        last = store.read_batch(batches[part[-1]], threads=threads)[0]
        end = time.monotonic()
        assert np.array_equal(last, on_grid(pad([corpus.arrays[n] for n in numbers[part[-1]]])))
        return start, end

    def seconds(processes: int) -> float:
        spans = context.SimpleQueue()

        def work(rank: int) -> None:
            spans.put(read(range(rank, len(batches), processes), 2 // processes))

        workers = [context.Process(target=work, args=(rank,)) for rank in range(processes)]
        for step in (context.Process.start, context.Process.join):
            for worker in workers:
                step(worker)
        assert not any(worker.exitcode for worker in workers)
        starts, ends = zip(*(spans.get() for _ in workers), strict=True)
        return max(ends) - min(starts)

    with pinned(2):
        times = [(seconds(1), seconds(2)) for _ in range(rounds)]
    threads, processes = map(statistics.median, zip(*times, strict=True))
    yield "`read_batch` with two threads, speed ÷ two processes'", f"{processes / threads:.2f}×"
