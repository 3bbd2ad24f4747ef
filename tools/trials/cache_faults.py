"""Kills workers while they fill a disk cache, and flips bits in what they leave."""

import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import lilcom
import numpy as np

import featstore
from featstore import system
from featstore.format.layout import Array
from trials.processes import CONTEXT, child
from trials.servers import FaultyServer

LIMIT = 2**19


def kills(folder: Path, count: int) -> Counter[str]:
    """Counts reads of a store by id, and of a bare archive, which has no checksums, by key."""
    random, tally, cache = np.random.default_rng(0), Counter[str](), folder / "cache"
    arrays = [random.integers(0, 99, (random.integers(50, 900), 9)) for _ in range(120)]
    featstore.extract(((str(n), a) for n, a in enumerate(arrays)), np.array, folder / "s", 0)
    chunks = [lilcom.compress(array.astype(np.float32), tick_power=0) for array in arrays[:30]]
    (folder / "bare.lca").write_bytes(b"".join(chunks))
    ends = np.cumsum(list(map(len, chunks)))
    keys = [f"{end - len(chunk)},{len(chunk)}" for end, chunk in zip(ends, chunks, strict=True)]
    expected = [*arrays, *map(featstore.Reader(folder / "bare.lca").read, keys)]

    def read(url: str, numbers: Array) -> list[Array]:
        store = featstore.open(f"{url}/s", cache=cache, cache_bytes=LIMIT)
        reader = featstore.Reader(f"{url}/bare.lca", cache=cache, cache_bytes=LIMIT)
        return [
            store[str(n)] if n < len(arrays) else reader.read(keys[n - len(arrays)])
            for n in numbers
        ]

    def read_for_ever(started: Any, url: str, numbers: Array) -> None:
        read(url, numbers[:1])  # A spawned child imports much here.
        started.send(None)
        while True:
            read(url, numbers)

    with FaultyServer(folder) as server:
        read(server.url, np.arange(1))  # so that no child spends its time on imports
        for number in range(count // 2):
            if number % 2:
                shutil.rmtree(cache)
            pipes = [CONTEXT.Pipe() for _ in range(2)]
            orders = [(server.url, random.permutation(len(expected))) for _ in pipes]
            children = [child(read_for_ever, pipes[n][1], *orders[n]) for n in range(2)]
            for reader, (started, _) in zip(children, pipes, strict=True):
                started.recv()
                time.sleep(random.uniform(0.005, 0.04))
                tally["failed"] += not reader.is_alive()
                reader.kill()
                reader.join()
                _flip_bits(cache, random)
            found = read(server.url, np.arange(len(expected)))
            tally.update(
                "right" if same else "wrong" for same in map(np.array_equal, found, expected)
            )
            tally["over its limit"] += bytes_on_disk(cache) > LIMIT
    return +tally


def bytes_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                total += system.bytes_on_disk(file.fileno())
        else:
            total += getattr(path.stat(), "st_blocks", 0) * 512
    return total


def _flip_bits(cache: Path, random: np.random.Generator) -> None:
    """Only where the file has data, so that its size on disk stays."""
    for path in [path for path in cache.rglob("*") if path.is_file()] * 7:
        with suppress(OSError, ValueError, IndexError), open(path, "r+b", buffering=0) as file:
            start = int(random.integers(min(path.stat().st_size, random.choice([600, 2**40]))))
            at = file.seek(start, getattr(os, "SEEK_DATA", os.SEEK_SET))
            if not hasattr(os, "SEEK_DATA"):  # On Windows, any zero may be in a hole.
                at += len(rest := file.read()) - len(rest.lstrip(b"\0"))
            byte = system.read_at(file.fileno(), at, 1)[0] ^ 1 << int(random.integers(8))
            system.write_at(file.fileno(), at, bytes([byte]))
