"""`BatchedFeatures` against `PrecomputedFeatures`, on archives that Lhotse wrote."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import lhotse
import numpy as np
import torch
from lhotse.dataset import PrecomputedFeatures

from benchmarks.corpus import audio_argument, audio_files, shuffled_batches
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.lhotse import BatchedFeatures


def lhotse_cuts(audio: Path, path: Path, writer: type) -> lhotse.CutSet:
    cuts = lhotse.CutSet.from_cuts(
        lhotse.Recording.from_file(f).to_cut() for f in audio_files(audio)
    )
    return cuts.compute_and_store_features(
        lhotse.Fbank(), path, storage_type=writer, progress_bar=False
    ).to_eager()


@click.command()
@audio_argument
def main(audio: Path) -> None:
    """Lhotse's input strategy against ours."""
    print_machine()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, pinned():
        cuts = list(lhotse_cuts(audio, Path(folder) / "feats", lhotse.LilcomChunkyWriter))
        print_table(("Batches of 32, equal tensors", "Speed ÷ `PrecomputedFeatures`"), rows(cuts))


def rows(cuts: Sequence[lhotse.MonoCut]) -> Iterator[tuple[str, str]]:
    random = np.random.default_rng(0)
    short = [
        cut.truncate(offset=random.uniform(0, cut.duration - 2), duration=2)
        for cut in cuts
        if cut.duration > 2
    ]
    strategies = {"lhotse": PrecomputedFeatures(), "ours": BatchedFeatures()}

    def check(name: str, batch: lhotse.CutSet, got: tuple[torch.Tensor, ...]) -> None:
        assert all(map(torch.equal, got, strategies["lhotse"](batch)))

    for name, pool in (("Whole utterances", cuts), ("2 s cuts", short)):
        batches = [
            lhotse.CutSet.from_cuts(pool[n] for n in b) for b in shuffled_batches(len(pool), 32)
        ]
        seconds = alternate(strategies, batches, check)
        yield name, f"{seconds['lhotse'] / seconds['ours']:.1f}×"
