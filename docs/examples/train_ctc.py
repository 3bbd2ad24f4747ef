"""Trains a small CTC model from features and transcripts that lie in one store.

Run it as `python train_ctc.py STORE`. If the store does not exist, it is first filled with made-up
speech, in which each letter has a spectrum of its own. For your own data, write samples with the
same two fields.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import featstore
import featstore.torch

LETTERS = " abcdefghijklmnopqrstuvwxyz"
TOKENS = {letter: number for number, letter in enumerate(LETTERS, start=1)}  # 0 is CTC's blank
WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "by", "six", "red", "hens"]
BINS, EPOCHS = 40, 8


def write_corpus(folder: str) -> None:
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(len(TOKENS) + 1, BINS))
    with featstore.Writer(f"{folder}/0", fields={"fbank": {"codec": "grid"}}) as writer:
        for number in range(200):
            text = " ".join(rng.choice(WORDS, rng.integers(2, 6)))
            spoken = np.repeat([TOKENS[letter] for letter in text], rng.integers(2, 5, len(text)))
            fbank = spectra[spoken] + rng.normal(0, 0.5, (len(spoken), BINS))
            writer.write(f"utt{number}", {"fbank": fbank, "text": text})


def prepare(batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Tokenises, and masks a band of bins. It runs where the batch is read, ahead of the loop."""
    for fbank in batch["fbank"]:
        low = rng.integers(BINS - 4)
        fbank[:, low : low + 4] = 0
    texts = batch.pop("text")
    batch["targets"] = np.array([TOKENS[letter] for text in texts for letter in text])
    batch["targets_lengths"] = np.array([len(text) for text in texts])
    return batch


def main(folder: str) -> None:
    if not Path(folder).exists():
        write_corpus(folder)
    store = featstore.open(folder)
    sampler = featstore.BatchSampler(store.lengths, max_frames=1000, seed=0)
    loader = featstore.torch.loader(store, sampler, transform=prepare)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(BINS, 64, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv1d(64, len(TOKENS) + 1, 1),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        losses = []
        for batch in loader:
            scores = model(batch["fbank"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
            loss = torch.nn.functional.ctc_loss(
                scores, batch["targets"], batch["fbank_lengths"], batch["targets_lengths"]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
