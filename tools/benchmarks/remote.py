"""Reads over HTTP and S3's protocol, from a server that takes 20 ms for each request."""

import multiprocessing
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import featstore
from benchmarks.corpus import audio_argument, on_grid, pad, shuffled_batches, speech
from benchmarks.measure import alternate, print_machine, print_table, private_megabytes
from trials.servers import FaultyServer, s3_options

FAULTS = (429, 500, 503, "reset", "short")


def serve(folder: Path, delay: float, pipe: Connection) -> None:
    with FaultyServer(folder, delay) as server:
        pipe.send(server.url)
        while (share := pipe.recv()) is not None:
            requests, server.requests = server.requests, []
            server.fault = lambda *_, p=share: (
                random.choice(FAULTS) if random.random() < p else None
            )
            pipe.send([request.size for request in requests])


@contextmanager
def server_process(folder: Path, delay: float) -> Iterator[tuple[str, Any]]:
    """Gives the URL, and a call that sets the share of faults and gives the sizes sent since."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(folder, delay, theirs))
    process.start()
    try:
        yield ours.recv(), lambda share=0: ours.send(share) or ours.recv()
    finally:
        ours.send(None)
        process.join()


@click.command()
@audio_argument
def main(audio: Path) -> None:
    """Shuffled batches from a slow server."""
    print_machine()
    arrays = list(map(on_grid, speech(audio))) * 20  # so that a batch has few neighbours to merge
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["XDG_CACHE_HOME"] = Path(name) / "bucket", name
        for part, numbers in enumerate(np.array_split(range(len(arrays)), 8)):
            with featstore.Writer(folder / str(part), tick_power=-5) as writer:
                for number in numbers:
                    writer.write(str(number), arrays[number])
        featstore.index(folder)
        with server_process(folder.parent, 0.02) as (url, sizes):
            stores = {
                "HTTP": featstore.open(f"{url}/bucket"),
                "S3": featstore.open("s3://bucket", storage_options=s3_options(url)),
            }
            columns = [dict(measure(store, arrays, sizes)) for store in stores.values()]
    rows = ((name, *(column[name] for column in columns)) for name in columns[0])
    print_table(("At 20 ms a request", *stores), rows)


def measure(
    store: featstore.Store, arrays: list[np.ndarray], sizes: Any
) -> Iterator[tuple[str, str]]:
    def check(name: str, numbers: list[int], batch: np.ndarray) -> None:
        assert np.array_equal(batch, pad([arrays[n] for n in numbers]))

    contenders = {
        "serial": lambda numbers: pad([store[str(n)] for n in numbers]),
        "batch": lambda numbers: store.read_batch(map(str, numbers))[0],
    }
    batches = shuffled_batches(len(arrays), 64)[:2]
    seconds = alternate(contenders, batches, check, 3)
    yield (
        "A shuffled batch of 64 ÷ one request after another",
        f"{seconds['serial'] / seconds['batch']:.1f}×",
    )

    named = sum(
        int(size)
        for n in batches[0]
        for size in store.info(str(n)).key.partition("@")[0].split(",")[1:]
    )
    sizes()
    contenders["batch"](batches[0])
    yield "Bytes fetched ÷ bytes that the keys name", f"{sum(sizes()) / named:.4f}"
    store["0"]
    yield "Requests for one whole array", str(len(sizes(0.1)))

    for batch in store.batches(featstore.BatchSampler(store.lengths, batch_size=32)):
        check("", list(map(int, batch.ids)), batch.features)
    yield "An epoch with one request in ten failing", f"right values, {len(sizes()):,} requests"

    random_batches = np.random.default_rng(0).integers(len(arrays), size=(2300, 8))
    memory, sockets = [], 0
    for number, batch in enumerate(store.batches(random_batches)):
        assert np.array_equal(batch.features[0, : batch.lengths[0]], arrays[int(batch.ids[0])])
        memory.append(private_megabytes())
        if number % 100 == 0:
            sockets = max(sockets, len(psutil.Process().net_connections()))
    growth = np.median(memory[-300:]) - np.median(memory[300:600])
    yield "2,000 batches of 8 after warm-up", f"grows {growth:.1f} MB; at most {sockets} sockets"
