"""The disk cache: what it spares the network, and its hits beside local reads."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import featstore
import featstore.torch
from benchmarks.corpus import audio_argument, on_grid, pad, shuffled_batches, speech
from benchmarks.measure import alternate, pinned, print_machine, print_table
from benchmarks.remote import server_process
from featstore.format.layout import Array
from trials.cache_faults import bytes_on_disk


@click.command()
@audio_argument
def main(audio: Path) -> None:
    """Speech in 8 archives, over HTTP, in shuffled batches of 32."""
    print_machine()
    arrays = list(map(on_grid, speech(audio))) * 20
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["XDG_CACHE_HOME"] = Path(name), name
        for part, numbers in enumerate(np.array_split(range(len(arrays)), 8)):
            with featstore.Writer(
                folder / "store" / str(part), codec="grid", tick_power=-5
            ) as writer:
                for number in numbers:
                    writer.write(str(number), arrays[number])
        featstore.index(folder / "store")
        with server_process(folder, 0) as (url, sizes):
            print_table(("What", "Result"), rows(folder, f"{url}/store", arrays, sizes))


def rows(
    folder: Path, url: str, arrays: list[Array], sizes: Callable[[], list[int]]
) -> Iterator[tuple[str, str]]:
    size = sum(path.stat().st_size for path in (folder / "store").iterdir())

    def three_epochs(store: featstore.Store) -> list[list[int]]:
        """The sizes of each one's requests."""
        sampler, fetched = featstore.BatchSampler(store.lengths, batch_size=32, bucketing=False), []
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in featstore.torch.loader(store, sampler, 2):
                assert np.array_equal(batch.features, pad([arrays[int(id)] for id in batch.ids]))
            fetched.append(sizes())
        return fetched

    cached = featstore.open(url, cache=folder / "whole", cache_bytes=2 * size)
    fetched = sum(map(sum, three_epochs(cached)))
    yield (
        "Bytes fetched over three epochs with two workers ÷ the store's size",
        f"{fetched / size:.3f}",
    )
    later = three_epochs(featstore.open(url, cache=folder / "half", cache_bytes=size // 2))[1:]
    assert bytes_on_disk(folder / "half") <= size // 2
    spared = 1 - sum(map(sum, later)) / (2 * size)
    yield "Bytes served by a cache of half the store, from the second epoch", f"{spared:.1%}"

    def check(name: str, numbers: list[int], batch: Any) -> None:
        assert np.array_equal(batch.features, pad([arrays[n] for n in numbers]))

    takes = {"local": featstore.open(folder / "store").take, "cached": cached.take}
    with pinned():
        seconds = alternate(takes, shuffled_batches(len(arrays), 32), check, 9)
    yield "Cached batches, speed ÷ local ones", f"{seconds['local'] / seconds['cached']:.2f}×"
