"""`BatchedFeatures` against `PrecomputedFeatures`, on archives that Lhotse wrote."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import lhotse
import numpy as np
import torch
from lhotse.dataset import CutMix, K2SpeechRecognitionDataset, PrecomputedFeatures, SpecAugment

from benchmarks.corpus import audio_argument, audio_files, shuffled_batches
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.lhotse import BatchedFeatures

# The import has put our reader in the place of the peer that is to be timed.
lhotse.features.io.register_reader(lhotse.LilcomChunkyReader)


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
        print_table(("Batches of 32", "Speed ÷ `PrecomputedFeatures`"), rows(cuts))


def rows(cuts: Sequence[lhotse.MonoCut]) -> Iterator[tuple[str, str]]:
    random = np.random.default_rng(0)
    short = [
        cut.truncate(offset=random.uniform(0, cut.duration - 2), duration=2)
        for cut in cuts
        if cut.duration > 2
    ]
    strategies = {"lhotse": PrecomputedFeatures(), "ours": BatchedFeatures()}

    def check(name: str, batch: lhotse.CutSet, got: tuple[torch.Tensor, ...]) -> None:
        features, lengths = strategies["lhotse"](batch)
        is_mixed = any(isinstance(cut, lhotse.cut.MixedCut) for cut in batch)
        assert torch.equal(got[1], lengths) and (got[0] - features).abs().max() <= 1e-4 * is_mixed

    def batches_of(pool: Sequence[lhotse.MonoCut]) -> list[lhotse.CutSet]:
        plan = shuffled_batches(len(pool), 32)
        return [lhotse.CutSet.from_cuts(pool[n] for n in batch) for batch in plan]

    def cut_mix() -> CutMix:
        """As icefall sets it up. Other speech stands in for the noise."""
        return CutMix(lhotse.CutSet.from_cuts(cuts), p=0.5, snr=(10, 20), preserve_id=True)

    mix = cut_mix()
    for name, batches in (
        ("Whole utterances", batches_of(cuts)),
        ("2 s cuts", batches_of(short)),
        ("After `CutMix` at p=0.5", [mix(batch) for batch in batches_of(cuts)]),
    ):
        seconds = alternate(strategies, batches, check)
        yield name, f"{seconds['lhotse'] / seconds['ours']:.1f}×"

    def check_shape(name: str, batch: lhotse.CutSet, got: dict) -> None:
        assert got["inputs"].shape[::2] == (len(batch), 80) and got["inputs"].isfinite().all()

    for name, is_augmented in (("", False), (", with `CutMix` and `SpecAugment`", True)):
        datasets = {
            key: K2SpeechRecognitionDataset(
                cut_transforms=[cut_mix()] * is_augmented,
                input_transforms=[SpecAugment()] * is_augmented,
                input_strategy=strategy,
            ).__getitem__
            for key, strategy in strategies.items()
        }
        seconds = alternate(datasets, batches_of(list(map(supervised, cuts))), check_shape)
        yield f"The whole dataset{name}", f"{seconds['lhotse'] / seconds['ours']:.1f}×"


def supervised(cut: lhotse.MonoCut) -> lhotse.MonoCut:
    supervision = lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a")
    return lhotse.utils.fastcopy(cut, supervisions=[supervision])
