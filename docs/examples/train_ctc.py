"""Trains a small CTC model on the store that `featstore extract` makes of a Kaldi data folder.

Run it as `python train_ctc.py STORE`. If the store does not exist, it is first filled with made-up
speech, in which each letter has a spectrum of its own.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import featstore
import featstore.torch

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "by", "six", "red", "hens"]
EPOCHS = 8


def write_corpus(folder: str) -> None:
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(128, 40))
    with featstore.Writer(f"{folder}/0", fields={"features": {"codec": "grid"}}) as writer:
        for number in range(200):
            text = " ".join(rng.choice(WORDS, rng.integers(2, 6)))
            spoken = np.repeat(list(text.encode()), rng.integers(2, 5, len(text)))
            features = spectra[spoken] + rng.normal(0, 0.5, (len(spoken), 40))
            writer.write(f"utt{number}", {"features": features, "text": text})


def prepare(tokens: dict[str, int], batch: dict[str, Any], rng: np.random.Generator) -> Any:
    """Normalises, masks a band of bins, and tokenises. It runs ahead of the loop."""
    for features, length in zip(batch["features"], batch["features_lengths"], strict=True):
        spoken, low = features[:length], rng.integers(features.shape[1] - 4)
        spoken[:] = (spoken - spoken.mean(0)) / (spoken.std(0) + 1e-3)
        spoken[:, low : low + 4] = 0
    texts = batch.pop("text")
    batch["targets"] = np.array([tokens[letter] for text in texts for letter in text], np.int64)
    batch["targets_lengths"] = np.array([len(text) for text in texts])
    return batch


def main(folder: str) -> None:
    if not Path(folder).exists():
        write_corpus(folder)
    store = featstore.open(folder)
    texts = store.field("text")
    letters = sorted({letter for id in store.ids for letter in texts[id]})
    tokens = {letter: number for number, letter in enumerate(letters, start=1)}  # 0 is the blank.
    sampler = featstore.BatchSampler(store.lengths, max_frames=16 * max(store.lengths), seed=0)
    loader = featstore.torch.loader(store, sampler, transform=partial(prepare, tokens))

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(store[store.ids[0]]["features"].shape[1], 64, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv1d(64, len(tokens) + 1, 1),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        losses = []
        for batch in loader:
            scores = model(batch["features"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
            lengths = batch["features_lengths"], batch["targets_lengths"]
            loss = torch.nn.functional.ctc_loss(
                scores, batch["targets"], *lengths, zero_infinity=True
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
