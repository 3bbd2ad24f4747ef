"""What tokens, text and a label add to a batch of speech."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import featstore
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    pinned,
    print_machine,
    print_table,
    private_megabytes,
)
from benchmarks.memory import endless
from featstore.format.layout import Array

BATCH = 64


@click.command()
@click.argument("audio", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(audio: Path) -> None:
    """Batches of samples beside those of their features alone, and memory while loading them."""
    from benchmarks.corpus import shortened, speech

    print_machine()
    arrays = speech(audio) * 5
    with tempfile.TemporaryDirectory() as name, pinned():
        header = "Speech", "Codec", "Features alone, ms", "Samples, ms", "Speed"
        corpora = {"whole": arrays, "1 to 13 s": shortened(arrays)}
        print_table(header, speeds(corpora, Path(name)))
        grown = in_fresh_process(growth, Path(name) / "samples.lca")
        print(f"5,000 batches of samples with the collector off: grows {grown:.1f} MB")


def as_sample(number: int, features: Array) -> dict[str, Any]:
    """English has about 15 characters and 4 tokens a second."""
    random = np.random.default_rng(number)
    text = "".join(random.choice(list("etaoin shrdlu"), len(features) * 15 // 100))
    tokens = random.integers(0, 5000, len(features) * 4 // 100)
    return {"features": features, "tokens": tokens, "text": text, "label": number}


def speeds(corpora: dict[str, Sequence[Array]], folder: Path) -> Iterator[tuple[str, ...]]:
    for name, arrays in corpora.items():
        for codec in ("lilcom", "grid"):
            alone, samples = compare(arrays, codec, folder)
            yield name, codec, f"{alone:.2f}", f"{samples:.2f}", f"{alone / samples:.2f}×"


def compare(arrays: Sequence[Array], codec: str, folder: Path) -> tuple[float, float]:
    """Milliseconds for a batch from `store.batches`."""
    from benchmarks.corpus import on_grid, shuffled_batches

    settings = {"codec": codec, "tick_power": -5}
    with (
        featstore.Writer(folder / "alone", "w", **settings) as alone,
        featstore.Writer(folder / "samples", "w", fields={"features": settings}) as samples,
    ):
        for number, array in enumerate(arrays):
            alone.write(str(number), array)
            samples.write(str(number), as_sample(number, array))
    stores = {"alone": featstore.open(alone.path), "samples": featstore.open(samples.path)}

    def last_batch(store: featstore.Store, plan: list[list[int]]) -> Any:
        for batch in store.batches(plan):  # noqa: B007
            pass
        return batch

    def check(name: str, plan: list[list[int]], batch: Any) -> None:
        features = batch.features if name == "alone" else batch["features"]
        for row, number in enumerate(plan[-1]):
            sample = as_sample(number, arrays[number])
            assert np.array_equal(features[row, : len(arrays[number])], on_grid(arrays[number]))
            if name == "samples":
                tokens = batch["tokens"][row, : batch["tokens_lengths"][row]]
                assert np.array_equal(tokens, sample["tokens"])
                assert (batch["text"][row], batch["label"][row]) == (sample["text"], number)

    plan = shuffled_batches(len(arrays), BATCH, 40)
    calls = {name: lambda plan, s=store: last_batch(s, plan) for name, store in stores.items()}
    seconds = alternate(calls, [plan], check, rounds=25)
    return 1e3 * seconds["alone"] / len(plan), 1e3 * seconds["samples"] / len(plan)


def growth(path: Path) -> float:
    store = featstore.open(path)
    sampler = endless(featstore.BatchSampler(store.lengths, max_frames=40_000), 5500)
    gc.disable()
    sizes = []
    for number, batch in enumerate(store.batches(sampler), -500):  # The first 500 warm up.
        assert batch["label"].tolist() == list(map(int, batch["ids"]))
        if number >= 0 and number % 10 == 0:
            sizes.append(private_megabytes())
    return max(sizes) - sizes[0]
