"""The torch loader beside `store.batches`."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import featstore
import featstore.torch
from benchmarks.corpus import on_grid, shuffled_batches, speech
from benchmarks.measure import alternate, print_machine, print_table
from benchmarks.samples import as_sample
from featstore.format.layout import Array

BATCH, BATCHES = 32, 200


@click.command()
@click.argument("audio", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(audio: Path) -> None:
    """Passes of 200 shuffled batches of 32, on all cores. The loader has one persistent worker."""
    print_machine()
    header = "Store", "The loop", "`store.batches`, ms", "Loader, ms", "Speed"
    with tempfile.TemporaryDirectory() as name:
        print_table(header, rows(speech(audio) * 5, Path(name)))


def rows(arrays: Sequence[Array], folder: Path) -> Iterator[tuple[str, ...]]:
    grid = {"codec": "grid", "tick_power": -5}
    with (
        featstore.Writer(folder / "plain", **grid) as plain,
        featstore.Writer(folder / "samples", fields={"features": grid}) as samples,
    ):
        for number, array in enumerate(arrays):
            plain.write(str(number), array)
            samples.write(str(number), as_sample(number, array))
    for kind, writer in (("Speech", plain), ("The same with tokens and text", samples)):
        for loop, reads in (("takes each batch", False), ("reads each value too", True)):
            alone, loaded = compare(featstore.open(writer.path), arrays, reads)
            yield kind, loop, f"{alone:.2f}", f"{loaded:.2f}", f"{alone / loaded:.2f}×"


def compare(store: featstore.Store, arrays: Sequence[Array], reads: bool) -> tuple[float, float]:
    plan = shuffled_batches(len(arrays), BATCH, BATCHES)
    loader = featstore.torch.loader(store, plan, 1, persistent_workers=True)

    def last(batches: Iterable[Any]) -> Array:
        for batch in batches:
            features = np.asarray(batch["features"] if store.fields else batch.features)
            if reads:
                features.max()
        return features

    def check(name: str, _: None, features: Array) -> None:
        for row, number in enumerate(plan[-1]):
            assert np.array_equal(features[row, : len(arrays[number])], on_grid(arrays[number]))

    calls = {"alone": lambda _: last(store.batches(plan)), "loader": lambda _: last(loader)}
    seconds = alternate(calls, [None], check, rounds=9)
    return 1e3 * seconds["alone"] / len(plan), 1e3 * seconds["loader"] / len(plan)
